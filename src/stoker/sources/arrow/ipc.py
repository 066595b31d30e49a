"""Arrow's file and stream formats, and the folders that Hugging Face saves them in."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from stoker.arguments import one_of
from stoker.columns.arrays import Indices, offsets_of, part_at
from stoker.columns.schema import Batch, Schema
from stoker.errors import DataError
from stoker.sources.arrow.choice import Choice
from stoker.sources.arrow.chunks import Chunks, Made
from stoker.sources.arrow.convert import ArrowArray, decoded, pa
from stoker.sources.arrow.ipc_file import IpcFile
from stoker.sources.arrow.located import Located
from stoker.sources.arrow.partitions import partition_values
from stoker.sources.arrow.saved import saved_files
from stoker.sources.arrow.streamed import DAMAGE, Streamed
from stoker.sources.arrow.survey import surveyed_schema
from stoker.sources.arrow.table_file import settle
from stoker.sources.arrow.unify import conform
from stoker.sources.column_source import ColumnSource
from stoker.sources.finding.splits import ALL
from stoker.sources.opened import Opened
from stoker.sources.protocol import Place
from stoker.storage.files import is_folder
from stoker.storage.records import watch

# Reading a mapped file that has been cut short kills the process. So many files are cheap to check at each read.
_MOST_CHECKED = 8


def open_arrow(
    paths: Sequence[str],
    columns: Sequence[str] | None,
    *,
    split: str | None = None,
    end_mark: bool = True,
    partitions: bool = True,
) -> Opened:
    one_of("partitions", partitions, (True, False))
    parts: list[str] = []
    for path in paths:
        if is_folder(path):
            for saved in saved_files(path, split):
                parts += saved.paths
                columns = columns or saved.columns
        elif split in (None, ALL):
            parts.append(path)
        else:
            raise ValueError(f"{path} is a file that is named after no split {split!r}; leave out split=")
    values = partition_values(parts) if partitions else [{} for _ in parts]
    files = [IpcFile(part, end_mark, found) for part, found in zip(parts, values, strict=True)]
    choice = Choice(columns)
    # A writer that had no rows to save often saves the wrong types.
    filled = [file for file in files if file.survey(choice, even_if_empty=False)]
    if not filled:
        files[0].survey(choice, even_if_empty=True)
    files = filled or files[:1]
    settle(files, choice, optional_partitions=True)
    return (MappedArrow if all(file.in_place for file in files) else DecodedArrow)(
        files, surveyed_schema(files, choice)
    )


class DecodedArrow(Streamed):
    """Has a block for each record batch."""

    format = "arrow"

    def __init__(self, files: Sequence[IpcFile], schema: Schema) -> None:
        super().__init__(files, schema)
        self._choice = files[0].choice

    def file_options(self, columns: Sequence[str]) -> str:
        return ascii(self._choice.object_types(columns))


class MappedArrow(ColumnSource):
    """Uncompressed files, whose rows are read where they lie. They are mapped when they are first read."""

    format = "arrow"

    def __init__(self, files: Sequence[IpcFile], schema: Schema) -> None:
        self._parts, self.schema, self.files = files, schema, [part.file for part in files]
        self._edges = offsets_of(np.array([part.counts.sum() for part in files]))
        self._bytes = {name: sum(int(part.sizes(name, schema[name]).sum()) for part in files) for name in schema}
        self.mapped_row_bytes = max(self.estimate_row_bytes(list(schema)), 1)
        # The columns that have one value in each file. Their `Chunks` have a row for each file.
        self._constant = {
            name for name in schema if all(name in part.partition and name not in part.layout for part in files)
        }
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
        chunks, batch, located = self._mapped(columns), {}, Located(rows)
        in_files = Located(self._edges.searchsorted(rows, "right") - 1) if self._constant else located
        for name in columns:
            take = chunks[name].take_coded if name in place.coded else chunks[name].take
            try:
                batch[name] = take(in_files if name in self._constant else located, partial(place.allocate, name))
            except (*DAMAGE, DataError) as error:
                where = self.locate_row(int(rows[0])) if len(rows) == 1 else self
                raise DataError(
                    f"column {name!r} is damaged in {where} ({str(error).strip():.200}); copy or write the file again"
                ) from error
        self._watch.confirm(rows)
        return batch

    def lengths(self, column: str) -> Indices | None:
        """Return the lengths of a ragged column from its offsets. If they are damaged, reading it will say where."""
        self.check_unchanged()
        with suppress(*DAMAGE):
            return self._mapped([column])[column].lengths()
        return None

    def _mapped(self, columns: Sequence[str]) -> dict[str, Chunks]:
        """Threads that race here only do the work twice."""
        chunks = self._columns
        if names := [name for name in columns if name not in chunks]:
            stored = [[name for name in names if name in part.layout] for part in self._parts]
            found = [part.arrays(own) if own else {} for part, own in zip(self._parts, stored, strict=True)]
            chunks |= {name: self._column(name, found) for name in names}
        return chunks

    def _column(self, name: str, found: Sequence[Mapping[str, list[ArrowArray]]]) -> Chunks:
        """`found` has the batches of each file's stored columns."""
        choice, field = self._parts[0].choice, self.schema[name]
        if name in self._constant:
            values = pa.concat_arrays([decoded(part.unstored(name, np.arange(1))) for part in self._parts])
            return Chunks([values.dictionary_encode() if field.dtype.hasobject else values], field)
        arrays: list[ArrowArray | Made] = []
        for part, stored in zip(self._parts, found, strict=True):
            arrays += stored.get(name) or [Made(int(part.counts.sum()), partial(part.unstored, name))]
        fit = partial(conform, type=choice.types[name]) if name in choice.widened else None
        return Chunks(arrays, field, trusted=False, fit=fit)

    def file_options(self, columns: Sequence[str]) -> str:
        return ascii(self._parts[0].choice.object_types(columns))

    def content_version(self, columns: Sequence[str]) -> str:
        return self.files_version()

    def locate_row(self, row: int) -> str:
        number, there = part_at(self._edges, row)
        return f"row {there} of {self.files[number].path}"

    def close(self) -> None:
        self._columns = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_columns": {}}
