"""What the program that started this process says of its place among others."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

# Each launcher's variables for the rank, the ranks, and the ranks on this machine.
# Inner launchers first: torchrun may be started by mpirun, and that inside a Slurm job.
VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
)
# Slurm numbers its own steps, such as the shell that salloc opens, from here up.
_SLURMS_OWN_STEPS = 0xFFFFFFF0


class Place(NamedTuple):
    rank: int
    world_size: int


def torch_distributed() -> Any:
    module = sys.modules.get("torch.distributed")
    return module if module is not None and module.is_available() and module.is_initialized() else None


def jax_distributed() -> Any:
    """Asking JAX for its processes would start it, and it cannot be made distributed after that."""
    module = sys.modules.get("jax.distributed")
    return sys.modules["jax"] if module is not None and module.is_initialized() else None


def _ray_train() -> Any:
    if (train := sys.modules.get("ray.train")) is not None and hasattr(train, "get_context"):
        with suppress(RuntimeError):  # outside a training function
            context = train.get_context()
            return context if isinstance(context.get_world_size(), int) else None
    return None


def find_place() -> Place:
    if distributed := torch_distributed():
        return Place(distributed.get_rank(), distributed.get_world_size())
    if jax := jax_distributed():
        return Place(jax.process_index(), jax.process_count())
    if context := _ray_train():
        return Place(context.get_world_rank(), context.get_world_size())
    for rank, world_size, _ in VARIABLES:
        if os.environ.get(rank) or os.environ.get(world_size):
            return _from_environment(rank, world_size)
    if _is_slurm_task():
        return _from_environment("SLURM_PROCID", _first_set("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"))
    return Place(0, 1)


def _first_set(*names: str) -> str:
    return next(filter(os.environ.get, names), names[-1])


def _is_slurm_task() -> bool:
    """A batch script has its job's number of tasks in its environment too, though it runs alone."""
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID") or ""
    if step:
        return step.isdecimal() and int(step) < _SLURMS_OWN_STEPS
    task = os.environ.get("SLURM_PROCID")
    return bool(task) and (task != "0" or not os.environ.get("SLURM_JOB_ID"))


def _from_environment(rank_name: str, size_name: str) -> Place:
    rank, size = os.environ.get(rank_name) or None, os.environ.get(size_name) or None
    with suppress(ValueError):
        place = Place(int(rank or (0 if size == "1" else "")), int(size or ""))
        if 0 <= place.rank < place.world_size:
            return place
    raise ValueError(
        f"the environment has {rank_name}={rank} and {size_name}={size}; set both, with {rank_name} below "
        f"{size_name}, or pass rank= and world_size="
    )


def ranks_on_host() -> int:
    finders: list[Callable[[], Any]] = [
        lambda: next(filter(None, (os.environ.get(local) for *_, local in VARIABLES)), None),
        lambda: (context := _ray_train()) and context.get_local_world_size(),
        lambda: _is_slurm_task() and _slurm_tasks_here(),
    ]
    found = str(next(filter(None, (find() for find in finders)), 1))
    return max(int(found), 1) if found.isdecimal() else 1


def _slurm_tasks_here() -> str | None:
    """From a list with a number for each node, such as "4(x2),3"."""
    node = os.environ.get("SLURM_NODEID", "")
    at = int(node) if node.isdecimal() else 0
    listed = os.environ.get(_first_set("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"), "")
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
        if (at := at - int(nodes or 1)) < 0:
            return str(tasks)
    return None
