"""What the cells of a delimited file hold, and their values."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from pyarrow import compute

from stoker.columns.arrays import Array, Indices
from stoker.columns.schema import OBJECT_BYTES, Field
from stoker.sources.arrow.convert import ArrowArray, ArrowType, pa, to_column
from stoker.sources.text.index import Kinds, Seen
from stoker.sources.text.integers import EXACT, integer_kinds, kinds_of_integers
from stoker.sources.text.parsers import flags, offsets, present
from stoker.sources.text.plain import Misread
from stoker.support.search import find_faults

TRUE, FALSE = ["true", "True", "TRUE"], ["false", "False", "FALSE"]
_WHOLE, _LEAD, _POWER = r"(?:0|[1-9]\d*)", r"[1-9]\d{0,2}", r"(?:[eE][+-]?\d+)"
# A cell is of the first kind that fits it, after any sign. "1.234" and "1,234" can be read in two ways.
_KINDS = {
    "int": _WHOLE,
    "point?": rf"{_LEAD}\.\d{{3}}",
    "point": rf"(?:{_WHOLE}\.\d*|\.\d+){_POWER}?",
    "comma?": rf"{_LEAD},\d{{3}}",
    "comma": rf"{_WHOLE}?,\d+{_POWER}?",
    "float": rf"{_WHOLE}{_POWER}|(?i:inf|infinity|nan)",
    "padded": rf"0\d+(?:[.,]\d+)?{_POWER}?",
    "commas": rf"{_LEAD}(?:,\d{{3}}){{2,4}}",
    "commas, point": rf"{_LEAD}(?:,\d{{3}}){{1,4}}\.\d+",
    "points": rf"{_LEAD}(?:\.\d{{3}}){{2,4}}",
    "points, comma": rf"{_LEAD}(?:\.\d{{3}}){{1,4}},\d+",
}
_PATTERNS = {kind: f"^[+-]?(?:{pattern})$" for kind, pattern in _KINDS.items()}
_PATTERNS["bool"] = f"^(?:{'|'.join(TRUE + FALSE)})$"
# Typography that has one meaning: a true minus sign, and spaces or apostrophes between thousands.
_MINUS_SIGN, _GAP = "\u2212", "[ \u00a0\u2009\u202f'\u2019]"
_GAPPED = rf"^[+{_MINUS_SIGN}-]?{_LEAD}(?:{_GAP}\d{{3}})+(?:[.,]\d+)?$"
_ANY = "|".join([*_PATTERNS.values(), _GAPPED]).replace("^[+-]?", f"^[+{_MINUS_SIGN}-]?")
_NUMBER_BYTES, _LONGEST_NUMBER, _PROBED = 8, 32, 16
_ZERO, _MINUS, _POINT, _SPACE, _LETTER = b"0-. A"


class Reading(NamedTuple):
    """How one file's cells become a column."""

    dtype: np.dtype[Any]
    decimal: str = "."
    grouped: bool = False
    typeset: bool = False
    # Whether the CSV parser can convert them itself.
    direct: bool = True


def describe(cells: ArrowArray, missing: list[str], spaced: bool) -> tuple[Kinds, Indices, Indices]:
    """Return the kinds of a column's cells, and for each cell its weight and its bytes.

    If the cells were `spaced`, the parser has not seen which of them are missing.
    """
    kinds: Kinds = {}
    lengths, first, last = _ends(cells)
    if (((first <= _SPACE) | (last <= _SPACE)) & (lengths > 0)).any():
        kinds["rough"], cells = Seen(), trimmed(cells, missing)
    wordy = (lengths > _LONGEST_NUMBER) | ((first >= _LETTER) & (lengths > 0))
    if cells.null_count:
        lengths = lengths * present(cells)
        wordy &= lengths > 0
    weights = np.where(wordy, lengths + OBJECT_BYTES, _NUMBER_BYTES)
    if spaced and (nulled := trimmed(cells, missing)).null_count > cells.null_count:
        kinds, cells = {"rough": Seen(), "spaced gap": Seen()}, nulled
    if cells.null_count < len(cells):
        given = cells.drop_null() if cells.null_count else cells
        kinds |= _plain_kinds(given) or _any_kinds(cells, given)
    return kinds, weights, lengths


def _ends(cells: ArrowArray) -> tuple[Array, Array, Array]:
    """Return each cell's length, first byte and last byte. Those of an empty cell mean nothing."""
    edges, codes = offsets(cells), _codes(cells)
    return np.diff(edges), codes.take(edges[:-1], mode="clip"), codes.take(edges[1:] - 1, mode="clip")


def _codes(cells: ArrowArray) -> Array:
    return np.frombuffer(cells.buffers()[2] or b"\0", np.uint8)


def trimmed(cells: ArrowArray, missing: list[str]) -> ArrowArray:
    cells = compute.ascii_trim_whitespace(cells)
    return compute.if_else(compute.is_in(cells, pa.array(missing)), pa.nulls(len(cells), cells.type), cells)


def _plain_kinds(cells: ArrowArray) -> Kinds | None:
    """Return the kinds of the usual columns, of integers or of decimals with a point, for which a cast is quicker than
    a pattern.
    """
    probe = "".join(cells[:_PROBED].to_pylist())
    if probe.strip("0123456789-.eE"):
        return None
    edges, codes = offsets(cells), _codes(cells)
    digits = edges[:-1] + (codes.take(edges[:-1]) == _MINUS)
    first, second = codes.take(digits, mode="clip"), codes.take(digits + 1, mode="clip")
    if ((first == ord("+")) | ((first == _ZERO) & (second != _POINT) & (digits + 1 < edges[1:]))).any():
        return None
    with suppress(pa.ArrowInvalid):
        if not probe.strip("0123456789-"):
            integers = np.asarray(to_column(cells.cast(pa.int64()), Field(np.dtype(np.int64))))
            return dict.fromkeys(kinds_of_integers(integers), Seen(len(cells)))
        values = np.asarray(to_column(cells.cast(pa.float64()), Field(np.dtype(np.float64))))
        if (np.abs(values) < EXACT).all() and _matches(cells[:_PROBED], r"^-?0\.|\.(?:\d{1,2}|\d{4,})$").any():
            return {"point": Seen(len(cells))}
    return None


def are_values(cells: ArrowArray) -> Array:
    """Return which cells are numbers or booleans."""
    return _matches(cells, _ANY)


def _matches(cells: ArrowArray, pattern: str) -> Array:
    return flags(compute.match_substring_regex(cells, pattern))


def _any_kinds(column: ArrowArray, cells: ArrowArray) -> Kinds:
    kinds: Kinds = {}
    rows = np.flatnonzero(present(column))

    def part(kind: str, fit: ArrowArray) -> ArrowArray:
        nonlocal cells, rows
        taken, chosen = cells.filter(fit), flags(fit)
        if len(taken):
            kinds[kind] = Seen(len(taken), int(rows[chosen.argmax()]), taken[0].as_py()[:60])
            cells, rows = cells.filter(compute.invert(fit)), rows[~chosen]
        return taken

    part("text", compute.invert(compute.match_substring_regex(cells, _ANY)))
    if len(cells) and _matches(cells, f"{_GAP}|{_MINUS_SIGN}").any():
        kinds |= {"rough": Seen(), "typeset": Seen(int(_matches(cells, _GAPPED).sum()))}
        cells = _retyped(cells)
    for kind, pattern in _PATTERNS.items():
        if len(cells) and len(taken := part(kind, compute.match_substring_regex(cells, pattern))) and kind == "int":
            kinds |= dict.fromkeys(_integer_kinds(taken), Seen(0)) | {"int": kinds["int"]}
    return kinds


def _retyped(cells: ArrowArray) -> ArrowArray:
    joined = compute.replace_substring_regex(cells, _GAP, "")
    cells = compute.if_else(compute.match_substring_regex(cells, _GAPPED), joined, cells)
    return compute.replace_substring(cells, _MINUS_SIGN, "-")


def _integer_kinds(cells: ArrowArray) -> set[str]:
    lengths, first, _ = _ends(cells)
    kinds = {"rough"} if (first == ord("+")).any() else set()
    cells = compute.ascii_ltrim(cells, "+")
    with suppress(pa.ArrowInvalid):
        return kinds.union(kinds_of_integers(np.asarray(to_column(cells.cast(pa.int64()), Field(np.dtype(np.int64))))))
    if lengths.max() > 400:
        return {"huge", "inexact"}
    return kinds.union(*(integer_kinds(int(cell)) for cell in cells.to_pylist()))


def arrow_type(dtype: np.dtype[Any]) -> ArrowType:
    return pa.string() if dtype.hasobject else pa.from_numpy_dtype(dtype)


def convert(name: str, cells: ArrowArray, reading: Reading, missing: list[str]) -> ArrowArray:
    """Return the cells in the column's type, or raise `Misread` with the first row that is not of it."""
    try:
        return _convert(cells, reading, missing)
    except pa.ArrowInvalid:
        faults = find_faults(
            len(cells),
            lambda rows: _convert(cells[rows.start : rows.stop], reading, missing),
            is_fault=lambda error: isinstance(error, pa.ArrowInvalid),
        )
        if (fault := next(faults, None)) is None:
            raise
    row = fault.places.start
    raise Misread(
        row,
        f"has {cells[row].as_py()!r:.60} in column {name!r}, which is no {reading.dtype}; change dtypes=, or list it "
        "in null_values= if it stands for a missing value",
    )


def _convert(cells: ArrowArray, reading: Reading, missing: list[str]) -> ArrowArray:
    cells, type = trimmed(cells, missing), arrow_type(reading.dtype)
    if pa.types.is_timestamp(type):
        # Arrow refuses more digits than the unit has, even zeros.
        cells = compute.replace_substring_regex(cells, r"(?:(\.\d*[1-9])|\.)0+($|[Z+-])", r"\1\2")
        zoned = compute.match_substring_regex(cells, r"[T ].*(?:Z|[+-]\d\d(?::?\d\d)?)$")
        nothing = pa.nulls(len(cells), cells.type)
        utc = compute.if_else(zoned, cells, nothing).cast(pa.timestamp(type.unit, "UTC")).cast(type)
        return compute.coalesce(utc, compute.if_else(zoned, nothing, cells).cast(type))
    if reading.dtype.kind in "iuf":
        if reading.typeset:
            cells = _retyped(cells)
        if reading.grouped:
            other = "," if reading.decimal == "." else "."
            grouped = compute.match_substring_regex(
                cells, rf"^[+-]?{_LEAD}(?:[{other}]\d{{3}})+(?:[{reading.decimal}]|$)"
            )
            cells = compute.if_else(grouped, compute.replace_substring(cells, other, ""), cells)
        if reading.decimal == ",":
            cells = compute.replace_substring(cells, ",", ".")
        if reading.dtype.kind != "f":
            cells = compute.replace_substring_regex(cells, r"^\+?(-?\d+)(?:\.0*)?$", r"\1")
    values = cells.cast(type)
    # Arrow rounds 1e300 to infinity, and takes 0xFF for the bits of -1.
    if reading.dtype == np.float32 and has_infinity(values.filter(compute.is_finite(cells.cast(pa.float64())))):
        raise pa.ArrowInvalid("a number is too large")
    if reading.dtype.kind == "i" and _matches(cells.filter(compute.less(values, 0)), "^0[xX]").any():
        raise pa.ArrowInvalid("a number is too large")
    return values


def has_infinity(values: ArrowArray) -> bool:
    return bool(compute.any(compute.is_inf(values)).as_py())
