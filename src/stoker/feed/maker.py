"""Rows to finished batches: read, transform, collate, deliver."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker import arguments
from stoker.collate.pad import Pad, padding_of
from stoker.collate.padding import VALID, Padding, Setting, pad_batches
from stoker.collate.structure import pad_rows
from stoker.columns.arrays import Indices
from stoker.columns.convert import as_column
from stoker.columns.ragged import Ragged
from stoker.dataset.node import Node
from stoker.dataset.request import Context, Request
from stoker.dataset.user_code import Transform, UserObject


class BadRow(NamedTuple):
    where: str
    error: Exception


def is_skippable(error: BaseException) -> bool:
    return isinstance(error, Exception) and not isinstance(error, MemoryError)


class Maker:
    """Thread-safe, and holds nothing that changes."""

    def __init__(self, root: Node, batch_size: int, collate_fn: Any, convert: Callable[[Any], Any] | None) -> None:
        self.root, self._batch_size, self._convert = root, batch_size, convert
        self._padding: Padding | None = None
        self.collate_fn: Callable[[Any], Any] | None = None
        if collate_fn is None:
            self._padding = Padding()
        elif isinstance(collate_fn, Pad) and type(collate_fn).__call__ is Pad.__call__:
            self._padding = padding_of(collate_fn)
        elif collate_fn is Pad:
            raise TypeError("collate_fn is the class Pad; give an instance, as in collate_fn=Pad()")
        else:
            arguments.function("collate_fn", collate_fn)
            self.collate_fn = collate_fn
        if self._padding is not None and root.schema is not None:
            self._padding.check(root.schema)
        self.has_object = any(isinstance(node, UserObject) for node in root.walk())
        self.has_transform = any(isinstance(node, Transform) for node in root.walk())
        # Whether several batches can be read as one, which no code of the user's could tell.
        self.reads_many = (
            root.form == "columns" and root.schema is not None and self.collate_fn is None and not self.has_transform
        )

    def check_columns(self, names: Sequence[str]) -> None:
        """Raises now if it is already known that batches will not have these."""
        if self._padding is not None and self.root.schema is not None:
            extras = (extra for name in self.root.schema for extra in self._padding.extras(name) if extra)
            arguments.require_columns(names, [*self.root.schema, *extras, *[VALID] * bool(self._padding.fill_batch)])

    def make(self, rows: Indices, bounds: Sequence[int], context: Context) -> list[Any]:
        """A batch for each pair of bounds, of which there is one unless it `reads_many`."""
        request = Request.of(rows, context)
        return self._delivered(self._collated(self._read(request), request, bounds), context)

    def salvage(self, rows: Indices, context: Context, most: int) -> tuple[Any, list[BadRow]]:
        """The batch without the rows that fail, or None once more than `most` have."""
        bad: dict[int, BadRow] = {}
        suspects = [np.arange(len(rows))]
        while suspects and len(bad) <= most:
            places = suspects.pop()
            request = Request.of(rows[places], context)
            try:
                read = self._read(request)
                if self.collate_fn is None:
                    self._collated(read, request, [0, len(places)])
            except Exception as error:
                if not is_skippable(error):
                    raise
                if len(places) > 1:
                    suspects += np.array_split(places, 2)[::-1]
                else:
                    bad[int(places[0])] = BadRow(self.root.locate(int(request.rows[0])), error)
        if len(bad) > most:
            return None, list(bad.values())
        good = np.delete(rows, list(bad))
        return self.make(good, [0, len(good)], context)[0], list(bad.values())

    def _read(self, request: Request) -> Any:
        if not len(request.rows) and self.collate_fn is not None:
            return None
        if self.root.form == "columns" and self.collate_fn is None:
            return self.root.read_whole(request)
        if not len(request.rows):
            request = self._stand_in(request.context)
        return self.root.read_finished(request) if self.root.form == "finished" else self.root.read_rows(request)

    def _stand_in(self, context: Context) -> Request:
        """Only a row can show what a batch of none of the user's rows looks like."""
        return Request.of(np.zeros(1, np.int64), context)

    def _collated(self, read: Any, request: Request, bounds: Sequence[int]) -> list[Any]:
        context, rows = request.context, request.rows
        if self._padding is None:
            assert self.collate_fn is not None
            if not len(rows):
                return [None]
            with context.calling("collate", self.collate_fn):
                try:
                    return [self.collate_fn(read if self.root.form == "finished" else list(read))]
                except Exception as error:
                    error.add_note(f"in collate_fn, on the batch that starts with {self.root.locate(int(rows[0]))}")
                    raise
        context.meter.enter("collate", "Pad")
        setting = Setting(
            lambda place: self.root.locate(int(rows[place])),
            self._batch_size,
            context.allocate,
            context.meter,
            request.stacked,
        )
        if self.root.form == "columns":
            return pad_batches(self._padding, read, bounds, setting)
        if self.root.form == "rows":
            return [pad_rows(self._padding, read, setting, keep=None if len(rows) else 0)]
        return [self._finish(read if len(rows) else _emptied(read), self._padding, bounds, setting)]

    def _finish(self, batch: Any, padding: Padding, bounds: Sequence[int], setting: Setting) -> Any:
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
        return {**batch, **pad_batches(padding, columns, bounds, setting)[0]}

    def _delivered(self, batches: list[Any], context: Context) -> list[Any]:
        context.meter.enter("deliver", "the framework")
        return batches if self._convert is None else list(map(self._convert, batches))


def _emptied(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {name: _emptied(value) for name, value in batch.items()}
    if isinstance(batch, tuple) or (isinstance(batch, list) and len(batch) != 1):
        return getattr(batch, "_make", type(batch))(map(_emptied, batch))
    return batch[:0] if isinstance(batch, list | Ragged) or getattr(batch, "ndim", 0) > 0 else batch
