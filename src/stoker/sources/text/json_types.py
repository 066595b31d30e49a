"""What the values of a JSON column are. Arrow's parser and Python's give the same answers here.

A kind is a word after a `[` for each list around the value: `[int` is an integer in a list. The kinds of a list
include its length, as `=3`, or `=*` where lengths differ. `[null` is a null in a list.
"""

import math
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from stoker.columns.arrays import Array, Indices, offsets_of
from stoker.columns.schema import OBJECT_BYTES, OBJECTS, Field
from stoker.sources.arrow.convert import ArrowArray, ArrowType, pa, to_column
from stoker.sources.text.integers import EXACT, integer_dtype, integer_kinds, kinds_of_integers
from stoker.sources.text.limits import DEEPEST
from stoker.sources.text.parsers import offsets, present

# How Spark and R's jsonlite write the numbers that JSON lacks. Strings of these have the kinds "nonfinite" and "NA".
NOT_NUMBERS = {
    "NaN": math.nan,
    "Infinity": math.inf,
    "-Infinity": -math.inf,
    "Inf": math.inf,
    "-Inf": -math.inf,
    "NA": None,
}
_STRINGS = {"str", "nonfinite", "NA"}
_NUMBER_BYTES, _DICT_BYTES, _MEMBER_BYTES = 8, 192, 32
# Arrow takes some short strings for times, and then their length is lost.
_SHORT_TEXT = 32


class Unsure(Exception):
    """Arrow may have rounded an integer."""


def describe_array(array: ArrowArray, kinds: set[str] | None, lists: str = "", depth: int = 2) -> Indices:
    """Add the kinds of the values, and return the memory for each. What is inside an object has no kind."""
    type, valid, found = array.type, present(array), []
    sizes: Indices | int = _NUMBER_BYTES
    if array.null_count and lists and kinds is not None:
        kinds.add(lists + "null")
    if array.null_count == len(array):
        return np.zeros(len(array), np.int64)
    if pa.types.is_nested(type) and depth > DEEPEST:
        raise Unsure
    if pa.types.is_list(type):
        edges = offsets(array)
        items = array.values[int(edges[0]) : int(edges[-1])]
        inner = offsets_of(describe_array(items, kinds, lists + "[", depth + 1))
        lengths = np.diff(edges)[valid]
        found = ["list", f"={lengths[0]}" if (lengths == lengths[0]).all() else "=*"]
        sizes = _NUMBER_BYTES + np.diff(inner[edges - edges[0]])
    elif pa.types.is_struct(type):
        members = (describe_array(member, None, "", depth + 1) for member in array.flatten())
        found, sizes = ["dict"], _DICT_BYTES + sum(member + _MEMBER_BYTES * (member > 0) for member in members)
    elif pa.types.is_string(type):
        lengths = np.diff(offsets(array)).astype(np.int64)
        sizes = OBJECT_BYTES + np.maximum(lengths, _SHORT_TEXT)
        # One ordinary string makes the column text, whatever the others are.
        if _kind_of_string(array[int(valid.argmax())].as_py()) == "str":
            found = ["str"]
        else:
            found = list(map(_kind_of_string, array.drop_null().unique().to_pylist()))
    elif pa.types.is_timestamp(type):
        found, sizes = ["str"], OBJECT_BYTES + _SHORT_TEXT
    elif pa.types.is_boolean(type):
        found = ["bool"]
    elif kinds is not None:
        found = _kinds_of_numbers(array, valid)
    if kinds is not None:
        kinds.update(lists + kind for kind in found)
    return np.asarray(valid * sizes, np.int64)


def _kind_of_string(text: str) -> str:
    return "str" if text not in NOT_NUMBERS else "NA" if text == "NA" else "nonfinite"


def _kinds_of_numbers(array: ArrowArray, valid: Array) -> list[str]:
    whole = pa.types.is_integer(array.type)
    values = np.asarray(to_column(array, Field(np.dtype(np.int64 if whole else np.float64))))
    values = values[valid] if array.null_count else values
    if whole:
        return kinds_of_integers(values)
    if (np.abs(values) >= EXACT).any():
        raise Unsure
    return ["float"]


def describe_value(value: Any, kinds: set[str], lists: str = "") -> int:
    """Do what `describe_array` does, for one of Python's values."""
    if value is None:
        if lists:
            kinds.add(lists + "null")
        return 0
    kind = type(value)
    if kind is str:
        kinds.add(lists + _kind_of_string(value))
        return OBJECT_BYTES + max(len(value.encode(errors="surrogatepass")), _SHORT_TEXT)
    kinds.update(lists + word for word in (integer_kinds(value) if kind is int else [kind.__name__]))
    if kind is list:
        kinds.add(f"{lists}={len(value)}")
        return _NUMBER_BYTES + sum(describe_value(item, kinds, lists + "[") for item in value)
    if kind is dict:
        members = (member for member in value.values() if member is not None)
        return _DICT_BYTES + sum(_MEMBER_BYTES + describe_value(member, set()) for member in members)
    return _NUMBER_BYTES


def condensed(kinds: Collection[str]) -> set[str]:
    """Return the kinds with one length for each level of lists."""
    levels = Counter(kind.partition("=")[0] for kind in kinds if "=" in kind)
    uneven = {level for level, count in levels.items() if count > 1}
    return {
        f"{level}=*" if mark and level in uneven else kind for kind in kinds for level, mark, _ in [kind.partition("=")]
    }


def settle(kinds: Collection[str]) -> tuple[Field, ArrowType | None]:
    """Return a column's field, and the type that Arrow reads it as. That is None where only Python gives its values.

    A list of numbers is ragged. Nested lists are an array if all their axes are even, and ragged if all but the first.
    """
    if set(kinds) <= _STRINGS:
        return OBJECTS, pa.string()
    level, axes = condensed(kinds), []
    while "list" in level:
        if any(kind[0] not in "[=" and kind != "list" for kind in level):
            return OBJECTS, None
        axes.append(next(None if kind in ("=*", "=0") else int(kind[1:]) for kind in level if kind[0] == "="))
        level = {kind[1:] for kind in level if kind[0] == "["}
    if None in axes[1:] or (dtype := _dtype(level - {"null"})) is None:
        return OBJECTS, None
    type = pa.from_numpy_dtype(dtype)
    for _ in axes:
        type = pa.list_(type)
    return Field(dtype, (None,) if len(axes) == 1 else tuple(axes)), type


def _dtype(kinds: set[str]) -> np.dtype[Any] | None:
    if kinds == {"bool"}:
        return np.dtype(bool)
    if kinds & {"bool", "str", "dict"} or (kinds and kinds <= _STRINGS):
        return None
    if kinds & {"float", "nonfinite"}:
        return None if "inexact" in kinds else np.dtype(np.float64)
    return integer_dtype(kinds)


def has_strings(kinds: Collection[str]) -> bool:
    return any(kind.lstrip("[") in _STRINGS for kind in kinds)
