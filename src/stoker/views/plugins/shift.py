"""One instance of a reader, and the files that it has open."""

import errno
import logging
import os
import resource
import threading
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.arguments import integer
from stoker.messages import name_of
from stoker.views.plugins.reader import FormatReader

log = logging.getLogger("stoker")

# Readers share a quarter of the process's descriptors, up to this many.
_MOST_FILES = 4096
# For a reader whose `open` loads the file. Two shuffle windows of the usual size fit.
_MOST_BYTES = 512 << 20
_BUSY_SECONDS = 1.0

_working: "weakref.WeakSet[Shift]" = weakref.WeakSet()
os.register_at_fork(after_in_child=_working.clear)


@dataclass(slots=True)
class _Open:
    unread: int
    size: int


class Shift:
    """A reader from its making to its `finalize`. Whoever uses it holds `lock`."""

    def __init__(self, reader: FormatReader) -> None:
        self.reader, self.lock, self.ended = reader, threading.Lock(), False
        self.thread, self.process = threading.get_ident(), os.getpid()
        self._files: OrderedDict[str, _Open] = OrderedDict()  # the last used is last
        self._bytes = self._epoch = 0
        self._most = None if reader.max_open_files is None else integer("max_open_files", reader.max_open_files, 1)
        soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._shared = _MOST_FILES if soft == resource.RLIM_INFINITY else min(soft // 4, _MOST_FILES)
        _working.add(self)

    def enter(self, epoch: int) -> None:
        """Each epoch reads its files afresh."""
        if epoch != self._epoch:
            self._epoch = epoch
            self._keep(0)

    def open(self, path: str, samples: int) -> Any:
        """Opens a file that has so many samples, unless it is open."""
        if path in self._files:
            self._files.move_to_end(path)
            return self.reader.open_file_map.get(path)
        self._keep((self._most or max(self._shared // max(len(_working), 1), 1)) - 1)
        while True:
            try:
                handle = self.reader.open_file_map[path] = self.reader.open(path)
                break
            except OSError as error:
                if error.errno not in (errno.EMFILE, errno.ENFILE) or not self._files:
                    raise
                # It takes several descriptors for a file, or the program has few to spare.
                self._most = max(len(self._files) // 2, 1)
                self._keep(self._most - 1)
        size = _loaded_bytes(handle)
        self._files[path] = _Open(samples, size)
        self._bytes += size
        while self._bytes > _MOST_BYTES and self.reader.max_open_files is None and len(self._files) > 1:
            self._keep(len(self._files) - 1)
        return handle

    def served(self, path: str, samples: int) -> None:
        """A file is closed once it has given as many samples as it has."""
        self._files[path].unread -= samples
        if self._files[path].unread <= 0:
            self.close(path)

    def close(self, path: str) -> None:
        if (file := self._files.pop(path, None)) is None:
            return
        self._bytes -= file.size
        try:
            self.reader.close(path)
        except Exception:
            # No row is at fault, and least of all the one that is being read now.
            log.exception("%s.close failed on %s", name_of(self.reader), path)
        self.reader.open_file_map[path] = None

    def _keep(self, count: int) -> None:
        while len(self._files) > count:
            self.close(next(iter(self._files)))

    def end(self, wait: bool = True) -> None:
        """Repeatable. A reader that is stuck is left, and so is one that a fork has copied."""
        if self.process != os.getpid() or not self.lock.acquire(timeout=_BUSY_SECONDS * wait):
            return
        try:
            if not self.ended:
                self.ended = True
                _working.discard(self)
                self._keep(0)
                self.reader.finalize()
        except Exception:
            log.exception("%s.finalize failed", name_of(self.reader))
        finally:
            self.lock.release()


def _loaded_bytes(handle: Any, depth: int = 2) -> int:
    """What can be seen, without running the user's code, of the memory that an open file takes."""
    if isinstance(handle, np.ndarray):
        return 0 if isinstance(handle, np.memmap) else handle.nbytes
    if isinstance(handle, bytes | bytearray | str):
        return len(handle)
    if not depth or type(handle) not in (dict, list, tuple):
        return 0
    return sum(_loaded_bytes(part, depth - 1) for part in (handle.values() if isinstance(handle, Mapping) else handle))
