"""Undoing the common filters on a chunk's raw bytes. The long steps hold neither the GIL nor h5py's lock."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from stoker.columns.arrays import Array
from stoker.sources.hdf5.library import extra, h5py

_DEFLATE, _SHUFFLE, _FLETCHER32 = 1, 2, 3
_CHECKSUM_BYTES = 4
_MODULUS = 65535
# Items wider than this are unshuffled faster by one transposed copy than by a pass for each of their bytes.
_MOST_PASSES = 16


class Filter(NamedTuple):
    code: int
    options: tuple[int, ...]


class Damaged(Exception):
    """Says what is wrong with a chunk."""


def can_undo(filters: Sequence[Filter]) -> bool:
    codes = [step.code for step in filters]
    sized = all(step.options and step.options[0] for step in filters if step.code == _SHUFFLE)
    return sized and set(codes) <= _UNDO.keys() and len(set(codes)) == len(codes)


def unavailable(filters: Sequence[Filter]) -> list[int]:
    """Return the filters that HDF5 cannot run, even once the plugins are loaded."""
    codes = [step.code for step in filters if not h5py.h5z.filter_avail(step.code)]
    if codes:
        extra("hdf5plugin")
    return [code for code in codes if not h5py.h5z.filter_avail(code)]


def undo(data: Array, filters: Sequence[Filter], skipped: int, size: int) -> Array:
    """Return the `size` bytes of a chunk. Bit i of `skipped` says that filter i was not applied to it."""
    for number in range(len(filters) - 1, -1, -1):
        if not skipped >> number & 1:
            data = _UNDO[filters[number].code](data, filters[number], size)
    if len(data) != size:
        raise Damaged(f"the chunk holds {len(data):,} bytes, not {size:,}")
    return data


def _inflate(data: Array, _: Filter, size: int) -> Array:
    deflate = extra("deflate")
    try:
        return np.frombuffer(deflate.zlib_decompress(data, size + _CHECKSUM_BYTES), np.uint8)
    except deflate.DeflateError:
        raise Damaged("its gzip data does not decompress") from None


def _unshuffle(data: Array, step: Filter, _: int) -> Array:
    width = step.options[0]
    whole = len(data) - len(data) % width
    out = np.empty_like(data)
    planes, items = data[:whole].reshape(width, -1), out[:whole].reshape(-1, width)
    if width > _MOST_PASSES:
        items[...] = planes.T
    else:
        for byte, plane in enumerate(planes):
            items[:, byte] = plane
    out[whole:] = data[whole:]
    return out


def _verify(data: Array, _: Filter, __: int) -> Array:
    body, stored = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:].tobytes()
    if len(body):
        sums = _fletcher32(body)
        # HDF5 before 1.6.3 wrote the halves in the other byte order.
        for order in ("<u2", ">u2"):
            if (np.frombuffer(stored, order) % _MODULUS).tolist() == sums:
                return body
    raise Damaged("its checksum does not match")


def _fletcher32(data: Array) -> list[int]:
    """Return the sum of the big-endian words, and the sum of their running sums, modulo 65,535.

    The second weighs each word by its distance from the end. With the words in a grid, that takes only the sums
    of its rows and of its columns. Zeros in front, to fill the grid, change neither sum.
    """
    width = 512
    grid = np.zeros((-(-len(data) // (2 * width)), width), "<u2")
    padded = grid.reshape(-1).view(np.uint8)
    end = len(padded) - len(data) % 2
    padded[end - len(data) : end] = data
    rows = grid.sum(axis=1, dtype=np.uint32).astype(np.int64) % _MODULUS
    columns = grid.sum(axis=0, dtype=np.int64) % _MODULUS
    running = int(rows @ np.arange(len(rows))[::-1]) * width + int(columns @ np.arange(width, 0, -1))
    # Swapping a word's bytes multiplies it by 256 in this modulus.
    return [int(rows.sum()) * 256 % _MODULUS, running * 256 % _MODULUS]


_UNDO: dict[int, Callable[[Array, Filter, int], Array]] = {
    _DEFLATE: _inflate,
    _SHUFFLE: _unshuffle,
    _FLETCHER32: _verify,
}
