"""`mix`."""

from collections.abc import Iterable, Sequence
from typing import Any

from stoker import arguments
from stoker.dataset.build import _parts
from stoker.dataset.dataset import Dataset
from stoker.dataset.mix import Mix
from stoker.dataset.resample import checked_weights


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
