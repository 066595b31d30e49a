"""Which share of a global batch a JAX process loads."""

from typing import Any

from stoker.support.launchers import Place


def place_in(sharding: Any, process: int) -> Place:
    """Return the rank of a process. Those whose devices hold the same rows are one rank, and get the same batches."""
    count = len(sharding.device_set)
    axes = max(len(getattr(sharding, "spec", ())), 1)
    rows: dict[int, set[int]] = {}
    for device, index in sharding.devices_indices_map((count,) * axes).items():
        rows.setdefault(device.process_index, set()).update(range(count)[index[0]])
    shares = sorted({tuple(sorted(own)) for own in rows.values()})
    if process not in rows or any(len(share) * len(shares) != count for share in shares):
        raise ValueError(
            "the sharding does not give each process an equal share of a batch's rows, the same as another's or apart "
            "from it; order the mesh so that each process's devices lie together along the batch axis"
        )
    return Place(shares.index(tuple(sorted(rows[process]))), len(shares))
