"""Opening TFRecord files: indexing them, and settling their columns."""

import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from stoker import _kernels
from stoker.arguments import byte_size, one_of, require_columns
from stoker.columns.arrays import Indices
from stoker.columns.schema import OBJECT_BYTES, dense_shape
from stoker.errors import DataError
from stoker.messages import listing
from stoker.runner.ordered import map_in_order
from stoker.sources.opened import Opened
from stoker.sources.protocol import Place
from stoker.sources.tfrecord.decode import BadRecord, decode
from stoker.sources.tfrecord.features import BYTES, FEATURE_LISTS, FEATURES, RAW, Feature, declared
from stoker.sources.tfrecord.framing import MOST_RECORD_BYTES, Shard
from stoker.sources.tfrecord.index import INDEX_EXTENSIONS, Index, index_of
from stoker.sources.tfrecord.source import source_of
from stoker.sources.tfrecord.survey import Census, Tally, tallies_of
from stoker.sources.tfrecord.table import Table
from stoker.storage.paths import PathLike

_THREADS = 8
_SEARCHED_RECORDS = 1 << 14
# The sample that a given schema is tried on. Block sizes, and so saved states, depend on it.
_SAMPLE_RUNS, _SAMPLE_RUN_RECORDS, _SAMPLE_RUN_BYTES = 16, 64, 256 << 10


def open_records(
    paths: Sequence[str],
    columns: Sequence[str] | None,
    schema: Mapping[str, Any] | None,
    raw: bool,
    index: PathLike | None,
    max_record_size: int | str,
) -> Opened:
    # A pattern such as "train*" also matches the indexes that lie beside the files.
    paths = [path for path in paths if not path.endswith(INDEX_EXTENSIONS)] or paths
    one_of("raw", raw, (False, True))
    if (limit := byte_size("max_record_size", max_record_size)) > MOST_RECORD_BYTES:
        raise ValueError(f"max_record_size can be at most 2 GiB, not {max_record_size!r}")
    if raw and schema is not None:
        raise ValueError("raw=True gives each record's bytes unparsed, so it takes no schema; pass one or the other")
    given = None if schema is None else declared(schema)
    if given and columns:
        require_columns(columns, given)
        given = {name: given[name] for name in columns}
    indexes = None if index is None else os.path.expanduser(os.fsdecode(index))
    census, shards, sizes = Census(), [], []

    def indexed(path: str) -> tuple[Shard, Index]:
        shard = Shard.opened(path, limit)
        return shard, index_of(shard, not raw and given is None, indexes)

    with closing(map_in_order(indexed, paths, min(len(paths), _THREADS))) as results:
        for shard, found in results:
            shards.append(shard)
            sizes.append(found.sizes)
            census.add(shard.file.path, found.tallies, shard.plain.size)
    table = Table(shards, sizes)
    if raw:
        return source_of(table, {"data": RAW}, {"data": 1})
    return _inferred(table, census, columns) if given is None else _given(table, given)


def _inferred(table: Table, census: Census, columns: Sequence[str] | None) -> Opened:
    tallies, path = census.columns(), table.shards[0].file.path
    if not len(table):
        raise DataError(f"{path} has no records to learn the columns from; check the path, or give schema=")
    if not tallies:
        _require_examples(table, 0)
        raise DataError(f"the records of {path} have no features; pass raw=True to get each record's bytes")
    require_columns(columns or (), tallies)
    features = {name: census.feature(tallies[name]) for name in columns or tallies}
    growth = {name: _uneven_bytes(feature, tallies[name]) / census.stored_bytes for name, feature in features.items()}
    return source_of(table, features, growth)


def _given(table: Table, given: Mapping[str, Feature]) -> Opened:
    """A sample tells how large the columns are, whether the records were passed through or DALI's index was used."""
    survey, stored_bytes, rows = _kernels.Survey(), 0, _sample(table)
    for _, data, _, sizes in table.pieces(rows):
        survey.add(data, sizes)
        stored_bytes += len(data)
    if survey.malformed > survey.parsed:
        _require_examples(table, int(rows[survey.first_malformed]))
    tallies = {(tally.key, tally.section): tally for tally in tallies_of(survey)}
    features, growth = dict(given), {}
    for name, feature in given.items():
        if tally := _tally_of(name, feature, tallies):
            features[name] = replace(feature, key=tally.key, sections=tally.section)
            growth[name] = _uneven_bytes(feature, tally) / stored_bytes
        elif survey.parsed:
            _require_somewhere(table, name, feature)
    return source_of(table, features, growth)


def _tally_of(name: str, feature: Feature, tallies: Mapping[tuple[Any, Any], Tally]) -> Tally | None:
    """A feature may itself have a name that starts as a feature list's does."""
    places = (name, FEATURES), (name, FEATURE_LISTS), (feature.key, FEATURE_LISTS)
    return next(filter(None, map(tallies.get, places)), None)


def _require_somewhere(table: Table, name: str, feature: Feature) -> None:
    """Read on until a record has the feature. A misspelt name would else be a column of nulls."""
    seen: set[str] = set()
    for start in range(0, len(table), _SEARCHED_RECORDS):
        survey = _kernels.Survey()
        for _, data, _, sizes in table.pieces(np.arange(start, min(start + _SEARCHED_RECORDS, len(table)))):
            survey.add(data, sizes)
        tallies = {(tally.key, tally.section): tally for tally in tallies_of(survey)}
        if _tally_of(name, feature, tallies):
            return
        seen.update(repr(key) for key, _ in tallies)
    raise DataError(
        f"the schema has {name!r}, which is in no record of {table.shards[0].file.path} or the files beside it; "
        f"leave it out of schema=, or check its spelling against {listing(sorted(seen), 20)}"
    )


def _sample(table: Table) -> Indices:
    """Return a few short runs of records, from all through the data."""
    starts = np.arange(_SAMPLE_RUNS) * len(table) // _SAMPLE_RUNS
    stops = table.edges.searchsorted(table.edges[starts] + _SAMPLE_RUN_BYTES)
    stops = np.minimum(stops, np.minimum(starts + _SAMPLE_RUN_RECORDS, len(table)))
    return np.unique(np.concatenate(list(map(np.arange, starts, stops))))


def _require_examples(table: Table, row: int) -> None:
    """Raise what reading this record would, if it is damaged or is no Example."""
    for _, data, starts, sizes in table.pieces(np.array([row])):
        try:
            decode(data, starts, sizes, {"": Feature("", FEATURES, BYTES, (None,))}, {}, Place())
        except BadRecord as bad:
            raise DataError(f"{table.locate(row)[1]} {bad.problem}") from None


def _uneven_bytes(feature: Feature, tally: Tally) -> int:
    """Return what the tallied values take in memory, beyond what every row takes."""
    if dense_shape(feature.field) is not None:
        return 0
    if not feature.field.dtype.hasobject:
        return tally.values * feature.field.dtype.itemsize
    objects = tally.values * bool(feature.shape) + tally.steps * (len(feature.shape) > 1)
    return tally.bytes + objects * OBJECT_BYTES
