"""Arrays as torch tensors, sharing their memory."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from stoker import arguments
from stoker.columns import ragged
from stoker.columns.arrays import BFLOAT16, Array, native
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Column

_TORCH_HOLDS = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()))  # noqa: SIM905


class Delivery:
    """Hands batches over as they are."""

    def batch(self, batch: Any) -> Any:
        return batch

    def column(self, parts: Sequence[Column]) -> Iterable[Any]:
        """One column of several batches, whose arrays are Stoker's own and alike."""
        return parts


class TorchDelivery(Delivery):
    def batch(self, batch: Any) -> Any:
        return to_torch(batch)

    def column(self, parts: Sequence[Column]) -> Iterable[Any]:
        first = parts[0]
        plain = isinstance(first, np.ndarray) and _is_ready(first) and len(set(map(type, parts))) == 1
        return map(_torch().from_numpy if plain else to_torch, parts)


def delivery_for(output: str, device: Any) -> Delivery:
    arguments.one_of("output", output, ("numpy", "torch"))
    if device is not None and str(device) != "cpu":
        raise ValueError(f"device={device!r} is not supported; leave it out, and move each batch with .to(device)")
    if output == "numpy":
        return Delivery()
    _torch()
    return TorchDelivery()


def _torch() -> Any:
    return sys.modules.get("torch") or arguments.need("torch", "torch", "torch")


def _is_ready(array: Array) -> bool:
    return array.dtype in _TORCH_HOLDS and array.dtype.char != "Q" and array.flags.carray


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
    torch = _torch()
    if _is_ready(array):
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
