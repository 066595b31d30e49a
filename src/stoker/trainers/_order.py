"""Putting the results of an evaluation back into the dataset's order."""

from typing import Any

import numpy as np

from stoker.collate.grouping import ByLength, Packed
from stoker.columns.arrays import Indices
from stoker.columns.nested import changed
from stoker.dataset.dataset import view_of
from stoker.engine.builder import numbers_of
from stoker.loader.loader import Loader
from stoker.order.state import Position
from stoker.trainers._checks import is_flow, length_of
from stoker.views.flow_mix import mix_in
from stoker.views.unlisted import unlisted


def rows_by_step(loader: Loader) -> list[Indices] | None:
    """Return the rows of each of this rank's steps in the first epoch.

    It is None if they come in order anyway, or have no numbers, as those of a stream and packed ones have none.
    """
    size = loader.batch_size
    in_order = loader._options.shuffle is None and not isinstance(size, ByLength)
    if in_order or isinstance(size, Packed) or length_of(loader) is None:
        return None
    plan = loader._pipeline.planner.plan(loader._schedule(), Position()).plan
    if not plan.steps.count:
        return None
    rows, bounds = plan.rows(0, plan.steps.count)
    numbers = numbers_of(rows)
    # A shuffle numbers the rows of a list of files as if the list were sorted.
    if loader._options.shuffle is not None and (order := unlisted(view_of(loader.dataset)).order) is not None:
        numbers = order.inverse().at(numbers)
    return np.split(numbers, bounds[1:-1])


def check_predictable(loader: Loader) -> None:
    """Raise unless the loader's predictions can be matched to the dataset's rows."""
    options = loader._options
    if isinstance(loader.batch_size, Packed):
        problem = "Packed joins rows; give the loader a number or a ByLength as batch_size"
    elif options.skip_errors:
        problem = "skip_errors leaves rows out; pass skip_errors=0, and take the bad rows out of the dataset"
    elif options.shuffle is not None and length_of(loader) is None:
        problem = "shuffled rows of unknown number cannot be put back in order; pass shuffle=False"
    elif is_flow(loader) and (loader.world_size > 1 or isinstance(loader.batch_size, ByLength)):
        problem = "rows that are made on the fly lose it on several ranks or under ByLength; cache the dataset"
    elif mix_in(options.builder.root) is not None:
        problem = "a mix on the fly takes its parts in turn and repeats some; predict on each part"
    elif options.drop_last and (options.shuffle is not None or isinstance(loader.batch_size, ByLength)):
        problem = "drop_last leaves out rows from anywhere in it; pass drop_last=False"
    else:
        return
    raise ValueError(f"predict returns a result for each row of the dataset, in order, but {problem}")


def in_order(values: Any, rows: Indices) -> Any:
    """Sort each array that has an item for each of these rows by their numbers."""
    places = np.argsort(rows, kind="stable")
    return changed(values, lambda value: value[places] if np.shape(value)[:1] == places.shape else value)
