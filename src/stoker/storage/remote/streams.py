"""Objects as streams, for libraries that read from one."""

import io
import os
from bisect import bisect_right
from collections import deque
from typing import Any

from stoker.storage.remote import loop
from stoker.storage.remote.ahead import REQUEST_BYTES, FileLike, Ranges, cover, merged, part_of, requested
from stoker.storage.remote.reading import Request, reading
from stoker.storage.remote.urls import located

_LEAST_REQUEST_BYTES, _MOST_AHEAD_BYTES = 64 << 10, 32 << 20
# A reader that skips no more than this, as over the members of an archive, is still going through the file.
_SKIP_BYTES = 1 << 20


class RangeStream(io.RawIOBase):
    """A seekable stream that fetches what is read, and no more."""

    def __init__(self, file: FileLike) -> None:
        self._file, self._at, self.name = file, 0, str(file.path)

    def __repr__(self) -> str:
        return self.name

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if (at := offset + (0, self._at, self._file.size)[whence]) < 0:
            raise OSError(22, "Invalid argument")
        self._at = at
        return at

    def read_buffer(self, count: int) -> bytes | memoryview:
        """Return the next bytes as a buffer, which pyarrow takes with no copy."""
        stop = min(self._at + count, self._file.size)
        data = self._bytes(self._at, stop) if stop > self._at else b""
        self._at += len(data)
        return data

    def readinto(self, out: Any) -> int:
        view = memoryview(out).cast("B")
        data = self.read_buffer(len(view))
        view[: len(data)] = data
        return len(data)

    def read_at(self, count: int, offset: int) -> bytes:
        self._at = offset
        return bytes(self.read_buffer(count))

    def readall(self) -> bytes:
        return bytes(self.read_buffer(self._file.size))

    def _bytes(self, start: int, stop: int) -> bytes | memoryview:
        return self._file.read(start, stop - start)


class BlockingStream(RangeStream):
    """A stream that fetches on the caller's thread, for a library that holds a lock while it reads. See `pages`."""

    def _bytes(self, start: int, stop: int) -> bytes | memoryview:
        with reading() as context:
            context.blocking = True
            return super()._bytes(start, stop)


class _Prefetch:
    """Requests for a range that is read from its start towards its end."""

    def __init__(self, file: FileLike, start: int, stop: int) -> None:
        self._url, self.start, self._asked, self.stop = located(file.path), start, start, stop
        self._requests: deque[Request] = deque()
        self._own: list[Any] = []

    def ask(self, until: int, step: int) -> None:
        while self._asked < min(until, self.stop):
            span = self._asked, min(self._asked + step, self.stop)
            theirs, requests = requested(self._url, *span), cover(self._url, *span)
            self._own = [future for future in self._own if not future.done()]
            self._own += [request.future for request in requests if request not in theirs]
            self._requests += requests
            self._asked = requests[-1].stop

    def drop(self, before: int) -> None:
        while self._requests and self._requests[0].stop <= before:
            self._requests.popleft()
        self.start, self._asked = before, max(self._asked, before)

    def read(self, start: int, stop: int) -> bytes | memoryview:
        parts = [part_of(one, start, stop) for one in self._requests if start < one.stop and one.start < stop]
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def close(self) -> None:
        loop.cancel(self._own)
        self._requests.clear()


class ReadAheadStream(RangeStream):
    """A stream that fetches further ahead the longer it has been read in order."""

    _prefetch: _Prefetch | None = None
    _began = _last = -1 - _SKIP_BYTES

    def _bytes(self, start: int, stop: int) -> bytes | memoryview:
        if not self._last - _LEAST_REQUEST_BYTES <= start <= self._last + _SKIP_BYTES:
            self._stop_prefetching()
            self._began = start
        self._last, passed = stop, start - self._began
        if passed < _LEAST_REQUEST_BYTES or (self._prefetch and start < self._prefetch.start):
            return super()._bytes(start, stop)
        prefetch = self._prefetch = self._prefetch or _Prefetch(self._file, start, self._file.size)
        prefetch.drop(start)
        prefetch.ask(stop + min(2 * passed, _MOST_AHEAD_BYTES), min(passed, REQUEST_BYTES))
        return prefetch.read(start, stop)

    def _stop_prefetching(self) -> None:
        if self._prefetch:
            self._prefetch.close()
        self._prefetch = None

    def close(self) -> None:
        self._stop_prefetching()
        super().close()


class InterleavedStream(RangeStream):
    """A stream over separate ranges that are each read in order, but in turns, as the columns of a table are."""

    def __init__(self, extent: Ranges) -> None:
        file, offsets, sizes = extent
        super().__init__(file)
        self._whole = int(sizes.sum()) <= _MOST_AHEAD_BYTES
        starts, stops = merged(offsets, sizes) if self._whole else (offsets, offsets + sizes)
        spans = sorted(zip(starts.tolist(), stops.tolist(), strict=True))
        self._starts, self._prefetches = [start for start, _ in spans], [_Prefetch(file, *span) for span in spans]
        share = _MOST_AHEAD_BYTES / max(int(sizes.sum()), 1)
        self._leads = [max(int((stop - start) * share), 2 * _LEAST_REQUEST_BYTES) for start, stop in spans]
        for prefetch, lead in zip(self._prefetches, self._leads, strict=True):
            prefetch.ask(
                *(
                    (prefetch.stop, prefetch.stop)
                    if self._whole
                    else (prefetch.start + lead, min(lead // 2, REQUEST_BYTES))
                )
            )

    def _bytes(self, start: int, stop: int) -> bytes | memoryview:
        at = bisect_right(self._starts, start) - 1
        if at < 0 or start < (prefetch := self._prefetches[at]).start or stop > prefetch.stop:
            return super()._bytes(start, stop)
        if not self._whole:
            prefetch.drop(start)
            prefetch.ask(stop + self._leads[at], min(self._leads[at] // 2, REQUEST_BYTES))
        return prefetch.read(start, stop)

    def close(self) -> None:
        for prefetch in getattr(self, "_prefetches", ()):
            prefetch.close()
        super().close()
