"""What is read from a record for one column."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.arguments import column_names, integer
from stoker.columns.schema import OBJECTS, Field
from stoker.support.lazy import cached_property

# These are the parser's numbers. The sections are also bits.
WHOLE_RECORD, BYTES, FLOAT, INT64 = range(4)
FEATURES, FEATURE_LISTS = 1, 2
KIND_NAMES = {BYTES: "bytes", FLOAT: "float32", INT64: "int64"}
# Tells a feature list from a feature of the same name.
LIST_PREFIX = "feature_lists."


@dataclass(frozen=True)
class Feature:
    """Only the first two axes can be None. With both, or with bytes, a row is made of Python lists."""

    key: str
    sections: int
    kind: int
    shape: tuple[int | None, ...] = ()
    text: bool = False

    @cached_property
    def field(self) -> Field:
        if self.kind in (WHOLE_RECORD, BYTES) or None in self.shape[1:]:
            return OBJECTS
        return Field(np.dtype(KIND_NAMES[self.kind]), self.shape)

    @cached_property
    def count(self) -> int:
        """Return the values of a row, or 0 if that varies."""
        return math.prod(axis or 0 for axis in self.shape)

    @cached_property
    def step(self) -> int:
        """Return the values of each item along the first axis, or 0 if that varies."""
        return math.prod(axis or 0 for axis in self.shape[1:])

    @cached_property
    def wanted(self) -> tuple[bytes, int, int, int, int]:
        return self.key.encode(errors="surrogateescape"), self.sections, self.kind, self.count, self.step


RAW = Feature("", 0, WHOLE_RECORD)


def declared(schema: Mapping[str, Any]) -> dict[str, Feature]:
    """Return the user's schema. Each name may yet be that of a feature or of a feature list."""
    if not isinstance(schema, Mapping) or not schema:
        raise TypeError(f'schema must be a dict such as {{"x": ("float32", 64), "y": "int64"}}, not {schema!r:.80}')
    return {name: _declared(name, schema[name]) for name in column_names("schema", list(schema))}


def _declared(name: str, given: Any) -> Feature:
    dtype, shape = given if isinstance(given, tuple | list) and len(given) == 2 else (given, ())
    try:
        dtype = {float: "float32", None: "void"}.get(dtype, dtype)
        dtype = np.dtype(dtype)
    except (TypeError, ValueError):
        dtype = np.dtype("void")
    kinds = {"float32": FLOAT, "int64": INT64, "bytes": BYTES, "object": BYTES, "str": BYTES}
    if dtype.name not in kinds:
        raise ValueError(
            f'the schema gives {name!r} as {given!r}; give "float32", "int64", "bytes" or "str", alone or as '
            "(type, shape). Records hold no other type, so convert afterwards with cast"
        )
    kind, axes = kinds[dtype.name], shape if isinstance(shape, tuple | list) else (shape,)
    shape = tuple(None if axis is None else integer(f"an axis of {name!r} in schema", axis, 1) for axis in axes)
    if shape not in ((), (None,), (None, None)) and (kind == BYTES or None in shape[1:]):
        fits = "(), (None,) or (None, None)" if kind == BYTES else "one where only the first is None, or (None, None)"
        raise ValueError(f"the schema gives {name!r} the shape {shape}; give {fits}")
    if math.prod(axis or 1 for axis in shape) >= 1 << 31:
        raise ValueError(f"the schema gives {name!r} the shape {shape}, which no record can hold; give a smaller one")
    if name.startswith(LIST_PREFIX):
        return Feature(name.removeprefix(LIST_PREFIX), FEATURE_LISTS, kind, shape, dtype.kind == "U")
    return Feature(name, FEATURES | FEATURE_LISTS, kind, shape, dtype.kind == "U")
