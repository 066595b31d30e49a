"""What every way of handing batches over can do."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

from stoker.columns.arrays import Allocate
from stoker.columns.schema import Column


class Delivery:
    """Hands batches over as they are. All but `arrive` run in the workers."""

    # Whether `batch` gives something on its way, of which `arrive` makes the batch.
    travels = False

    def allocator(self, allocate: Allocate) -> Allocate:
        """Where batches had best be built."""
        return allocate

    def batch(self, batch: Any) -> Any:
        return batch

    def batches(self, columns: Mapping[str, Sequence[Column]]) -> list[Any]:
        """Several batches, from columns whose arrays are Stoker's own and alike."""
        return list(map(self.batch, as_dicts(columns)))

    def arrive(self, sent: Any) -> Any:
        return sent

    def close(self) -> None:
        """Lets go of what it holds for batches that are on their way."""


def as_dicts(columns: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    """No Python runs for each batch."""
    return list(map(dict, map(zip, repeat(columns), zip(*columns.values(), strict=True))))
