"""Pickling in which arrays and tensors stay outside the pickle, and errors keep their type."""

import io
import pickle
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np


class Values:
    """`known` are the classes that both processes have under the same numbers, since some have no name to import.

    With `by_value`, other such classes are sent whole.
    """

    def __init__(self, known: Sequence[type] = (), by_value: bool = False) -> None:
        self.known, self._numbers = known, {id(kind): at for at, kind in enumerate(known)}
        self._pickler = _ByValue if by_value else _ByName

    def dumps(self, value: Any) -> tuple[bytes, list[pickle.PickleBuffer]]:
        stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        pickler = self._pickler(stream, 5, buffer_callback=buffers.append)
        pickler.numbers = self._numbers
        pickler.dump(value)
        return stream.getvalue(), buffers

    def loads(self, pickled: Any, buffers: Sequence[Any]) -> Any:
        unpickler = _Unpickler(io.BytesIO(pickled), buffers=buffers)
        unpickler.known = self.known
        return unpickler.load()

    def portable(self, error: BaseException, where: str) -> BaseException:
        """Return the error with its traceback as a note, and less whatever of it cannot be sent."""
        frames = "".join(traceback.format_tb(error.__traceback__))
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        before = "".join(traceback.format_exception(cause)) if cause else ""
        error.add_note(f"It was raised {where}:\n{before}{frames}".rstrip())
        notes = {"__notes__": error.__notes__}
        with suppress(Exception):
            self.loads(*self.dumps(error))
            return error
        with suppress(Exception):
            self.loads(*self.dumps(bare := _error(type(error), (str(error),), notes)))
            return bare
        return _error(RuntimeError, (f"{type(error).__name__}: {error}",), notes)


def reduced(value: Any) -> Any:
    """Return how to pickle what Python and PyTorch would copy into the pickle, or fail to build again."""
    if isinstance(value, BaseException):
        kind = type(value)
        if isinstance(kind.__init__, FunctionType) and not isinstance(kind.__reduce__, FunctionType):
            return _error, (kind, value.args, vars(value))
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor:
        return NotImplemented
    if not value.is_cpu or value.layout != torch.strided or value.is_nested or value.is_quantized or vars(value):
        return NotImplemented
    tensor, axes = value.detach().resolve_conj().resolve_neg(), None
    if not tensor.is_contiguous():
        axes = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))
        tensor = tensor.permute(axes).contiguous()
    data = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
    return _tensor, (pickle.PickleBuffer(data), tensor.dtype, tuple(tensor.shape), axes, value.requires_grad)


def _tensor(data: Any, dtype: Any, shape: tuple[int, ...], axes: list[int] | None, requires_grad: bool) -> Any:
    import torch

    if not len(data):
        return torch.empty(shape, dtype=dtype, requires_grad=requires_grad)
    tensor = torch.frombuffer(data, dtype=dtype).view(shape)
    tensor = tensor if axes is None else tensor.permute(np.argsort(axes).tolist())
    return tensor.requires_grad_() if requires_grad else tensor


def _error(kind: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]) -> BaseException:
    """Rebuild an error. Its own `__init__` may want other arguments than it keeps."""
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(attributes)
    return error


def _known_class(number: int) -> type:
    """Stand for a class that both sides know. Only its name is used: the unpickler puts its own list in its place."""
    raise LookupError(number)


class _ByName(pickle.Pickler):
    numbers: dict[int, int]

    def reducer_override(self, value: Any) -> Any:
        return reduced(value)


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    numbers: dict[int, int]

    def reducer_override(self, value: Any) -> Any:
        if id(value) in self.numbers:
            return _known_class, (self.numbers[id(value)],)
        own = reduced(value)
        return super().reducer_override(value) if own is NotImplemented else own


class _Unpickler(pickle.Unpickler):
    known: Sequence[type]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self.known.__getitem__ if found is _known_class else found
