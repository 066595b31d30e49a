"""Views that change columns, and leave rows alone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np

from stoker import _kernels
from stoker.arguments import require_columns
from stoker.columns import nulls
from stoker.columns.arrays import Array
from stoker.columns.casts import cast
from stoker.columns.convert import from_values, settle_mask
from stoker.columns.floats import WHOLE_IN_FLOAT32, lost_values
from stoker.columns.schema import Batch, Column, Field, Schema, field_of
from stoker.errors import DataError
from stoker.order.keys import digest
from stoker.order.spans import Spans
from stoker.support.lazy import cached_property
from stoker.views.request import Request
from stoker.views.view import View, Vocabularies


class ColumnView(View):
    """Its columns are checked when it is built if the child's schema is known, and else in every batch."""

    keeps_rows = True
    # The columns that it reads or makes.
    _touched: frozenset[str] = frozenset()

    def __init__(self, child: View) -> None:
        super().__init__(child.count, [child])
        self.child = child

    def _read(self, request: Request) -> Batch:
        inner = self._inner(request)
        return self._changed(self.child.read(inner), request, inner)

    def _batches(self, request: Request, bounds: Sequence[int]) -> Iterator[Batch]:
        inner = self._inner(request)
        return map(self._changed, self.child.batches(inner, bounds), request.split(bounds), repeat(inner))

    def _inner(self, request: Request) -> Request:
        """Return the child's request. The columns that this view leaves alone may come as the caller wants them."""
        inner = request.coding(request.coded - self._touched)
        inner.lent = request.lent - self._touched
        if request.out is not None:
            inner.out = {name: out for name, out in request.out.items() if name not in self._touched}
        return inner

    def _changed(self, batch: Batch, request: Request, inner: Request) -> Batch:
        request.context.meter.enter("transform", self._stage)
        return self._apply(batch, request)

    def _apply(self, batch: Batch, request: Request) -> Batch:
        return batch

    @cached_property
    def _stage(self) -> str:
        return type(self).__name__.lower()

    def _describe(self, request: Request) -> Callable[[int], str]:
        return partial(self.describe, request)


def select(view: View, names: tuple[str, ...]) -> View:
    if view.schema is not None:
        require_columns(names, view.schema)
    view = view.pruned(frozenset(names))
    return view if view.schema is not None and tuple(view.schema) == names else Select(view, names)


class Select(ColumnView):
    def __init__(self, child: View, names: tuple[str, ...]) -> None:
        super().__init__(child)
        self._names = self.recipe = names
        self.schema = None if child.schema is None else {name: child.schema[name] for name in names}

    def _apply(self, batch: Batch, request: Request) -> Batch:
        require_columns(self._names, batch)
        return {name: batch[name] for name in self._names}

    def pruned(self, wanted: frozenset[str]) -> View:
        names = tuple(name for name in self._names if name in wanted)
        return Select(self.child.pruned(frozenset(names)), names)

    def vocabularies(self, inherited: Vocabularies) -> Vocabularies:
        """Return the codes of its columns. Those of the features in a `stack` stay, though they are no columns now."""
        columns = self.child.schema or inherited
        return {name: codes for name, codes in inherited.items() if name in self._names or name not in columns}


class Rename(ColumnView):
    def __init__(self, child: View, new_names: Mapping[str, str]) -> None:
        super().__init__(child)
        self._new = self.recipe = dict(new_names)
        self._old = {new: old for old, new in new_names.items()}
        self.schema = None if child.schema is None else self._renamed(child.schema)

    def old_name(self, name: str) -> str:
        return self._old.get(name, name)

    def vocabularies(self, inherited: Vocabularies) -> Vocabularies:
        return {self._new.get(name, name): codes for name, codes in inherited.items()}

    def _renamed(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        require_columns(self._new, columns)
        names = [self._new.get(name, name) for name in columns]
        if len(set(names)) < len(names):
            twice = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"two columns would be called {twice!r}; rename or leave out the other one too")
        return dict(zip(names, columns.values(), strict=True))

    def _inner(self, request: Request) -> Request:
        inner = request.to(None).coding(map(self.old_name, request.coded))
        if request.out is not None and self.child.schema is not None:
            inner.out = {
                old: request.out[new] for old in self.child.schema if (new := self._new.get(old, old)) in request.out
            }
        inner.stacked = set()
        return inner

    def _changed(self, batch: Batch, request: Request, inner: Request) -> Batch:
        request.stacked.update(self._new.get(name, name) for name in inner.stacked)
        return self._renamed(batch)

    def pruned(self, wanted: frozenset[str]) -> View:
        kept = {old: new for old, new in self._new.items() if new in wanted}
        names = {self._old.get(name, name) for name in wanted if name in self._old or name not in self._new}
        if not names and self.schema is None:
            return self
        present = self.child.schema or names
        return Rename(select(self.child, tuple(sorted(names & set(present)))), kept)


class Cast(ColumnView):
    def __init__(self, child: View, dtypes: Mapping[str, np.dtype[Any]]) -> None:
        super().__init__(child)
        self._dtypes = self.recipe = dict(dtypes)
        self.outputs = self._touched = frozenset(dtypes)
        if child.schema is not None:
            require_columns(dtypes, child.schema)
            self.schema = {name: old._replace(dtype=dtypes.get(name, old.dtype)) for name, old in child.schema.items()}

    def _apply(self, batch: Batch, request: Request) -> Batch:
        require_columns(self._dtypes, batch)
        describe = self._describe(request)
        return batch | {name: cast(name, batch[name], dtype, describe) for name, dtype in self._dtypes.items()}

    def pruned(self, wanted: frozenset[str]) -> View:
        return Cast(self.child.pruned(wanted), {name: to for name, to in self._dtypes.items() if name in wanted})


class FillNull(ColumnView):
    def __init__(self, child: View, value: Any) -> None:
        super().__init__(child)
        self._value = dict(value) if isinstance(value, Mapping) else value
        self.schema, self.recipe = child.schema, _spelt_out(self._value)
        if isinstance(value, Mapping) and child.schema is not None:
            require_columns(value, child.schema)
            for name, filler in value.items():
                dtype = child.schema[name].dtype
                if not dtype.hasobject:
                    nulls.filler(name, filler, dtype)
                    nulls.refuse_lossy(name, filler, dtype)

    def _apply(self, batch: Batch, request: Request) -> Batch:
        if self.schema is None:
            batch = {name: self._typed(name, column) for name, column in batch.items()}
        if not isinstance(self._value, dict):
            return {name: nulls.fill(name, column, self._value, named=False) for name, column in batch.items()}
        require_columns(self._value, batch)
        return batch | {name: nulls.fill(name, batch[name], value, named=True) for name, value in self._value.items()}

    def _inner(self, request: Request) -> Request:
        """Return the child's request. Strings that are lent have a form that only a window knows."""
        inner, schema = super()._inner(request), self.schema or {}
        inner.lent = frozenset(name for name in inner.lent if name in schema and not schema[name].dtype.hasobject)
        return inner

    def _typed(self, name: str, column: Column) -> Column:
        """Give a column of nulls a type.

        Nothing but None, from the user's code, has no type except that of the value that fills it.
        """
        value = self._value.get(name) if isinstance(self._value, dict) else self._value
        blank = isinstance(column, list) and column and all(item is None for item in column)
        return from_values(name, [value] * len(column)) if blank else column

    def pruned(self, wanted: frozenset[str]) -> View:
        value = self._value
        kept = {name: value[name] for name in value if name in wanted} if isinstance(value, dict) else value
        return FillNull(self.child.pruned(wanted), kept)


class WithIndex(ColumnView):
    """Adds each row's number, or with `numbers` the one that it has there."""

    def __init__(self, child: View, name: str, numbers: Spans | None = None) -> None:
        super().__init__(child)
        self.name, self._numbers = name, numbers
        self.recipe = name if numbers is None else (name, digest(numbers.starts, numbers.stops))
        self.schema = None if child.schema is None else _added(child.schema, name, Field(np.dtype(np.int64)))

    def _apply(self, batch: Batch, request: Request) -> Batch:
        numbers = request.rows.copy() if self._numbers is None else self._numbers.at(request.rows)
        return _added(batch, self.name, numbers)

    def pruned(self, wanted: frozenset[str]) -> View:
        child = self.child.pruned(wanted - {self.name})
        return WithIndex(child, self.name, self._numbers) if self.name in wanted else child


class Stack(ColumnView):
    """Joins scalar columns into a matrix. Unless the user has `chosen` its dtype, no value may be lost in it."""

    def __init__(self, child: View, name: str, parts: tuple[str, ...], dtype: np.dtype[Any], chosen: bool) -> None:
        super().__init__(child)
        self._chosen = chosen
        self._name, self._parts, self._dtype = self.recipe = name, parts, dtype
        self.outputs, self._touched = frozenset([name]), frozenset([name, *parts])
        if child.schema is not None:
            self._check(child.schema)
            self.schema = _added(self._rest(child.schema), name, Field(dtype, (len(parts),)))

    def _check(self, schema: Schema) -> None:
        require_columns(self._parts, schema)
        for part in self._parts:
            if schema[part].shape:
                raise DataError(f"stack takes scalar columns, and {part!r} is {schema[part]}; join it with map")

    def _rest(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        return {name: column for name, column in columns.items() if name not in self._part_set}

    @cached_property
    def _part_set(self) -> frozenset[str]:
        return frozenset(self._parts)

    def _inner(self, request: Request) -> Request:
        inner = super()._inner(request)
        schema = self.child.schema or {}
        inner.lent |= {name for name in self._parts if name in schema and not schema[name].dtype.hasobject}
        return inner

    def _apply(self, batch: Batch, request: Request) -> Batch:
        if self.schema is None:
            self._check({name: field_of(column) for name, column in batch.items()})
        describe = self._describe(request)
        parts: list[Any] = [batch[name] for name in self._parts]
        for at, (name, part) in enumerate(zip(self._parts, parts, strict=True)):
            if type(part) is not np.ndarray or part.dtype != self._dtype:
                parts[at] = cast(name, part, self._dtype, describe)
                if isinstance(parts[at], list):
                    raise DataError(f"stack takes scalar columns, and {name!r} holds arrays; join it with map")
                if not self._chosen:
                    _refuse_lost(name, part, np.asarray(parts[at]), describe)
        matrix = request.place(self._name, (len(request.rows), len(parts)), self._dtype)
        _kernels.interleave(parts, matrix)
        if any(type(part) is not np.ndarray and nulls.first_null(part) is not None for part in parts):
            matrix = settle_mask(np.ma.MaskedArray(matrix, np.stack(list(map(np.ma.getmaskarray, parts)), axis=1)))
        return _added(self._rest(batch), self._name, matrix)

    def pruned(self, wanted: frozenset[str]) -> View:
        if self._name not in wanted and self.schema is not None:
            return self.child.pruned(wanted - self._part_set)
        child = self.child.pruned(wanted - {self._name} | self._part_set)
        return Stack(child, self._name, self._parts, self._dtype, self._chosen)


def _refuse_lost(name: str, column: Column, narrow: Array, describe: Callable[[int], str]) -> None:
    """Compare a feature with its float32 only if it has a large value, or a zero that may have been a tiny float."""
    is_large = np.fmax.reduce(np.abs(narrow), initial=0) >= WHOLE_IN_FLOAT32
    if not is_large and _has_same_zeros(column, narrow):
        return
    exact = np.asarray(cast(name, column, np.dtype(np.float64), describe))
    for row in np.flatnonzero(lost_values(exact, narrow))[:1].tolist():
        raise DataError(
            f"column {name!r} holds {exact[row]} in {describe(row)}, which would be {narrow[row].item()} "
            'in float32; give stack dtype="float64", or dtype="float32" to round it'
        )


def _has_same_zeros(column: Column, narrow: Array) -> bool:
    """Say whether it is certain that no value of a column has become 0 in float32."""
    if not isinstance(column, np.ndarray) or column.dtype.kind not in "biuf":
        return False
    return column.dtype.char not in "dg" or bool(np.count_nonzero(column) == np.count_nonzero(narrow))


def _spelt_out(value: Any) -> Any:
    """Return a complete description of a value. The repr of a long array leaves out its middle."""
    if isinstance(value, dict):
        return {name: _spelt_out(item) for name, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


def _added(columns: Mapping[str, Any], name: str, column: Any) -> dict[str, Any]:
    if name in columns:
        raise ValueError(f"there is already a column {name!r}; choose another name for the new one")
    return {**columns, name: column}
