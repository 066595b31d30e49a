"""Which values a wider type might change, so that statistics can spare a file from being read to find out."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stoker.sources.arrow.choice import children, leaf_count
from stoker.sources.arrow.convert import ArrowType, pa
from stoker.sources.arrow.unify import UNITS, integer_dtype, plain, spellings, whole_digits


class Limit(NamedTuple):
    """The stored numbers of an innermost array that are sure to keep their values in a wider type."""

    leaf: int
    least: int
    most: int


def limits(type: ArrowType, wide: ArrowType, leaf: int = 0) -> Iterator[Limit]:
    """Yield a limit for each innermost type that has values which `conform` would refuse."""
    type, wide, types = plain(type), plain(wide), pa.types
    if type == wide or types.is_null(type):
        return
    if inner := children(type):
        targets = children(wide)
        if types.is_struct(type):
            names = spellings((field.name for field in type), {field.name for field in wide})
            targets = [wide.field(names[field.name]).type for field in type]
        for child, target in zip(inner, targets, strict=True):
            yield from limits(child, target, leaf)
            leaf += leaf_count(child)
    elif types.is_decimal(type):
        if not types.is_decimal(wide) or whole_digits(wide) < whole_digits(type):
            yield Limit(leaf, 0, 0)
    elif types.is_integer(type) and not types.is_decimal(wide):
        own = np.iinfo(integer_dtype(type))
        most = 2 ** {4: 24, 8: 53}[wide.byte_width] if types.is_floating(wide) else np.iinfo(integer_dtype(wide)).max
        if own.max > most:
            yield Limit(leaf, max(own.min, -most), most)
    elif types.is_timestamp(wide) or types.is_duration(wide):
        most = (2**63 - 1) * _nanoseconds(wide) // _nanoseconds(type)
        if most < (2**31 if type == pa.date32() else 2**63 - 1):
            yield Limit(leaf, -most, most)


def _nanoseconds(type: ArrowType) -> int:
    return 86_400 * 10**9 if type == pa.date32() else int(1000 ** UNITS[::-1].index(getattr(type, "unit", "ms")))
