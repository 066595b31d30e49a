"""The live rows of one version of a Delta table, with a block for each row group of its files."""

import errno
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any

import numpy as np

from stoker.arguments import require_columns
from stoker.columns import batch
from stoker.columns.arrays import Array, Indices, offsets_of
from stoker.columns.schema import Batch, Field, Schema, dense_shape
from stoker.errors import DataError
from stoker.runner.ordered import map_in_order
from stoker.sources.arrays import Arrays
from stoker.sources.arrow.convert import ArrowArray, field_for, is_text, pa, take
from stoker.sources.arrow.cursors import Decoder, Demand, Piece
from stoker.sources.arrow.footers import Footer, ParsedFooters, all_contents, bad_footer, read_footer
from stoker.sources.arrow.row_groups import Reading, RowGroups
from stoker.sources.arrow.streamed import DAMAGE, Streamed, decoded_bytes
from stoker.sources.delta.log import LiveFile, Snapshot
from stoker.sources.delta.mapping import Route, Stored, find_columns, routes_in
from stoker.sources.protocol import Source
from stoker.sources.table_axes import nested_fields
from stoker.storage.files import Extent, File
from stoker.storage.remote import listing
from stoker.storage.remote.urls import Url

_FOOTER_THREADS = 8


class Delta(Streamed):
    format = "delta"

    def __init__(self, snapshot: Snapshot, shards: Sequence["_DataFile"], schema: Schema) -> None:
        super().__init__(shards, schema)
        self._path, self.table_version, self._fingerprint = snapshot.path, snapshot.version, snapshot.fingerprint

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    def locate_row(self, row: int) -> str:
        return f"live {super().locate_row(row)}"

    def __str__(self) -> str:
        return f"version {self.table_version} of {self._path}"


def open_snapshot(snapshot: Snapshot, columns: Sequence[str] | None) -> Source:
    routes = _chosen(snapshot, columns)
    schema = {name: field_for(route[-1]) for name, route in routes.items()}
    if not snapshot.files:
        return Arrays(batch.empty(schema))
    remote = [file.path for file in snapshot.files if isinstance(file.path, Url)]
    listing.look_up(remote)
    listing.note_series(list(remote))
    layouts = _Layouts(snapshot, routes)
    # Remote footers are fetched ahead anyway.
    threads = 1 if remote or len(snapshot.files) <= _FOOTER_THREADS else _FOOTER_THREADS
    with closing(map_in_order(lambda live: _opened(snapshot, live), snapshot.files, threads)) as footers:
        shards = [_DataFile(*opened, live, layouts) for live, opened in zip(snapshot.files, footers, strict=True)]

    def scan(name: str) -> Generator[ArrowArray, None, None]:
        for shard in shards:
            sizes = shard.sizes(name, schema[name]).tolist()
            for block in np.flatnonzero(shard.counts).tolist():
                with closing(shard.decode(block, [name], Demand(sizes[block]))) as pieces:
                    yield from (piece.arrays[name] for piece in pieces)

    types = {name: route[-1].type for name, route in routes.items()}
    return Delta(
        snapshot, shards, {**schema, **nested_fields(types, scan, lambda: shards[0].file, snapshot.fingerprint)}
    )


def _chosen(snapshot: Snapshot, columns: Sequence[str] | None) -> dict[str, Route]:
    # The outermost field wins, if its name has a dot and is that of an inner one too.
    offered = dict(routes_in(snapshot.schema)) | {field.name: (field,) for field in snapshot.schema}
    require_columns(names := snapshot.schema.names if columns is None else columns, offered, snapshot.path)
    if variants := [name for name in names if offered[name][0].name in snapshot.variants]:
        raise DataError(
            f"column {variants[0]!r} of {snapshot.path} needs the feature variantType, which Stoker does not support; "
            "leave it out of columns=[...]"
        )
    return {name: offered[name] for name in names}


def _opened(snapshot: Snapshot, live: LiveFile) -> tuple[File, Footer]:
    try:
        file = File.opened(live.path)
    except FileNotFoundError:
        problem = (
            f"Version {snapshot.version} of the table needs a file that a vacuum may have removed; open a later one"
        )
        raise FileNotFoundError(errno.ENOENT, problem, str(live.path)) from None
    if file.size != live.size:
        raise DataError(f"{file.path} has {file.size:,} bytes, and the table's log says {live.size:,}; copy it again")
    return file, read_footer(file)


class _Layouts:
    """Finds the columns in each file in turn. Neighbours with one schema share one answer."""

    def __init__(self, snapshot: Snapshot, routes: Mapping[str, Route]) -> None:
        # Delta's times are in microseconds, also where Spark stores them as INT96.
        self.reading = Reading(ParsedFooters(), "us", True)
        self._routes, self._mapping = routes, snapshot.mapping
        self._last: tuple[Any, dict[str, Stored]] | None = None

    def of(self, footer: Footer, live: LiveFile) -> dict[str, Stored]:
        schema = self.reading.reader(pa.BufferReader(b""), footer.metadata).schema_arrow.remove_metadata()
        if self._last is None or not self._last[0].equals(schema, check_metadata=True):
            routes = {name: route for name, route in self._routes.items() if name not in live.partition}
            self._last = schema, find_columns(schema, routes, self._mapping)
        return self._last[1]


class _DataFile:
    """One Parquet file, in the table's columns and without its deleted rows."""

    def __init__(self, file: File, footer: Footer, live: LiveFile, layouts: _Layouts) -> None:
        self.file, self._partition, self._deleted = file, live.partition, live.deleted
        if footer.signed:
            raise DataError(f"{file.path} is encrypted; save a decrypted copy of the table")
        try:
            self._stored = layouts.of(footer, live)
            groups = [footer.metadata.row_group(number) for number in range(footer.metadata.num_row_groups)]
            self._written = np.array([group.num_rows for group in groups], np.int64)
            spots = {name: stored.spot for name, stored in self._stored.items()}
            self._groups = RowGroups(file, footer, spots, self._written, layouts.reading)
            uneven = {name: spot.leaves for name, spot in spots.items() if dense_shape(field_for(spot.field)) != ()}
            self._contents = all_contents(file, groups, uneven)
        except DAMAGE as error:
            raise bad_footer(file, error) from error
        layouts.reading.parsed.keep(footer)
        self._edges = offsets_of(self._written)
        self.counts = self._written
        if self._deleted is not None:
            self.counts = np.array([len(self._live(*span)) for span in pairwise(self._edges.tolist())], np.int64)

    def _live(self, start: int, stop: int) -> Indices:
        """Return the live rows among some of a file that has deleted ones, counted from `start`."""
        assert self._deleted is not None
        packed = self._deleted[start // 8 : stop // 8 + 1]
        bits = np.unpackbits(np.append(packed, np.uint8(0)), count=start % 8 + stop - start)
        return np.flatnonzero(bits[start % 8 :] == 0)

    def sizes(self, name: str, field: Field) -> Indices:
        whole = decoded_bytes(field, self._written, *self._contents.get(name, (self._written, 0 * self._written)))
        live: Indices = np.ceil(whole * (self.counts / np.maximum(self._written, 1))).astype(np.int64)
        return live

    def extent(self, block: int, columns: Sequence[str]) -> Extent:
        return self._groups.extent(block, columns)

    def fill(self, block: int, outs: Mapping[str, Array]) -> Batch:
        return {}  # The quicker way is for lists of a fixed size, which Delta's types lack.

    def lengths(self, block: int, name: str) -> Indices | None:
        if name not in self._stored or (lengths := self._groups.lengths(block, name)) is None:
            return None
        return lengths if self._deleted is None else lengths[self._live(*self._edges[block : block + 2].tolist())]

    def decode(self, block: int, columns: Sequence[str], demand: Demand) -> Decoder:
        stored = [name for name in columns if name in self._stored]
        first, written, count, row = int(self._edges[block]), int(self._written[block]), int(self.counts[block]), 0
        own = demand if count == written else Demand(demand.size * written // count, demand.coded)
        with closing(self._groups.decode(block, stored, own)) as pieces:
            for piece in pieces:
                rows = piece.stop - piece.start
                arrays = {name: self._column(name, piece.arrays.get(name), rows) for name in columns}
                if count < written:
                    rows = len(live := self._live(first + piece.start, first + piece.stop))
                    arrays = {name: take(array, live) for name, array in arrays.items()}
                if rows:
                    yield Piece(row, row + rows, arrays, demand.size * rows // count)
                    row += rows

    def _column(self, name: str, array: ArrowArray | None, rows: int) -> ArrowArray:
        if name in self._partition:
            return _repeated(self._partition[name], rows)
        if array is None:  # the column was added after this file was written
            return pa.nulls(rows)
        try:
            return self._stored[name].conformed(array)
        except DAMAGE as error:
            raise DataError(
                f"column {name!r} of {self.file.path} does not fit the table's type {self._stored[name].declared} "
                f"({str(error).strip():.200}); write the table again"
            ) from error


def _repeated(value: ArrowArray, count: int) -> ArrowArray:
    if value.null_count or not is_text(value.type):
        return take(value, np.zeros(count, np.int64))
    codes = pa.Array.from_buffers(pa.int8(), count, [None, pa.py_buffer(np.zeros(count, np.int8))])
    return pa.DictionaryArray.from_arrays(codes, value, safe=False)
