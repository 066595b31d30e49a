"""`mix`."""

from collections.abc import Iterable, Sequence
from typing import Any

from stoker import arguments
from stoker.dataset.build import _parts
from stoker.dataset.dataset import Dataset
from stoker.dataset.mix import Mix
from stoker.dataset.resample import checked_weights
from stoker.dataset.stream import BUFFER_ROWS, Stream


def mix(datasets: Iterable[Any], weights: Sequence[float], *, length: int | None = None) -> Dataset:
    """`length` rows an epoch, by default as many as the parts have, drawn from them in exact proportion.

    Each part has its own shuffle, and starts a new pass whenever it runs out. They must have the same columns.
    """
    nodes, labels = _parts("mix", datasets)
    shares = checked_weights(weights, len(nodes), "dataset").tolist()
    kept = [at for at, share in enumerate(shares) if share]
    if empty := [at for at in kept if not nodes[at].count]:
        raise ValueError(f"{labels[empty[0]]} has no rows to fill its share of the mix; give it the weight 0")
    length = sum(node.count for node in nodes) if length is None else arguments.integer("length", length, 1)
    return Dataset(Mix([nodes[at] for at in kept], [labels[at] for at in kept], [shares[at] for at in kept], length))


def from_iterable(factory: Any, *, buffer: int = BUFFER_ROWS, sharded: bool = False) -> Dataset:
    """A stream of rows. `factory()` gives them afresh for each epoch, and is the same on every rank.

    With `sharded`, `factory(index, count)` gives one share of them, for one rank or one of its processes. A loader
    that shuffles does so `buffer` rows at a time.
    """
    return Dataset(Stream(factory, arguments.integer("buffer", buffer, 1), bool(sharded)))
