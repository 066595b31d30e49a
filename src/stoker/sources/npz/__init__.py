"""NumPy's zip archives of arrays."""

import io
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from stoker.errors import DataError
from stoker.messages import listing
from stoker.sources import npy
from stoker.sources.arrays import Arrays
from stoker.sources.containers import Member
from stoker.sources.flat import FlatArrays
from stoker.sources.groups import choose_tables
from stoker.sources.npz.packed import Located, Packed, rows_in_block
from stoker.sources.opened import Opened
from stoker.sources.series import Chosen, Fields, may_be_chosen, open_runs
from stoker.sources.zarr import open_zarr
from stoker.sources.zarr.stores import zipped_root
from stoker.sources.zips import Cursor, Damage, Entry, list_entries
from stoker.storage.files import Extent, File, expecting

# Stored arrays are never read through in order, so they are verified when opened, if that is quick.
_MOST_VERIFIED_BYTES = 64 << 20


def open_npz(
    paths: Sequence[str], columns: Sequence[str] | None, *, split: str | None = None, allow_pickle: bool = False
) -> Opened:
    files: list[Chosen[Located]] = []
    for path in paths:
        entries = list_entries(File.opened(path))
        if not files and zipped_root(entries) is not None:
            return open_zarr(paths, columns, split=split, allow_pickle=allow_pickle)
        files += _choose(path, entries, columns, split, allow_pickle)
    # A writer that had no rows to save often saves the wrong dtype and shape.
    files = [file for file in files if any(one.array.shape[0] for one in file.arrays.values())] or files[:1]
    stored = [one for file in files for one in file.arrays.values() if one.entry.is_stored]
    if sum(one.entry.size for one in stored) <= _MOST_VERIFIED_BYTES:
        with expecting(Extent.between(one.entry.file, one.start, one.start + one.entry.size) for one in stored):
            for one in stored:
                with _reading(one.entry):
                    Cursor(one.entry, one.start).advance(one.entry.size)
    return open_runs(files, _likeness, _open_run)


def _choose(
    path: str, entries: Mapping[str, Entry], columns: Sequence[str] | None, split: str | None, allow_pickle: bool
) -> list[Chosen[Located]]:
    named = {name.removesuffix(".npy"): entry for name, entry in entries.items() if _is_array(entry)}
    if entries and not named:
        raise DataError(
            f"{path} is a zip archive but no NPZ file or Zarr store: it holds {listing(entries, 4)}; "
            "unpack it, and open what it holds"
        )
    arrays = {name: _locate(entry) for name, entry in named.items() if split or may_be_chosen(name, columns)}
    members = dict.fromkeys(named, Member(0))
    for name, one in arrays.items():
        shape = one.array.shape
        members[name] = Member(shape[0] if shape else None, one.array.dtype.names or (), axes=len(shape))
    tables = choose_tables(path, members, columns, split)
    for name in (name for fields in tables for name in fields):
        entry, _, array = arrays[name]
        if array.dtype.hasobject and not allow_pickle:
            raise DataError(f"{npy.pickle_refusal(_where(entry))}, or leave it out with columns=[...]")
        npy.require_whole(array, _where(entry), entry.size)
    return [Chosen(path, {name: arrays[name] for name in fields}, fields) for fields in tables]


def _is_array(entry: Entry) -> bool:
    if entry.name.startswith("__MACOSX/"):
        return False
    if extension := os.path.splitext(entry.name)[1]:
        return extension == ".npy"
    with _reading(entry):
        return Cursor(entry, entry.start()).read(len(npy.MAGIC)) == npy.MAGIC


def _locate(entry: Entry) -> Located:
    start = entry.start()

    def read(offset: int, count: int) -> bytes:
        head = Cursor(entry, start).read(offset + count)
        if not head.startswith(npy.MAGIC):
            raise Damage("it has no NPY header")
        return head[offset:]

    with _reading(entry):
        return Located(entry, start, npy.parse_header(entry.file, _where(entry), read, entry.size))


def _where(entry: Entry) -> str:
    return f"{entry.name.removesuffix('.npy')!r} in {entry.file.path}"


@contextmanager
def _reading(entry: Entry) -> Iterator[None]:
    try:
        yield
    except Damage as error:
        raise DataError(f"{_where(entry)} is damaged ({error}); copy or write the file again") from error


def _likeness(one: Located) -> Hashable:
    if one.array.dtype.hasobject or (one.entry.is_stored and one.stretches > 1):
        return object()
    return one.array.dtype, one.array.shape[1:], one.entry.is_stored, one.entry.is_deflated, one.stretches


def _open_run(arrays: Mapping[str, Sequence[Located]], fields: Mapping[str, Fields]) -> list[Opened]:
    step = rows_in_block([run for run in arrays.values() if run[0].entry.is_deflated])
    sources: list[Opened] = []
    for name, run in arrays.items():
        if run[0].array.dtype.hasobject:
            sources.append(_unpickle(run[0], fields[name]))
        elif run[0].entry.is_stored:
            placed = [one.array._replace(offset=one.start + one.array.offset) for one in run]
            sources.append(FlatArrays(placed, "npz", fields[name]))
        else:
            sources.append(Packed(name, run, fields[name], step))
    return sources


def _unpickle(one: Located, fields: Fields) -> Arrays:
    with _reading(one.entry):
        content = Cursor(one.entry, one.start).read(one.entry.size)
        array = npy.retried(lambda: np.load(io.BytesIO(content), allow_pickle=True))
    return Arrays({name: array if field is None else array[field] for name, field in fields.items()})
