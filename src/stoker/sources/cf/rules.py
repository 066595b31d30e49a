"""What a variable's attributes ask for, by xarray's rules."""

import codecs
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from stoker.columns.arrays import Array, native
from stoker.errors import DataError
from stoker.sources.cf import times
from stoker.sources.cf.decoding import Decoding

# All that bear on values.
ATTRIBUTES = frozenset(
    (
        "scale_factor",
        "add_offset",
        "_FillValue",
        "missing_value",
        "_Unsigned",
        "_Encoding",
        "units",
        "calendar",
        "bounds",
        "dtype",
    )
)
RAW_ADVICE = "read the stored values with stoker.open(..., decode_cf=False)"
_OBJECTS = np.dtype(object)


class Variable(NamedTuple):
    """`dtype` is `object` for strings of variable length. Attributes that are text are `str`."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    attributes: Mapping[str, Any]
    dimensions: tuple[str, ...] = ()


# Gives the variables of a group by name, with their dimensions. Few variables need it.
Group = Callable[[], Mapping[str, Variable]]


def decoding_of(name: str, variable: Variable, group: Group, read_row: Callable[[int], Array], label: str) -> Decoding:
    """Return the steps for the variable that `group` calls `name`. `label` names it and its file in errors."""
    dtype = native(variable.dtype)
    try:
        if dtype.kind in "SUO":
            return _strings(name, variable, group)
        if dtype.kind not in "iufc":
            return Decoding(dtype)
        attributes = {**_of_bounded(name, variable, group), **variable.attributes}
        decoding = _numbers(dtype, attributes)
        if _counts_dates(attributes):
            decoding = _dates(decoding, attributes, variable.shape[0], read_row)
    except DataError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        found = ", ".join(f"{key}={value!r:.80}" for key, value in variable.attributes.items())
        raise DataError(f"the attributes of {label} cannot be applied ({found}: {error}); {RAW_ADVICE}") from error
    return decoding._replace(changes=decoding != Decoding(dtype) or decoding.dtype != dtype)


def undecodable(label: str, dtype: np.dtype[Any], error: Exception) -> DataError:
    """Return the error for values that `Decoding.apply` has failed on."""
    return DataError(f"{label} cannot be decoded as {dtype}: {error}; {RAW_ADVICE}")


def is_spelled_out(name: str, group: Mapping[str, Variable]) -> bool:
    """Return whether the last dimension of an array of characters serves only to count the characters of strings."""
    if name not in group or not group[name].dimensions or (last := group[name].dimensions[-1]) in group:
        return False
    users = (variable for variable in group.values() if last in variable.dimensions)
    return all(variable.dtype.kind == "S" and variable.dimensions[-1] == last for variable in users)


def _strings(name: str, variable: Variable, group: Group) -> Decoding:
    dtype, attributes = variable.dtype, variable.attributes
    joined = dtype == "S1" and len(variable.shape) > 1 and is_spelled_out(name, group())
    encoding = codecs.lookup(attributes["_Encoding"]).name if dtype.kind == "S" and "_Encoding" in attributes else None
    missing = [value for value in _fill_values(attributes) if isinstance(value, str | bytes)]
    if dtype.kind == "S" and encoding is None:
        missing = [value.encode(errors="surrogateescape") if isinstance(value, str) else value for value in missing]
    elif dtype.kind == "S":
        missing = []  # xarray compares the text with a fill value that is bytes, so it finds none
    if encoding is not None or missing:
        return Decoding(_OBJECTS, joined, encoding, missing=tuple(missing), changes=True)
    return Decoding(np.dtype(f"S{max(variable.shape[-1], 1)}") if joined else dtype, joined, changes=joined)


def _fill_values(attributes: Mapping[str, Any]) -> list[Any]:
    given = (attributes[key] for key in ("missing_value", "_FillValue") if key in attributes)
    return list(dict.fromkeys(value for values in given for value in np.ravel(values) if value == value))


def _of_bounded(name: str, variable: Variable, group: Group) -> Mapping[str, Any]:
    """The bounds of times count as those times do, unless they say otherwise."""
    own = variable.attributes
    if variable.shape[-1] == 2 and ("units" not in own or (_counts_dates(own) and "calendar" not in own)):
        for other in (other.attributes for other in group().values()):
            if _text(other, "bounds") == name and _counts_dates(other):
                return {key: other[key] for key in ("units", "calendar") if key in other}
    return {}


def _text(attributes: Mapping[str, Any], key: str) -> str:
    value = attributes.get(key)
    return value if isinstance(value, str) else ""


def _counts_dates(attributes: Mapping[str, Any]) -> bool:
    return "since" in _text(attributes, "units")


def _number(attributes: Mapping[str, Any], key: str) -> Any:
    if attributes.get(key) is None:
        return None
    values = np.ravel(attributes[key])
    if values.size != 1 or values.dtype.kind not in "iuf":
        raise ValueError(f"{key} is not one number")
    return values[0]


def _numbers(dtype: np.dtype[Any], attributes: Mapping[str, Any]) -> Decoding:
    integers, units, wanted = None, _text(attributes, "units"), _text(attributes, "dtype")
    if (dtype.kind, _text(attributes, "_Unsigned")) in (("i", "true"), ("u", "false")):
        integers = np.dtype(f"{'u' if dtype.kind == 'i' else 'i'}{dtype.itemsize}")
        if "_FillValue" in attributes:
            attributes = {**attributes, "_FillValue": np.asarray(attributes["_FillValue"]).astype(integers)}
        dtype = integers
    missing = tuple(value for value in _fill_values(attributes) if isinstance(value, np.number))
    scale, offset = _number(attributes, "scale_factor"), _number(attributes, "add_offset")
    is_duration = units in times.DURATION_UNITS and wanted.startswith("timedelta64")
    is_time, numbers = is_duration or _counts_dates(attributes), None
    if scale is not None or offset is not None:
        numbers = _unpacked_dtype(dtype, scale, offset, bool(missing))
        # xarray does not widen floats whose only fill value is NaN.
        if dtype.kind == "f" and not (missing or is_time) and attributes.keys() & {"_FillValue", "missing_value"}:
            numbers = dtype
        # Zarr's attributes are Python's numbers, which take the precision of the array that they meet.
        if type(attributes.get("scale_factor")) is float:
            scale = numbers.type(scale)
        if type(attributes.get("add_offset")) is float:
            offset = numbers.type(offset)
    elif missing and dtype.kind in "iu":
        numbers = np.dtype(np.int64 if is_time else np.float32 if dtype.itemsize <= 2 else np.float64)
    elif missing:
        numbers = dtype
    decoding = Decoding(dtype if numbers is None else numbers, False, None, integers, numbers, missing, scale, offset)
    if is_duration:
        one = np.timedelta64(1, times.DURATION_UNITS[units])  # type: ignore[call-overload]
        dtype = np.result_type(np.dtype(wanted), one.dtype, np.dtype("m8[s]"))
        return decoding._replace(dtype=dtype, clock=times.Clock(int(one.astype(dtype).astype(np.int64))))
    return decoding._replace(dtype=np.dtype(bool)) if wanted == "bool" else decoding


def _unpacked_dtype(stored: np.dtype[Any], scale: Any, offset: Any, masked: bool) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(np.float64)
    if offset is None and scale.dtype.kind == "f":
        dtype = scale.dtype
    elif offset is None and stored.kind in "iu" and not masked:
        dtype = np.dtype(np.int64)
    elif scale is not None and offset is not None and scale.dtype == offset.dtype == np.float32:
        dtype = dtype if stored.kind in "iu" and stored.itemsize == 4 else scale.dtype
    return np.result_type(dtype, stored) if stored.kind == "c" else dtype


def _dates(decoding: Decoding, attributes: Mapping[str, Any], rows: int, read_row: Callable[[int], Array]) -> Decoding:
    """As in xarray, the first and the last date decide whether datetime64 will do."""
    calendar = attributes["units"], (_text(attributes, "calendar") or "standard").lower()
    if calendar[1] in times.STANDARD_CALENDARS:
        clock = times.clock_of(*calendar)
        ends = (decoding.unpacked(read_row(row)) for row in {0, rows - 1} if rows)
        if not any(times.beyond(counts, clock).any() for counts in ends):
            return decoding._replace(dtype=times.DATES, clock=clock, calendar=calendar)
    for row in {0, rows - 1} if rows else ():
        times.calendar_dates(decoding.unpacked(read_row(row)), *calendar)
    return decoding._replace(dtype=_OBJECTS, calendar=calendar)
