"""A format for Stoker from outside it: a folder with a file of bare values for each column.

    clicks/
        columns.json    {"rows": 1000, "columns": {"x": {"file": "0.bin", "dtype": "float32", "shape": [64]}, ...}}
        0.bin
        1.bin

After `pip install examples/column_folder`, `stoker.open("clicks")` reads it, from a disk or from an object store.
"""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from stoker import Batch, DataError, Field
from stoker.formats import Chain, ColumnSource, Extent, File, Format, Place, Records, Segment

MANIFEST = "columns.json"


class ColumnFolder(ColumnSource):
    """Opens only the files of the columns that are asked for."""

    format = "column_folder"

    def __init__(self, folder: str, columns: Sequence[str] | None) -> None:
        manifest = File.opened(os.path.join(folder, MANIFEST))
        described = json.loads(manifest.read(0, manifest.size))
        stored, self._count = described["columns"], described["rows"]
        self._folder, self.files, self.schema, self._records = folder, [manifest], {}, {}
        self.mapped_row_bytes = 0  # which tells Stoker that any row can be read in place
        for name in columns or stored:
            if name not in stored:
                raise ValueError(f"{folder} has no column {name!r}; it has {', '.join(stored)}")
            field = Field(np.dtype(stored[name]["dtype"]), tuple(stored[name]["shape"]))
            width = field.dtype.itemsize * math.prod(field.shape)
            file = File.opened(os.path.join(folder, stored[name]["file"]))
            if file.size != self._count * width:
                raise DataError(f"{file.path} has {file.size:,} bytes, not {self._count * width:,}; write it again")
            self.files.append(file)
            self.schema[name], self._records[name] = field, Records([Segment(file, 0, self._count)], width, width)
            self.mapped_row_bytes += width

    def __len__(self) -> int:
        return self._count

    def read_columns(self, rows: np.ndarray, columns: Sequence[str], place: Place) -> Batch:
        """Gather each column straight into the memory that Stoker lends for it."""
        batch = {}
        for name in columns:
            dtype, shape = self.schema[name]
            batch[name] = place(name, (len(rows), *shape), dtype)
            self._records[name].gather(rows, batch[name])
        return batch

    def byte_ranges(self, rows: np.ndarray, columns: Sequence[str]) -> Iterator[Extent]:
        """Say which bytes some rows need, so that remote ones are fetched ahead."""
        for name in columns:
            yield from self._records[name].extents(rows)

    def content_version(self, columns: Sequence[str]) -> str:
        """Let `cache` tell whether the data has changed."""
        return self.files_version()

    def __str__(self) -> str:
        return self._folder


def open_folders(paths: Sequence[str], columns: Sequence[str] | None) -> Chain:
    return Chain([ColumnFolder(path, columns) for path in paths], paths)


FORMAT = Format("column_folder", open_folders, markers=(MANIFEST,))


def write(folder: str | os.PathLike[str], arrays: Mapping[str, np.ndarray]) -> None:
    """Save arrays of one length as a new folder."""
    Path(folder).mkdir(parents=True)
    columns = {}
    for number, (name, array) in enumerate(arrays.items()):
        columns[name] = {"file": f"{number}.bin", "dtype": array.dtype.name, "shape": array.shape[1:]}
        array.astype(array.dtype.name, copy=False).tofile(Path(folder, columns[name]["file"]))
    Path(folder, MANIFEST).write_text(json.dumps({"rows": len(next(iter(arrays.values()))), "columns": columns}))
