"""The first pass over JSON rows. Python's parser takes over for the lines that Arrow's refuses or would change."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np
from pyarrow import json as arrow_json

from stoker.columns.arrays import Indices
from stoker.sources.arrow.convert import ArrowArray, pa
from stoker.sources.text.encoding import utf8_pieces
from stoker.sources.text.index import Scan, Seen, Split, Survey, line_breaks, split_at
from stoker.sources.text.json_layout import layout_of, marks_of
from stoker.sources.text.json_types import DEEPEST, Unsure, describe_array, describe_value
from stoker.sources.text.parsers import reader_of, whole
from stoker.sources.text.plain import Misread, Plain

BARE = "data"
_HEAD_BYTES, _ROW_BYTES = 4 << 20, 16
_SAMPLED_ROWS, _SAMPLED_BYTES, _MOST_CELLS = 128, 1024, 2 << 20
_KEY = re.compile(rb'"([^"\\]*+)"\s*+:')
_MOST_KEYS = 10_000
# A row no longer than this cannot be deep enough to overflow a parser's stack.
_SAFE_BYTES = 2048
_BLANK = b" \t" + BOM_UTF8
_IS_BLANK = np.array([code in _BLANK for code in range(256)])


def begin(field: str | None, may_wrap: bool, inner: Sequence[str], plain: Plain) -> Scan:
    """`inner` are names such as "user.age", which may be of fields inside objects."""
    head = b""
    with closing(utf8_pieces(plain.file, plain.encoding)) as pieces:
        for piece in pieces:
            head += piece
            if len(head) >= _HEAD_BYTES:
                break
    if layout := layout_of(plain.file.path, head, field, may_wrap):
        plain = plain.copied(*layout)
        head = plain.read(0, _HEAD_BYTES)
    bare = not head.lstrip().startswith(b"{")
    survey = partial(_survey, bare, inner)
    return Scan(plain, plain.start, plain.size, _split, survey, {"bare": bare}, chunk_bytes=1 << 20)


def _split(data: bytes, final: bool) -> Split:
    starts, ends, used = split_at(line_breaks(data), len(data), final)
    starts, ends, codes = starts[ends > starts], ends[ends > starts], np.frombuffer(data, np.uint8)
    padded = np.flatnonzero(_IS_BLANK[codes[starts]] & _IS_BLANK[codes[ends - 1]]).tolist()
    blank = [row for row in padded if not data[starts[row] : ends[row]].strip(_BLANK)]
    return np.delete(starts, blank), np.delete(ends, blank), used


def lines_of(data: bytes) -> list[bytes]:
    return [row for line in data.splitlines() if (row := line.strip(_BLANK))]


def wrapped(data: bytes) -> bytes:
    """Return rows that are not objects, as objects of one key."""
    opening = b'{"%s":' % BARE.encode()
    return opening + (b"}\n" + opening).join(lines_of(data)) + b"}"


def parse(data: bytes, schema: Any = None) -> Any:
    reading = arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1)
    parsing = arrow_json.ParseOptions(schema, unexpected_field_behavior="infer" if schema is None else "ignore")
    return arrow_json.read_json(reader_of(data), reading, parsing)


def array_at(table: Any, name: str) -> ArrowArray | None:
    if name in table.schema.names:
        return whole(table[name])
    first, *rest = name.split(".")
    array = whole(table[first]) if first in table.schema.names else None
    for key in rest:
        if array is None or not pa.types.is_struct(array.type) or array.type.get_field_index(key) < 0:
            return None
        array = array.flatten()[array.type.get_field_index(key)]
    return array


def value_at(row: Any, name: str) -> Any:
    if name in row:
        return row[name]
    for key in name.split("."):
        row = row.get(key) if isinstance(row, dict) else None
    return row


def _survey(bare: bool, inner: Sequence[str], data: bytes, starts: Indices, ends: Indices) -> Survey:
    long = np.flatnonzero(ends - starts > _SAFE_BYTES)
    for start, end in zip(starts[long].tolist(), ends[long].tolist(), strict=True):
        _check_depth(data, start, end)
    if (bare or _are_objects(data, starts, ends)) and not _has_scattered_keys(data, starts, ends):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError, UnicodeError, Unsure):
            table = parse(wrapped(data) if bare else data)
            if table.num_rows == len(starts) and table.num_columns <= (1 if bare else _MOST_KEYS):
                table.validate()
                return _survey_table(table, inner)
    return _survey_rows(bare, inner, data, starts, ends)


def _check_depth(data: bytes, start: int, end: int) -> None:
    openings = data.count(b"[", start, end) + data.count(b"{", start, end)
    if openings > DEEPEST and marks_of(data[start:end]).depths.max(initial=0) > DEEPEST:
        raise Misread(start, f"is nested over {DEEPEST} deep, which is the limit; flatten it")


def _are_objects(data: bytes, starts: Indices, ends: Indices) -> bool:
    """Old versions of Arrow take `null` for a row, or crash on it."""
    codes = np.frombuffer(data, np.uint8)
    others = np.flatnonzero((codes[starts] != ord("{")) & (codes[ends - 1] != ord("}"))).tolist()
    return all(data[starts[row] : ends[row]].lstrip().startswith(b"{") for row in others)


def _has_scattered_keys(data: bytes, starts: Indices, ends: Indices) -> bool:
    """Where keys are data, such as words or ids, Arrow's memory would grow with the square of the rows."""
    step = len(starts) // _SAMPLED_ROWS + 1
    rows = zip(starts[::step].tolist(), ends[::step].tolist(), strict=True)
    first, *others = (set(_KEY.findall(data, start, min(end, start + _SAMPLED_BYTES))) for start, end in rows)
    return not all(keys <= first for keys in others) and len(set(_KEY.findall(data))) * len(starts) > _MOST_CELLS


def _survey_table(table: Any, inner: Sequence[str]) -> Survey:
    kinds: dict[str, set[str]] = {}
    sizes: dict[str, tuple[Indices | slice, Indices]] = {}
    keys, weights = set(table.schema.names), np.full(table.num_rows, _ROW_BYTES)
    for name in dict.fromkeys([*table.schema.names, *inner]):
        if (array := whole(table[name]) if name in keys else array_at(table, name)) is not None:
            sizes[name] = slice(None), describe_array(array, kinds.setdefault(name, set()))
            weights += sizes[name][1] * (name in keys)
    return _result(weights, sizes, kinds, keys)


def _survey_rows(bare: bool, inner: Sequence[str], data: bytes, starts: Indices, ends: Indices) -> Survey:
    kinds: dict[str, set[str]] = {}
    cells: dict[str, list[tuple[int, int]]] = {}
    keys: set[str] = set()
    weights = np.full(len(starts), _ROW_BYTES)
    for number, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        row = _row(bare, data, start, end)
        deeper = {name: value for name in inner if name not in row and (value := value_at(row, name)) is not None}
        for name, value in (row | deeper).items():
            size = describe_value(value, kinds.setdefault(name, set()))
            cells.setdefault(name, []).append((number, size))
            weights[number] += size * (name in row)
        keys.update(row)
        if len(keys) > _MOST_KEYS:
            raise Misread(start, f"brings the keys to over {_MOST_KEYS:,}; put keys that are data in an inner object")
    pairs = {name: np.array(found, np.int64).T for name, found in cells.items()}
    return _result(weights, {name: (rows, sizes) for name, (rows, sizes) in pairs.items()}, kinds, keys)


def _row(bare: bool, data: bytes, start: int, end: int) -> dict[str, Any]:
    _check_depth(data, start, end)
    try:
        row = json.loads(data[start:end].strip(_BLANK).decode())
    except ValueError as error:
        cause = re.sub(r"(?: at)?: line 1 column (\d+).*", r" at character \1", str(error))
        shown = data[start : min(end, start + 60)].decode(errors="replace").strip()
        raise Misread(start, f"is not valid JSON ({cause}): {shown!r}; mend or remove it") from None
    if bare:
        return {BARE: row}
    if not isinstance(row, dict):
        raise Misread(start, f"is {json.dumps(row):.60}, and the rows before it are objects; mend or remove it")
    return row


def _result(weights: Indices, sizes: Any, kinds: dict[str, set[str]], keys: Collection[str]) -> Survey:
    """The kind "key" marks a name that rows have, and that is not only a way into their objects."""
    marked = {name: sorted(found | {"key"} if name in keys else found) for name, found in kinds.items()}
    return Survey(weights, sizes, {name: dict.fromkeys(found, Seen()) for name, found in marked.items()}, {})
