"""A base class for sources whose rows are decoded a block at a time."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from stoker.columns import batch
from stoker.columns.arrays import Array, Indices, is_masked, offsets_of
from stoker.columns.schema import Batch, Column, dense_shape
from stoker.errors import DataError
from stoker.sources.column_source import ColumnSource
from stoker.sources.protocol import Place
from stoker.support.lazy import cached_property


@dataclass(slots=True)
class Range:
    """Consecutive rows of one block."""

    block: int
    start: int
    stop: int
    # Contiguous memory for these rows, for some or none of the plain columns. Decoding into it saves a copy.
    out: Mapping[str, Array]
    # The columns that may be given as `Coded`.
    coded: frozenset[str] = frozenset()
    # The columns that may be given as views of the source's own memory.
    lent: frozenset[str] = frozenset()
    # The rows that were really decoded, for a source to set if that is not the whole block.
    decoded: int | None = None


class BlockSource(ColumnSource):
    """Turns rows in any order into one range for each block that they touch."""

    block_starts: Indices
    # By column: each block's size in memory, from metadata alone, as the order depends on it.
    block_bytes: Mapping[str, Indices]
    # Whether a block that is asked for in consecutive ranges is decoded only once, and never held whole.
    reads_forward = False
    _summed: tuple[tuple[str, ...], Indices] | None = None

    @abstractmethod
    def read_ranges(self, ranges: Sequence[Range], columns: Sequence[str]) -> Iterator[Batch]:
        """Yield a batch for each of some rising ranges. Its columns fit the schema, and may be masked or read-only."""

    @cached_property
    def block_edges(self) -> Indices:
        return np.append(self.block_starts, len(self)).astype(np.int64)

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        if not len(rows):
            return batch.empty({name: self.schema[name] for name in columns})
        order = None if (rows[1:] > rows[:-1]).all() else np.argsort(rows, kind="stable")
        rising = rows if order is None else rows[order]
        spans = self._by_block(rising)
        try:
            return self._assemble(rising, order, spans, columns, place)
        except DataError:
            # A block may be several chunks, and the damaged one may lie between the rows that were asked for.
            runs = [
                (block, first, last)
                for block, low, high in spans
                for first, last in pairwise([low, *(np.flatnonzero(np.diff(rising[low:high]) > 1) + low + 1), high])
            ]
            if len(runs) == len(spans):
                raise
        return self._assemble(rising, order, runs, columns, place)

    def _assemble(
        self,
        rising: Indices,
        order: Indices | None,
        spans: Sequence[tuple[int, int, int]],
        columns: Sequence[str],
        place: Place,
    ) -> Batch:
        shapes = {name: shape for name in columns if (shape := dense_shape(self.schema[name])) is not None}
        dense = {name: place(name, (len(rising), *shape), self.schema[name].dtype) for name, shape in shapes.items()}
        ranges, wholes = [], []
        for block, low, high in spans:
            start, stop = int(rising[low]), int(rising[high - 1]) + 1
            wholes.append(order is None and stop - start == high - low)
            outs = {name: out[low:high] for name, out in dense.items()} if wholes[-1] else {}
            ranges.append(Range(block, start, stop, outs, place.coded))
        others: dict[str, list[Column]] = {name: [] for name in columns if name not in dense}
        masks: dict[str, Array] = {}
        pieces = self.read_ranges(ranges, columns)
        for (_, low, high), asked, whole, piece in zip(spans, ranges, wholes, pieces, strict=True):
            places = slice(low, high) if order is None else order[low:high]
            for name in columns:
                column = piece[name]
                if len(column) != asked.stop - asked.start:
                    raise DataError(
                        f"{self.locate_row(asked.start)} starts a block that should give "
                        f"{asked.stop - asked.start} rows of {name!r} and gives {len(column)}; the data has changed or "
                        "is damaged, so open it again"
                    )
                column = column if whole else batch.take(column, rising[low:high] - asked.start)
                if name in others:
                    others[name].append(column)
                elif column is not asked.out.get(name):
                    dense[name][places] = np.asarray(column)
                    if isinstance(column, np.ndarray) and is_masked(column):
                        mask = masks.setdefault(name, np.zeros(dense[name].shape, bool))
                        mask[places] = np.ma.getmaskarray(column)
        place.decoded = self._decoded_bytes(ranges, columns)
        result: Batch = {**dense, **{name: np.ma.MaskedArray(dense[name], mask) for name, mask in masks.items()}}
        for name, parts in others.items():
            joined = batch.join(parts)
            result[name] = joined if order is None else batch.take(joined, np.argsort(order))
        return {name: result[name] for name in columns}

    def _by_block(self, rising: Indices) -> list[tuple[int, int, int]]:
        """Return each block that holds some of the rows, and where they begin and end among them."""
        first, last = (self.block_edges.searchsorted(rising[[0, -1]], "right") - 1).tolist()
        if last - first < len(rising):
            counts = np.diff(rising.searchsorted(self.block_edges[first : last + 2]))
            blocks, counts = np.flatnonzero(counts) + first, counts[counts > 0]
        else:
            blocks, counts = np.unique(self.block_edges.searchsorted(rising, "right") - 1, return_counts=True)
        bounds = pairwise(offsets_of(counts).tolist())
        return [(block, low, high) for block, (low, high) in zip(blocks.tolist(), bounds, strict=True)]

    def _decoded_bytes(self, ranges: Sequence[Range], columns: Sequence[str]) -> float:
        sizes, edges, total = self._sizes(tuple(columns)), self.block_edges, 0.0
        for asked in ranges:
            count = edges.item(asked.block + 1) - edges.item(asked.block)
            total += sizes.item(asked.block) * (1 if asked.decoded is None else asked.decoded / count)
        return total

    def _sizes(self, columns: tuple[str, ...]) -> Indices:
        """Return the size of each block. The sum is kept, as the same columns are asked for again and again."""
        last = self._summed
        if last is None or last[0] != columns:
            last = self._summed = columns, np.sum([self.block_bytes[name] for name in columns], axis=0)
        return last[1]
