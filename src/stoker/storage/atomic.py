"""Folders that appear whole or not at all, however many processes make them and whichever of those die."""

import fcntl
import glob
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from stoker.errors import DataError

log = logging.getLogger("stoker")

T = TypeVar("T")


def open_or_make(path: str, open_folder: Callable[[str], T], fill: Callable[[str], None]) -> T:
    """Opens the folder at `path`. If it is missing or damaged, one process fills a new one while the others wait."""
    try:
        return open_folder(path)
    except (FileNotFoundError, DataError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
    with _locked(path) as alone:
        if os.path.exists(path):
            try:
                return open_folder(path)
            except (FileNotFoundError, DataError) as error:
                log.warning("making %s again: %s", path, error)
                os.rename(path, _scratch_name(path))
        for leftover in glob.glob(f"{glob.escape(path)}.unfinished-*") if alone else ():
            shutil.rmtree(leftover, ignore_errors=True)
        os.mkdir(scratch := _scratch_name(path))
        try:
            fill(scratch)
            for name in (*os.listdir(scratch), "."):
                _flush(os.path.join(scratch, name))
            try:
                os.rename(scratch, path)
            except OSError:
                if not os.path.isdir(path):  # else another process, which the lock did not reach, has won
                    raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return open_folder(path)


def _scratch_name(path: str) -> str:
    return f"{path}.unfinished-{os.urandom(8).hex()}"


def _flush(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _locked(path: str) -> Iterator[bool]:
    """The system frees the lock if its holder dies. Gives False on a file system that has no locks."""
    with open(f"{path}.lock", "ab") as lock:
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.warning("waiting for another process to finish %s", path)
                fcntl.flock(lock, fcntl.LOCK_EX)
            held = True
        except OSError:
            held = False
        try:
            yield held
        finally:
            if held:  # closing would not do it while a forked child has the descriptor
                fcntl.flock(lock, fcntl.LOCK_UN)
