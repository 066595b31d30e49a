"""The loader's arguments in one trial, and the changes that are worth a trial of their own."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from stoker.collate.grouping import ByLength, Packed
from stoker.collate.pad import Pad
from stoker.dataset.dataset import Dataset, view_of
from stoker.engine.options import Processes
from stoker.loader.loader import Loader
from stoker.messages import name_of
from stoker.order.schedule import Order
from stoker.order.shuffle import USUAL_MEMORY, Shuffle
from stoker.runner.cpus import usable_cpus
from stoker.runner.pace import Prefetch
from stoker.views.layout import choose_order, leaves
from stoker.views.stream import stream_in
from stoker.views.user_code import Transform, UserObject

# Reads that wait, on a disk or a network, need more threads than there are cores.
_DEEP, _MOST_THREADS = 4, 32
_MORE = 4
WASTEFUL = 1.5


@dataclass(frozen=True)
class Settings:
    batch_size: int | ByLength | Packed
    shuffle: Shuffle | None = None
    workers: int | Processes | None = None
    prefetch: int | str = "256MiB"
    output: str = "numpy"
    device: str | None = None
    skip_errors: int = 0
    world_size: int = 1
    collate_fn: Callable[[Any], Any] | None = field(default=None, hash=False)

    @property
    def has_user_collate(self) -> bool:
        return self.collate_fn is not None and type(self.collate_fn) is not Pad

    def batching_as(self, loader: Loader, batch_size: int | None) -> "Settings":
        """Return these settings with a loader's `collate_fn`, and with its `batch_size` unless another is given."""
        collator, pad = loader._options.collator, Pad()
        collate_fn = collator.function
        if collator.padding and collator.padding != pad._padding:  # a loader keeps only the arguments of a Pad
            pad._padding, collate_fn = collator.padding, pad
        return replace(self, batch_size=batch_size or loader.batch_size, collate_fn=collate_fn)

    def loader(self, dataset: Dataset, seed: int) -> Loader:
        """Return an endless loader for the first rank."""
        given: dict[str, Any] = vars(self) | {"shuffle": self.shuffle or False}
        return Loader(dataset, **given, seed=seed, epochs=None, rank=0)

    def order(self, dataset: Dataset) -> Order:
        return choose_order(view_of(dataset), self.shuffle)

    def written(self, beside: "Settings | None" = None) -> str:
        """Return the arguments of `Loader` that differ from other settings, or else from the defaults."""
        beside = beside or Settings(0)
        changed = (one.name for one in fields(self) if getattr(self, one.name) != getattr(beside, one.name))
        return ", ".join(f"{name}={_written(getattr(self, name))}" for name in changed)


def _written(value: object) -> str:
    if isinstance(value, Shuffle):
        parts = [] if value.memory is None else [f'memory="{_size(value.memory)}"']
        parts += [f'mode="{value.mode}"'] * (value.mode is not None)
        return f"Shuffle({', '.join(parts)})" if parts else "True"
    if isinstance(value, Processes):
        return f"Processes({value.count})"
    if type(value) is not Pad and callable(value):
        return name_of(value)
    return f'"{value}"' if isinstance(value, str) else str(value)


def _size(size: int) -> str:
    units = ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10), ("B", 1)
    return next(f"{size // scale}{unit}" for unit, scale in units if not size % scale)


def has_reader(dataset: Dataset) -> bool:
    return any(isinstance(node, UserObject) for node in view_of(dataset).walk())


def has_user_maps(dataset: Dataset) -> bool:
    """Say whether it calls a function of the user's. A step of Stoker's own is its own recipe."""
    return any(isinstance(node, Transform) and node.recipe is not node.function for node in view_of(dataset).walk())


def has_user_code(dataset: Dataset) -> bool:
    return has_reader(dataset) or has_user_maps(dataset)


def functions_of(dataset: Dataset) -> list[str]:
    """Name a dataset's maps and filters, in the order in which they run."""
    views = reversed(list(view_of(dataset).walk()))
    return list(dict.fromkeys(str(view) for view in views if isinstance(view, Transform)))


def rows_of(dataset: Dataset) -> int | None:
    """Return the rows of an epoch, unless only reading can tell."""
    return len(dataset) if view_of(dataset).numbering.has_length else None


def same_batches(dataset: Dataset, given: Settings, stepping: bool) -> list[Settings]:
    """Return changes that leave every batch as it was, with the cheapest first."""
    cpus = usable_cpus()
    few, many = max(cpus, 2), min(_DEEP * max(cpus, 2), _MOST_THREADS)
    workers: list[int | Processes | None]
    if has_user_code(dataset) or given.has_user_collate:
        workers = [None, few, many, Processes(few)]
    else:
        # Never 0, which wins only where there is no step for the work to overlap.
        workers = [*[None] * (given.workers != cpus), *[1] * (cpus > 1), many]
    changes = [replace(given, workers=choice) for choice in dict.fromkeys(workers) if choice != given.workers]
    prefetch = Prefetch.of(given.prefetch)
    if (stepping or isinstance(given.prefetch, int)) and not (has_reader(dataset) and not given.workers):
        more = _MORE * given.prefetch if isinstance(given.prefetch, int) else _size(2 * prefetch.size)
        changes.append(replace(given, prefetch=more))
    return changes


def other_batches(dataset: Dataset, best: Settings, stepping: bool, decode_ratio: float) -> list[Settings]:
    """Return changes that the model would see."""
    changes, order, sources = [], best.order(dataset), leaves(view_of(dataset))
    if best.shuffle is not None and not order.fits and stream_in(view_of(dataset)) is None:
        if order.mode == "full" and (
            best.shuffle.mode or view_of(dataset).blocks.total > (best.shuffle.memory or USUAL_MEMORY)
        ):
            # A reader's blocks are its files, so files of one sample gain nothing.
            if not has_reader(dataset) or view_of(dataset).count > sum(len(leaf.source.files) for leaf in sources):
                changes.append(replace(best, shuffle=Shuffle(best.shuffle.memory, mode="blocks")))
        elif order.mode == "blocks" and decode_ratio > WASTEFUL:
            changes.append(replace(best, shuffle=Shuffle(_MORE * order.memory, mode=best.shuffle.mode)))
    # A larger batch would have a longer step, by how much only the model knows.
    rows = best.batch_size
    if not stepping and isinstance(rows, int) and _MORE * rows * best.world_size <= (rows_of(dataset) or math.inf):
        changes.append(replace(best, batch_size=_MORE * rows))
    return changes
