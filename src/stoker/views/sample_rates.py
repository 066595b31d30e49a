"""Checking that datasets whose audio is decoded apart agree in their sample rates."""

from collections.abc import Iterator, Mapping, Sequence

from stoker.errors import DataError
from stoker.views.audio import DecodedAudio
from stoker.views.columns import Rename
from stoker.views.view import View


def require_one_rate(parts: Sequence[View], labels: Sequence[str]) -> None:
    """Raise if a column would join two rates, unless the user chose each. It opens a file of each other `Decode`."""
    by_column: dict[str, dict[DecodedAudio, str]] = {}
    for part, label in zip(parts, labels, strict=True):
        for name, view in _decodings(part):
            by_column.setdefault(name, {}).setdefault(view, label)
    for name, views in by_column.items():
        if len(set(views.values())) > 1 and any(view.given_rate is None for view in views):
            _compare(name, views)


def _compare(name: str, views: Mapping[DecodedAudio, str]) -> None:
    labels: dict[int, str] = {}
    for view, label in views.items():
        if (rate := view.given_rate or view.probed_rate()) is None:
            raise ValueError(
                f"the sample rate of column {name!r} in {label} cannot be compared with the others', as its first "
                "files cannot be read yet; give each Decode the same one, as in rate=16000"
            )
        labels.setdefault(rate, label)
    if len(labels) > 1:
        low, high = min(labels), max(labels)
        raise DataError(
            f"column {name!r} has a sample rate of {low:,} Hz in {labels[low]}, and of {high:,} Hz in {labels[high]}; "
            f"give each Decode the same one, as in rate={high}"
        )


def _decodings(root: View) -> Iterator[tuple[str, DecodedAudio]]:
    """Yield each `Decode` in a tree, with the name that its column has at the top."""
    waiting: list[tuple[View, Mapping[str, str]]] = [(root, {})]
    while waiting:
        view, names = waiting.pop()
        if isinstance(view, DecodedAudio):
            yield names.get(view.column, view.column), view
        elif isinstance(view, Rename):
            names = {**names, **{old: names.get(new, new) for old, new in view.recipe.items()}}
        waiting += [(child, names) for child in view.children]
