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
    """Say whether JAX has been made distributed.

    Asking JAX for its processes would start it, and it cannot be made distributed after that.
    """
    module = sys.modules.get("jax.distributed")
    return sys.modules["jax"] if module is not None and module.is_initialized() else None


def _ray_train() -> Any:
    if (train := sys.modules.get("ray.train")) is not None and hasattr(train, "get_context"):
        with suppress(RuntimeError, DeprecationWarning):  # outside a training function, and in a Tune trial
            context = train.get_context()
            return context if isinstance(context.get_world_size(), int) else None
    return None


def framework_place() -> Place | None:
    """Return the place that a running framework gives this process. It does not change."""
    if distributed := torch_distributed():
        return Place(distributed.get_rank(), distributed.get_world_size())
    if jax := jax_distributed():
        return Place(jax.process_index(), jax.process_count())
    if context := _ray_train():
        return Place(context.get_world_rank(), context.get_world_size())
    return None


def find_place() -> Place:
    """Return this process's place as far as it is known now. A framework that starts later may give another."""
    names = _variables()
    return framework_place() or (Place(0, 1) if names is None else _from_environment(*names))


def doubt_about_tasks() -> str | None:
    """Say what is wrong if only Slurm or MPI shows several tasks, which may be a sweep of unrelated runs."""
    names = _variables()
    if names is None or names[0] == "RANK" or framework_place() or (place := find_place()).world_size == 1:
        return None
    return (
        f"{names[1]} shows {place.world_size} tasks, but not whether they share one training run. If they do, start "
        f"torch.distributed or jax.distributed before the loop, or pass rank={place.rank} and "
        f"world_size={place.world_size}; if each is a run of its own, pass world_size=1"
    )


def _variables() -> tuple[str, str] | None:
    """Return the names of the variables that hold the rank and the number of ranks."""
    # Lightning's own launcher sets no RANK. Until it starts the group, its processes must act like the first one did.
    if not os.environ.get("RANK") and all(map(os.environ.get, ("WORLD_SIZE", "LOCAL_RANK", "NODE_RANK"))):
        return None
    for rank, world_size, _ in VARIABLES:
        if os.environ.get(rank) or os.environ.get(world_size):
            return rank, world_size
    return ("SLURM_PROCID", _first_set("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")) if _is_slurm_task() else None


def _first_set(*names: str) -> str:
    return next(filter(os.environ.get, names), names[-1])


def _is_slurm_task() -> bool:
    """Say whether `srun` started this process.

    A batch script has its job's number of tasks in its environment too, though it runs alone.
    """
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
    """Return this host's number of tasks, from a list with a number for each node, such as "4(x2),3"."""
    node = os.environ.get("SLURM_NODEID", "")
    at = int(node) if node.isdecimal() else 0
    listed = os.environ.get(_first_set("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"), "")
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
        if (at := at - int(nodes or 1)) < 0:
            return str(tasks)
    return None
