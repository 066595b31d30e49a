"""Decoding the row groups of one Parquet file."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from stoker.columns.arrays import Array, Indices
from stoker.columns.schema import Batch
from stoker.sources.arrow import int96, pages
from stoker.sources.arrow.choice import Layout
from stoker.sources.arrow.convert import ArrowArray, field_for, is_text, pa
from stoker.sources.arrow.cursors import Decoder, Demand, Piece
from stoker.sources.arrow.footers import Footer, ParsedFooters, first_page, pq
from stoker.sources.arrow.streamed import DAMAGE, damaged
from stoker.storage.files import Extent, File
from stoker.support.lazy import cached_property

# A piece is copied out while it is still in the CPU's cache, unless each column would get too little for its calls.
_PIECE_BYTES, _COLUMN_BYTES, _MOST_PIECE_BYTES = 1 << 20, 128 << 10, 32 << 20
# Strings may be far larger than the footer suggests, so the first piece has so few rows, and pieces grow so fast.
_FIRST_ROWS, _GROWTH = 64, 16
# The columns of a larger row group are decoded on Arrow's threads, as a window holds too few groups to occupy ours.
_THREADED_BYTES = 64 << 20
# Writers give up on a dictionary of about half this size.
_MOST_DICTIONARY_BYTES = 2 << 20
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

    def reader(self, stream: Any, metadata: Any, unit: str | None = None, dictionaries: Sequence[int] = ()) -> Any:
        return pq.ParquetFile(
            stream,
            read_dictionary=dictionaries or None,
            metadata=metadata,
            buffer_size=_BUFFER_BYTES,
            pre_buffer=False,
            coerce_int96_timestamp_unit=unit or self.int96_unit,
            page_checksum_verification=True,
        )


@dataclass
class _Pace:
    """How one row group is being decoded. `rows` is the size of the next piece."""

    rows: int
    coded: frozenset[str] = frozenset()
    threaded: bool = False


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
                next(self._arrays(stream, block, names, _Pace(_PROBED_ROWS), unit))[1]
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

    def decode(self, block: int, columns: Sequence[str], demand: Demand) -> Decoder:
        """Yield stored columns a piece at a time. Strings that are `coded` may come as dictionary arrays."""
        self.file.check()
        count, start, size = int(self.counts[block]), 0, demand.size
        wanted = min(max(_PIECE_BYTES, _COLUMN_BYTES * len(columns)), _MOST_PIECE_BYTES)
        coded = self._in_dictionaries(block, demand.coded.intersection(columns))
        has_texts = any(name in self._objects and name not in coded for name in columns)
        # The estimate is for strings, and their codes take little.
        step = max(demand.rows, _PROBED_ROWS) if coded else -(-count // max(round(size / wanted), 1))
        threaded = size >= _THREADED_BYTES and len(columns) > 1 and not self.file.remote
        pace = _Pace(min(step, _FIRST_ROWS) if has_texts else _nearest(step, demand), coded, threaded)
        row_bytes = 1.0
        with self._open(block, columns) as stream:
            try:
                for rows, arrays in self._exact(self._pieces(stream, block, columns, pace), block, columns):
                    held = sum(map(_bytes_of, arrays.values())) if has_texts or coded else size * rows // count
                    if has_texts:
                        # Large rows are forgotten only slowly, as they tend to come in runs.
                        row_bytes = max(held / rows, row_bytes / 2)
                        step = max(min(int(wanted / row_bytes), rows * _GROWTH), 1)
                    yield Piece(start, start + rows, arrays, held)
                    start, pace.rows = start + rows, _nearest(step, demand)
            except DAMAGE as error:
                self.file.check()
                name = next(
                    (name for name in columns if self._fails(stream, block, name, _Pace(pace.rows))), columns[0]
                )
                first = int(self.counts[:block].sum())
                raise damaged(self.file.path, name, first + start, first + count, error) from error

    def _in_dictionaries(self, block: int, columns: Iterable[str]) -> frozenset[str]:
        """Return those columns of strings that a row group holds as codes throughout."""
        group = self._shared.parsed.get(self._packed).row_group(block)
        texts = ((name, self._layout[name]) for name in columns if is_text(self._layout[name].field.type))
        return frozenset(name for name, spot in texts if _is_all_in_dictionary(group.column(spot.leaves.start)))

    @cached_property
    def _objects(self) -> frozenset[str]:
        return frozenset(name for name, spot in self._layout.items() if field_for(spot.field).dtype.hasobject)

    def _exact(self, pieces: _Pieces, block: int, columns: Sequence[str]) -> _Pieces:
        """Pass the pieces on, unless an INT96 time in them has wrapped or lost digits."""
        if not (names := self._doubted(columns)):
            yield from pieces
            return
        unit = self._shared.int96_unit
        with self._open(block, names) as stream:
            others = self._arrays(stream, block, names, in_step := _Pace(0), int96.OTHER_UNIT[unit])
            for rows, arrays in pieces:
                in_step.rows = rows
                _, other = next(others)
                for name in names:
                    int96.require_exact(self.file.path, name, unit, arrays[name], other[name])
                yield rows, arrays

    def _pieces(self, stream: Any, block: int, columns: Sequence[str], pace: _Pace) -> _Pieces:
        """Lists of numbers come straight from their pages, until one is unusual. Then pyarrow goes on from there."""
        done = 0
        try:
            if self._usual and (lists := self._lists(stream, block, columns)):
                for rows, arrays in self._arrays(stream, block, [name for name in columns if name not in lists], pace):
                    yield rows, arrays | {name: reader.take(rows) for name, reader in lists.items()}
                    done += rows
                return
        except pages.Unusual:
            self._usual = False
        for rows, arrays in self._arrays(stream, block, columns, pace):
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

    def _arrays(self, stream: Any, block: int, columns: Sequence[str], pace: _Pace, unit: str | None = None) -> _Pieces:
        left = int(self.counts[block])
        if not columns:
            yield from ((min(pace.rows, left - start), {}) for start in range(0, left, pace.rows))
            return
        spots = {name: self._layout[name] for name in columns}
        leaves = sorted({leaf for spot in spots.values() for leaf in spot.leaves})
        positions = {position: at for at, position in enumerate(sorted({spot.position for spot in spots.values()}))}
        metadata, nested = self._shared.parsed.get(self._packed), [name for name in spots if len(spots[name].names) > 1]
        coded = [spot.leaves.start for name, spot in spots.items() if name in pace.coded]
        reader = self._shared.reader(stream, metadata, unit, coded).reader
        for piece in reader.iter_batches(pace.rows, [block], column_indices=leaves, use_threads=pace.threaded):
            left -= piece.num_rows
            if left < 0:
                break
            arrays = piece.columns
            found = {name: arrays[positions[spot.position]] for name, spot in spots.items()}
            yield piece.num_rows, found | {name: spots[name].within(found[name]) for name in nested}
            del piece, arrays, found
            reader.set_batch_size(pace.rows)
        if left:
            raise pa.ArrowInvalid(f"its pages hold {'fewer' if left > 0 else 'more'} rows than the footer says")

    def _fails(self, stream: Any, block: int, name: str, pace: _Pace) -> bool:
        try:
            for _ in self._arrays(stream, block, [name], pace):
                pass
        except DAMAGE:
            return True
        return False

    def lengths(self, block: int, name: str) -> Indices | None:
        """Return the length of each row of a list column, or None if only decoding its values can tell.

        A null, or damage, is left for that to report.
        """
        if name not in self._layout or self.file.remote:
            return None
        with suppress(pages.Unusual, *DAMAGE), self._open(block, [name]) as stream:
            if lists := self._lists(stream, block, [name]):
                found = lists[name].lengths()
                self.file.check()
                return found
        return None


def _nearest(step: int, demand: Demand) -> int:
    """Return the rows that a read still needs, if those are near enough to the size of a piece, and else that size."""
    return demand.rows if step <= 2 * demand.rows <= 8 * step else step


def _is_all_in_dictionary(chunk: Any) -> bool:
    """Return whether a chunk is no larger than a dictionary and its codes. Arrow would make one of all the rest."""
    most = _MOST_DICTIONARY_BYTES + 4 * chunk.num_values
    return bool(chunk.has_dictionary_page and chunk.total_uncompressed_size <= most)


def _bytes_of(array: ArrowArray) -> int:
    """Return the size of an array's rows. A dictionary is as large whatever their number."""
    return int((array.indices if isinstance(array, pa.DictionaryArray) else array).get_total_buffer_size())
