"""Tables and lines in text files. Only the tables need pyarrow."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import EllipsisType
from typing import Any

from stoker.arguments import need, one_of
from stoker.sources.opened import Opened
from stoker.sources.text.csv_options import Options, checked_dtypes
from stoker.sources.text.encoding import codec_name
from stoker.sources.text.json_layout import ORIENTS, Layout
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
    escape: str | None = None,
    row_names: bool | None = None,
    keep_empty_rows: bool | None = None,
    partitions: bool = True,
) -> Opened:
    """Without `quote`, cells are quoted with `"`, and a cell that looks like several rows is refused."""
    mark = '"' if quote is ... else quote
    options = Options(delimiter, mark, header, names, skip_rows, skip_footer, fill_rows, null_values, quote is not ...)  # type: ignore[arg-type]
    options = replace(options, escape=escape, row_names=row_names, keep_empty_rows=keep_empty_rows)
    one_of("partitions", partitions, (True, False))
    one_of("decimal", decimal, (".", ",", None))
    need("pyarrow", "arrow", "pyarrow")
    from stoker.sources.text.csv_table import open_table

    return open_table(paths, columns, options, decimal, checked_dtypes(dtypes), codec_name(encoding), partitions)


def _open_json(
    format: str,
    paths: Sequence[str],
    columns: Sequence[str] | None,
    *,
    field: str | None = None,
    orient: str | None = None,
    encoding: str | None = None,
    partitions: bool = True,
) -> Opened:
    layout = _layout(field, orient)
    one_of("partitions", partitions, (True, False))
    need("pyarrow", "arrow", "pyarrow")
    from stoker.sources.text.json_table import open_rows

    return open_rows(format, paths, columns, layout, codec_name(encoding), partitions)


# They differ only for a file of one object, which in "json" may be a wrapping around the rows.
open_json, open_jsonl = partial(_open_json, "json"), partial(_open_json, "jsonl")


def _layout(field: str | None, orient: str | None) -> Layout | None:
    """Return the layout that the user named. pandas' "records" and "values" are plain lists, which need no name."""
    if field is not None and not isinstance(field, str):
        raise TypeError(f"field must be the key of the list that holds the rows, not {field!r}")
    one_of("orient", orient, (*ORIENTS, "records", "values", None))
    if field is not None and orient is not None:
        raise ValueError("field= and orient= each say where the rows are; pass only one")
    return Layout("field", field) if field is not None else Layout(orient) if orient in ORIENTS else None


def open_text(paths: Sequence[str], *, encoding: str | None = None) -> Opened:
    return open_lines(paths, codec_name(encoding))
