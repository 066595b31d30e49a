"""Serving rows from a cache's folder."""

import json
import os
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from stoker.columns import ragged
from stoker.columns.arrays import Array, Indices
from stoker.columns.kinds import restored, restored_field
from stoker.columns.schema import OBJECT_BYTES, OBJECTS, Batch, Field
from stoker.errors import DataError
from stoker.sources.cache.cells import MANIFEST, VERSION
from stoker.sources.cache.pieces import Piece, Stretch
from stoker.sources.column_source import ColumnSource
from stoker.sources.flat import FlatArrays, Stored
from stoker.sources.npy import read_header, retried
from stoker.sources.opened import Beside, Opened
from stoker.sources.protocol import Place
from stoker.storage.files import File
from stoker.storage.records import watch

# Stoker never writes to an entry, so its files need not be checked oftener than this, which costs next to nothing.
_CHECK_SECONDS = 0.0002
_FIRST = np.zeros(1, np.int64)


class Sequences(ColumnSource):
    """A ragged column, or with `tags` one of objects."""

    format = "cache"

    def __init__(self, name: str, values: Stored, offsets: Stored, tags: Stored | None) -> None:
        self._arguments = name, values, offsets, tags
        self.files = [array.file for array in (values, offsets, tags) if array]
        self.schema = {name: OBJECTS if tags else restored_field(Field(values.dtype, (None, *values.shape[1:])))}
        self._rows, self._tags = ragged.unchecked(_mapped(values), _mapped(offsets)), tags and _mapped(tags)
        self._watches, self._next_check = [watch([file], [1]) for file in self.files], 0.0
        if self._rows.offsets[-1:].tolist() != [values.shape[0]] or (tags and tags.shape != (len(self),)):
            raise DataError(f"{offsets.file.path} does not fit {values.file.path}")
        self.mapped_row_bytes = values.nbytes // max(len(self), 1) + (OBJECT_BYTES if tags else 8)

    def __len__(self) -> int:
        return len(self._rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return Sequences, self._arguments

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        (name,) = columns
        # Before the read, since the copy may be put off, and a map of a file that was cut short kills the process.
        if (now := monotonic()) >= self._next_check:
            for one in self._watches:
                one.confirm(_FIRST)
            self._next_check = now + _CHECK_SECONDS
        taken = ragged.take(self._rows, rows, partial(place, name), later=True)
        if self._tags is None:
            return {name: restored(taken)}
        return {name: Piece(taken.values, taken.offsets, self._tags[rows]).column()}

    def content_version(self, columns: Sequence[str]) -> str:
        return self.files_version()

    def lengths(self, column: str) -> Indices:
        return self._rows.lengths

    def estimate_row_bytes(self, columns: Sequence[str]) -> int:
        return self.mapped_row_bytes


def _mapped(array: Stored) -> Array:
    if not array.nbytes:
        return np.empty(array.shape, array.dtype)
    array.file.check()
    return np.asarray(np.memmap(array.file.path, array.dtype, "r", array.offset, array.shape))


class _Nothing(ColumnSource):
    """What is left of a flow that kept no row, and so never showed its columns."""

    format, rows_in_memory = "cache", True

    def __init__(self) -> None:
        self.schema = {}

    def __len__(self) -> int:
        return 0

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        return {}

    def content_version(self, columns: Sequence[str]) -> str:
        return ""


class Manifest(NamedTuple):
    # The kind of each column, by its name.
    kinds: dict[str, str]
    origins: list[str]
    widened: list[str]


def read_manifest(folder: str) -> Manifest:
    try:
        with open(os.path.join(folder, MANIFEST)) as stream:
            stored = json.load(stream)
        kinds, version = {column["name"]: column["kind"] for column in stored["columns"]}, stored["version"]
        if version == 1:
            return Manifest(kinds, [], [])
        if version == VERSION:
            return Manifest(kinds, list(stored["origins"]), list(stored["widened"]))
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"the manifest of {folder} is damaged") from error
    raise DataError(f"{folder} is not a cache of version 1 or {VERSION}")


def read_cache(folder: str) -> Opened:
    def header(number: int, part: str = "") -> Stored:
        return read_header(File.opened(os.path.join(folder, f"{number}{part}.npy")))

    kinds = read_manifest(folder).kinds
    parts = [
        FlatArrays([header(number)], "cache", {name: None})
        if kind == "array"
        else Sequences(
            name, header(number), header(number, ".offsets"), header(number, ".tags") if kind == "objects" else None
        )
        for number, (name, kind) in enumerate(kinds.items())
    ]
    return Beside(parts, list(kinds)) if parts else _Nothing()


def _loaded(folder: str, name: str) -> Array:
    """Map one of an entry's files, which is longer than its header says while the entry is being written."""
    path = os.path.join(folder, f"{name}.npy")
    try:
        return np.asarray(retried(lambda: np.load(path, mmap_mode="r")))
    except (ValueError, EOFError) as error:
        raise DataError(f"{path} is damaged") from error


def read_origins(folder: str, names: Sequence[str]) -> dict[str, Indices]:
    return {name: _loaded(folder, f"origins.{name}") for name in names}


def read_stretch(folder: str) -> Stretch:
    """Return all of an entry's rows as they are stored."""
    manifest, suffixes = read_manifest(folder), {"array": 1, "ragged": 2, "objects": 3}
    columns = {
        name: Piece(*(_loaded(folder, f"{number}{suffix}") for suffix in ("", ".offsets", ".tags")[: suffixes[kind]]))
        for number, (name, kind) in enumerate(manifest.kinds.items())
    }
    return Stretch(columns, read_origins(folder, manifest.origins))
