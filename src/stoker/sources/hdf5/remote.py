"""HDF5 files in an object store, which HDF5 reads through Python."""

import gc
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from stoker.columns.arrays import Indices
from stoker.errors import DataError
from stoker.sources.hdf5.library import h5py

_lock = threading.RLock()
_readers, _was_enabled = 0, False


@contextmanager
def uncollected() -> Iterator[None]:
    """h5py holds its lock while it waits for bytes, and takes that lock to free an object.

    So the collector must not run meanwhile, as it might in the thread that fetches those bytes.
    """
    global _readers, _was_enabled
    with _lock:
        _was_enabled, _readers = _was_enabled if _readers else gc.isenabled(), _readers + 1
        gc.disable()
    try:
        _await_collection()
        yield
    finally:
        with _lock:
            _readers -= 1
            if not _readers and _was_enabled:
                gc.enable()


def _await_collection() -> None:
    """One may have begun in that thread already."""
    import asyncio

    from stoker.storage.remote import loop

    loop.wait(loop.submit(asyncio.sleep(0)))


def _forked() -> None:
    global _lock, _readers
    if _readers and _was_enabled:
        gc.enable()
    _lock, _readers = threading.RLock(), 0


os.register_at_fork(after_in_child=_forked)


def require_alone(dataset: Any, path: str, label: str) -> None:
    """HDF5 would look for any other file in this same object, or on the local disk."""
    options = dataset.get_create_plist()
    virtual = options.get_virtual_count() if options.get_layout() == h5py.h5d.VIRTUAL else 0
    elsewhere = any(options.get_virtual_filename(number) != "." for number in range(virtual))
    if elsewhere or options.get_external_count() or os.fsdecode(h5py.h5f.get_name(dataset)) != path:
        raise DataError(
            f"{label} keeps its values in another file, which cannot be followed from a URL; open that file, "
            "or download them all"
        )


def chunk_table(dataset: Any) -> Indices:
    """The first rows of the stored chunks, which rise, their offsets and their sizes."""
    found: list[tuple[int, int, int]] = []
    dataset.chunk_iter(lambda chunk: found.append((chunk.chunk_offset[0], chunk.byte_offset, chunk.size)))
    return np.array(sorted(found), np.int64).reshape(-1, 3).T.copy()
