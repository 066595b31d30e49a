"""Batches in pinned memory."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from stoker.columns.arrays import Allocate, Array, Lent, is_tensor, owner_of, tensor_to_array
from stoker.columns.nested import changed
from stoker.columns.schema import Column
from stoker.delivery.base import Delivery, as_dicts
from stoker.delivery.tensors import moves_itself, tensor_of, the_torch


class Pins:
    """Pinned memory from torch's allocator, which alone can see the copies that the user starts from it."""

    def __init__(self, device: Any, with_index: Callable[[Any], Any]) -> None:
        self._device, self._with_index = device, with_index

    @property
    def settled(self) -> bool:
        return self._device.index is not None

    def settle(self) -> None:
        self._device = self._with_index(self._device)

    def empty(self, size: int) -> Any:
        # Pinning makes a context on the thread's current device.
        with getattr(the_torch(), self._device.type).device(self._device):
            return the_torch().empty(size, dtype=the_torch().uint8, pin_memory=True)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if not size or dtype.hasobject:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, np.asarray(_Block(self.empty(size))))

    def pinned(self, value: Any) -> Any:
        """Return an array or a tensor as a pinned tensor. An array from `allocate` is not copied."""
        tensor = tensor_of(value)
        if not is_tensor(tensor) or not tensor.is_cpu or tensor.layout != the_torch().strided or not tensor.numel():
            return tensor
        block, size = _block_of(value), tensor.nbytes
        if block is not None and tensor.is_contiguous():
            start = tensor.data_ptr() - block.tensor.data_ptr()
            if 0 <= start <= len(block.tensor) - size:
                return block.tensor[start : start + size].view(tensor.dtype).view(tensor.shape)
        return self.empty(size).view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def joined(self, parts: Sequence[Any]) -> Any:
        """Return the values of some arrays, end to end in one flat pinned tensor, or None if they make none."""
        first = parts[0]
        alike = (type(part) is np.ndarray and part.dtype == first.dtype and part.ndim and part.size for part in parts)
        if not (all(alike) and is_tensor(tensor_of(first[:0]))):
            return None
        count, block = sum(part.size for part in parts), _block_of(first)
        if block is not None and _adjoin(parts) and block is _block_of(parts[-1]):
            offset = first.ctypes.data - block.tensor.data_ptr()
            return self.pinned(np.ndarray(count, first.dtype, np.asarray(block), offset))
        return self.pinned(np.concatenate(parts, axis=None, out=self.allocate((count,), first.dtype)))


def _block_of(value: Any) -> "_Block | None":
    return owner if isinstance(owner := owner_of(value), _Block) else None


def _adjoin(parts: Sequence[Array]) -> bool:
    starts = [part.ctypes.data for part in parts]
    ends = [start + part.nbytes for start, part in zip(starts, parts, strict=True)]
    return starts[1:] == ends[:-1] and all(part.flags.c_contiguous for part in parts)


def cut_like(flat: Any, parts: Sequence[Any], split: Any) -> Sequence[Any]:
    """Undo `Pins.joined`. `split` is one of torch's functions that take a tensor and some sizes."""
    shapes = [part.shape for part in parts]
    if len({shape[1:] for shape in shapes}) == 1:
        return list(split(flat.view(-1, *shapes[0][1:]), [shape[0] for shape in shapes]))
    return list(map(the_torch().Tensor.view, split(flat, list(map(math.prod, shapes))), shapes))


class _Block(Lent):
    """The `base` of the arrays over a pinned tensor."""

    __slots__ = ("__array_interface__", "tensor")

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.__array_interface__ = tensor, tensor.numpy().__array_interface__


class PinnedDelivery(Delivery):
    def __init__(self, pins: Pins, as_tensors: bool) -> None:
        self._pins, self._as_tensors = pins, as_tensors

    @property
    def settled(self) -> bool:  # type: ignore[override]
        return self._pins.settled

    def settle(self) -> None:
        self._pins.settle()

    def allocator(self, allocate: Allocate) -> Allocate:
        return self._pins.allocate

    def batch(self, batch: Any) -> Any:
        return changed(batch, self._leaf, moves_itself)

    def batches(self, columns: Mapping[str, Sequence[Column]]) -> list[Any]:
        return list(as_dicts({name: self._column(parts) for name, parts in columns.items()}))

    def _column(self, parts: Sequence[Column]) -> Sequence[Any]:
        if not self._as_tensors or (flat := self._pins.joined(parts)) is None:
            return list(map(self.batch, parts))
        # Unlike those of `split`, these parts do not tell autograd of each other's changes.
        return cut_like(flat, parts, the_torch().unsafe_split_with_sizes)

    def _leaf(self, value: Any) -> Any:
        if not is_tensor(value) and hasattr(value, "pin_memory"):
            return value.pin_memory()
        pinned = self._pins.pinned(value)
        return pinned if self._as_tensors or pinned is value or is_tensor(value) else tensor_to_array(pinned)
