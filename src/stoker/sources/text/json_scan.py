"""The first pass over JSON rows. Python's parser takes over for the lines that Arrow's refuses or would change."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from pyarrow import json as arrow_json

from stoker.columns.arrays import Indices
from stoker.sources.arrow.convert import ArrowArray, pa
from stoker.sources.text.encoding import text_pieces
from stoker.sources.text.index import Scan, Seen, Split, Survey, line_breaks, split_at
from stoker.sources.text.json_layout import ORIENTS, Layout, layout_of
from stoker.sources.text.json_types import Unsure, condensed, describe_array, describe_value
from stoker.sources.text.limits import DEEPEST
from stoker.sources.text.parsers import reader_of, whole
from stoker.sources.text.plain import Misread, Plain

BARE = "data"
_HEAD_BYTES, _ROW_BYTES = 4 << 20, 16
_SAMPLED_ROWS, _SAMPLED_BYTES, _MOST_CELLS = 128, 1024, 2 << 20
_KEY = re.compile(rb'"([^"\\]*+)"\s*+:')
# In each MiB of rows.
_MOST_KEYS = 10_000
# A row with no more brackets than this cannot be deep enough to overflow Arrow's stack.
_SAFE_BRACKETS = 1024
_BLANK = b" \t" + BOM_UTF8
_IS_BLANK = np.array([code in _BLANK for code in range(256)])


def begin(given: Layout | None, may_wrap: bool, labelled: bool, inner: Sequence[str], plain: Plain) -> Scan:
    """`given` is the layout that the user named. `inner` are names such as "user.age", of fields inside objects."""
    if layout := given or layout_of(plain.file.path, *_head(plain), may_wrap):
        plain = plain.copied(*layout._replace(labelled=labelled and layout.form in ORIENTS))
    head = plain.read(plain.start, _HEAD_BYTES).lstrip()
    bare = not head.startswith(b"{")
    # Each column of a chunk costs some calls, so those of a wide table are larger.
    keys = 0 if bare else len(set(_KEY.findall(head.partition(b"\n")[0])))
    chunk_bytes = min(max(keys << 12, 1 << 20), 16 << 20)
    survey = partial(_survey, bare, inner, most_keys=_MOST_KEYS * (chunk_bytes >> 20))
    return Scan(plain, plain.start, plain.size, _split, survey, {"bare": bare}, chunk_bytes)


def _head(plain: Plain) -> tuple[str, bool]:
    """Return the start of a file's text, and whether that is all of it."""
    head = ""
    with closing(text_pieces(plain.file, plain.encoding)) as pieces:
        for piece in pieces:
            head += piece
            if len(head) >= _HEAD_BYTES:
                return head, False
    return head, True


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


def arrays_of(table: Any) -> dict[str, ArrowArray]:
    return dict(zip(table.schema.names, map(whole, table.columns), strict=True))


def array_at(arrays: Mapping[str, ArrowArray], name: str) -> ArrowArray | None:
    if name in arrays:
        return arrays[name]
    first, *rest = name.split(".")
    array = arrays.get(first)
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


def _survey(bare: bool, inner: Sequence[str], data: bytes, starts: Indices, ends: Indices, most_keys: int) -> Survey:
    long = np.flatnonzero(ends - starts > 2 * _SAFE_BRACKETS)
    for start, end in zip(starts[long].tolist(), ends[long].tolist(), strict=True):
        if _openings(data, start, end) > _SAFE_BRACKETS:
            _row(bare, data, start, end)
    if (bare or _are_objects(data, starts, ends)) and not _has_scattered_keys(data, starts, ends):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError, UnicodeError, Unsure):
            table = parse(wrapped(data) if bare else data)
            if table.num_rows == len(starts) and table.num_columns <= (1 if bare else most_keys):
                table.validate()
                return _survey_table(table, inner)
    return _survey_rows(bare, inner, data, starts, ends, most_keys)


def _openings(data: bytes, start: int, end: int) -> int:
    return data.count(b"[", start, end) + data.count(b"{", start, end)


def _is_too_deep(row: Any) -> bool:
    level = [row] if type(row) in (list, dict) else []
    for _ in range(DEEPEST):
        values = chain.from_iterable(inside.values() if type(inside) is dict else inside for inside in level)
        level = [value for value in values if type(value) in (list, dict)]
    return bool(level)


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
    if all(keys <= first for keys in others):
        return False
    return len(set(_KEY.findall(data))) * len(starts) > max(_MOST_CELLS, len(data) // 2)


def _survey_table(table: Any, inner: Sequence[str]) -> Survey:
    kinds: dict[str, set[str]] = {}
    sizes: dict[str, tuple[Indices | slice, Indices]] = {}
    arrays, weights = arrays_of(table), np.full(table.num_rows, _ROW_BYTES)
    for name in dict.fromkeys([*arrays, *inner]):
        if (array := array_at(arrays, name)) is not None:
            sizes[name] = slice(None), describe_array(array, kinds.setdefault(name, set()))
            if name in arrays:
                weights += sizes[name][1]
    return _result(weights, sizes, kinds, arrays)


def _survey_rows(
    bare: bool, inner: Sequence[str], data: bytes, starts: Indices, ends: Indices, most_keys: int
) -> Survey:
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
        if len(keys) > most_keys:
            raise Misread(start, f"brings the keys to over {most_keys:,}; put keys that are data in an inner object")
    pairs = {name: np.array(found, np.int64).T for name, found in cells.items()}
    return _result(weights, {name: (rows, sizes) for name, (rows, sizes) in pairs.items()}, kinds, keys)


def _row(bare: bool, data: bytes, start: int, end: int) -> dict[str, Any]:
    try:
        row = json.loads(data[start:end].strip(_BLANK).decode())
        too_deep = _openings(data, start, end) > DEEPEST and _is_too_deep(row)
    except RecursionError:
        too_deep = True
    except ValueError as error:
        cause = re.sub(r"(?: at)?: line 1 column (\d+).*", r" at character \1", str(error))
        shown = data[start : min(end, start + 60)].decode(errors="replace").strip()
        raise Misread(start, f"is not valid JSON ({cause}): {shown!r}; mend or remove it") from None
    if too_deep:
        raise Misread(start, f"is nested over {DEEPEST} deep, which is the limit; flatten it")
    if bare:
        return {BARE: row}
    if not isinstance(row, dict):
        raise Misread(start, f"is {json.dumps(row):.60}, and the rows before it are objects; mend or remove it")
    return row


def _result(weights: Indices, sizes: Any, kinds: dict[str, set[str]], keys: Collection[str]) -> Survey:
    """The kind "key" marks a name that rows have, and that is not only a way into their objects."""
    marked = {name: sorted(condensed(found | {"key"} if name in keys else found)) for name, found in kinds.items()}
    return Survey(weights, sizes, {name: dict.fromkeys(found, Seen()) for name, found in marked.items()}, {})
