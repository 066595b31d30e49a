"""What is refused before the first step, on every rank alike, so that none is left waiting."""

import sys
from typing import Any, NoReturn

from stoker.arguments import counted, listing, name_of
from stoker.dataset.dataset import node_of
from stoker.dataset.stream import stream_in
from stoker.loader import Loader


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
    """None for a stream."""
    return None if stream_in(node_of(loader.dataset)) else len(loader)


def torch_ranks() -> tuple[int, int]:
    module = sys.modules.get("torch.distributed")
    if module is None or not (module.is_available() and module.is_initialized()):
        return 0, 1
    return module.get_rank(), module.get_world_size()


def check_share(loader: Loader, rank: int, world_size: int) -> None:
    """Raises unless every process's loader is the share that the trainer takes it for. Every process must call it."""
    stream = stream_in(node_of(loader.dataset))
    problem = None
    if (loader.rank, loader.world_size) != (rank, world_size):
        problem = (
            f"the loader is rank {loader.rank} of {loader.world_size} and the trainer's data-parallel rank is {rank} "
            f"of {world_size}, so rows would be lost or repeated; give the loader the trainer's rank= and world_size=, "
            "or under plain data parallelism neither"
        )
    elif world_size > 1 and stream is not None and stream.sharded:
        problem = (
            f"the stream {stream} splits itself, so ranks would take unequal steps and each would have its own state, "
            "of which a trainer saves one; give the loader the whole stream, or use Loader.together() in your own loop"
        )
    mine = problem, {"steps": length_of(loader), **loader.state_dict()}
    everyone = [mine] * torch_ranks()[1]
    if len(everyone) > 1:
        sys.modules["torch.distributed"].all_gather_object(everyone, mine)
    for problem, _ in everyone:
        if problem:
            raise ValueError(problem)
    first = everyone[0][1]
    for process, (_, facts) in enumerate(everyone):
        if differing := [name for name in first if facts.get(name) != first[name]]:
            raise ValueError(
                f"the loaders of processes 0 and {process} differ in {listing(differing)}; "
                f"build the same loader on all {counted(len(everyone), 'rank')}"
            )
