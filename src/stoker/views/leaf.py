"""A source as a view."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from operator import attrgetter, itemgetter
from time import perf_counter
from typing import Any, Literal

import numpy as np

from stoker.columns import batch
from stoker.columns.arrays import Indices
from stoker.columns.schema import OBJECT_BYTES, Batch, Column, dense_bytes, dense_shape
from stoker.errors import DataError
from stoker.messages import listing, name_of
from stoker.order.blocks import VIRTUAL_BYTES, Blocks
from stoker.order.keys import key
from stoker.sources import foreign
from stoker.sources.arrays import Arrays
from stoker.sources.chunked import Chunked
from stoker.sources.protocol import Builtin
from stoker.storage.files import Extent
from stoker.storage.remote.reading import current
from stoker.support.lazy import cached_property
from stoker.support.search import find_faults
from stoker.views.request import Context, Request
from stoker.views.view import View, Vocabularies

# Guessed for rows whose size nothing tells.
UNKNOWN_ROW_BYTES = 1024
_SEARCH_SECONDS = 1.0
# For remote rows that would be read one by one from a disk. The order depends on it.
_REMOTE_BLOCK_BYTES = 1 << 20


def leaf_of(source: Any, names: tuple[str, ...] | None = None) -> "Leaf":
    return (BuiltinLeaf if isinstance(source, Builtin) else ForeignLeaf)(source, names)


class Leaf(View):
    """`access` is how its rows are best read: from memory, in place from a file, by chunk, or as asked."""

    access: Literal["memory", "mapped", "chunked", "direct"]
    kind = "Leaf"
    remote = False

    def __init__(self, source: Any, names: tuple[str, ...] | None = None) -> None:
        super().__init__(len(source))
        self.source, self._names = source, names
        if (declared := foreign.declared_schema(source)) is not None:
            self.schema = declared if names is None else {name: declared[name] for name in names}
        self._has_blocks = getattr(source, "block_starts", None) is not None
        self.access = "chunked" if self._has_blocks else "direct"

    @abstractmethod
    def _from_source(self, request: Request) -> Batch:
        """Read the rows, unless the schema alone gives the result."""

    @abstractmethod
    def version(self) -> str | None:
        """Return a text that changes whenever any value may have, or None if the source cannot tell."""

    def _reaching(self, stopped: Callable[[], bool] | None = None) -> AbstractContextManager[object]:
        return self.source.reaching(stopped) if self.remote else nullcontext()

    def _read(self, request: Request) -> Batch:
        context, rows = request.context, request.rows
        context.meter.enter("read", self)
        began = perf_counter()
        with self._reaching(context.stopped):
            try:
                columns = self._fetch(request)
            except Exception as error:
                if context.explains and len(rows) and not (current().failure or isinstance(error, MemoryError)):
                    error.add_note(f"reading {self._suspects(rows, began + _SEARCH_SECONDS)}")
                raise
        if self.access == "chunked" and len(rows):
            blocks = self.blocks
            if not self._has_blocks:
                context.meter.decoded += len(rows) * blocks.total / self.count
            elif not isinstance(self.source, Chunked):
                context.meter.decoded += int(blocks.sizes[np.unique(blocks.holding(rows))].sum())
            context.meter.needed += len(rows) * blocks.total / self.count
        return columns

    def extents(self, rows: Indices) -> Iterable[Extent]:
        """Return the remote bytes that some rising rows need."""
        with self._reaching():
            return list(self.source.extents(rows, list(self.schema))) if self.remote and self.schema else ()

    def _fetch(self, request: Request) -> Batch:
        if self.schema is not None and not (len(request.rows) and self.schema):
            return batch.empty(self.schema)
        return self._from_source(request)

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
        return leaf_of(self.source, tuple(names)) if names or self.schema is not None else self

    @cached_property
    def holdable(self) -> bool:
        return self.access != "direct"

    @cached_property
    def blocks(self) -> Blocks:
        if not self._has_blocks:
            with self._reaching():
                size = self._row_bytes()
            if not self.remote or self.source.mapped_bytes:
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
        streams = isinstance(self.source, Chunked) and self.source.streams
        return Blocks(np.append(edges[:-1][counts > 0], self.count), sizes, sizes, None, streams)

    def _row_bytes(self) -> int:
        if self.schema is not None and all(dense_shape(field) is not None for field in self.schema.values()):
            return dense_bytes(self.schema)
        if not self._has_blocks or not self.count:
            return UNKNOWN_ROW_BYTES
        rows = np.arange(min(16, [*self.source.block_starts[1:2], self.count][0]) or 1)
        return sum(map(_stable_size, self._fetch(Request.of(rows, Context())).values())) // len(rows)

    def _given_fingerprint(self) -> str:
        with self._reaching():
            given = getattr(self.source, "fingerprint", "")
        return str(given() if callable(given) else given)

    @cached_property
    def fingerprint(self) -> int:
        return key(self.count, self._given_fingerprint())


class BuiltinLeaf(Leaf):
    def __init__(self, source: Builtin, names: tuple[str, ...] | None = None) -> None:
        super().__init__(source, names)
        self.remote = bool(source.homes)
        if self._has_blocks or self.remote:
            self.access = "chunked"
        elif source.mapped_bytes or source.in_memory:
            self.access = "mapped" if source.mapped_bytes else "memory"

    def __str__(self) -> str:
        return str(self.source)

    def _from_source(self, request: Request) -> Batch:
        metered = [request.context.meter] if isinstance(self.source, Chunked) else []
        fetched: Batch = self.source.fetch(request.rows, list(self.schema or ()), request.place, *metered)
        return fetched

    def locate(self, row: int) -> str:
        return str(self.source.locate(row))

    @cached_property
    def seams(self) -> Indices:
        return np.setdiff1d(self.source.file_starts, [0, self.count])

    @cached_property
    def overlaps(self) -> bool:
        return bool(self.source.overlaps)

    def vocabularies(self, inherited: Vocabularies) -> Vocabularies:
        return {name: codes for name, codes in self.source.vocabularies().items() if name in (self.schema or ())}

    def _row_bytes(self) -> int:
        estimate = self.source.row_bytes(list(self.schema or ()))
        return super()._row_bytes() if estimate is None else int(estimate)

    def version(self) -> str | None:
        with self._reaching():
            self.source.check()
            version: str | None = self.source.version(list(self.schema or ()))
        return version


class ForeignLeaf(Leaf):
    """Of a source that somebody else wrote, so what it gives is checked and copied."""

    def __str__(self) -> str:
        return name_of(self.source)

    def _from_source(self, request: Request) -> Batch:
        if not len(request.rows) and self.count:
            return batch.cut(self.stand_in(self._fetch, request), 0, 0)
        rows, names = request.rows, self._names
        return foreign.fetch(self.source, rows, names, self.schema, request.place, request.stacked, self.floats)

    def pruned(self, wanted: frozenset[str]) -> View:
        view = super().pruned(wanted)
        view.exact = self.exact
        return view

    def locate(self, row: int) -> str:
        return f"row {row} of {self}"

    def version(self) -> str | None:
        known = getattr(self.source, "fingerprint", None) is not None
        return f"{self} {self._names} {self._given_fingerprint()}" if known else None


class BareArray(BuiltinLeaf):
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
