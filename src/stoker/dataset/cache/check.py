"""Running a few rows again, to see whether what a cache has stored is still what the user's code gives."""

from collections.abc import Callable, Collection
from contextlib import suppress
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from stoker.columns.arrays import Indices
from stoker.columns.batch import cut
from stoker.columns.schema import Batch, field_of
from stoker.dataset.cache.batches import Batching
from stoker.errors import DataError
from stoker.sources.cache.pieces import Piece
from stoker.support.lazy import cached_property

# Rows are taken in runs, since each place may cost a whole block of the source.
_RUNS, _RUN_ROWS = 8, 3
_GOLDEN = 0.6180339887
# How far two machines' floats may differ, relative to their size: by the bytes of a float, or by its name.
_TOLERANCES = {4: 2.0**-23 * 64, 8: 2.0**-52 * 4096}
_HALF_TOLERANCES = {"float16": 2.0**-10 * 2, "bfloat16": 2.0**-7 * 2}


class Made(NamedTuple):
    """What some rows of the base have become, and the one that each came from."""

    columns: Batch
    origins: Indices
    # The columns that other rows have given a wider type than the code gave these.
    widened: Collection[str] = ()


class Rerun:
    """Runs each set of rows at most once, however many entries are compared with it."""

    def __init__(self, batching: Batching) -> None:
        self.batching = batching
        self._results: dict[bytes, Made] = {}
        self._doubted: Indices | None = None

    def agrees_with(
        self, stored: Callable[[Indices], Made], rows: Indices, batch_of: Callable[[int], Indices] | None = None
    ) -> bool:
        """Compare some rising rows of the base. `batch_of` gives the batch that one was made in, if not today's."""
        if not len(rows):
            return True
        batch_of = batch_of or self.batching.batch_of
        if self.batching.is_stream:
            rows = np.arange(_RUNS * _RUN_ROWS)
        wrong = rows
        # A function that needs whole batches may fail here. Any other failure comes again below.
        with suppress(Exception):
            is_exact = self.batching.is_exact
            wrong = _wrong(self._fresh(rows), stored(rows)) if is_exact else self._wrong_batches(stored, rows)
        # A row may depend on the others of its batch, so only the batch that it was made in can condemn it.
        for row in np.append(wrong[:1], wrong[-1:]).tolist():
            batch = batch_of(row)
            if not _are_same(self._fresh(batch), stored(batch)):
                self._doubted = batch
                return False
        return True

    def _wrong_batches(self, stored: Callable[[Indices], Made], rows: Indices) -> Indices:
        """After a `flat_map`, what the first rows of a batch become is as a rule the start of what the batch did."""
        starts = np.unique([self.batching.batch_of(row)[0] for row in rows[::_RUN_ROWS].tolist()])
        wrong, empty = [], []
        for batch in map(self.batching.batch_of, starts.tolist()):
            fresh, old = self._fresh(batch[: _RUNS // len(starts) * _RUN_ROWS]), stored(batch[:1])
            if not (count := len(fresh.origins)) and len(old.origins):
                empty.append(batch[0])  # Nothing is the start of anything, so only the whole batch can tell.
            elif not _are_same(fresh, old._replace(columns=cut(old.columns, 0, count), origins=old.origins[:count])):
                wrong.append(batch[0])
        return np.array(wrong or empty[-1:], np.int64)

    def is_unsteady(self) -> bool:
        """Return whether rows that differed from an entry's differ from themselves when they are run once more."""
        return self._doubted is not None and self._differ_again(self._doubted)

    @cached_property
    def depends_on_history(self) -> bool:
        """Whether a few rows come out otherwise when they are run twice, as they do beside a running count."""
        try:
            self._fresh(rows := spread(self.batching.base.count))
        except Exception:  # The function needs whole batches.
            rows = self.batching.batch_of(0)
        return self._differ_again(rows)

    def _differ_again(self, rows: Indices) -> bool:
        first, second = self._fresh(rows), self._run(rows)
        if len(first.origins) >= _RUNS and not len(second.origins):
            raise DataError(
                "filter or flat_map drops the rows that it has seen before, so what a cache holds of other runs and "
                "shards can be neither checked nor added to; choose such rows with where, which sees them all in order"
            )
        return not _are_same(second, first)

    def _run(self, rows: Indices) -> Made:
        chunk = self.batching.run(rows)
        return Made(chunk.columns, chunk.origins)

    def _fresh(self, rows: Indices) -> Made:
        if (key := rows.tobytes()) not in self._results:
            self._results[key] = deepcopy(self._run(rows))  # the code may use its buffers again
        return self._results[key]


def _are_same(fresh: Made, stored: Made) -> bool:
    count = len(stored.origins)
    return len(fresh.origins) == count and not (count and _differing(_like(fresh, stored), stored.columns).any())


def _wrong(fresh: Made, stored: Made) -> Indices:
    """Return the rows of the base that only one of the two has kept, or else those that differ."""
    if len(odd := np.setxor1d(fresh.origins, stored.origins)) or not len(stored.origins):
        return odd
    return stored.origins[_differing(_like(fresh, stored), stored.columns)]


def _like(fresh: Made, stored: Made) -> Batch:
    """Return the fresh columns, widened as the stored ones were if they can be."""
    columns = dict(fresh.columns)
    for name in columns.keys() & stored.widened:
        piece, field = Piece.of(name, columns[name], str), field_of(stored.columns[name])
        if piece.tags is None or piece.form.blank:
            with suppress(ValueError, TypeError):
                columns[name] = piece.to(name, field, str).column()
    return columns


def spread(count: int) -> Indices:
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
