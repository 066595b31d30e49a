"""The contract that every source must keep, as a check to call from a test."""

import pickle
import random
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np

from stoker.collate.pad import Pad
from stoker.columns import batch
from stoker.columns.arrays import Array, Indices
from stoker.columns.boxes import Crops, crop
from stoker.columns.coded import Coded
from stoker.columns.convert import as_column
from stoker.columns.kinds import stored
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Batch, common_field, dense_shape, field_of
from stoker.columns.sparse import Sparse
from stoker.dataset.dataset import Dataset, view_of
from stoker.errors import StokerWarning
from stoker.loader.loader import Loader
from stoker.order.shuffle import Shuffle
from stoker.runner.ordered import map_in_order
from stoker.sources.foreign import declared_schema
from stoker.sources.protocol import Place, file_starts_of, files_of
from stoker.views.leaf import Leaf

__all__ = ["check_source"]


def check_source(source: Any, expected: Mapping[str, Any], *, picklable: bool = True) -> None:
    """Raise `AssertionError` unless a `Source` or a `Dataset` holds exactly the `expected` columns.

    It reads in every order, from threads, through a `Loader` in each shuffle mode, and after pickling, and it
    checks each optional capability that the source has. The source is left open. Keep it to a test's size.
    """
    columns = {name: as_column(name, value) for name, value in expected.items()}
    count = len(next(iter(columns.values())))
    _require(len(source) == count, f"len() is {len(source)}, and {count} rows were expected")
    dataset = Dataset(source)
    if isinstance(source, Dataset) and isinstance(view := view_of(source), Leaf) and not view.remote:
        # A selection may hide some of its source's columns.
        source = view.source if list(declared_schema(view.source) or ()) == dataset.columns else source
    for rows in _requests(count):
        _check_read(source, columns, rows, None)
    for name in columns:
        _check_read(source, columns, np.arange(count)[::-3], [name])
    with _doing("reading from four threads"):
        list(map_in_order(lambda rows: _check_read(source, columns, rows, None), [*_requests(count)] * 3, 4))
    _check_capabilities(source, columns, count)
    if hasattr(source, "read_columns") and declared_schema(source) is not None:
        _check_read_columns(source, columns, count)
    _check_files(source, list(columns), count)
    _check_epochs(dataset, columns)
    if picklable:
        with _doing("after pickling"):
            copy = pickle.loads(pickle.dumps(dataset))
            _compare(copy[:], columns, np.arange(count))
            _require(view_of(copy).fingerprint == view_of(dataset).fingerprint, "the fingerprint has changed")


def _requests(count: int) -> Iterator[Indices]:
    everything, chance = np.arange(count, dtype=np.int64), random.Random(0)
    yield from (everything, everything[::-1], everything[:0], everything[:1], everything[-1:], everything[1::7])
    if count:
        yield np.array(chance.sample(range(count), min(count, 100)), np.int64)
        yield np.array(chance.choices(chance.choices(range(count), k=20), k=50), np.int64)


def _check_read(source: Any, columns: Batch, rows: Indices, names: list[str] | None) -> None:
    asked = rows.copy()
    with _doing(
        f"reading {'all columns' if names is None else names} of the rows {np.array2string(rows, threshold=8)}"
    ):
        if isinstance(source, Dataset):
            got = (source if names is None else source.select(names))[asked]
        else:
            got = source.read(asked, names)
        _require(np.array_equal(asked, rows), "read changed the array of rows that it was given")
        _compare(got, {name: columns[name] for name in names or columns}, rows)


def _check_capabilities(source: Any, columns: Batch, count: int) -> None:
    if (schema := declared_schema(source)) is not None:
        _require(schema.keys() == columns.keys(), f"the schema has {list(schema)}, not {list(columns)}")
        for name, column in columns.items():
            fits = not count or common_field(schema[name], field_of(column)) == schema[name]
            _require(fits, f"the schema says that {name!r} is {schema[name]}, not {field_of(column)}")
    if (starts := getattr(source, "block_starts", None)) is not None:
        edges = np.append(starts, count)
        _require(edges[0] == 0 and (not count or (np.diff(edges) > 0).all()), "block_starts must rise from 0")
        sizes = getattr(source, "block_bytes", None)
        for part in sizes.values() if isinstance(sizes, Mapping) else [] if sizes is None else [sizes]:
            _require(np.shape(part) in ((), np.shape(starts)), "block_bytes must have one size for each block")
            _require(bool((np.asarray(part) >= 0).all()), "block_bytes cannot be negative")
    fields = schema or {name: field_of(column) for name, column in columns.items()}
    shapes = {name: shape for name, field in fields.items() if (shape := dense_shape(field)) is not None}
    if shapes and hasattr(source, "read_into"):
        for rows in _requests(count):
            out = {name: np.ones((len(rows), *shape), fields[name].dtype) for name, shape in shapes.items()}
            with _doing("in read_into"):
                source.read_into(rows.copy(), out)
                _compare(out, {name: columns[name] for name in shapes}, rows)
    for name in shapes if hasattr(source, "chunk_shape") and count else ():
        if shapes[name] and all(shapes[name]) and source.chunk_shape(name) is not None:
            _check_crops(source, name, np.asarray(columns[name]))
    for name, column in columns.items():
        if isinstance(column, Ragged) and hasattr(source, "lengths"):
            lengths = source.lengths(name)
            _require(lengths is None or np.array_equal(lengths, column.lengths), f"lengths({name!r}) is wrong")


def _check_crops(source: Any, name: str, whole: Array) -> None:
    """Compare boxes of half a row, on each number of axes, with the same boxes of the rows that `read` gave."""
    for axes, rows in product(range(1, whole.ndim), filter(len, _requests(len(whole)))):
        lengths = np.array(whole.shape[1 : axes + 1])
        shape = (lengths + 1) // 2
        crops = Crops(rows, rows[:, None] // 3 % (lengths - shape + 1), tuple(shape.tolist()))
        with _doing(f"in read_crops of boxes of {crops.shape}"):
            wanted = crop(whole, crops, np.empty(crops.shape_of(whole.shape[1:]), whole.dtype))
            _require(_equal(source.read_crops(crops, [name], Place(_dirty))[name], wanted), f"column {name!r} is wrong")


def _check_read_columns(source: Any, columns: Batch, count: int) -> None:
    """Stoker delivers what this method returns as it is, so nothing later would make up for a fault in it."""
    schema = declared_schema(source) or {}
    objects = frozenset(name for name, field in schema.items() if field.dtype.hasobject)
    for rows in filter(len, _requests(count)):
        with _doing(f"in read_columns of the rows {np.array2string(rows, threshold=8)}"):
            first, second = (source.read_columns(rows.copy(), list(columns), Place(_dirty)) for _ in range(2))
            for name, column in first.items():
                _require(not isinstance(column, Coded), f"column {name!r} is Coded, and place.coded does not have it")
                _require(
                    isinstance(column, np.ndarray | Ragged | Sparse | list), f"column {name!r} is a {type(column)}"
                )
                fits = common_field(schema[name], field_of(column)) == schema[name]
                _require(fits, f"column {name!r} is {field_of(column)}, and the schema says {schema[name]}")
                _require_own_memory(name, stored(column), stored(second[name]))
            _compare(first, columns, rows)
            if objects:
                got = source.read_columns(rows.copy(), list(columns), Place(_dirty, objects))
                _compare({name: _uncoded(name, column) for name, column in got.items()}, columns, rows)


def _dirty(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return memory that holds something already, as a window's does."""
    return np.ones(shape, dtype)


def _require_own_memory(name: str, first: Any, second: Any) -> None:
    """Whatever two reads of the same rows have in common belongs to the source."""
    problem = f"column {name!r} shares memory with the source; copy it, or fill what place() gives"
    if isinstance(first, Ragged):
        _require_own_memory(name, first.values, second.values)
        _require_own_memory(name, first.offsets, second.offsets)
    elif isinstance(first, np.ndarray):
        _require(not first.size or (first.flags.writeable and not np.shares_memory(first, second)), problem)
    elif isinstance(first, list | dict):
        _require(first is not second, problem)
        parts = (part.values() if isinstance(part, dict) else part for part in (first, second))
        for ours, theirs in zip(*parts, strict=False):
            _require_own_memory(name, ours, theirs)


def _uncoded(name: str, column: Any) -> Any:
    if not isinstance(column, Coded):
        return column
    for dictionary in column.dictionaries:
        _require(len(dictionary.values) == dictionary.count, f"a dictionary of {name!r} has the wrong count")
        _require(all(value is not None for value in dictionary.values), f"a dictionary of {name!r} holds None")
    total = sum(dictionary.count for dictionary in column.dictionaries)
    inside = column.codes.dtype.kind == "i" and ((column.codes >= -1) & (column.codes < total)).all()
    _require(inside, f"the codes of {name!r} must be signed integers from -1 to {total - 1}")
    return column.tolist()


def _check_files(source: Any, names: list[str], count: int) -> None:
    starts = file_starts_of(source)
    rises = starts.ndim == 1 and len(starts) > 1 and starts[0] == 0 and (np.diff(starts) >= 0).all()
    _require(rises and starts[-1] == count, "file_starts must rise from 0, and end with the number of rows")
    paths = []
    if len(starts) > 2:
        paths = list(getattr(source, "file_paths", None) or [file.path for file in files_of(source)])
        _require(len(starts) == len(paths) + 1, f"file_starts must have one more entry than the {len(paths)} files")
    for row in np.unique([*starts[:-1], *(starts[1:] - 1)]).tolist() if hasattr(source, "locate_row") else ():
        if 0 <= row < count:
            with _doing(f"in locate_row({row})"):
                _require(isinstance(text := source.locate_row(row), str) and text, "it must return some words")
                if named := [path for path in paths if path in text]:
                    own = paths[starts.searchsorted(row, "right") - 1]
                    _require(own in named or str(source) in text, f"it says {text!r}, and file_starts says {own}")
    for rows in filter(len, map(np.unique, _requests(count))) if hasattr(source, "byte_ranges") else ():
        with _doing("in byte_ranges"):
            for file, offsets, sizes in source.byte_ranges(rows, names):
                _require(offsets.shape == sizes.shape == (len(sizes),), "an extent must have a size for each offset")
                inside = (offsets >= 0) & (sizes >= 0) & (offsets + sizes <= file.size)
                _require(inside.all(), f"a range lies outside the {file.size} bytes of {file.path}")


def _check_epochs(dataset: Dataset, columns: Batch) -> None:
    index = "_" * (max(map(len, columns)) + 1)
    blocks = view_of(dataset).blocks
    for shuffle in (False, Shuffle(mode="full"), Shuffle(blocks.total // 3 + 1, mode="blocks")):
        seen = [np.empty(0, np.int64)]
        for rank in range(2):
            options: dict[str, Any] = {"shuffle": shuffle, "rank": rank, "world_size": 2, "workers": 2}
            loader = Loader(dataset.with_index(index), len(dataset) // 11 + 1, collate_fn=Pad(columns=[]), **options)
            with loader, _doing(f"in an epoch with shuffle={shuffle}"), warnings.catch_warnings():
                warnings.simplefilter("ignore", StokerWarning)
                for got in loader:
                    seen.append(got.pop(index))
                    _compare(got, columns, seen[-1])
        _require(np.array_equal(np.sort(np.concatenate(seen)), np.arange(len(dataset))), "rows were lost or repeated")


def _compare(got: Any, columns: Batch, rows: Indices) -> None:
    _require(isinstance(got, Mapping), f"the result is a {type(got).__name__}, not a dict of columns")
    _require(got.keys() == columns.keys(), f"the columns are {list(got)}, not {list(columns)}")
    for name, column in columns.items():
        have, want = as_column(name, got[name]), batch.take(column, rows)
        _require(len(have) == len(want), f"column {name!r} has {len(have)} rows, not {len(want)}")
        if len(want) and not isinstance(have, list) and not isinstance(want, list):
            dtype, wanted = field_of(have).dtype, want.dtype
            texts = dtype.kind == wanted.kind and dtype.kind in "SU"
            _require(dtype == wanted or texts, f"column {name!r} is {dtype}, not {wanted}")
        if not _equal(have, want):
            at = next(at for at in range(len(want)) if not _equal(have[at], want[at]))
            raise AssertionError(f"row {rows[at]} of column {name!r} is {have[at]!r:.200}, not {want[at]!r:.200}")


def _equal(have: Any, want: Any) -> bool:
    """NaN equals NaN."""
    have, want = stored(have), stored(want)
    if isinstance(have, Ragged) and isinstance(want, Ragged):
        return _equal(have.offsets, want.offsets) and _equal(have.values, want.values)
    if isinstance(have, np.ndarray | np.generic) and isinstance(want, np.ndarray | np.generic):
        if names := want.dtype.names:
            records: Any = have, want
            return have.dtype.names == names and all(_equal(records[0][name], records[1][name]) for name in names)
        return len(np.atleast_1d(want)) == len(np.atleast_1d(have)) == 0 or np.array_equal(
            have, want, equal_nan=want.dtype.kind in "fcmM"
        )
    if isinstance(have, Mapping) and isinstance(want, Mapping):
        return have.keys() == want.keys() and all(_equal(have[key], want[key]) for key in want)
    sequences = (np.ndarray, Ragged, list, tuple)
    if isinstance(have, sequences) or isinstance(want, sequences):
        both = isinstance(have, sequences) and isinstance(want, sequences)
        return both and len(have) == len(want) and all(map(_equal, have, want))
    return bool(have == want or (have != have and want != want))


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise AssertionError(problem)


@contextmanager
def _doing(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, AssertionError):
            raise AssertionError(f"{what}: {error}") from error.__cause__
        raise AssertionError(f"{what}: {error!r}") from error
