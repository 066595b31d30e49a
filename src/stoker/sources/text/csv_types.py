"""One type for each column of some delimited files, from the kinds of cell that all of them hold."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stoker.errors import DataError
from stoker.messages import counted
from stoker.sources.text.csv_cells import Reading
from stoker.sources.text.index import Index, Kinds
from stoker.sources.text.integers import integer_dtype

_TEXT, _FLOAT = np.dtype(object), np.dtype(np.float64)
# By decimal mark: the kinds that show it, those that need it, those with a fraction under it, and those with groups.
_SHOWS = {".": {"point", "commas, point"}, ",": {"comma", "points, comma"}}
_NEEDS = {".": _SHOWS["."] | {"commas"}, ",": _SHOWS[","] | {"points"}}
_FRACTIONS = {".": _SHOWS["."] | {"point?", "float"}, ",": _SHOWS[","] | {"comma?", "float"}}
_GROUPS = {".": {"comma?", "commas", "commas, point"}, ",": {"point?", "points", "points, comma"}}
_MARKED = _NEEDS["."] | _NEEDS[","] | {"point?", "comma?"}
_NUMBERS = _MARKED | {"int", "float"}
_RARE = 0.05
# A number with a mark or a unit beside it, a spreadsheet's error, or a sign for "none".
_SLIP = re.compile(r"[^\w\s]{0,2} ?[\d.,]+(?: ?[^\w\s]| \w{1,3})?|#[A-Z/0]+[!?]|[^\w\s]{1,3}")


class Types:
    def __init__(self, indexes: Sequence[Index], decimal: str | None, dtypes: Mapping[str, np.dtype[Any]]) -> None:
        self._indexes, self._decimal, self._dtypes = indexes, decimal, dtypes
        self._shown = [self._marks_shown(index) for index in indexes]

    @staticmethod
    def _marks_shown(index: Index) -> set[str]:
        numeric = [set(kinds) for kinds in index.kinds.values() if not kinds.keys() & {"text", "bool", "padded"}]
        if index.facts["dialect"]["delimiter"] == ",":  # between commas, "1,2" is as often a list of labels
            numeric = [kinds - {"comma"} for kinds in numeric]
        return {mark for mark in ".," for kinds in numeric if kinds & _SHOWS[mark] and not kinds & _NEEDS[_other(mark)]}

    def readings(self, name: str) -> list[Reading]:
        """Return a reading for each file."""
        found = [index.kinds.get(name, {}) for index in self._indexes]
        kinds, asked = set().union(*found), self._dtypes.get(name)
        if asked is not None and asked.kind not in "iuf":
            return [Reading(asked, direct=asked.hasobject)] * len(found)
        if asked is None and (kinds & {"text", "padded"} or ("bool" in kinds and kinds & _NUMBERS)):
            self._doubt_text(name, found)
            return [Reading(_TEXT)] * len(found)
        if asked is None and "bool" in kinds:
            return [Reading(np.dtype(bool), direct="rough" not in some) for some in found]
        marks = [self._mark(name, number, some, asked is not None) for number, some in enumerate(found)]
        dtype = asked if asked is not None else self._dtype(name, found, marks)
        if dtype.hasobject:
            return [Reading(_TEXT)] * len(found)
        readings = []
        for some, mark in zip(found, marks, strict=True):
            mark = mark or "."
            grouped = bool(some.keys() & _GROUPS[mark])
            direct = not (grouped or "rough" in some or (asked is not None and asked.kind != "f"))
            readings.append(Reading(dtype, mark, grouped, "typeset" in some, direct))
        return readings

    def _dtype(self, name: str, found: Sequence[Kinds], marks: Sequence[str | None]) -> np.dtype[Any]:
        kinds = set().union(*found)
        if None in marks:
            if any(some.keys() & _SHOWS["."] and some.keys() & _SHOWS[","] for some in found):
                raise DataError(
                    f"column {name!r} of {self._indexes[marks.index(None)].plain.file.path} has both decimal points "
                    f'and decimal commas; mend it, or pass dtypes={{{name!r}: "str"}} if it is text'
                )
            return _TEXT
        if not any(some.keys() & _FRACTIONS[mark or "."] for some, mark in zip(found, marks, strict=True)):
            whole = integer_dtype(kinds) if kinds & _NUMBERS else _FLOAT
            # Telephone numbers are written in threes too, but all of them.
            codes = 0 < _count(found, {"typeset"}) == _count(found, _NUMBERS)
            return _TEXT if whole is None or codes else whole
        if "inexact" in kinds:
            fractions = self._first_with(_FRACTIONS["."] | _FRACTIONS[","], found)
            path = self._first_with({"inexact"}, found)
            raise DataError(
                f"column {name!r} holds decimals in {fractions}, and in {path} integers too long for a float64 to "
                f'keep; pass dtypes={{{name!r}: "float64"}} to round them, or dtypes={{{name!r}: "str"}} to keep '
                "the text"
            )
        return _FLOAT

    def _mark(self, name: str, number: int, kinds: Kinds, numeric: bool) -> str | None:
        """Return a column's decimal mark in one file. Return None if under neither are all its cells numbers."""
        index = self._indexes[number]
        possible = [mark for mark in self._decimal or ".," if not kinds.keys() & _NEEDS[_other(mark)]]
        shown = self._shown[number] or set().union(*self._shown)
        if not kinds.keys() & _MARKED:
            return self._decimal or ("," if shown == {","} else ".")
        if not possible:
            return self._decimal if numeric else None
        if self._decimal or kinds.keys() & _SHOWS["."]:
            return possible[0]
        if "points, comma" in kinds or ("comma" in kinds and numeric):
            return ","
        if len(shown) == 1 and (agreed := shown.intersection(possible)):
            return agreed.pop()
        if "points" in kinds or ("comma" in kinds and shown == {"."}):
            return None
        if not kinds.keys() & (_GROUPS["."] | {"comma"}) and "," not in shown:
            return "."
        dialect, by_rows = index.facts["dialect"], index.facts["names"][0] in index.facts["unnamed"]
        if dialect["delimiter"] == ";" and dialect["quotes_text"] and by_rows and "comma?" in kinds:
            return ","  # as R's `write.csv2` writes it
        seen = next(seen for kind, seen in kinds.items() if kind in _MARKED)
        raise DataError(
            f"column {name!r} holds {seen.value!r} in row {seen.row} of {index.plain.file.path}, which can be read in "
            f'more than one way; say which mark begins a fraction with decimal="," or decimal=".", or keep the text '
            f'with dtypes={{{name!r}: "str"}}'
        )

    def _doubt_text(self, name: str, found: Sequence[Kinds]) -> None:
        """A few words among many numbers are more often stand-ins or slips than a sign that all are text."""
        words, numbers = _count(found, {"text"}), _count(found, _NUMBERS)
        if not 0 < words <= numbers or _count(found, {"padded"}):
            return
        seen = next(some["text"] for some in found if "text" in some)
        if words < _RARE * numbers or _SLIP.fullmatch(seen.value):
            path, other = self._first_with({"text"}, found), self._first_with(_NUMBERS, found)
            raise DataError(
                f"column {name!r} holds numbers{'' if other == path else f' in {other}'}, and "
                f"{counted(words, 'other cell')} such as {seen.value!r} in row {seen.row} of {path}; pass "
                f'null_values=[{seen.value!r}] if that is a missing value, or dtypes={{{name!r}: "str"}} if it is text'
            )

    def _first_with(self, kinds: set[str], found: Sequence[Kinds]) -> str:
        pairs = zip(self._indexes, found, strict=True)
        return next(index.plain.file.path for index, some in pairs if some.keys() & kinds)


def _count(found: Sequence[Kinds], kinds: set[str]) -> int:
    return sum(seen.number for some in found for kind, seen in some.items() if kind in kinds)


def _other(mark: str) -> str:
    return "," if mark == "." else "."
