"""Which dtype holds a column's integers unchanged."""

from collections.abc import Collection
from typing import Any

import numpy as np

from stoker.columns.arrays import Indices

# Up to here a float64 holds every integer.
EXACT = 1 << 53


def integer_kinds(value: int) -> list[str]:
    kinds = ["int", "negative"] if value < 0 else ["int"]
    if abs(value) > EXACT:
        if value.bit_length() > 1023 or float(value) != value:
            kinds.append("inexact")
        if not -(1 << 63) <= value < 1 << 63:
            kinds.append("unsigned" if 0 < value < 1 << 64 else "huge")
    return kinds


def kinds_of_integers(values: Indices) -> list[str]:
    """Return what `integer_kinds` does, for a whole array of int64."""
    least, most = int(values.min()), int(values.max())
    kinds = ["int", "negative"] if least < 0 else ["int"]
    if max(-least, most) > EXACT:
        sizes = np.abs(values).view(np.uint64)
        if (sizes.astype(np.float64).astype(np.uint64) != sizes).any():
            kinds.append("inexact")
    return kinds


def integer_dtype(kinds: Collection[str]) -> np.dtype[Any] | None:
    if "huge" in kinds or ("unsigned" in kinds and "negative" in kinds):
        return None
    return np.dtype(np.uint64 if "unsigned" in kinds else np.int64)
