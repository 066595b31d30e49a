"""A reader's files, and which of them each sample is in."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import Any

import numpy as np

from stoker.columns.arrays import Indices
from stoker.columns.schema import Batch, Field
from stoker.order.blocks import Blocks
from stoker.sources.column_source import ColumnSource
from stoker.sources.protocol import Place
from stoker.storage.files import File


class SampleIndex(Mapping[int, tuple[str, int]]):
    """Maps a sample's number to its file and its place there. Its memory grows with the files, not the samples."""

    def __init__(self, paths: Sequence[str], counts: Sequence[int]) -> None:
        self.paths, self.edges = paths, np.cumsum([0, *counts], dtype=np.int64)

    def find(self, rows: Indices) -> tuple[Indices, Indices]:
        files = self.edges.searchsorted(rows, "right") - 1
        return files, rows - self.edges[files]

    def __getitem__(self, row: int) -> tuple[str, int]:
        if not 0 <= row < len(self):
            raise KeyError(row)
        files, places = self.find(np.array([row], np.int64))
        return self.paths[files[0]], int(places[0])

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return int(self.edges[-1])


class ReaderFiles(ColumnSource):
    """Presents a reader's files as a source, so that they are checked, told apart and closed as any others are."""

    def __init__(self, format: str, files: Sequence[File], index: SampleIndex, close: Callable[[], None]) -> None:
        self.format, self.files, self.index, self.close = format, files, index, close
        self.schema = {name: Field(np.dtype(np.int64), ()) for name in ("file", "sample")}

    def __len__(self) -> int:
        return len(self.index)

    @property
    def file_starts(self) -> Indices:
        return self.index.edges

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        found: dict[str, Any] = dict(zip(self.schema, self.index.find(rows), strict=True))
        return {name: found[name] for name in columns}

    def locate_row(self, row: int) -> str:
        path, place = self.index[row]
        return f"sample {place} of {path}"

    @property
    def fingerprint(self) -> str:
        return super().fingerprint + blake2b(self.index.edges.astype("<i8").tobytes(), digest_size=8).hexdigest()

    def content_version(self, columns: Sequence[str]) -> str:
        return self.files_version()

    def blocks(self) -> Blocks:
        """Return a block for each file that has samples."""
        edges = self.index.edges
        filled = np.diff(edges) > 0
        sizes = np.array([max(file.size, 1) for file in self.files], np.int64)[filled]
        return Blocks(np.append(edges[:-1][filled], len(self)), sizes, np.zeros(len(sizes), np.int64))
