"""Delimited files as columns."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from stoker.arguments import require_columns
from stoker.columns.arrays import Indices
from stoker.columns.schema import OBJECT_BYTES, Field
from stoker.errors import DataError
from stoker.sources.text.csv_options import Options
from stoker.sources.text.csv_parser import Parser
from stoker.sources.text.csv_quotes import refuse_merged_rows
from stoker.sources.text.csv_rows import Dialect
from stoker.sources.text.csv_scan import begin
from stoker.sources.text.csv_types import Types
from stoker.sources.text.index import Index
from stoker.sources.text.source import TextSource, indexes_of


def open_table(
    paths: Sequence[str],
    columns: Sequence[str] | None,
    options: Options,
    decimal: str | None,
    dtypes: Mapping[str, np.dtype[Any]],
    encoding: str | None,
) -> TextSource:
    indexes = indexes_of(paths, encoding, ("csv", asdict(options)), partial(begin, options))
    for index in indexes:
        refuse_merged_rows(index.plain.file.path, options.quote, index.notes)
    names = _chosen(indexes, columns, list(dtypes))
    types = Types(indexes, decimal, dtypes)
    readings = {name: types.readings(name) for name in names}
    parts = []
    for number, index in enumerate(indexes):
        parser = Parser(Dialect(**index.facts["dialect"]), index.facts["names"], options)
        parts.append((index, partial(parser.decode, {name: readings[name][number] for name in names})))
    schema = {name: Field(readings[name][0].dtype) for name in names}
    choices = {"options": options, "decimal": decimal, "dtypes": dtypes, "encoding": encoding}
    return TextSource("csv", parts, schema, _text_bytes, choices)


def _text_bytes(index: Index, name: str) -> Indices:
    return index.counts * OBJECT_BYTES + index.sizes.get(name, 0)


def _chosen(indexes: Sequence[Index], columns: Sequence[str] | None, typed: Sequence[str]) -> list[str]:
    """Files with no rows have no say, unless all are so, or one has a header that may be its only row."""
    filled = [index for index in indexes if len(index.counts)] or [i for i in indexes if i.facts["names"]][:1]
    if not filled:
        raise DataError(
            f"{indexes[0].plain.file.path} is empty, and so has no columns; check that it is the right file"
        )
    used = {name for index in filled for name, kinds in index.kinds.items() if kinds.keys() - {"rough"}}

    def usual(index: Index) -> list[str]:
        """A column with neither a name nor a value is only a delimiter too many."""
        stray = set(index.facts["unnamed"]) - used
        return [name for name in index.facts["names"] if name not in stray] or index.facts["names"]

    first = filled[0].plain.file.path
    require_columns([*(columns or ()), *typed], filled[0].facts["names"], first)
    names = list(columns or usual(filled[0]))
    advice = "choose the columns that all have with columns=[...], or pass header= and names= if some have no header"
    known = set(filled[0].facts["names"])
    for index in indexes if len(filled[0].counts) else ():
        written = [name for name in index.facts["names"] if name not in index.facts["unnamed"]]
        if written and not len(index.counts) and known.isdisjoint(written):
            raise DataError(
                f"{index.plain.file.path} has one row, which begins with {written[0]!r:.60} and has no name of a "
                f"column of {first}; leave the file out, or pass header= and names= if some have no header"
            )
    for index in filled[1:]:
        path, present = index.plain.file.path, set(index.facts["names"])
        if lacking := [name for name in names if name not in present]:
            raise DataError(f"{path} has no column {lacking[0]!r}, and {first} has; {advice}")
        if surplus := [] if columns else sorted(set(usual(index)) - set(names)):
            raise DataError(f"{path} has the column {surplus[0]!r}, and {first} has not; {advice}")
    return names
