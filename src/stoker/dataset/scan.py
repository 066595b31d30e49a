"""Every row in order, in the caller's thread."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from stoker.columns.schema import Batch, dense_bytes
from stoker.dataset.layout import arrange, choose_order
from stoker.dataset.node import Node
from stoker.dataset.request import Context, Request, Turns
from stoker.dataset.stream import stream_in
from stoker.dataset.window import Window, by_node
from stoker.meter import Meter
from stoker.order.schedule import Drawing, Schedule
from stoker.order.state import Position


def _whole_batch(root: Node, request: Request) -> list[Batch]:
    return [root.read_whole(request)]


def scan(root: Node, size: int | None, read: Callable[[Node, Request], Iterable[Any]] = _whole_batch) -> Iterator[Any]:
    """Yields what `read` makes of each `size` rows."""
    if size is None:
        size = 1024 if root.schema is None else min(max((4 << 20) // (dense_bytes(root.schema) + 64), 1), 1 << 16)
    schedule, order = Schedule(size, False, rank=0, world_size=1, lanes=1), choose_order(root, None)
    if (stream := stream_in(root)) is not None:
        from stoker.dataset.strand import Mark, Share, Strand

        for numbers, given, _ in Strand(stream, Share(0, 0, 1, schedule, None), Mark()):
            yield from read(root, Request.of(numbers, Context(turns=Turns(), given=given)))
        return
    plan = schedule.plan(arrange(root, order, Drawing()), Position(), schedule.steps(root.count))
    waiting, held = plan.stays[::-1], list[tuple[int, Window]]()
    for step in range(plan.steps.count):
        held = [(stop, window) for stop, window in held if stop > step]
        while waiting and waiting[-1].first <= step:
            stay = waiting.pop()
            held.append((stay.stop, Window(stay.subject, stay.contents(), np.empty, np.empty)))
            while held[-1][1].loads:
                held[-1][1].loads.popleft()(Meter())
        context = Context(turns=Turns(), windows=by_node([window for _, window in held]))
        request = Request.of(plan.rows(step, step + 1)[0], context)
        yield from read(plan.subject, request)
