"""Delimited files as columns."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from stoker.arguments import require_columns
from stoker.columns.arrays import Indices
from stoker.columns.schema import OBJECT_BYTES, OBJECTS, Field, Schema
from stoker.sources.text.csv_columns import respelled, stored_columns
from stoker.sources.text.csv_indexes import csv_indexes
from stoker.sources.text.csv_options import Options
from stoker.sources.text.csv_parser import ESCAPE, GAP, QUOTED_EMPTY, Parser
from stoker.sources.text.csv_rows import Dialect
from stoker.sources.text.csv_types import Types
from stoker.sources.text.folders import Folders
from stoker.sources.text.index import Index
from stoker.sources.text.source import TextSource
from stoker.sources.text.spark import job_of


def open_table(
    paths: Sequence[str],
    columns: Sequence[str] | None,
    options: Options,
    decimal: str | None,
    dtypes: Mapping[str, np.dtype[Any]],
    encoding: str | None,
    partitions: bool,
) -> TextSource:
    indexes = respelled(csv_indexes(paths, encoding, options), [*(columns or ()), *dtypes])
    stored = stored_columns(indexes, columns)
    folders = Folders(indexes, stored, partitions)
    require_columns(columns or (), stored | folders.schema, paths[0])
    require_columns(dtypes, stored, paths[0])
    names = columns or [*filter(stored.get, stored), *folders.schema]
    types = Types(indexes, decimal, dtypes)
    readings = {name: types.readings(name) for name in names if name in stored}
    quoted_empty = any(QUOTED_EMPTY in index.notes for index in indexes)
    parts, revised = [], set[str]()
    for number, index in enumerate(indexes):
        dialect = Dialect(**index.facts["dialect"])
        # Without quotes, these are how the file's writer spells a missing text.
        bare = ["NA"] * dialect.quotes_text + [""] * (quoted_empty or bool(job_of(index.plain.file.path)))
        parser = Parser(dialect, index.facts["names"], options, bare)
        parts.append((index, partial(parser.decode, {name: found[number] for name, found in readings.items()})))
        revised |= _noted(index, ESCAPE) | (_noted(index, GAP) if bare and options.null_values is None else set())
    fields = {name: Field(found[0].dtype) for name, found in readings.items()} | folders.schema
    choices = {"options": options, "decimal": decimal, "dtypes": dtypes, "encoding": encoding, **options.rare}
    # Saved states depend on the sizes, in which a column with a missing cell between spaces counts as text.
    gapped = {name for index in indexes for name, kinds in index.kinds.items() if "spaced gap" in kinds} - set(dtypes)
    sizes = partial(_sizes, fields | dict.fromkeys(gapped, OBJECTS))
    schema = {name: fields[name] for name in names}
    texts = {name for name in revised if schema.get(name) == OBJECTS}
    return TextSource("csv", parts, schema, sizes, choices, folders, revised=texts)


def _noted(index: Index, note: str) -> set[str]:
    """Return the columns of a file that have a note."""
    return {name for position, name in enumerate(index.facts["names"]) if f"{note} {position}" in index.notes}


def _sizes(fields: Schema, index: Index, name: str) -> Indices:
    dtype = fields[name].dtype
    return index.counts * OBJECT_BYTES + index.sizes.get(name, 0) if dtype.hasobject else index.counts * dtype.itemsize
