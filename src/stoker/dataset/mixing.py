"""`mix`: datasets that take turns, in shares that count their rows or their items."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from stoker import arguments
from stoker.dataset.build import labelled_views
from stoker.dataset.dataset import Dataset, view_of
from stoker.dataset.from_datasets import explains_arguments
from stoker.engine.lengths import Lengths
from stoker.messages import listing
from stoker.order.schedule import Drawing
from stoker.views.axes import require_joinable_axes
from stoker.views.flow_mix import FlowMix
from stoker.views.mix import Mix
from stoker.views.named_mix import NamedMix
from stoker.views.resample import checked_weights
from stoker.views.view import View
from stoker.views.vocabularies import require_same_vocabularies

# A part whose rows are drawn afresh is measured over so many draws, or so many epochs if those are fewer.
_ENOUGH_DRAWS, _MOST_EPOCHS = 1 << 18, 256


@explains_arguments
def mix(
    datasets: Iterable[Any] | Mapping[str, Any],
    weights: Sequence[float] | Mapping[str, float],
    *,
    length: int | None = None,
    by: str | None = None,
) -> Dataset:
    """Draw `length` rows an epoch from the parts in exact proportion, by default as many as they have.

        web, code = stoker.open("web/*.parquet"), stoker.open("code/*.parquet")
        data = stoker.mix({"web": web, "code": code}, {"web": 0.7, "code": 0.3})

    Each part has its own shuffle, and starts a new pass whenever it runs out. They must have the same columns. With
    `by`, the weights count the items of that column, such as its tokens. If the parts and the weights are dicts with
    the same names, a loader's state also loads under other weights, and with parts added or removed.
    If a part has no length, the mix has none.
    """
    if by is not None:
        arguments.column_names("by", [by])
    names = _names(datasets, weights)
    if isinstance(datasets, Mapping) and isinstance(weights, Mapping):
        views, labels = [view_of(datasets[name]) for name in names], [f"part {name!r}" for name in names]
        weights = [_checked_weight(name, weights[name]) for name in names]
    else:
        views, labels = labelled_views("mix", datasets)
    shares = checked_weights(weights, len(views), "dataset").tolist()
    kept = [at for at, share in enumerate(shares) if share]
    # In a list, a part with the weight 0 still counts towards the length of an epoch.
    rows = sum(view.count for at, view in enumerate(views) if view.numbering.has_length and (shares[at] or not names))
    given = np.asarray(weights, np.float64)[kept].tolist()
    views, labels, shares = [views[at] for at in kept], [labels[at] for at in kept], [shares[at] for at in kept]
    names = names and [names[at] for at in kept]
    for view, label in zip(views, labels, strict=True):
        if view.numbering.has_length and not view.count:
            raise ValueError(f"{label} has no rows to fill its share of the mix; give it the weight 0")
    require_same_vocabularies(views, labels)
    require_joinable_axes(views, labels)
    if not all(view.numbering.has_length for view in views):
        if length is not None:
            raise ValueError("a part of this mix has no length, so the mix has none; leave length= out, or cache it")
        return Dataset(FlowMix(views, names or None, given, by))
    rows = rows if length is None else arguments.integer("length", length, 1)
    lengths = None if by is None else Lengths(by, 0, None)
    if lengths is not None:
        means = [_mean_length(lengths, view) for view in views]
        if 0 in means:
            raise ValueError(f"{labels[means.index(0)]} has no items in {by!r} to fill its share; give it the weight 0")
        shares = [share / mean for share, mean in zip(shares, means, strict=True)]
    mixed = NamedMix(views, names, shares, rows) if names else Mix(views, labels, shares, rows)
    mixed.by, mixed.given_weights, mixed.measured = by, given, lengths
    return Dataset(mixed)


def _names(datasets: Any, weights: Any) -> list[str]:
    """Return the parts' names in sorted order, so that the order of the dicts does not matter. A list has none."""
    if isinstance(datasets, Mapping) != isinstance(weights, Mapping):
        raise TypeError(
            "mix takes a list of datasets and a list of weights, or two dicts with the same names, as in "
            'mix({"web": web, "code": code}, {"web": 7, "code": 3})'
        )
    if not isinstance(datasets, Mapping):
        return []
    if odd := [name for name in (*datasets, *weights) if not isinstance(name, str)]:
        raise TypeError(f"the names of a mix's parts must be strings, not {odd[0]!r}")
    if datasets.keys() != weights.keys():
        raise ValueError(
            f"the parts are {listing(map(repr, datasets))}, and the weights are for {listing(map(repr, weights))}; "
            "give each part a weight, which may be 0"
        )
    if not datasets:
        raise ValueError("mix needs at least one dataset")
    return sorted(datasets)


def _checked_weight(name: str, weight: Any) -> float:
    if np.asarray(weight).dtype.kind not in "biuf" or np.ndim(weight):
        raise TypeError(f"the weight of part {name!r} must be a number, not {weight!r:.80}")
    if not 0 <= weight < np.inf:
        raise ValueError(f"the weight of part {name!r} is {weight}; weights must be finite and not negative")
    return float(weight)


def _mean_length(lengths: Lengths, part: View) -> float:
    epochs = min(-(-_ENOUGH_DRAWS // part.count), _MOST_EPOCHS) if part.varies else 1
    items = sum(int(lengths.of(part.in_epoch(Drawing(0, epoch))).sum(dtype=np.int64)) for epoch in range(epochs))
    return items / (epochs * part.count)
