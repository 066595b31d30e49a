"""The tables that describe a folder's files, as Hugging Face's imagefolder and audiofolder lay them out."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, repeat
from typing import NamedTuple, cast

import numpy as np

from stoker.columns import batch
from stoker.columns.arrays import Indices
from stoker.columns.schema import Batch, Schema
from stoker.errors import DataError
from stoker.messages import counted, listing
from stoker.sources.column_source import ColumnSource
from stoker.sources.media import Media
from stoker.sources.opened import file_rows
from stoker.sources.protocol import Place
from stoker.storage.files import File, exists
from stoker.storage.paths import child, in_natural_order, parent

NAMES = ("metadata.jsonl", "metadata.csv")
_KEY = "file_name"
_WITHOUT = "or pass metadata=False to read the files alone"


class Metadata(NamedTuple):
    """The tables' columns in memory, with a row for each image, in the images' order."""

    files: list[File]
    schema: Schema
    columns: Batch


def describing(media: Media, candidates: Iterable[str], images: Iterable[str]) -> set[str]:
    """Return those of the candidates that are named as metadata, and have an image in or below their folder."""
    tables = [path for path in candidates if path.endswith(NAMES) and os.path.basename(path) in NAMES]
    folders = _folders_of(filter(media.format.suits, images)) if tables else ()
    above = set(chain.from_iterable(map(_upwards, folders)))
    return {table for table in tables if parent(table) in above}


def nearest_tables(images: Sequence[str]) -> list[str]:
    """Return the tables of the nearest folder that has any, at or above each image."""

    @cache
    def tables_in(folder: str) -> list[str]:
        return [path for name in NAMES if exists(path := child(folder, name))]

    nearest = (next(filter(None, map(tables_in, _upwards(folder))), []) for folder in _folders_of(images))
    return in_natural_order(set(chain.from_iterable(nearest)))


def _folders_of(files: Iterable[str]) -> list[str]:
    return list(map(parent, {file.rpartition("/")[0]: file for file in files}.values()))


def _upwards(folder: str) -> Iterator[str]:
    yield folder
    while folder != (folder := parent(folder)):
        yield folder


def read_metadata(
    media: Media, tables: Sequence[str], images: Sequence[str], folders: Sequence[str], columns: Sequence[str] | None
) -> Metadata:
    """Return the row of each image. In `folders`, which were read whole, each row must also have its image."""
    source = _opened(media, tables)
    if _KEY not in source.schema:
        raise DataError(
            f"{tables[0]} has no column {_KEY!r}, only {listing(map(repr, source.schema))}; give that name to the "
            f"column of the {media.noun}s' paths, {_WITHOUT}"
        )
    if media.column in source.schema:
        raise DataError(
            f"{tables[0]} has a column {media.column!r}, which is the {media.noun}s' own name; rename it, {_WITHOUT}"
        )
    names = [name for name in source.schema if (name != _KEY if columns is None else name in columns)]
    stored = source.read_columns(np.arange(len(source)), list(dict.fromkeys([_KEY, *names])), Place())
    owners = chain.from_iterable(repeat(table, count) for table, count in file_rows(source, tables[0]))
    rows = _matched(media, images, zip(owners, stored[_KEY], strict=True), tables, folders)
    schema = {name: source.schema[name] for name in names}
    return Metadata(list(source.files), schema, {name: batch.take(stored[name], rows) for name in names})


def _opened(media: Media, tables: Sequence[str]) -> ColumnSource:
    from stoker.sources.text import open_csv, open_jsonl

    kinds = {os.path.basename(table): table for table in tables}
    if len(kinds) > 1:
        raise DataError(
            f"{' and '.join(kinds.values())} both describe {media.noun}s; keep them in one format, {_WITHOUT}"
        )
    if "metadata.csv" in kinds:
        return cast(ColumnSource, open_csv(tables, None, header=True, partitions=False))
    return cast(ColumnSource, open_jsonl(tables, None, partitions=False))


def _matched(
    media: Media,
    images: Sequence[str],
    named: Iterable[tuple[str, object]],
    tables: Sequence[str],
    folders: Sequence[str],
) -> Indices:
    """Return the number of each image's row. `named` is each row's table, and the name that it gives."""
    rows, holders = dict.fromkeys(images, -1), {table: parent(table) for table in tables}
    whole = tuple(f"{folder.rstrip('/')}/" for folder in folders)
    for row, (table, name) in enumerate(named):
        path = child(holders[table], _relative(media, table, name))
        if path not in rows:
            # An image that is there belongs to another split.
            if path.startswith(whole) and not (media.format.suits(path) and exists(path)):
                raise DataError(
                    f"{table} has a row for {name!r:.200}, and there is no {media.noun} {path}; restore the file, "
                    f"remove the row, {_WITHOUT}"
                )
        elif rows[path] >= 0:
            raise DataError(
                f"{path} has more than one row of metadata, the last in {table}; give it one, with a list where it "
                f"has several values, {_WITHOUT}"
            )
        else:
            rows[path] = row
    if lacking := [image for image, row in rows.items() if row < 0]:
        raise DataError(
            f"{listing(tables, 2)} has no {_KEY} for {counted(len(lacking), media.noun)}, such as {lacking[0]}; add "
            f"the rows, open only the other {media.noun}s with a pattern or a list and metadata=True, {_WITHOUT}"
        )
    return np.fromiter(map(rows.__getitem__, images), np.int64, len(images))


def _relative(media: Media, table: str, name: object) -> str:
    """Return a row's path below its table's folder. A table that was written on Windows has backslashes."""
    path = os.path.normpath(name.replace("\\", "/")) if isinstance(name, str) and "://" not in name else "."
    if path.partition("/")[0] in ("", ".", ".."):
        raise DataError(
            f"{table} has the {_KEY} {name!r:.200}, which is no path inside its folder; write each as in "
            f'"{media.format.name}/1{media.format.extensions[0]}", {_WITHOUT}'
        )
    return path
