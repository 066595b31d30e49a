"""One type for a column whose files differ, by the rules of DuckDB's `union_by_name`, and arrays made to fit it.

DuckDB also turns numbers and times into text, and rounds what a type cannot hold. Here both are errors.
"""

from collections.abc import Collection, Iterable
from typing import cast

import numpy as np

from stoker.columns.arrays import Array
from stoker.columns.schema import Field
from stoker.errors import DataError
from stoker.sources.arrow.convert import (
    ArrowArray,
    ArrowType,
    decoded,
    is_list,
    is_text,
    list_parts,
    nulls_of,
    pa,
    to_column,
)

UNITS = ("s", "ms", "us", "ns")
_ADVICE = "choose the columns that agree with columns=[...], or write the files with one schema"


class Union:
    """Is shown the columns of each file in turn. `types` has them all, in the order in which they first appear."""

    def __init__(self) -> None:
        self.types: dict[str, ArrowType] = {}
        # For each column, the first file that had each of its types.
        self._seen: dict[str, list[tuple[ArrowType, str]]] = {}

    def add(self, path: str, name: str, type: ArrowType) -> None:
        """Widen a column to hold one more file's type, or raise an error that names the two files that disagree."""
        seen = self._seen.setdefault(name, [])
        if (both := wider(self.types.get(name, type), type)) is None:
            other, where = next((one for one in seen if wider(one[0], type) is None), seen[0])
            raise DataError(f"column {name!r} is {type} in {path}, and {other} in {where}; {_ADVICE}")
        self.types[name] = both
        if not any(type == one for one, _ in seen):
            seen.append((type, path))

    def conform(self, path: str, name: str, array: ArrowArray) -> ArrowArray:
        """Return one file's array in the column's type, or raise an error that names a value which would change."""
        try:
            return conform(array, self.types[name])
        except pa.ArrowInvalid as error:
            others = [(type, where) for type, where in self._seen[name] if type != array.type]
            widest = (other for other in others if other[0] == self.types[name])
            type, where = next(widest, others[-1] if others else (self.types[name], "other rows"))
            raise DataError(
                f"column {name!r} is {array.type} in {path}, and {type} in {where}, so it is read as "
                f"{self.types[name]}, which would change a value ({str(error).strip():.200}); {_ADVICE}"
            ) from error


def spellings(names: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """Return the known name for each name: itself, or else one that differs only in case and is not taken."""
    found = {name: name for name in names}
    if new := [name for name in found if name not in known]:
        free = {name.lower(): name for name in known if name not in found}
        found |= {name: free.pop(name.lower(), name) for name in new}
    return found


def plain(type: ArrowType) -> ArrowType:
    """Return a type without its encodings, and without an extension that changes nothing in how it is read."""
    if isinstance(type, pa.DictionaryType | pa.RunEndEncodedType):
        return plain(type.value_type)
    wraps = isinstance(type, pa.ExtensionType) or getattr(type, "extension_name", "") == "arrow.json"
    return type.storage_type if wraps else type


def wider(first: ArrowType, second: ArrowType) -> ArrowType | None:
    """Return the type for values of both, or None if there is none."""
    if first == second:
        return first
    first, second, types = plain(first), plain(second), pa.types
    if first == second or types.is_null(first) or types.is_null(second):
        return second if types.is_null(first) else first
    if types.is_struct(first) and types.is_struct(second):
        return _wider_struct(first, second)
    if types.is_map(first) and types.is_map(second):
        keys, items = wider(first.key_type, second.key_type), wider(first.item_type, second.item_type)
        return None if keys is None or items is None else pa.map_(keys, items)
    if is_list(first) and is_list(second):
        if (items := wider(first.value_type, second.value_type)) is None:
            return None
        size, other = (getattr(type, "list_size", None) for type in (first, second))
        return pa.list_(items, size) if size is not None and size == other else pa.large_list(items)
    if isinstance(first, pa.FixedShapeTensorType) and isinstance(second, pa.FixedShapeTensorType):
        items = wider(first.value_type, second.value_type)
        alike = items is not None and (first.shape, first.permutation) == (second.shape, second.permutation)
        return pa.fixed_shape_tensor(items, first.shape, permutation=first.permutation) if alike else None
    if all(is_text(type) or types.is_fixed_size_binary(type) for type in (first, second)):
        return pa.large_string() if "string" in str(first) and "string" in str(second) else pa.large_binary()
    if all(_is_number(type) for type in (first, second)):
        return _wider_number(first, second)
    return _wider_time(first, second)


def _wider_struct(first: ArrowType, second: ArrowType) -> ArrowType | None:
    fields = {field.name: field.type for field in first}
    names = spellings((field.name for field in second), fields)
    for field in second:
        fields[names[field.name]] = wider(fields.get(names[field.name], field.type), field.type)
    return None if any(type is None for type in fields.values()) else pa.struct(fields)


def _is_number(type: ArrowType) -> bool:
    types = pa.types
    return any(test(type) for test in (types.is_boolean, types.is_integer, types.is_floating, types.is_decimal))


def _wider_number(first: ArrowType, second: ArrowType) -> ArrowType:
    both, types = (first, second), pa.types
    if pa.bool_() in both:
        return second if first == pa.bool_() else first
    if any(map(types.is_floating, both)):
        return pa.float64() if pa.float64() in both else pa.float32()
    if any(map(types.is_decimal, both)):
        scale = max(getattr(type, "scale", 0) for type in both)
        digits = min(max(map(whole_digits, both)) + scale, 76)
        return pa.decimal128(digits, scale) if digits <= 38 else pa.decimal256(digits, scale)
    dtype = np.promote_types(*map(integer_dtype, both))
    # Beside a signed integer DuckDB gives uint64 128 bits, which no array has.
    return pa.int64() if dtype.kind == "f" else pa.from_numpy_dtype(dtype)


def integer_dtype(type: ArrowType) -> np.dtype[np.integer]:
    return np.dtype(str(type))


def whole_digits(type: ArrowType) -> int:
    if pa.types.is_decimal(type):
        return int(type.precision - type.scale)
    return len(str(np.iinfo(integer_dtype(type)).max))


def _wider_time(first: ArrowType, second: ArrowType) -> ArrowType | None:
    both, types = (first, second), pa.types
    if all(map(types.is_date, both)):
        return pa.date64()
    unit = max((getattr(type, "unit", "ms" if type == pa.date64() else "s") for type in both), key=UNITS.index)
    if all(types.is_timestamp(type) or types.is_date(type) for type in both):
        zones = {type.tz for type in both if getattr(type, "tz", None)}
        return pa.timestamp(unit, "UTC" if len(zones) > 1 else next(iter(zones), None))
    if all(map(types.is_duration, both)) or all(map(types.is_time, both)):
        return first if first.unit == unit else second
    return None


def conform(array: ArrowArray, type: ArrowType) -> ArrowArray:
    """Return an array or a chunked array in a type that `wider` gave. Raise `ArrowInvalid` if a value would change."""
    if array.type == type:
        return array
    if isinstance(array, pa.ChunkedArray):
        return pa.chunked_array([conform(chunk, type) for chunk in array.chunks], type)
    if array.null_count == len(array):
        return pa.nulls(len(array), type)
    array, types = decoded(array), pa.types
    if isinstance(type, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(type, conform(array, type.storage_type))
    if types.is_struct(type):
        return _conform_struct(array, type)
    if types.is_map(type):
        return _conform_map(array, type)
    if is_list(type):
        return _conform_list(array, type)
    if types.is_floating(type) and (types.is_integer(array.type) or types.is_decimal(array.type)):
        return _to_floats(array, type)
    if types.is_boolean(array.type) and _is_number(type):
        array = array.cast(pa.int8())
    if types.is_decimal(type) and types.is_integer(array.type):
        array = array.cast(pa.decimal128(20))
    return array.cast(type)


def validity_of(array: ArrowArray) -> object:
    """Return the bitmap of an array's own rows, for an array that is built around their values."""
    nulls = nulls_of(array)
    return None if nulls is None else pa.py_buffer(np.packbits(~nulls, bitorder="little"))


def _conform_struct(array: ArrowArray, type: ArrowType) -> ArrowArray:
    names = spellings((field.name for field in array.type), {field.name for field in type})
    found = {names[field.name]: child for field, child in zip(array.type, array.flatten(), strict=True)}
    children = [conform(found.get(field.name, pa.nulls(len(array))), field.type) for field in type]
    return pa.Array.from_buffers(type, len(array), [validity_of(array)], children=children)


def _conform_list(array: ArrowArray, type: ArrowType) -> ArrowArray:
    if isinstance(type, pa.FixedSizeListType):
        items, buffers = array.values.slice(array.offset * type.list_size, len(array) * type.list_size), []
    else:
        offsets, items, _ = list_parts(array)
        buffers = [pa.py_buffer(offsets if isinstance(type, pa.LargeListType) else offsets.astype(np.int32))]
    children = [conform(items, type.value_type)]
    return pa.Array.from_buffers(type, len(array), [validity_of(array), *buffers], children=children)


def _conform_map(array: ArrowArray, type: ArrowType) -> ArrowArray:
    as_lists = pa.list_(array.values.type), len(array), array.buffers()[:2]
    offsets, entries, _ = list_parts(pa.Array.from_buffers(*as_lists, offset=array.offset, children=[array.values]))
    fields = [type.key_field, type.item_field]
    parts = [conform(part, field.type) for part, field in zip(entries.flatten(), fields, strict=True)]
    buffers = [validity_of(array), pa.py_buffer(offsets.astype(np.int32))]
    return pa.Array.from_buffers(type, len(array), buffers, children=[pa.StructArray.from_arrays(parts, fields=fields)])


def _to_floats(array: ArrowArray, type: ArrowType) -> ArrowArray:
    """Convert integers exactly, and decimals to the floats that are written with the same digits."""
    if pa.types.is_decimal(array.type):
        floats = array.cast(pa.string()).cast(type)
        if not floats.cast(pa.string()).cast(array.type).equals(array):
            raise pa.ArrowInvalid(f"a decimal has more digits than {type} keeps")
        return floats
    # Arrow's own check refuses every large integer, even one that the float holds.
    exact = np.ma.filled(cast(Array, to_column(array, Field(integer_dtype(array.type)))), 0)
    rounded = exact.astype(f"f{type.byte_width}")
    beyond = rounded >= float(np.iinfo(exact.dtype).max + 1)
    if (changed := beyond | (np.where(beyond, 0, rounded).astype(exact.dtype) != exact)).any():
        raise pa.ArrowInvalid(f"{exact[changed][0]} would be {int(rounded[changed][0])}")
    return pa.Array.from_buffers(type, len(array), [validity_of(array), pa.py_buffer(rounded)])
