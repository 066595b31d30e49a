"""JSON rows as columns."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from stoker.arguments import require_columns
from stoker.columns import ragged
from stoker.columns.arrays import Array, Indices, is_masked, offsets_of
from stoker.columns.convert import settle_mask
from stoker.columns.schema import OBJECTS, Batch, Column, dense_shape, is_ragged
from stoker.errors import DataError
from stoker.sources.arrow.convert import ArrowType, pa
from stoker.sources.text import json_scan
from stoker.sources.text.folders import Folders
from stoker.sources.text.index import Index, index_of
from stoker.sources.text.json_layout import Layout
from stoker.sources.text.json_lines import LABELS
from stoker.sources.text.json_types import NOT_NUMBERS, has_strings, settle
from stoker.sources.text.parsers import column_of
from stoker.sources.text.plain import Plain
from stoker.sources.text.source import TextSource, indexes_of
from stoker.sources.text.spark import job_of

# What a number in a list costs as a Python object, over what it costs in an array.
_BOXED = 4
# Each column costs Arrow as much as this many values cost Python, which is then quicker for a few very wide rows.
_FEW_ROWS, _MANY_COLUMNS = 128, 512


def open_rows(
    format: str,
    paths: Sequence[str],
    columns: Sequence[str] | None,
    layout: Layout | None,
    encoding: str | None,
    partitions: bool,
) -> TextSource:
    labelled, inner = LABELS in (columns or ()), sorted(name for name in columns or () if "." in name)

    def index(plain: Plain) -> Index:
        # Spark calls its JSON Lines .json, and a part may have one row.
        choices = layout, format == "json" and not job_of(plain.file.path), labelled, inner
        return index_of(plain, ("json", *choices), partial(json_scan.begin, *choices))

    indexes = indexes_of(paths, encoding, index)
    kinds: dict[str, set[str]] = {}
    for one in indexes:
        for name, found in one.kinds.items():
            kinds.setdefault(name, set()).update(found)
    if not kinds:
        raise DataError(f"{paths[0]} has no rows with a key, and so no columns; check that it is the right file")
    folders = Folders(indexes, kinds, partitions)
    require_columns(columns or (), kinds | folders.schema, paths[0])
    names = columns or [*kinds, *folders.schema]
    parser = _Parser({name: kinds[name] for name in names if name in kinds})
    fields = parser.fields | folders.schema
    choices = {"field": layout and layout.field, "encoding": encoding}
    if layout and layout.field is None:
        choices["orient"] = layout.form
    parts = [(one, partial(parser.decode, one.facts["bare"])) for one in indexes]
    # Release 0.2.0 took the only list in a Spark part of one row for a list of rows.
    lone = [one.kinds for one in indexes if job_of(one.plain.file.path) and one.counts.sum() == len(one.kinds) == 1]
    revised = {name for found in lone for name in found if format == "json" and "list" in found[name]}
    return TextSource(format, parts, {name: fields[name] for name in names}, parser.sizes, choices, folders, revised)


class _Parser:
    def __init__(self, kinds: Mapping[str, set[str]]) -> None:
        self._kinds, self._keys = kinds, {name for name in kinds if "key" in kinds[name]}
        settled = {name: settle(found - {"key"}) for name, found in kinds.items()}
        self.fields = {name: field for name, (field, _) in settled.items()}
        self._types = {name: type for name, (_, type) in settled.items()}
        self._spelled = {name for name in kinds if self.fields[name] != OBJECTS and has_strings(kinds[name])}
        self._plain = {name for name in self._keys - self._spelled if dense_shape(self.fields[name]) == ()}
        self._last: tuple[Sequence[str], Any] = (), None

    def sizes(self, index: Index, name: str) -> Indices:
        """Saved states depend on these, so nested lists and numbers among strings count as Python's objects."""
        field, kinds = self.fields[name], self._kinds[name]
        objects = self._types[name] is None or len(field.shape) > 1 or name in self._spelled
        if not objects and not field.shape and field != OBJECTS:
            return index.counts * field.dtype.itemsize
        boxed = objects and not kinds & {"[str", "[nonfinite", "[NA", "[dict", "dict"}
        return np.maximum(index.sizes.get(name, 0) * (_BOXED if boxed else 1), 8 * index.counts)

    def decode(self, bare: bool, data: bytes, count: int, columns: Sequence[str], coded: frozenset[str]) -> Batch:
        data = json_scan.wrapped(data) if bare else data
        wide = count < _FEW_ROWS and len(columns) > _MANY_COLUMNS
        if not wide and (schema := self._schema(columns)) is not None and data.startswith((b"{", b" ")):
            with suppress(pa.ArrowInvalid):
                arrays = json_scan.arrays_of(json_scan.parse(data, schema))
                return {
                    name: column_of(json_scan.array_at(arrays, name), self.fields[name], name in coded)
                    for name in columns
                }
        rows = json.loads(b"[%s]" % b",".join(json_scan.lines_of(data)))
        scalars = self._scalars(rows, columns)
        return {name: scalars[name] if name in scalars else self._column(rows, name) for name in columns}

    def _schema(self, columns: Sequence[str]) -> Any:
        """Return None if a column is for Python. Arrow would give every object the keys of all, and is slower."""
        last = self._last
        if last[0] != columns:
            types = {name: self._types[name] for name in columns}
            last = self._last = (
                columns,
                None if any(type is None for type in types.values()) else _schema(types, self._keys),
            )
        return last[1]

    def _scalars(self, rows: list[Any], columns: Sequence[str]) -> Batch:
        """Return the keys that hold one number a row. Those of one dtype are made together."""
        groups: dict[np.dtype[Any], list[str]] = {}
        for name in filter(self._plain.__contains__, columns):
            groups.setdefault(self.fields[name].dtype, []).append(name)
        batch: Batch = {}
        for dtype, names in groups.items():
            table = _array([list(map(row.get, names)) for row in rows], dtype, (len(names),), False).T.copy()
            batch |= zip(names, map(settle_mask, table) if is_masked(table) else table, strict=True)
        return batch

    def _column(self, rows: list[Any], name: str) -> Column:
        """As for Arrow's parser, a name that any row has as a key is never a way into objects."""
        field = self.fields[name]
        values = (
            [row.get(name) for row in rows] if name in self._keys else [json_scan.value_at(row, name) for row in rows]
        )
        if field == OBJECTS:
            return values
        spelled = name in self._spelled
        if not is_ragged(field):
            return _array(values, field.dtype, field.shape, spelled)
        absent = np.array([value is None for value in values])
        lists = [value or () for value in values]
        offsets = offsets_of(np.fromiter(map(len, lists), np.int64, len(lists)))
        items = _array(list(chain.from_iterable(lists)), field.dtype, field.shape[1:], spelled)
        return ragged.unchecked(items, offsets, absent if absent.any() else None)


def _schema(types: Mapping[str, ArrowType], keys: Collection[str]) -> Any:
    def fields(paths: Mapping[tuple[str, ...], ArrowType]) -> list[tuple[str, ArrowType]]:
        groups: dict[str, dict[tuple[str, ...], ArrowType]] = {}
        for path, type in paths.items():
            groups.setdefault(path[0], {})[path[1:]] = type
        return [(key, below[()] if () in below else pa.struct(fields(below))) for key, below in groups.items()]

    return pa.schema(fields({(name,) if name in keys else tuple(name.split(".")): types[name] for name in types}))


def _array(values: list[Any], dtype: np.dtype[Any], shape: tuple[Any, ...], spelled: bool) -> Array:
    """Return numbers, or even lists of them. If some are `spelled`, those are strings such as "NaN"."""
    count = len(values)
    for length in shape:
        values = list(chain.from_iterable(value or [None] * length for value in values))
    if spelled:
        values = [NOT_NUMBERS.get(value, value) for value in values]
    if None not in values:
        return np.array(values, dtype).reshape(count, *shape)
    filled = np.array([0 if value is None else value for value in values], dtype)
    return settle_mask(np.ma.MaskedArray(filled, [value is None for value in values]).reshape(count, *shape))
