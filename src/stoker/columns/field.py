"""The dtype and shape of a column's rows."""

from typing import Any, NamedTuple

import numpy as np

from stoker.columns.arrays import BFLOAT16


class Field(NamedTuple):
    """The dtype and shape of one row of a column.

    A shape that starts with None is that of a `Ragged`. A list of strings or other objects has the dtype
    `object` and the shape `()`.
    """

    dtype: np.dtype[Any]
    shape: tuple[int | None, ...] = ()

    @property
    def is_sparse(self) -> bool:
        """Whether only the values that are not zero are kept."""
        return isinstance(self, SparseField)

    def __str__(self) -> str:
        name = "bfloat16" if self.dtype == BFLOAT16 else str(self.dtype)
        axes = ", ".join("*" if axis is None else str(axis) for axis in self.shape)
        return f"{name}[{axes}]" if axes else name


class SparseField(Field):
    """The field of a sparse column, which never equals that of a dense one."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SparseField) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((*self, "sparse"))

    def __str__(self) -> str:
        return f"sparse {super().__str__()}"
