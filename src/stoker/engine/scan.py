"""Every row in order, in the caller's thread."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from stoker.columns.schema import Batch, dense_bytes
from stoker.engine.window import Window, by_view
from stoker.order.schedule import Drawing, Schedule
from stoker.order.state import Position
from stoker.support.meter import Meter
from stoker.views.layout import arrange, choose_order
from stoker.views.request import Context, Request, Turns
from stoker.views.stream import stream_in
from stoker.views.view import View


def _whole_batch(root: View, request: Request) -> list[Batch]:
    return [root.read_whole(request)]


def scan(root: View, size: int | None, read: Callable[[View, Request], Iterable[Any]] = _whole_batch) -> Iterator[Any]:
    """Yields what `read` makes of each `size` rows."""
    if size is None:
        size = 1024 if root.schema is None else min(max((4 << 20) // (dense_bytes(root.schema) + 64), 1), 1 << 16)
    schedule, order = Schedule(size, False, rank=0, world_size=1, lanes=1), choose_order(root, None)
    if (stream := stream_in(root)) is not None:
        from stoker.engine.stream_reader import Mark, Share, StreamReader

        for numbers, given, _ in StreamReader(stream, Share(0, 0, 1, schedule, None), Mark()):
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
        context = Context(turns=Turns(), windows=by_view([window for _, window in held]))
        request = Request.of(plan.rows(step, step + 1)[0], context)
        yield from read(plan.subject, request)
