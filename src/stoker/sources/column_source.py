"""A base class that derives the rest of the contract from `read_columns` and `files`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from hashlib import blake2b

import numpy as np

from stoker.arguments import require_columns
from stoker.columns.arrays import Array, Indices
from stoker.columns.batch import contents
from stoker.columns.nulls import refuse
from stoker.columns.schema import Batch, Schema, dense_bytes
from stoker.messages import counted
from stoker.sources.protocol import Place
from stoker.storage import files
from stoker.storage.files import File


class ColumnSource(ABC):
    """Gives a source `read`, `read_into`, a fingerprint and a check for changed files. Using it is optional."""

    schema: Schema
    format: str
    files: Sequence[File] = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        """Do what `read` does, for rows and columns that exist. Nulls are left masked."""

    @property
    def file_starts(self) -> Indices:
        """Return the first row of each file that its rows come from, and then the number of rows."""
        return np.array([0, len(self)], np.int64)

    @property
    def fingerprint(self) -> str:
        return files.fingerprint(self.files)

    def files_version(self, *choices: object) -> str:
        """Return a version for data in files.

        `choices` are whatever else decides which of their bytes are which rows.
        """
        return ascii((self.format, files.version(file.path for file in self.files), self.fingerprint, choices))

    def content_digest(self, columns: Sequence[str]) -> str:
        """Return a version for data that is cheap to read in full."""
        summary, step = blake2b(digest_size=16), max((4 << 20) // (dense_bytes(self.schema) + 256), 1)
        for start in range(0, len(self), step):
            rows = np.arange(start, min(start + step, len(self)))
            for column in self.read_columns(rows, columns, Place()).values():
                for content in contents(column):
                    summary.update(content)
        return summary.hexdigest()

    def locate_row(self, row: int) -> str:
        return f"row {row} of {self}"

    def check_unchanged(self) -> None:
        """Raise if the data has changed since it was opened."""
        for file in self.files:
            file.check()

    def read(self, rows: Indices, columns: Sequence[str] | None) -> Batch:
        return self._read(rows, columns, Place())

    def read_into(self, rows: Indices, out: Mapping[str, Array]) -> None:
        """Fill a contiguous array for each wanted column."""
        for name, column in self._read(rows, list(out), Place(lambda name, *_: out[name])).items():
            if column is not out[name]:
                out[name][...] = column

    def _read(self, rows: Indices, columns: Sequence[str] | None, place: Place) -> Batch:
        rows = np.ascontiguousarray(rows, np.int64)
        columns = list(self.schema) if columns is None else columns
        require_columns(columns, self.schema)
        if len(outside := rows[(rows < 0) | (rows >= len(self))]):
            raise IndexError(f"row {outside[0]} is out of range for the {len(self)} rows of {self}")
        return refuse(self.read_columns(rows, columns, place), lambda at: self.locate_row(int(rows[at])))

    def __str__(self) -> str:
        if len(self.files) < 2:
            return self.files[0].path if self.files else self.format
        return f"{self.files[0].path} and {counted(len(self.files) - 1, 'more file')}"
