"""Arrays with named dimensions: which dimension is the rows, and whether several files agree on the others."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from stoker.columns.arrays import Array
from stoker.errors import DataError
from stoker.messages import listing

# These say which variables only describe others, and which hold dates.
ATTRIBUTES = ("bounds", "climatology", "coordinates", "units")


class Labels(NamedTuple):
    """What a variable says of its axes."""

    dimensions: tuple[str, ...]
    shape: tuple[int, ...]
    # The variables that it names as its coordinates or bounds.
    described_by: tuple[str, ...] = ()
    holds_dates: bool = False
    unlimited: tuple[str, ...] = ()

    @staticmethod
    def of(
        dimensions: Iterable[str], shape: Iterable[int], attributes: Mapping[str, Any], unlimited: Iterable[str] = ()
    ) -> "Labels":
        *names, units = (text if isinstance(text := attributes.get(key), str) else "" for key in ATTRIBUTES)
        return Labels(tuple(dimensions), tuple(shape), tuple(" ".join(names).split()), "since" in units, (*unlimited,))


def require_name(dim: object) -> None:
    if dim is not None and not isinstance(dim, str):
        raise TypeError(f'dim must be the name of a dimension, such as "time", not {dim!r}')


def axes_along(where: str, variables: Mapping[str, Labels], dim: str | None) -> dict[str, int]:
    """Return the variables that run along `dim`, or else along the records' dimension, each with its axis of that."""
    dim = _record_dimension(where, variables) if dim is None else dim
    axes = {name: one.dimensions.index(dim) for name, one in variables.items() if dim in one.dimensions}
    if not axes:
        known = listing(map(repr, _dimensions(variables.values())))
        has = f"its dimensions are {known}" if known else "its arrays have no named dimensions, so leave dim out"
        raise ValueError(f"{where} has no dimension {dim!r}; {has}")
    return axes


def require_along(where: str, name: str, labels: Labels | None, dim: str) -> None:
    if labels is None or dim not in labels.dimensions:
        has = (
            f"the dimensions {listing(map(repr, labels.dimensions))}"
            if labels and labels.dimensions
            else "no named dimensions"
        )
        raise ValueError(f"{name!r} in {where} has {has}, and not {dim!r}; leave it out, or choose another dim")


def _dimensions(variables: Iterable[Labels]) -> list[str]:
    return list(dict.fromkeys(dimension for one in variables for dimension in one.dimensions))


def _own_name(path: str) -> str:
    return path.rpartition("/")[2]


def _record_dimension(where: str, variables: Mapping[str, Labels]) -> str:
    """Coordinates and bounds have no say, unless there is nothing else."""
    describing = {*_dimensions(variables.values()), *(name for one in variables.values() for name in one.described_by)}
    describing |= {name for name in map(_own_name, variables) if name.endswith(("_bounds", "_bnds"))}
    variables = {path: one for path, one in variables.items() if one.dimensions}
    data = [one for path, one in variables.items() if _own_name(path) not in describing] or list(variables.values())
    dated = {_own_name(path) for path, one in variables.items() if one.holds_dates}
    found = _clear_dimension(data, dated)
    if found is None or any(found in one.dimensions[1:] and found != one.dimensions[0] for one in variables.values()):
        shown = (
            f"{path}({', '.join(one.dimensions)})" for path, one in variables.items() if any(one is own for own in data)
        )
        raise DataError(
            f"it is unclear which dimension of {where} is the rows, as it has {listing(shown)}; choose one of "
            f"{listing(map(repr, _dimensions(data)))}, as in dim={found or data[0].dimensions[0]!r}"
        )
    return found


def _clear_dimension(data: Collection[Labels], dated: Collection[str]) -> str | None:
    if len(unlimited := {dimension for one in data for dimension in one.unlimited}) == 1:
        return unlimited.pop()
    # A mask of (lat, lon) beside fields of (time, lat, lon) belongs to every row, and is no rival.
    spans = {frozenset(one.dimensions) for one in data}
    widest = {one.dimensions[0] for one in data if not any(set(one.dimensions) < span for span in spans)}
    if len(widest) > 1:
        return None
    first, leads = widest.pop(), Counter(one.dimensions[0] for one in data)
    leads_most = all(count < leads[first] for dimension, count in leads.items() if dimension != first)
    return first if leads_most or first in dated or "time" in first.lower() else None


def grid_of(variables: Mapping[str, Labels], chosen: Collection[str]) -> list[str]:
    """Return the coordinates of the chosen variables' dimensions, but for that of the rows."""
    used = _dimensions(variables[path] for path in chosen)
    others = (path for path in variables if path not in chosen and _own_name(path) in used)
    return [path for path in others if variables[path].dimensions == (_own_name(path),)]


class SameGrid:
    """Checks that each file has the coordinates of the first, so that a place in a row means one thing in all rows."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[str, Array]] = {}
        # By what a file's rows are called: the first such file, and its dates.
        self._steps: dict[Hashable, tuple[str, Mapping[str, object]]] = {}

    def check_dates(
        self,
        where: str,
        variables: Mapping[str, Labels],
        chosen: Collection[str],
        stored: Callable[[str], object],
        coordinate: Callable[[str], Array],
    ) -> None:
        """Raise if this file has the rows of an earlier one at another date, so that each file is one step in time.

        `stored` gives a single value with its units, and `coordinate` the values of an array.
        """
        named = {name for one in variables.values() for name in one.described_by}
        dates = {
            path: stored(path)
            for path, one in variables.items()
            if not one.shape and one.holds_dates and _own_name(path) in {*named, "time"}
        }
        if not dates:
            return
        rows = variables[next(iter(chosen))]
        dim = rows.dimensions[0]
        own = (tuple(coordinate(path).tolist()) for path in chosen if variables[path].dimensions == (_own_name(path),))
        first, known = self._steps.setdefault((dim, rows.shape[0], next(own, None)), (where, dates))
        for name in (_own_name(path) for path, date in dates.items() if known.get(path, date) != date):
            raise DataError(
                f"{first} and {where} have the same {dim!r} and each a single {name!r}, which would be lost with "
                f"{dim!r} as the rows; for a row from each file, use stoker.from_arrays(xarray.open_mfdataset(paths, "
                f"combine='nested', concat_dim={name!r}), dim={name!r}), or pass dim={dim!r} for rows along that"
            )

    def check(self, where: str, name: str, values: Array) -> None:
        first, known = self._first.setdefault(name, (where, values))
        if known.shape != values.shape or not _are_equal(known, values):
            raise DataError(
                f"{first} and {where} differ in the coordinate {name!r} ({_span(known)}, and {_span(values)}), so "
                f"their rows do not line up; if the files follow each other along it pass dim={_own_name(name)!r}, and "
                "to join them as they are name the variables with columns=[...]"
            )


def _are_equal(first: Array, second: Array) -> bool:
    """One file may keep in float32 what another keeps in float64."""
    if first.dtype.kind == second.dtype.kind == "f":
        with np.errstate(over="ignore"):
            narrow = min(first.dtype, second.dtype, key=lambda dtype: dtype.itemsize)
            return np.array_equal(first.astype(narrow), second.astype(narrow), equal_nan=True)
    return np.array_equal(first, second)


def _span(values: Array) -> str:
    return f"{len(values):,} values from {values[0]} to {values[-1]}" if len(values) else "no values"
