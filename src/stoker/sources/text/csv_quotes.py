"""Telling a quoted cell of several lines from rows that lie between two stray quotes.

Both are valid CSV. A row is in doubt if each of its lines would be a row too, were those two quotes only text.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from pyarrow import compute

from stoker.columns.arrays import Array, Indices
from stoker.errors import DataError
from stoker.sources.arrow.convert import ArrowArray, pa, take
from stoker.sources.text.csv_cells import are_values
from stoker.sources.text.csv_rows import Dialect, stray_quotes
from stoker.sources.text.index import Kinds, Seen, line_breaks
from stoker.sources.text.parsers import flags

# So many values in their right columns, inside one cell, are no chance.
_TELLING_VALUES = 2


def rows_of_several_lines(
    dialect: Dialect, data: bytes, starts: Indices, ends: Indices, typed: Mapping[int, Sequence[str]]
) -> Kinds:
    """Count the rows that span lines as "one row", "doubtful" or "merged".

    `typed` has the position of each column that holds no text, with the cells that may stand for no value in it.
    """
    if dialect.quote is None or dialect.quote.encode() not in data:
        return {}
    breaks = line_breaks(data)
    owners = starts.searchsorted(breaks, "right") - 1
    inside = (owners >= 0) & (breaks < ends[owners])
    if not inside.any():
        return {}
    breaks, spanning = breaks[inside], np.bincount(owners[inside], minlength=len(starts)) > 0
    firsts, lasts = _lines(data, starts[spanning], ends[spanning], breaks)
    owners = starts.searchsorted(firsts, "right") - 1
    quotes, delimiters = dialect.unquoting(data, breaks)
    before = delimiters.searchsorted(firsts)
    widths = delimiters.searchsorted(lasts) - before + 1
    suspect = spanning.copy()
    suspect[owners[widths > dialect.width if dialect.fill_rows else widths != dialect.width]] = False

    # Rows that were swallowed have values where the table has, and lines of prose have words there.
    values, words = np.zeros((2, len(starts)), np.int64)
    delimiters = np.append(delimiters, len(data))
    for at, missing in typed.items() if suspect.any() else ():
        lines = np.flatnonzero(suspect[owners] & (widths > at))
        lefts = delimiters[before[lines] + at - 1] + 1 if at else firsts[lines]
        rights = np.minimum(delimiters[before[lines] + at], lasts[lines])
        if (swallowed := quotes.searchsorted(lefts) % 2 == 1).any():
            cells = compute.ascii_trim(_strings(data, lefts[swallowed], rights[swallowed]), f" \t{dialect.quote}")
            fit, absent = are_values(cells), flags(compute.is_in(cells, pa.array(missing, cells.type)))
            np.add.at(values, owners[lines[swallowed]], fit)
            np.add.at(words, owners[lines[swallowed]], ~fit & ~absent)
    suspect &= values >= words
    merged = suspect & (values >= _TELLING_VALUES)

    def seen(rows: Array) -> Seen:
        first = int(rows.argmax())
        return Seen(int(rows.sum()), first, data[starts[first] : ends[first]][:60].decode(errors="ignore"))

    kinds = {"one row": spanning & ~suspect, "doubtful": suspect & ~merged, "merged": merged}
    return {kind: seen(rows) for kind, rows in kinds.items() if rows.any()}


def _lines(data: bytes, starts: Indices, ends: Indices, breaks: Indices) -> tuple[Indices, Indices]:
    """Return where the lines of some rows start and end, without those that are blank."""
    firsts, lasts = (np.sort(np.append(*edges), kind="stable") for edges in ((starts, breaks + 1), (ends, breaks)))
    firsts, lasts, codes = firsts[lasts > firsts], lasts[lasts > firsts], np.frombuffer(data, np.uint8)
    padded = np.flatnonzero((codes[firsts] == ord(" ")) & (codes[lasts - 1] == ord(" ")))
    if len(padded):
        blank = padded[flags(compute.ascii_is_space(_strings(data, firsts[padded], lasts[padded])))]
        return np.delete(firsts, blank), np.delete(lasts, blank)
    return firsts, lasts


def _strings(data: bytes, starts: Indices, ends: Indices) -> ArrowArray:
    """Return these ranges of the bytes, which rise and do not overlap."""
    edges = np.column_stack([starts, ends]).ravel()
    with_gaps = pa.Array.from_buffers(pa.large_string(), len(edges) - 1, [None, *map(pa.py_buffer, (edges, data))])
    return take(with_gaps, np.arange(0, len(edges), 2))


def refuse_merged_rows(path: str, quote: str | None, found: Kinds) -> None:
    """Where most cells of several lines cannot be rows, the writer quoted them, and a few look like rows by chance."""
    seen, doubtful = found.get("merged"), found.get("doubtful")
    if seen is None and doubtful is not None and doubtful.number >= found.get("one row", Seen(0)).number:
        seen = doubtful
    if seen is not None:
        raise DataError(f"row {seen.row} of {path}, {seen.value!r}, {stray_quotes(quote)}")
