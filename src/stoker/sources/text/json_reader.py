"""Stepping through a JSON text that may not fit in memory. Python's parser reads each value."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from stoker.errors import DataError
from stoker.messages import size_text
from stoker.sources.text.limits import DEEPEST, LONGEST_ROW

_parse = json.JSONDecoder().raw_decode
# Files that were joined end to end may have a byte-order mark each.
_next_mark = re.compile("[^ \t\r\n\ufeff]").search
# A number, a word or an escape that is cut short ends within so many characters of the cut.
_MARGIN = 16


class Reader:
    def __init__(self, path: str, pieces: Iterable[str]) -> None:
        self.path, self._pieces = path, iter(pieces)
        self._text, self._at, self._start = "", 0, 0
        self._lines = self._characters = 0  # those before `_text`, and those of its first line

    def peek(self) -> str:
        """Return the next character that is no space, or "" at the end."""
        while not (found := _next_mark(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def take(self, mark: str) -> bool:
        """Step over a character if it is the next."""
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Any:
        """Return the next value. After an error the reader is still before it."""
        self.peek()
        while True:
            try:
                value, end = _parse(self._text, self._at)
            except json.JSONDecodeError as error:
                cut = error.pos + _MARGIN > len(self._text) or error.msg.startswith("Unterminated")
                if not (cut and self._read_more()):
                    raise self._invalid(error.msg.removesuffix(" at"), error.pos) from None
            except RecursionError:
                raise self._error(f"is nested over {DEEPEST} deep, which is the limit; flatten it") from None
            except ValueError as error:
                raise self._error(f"has a number that cannot be read ({error})") from None
            else:
                if end + _MARGIN < len(self._text) or not self._read_more():
                    self._start, self._at = self._at, end
                    return value

    def line(self) -> str:
        """Return the next value as it is written, but on one line."""
        self.value()
        return self._text[self._start : self._at].replace("\n", " ").replace("\r", " ")

    def items(self) -> Iterator[None]:
        """Stop before each item of the next list, for the caller to read it."""
        return self._entries("[", "]")

    def members(self) -> Iterator[str]:
        """Yield each key of the next object, for the caller to read its value."""
        for _ in self._entries("{", "}"):
            if self.peek() != '"':
                raise self._invalid("Expecting a key in double quotes", self._at)
            key = self.value()
            self._require(":")
            yield key

    def skip(self, levels: int = 4) -> None:
        """Step over the next value, which may be far larger than a row."""
        if self.peek() == "[":
            for _ in self.items():
                self.value()
        elif self.peek() == "{" and levels:
            for _ in self.members():
                self.skip(levels - 1)
        else:
            self.value()

    def _entries(self, opening: str, closing: str) -> Iterator[None]:
        self._require(opening)
        while self.peek() not in (closing, ""):
            yield
            if not self.take(","):
                break
        self._require(closing)

    def _require(self, mark: str) -> None:
        if not self.peek():
            raise DataError(f"{self.path} is not valid JSON, as a bracket is never closed; it may be cut short")
        if not self.take(mark):
            raise self._invalid(f"Expecting {mark!r}", self._at)

    def _read_more(self) -> bool:
        """Double the unread text, so that a long value is parsed only a few times. Return False if there is no more."""
        unread = len(self._text) - self._at
        if unread > LONGEST_ROW + _MARGIN:
            raise self._error(f"starts a row of over {size_text(LONGEST_ROW)}, which is the limit; split the row")
        more, size = [], 0
        while size <= unread and (piece := next(self._pieces, None)) is not None:
            more.append(piece)
            size += len(piece)
        if size:
            self._lines, self._characters = self._place(self._at)
            self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return bool(size)

    def _place(self, at: int) -> tuple[int, int]:
        last = self._text.rfind("\n", 0, at)
        return self._lines + self._text.count("\n", 0, at), self._characters + at if last < 0 else at - last - 1

    def _invalid(self, cause: str, at: int) -> DataError:
        (lines, characters), shown = self._place(at), self._text[max(at - 30, self._at) : at + 30]
        return self._error(
            f"is not valid JSON ({cause} at line {lines + 1:,}, character {characters + 1:,}): {shown!r}; mend it, "
            "or check that the file is not cut short"
        )

    def _error(self, problem: str) -> DataError:
        return DataError(f"line {self._place(self._at)[0] + 1:,} of {self.path} {problem}")
