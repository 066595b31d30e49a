"""What opening many files reads from them, kept in one file for other processes and later starts.

A record is the bytes that were read, end to end, then a table that says which read gave which, then a trailer.
It holds no conclusions, so a format makes the same checks, and raises the same errors, with it as without.
"""

import os
import struct
import threading
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from hashlib import blake2b
from zlib import crc32

import numpy as np

from stoker.errors import DataError
from stoker.storage import locks
from stoker.storage.atomic import leftovers, scratch_name
from stoker.storage.files import File, recall
from stoker.storage.home import private_folder
from stoker.storage.remote.urls import is_url, located

_VERSION = 2
_LEAST_FILES = 64
# File systems keep coarse times, so a file that was written this recently could change again and not show it.
_SETTLED_SECONDS = 2.0
# A process that waits for the record reads the files itself once its maker has read nothing for this long.
_STALLED_SECONDS = 30.0
# A row of the table: the file's number, two numbers that name the read, and its bytes' start, length and checksum.
_WIDTH = 6
# The record's name, the start and checksum of its table, and whether opening came to its end.
_TRAILER = struct.Struct("<16sQI?")


@contextmanager
def remembered(paths: Sequence[str], recipe: object) -> Iterator[None]:
    """Serve this thread's small reads of these files from a record, which the first process to ask makes.

    `recipe` is whatever decides which reads are made. Any trouble with the record leaves the files to be read.
    """
    with ExitStack() as stack:
        if len(paths) >= _LEAST_FILES and (known := _identify(paths, recipe)):
            with suppress(OSError):
                stack.callback(recall.reset, recall.set(_open_record(*known, stack).recalled))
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


def _open_record(name: bytes, numbers: dict[File, int], stack: ExitStack) -> "_Reader | _Writer":
    """Return a reader of the record if it exists or appears while this process waits, and otherwise a writer."""
    path = os.path.join(private_folder("heads"), name.hex())
    if reader := _Reader.at(path, name, numbers):
        return stack.enter_context(reader)
    lock = os.open(f"{path}.lock", os.O_WRONLY | os.O_CREAT, 0o600)
    stack.callback(os.close, lock)
    heartbeat, since, pause = 0, time.monotonic(), 0.01
    while (held := locks.take(lock)) is False:
        time.sleep(pause := min(pause * 1.5, 0.5))
        if reader := _Reader.at(path, name, numbers):
            return stack.enter_context(reader)
        if heartbeat != (heartbeat := os.fstat(lock).st_mtime_ns):
            since = time.monotonic()
        elif time.monotonic() - since > _STALLED_SECONDS:
            break
    if reader := _Reader.at(path, name, numbers):
        locks.release(lock)
        return stack.enter_context(reader)
    stack.callback(locks.release, lock)
    for leftover in leftovers(path) if held else ():
        with suppress(OSError):
            os.unlink(leftover)
    return stack.enter_context(_Writer(path, name, numbers, lock))


class _Reader:
    def __init__(self, path: str, descriptor: int, name: bytes, numbers: dict[File, int]) -> None:
        self._path, self._descriptor, self._numbers = path, descriptor, numbers
        end = os.fstat(descriptor).st_size - _TRAILER.size
        found, start, checksum, self._complete = _TRAILER.unpack(os.pread(descriptor, _TRAILER.size, end))
        if found != name or start > end or crc32(table := os.pread(descriptor, end - start, start)) != checksum:
            raise DataError(f"{path} is damaged")
        self._table = np.frombuffer(table, "<i8").reshape(-1, _WIDTH)
        self._edges = self._table[:, 0].searchsorted(np.arange(max(numbers.values()) + 2)).tolist()

    @staticmethod
    def at(path: str, name: bytes, numbers: dict[File, int]) -> "_Reader | None":
        with suppress(OSError, DataError, struct.error), ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            reader = _Reader(path, descriptor, name, numbers)
            stack.pop_all()
            return reader
        return None

    def recalled(self, file: File, read: tuple[int, int], fetch: Callable[[], bytes]) -> bytes:
        number = self._numbers.get(file)
        for row in () if number is None else self._table[self._edges[number] : self._edges[number + 1]].tolist():
            _, first, second, start, length, checksum = row
            if (first, second) == read:
                with suppress(OSError):
                    if crc32(data := os.pread(self._descriptor, length, start)) == checksum:
                        return data
                self._complete = False
        return fetch()

    def __enter__(self) -> "_Reader":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        os.close(self._descriptor)
        if not (self._complete or failure):  # the next start makes a better one
            with suppress(OSError):
                os.unlink(self._path)


class _Writer:
    def __init__(self, path: str, name: bytes, numbers: dict[File, int], lock: int) -> None:
        self._path, self._name, self._numbers, self._lock = path, name, numbers, lock
        self._scratch = scratch_name(path)
        self._stream = open(self._scratch, "xb", opener=partial(os.open, mode=0o600))  # noqa: SIM115
        self._table, self._writable, self._next_heartbeat, self._thread_lock = array("q"), True, 0.0, threading.Lock()

    def recalled(self, file: File, read: tuple[int, int], fetch: Callable[[], bytes]) -> bytes:
        data = fetch()
        with self._thread_lock:
            if self._writable and (number := self._numbers.get(file)) is not None:
                try:
                    self._table.extend((number, *read, self._stream.tell(), len(data), crc32(data)))
                    self._stream.write(data)
                except OSError:
                    self._writable = False
                    locks.release(self._lock)
            if (now := time.monotonic()) > self._next_heartbeat:
                self._next_heartbeat = now + 1
                with suppress(OSError):
                    os.utime(self._lock)
        return data

    def __enter__(self) -> "_Writer":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        """Keep the record even after an error, or those who wait would each read up to that error in turn."""
        with suppress(OSError), self._thread_lock, self._stream as stream:
            if self._writable:
                rows = np.array(self._table, "<i8").reshape(-1, _WIDTH)
                table = rows[np.argsort(rows[:, 0], kind="stable")].tobytes()
                stream.write(table + _TRAILER.pack(self._name, stream.tell(), crc32(table), not failure))
                stream.flush()
                os.rename(self._scratch, self._path)  # the checksums stand in for an fsync
        for leftover in (self._scratch, f"{self._path}.lock"):
            with suppress(OSError):
                os.unlink(leftover)
