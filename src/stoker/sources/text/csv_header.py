"""The first rows of a delimited file as one table: where it begins, its dialect, and the names of its columns."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from stoker.errors import DataError
from stoker.messages import counted
from stoker.sources.text.csv_options import BACKSLASH, Options
from stoker.sources.text.csv_rows import Dialect, stray_quotes
from stoker.sources.text.csv_sample import (
    LEAST_ROWS,
    Row,
    has_row_names,
    is_header,
    is_second_header,
    is_spark_header,
    is_value,
    names_values,
    quotes_text,
)

LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)")
_MOST_TITLE_ROWS = 12


class Top(NamedTuple):
    dialect: Dialect
    names: list[str]  # as they are written, so some may be empty or the same
    start: int
    # Whether the first row is names. It is None in a part of Spark's that cannot tell, which is read as having none.
    header: bool | None = False
    # Whether the first row was taken for names only since it is text.
    assumed: bool = False
    # The first row of a part of Spark's, as it is written.
    first: str = ""


class Table:
    """The first rows, as one delimiter would have them."""

    def __init__(self, path: str, text: str, delimiter: str, rows: list[Row], options: Options) -> None:
        self._path, self._text, self.delimiter, self.rows, self._options = path, text, delimiter, rows, options
        rows = [row for row in rows if not row.is_comment] or rows
        counts = Counter(len(row.cells) for row in rows)
        self.width = max(counts, key=lambda width: (counts[width], width), default=1)
        if rows and self.width < rows[0].filled == max(counts) and (self.width > 1 or options.fill_rows):
            self.width = max(counts)  # a header above short rows

    def fit(self) -> tuple[float, int, float]:
        """Higher is better: the share of rows of the table's width, few titles, and the share of values."""
        if self.width == 1:
            return 0, 0, 0
        first = next(at for at, row in enumerate(self.rows) if len(row.cells) == self.width)
        body, last = self.rows[first:], self.rows[first:][-LEAST_ROWS:]
        even = sum(len(row.cells) == self.width for row in body) / len(body)
        return even, -first, sum(row.values for row in last) / sum(len(row.cells) for row in last)

    def is_one_column(self) -> bool:
        return all(len(row.cells) == 1 for row in self.rows)

    def is_cut_text(self) -> bool:
        """Return whether it is a lone name above rows of uneven width, as text is that only happens to hold the
        delimiter.
        """
        head, *body = self.rows
        if len(head.cells) > 1 or head.is_comment or len({len(row.cells) for row in body}) < 2 or body[0].after_gap:
            return False
        values = sum(row.values for row in body if len(row.cells) > 1)
        return not self._options.fill_rows and " " not in head.cells[0] and 4 * values < len(body)

    def top(self, start: int) -> Top:
        """`start` is where the text that was sampled begins."""
        options, missing = self._options, self._options.null_values or ()
        row_names = options.row_names
        if row_names is None:
            row_names = options.header is not False and not options.spark and has_row_names(self.rows, self.delimiter)
        at = self._below_title() if options.skip_rows is None and not row_names else 0
        row, body = self.rows[at], self.rows[at + 1 :]
        for above in () if options.quote_given else self.rows[: at + (options.header is not False)]:
            self._refuse_merged(above)
        header, names = (True, ["", *row.cells]) if row_names else (options.header, self._padded(row, body))
        assumed = False
        if header is None and options.spark:
            # Where a row of nulls comes first, there is no header above it.
            header = row.start == start and (self._is_given(row) or is_spark_header(row, body, missing))
            header = header if options.names is None else bool(header)
        elif header is None:
            header = self._is_header(row, body)
            assumed = header and not row.values and not self._names_values(at)
            if not header and not all(above.is_comment for above in self.rows[:at]):
                raise self._unsure(self.rows[0], row, "has no header below it")
        if header and names[0].startswith("# "):  # as NumPy writes it
            names = [names[0][2:], *names[1:]]
        width = len(names) if header else max(len(names), self.width * options.fill_rows)
        dialect = self._dialect(at, bool(header), width, row_names)
        first = self._line(row) if options.spark else ""
        if header:
            return Top(dialect, list(map(_decoded, names)), row.end, header, assumed, first)
        return Top(dialect, [""] * width, start if dialect.keep_empty and not at else row.start, header, first=first)

    def _dialect(self, at: int, header: bool, width: int, row_names: bool) -> Dialect:
        options, (row, *body) = self._options, self.rows[at:]
        spaced = row.spaced == set().union(*(one.spaced for one in body)) == {True}
        quoted = header and not options.spark and quotes_text(self.rows[at:])
        # R escapes quotes, and leaves backslashes as they are.
        like_r = quoted and (row_names or self.delimiter == " " or any(one.bare for one in body))
        keep_empty = options.spark and width > 1 if options.keep_empty_rows is None else options.keep_empty_rows
        return Dialect(
            self.delimiter,
            options.quote,
            spaced and self.delimiter != " " and not options.spark,
            width,
            options.fill_rows,
            self._line(row)
            if header and width > 1
            else "",  # In a table of one column, a cell may well equal its name.
            f"{'' if like_r else BACKSLASH}{options.quote}" if options.escape == BACKSLASH else "",
            quoted,
            keep_empty,
        )

    def _line(self, row: Row) -> str:
        return self._text[row.start : row.end].rstrip("\r\n")

    def _is_given(self, row: Row) -> bool:
        return tuple(map(_decoded, row.cells)) == self._options.names

    def _refuse_merged(self, row: Row) -> None:
        """The first pass looks for stray quotes only below the header."""
        lines = [line for line in re.split("[\r\n]", self._text[row.start : row.end]) if line]
        if len(lines) > 1 and all(line.count(self.delimiter) + 1 == self.width for line in lines):
            raise DataError(
                f"line {self._lines_above(row) + 1} of {self._path}, {self._shown(row)}, "
                f"{stray_quotes(self._options.quote)}"
            )

    def _padded(self, row: Row, body: Sequence[Row]) -> list[str]:
        """Return the first row's cells, and empty ones if the rows below it end in delimiters."""
        width = len(row.cells)
        if width >= self.width or self._options.header is False:
            return row.cells
        if not any(any(below.cells[width:]) for below in body):
            return row.cells + [""] * (self.width - width)
        if len(body) > 1 and all(len(below.cells) == self.width for below in body):
            raise self._unsure(row, body[0], f"has {counted(width, 'cell')} where the rows below have {self.width}")
        return row.cells

    def _is_header(self, row: Row, body: Sequence[Row]) -> bool:
        names, missing = self._options.names, self._options.null_values or ()
        if self._is_given(row):
            return True
        if body and body[0].cells != row.cells and is_second_header(body[0], body[1:], missing):
            raise DataError(
                f"{self._path} has two rows of words above its numbers, {self._shown(row)} and {self._shown(body[0])}; "
                f"pass skip_rows={self._lines_above(body[0])} if the second is the header, skip_rows="
                f"{self._lines_above(body[1])} with names=[...] if it holds units, or header=True if it is data"
            )
        verdict = is_header(row, [below for below in body if below.cells != row.cells], missing, names is None)
        if verdict is None:
            spaces = ', and delimiter=" " if spaces part its cells' * (len(row.cells) == 1 and " " in row.cells[0])
            raise DataError(
                f"the first row of {self._path}, {self._shown(row)}, may be names or values; pass header=True or "
                f"header=False{spaces}"
            )
        return verdict

    def _below_title(self) -> int:
        """Return the first row that is neither a comment nor a title.

        In doubt it is the first of all, so none is lost.
        """
        rows, last = self.rows, len(self.rows) - 1
        at = next((at for at, row in enumerate(rows) if not row.is_comment or self._is_commented_row(at)), 0)
        if self._options.header is False:
            return at
        below = next((below for below in range(at, last) if not self._is_title(rows[below])), last)
        if below > at and self._is_under_title(rows[at:below], below):
            return below
        # Notes may be as wide as the table. Then only an empty line sets them apart.
        gaps = [below for below in range(at + 1, min(at + _MOST_TITLE_ROWS, last)) if rows[below].after_gap]
        for below in gaps if len(gaps) < 4 else ():
            above = rows[at:below]
            is_table = len(above) > 2 and all(len(row.cells) == self.width == row.filled for row in above)
            is_table |= self._may_head(at)
            if self._names_values(below) and len(rows[below].cells) == self.width and not is_table:
                return below
        return at

    def _is_commented_row(self, at: int) -> bool:
        """A header or a value may begin with # too."""
        if len(self.rows[at].cells) != self.width:
            return False
        if self.width == 1:
            return not self.rows[at].cells[0].startswith("# ") or not any(row.values for row in self.rows)
        below = self.rows[at + 1 : at + 2]
        return not below or not (self._names_values(at + 1) or (below[0].is_comment and " " in below[0].cells[0]))

    def _names_values(self, at: int) -> int:
        return names_values(self.rows[at], self.rows[at + 1 :], self._options.null_values or ())

    def _may_head(self, at: int) -> bool:
        cells = self.rows[at].cells
        return len(cells) == self.width and ":" not in cells[0] and self._names_values(at) > 0

    def _is_title(self, row: Row) -> bool:
        """A spreadsheet pads a title to the width of the table."""
        if len(row.cells) != self.width:
            return len(row.cells) < self.width or row.is_comment
        sparse = row.filled == 1 < self.width or (row.filled == 2 < self.width and bool(row.cells[1]))
        return sparse and bool(row.cells[0]) and not is_value(row.cells[0])

    def _is_under_title(self, title: Sequence[Row], at: int) -> bool:
        row = self.rows[at]
        if self._is_title(row):
            return False
        if any(above.filled > 1 for above in title) and not row.after_gap:
            # These may also be the first rows of a table whose last columns are mostly empty.
            first = at - len(title)
            return self._names_values(at) > (self._names_values(first) if self._may_head(first) else 0)
        if self._names_values(at):
            return True
        # A lone word is as likely to be the header of one column whose cells hold the delimiter.
        prose = len(title) > 1 or " " in title[0].cells[0] or row.after_gap
        return prose and (not row.values or len(title[0].cells) < self.width)

    def _unsure(self, row: Row, below: Row, cause: str) -> DataError:
        return DataError(
            f"the first row of {self._path}, {self._shown(row)}, {cause}; pass skip_rows={self._lines_above(below)} if "
            "it is a title, with names=[...] if it is a header that lacks a name, row_names=True if that is the first "
            f"column's, as in R, or delimiter= if the cells are not parted by {self.delimiter!r}"
        )

    def _lines_above(self, row: Row) -> int:
        return len(LINE.findall(self._text, 0, row.start))

    def _shown(self, row: Row) -> str:
        return repr(_decoded(self._text[row.start : min(row.end, row.start + 60)]))


def _decoded(cell: str) -> str:
    return cell.encode("latin-1").decode(errors="replace").strip()
