"""Iterators that last for several epochs."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np

from stoker import arguments
from stoker.columns.nested import changed
from stoker.compat.mindspore import config
from stoker.compat.mindspore._plan import Op
from stoker.compat.mindspore._reading import reader_for
from stoker.compat.mindspore._values import Row


def mindspore_tensors(copy: bool = False) -> Callable[[Any], Any] | None:
    """Return the function that turns arrays into MindSpore's tensors, if the program has imported it."""
    tensor = getattr(sys.modules.get("mindspore"), "Tensor", None)
    if tensor is None:
        return None
    make = tensor if copy else getattr(tensor, "from_numpy", tensor)

    def leaf(value: Any) -> Any:
        return make(value) if isinstance(value, np.ndarray) and value.dtype.kind in "biufc" else value

    return partial(changed, change=leaf)


class _Iterator:
    """Each `for` runs to the end of an epoch: after a `break`, the next one goes on with the same epoch."""

    def __init__(self, op: Op, num_epochs: int, output_numpy: bool, do_copy: bool) -> None:
        if arguments.integer("num_epochs", num_epochs, -1) == 0:
            raise RuntimeError("num_epochs must be at least 1, or -1 for any number, not 0")
        self._names, self._epochs, self._left = op.names, num_epochs, num_epochs
        self._convert = None if output_numpy else mindspore_tensors(do_copy)
        output = "numpy" if output_numpy or self._convert else "torch"
        epochs = range(sys.maxsize if num_epochs == -1 else num_epochs)
        try:
            self._reader = reader_for(op, config._seed_of_run(), epochs, ahead=True, output=output, pauses=True)
        except ModuleNotFoundError as error:
            error.add_note("or pass output_numpy=True, to get NumPy arrays")
            raise
        self._why_ended: str | None = None
        self._callers = 0

    def __iter__(self) -> Self:
        return self

    def _row(self) -> Row:
        if self._why_ended is not None:
            raise RuntimeError(self._why_ended)
        # No other thread can run between these two lines, and Ctrl-C cannot come before the `try`.
        others, self._callers = self._callers, self._callers + 1
        try:
            if others:
                raise RuntimeError("two threads are taking rows from one iterator at once; take turns, with a lock")
            row = self._reader.next()
        except BaseException as error:
            if not others:
                self._why_ended = f"this iterator was ended by {type(error).__name__}; make a new one"
            raise
        finally:
            self._callers -= 1
        if row is not None:
            return row if self._convert is None else list(self._convert(row))
        self._left -= 1
        if not self._left:
            self._end(
                f"EOF buffer encountered: this iterator has served its num_epochs={self._epochs}; "
                "make a new one, or ask for more epochs, or for any number with num_epochs=-1"
            )
        raise StopIteration

    def get_col_names(self) -> list[str]:
        return list(self._names)

    def stop(self) -> None:
        """End the threads. Repeatable, and dropping the last reference does the same."""
        self._end("this iterator has been stopped; make a new one")

    release = stop

    def _end(self, reason: str) -> None:
        self._why_ended = self._why_ended or reason
        self._reader.close()


class TupleIterator(_Iterator):
    def __next__(self) -> Row:
        return self._row()


class DictIterator(_Iterator):
    def __next__(self) -> dict[str, Any]:
        return dict(zip(self._names, self._row(), strict=True))
