"""Which columns of a Lance table to read, and Lance's own types as those that Stoker knows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.arguments import require_columns
from stoker.sources.arrow.convert import ArrowArray, is_list, pa
from stoker.sources.arrow.unify import validity_of


def chosen_names(schema: Any, columns: Sequence[str] | None, where: object) -> list[str]:
    """Return the names to read. A dotted one is a field inside a struct."""
    names = schema.names if columns is None else list(columns)
    require_columns(names, _offered(schema), where)
    return names


def _offered(fields: Any) -> list[str]:
    structs = [field for field in fields if pa.types.is_struct(field.type)]
    inner = [f"{field.name}.{name}" for field in structs for name in _offered(field.type)]
    return [*(field.name for field in fields), *inner]


def array_in(table: Any, name: str) -> ArrowArray:
    """Return a column of what Lance has read. A scan names an inner field with dots, and `take` leaves it inside."""
    outermost, *inner = [name] if "." not in name or name in table.column_names else name.split(".")
    array = table[outermost]
    for step in inner:
        array = array.flatten()[array.type.get_field_index(step)]
    if array.type.num_fields or isinstance(array.type, pa.ExtensionType):
        chunks = [_widened(chunk) for chunk in array.chunks or [pa.nulls(0, array.type)]]
        return pa.chunked_array(chunks)
    return array


def _widened(array: ArrowArray) -> ArrowArray:
    """Return bfloat16, which NumPy lacks, as float32, which holds each value exactly."""
    type = array.type
    if getattr(type, "extension_name", "") == "lance.bfloat16":
        halves = np.frombuffer(array.buffers()[1] or b"", np.uint16, len(array), 2 * array.offset)
        wide = pa.py_buffer(halves.astype(np.uint32) << 16)
        return pa.Array.from_buffers(pa.float32(), len(array), [validity_of(array.storage), wide])
    if not is_list(type) or (items := _widened(array.values)).type == type.value_type:
        return array
    wider = (
        pa.large_list(items.type)
        if pa.types.is_large_list(type)
        else pa.list_(items.type, getattr(type, "list_size", -1))
    )
    return pa.Array.from_buffers(
        wider, len(array), array.buffers()[: wider.num_buffers], offset=array.offset, children=[items]
    )
