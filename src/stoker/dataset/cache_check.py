"""Running a few rows again, to see whether a cache's entry still has what the user's code gives."""

from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np

from stoker.columns.arrays import Indices
from stoker.columns.schema import Batch
from stoker.views.request import Context, Request, Turns
from stoker.views.view import View

# Rows are taken in runs, since each place may cost a whole block of the source.
_RUNS, _RUN_ROWS = 8, 3
_GOLDEN = 0.6180339887
# How far two machines' floats may differ, relative to their size: by the bytes of a float, or by its name.
_TOLERANCES = {4: 2.0**-23 * 64, 8: 2.0**-52 * 4096}
_HALF_TOLERANCES = {"float16": 2.0**-10 * 2, "bfloat16": 2.0**-7 * 2}


class Rerun:
    """Runs each set of rows at most once, however many entries are compared with it."""

    def __init__(self, root: View, batch_size: int) -> None:
        self._root, self._batch_size, self._rows = root, batch_size, _spread(root.count)
        self._results: dict[bytes, Batch] = {}
        self._doubted: Indices | None = None

    def agrees_with(self, entry: View) -> bool:
        if not len(self._rows):
            return True
        wrong = self._rows
        # A function that needs whole batches may fail here. Any other failure comes again below.
        with suppress(Exception):
            wrong = self._rows[_differing(self._fresh(self._rows), _read(entry, self._rows))]
        # A row may depend on the others of its batch, so only the batch that it was made in can condemn it.
        for start in np.unique(np.append(wrong[:1], wrong[-1:]) // self._batch_size * self._batch_size).tolist():
            rows = np.arange(start, min(start + self._batch_size, self._root.count))
            if _differing(self._fresh(rows), _read(entry, rows)).any():
                self._doubted = rows
                return False
        return True

    def is_unsteady(self) -> bool:
        """Return whether rows that differed from an entry's differ from themselves when they are run once more."""
        rows = self._doubted
        return rows is not None and bool(_differing(_read(self._root, rows), self._fresh(rows)).any())

    def _fresh(self, rows: Indices) -> Batch:
        if (key := rows.tobytes()) not in self._results:
            self._results[key] = deepcopy(_read(self._root, rows))  # the code may use its buffers again
        return self._results[key]


def _read(view: View, rows: Indices) -> Batch:
    return view.read_whole(Request.of(rows, Context(turns=Turns())))


def _spread(count: int) -> Indices:
    """Return the first and last rows and some between, at uneven steps so that no pattern in the data hides."""
    if count <= _RUNS * _RUN_ROWS:
        return np.arange(count)
    between = np.arange(_RUNS - 2)
    shares = np.append([0, 1], (between + (between + 1) * _GOLDEN % 1) / len(between))
    starts = (shares * (count - _RUN_ROWS)).astype(np.int64)
    return np.unique(starts[:, None] + np.arange(_RUN_ROWS))


def _differing(fresh: Batch, stored: Batch) -> np.ndarray[Any, np.dtype[np.bool_]]:
    """Return for each row whether it differs."""
    differs = np.full(len(next(iter(stored.values()))), list(fresh) != list(stored))
    for name in () if differs.any() else stored:
        column = stored[name]
        # Rounding errors follow the size of the terms, which may be far above that of a result near zero.
        usual = 0.0 if isinstance(column, list) else _usual_size(getattr(column, "values", column))
        differs |= [not _same(new, old, usual) for new, old in zip(fresh[name], column, strict=True)]
    return differs


def _tolerance(dtype: np.dtype[Any]) -> float:
    if dtype.name in _HALF_TOLERANCES or dtype.kind not in "fc":
        return _HALF_TOLERANCES.get(dtype.name, 0.0)
    return _TOLERANCES[min(dtype.itemsize // (2 if dtype.kind == "c" else 1), 8)]


def _usual_size(values: Any) -> float:
    if not _tolerance(values.dtype):
        return 0.0
    sizes = np.abs(values.reshape(-1)[:: values.size // 4096 + 1].astype(np.complex128))
    sizes = np.sort(sizes[np.isfinite(sizes)])
    return float(sizes[(len(sizes) - 1) // 2]) if len(sizes) else 0.0


def _same(new: Any, old: Any, usual: float = 0.0) -> bool:
    if isinstance(old, np.ndarray | np.generic) and isinstance(new, np.ndarray | np.generic):
        return _same_array(np.asarray(new), np.asarray(old), usual)
    # An array of fixed strings is stored as a list.
    new, old = (one.tolist() if isinstance(one, np.ndarray | np.generic) else one for one in (new, old))
    if isinstance(new, dict) and isinstance(old, dict):
        return list(new) == list(old) and all(map(_same, new.values(), old.values()))
    if isinstance(new, list) and isinstance(old, list):
        return len(new) == len(old) and all(map(_same, new, old))
    if isinstance(new, float) and isinstance(old, float):
        return _same_array(np.asarray(new), np.asarray(old), 0.0)
    return isinstance(new, type(old)) and isinstance(new, bool) == isinstance(old, bool) and bool(new == old)


def _same_array(new: Any, old: Any, usual: float) -> bool:
    if not new.size or not old.size:  # rows that are empty have no dtype of their own
        return bool(new.size == old.size)
    if new.dtype.kind == old.dtype.kind and old.dtype.kind in "SU":
        return bool(np.array_equal(new, old))
    if (new.shape, new.dtype) != (old.shape, old.dtype):
        return False
    if new.tobytes() == old.tobytes():
        return True
    if old.dtype.names:
        return all(_same_array(new[name], old[name], 0.0) for name in old.dtype.names)
    if not (tolerance := _tolerance(old.dtype)):
        return False
    wide = np.complex128 if old.dtype.kind == "c" else np.float64
    floor = tolerance * (usual or _usual_size(old))
    return bool(np.allclose(new.astype(wide), old.astype(wide), tolerance, floor, equal_nan=True))
