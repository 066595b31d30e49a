"""An object as a file."""

import errno
import io
import os
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, cast

import numpy as np
from numpy.typing import NDArray

from stoker import _kernels
from stoker.errors import DataError
from stoker.storage.files import Extent, File, Indices
from stoker.storage.remote.ahead import ask_for, cover, expecting, held, merged, part_of
from stoker.storage.remote.reading import Request, current
from stoker.storage.remote.streams import Onward
from stoker.storage.remote.urls import Url

# Headers and footers are parsed in many small reads, so the pages around those are kept.
_PAGE_BYTES, _MOST_PAGES, _SMALL_BYTES = 16 << 10, 512, 64 << 10
# What is read of one file as it is opened is asked for of so many of the next.
_FILES_AHEAD = 32

# There is no lock: a race only fetches a page twice, or drops one early.
_pages: OrderedDict[tuple[str, str, int], Request] = OrderedDict()
os.register_at_fork(after_in_child=_pages.clear)


@dataclass(frozen=True)
class RemoteFile(File):
    path: Url
    identity: str = ""
    remote = True

    @staticmethod
    def of(url: Url) -> "RemoteFile":
        if (entry := url.store.entry(url.key)) is None:
            raise FileNotFoundError(errno.ENOENT, "No such object; check the address", str(url))
        return RemoteFile(url, entry.size, identity=url.store.identity(url.key))

    def __repr__(self) -> str:
        return f"RemoteFile({self.path}, {self.size})"

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteFile, (self.path, self.size, None, None, self.identity)

    def check(self) -> None:
        """Every answer is checked as it comes."""

    def _read(self, offset: int, count: int) -> bytes:
        stop = self.size if count < 0 else min(offset + count, self.size)
        if offset >= stop:
            return b""
        if stop - offset > _SMALL_BYTES or held(self.path, offset, stop):
            return b"".join(part_of(request, offset, stop) for request in cover(self.path, offset, stop))
        pages = _paged(self.path, self.size, offset, stop)
        self._go_before(offset, stop)
        return b"".join(part_of(one, max(at, offset), min(at + _PAGE_BYTES, stop)) for at, one in pages.items())

    def hint(self, offset: int, count: int) -> None:
        if count <= _SMALL_BYTES and 0 <= offset < self.size:
            _paged(self.path, self.size, offset, min(offset + count, self.size))

    def _go_before(self, start: int, stop: int) -> None:
        """The first file of a series is read to tell its format, so only the later ones show a habit."""
        task = current()
        place, from_end = task.places.get(self.path, 0), stop > _SMALL_BYTES
        if not place or (from_end and start < self.size - _SMALL_BYTES):
            return
        for url in task.series[place + 1 : place + 1 + min(place * 8, _FILES_AHEAD)]:
            if isinstance(url, Url) and (entry := url.store.known.get(url.key)):
                shift = (entry.size - self.size) * from_end
                _paged(url, entry.size, max(start + shift, 0), min(stop + shift, entry.size))

    def stream(self) -> BinaryIO:
        return cast(BinaryIO, io.BufferedReader(Onward(self), _PAGE_BYTES))

    def read_ranges(self, offsets: Indices, sizes: Indices, out: NDArray[Any]) -> None:
        if (sizes < 0).any() or int(sizes.sum()) != out.nbytes or (offsets < 0).any():
            raise ValueError("the ranges do not fill out")
        if ((offsets > self.size - sizes) & (sizes > 0)).any():
            raise DataError(f"{self.path} is cut short; copy or write it again")
        if not out.nbytes:
            return
        offsets, sizes, flat = offsets[sizes > 0], sizes[sizes > 0], out.reshape(-1).view(np.uint8)
        starts, stops = merged(offsets, sizes)
        places = np.append(0, np.cumsum(stops - starts))
        exact = places[-1] == len(flat) and bool((offsets[1:] >= (offsets + sizes)[:-1]).all())
        fetched, at = flat if exact else np.empty(places[-1], np.uint8), 0
        with expecting([Extent(self, starts, stops - starts)]):
            for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
                for request in held(self.path, start, stop):
                    part = np.frombuffer(part_of(request, start, stop), np.uint8)
                    fetched[at : at + len(part)] = part
                    at += len(part)
        if not exact:
            owners = starts.searchsorted(offsets, "right") - 1
            _kernels.gather_ragged(
                fetched, places[owners] + offsets - starts[owners], np.append(0, sizes.cumsum()), flat
            )


def _paged(url: Url, size: int, start: int, stop: int) -> dict[int, Request]:
    """A request for each page of a range. Those that are missing come in one."""
    names = {at: (url.store.nonce, url.key, at) for at in range(start - start % _PAGE_BYTES, stop, _PAGE_BYTES)}
    pages = {at: page for at, name in names.items() if (page := _pages.pop(name, None)) and _is_sound(page.future)}
    if missing := [at for at in names if at not in pages]:
        if failure := current().failure:
            raise failure
        pages |= dict.fromkeys(missing, ask_for(url, missing[0], min(missing[-1] + _PAGE_BYTES, size)))
    for at, name in names.items():
        _pages[name] = pages[at]
    with suppress(KeyError):
        while len(_pages) > _MOST_PAGES:
            _pages.popitem(last=False)
    return {at: pages[at] for at in names}


def _is_sound(future: Any) -> bool:
    return not future.done() or not (future.cancelled() or future.exception())
