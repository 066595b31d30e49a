"""Splits that follow a column: of classes, which all parts share alike, or of groups, which stay whole."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from stoker import arguments
from stoker.columns.arrays import Array, computable
from stoker.columns.schema import Batch, Column, field_of
from stoker.dataset.scans import summaries
from stoker.dataset.tables.groups import parts_by_group
from stoker.dataset.tables.strata import parts_by_class
from stoker.errors import DataError
from stoker.views import splitting, subsets
from stoker.views.columns import select
from stoker.views.encode import items_of
from stoker.views.unlisted import Unlisted, unlisted
from stoker.views.view import View

# With more classes than this, and under two rows in each, the column is taken for a measurement or a name.
_FEW_CLASSES = 100
# A batch's different values, in the order in which they first come, and the position of each row's among them.
_Labels = tuple[list[Any], Array]


def split_by(view: View, counts: Sequence[int], seed: int | None, stratify: Any, groups: Any) -> list[View]:
    """Scan the columns that `stratify` and `groups` name, and return the parts. They keep the order without a seed."""
    class_names, group_names = _names("stratify", stratify), _names("groups", groups)
    if not class_names and not group_names:
        return splitting.split(view, counts, seed)
    if len(group_names) > 1:
        raise ValueError(f"groups takes one column, not {list(group_names)}; make one of them with map")
    if not group_names:
        splitting.refuse_overlaps(view, counts)
    natural, order = Unlisted(view) if seed is None else unlisted(view)
    labels = _scan(natural, tuple(dict.fromkeys(class_names + group_names)))
    if not view.count:
        return splitting.split(view, counts, seed)
    classes = _classes(labels, class_names) if class_names else None
    if group_names:
        parts = parts_by_group(_groups(natural, group_names[0], *labels[group_names[0]]), classes, counts, seed)
    else:
        assert classes is not None
        parts = parts_by_class(classes, counts, seed)
    rows = [np.flatnonzero(parts == part) for part in range(len(counts))]
    splitting.refuse_shared_rows(natural, rows)
    return splitting.parts_of(view, rows, order)


def _names(argument: str, given: Any) -> tuple[str, ...]:
    if given is None:
        return ()
    names = given if isinstance(given, list | tuple) else [given]
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(
            f'{argument} takes the name of a column, as in {argument}="label", not {given!r:.60}; '
            "stoker.zip adds an array to a dataset as a column"
        )
    return arguments.column_names(argument, names)


def _scan(view: View, names: tuple[str, ...]) -> dict[str, _Labels]:
    """Return the labels of each column, over all rows."""
    codes: dict[str, dict[Any, int]] = {name: {} for name in names}
    rows: dict[str, Array] = {name: np.empty(view.count, subsets.narrowest(view.count)) for name in names}
    done = 0
    for batch in summaries(select(view, names), _labels_of, None, "Splitting"):
        for name, (values, positions) in batch.items():
            own = np.array([codes[name].setdefault(value, len(codes[name])) for value in values], np.int64)
            rows[name][done : done + len(positions)] = own[positions]
        done += len(positions)
    return {name: (list(codes[name]), _narrowed(rows[name], len(codes[name]))) for name in names}


def _narrowed(codes: Array, count: int) -> Array:
    """Return codes in 16 bits if they fit, since NumPy sorts those in linear time."""
    return codes.astype(np.uint16) if count <= 1 << 16 else codes


def _labels_of(batch: Batch) -> dict[str, _Labels]:
    return {name: _labels_in(name, _one_a_row(name, column)) for name, column in batch.items()}


def _labels_in(name: str, column: Array | list[Any]) -> _Labels:
    if type(column) is np.ndarray:
        values, firsts, positions = np.unique(computable(column), return_index=True, return_inverse=True)
        order = np.argsort(firsts)
        return items_of(values[order]), np.argsort(order)[positions]
    codes: dict[Any, int] = {}
    try:
        found = [codes.setdefault(item, len(codes)) for item in items_of(column)]
    except TypeError as error:
        raise DataError(f"column {name!r} holds no categories ({error}); make strings of it with map") from None
    return list(codes), np.array(found, np.int64)


def _one_a_row(name: str, column: Column) -> Array | list[Any]:
    """Return a value for each row. A row may repeat its value, as a window inside one episode does."""
    problem = partial(_several_values, name, column)
    if isinstance(column, list):
        if {list, tuple}.isdisjoint(map(type, column)):
            return column
        if not all(isinstance(row, list) and row and row.count(row[0]) == len(row) for row in column):
            raise problem()
        return [row[0] for row in column]
    if not isinstance(column, np.ndarray) or not column.size:
        raise problem()
    rows = column.reshape(len(column), -1)
    if rows.shape[1] > 1 and ((rows != rows[:, :1]) & ((rows == rows) | (rows == rows)[:, :1])).any():
        raise problem()
    return rows[:, 0]


def _several_values(name: str, column: Column) -> DataError:
    return DataError(
        f"a row of column {name!r}, which is {field_of(column)}, has several values, and split needs one for each "
        "row; make such a column with map, or if the rows are windows, split before sliding"
    )


def _classes(labels: dict[str, _Labels], names: tuple[str, ...]) -> Array:
    """Return a code for each row's combination of values."""
    values, classes = labels[names[0]]
    count = len(values)
    for values, codes in map(labels.__getitem__, names[1:]):
        pairs, classes = np.unique(classes.astype(np.int64) * len(values) + codes, return_inverse=True)
        count = len(pairs)
    if count > max(len(classes) // 2, _FEW_CLASSES):
        raise ValueError(
            f"stratify needs classes, and {' with '.join(map(repr, names))} has {count:,} different values in "
            f"{len(classes):,} rows; put numbers into bins with map, or use groups= to keep equal values together"
        )
    return _narrowed(classes, count)


def _groups(view: View, name: str, values: list[Any], codes: Array) -> Array:
    if None in values:
        raise DataError(
            f"column {name!r} is null in {view.locate(int((codes == values.index(None)).argmax()))}, so that row's "
            f"group is not known; fill_null({{{name!r}: ...}}) makes one group of all such rows"
        )
    return codes
