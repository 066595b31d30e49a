"""Any rows of a column that lies in memory as many Arrow arrays.

Arrow's own `take` joins the arrays first, which copies the whole column. A call for each array is a call for each
row, once there are more arrays than a batch has rows. So the common layouts are gathered by their addresses.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from stoker import _kernels
from stoker.columns import batch, ragged
from stoker.columns.arrays import Allocate, Array, Indices, offsets_of
from stoker.columns.convert import settle_mask
from stoker.columns.schema import OBJECT_BYTES, OBJECTS, Column, Field, is_ragged
from stoker.sources.arrow.convert import ArrowArray, check_offsets, field_for, is_text, pa, take, to_column

# Is given the array that holds each row, and the row's place in it.
Gather: TypeAlias = Callable[[Indices, Indices, Allocate], Column]

_BYTE = np.dtype(np.uint8)
_VIEW_BYTES, _INLINE_BYTES = 16, 12
_MOST_JOINED_BYTES = 1 << 30


class Chunks:
    """Unless the arrays are `trusted`, what Arrow would follow blindly is checked first, and raises `ArrowInvalid`."""

    def __init__(self, arrays: Sequence[ArrowArray], field: Field, trusted: bool = True) -> None:
        self._arrays, self.field, self._trusted = [array for array in arrays if len(array)], field, trusted
        self._edges = offsets_of(np.array([len(array) for array in self._arrays], np.int64))
        self._gather = _by_address(self._arrays, field, trusted) or _ByArray(self._arrays, field, trusted)

    def __len__(self) -> int:
        return int(self._edges[-1])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays) + OBJECT_BYTES * len(self) * self.field.dtype.hasobject

    def take(self, rows: Indices, allocate: Allocate) -> Column:
        if not len(rows):
            return batch.empty({"": self.field})[""]
        if len(self._arrays) == 1:
            return self._gather(np.zeros(len(rows), np.int64), rows, allocate)
        owners = self._edges.searchsorted(rows, "right") - 1
        return self._gather(owners, rows - self._edges[owners], allocate)

    def __reduce__(self) -> tuple[Any, ...]:
        return Chunks, (self._arrays, self.field, self._trusted)


def _by_address(arrays: list[ArrowArray], field: Field, trusted: bool) -> Gather | None:
    if not arrays or any(array.type != arrays[0].type for array in arrays):
        return None
    type = arrays[0].type
    if isinstance(type, pa.DictionaryType):
        return _Coded(arrays, trusted) if is_text(type.value_type) else None
    if type in (pa.string_view(), pa.binary_view()):
        return _Views(arrays)
    if is_text(type):
        return _Texts(arrays)
    if field.dtype.hasobject:
        return None
    if pa.types.is_boolean(type):
        return _Booleans(arrays)
    if not is_ragged(field):
        values = [_numbers(array, outermost=True) for array in arrays]
        return None if any(one is None for one in values) else _Dense(arrays, values, field)
    if not isinstance(type, pa.ListType | pa.LargeListType):
        return None
    values = [_numbers(array.values, outermost=False) for array in arrays]
    return None if any(one is None for one in values) else _Lists(arrays, values, field)


def _numbers(array: ArrowArray, outermost: bool) -> Any:
    """Return the buffer of an array's numbers, if they lie as NumPy would have them, with no nulls inside a row."""
    if array.null_count and not outermost:
        return None
    if isinstance(array.type, pa.FixedShapeTensorType):
        axes = list(array.type.permutation or ())
        return _numbers(array.storage, outermost) if axes == sorted(axes) else None
    if isinstance(array, pa.FixedSizeListArray):
        size = array.type.list_size
        return _numbers(array.values.slice(array.offset * size, len(array) * size), outermost=False)
    if not pa.types.is_primitive(array.type) or array.type in (pa.null(), pa.bool_(), pa.date32()):
        return None
    return _own_part(array, array.type.byte_width, len(array))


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
        if out.size:
            offsets = np.arange(len(out) + 1) * (out.nbytes // len(out))
            _kernels.gather_ragged(self._bytes, self._starts[owners] + places, offsets, out.reshape(-1).view(_BYTE))
        return out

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

    def __call__(self, owners: Indices, rows: Indices, allocate: Allocate) -> Column:
        return self._masked(self._values.read(owners, rows), owners, rows)


class _Dense(_Nullable):
    def __init__(self, arrays: Sequence[ArrowArray], values: Sequence[Any], field: Field) -> None:
        super().__init__(arrays)
        self._values, self._dtype = _Buffers(values), field.dtype
        self._shape = tuple(axis or 0 for axis in field.shape)
        self._first = np.frombuffer(values[0], self._dtype).reshape(len(arrays[0]), *self._shape)
        self._several = len(arrays) > 1

    def __call__(self, owners: Indices, rows: Indices, allocate: Allocate) -> Column:
        out = allocate((len(rows), *self._shape), self._dtype)
        if self._several:
            self._values.read(owners, rows * self._first[:1].nbytes, out)
        else:
            _kernels.gather(self._first, rows, out)
        return self._masked(out, owners, rows)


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

    def __call__(self, owners: Indices, rows: Indices, allocate: Allocate) -> Column:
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

    def __call__(self, owners: Indices, rows: Indices, allocate: Allocate) -> Column:
        starts, lengths, nulls = self._extents(owners, rows)
        return _texts(self._type, self._values, owners, starts, lengths, nulls)


class _Views(_Nullable):
    """A view is a length, and then either a short value itself, or its start, its buffer's number and its place."""

    def __init__(self, arrays: Sequence[ArrowArray]) -> None:
        super().__init__(arrays)
        parts = [[_own_part(array, _VIEW_BYTES, len(array)), *array.buffers()[2:]] for array in arrays]
        self._type, self._firsts = arrays[0].type, offsets_of(np.array(list(map(len, parts))))
        self._buffers = _Buffers([buffer for part in parts for buffer in part])

    def __call__(self, owners: Indices, rows: Indices, allocate: Allocate) -> Column:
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
) -> Column:
    data = buffers.read_uneven(owners, starts, lengths)
    valid = None if nulls is None else pa.py_buffer(np.packbits(~nulls, bitorder="little"))
    large = pa.large_string() if "string" in str(type) else pa.large_binary()
    parts = [valid, pa.py_buffer(offsets_of(lengths)), pa.py_buffer(data)]
    return to_column(pa.Array.from_buffers(large, len(owners), parts), OBJECTS)


class _Coded:
    """Strings in dictionaries, which arrays that follow each other often share."""

    def __init__(self, arrays: Sequence[ArrowArray], trusted: bool) -> None:
        dictionaries: list[ArrowArray] = []
        firsts, last, count = [], None, 0
        for dictionary in (array.dictionary for array in arrays):
            where = (dictionary.offset, len(dictionary), [part.address for part in dictionary.buffers() if part])
            if where != last:
                dictionaries.append(dictionary)
                last, count = where, count + len(dictionary)
            firsts.append((count - len(dictionary), len(dictionary)))
        self._firsts, self._counts = np.array(firsts, np.int64).T
        self._texts, indices = Chunks(dictionaries, OBJECTS, trusted), [array.indices for array in arrays]
        self._codes = _Dense(indices, [_numbers(one, outermost=True) for one in indices], field_for(indices[0].type))

    def __call__(self, owners: Indices, rows: Indices, allocate: Allocate) -> Column:
        found = self._codes(owners, rows, np.empty)
        assert isinstance(found, np.ndarray)
        present = ~np.ma.getmaskarray(found)
        codes, owners = np.asarray(found)[present].astype(np.int64), owners[present]
        if ((codes < 0) | (codes >= self._counts[owners])).any():
            raise pa.ArrowInvalid("a code lies outside its dictionary")
        used, places = np.unique(codes + self._firsts[owners], return_inverse=True)
        spread = np.full(len(rows), None, object)
        spread[present] = np.array(self._texts.take(used, allocate), object)[places]
        return list(spread.tolist())


class _ByArray:
    def __init__(self, arrays: Sequence[ArrowArray], field: Field, trusted: bool) -> None:
        self._arrays, self._field, self._checked = arrays, field, np.full(len(arrays), trusted)
        types = {str(array.type) for array in arrays}
        self._joins = len(types) == 1 and "dictionary" not in types.pop()

    def __call__(self, owners: Indices, rows: Indices, allocate: Allocate) -> Column:
        order = np.argsort(owners, kind="stable")
        touched, firsts = np.unique(owners[order], return_index=True)
        for owner in touched[~self._checked[touched]].tolist():
            check_offsets(self._arrays[owner])
            self._checked[owner] = True
        spans = zip(touched.tolist(), pairwise([*firsts.tolist(), len(rows)]), strict=True)
        parts = [take(self._arrays[owner], rows[order[low:high]]) for owner, (low, high) in spans]
        if len(parts) > 1 and self._joins and sum(part.get_total_buffer_size() for part in parts) < _MOST_JOINED_BYTES:
            parts = [pa.concat_arrays(parts)]
        column, places = batch.join([to_column(part, self._field) for part in parts]), np.argsort(order)
        # These objects are new, and so need no copy.
        if isinstance(column, list):
            return list(map(column.__getitem__, places.tolist()))
        return batch.take(column, places, allocate)
