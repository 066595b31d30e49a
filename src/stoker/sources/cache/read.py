"""Serving rows from a cache's folder."""

import json
import os
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from time import monotonic
from typing import Any

import numpy as np

from stoker.columns import ragged
from stoker.columns.arrays import Array, Indices
from stoker.columns.schema import OBJECT_BYTES, OBJECTS, Batch, Field
from stoker.errors import DataError
from stoker.sources.cache.cells import MANIFEST, VERSION, from_cell
from stoker.sources.column_source import ColumnSource
from stoker.sources.flat import FlatArrays, Stored
from stoker.sources.npy import read_header
from stoker.sources.opened import Beside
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
        self.schema = {name: OBJECTS if tags else Field(values.dtype, (None, *values.shape[1:]))}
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
            return {name: taken}
        content = taken.values.tobytes()
        cells = [content[start:stop] for start, stop in pairwise(taken.offsets.tolist())]
        return {name: list(map(from_cell, self._tags[rows].tolist(), cells))}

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


def read_cache(folder: str) -> Beside:
    def header(number: int, part: str = "") -> Stored:
        return read_header(File.opened(os.path.join(folder, f"{number}{part}.npy")))

    try:
        with open(os.path.join(folder, MANIFEST)) as stream:
            manifest = json.load(stream)
        columns = [(column["name"], column["kind"]) for column in manifest["columns"]]
        known = manifest["version"] == VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise DataError(f"the manifest of {folder} is damaged") from error
    if not known or not columns:
        raise DataError(f"{folder} is not a cache of version {VERSION}")
    parts = [
        FlatArrays([header(number)], "cache", {name: None})
        if kind == "array"
        else Sequences(
            name, header(number), header(number, ".offsets"), header(number, ".tags") if kind == "objects" else None
        )
        for number, (name, kind) in enumerate(columns)
    ]
    return Beside(parts, [name for name, _ in columns])
