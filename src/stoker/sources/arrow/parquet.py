"""Parquet files, with a block for each row group."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from contextvars import copy_context
from dataclasses import dataclass

import numpy as np

from stoker.arguments import one_of
from stoker.columns.arrays import Array, Indices
from stoker.columns.schema import Batch, Field, Schema, dense_shape
from stoker.runner.ordered import map_in_order
from stoker.sources.arrow.choice import Choice, Layout
from stoker.sources.arrow.convert import ArrowType, field_for, pa
from stoker.sources.arrow.cursors import Decoder
from stoker.sources.arrow.footers import (
    Footer,
    ParsedFooters,
    bad_footer,
    contents,
    holds_its_rows,
    read_footer,
    require_plain,
)
from stoker.sources.arrow.partitions import partition_type, partition_values, repeated
from stoker.sources.arrow.row_groups import Reading, RowGroups
from stoker.sources.arrow.streamed import DAMAGE, Streamed, decoded_bytes
from stoker.sources.opened import Opened
from stoker.storage.files import Extent, File
from stoker.storage.remote.urls import is_url

_FOOTER_THREADS = 8


class Parquet(Streamed):
    format = "parquet"

    def __init__(self, shards: Sequence["_ParquetFile"], schema: Schema, shared: "_Shared") -> None:
        super().__init__(shards, schema)
        self._int96 = {name for shard in shards for name in shard.groups.int96}
        self._unit, self._unit_given = shared.int96_unit, shared.unit_given

    def content_version(self, columns: Sequence[str]) -> str:
        """Release 0.2.0 wrapped INT96 times, unless it was given a coarse unit. Only a dtype shows which it had."""
        coarse = self._unit_given and self._unit != "ns"
        unsure = [name for name in columns if name in self._int96 and (self.schema[name].dtype.hasobject or not coarse)]
        return self.files_version(self._unit) if unsure else self.files_version()


def open_parquet(
    paths: Sequence[str], columns: Sequence[str] | None, *, partitions: bool = True, int96_unit: str | None = None
) -> Opened:
    one_of("partitions", partitions, (True, False))
    one_of("int96_unit", int96_unit, ("s", "ms", "us", "ns", None))
    values = partition_values(paths) if partitions else [{} for _ in paths]
    shared = _Shared(ParsedFooters(), int96_unit or "us", int96_unit is not None, {})
    shards = _shards(paths, values, choice := Choice(columns), shared)
    first = next((shard for shard in shards if shard.groups.int96), None)
    if first is not None and first.groups.needs_nanoseconds():
        shared.int96_unit = "ns"
        shards = _shards(paths, values, choice := Choice(columns), shared)
    stored, values = choice.schema, [dict(shard.partition) for shard in shards]
    shared.partition_types |= {name: partition_type(name, values) for name in choice.names if name not in stored}
    fields = stored | {name: field_for(type) for name, type in shared.partition_types.items()}
    return Parquet(shards, {name: fields[name] for name in choice.names}, shared)


def _shards(
    paths: Sequence[str], values: Sequence[Mapping[str, str | None]], choice: Choice, shared: "_Shared"
) -> list["_ParquetFile"]:
    shards: list[_ParquetFile] = []
    spare = None
    with closing(_footers(paths)) as footers:
        for (file, footer), found in zip(footers, values, strict=True):
            # A writer that had no rows to save often saves the wrong types.
            groups = footer.metadata.num_row_groups
            if footer.metadata.num_rows or groups > 1 or (groups and footer.metadata.row_group(0).num_rows):
                shards.append(_ParquetFile(file, footer, found, choice, shared))
            elif spare is None:
                spare = file, footer, found
    if spare is not None and not shards:
        shards.append(_ParquetFile(*spare, choice, shared))
    return shards


def _footers(paths: Sequence[str]) -> Generator[tuple[File, Footer], None, None]:
    def read(path: str) -> tuple[File, Footer]:
        return (file := File.opened(path)), read_footer(file)

    if len(paths) <= _FOOTER_THREADS or is_url(paths[-1]):  # Remote footers are fetched ahead anyway.
        return map_in_order(read, paths, 1)
    context = copy_context()  # It holds the record of the files' heads.
    return map_in_order(lambda path: context.copy().run(read, path), paths, _FOOTER_THREADS)


@dataclass
class _Shared(Reading):
    partition_types: dict[str, ArrowType]


class _ParquetFile:
    def __init__(
        self, file: File, footer: Footer, partition: Mapping[str, str | None], choice: Choice, shared: _Shared
    ) -> None:
        self.file, self.partition, self._shared = file, partition, shared
        metadata = footer.metadata
        try:
            schema = shared.reader(pa.BufferReader(b""), metadata).schema_arrow
            self._layout: Layout = choice.add(file.path, schema, partition)
            groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
            self.counts = np.array([group.num_rows for group in groups], np.int64)
            if (self.counts < 0).any() or any(group.num_columns != metadata.num_columns for group in groups):
                raise bad_footer(file, "a row group does not fit the schema")
            # Some writers leave the file's own count at 0.
            if self.counts.sum() != metadata.num_rows and (
                footer.signed or not all(holds_its_rows(metadata, group) for group in groups)
            ):
                raise bad_footer(file, f"it counts {metadata.num_rows} rows, and its row groups {self.counts.sum()}")
            for name, spot in self._layout.items() if footer.signed else ():
                require_plain(file, metadata, name, spot.leaves)
            self.groups = RowGroups(file, footer, self._layout, self.counts, shared)
            self._contents = {
                name: contents(file, groups, spot.leaves)
                for name, spot in self._layout.items()
                if dense_shape(field_for(spot.field)) is None
            }
        except DAMAGE as error:
            raise bad_footer(file, error) from error
        shared.parsed.keep(footer)

    def sizes(self, name: str, field: Field) -> Indices:
        return decoded_bytes(field, self.counts, *self._contents.get(name, (self.counts, 0 * self.counts)))

    def extent(self, block: int, columns: Sequence[str]) -> Extent:
        return self.groups.extent(block, columns)

    def fill(self, block: int, outs: Mapping[str, Array]) -> Batch:
        return self.groups.fill(block, outs)

    def lengths(self, block: int, name: str) -> Indices | None:
        return self.groups.lengths(block, name)

    def decode(self, block: int, columns: Sequence[str], size: int, coded: frozenset[str]) -> Decoder:
        stored, types = [name for name in columns if name in self._layout], self._shared.partition_types
        with closing(self.groups.decode(block, stored, size, coded)) as pieces:
            for piece in pieces:
                count = piece.stop - piece.start
                constant = {
                    name: repeated(self.partition[name], types[name], count) for name in columns if name not in stored
                }
                yield piece._replace(arrays={**piece.arrays, **constant})
