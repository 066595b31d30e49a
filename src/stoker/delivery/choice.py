"""From `output` and `device` to a delivery."""

from typing import Any

from stoker import arguments
from stoker.delivery.base import Delivery
from stoker.delivery.tensors import TorchDelivery


def delivery_for(output: str, device: Any) -> Delivery:
    """Raises if the device does not exist."""
    arguments.one_of("output", output, ("numpy", "torch", "jax"))
    if output == "jax":
        from stoker.delivery.jax import JaxDelivery

        return JaxDelivery(device)
    if device is None or str(device) in ("cpu", "cpu:0"):
        return TorchDelivery() if output == "torch" else Delivery()
    from stoker.delivery import devices

    if isinstance(device, str) and device == "pinned":
        return devices.pinned_delivery(as_tensors=output == "torch") or delivery_for(output, None)
    if output == "numpy":
        raise ValueError(f'NumPy arrays cannot be on device={device!r}; pass output="torch" or output="jax" too')
    return devices.DeviceDelivery(devices.existing(device))
