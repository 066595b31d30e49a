"""Decoding the row groups of one Parquet file."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from stoker.columns.arrays import Array, Indices
from stoker.columns.schema import Batch
from stoker.sources.arrow import int96, pages
from stoker.sources.arrow.choice import Layout
from stoker.sources.arrow.convert import ArrowArray, pa
from stoker.sources.arrow.cursors import Decoder, Piece
from stoker.sources.arrow.footers import Footer, ParsedFooters, first_page, pq
from stoker.sources.arrow.streamed import DAMAGE, damaged
from stoker.storage.files import Extent, File

# A piece is copied out while it is still in the CPU's cache, unless each column would get too little for its calls.
_PIECE_BYTES, _COLUMN_BYTES, _MOST_PIECE_BYTES = 1 << 20, 64 << 10, 8 << 20
_BUFFER_BYTES = 64 << 10
_PROBED_ROWS = 1024

# Each is a number of rows, and their arrays by column.
_Pieces: TypeAlias = Iterator[tuple[int, dict[str, ArrowArray]]]


@dataclass
class Reading:
    """What the files of one dataset are read with."""

    parsed: ParsedFooters
    int96_unit: str
    unit_given: bool

    def reader(self, stream: Any, metadata: Any, unit: str | None = None) -> Any:
        return pq.ParquetFile(
            stream,
            metadata=metadata,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            coerce_int96_timestamp_unit=unit or self.int96_unit,
            page_checksum_verification=True,
        )


class RowGroups:
    """`layout` has the columns that the file stores, and `counts` the rows of each group."""

    def __init__(self, file: File, footer: Footer, layout: Layout, counts: Indices, shared: Reading) -> None:
        self.file, self.counts, self._layout, self._packed, self._shared = file, counts, layout, footer.packed, shared
        self.int96 = [
            name
            for name, spot in layout.items()
            if len(counts)
            and int96.has_times(spot.field.type)
            and int96.is_among(footer.metadata.row_group(0), spot.leaves)
        ]
        self._from_spark = bool(self.int96) and int96.is_from_spark(footer.metadata)
        # Whether to try `pages`. A remote stream fetches ahead in the way that pyarrow reads.
        self._usual = not file.remote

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

    def decode(self, block: int, columns: Sequence[str], size: int, coded: frozenset[str]) -> Decoder:
        """Yield stored columns a piece at a time. Strings that are `coded` may come as dictionary arrays."""
        self.file.check()
        count, start = int(self.counts[block]), 0
        wanted = min(max(_PIECE_BYTES, _COLUMN_BYTES * len(columns)), _MOST_PIECE_BYTES)
        step = -(-count // max(round(size / wanted), 1))
        with self._open(block, columns) as stream:
            try:
                for rows, arrays in self._exact(self._pieces(stream, block, columns, step), block, columns, step):
                    yield Piece(start, start + rows, arrays, size * rows // count)
                    start += rows
            except DAMAGE as error:
                self.file.check()
                name = next((name for name in columns if self._fails(stream, block, name, step)), columns[0])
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

    def lengths(self, block: int, name: str) -> Indices | None:
        """Return the length of each row of a list column, or None if only decoding its values can tell."""
        return None
