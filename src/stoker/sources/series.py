"""Arrays that go by one name in many files or stores, as one source."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, groupby
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from stoker.columns.arrays import Array, Indices, native, offsets_of, part_at
from stoker.columns.schema import OBJECTS, Batch, Column, Field
from stoker.sources.block_source import BlockSource, Range
from stoker.sources.opened import Beside, Chain, Opened
from stoker.storage.files import Extent

# The columns that an array gives, each with its field, or None for the array whole.
Fields: TypeAlias = Mapping[str, str | None]
T = TypeVar("T")


class Part(Protocol):
    """One array, whose first axis is the rows."""

    where: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def fill(self, wanted: Sequence[tuple[int, Array]]) -> Iterable[int]:
        """Fill each contiguous array from its row on, which rise. Return the rows that were decoded for each."""

    def extents(self, start: int, stop: int) -> Iterable[Extent]:
        """Return the bytes that consecutive rows of one block need. It is called for many before any is iterated."""


P = TypeVar("P", bound=Part)


class Series(BlockSource, Generic[P]):
    """Parts of one dtype and row shape, one after another. Each is cut into blocks of its `steps` rows."""

    def __init__(self, parts: Sequence[P], fields: Fields, steps: Sequence[int], object_row_bytes: int = 0) -> None:
        self.parts, self._fields = parts, dict(fields)
        self._dtype, self._shape = parts[0].dtype, parts[0].shape[1:]
        self._starts = offsets_of(np.array([part.shape[0] for part in parts]))
        edges = self._starts.tolist()
        starts = [np.arange(edges[at], edges[at + 1], step, dtype=np.int64) for at, step in enumerate(steps)]
        self.block_starts = np.concatenate(starts)
        self.schema = {name: self._field(field) for name, field in fields.items()}
        counts = np.diff(self.block_edges)
        self.block_bytes = {
            name: counts * (object_row_bytes or field.dtype.itemsize * int(np.prod(np.array(field.shape, np.int64))))
            for name, field in self.schema.items()
        }

    def _field(self, field: str | None) -> Field:
        dtype = self._dtype if field is None else self._dtype[field]
        return OBJECTS if dtype.hasobject else Field(native(dtype.base), self._shape + dtype.shape)

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def file_starts(self) -> Indices:
        """Return the first row of each file or store, and then the number of rows."""
        return self._starts

    @property
    def file_paths(self) -> list[str]:
        return [part.where for part in self.parts]

    def read_ranges(self, ranges: Sequence[Range], columns: Sequence[str]) -> Iterator[Batch]:
        whole = next((name for name in columns if self._fields[name] is None and self._dtype.isnative), None)
        owners = (self._starts.searchsorted([asked.start for asked in ranges], "right") - 1).tolist()
        for owner, pairs in groupby(zip(owners, ranges, strict=True), lambda pair: pair[0]):
            first, own = int(self._starts[owner]), [asked for _, asked in pairs]
            for group in _in_groups(own, whole):
                wanted = [(asked.start - first, self._memory(asked, whole)) for asked in group]
                for asked, (_, rows), decoded in zip(group, wanted, self.parts[owner].fill(wanted), strict=True):
                    asked.decoded = decoded
                    yield {name: self._column(rows, name) for name in columns}

    def byte_ranges(self, rows: Indices, columns: Sequence[str]) -> Iterator[Extent]:
        found = []
        for _, low, high in self._by_block(rows):
            owner, start = part_at(self._starts, int(rows[low]))
            found.append(self.parts[owner].extents(start, start + int(rows[high - 1] - rows[low]) + 1))
        return chain.from_iterable(found)

    def _memory(self, asked: Range, whole: str | None) -> Array:
        if whole is not None and whole in asked.out and asked.out[whole].dtype == self._dtype:
            return asked.out[whole]
        return np.empty((asked.stop - asked.start, *self._shape), self._dtype)

    def _column(self, rows: Array, name: str) -> Column:
        field = self._fields[name]
        values = rows if field is None else rows[field]
        return values.tolist() if values.dtype.hasobject else values

    def locate_row(self, row: int) -> str:
        owner, there = part_at(self._starts, row)
        return f"row {there} of {self.parts[owner].where}"


def _in_groups(ranges: Sequence[Range], whole: str | None) -> Iterator[Sequence[Range]]:
    """Ranges that need memory of their own go one at a time, as a few scattered rows may span all the data."""
    for placed, alike in groupby(ranges, lambda asked: whole in asked.out):
        group = list(alike)
        yield from [group] if placed else ([asked] for asked in group)


class Chosen(NamedTuple, Generic[T]):
    """The arrays to read from one file, by name."""

    path: str
    arrays: Mapping[str, T]
    fields: Mapping[str, Fields]
    # Those of the arrays that give no column, and only count towards the order.
    omitted: Sequence[str] = ()


def open_runs(
    files: Sequence[Chosen[T]],
    likeness: Callable[[T], Hashable],
    open_run: Callable[[Mapping[str, Sequence[T]], Mapping[str, Fields]], Sequence[Opened]],
) -> Opened:
    """Join files one after another. `open_run` gives a source for each name in a run of files with like arrays."""
    parts, paths = [], []
    for _, alike in groupby(files, lambda file: {name: likeness(array) for name, array in file.arrays.items()}):
        run = list(alike)
        names = list(run[0].arrays)
        sources = open_run({name: [file.arrays[name] for file in run] for name in names}, run[0].fields)
        parts.append(Beside(sources, names))
        paths.append(run[0].path)
    return Chain(parts, paths)


def may_be_chosen(name: str, columns: Sequence[str] | None) -> bool:
    """Return whether an array need be looked at. One that is not asked for may be damaged, and does no harm."""
    return columns is None or any(
        column == name or f"{column.lstrip('/')}/".startswith(f"{name}/") or column.startswith(f"{name}/")
        for column in columns
    )
