"""Batches on torch's devices."""

import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple, TypeVar

from stoker.columns.arrays import Allocate, is_tensor
from stoker.columns.nested import changed
from stoker.columns.schema import Column
from stoker.delivery.base import Delivery, as_dicts
from stoker.delivery.pins import Pins, cut_like
from stoker.delivery.tensors import moves_itself, tensor_of, the_torch

T = TypeVar("T")

# Past this many copies that have not ended, a worker waits for the oldest.
_MOST_IN_FLIGHT = 64
# The consumer's stream is marked after each so many bytes of batches, and the loop may be so many marks ahead of it.
_MARK_BYTES, _MOST_MARKS = 32 << 20, 2


def _module_of(device: Any) -> Any:
    return getattr(the_torch(), device.type, None)


def existing(device: Any) -> Any:
    """Return torch's device, if there is one. Counting devices makes no context on any."""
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
    return found


def with_index(device: Any) -> Any:
    """Return the device with its index fixed, as each thread has a current device of its own."""
    module = _module_of(device)
    if device.index is None and hasattr(module, "current_device") and device.type != "cpu":
        return the_torch().device(device.type, module.current_device())
    return device


class _Sent(NamedTuple):
    batch: Any
    copies: Sequence[Any]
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
        self._pins = Pins(device, with_index) if has_streams else None
        self._stream: Any = None
        self._in_flight: deque[tuple[Any, list[Any]]] = deque()
        self._lock = threading.Lock()
        self._marks: deque[Any] = deque()
        self._unmarked = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceDelivery, (self._device,)

    @property
    def settled(self) -> bool:  # type: ignore[override]
        return self._device.index is not None

    def settle(self) -> None:
        self._device = with_index(self._device)
        if self._pins is not None:
            self._pins.settle()

    def allocator(self, allocate: Allocate) -> Allocate:
        return allocate if self._pins is None else self._pins.allocate

    def batch(self, batch: Any) -> _Sent:
        sources, copies, lagging = list[Any](), list[Any](), list[Any]()

        def send(value: Any) -> Any:
            source = tensor_of(value) if self._pins is None else self._pins.pinned(value)
            if not is_tensor(source) or not source.is_cpu or source.layout != the_torch().strided:
                lagging.extend([source] * hasattr(source, "to"))
                return source
            sources.append(source)
            copies.append(self._copy(source))
            return copies[-1]

        moved, event = self._on_stream(lambda: changed(batch, send, moves_itself), sources)
        return _Sent(moved, copies, event, bool(lagging))

    def batches(self, columns: Mapping[str, Sequence[Column]]) -> list[Any]:
        """Send several batches.

        A column crosses in one copy, and is divided on the device into tensors that share nothing.
        """
        joined = {name: self._pins and self._pins.joined(parts) for name, parts in columns.items()}
        if not (flats := {name: flat for name, flat in joined.items() if flat is not None}):
            return list(super().batches(columns))

        def send() -> dict[str, Sequence[Any]]:
            return {name: cut_like(self._copy(flat), columns[name], self._split) for name, flat in flats.items()}

        there, event = self._on_stream(send, list(flats.values()))
        if len(there) == len(columns):
            return list(map(_Sent, as_dicts(there), zip(*there.values(), strict=True), repeat(event), repeat(False)))
        others = super().batches({name: parts for name, parts in columns.items() if name not in there})
        return [
            other._replace(batch=dict.fromkeys(columns) | own | other.batch, copies=[*own.values(), *other.copies])
            for own, other in zip(as_dicts(there), others, strict=True)
        ]

    def _on_stream(self, send: Callable[[], T], sources: list[Any]) -> tuple[T, Any]:
        """Return what `send` gives, and the event that follows its copies from `sources`."""
        if self._module is None:
            return send(), None
        with self._lock:
            if self._stream is None:
                self._stream = self._module.Stream(self._device)
        # Leaving a stream's context goes back to the thread's device, and would make a context there.
        with self._module.device(self._device), self._module.stream(self._stream):
            try:
                sent = send()
            finally:
                event = self._stream.record_event()
                self._keep_until(event, sources)
        return sent, event

    def _copy(self, source: Any) -> Any:
        return source.to(self._device, non_blocking=self._module is not None)

    def _split(self, tensor: Any, sizes: list[int]) -> Any:
        return the_torch().split_with_sizes_copy(tensor, sizes)

    def _keep_until(self, event: Any, sources: list[Any]) -> None:
        """Hold the sources of a copy until it has ended. Their memory cannot be used again while they are held."""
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
                self._unmarked += tensor.nbytes
            if self._unmarked >= _MARK_BYTES:
                self._hold_back(stream)
        return changed(sent.batch, self._catch_up, moves_itself) if sent.lags else sent.batch

    def _hold_back(self, stream: Any) -> None:
        """Keep the loop from running far ahead of the device.

        A dropped batch keeps its memory until its kernels have run, and a loop may queue hundreds of steps.
        """
        self._marks.append(stream.record_event())
        self._unmarked = 0
        if len(self._marks) > _MOST_MARKS:
            self._marks.popleft().synchronize()

    def _catch_up(self, value: Any) -> Any:
        return value.to(self._device) if hasattr(value, "to") else value

    def close(self) -> None:
        while self._in_flight:
            event, _sources = self._in_flight.popleft()
            event.synchronize()
