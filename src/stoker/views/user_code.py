"""Views that run the user's code: their objects, and the base of their functions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from stoker.columns import batch
from stoker.columns.arrays import Indices
from stoker.columns.convert import as_column, name_parts, transpose
from stoker.columns.ownership import finished
from stoker.columns.probing import is_list_of_tokens
from stoker.columns.ragged import Ragged, from_even, unchecked
from stoker.columns.schema import Batch, Column
from stoker.errors import DataError
from stoker.messages import listing, name_of
from stoker.order.blocks import Blocks
from stoker.order.keys import key
from stoker.support.functions import Portable, outline
from stoker.support.lazy import cached_property
from stoker.views.draws import drawing
from stoker.views.leaf import UNKNOWN_ROW_BYTES
from stoker.views.request import Context, Request
from stoker.views.view import View


class UserCode(View):
    """Its columns are known only by running it, and it is never asked for no rows."""

    holdable = False

    def _read(self, request: Request) -> Batch:
        if len(request.rows):
            return self._columns(request)
        if not self.count:
            return {}
        return batch.cut(self.stand_in(self._columns, request), 0, 0)

    def _batches(self, request: Request, bounds: Sequence[int]) -> Iterator[Batch]:
        return map(self._columns, request.split(bounds))

    def _columns(self, request: Request) -> Batch:
        return self._stacked(self.read_rows(request), request)

    def _stacked(self, rows: Sequence[Any], request: Request) -> Batch:
        parts = transpose(rows)
        columns = {name: self._column(name, items) for name, items in parts.items()}
        request.stacked.update(columns)
        return columns

    def _column(self, name: str, value: Any) -> Column:
        """Return a value as a column.

        A stream cannot be probed for its uneven columns, so there a Python list of integers is always a sequence.
        """
        column = as_column(name, value, self.floats(name))
        if is_list_of_tokens(value, column) and not self.numbering.can_probe:
            return from_even(np.asanyarray(column))
        return column

    def _adopt(self, result: Any, request: Request, author: str) -> Batch:
        """Return a batch that the user's code made as columns."""
        if isinstance(result, list) and result and isinstance(result[0], Mapping):
            result = transpose(result)
        columns: Batch = {}
        for name, value in name_parts(result).items():
            column = columns[name] = self._column(name, value)
            if len(column) != len(request.rows):
                raise DataError(
                    f"{author} gave {len(column)} rows of {name!r} for a batch of {len(request.rows)}; "
                    "it must keep the number of rows, and where chooses rows"
                )
            if isinstance(value, list | tuple):
                request.stacked.add(name)
            elif isinstance(column, Ragged) and not column.values.flags.writeable:
                columns[name] = unchecked(column.values.copy(), column.offsets)
            elif isinstance(column, np.ndarray) and not (column.flags.writeable and column.dtype.isnative):
                columns[name] = column.astype(column.dtype.newbyteorder("="))
        return columns


def _in_epoch(context: Context) -> AbstractContextManager[None]:
    """Set the seed and the epoch for draws. The user's object may index a dataset that draws."""
    return drawing(context.seed, context.epoch) if context.seed or context.epoch else nullcontext()


class UserObject(UserCode):
    def __init__(self, thing: Any) -> None:
        super().__init__(len(thing))
        self.thing, self.recipe = thing, name_of(thing)

    def __str__(self) -> str:
        return name_of(self.thing)

    def locate(self, row: int) -> str:
        return f"row {row} of {name_of(self.thing)}"

    def _note(self, error: BaseException, rows: Indices) -> None:
        error.add_note(f"reading row{'s' * (len(rows) > 1)} {listing(rows.tolist())} of {name_of(self.thing)}")

    @cached_property
    def blocks(self) -> Blocks:
        return Blocks.virtual(self.count, UNKNOWN_ROW_BYTES)

    @cached_property
    def fingerprint(self) -> int:
        return self.count


class RowObject(UserObject):
    """`thing[i]` is a row."""

    form = "rows"

    def read_rows(self, request: Request) -> list[Any]:
        thing, context, rows = self.thing, request.context, list[Any]()
        context.meter.enter("read", name_of(thing))
        many = getattr(thing, "__getitems__", None) if hasattr(type(thing), "__getitems__") else None
        try:
            with _in_epoch(context):
                if many is not None and len(request.rows):
                    rows = many(request.rows.tolist())
                else:
                    stopped = context.stopped
                    for row in request.rows.tolist():
                        if stopped():
                            context.check()
                        rows.append(thing[row])
        except Exception as error:
            self._note(error, request.rows if many else request.rows[len(rows) :][:1])
            raise
        if not isinstance(rows, Sequence) or len(rows) != len(request.rows):
            raise DataError(
                f"{name_of(thing)}.__getitems__ must return a list of the {len(request.rows)} rows asked for; "
                "if it makes whole batches, call it from __getitem__ and use Dataset(obj, batched=True)"
            )
        return list(rows)


class BatchObject(UserObject):
    """`thing[rows]` is a batch."""

    form = "finished"

    def read_finished(self, request: Request) -> Any:
        request.context.meter.enter("read", name_of(self.thing))
        try:
            with _in_epoch(request.context):
                return finished([self.thing[request.rows.copy()]])
        except Exception as error:
            self._note(error, request.rows)
            raise

    def _columns(self, request: Request) -> Batch:
        return self._adopt(self.read_finished(request), request, name_of(self.thing))


class Transform(UserCode):
    keeps_rows = True

    def __init__(self, child: View, function: Callable[..., Any], random: bool) -> None:
        super().__init__(child.count, [child])
        self.child, self._function, self.random = child, function, random
        # Tells it from the other random transforms on its way down the tree.
        self._salt = sum(isinstance(view, Transform) and view.random for view in child.walk())

    def __str__(self) -> str:
        return f"the function {name_of(self._function)}"

    @property
    def function(self) -> Callable[..., Any]:
        return self._function

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_function": Portable(self._function)}

    @cached_property
    def recipe(self) -> object:
        return outline(self._function)

    def after(self, child: View) -> "Transform":
        return type(self)(child, self._function, self.random)

    def _generator(self, request: Request, row_id: int) -> "np.random.Generator":
        context = request.context
        draw = key("draw", context.seed, context.epoch, request.path, self._salt, row_id)
        return np.random.Generator(np.random.PCG64(draw))


class Step(ABC):
    """One of Stoker's own transforms, which is given to `map` like a function. It is thread-safe."""

    @abstractmethod
    def after(self, child: View) -> View: ...
