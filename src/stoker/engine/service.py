"""What a loader asks of a worker in another process, and what comes back. Processes and Ray speak this alike."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from stoker.columns.arrays import Array, is_tensor
from stoker.columns.nested import changed
from stoker.delivery.base import Delivery
from stoker.engine.builder import BadRow, BatchBuilder, Result, raising, runs_user_code
from stoker.messages import name_of
from stoker.order.schedule import Drawing
from stoker.runner.processes.arena import is_shared
from stoker.support.meter import Meter
from stoker.views.leaf import Leaf
from stoker.views.request import Context
from stoker.views.user_code import Transform, UserCode
from stoker.views.view import View


class Work(NamedTuple):
    """A run of batches to make."""

    epoch: int
    drawing: Drawing
    pieces: Array
    bounds: Sequence[int]
    given: dict[int, Any]

    @staticmethod
    def of(builder: BatchBuilder, pieces: Array, bounds: Sequence[int], context: Context) -> "Work":
        return Work(context.epoch, builder.root.drawing, pieces, bounds, context.given)


class Outcome(NamedTuple):
    """What was made before any failure. `value` is whatever else the worker has to say."""

    results: list[Result]
    error: BaseException | None
    meter: Meter
    value: Any = None

    def delivered(self, delivery: Delivery, meter: Meter) -> Iterator[Result]:
        """Return an iterator that gives the results as the loader delivers them, and then raises the failure."""
        meter.enter("deliver", "the framework")
        # The worker's clock ran while this one waited, and while this one worked for it.
        meter.seconds.clear()
        meter.add(self.meter)
        meter.held = self.meter.held
        results = ((delivery.batch(batch), size, bad_rows) for batch, size, bad_rows in self.results)
        return results if self.error is None else chain(results, raising(self.error))


class Service:
    """A worker's side. Each worker is sent one copy."""

    def __init__(self, builder: BatchBuilder, root: View, seed: int, skip_errors: int) -> None:
        self.builder, self.seed, self._skip_errors = builder.over(root, Delivery()), seed, skip_errors

    def start(self, portable: Callable[[BaseException], BaseException]) -> None:
        """Get ready in the worker. `portable` makes an error fit to be sent back."""
        self._portable = portable
        self.in_epoch: Callable[[Drawing], View] = lru_cache(2)(self.builder.root.in_epoch)

    def context(self, **fields: Any) -> Context:
        return Context(self.seed, explains=not self._skip_errors, skip_errors=self._skip_errors, **fields)

    def make(self, work: Work, context: Context) -> Outcome:
        context.epoch, context.given = work.epoch, work.given

        def run() -> Iterator[Result]:
            copies = len(work.bounds) > 2 and (self.builder.collator.function or self.builder.root.form == "finished")
            builder = self.builder.over(self.in_epoch(work.drawing), _Snapshot() if copies else None)
            return builder.run(work.pieces, work.bounds, context)

        return self.outcome(run, context)

    def outcome(self, run: Callable[[], Iterator[Result]], context: Context) -> Outcome:
        results, error = list[Result](), None
        try:
            for batch, size, bad_rows in run():
                results.append((batch, size, [BadRow(where, self._portable(bad)) for where, bad in bad_rows]))
        except Exception as failure:
            error = self._portable(failure)
        context.meter.rest()
        return Outcome(results, error, context.meter)


class _Snapshot(Delivery):
    """A job's batches are sent together, and by then the user's code may have refilled one that it has kept."""

    def batch(self, batch: Any) -> Any:
        return changed(batch, _copied)


def _copied(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value if is_shared(value) else value.copy("K")
    return value.clone() if is_tensor(value) and not value.is_sparse else value


def users_code(builder: BatchBuilder) -> dict[str, Any]:
    """Return the user's functions and objects by name, for messages about what cannot be pickled."""
    found = (*map(_code_of, builder.root.walk()), builder.collator.function)
    return {name_of(code): code for code in found if code is not None}


def _code_of(view: View) -> Any:
    if isinstance(view, UserCode):
        return view.function if isinstance(view, Transform) else getattr(view, "thing", None)
    return view.source if isinstance(view, Leaf) and runs_user_code(view) else None
