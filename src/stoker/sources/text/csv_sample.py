"""The first rows of a delimited file, and whether one of them holds names."""

import re
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

from stoker.sources.text.csv_options import MISSING
from stoker.sources.text.limits import MOST_COLUMNS

LEAST_ROWS = 8
_MOST_ROWS, _MOST_CELLS, _JUDGED_ROWS = 100, 20_000, 20
_NUMBER = r"[+-]?(?:\d[\d.,]*+|[.,]\d++)(?:e[+-]?\d+)?"
_VALUE = re.compile(rf"{_NUMBER}|[+-]?inf|true|false|\d{{1,4}}[-/:]\d\d?[-/:][\d:.,+\-/ TZ]++", re.IGNORECASE)
# Numbers with marks or spaces, which are read as text: "$5", "12%", "1 234" or "0.5e+00 1.5e+00".
_FIGURES = re.compile(r"[^\w]*+\d(?:[\d\W]|(?<=\d)[eE](?=[+-]?\d))*+", re.ASCII)


def is_value(cell: str) -> bool:
    """Return whether it is a number, a truth value, a date or a time."""
    return bool(_VALUE.fullmatch(cell))


class Row(NamedTuple):
    start: int
    end: int
    cells: list[str]
    after_gap: bool
    spaced: set[bool]  # whether its delimiters have a space beside them
    bare: list[str]  # its cells that are neither quoted nor empty

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    @property
    def values(self) -> int:
        return sum(map(is_value, self.cells))

    @property
    def is_comment(self) -> bool:
        return self.cells[0].startswith("#")


def sample(text: str, start: int, whole: bool, delimiter: str, quote: str | None) -> list[Row]:
    """Leave out empty rows. `text` has a character for each byte, so places in it are places in the file."""
    mark, pair = re.escape(delimiter), re.escape(quote or "")
    closing = pair if whole else f"(?:{pair}|\\Z)"
    quoted = f"{' *+' * (delimiter != ' ')}{pair}((?:[^{pair}]++|{pair}{pair})*+){closing}" if quote else "(?!)()"
    cell = re.compile(f"(?:{quoted})?([^{mark}\r\n]*+)({mark}|\r\n?|\n|\\Z)")
    empty = re.compile(f"[ \t\r\n{mark}]*(?:[\r\n]|\\Z)")
    rows: list[Row] = []
    gap, budget = False, _MOST_CELLS
    while start < len(text) and len(rows) < (_MOST_ROWS if budget > 0 else LEAST_ROWS):
        if skipped := empty.match(text, start):
            start, gap = skipped.end(), True
            continue
        cells: list[str] = []
        bare: list[str] = []
        spaced: set[bool] = set()
        for found in cell.finditer(text, start):
            inside, outside, ending = found.groups()
            beside = " " in text[max(found.start() - 2, 0) : found.start() + 1]
            if cells and (outside or (beside and inside)):
                spaced.add(beside)
            cells.append((inside.replace(2 * quote, quote) + outside if inside and quote else outside).strip(" \t"))
            if inside is None and cells[-1]:
                bare.append(cells[-1])
            if len(cells) > MOST_COLUMNS:
                return [*rows, Row(start, found.end(), cells, gap, spaced, bare)]
            if ending != delimiter:
                break
        if any(cells) and (ending or whole):
            rows.append(Row(start, found.end(), cells, gap, spaced, bare))
        start, gap, budget = found.end(), not any(cells), budget - len(cells)
    return rows


def _typed(width: int, body: Sequence[Row], missing: Collection[str]) -> list[int]:
    """Return the columns that hold values and not text."""
    absent, rows = {*MISSING, *missing, "?", "-", "."}, [row.cells for row in body[:_JUDGED_ROWS]]
    columns = ([row[at] for row in rows if at < len(row) and row[at] not in absent] for at in range(width))
    return [at for at, cells in enumerate(columns) if 2 * sum(map(is_value, cells)) > len(cells)]


def _is_name(cell: str, missing: Collection[str]) -> bool:
    return cell not in MISSING and cell not in missing and not is_value(cell) and cell not in ("?", "-", ".")


def names_values(row: Row, body: Sequence[Row], missing: Collection[str]) -> int:
    """Return how many different names a row has above columns of values, if it has no value itself."""
    if row.values:
        return 0
    return len({row.cells[at] for at in _typed(len(row.cells), body, missing) if _is_name(row.cells[at], missing)})


def is_second_header(row: Row, body: Sequence[Row], missing: Collection[str]) -> bool:
    """Return whether a row below the header holds units or more names."""
    if not names_values(row, body, missing):
        return False
    first, *others = _typed(len(row.cells), body, missing)
    words = (_is_name(cell, missing) for below in body for cell in below.cells[first : first + 1])
    return bool(others) or (len(body) > 1 and not any(words))


def is_header(row: Row, body: Sequence[Row], missing: Collection[str], usual: bool) -> bool | None:
    """Return None if it cannot be told. `usual` is the answer for a row of text above text."""
    if usual and _heads_index(row, body):
        return True
    if usual and row.cells == ["", "0"]:  # as pandas writes a series that has no name
        return None
    if not body:
        return usual and not row.values
    cells, typed = row.cells, _typed(len(row.cells), body, missing)
    names = [cells[at] for at in typed if _is_name(cells[at], missing)]
    numbered = [at for at in typed if is_value(cells[at])]
    if names and len(names) >= len(numbered):
        return True
    if numbered:
        below = [[one.cells[at] for at in numbered if at < len(one.cells)] for one in body]
        verdict = _numbers_name([cells[at] for at in numbered], below)
        return (None if names else False) if verdict is False else verdict or (True if names else None)
    if typed and usual and (typed != [0] or cells[0]):  # only gaps above values, and not that of pandas' index
        return None
    if usual and all(_are_figures(one.cells) for one in (row, *body[:_JUDGED_ROWS])):
        return None
    again = (sum(one.cells[at : at + 1] == [cell] for one in body) for at, cell in enumerate(cells) if cell)
    return usual and (None if max(again) > 1 else True)


def _heads_index(row: Row, body: Sequence[Row]) -> bool:
    """Return whether it is the header that pandas or R writes, with no name above the labels of the rows."""
    first, *names = row.cells
    labels = [below.cells[0] for below in body]
    if first or not names or not all(names) or not all(labels) or len(set(labels)) < len(labels):
        return False
    quoted = not row.bare and any(below.bare for below in body)
    return quoted or (len(names) > 1 and _count_up(names)) or (bool(labels) and _count_up(labels))


def _count_up(cells: Sequence[str]) -> bool:
    return list(cells) == [str(number) for number in range(len(cells))]


def quotes_text(rows: Sequence[Row]) -> bool:
    """Return whether a header and the rows below it have quotes around all text, as R writes them."""
    return not rows[0].bare and all(cell in MISSING or is_value(cell) for row in rows[1:] for cell in row.bare)


def has_row_names(rows: Sequence[Row], delimiter: str) -> bool:
    """Return whether R's `write.table` wrote these: each has a name in quotes, and the header none above those."""
    head, *body = rows
    if not body or not quotes_text(rows) or not any(row.cells[-1] for row in body):
        return False
    if any(len(row.cells) != len(head.cells) + 1 or row.after_gap or len(row.bare) == row.filled for row in body):
        return False
    # A title above a header may look the same.
    is_data = body[0].bare or body[0].cells[0].isdigit() or delimiter == " "
    return bool(is_data) or (len(head.cells) > 1 and not names_values(body[0], body[1:], ()))


def is_spark_header(row: Row, body: Sequence[Row], missing: Collection[str]) -> bool | None:
    """Return None if only the other parts can tell. Spark's names are never empty or the same."""
    if len(set(row.cells) - {""}) < len(row.cells):
        return False
    if row.values:
        return is_header(row, body, missing, False)
    if names_values(row, body, missing):
        return True
    again = any(cell == name for below in body for cell, name in zip(below.cells, row.cells, strict=False))
    return False if again and is_header(row, body, missing, True) is None else None


def _are_figures(cells: Sequence[str]) -> bool:
    return all(_FIGURES.fullmatch(cell) or cell in MISSING for cell in cells)


def _numbers_name(heads: Sequence[str], body: Sequence[Sequence[str]]) -> bool | None:
    """Return whether numbers above numbers are names, such as years, wavelengths or pandas' 0, 1, 2."""
    given = [cell for row in body for cell in row if cell not in MISSING]
    if all(map(_is_year, heads)) and not any(map(_is_year, given)):
        return True if len(heads) > 1 else None
    if len(heads) > 1 and _count_up(heads):
        return True if not any(cell.isdigit() for cell in given) else False if all(map(_rise, body)) else None
    if all(re.match(r"\d+[-/:]", head) for head in heads) and not any(re.match(r"\d+[-/:]", cell) for cell in given):
        return True
    return None if len(heads) >= 6 and _rise(heads) and not any(map(_rise, body)) else False


def _is_year(cell: str) -> bool:
    return bool(re.fullmatch(r"(?:19|20)\d\d", cell))


def _rise(cells: Sequence[str]) -> bool:
    try:
        return all(low < high for low, high in pairwise(float(cell.replace(",", ".")) for cell in cells))
    except ValueError:
        return False
