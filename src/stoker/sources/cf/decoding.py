"""From one variable's stored values to those that they stand for."""

from typing import Any, NamedTuple

import numpy as np

from stoker.columns.arrays import Array
from stoker.sources.cf import times
from stoker.sources.cf.times import Clock


class Decoding(NamedTuple):
    """The steps for one variable of one file, in the order that they are taken. The result has `dtype`."""

    dtype: np.dtype[Any]
    # Whether the last axis is the characters of a string, and the encoding of strings that are stored as bytes.
    joined: bool = False
    encoding: str | None = None
    # The integers that the stored bits are, if their sign is not the stored one.
    integers: np.dtype[Any] | None = None
    # The dtype in which values are masked and unpacked.
    numbers: np.dtype[Any] | None = None
    missing: tuple[Any, ...] = ()
    # These, and the clock's origin, may also be arrays with a value for each row.
    scale: Any = None
    offset: Any = None
    clock: Clock | None = None
    # The units and the calendar of dates.
    calendar: tuple[str, str] | None = None
    # Whether the values are other than the stored ones.
    changes: bool = False

    def of(self, stored: Array) -> Array:
        """Return the values that some stored rows stand for."""
        self.apply(stored, out := np.empty(stored.shape[:-1] if self.joined else stored.shape, self.dtype))
        return out

    def apply(self, stored: Array, out: Array) -> None:
        """Fill `out`, whose dtype may be wider than this variable's own."""
        if stored.dtype.kind in "SUO":
            out[...] = self._strings(stored)
            return
        values = self.unpacked(stored, out)
        if self.calendar is not None and out.dtype.hasobject:
            out[...] = times.calendar_dates(values, *self.calendar)
        elif self.clock is not None:
            out[...] = times.ticks(values, self.clock).view(self.dtype)
        elif values is not out:
            out[...] = values.astype(self.dtype, copy=False)

    def unpacked(self, stored: Array, out: Array | None = None) -> Array:
        """Return the numbers, in `out` if that has their dtype."""
        values = stored if self.integers is None else stored.astype(self.integers)
        if self.numbers is None:
            return values
        if out is None or out.dtype != self.numbers:
            out = np.empty(values.shape, self.numbers)
        out[...] = values
        for value in self.missing:
            np.putmask(out, out == value, times.NOT_A_TIME if out.dtype.kind == "i" else np.nan)
        if self.scale is not None:
            out *= self.scale
        if self.offset is not None:
            out += self.offset
        return out

    def _strings(self, stored: Array) -> Array:
        if self.joined and stored.shape[-1]:
            stored = np.ascontiguousarray(stored).view(f"S{stored.shape[-1]}")[..., 0]
        elif self.joined:
            stored = np.zeros(stored.shape[:-1], "S1")
        if self.encoding is not None:
            stored = np.char.decode(stored, self.encoding)
        for value in self.missing:
            stored = np.where(stored == value, np.array(None), stored)
        return stored
