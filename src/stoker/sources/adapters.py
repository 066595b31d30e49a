"""What `from_arrays` makes of its argument: plain arrays, other libraries' tables, and open stores."""

from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any

from stoker.sources.arrays import Arrays, named_columns
from stoker.sources.labelled import label
from stoker.sources.opened import Beside, Opened

# For each library, the module that reads its objects. It has `holds_columns(obj)`, `adapt_table(obj)` for those
# that do, and `adapt_column(name, obj)` for the others.
_ADAPTERS = {
    **dict.fromkeys(("pandas", "polars", "pyarrow", "datasets"), "stoker.sources.arrow.tables"),
    "h5py": "stoker.sources.hdf5",
    "zarr": "stoker.sources.zarr",
    "netCDF4": "stoker.sources.netcdf_objects",
    "xarray": "stoker.sources.xarray_objects",
    "anndata": "stoker.sources.anndata.objects",
}


def _library(value: Any) -> str | None:
    # A view that anndata makes of an array or a table derives from that one's class, and is read as it is.
    kinds = (kind for kind in type(value).__mro__ if kind.__module__ != "anndata._core.views")
    libraries = (kind.__module__.partition(".")[0] for kind in kinds)
    return next((library for library in libraries if library in _ADAPTERS), None)


def _adapter(value: Any) -> Any:
    library = _library(value)
    return library and import_module(_ADAPTERS[library])


def is_table(value: Any) -> bool:
    adapter = _adapter(value)
    return bool(adapter and adapter.holds_columns(value))


def is_indexed_by_column(value: Any) -> bool:
    """Return whether `value[0]` would not be a row.

    In a Hugging Face dataset it is, with the dataset's transform applied.
    """
    return not hasattr(type(value), "__getitems__") and is_table(value)


def is_indexed_by_label(value: Any) -> bool:
    """Return whether it is a pandas Series, in which `value[0]` may be any row."""
    return _adapter(value) is not None and hasattr(value, "iloc")


def adapt_table(table: Any, names: Sequence[str] | None = None, dim: str | None = None) -> Opened:
    """A store's arrays may differ in length, so `names` that it has are chosen before they are put side by side."""
    if _library(table) == "xarray":
        labelled: Opened = _adapter(table).adapt_table(table, names, dim)
        return labelled
    _refuse_dim(dim)
    if _library(table) == "anndata":
        return label(adapt_columns(_adapter(table).columns_of(table, names), None), _adapter(table).axes_of(table))
    if _library(table) == "netCDF4":
        return adapt_columns(_adapter(table).variables_of(table, names), None)
    if names and hasattr(table, "require_group"):
        with suppress(KeyError):
            chosen = {name: table[name] for name in names}
            # AnnData keeps a sparse or a categorical column as a group, which only the whole table can read.
            if not any(is_table(one) and "encoding-type" in one.attrs for one in chosen.values()):
                return adapt_columns(chosen, None)
    opened: Opened = _adapter(table).adapt_table(table)
    return opened


def _refuse_dim(dim: str | None) -> None:
    if dim is not None:
        raise TypeError(
            "dim names a dimension of an xarray Dataset or DataArray, and from_arrays was given none; leave it out, "
            "or pass it to stoker.open with the path of a NetCDF file or a Zarr store"
        )


def adapt_columns(data: Any, names: Sequence[str] | None, dim: str | None = None) -> Opened:
    columns = named_columns(data, names)
    options = {name: {"dim": dim} for name, value in columns.items() if _library(value) == "xarray"}
    if not options:
        _refuse_dim(dim)
    adapters = {name: adapter for name, value in columns.items() if (adapter := _adapter(value))}
    if not adapters:
        return Arrays(columns)
    if {_library(columns[name]) for name in adapters} == {"netCDF4"}:
        loaded: Opened = next(iter(adapters.values())).Loaded(columns)
        return loaded
    parts = [
        adapters[name].adapt_column(name, value, **options.get(name, {})) if name in adapters else Arrays({name: value})
        for name, value in columns.items()
    ]
    return Beside(parts, list(columns))
