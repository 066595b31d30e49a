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
    with making(path, mode) as make:
        if os.path.exists(path):
            try:
                return open_folder(path)
            except (FileNotFoundError, DataError) as error:
                discard(path, path, error)
        make(path, fill)
        return open_folder(path)


@contextmanager
def making(stem: str, mode: int = 0o777) -> Iterator[Callable[[str, Callable[[str], None]], None]]:
    """Hold the lock of `stem`, and give a function that fills a new folder beside it and then gives it its path."""

    def make(path: str, fill: Callable[[str], None]) -> None:
        for leftover in leftovers(stem) if alone else ():
            shutil.rmtree(leftover, ignore_errors=True)
        os.mkdir(scratch := scratch_name(stem), mode)
        try:
            fill(scratch)
            for name in (*os.listdir(scratch), "."):
                flush(os.path.join(scratch, name))
            try:
                os.rename(scratch, path)
            except OSError:
                if not os.path.isdir(path):  # else another process, which the lock did not reach, has won
                    raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    os.makedirs(os.path.dirname(stem), exist_ok=True)
    with _locked(stem) as alone:
        yield make


def discard(path: str, stem: str, damage: Exception) -> None:
    """Turn a damaged folder into a leftover of `stem`, whose lock the caller holds."""
    log.warning("making %s again: %s", path, damage)
    os.rename(path, scratch_name(stem))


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


@contextmanager
def _locked(path: str) -> Iterator[bool]:
    """Hold the lock of a path. Give False on a file system that has no locks."""
    with open(f"{path}.lock", "ab") as lock:
        if (held := locks.take(lock.fileno())) is False:
            log.warning("waiting for another process to finish %s", path)
            held = locks.take(lock.fileno(), wait=True)
        try:
            yield bool(held)
        finally:
            locks.release(lock.fileno())
