"""Boxes of arrays that have many axes."""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise, product, repeat
from typing import NamedTuple

import numpy as np

from stoker import _kernels
from stoker.columns.arrays import Array, Indices, is_masked


class Crops(NamedTuple):
    """A box of one `shape` in each of some rows. The box of `rows[i]` begins at `origins[i]`.

    The shape is that of the first axes of a row. Any later axes are taken whole.
    """

    rows: Indices
    origins: Indices
    shape: tuple[int, ...]

    def shape_of(self, row_shape: tuple[int | None, ...]) -> tuple[int, ...]:
        """Return the shape of the array that holds these crops, of a column whose rows have this one."""
        return (len(self.rows), *self.shape, *(size or 0 for size in row_shape[len(self.shape) :]))

    def runs(self, file_starts: Indices) -> Iterator[tuple[int, tuple[int, ...], slice]]:
        """Yield each run of crops that is one box in a file: the file's number, the box's corner, and the places."""
        files = file_starts.searchsorted(self.rows, "right") - 1
        breaks = (np.diff(self.rows) != 1) | (np.diff(files) != 0) | np.diff(self.origins, axis=0).any(axis=1)
        for low, high in pairwise([0, *(np.flatnonzero(breaks) + 1).tolist(), len(self.rows)]):
            file = int(files[low])
            yield file, (int(self.rows[low] - file_starts[file]), *self.origins[low].tolist()), slice(low, high)


class ChunkPart(NamedTuple):
    """The place of a chunk on its grid, the part of it that is inside a box, and where that part lies in the box."""

    place: tuple[int, ...]
    inside: tuple[slice, ...]
    into: tuple[slice, ...]


def chunks_in(corner: Sequence[int], shape: Sequence[int], chunks: Sequence[int]) -> Iterator[ChunkPart]:
    """Yield the chunks that a box touches. On the axes that `corner` leaves out, the box begins at 0."""
    axes = []
    for start, length, size in zip(chain(corner, repeat(0)), shape, chunks, strict=False):
        tops = range(start - start % size, start + length, size) if length else ()
        spans = ((top, max(start, top), min(start + length, top + size)) for top in tops)
        axes.append(
            [(top // size, slice(low - top, high - top), slice(low - start, high - start)) for top, low, high in spans]
        )
    return (ChunkPart(*zip(*parts, strict=True)) for parts in product(*axes))


def crop(array: Array, crops: Crops, out: Array) -> Array:
    """Return the crops of an array, in `out`, which may have the other byte order."""
    count, axes = crops.origins.shape
    to = np.zeros((count, axes + 1), np.int64)
    to[:, 0] = np.arange(count)
    sizes = np.broadcast_to(np.array(crops.shape, np.int64), (count, axes))
    out = copy_boxes(array, np.column_stack([crops.rows, crops.origins]), out, to, sizes)
    return out if out.dtype == array.dtype else out.byteswap(inplace=True)


def copy_boxes(source: Array, corners: Indices, out: Array, to: Indices, sizes: Indices) -> Array:
    """Copy boxes, and return `out`, which is masked once any source has been.

    Each box lies in one row, so its corner has that row and then a place on each of the axes that `sizes` has.
    """
    corners, to, sizes = (np.ascontiguousarray(table, np.int64) for table in (corners, to, sizes))
    values = np.asarray(out)
    _kernels.copy_boxes(np.asarray(source), corners, values, to, sizes)
    if not is_masked(source):
        return out
    mask = np.ma.getmaskarray(out)
    _kernels.copy_boxes(np.ma.getmaskarray(source), corners, mask, to, sizes)
    return np.ma.MaskedArray(values, mask)
