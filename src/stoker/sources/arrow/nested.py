"""Lists of lists of numbers, whose type does not tell whether they are arrays. Their lengths do."""

from collections.abc import Iterable

import numpy as np

from stoker.columns.schema import OBJECTS, Field
from stoker.sources.arrow.convert import ArrowArray, ArrowType, decoded, field_for, is_list, list_parts, pa
from stoker.sources.arrow.unify import plain

# Stands for a null among the lengths.
_NULL = -1


def _levels(type: ArrowType) -> tuple[int, ArrowType]:
    """Return how deep a type's lists are, and the type of their innermost items."""
    depth = 0
    while is_list(type := plain(type)):
        depth, type = depth + 1, type.value_type
    return depth, type


def is_nested(type: ArrowType) -> bool:
    """Return whether a type is of lists of lists of numbers, with an inner axis that may be uneven."""
    depth, items = _levels(type)
    numbers = pa.types.is_integer(items) or pa.types.is_floating(items) or pa.types.is_boolean(items)
    return bool(numbers and depth > 1 and field_for(type) == OBJECTS)


class Axes:
    """Is shown all the arrays of a nested column. `lengths` has the least and the greatest so far on each axis."""

    def __init__(self, type: ArrowType) -> None:
        depth, self._items = _levels(type)
        self.lengths: list[list[int]] = [[] for _ in range(depth)]

    @property
    def uneven(self) -> bool:
        """Return whether the column stays a list of objects, whatever its other rows are. One with a null does."""
        outer, *inner = self.lengths
        return _NULL in outer or any(len(lengths) > 1 or lengths == [0] for lengths in inner)

    @property
    def field(self) -> Field:
        if self.uneven or not all(self.lengths):
            return OBJECTS
        shape = (lengths[0] if len(lengths) == 1 else None for lengths in self.lengths)
        return Field(field_for(self._items).dtype, tuple(shape))

    def note(self, axis: int, lengths: Iterable[int]) -> None:
        if found := [*self.lengths[axis], *lengths]:
            self.lengths[axis] = sorted({min(found), max(found)})

    def measure(self, array: ArrowArray) -> None:
        """Look at an array's offsets and its counts of nulls, but at none of its values."""
        for axis in range(len(self.lengths)):
            if not len(array := decoded(array)) or array.null_count:
                break
            offsets, array, _ = list_parts(array)
            lengths = np.diff(offsets)
            self.note(axis, (int(lengths.min()), int(lengths.max())))
        if decoded(array).null_count:
            self.note(0, [_NULL])


def nested_field(type: ArrowType, arrays: Iterable[ArrowArray]) -> Field:
    """Return what a nested column holds, from all its arrays."""
    axes = Axes(type)
    for array in arrays:
        axes.measure(array)
        if axes.uneven:
            break
    return axes.field
