"""Text files as one source, whose blocks are parsed whole."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import TypeAlias

import numpy as np

from stoker.columns import batch
from stoker.columns.arrays import Indices, offsets_of, part_at
from stoker.columns.schema import Batch, Field, Schema, dense_shape
from stoker.errors import DataError
from stoker.runner.ordered import map_in_order
from stoker.sources.block_source import BlockSource, Range
from stoker.sources.text.index import Index, Scan, index_of, index_threads
from stoker.sources.text.plain import Misread, Plain
from stoker.storage.files import Extent, File

# Gives these columns of a block's bytes, which hold so many rows. It raises `Misread` with a row, not with a byte.
Decode: TypeAlias = Callable[[bytes, int, Sequence[str]], Batch]

_SMALL_FILE_BYTES = 2 << 20
_BLOCKS_A_READ = 8


def indexes_of(
    paths: Sequence[str], encoding: str | None, recipe: object, begin: Callable[[Plain], Scan]
) -> list[Index]:
    """Return each file's index. A large file is shared among threads, and small ones have a thread each."""

    def index(file: File) -> Index:
        return index_of(Plain(file, encoding), recipe, begin)

    indexes: list[Index] = []
    for small, run in groupby(map(File.opened, paths), lambda file: file.size <= _SMALL_FILE_BYTES):
        indexes += map_in_order(index, run, index_threads() if small and len(paths) > 1 else 1)
    return indexes


class TextSource(BlockSource):
    """`sizes(index, name)` is the memory for each block of a column that is no plain array."""

    def __init__(
        self,
        format: str,
        parts: Sequence[tuple[Index, Decode]],
        schema: Schema,
        sizes: Callable[[Index, str], Indices],
        choices: Mapping[str, object],
    ) -> None:
        self.format, self.schema, self._choices = format, schema, ascii(choices)
        indexes = [index for index, _ in parts]
        self.files = [index.plain.file for index in indexes]
        self._parts = [(index.plain, decode) for index, decode in parts]
        counts = np.concatenate([index.counts for index in indexes])
        firsts, edges = offsets_of(np.array([len(index.counts) for index in indexes])), offsets_of(counts)
        self._count, self._file_starts, self.block_starts = int(edges[-1]), edges[firsts], edges[:-1]
        self._owners = np.repeat(np.arange(len(indexes)), np.diff(firsts))
        self._offsets = np.concatenate([index.offsets[:-1] for index in indexes])
        self._lengths = np.concatenate([np.diff(index.offsets) for index in indexes])

        def block_bytes(name: str, field: Field) -> Indices:
            if dense_shape(field) is not None:
                return counts * field.dtype.itemsize
            return np.concatenate([sizes(index, name) for index in indexes])

        self.block_bytes = {name: block_bytes(name, field) for name, field in schema.items()}

    def __len__(self) -> int:
        return self._count

    @property
    def file_starts(self) -> Indices:
        """Return the first row of each file, and then the number of rows."""
        return self._file_starts

    def content_version(self, columns: Sequence[str]) -> str:
        return self.files_version(self._choices)

    def locate_row(self, row: int) -> str:
        number, there = part_at(self._file_starts, row)
        return f"row {there} of {self.files[number].path}"

    def byte_ranges(self, rows: Indices, columns: Sequence[str]) -> Iterator[Extent]:
        for block, _, _ in self._by_block(rows):
            if (plain := self._parts[self._owners.item(block)][0]).copy is None:
                yield Extent(plain.file, self._offsets[block : block + 1], self._lengths[block : block + 1])

    def read_ranges(self, ranges: Sequence[Range], columns: Sequence[str]) -> Iterator[Batch]:
        for owner, run in groupby(ranges, lambda asked: self._owners.item(asked.block)):
            together = list(run)
            for first in range(0, len(together), _BLOCKS_A_READ):
                yield from self._read_together(*self._parts[owner], together[first : first + _BLOCKS_A_READ], columns)

    def _read_together(
        self, plain: Plain, decode: Decode, ranges: Sequence[Range], columns: Sequence[str]
    ) -> Iterator[Batch]:
        blocks = [asked.block for asked in ranges]
        lengths = self._lengths[blocks]
        stored = np.split(plain.read_ranges(self._offsets[blocks], lengths), np.cumsum(lengths)[:-1])
        for asked, data in zip(ranges, stored, strict=True):
            first, end = self.block_edges[asked.block : asked.block + 2].tolist()
            try:
                decoded = decode(data.tobytes(), end - first, columns)
            except Misread as error:
                plain.file.check()
                raise DataError(f"{self.locate_row(first + error.args[0])} {error.args[1]}") from None
            except (ValueError, TypeError, OverflowError) as error:  # the first pass read these bytes
                raise plain.changed() from error
            if any(len(column) != end - first for column in decoded.values()):
                raise plain.changed()
            whole = asked.stop - asked.start == end - first
            yield decoded if whole else batch.cut(decoded, asked.start - first, asked.stop - first)
