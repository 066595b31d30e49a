"""Parquet files, with a block for each row group."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from contextvars import copy_context
from typing import Any

import numpy as np

from stoker.arguments import one_of
from stoker.columns.arrays import Array, Indices
from stoker.columns.schema import Batch, Schema
from stoker.runner.ordered import map_in_order
from stoker.sources.arrow.choice import Choice, Spot
from stoker.sources.arrow.convert import pa
from stoker.sources.arrow.cursors import Decoder, Demand
from stoker.sources.arrow.footers import (
    Footer,
    ParsedFooters,
    all_contents,
    bad_footer,
    holds_its_rows,
    read_footer,
    require_plain,
    stays_within,
)
from stoker.sources.arrow.limits import Limit
from stoker.sources.arrow.partitions import partition_values
from stoker.sources.arrow.row_groups import Reading, RowGroups
from stoker.sources.arrow.streamed import DAMAGE, Streamed
from stoker.sources.arrow.survey import surveyed_schema
from stoker.sources.arrow.table_file import TableFile, settle
from stoker.sources.opened import Opened
from stoker.storage.files import Extent, File
from stoker.storage.remote.urls import is_url

# Threads hide a network file system's delays. Each is handed several files at once, as a hand-over costs as much as a
# small footer on a local disk.
_FOOTER_THREADS, _MOST_HANDED = 8, 16


class Parquet(Streamed):
    format = "parquet"

    def __init__(self, shards: Sequence["_ParquetFile"], schema: Schema, shared: Reading) -> None:
        super().__init__(shards, schema)
        self._int96 = {name for shard in shards for name in shard.groups.int96}
        self._choice = shards[0].choice
        self._unit, self._unit_given = shared.int96_unit, shared.unit_given

    def content_version(self, columns: Sequence[str]) -> str:
        return self.files_version(*self._units(columns))

    def file_options(self, columns: Sequence[str]) -> str:
        return ascii((self._units(columns), self._choice.object_types(columns)))

    def _units(self, columns: Sequence[str]) -> list[str]:
        """Release 0.2.0 wrapped INT96 times, unless it was given a coarse unit. Only a dtype shows which it had."""
        coarse = self._unit_given and self._unit != "ns"
        unsure = [name for name in columns if name in self._int96 and (self.schema[name].dtype.hasobject or not coarse)]
        return [self._unit] if unsure else []


def open_parquet(
    paths: Sequence[str], columns: Sequence[str] | None, *, partitions: bool = True, int96_unit: str | None = None
) -> Opened:
    one_of("partitions", partitions, (True, False))
    one_of("int96_unit", int96_unit, ("s", "ms", "us", "ns", None))
    values = partition_values(paths) if partitions else [{} for _ in paths]
    shared = Reading(ParsedFooters(), int96_unit or "us", int96_unit is not None)
    shards = _shards(paths, values, choice := Choice(columns), shared)
    first = next((shard for shard in shards if shard.groups.int96), None)
    if first is not None and first.groups.needs_nanoseconds():
        shared.int96_unit = "ns"
        shards = _shards(paths, values, choice := Choice(columns), shared)
    settle(shards, choice)
    return Parquet(shards, surveyed_schema(shards, choice), shared)


def _shards(
    paths: Sequence[str], values: Sequence[Mapping[str, str | None]], choice: Choice, shared: Reading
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
        yield from map(read, paths)
        return
    context = copy_context()  # It holds the record of the files' heads.
    step = min(len(paths) // _FOOTER_THREADS, _MOST_HANDED)
    groups = (paths[first : first + step] for first in range(0, len(paths), step))
    with closing(
        map_in_order(lambda group: context.copy().run(list, map(read, group)), groups, _FOOTER_THREADS)
    ) as done:
        for footers in done:
            yield from footers


class _ParquetFile(TableFile):
    def __init__(
        self, file: File, footer: Footer, partition: Mapping[str, str | None], choice: Choice, shared: Reading
    ) -> None:
        self.file, self._packed, self._shared = file, footer.packed, shared
        metadata = footer.metadata
        try:
            self.join(choice, shared.reader(pa.BufferReader(b""), metadata).schema_arrow, partition)
            groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
            self.counts = _counts(file, footer, groups)
            if footer.signed:
                require_plain(file, metadata, {name: spot.leaves for name, spot in self.layout.items()})
            self.groups = RowGroups(file, footer, self.layout, self.counts, shared)
            uneven = {name: spot.leaves for name, spot in self.layout.items() if not spot.dense}
            self.contents = all_contents(file, groups, uneven)
        except DAMAGE as error:
            raise bad_footer(file, error) from error
        shared.parsed.keep(footer)

    def extent(self, block: int, columns: Sequence[str]) -> Extent:
        return self.groups.extent(block, columns)

    def fill(self, block: int, outs: Mapping[str, Array]) -> Batch:
        return self.groups.fill(block, {name: out for name, out in outs.items() if self.reads_as_stored(name)})

    def decode_stored(self, block: int, columns: Sequence[str], demand: Demand) -> Decoder:
        return self.groups.decode(block, columns, demand)

    def stored_lengths(self, block: int, name: str) -> Indices | None:
        return self.groups.lengths(block, name)

    def stays_within(self, spot: Spot, limit: Limit) -> bool:
        metadata = self._shared.parsed.get(self._packed)
        return stays_within(metadata, spot.leaves[limit.leaf], limit.least, limit.most)


def _counts(file: File, footer: Footer, groups: Sequence[Any]) -> Indices:
    """Return the rows of each row group."""
    metadata, counts = footer.metadata, [group.num_rows for group in groups]
    if min(counts, default=0) < 0 or any(group.num_columns != metadata.num_columns for group in groups):
        raise bad_footer(file, "a row group does not fit the schema")
    # Some writers leave the file's own count at 0.
    if sum(counts) != metadata.num_rows and (
        footer.signed or not all(holds_its_rows(metadata, group) for group in groups)
    ):
        raise bad_footer(file, f"it counts {metadata.num_rows} rows, and its row groups {sum(counts)}")
    return np.array(counts, np.int64)
