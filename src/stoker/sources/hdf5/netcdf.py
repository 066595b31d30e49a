"""How NetCDF-4 keeps its dimensions, names and attributes in HDF5."""

from collections.abc import Collection, Mapping
from contextlib import closing, suppress
from functools import cache
from typing import Any

import numpy as np

from stoker.columns.arrays import Array
from stoker.errors import DataError
from stoker.sources import dimensions
from stoker.sources.cf import rules
from stoker.sources.cf.decoding import Decoding
from stoker.sources.cf.rules import Variable
from stoker.sources.hdf5.access import file_name
from stoker.sources.hdf5.layout import Layout
from stoker.sources.hdf5.library import FAILURES, decoded, h5py
from stoker.sources.hdf5.reader import Reader

# A variable is stored with this before its name if a dimension that it does not run along has that name.
PREFIX = "_nc4_non_coord_"
_BARE = "This is a netCDF dimension but not a netCDF variable"
_EXTENSIONS = (".nc", ".nc4", ".cdf", ".netcdf")


def attributes_of(item: Any, names: Collection[str]) -> dict[str, Any]:
    """Return those of the attributes that an array or a group has, with text as `str`."""
    present: list[bytes] = []
    h5py.h5a.iterate(item, present.append)
    if not (wanted := sorted(name for name in map(decoded, present) if name in names)):
        return {}
    attributes = h5py.AttributeManager(h5py.HLObject(item))
    return {name: _plain(value) for name in wanted if not isinstance(value := attributes[name], h5py.Empty)}


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.flat[0]
    return decoded(value) if isinstance(value, bytes) else value


def is_bare_dimension(dataset: Any) -> bool:
    """Return whether an array only gives a dimension its length. It holds no values."""
    return bool(h5py.h5a.exists(dataset, b"NAME")) and str(attributes_of(dataset, ["NAME"]).get("NAME")).startswith(
        _BARE
    )


def labels_of(dataset: Any) -> dimensions.Labels | None:
    """Return the names of an array's dimensions, if every one has a name. A coordinate is its own first dimension."""
    names = []
    for axis in range(len(dataset.shape)):
        if h5py.h5a.exists(dataset, b"DIMENSION_LIST") and h5py.h5ds.get_num_scales(dataset, axis):
            names.append(h5py.h5ds.iterate(dataset, axis, lambda scale: _place(scale)[1]))
        elif not axis and h5py.h5ds.is_scale(dataset):
            names.append(_place(dataset)[1])
        elif names and h5py.h5ds.is_scale(dataset):
            names.append(f"axis {axis} of {names[0]}")  # HDF5 attaches no scale to a scale
        else:
            return None
    limits = zip(names, dataset.get_space().get_simple_extent_dims(True), strict=True)
    unlimited = [name for name, most in limits if most == h5py.h5s.UNLIMITED]
    return dimensions.Labels.of(names, dataset.shape, attributes_of(dataset, dimensions.ATTRIBUTES), unlimited)


def shown_path(path: str) -> str:
    folder, slash, name = path.rpartition("/")
    return folder + slash + name.removeprefix(PREFIX)


def hidden_path(path: str) -> str:
    folder, slash, name = path.rpartition("/")
    return folder + slash + PREFIX + name


def is_one_string(dataset: Any) -> bool:
    """Return whether an array is the characters of a single string."""
    if dataset.dtype != "S1" or len(dataset.shape) != 1 or not h5py.h5a.exists(dataset, b"DIMENSION_LIST"):
        return False
    return rules.is_spelled_out(_place(dataset)[1], _group_of(dataset))


def require_whole(dataset: Any, label: str) -> None:
    """Raise for a variable that stops short of the end of an unlimited dimension. NetCDF makes up the rest."""
    if not h5py.h5a.exists(dataset, b"_Netcdf4Coordinates") or not h5py.h5a.exists(dataset, b"DIMENSION_LIST"):
        return
    for axis, most in enumerate(dataset.get_space().get_simple_extent_dims(True)):
        if most == h5py.h5s.UNLIMITED and h5py.h5ds.get_num_scales(dataset, axis):
            (length,) = h5py.h5ds.iterate(dataset, axis, _extent)
            if length > dataset.shape[axis]:
                raise DataError(
                    f"{label} was written for only {dataset.shape[axis]} of the {length} places of its unlimited "
                    f"dimension; leave it out with columns=[...], or {rules.RAW_ADVICE}"
                )


def _extent(scale: Any) -> tuple[int]:
    """A bare dimension does not grow with its variables, so it is as long as the longest of them."""
    lengths = [scale.shape[0]]
    if is_bare_dimension(scale):
        for reference, axis in h5py.AttributeManager(h5py.HLObject(scale)).get("REFERENCE_LIST", ()):
            with suppress(*FAILURES), closing(h5py.h5r.dereference(reference, scale)) as variable:
                lengths.append(variable.shape[axis])
    return (max(lengths),)


def decoding_of(
    dataset: Any, layout: Layout, attributes: Mapping[str, Any], label: str, decode_cf: bool | None
) -> Decoding | None:
    """Return what an array's attributes ask for, or None if its values stay as they are stored.

    Other HDF5 files use the same attributes in other ways, so there the user must choose.
    """
    dtype = layout.dtype
    if dtype.subdtype or (dtype.hasobject and not h5py.check_string_dtype(dtype)):
        return None
    # Only characters and the bounds of times depend on other variables.
    if not attributes and dtype != "S1" and layout.shape[-1] != 2:
        return None

    def read_row(row: int) -> Array:
        return Reader(dataset, layout, [None], False, label).read(row, row + 1)

    variable = _variable(dataset, attributes, ())
    group = cache(lambda: _group_of(dataset) if decode_cf or is_netcdf(dataset) else {})
    decoding = rules.decoding_of(_place(dataset)[1], variable, group, read_row, label)
    if decoding.changes and not decode_cf and not is_netcdf(dataset):
        raise DataError(
            f"{label} has attributes ({', '.join(variable.attributes)}) that would change its values in a NetCDF file, "
            "and the file is plain HDF5; pass decode_cf=True to apply them as xarray does, or decode_cf=False for the "
            "stored values"
        )
    return decoding if decoding.changes else None


def is_netcdf(dataset: Any) -> bool:
    """Return whether an array or a group has named dimensions, or is in a file that calls itself NetCDF or CF."""
    marks = (b"DIMENSION_LIST", b"_Netcdf4Dimid", b"_Netcdf4Coordinates", b"REFERENCE_LIST")
    if file_name(dataset).lower().endswith(_EXTENSIONS) or any(h5py.h5a.exists(dataset, mark) for mark in marks):
        return True
    with closing(h5py.h5g.open(dataset, b"/")) as root:
        found = attributes_of(root, ("_NCProperties", "_nc3_strict", "Conventions"))
    return "CF-" in str(found.pop("Conventions", "")) or bool(found)


def _variable(dataset: Any, attributes: Mapping[str, Any], names: tuple[str, ...]) -> Variable:
    text = h5py.check_string_dtype(dataset.dtype)
    dtype = np.dtype(object) if text and (text.length is None or text.encoding == "utf-8") else dataset.dtype
    return Variable(dtype, dataset.shape, attributes, names)


def _place(dataset: Any) -> tuple[bytes, str]:
    """Return the path of an array's group, and its name as a variable."""
    folder, _, name = (h5py.h5i.get_name(dataset) or b"").rpartition(b"/")
    return folder or b"/", shown_path(decoded(name))


def _group_of(dataset: Any) -> Mapping[str, Variable]:
    """Return the variables beside an array. A dimension that is also one of them has that one's name."""
    arrays = {}
    with closing(h5py.h5g.open(dataset, _place(dataset)[0])) as group:
        for name in group:
            with suppress(*FAILURES), closing(h5py.h5d.open(group, name)) as array:
                if array.shape and not is_bare_dimension(array):
                    variable = _variable(array, attributes_of(array, rules.ATTRIBUTES), _dimensions(array))
                    arrays[shown_path(decoded(name))] = _address(array), variable
    names = {address: name for name, (address, _) in arrays.items()}
    return {
        name: variable._replace(dimensions=tuple(names.get(one, one) for one in variable.dimensions))
        for name, (_, variable) in arrays.items()
    }


def _address(array: Any) -> str:
    return f"/{h5py.h5g.get_objinfo(array).objno}"


def _dimensions(array: Any) -> tuple[str, ...]:
    if not h5py.h5a.exists(array, b"DIMENSION_LIST"):
        return ()
    return tuple(
        h5py.h5ds.iterate(array, axis, _address) if h5py.h5ds.get_num_scales(array, axis) else ""
        for axis in range(len(array.shape))
    )
