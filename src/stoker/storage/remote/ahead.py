"""Requesting bytes before they are read."""

import threading
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker import _kernels
from stoker.storage.remote import loop
from stoker.storage.remote.reading import Request, current, reading
from stoker.storage.remote.urls import Url, located

Indices: TypeAlias = NDArray[np.int64]

# A gap of this size costs less to fetch than another request does.
_GAP_BYTES = 16 << 10
REQUEST_BYTES = 4 << 20
_MOST_AHEAD_BYTES = 64 << 20


class FileLike(Protocol):
    """What this package needs of a `File`."""

    @property
    def path(self) -> str: ...
    @property
    def size(self) -> int: ...
    @property
    def remote(self) -> bool: ...
    def read(self, offset: int, count: int) -> bytes: ...


# An `Extent` is one of these: a file, and the offsets and sizes of some ranges of it.
Ranges: TypeAlias = tuple[FileLike, Indices, Indices]


def merged(offsets: Indices, sizes: Indices) -> tuple[Indices, Indices]:
    """Return the starts and the stops of rising ranges that cover these, with small gaps closed."""
    offsets, sizes = offsets[sizes > 0], sizes[sizes > 0]
    if not len(offsets):
        return offsets, offsets
    order = slice(None) if (offsets[1:] >= offsets[:-1]).all() else np.argsort(offsets, kind="stable")
    starts, reach = offsets[order], np.maximum.accumulate((offsets + sizes)[order])
    gap = starts[1:] > reach[:-1] + _GAP_BYTES
    return starts[np.append(True, gap)], reach[np.append(gap, True)]


def ask_for(url: Url, start: int, stop: int) -> Request:
    return Request(start, stop, url.store.get(url.key, start, stop), url)


def requested(url: Url, start: int, stop: int) -> list[Request]:
    """Return the requests in this read's context that overlap a range."""
    made = current().requests.get((url.store, url.key), [])
    first = bisect_right(made, start, key=lambda request: request.stop)
    return made[first : bisect_right(made, stop - 1, key=lambda request: request.start)]


def cover(url: Url, start: int, stop: int) -> list[Request]:
    """Return rising requests that cover a range. Those that this read's context lacks are made now."""
    if failure := current().failure:
        raise failure
    requests = []
    for made in [*requested(url, start, stop), Request(stop, stop, None)]:
        if (gap := made.start - start) > 0:
            count = -(-gap // REQUEST_BYTES)
            edges = pairwise(start + gap * at // count for at in range(count + 1))
            requests += [ask_for(url, low, high) for low, high in edges]
        requests.append(made)
        start = made.stop
    return requests[:-1]


def part_of(request: Request, start: int, stop: int) -> memoryview:
    """Wait for a request, and return those of its bytes that lie in a range of the object."""
    data: memoryview = loop.wait(request.future, lambda: ask_for(request.url, request.start, request.stop).future)
    return data[max(start - request.start, 0) : stop - request.start]


def gather(file: FileLike, offsets: Indices, sizes: Indices, out: NDArray[np.uint8]) -> None:
    """Lay ranges end to end in `out`. They may be in any order, and none is empty."""
    url, (starts, stops) = located(file.path), merged(offsets, sizes)
    places = np.append(0, np.cumsum(stops - starts))
    exact = places[-1] == len(out) and bool((offsets[1:] >= (offsets + sizes)[:-1]).all())
    fetched, at = out if exact else np.empty(places[-1], np.uint8), 0
    with expecting([(file, starts, stops - starts)]):
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            for request in requested(url, start, stop):
                part = np.frombuffer(part_of(request, start, stop), np.uint8)
                fetched[at : at + len(part)] = part
                at += len(part)
    if not exact:
        owners = starts.searchsorted(offsets, "right") - 1
        _kernels.gather_ragged(fetched, places[owners] + offsets - starts[owners], np.append(0, sizes.cumsum()), out)


def _ask(extents: Iterable[Ranges]) -> dict[object, list[Request]]:
    """Return, by object, the requests of this read's context, with new ones for the bytes that those lack."""
    by_file: dict[Any, list[tuple[Indices, Indices]]] = {}
    for file, offsets, sizes in extents:
        if file.remote:
            by_file.setdefault(file, []).append((offsets, sizes))
    asked: dict[object, list[Request]] = {}
    for file, own in by_file.items():
        offsets, sizes = map(np.concatenate, zip(*own, strict=True))
        offsets = np.clip(offsets, 0, file.size)
        starts, stops = merged(offsets, np.minimum(sizes, file.size - offsets))
        name = file.path.store, file.path.key
        made = [one for span in zip(starts.tolist(), stops.tolist(), strict=True) for one in cover(file.path, *span)]
        asked[name] = sorted({*made, *current().requests.get(name, ())})
    return asked


def _futures(requests: dict[object, list[Request]]) -> list[Any]:
    return [request.future for own in requests.values() for request in own]


@contextmanager
def expecting(extents: Iterable[Ranges]) -> Iterator[None]:
    """Request these bytes all at once. Reads inside the context use those requests."""
    with reading() as context:
        context.requests |= _ask(extents)
        try:
            yield
        except BaseException:
            if context.failure is not None:
                loop.cancel(_futures(context.requests))
            raise


class Prefetcher:
    """Requests what some steps will read, in their order and a bounded way ahead of them. Thread-safe.

    Requests are made only as a step starts, so they cease when the steps do.
    """

    def __init__(self, steps: Sequence[Callable[[], Iterable[Ranges]]], stopped: Callable[[], bool]) -> None:
        self._steps, self._stopped, self._next, self._lock = steps, stopped, 0, threading.Lock()
        self._asked: dict[int, dict[object, list[Request]]] = {}
        weakref.finalize(self, _cancel, self._asked).atexit = False

    def run(self, step: int, work: Callable[..., None], *arguments: Any) -> None:
        with reading(stopped=self._stopped) as context:
            try:
                with self._lock:
                    self._advance(step)
                    context.requests = self._asked.pop(step, {})
                work(*arguments)
            except BaseException:
                if context.failure is not None:
                    with self._lock:
                        _cancel(self._asked | {step: context.requests})
                        self._asked.clear()
                        self._next = len(self._steps)
                raise

    def _advance(self, step: int) -> None:
        waiting = [request for asked in self._asked.values() for own in asked.values() for request in own]
        size, pending = sum(one.stop - one.start for one in waiting), sum(not one.future.done() for one in waiting)
        while self._next < len(self._steps):
            if self._next > step and (size >= _MOST_AHEAD_BYTES or pending >= 2 * loop.IN_FLIGHT):
                return
            try:
                asked = _ask(self._steps[self._next]())
            except Exception:
                # It is only a hint. Damage is met again, and reported, by the step itself.
                asked = {}
            self._asked[self._next] = asked
            self._next += 1
            size += sum(one.stop - one.start for own in asked.values() for one in own)
            pending += sum(map(len, asked.values()))


def _cancel(asked: dict[int, dict[object, list[Request]]]) -> None:
    for requests in list(asked.values()):
        loop.cancel(_futures(requests))
