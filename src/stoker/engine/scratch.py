"""Files without a name in the cache folder, so that nothing is left of them however the process ends."""

import errno
import os
import tempfile
import threading
import weakref
from collections.abc import Sequence
from typing import Any

from stoker import _kernels
from stoker.columns.arrays import Array, Indices
from stoker.storage.home import private_folder

# The kind of the cache folder's files that they are.
SCRATCH = "decoded"
FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class ScratchFile:
    """Is only appended to, and goes with the last reference to it. Thread-safe.

    `need` says, for the error that a full disk gives, why the room is needed and how to do without.
    """

    def __init__(self, need: str) -> None:
        self._folder, self._need = private_folder(SCRATCH), need
        try:
            with tempfile.TemporaryFile(dir=self._folder) as file:
                self._descriptor = os.dup(file.fileno())
        except OSError as error:
            raise self._explained(error) from None
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self.size, self._lock = 0, threading.Lock()

    def append(self, parts: Sequence[Any]) -> int:
        """Write buffers of bytes end to end, and return the offset of the first."""
        with self._lock:
            start = offset = self.size
            self.size += sum(map(len, parts))
        try:
            for part in [memoryview(part) for part in parts]:
                while len(part):
                    written = os.pwrite(self._descriptor, part, offset)
                    part, offset = part[written:], offset + written
        except OSError as error:
            raise self._explained(error) from None
        return start

    def read(self, offsets: Indices, sizes: Indices, out: Array) -> Array:
        """Lay ranges of bytes end to end in `out`, which they fill."""
        if not _kernels.read_ranges(self._descriptor, offsets, sizes, out):
            raise OSError(errno.EIO, f"what was decoded to {self._folder} cannot be read back; check that disk")
        return out

    def discard(self) -> None:
        """Give its room back. Nothing may read it afterwards."""
        os.ftruncate(self._descriptor, 0)

    def _explained(self, error: OSError) -> OSError:
        if error.errno not in FULL:
            return error
        fix = "Make room there, or set STOKER_CACHE to a folder that has more"
        return OSError(error.errno, f"the disk of {self._folder} is full. {fix}. {self._need}")
