"""What is refused before the first step, on every rank alike, so that none is left waiting."""

from dataclasses import replace
from typing import Any, NoReturn

from stoker.dataset.dataset import view_of
from stoker.engine.flows.planner import FlowPlanner
from stoker.loader.loader import Loader
from stoker.messages import name_of
from stoker.support.launchers import jax_distributed, torch_distributed
from stoker.views.stream import stream_in


def checked_loader(name: str, loader: Any) -> Loader:
    if not isinstance(loader, Loader):
        raise TypeError(
            f"{name} must be a stoker.Loader, not a {name_of(loader)}; give the loader itself, "
            "as the trainer would shard a DataLoader around it a second time"
        )
    return loader


def refuse_indexing() -> NoReturn:
    raise TypeError(
        "these are batches, and already this rank's share, so a DataLoader around them would batch and shard them a "
        "second time; loop over them as they are"
    )


def length_of(loader: Loader) -> int | None:
    """Return the number of batches in an epoch, or None if only reading can tell."""
    return len(loader) if view_of(loader.dataset).numbering.has_length else None


def is_flow(loader: Loader) -> bool:
    """Return whether its rows are made on the fly, so that each rank has its own state and its own end."""
    return isinstance(loader._pipeline.planner, FlowPlanner)


def torch_ranks() -> tuple[int, int]:
    module = torch_distributed()
    return (module.get_rank(), module.get_world_size()) if module else (0, 1)


def set_ranks(loader: Loader, rank: int, world_size: int) -> None:
    """Make a loader that was given no ranks the share of this data-parallel rank.

    It is changed in place, as the program goes on using it for `len`, `set_epoch` and its state.
    """
    if loader._options.ranks is None and (loader.rank, loader.world_size) != (rank, world_size):
        if is_flow(loader) and loader._cursor.strands is not None:
            raise ValueError(
                f"the loader has a place as rank {loader.rank} of {loader.world_size}, and the trainer's data-parallel "
                f"rank is {rank} of {world_size}; give it that rank= and world_size= before it loads a state"
            )
        loader.close()
        loader._options = replace(loader._options, ranks=(rank, world_size))
        loader._open()


def check_share(loader: Loader, rank: int, world_size: int) -> None:
    """Raise unless every process's loader is the share that the trainer takes it for. Every process must call it."""
    stream = None if is_flow(loader) else stream_in(view_of(loader.dataset))
    problem = None
    if (loader.rank, loader.world_size) != (rank, world_size):
        problem = (
            f"the loader is rank {loader.rank} of {loader.world_size} and the trainer's data-parallel rank is {rank} "
            f"of {world_size}, so rows would be lost or repeated; "
            "leave out the loader's rank=, world_size= and group="
        )
    elif world_size > 1 and stream is not None and stream.sharded:
        problem = (
            f"the stream {stream} splits itself, so ranks would take unequal steps and each would have its own state, "
            "of which a trainer saves one; give the loader the whole stream with sharded=False, "
            "or use Loader.together() in your own loop"
        )
    problems = [problem] * torch_ranks()[1]
    if len(problems) > 1:
        torch_distributed().all_gather_object(problems, problem)
    if problem := next(filter(None, problems), None):
        raise ValueError(problem)
    if torch_distributed() or jax_distributed():
        loader.check_ranks()
