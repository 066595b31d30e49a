"""Counts of a unit of time, as dates and durations."""

import warnings
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from stoker.arguments import need
from stoker.columns.arrays import Array

STANDARD_CALENDARS = ("standard", "gregorian", "proleptic_gregorian")
DATES = np.dtype("M8[ns]")
# The units that xarray writes durations in.
DURATION_UNITS = {
    "days": "D",
    "hours": "h",
    "minutes": "m",
    "seconds": "s",
    "milliseconds": "ms",
    "microseconds": "us",
    "nanoseconds": "ns",
}
NOT_A_TIME = np.iinfo(np.int64).min
_BILLION = 10**9
# A little under the largest int64, as the range is checked in floats.
_MOST_TICKS = 2.0**63 - 2.0**20


class Clock(NamedTuple):
    """A count of 1 is `step` ticks. A date's ticks are nanoseconds, and its count of 0 lies so far after 1970."""

    step: int
    seconds: Any = 0
    nanoseconds: Any = 0
    # Whether fractions are rounded to microseconds, as they are where xarray goes through cftime.
    rounded: bool = False


def _library(module: str) -> Any:
    return need(module, "netcdf", "xarray cftime")


@lru_cache(1024)
def clock_of(units: str, calendar: str) -> Clock:
    """Return the clock of a standard calendar. Raises ValueError if `units` cannot be read."""
    xarray = _library("xarray")
    counts = xarray.Variable("count", np.arange(2), {"units": units, "calendar": calendar})
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", xarray.SerializationWarning)
            zero, one = xarray.coders.CFDatetimeCoder(use_cftime=False).decode(counts).values.astype(np.int64).tolist()
    except ValueError:
        # It counts from a date that datetime64[ns] cannot hold, such as the year 1.
        dates = calendar_dates(np.arange(2), units, calendar)
        since = dates - calendar_dates(np.zeros(1), "days since 1970-01-01", calendar)
        zero, one = (1000 * micros for micros in since.astype("m8[us]").astype(np.int64).tolist())
        return Clock(one - zero, zero // _BILLION, zero % _BILLION, rounded=True)
    return Clock(one - zero, zero // _BILLION, zero % _BILLION)


def _absent(counts: Array) -> Array:
    return np.asarray(np.isnan(counts) if counts.dtype.kind == "f" else counts == NOT_A_TIME)


def beyond(counts: Array, clock: Clock) -> Array:
    """Mark the counts whose ticks do not fit int64."""
    with np.errstate(over="ignore"):
        reach = np.abs(counts.astype(np.float64) * clock.step + clock.seconds * 1e9)
    return np.asarray((reach >= _MOST_TICKS) & ~_absent(counts))


def ticks(counts: Array, clock: Clock) -> Array:
    """Return the int64 values of a datetime64 or timedelta64 array. Raises OverflowError if one does not fit."""
    if (far := beyond(counts, clock)).any():
        raise OverflowError(f"the time {counts[far].flat[0]} is out of range")
    absent = _absent(counts)
    counts = np.where(absent, 0, counts)
    # Products and sums may wrap round on the way, which leaves a result that is in range exact.
    found: Array = _float_ticks(counts, clock) if counts.dtype.kind == "f" else counts.astype(np.int64) * clock.step
    found += np.atleast_1d(clock.seconds) * _BILLION + clock.nanoseconds
    found[absent] = NOT_A_TIME
    return found


def _float_ticks(counts: Array, clock: Clock) -> Array:
    counts = counts.astype(np.float64)
    spans = counts * clock.step
    long = clock.rounded | (np.abs(spans) >= _MOST_TICKS)
    found = np.where(long, 0, spans).astype(np.int64)
    if long.any():
        whole = np.floor(counts[long])
        exact = (counts[long] - whole) * (clock.step / 1000)
        micros = np.rint(exact).astype(np.int64)
        if clock.step >= _BILLION:  # cftime takes a microsecond either side of a whole second for an error of rounding
            micros = np.select([micros % 10**6 == 1, micros % 10**6 == 999_999], [exact // 1, -(-exact // 1)], micros)
        found[long] = whole.astype(np.int64) * clock.step + micros.astype(np.int64) * 1000
    return found


def calendar_dates(counts: Array, units: str, calendar: str) -> Array:
    """Return cftime's dates, with None for those that are missing."""
    dates, present = np.full(counts.shape, None, object), ~_absent(counts)
    if present.any():
        dates[present] = _library("cftime").num2date(counts[present].astype(np.float64), units, calendar)
    return dates
