"""Getting at a group: in a file that Stoker opens, or in one that the user holds open."""

import atexit
import errno
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, NamedTuple, TypeAlias

from stoker.errors import DataError
from stoker.sources.hdf5.library import FAILURES, decoded, encoded, h5py
from stoker.sources.hdf5.remote import reading_through_hdf5
from stoker.storage.descriptors import lacks_descriptors, too_many_open_files
from stoker.storage.files import File
from stoker.storage.handles import Handles, require_spare_descriptors
from stoker.storage.remote.urls import is_url

CHUNK_CACHE_BYTES = 1 << 20
CHUNK_CACHE_SLOTS = 521
_METADATA_CACHE_BYTES = 2 << 20
_NOT_THE_DATA = (errno.ENOENT, errno.EACCES)
# Formats that share an extension with HDF5.
_LOOKALIKES = {
    b"MATLAB 5.0": "it is in MATLAB's older format, so save it again with -v7.3",
    b"CDF": "it is classic NetCDF, so convert it with nccopy -k nc4, or use from_arrays(xarray.open_dataset(path))",
    b"\x0e\x03\x13\x01": "it is HDF4, so convert it with h4toh5",
}


class Handle(NamedTuple):
    # The identifier that a holder's `base` is relative to.
    root: Any
    # Arrays that stay open for as long as the file does, or None if the handle is not one that is kept.
    arrays: dict[object, Any] | None = None

    def close(self) -> None:
        for item in (*(self.arrays or {}).values(), self.root):
            item.close()


_HANDLES = Handles(Handle.close)


class OnDisk:
    """The group or the array at `base` in a file."""

    def __init__(self, file: File, base: str = "/") -> None:
        self.file, self.base = file, base
        weakref.finalize(self, _HANDLES.close, file.path).atexit = False

    def __str__(self) -> str:
        return self.file.path

    def __reduce__(self) -> tuple[Any, ...]:
        return OnDisk, (self.file, self.base)

    def close(self) -> None:
        _HANDLES.close(self.file.path)

    @contextmanager
    def reach(self) -> Iterator[Handle]:
        self.file.check()
        path, opened, now = self.file.path, False, File.at(self.file.path)
        try:
            with (
                reading_through_hdf5(now),
                _HANDLES.use(path, now, lambda: Handle(open_file(path), {})) as handle,
            ):
                opened = True
                yield handle
                # It may have been replaced just before it was opened, or while it was read.
                self.file.check()
                return
        except DataError:
            # To HDF5, a linked file that it has no descriptor for is a missing one.
            require_spare_descriptors(path)
            # A file in the newest format is marked while it is written, and then only its writer can read it.
            if opened or (writer := _writer_of(path)) is None:
                raise
        with closing(Handle(writer.reopen())) as handle:
            yield handle


class Borrowed:
    """An object that only the user's own handle can read, as it is in memory, remote or being written."""

    file = None
    base = "."

    def __init__(self, held: Any) -> None:
        self._held, self._name = held, held.file.filename

    def __str__(self) -> str:
        return str(self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        with self.reach():
            flush_writers()
            if (copy := _on_disk(self._held)) is not None:
                return copy.__reduce__()
        raise TypeError(
            f"{self} can be read only through its open h5py object, so it cannot be sent to another process; "
            "save and close it, and use stoker.open"
        )

    def close(self) -> None:
        """The file is the user's to close."""

    @contextmanager
    def reach(self) -> Iterator[Handle]:
        if not self._held.id.valid:
            raise DataError(f"{self} was closed after from_arrays; keep it open while it is read, or use stoker.open")
        yield Handle(self._held.id)


Holder: TypeAlias = OnDisk | Borrowed


def holder_of(held: Any) -> Holder:
    """A file that is only being read is opened again by its path, so that it can be pickled and read in place."""
    if not held.id.valid:
        raise ValueError("the h5py object belongs to a closed file; keep the file open, or use stoker.open")
    if held.file.id.get_intent() == h5py.h5f.ACC_RDONLY and (copy := _on_disk(held)) is not None:
        return copy
    return Borrowed(held)


def _on_disk(held: Any) -> OnDisk | None:
    path, name = os.path.abspath(held.file.filename), h5py.h5i.get_name(held.id)
    if name is None or not _holds(held.file.id, path):
        return None
    forget_handles()
    copy = OnDisk(file_at(path), decoded(name))
    # The name that an object was opened by need not lead to it from its own file.
    with suppress(*FAILURES), copy.reach() as (root, _), closing(h5py.h5o.open(root, name)) as found:
        if identity(found) == identity(held.id):
            return copy
    return None


def files_at(paths: Iterable[str]) -> list[File]:
    """Return files that may not change, but for those that h5py is writing, as it does again when it closes them."""
    writers = _writers()
    return [File.at(path) if any(_holds(one, path) for one in writers) else File.opened(path) for path in paths]


def file_at(path: str) -> File:
    return files_at([path])[0]


def inside(holder: Holder, path: str) -> bytes:
    """Return what to open, from the identifier that the holder gives. An empty path is the base itself."""
    return encoded(f"{holder.base.rstrip('/')}/{path}" if path else holder.base)


def file_name(item: Any) -> str:
    """Return the file that an object is in, which an external link may have led to."""
    return os.path.abspath(os.fsdecode(h5py.h5f.get_name(item)))


def identity(item: Any) -> tuple[str, object]:
    return os.path.realpath(file_name(item)), h5py.h5g.get_objinfo(item).objno


def forget_handles() -> None:
    """HDF5 shares what it has cached among the handles of an inode, even if the file has since been rewritten."""
    _HANDLES.close()


def flush_writers() -> None:
    """Stoker's handles see only what is on disk. Any of the files may be behind a link, so all are flushed."""
    for writer in _writers():
        h5py.h5f.flush(writer)


def _writers() -> list[Any]:
    h5f, found = h5py.h5f, {}
    with h5py._objects.phil:
        for item in h5f.get_obj_ids(types=h5f.OBJ_FILE | h5f.OBJ_GROUP | h5f.OBJ_DATASET):
            file = h5py.h5i.get_file_id(item)
            if file.get_intent() & h5f.ACC_RDWR and _is_plain(file):
                found[file.get_vfd_handle()] = file
    return list(found.values())


def _writer_of(path: str) -> Any:
    return next((writer for writer in _writers() if _holds(writer, path)), None)


def _is_plain(file: Any) -> bool:
    return bool(file.get_access_plist().get_driver() == h5py.h5fd.SEC2)


def _holds(file: Any, path: str) -> bool:
    return _is_plain(file) and os.path.exists(path) and os.path.samestat(os.fstat(file.get_vfd_handle()), os.stat(path))


def open_file(path: str) -> Any:
    """Open a file for reading, with no lock."""
    access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    # HDF5 refuses to open a file twice with one driver unless the mode and the locking agree, so with the usual
    # driver this handle and the user's would shut each other out. With no flags the log driver logs nothing and
    # reads as the usual one does. Linked files inherit it.
    access.set_fapl_log(b"", 0, 0)
    if is_url(path):
        from stoker.storage.remote.streams import BlockingStream

        access.set_fileobj_driver(h5py.h5fd.fileobj_driver, BlockingStream(File.at(path)))
        # HDF5 would close the file at exit, and call into an interpreter that has gone.
        atexit.unregister(forget_handles)
        atexit.register(forget_handles)
    access.set_file_locking(False, True)
    access.set_cache(0, CHUNK_CACHE_SLOTS, CHUNK_CACHE_BYTES, 0.75)
    cache = access.get_mdc_config()
    cache.max_size = max(cache.initial_size, _METADATA_CACHE_BYTES)
    access.set_mdc_config(cache)
    try:
        return h5py.h5f.open(os.fsencode(path), h5py.h5f.ACC_RDONLY, fapl=access)
    except FAILURES as error:
        if lacks_descriptors(error):
            raise too_many_open_files(path) from None
        if getattr(error, "errno", None) in _NOT_THE_DATA:
            raise OSError(error.args[0], os.strerror(error.args[0]), path) from None
        raise DataError(f"{path} cannot be opened as HDF5 ({error}); {_advice(path, str(error))}") from None


def _advice(path: str, problem: str) -> str:
    if "open for write" in problem:
        return "close it in the program that writes it, or if that has died, run h5clear -s on it"
    head = File.at(path).read(0, 10)
    for start, advice in _LOOKALIKES.items():
        if head.startswith(start):
            return advice
    return "if it is cut short or damaged, copy or write it again"
