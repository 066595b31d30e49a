"""As much of Thrift's compact protocol as Parquet's page headers use. pyarrow has no way to read one."""

from typing import Any

_TRUE, _FALSE, _I16, _I32, _I64, _BINARY, _STRUCT = 1, 2, 4, 5, 6, 8, 12
_MOST_DEPTH = 4


def read_varint(data: bytes, at: int) -> tuple[int, int]:
    """Return a number, and where it ends."""
    value = shift = 0
    while (byte := data[at]) & 0x80:
        value, shift, at = value | (byte & 0x7F) << shift, shift + 7, at + 1
    return value | byte << shift, at + 1


def read_struct(data: bytes, at: int = 0, depth: int = 0) -> tuple[dict[int, Any], int]:
    """Return its fields by number, without the strings, and where it ends. Raise `IndexError` or `ValueError`."""
    fields: dict[int, Any] = {}
    number = 0
    while byte := data[at]:
        step, kind, at = byte >> 4, byte & 15, at + 1
        number += step
        if not step or depth > _MOST_DEPTH:
            raise ValueError("its fields are out of order, or too deep")
        if kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        elif kind in (_I16, _I32, _I64):
            zigzag, at = read_varint(data, at)
            fields[number] = (zigzag >> 1) ^ -(zigzag & 1)
        elif kind == _BINARY:
            at = sum(read_varint(data, at))
        elif kind == _STRUCT:
            fields[number], at = read_struct(data, at, depth + 1)
        else:
            raise ValueError(f"it has a field of type {kind}")
    return fields, at + 1
