"""What a source is, and what the built-in ones share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np

from stoker.arguments import require_columns
from stoker.columns.arrays import Array, Indices
from stoker.columns.batch import contents
from stoker.columns.nulls import refuse
from stoker.columns.schema import Batch, Schema, dense_bytes
from stoker.messages import counted
from stoker.storage import files
from stoker.storage.files import Extent, File
from stoker.storage.remote.reading import reading
from stoker.storage.remote.urls import Url

# Gives the memory that a named column is to be read into.
Place: TypeAlias = Callable[[str, tuple[int, ...], np.dtype[Any]], Array]


def _fresh(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return np.empty(shape, dtype)


@runtime_checkable
class Source(Protocol):
    """Rows that can be read in any order.

    A source may also have `schema`, `block_starts`, `block_bytes`, `read_into(rows, out)`, `lengths(column)`,
    `fingerprint` and `close()`.
    """

    def __len__(self) -> int: ...

    def read(self, rows: Indices, columns: Sequence[str] | None) -> Mapping[str, Any]:
        """Return these columns, or all, of the rows in the order asked. Rows may repeat. Thread-safe."""


class Builtin(ABC):
    """A source that Stoker can trust: it shares no memory with what it returns, and says where rows lie."""

    schema: Schema
    format: str
    files: Sequence[File] = ()
    # Whether its rows are in memory already, so that no window need hold them.
    in_memory = False
    # Whether neighbouring rows share stored values, so that a split would put some on both sides.
    overlaps = False
    # The size of a row, if rows are read in place from an uncompressed file.
    mapped_bytes = 0
    # An address in each object store that it was opened from. They carry the stores to other processes.
    homes: tuple[Url, ...] = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def fetch(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        """Do what `read` does, for rows and columns that exist. Nulls are left masked."""

    @property
    def file_starts(self) -> Indices:
        """Return the first row of each file that its rows come from, and then the number of rows."""
        return np.array([0, len(self)], np.int64)

    @property
    def file_paths(self) -> Sequence[str]:
        """Return the files that `file_starts` counts."""
        return [file.path for file in self.files]

    def extents(self, rows: Indices, columns: Sequence[str]) -> Iterable[Extent]:
        """Return the bytes that `fetch` will read for some rising rows, so that remote ones can be asked for early.

        It is a hint, and may leave some out.
        """
        return ()

    def reaching(self, stopped: Callable[[], bool] | None = None) -> AbstractContextManager[object]:
        """Surround whatever may read its files."""
        return reading([home.store for home in self.homes], stopped) if self.homes else nullcontext()

    @property
    def fingerprint(self) -> str:
        return files.fingerprint(self.files)

    def version(self, columns: Sequence[str]) -> str | None:
        """Return a text that changes whenever any value of these columns may have, or None if that is unknown."""
        return None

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
            for column in self.fetch(rows, columns, _fresh).values():
                for content in contents(column):
                    summary.update(content)
        return summary.hexdigest()

    def row_bytes(self, columns: Sequence[str]) -> int | None:
        """Estimate a row's size, alike on every machine, where there are no blocks and the schema does not tell."""
        return None

    def vocabularies(self) -> Mapping[str, Mapping[Any, int]]:
        """Return the code of each class, for the columns that hold codes."""
        return {}

    def locate(self, row: int) -> str:
        return f"row {row} of {self}"

    def check(self) -> None:
        """Raise if the data has changed since it was opened."""
        for file in self.files:
            file.check()

    def read(self, rows: Indices, columns: Sequence[str] | None) -> Batch:
        return self._read(rows, columns, _fresh)

    def read_into(self, rows: Indices, out: Mapping[str, Array]) -> None:
        """Fill a contiguous array for each wanted column."""
        for name, column in self._read(rows, list(out), lambda name, *_: out[name]).items():
            if column is not out[name]:
                out[name][...] = column

    def _read(self, rows: Indices, columns: Sequence[str] | None, place: Place) -> Batch:
        rows = np.ascontiguousarray(rows, np.int64)
        columns = list(self.schema) if columns is None else columns
        require_columns(columns, self.schema)
        if len(outside := rows[(rows < 0) | (rows >= len(self))]):
            raise IndexError(f"row {outside[0]} is out of range for the {len(self)} rows of {self}")
        with self.reaching():
            return refuse(self.fetch(rows, columns, place), lambda at: self.locate(int(rows[at])))

    def __str__(self) -> str:
        if len(self.files) < 2:
            return self.files[0].path if self.files else self.format
        return f"{self.files[0].path} and {counted(len(self.files) - 1, 'more file')}"


@dataclass(frozen=True)
class Chain:
    """What a format opens when its files need a source each: their rows, one after another."""

    parts: Sequence["Opened"]
    paths: Sequence[str]  # the first of each part


@dataclass(frozen=True)
class Beside:
    """What a format opens when its columns need a source each: the same rows, side by side."""

    parts: Sequence["Opened"]
    labels: Sequence[str]


Opened: TypeAlias = Source | Chain | Beside


def _sources(opened: Opened) -> Iterator[Source]:
    if isinstance(opened, Chain | Beside):
        for part in opened.parts:
            yield from _sources(part)
    else:
        yield opened


def file_rows(opened: Opened, first: str) -> Iterator[tuple[str, int]]:
    """Yield each file and the number of its rows. `first` is the path of the first."""
    if isinstance(opened, Chain):
        for part, path in zip(opened.parts, opened.paths, strict=True):
            yield from file_rows(part, path)
    elif isinstance(opened, Beside):
        yield from file_rows(opened.parts[0], first)
    elif isinstance(opened, Builtin) and len(starts := opened.file_starts) > 2:
        yield from zip(opened.file_paths, np.diff(starts).tolist(), strict=True)
    else:
        yield first, len(opened)


def at_home(opened: Opened, stores: Iterable[Any]) -> Opened:
    """Tell each source the object stores that it came from, if any."""
    if homes := tuple(Url(store, "") for store in dict.fromkeys(stores)):
        for source in _sources(opened):
            if isinstance(source, Builtin) and not source.in_memory:
                source.homes = homes
    return opened
