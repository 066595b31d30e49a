"""What h5py reads, as columns."""

from functools import cache
from io import BytesIO
from itertools import repeat
from typing import Any

import numpy as np

from stoker.columns import ragged
from stoker.columns.arrays import Array, native, offsets_of
from stoker.columns.schema import OBJECT_BYTES, OBJECTS, Column, Field
from stoker.errors import DataError
from stoker.sources.hdf5.library import h5py


def plain(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype without the notes that h5py attaches, which NumPy warns of when it saves an array."""
    if dtype.subdtype:
        return np.dtype((plain(dtype.base), dtype.shape))
    if not dtype.fields:
        return np.dtype(dtype.str)
    formats, offsets = zip(*((plain(field[0]), field[1]) for field in dtype.fields.values()), strict=True)
    return np.dtype({"names": list(dtype.fields), "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize})


def holds_references(dtype: np.dtype[Any]) -> bool:
    dtype = dtype.base
    if dtype.names:
        return any(holds_references(dtype[name]) for name in dtype.names)
    inner = _sequence_of(dtype)
    return h5py.check_ref_dtype(dtype) is not None or (inner is not None and holds_references(inner))


def field_for(dtype: np.dtype[Any], shape: tuple[int, ...]) -> Field:
    """Return what rows of this shape are delivered as."""
    dtype, shape = dtype.base, shape + dtype.shape
    inner = _sequence_of(dtype)
    if inner is not None and not inner.hasobject and not shape:
        return Field(native(plain(inner.base)), (None, *inner.shape))
    return OBJECTS if dtype.hasobject or _is_text(dtype) else Field(native(plain(dtype)), shape)


def to_column(values: Array, dtype: np.dtype[Any], field: Field, encoding: str | None, label: str) -> Column:
    """Convert the values of a field that is not a plain array. `label` names the column and the file in errors."""
    if field == OBJECTS:
        try:
            return _objects(values, dtype.base, encoding)
        except UnicodeError as error:
            raise DataError(
                f"{label} holds a string that is not {encoding} ({error}); give stoker.open its encoding=, or "
                "encoding=None for bytes"
            ) from None
    inner, rows = _sequence_of(dtype), values.tolist()
    assert inner is not None
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return ragged.unchecked(_numbers(np.concatenate(rows), inner), offsets_of(lengths))


def size_of(value: Any) -> int:
    """Return the bytes that something read by h5py will take. The order depends on it, so it asks no interpreter."""
    if isinstance(value, bytes):
        return len(value) + OBJECT_BYTES
    if not value.dtype.hasobject:
        return int(value.nbytes + value.size * OBJECT_BYTES * _is_text(value.dtype))
    return sum(map(size_of, [value[name] for name in value.dtype.names] if value.dtype.names else value.flat))


def _is_text(dtype: np.dtype[Any]) -> bool:
    info = h5py.check_string_dtype(dtype)
    return info is not None and (info.length is None or info.encoding == "utf-8")


def _sequence_of(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    inner = h5py.check_vlen_dtype(dtype)
    return None if inner is None or inner is str or inner is bytes else np.dtype(inner)


def _objects(values: Array, dtype: np.dtype[Any], encoding: str | None) -> list[Any]:
    """Return an item a row, with lists for any further axes."""
    flat = values.reshape(-1)
    items: list[Any]
    if _is_text(dtype):
        items = _texts(flat.tolist(), encoding)
    elif not dtype.hasobject:
        items = list(flat.astype(native(plain(dtype))))
    elif dtype.names:
        items = list(zip(*(_objects(flat[name], dtype[name].base, encoding) for name in dtype.names), strict=True))
    else:
        inner = _sequence_of(dtype)
        assert inner is not None
        items = [_objects(row, inner.base, encoding) if inner.hasobject else _numbers(row, inner) for row in flat]
    if values.ndim == 1:
        return items
    nested: list[Any] = np.fromiter(items, object, len(items)).reshape(values.shape).tolist()
    return nested


def _texts(items: list[bytes], encoding: str | None) -> list[Any]:
    if encoding is None:
        return items
    return list(map(bytes.decode, items, repeat(encoding)))


def _numbers(values: Array, stored: np.dtype[Any]) -> Array:
    if not stored.isnative and stored.kind != "V" and _mislabels_sequences():
        values = values.view(stored)
    return values.astype(native(plain(stored.base)), copy=False)


@cache
def _mislabels_sequences() -> bool:
    """Return whether h5py gives variable-length rows of the other byte order unswapped, and calls them native."""
    one = np.ones(1, np.dtype(np.int32).newbyteorder())
    with h5py.File(BytesIO(), "w") as file:
        dataset = file.create_dataset("probe", (2,), h5py.vlen_dtype(one.dtype))
        dataset[0] = one
        return bool(dataset[0][0] != 1)
