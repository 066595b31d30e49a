"""One HDF5 array, continued through many files, as a source."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from stoker.columns.arrays import Indices, offsets_of
from stoker.columns.boxes import Crops
from stoker.columns.schema import Batch, dense_shape
from stoker.errors import DataError
from stoker.messages import listing
from stoker.sources.block_source import BlockSource, Range
from stoker.sources.flat import FlatArrays
from stoker.sources.hdf5 import values
from stoker.sources.hdf5.access import inside
from stoker.sources.hdf5.layout import Layout
from stoker.sources.hdf5.piece import Piece
from stoker.sources.hdf5.reader import Reader
from stoker.sources.hdf5.remote import chunk_table
from stoker.sources.protocol import Place
from stoker.storage.files import Extent, File


def _files(pieces: Sequence[Piece]) -> list[File]:
    each = (file for piece in pieces for file in (piece.holder.file, piece.file, *piece.outside.files))
    return list(dict.fromkeys(filter(None, each)))


def _label(piece: Piece, columns: Sequence[str]) -> str:
    return f"column {listing(map(repr, columns))} in {piece.file.path if piece.file else piece.holder}"


class InPlace(FlatArrays):
    def __init__(self, pieces: Sequence[Piece]) -> None:
        super().__init__([stored for piece in pieces if (stored := piece.stored)], "hdf5", pieces[0].fields)
        self._array, self._pieces = inside(pieces[0].holder, pieces[0].path), pieces

    @property
    def file_paths(self) -> list[str]:
        return [str(piece.holder) for piece in self._pieces]

    def check_unchanged(self) -> None:
        """A file that h5py was writing at opening may change, so long as the array stays as and where it was."""
        super().check_unchanged()
        for piece in self._pieces:
            if piece.file and piece.file.stamp and File.at(piece.file.path) != piece.file:
                with piece.open() as dataset:
                    if Layout.of(dataset).offset != piece.layout.offset:
                        raise DataError(f"{piece.holder} was written again after it was opened; open it again")

    def close(self) -> None:
        for piece in self._pieces:
            piece.holder.close()

    @property
    def fingerprint(self) -> str:
        return f"{super().fingerprint} {self._array!r}"


class Decoded(BlockSource):
    format = "hdf5"

    def __init__(self, pieces: Sequence[Piece], block_rows: Sequence[int], encoding: str | None) -> None:
        self._pieces, self._encoding = pieces, encoding
        self._tables: dict[int, Indices] = {}
        self.schema, self.files = pieces[0].schema, _files(pieces)
        self._starts = offsets_of(np.array([piece.layout.shape[0] for piece in pieces]))
        starts = list(map(np.arange, self._starts[:-1], self._starts[1:], block_rows))
        self.block_starts = np.concatenate(starts)
        self._owners = np.repeat(np.arange(len(pieces)), list(map(len, starts)))
        counts = np.diff(self.block_edges)
        self.block_bytes = {
            name: counts * np.array([piece.row_bytes[name] for piece in pieces])[self._owners] for name in self.schema
        }

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def file_starts(self) -> Indices:
        """Return the first row of each file that was opened, and then the number of rows. Linked files do not count."""
        return self._starts

    @property
    def file_paths(self) -> list[str]:
        return [str(piece.holder) for piece in self._pieces]

    def __str__(self) -> str:
        return super().__str__() if self.files else str(self._pieces[0].holder)

    @property
    def fingerprint(self) -> str:
        first = self._pieces[0]
        return f"{super().fingerprint if self.files else self.schema} {inside(first.holder, first.path)!r}"

    def content_version(self, columns: Sequence[str]) -> str | None:
        if any(piece.file is None or not piece.outside.complete for piece in self._pieces):
            return None
        return self.files_version(self._pieces[0].fields, self._encoding)

    def locate_row(self, row: int) -> str:
        owner = int(self._starts[1:-1].searchsorted(row, "right"))
        return f"row {row - self._starts[owner]} of {self._pieces[owner].holder}"

    def close(self) -> None:
        for piece in self._pieces:
            piece.holder.close()

    def byte_ranges(self, rows: Indices, columns: Sequence[str]) -> Iterator[Extent]:
        for block, low, high in self._by_block(rows):
            owner = int(self._owners[block])
            start, last = (rows[[low, high - 1]] - self._starts[owner]).tolist()
            yield from self._extents(owner, (start,), (last + 1 - start,))

    def crop_ranges(self, crops: Crops, columns: Sequence[str]) -> Iterator[Extent]:
        for owner, corner, places in crops.runs(self._starts):
            yield from self._extents(owner, corner, (places.stop - places.start, *crops.shape))

    def _extents(self, owner: int, corner: tuple[int, ...], shape: tuple[int, ...]) -> Iterator[Extent]:
        """Yield the chunks of a remote file that a box touches."""
        piece = self._pieces[owner]
        if piece.file is None or not piece.file.remote or not (chunks := piece.layout.chunks):
            return
        if owner not in self._tables:
            with piece.open() as dataset:
                self._tables[owner] = chunk_table(dataset)
        table = self._tables[owner]
        table = table[:, slice(*table[0].searchsorted([corner[0] - chunks[0] + 1, corner[0] + shape[0]]))]
        for axis in range(1, len(corner)):
            table = table[:, (table[axis] > corner[axis] - chunks[axis]) & (table[axis] < corner[axis] + shape[axis])]
        yield Extent(piece.file, *np.ascontiguousarray(table[-2:]))

    def chunk_shape(self, column: str) -> tuple[int, ...] | None:
        """Only a plain array of numbers can be cropped."""
        layouts = [piece.layout for piece in self._pieces]
        if self._pieces[0].fields[column] is not None or layouts[0].dtype.kind not in "biufc":
            return None
        return tuple(map(max, zip(*{one.chunks[1:] for one in layouts if one.chunks}, strict=True)))

    def read_crops(self, crops: Crops, columns: Sequence[str], place: Place) -> Batch:
        (name,) = columns
        out = place(name, crops.shape_of(self.schema[name].shape), self.schema[name].dtype)
        for owner, corner, places in crops.runs(self._starts):
            piece, target = self._pieces[owner], out[places]
            next(piece.outside.sittings([Range(0, corner[0], corner[0] + len(target), {})], 0))
            with piece.open() as dataset:
                reader = Reader(dataset, piece.layout, [None], piece.file is not None, _label(piece, columns))
                reader.read_box(
                    corner, stored := target if reader.dtype == out.dtype else np.empty_like(target, reader.dtype)
                )
            if stored is not target:
                target[...] = stored
        return {name: out}

    def read_ranges(self, ranges: Sequence[Range], columns: Sequence[str]) -> Iterator[Batch]:
        for owner, run in groupby(ranges, lambda asked: int(self._owners[asked.block])):
            piece, first = self._pieces[owner], int(self._starts[owner])
            for some in piece.outside.sittings(list(run), first):
                # No handle is held across a yield, as the caller may never come back.
                yield from self._read_run(piece, first, some, columns)

    def _read_run(self, piece: Piece, first: int, ranges: Sequence[Range], columns: Sequence[str]) -> list[Batch]:
        fields = {name: piece.fields[name] for name in columns}
        whole = next((name for name, field in fields.items() if field is None), "")
        label = _label(piece, columns)
        unit = 1 if piece.layout.dtype.hasobject else piece.unit
        parts = []
        with piece.open() as dataset:
            reader = Reader(dataset, piece.layout, fields.values(), piece.file is not None, label)
            for asked in ranges:
                start, stop = asked.start - first, asked.stop - first
                parts.append(reader.read(start, stop, asked.out.get(whole)))
                asked.decoded = min(-(-stop // unit) * unit, piece.layout.shape[0]) - start // unit * unit
        batches: list[Batch] = [{} for _ in parts]
        for name, field in fields.items():
            dtype, dense = reader.dtype if field is None else reader.dtype[field], dense_shape(self.schema[name])
            for batch, part in zip(batches, parts, strict=True):
                stored: Any = part if field is None else part[field]
                if dense is None:
                    stored = values.to_column(stored, dtype, self.schema[name], self._encoding, label)
                batch[name] = stored
        return batches
