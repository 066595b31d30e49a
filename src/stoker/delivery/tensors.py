"""Arrays as torch tensors, sharing their memory."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from stoker import arguments
from stoker.columns.arrays import BFLOAT16, Array, native
from stoker.columns.dataclass_rows import has_fields
from stoker.columns.nested import changed
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Column
from stoker.columns.sparse import is_csr_array
from stoker.delivery.base import Delivery, as_dicts

_TORCH_HOLDS = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()))  # noqa: SIM905


class TorchDelivery(Delivery):
    def __init__(self) -> None:
        self._from_numpy = the_torch().from_numpy

    def __reduce__(self) -> tuple[Any, ...]:
        return TorchDelivery, ()

    @property
    def is_cheap(self) -> bool:
        return True

    def batch(self, batch: Any) -> Any:
        return to_torch(batch)

    def arrays(self, batch: dict[str, Any]) -> Any:
        from_numpy, tensors = self._from_numpy, {}
        try:
            for name, array in batch.items():
                tensors[name] = from_numpy(array) if array.flags.behaved else tensor_of(array)
        except (TypeError, ValueError):  # torch does not take this dtype, byte order or stride as it is
            return to_torch(batch)
        return tensors

    def batches(self, columns: Mapping[str, Sequence[Column]]) -> Iterable[Any]:
        return as_dicts({name: _tensors(parts) for name, parts in columns.items()})


def _tensors(parts: Sequence[Column]) -> Iterable[Any]:
    first = parts[0]
    plain = isinstance(first, np.ndarray) and _is_ready(first) and len(set(map(type, parts))) == 1
    return map(the_torch().from_numpy if plain else to_torch, parts)


def the_torch() -> Any:
    return sys.modules.get("torch") or arguments.need("torch", "torch", "torch")


def _is_ready(array: Array) -> bool:
    return array.dtype in _TORCH_HOLDS and array.dtype.char != "Q" and array.flags.carray


def moves_itself(value: Any) -> bool:
    """Say whether an object has its own way to a device. A `PackedSequence`, for one, keeps a part on the CPU."""
    return hasattr(value, "to") and hasattr(value, "pin_memory")


def to_torch(value: Any) -> Any:
    """Convert the arrays in dicts, tuples, lists and dataclasses, and leave the user's other classes alone."""
    return changed(value, tensor_of, lambda value: not (isinstance(value, tuple | dict | Ragged) or has_fields(value)))


def _sparse_tensor(matrix: Any) -> Any:
    """Return a CSR tensor. Torch takes it on trust that each row's indices rise, so a user's own array is checked."""
    if not matrix.has_canonical_format:
        (matrix := matrix.copy()).sum_duplicates()
    parts = map(tensor_of, (matrix.indptr, matrix.indices, matrix.data))
    return the_torch().sparse_csr_tensor(*parts, matrix.shape, check_invariants=False)


def tensor_of(array: Any) -> Any:
    """Return an array as a tensor. What is not an array that torch can hold is returned itself."""
    if not isinstance(array, np.ndarray):
        return _sparse_tensor(array) if is_csr_array(array) else array
    torch = the_torch()
    if _is_ready(array):
        return torch.from_numpy(array)
    if array.dtype == BFLOAT16:
        return tensor_of(array.view(np.int16)).view(torch.bfloat16)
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
