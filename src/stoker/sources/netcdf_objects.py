"""The open datasets and variables of netCDF4. Its library serves only one thread, so they are read into memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stoker.columns.arrays import Array, native, spread_rows
from stoker.sources.arrays import SAMPLED_ROWS, Arrays
from stoker.sources.cf import rules
from stoker.sources.cf.rules import Variable
from stoker.sources.containers import Member
from stoker.sources.dimensions import Labels
from stoker.sources.groups import choose_tables
from stoker.sources.labelled import label, named_axes
from stoker.sources.protocol import Place


def is_netcdf4(value: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == "netCDF4" for kind in type(value).__mro__)


def holds_columns(value: Any) -> bool:
    return hasattr(type(value), "createVariable")


def adapt_column(name: str, variable: Any) -> "Loaded":
    return Loaded({name: variable})


def variables_of(group: Any, names: Sequence[str] | None) -> dict[str, Any]:
    """Return the variables that have rows, by path. `names` chooses among them, if they are all there."""
    _require_single(group)
    found, members = _below(group), {}
    for path, variable in found.items():
        one_string = (
            variable.dtype == "S1" and variable.ndim == 1 and rules.is_spelled_out(variable.name, _beside(variable))
        )
        rows = variable.shape[0] if variable.ndim else None
        members[path] = Member(None) if one_string else Member(rows, labels=_labels(variable))
    chosen = names if names and set(names) <= set(found) else None
    try:
        (table,) = choose_tables(f"the NetCDF group {group.path}", members, chosen, None)
    except ValueError as error:
        error.add_note('from_arrays chooses variables with a dict, as in from_arrays({"x": file["x"]})')
        raise
    return {path: found[path] for path in table}


def _labels(variable: Any) -> Labels:
    unlimited = [dimension.name for dimension in variable.get_dims() if dimension.isunlimited()]
    attributes = {key: variable.getncattr(key) for key in variable.ncattrs()}
    return Labels.of(variable.dimensions, variable.shape, attributes, unlimited)


def _below(group: Any) -> dict[str, Any]:
    inner = {f"{name}/{path}": one for name, child in group.groups.items() for path, one in _below(child).items()}
    return dict(group.variables) | inner


def _require_single(value: Any) -> None:
    if type(value).__name__ in ("MFDataset", "_Variable", "MFTime"):
        raise TypeError("the files of an MFDataset each have their own attributes; give their paths to stoker.open")


class Loaded(Arrays):
    """Columns in memory, of which some were netCDF4's variables."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        super().__init__({name: _values(name, one) if is_netcdf4(one) else one for name, one in columns.items()})
        label(self, {name: named_axes(one.dimensions) for name, one in columns.items() if is_netcdf4(one)})
        # The states of release 0.2.0 know a variable by the values that netCDF4 gives.
        rows = spread_rows(len(self), SAMPLED_ROWS)
        samples = self.read_columns(rows, list(columns), Place())
        samples |= {name: np.asarray(one[rows]) for name, one in columns.items() if is_netcdf4(one) and len(rows)}
        self._fingerprint = Arrays(samples).fingerprint

    @property
    def fingerprint(self) -> str:
        return self._fingerprint


def _values(name: str, variable: Any) -> Array:
    """Return xarray's values, or the stored ones if the user has switched scaling off."""
    _require_single(variable)
    if holds_columns(variable) or not getattr(variable, "ndim", 0):
        raise TypeError(f"column {name!r} has no rows to index; give a netCDF4 variable with at least one dimension")
    stored, label = _stored(variable), f"column {name!r}"
    if not variable.scale or (stored.dtype.hasobject and variable.dtype is not str):
        return stored
    decoding = rules.decoding_of(
        variable.name, _described(variable), lambda: _beside(variable), lambda row: stored[row : row + 1], label
    )
    if not decoding.changes:
        return stored
    try:
        return decoding.of(stored)
    except (OverflowError, ValueError) as error:
        raise rules.undecodable(label, decoding.dtype, error) from error


def _stored(variable: Any) -> Array:
    mask, scale, characters = variable.mask, variable.scale, variable.chartostring
    try:
        variable.set_auto_maskandscale(False)
        variable.set_auto_chartostring(False)
        stored = np.asarray(variable[:])
    finally:
        variable.set_auto_mask(mask)
        variable.set_auto_scale(scale)
        variable.set_auto_chartostring(characters)
    return stored.astype(native(stored.dtype), copy=False)


def _described(variable: Any) -> Variable:
    attributes = {key: variable.getncattr(key) for key in variable.ncattrs() if key in rules.ATTRIBUTES}
    dtype = np.dtype(object if variable.dtype is str else variable.dtype)
    return Variable(dtype, variable.shape, attributes, variable.dimensions)


def _beside(variable: Any) -> dict[str, Variable]:
    return {name: _described(other) for name, other in variable.group().variables.items()}
