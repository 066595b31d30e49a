"""Parquet files, with a block for each row group."""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from stoker.arguments import one_of
from stoker.columns.arrays import Array, Indices
from stoker.columns.schema import Batch, Field, Schema, dense_shape
from stoker.runner.ordered import map_in_order
from stoker.sources.arrow import int96, pages
from stoker.sources.arrow.choice import Choice, Layout
from stoker.sources.arrow.convert import ArrowArray, ArrowType, field_for, pa
from stoker.sources.arrow.cursors import Decoder, Piece
from stoker.sources.arrow.footers import (
    Footer,
    ParsedFooters,
    bad_footer,
    contents,
    first_page,
    holds_its_rows,
    pq,
    read_footer,
    require_plain,
)
from stoker.sources.arrow.partitions import partition_type, partition_values, repeated
from stoker.sources.arrow.streamed import DAMAGE, Streamed, damaged, decoded_bytes
from stoker.sources.protocol import Opened
from stoker.storage.files import Extent, File
from stoker.storage.remote.urls import is_url

# A piece is copied out while it is still in the CPU's cache, unless each column would get too little for its calls.
_PIECE_BYTES, _COLUMN_BYTES, _MOST_PIECE_BYTES = 1 << 20, 64 << 10, 8 << 20
_BUFFER_BYTES = 64 << 10
_FOOTER_THREADS = 8
_PROBED_ROWS = 1024

# Each is a number of rows, and their arrays by column.
_Pieces: TypeAlias = Iterator[tuple[int, dict[str, ArrowArray]]]


class Parquet(Streamed):
    format = "parquet"

    def __init__(self, shards: Sequence["_ParquetFile"], schema: Schema, shared: "_Shared") -> None:
        super().__init__(shards, schema)
        self._int96 = {name for shard in shards for name in shard.int96}
        self._unit, self._unit_given = shared.int96_unit, shared.unit_given

    def version(self, columns: Sequence[str]) -> str:
        """Release 0.2.0 wrapped INT96 times, unless it was given a coarse unit. Only a dtype shows which it had."""
        coarse = self._unit_given and self._unit != "ns"
        unsure = [name for name in columns if name in self._int96 and (self.schema[name].dtype.hasobject or not coarse)]
        return self.files_version(self._unit) if unsure else self.files_version()


def open_parquet(
    paths: Sequence[str], columns: Sequence[str] | None, *, partitions: bool = True, int96_unit: str | None = None
) -> Opened:
    one_of("partitions", partitions, (True, False))
    one_of("int96_unit", int96_unit, ("s", "ms", "us", "ns", None))
    values = partition_values(paths) if partitions else [{} for _ in paths]
    shared = _Shared(ParsedFooters(), int96_unit or "us", int96_unit is not None, {})
    shards = _shards(paths, values, choice := Choice(columns), shared)
    first = next((shard for shard in shards if shard.int96), None)
    if first is not None and first.needs_nanoseconds():
        shared.int96_unit = "ns"
        shards = _shards(paths, values, choice := Choice(columns), shared)
    stored, values = choice.schema, [dict(shard.partition) for shard in shards]
    shared.partition_types |= {name: partition_type(name, values) for name in choice.names if name not in stored}
    fields = stored | {name: field_for(type) for name, type in shared.partition_types.items()}
    return Parquet(shards, {name: fields[name] for name in choice.names}, shared)


def _shards(
    paths: Sequence[str], values: Sequence[Mapping[str, str | None]], choice: Choice, shared: "_Shared"
) -> list["_ParquetFile"]:
    shards: list[_ParquetFile] = []
    spare = None
    with closing(_footers(paths)) as footers:
        for (file, footer), found in zip(footers, values, strict=True):
            # A writer that had no rows to save often saves the wrong types.
            groups = footer.metadata.num_row_groups
            if footer.metadata.num_rows or groups > 1 or (groups and footer.metadata.row_group(0).num_rows):
                shards.append(_ParquetFile(file, footer, found, choice, shared))
            elif spare is None:
                spare = file, footer, found
    if spare is not None and not shards:
        shards.append(_ParquetFile(*spare, choice, shared))
    return shards


def _footers(paths: Sequence[str]) -> Generator[tuple[File, Footer], None, None]:
    def read(path: str) -> tuple[File, Footer]:
        return (file := File.opened(path)), read_footer(file)

    if len(paths) <= _FOOTER_THREADS or is_url(paths[-1]):  # Remote footers are fetched ahead anyway.
        return map_in_order(read, paths, 1)
    context = copy_context()  # It holds the record of the files' heads.
    return map_in_order(lambda path: context.copy().run(read, path), paths, _FOOTER_THREADS)


@dataclass
class _Shared:
    parsed: ParsedFooters
    int96_unit: str
    unit_given: bool
    partition_types: dict[str, ArrowType]

    def reader(self, stream: Any, metadata: Any, unit: str | None = None) -> Any:
        return pq.ParquetFile(
            stream,
            metadata=metadata,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            coerce_int96_timestamp_unit=unit or self.int96_unit,
            page_checksum_verification=True,
        )


class _ParquetFile:
    def __init__(
        self, file: File, footer: Footer, partition: Mapping[str, str | None], choice: Choice, shared: _Shared
    ) -> None:
        self.file, self.partition, self._packed, self._shared = file, partition, footer.packed, shared
        metadata = footer.metadata
        try:
            schema = shared.reader(pa.BufferReader(b""), metadata).schema_arrow
            self._layout: Layout = choice.add(file.path, schema, partition)
            groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
            self.counts = np.array([group.num_rows for group in groups], np.int64)
            if (self.counts < 0).any() or any(group.num_columns != metadata.num_columns for group in groups):
                raise bad_footer(file, "a row group does not fit the schema")
            # Some writers leave the file's own count at 0.
            if self.counts.sum() != metadata.num_rows and (
                footer.signed or not all(holds_its_rows(metadata, group) for group in groups)
            ):
                raise bad_footer(file, f"it counts {metadata.num_rows} rows, and its row groups {self.counts.sum()}")
            for name, spot in self._layout.items() if footer.signed else ():
                require_plain(file, metadata, name, spot.leaves)
            self.int96 = [
                name
                for name, spot in self._layout.items()
                if groups and int96.has_times(spot.field.type) and int96.is_among(groups[0], spot.leaves)
            ]
            self._from_spark = bool(self.int96) and int96.is_from_spark(metadata)
            self._contents = {
                name: contents(file, groups, spot.leaves)
                for name, spot in self._layout.items()
                if dense_shape(field_for(spot.field)) is None
            }
        except DAMAGE as error:
            raise bad_footer(file, error) from error
        # Whether to try `pages`. A remote stream fetches ahead in the way that pyarrow reads.
        self._usual = not file.remote
        shared.parsed.keep(footer)

    def needs_nanoseconds(self) -> bool:
        """Return whether the first rows' INT96 times need nanoseconds. Raise if they do not fit those."""
        if not (names := self._doubted(self.int96)) or not self.counts.any():
            return False
        block = int(np.flatnonzero(self.counts)[0])
        with suppress(*DAMAGE), self._open(block, names) as ours, self._open(block, names) as theirs:
            micro, nano = (
                next(self._arrays(stream, block, names, _PROBED_ROWS, unit))[1]
                for stream, unit in ((ours, "us"), (theirs, "ns"))
            )
            if not self._shared.unit_given and all(int96.is_exact(micro[name], nano[name]) for name in names):
                return False
            for name in names:
                int96.require_exact(self.file.path, name, "ns", nano[name], micro[name])
            return not self._shared.unit_given
        return False  # reading these rows will name the damage

    def _doubted(self, columns: Sequence[str]) -> list[str]:
        """Return the INT96 columns that may lose something in their unit. To give a coarse one is to ask for that."""
        if self._shared.int96_unit != "ns" and (self._shared.unit_given or self._from_spark):
            return []
        return [name for name in self.int96 if name in columns]

    def sizes(self, name: str, field: Field) -> Indices:
        return decoded_bytes(field, self.counts, *self._contents.get(name, (self.counts, 0 * self.counts)))

    def extent(self, block: int, columns: Sequence[str]) -> Extent:
        group = self._shared.parsed.get(self._packed).row_group(block)
        leaves = {leaf for name in columns if name in self._layout for leaf in self._layout[name].leaves}
        spans = [(first_page(chunk), chunk.total_compressed_size) for chunk in map(group.column, sorted(leaves))]
        offsets, sizes = np.clip(np.array(spans, np.int64).reshape(-1, 2).T, 0, self.file.size)
        return Extent(self.file, offsets, np.minimum(sizes, self.file.size - offsets))

    def _open(self, block: int, columns: Sequence[str]) -> Any:
        if not self.file.remote:
            return pa.OSFile(self.file.path)
        from stoker.storage.remote.streams import InterleavedStream

        return pa.PythonFile(InterleavedStream(self.extent(block, columns)), "r")

    def fill(self, block: int, outs: Mapping[str, Array]) -> Batch:
        names = [name for name, out in outs.items() if out.ndim == 2 and name in self._layout]
        if not (names and self._usual):
            return {}
        self.file.check()
        with self._open(block, names) as stream:
            try:
                lists = self._lists(stream, block, names)
                return {name: outs[name] for name, reader in lists.items() if reader.fill(outs[name])}
            except (pages.Unusual, *DAMAGE):
                self._usual = False
                return {}

    def decode(self, block: int, columns: Sequence[str], size: int) -> Decoder:
        self.file.check()
        count, start = int(self.counts[block]), 0
        wanted = min(max(_PIECE_BYTES, _COLUMN_BYTES * len(columns)), _MOST_PIECE_BYTES)
        step = -(-count // max(round(size / wanted), 1))
        stored = [name for name in columns if name in self._layout]
        constant = {
            name: repeated(self.partition[name], self._shared.partition_types[name], step)
            for name in columns
            if name not in self._layout
        }
        with self._open(block, stored) as stream:
            try:
                for rows, arrays in self._exact(self._pieces(stream, block, stored, step), block, stored, step):
                    arrays |= {name: array[:rows] for name, array in constant.items()}
                    yield Piece(start, start + rows, arrays, size * rows // count)
                    start += rows
            except DAMAGE as error:
                self.file.check()
                name = next((name for name in stored if self._fails(stream, block, name, step)), stored[0])
                first = int(self.counts[:block].sum())
                raise damaged(self.file.path, name, first + start, first + count, error) from error

    def _exact(self, pieces: _Pieces, block: int, columns: Sequence[str], step: int) -> _Pieces:
        """Pass the pieces on, unless an INT96 time in them has wrapped or lost digits."""
        if not (names := self._doubted(columns)):
            yield from pieces
            return
        unit = self._shared.int96_unit
        with self._open(block, names) as stream:
            others = self._arrays(stream, block, names, step, int96.OTHER_UNIT[unit])
            for (rows, arrays), (_, other) in zip(pieces, others, strict=True):
                for name in names:
                    int96.require_exact(self.file.path, name, unit, arrays[name], other[name])
                yield rows, arrays

    def _pieces(self, stream: Any, block: int, columns: Sequence[str], step: int) -> _Pieces:
        """Lists of numbers come straight from their pages, until one is unusual. Then pyarrow goes on from there."""
        done = 0
        try:
            if self._usual and (lists := self._lists(stream, block, columns)):
                for rows, arrays in self._arrays(stream, block, [name for name in columns if name not in lists], step):
                    yield rows, arrays | {name: reader.take(rows) for name, reader in lists.items()}
                    done += rows
                return
        except pages.Unusual:
            self._usual = False
        for rows, arrays in self._arrays(stream, block, columns, step):
            if done < rows:
                yield rows - done, {name: array[done:] for name, array in arrays.items()} if done else arrays
            done = max(done - rows, 0)

    def _lists(self, stream: Any, block: int, columns: Sequence[str]) -> dict[str, pages.Lists]:
        metadata, lists = self._shared.parsed.get(self._packed), {}
        for name in columns:
            spot = self._layout[name]
            if len(spot.names) == 1 and pages.suits(spot.field.type):
                (leaf,) = spot.leaves
                chunk, column = metadata.row_group(block).column(leaf), pq.ParquetSchema(metadata).column(leaf)
                lists[name] = pages.Lists(stream, chunk, column, spot.field.type, int(self.counts[block]))
        return lists

    def _arrays(self, stream: Any, block: int, columns: Sequence[str], step: int, unit: str | None = None) -> _Pieces:
        left = int(self.counts[block])
        if not columns:
            yield from ((min(step, left - start), {}) for start in range(0, left, step))
            return
        spots = {name: self._layout[name] for name in columns}
        leaves = sorted({leaf for spot in spots.values() for leaf in spot.leaves})
        positions = {position: at for at, position in enumerate(sorted({spot.position for spot in spots.values()}))}
        reader = self._shared.reader(stream, self._shared.parsed.get(self._packed), unit).reader
        for piece in reader.iter_batches(step, [block], column_indices=leaves, use_threads=False):
            left -= piece.num_rows
            if left < 0:
                break
            arrays = piece.columns
            yield piece.num_rows, {name: spot.within(arrays[positions[spot.position]]) for name, spot in spots.items()}
        if left:
            raise pa.ArrowInvalid(f"its pages hold {'fewer' if left > 0 else 'more'} rows than the footer says")

    def _fails(self, stream: Any, block: int, name: str, step: int) -> bool:
        try:
            for _ in self._arrays(stream, block, [name], step):
                pass
        except DAMAGE:
            return True
        return False
