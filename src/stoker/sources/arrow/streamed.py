"""What Parquet and compressed Arrow files share: blocks that are decoded from their start, a piece at a time."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from itertools import takewhile
from typing import Any, Protocol, cast

import numpy as np

from stoker import _kernels
from stoker.columns import batch
from stoker.columns.arrays import Array, Indices, is_masked, offsets_of, store
from stoker.columns.ragged import Ragged
from stoker.columns.schema import (
    OBJECT_BYTES,
    OBJECTS,
    Batch,
    Column,
    Field,
    Schema,
    dense_bytes,
    dense_shape,
    is_ragged,
)
from stoker.columns.texts import Texts
from stoker.errors import DataError
from stoker.runner.cpus import usable_cpus
from stoker.runner.ordered import map_in_order
from stoker.sources.arrow.convert import ArrowArray, ArrowType, pa, take, to_column, to_texts
from stoker.sources.arrow.cursors import Cursors, Decoder, Demand, Visit
from stoker.sources.arrow.dictionaries import KnownStrings
from stoker.sources.block_source import BlockSource, Range
from stoker.sources.protocol import Place
from stoker.storage.files import Extent, File
from stoker.support.forks import PerProcess

# What pyarrow raises for bytes that it cannot decode.
DAMAGE = (pa.ArrowException, OSError, UnicodeError)
_MOST_EXPECTED_BYTES = 32 << 20


def decoded_bytes(field: Field, rows: Indices, values: Indices, text: Indices) -> Indices:
    """Return the memory for some rows, which hold so many innermost values, and so many bytes of strings."""
    if field.dtype.hasobject:
        objects: Indices = np.maximum(rows, values)
        return objects * OBJECT_BYTES + text
    return rows * 8 + values * field.dtype.itemsize if is_ragged(field) else rows * dense_bytes({"": field})


def damaged(path: str, column: str, start: int, stop: int, cause: object) -> DataError:
    return DataError(
        f"column {column!r} of {path} cannot be decoded in rows {start} to {stop - 1} ({str(cause).strip():.200}); "
        "copy or write the file again"
    )


class Shard(Protocol):
    """One file."""

    file: File
    counts: Indices  # the rows of each block, which may be none

    def sizes(self, name: str, field: Field) -> Indices: ...

    def fill(self, block: int, outs: Mapping[str, Array]) -> Batch:
        """Return those columns of a whole block that it has a quicker way to put in place."""

    def decode(self, block: int, columns: Sequence[str], demand: Demand) -> Decoder:
        """Yield the rows of a block a piece at a time."""

    def lengths(self, block: int, name: str) -> Indices | None:
        """Return the length of each row of a list column, or None if only decoding its values can tell."""

    def extent(self, block: int, columns: Sequence[str]) -> Extent:
        """Return what `decode` reads."""


class Streamed(BlockSource):
    reads_forward = True

    def __init__(self, shards: Sequence[Shard], schema: Schema) -> None:
        self._shards, self.schema, self.files = shards, schema, [shard.file for shard in shards]
        counts = np.concatenate([shard.counts for shard in shards])
        firsts = offsets_of(np.array([len(shard.counts) for shard in shards]))
        kept, edges = np.flatnonzero(counts), offsets_of(counts)
        self._count, self._file_starts = int(edges[-1]), edges[firsts]
        self._owners = firsts.searchsorted(kept, "right") - 1
        self._numbers = kept - firsts[self._owners]
        self.block_starts = edges[kept]
        self.block_bytes = {
            name: np.concatenate([shard.sizes(name, field) for shard in shards])[kept] for name, field in schema.items()
        }
        self._cursors, self._strings = PerProcess(Cursors), PerProcess(dict[str, KnownStrings])
        scalars = {name: field.dtype for name, field in schema.items() if not field.shape and field.dtype.kind in "iuf"}
        self._plain_types = {name: (pa.from_numpy_dtype(dtype), dtype) for name, dtype in scalars.items()}

    def __len__(self) -> int:
        return self._count

    @property
    def file_starts(self) -> Indices:
        """Return the first row of each file, and then the number of rows."""
        return self._file_starts

    def content_version(self, columns: Sequence[str]) -> str:
        return self.files_version()

    def locate_row(self, row: int) -> str:
        number = int(self._file_starts.searchsorted(row, "right")) - 1
        return f"row {row - self._file_starts[number]} of {self.files[number].path}"

    def lengths(self, column: str) -> Indices | None:
        """Return the length of every row of a ragged column, if each block can tell without decoding its values."""

        def in_block(block: int) -> Indices | None:
            return self._shards[int(self._owners[block])].lengths(int(self._numbers[block]), column)

        with closing(map_in_order(in_block, range(len(self.block_starts)), usable_cpus())) as found:
            parts: list[Any] = list(takewhile(lambda part: part is not None, found))
        if len(parts) < len(self.block_starts):
            return None
        lengths: Indices = np.concatenate([np.zeros(0, np.int64), *parts])
        return lengths

    def close(self) -> None:
        self._cursors.get().close()

    def byte_ranges(self, rows: Indices, columns: Sequence[str]) -> Iterator[Extent]:
        """A block that is huge, or only begun or ended here, is left to its decoder, which fetches as it goes."""
        for block, low, high in self._by_block(rows):
            if 2 * (rows[high - 1] + 1 - rows[low]) > self.block_edges[block + 1] - self.block_edges[block]:
                extent = self._shards[int(self._owners[block])].extent(int(self._numbers[block]), columns)
                if extent.sizes.sum() <= _MOST_EXPECTED_BYTES:
                    yield extent

    def read_ranges(self, ranges: Sequence[Range], columns: Sequence[str]) -> Iterator[Batch]:
        for asked in ranges:
            block, filled = asked.block, {}
            if asked.stop - asked.start == self.block_edges[block + 1] - self.block_edges[block]:
                filled = self._shards[self._owners[block]].fill(int(self._numbers[block]), asked.out)
                if filled:
                    self._shards[self._owners[block]].file.check()
            rest = [name for name in columns if name not in filled]
            yield filled | self._read_block(asked, None, rest) if rest else filled

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        """Scattered rows are picked from each piece as it passes, as a range around them may not fit in memory."""
        rising = bool((rows[1:] > rows[:-1]).all())
        wanted, places = (rows, np.arange(0)) if rising else np.unique(rows, return_inverse=True)
        spans = self._by_block(wanted) if len(rows) else []
        if all(wanted[high - 1] - wanted[low] == high - low - 1 for _, low, high in spans):
            if place.lent and rising and len(spans) == 1:
                return self._lend(spans[0][0], rows, columns, place)
            return super().read_columns(rows, columns, place)
        ranges = [
            Range(block, int(wanted[low]), int(wanted[high - 1]) + 1, {}, place.coded) for block, low, high in spans
        ]
        parts = [
            self._read_block(asked, wanted[low:high], columns)
            for asked, (_, low, high) in zip(ranges, spans, strict=True)
        ]
        place.decoded = self._decoded_bytes(ranges, columns)
        result: Batch = {}
        for name in columns:
            pieces, into = [part.pop(name) for part in parts], partial(place, name)
            result[name] = batch.join(pieces, into) if rising else batch.take(batch.join(pieces), places, into)
        return result

    def _lend(self, block: int, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        """Read consecutive rows of one block. The columns that may be lent stay in the decoder's memory."""
        shapes = {name: dense_shape(self.schema[name]) for name in columns if name not in place.lent}
        outs = {
            name: place(name, (len(rows), *shape), self.schema[name].dtype)
            for name, shape in shapes.items()
            if shape is not None
        }
        asked = Range(block, int(rows[0]), int(rows[-1]) + 1, outs, place.coded, place.lent)
        found = next(self.read_ranges([asked], columns))
        place.decoded = self._decoded_bytes([asked], columns)
        for name, column in found.items():
            if name not in place.lent and isinstance(column, Ragged):
                found[name] = batch.join([column])
        return {name: found[name] for name in columns}

    def _read_block(self, asked: Range, rows: Indices | None, columns: Sequence[str]) -> Batch:
        """Return these rows of a range, or all."""
        owner, (base, end) = int(self._owners[asked.block]), self.block_edges[asked.block : asked.block + 2].tolist()
        shard, row, stop = self._shards[owner], asked.start - base, asked.stop - base
        demand = Demand(int(self._sizes(tuple(columns))[asked.block]), asked.coded)
        begin = partial(shard.decode, int(self._numbers[asked.block]), columns)
        visit, filling = (
            Visit((asked.block, asked.coded, *columns), end - base, begin, demand, row, stop),
            _Filling(columns, asked.out),
        )
        rows = None if rows is None else rows - base
        cursors = self._cursors.get()
        with cursors.visiting(visit):
            while row < stop:
                piece = cursors.piece(visit, row)
                last, picks = min(piece.stop, stop), None
                if rows is not None:
                    picks, rows = np.split(rows, [int(rows.searchsorted(last))])
                span = slice(row - piece.start, last - piece.start)
                for name in filling.add_plain(piece.arrays, span, self._plain_types) if rows is None else columns:
                    array, field = piece.arrays[name][span], self.schema[name]
                    try:
                        if name in asked.coded and field == OBJECTS:
                            known = self._strings.get().setdefault(name, KnownStrings())
                            filling.add(name, known.coded(array if picks is None else take(array, picks - row)))
                        elif name in asked.lent and field == OBJECTS:
                            filling.add(name, to_texts(array))
                        else:
                            filling.add(name, _picked(array, None if picks is None else picks - row, field))
                    except (*DAMAGE, DataError) as error:
                        there = base - int(self._file_starts[owner])
                        raise damaged(shard.file.path, name, there + row, there + last, error) from error
                row = last if rows is None or not len(rows) else int(rows[0])
        shard.file.check()  # after the read, as a decoder may have been open since before a change
        asked.decoded = visit.decoded
        return filling.result()


def _picked(array: ArrowArray, rows: Indices | None, field: Field) -> Column:
    if rows is None:
        return to_column(array, field)
    return to_column(take(array, rows), field) if field.dtype.hasobject else batch.take(to_column(array, field), rows)


def _joined(parts: Sequence[Any]) -> Column:
    texts = [part for part in parts if isinstance(part, Texts)]
    if len(parts) == 1:
        return cast(Column, parts[0])
    if len(texts) < len(parts):
        return batch.join([part.tolist() if isinstance(part, Texts) else part for part in parts])
    return cast(Column, Texts(cast(Ragged, batch.join([part.encoded for part in texts])), texts[0].are_strings))


class _Filling:
    """Joins pieces, in the caller's memory where it gave some."""

    def __init__(self, columns: Sequence[str], out: Mapping[str, Array]) -> None:
        self._out, self._filled = {name: out[name] for name in columns if name in out}, dict.fromkeys(out, 0)
        self._parts: dict[str, list[Column]] = {name: [] for name in columns if name not in out}
        self._masks: dict[str, Array] = {}
        self._columns = columns

    def add_plain(
        self, arrays: Mapping[str, ArrowArray], span: slice, types: Mapping[str, tuple[ArrowType, np.dtype[Any]]]
    ) -> list[str]:
        """Add the columns that have these types and no nulls, with one copy for all. Return the names of the others."""
        sources, outs, others, count = [], [], [], span.stop - span.start
        for name in self._columns:
            array, (type, dtype) = arrays[name], types.get(name, (None, None))
            if type is None or dtype is None or array.null_count or not type.equals(array.type):
                others.append(name)
                continue
            values = np.frombuffer(array.buffers()[1], dtype, count, (array.offset + span.start) * dtype.itemsize)
            if name in self._parts:
                self._parts[name].append(values)
                continue
            first = self._filled[name]
            self._filled[name] = first + count
            sources.append(values)
            outs.append(self._out[name][first : first + count])
        _kernels.copy_each(sources, outs)
        return others

    def add(self, name: str, column: Column) -> None:
        if name in self._parts:
            self._parts[name].append(column)
            return
        assert isinstance(column, np.ndarray)
        span = slice(self._filled[name], self._filled[name] + len(column))
        store(np.asarray(column), self._out[name][span])
        self._filled[name] = span.stop
        if is_masked(column):
            if name not in self._masks:
                self._masks[name] = np.zeros(self._out[name].shape, bool)
            self._masks[name][span] = np.ma.getmaskarray(column)

    def result(self) -> Batch:
        masked = {name: np.ma.MaskedArray(self._out[name], mask) for name, mask in self._masks.items()}
        joined = {name: _joined(parts) for name, parts in self._parts.items()}
        return {**self._out, **masked, **joined}
