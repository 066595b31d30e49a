"""Files that have a group or an array for each sample, read as a row for each."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from hashlib import blake2b
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from stoker.arguments import require_columns
from stoker.columns import ragged
from stoker.columns.arrays import Array, Indices, offsets_of
from stoker.columns.schema import OBJECTS, Batch, Column, Field, Schema, common_field, dense_shape, is_ragged
from stoker.errors import DataError
from stoker.messages import listing
from stoker.sources.cf.rules import ATTRIBUTES, RAW_ADVICE
from stoker.sources.column_source import ColumnSource
from stoker.sources.groups import choose_splits, without_numbers
from stoker.sources.hdf5 import netcdf, values
from stoker.sources.hdf5.access import OnDisk, inside
from stoker.sources.hdf5.layout import Layout
from stoker.sources.hdf5.library import FAILURES, extra, h5py
from stoker.sources.hdf5.members import Contents
from stoker.sources.hdf5.opening import examined
from stoker.sources.protocol import Place
from stoker.storage.paths import natural


class _Groups(NamedTuple):
    """The samples of one file: their paths, and for each column the path of every sample's array."""

    holder: OnDisk
    paths: list[str]
    arrays: dict[str, list[str]]


def open_samples(
    holders: Sequence[OnDisk],
    parent: str,
    columns: Sequence[str] | None,
    split: str | None,
    decode_cf: bool | None,
    encoding: str | None,
) -> "Samples":
    """Return the samples that lie in `parent`, in natural order, as rows. Every chosen array's header is read."""
    files, schema, size = list[_Groups](), Schema(), 0
    for holder in holders:
        with examined(holder) as root:
            for groups in _groups_in(holder, root, parent, columns, split):
                if files and groups.arrays.keys() != files[0].arrays.keys():
                    raise DataError(
                        f"the groups of {files[0].holder} have the arrays {listing(files[0].arrays)} and those of "
                        f"{holder} have {listing(groups.arrays)}; choose some with columns=[...]"
                    )
                files.append(groups)
                size += _survey(groups, root, schema, decode_cf)
    return Samples(files, schema, size, encoding)


def _groups_in(
    holder: OnDisk, root: Any, parent: str, columns: Sequence[str] | None, split: str | None
) -> list[_Groups]:
    contents, prefix, found = Contents(holder, root, False), f"{parent.strip('/')}/".lstrip("/"), []
    contents.walk()
    # A path that leads into one split has chosen it.
    below = {name: member for name, member in contents.members.items() if split or name.startswith(prefix)}
    for paths in choose_splits(str(holder), below, split, True):
        groups = _samples_in(holder, {name: path for name, path in paths.items() if name.startswith(prefix)}, parent)
        present = dict.fromkeys(array for arrays in groups.values() for array in arrays)
        require_columns(columns or (), present, holder)
        chosen, order = {}, sorted(groups, key=natural)
        for array in columns or present:
            for group, arrays in groups.items():
                problem = contents.members[arrays[array]].problem if array in arrays else "is missing"
                if problem:
                    path = arrays.get(array, f"{group}/{array}")
                    raise DataError(f"{path!r} in {holder} {problem}; choose others with columns=[...]")
            chosen[array] = [contents.paths[groups[group][array]] for group in order]
        found.append(_Groups(holder, order, chosen))
    return found


def _samples_in(holder: OnDisk, paths: Mapping[str, str], parent: str) -> dict[str, dict[str, str]]:
    """Return the path of each sample's arrays, by column. `paths` has the arrays below `parent`, by their names."""
    start = len(f"{parent.strip('/')}/".lstrip("/"))
    groups: dict[str, dict[str, str]] = {}
    loose: dict[str, str] = {}
    for name, path in paths.items():
        if array := name[start:].partition("/")[2]:
            groups.setdefault(path.rsplit("/", array.count("/") + 1)[0], {})[array] = path
        else:
            loose[name[start:]] = path
    plain = [path for name, path in loose.items() if without_numbers(name) == name]
    if len(loose) > len(groups) and not plain and (not groups or _are_one_series(loose)):
        return {path: {"data": path} for path in loose.values()}
    if not groups:
        odd = f", and {plain[0]!r} is not numbered as a sample is" if 0 < len(plain) < len(loose) else ""
        raise DataError(f"{holder} has no groups of arrays in {parent!r}{odd}; give rows_in the group that holds them")
    _drop_numbers(list(groups.values()))
    return groups


def _are_one_series(names: Collection[str]) -> bool:
    """Return whether the names differ only in their numbers."""
    return len(set(map(without_numbers, names))) == 1


def _drop_numbers(groups: Sequence[dict[str, str]]) -> None:
    """Rename arrays such as `scan_0` and `scan_1` to `scan`, where each group has one and their numbers differ."""
    if all(arrays.keys() == groups[0].keys() for arrays in groups):
        return
    alike: dict[str, list[tuple[int, str]]] = {}
    for at, arrays in enumerate(groups):
        for name in arrays:
            alike.setdefault(without_numbers(name), []).append((at, name))
    for stem, found in alike.items():
        column, once_each = stem or "data", [at for at, _ in found] == list(range(len(groups)))
        if once_each and len({name for _, name in found}) > 1 and (stem or column not in alike):
            for at, name in found:
                groups[at][column] = groups[at].pop(name)


def _survey(groups: _Groups, root: Any, schema: Schema, decode_cf: bool | None) -> int:
    """Widen `schema` until it holds these samples, and return their size."""
    size = 0
    for name, paths in groups.arrays.items():
        for path in paths:
            label = f"{path!r} in {groups.holder}"
            with closing(h5py.h5d.open(root, inside(groups.holder, path))) as dataset:
                _require_plain(dataset, groups.holder, label, decode_cf)
                field = values.field_for(dataset.dtype, dataset.shape)
                size += int(np.prod(dataset.shape)) * dataset.dtype.itemsize
            known = schema.setdefault(name, field)
            if known.dtype != field.dtype and known != OBJECTS and not known.dtype.kind == field.dtype.kind == "S":
                raise DataError(
                    f"{label} is {field}, and {name!r} is {known} in the groups before it; choose others with "
                    "columns=[...]"
                )
            # Arrays that differ on more than their first axis are given as a list.
            schema[name] = common_field(known, field) or OBJECTS
    return size


def _require_plain(dataset: Any, holder: OnDisk, label: str, decode_cf: bool | None) -> None:
    if dataset.shape is None or h5py.h5a.exists(dataset, b"MATLAB_empty") or values.holds_references(dataset.dtype):
        raise DataError(f"{label} holds no values; choose others with columns=[...]")
    options = dataset.get_create_plist()
    elsewhere = options.get_layout() == h5py.h5d.VIRTUAL or options.get_external_count()
    if elsewhere or os.fsdecode(h5py.h5f.get_name(dataset)) != holder.file.path:
        raise DataError(f"{label} keeps its values in another file, which rows_in does not follow; open that file")
    if decode_cf is not False and dataset.shape:
        attributes = netcdf.attributes_of(dataset, ATTRIBUTES)
        if attributes and netcdf.decoding_of(dataset, Layout.of(dataset), attributes, label, True):
            raise DataError(
                f"{label} has attributes that change its values, which rows_in does not apply; {RAW_ADVICE}"
            )


class Samples(ColumnSource):
    format = "hdf5"

    def __init__(self, files: Sequence[_Groups], schema: Schema, size: int, encoding: str | None) -> None:
        self._groups, self.schema, self._size, self._encoding = files, schema, size, encoding
        self.files = [groups.holder.file for groups in files]
        self._starts = offsets_of(np.array([len(groups.paths) for groups in files]))

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def file_starts(self) -> Indices:
        return self._starts

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        items: dict[str, list[Any]] = {name: [None] * len(rows) for name in columns}
        # A new process has not loaded the plugins of HDF5's filters yet.
        extra("hdf5plugin")
        owners = self._starts.searchsorted(rows, "right") - 1
        for owner, places in groupby(np.argsort(rows).tolist(), owners.item):
            groups = self._groups[owner]
            with groups.holder.reach() as (root, _):
                for at in places:
                    sample = rows[at] - self._starts[owner]
                    for name in columns:
                        items[name][at] = self._read_one(groups.holder, root, groups.arrays[name][sample], name)
        return {name: _column(name, items[name], self.schema[name], place) for name in columns}

    def _read_one(self, holder: OnDisk, root: Any, path: str, name: str) -> Any:
        label, wanted = f"{path!r} in {holder}", self.schema[name]
        try:
            with closing(h5py.h5d.open(root, inside(holder, path))) as dataset:
                dtype, field = dataset.dtype, values.field_for(dataset.dtype, dataset.shape)
                stored = np.zeros((1, *dataset.shape), dtype)
                dataset.read(h5py.h5s.ALL, h5py.h5s.ALL, stored, h5py.h5t.py_create(dtype))
        except FAILURES as error:
            raise DataError(f"{label} cannot be read ({error}); copy or write the file again") from error
        if wanted != OBJECTS and common_field(wanted, field) != wanted:
            raise DataError(f"{label} has changed; open it again")
        if dense_shape(field) is None:
            return values.to_column(stored, dtype, field, self._encoding, label)[0]
        return stored.astype(field.dtype, copy=False)[0]

    @property
    def fingerprint(self) -> str:
        names = ascii([groups.paths for groups in self._groups]).encode()
        return f"{super().fingerprint} {blake2b(names, digest_size=8).hexdigest()}"

    def estimate_row_bytes(self, columns: Sequence[str]) -> int:
        return max(self._size // len(self), 1)

    def locate_row(self, row: int) -> str:
        owner = int(self._starts.searchsorted(row, "right")) - 1
        groups, sample = self._groups[owner], row - self._starts[owner]
        kind = "array" if groups.arrays.get("data") == groups.paths else "group"
        return f"the {kind} {groups.paths[sample]!r} of {groups.holder}"

    def content_version(self, columns: Sequence[str]) -> str | None:
        return self.files_version(self._encoding)

    def close(self) -> None:
        for groups in self._groups:
            groups.holder.close()


def _column(name: str, items: list[Array], field: Field, place: Place) -> Column:
    if field == OBJECTS:
        return items
    shape = [axis for axis in field.shape if axis is not None]
    if is_ragged(field):
        lengths = np.fromiter(map(len, items), np.int64, len(items))
        nothing = np.empty((0, *shape), field.dtype)
        return ragged.unchecked(np.concatenate([nothing, *items]), offsets_of(lengths))
    out = place(name, (len(items), *shape), field.dtype)
    for at, item in enumerate(items):
        out[at] = item
    return out
