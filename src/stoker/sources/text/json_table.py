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
from stoker.columns.arrays import Array, Indices, offsets_of
from stoker.columns.convert import settle_mask
from stoker.columns.schema import Batch, Column, Field, is_ragged
from stoker.errors import DataError
from stoker.sources.arrow.convert import ArrowType, pa, to_column
from stoker.sources.text import json_scan
from stoker.sources.text.index import Index
from stoker.sources.text.json_types import settle
from stoker.sources.text.source import TextSource, indexes_of

# What a number in a list costs as a Python object, over what it costs in an array.
_BOXED = 4


def open_rows(
    format: str, paths: Sequence[str], columns: Sequence[str] | None, field: str | None, encoding: str | None
) -> TextSource:
    choices = field, format == "json", sorted(name for name in columns or () if "." in name)
    indexes = indexes_of(paths, encoding, ("json", *choices), partial(json_scan.begin, *choices))
    kinds: dict[str, set[str]] = {}
    for index in indexes:
        for name, found in index.kinds.items():
            kinds.setdefault(name, set()).update(found)
    if not kinds:
        raise DataError(f"{paths[0]} has no rows with a key, and so no columns; check that it is the right file")
    require_columns(columns or (), kinds, paths[0])
    settled = {name: settle(kinds[name] - {"key"}) for name in columns or kinds}
    keys = {name for name in settled if "key" in kinds[name]}
    boxed = {
        name for name, (_, type) in settled.items() if type is None and not kinds[name] & {"[str", "[dict", "dict"}
    }

    def sizes(index: Index, name: str) -> Indices:
        return np.maximum(index.sizes.get(name, 0) * (_BOXED if name in boxed else 1), 8 * index.counts)

    parts = [(index, partial(_decode, settled, keys, index.facts["bare"])) for index in indexes]
    schema = {name: pair[0] for name, pair in settled.items()}
    return TextSource(format, parts, schema, sizes, {"field": field, "encoding": encoding})


def _decode(
    settled: Mapping[str, tuple[Field, ArrowType | None]],
    keys: Collection[str],
    bare: bool,
    data: bytes,
    count: int,
    columns: Sequence[str],
) -> Batch:
    """Arrow would give every object the keys of all, and is slower than Python at making objects."""
    data, types = json_scan.wrapped(data) if bare else data, {name: settled[name][1] for name in columns}
    if all(type is not None for type in types.values()) and data.startswith((b"{", b" ")):
        with suppress(pa.ArrowInvalid):
            table = json_scan.parse(data, _schema(types, keys))
            arrays = {name: json_scan.array_at(table, name) for name in columns}
            return {name: to_column(array, settled[name][0]) for name, array in arrays.items()}
    rows = json.loads(b"[%s]" % b",".join(json_scan.lines_of(data)))
    return {name: _column(_values(rows, name, name in keys), settled[name][0]) for name in columns}


def _schema(types: Mapping[str, ArrowType], keys: Collection[str]) -> Any:
    def fields(paths: Mapping[tuple[str, ...], ArrowType]) -> list[tuple[str, ArrowType]]:
        groups: dict[str, dict[tuple[str, ...], ArrowType]] = {}
        for path, type in paths.items():
            groups.setdefault(path[0], {})[path[1:]] = type
        return [(key, below[()] if () in below else pa.struct(fields(below))) for key, below in groups.items()]

    return pa.schema(fields({(name,) if name in keys else tuple(name.split(".")): types[name] for name in types}))


def _values(rows: list[Any], name: str, is_key: bool) -> list[Any]:
    """As for Arrow's parser, a name that any row has as a key is never a way into objects."""
    return [row.get(name) for row in rows] if is_key else [json_scan.value_at(row, name) for row in rows]


def _column(values: list[Any], field: Field) -> Column:
    if field.dtype.hasobject:
        return values
    if not is_ragged(field):
        return _numbers(values, field.dtype)
    absent = np.array([value is None for value in values])
    lists = [value or () for value in values]
    offsets = offsets_of(np.fromiter(map(len, lists), np.int64, len(lists)))
    items = _numbers(list(chain.from_iterable(lists)), field.dtype)
    return ragged.unchecked(items, offsets, absent if absent.any() else None)


def _numbers(values: list[Any], dtype: np.dtype[Any]) -> Array:
    if None not in values:
        return np.array(values, dtype)
    filled = np.array([0 if value is None else value for value in values], dtype)
    return settle_mask(np.ma.MaskedArray(filled, [value is None for value in values]))
