"""What the codes in a dataset's columns stand for."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from stoker.columns.arrays import spread_rows
from stoker.columns.batch import contents
from stoker.errors import DataError
from stoker.messages import listing
from stoker.views.request import Context, Request, Turns
from stoker.views.user_code import Transform
from stoker.views.view import View, Vocabularies

_PROBED_ROWS = 8


def vocabularies(view: View, probe: bool = False) -> Vocabularies:
    """Return the codes of each column that has some.

    A map is taken to leave codes alone. With `probe` it is run on a few rows, to see whether it does.
    """
    inherited = {name: codes for child in view.children for name, codes in vocabularies(child, probe).items()}
    if probe and inherited and isinstance(view, Transform):
        changed = _changed_by(view)
        inherited = {name: codes for name, codes in inherited.items() if name not in changed}
    return view.vocabularies(inherited)


def values_of(codes: Mapping[Any, int]) -> list[Any] | dict[Any, int]:
    """Return the codes in the form that `encode` takes: a list if they are positions."""
    return list(codes) if list(codes.values()) == list(range(len(codes))) else dict(codes)


def require_same_vocabularies(views: Sequence[View], labels: Sequence[str]) -> None:
    if _conflict(views, labels, probe=False) and (problem := _conflict(views, labels, probe=True)):
        raise DataError(
            f"{problem}, so one code would mean two things; give each part the same values= in encode, or encode "
            "after joining them. For folders of images, open each with the same classes="
        )


def _conflict(views: Sequence[View], labels: Sequence[str], probe: bool) -> str | None:
    first: dict[str, tuple[str, Mapping[Any, int]]] = {}
    for view, label in zip(views, labels, strict=True):
        for name, codes in vocabularies(view, probe).items() if view.count else ():
            first_label, first_codes = first.setdefault(name, (label, codes))
            if codes is not first_codes and codes != first_codes:
                return (
                    f"column {name!r} stands for {listing(map(repr, first_codes))} in {first_label} "
                    f"and for {listing(map(repr, codes))} in {label}"
                )
    return None


def _changed_by(view: Transform) -> set[str]:
    """Return the columns that a map drops, or gives other values."""
    with suppress(Exception):  # a row that cannot be read shows nothing, and fails again in its turn
        rows = spread_rows(view.count, _PROBED_ROWS)
        before, after = (one.read(Request.of(rows, Context(turns=Turns()))) for one in (view.child, view))
        return {name for name in before if name not in after or _values(before[name]) != _values(after[name])}
    return set()


def _values(column: Any) -> list[Any]:
    return list(column.tolist() if isinstance(column, np.ndarray) else contents(column))
