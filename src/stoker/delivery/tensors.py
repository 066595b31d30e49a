"""Arrays as torch tensors, sharing their memory."""

import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from stoker import arguments
from stoker.columns import ragged
from stoker.columns.arrays import BFLOAT16, Array, native
from stoker.columns.ragged import Ragged

_TORCH_HOLDS = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()))  # noqa: SIM905


def converter(output: str, device: Any) -> Callable[[Any], Any] | None:
    """What turns a batch into `output`, if anything must."""
    arguments.one_of("output", output, ("numpy", "torch"))
    if device is not None and str(device) != "cpu":
        raise ValueError(f"device={device!r} is not supported; leave it out, and move each batch with .to(device)")
    if output == "numpy":
        return None
    try:
        import_module("torch")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError('output="torch" needs PyTorch; install it with: pip install torch') from error
    return to_torch


def to_torch(value: Any) -> Any:
    """Goes through dicts, tuples and lists. Whatever holds no array is returned itself."""
    if isinstance(value, np.ndarray):
        return _tensor(value)
    if type(value) is dict:
        items = list(map(to_torch, value.values()))
        return value if _same(items, value.values()) else dict(zip(value, items, strict=True))
    if isinstance(value, Ragged):
        values = _tensor(value.values)
        return value if values is value.values else ragged.unchecked(values, _tensor(value.offsets))
    if type(value) in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        if len(value) > 16 and isinstance(value[0], str | bytes):
            return value
        items = list(map(to_torch, value))
        return value if _same(items, value) else getattr(value, "_make", type(value))(items)
    return value


def _same(new: list[Any], old: Any) -> bool:
    return all(after is before for after, before in zip(new, old, strict=True))


def _tensor(array: Array) -> Any:
    torch = sys.modules.get("torch") or import_module("torch")
    if array.dtype in _TORCH_HOLDS and array.flags.carray and array.dtype.char != "Q":
        return torch.from_numpy(array)
    if array.dtype == BFLOAT16:
        return _tensor(array.view(np.int16)).view(torch.bfloat16)
    if native(array.dtype) not in _TORCH_HOLDS:
        return array
    # By its string, as torch refuses the second of two C types that are the same 64-bit integer.
    dtype = np.dtype(native(array.dtype).str)
    shareable = (
        array.dtype.isnative
        and array.flags.behaved
        and all(stride >= 0 and not stride % dtype.itemsize for stride in array.strides)
    )
    return torch.from_numpy(array.view(dtype) if shareable else array.astype(dtype, order="C"))
