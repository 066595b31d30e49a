"""What the codes in a dataset's columns stand for."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from stoker.columns.arrays import spread_rows
from stoker.columns.batch import contents
from stoker.dataset.node import Node, Vocabularies
from stoker.dataset.request import Context, Request, Turns
from stoker.dataset.user_code import Transform
from stoker.errors import DataError
from stoker.messages import listing

_PROBED_ROWS = 8


def vocabularies(node: Node, probe: bool = False) -> Vocabularies:
    """Return the codes of each column that has some.

    A map is taken to leave codes alone. With `probe` it is run on a few rows, to see whether it does.
    """
    inherited = {name: codes for child in node.children for name, codes in vocabularies(child, probe).items()}
    if probe and inherited and isinstance(node, Transform):
        changed = _changed_by(node)
        inherited = {name: codes for name, codes in inherited.items() if name not in changed}
    return node.vocabularies(inherited)


def values_of(codes: Mapping[Any, int]) -> list[Any] | dict[Any, int]:
    """Return the codes in the form that `encode` takes: a list if they are positions."""
    return list(codes) if list(codes.values()) == list(range(len(codes))) else dict(codes)


def require_same_vocabularies(nodes: Sequence[Node], labels: Sequence[str]) -> None:
    if _conflict(nodes, labels, probe=False) and (problem := _conflict(nodes, labels, probe=True)):
        raise DataError(
            f"{problem}, so one code would mean two things; give each part the same values= in encode, or encode "
            "after joining them. For folders of images, open each with the same classes="
        )


def _conflict(nodes: Sequence[Node], labels: Sequence[str], probe: bool) -> str | None:
    first: dict[str, tuple[str, Mapping[Any, int]]] = {}
    for node, label in zip(nodes, labels, strict=True):
        for name, codes in vocabularies(node, probe).items() if node.count else ():
            first_label, first_codes = first.setdefault(name, (label, codes))
            if codes is not first_codes and codes != first_codes:
                return (
                    f"column {name!r} stands for {listing(map(repr, first_codes))} in {first_label} "
                    f"and for {listing(map(repr, codes))} in {label}"
                )
    return None


def _changed_by(node: Transform) -> set[str]:
    """Return the columns that a map drops, or gives other values."""
    with suppress(Exception):  # a row that cannot be read shows nothing, and fails again in its turn
        rows = spread_rows(node.count, _PROBED_ROWS)
        before, after = (one.read(Request.of(rows, Context(turns=Turns()))) for one in (node.child, node))
        return {name for name in before if name not in after or _values(before[name]) != _values(after[name])}
    return set()


def _values(column: Any) -> list[Any]:
    return list(column.tolist() if isinstance(column, np.ndarray) else contents(column))
