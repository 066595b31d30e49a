"""Reading a range of an object. Headers and footers are parsed in many small reads, so their pages are kept.

An ordinary read waits for the thread that makes requests. A blocking read makes its own, and takes no lock that an
ordinary read takes. It is for a caller that holds a lock which a finalizer may need, as h5py does: the garbage
collector can stop any other thread at any place until that lock is free.
"""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

from stoker.storage.remote.ahead import ask_for, cover, part_of, requested
from stoker.storage.remote.reading import Request, current, reading
from stoker.storage.remote.urls import Url
from stoker.support.forks import PerProcess
from stoker.support.lru import LRU

PAGE_BYTES, _MOST_PAGES, _SMALL_BYTES = 16 << 10, 512, 64 << 10
# What is read of one file as it is opened is requested for up to this many of the next files.
_FILES_AHEAD = 32

# A page is named by its store's nonce, its object's key and its offset.
_Pages: TypeAlias = LRU[tuple[str, str, int], Request]
_pages: PerProcess[_Pages] = PerProcess(partial(LRU, _MOST_PAGES))
_blocking_pages: PerProcess[_Pages] = PerProcess(partial(LRU, _MOST_PAGES))


def read(url: Url, size: int, start: int, stop: int) -> bytes:
    """Return a range, which is not empty, of an object of `size` bytes."""
    context, is_small = current(), stop - start <= _SMALL_BYTES
    made = requested(url, start, stop)
    if context.blocking:
        if _have_arrived(made, start, stop):
            return b"".join(part_of(request, start, stop) for request in made)
        if not is_small:
            return bytes(url.store.get_blocking(url.key, start, stop))
    elif made or not is_small:
        return b"".join(part_of(request, start, stop) for request in cover(url, start, stop))
    pages = _request_pages(url, size, start, stop)
    if context.blocking:
        context.small_reads.append((start, stop))
    else:
        _prefetch_next_files(url, size, start, stop)
    return b"".join(part_of(page, max(at, start), min(at + PAGE_BYTES, stop)) for at, page in pages.items())


def hint(url: Url, size: int, offset: int, count: int) -> None:
    """Request the pages of a small range that will be read soon."""
    if count <= _SMALL_BYTES and 0 <= offset < size:
        _request_pages(url, size, offset, min(offset + count, size))


@contextmanager
def around_blocking_reads(url: Url, size: int) -> Iterator[None]:
    """Do the parts of an object's blocking reads that need the shared thread, before and after their lock is held.

    First it waits for what has been requested of the object, so that they find it. Last it prefetches for the next
    files. Blocking reads work without it, but fetch everything themselves.
    """
    with reading() as context:
        own = url.store.nonce, url.key
        context.pages = {name: page for name, page in _pages.get().items() if name[:2] == own and _is_usable(page)}
        context.small_reads = []
        for request in (*context.pages.values(), *requested(url, 0, size)):
            part_of(request, 0, size)
        yield
        for start, stop in context.small_reads:
            _prefetch_next_files(url, size, start, stop)


def _request_pages(url: Url, size: int, start: int, stop: int) -> dict[int, Request]:
    """Return a request for each page of a range, by offset. The pages that are missing share one new request."""
    context = current()
    kept = (_blocking_pages if context.blocking else _pages).get()
    names = {at: (url.store.nonce, url.key, at) for at in range(start - start % PAGE_BYTES, stop, PAGE_BYTES)}
    found = {at: kept.get(name) or context.pages.get(name) for at, name in names.items()}
    pages = {at: page for at, page in found.items() if page and _is_usable(page)}
    if missing := [at for at in names if at not in pages]:
        if context.failure is not None:
            raise context.failure
        span = missing[0], min(missing[-1] + PAGE_BYTES, size)
        pages |= dict.fromkeys(missing, (_fetch_blocking if context.blocking else ask_for)(url, *span))
    for at, name in names.items():
        kept.put(name, pages[at])
    return {at: pages[at] for at in names}


def _fetch_blocking(url: Url, start: int, stop: int) -> Request:
    future: Future[Any] = Future()
    future.set_result(url.store.get_blocking(url.key, start, stop))
    return Request(start, stop, future, url)


def _prefetch_next_files(url: Url, size: int, start: int, stop: int) -> None:
    """Request the same part of the files that will be opened next.

    The first file of a series is read to tell its format, so only the later ones show what each will be asked for.
    """
    context = current()
    place, from_end = context.places.get(url, 0), stop > _SMALL_BYTES
    if not place or (from_end and start < size - _SMALL_BYTES):
        return
    for later in context.series[place + 1 : place + 1 + min(place * 8, _FILES_AHEAD)]:
        if isinstance(later, Url) and (entry := later.store.known.get(later.key)):
            shift = (entry.size - size) * from_end
            _request_pages(later, entry.size, max(start + shift, 0), min(stop + shift, entry.size))


def _is_usable(request: Request) -> bool:
    """Say whether a request has its bytes, or may still get them."""
    future = request.future
    return not future.done() or not (future.cancelled() or future.exception())


def _have_arrived(requests: list[Request], start: int, stop: int) -> bool:
    """Say whether rising requests, which do not overlap, already hold all of a range."""
    arrived = [request for request in requests if request.future.done() and _is_usable(request)]
    return sum(min(request.stop, stop) - max(request.start, start) for request in arrived) == stop - start
