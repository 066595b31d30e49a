"""A source as a view."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from operator import attrgetter, itemgetter
from time import perf_counter
from typing import Any, Literal

import numpy as np

from stoker.columns import batch
from stoker.columns.arrays import Indices
from stoker.columns.boxes import Crops
from stoker.columns.schema import OBJECT_BYTES, Batch, Column, dense_bytes, dense_shape
from stoker.errors import DataError
from stoker.messages import listing, name_of
from stoker.order.blocks import VIRTUAL_BYTES, Blocks
from stoker.order.keys import key
from stoker.sources import foreign
from stoker.sources.arrays import Arrays
from stoker.sources.protocol import AxisLabels, Place, file_starts_of, files_of
from stoker.storage.files import Extent
from stoker.storage.remote.reading import current, reading
from stoker.storage.remote.urls import Url
from stoker.support.lazy import cached_property
from stoker.support.search import find_faults
from stoker.views.request import Context, Request
from stoker.views.view import View, Vocabularies

# Guessed for rows whose size nothing tells.
UNKNOWN_ROW_BYTES = 1024
_SEARCH_SECONDS = 1.0
# For remote rows that would be read one by one from a disk. The order depends on it.
_REMOTE_BLOCK_BYTES = 1 << 20


class Leaf(View):
    """Uses whichever capabilities its source has. `stores` are the object stores that the source was opened from."""

    kind = "Leaf"

    def __init__(self, source: Any, names: tuple[str, ...] | None = None, stores: tuple[Url, ...] = ()) -> None:
        super().__init__(len(source))
        self.source, self._names = source, names
        if (declared := foreign.declared_schema(source)) is not None:
            self.schema = declared if names is None else {name: declared[name] for name in names}
        # Whether what the source returns needs no check and no copy.
        self.is_trusted = self.schema is not None and hasattr(source, "read_columns")
        self.files, in_memory = files_of(source), getattr(source, "rows_in_memory", False)
        self._stores = stores if (self.files or self.is_trusted) and not in_memory else ()
        self.remote, self.mapped_row_bytes = bool(self._stores), getattr(source, "mapped_row_bytes", 0)
        self._has_blocks = getattr(source, "block_starts", None) is not None
        # How its rows are best read: from memory, in place from a file, by chunk, or as they are asked for.
        self.access: Literal["memory", "mapped", "chunked", "direct"] = "memory" if in_memory else "direct"
        if self._has_blocks or self.remote:
            self.access = "chunked"
        elif self.mapped_row_bytes:
            self.access = "mapped"

    def __str__(self) -> str:
        return str(self.source) if self.is_trusted else name_of(self.source)

    def _capability(self, name: str, *arguments: Any, default: Any = None) -> Any:
        """Call one of the source's optional methods, or return the default."""
        if (method := getattr(self.source, name, None)) is None:
            return default
        with self._reaching():
            return method(*arguments)

    def _reaching(self, stopped: Callable[[], bool] | None = None) -> AbstractContextManager[object]:
        return reading([url.store for url in self._stores], stopped) if self.remote else nullcontext()

    def _read(self, request: Request) -> Batch:
        context, rows = request.context, request.rows
        context.meter.enter("read", self)
        began, place = perf_counter(), Place(request.place, request.coded, request.lent)
        with self._reaching(context.stopped):
            try:
                columns = self._fetch(request, place)
            except Exception as error:
                if context.explains and len(rows) and not (current().failure or isinstance(error, MemoryError)):
                    error.add_note(f"reading {self._suspects(rows, began + _SEARCH_SECONDS)}")
                raise
        if self.access == "chunked" and len(rows) and context.crop is None:
            blocks = self.blocks
            if not self._has_blocks:
                context.meter.decoded += len(rows) * blocks.total / self.count
            elif place.decoded is not None:
                context.meter.decoded += place.decoded
            else:
                context.meter.decoded += int(blocks.sizes[np.unique(blocks.holding(rows))].sum())
            context.meter.needed += len(rows) * blocks.total / self.count
        return columns

    def extents(self, rows: Indices | Crops) -> Iterable[Extent]:
        """Return the remote bytes that some rising rows need, or some crops of them."""
        if not (self.remote and self.schema):
            return ()
        capability = "crop_ranges" if isinstance(rows, Crops) else "byte_ranges"
        with self._reaching():
            return list(self._capability(capability, rows, list(self.schema), default=()))

    def chunk_shapes(self) -> list[tuple[int, ...] | None]:
        """Return what `Croppable.chunk_shape` does for each column."""
        return [self._capability("chunk_shape", name) if self.is_trusted else None for name in self.schema or ()]

    def _fetch(self, request: Request, place: Place | None = None) -> Batch:
        rows, place = request.rows, place or Place(request.place)
        if self.schema is not None and not (len(rows) and self.schema):
            return batch.empty(self.schema)
        if self.is_trusted:
            names, source = list(self.schema or ()), self.source
            if request.context.crop is None:
                columns: Batch = source.read_columns(rows, names, place)
            else:
                columns = source.read_crops(request.crops, names, place)
            return columns
        if not len(rows) and self.count:
            return batch.cut(self.stand_in(self._fetch, request), 0, 0)
        return foreign.fetch(self.source, rows, self._names, self.schema, place, request.stacked, self.floats)

    def _suspects(self, rows: Indices, deadline: float) -> str:
        """Name the first row that fails by itself, or else all of them if none is found in time."""

        def attempt(places: range) -> None:
            if perf_counter() < deadline and len(places) < len(rows):
                self._fetch(Request.of(rows[places.start : places.stop], Context()))
            elif len(places) == len(rows):
                raise DataError  # the read that has just failed

        for places in map(attrgetter("places"), find_faults(len(rows), attempt)):
            return self.locate(int(rows[places.start]))
        return f"rows {listing(rows.tolist())} of {self}"

    def pruned(self, wanted: frozenset[str]) -> View:
        present = self.schema if self.schema is not None else self._names
        names = sorted(wanted) if present is None else [name for name in present if name in wanted]
        if not names and self.schema is None:
            return self
        view = Leaf(self.source, tuple(names), self._stores)
        view.exact = self.exact
        return view

    @cached_property
    def holdable(self) -> bool:
        return self.access != "direct"

    @cached_property
    def blocks(self) -> Blocks:
        if not self._has_blocks:
            size = self._row_bytes()
            if not self.remote or self.mapped_row_bytes:
                return Blocks.virtual(self.count, size)
            larger = Blocks.virtual(self.count, -(-size * VIRTUAL_BYTES // _REMOTE_BLOCK_BYTES))
            return replace(larger, sizes=np.diff(larger.edges) * size)
        edges = np.append(np.asarray(self.source.block_starts), self.count).astype(np.int64)
        counts = np.diff(edges)
        if edges[0] != 0 or (counts < 0).any():
            raise DataError(f"the block_starts of {self} must rise from 0 and stay below its {self.count} rows")
        given = getattr(self.source, "block_bytes", None)
        if isinstance(given, Mapping):
            given = sum(np.asarray(given[name]) for name in (given if self.schema is None else self.schema))
        if given is not None and np.shape(given) not in ((), counts.shape):
            raise DataError(f"{self} has {len(counts)} block_starts and {np.size(given)} block_bytes; give one a block")
        sizes = counts * self._row_bytes() if given is None else np.broadcast_to(given, counts.shape)
        sizes = np.maximum(sizes[counts > 0], 1).astype(np.int64)
        streams = bool(getattr(self.source, "reads_forward", False))
        return Blocks(np.append(edges[:-1][counts > 0], self.count), sizes, sizes, None, streams)

    def _row_bytes(self) -> int:
        if (estimate := self._capability("estimate_row_bytes", list(self.schema or ()))) is not None:
            return int(estimate)
        if self.schema is not None and all(dense_shape(field) is not None for field in self.schema.values()):
            return dense_bytes(self.schema)
        if not self._has_blocks or not self.count:
            return UNKNOWN_ROW_BYTES
        rows = np.arange(min(16, [*self.source.block_starts[1:2], self.count][0]) or 1)
        with self._reaching():
            return sum(map(_stable_size, self._fetch(Request.of(rows, Context())).values())) // len(rows)

    def _given_fingerprint(self) -> str:
        with self._reaching():
            given = getattr(self.source, "fingerprint", "")
        return str(given() if callable(given) else given)

    @cached_property
    def fingerprint(self) -> int:
        return key(self.count, self._given_fingerprint())

    def version(self) -> str | None:
        """Return a text that changes whenever any value may have, or None if the source cannot tell."""
        self.check_unchanged()
        if self.is_trusted or hasattr(self.source, "content_version"):
            version: str | None = self._capability("content_version", list(self.schema or ()))
            return version
        known = getattr(self.source, "fingerprint", None) is not None
        return f"{self} {self._names} {self._given_fingerprint()}" if known else None

    @cached_property
    def file_options(self) -> str | None:
        """What decides a file's rows beyond its bytes and the schema, or None if they may depend on other files."""
        options: str | None = self._capability("file_options", list(self.schema or ()))
        return options if len(file_starts_of(self.source)) == len(self.files) + 1 else None

    def check_unchanged(self) -> None:
        self._capability("check_unchanged")

    def lengths(self, column: str) -> Indices | None:
        """Return the length of every row of a column, if the source can tell without reading them."""
        if (given := self._capability("lengths", column)) is None:
            return None
        lengths = np.asarray(given, np.int64)
        if lengths.shape != (self.count,) or (lengths < 0).any():
            raise DataError(f"{self}.lengths must give a length for each of its {self.count:,} rows")
        return lengths

    def locate(self, row: int) -> str:
        return str(self._capability("locate_row", row) or f"row {row} of {self}")

    @cached_property
    def seams(self) -> Indices:
        return np.setdiff1d(file_starts_of(self.source), [0, self.count])

    @cached_property
    def overlaps(self) -> bool:
        return bool(getattr(self.source, "rows_overlap", False))

    def axis_labels(self) -> dict[str, AxisLabels]:
        """Return the axes of the columns for which the source knows them."""
        return {name: axes for name in self.schema or () if (axes := self._capability("axis_labels", name))}

    def vocabularies(self, inherited: Vocabularies) -> Vocabularies:
        found = self._capability("class_codes", default={})
        return {name: codes for name, codes in found.items() if self.schema is None or name in self.schema}


class BareArray(Leaf):
    """A lone array, whose batches are arrays and not dicts."""

    kind = "BareArray"
    form = "rows"

    def __init__(self, array: Any) -> None:
        super().__init__(Arrays({"data": array}))

    def read_rows(self, request: Request) -> Any:
        return self.read_whole(request)["data"]

    def row_batches(self, request: Request, bounds: Sequence[int]) -> Iterator[Any]:
        return map(itemgetter("data"), self.whole_batches(request, bounds))


def _stable_size(column: Column) -> int:
    """Estimate a column's bytes. The order depends on it, so it may not depend on the interpreter."""
    if isinstance(column, list):
        return sum(OBJECT_BYTES + (len(item) if isinstance(item, str | bytes) else 0) for item in column)
    return column.nbytes
