"""Arrow's file and stream formats, and the folders that Hugging Face saves them in."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from stoker.columns.arrays import Indices, offsets_of, part_at
from stoker.columns.schema import Batch, Schema
from stoker.errors import DataError
from stoker.sources.arrow.choice import Choice
from stoker.sources.arrow.chunks import Chunks
from stoker.sources.arrow.ipc_file import IpcFile
from stoker.sources.arrow.saved import saved_files
from stoker.sources.arrow.streamed import DAMAGE, Streamed
from stoker.sources.column_source import ColumnSource
from stoker.sources.finding.splits import ALL
from stoker.sources.opened import Opened
from stoker.sources.protocol import Place
from stoker.storage.files import is_folder
from stoker.storage.records import watch

# Reading a mapped file that has been cut short kills the process. So many files are cheap to check at each read.
_MOST_CHECKED = 8


def open_arrow(
    paths: Sequence[str], columns: Sequence[str] | None, *, split: str | None = None, end_mark: bool = True
) -> Opened:
    files: list[IpcFile] = []
    for path in paths:
        if is_folder(path):
            for saved in saved_files(path, split):
                files += [IpcFile(part, finished=end_mark) for part in saved.paths]
                columns = columns or saved.columns
        elif split in (None, ALL):
            files.append(IpcFile(path, finished=end_mark))
        else:
            raise ValueError(f"{path} is a file that is named after no split {split!r}; leave out split=")
    choice = Choice(columns)
    # A writer that had no rows to save often saves the wrong types.
    filled = [file for file in files if file.survey(choice, even_if_empty=False)]
    if not filled:
        files[0].survey(choice, even_if_empty=True)
    files = filled or files[:1]
    return (MappedArrow if all(file.in_place for file in files) else DecodedArrow)(files, choice.schema)


class DecodedArrow(Streamed):
    """Has a block for each record batch."""

    format = "arrow"


class MappedArrow(ColumnSource):
    """Uncompressed files, whose rows are read where they lie. They are mapped when they are first read."""

    format = "arrow"

    def __init__(self, files: Sequence[IpcFile], schema: Schema) -> None:
        self._parts, self.schema, self.files = files, schema, [part.file for part in files]
        self._edges = offsets_of(np.array([part.counts.sum() for part in files]))
        self._bytes = {name: sum(int(part.sizes(name, schema[name]).sum()) for part in files) for name in schema}
        self.mapped_row_bytes = max(self.estimate_row_bytes(list(schema)), 1)
        self._columns: dict[str, Chunks] = {}
        self._watch = watch(self.files, np.diff(self._edges).tolist())

    def __len__(self) -> int:
        return int(self._edges[-1])

    @property
    def file_starts(self) -> Indices:
        return self._edges

    def estimate_row_bytes(self, columns: Sequence[str]) -> int:
        return sum(self._bytes[name] for name in columns) // max(len(self), 1)

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        if len(self.files) <= _MOST_CHECKED:
            self.check_unchanged()
        else:
            self._watch.confirm(rows)
        chunks, batch = self._mapped(columns), {}
        for name in columns:
            try:
                batch[name] = chunks[name].take(rows, partial(place, name))
            except (*DAMAGE, DataError) as error:
                where = self.locate_row(int(rows[0])) if len(rows) == 1 else self
                raise DataError(
                    f"column {name!r} is damaged in {where} ({str(error).strip():.200}); copy or write the file again"
                ) from error
        self._watch.confirm(rows)
        return batch

    def _mapped(self, columns: Sequence[str]) -> dict[str, Chunks]:
        """Threads that race here only do the work twice."""
        chunks = self._columns
        if names := [name for name in columns if name not in chunks]:
            found = [part.arrays(names) for part in self._parts]
            for name in names:
                arrays = [array for part in found for array in part[name]]
                chunks[name] = Chunks(arrays, self.schema[name], trusted=False)
        return chunks

    def content_version(self, columns: Sequence[str]) -> str:
        return self.files_version()

    def locate_row(self, row: int) -> str:
        number, there = part_at(self._edges, row)
        return f"row {there} of {self.files[number].path}"

    def close(self) -> None:
        self._columns = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_columns": {}}
