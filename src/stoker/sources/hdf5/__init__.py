"""HDF5, and so MATLAB 7.3, NetCDF-4 and AnnData's `.h5ad` too."""

from collections.abc import Sequence
from typing import Any

from stoker.errors import DataError
from stoker.sources.anndata import open_anndata, with_genes
from stoker.sources.dimensions import SameGrid, require_name
from stoker.sources.hdf5.access import OnDisk, files_at, flush_writers, forget_handles, holder_of
from stoker.sources.hdf5.library import h5py
from stoker.sources.hdf5.members import MATLAB_OBJECT, is_matlab_object
from stoker.sources.hdf5.netcdf import is_bare_dimension, is_netcdf
from stoker.sources.hdf5.opening import describe, open_pieces, pieces_in
from stoker.sources.hdf5.samples import open_samples
from stoker.sources.hdf5.tree import Hdf5Tree
from stoker.sources.opened import Opened

__all__ = ["adapt_column", "adapt_table", "holds_columns", "open_hdf5"]


def open_hdf5(
    paths: Sequence[str],
    columns: Sequence[str] | None,
    *,
    split: str | None = None,
    dim: str | None = None,
    rows_in: str | None = None,
    decode_cf: bool | None = None,
    encoding: str | None = "utf-8",
) -> Opened:
    """Open arrays as columns, or with `rows_in`, each group or numbered array within that one as a row.

    `dim` names the dimension of a NetCDF file that is the rows.
    `decode_cf` says whether attributes such as `scale_factor` are applied, as by default they are in a NetCDF file.
    `encoding` is that of the strings that become lists. With None they stay bytes.
    """
    if encoding is not None:
        try:
            "a".encode(encoding)
        except (LookupError, TypeError):
            raise ValueError(f'encoding must be one such as "utf-8", or None for bytes, not {encoding!r}') from None
    if decode_cf is not None and not isinstance(decode_cf, bool):
        raise TypeError(f"decode_cf must be True or False, not {decode_cf!r}")
    if rows_in is not None and not isinstance(rows_in, str):
        raise TypeError(f'rows_in must be the path of a group, such as "/", not {rows_in!r}')
    if split is not None and not isinstance(split, str):
        raise TypeError(f'split must be a name such as "train", or "all", not {split!r}')
    require_name(dim)
    if dim is not None and rows_in is not None:
        raise ValueError("dim and rows_in each say what a row is; pass one of them")
    flush_writers()
    forget_handles()
    try:
        holders = list(map(OnDisk, files_at(paths)))
        if rows_in is not None:
            return open_samples(holders, rows_in, columns, split, decode_cf, encoding)
        if dim is None and (cells := open_anndata(list(map(Hdf5Tree, holders)), columns, split)) is not None:
            return cells
        grid = SameGrid() if len(holders) > 1 else None
        tables = [table for holder in holders for table in pieces_in(holder, columns, split, decode_cf, dim, grid)]
        opened = open_pieces(tables, encoding)
        return opened if columns is None else with_genes(opened, Hdf5Tree(holders[0]))
    finally:
        forget_handles()


def holds_columns(held: Any) -> bool:
    return isinstance(held, h5py.Group)


def adapt_table(group: Any) -> Opened:
    try:
        holder = holder_of(group)
        if (cells := open_anndata([Hdf5Tree(holder)], None, None)) is not None:
            return cells
        return open_pieces(pieces_in(holder, None, None, is_netcdf(group.id)), "utf-8")
    except DataError as error:
        error.add_note('from_arrays chooses arrays with a dict, as in from_arrays({"x": file["x"]})')
        raise


def adapt_column(name: str, held: Any) -> Opened:
    """An array of a plain HDF5 file keeps the values that h5py gives, whatever its attributes."""
    if not isinstance(held, h5py.Dataset):
        raise TypeError(f"column {name!r} is an h5py {type(held).__name__}; give one of the file's datasets")
    holder = holder_of(held)
    if not held.shape:
        raise DataError(f"column {name!r} is a single value in {holder} and has no rows; give an array")
    if is_matlab_object(held.id):
        raise DataError(f"column {name!r} in {holder} {MATLAB_OBJECT}")
    if is_bare_dimension(held.id):
        raise DataError(f"column {name!r} is a NetCDF dimension in {holder} and has no values; use stoker.open")
    return open_pieces([[describe(holder, "", held.id, {name: None}, is_netcdf(held.id))]], "utf-8")
