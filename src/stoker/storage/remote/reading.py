"""What the requests of one read share: its stores, the bytes that were requested ahead, and its failure."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Abandoned(BaseException):
    """Raised to end a read whose bytes nobody wants any more."""


class Request(NamedTuple):
    """Some of an object's bytes, and the future of a buffer that holds them."""

    start: int
    stop: int
    future: Any
    url: Any = None


@dataclass(eq=False)
class ReadContext:
    # The stores by bucket or site, which are needed for an address that has become a plain string.
    stores: dict[str, Any] = field(default_factory=dict)
    # The user's `storage_options`, while files are opened.
    options: Any = None
    stopped: Callable[[], bool] = bool
    # Each object's requests rise, and do not overlap.
    requests: dict[object, list[Request]] = field(default_factory=dict)
    # Files that are being opened in this order, and the place of each.
    series: Sequence[str] = ()
    places: dict[str, int] = field(default_factory=dict)
    failure: BaseException | None = None
    # Whether reads must do without other threads. They may use `pages`, and they note their `small_reads`.
    blocking: bool = False
    pages: dict[tuple[str, str, int], Request] = field(default_factory=dict)
    small_reads: list[tuple[int, int]] = field(default_factory=list)


class _Current(threading.local):
    reading: ReadContext | None = None


_current = _Current()


def current() -> ReadContext:
    """Return this thread's context, or an empty one if it is in none."""
    return _current.reading or ReadContext()


@contextmanager
def reading(stores: Iterable[Any] = (), stopped: Callable[[], bool] | None = None) -> Iterator[ReadContext]:
    """Enter a new context. If a request fails, raise that error, which a decoder may have hidden or misread."""
    outer = _current.reading
    this = _current.reading = ReadContext() if outer is None else ReadContext(**vars(outer))
    this.stores, this.requests = this.stores | {store.root: store for store in stores}, dict(this.requests)
    if stopped is not None and outer is None:
        this.stopped = stopped
    try:
        yield this
    except Exception:
        if this.failure is None:
            raise
    finally:
        _current.reading = outer
        if outer is not None:
            outer.failure = this.failure
    if this.failure is not None:
        raise this.failure
