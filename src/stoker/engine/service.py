"""What another process has made, on its way back."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stoker.columns import ragged
from stoker.columns.arrays import Array, is_tensor
from stoker.columns.nested import changed
from stoker.columns.schema import Batch
from stoker.delivery.base import Delivery
from stoker.engine.builder import BadRow, BatchBuilder, Result, runs_user_code
from stoker.messages import name_of
from stoker.runner.processes.arena import is_shared
from stoker.support.meter import Meter
from stoker.views.leaf import Leaf
from stoker.views.request import Context
from stoker.views.user_code import Transform, UserCode
from stoker.views.view import View


def run_job(builder: BatchBuilder, rows: Array, bounds: list[int], context: Context, results: list[Result]) -> None:
    """A job's batches are sent together, and the user's code may have written to one's arrays again by then."""
    (builder.over(builder.root, _Snapshot()) if len(bounds) > 2 else builder).run(rows, bounds, context, results)


class _Snapshot(Delivery):
    def batch(self, batch: Any) -> Any:
        return changed(batch, _copied)


def _copied(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return value if is_shared(value) else value.copy("K")
    return value.clone() if is_tensor(value) and not value.is_sparse else value


class Outcome(NamedTuple):
    """What was made before a failure is still delivered."""

    results: list[Result]
    error: BaseException | None
    meter: Meter
    value: Any

    @staticmethod
    def of(
        work: Callable[[Context, list[Result]], Any],
        context: Context,
        portable: Callable[[BaseException], BaseException],
    ) -> "Outcome":
        results, value, error = list[Result](), None, None
        try:
            value = work(context, results)
        except Exception as failure:
            error = portable(failure)
        context.meter.enter("done", "nothing")
        results = [(batch, size, [BadRow(at, portable(bad)) for at, bad in rows]) for batch, size, rows in results]
        return Outcome(results, error, context.meter, value)

    def deliver(self, builder: BatchBuilder, meter: Meter, results: list[Result]) -> Any:
        meter.enter("deliver", "the framework")
        # The other's clock ran while this one waited, and while this one worked for it.
        meter.seconds = {}
        meter.add(self.meter)
        results += [(builder.delivery.batch(batch), size, bad_rows) for batch, size, bad_rows in self.results]
        if self.error is not None:
            raise self.error
        return self.value


def users_code(builder: BatchBuilder) -> dict[str, Any]:
    """By name."""
    found = (*map(_code_of, builder.root.walk()), builder.collate_fn)
    return {name_of(code): code for code in found if code is not None}


def _code_of(view: View) -> Any:
    if isinstance(view, UserCode):
        return view.function if isinstance(view, Transform) else getattr(view, "thing", None)
    return view.source if isinstance(view, Leaf) and runs_user_code(view) else None


def gathered(batch: Batch) -> Batch:
    """Fit to be sent. A `Scattered` would take all of its source along."""
    lazy = {name: column for name, column in batch.items() if isinstance(column, ragged.Scattered)}
    return batch | {name: ragged.unchecked(column.values, column.offsets) for name, column in lazy.items()}
