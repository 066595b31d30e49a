"""HDF5, and so MATLAB 7.3 and NetCDF-4 too."""

from collections.abc import Sequence
from typing import Any

from stoker.errors import DataError
from stoker.sources.hdf5.access import OnDisk, flush_writers, forget_handles, holder_of
from stoker.sources.hdf5.library import h5py
from stoker.sources.hdf5.opening import describe, open_pieces, pieces_in
from stoker.sources.protocol import Opened
from stoker.storage.files import File

__all__ = ["adapt_column", "adapt_table", "holds_columns", "open_hdf5"]


def open_hdf5(paths: Sequence[str], columns: Sequence[str] | None, *, encoding: str | None = "utf-8") -> Opened:
    """`encoding` is that of the strings that become lists. With None they stay bytes."""
    if encoding is not None:
        try:
            "a".encode(encoding)
        except (LookupError, TypeError):
            raise ValueError(f'encoding must be one such as "utf-8", or None for bytes, not {encoding!r}') from None
    flush_writers()
    forget_handles()
    try:
        return open_pieces([pieces_in(OnDisk(File.at(path)), columns) for path in paths], encoding)
    finally:
        forget_handles()


def holds_columns(held: Any) -> bool:
    return isinstance(held, h5py.Group)


def adapt_table(group: Any) -> Opened:
    try:
        return open_pieces([pieces_in(holder_of(group), None)], "utf-8")
    except DataError as error:
        error.add_note('from_arrays chooses arrays with a dict, as in from_arrays({"x": file["x"]})')
        raise


def adapt_column(name: str, held: Any) -> Opened:
    if not isinstance(held, h5py.Dataset):
        raise TypeError(f"column {name!r} is an h5py {type(held).__name__}; give one of the file's datasets")
    holder = holder_of(held)
    if not held.shape:
        raise DataError(f"column {name!r} is a single value in {holder} and has no rows; give an array")
    return open_pieces([[describe(holder, "", held.id, {name: None})]], "utf-8")
