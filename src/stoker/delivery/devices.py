"""Batches in pinned memory, and on torch's devices."""

import logging
import math
import threading
from collections import deque
from typing import Any, NamedTuple

import numpy as np

from stoker.columns.arrays import Allocate, Array, is_tensor, tensor_to_array
from stoker.delivery.base import Delivery, changed
from stoker.delivery.tensors import tensor_of, the_torch

log = logging.getLogger("stoker")

# Past this many copies that have not ended, a worker waits for the oldest.
_MOST_IN_FLIGHT = 64


def _module_of(device: Any) -> Any:
    return getattr(the_torch(), device.type, None)


def existing(device: Any) -> Any:
    """The device with its index fixed, as each thread has a current device of its own."""
    torch = the_torch()
    try:
        found = torch.device(device)
        module = _module_of(found)
        count = module.device_count() if hasattr(module, "device_count") else None
        if count is None:
            torch.empty(0, device=found)
    except (RuntimeError, TypeError, ImportError, AssertionError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f'torch cannot use device={device!r} ({reason}); pass one such as "cuda:0"') from None
    if count is not None and (found.index or 0) >= count:
        raise ValueError(
            f"device={device!r} does not exist: torch finds {count or 'no'} {found.type} device{'s' * (count != 1)} "
            'here; pass one that does, or "cpu"'
        )
    if found.index is None and hasattr(module, "current_device") and found.type != "cpu":
        return torch.device(found.type, module.current_device())
    return found


class Pins:
    """Pinned memory from torch's allocator, which alone can see the copies that the user starts from it."""

    def __init__(self, device: Any) -> None:
        self._device = device

    def empty(self, size: int) -> Any:
        # Pinning makes a context on the thread's current device.
        with _module_of(self._device).device(self._device):
            return the_torch().empty(size, dtype=the_torch().uint8, pin_memory=True)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if not size or dtype.hasobject:
            return np.empty(shape, dtype)
        return np.ndarray(shape, dtype, np.asarray(_Block(self.empty(size))))

    def pinned(self, value: Any) -> Any:
        """An array or a tensor as a pinned tensor. An array from `allocate` is not copied."""
        tensor = tensor_of(value)
        if not is_tensor(tensor) or not tensor.is_cpu or tensor.layout != the_torch().strided or not tensor.numel():
            return tensor
        block, size = value, tensor.numel() * tensor.element_size()
        while isinstance(block, np.ndarray):
            block = block.base
        if isinstance(block, _Block) and tensor.is_contiguous():
            start = tensor.data_ptr() - block.tensor.data_ptr()
            if 0 <= start <= len(block.tensor) - size:
                return block.tensor[start : start + size].view(tensor.dtype).view(tensor.shape)
        return self.empty(size).view(tensor.dtype).view(tensor.shape).copy_(tensor)


class _Block:
    """The `base` of the arrays over a pinned tensor."""

    __slots__ = ("__array_interface__", "tensor")

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.__array_interface__ = tensor, tensor.numpy().__array_interface__


class PinnedDelivery(Delivery):
    def __init__(self, pins: Pins, as_tensors: bool) -> None:
        self._pins, self._as_tensors = pins, as_tensors

    def allocator(self, allocate: Allocate) -> Allocate:
        return self._pins.allocate

    def batch(self, batch: Any) -> Any:
        return changed(batch, self._leaf, _moves_itself)

    def _leaf(self, value: Any) -> Any:
        if not is_tensor(value) and hasattr(value, "pin_memory"):
            return value.pin_memory()
        pinned = self._pins.pinned(value)
        return pinned if self._as_tensors or pinned is value or is_tensor(value) else tensor_to_array(pinned)


def pinned_delivery(as_tensors: bool) -> Delivery | None:
    try:
        device = existing("cuda")
    except (ValueError, ImportError):
        log.warning('there is no CUDA device, so device="pinned" gives ordinary memory')
        return None
    return PinnedDelivery(Pins(device), as_tensors)


def _moves_itself(value: Any) -> bool:
    """A `PackedSequence`, for one, keeps a part on the CPU."""
    return hasattr(value, "to") and hasattr(value, "pin_memory")


class _Sent(NamedTuple):
    batch: Any
    copies: list[Any]
    event: Any
    lags: bool  # whether the batch has objects that are still to be moved by their own `to`


class DeviceDelivery(Delivery):
    """Workers copy on a stream of their own, and the consumer's stream waits for an event that follows each batch.

    On a device that has no streams, a copy has ended when it returns.
    """

    travels = True

    def __init__(self, device: Any) -> None:
        self._device = device
        module = _module_of(device)
        has_streams = device.type != "cpu" and all(hasattr(module, name) for name in ("Stream", "stream", "device"))
        self._module: Any = module if has_streams else None
        self._pins = Pins(device) if has_streams else None
        self._stream: Any = None
        self._in_flight: deque[tuple[Any, list[Any]]] = deque()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceDelivery, (self._device,)

    def allocator(self, allocate: Allocate) -> Allocate:
        return allocate if self._pins is None else self._pins.allocate

    def batch(self, batch: Any) -> _Sent:
        sources, copies, lagging = list[Any](), list[Any](), list[Any]()

        def send(value: Any) -> Any:
            source = tensor_of(value) if self._pins is None else self._pins.pinned(value)
            if not is_tensor(source) or not source.is_cpu:
                lagging.extend([value] * hasattr(value, "to"))
                return source
            sources.append(source)
            copies.append(self._copy(source))
            return copies[-1]

        if self._module is None:
            return _Sent(changed(batch, send, _moves_itself), [], None, bool(lagging))
        with self._lock:
            if self._stream is None:
                self._stream = self._module.Stream(self._device)
        # Leaving a stream's context goes back to the thread's device, and would make a context there.
        with self._module.device(self._device), self._module.stream(self._stream):
            try:
                moved = changed(batch, send, _moves_itself)
            finally:
                event = self._stream.record_event()
                self._keep_until(event, sources)
        return _Sent(moved, copies, event, bool(lagging))

    def _copy(self, source: Any) -> Any:
        return source.to(self._device, non_blocking=self._module is not None)

    def _keep_until(self, event: Any, sources: list[Any]) -> None:
        """Their memory cannot be used again while they are held."""
        with self._lock:
            self._in_flight.append((event, sources))
            while len(self._in_flight) > _MOST_IN_FLIGHT or (self._in_flight and self._in_flight[0][0].query()):
                self._in_flight[0][0].synchronize()
                self._in_flight.popleft()

    def arrive(self, sent: _Sent) -> Any:
        if sent.event is not None:
            stream = self._module.current_stream(self._device)
            stream.wait_event(sent.event)
            # Else their memory would go to the next copy when they are dropped, under a kernel that still reads it.
            for tensor in sent.copies:
                tensor.record_stream(stream)
        return changed(sent.batch, self._catch_up, _moves_itself) if sent.lags else sent.batch

    def _catch_up(self, value: Any) -> Any:
        return value.to(self._device) if hasattr(value, "to") else value

    def close(self) -> None:
        while self._in_flight:
            event, _sources = self._in_flight.popleft()
            event.synchronize()
