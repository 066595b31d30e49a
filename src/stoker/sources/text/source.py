"""Text files as one source, whose blocks are parsed whole."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from stoker.columns import batch
from stoker.columns.arrays import Array, Indices, offsets_of, part_at
from stoker.columns.schema import Batch, Schema
from stoker.errors import DataError
from stoker.runner.ordered import map_in_order
from stoker.sources.block_source import BlockSource, Range
from stoker.sources.text.index import Index, index_threads
from stoker.sources.text.plain import Misread, Plain
from stoker.storage.files import Extent, File

if TYPE_CHECKING:
    from stoker.sources.text.folders import Folders

# Gives these columns of some blocks' bytes, which hold so many rows. Those in the set may be `Coded`.
# It raises `Misread` with a row, not with a byte.
Decode: TypeAlias = Callable[[bytes, int, Sequence[str], frozenset[str]], Batch]

_SMALL_FILE_BYTES = 2 << 20
_BLOCKS_A_READ = 8
# Each column of a parse costs some calls, so for every so many columns one more block is parsed at a time.
_COLUMNS_A_BLOCK = 64


def indexes_of(paths: Sequence[str], encoding: str | None, make: Callable[[Plain], Index]) -> list[Index]:
    """Return each file's index. A large file is shared among threads, and small ones have a thread each."""

    def index(file: File) -> Index:
        return make(Plain(file, encoding))

    indexes: list[Index] = []
    for small, run in groupby(map(File.opened, paths), lambda file: file.size <= _SMALL_FILE_BYTES):
        indexes += map_in_order(index, run, index_threads() if small and len(paths) > 1 else 1)
    return indexes


def _ended(block: Array) -> bytes:
    """Return a block's bytes with a line break at the end, which a file's last may lack."""
    return block.tobytes() + (b"" if block[-1] in (10, 13) else b"\n")


class TextSource(BlockSource):
    """`sizes(index, name)` is the memory for each block of a column that the files store.

    The `revised` columns may have had other values in release 0.2.0, whose `cache` entries must not be served.
    """

    def __init__(
        self,
        format: str,
        parts: Sequence[tuple[Index, Decode]],
        schema: Schema,
        sizes: Callable[[Index, str], Indices],
        choices: Mapping[str, object],
        folders: "Folders | None" = None,
        revised: Collection[str] = (),
    ) -> None:
        self.format, self.schema, self._choices, self._revised = format, schema, ascii(choices), revised
        self._folders, self._in_folders = folders, frozenset(folders.schema if folders else ())
        indexes = [index for index, _ in parts]
        self.files = [index.plain.file for index in indexes]
        self._parts = [(index.plain, decode) for index, decode in parts]
        counts = np.concatenate([index.counts for index in indexes])
        firsts, edges = offsets_of(np.array([len(index.counts) for index in indexes])), offsets_of(counts)
        self._count, self._file_starts, self.block_starts = int(edges[-1]), edges[firsts], edges[:-1]
        self._owners = np.repeat(np.arange(len(indexes)), np.diff(firsts))
        self._offsets = np.concatenate([index.offsets[:-1] for index in indexes])
        self._lengths = np.concatenate([np.diff(index.offsets) for index in indexes])

        def block_bytes(name: str) -> Indices:
            if name in self._in_folders:  # The order is the same with them and without.
                return np.zeros_like(counts)
            return np.concatenate([sizes(index, name) for index in indexes])

        self.block_bytes = {name: block_bytes(name) for name in schema}

    def __len__(self) -> int:
        return self._count

    @property
    def file_starts(self) -> Indices:
        """Return the first row of each file, and then the number of rows."""
        return self._file_starts

    def content_version(self, columns: Sequence[str]) -> str:
        return self.files_version(self._choices, *(name for name in columns if name in self._revised))

    def file_options(self, columns: Sequence[str]) -> str | None:
        """How a CSV cell is read is guessed from all the files."""
        return (
            None
            if self.format == "csv"
            else ascii((self._choices, [name for name in columns if name in self._revised]))
        )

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
                yield from self._read_together(owner, together[first : first + _BLOCKS_A_READ], columns)

    def _read_together(self, owner: int, ranges: Sequence[Range], columns: Sequence[str]) -> Iterator[Batch]:
        blocks, step = np.array([asked.block for asked in ranges]), 1 + len(columns) // _COLUMNS_A_BLOCK
        lengths = self._lengths[blocks]
        stored = np.split(self._parts[owner][0].read_ranges(self._offsets[blocks], lengths), np.cumsum(lengths)[:-1])
        for at in range(0, len(ranges), step):
            some = slice(at, at + step)
            firsts = self.block_edges[blocks[some]]
            edges = offsets_of(self.block_edges[blocks[some] + 1] - firsts)
            data = b"".join(map(_ended, stored[some])) if step > 1 else stored[at].tobytes()
            decoded = self._decode(owner, data, firsts, edges, columns, ranges[at].coded)
            for asked, shift in zip(ranges[some], (edges[:-1] - firsts).tolist(), strict=True):
                whole = asked.stop - asked.start == edges[-1]
                yield decoded if whole else batch.cut(decoded, asked.start + shift, asked.stop + shift)

    def _decode(
        self, owner: int, data: bytes, firsts: Indices, edges: Indices, columns: Sequence[str], coded: frozenset[str]
    ) -> Batch:
        """`firsts` are the blocks' first rows in the source, and `edges` are where their rows lie in `data`."""
        (plain, decode), count = self._parts[owner], int(edges[-1])
        stored = [name for name in columns if name not in self._in_folders]
        try:
            decoded = decode(data, count, stored, coded) if stored else {}
        except Misread as error:
            plain.file.check()
            block, row = part_at(edges, error.args[0])
            raise DataError(f"{self.locate_row(int(firsts[block]) + row)} {error.args[1]}") from None
        except (ValueError, TypeError, OverflowError) as error:  # the first pass read these bytes
            raise plain.changed() from error
        if any(len(column) != count for column in decoded.values()):
            raise plain.changed()
        if self._folders and (named := [name for name in columns if name in self._in_folders]):
            decoded |= self._folders.columns(owner, count, named, coded)
        return decoded
