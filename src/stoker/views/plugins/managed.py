"""One instance of a reader, and the files that it has open."""

import errno
import logging
import resource
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.arguments import integer
from stoker.messages import name_of
from stoker.support.forks import PerProcess
from stoker.support.lru import LRU
from stoker.views.plugins.reader import FormatReader

log = logging.getLogger("stoker")

# Readers share a quarter of the process's descriptors, up to this many.
_MOST_FILES = 4096
# This bounds a reader whose `open` loads the file. Two shuffle windows of the usual size fit.
_MOST_BYTES = 512 << 20
_BUSY_SECONDS = 1.0

_live_readers = PerProcess(weakref.WeakSet["ManagedReader"])


@dataclass(slots=True)
class _OpenFile:
    unread: int
    size: int = 0


class ManagedReader:
    """Opens and closes the files of one reader, and finalizes it in the end. Whoever uses it holds `lock`."""

    def __init__(self, reader: FormatReader) -> None:
        self._lock = PerProcess(threading.Lock)
        self.reader, self.lock, self.ended, self.thread = reader, self._lock.get(), False, threading.get_ident()
        self._files: LRU[str, _OpenFile] = LRU(1, evicted=self._close)
        self._latest = "", _OpenFile(0)
        self._bytes = self._epoch = 0
        self._most = None if reader.max_open_files is None else integer("max_open_files", reader.max_open_files, 1)
        soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._shared = _MOST_FILES if soft == resource.RLIM_INFINITY else min(soft // 4, _MOST_FILES)
        _live_readers.get().add(self)

    def set_epoch(self, epoch: int) -> None:
        """Close every file if the epoch has changed, since each epoch reads its files afresh."""
        if epoch != self._epoch:
            self._epoch = epoch
            self._files.clear()

    def open(self, path: str, samples: int) -> Any:
        """Open a file that has this many samples, unless it is open, and return what the reader's `open` gave."""
        if (file := self._files.get(path)) is None:
            self._open(path, file := _OpenFile(samples))
        self._latest = path, file
        return self.reader.open_file_map.get(path)

    def _open(self, path: str, file: _OpenFile) -> None:
        def make_room(most: int) -> None:
            self._files.limit = most
            self._files.put(path, file)

        try:
            make_room(self._most or max(self._shared // max(len(_live_readers.get()), 1), 1))
            while True:
                try:
                    handle = self.reader.open_file_map[path] = self.reader.open(path)
                    break
                except OSError as error:
                    if error.errno not in (errno.EMFILE, errno.ENFILE) or len(self._files) == 1:
                        raise
                    # The reader takes several descriptors for a file, or the program has few to spare.
                    self._most = max((len(self._files) - 1) // 2, 1)
                    make_room(self._most)
        except BaseException:
            self._files.pop(path)
            raise
        file.size = _loaded_bytes(handle)
        self._bytes += file.size
        while self._bytes > _MOST_BYTES and self.reader.max_open_files is None and len(self._files) > 1:
            make_room(len(self._files) - 1)

    def count_read(self, samples: int) -> None:
        """Count samples of the file that `open` last gave, and close it once it has given as many as it has."""
        path, file = self._latest
        file.unread -= samples
        if file.unread <= 0:
            self.close(path)

    def close(self, path: str) -> None:
        if (file := self._files.pop(path)) is not None:
            self._close(path, file)

    def _close(self, path: str, file: _OpenFile) -> None:
        self._bytes -= file.size
        try:
            self.reader.close(path)
        except Exception:
            # No row is at fault, and least of all the one that is being read now.
            log.exception("%s.close failed on %s", name_of(self.reader), path)
        self.reader.open_file_map[path] = None

    def end(self, wait: bool = True) -> None:
        """Close the files and finalize the reader, once. A reader that is stuck, or a parent process's, is left."""
        inherited = self._lock.peek() is None
        if inherited or not self.lock.acquire(timeout=_BUSY_SECONDS * wait):
            return
        try:
            if not self.ended:
                self.ended = True
                _live_readers.get().discard(self)
                self._files.clear()
                self.reader.finalize()
        except Exception:
            log.exception("%s.finalize failed", name_of(self.reader))
        finally:
            self.lock.release()


def _loaded_bytes(handle: Any, depth: int = 2) -> int:
    """Return the memory that an open file takes, as far as that can be seen without running the user's code."""
    if isinstance(handle, np.ndarray):
        return 0 if isinstance(handle, np.memmap) else handle.nbytes
    if isinstance(handle, bytes | bytearray | str):
        return len(handle)
    if not depth or type(handle) not in (dict, list, tuple):
        return 0
    return sum(_loaded_bytes(part, depth - 1) for part in (handle.values() if isinstance(handle, Mapping) else handle))
