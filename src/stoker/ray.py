"""Reading and transforming on a Ray cluster."""

from typing import Any

from stoker import arguments
from stoker.engine.options import OnCluster

__all__ = ["Workers"]

_RETRIES = 8


class Workers(OnCluster):
    """Keeps `count` of Ray's tasks running for a loader, which gives the batches and states that it would without.

    `options` are those of `ray.remote`, such as `num_cpus` or `resources`. Every node must be able to import Stoker,
    and to read the data at the same path.
    """

    def __init__(self, count: int, **options: Any) -> None:
        arguments.need("ray", "ray", "ray")
        if "num_returns" in options:
            raise ValueError("num_returns is Stoker's to set; leave it out")
        super().__init__(arguments.integer("the number of workers", count, 1), {"max_retries": _RETRIES, **options})
