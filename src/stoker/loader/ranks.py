"""Which rank a loader is, and the little that ranks ever ask each other."""

import sys
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeAlias

import numpy as np

from stoker import arguments, messages
from stoker.errors import StateError
from stoker.order.keys import key
from stoker.order.shuffle import MOST_LANES
from stoker.support.launchers import Place, jax_distributed, torch_distributed

# Every rank calls it with as many numbers below 2^31, and gets those of all.
Gather: TypeAlias = Callable[[list[int]], Sequence[Sequence[int]]]

_TOPICS = {
    "rows": "the number of rows",
    "files": "the number of files",
    "data": "the data",
    "loop": "the epoch that the loop began in",
    "cuts": "the lanes",
}


def given_ranks(rank: Any, world_size: Any, group: Any = None) -> tuple[int, int] | None:
    if group is not None:
        if rank is not None or world_size is not None:
            raise ValueError("group= says which rank this is, so leave rank= and world_size= out")
        if group.rank() < 0:
            raise ValueError("this process is not in group=; give each the data-parallel group that it is in")
        return group.rank(), group.size()
    if rank is None and world_size is None:
        return None
    if world_size is None or (rank is None and world_size != 1):
        raise ValueError(f"rank={rank} and world_size={world_size}: give both, or neither to have them found")
    rank = arguments.integer("rank", 0 if rank is None else rank, 0)
    if rank >= arguments.integer("world_size", world_size, 1):
        raise ValueError(f"rank={rank} is outside world_size={world_size}; ranks run from 0 to {world_size - 1}")
    if world_size > MOST_LANES:
        raise ValueError(f"world_size must be at most {MOST_LANES:,}, not {world_size:,}; give the number of ranks")
    return rank, int(world_size)


def agreed_ranks(given: tuple[int, int] | None, of_sharding: Place | None) -> tuple[int, int] | None:
    if given is not None and of_sharding is not None and given != of_sharding:
        raise ValueError(
            f"the sharding makes this process rank {of_sharding.rank} of {of_sharding.world_size}, not {given[0]} of "
            f"{given[1]}; leave out rank=, world_size= and group="
        )
    return given or of_sharding


def checked_group(group: Any) -> Any:
    """Return a process group, from one or from a `DeviceMesh` of one dimension."""
    if hasattr(group, "get_group"):
        if group.ndim != 1:
            raise ValueError('group= is a mesh of several dimensions; give the data-parallel one, as in mesh["dp"]')
        return group.get_group()
    if group is not None and not (hasattr(group, "rank") and hasattr(group, "size")):
        raise TypeError(f"group must be a process group that this process is in, or a DeviceMesh, not {group!r:.80}")
    return group


def gatherer(group: Any, timeout: float | None = None) -> Gather:
    """Return a function that gathers a value from every rank, through the framework that joins them."""
    if jax_distributed() and not torch_distributed():
        from jax.experimental.multihost_utils import process_allgather

        return lambda numbers: list(process_allgather(np.array(numbers, np.int32)).tolist())
    if not (distributed := torch_distributed()):
        raise RuntimeError("the ranks cannot ask each other; start torch.distributed or jax.distributed first")

    def gather(numbers: list[int]) -> list[list[int]]:
        # As in "cuda:nccl", which is also all that a group gets on a machine with GPUs if no backend is named.
        devices = [pair.partition(":")[0] for pair in distributed.get_backend_config(group).split(",")]
        own = sys.modules["torch"].tensor(numbers, device="cpu" if "cpu" in devices else devices[0])
        every = [own.clone() for _ in range(distributed.get_world_size(group))]
        work = distributed.all_gather(every, own, group, async_op=True)
        try:
            work.wait(*([] if timeout is None else [timedelta(seconds=timeout)]))
        except RuntimeError as error:
            error.add_note("while the loader's ranks were asking each other; every rank must make the same call")
            raise
        return [part.tolist() for part in every]

    return gather


def require_agreement(rank: int, facts: Mapping[str, Any], world_size: int, gather: Gather) -> None:
    """Raise the same error on every rank."""
    facts = {**facts, "world_size": world_size}
    ranks, *columns = zip(*gather([rank, *(key(repr(fact)) >> 33 for fact in facts.values())]), strict=True)
    for (name, own), column in zip(facts.items(), columns, strict=True):
        usual = max(column, key=column.count)
        if odd := sorted({other for other, digest in zip(ranks, column, strict=True) if digest != usual}):
            raise StateError(
                f"the ranks disagree on {_TOPICS.get(name, name)}: rank {messages.listing(odd)} differs from the "
                f"rest, and this rank, {rank}, has {own!r:.80}; build the same loader over the same data on each"
            )
    if missing := sorted(set(range(world_size)) - set(ranks)):
        raise StateError(f"no process is rank {messages.listing(missing)} of {world_size}; give each its own rank=")
