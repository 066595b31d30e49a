"""Loaders with other options than they were built with."""

from dataclasses import replace
from typing import Any

from stoker.loader.loader import Loader


def _state_with(loader: Loader, changes: dict[str, Any]) -> dict[str, Any]:
    return loader.__getstate__() | {"_options": replace(loader._options, **changes), "_group": loader._group}


def copy_with(loader: Loader, **changes: Any) -> Loader:
    """Return a loader that is at the same place, and has these options changed."""
    other = object.__new__(type(loader))
    other.__setstate__(_state_with(loader, changes))
    return other


def set_ranks(loader: Loader, rank: int, world_size: int) -> None:
    """Make a loader that was given no ranks the share of this data-parallel rank."""
    if loader._options.ranks is None and (loader.rank, loader.world_size) != (rank, world_size):
        state = _state_with(loader, {"ranks": (rank, world_size)})
        loader.close()
        loader.__setstate__(state)
