"""Rows to finished batches: read, transform, collate, deliver."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, repeat
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from stoker import arguments
from stoker.collate.conventions import LABELS
from stoker.collate.grouping import ByLength, Packed
from stoker.collate.packing import pack_columns, packed_rows, padding_for
from stoker.collate.pad import Pad, padding_of
from stoker.collate.padding import VALID, Padding, Setting, pad_batch, pad_columns
from stoker.collate.structure import is_nested, pad_rows
from stoker.columns.arrays import Array, Indices
from stoker.columns.batch import size_of, to_rows
from stoker.columns.convert import as_column
from stoker.columns.ownership import finished
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Batch, is_ragged
from stoker.delivery.base import Delivery
from stoker.order.schedule import Drawing
from stoker.storage.remote.urls import is_url
from stoker.views.functions import Portable
from stoker.views.leaf import ForeignLeaf
from stoker.views.request import Context, Request
from stoker.views.stream import Stream, require_length
from stoker.views.user_code import Map, MapRows, Transform, UserCode, UserObject
from stoker.views.view import View
from stoker.views.vocabularies import vocabularies

if TYPE_CHECKING:
    from stoker.collate import fitting

_NBYTES = attrgetter("nbytes")


class BadRow(NamedTuple):
    where: str
    error: BaseException


# A batch, its bytes, and the rows that it has lost.
Result: TypeAlias = tuple[Any, int, Sequence[BadRow]]


def runs_user_code(root: View) -> bool:
    """A source of the user's counts, unless windows are filled from it."""
    return any(isinstance(view, UserCode) or _is_users_source(view) for view in root.walk())


def _is_users_source(view: View) -> bool:
    return isinstance(view, ForeignLeaf) and view.access == "direct"


def _user_stages(root: View, has_object: bool, collates: bool) -> frozenset[str]:
    """In which code of the user's runs."""
    stages = {
        "read": has_object or any(map(_is_users_source, root.walk())),
        "transform": any(isinstance(view, Map | MapRows) for view in root.walk()),
        "collate": collates,
    }
    return frozenset(stage for stage, runs in stages.items() if runs)


def _encoded_lists(root: View) -> frozenset[str]:
    """Return the encoded columns, less those that are known to be even."""
    encoded, schema = frozenset(vocabularies(root)), root.schema
    return encoded if schema is None else encoded.intersection(name for name in schema if is_ragged(schema[name]))


def is_skippable(error: BaseException) -> bool:
    """A store that is down, or that refuses us, says nothing about the rows."""
    unreached = isinstance(error, ConnectionError | PermissionError) and is_url(str(error.filename))
    return isinstance(error, Exception) and not (isinstance(error, MemoryError) or unreached)


def numbers_of(rows: Array) -> Indices:
    """A plan gives row numbers, or pieces of rows."""
    return rows["row"].copy() if rows.dtype.names else rows


class BatchBuilder:
    """Thread-safe, and holds nothing that changes."""

    def __init__(self, root: View, batch_size: Any, collate_fn: Any, delivery: Delivery) -> None:
        self.root, self.delivery = root, delivery
        self.padding: Padding | None = None
        self.collate_fn: Callable[[Any], Any] | None = None
        if collate_fn is None:
            self.padding = Padding()
        elif isinstance(collate_fn, Pad) and type(collate_fn).__call__ is Pad.__call__:
            self.padding = padding_of(collate_fn)
        elif collate_fn is Pad:
            raise TypeError("collate_fn is the class Pad; give an instance, as in collate_fn=Pad()")
        else:
            arguments.function("collate_fn", collate_fn)
            self.collate_fn = collate_fn
        if self.padding is not None:
            self.padding = replace(self.padding, encoded=_encoded_lists(root), fixed=delivery.is_global)
        self.fitting: fitting.Fitting | None = None
        self._packed = batch_size if isinstance(batch_size, Packed) else None
        if isinstance(batch_size, ByLength | Packed):
            self.batch_size: int | ByLength | Packed = batch_size
            require_length(root, type(batch_size).__name__)
            from stoker.collate.fitting import Fitting

            self.fitting = Fitting(batch_size, self.padding or Padding())
            self.fitting.check(root.schema)
        else:
            self.batch_size = arguments.integer("batch_size", batch_size, 1)
        if self.padding is not None and root.schema is not None:
            padding = padding_for(self._packed, self.padding, ()) if self._packed else self.padding
            causal = self._packed and self._packed.hugging_face
            padding.check({name: field for name, field in root.schema.items() if not (causal and name == LABELS)})
        # Batches by length are cut from columns, unless the user's collate_fn wants the user's own rows.
        self._form = "columns" if self._packed or (self.fitting and root.form == "finished") else root.form
        self.has_object = any(isinstance(view, UserObject | Stream) for view in root.walk())
        self.has_transform = any(isinstance(view, Transform) for view in root.walk())
        self.user_stages = _user_stages(root, self.has_object, self.collate_fn is not None)
        # Whether several batches can be read as one, which no code of the user's could tell.
        self.reads_many = (
            root.form == "columns" and root.schema is not None and self.collate_fn is None and not self.has_transform
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"collate_fn": Portable(self.collate_fn)}

    @property
    def positions(self) -> int:
        """That a full batch takes."""
        size = self.batch_size
        return size.rows if isinstance(size, Packed) else 1 if isinstance(size, ByLength) else size

    def over(self, root: View, delivery: Delivery | None = None) -> "BatchBuilder":
        """For one epoch's tree, or for another process."""
        if root is self.root and delivery is None:
            return self
        builder = object.__new__(BatchBuilder)
        vars(builder).update(vars(self), root=root, delivery=delivery or self.delivery)
        return builder

    def in_epoch(self, drawing: Drawing) -> "BatchBuilder":
        return self.over(self.root.in_epoch(drawing))

    def check_columns(self, names: Sequence[str]) -> None:
        """Raises now if it is already known that batches will not have these."""
        if self.padding is not None and self.root.schema is not None and self._packed is None:
            extras = (extra for name in self.root.schema for extra in self.padding.extras(name) if extra)
            arguments.require_columns(names, [*self.root.schema, *extras, *[VALID] * bool(self.padding.fill_batch)])

    def run(self, rows: Array, bounds: list[int], context: Context, results: list[Result]) -> None:
        """Adds a result for each pair of bounds. Those before a failure are still added."""
        if not self.reads_many or len(bounds) < 3:
            return self._run_each(rows, bounds, context, results)
        try:
            batches, sizes = self._make_many(rows, bounds, replace(context, explains=False))
        except Exception as error:
            failure = error
        else:
            return results.extend(zip(batches, sizes, repeat(())))
        self._run_each(rows, bounds, context, results)
        if not context.skip_errors:
            results.clear()
            failure.add_note(f"reading the batches from {self.root.locate(int(numbers_of(rows)[0]))}")
            raise failure
        return None

    def _run_each(self, rows: Array, bounds: list[int], context: Context, results: list[Result]) -> None:
        for low, high in pairwise(bounds):
            context.check()
            try:
                results.append((*self._make(rows[low:high], context), ()))
            except Exception:
                if not context.skip_errors or low == high:
                    raise
                results.append(self._salvage(rows[low:high], context, context.skip_errors))
            if len(results[-1][2]) > context.skip_errors:
                return

    def _make(self, rows: Array, context: Context) -> tuple[Any, int]:
        """A batch and its size."""
        request = Request.of(numbers_of(rows), context)
        batch = self._collated(self._read(request, rows), request, rows)
        context.meter.enter("deliver", "the framework")
        return self.delivery.batch(batch), size_of(batch)

    def _make_many(self, rows: Array, bounds: Sequence[int], context: Context) -> tuple[list[Any], list[int]]:
        """If it `reads_many`: a batch for each pair of bounds, and their sizes. No Python runs for each batch."""
        request = Request.of(numbers_of(rows), context)
        read = self._read(request, rows)
        columns = self._padded(read, request, rows, bounds)
        context.meter.enter("deliver", "the framework")
        sizes = [
            map(size_of if self._packed or isinstance(read.get(name), list) else _NBYTES, parts)
            for name, parts in columns.items()
        ]
        return self.delivery.batches(columns), list(map(sum, zip(*sizes, strict=True)))

    def _salvage(self, rows: Array, context: Context, most: int) -> tuple[Any, int, list[BadRow]]:
        """The batch without the rows that fail, or None once more than `most` have."""
        bad: dict[int, BadRow] = {}
        suspects = [np.arange(len(rows))]
        while suspects and len(bad) <= most:
            places = suspects.pop()
            request = Request.of(numbers_of(rows[places]), context)
            try:
                read = self._read(request, rows[places])
                if self.collate_fn is None:
                    self._collated(read, request, rows[places])
            except Exception as error:
                if not is_skippable(error):
                    raise
                if len(places) > 1:
                    suspects += np.array_split(places, 2)[::-1]
                else:
                    bad[int(places[0])] = BadRow(self.root.locate(int(request.rows[0])), error)
        if len(bad) > most:
            return None, 0, list(bad.values())
        good = np.delete(rows, list(bad))
        return *self._make(good, context), list(bad.values())

    def _read(self, request: Request, pieces: Array) -> Any:
        if not len(request.rows) and self.collate_fn is not None:
            return None
        if self._packed or (self._form == "columns" and self.collate_fn is None):
            read = self.root.read_whole(request, to_pad=True)
            if self._packed and request.stacked:
                read = self._as_documents(read, request)
        else:
            reader = self.root.read_finished if self._form == "finished" else self.root.read_rows
            read = reader(request) if len(request.rows) else self.root.stand_in(reader, request)
        return (
            read
            if self.fitting is None
            else self.fitting.fitted(read, pieces, self._describe(request), request.stacked)
        )

    def _as_documents(self, read: Batch, request: Request) -> Batch:
        """Beside uneven documents, a vector of one size is never a sequence, though this batch's may be as long."""
        assert self._packed is not None
        if self._packed.column in request.stacked and isinstance(read.get(self._packed.column), np.ndarray):
            read = self.root.with_usual_kinds(read, request)
            if isinstance(read[self._packed.column], Ragged):
                request.stacked.clear()
        return read

    def _collated(self, read: Any, request: Request, pieces: Array) -> Any:
        context, rows = request.context, request.rows
        if self.collate_fn is not None and not len(rows):
            return None
        if self._packed:
            read = {name: parts[0] for name, parts in self._padded(read, request, pieces, [0, len(rows)]).items()}
            if self.collate_fn is None:
                return read
            read = packed_rows(read)
        if self.padding is None:
            assert self.collate_fn is not None
            with context.calling("collate", self.collate_fn):
                try:
                    return finished([self.collate_fn(read if self._form == "finished" else list(read))])
                except Exception as error:
                    error.add_note(f"in collate_fn, on the batch that starts with {self.root.locate(int(rows[0]))}")
                    raise
        setting = self._setting(request)
        if self._form == "columns":
            if any(is_nested(read.get(name)) for name in request.stacked):
                return pad_rows(self.padding, to_rows(read), setting)
            return pad_batch(self.padding, read, len(rows), setting)
        if self._form == "rows":
            return pad_rows(self.padding, read, setting, keep=None if len(rows) else 0)
        return self._finish(read if len(rows) else _emptied(read), self.padding, len(rows), setting)

    def _padded(
        self, read: Batch, request: Request, pieces: Array, bounds: Sequence[int]
    ) -> Mapping[str, Sequence[Any]]:
        padding, setting = self.padding or Padding(), self._setting(request)
        if self._packed:
            return pack_columns(self._packed, padding, read, pieces, bounds, setting)
        return pad_columns(padding, read, bounds, setting)

    def _describe(self, request: Request) -> Callable[[int], str]:
        return lambda place: self.root.locate(int(request.rows[place]))

    def _setting(self, request: Request) -> Setting:
        context = request.context
        context.meter.enter("collate", "Pad")
        rows = self.batch_size.max_rows or 0 if isinstance(self.batch_size, ByLength) else self.positions
        probed = partial(self.root.probed, context)
        return Setting(self._describe(request), rows, context.allocate, context.meter, request.stacked, probed)

    def _finish(self, batch: Any, padding: Padding, count: int, setting: Setting) -> Any:
        """The user's finished batch is left alone, unless it holds a `Ragged` or `Pad` was given options."""
        plain = padding == Padding()
        if not isinstance(batch, Mapping):
            if not plain:
                raise TypeError(f"Pad's options need a dict of columns, and the batch is a {type(batch).__name__}")
            return batch
        chosen = {name: value for name, value in batch.items() if not plain or isinstance(value, Ragged)}
        if not chosen:
            return batch
        setting.stacked = [name for name, value in chosen.items() if isinstance(value, list)]
        columns = {name: as_column(name, value) for name, value in chosen.items()}
        return {**batch, **pad_batch(padding, columns, count, setting)}


def _emptied(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {name: _emptied(value) for name, value in batch.items()}
    if isinstance(batch, tuple) or (isinstance(batch, list) and len(batch) != 1):
        return getattr(batch, "_make", type(batch))(map(_emptied, batch))
    return batch[:0] if isinstance(batch, list | Ragged) or getattr(batch, "ndim", 0) > 0 else batch
