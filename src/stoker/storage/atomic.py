"""Folders that appear whole or not at all, however many processes make them and whichever of those die."""

import glob
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from stoker.errors import DataError
from stoker.storage import locks

log = logging.getLogger("stoker")

T = TypeVar("T")


def open_or_make(path: str, open_folder: Callable[[str], T], fill: Callable[[str], None], mode: int = 0o777) -> T:
    """Open the folder at `path`. If it is missing or damaged, one process fills a new one while the others wait."""
    with suppress(FileNotFoundError, DataError):
        return open_folder(path)
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with locked(path) as alone:
        if os.path.exists(path):
            try:
                return open_folder(path)
            except (FileNotFoundError, DataError) as error:
                log.warning("making %s again: %s", path, error)
                os.rename(path, scratch_name(path))
        for leftover in leftovers(path) if alone else ():
            shutil.rmtree(leftover, ignore_errors=True)
        os.mkdir(scratch := scratch_name(path), mode)
        try:
            fill(scratch)
            flush_folder(scratch)
            publish(scratch, path)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return open_folder(path)


def publish(scratch: str, path: str) -> None:
    """Give a finished folder its path, unless another process, which no lock reached, has been quicker."""
    try:
        os.rename(scratch, path)
    except OSError:
        if not os.path.isdir(path):
            raise


def scratch_name(path: str) -> str:
    return f"{path}.unfinished-{os.urandom(8).hex()}"


def leftovers(path: str) -> list[str]:
    """Return the scratch folders of `path` that exist. If the caller holds its lock, their makers have died."""
    return glob.glob(f"{glob.escape(path)}.unfinished-*")


def flush(path: str | os.PathLike[str]) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush_folder(folder: str) -> None:
    for name in (*os.listdir(folder), "."):
        flush(os.path.join(folder, name))


@contextmanager
def locked(path: str, quiet: bool = False) -> Iterator[bool]:
    """Hold the lock of a path. Give False on a file system that has no locks."""
    with open(f"{path}.lock", "ab") as lock:
        if (held := locks.take(lock.fileno())) is False:
            log.log(logging.DEBUG if quiet else logging.WARNING, "waiting for another process to finish %s", path)
            held = locks.take(lock.fileno(), wait=True)
        try:
            yield bool(held)
        finally:
            locks.release(lock.fileno())
