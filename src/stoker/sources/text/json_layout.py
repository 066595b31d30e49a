"""Finding the rows of a JSON file without parsing it, and putting each on a line of its own."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from stoker.columns.arrays import Array, Indices
from stoker.errors import DataError
from stoker.messages import listing

_IS_MARK = bytes(code in b'"[]{},\r\n' for code in range(256))
_STEPS = np.array([(code in b"[{") - (code in b"]}") for code in range(256)], np.int8)
_KEY = rb'("(?:[^"\\]|\\.)*+")\s*:\s*'
_KEY_BYTES = 4096
_QUOTE, _COMMA, _LF, _CR, _SPACE = b'",\n\r '


class Marks(NamedTuple):
    """The brackets, commas and line breaks that are outside strings, and the depth after each."""

    places: Indices
    codes: Array
    depths: Indices
    quoted: bool  # whether the bytes end inside a string


def marks_of(data: bytes, depth: int = 0, quoted: bool = False) -> Marks:
    if b"\\" in data:
        data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    places = np.flatnonzero(np.frombuffer(data.translate(_IS_MARK), bool))
    codes = np.frombuffer(data, np.uint8)[places]
    quotes = codes == _QUOTE
    inside = np.logical_xor.accumulate(quotes) ^ quoted
    kept = ~(inside | quotes)
    codes = codes[kept]
    depths = np.cumsum(_STEPS[codes], dtype=np.int64) + depth
    return Marks(places[kept], codes, depths, bool(inside[-1]) if len(inside) else quoted)


def layout_of(path: str, head: bytes, field: str | None, may_wrap: bool) -> tuple[int, str | None] | None:
    """Return the arguments for `as_lines`, or None if the file has a row a line. `head` is its start."""
    head = head.lstrip()
    if field is not None:
        if not head.startswith(b"{"):
            raise DataError(f"{path} is not a JSON object, so it has no field {field!r}; leave out field=")
        return 2, field
    if not head.startswith((b"{", b"[")):
        return None
    if re.match(rb"\{[^\r\n]*[^\s\[{,:}][ \t]*[\r\n]+\{", head):  # a first line that is cut short
        return None
    marks = marks_of(head)
    closings = marks.places[marks.depths == 0]
    end = int(closings[0]) + 1 if len(closings) else len(head)
    first, rest = head[:end], head[end:].lstrip(b" \t")
    if not rest.strip():
        if first.startswith(b"["):
            return 1, None
        if may_wrap and (field := _wrapped(path, first, marks, bool(len(closings)))) is not None:
            return 2, field
    one_line = b"\n" not in first and b"\r" not in first and rest[:1] in b"\r\n"
    return None if one_line else (0, None)


def _wrapped(path: str, text: bytes, marks: Marks, whole: bool) -> str | None:
    """Return the field that holds the rows of a lone object. Return None if the object is a row itself."""
    member = re.compile(rb"\s*" + _KEY + rb"(\[\s*[\[{]|.)", re.DOTALL)
    places = [0, *marks.places[(marks.depths == 1) & (marks.codes == _COMMA)].tolist()]
    members = {_name(found[1]): found[2] for place in places if (found := member.match(text, place + 1))}
    tables = [name for name, start in members.items() if len(start) > 1]
    if tables and len(members) == 1 and whole:
        return tables[0]
    if tables:
        raise DataError(
            f"{path} is one JSON object, with lists under {listing(map(repr, tables))}; name the list that holds the "
            f'rows, as in field={tables[0]!r}, or pass format="jsonl" if the object is one row'
        )
    if members and all(start in b"[{" for start in members.values()):
        raise DataError(
            f"{path} is one JSON object, with the keys {listing(map(repr, members), 4)}, and no list of rows; save "
            'it as one (in pandas, with orient="records"), name a list with field=, or pass format="jsonl" if the '
            "object is one row"
        )
    return None


def _name(key: bytes) -> str:
    try:
        return str(json.loads(key))
    except ValueError:
        return key.decode(errors="replace")


def as_lines(path: str, pieces: Iterator[bytes], level: int, field: str | None) -> Iterator[bytes]:
    """Yield the values that lie inside `level` brackets: a series of them, a list's, or those of the list under
    `field`.
    """
    depth, quoted, held, before = 0, False, b"", b""
    taking, found = level == 0, level == 0
    for piece in chain(filter(None, pieces), [b""]):
        data = held + piece
        # An escape must not be parted from what it escapes.
        held = b"\\" * ((len(data) - len(data.rstrip(b"\\"))) % 2) if piece else b""
        data = data[: len(data) - len(held)]
        places, codes, depths, quoted = marks_of(data, depth, quoted)
        steps, out = _STEPS[codes], np.frombuffer(data, np.uint8).copy()
        out[places[(codes == _LF) | (codes == _CR)]] = _SPACE
        if level:
            out[places[(depths == level) & (codes == _COMMA)]] = _LF
        else:
            out[places[(depths == 0) & (codes == _COMMA)]] = _SPACE
            out = np.insert(out, places[(depths == 0) & (steps < 0)] + 1, _LF)
        begin = 0
        edges = ((depths == level) & (steps > 0)) | ((depths == level - 1) & (steps < 0))
        for place in places[edges].tolist() if level else ():
            if taking:
                yield out[begin:place].tobytes() + b"\n"
                taking, begin = False, place + 1
            elif data[place] == ord("[") and (field is None or _is_under(field, before, data, place)):
                if found and field is None:
                    raise _trailing(path)
                taking, found, begin = True, True, place + 1
        if taking:
            yield out[begin:].tobytes()
        elif found and field is None and data[begin:].strip():
            raise _trailing(path)
        depth, before = int(depths[-1]) if len(depths) else depth, (before + data[-_KEY_BYTES:])[-_KEY_BYTES:]
    if level and (depth or quoted):
        raise DataError(f"{path} is not valid JSON, as a bracket or a quote is never closed; it may be cut short")
    if not found:
        raise DataError(f"{path} has no list under the key {field!r}; check field=")


def _is_under(field: str, before: bytes, data: bytes, place: int) -> bool:
    text = (before if place < _KEY_BYTES else b"") + data[max(place - _KEY_BYTES, 0) : place]
    key = text.rstrip().removesuffix(b":").rstrip()
    spellings = (json.dumps(field, ensure_ascii=escaped).encode() for escaped in (False, True))
    return any(key.endswith(spelled) and key[: -len(spelled)].rstrip().endswith((b"{", b",")) for spelled in spellings)


def _trailing(path: str) -> DataError:
    return DataError(f"{path} goes on after the end of its JSON list; remove the rest, or save it as an object a line")
