"""How xarray keeps dimensions and fill values in Zarr."""

import base64
import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker.columns.arrays import Array, native
from stoker.errors import DataError
from stoker.sources.cf import rules
from stoker.sources.cf.decoding import Decoding
from stoker.sources.cf.rules import ATTRIBUTES, RAW_ADVICE, Variable
from stoker.sources.dimensions import Labels


def dimensions_of(document: Mapping[str, Any], attributes: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the names of an array's dimensions, or nothing if it has none."""
    names = document.get("dimension_names") or attributes.get("_ARRAY_DIMENSIONS")
    names = names or [path.rpartition("/")[2] for path in document.get("_NCZARR_ARRAY", {}).get("dimrefs", ())]
    return tuple(map(str, names)) if any(names) else ()


def labels_of(array: Any) -> Labels | None:
    """Return what a `Local` or a `Foreign` says of its axes, if each has a name."""
    document, attributes = array.metadata()
    names = dimensions_of(document, attributes)
    return Labels.of(names, array.shape, attributes) if len(names) == len(array.shape) else None


def meaning_of(document: Mapping[str, Any], attributes: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the attributes that bear on an array's values. Without named dimensions none does."""
    if not dimensions_of(document, attributes):
        return None
    return {key: attributes[key] for key in sorted(ATTRIBUTES) if attributes.get(key) is not None}


def decoding_of(array: Any) -> Decoding:
    """Return what the attributes of a `Local` or a `Foreign` ask for."""
    unchanged = Decoding(native(array.dtype))
    if array.ragged is not None or array.runs_code or not dimensions_of(*array.metadata()):
        return unchanged

    def group() -> dict[str, Variable]:
        return {name: _variable(other) for name, other in array.beside().items() if other.shape}

    def read_row(row: int) -> Array:
        array.fill([(row, out := np.empty((1, *array.shape[1:]), array.dtype))])
        return out

    label = f"{array.name!r} in {array.where}"
    try:
        variable = _variable(array)
    except (ValueError, TypeError, struct.error) as error:
        raise DataError(f"the _FillValue of {label} cannot be read ({error}); {RAW_ADVICE}") from error
    return rules.decoding_of(array.own_name, variable, group, read_row, label)


def _variable(array: Any) -> Variable:
    """In version 2 the array's own fill value marks what is missing, and in version 3 an attribute does."""
    document, attributes = array.metadata()
    meaning = meaning_of(document, attributes) or {}
    given = meaning.get("_FillValue")
    if document.get("zarr_format") == 2:
        if document.get("fill_value") is not None:
            meaning["_FillValue"] = array.fill_value
    elif isinstance(given, str) and array.dtype.kind in "fS":
        packed = base64.standard_b64decode(given)
        meaning["_FillValue"] = packed if array.dtype.kind == "S" else struct.unpack("<d", packed)[0]
    elif isinstance(given, list) and array.dtype.kind == "c":
        meaning["_FillValue"] = complex(*(struct.unpack("<d", base64.standard_b64decode(part))[0] for part in given))
    return Variable(np.dtype(array.dtype), array.shape, meaning, dimensions_of(document, attributes))
