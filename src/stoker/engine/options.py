"""A loader's checked arguments, and what follows from them."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeAlias

from stoker import arguments
from stoker.collate.collator import LoaderCollator
from stoker.collate.grouping import ByLength
from stoker.engine.builder import BatchBuilder
from stoker.order.schedule import Order
from stoker.order.shuffle import Shuffle
from stoker.order.state import VERSION
from stoker.runner.pace import Prefetch
from stoker.support.lazy import cached_property
from stoker.views.flow_mix import mix_in, parts_of
from stoker.views.flows import base_of
from stoker.views.layout import choose_order, leaves, order_of_parts
from stoker.views.leaf import Leaf

if TYPE_CHECKING:
    from stoker.collate.fitting import Fitting


@dataclass(frozen=True)
class Processes:
    """Worker processes, for Python code that holds the GIL. They last until the loader is closed.

        data = stoker.open("train/*.parquet").map_rows(lambda row: {"words": len(row["text"].split())})
        with stoker.Loader(data, 256, workers=stoker.Processes(2)) as loader:
            for batch in loader:
                words = batch["words"]

    The batches are the same as with threads.
    """

    count: int

    def __post_init__(self) -> None:
        arguments.integer("the number of processes", self.count, 1)


@dataclass(frozen=True)
class OnCluster:
    """What `stoker.ray.Workers` says."""

    count: int
    task_options: dict[str, Any]


Workers: TypeAlias = int | Processes | OnCluster | None


@dataclass(frozen=True)
class Options:
    builder: BatchBuilder
    prefetch: Prefetch
    shuffle: Shuffle | None = None
    seed: int = 0
    drop_last: bool = False
    workers: Workers = None
    ranks: tuple[int, int] | None = None
    timeout: float | None = None
    skip_errors: int = 0
    output: str = "numpy"
    device: Any = None
    # A scan makes one pass, and calls the user's functions in the rows' order.
    is_scan: bool = False
    # The version of the states that it saves, whose orders it follows.
    state_version: int = VERSION

    @property
    def collator(self) -> LoaderCollator:
        """The collator of a loader's options."""
        collator = self.builder.collator
        assert isinstance(collator, LoaderCollator)
        return collator

    @property
    def fitting(self) -> "Fitting | None":
        return None if self.is_scan else self.collator.fitting

    @property
    def is_confined(self) -> bool:
        """Whether all work stays in one thread, as the user's object must unless they say that it is thread-safe."""
        return self.workers == 0 or (self.workers is None and self.builder.has_object)

    @property
    def processes(self) -> int:
        """There are none unless there is code of the user's for them to run."""
        wanted = self.workers.count if isinstance(self.workers, Processes) else 0
        return wanted if wanted and self.builder.user_stages else 0

    @property
    def threads(self) -> int | None:
        """Two wait on each process, so that it has its next job as it ends one."""
        return self.workers.count + self.processes if isinstance(self.workers, Processes | OnCluster) else self.workers

    @cached_property
    def order(self) -> Order:
        """The order of the rows, or of those that a flow is made from."""
        root = self.builder.root
        if mix_in(root) is None:
            return choose_order(base_of(root), self.shuffle)
        parts = parts_of(root)
        return order_of_parts(
            root.count, [base_of(part.view) for part in parts], [part.weight for part in parts], self.shuffle
        )

    @cached_property
    def leaves(self) -> list[Leaf]:
        """One leaf for each source."""
        return list({id(leaf.source): leaf for leaf in leaves(self.builder.root)}.values())

    def require_equal_shapes(self) -> None:
        """Raise if the ranks' batches are parts of one array, and their numbers of rows could differ."""
        builder = self.builder
        if not builder.delivery.is_global or (self.collator.padding is not None and self.collator.padding.fill_batch):
            return
        if isinstance(self.collator.batch_size, ByLength):
            cause, fix = "ByLength", "give it only max_rows, with Pad(length=..., fill_batch=True), or use Packed"
        elif self.skip_errors:
            cause, fix = "skip_errors", "pass collate_fn=Pad(fill_batch=True)"
        elif not self.drop_last and not self._has_only_full_steps():
            cause, fix = "an epoch's last step", "pass drop_last=True or collate_fn=Pad(fill_batch=True)"
        else:
            return
        raise ValueError(f"{cause} could give the processes that share a JAX array different numbers of rows; {fix}")

    def _has_only_full_steps(self) -> bool:
        builder = self.builder
        assert self.ranks is not None
        countable = self.collator.fitting is None and builder.root.numbering.has_length
        return countable and builder.root.count % (self.collator.positions * self.ranks[1]) == 0

    def advice(self) -> dict[str, str]:
        """Return the setting that would speed up each stage."""
        serial = "If it is thread-safe and releases the GIL, workers=4 or more runs it in parallel."
        threads = "Remove workers=0 to do it in the background." if self.workers == 0 else "More workers may help."
        mine = self.workers is None
        builder = self.builder
        if builder.has_object:
            read = f"Return whole batches, with Dataset(obj, batched=True). {serial if mine else threads}"
        else:
            read = f"Select fewer columns, or use faster storage. {threads}"
        return {
            "read": read,
            "transform": f"Prefer map to map_rows. {serial if mine else threads}"
            if "transform" in builder.user_stages
            else threads,
            "collate": f"Pad is faster than a collate_fn. {serial if mine else threads}"
            if builder.collator.function
            else threads,
            "deliver": "A larger batch_size spreads the cost of each batch.",
        }

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__match_args__}


def checked_shuffle(shuffle: Any) -> Shuffle | None:
    if isinstance(shuffle, Shuffle):
        return shuffle
    if shuffle not in (True, False, None):
        raise TypeError(f"shuffle must be True, False or a Shuffle(...), not {shuffle!r}")
    return Shuffle() if shuffle else None


def checked_workers(workers: Any) -> Workers:
    return workers if isinstance(workers, Processes | OnCluster | None) else arguments.integer("workers", workers, 0)


def checked_timeout(timeout: Any) -> float | None:
    if timeout is None or timeout == math.inf:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, Real):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if not float(timeout) > 0:
        raise ValueError(f"timeout must be above 0, not {timeout}; to wait for ever pass None")
    return float(timeout)
