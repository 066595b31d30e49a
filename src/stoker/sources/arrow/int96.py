"""Parquet's INT96 timestamps, which hold more than 64 bits can: any year, to the nanosecond.

pyarrow wraps the year or drops the last digits without a word. Reading a column in both units shows whether it did.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from stoker.columns.arrays import Array
from stoker.errors import DataError
from stoker.sources.arrow.choice import children
from stoker.sources.arrow.convert import ArrowArray, ArrowType, pa

OTHER_UNIT = {"ns": "us", "us": "ns"}


def has_times(type: ArrowType) -> bool:
    return bool(pa.types.is_timestamp(type)) or any(map(has_times, children(type)))


def is_among(group: Any, leaves: range) -> bool:
    """Return whether any of these leaves of a row group is INT96."""
    return any(group.column(leaf).physical_type == "INT96" for leaf in leaves)


def is_from_spark(metadata: Any) -> bool:
    """Spark's times are whole microseconds, so they need no second reading."""
    return any(key.startswith(b"org.apache.spark.") for key in metadata.metadata or ())


def is_exact(array: ArrowArray, other: ArrowArray) -> bool:
    """Return whether a column has lost nothing, given the same rows in the other unit."""
    for (unit, ours), (other_unit, theirs) in zip(_times(array), _times(other), strict=True):
        if unit == other_unit:  # it is stored as another type
            continue
        # The product wraps just as the nanoseconds did.
        if not (ours // 1000 == theirs if unit == "ns" else ours * 1000 == theirs).all():
            return False
    return True


def require_exact(path: str, name: str, unit: str, array: ArrowArray, other: ArrowArray) -> None:
    if is_exact(array, other):
        return
    if unit == "ns":
        raise DataError(
            f"column {name!r} of {path} has a time outside the years 1678 to 2261, which nanoseconds cannot hold; "
            'pass int96_unit="us"'
        )
    raise DataError(
        f"column {name!r} of {path} has times with nanoseconds, and the first rows have none; pass "
        'int96_unit="ns" to keep those digits, or int96_unit="us" to drop them'
    )


def _times(array: ArrowArray) -> Iterator[tuple[str, Array]]:
    """Yield the unit of each leaf of timestamps, and its values that are not null."""
    if isinstance(array, pa.ExtensionArray):
        yield from _times(array.storage)
    elif isinstance(array, pa.StructArray):
        for member in array.flatten():
            yield from _times(member)
    elif pa.types.is_nested(array.type):
        yield from _times(array.values)
    elif pa.types.is_timestamp(array.type):
        given = array.drop_null() if array.null_count else array
        yield array.type.unit, np.frombuffer(given.buffers()[1] or b"", np.int64, len(given), 8 * given.offset)
