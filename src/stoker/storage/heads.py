"""What opening many files reads from them, kept in one SQLite file for other processes and later starts.

A record holds the bytes that were read and no conclusions, so a format makes the same checks, and raises the same
errors, with it as without. It is written under another name and never changed, so SQLite needs no locks for it.
"""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from hashlib import blake2b
from pathlib import Path
from zlib import crc32

from stoker.storage import locks
from stoker.storage.atomic import leftovers, scratch_name
from stoker.storage.files import File, Recall, recall
from stoker.storage.home import private_folder
from stoker.storage.remote.urls import is_url, located

_VERSION = 3
_LEAST_FILES = 64
# File systems keep coarse times, so a file that was written this recently could change again and not show it.
_SETTLED_SECONDS = 2.0
# A process that waits for the record reads the files itself once its maker has read nothing for this long.
_STALLED_SECONDS = 30.0
# `read` names a file and what was asked of it. SQLite has no checksums, and these also stand in for an fsync.
_CREATE = """
    PRAGMA journal_mode = OFF;
    PRAGMA synchronous = OFF;
    CREATE TABLE reads (read TEXT PRIMARY KEY, data BLOB, checksum INTEGER);
"""


@contextmanager
def remembered(paths: Sequence[str], recipe: object) -> Iterator[None]:
    """Serve this thread's small reads of these files from a record, which the first process to ask makes.

    `recipe` is whatever decides which reads are made. Any trouble with the record leaves the files to be read.
    """
    with ExitStack() as stack:
        if len(paths) >= _LEAST_FILES and (known := _identify(paths, recipe)):
            with suppress(OSError, sqlite3.Error):
                stack.callback(recall.reset, recall.set(_open_record(*known, stack)))
        yield


def _identify(paths: Sequence[str], recipe: object) -> tuple[bytes, dict[File, int]] | None:
    """Return a name that changes when any file does, and each file's number, or None if a change might not show."""
    summary, numbers = blake2b(ascii((_VERSION, recipe)).encode(), digest_size=16), dict[File, int]()
    settled = time.time() - _SETTLED_SECONDS
    for number, path in enumerate(paths):
        if is_url(path):
            url = located(path)
            if (entry := url.store.entry(url.key)) is None or not entry.tag:
                return None
            file, identity = File.at(url), url.store.identity(url.key)
        else:
            try:
                status = os.stat(path)
            except OSError:
                return None
            if status.st_ctime > settled:
                return None
            file = File(path, status.st_size, (status.st_ino, status.st_mtime_ns))
            identity = ascii((path, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
        summary.update(identity.encode())
        numbers[file] = number
    return summary.digest(), numbers


def _open_record(name: bytes, numbers: dict[File, int], stack: ExitStack) -> Recall:
    """Read the record if it exists or appears while this process waits, and otherwise write it."""
    path = os.path.join(private_folder("heads"), name.hex())
    with ExitStack() as locked:
        if not os.path.exists(path):
            locked.callback(os.close, lock := os.open(f"{path}.lock", os.O_WRONLY | os.O_CREAT, 0o600))
            locked.callback(locks.release, lock)
            _wait_for_maker(path, lock)
            if not os.path.exists(path):
                stack.enter_context(locked.pop_all())
                return stack.enter_context(_writing(path, numbers, lock))
    return stack.enter_context(_reading(path, numbers))


def _wait_for_maker(path: str, lock: int) -> None:
    """Return once the record is there, or this process has the lock, or the lock's holder has stalled."""
    heartbeat, since, pause = 0, time.monotonic(), 0.01
    while (held := locks.take(lock)) is False:
        time.sleep(pause := min(pause * 1.5, 0.5))
        if heartbeat != (heartbeat := os.fstat(lock).st_mtime_ns):
            since = time.monotonic()
        if os.path.exists(path) or time.monotonic() - since > _STALLED_SECONDS:
            return
    _remove(*leftovers(path) if held else ())


@contextmanager
def _reading(path: str, numbers: dict[File, int]) -> Iterator[Recall]:
    """Give reads from a record. One that lacks a read or is damaged is removed, so the next start makes it again."""

    def recalled(file: File, read: tuple[int, int], fetch: Callable[[], bytes]) -> bytes:
        if file not in numbers:
            return fetch()
        key = ascii((numbers[file], read))
        # SQLite's error quotes a damaged schema, which Python may then fail to decode.
        with suppress(sqlite3.Error, UnicodeDecodeError), turn:
            for data, checksum in database.execute("SELECT data, checksum FROM reads WHERE read = ?", [key]).fetchall():
                if isinstance(data, bytes) and checksum == crc32(data, crc32(key.encode())):
                    return data
        data = fetch()
        _remove(path)
        return data

    turn, address = threading.Lock(), f"{Path(path).as_uri()}?immutable=1&mode=ro"
    with closing(sqlite3.connect(address, uri=True, check_same_thread=False)) as database:
        yield recalled


@contextmanager
def _writing(path: str, numbers: dict[File, int], lock: int) -> Iterator[Recall]:
    """Note the reads. The record is kept even after an error, or those who wait would each read up to it in turn."""
    turn, scratch, next_heartbeat = threading.Lock(), scratch_name(path), 0.0

    def recalled(file: File, read: tuple[int, int], fetch: Callable[[], bytes]) -> bytes:
        nonlocal next_heartbeat
        data, key = fetch(), ascii((numbers.get(file), read))
        with turn:
            try:
                if file in numbers:
                    checksum = crc32(data, crc32(key.encode()))
                    database.execute("INSERT OR IGNORE INTO reads VALUES (?, ?, ?)", (key, data, checksum))
                if (now := time.monotonic()) > next_heartbeat:
                    next_heartbeat = now + 1
                    os.utime(lock)
            except (OSError, sqlite3.Error):  # the disk may be full, and then nobody should wait
                database.close()
                locks.release(lock)
        return data

    with ExitStack() as stack:
        stack.callback(_remove, scratch, f"{path}.lock")
        Path(scratch).touch(0o600)
        address = f"{Path(scratch).as_uri()}?nolock=1"
        database = stack.enter_context(closing(sqlite3.connect(address, uri=True, check_same_thread=False)))
        database.executescript(_CREATE)
        try:
            yield recalled
        finally:
            with suppress(OSError, sqlite3.Error), turn:
                database.commit()
                database.close()
                os.rename(scratch, path)


def _remove(*paths: str) -> None:
    for path in paths:
        with suppress(OSError):
            os.unlink(path)
