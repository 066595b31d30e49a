"""Which rank this process is."""

import os
import sys
from collections.abc import Callable
from typing import Any

from stoker import arguments


def given_ranks(rank: Any, world_size: Any) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if world_size is None or (rank is None and world_size != 1):
        raise ValueError(f"rank={rank} and world_size={world_size}: give both, or neither to have them found")
    rank = arguments.integer("rank", 0 if rank is None else rank, 0)
    if rank >= arguments.integer("world_size", world_size, 1):
        raise ValueError(f"rank={rank} is outside world_size={world_size}; ranks run from 0 to {world_size - 1}")
    return rank, int(world_size)


def _distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if module is not None and module.is_available() and module.is_initialized() else None


def agreement(world_size: int) -> Callable[[bool], bool]:
    """A function that every rank calls, and that says whether all have passed True."""
    if world_size == 1:
        return bool
    if (distributed := _distributed()) is None:
        raise RuntimeError("the ranks cannot ask each other; call init_process_group first, or pass agree=")

    def agree(mine: bool) -> bool:
        device = "cuda" if distributed.get_backend() == "nccl" else "cpu"
        flag = sys.modules["torch"].tensor([int(mine)], device=device)
        distributed.all_reduce(flag, distributed.ReduceOp.MIN)
        return bool(flag.item())

    return agree


def found_ranks() -> tuple[int, int]:
    if (distributed := _distributed()) is not None:
        return distributed.get_rank(), distributed.get_world_size()
    rank, world_size = os.environ.get("RANK") or None, os.environ.get("WORLD_SIZE") or None
    try:
        return given_ranks(rank and int(rank), world_size and int(world_size)) or (0, 1)
    except ValueError:
        raise ValueError(
            f"the environment has RANK={rank} and WORLD_SIZE={world_size}; set both, with RANK below "
            "WORLD_SIZE, or pass rank= and world_size="
        ) from None
