"""Framed records in memory, as columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker import _kernels
from stoker.columns import ragged
from stoker.columns.arrays import Array, Indices
from stoker.columns.schema import Batch, Column
from stoker.messages import counted
from stoker.sources.protocol import Place
from stoker.sources.tfrecord.features import INT64, KIND_NAMES, Feature

# The parser's reasons.
_BAD_HEADER, _OTHER_SIZE, _BAD_CHECKSUM, _MALFORMED, _OTHER_KIND, _OTHER_COUNT, _OTHER_STEP = range(7)


class BadRecord(Exception):
    """`problem` follows the record's name. If it is `misplaced`, the index may be at fault rather than the file."""

    def __init__(self, place: int, problem: str, misplaced: bool = False) -> None:
        self.place, self.problem, self.misplaced = place, problem, misplaced


def decode(
    data: Array,
    starts: Indices,
    sizes: Indices,
    features: Mapping[str, Feature],
    outs: Mapping[str, Array],
    place: Place,
) -> Batch:
    """`outs` has the memory for each plain column, which is that same array in the result unless it has nulls."""
    names, wanted = list(features), [feature.wanted for feature in features.values()]

    def allocate(column: int, count: int) -> Array:
        return place(names[column], (count,), np.dtype(KIND_NAMES[features[names[column]].kind]))

    try:
        results = _kernels.parse_records(data, starts, sizes, wanted, [outs.get(name) for name in names], allocate)
    except _kernels.RecordFault as fault:
        record, column, reason, found = fault.args
        problem = _problem(reason, found, features[names[column]] if column >= 0 else None)
        raise BadRecord(record, problem, reason in (_BAD_HEADER, _OTHER_SIZE)) from None
    return {
        name: _plain(feature, outs[name], result) if name in outs else _uneven(feature, *result)
        for (name, feature), result in zip(features.items(), results, strict=True)
    }


def _problem(reason: int, found: int, feature: Feature | None) -> str:
    if reason == _MALFORMED:
        what = f"has a malformed feature {feature.key!r}" if feature else "is no Example or SequenceExample"
        return f"{what}; write it again, or pass raw=True to get each record's bytes"
    if feature is None:
        cause = {
            _BAD_HEADER: "has a length that fails its checksum",
            _OTHER_SIZE: "is not of the length that it was indexed with",
            _BAD_CHECKSUM: "fails its checksum",
        }
        return f"{cause[reason]}; copy or write the file again"
    if reason == _OTHER_KIND:
        return f"has {feature.key!r} as {KIND_NAMES[found]}, not {KIND_NAMES[feature.kind]}; give that type in schema="
    where, shape = (" in a step", "(None, None)") if reason == _OTHER_STEP else ("", "(None,)")
    return (
        f"has {counted(found, 'value')} of {feature.key!r}{where}, which does not fit the shape {feature.shape}; "
        f"in schema=, the shape {shape} takes any number"
    )


def _plain(feature: Feature, out: Array, missing: Indices | None) -> Array:
    if missing is None or feature.kind != INT64:
        return out
    mask = np.zeros(out.shape, bool)
    mask[missing] = True
    return np.ma.MaskedArray(out, mask)


def _uneven(feature: Feature, values: Any, offsets: Indices, steps: Indices | None) -> Column:
    if not feature.field.dtype.hasobject:
        return ragged.unchecked(values.reshape(-1, *feature.shape[1:]), offsets // feature.step)
    items: list[Any] = values if isinstance(values, list) else values.tolist()
    if feature.text:
        items = _as_text(feature, items, offsets if steps is None else steps[offsets])
    if feature.shape:
        return _nested(items if steps is None else _nested(items, steps), offsets)
    if len(items) == len(offsets) - 1:
        return items
    places = np.where(np.diff(offsets), offsets[:-1], len(items))
    return list(map([*items, None].__getitem__, places.tolist()))


def _as_text(feature: Feature, items: list[bytes], offsets: Indices) -> list[str]:
    try:
        return list(map(bytes.decode, items))
    except UnicodeDecodeError as error:
        place = int(offsets.searchsorted(items.index(error.object), "right")) - 1
        raise BadRecord(place, f'has a value of {feature.key!r} that is not UTF-8; give "bytes" in schema=') from None


def _nested(items: list[Any], offsets: Indices) -> list[Any]:
    edges = offsets.tolist()
    return list(map(items.__getitem__, map(slice, edges, edges[1:])))
