"""Arrow's arrays as columns."""

import json
import math
from typing import Any, TypeAlias, cast

import numpy as np

from stoker.arguments import need
from stoker.columns import batch, ragged
from stoker.columns.arrays import Array, Indices, is_masked, offsets_of
from stoker.columns.coded import Coded, Dictionary
from stoker.columns.convert import settle_mask
from stoker.columns.schema import OBJECTS, Column, Field, is_ragged
from stoker.columns.texts import Texts
from stoker.errors import DataError

pa = need("pyarrow", "arrow", "pyarrow")

# pyarrow has no annotations. These say which of its classes is meant.
ArrowArray: TypeAlias = Any
ArrowField: TypeAlias = Any
ArrowType: TypeAlias = Any

# Shorter strings cost more to make as each batch is taken than they save.
_LONG_BYTES = 128
_TEXT_OFFSETS: dict[ArrowType, np.dtype[Any]] = {
    **dict.fromkeys((pa.string(), pa.binary()), np.dtype(np.int32)),
    **dict.fromkeys((pa.large_string(), pa.large_binary()), np.dtype(np.int64)),
}
_HUGGING_FACE_ARRAY = b"datasets.features.features.Array"


def field_for(type: ArrowType | ArrowField) -> Field:
    """Return what a column of this type holds.

    Only a `pa.Field` tells of an extension type that nothing has registered.
    """
    type, name, details = _unwrapped(type)
    if name.startswith(_HUGGING_FACE_ARRAY):
        shape = tuple(json.loads(details)[0])
        for _ in shape:
            type = type.value_type
        return _nested(field_for(type), shape)
    if isinstance(type, pa.FixedShapeTensorType):
        axes = type.permutation or range(len(type.shape))
        return _nested(field_for(type.value_type), tuple(type.shape[axis] for axis in axes))
    if isinstance(type, pa.BaseExtensionType):
        return Field(np.dtype(bool)) if type.extension_name == "arrow.bool8" else OBJECTS
    if isinstance(type, pa.DictionaryType | pa.RunEndEncodedType):
        return field_for(type.value_type)
    if is_list(type):
        return _nested(field_for(type.value_field), (getattr(type, "list_size", None),))
    return Field(_dtype(type))


def _unwrapped(type: ArrowType | ArrowField) -> tuple[ArrowType, bytes, bytes]:
    """Another library's extension type as its storage, name and details, whether or not that library is imported."""
    marks: dict[bytes, bytes] = {}
    if isinstance(type, pa.Field):
        type, marks = type.type, type.metadata or {}
    if isinstance(type, pa.ExtensionType):
        return type.storage_type, type.extension_name.encode(), type.__arrow_ext_serialize__()
    return type, marks.get(b"ARROW:extension:name", b""), marks.get(b"ARROW:extension:metadata", b"")


def _nested(item: Field, axes: tuple[int | None, ...]) -> Field:
    shape = (*axes, *item.shape)
    return OBJECTS if item.dtype.hasobject or None in shape[1:] else Field(item.dtype, shape)


def _dtype(type: ArrowType) -> np.dtype[Any]:
    types = pa.types
    if types.is_integer(type) or types.is_floating(type):
        kind = "f" if types.is_floating(type) else "i" if types.is_signed_integer(type) else "u"
        return np.dtype(f"{kind}{type.byte_width}")
    if types.is_timestamp(type) or types.is_duration(type):
        return np.dtype(f"{'M' if types.is_timestamp(type) else 'm'}8[{type.unit}]")
    if types.is_date(type):
        return np.dtype("M8[D]" if types.is_date32(type) else "M8[ms]")
    return np.dtype(bool if types.is_boolean(type) else object)


def is_list(type: ArrowType) -> bool:
    kinds = pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    return isinstance(type, kinds) and not isinstance(type, pa.MapType)


def is_text(type: ArrowType) -> bool:
    """Return whether its values are `str` or `bytes` of any length."""
    return type.id in _TEXTS


_TEXTS = frozenset(
    make().id for make in (pa.string, pa.large_string, pa.string_view, pa.binary, pa.large_binary, pa.binary_view)
)


def to_column(array: ArrowArray, field: Field) -> Column:
    """Return an array or a chunked array as a column of the field that `field_for` gave.

    It may share the array's memory.
    """
    if not len(array):
        return batch.empty({"": field})[""]
    if isinstance(array, pa.ChunkedArray):
        # Joined here, as Arrow cannot join over 2 GiB of strings or list items.
        parts = [to_column(chunk, field) for chunk in array.chunks if len(chunk)]
        return parts[0] if len(parts) == 1 else batch.join(parts)
    if field.dtype.hasobject:
        return _objects(array)
    if not is_ragged(field):
        return _dense(array, field.dtype, field.shape)
    offsets, items, absent = list_parts(decoded(array))
    return ragged.unchecked(_dense(items, field.dtype, field.shape[1:]), offsets, absent)


def to_coded(array: ArrowArray) -> Column:
    """Return a column of `OBJECTS` as `Coded` if it holds strings, without making a Python string for each row."""
    if isinstance(array, pa.ChunkedArray) and len(array):
        return batch.join([to_coded(chunk) for chunk in array.chunks if len(chunk)])
    if len(array) and pa.types.is_null(array.type):
        return cast(Column, Coded(np.full(len(array), -1), []))
    if not len(array) or not is_text(getattr(array.type, "value_type", array.type)) or is_list(array.type):
        return to_column(array, OBJECTS)
    if not isinstance(array, pa.DictionaryArray) or array.dictionary.null_count:
        array = decoded(array).dictionary_encode()
    return cast(Column, Coded(codes_of(array), [dictionary_of(array.dictionary)]))


def to_texts(array: ArrowArray) -> Column:
    """Return a column of `OBJECTS` as `Texts` over the array's memory, if it holds long strings and no null."""
    if not is_text(array.type) or array.type not in _TEXT_OFFSETS or array.null_count or not len(array):
        return to_column(array, OBJECTS)
    width = _TEXT_OFFSETS[array.type]
    edges = np.frombuffer(array.buffers()[1], width, len(array) + 1, array.offset * width.itemsize).astype(np.int64)
    if edges[-1] - edges[0] < _LONG_BYTES * len(array):
        return to_column(array, OBJECTS)
    array.validate(full=True)
    values = np.frombuffer(array.buffers()[2], np.uint8)[edges[0] : edges[-1]]
    return cast(Column, Texts(ragged.unchecked(values, edges - edges[0]), "string" in str(array.type)))


def codes_of(array: ArrowArray) -> Array:
    """Return the indices of a dictionary array, with -1 for a null."""
    codes = _flat(array.indices, np.promote_types(_dtype(array.indices.type), np.int8))
    return codes if (nulls := nulls_of(array)) is None else np.where(nulls, -1, codes)


def dictionary_of(values: ArrowArray) -> Dictionary:
    return Dictionary(len(values), lambda: _objects(values))


def decoded(array: ArrowArray) -> ArrowArray:
    """Return the array without extension types and encodings."""
    while True:
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        elif isinstance(array, pa.DictionaryArray):
            array = array.dictionary.take(array.indices)
        elif isinstance(array, pa.RunEndEncodedArray):
            ends = _dense(array.run_ends, _dtype(array.run_ends.type), ())
            runs = ends.searchsorted(np.arange(array.offset, array.offset + len(array)), "right")
            array = take(array.values, runs)
        else:
            return array


def take(array: ArrowArray, rows: Array) -> ArrowArray:
    """Do what `array.take` does, for every type."""
    # `pa.array` would import pandas.
    indices = pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(np.ascontiguousarray(rows, np.int64))])
    try:
        return array.take(indices)
    except pa.ArrowNotImplementedError:
        return pa.concat_arrays([array[:0], *(array.slice(row, 1) for row in rows.tolist())])


def check_offsets(array: ArrowArray) -> None:
    """Raise `ArrowInvalid` if reading an array whose sizes are valid would still stray outside its buffers."""
    if isinstance(array, pa.ExtensionArray):
        check_offsets(array.storage)
    elif isinstance(array, pa.FixedSizeListArray):
        check_offsets(array.values)
    elif not pa.types.is_primitive(array.type):
        array.validate(full=True)


def _objects(array: ArrowArray) -> list[Any]:
    if isinstance(array.type, pa.ExtensionType):
        array = array.storage
    if isinstance(array, pa.DictionaryArray) and is_text(array.type.value_type):
        # Each text is made once, and shared by its rows.
        codes = _dense(array.indices, _dtype(array.indices.type), ())
        present = ~np.ma.getmaskarray(codes) if is_masked(codes) else slice(None)
        used, places = np.unique(np.asarray(codes)[present], return_inverse=True)
        spread = np.full(len(array), None, object)
        spread[present] = take(array.dictionary, used).to_numpy(zero_copy_only=False)[places]
        return list(spread.tolist())
    items: list[Any] = array.to_numpy(zero_copy_only=False).tolist() if is_text(array.type) else array.to_pylist()
    return items


def _bits(buffer: Any, first: int, count: int) -> Array:
    packed = np.frombuffer(buffer, np.uint8, (first % 8 + count + 7) // 8, first // 8)
    return np.unpackbits(packed, bitorder="little")[first % 8 :][:count].view(bool)


def nulls_of(array: ArrowArray) -> Array | None:
    if pa.types.is_null(array.type):
        return np.ones(len(array), bool)
    return ~_bits(array.buffers()[0], array.offset, len(array)) if array.null_count else None


def list_parts(array: ArrowArray) -> tuple[Indices, ArrowArray, Array | None]:
    """Return offsets from 0, the items, and which rows are null. Those are empty, whatever lies under them."""
    absent = nulls_of(array)
    if not len(array) or pa.types.is_null(array.type):
        return np.zeros(len(array) + 1, np.int64), pa.nulls(0), absent
    if absent is None and isinstance(array.type, pa.ListType | pa.LargeListType):
        edges = _counts(array, 1, len(array) + 1)
        first, last = int(edges[0]), int(edges[-1])
        return np.subtract(edges, first, dtype=np.int64), array.values[first:last], None
    return offsets_of(list_lengths(array)), array.flatten(), absent


def list_lengths(array: ArrowArray) -> Indices:
    """Return the length of each list, without a look at its items. That of a null is 0."""
    if pa.types.is_null(array.type) or isinstance(array, pa.FixedSizeListArray):
        lengths = np.full(len(array), getattr(array.type, "list_size", 0))
    elif isinstance(array.type, pa.ListViewType | pa.LargeListViewType):
        lengths = _counts(array, 2, len(array))
    else:
        lengths = np.diff(_counts(array, 1, len(array) + 1))
    return (lengths if (absent := nulls_of(array)) is None else np.where(absent, 0, lengths)).astype(
        np.int64, copy=False
    )


def _counts(array: ArrowArray, buffer: int, count: int) -> Array:
    """Return the offsets or the sizes of an array of lists."""
    width = 8 if isinstance(array.type, pa.LargeListType | pa.LargeListViewType) else 4
    return np.frombuffer(array.buffers()[buffer], f"i{width}", count, array.offset * width)


def _dense(array: ArrowArray, dtype: np.dtype[Any], shape: tuple[Any, ...]) -> Array:
    count = len(array)
    if not count or 0 in shape:
        return np.empty((count, *shape), dtype)
    if isinstance(array.type, pa.FixedShapeTensorType):
        stored = tuple(array.type.shape)
        values = _dense(array.storage, dtype, (math.prod(stored),)).reshape(count, *stored)
        if axes := array.type.permutation:
            values = values.transpose(0, *(axis + 1 for axis in axes)).copy()
        return values
    array = decoded(array)
    missing = nulls_of(array)
    if pa.types.is_null(array.type):  # from a file that had no value to take the column's type from
        values = np.zeros((count, *shape), dtype)
    elif not shape:
        values = _flat(array, dtype)
    elif isinstance(array, pa.FixedSizeListArray):
        items = array.values.slice(array.offset * shape[0], count * shape[0])
        values = _dense(items, dtype, shape[1:]).reshape(count, *shape)
    else:
        values = _even_lists(array, dtype, shape)
    if missing is None:
        return values
    mask = np.ma.getmaskarray(values) | missing.reshape(-1, *(1,) * len(shape))
    return settle_mask(np.ma.MaskedArray(np.asarray(values), mask))


def _flat(array: ArrowArray, dtype: np.dtype[Any]) -> Array:
    if pa.types.is_boolean(array.type):
        return _bits(array.buffers()[1], array.offset, len(array))
    stored = np.dtype(np.int32) if pa.types.is_date32(array.type) else _dtype(array.type)
    values = np.frombuffer(array.buffers()[1], stored, len(array), array.offset * stored.itemsize)
    return values.astype(dtype, copy=False)


def _even_lists(array: ArrowArray, dtype: np.dtype[Any], shape: tuple[Any, ...]) -> Array:
    """Read lists of any length, as Hugging Face and others keep arrays of a fixed shape."""
    offsets, items, absent = list_parts(array)
    present = slice(None) if absent is None else ~absent
    lengths = np.diff(offsets)[present]
    if len(odd := lengths[lengths != shape[0]]):
        raise DataError(f"an array has an axis of {odd[0]} where its type says {shape[0]}; write the data again")
    values = _dense(items, dtype, shape[1:]).reshape(-1, *shape)
    if absent is None:
        return values
    spread = np.zeros((len(array), *shape), dtype)
    spread = np.ma.MaskedArray(spread) if is_masked(values) else spread
    spread[present] = values
    return spread
