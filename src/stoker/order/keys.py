"""Keyed randomness."""

from hashlib import blake2b
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from stoker import _kernels

Indices: TypeAlias = NDArray[np.int64]


def key(*parts: int | str) -> int:
    """Return 64 bits that are unrelated for any two lists of parts."""
    text = "\0".join(map(str, parts)).encode(errors="surrogatepass")
    return int.from_bytes(blake2b(text, digest_size=8).digest(), "little")


def digest(*arrays: NDArray[np.integer]) -> int:
    summary = blake2b(digest_size=8)
    for array in arrays:
        for start in range(0, len(array), 1 << 20):
            summary.update(array[start : start + (1 << 20)].astype("<i8").tobytes())
    return int.from_bytes(summary.digest(), "little")


def permuted(start: int, stop: int, count: int, permutation: int) -> Indices:
    """Return positions `start` to `stop` of the permutation of `count` that a key names."""
    positions = np.arange(start, stop, dtype=np.int64)
    _kernels.permute(positions, count, permutation)
    return positions
