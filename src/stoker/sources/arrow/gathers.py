"""Rows of many Arrow arrays of one type, gathered by their addresses.

Arrow's own `take` joins the arrays first, which copies the whole column. A call for each array is a call for each
row, once there are more arrays than a batch has rows.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from stoker import _kernels
from stoker.columns import ragged
from stoker.columns.arrays import Allocate, Array, Indices, offsets_of
from stoker.columns.convert import settle_mask
from stoker.columns.schema import Column, Field, is_ragged
from stoker.sources.arrow.convert import ArrowArray, is_text, list_parts, pa
from stoker.sources.arrow.located import Picks

_BYTE = np.dtype(np.uint8)
_VIEW_BYTES, _INLINE_BYTES = 16, 12
_NARROW_BYTES = 64
# The primitive types whose values do not lie as NumPy would have them.
_REPACKED = frozenset(make().id for make in (pa.null, pa.bool_, pa.date32))


Gather: TypeAlias = Callable[[Picks, Allocate], Column]
# It gives strings as one new Arrow array.
TextGather: TypeAlias = Callable[[Picks], ArrowArray]


def text_gather(arrays: Sequence[ArrowArray]) -> TextGather | None:
    type = arrays[0].type
    if type in (pa.string_view(), pa.binary_view()):
        return _Views(arrays)
    return _Texts(arrays) if is_text(type) else None


def number_gather(arrays: Sequence[ArrowArray], field: Field) -> Gather | None:
    type = arrays[0].type
    if pa.types.is_boolean(type):
        return _Booleans(arrays)
    if not is_ragged(field):
        values = [_numbers(array, field.shape, outermost=True) for array in arrays]
        return None if any(one is None for one in values) else _Dense(arrays, values, field)
    if not isinstance(type, pa.ListType | pa.LargeListType):
        return None
    values = [_numbers(array.values, field.shape[1:], outermost=False) for array in arrays]
    return None if any(one is None for one in values) else _Lists(arrays, values, field)


def _numbers(array: ArrowArray, shape: tuple[Any, ...], outermost: bool) -> Any:
    """Return the buffer of an array's numbers, if they lie as NumPy would have them, with no nulls inside a row."""
    if not outermost and array.null_count:
        return None
    type = array.type
    if not shape:
        usual = type.id not in _REPACKED and pa.types.is_primitive(type)
        return _own_part(array, type.byte_width, len(array)) if usual else None
    if isinstance(type, pa.FixedShapeTensorType):
        axes = list(type.permutation or ())
        return _numbers(array.storage, (math.prod(shape),), outermost) if axes == sorted(axes) else None
    if isinstance(array, pa.FixedSizeListArray):
        return _numbers(array.values.slice(array.offset * shape[0], len(array) * shape[0]), shape[1:], outermost=False)
    if not isinstance(type, pa.ListType | pa.LargeListType) or array.null_count:
        return None
    offsets, items, _ = list_parts(array)
    even = len(items) == offsets[-1] and (np.diff(offsets) == shape[0]).all()
    return _numbers(items, shape[1:], outermost=False) if even else None


def _own_part(array: ArrowArray, width: int, count: int) -> Any:
    return array.buffers()[1].slice(array.offset * width, count * width) if count else pa.py_buffer(b"")


class _Buffers:
    """Buffers as parts of one array of bytes, from the lowest address to the highest. Only they are ever read."""

    def __init__(self, buffers: Sequence[Any]) -> None:
        self._sizes = np.array([0 if buffer is None else buffer.size for buffer in buffers], np.int64)
        addresses = np.array([0 if buffer is None else buffer.address for buffer in buffers], np.int64)
        self._starts, self._bytes = np.zeros_like(addresses), np.empty(0, _BYTE)
        if (filled := self._sizes > 0).any():
            low = int(addresses[filled].min())
            self._starts[filled] = addresses[filled] - low
            span = int((self._starts + self._sizes).max())
            self._bytes = np.frombuffer(pa.foreign_buffer(low, span, base=list(buffers)), _BYTE)

    def read(self, owners: Indices, places: Indices, out: Array) -> Array:
        """Fill each row of `out` from a place that is known to be inside its buffer."""
        if not out.size:
            return out
        width, places = out.nbytes // len(out), self._starts[owners] + places
        if width <= _NARROW_BYTES:
            # A row starts at every byte of this view.
            _kernels.gather(
                np.ndarray((len(self._bytes) - width + 1, width), _BYTE, self._bytes, 0, (1, 1)), places, out
            )
        else:
            _kernels.gather_ragged(self._bytes, places, np.arange(len(out) + 1) * width, out.reshape(-1).view(_BYTE))
        return out

    def part(self, owner: int) -> Array:
        start = self._starts.item(owner)
        return self._bytes[start : start + self._sizes.item(owner)]

    def read_uneven(self, owners: Indices, places: Indices, sizes: Indices, out: Array | None = None) -> Array:
        """These places and sizes come from the data."""
        if ((places < 0) | (sizes < 0) | (sizes > self._sizes[owners] - places)).any():
            raise pa.ArrowInvalid("a value lies outside its buffer")
        offsets = offsets_of(sizes)
        out = np.empty(offsets[-1], _BYTE) if out is None else out
        if out.size:
            _kernels.gather_ragged(self._bytes, self._starts[owners] + places, offsets, out.reshape(-1).view(_BYTE))
        return out


class _Bits:
    def __init__(self, arrays: Sequence[ArrowArray], buffers: Sequence[Any]) -> None:
        self._buffers, self._firsts = _Buffers(buffers), np.array([array.offset for array in arrays], np.int64)

    def read(self, owners: Indices, rows: Indices) -> Array:
        bits = self._firsts[owners] + rows
        found: Array = self._buffers.read(owners, bits >> 3, np.empty(len(rows), _BYTE)) >> (bits & 7) & 1
        return found.astype(bool)


class _Nullable:
    def __init__(self, arrays: Sequence[ArrowArray]) -> None:
        self._has_nulls = np.array([array.null_count > 0 for array in arrays])
        bitmaps = [array.buffers()[0] if array.null_count else None for array in arrays]
        self._valid = _Bits(arrays, bitmaps) if self._has_nulls.any() else None

    def _nulls(self, owners: Indices, rows: Indices) -> Array | None:
        if self._valid is None:
            return None
        nulls: Array = self._has_nulls[owners]
        doubtful = np.flatnonzero(nulls)
        nulls[doubtful] = ~self._valid.read(owners[doubtful], rows[doubtful])
        return nulls if nulls.any() else None

    def _masked(self, values: Array, owners: Indices, rows: Indices) -> Array:
        if (nulls := self._nulls(owners, rows)) is None:
            return values
        mask = np.zeros(values.shape, bool)
        mask[nulls] = True
        return settle_mask(np.ma.MaskedArray(values, mask))


class _Booleans(_Nullable):
    def __init__(self, arrays: Sequence[ArrowArray]) -> None:
        super().__init__(arrays)
        self._values = _Bits(arrays, [array.buffers()[1] for array in arrays])

    def __call__(self, picks: Picks, allocate: Allocate) -> Column:
        owners, rows, _ = picks
        return self._masked(self._values.read(owners, rows), owners, rows)


class _Dense(_Nullable):
    def __init__(self, arrays: Sequence[ArrowArray], values: Sequence[Any], field: Field) -> None:
        super().__init__(arrays)
        self._values, self._dtype = _Buffers(values), field.dtype
        self._shape = tuple(axis or 0 for axis in field.shape)
        self._width = self._dtype.itemsize * math.prod(self._shape)
        # The array that was last read by itself, as rows of bytes.
        self._last: tuple[int, Array] = -1, np.empty(0, _BYTE)

    def __call__(self, picks: Picks, allocate: Allocate) -> Column:
        owners, rows, only = picks
        out = allocate((len(rows), *self._shape), self._dtype)
        if only is None or not self._width:
            self._values.read(owners, rows * self._width, out)
        else:
            if (last := self._last)[0] != only:
                last = self._last = only, self._values.part(only).reshape(-1, self._width)
            _kernels.gather(last[1], rows, out)
        return out if self._valid is None else self._masked(out, owners, rows)


class _Uneven(_Nullable):
    def __init__(self, arrays: Sequence[ArrowArray], values: Sequence[Any]) -> None:
        super().__init__(arrays)
        type = arrays[0].type
        large = pa.types.is_large_list(type) or type in (pa.large_string(), pa.large_binary())
        self._width = 8 if large else 4
        self._offsets = _Buffers([_own_part(array, self._width, len(array) + 1) for array in arrays])
        self._values = _Buffers(values)

    def _extents(self, owners: Indices, rows: Indices) -> tuple[Indices, Indices, Array | None]:
        """Return where rows start and their lengths, in items, and which are null."""
        edges = self._offsets.read(owners, rows * self._width, np.empty((len(rows), 2), f"i{self._width}"))
        starts = edges[:, 0].astype(np.int64)
        lengths, nulls = edges[:, 1] - starts, self._nulls(owners, rows)
        if nulls is not None:
            starts[nulls] = lengths[nulls] = 0
        return starts, lengths, nulls


class _Lists(_Uneven):
    def __init__(self, arrays: Sequence[ArrowArray], values: Sequence[Any], field: Field) -> None:
        super().__init__(arrays, values)
        self._dtype, self._shape = field.dtype, tuple(axis or 0 for axis in field.shape[1:])
        self._counts = np.array([len(array.values) for array in arrays], np.int64)

    def __call__(self, picks: Picks, allocate: Allocate) -> Column:
        owners, rows, _ = picks
        starts, lengths, nulls = self._extents(owners, rows)
        if ((starts < 0) | (lengths < 0) | (lengths > self._counts[owners] - starts)).any():
            raise pa.ArrowInvalid("a list lies outside its values")
        offsets, size = offsets_of(lengths), self._dtype.itemsize * math.prod(self._shape)
        out = allocate((int(offsets[-1]), *self._shape), self._dtype)
        self._values.read_uneven(owners, starts * size, lengths * size, out)
        return ragged.unchecked(out, offsets, nulls)


class _Texts(_Uneven):
    def __init__(self, arrays: Sequence[ArrowArray]) -> None:
        super().__init__(arrays, [array.buffers()[2] for array in arrays])
        self._type = arrays[0].type

    def __call__(self, picks: Picks) -> ArrowArray:
        starts, lengths, nulls = self._extents(picks.owners, picks.rows)
        return _texts(self._type, self._values, picks.owners, starts, lengths, nulls)


class _Views(_Nullable):
    """A view is a length, and then either a short value itself, or its start, its buffer's number and its place."""

    def __init__(self, arrays: Sequence[ArrowArray]) -> None:
        super().__init__(arrays)
        parts = [[_own_part(array, _VIEW_BYTES, len(array)), *array.buffers()[2:]] for array in arrays]
        self._type, self._firsts = arrays[0].type, offsets_of(np.array(list(map(len, parts))))
        self._buffers = _Buffers([buffer for part in parts for buffer in part])

    def __call__(self, picks: Picks) -> ArrowArray:
        owners, rows, _ = picks
        own, nulls = self._firsts[owners], self._nulls(owners, rows)
        views = self._buffers.read(own, rows * _VIEW_BYTES, np.empty((len(rows), 4), np.int32)).astype(np.int64)
        if nulls is not None:
            views[nulls] = 0
        inline = views[:, 0] <= _INLINE_BYTES
        buffers = np.where(inline, own, own + 1 + views[:, 2])
        if ((buffers < own) | (buffers >= self._firsts[owners + 1])).any():
            raise pa.ArrowInvalid("a value lies in a buffer that is not there")
        starts = np.where(inline, rows * _VIEW_BYTES + 4, views[:, 3])
        return _texts(self._type, self._buffers, buffers, starts, views[:, 0], nulls)


def _texts(
    type: Any, buffers: _Buffers, owners: Indices, starts: Indices, lengths: Indices, nulls: Array | None
) -> ArrowArray:
    data = buffers.read_uneven(owners, starts, lengths)
    valid = None if nulls is None else pa.py_buffer(np.packbits(~nulls, bitorder="little"))
    large = pa.large_string() if "string" in str(type) else pa.large_binary()
    parts = [valid, pa.py_buffer(offsets_of(lengths)), pa.py_buffer(data)]
    return pa.Array.from_buffers(large, len(owners), parts)
