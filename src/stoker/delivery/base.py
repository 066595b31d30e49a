"""What every way of handing batches over can do."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import Any

from stoker.columns.arrays import Allocate
from stoker.columns.schema import Column
from stoker.support.launchers import Place


class Delivery:
    """Hands batches over as they are. All but `arrive` run in the workers."""

    # Whether `batch` gives something on its way, of which `arrive` makes the batch.
    travels = False
    # The rank that a sharding over several processes gives this one.
    place: Place | None = None
    # Whether it needs nothing that is known only when a loop begins.
    settled = True

    @property
    def is_cheap(self) -> bool:
        """Whether it copies nothing, so that it may as well run in the loop's own thread."""
        return type(self) is Delivery

    @property
    def is_global(self) -> bool:
        """Whether other ranks' batches join this one's in one array, and so must have its shape."""
        return self.place is not None and self.place.world_size > 1

    def settle(self) -> None:
        """Fix what depends on the loop's thread, before any worker starts."""

    def allocator(self, allocate: Allocate) -> Allocate:
        """Return where batches had best be built."""
        return allocate

    def batch(self, batch: Any) -> Any:
        return batch

    def arrays(self, batch: dict[str, Any]) -> Any:
        """Deliver a dict of nothing but NumPy arrays."""
        return self.batch(batch)

    def batches(self, columns: Mapping[str, Sequence[Column]]) -> Iterable[Any]:
        """Return several batches, from columns whose arrays are Stoker's own and alike."""
        return as_dicts(columns) if type(self) is Delivery else list(map(self.batch, as_dicts(columns)))

    def arrive(self, sent: Any) -> Any:
        return sent

    def close(self) -> None:
        """Let go of what it holds for batches that are on their way."""


def as_dicts(columns: Mapping[str, Iterable[Any]]) -> Iterator[dict[str, Any]]:
    """Return a dict for each batch as it is asked for. No Python runs for each."""
    return map(dict, map(zip, repeat(tuple(columns)), zip(*columns.values(), strict=True)))
