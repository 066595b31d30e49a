"""Dividing one large read among a loader's idle threads.

`prefetch` holds only a few large batches, and a few threads cannot copy as fast as a device can take.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from queue import SimpleQueue

from stoker.columns.batch import join
from stoker.columns.schema import Batch, Schema, dense_shape
from stoker.support.meter import Meter
from stoker.views.request import Request

_PART_BYTES = 16 << 20


def read_in_parts(read: Callable[[Request], Batch], schema: Schema, row_bytes: int, request: Request) -> Batch:
    """Return `read(request)`. The caller reads every part that no other thread has begun, so it waits for no queue."""
    context, rows = request.context, len(request.rows)
    count = min(-(-rows * row_bytes // _PART_BYTES), rows)
    if count < 2 or context.offer is None:
        return read(request)
    shapes = {name: shape for name, field in schema.items() if (shape := dense_shape(field)) is not None}
    whole = {name: request.place(name, (rows, *shape), schema[name].dtype) for name, shape in shapes.items()}
    parts = []
    for low, high in pairwise(rows * part // count for part in range(count + 1)):
        parts.append(request.slice(low, high).to({name: array[low:high] for name, array in whole.items()}))
        parts[-1].context = replace(context, meter=Meter())
    left, results = deque(enumerate(parts)), dict[int, Batch]()
    outcomes: SimpleQueue[BaseException | None] = SimpleQueue()

    def work() -> None:
        while _read_one(read, left, results, outcomes):
            pass

    context.meter.enter("read", "a large batch")
    before = context.meter.seconds["read"]
    context.offer(work, count - 1)
    work()
    # Every part ends before any failure is raised, as the memory may then be given to another batch.
    if errors := list(filter(None, [outcomes.get() for _ in range(count)])):
        raise errors.pop()
    # The time that the whole read took is shared among the stages that its parts spent theirs in.
    context.meter.enter("read", "a large batch")
    transforming = sum(part.context.meter.seconds["transform"] for part in parts)
    share = transforming / (sum(part.context.meter.total_seconds for part in parts) or 1)
    context.meter.seconds["transform"] += (moved := share * (context.meter.seconds["read"] - before))
    context.meter.seconds["read"] -= moved
    context.meter.decoded += sum(part.context.meter.decoded for part in parts)
    context.meter.needed += sum(part.context.meter.needed for part in parts)
    pieces = [results.pop(number) for number in range(count)]

    def is_in_place(name: str) -> bool:
        pairs = zip(pieces, parts, strict=True)
        return name in whole and all(piece[name] is (part.out or {})[name] for piece, part in pairs)

    return {
        name: whole[name] if is_in_place(name) else join([piece[name] for piece in pieces], context.allocate)
        for name in pieces[0]
    }


def _read_one(
    read: Callable[[Request], Batch],
    left: deque[tuple[int, Request]],
    results: dict[int, Batch],
    outcomes: SimpleQueue[BaseException | None],
) -> bool:
    try:
        number, request = left.popleft()
    except IndexError:
        return False
    try:
        results[number] = read(request)
        request.context.meter.rest()
    except BaseException as error:
        outcomes.put(error)
    else:
        outcomes.put(None)
    return True
