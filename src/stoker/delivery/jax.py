"""Batches as JAX arrays, on a device or a sharding."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from stoker import arguments, messages
from stoker.columns.arrays import BFLOAT16, Array, is_tensor, native, tensor_to_array
from stoker.columns.floats import WHOLE_IN_FLOAT32
from stoker.columns.nested import changed
from stoker.columns.ragged import Ragged
from stoker.columns.sparse import is_csr_array
from stoker.delivery.base import Delivery
from stoker.delivery.jax_ranks import place_in
from stoker.errors import DataError


def _jax() -> Any:
    return arguments.need("jax", "jax", "jax")


class JaxDelivery(Delivery):
    """JAX starts each transfer and returns, and holds the host's array until it has ended."""

    def __init__(self, device: Any) -> None:
        # JAX's settings may hold in this thread alone.
        config = _jax().config
        self._given, self._target = device, _existing(config.jax_default_device if device is None else device)
        self._wide = config.jax_enable_x64
        self._sharded = isinstance(self._target, _jax().sharding.Sharding)
        if self._sharded and not self._target.is_fully_addressable:
            self.place = place_in(self._target, _jax().process_index())

    def __reduce__(self) -> tuple[Any, ...]:
        return JaxDelivery, (self._given,)

    def batch(self, batch: Any) -> Any:
        with _jax().enable_x64() if self._wide else nullcontext():
            if type(batch) is not dict:
                return self._part("the batch", batch, False)
            # A packed batch's other columns have a value for each document, not for each row.
            packed = getattr(batch.get("position_ids"), "ndim", 0) == 2 and (
                "segment_ids" in batch or "use_cache" in batch
            )
            rows = batch["position_ids"].shape if packed else None
            return {
                name: self._part(
                    f"column {name!r}", part, packed and name != "valid" and getattr(part, "shape", ())[:2] != rows
                )
                for name, part in batch.items()
            }

    def _part(self, name: str, part: Any, whole: bool) -> Any:
        return changed(part, partial(self._placed, name, whole=whole), lambda value: isinstance(value, Ragged))

    def _placed(self, name: str, value: Any, whole: bool = False) -> Any:
        if isinstance(value, Ragged):
            return changed(value, partial(self._placed, name, whole=True))
        if is_csr_array(value):
            raise TypeError(f'{name} is sparse, and output="jax" gives only dense arrays; call dense on it first')
        array = tensor_to_array(value) if is_tensor(value) else value
        if not isinstance(array, np.ndarray) or not (array.dtype.kind in "biufc" or array.dtype == BFLOAT16):
            return value
        jax, array = _jax(), _as_jax_holds(name, array)
        if not self._sharded:
            return jax.device_put(array, self._target)
        sharding = self._target
        if whole and not sharding.is_fully_addressable:
            return jax.device_put(array)  # each process has its own
        if isinstance(sharding, jax.sharding.NamedSharding):
            axes = tuple(sharding.spec)[: 0 if whole else array.ndim]
            sharding = jax.sharding.NamedSharding(
                sharding.mesh, jax.sharding.PartitionSpec(*axes), memory_kind=sharding.memory_kind
            )
        try:
            if sharding.is_fully_addressable:
                return jax.device_put(array, sharding)
            return jax.make_array_from_process_local_data(sharding, array)
        except Exception as error:
            error.add_note(
                f"sharding {name}, of shape {array.shape}; choose a batch_size that the devices divide, with "
                "drop_last=True or Pad(fill_batch=True) for the last batch"
            )
            raise


def _existing(device: Any) -> Any:
    jax = _jax()
    if device is None or isinstance(device, jax.Device | jax.sharding.Sharding):
        return device
    if not isinstance(device, str) or device == "pinned":
        raise ValueError(
            f'with output="jax", device is a JAX device, a sharding or a name such as "gpu", not {device!r}'
        )
    platform, _, index = device.partition(":")
    try:
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (RuntimeError, ValueError, IndexError):
        raise ValueError(
            f"device={device!r} does not exist: JAX finds {messages.listing(jax.local_devices())}; pass one of those"
        ) from None


def _as_jax_holds(name: str, array: Array) -> Array:
    """Return an array in the dtype that JAX gives it.

    JAX makes 32 bits of 64 unless it is told not to, and lets what does not fit wrap round.
    """
    jax = _jax()
    if array.dtype == BFLOAT16:
        return np.asarray(array.view(jax.numpy.bfloat16))
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(native(array.dtype)))
    if dtype == array.dtype:
        return array
    with np.errstate(all="ignore"):
        narrow: Array = array.astype(dtype)
    wrong = narrow != array
    if dtype.kind not in "iu":
        wrong &= np.abs(array) >= WHOLE_IN_FLOAT32
    if wrong.any():
        raise DataError(
            f"{name} holds {array[wrong][0]}, which JAX would turn into {narrow[wrong][0]} as {dtype}; call "
            'jax.config.update("jax_enable_x64", True) first, or narrow the column yourself with cast'
        )
    return narrow
