"""Pages of objects, kept in the cache folder up to a size. Any number of processes may share them."""

import logging
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from hashlib import blake2b
from zlib import crc32

from stoker.storage.home import cache_folder

log = logging.getLogger("stoker")

_PAGE_BYTES = 256 << 10
_CHECKSUM_BYTES = 4
# Room is made for this share of the limit at a time.
_SHARE = 8


class DiskCache:
    """A page appears whole or not at all, and ends with its checksum. Those used longest ago go first."""

    def __init__(self, limit: int) -> None:
        self._limit, self._room, self._complained = limit, 0, False

    def __reduce__(self) -> tuple[object, ...]:
        return DiskCache, (self._limit,)

    async def get(
        self, identity: str, size: int, start: int, stop: int, fetch: Callable[[int, int], Awaitable[memoryview]]
    ) -> memoryview:
        stem = os.path.join(cache_folder("objects"), blake2b(identity.encode(), digest_size=16).hexdigest())
        starts = range(start - start % _PAGE_BYTES, stop, _PAGE_BYTES)
        pages = {at: _load(f"{stem}-{at}", min(_PAGE_BYTES, size - at)) for at in starts}
        if missing := [at for at, page in pages.items() if not page]:
            fetched = await fetch(missing[0], min(missing[-1] + _PAGE_BYTES, size))
            for at in missing:
                pages[at] = fetched[at - missing[0] :][:_PAGE_BYTES]
                self._save(f"{stem}-{at}", pages[at])
        return memoryview(b"".join(page[max(start - at, 0) : stop - at] for at, page in pages.items()))

    def _save(self, path: str, page: memoryview) -> None:
        size, unfinished = len(page) + _CHECKSUM_BYTES, f"{path}.{os.urandom(8).hex()}"
        if size > self._limit:
            return
        try:
            if self._room < size:
                self._room = max(self._limit // _SHARE, size)
                _make_private(os.path.dirname(path))
                _shrink(os.path.dirname(path), self._limit - self._room)
            self._room -= size
            with open(unfinished, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as out:
                out.write(page)
                out.write(crc32(page).to_bytes(_CHECKSUM_BYTES))
            os.rename(unfinished, path)
        except OSError as error:
            self._room = 0
            with suppress(OSError):
                os.unlink(unfinished)
            if not self._complained:
                log.warning("reading on without the disk cache, which cannot be written or kept private: %s", error)
            self._complained = True


def _load(path: str, size: int) -> memoryview:
    """Return a page, which is empty if it is missing or damaged."""
    with suppress(OSError), open(path, "rb", buffering=0) as stream:
        stored = memoryview(stream.read())
        if stored[size:] == crc32(stored[:size]).to_bytes(_CHECKSUM_BYTES):
            os.utime(stream.fileno())
            return stored[:size]
    return memoryview(b"")


def _make_private(folder: str) -> None:
    """Make the folder or raise. No temporary folder stands in, as it may lack room and reading needs no cache."""
    os.makedirs(folder, 0o700, exist_ok=True)
    os.chmod(folder, 0o700)
    if os.stat(folder).st_mode & 0o077:
        raise PermissionError(f"the file system of {folder} ignores modes")


def _shrink(folder: str, limit: int) -> None:
    pages = []
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                status = entry.stat()
                pages.append((status.st_mtime_ns, status.st_size, entry.path))
    total = sum(size for _, size, _ in pages)
    for _, size, path in sorted(pages):
        if total <= limit:
            return
        total -= size
        with suppress(FileNotFoundError):
            os.unlink(path)
