"""Where the rows of a delimited file begin and end."""

import re
from codecs import BOM_UTF8
from dataclasses import dataclass

import numpy as np

from stoker.columns.arrays import Array, Indices
from stoker.sources.text.index import Split, line_breaks, split_at
from stoker.sources.text.plain import Misread
from stoker.support.lazy import cached_property

QUOTE_ADVICE = (
    r'double the quotes inside a quoted cell, pass escape="\\" if they follow a backslash, or pass quote=None if '
    "quotes in this file are only text"
)


def stray_quotes(quote: str | None) -> str:
    """Return the words that follow the name of a row which may be several."""
    return (
        "has quotes around what look like whole rows; mend the file or pass quote=None if those quotes are only "
        f"text, or pass quote={quote!r} if they enclose one cell"
    )


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str | None
    # Whether spaces around a cell are only layout, as in `1, "a"`.
    spaced: bool = False
    width: int = 1
    fill_rows: bool = False
    # The header's line, with a character for each byte. Files that were joined end to end have it again further down.
    header: str = ""
    # The characters that a backslash escapes in a quoted cell. If there are none, quotes are doubled.
    escaped: str = ""
    # Whether all text is in quotes, as R writes it.
    quotes_text: bool = False
    # Whether a row of empty cells is a row. In a table of one column that is an empty line.
    keep_empty: bool = False

    @cached_property
    def _quoted(self) -> re.Pattern[bytes]:
        """A quote opens a cell only at its start. Elsewhere, as in `5" nails`, it is text."""
        delimiter, quote = re.escape(self.delimiter), re.escape(self.quote or "")
        spaces = " *+" if self.spaced else ""
        inside = f"(?:[^{quote}]++|{quote}{quote})*+"
        return re.compile(f"(?<![^{delimiter}\r\n]){spaces}({quote}{inside}(?:{quote}|\\Z()))".encode())

    @cached_property
    def _empty(self) -> re.Pattern[bytes]:
        """In a file of one column, a pair of quotes is how writers spell an empty cell."""
        if self.keep_empty:
            return re.compile(b"[%s]*+" % b" \t".replace(self.delimiter.encode(), b""))
        pair = f"|{re.escape(self.quote * 2)}(?!{re.escape(self.quote)})" if self.quote and self.width > 1 else ""
        return re.compile(f"(?:[ \t{re.escape(self.delimiter)}]{pair})*+".encode())

    @property
    def keeps_empty_lines(self) -> bool:
        return self.keep_empty and self.width == 1

    def split(self, data: bytes, final: bool) -> Split:
        """Leave out empty rows, and repeats of the header."""
        breaks = self._outside(line_breaks(data), self._quotes(data, final))
        if self.keeps_empty_lines:
            return _all_lines(data, breaks, final)
        starts, ends, used = split_at(breaks, len(data), final)
        starts, ends, codes = starts[ends > starts], ends[ends > starts], np.frombuffer(data, np.uint8)
        blank, suspects = _among(f" \t{self.delimiter}{self.quote or ''}"), np.arange(len(starts))
        for places in (starts, ends - 1, np.minimum(starts + 1, ends - 1), (starts + ends) // 2):
            suspects = suspects[blank[codes[places[suspects]]]]
        empty = [row for row in suspects.tolist() if self._empty.fullmatch(data, starts[row], ends[row])]
        unwanted = empty + self._headers(data, starts, ends)
        return np.delete(starts, unwanted), np.delete(ends, unwanted), used

    def _headers(self, data: bytes, starts: Indices, ends: Indices) -> list[int]:
        header = self.header.encode("latin-1")
        if not header or header not in data:
            return []
        lines, lengths = (header, BOM_UTF8 + header), ends - starts
        suspects = np.flatnonzero((lengths == len(lines[0])) | (lengths == len(lines[1])))
        return [row for row in suspects.tolist() if data[starts[row] : ends[row]] in lines]

    def _quotes(self, data: bytes, final: bool) -> Indices:
        """Return places that open and close quoted text in turn."""
        if self.quote is None or self.quote.encode() not in data:
            return np.zeros(0, np.int64)
        data = self._masked(data)
        codes, edge = np.frombuffer(b"\n%s\n" % data, np.uint8), _among(f"\r\n{self.delimiter}{self.quote}")
        places = np.flatnonzero(codes == ord(self.quote)) - 1
        if not edge[codes[places[::2]]].all():
            cells = [(found.start(1), found.end(1) - 1, found[2]) for found in self._quoted.finditer(data)]
            places = np.array([place for cell in cells for place in cell[: 2 if cell[2] is None else 1]], np.int64)
        after = re.compile(f" *+(?:[\r\n{re.escape(self.delimiter)}]|\\Z)".encode())
        for pair in np.flatnonzero(~edge[codes[places[1::2] + 2]]).tolist():
            if not after.match(data, int(places[2 * pair + 1]) + 1):
                raise Misread(int(places[2 * pair]), f"has a quoted cell with text after its end; {QUOTE_ADVICE}")
        if self.escaped and len(doubled := np.flatnonzero(places[2::2] == places[1:-1:2] + 1)):
            fix = f"pass escape={self.quote!r} if no quote in this file follows a backslash"
            raise Misread(int(places[2 * doubled[0] + 1]), f"has a doubled quote; {fix}")
        if final and len(places) % 2:
            raise Misread(
                int(places[-1]), f"opens a quote that is never closed; the file is cut short, or {QUOTE_ADVICE}"
            )
        return places

    def _masked(self, data: bytes) -> bytes:
        """Return the bytes with zeros for each backslash and what it escapes."""
        for character in self.escaped:
            data = data.replace(f"\\{character}".encode(), b"\0\0")
        return data

    def unescaped(self, data: bytes, backslashes: bool) -> bytes:
        """Return the rows with doubled quotes in place of escaped ones, and if asked with single backslashes.

        Arrow's own `escape_char` would also take the backslashes of cells without quotes, which are text.
        """
        if not self.escaped or b"\\" not in data:
            return data
        codes = np.frombuffer(data, np.uint8).copy()
        places = np.flatnonzero(codes != np.frombuffer(self._masked(data), np.uint8))[::2]
        places = places[self._quotes(data, True).searchsorted(places) % 2 == 1]
        codes[places] = codes[places + 1]
        return (np.delete(codes, places[codes[places] == ord("\\")]) if backslashes else codes).tobytes()

    def has_quoted_empty(self, data: bytes, starts: Indices, ends: Indices) -> bool:
        """Return whether some cell of these rows is only a pair of quotes."""
        if self.quote is None or self.spaced or 2 * self.quote.encode() not in data:
            return False
        quotes = self._quotes(data, True)
        gaps = np.diff(quotes, prepend=-2, append=len(data) + 2)
        empty = quotes[::2][(gaps[1::2] == 1) & (gaps[:-1:2] > 1) & (gaps[2::2] > 1)]
        return bool((starts.searchsorted(empty, "right") > ends.searchsorted(empty, "right")).any())

    @staticmethod
    def _outside(places: Indices, quotes: Indices) -> Indices:
        return places[quotes.searchsorted(places) % 2 == 0] if len(quotes) else places

    def widths(self, data: bytes, starts: Indices, ends: Indices) -> Indices:
        delimiters = self._delimiters(data, self._quotes(data, True))
        return delimiters.searchsorted(ends) - delimiters.searchsorted(starts) + 1

    def unquoting(self, data: bytes, breaks: Indices) -> tuple[Indices, Indices]:
        """Return the quotes around these line breaks, and the delimiters there would be if those were only text."""
        quotes = self._quotes(data, True)
        doubled = 2 * np.flatnonzero(quotes[2::2] == quotes[1:-1:2] + 1) + 1
        pairs = np.delete(quotes, np.append(doubled, doubled + 1)).reshape(-1, 2)
        around = breaks.searchsorted(pairs[:, 0]) < breaks.searchsorted(pairs[:, 1])
        return pairs[around].ravel(), self._delimiters(data, pairs[~around].ravel())

    def _delimiters(self, data: bytes, quotes: Indices) -> Indices:
        return self._outside(np.flatnonzero(np.frombuffer(data, np.uint8) == ord(self.delimiter)), quotes)

    def tidy(self, data: bytes, starts: Indices, ends: Indices) -> bytes:
        """Return only these rows, and with `fill_rows` all at full width."""
        lacking = self.width - self.widths(data, starts, ends) if self.fill_rows else np.zeros(len(starts), np.int64)
        rows, delimiter = zip(starts.tolist(), ends.tolist(), lacking.tolist(), strict=True), self.delimiter.encode()
        return b"\n".join([data[start:end] + delimiter * more for start, end, more in rows])

    def unspaced(self, data: bytes) -> bytes:
        """Arrow sees a quote only as a cell's first byte."""
        if self.spaced and self.quote and f" {self.quote}".encode() in data:
            return self._quoted.sub(rb"\1", data)
        return data


def _all_lines(data: bytes, breaks: Indices, final: bool) -> Split:
    """Return the lines, empty ones too, where a CR and the LF after it are one break."""
    codes = np.frombuffer(data + (b"\0" if final else b"\n"), np.uint8)
    starts, ends, used = split_at(breaks[(codes[breaks] != 13) | (codes[breaks + 1] != 10)], len(data), final)
    return starts, ends - ((ends > starts) & (codes[ends - 1] == 13)), used


def _among(characters: str) -> Array:
    table = np.zeros(256, bool)
    table[list(characters.encode())] = True
    return table
