"""Undoing the common filters on a chunk's raw bytes. The long steps hold neither the GIL nor h5py's lock."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stoker import _kernels
from stoker.columns.arrays import Array, store
from stoker.sources.hdf5.library import extra, h5py

_DEFLATE, _SHUFFLE, _FLETCHER32 = 1, 2, 3
_CHECKSUM_BYTES = 4
_MODULUS = 65535


class Filter(NamedTuple):
    code: int
    options: tuple[int, ...]


class Damaged(Exception):
    """Says what is wrong with a chunk."""


def can_undo(filters: Sequence[Filter]) -> bool:
    codes = [step.code for step in filters]
    sized = all(step.options and step.options[0] for step in filters if step.code == _SHUFFLE)
    return sized and set(codes) <= {_DEFLATE, _SHUFFLE, _FLETCHER32} and len(set(codes)) == len(codes)


def unavailable(filters: Sequence[Filter]) -> list[int]:
    """Return the filters that HDF5 cannot run, even once the plugins are loaded."""
    codes = [step.code for step in filters if not h5py.h5z.filter_avail(step.code)]
    if codes:
        extra("hdf5plugin")
    return [code for code in codes if not h5py.h5z.filter_avail(code)]


def applied(filters: Sequence[Filter], skipped: int) -> list[Filter]:
    """Return the filters that a chunk went through, from the last. Bit i of `skipped` leaves out filter i."""
    return [step for number, step in enumerate(filters) if not skipped >> number & 1][::-1]


def undo(data: Array, steps: Sequence[Filter], size: int, start: int = 0, out: Array | None = None) -> Array:
    """Return the `size` bytes of a chunk, or fill `out` with those from `start` on.

    `steps` are as `applied` gives them. `data` may lie in `out`.
    """
    for number, step in enumerate(steps):
        if step.code == _DEFLATE:
            data = _inflate(data, size + _CHECKSUM_BYTES)
        elif step.code == _FLETCHER32:
            data = _verified(data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:])
        elif out is not None and _unshuffle_into(data, steps[number:], size, start, out):
            return out
        else:
            data = _unshuffled(data, step, 0, np.empty_like(data))
    if len(data) != size:
        raise Damaged(f"the chunk holds {len(data):,} bytes, not {size:,}")
    if out is None:
        return data
    store(_apart(data[start : start + len(out)], out), out)
    return out


def _inflate(data: Array, most: int) -> Array:
    deflate = extra("deflate")
    try:
        return np.frombuffer(deflate.zlib_decompress(data, most), np.uint8)
    except deflate.DeflateError:
        raise Damaged("its gzip data does not decompress") from None


def _unshuffle_into(data: Array, steps: Sequence[Filter], size: int, start: int, out: Array) -> bool:
    """Take the remaining steps, of which the first is the shuffle, with no copy between. Return whether that can be."""
    shuffle, *rest = steps
    if not rest and len(data) == size:
        _unshuffled(_apart(data, out), shuffle, start, out)
        return True
    # NetCDF takes the checksum before it shuffles.
    if [step.code for step in rest] == [_FLETCHER32] and len(data) - _CHECKSUM_BYTES == len(out) == size:
        checksum = _unshuffled(data, shuffle, size, np.empty(_CHECKSUM_BYTES, np.uint8))
        _verified(_unshuffled(_apart(data, out), shuffle, 0, out), checksum)
        return True
    return False


def _unshuffled(data: Array, shuffle: Filter, start: int, out: Array) -> Array:
    _kernels.unshuffle(data, shuffle.options[0], start, out)
    return out


def _apart(data: Array, out: Array) -> Array:
    return data.copy() if np.may_share_memory(data, out) else data


def _verified(body: Array, checksum: Array) -> Array:
    if len(body):
        sums = _kernels.fletcher32(body)
        # HDF5 before 1.6.3 wrote the halves in the other byte order.
        for order in "<>":
            if tuple(half % _MODULUS for half in struct.unpack(f"{order}2H", checksum.data)) == sums:
                return body
    raise Damaged("its checksum does not match")
