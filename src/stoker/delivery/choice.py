"""From `output` and `device` to a delivery."""

import logging
from typing import Any

from stoker import arguments
from stoker.delivery.base import Delivery
from stoker.delivery.tensors import TorchDelivery

log = logging.getLogger("stoker")


def delivery_for(output: str, device: Any) -> Delivery:
    """Return the delivery for these options, or raise if the device does not exist."""
    arguments.one_of("output", output, ("numpy", "torch", "jax"))
    if output == "jax":
        from stoker.delivery.jax import JaxDelivery

        return JaxDelivery(device)
    if device is None or str(device) in ("cpu", "cpu:0"):
        return TorchDelivery() if output == "torch" else Delivery()
    from stoker.delivery import devices, pins

    if isinstance(device, str) and device == "pinned":
        try:
            memory = pins.Pins(devices.existing("cuda"), devices.with_index)
            return pins.PinnedDelivery(memory, as_tensors=output == "torch")
        except (ValueError, ImportError):
            log.warning('there is no CUDA device, so device="pinned" gives ordinary memory')
            return delivery_for(output, None)
    if output == "numpy":
        raise ValueError(f'NumPy arrays cannot be on device={device!r}; pass output="torch" or output="jax" too')
    return devices.DeviceDelivery(devices.existing(device))
