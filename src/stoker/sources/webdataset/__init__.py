"""WebDataset shards: tar files in which the members with one key are a row, with a column an extension."""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from stoker.arguments import one_of, require_columns
from stoker.columns.arrays import Indices, offsets_of, part_at, runs_of
from stoker.columns.schema import OBJECT_BYTES, OBJECTS, Batch, Column, Field
from stoker.errors import DataError
from stoker.sources.column_source import ColumnSource
from stoker.sources.protocol import Place
from stoker.sources.webdataset.index import KEY
from stoker.sources.webdataset.shard import Shard
from stoker.sources.webdataset.values import is_integer, steps_for
from stoker.storage.files import Extent, expecting

_INTEGERS = Field(np.dtype(np.int64))


class WebDataset(ColumnSource):
    format = "webdataset"

    def __init__(self, shards: Sequence[Shard], columns: Sequence[str] | None, decode: bool) -> None:
        self._shards, self._decode = shards, decode
        self.files = [shard.file for shard in shards]
        self._starts = offsets_of(np.array([shard.summary.count for shard in shards], np.int64))
        self._totals = Counter[str]()
        for shard in shards:
            self._totals.update(shard.summary.totals)
        # The extensions that may supply each column, best first.
        self._choices = {name: [name] for name in self._totals}
        for name in columns or ():
            if name not in self._choices:
                self._choices[name] = [choice for choice in name.split(";") if choice in self._totals]
                require_columns(self._choices[name] or [name], self._totals)
        self.schema = {
            name: _INTEGERS if decode and all(map(is_integer, choices)) else OBJECTS
            for name, choices in self._choices.items()
        }
        self.mapped_row_bytes = sum(shard.plain_size for shard in shards) // max(len(self), 1)

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def file_starts(self) -> Indices:
        return self._starts

    def estimate_row_bytes(self, columns: Sequence[str]) -> int:
        stored = sum(self._totals[extension] for extension in self._extensions(columns))
        return stored // max(len(self), 1) + OBJECT_BYTES * len(columns)

    def content_version(self, columns: Sequence[str]) -> str:
        return self.files_version(list(columns), self._decode)

    def file_options(self, columns: Sequence[str]) -> str:
        return ascii(self._decode)

    def locate_row(self, row: int) -> str:
        number, there = part_at(self._starts, row)
        where = f"row {there} of {self.files[number].path}"
        with suppress(OSError, DataError):
            where += f" (key {_key(self._members(np.array([row]), [KEY])[KEY][0])!r:.200})"
        return where

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        with expecting(self.byte_ranges(np.sort(rows), columns) if self.files[0].remote else ()):
            members = self._members(rows, self._extensions(columns))
        return {name: self._column(name, members, rows) for name in columns}

    def byte_ranges(self, rows: Indices, columns: Sequence[str]) -> Iterator[Extent]:
        for shard, own in self._by_shard(rows):
            yield shard.extent(own, self._extensions(columns))

    def _extensions(self, columns: Sequence[str]) -> list[str]:
        return [choice for name in columns for choice in self._choices[name]]

    def _by_shard(self, rising: Indices) -> Iterator[tuple[Shard, Indices]]:
        owners = self._starts.searchsorted(rising, "right") - 1
        for low, high in runs_of(owners):
            yield self._shards[owners[low]], rising[low:high] - self._starts[owners[low]]

    def _members(self, rows: Indices, extensions: Sequence[str]) -> dict[str, list[Any]]:
        order = np.argsort(rows, kind="stable")
        found: dict[str, list[Any]] = {extension: [] for extension in extensions}
        for shard, own in self._by_shard(rows[order]):
            read = shard.read(own, extensions)
            for extension, values in found.items():
                values += read.get(extension) or [None] * len(own)
        back = np.argsort(order).tolist()
        return {extension: list(map(values.__getitem__, back)) for extension, values in found.items()}

    def _column(self, name: str, members: dict[str, list[Any]], rows: Indices) -> Column:
        if name == KEY:
            return list(map(_key, members[KEY]))
        first, *others = self._choices[name]
        values = self._parsed(first, members[first], rows)
        for other in others:
            spare = [data if value is None else None for value, data in zip(values, members[other], strict=True)]
            pairs = zip(values, self._parsed(other, spare, rows), strict=True)
            values = [fallback if value is None else value for value, fallback in pairs]
        if self.schema[name] != _INTEGERS:
            return values
        if None not in values:
            return np.array(values, np.int64)
        return np.ma.MaskedArray([value or 0 for value in values], [value is None for value in values], np.int64)

    def _parsed(self, extension: str, values: list[Any], rows: Indices) -> list[Any]:
        for step in steps_for(extension) if self._decode else ():
            given, values = values, []
            try:
                for data in given:
                    values.append(None if data is None else step(data))
            except (ValueError, RecursionError, OSError, EOFError, zlib.error) as error:
                raise DataError(
                    f"the .{extension} member in {self.locate_row(int(rows[len(values)]))} is not what its "
                    f"extension says ({error!s:.200}); mend it, or pass decode=False to read every member as bytes"
                ) from None
        return values


def _key(stored: bytes) -> str:
    return stored.decode(errors="surrogateescape")


def open_webdataset(paths: Sequence[str], columns: Sequence[str] | None, *, decode: bool = True) -> WebDataset:
    one_of("decode", decode, (False, True))
    shards = list(map(Shard, paths))
    if shard := next((shard for shard in shards if shard.summary.link), None):
        raise DataError(
            f"in {shard.file.path}, {shard.summary.link!r:.200} is a link, and holds no bytes of its own; write "
            "the shards with tar --dereference --hard-dereference"
        )
    return WebDataset(shards, columns, bool(decode))
