"""The contract for sources: two methods, and capabilities that a source may add one by one.

The engine knows a source only through what is declared here, and finds each capability by its name.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np

from stoker.columns.arrays import Array, Indices
from stoker.columns.boxes import Crops
from stoker.columns.schema import Batch, Schema
from stoker.storage.files import Extent, File

# The name of each axis of a column, the rows' first, with a digest of what its places stand for or None.
AxisLabels: TypeAlias = Sequence[tuple[str, str | None]]


@runtime_checkable
class Source(Protocol):
    """Rows that can be read in any order. The optional capabilities are the protocols of `stoker.formats`."""

    def __len__(self) -> int: ...

    def read(self, rows: Indices, columns: Sequence[str] | None) -> Mapping[str, Any]:
        """Return these columns, or all, of the rows in the order asked. Rows may repeat. Thread-safe."""


def _fresh(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return np.empty(shape, dtype)


@dataclass(slots=True)
class Place:
    """Says where the result of one read goes. `place(name, shape, dtype)` gives the memory for a column."""

    allocate: Callable[[str, tuple[int, ...], np.dtype[Any]], Array] = _fresh
    # The columns of strings that may be returned as `Coded`, since only their distinct values will be looked at.
    coded: frozenset[str] = frozenset()
    # The columns that are copied at once, and so may be returned as read-only views of the source's own memory.
    lent: frozenset[str] = frozenset()
    # The bytes that were decoded, for a source to set if that is not every block that the rows touch.
    decoded: float | None = None

    def __call__(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return self.allocate(name, shape, dtype)


class ReadsColumns(Protocol):
    """A source that is trusted to return finished columns, which are neither converted nor copied."""

    schema: Schema

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        """Do what `read` does, for rows and columns that exist.

        Each column fits the schema, has its nulls masked, and shares no memory with the source unless it is lent.
        """


class Blocked(Protocol):
    """A source whose neighbouring rows are cheap to read only together."""

    block_starts: Indices
    # The decoded sizes: one number, one for each block, or a mapping of those by column.
    block_bytes: Any
    # Whether a block that is asked for in consecutive parts is decoded only once, and never held whole.
    reads_forward: bool


class Unblocked(Protocol):
    """A source that can read any row by itself."""

    # Whether its rows are in memory already, so that no window need hold them.
    rows_in_memory: bool
    # The size of a row, if rows are read in place from an uncompressed file.
    mapped_row_bytes: int

    def estimate_row_bytes(self, columns: Sequence[str]) -> int:
        """Estimate a row's size where the schema does not tell it. The order depends on the result."""


class Croppable(Protocol):
    """A source that can read a box of each row without the rest of it, so that `patches` decodes only what it needs."""

    def chunk_shape(self, column: str) -> tuple[int, ...] | None:
        """Return a chunk's size on each axis of a row, `()` if there are no chunks, or None if it cannot be cropped."""

    def read_crops(self, crops: Crops, columns: Sequence[str], place: Place) -> Batch:
        """Do what `read_columns` does, for just these boxes."""

    def crop_ranges(self, crops: Crops, columns: Sequence[str]) -> Iterable[Extent]:
        """Do what `byte_ranges` does, for just these boxes. It is optional."""


class InFiles(Protocol):
    """A source that says where its rows are stored."""

    files: Sequence[File]
    # The first row of each file, and then the number of rows.
    file_starts: Indices
    # What `file_starts` counts, if that is not `files`.
    file_paths: Sequence[str]

    def locate_row(self, row: int) -> str:
        """Say in words where a row lies, for an error message."""

    def byte_ranges(self, rows: Indices, columns: Sequence[str]) -> Iterable[Extent]:
        """Return some or all of the bytes that rising rows need, so that remote ones can be asked for early."""


class Versioned(Protocol):
    """A source that can tell when its data changes."""

    # Changes with the rows, but not with where they are kept. States are checked against it.
    fingerprint: str
    # Which version of a table this is, as `open` takes it. States name it.
    table_version: int | str

    def content_version(self, columns: Sequence[str]) -> str | None:
        """Return a text that changes whenever any value of these columns may have, or None if that is unknown."""

    def file_options(self, columns: Sequence[str]) -> str | None:
        """Return a text for all that decides a file's rows beyond its bytes and the schema, or None if other files do.

        With it, `cache` keeps what it has made of a file when other files come or go.
        """

    def check_unchanged(self) -> None:
        """Raise if the data has changed since it was opened. It is called at the start of each epoch."""


class Described(Protocol):
    """A source that knows more about its rows than their values."""

    # Whether neighbouring rows share stored values, so that a split would put some on both sides.
    rows_overlap: bool

    def lengths(self, column: str) -> Indices | None:
        """Return the length of every row of a ragged column, or None if only reading the rows can tell."""

    def class_codes(self) -> Mapping[str, Mapping[Any, int]]:
        """Return the code of each class, for the columns that hold codes."""

    def axis_labels(self, column: str) -> AxisLabels | None:
        """Return what a column's axes mean, or None, so that rows which do not line up are never joined."""


def files_of(source: object) -> Sequence[File]:
    """Return a source's files. An attribute of that name which holds anything but `File`s is the source's own."""
    files = getattr(source, "files", ())
    return files if isinstance(files, Sequence) and len(files) and isinstance(files[0], File) else ()


def file_starts_of(source: Any) -> Indices:
    """Return the first row of each of a source's files, and then the number of rows."""
    described = files_of(source) or hasattr(source, "read_columns")
    starts = getattr(source, "file_starts", None) if described else None
    return np.asarray([0, len(source)] if starts is None else starts, np.int64)
