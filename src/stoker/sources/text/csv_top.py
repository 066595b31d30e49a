"""The top of a delimited file, under the delimiter that suits its first rows best."""

import re
from collections.abc import Sequence

from stoker.errors import DataError
from stoker.sources.text.csv_header import LINE, Table, Top
from stoker.sources.text.csv_options import BACKSLASH, Options
from stoker.sources.text.csv_rows import Dialect
from stoker.sources.text.csv_sample import (
    LEAST_ROWS,
    sample,
)
from stoker.sources.text.limits import MOST_COLUMNS

_DELIMITERS = "\t;|,"
# Excel's way to state the delimiter.
_STATED = re.compile(r'"?sep=([^\r\n\x80-\xff])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
# The header of R's `write.table`: quoted names with spaces between them, or one above a row's name and its value.
_SPACED_NAMES = re.compile(r'"[^"\r\n]*"(?:(?: "[^"\r\n]*")+(?:[\r\n]|\Z)|\r?\n"[^"\r\n]*" [^\s,;|])')


def read_top(path: str, head: bytes, whole: bool, options: Options) -> Top | None:
    """Return None if more than `head` is needed, which is the `whole` file or its start."""
    text, start, delimiter = head.decode("latin-1"), 0, options.delimiter
    if stated := _STATED.match(text):
        start, delimiter = stated.end(), delimiter or stated[1]
    for _ in range((options.skip_rows or 0) - bool(stated)):
        if not (line := LINE.match(text, start)):
            start = len(text)
            break
        start = line.end()
    if delimiter is None and options.quote == '"' and _SPACED_NAMES.match(text, start):
        delimiter = " "
    if options.escape == BACKSLASH:  # Doubled quotes are as long.
        text = re.sub(rf"\\(\\|{re.escape(options.quote or '')})", r"\1\1", text)
    extensions = path.lower().rpartition("/")[2].split(".")[1:]
    usual = "\t" if {"tsv", "tab"} & set(extensions) else "|" if "psv" in extensions else ","
    choices = delimiter or [choice for choice in _DELIMITERS if choice in text or choice == usual]
    tables = [
        Table(path, text, choice, sample(text, start, whole, choice, options.quote), options) for choice in choices
    ]
    if any(table.width > MOST_COLUMNS for table in tables):
        raise DataError(f"{path} has over {MOST_COLUMNS:,} columns, which is the limit; save it as an array")
    if not whole and min(len(table.rows) for table in tables) < LEAST_ROWS:
        return None
    table = _sparks(tables, usual) if options.spark else _likeliest(path, tables, usual)
    if table.rows:
        return table.top(start)
    if options.spark and options.keep_empty_rows is not False and (nulls := text[start:].partition("\n")[0].strip()):
        width = nulls.count(table.delimiter) + 1  # Every cell of this part is null.
        return Top(
            Dialect(table.delimiter, options.quote, width=width, keep_empty=True), [""] * width, start, first=nulls
        )
    return Top(Dialect(table.delimiter, options.quote), list(options.names or ()), len(head))


def _sparks(tables: Sequence[Table], usual: str) -> Table:
    """Every row that Spark writes has all the cells."""

    def fit(table: Table) -> tuple[object, ...]:
        even = all(len(row.cells) == table.width for row in table.rows)
        return table.fit() if even else (0, 0, 0), table.delimiter == usual

    return max(tables, key=fit)


def _likeliest(path: str, tables: Sequence[Table], usual: str) -> Table:
    plain = next((table for table in tables if table.delimiter == usual and table.is_one_column()), None)
    if plain and all(table.width == 1 or table.is_cut_text() for table in tables):
        return plain
    fits = [table.fit() for table in tables]
    best = [table for table, fit in zip(tables, fits, strict=True) if fit == max(fits)]
    if len(best) == 1:
        return best[0]
    for table in best:
        if table.delimiter == (usual if table.width == 1 or usual != "," else "\t"):
            return table
    first, second = (table.delimiter for table in best[:2])
    raise DataError(f"the cells of {path} may be parted by {first!r} or by {second!r}; choose with delimiter=")
