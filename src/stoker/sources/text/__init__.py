"""Tables and lines in text files. Only the tables need pyarrow."""

from collections.abc import Iterable, Mapping, Sequence
from types import EllipsisType
from typing import Any

from stoker.arguments import need, one_of
from stoker.sources.opened import Opened
from stoker.sources.text.csv_options import Options, checked_dtypes
from stoker.sources.text.encoding import codec_name
from stoker.sources.text.lines import open_lines


def open_csv(
    paths: Sequence[str],
    columns: Sequence[str] | None,
    *,
    delimiter: str | None = None,
    header: bool | None = None,
    names: Iterable[str] | None = None,
    skip_rows: int | None = None,
    dtypes: Mapping[str, Any] | None = None,
    null_values: Iterable[str] | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    quote: str | EllipsisType | None = ...,
    skip_footer: int | None = None,
    fill_rows: bool = False,
) -> Opened:
    """Without `quote`, cells are quoted with `"`, and a cell that looks like several rows is refused."""
    mark = '"' if quote is ... else quote
    options = Options(delimiter, mark, header, names, skip_rows, skip_footer, fill_rows, null_values, quote is not ...)  # type: ignore[arg-type]
    one_of("decimal", decimal, (".", ",", None))
    need("pyarrow", "arrow", "pyarrow")
    from stoker.sources.text.csv_table import open_table

    return open_table(paths, columns, options, decimal, checked_dtypes(dtypes), codec_name(encoding))


def open_jsonl(
    paths: Sequence[str], columns: Sequence[str] | None, *, field: str | None = None, encoding: str | None = None
) -> Opened:
    return _open_json("jsonl", paths, columns, field, encoding)


def open_json(
    paths: Sequence[str], columns: Sequence[str] | None, *, field: str | None = None, encoding: str | None = None
) -> Opened:
    """Differs from `open_jsonl` only for a file of one object, which here may be a wrapping around the rows."""
    return _open_json("json", paths, columns, field, encoding)


def _open_json(
    format: str, paths: Sequence[str], columns: Sequence[str] | None, field: str | None, encoding: str | None
) -> Opened:
    if field is not None and not isinstance(field, str):
        raise TypeError(f"field must be the key of the list that holds the rows, not {field!r}")
    need("pyarrow", "arrow", "pyarrow")
    from stoker.sources.text.json_table import open_rows

    return open_rows(format, paths, columns, field, codec_name(encoding))


def open_text(paths: Sequence[str], *, encoding: str | None = None) -> Opened:
    return open_lines(paths, codec_name(encoding))
