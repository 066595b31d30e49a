"""HDF5 files in an object store, which HDF5 reads through Python.

h5py holds its lock while it waits for bytes, and the garbage collector takes that lock, on whichever thread it runs,
to free one of h5py's objects. So a thread that is inside HDF5 never waits for another. It uses a `BlockingStream`.
"""

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from stoker.columns.arrays import Indices
from stoker.errors import DataError
from stoker.sources.hdf5.library import h5py
from stoker.storage.files import File, RemoteFile


def reading_through_hdf5(file: File) -> AbstractContextManager[None]:
    """Return the context in which HDF5 reads a file. It waits for prefetched bytes before h5py's lock is taken."""
    if not isinstance(file, RemoteFile):
        return nullcontext()
    from stoker.storage.remote.pages import around_blocking_reads

    return around_blocking_reads(file.path, file.size)


def require_alone(dataset: Any, path: str, label: str) -> None:
    """Refuse an array that lies in other files. HDF5 would look for them in this object, or on the local disk."""
    options = dataset.get_create_plist()
    virtual = options.get_virtual_count() if options.get_layout() == h5py.h5d.VIRTUAL else 0
    elsewhere = any(options.get_virtual_filename(number) != "." for number in range(virtual))
    if elsewhere or options.get_external_count() or os.fsdecode(h5py.h5f.get_name(dataset)) != path:
        raise DataError(
            f"{label} keeps its values in another file, which cannot be followed from a URL; open that file, "
            "or download them all"
        )


def chunk_table(dataset: Any) -> Indices:
    """Return, for the stored chunks in order, their corners on each axis, their offsets and their sizes."""
    found: list[tuple[int, ...]] = []
    dataset.chunk_iter(lambda chunk: found.append((*chunk.chunk_offset, chunk.byte_offset, chunk.size)))
    return np.array(sorted(found), np.int64).reshape(-1, dataset.rank + 2).T.copy()
