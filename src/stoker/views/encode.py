"""Categories as integer codes."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain, repeat
from typing import Any

import numpy as np

from stoker import arguments
from stoker.columns import ragged
from stoker.columns.arrays import Indices, offsets_of
from stoker.columns.coded import Coded
from stoker.columns.ragged import Ragged
from stoker.columns.schema import OBJECT_BYTES, OBJECTS, Batch, Column, Field, dense_bytes, dense_shape
from stoker.columns.sparse import Sparse
from stoker.errors import DataError
from stoker.order.blocks import Blocks
from stoker.support.lazy import cached_property
from stoker.views.columns import ColumnView, select
from stoker.views.request import Context, Request
from stoker.views.view import View, Vocabularies

_UNLISTED = np.iinfo(np.int64).min
_PROBED_ROWS = 64
_SPARSE = "a sparse column holds no categories; make it an array with dense first"


def items_of(column: Column) -> list[Any]:
    """Return every value, with None for a null. A row that is a list counts as its items."""
    if isinstance(column, Sparse):
        raise TypeError(_SPARSE)
    if not isinstance(column, list):
        values = column.values if isinstance(column, Ragged) else column
        items: list[Any] = (np.ma.masked_invalid(values) if values.dtype.kind == "f" else values).ravel().tolist()
        return items
    return list(chain.from_iterable(filter(None, column))) if _holds_lists(column) else column


def _holds_lists(column: Column) -> bool:
    return (
        isinstance(column, list) and (kinds := set(map(type, column)) - {type(None)}) <= {list, tuple} and bool(kinds)
    )


def checked_values(values: Any, unknown: Any) -> tuple[dict[Any, int], int | None]:
    """Return the code of each value, and that of any other."""
    if isinstance(values, str | bytes | set | frozenset) or not isinstance(values, Iterable):
        raise TypeError(f"values must be a list, whose order gives the codes, not {values!r:.80}")
    listed = list(values.tolist() if isinstance(values, np.ndarray) else values)
    codes = {
        value: arguments.integer("a code", values[value]) if isinstance(values, Mapping) else at
        for at, value in enumerate(listed)
    }
    if len(codes) < len(listed):
        raise ValueError(f"values has {Counter(listed).most_common(1)[0][0]!r} more than once; give each once")
    if isinstance(unknown, str | bytes):
        if unknown not in listed:
            raise ValueError(f"unknown={unknown!r} is not in values; add it there, or give an integer code")
        return codes, codes[unknown]
    return codes, None if unknown is None else arguments.integer("unknown", unknown)


class Encode(ColumnView):
    def __init__(self, child: View, name: str, codes: Mapping[Any, int], unknown: int | None) -> None:
        super().__init__(child)
        self._name, self._unknown = name, unknown
        self.recipe, self.outputs = (name, codes, unknown), frozenset([name])
        self._touched = self.outputs
        self._codes = {_other_spelling(value): code for value, code in codes.items()} | dict(codes)
        if child.schema is not None:
            arguments.require_columns([name], child.schema)
            shape = child.schema[name].shape
            if child.schema[name].dtype.hasobject:
                first = Request.of(np.arange(min(child.count, _PROBED_ROWS)), Context())
                shape = (None,) if _holds_lists(select(child, (name,)).read(first)[name]) else ()
            self.schema = child.schema | {name: Field(np.dtype(np.int64), shape)}

    def _inner(self, request: Request) -> Request:
        inner = super()._inner(request)
        if self.schema is not None and not self.schema[self._name].shape:
            inner.coded |= self.outputs
        return inner

    def _apply(self, batch: Batch, request: Request) -> Batch:
        arguments.require_columns([self._name], batch)
        column: Column | Coded = batch[self._name]
        if isinstance(column, Coded):
            return batch | {self._name: self._recode(column, request)}
        if isinstance(column, Sparse):
            raise TypeError(_SPARSE)
        if isinstance(column, np.ndarray):
            width = column[:1].size
            codes = self._encode(items_of(column), np.arange(len(column) + 1) * width, request)
            return batch | {self._name: codes.reshape(column.shape)}
        if isinstance(column, Ragged):
            codes = self._encode(items_of(column), column.offsets * column.values[:1].size, request)
            codes = codes.reshape(column.values.shape)
            return batch | {self._name: ragged.unchecked(codes, column.offsets, ragged.absent_rows(column))}
        if not (_holds_lists(column) if self.schema is None else self.schema[self._name].shape):
            return batch | {self._name: self._encode(column, np.arange(len(column) + 1), request)}
        if not set(map(type, column)) <= {list, tuple, type(None)}:
            raise DataError(f"column {self._name!r} holds both lists and single values; make them one with map")
        offsets, absent = offsets_of(np.array([len(row or ()) for row in column])), [row is None for row in column]
        codes = self._encode(list(chain.from_iterable(filter(None, column))), offsets, request)
        return batch | {self._name: ragged.unchecked(codes, offsets, np.array(absent) if any(absent) else None)}

    def _recode(self, column: Coded, request: Request) -> Indices:
        """Translate each distinct value once, and look the rows' codes up in the result."""
        out = request.place(self._name, (len(column),), np.dtype(np.int64))
        codes: Indices = column.translation(self._translate).take(column.codes, out=out, mode="wrap")
        if not len(codes) or codes.min() != _UNLISTED:
            return codes
        unlisted = codes == _UNLISTED
        if (unlisted & (column.codes >= 0)).any():
            return self._encode(column.tolist(), np.arange(len(column) + 1), request)
        return np.ma.MaskedArray(np.where(unlisted, 0, codes), unlisted)

    def _translate(self, items: list[Any]) -> Indices:
        fallback = _UNLISTED if self._unknown is None else self._unknown
        try:
            return np.fromiter(map(self._codes.get, items, repeat(fallback)), np.int64, len(items))
        except TypeError as error:
            raise DataError(f"column {self._name!r} holds no categories ({error}); make strings with map") from None

    def _encode(self, items: list[Any], offsets: Indices, request: Request) -> Indices:
        codes = self._translate(items)
        unlisted = codes == _UNLISTED
        if not unlisted.any():
            return codes
        for at in np.flatnonzero(unlisted).tolist():
            if items[at] is not None:
                where = self._describe(request)(int(offsets.searchsorted(at, "right")) - 1)
                raise DataError(
                    f"column {self._name!r} holds {items[at]!r:.80} in {where}, which is not among encode's values; "
                    "add it to them, or pass unknown= a code for all such"
                )
        return np.ma.MaskedArray(np.where(unlisted, 0, codes), unlisted)

    @cached_property
    def blocks(self) -> Blocks:
        """A window that holds the codes has no Python objects for them."""
        blocks, before = super().blocks, (self.child.schema or {}).get(self._name)
        if self.has_old_blocks or not self.holdable or self.schema is None or before != OBJECTS:
            return blocks
        least = np.diff(blocks.edges) * dense_bytes(self.schema)
        if all(dense_shape(field) is not None for field in self.schema.values()):
            return replace(blocks, sizes=least)
        return replace(blocks, sizes=np.maximum(blocks.grown(-OBJECT_BYTES).sizes, least))

    def vocabularies(self, inherited: Vocabularies) -> Vocabularies:
        return {**inherited, self._name: self.recipe[1]}

    def pruned(self, wanted: frozenset[str]) -> View:
        child = self.child.pruned(wanted)
        return Encode(child, *self.recipe) if self._name in wanted else child


def _other_spelling(value: Any) -> Any:
    """Look a value up in another spelling.

    Stores give text as str or as bytes, and a Python float may have become a float32.
    """
    if isinstance(value, float):
        with np.errstate(over="ignore"):
            return float(np.float32(value))
    if isinstance(value, str):
        return value.encode(errors="surrogatepass")
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
