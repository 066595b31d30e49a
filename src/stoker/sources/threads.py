"""Threads for a pass over the data that no loader makes, such as the one that builds an index."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from stoker.errors import DataError

T = TypeVar("T")
MOST_THREADS = min(os.cpu_count() or 1, 8)


def in_threads(
    work: Callable[[Any], T], items: Iterable[Any], count: int, name: str = "stoker-index"
) -> Generator[T, None, None]:
    """As `map`, with few items in hand at a time. The failure that is raised is the earliest item's."""
    if count == 1:
        yield from map(work, items)
        return
    ahead: deque[Future[T]] = deque()
    with ThreadPoolExecutor(count, name) as threads:
        try:
            for item in items:
                ahead.append(threads.submit(work, item))
                if len(ahead) > count:
                    if ahead[0].exception():
                        break
                    yield ahead.popleft().result()
        except DataError:
            for waiting in ahead:
                waiting.result()
            raise
        for waiting in ahead:
            yield waiting.result()
