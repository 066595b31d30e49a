"""Finding the arrays under a group."""

from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

from stoker.sources.containers import Member, labels_of
from stoker.sources.dimensions import Labels, grid_of
from stoker.sources.groups import choose_tables
from stoker.sources.hdf5 import netcdf
from stoker.sources.hdf5.access import Holder, identity, inside
from stoker.sources.hdf5.library import FAILURES, decoded, h5py
from stoker.sources.hdf5.values import holds_references

# Where MATLAB keeps the contents of cells and objects.
_MATLAB_GROUPS = ("#refs#", "#subsystem#")
MATLAB_OBJECT = "is a MATLAB object, which only MATLAB can read, so save it as a numeric, logical or char array"
_SAMPLES_ADVICE = "pass rows_in={!r} for a row from each {}, or "


class Table(NamedTuple):
    """`arrays` is what `choose_members` gives, by stored path. `omitted` are as long, and are no columns."""

    arrays: dict[str, dict[str, str | None]]
    omitted: Sequence[str]
    # The axis of each array that is its rows, where `dim` has chosen that.
    axes: Mapping[str, int]
    # The coordinates of the other axes, in which files must agree unless the user has named the columns.
    grid: Sequence[str]
    # What all the arrays say of their axes, by stored path, if that alone has decided which dimension is the rows.
    labels: Mapping[str, Labels]


def choose(
    holder: Holder, root: Any, columns: Sequence[str] | None, split: str | None, decode_cf: bool | None, dim: str | None
) -> list[Table]:
    """Return a table for each split. Columns that are named are looked up, so the rest of the file is not touched."""
    contents = Contents(holder, root, decode_cf is not False, columns is None or dim is not None)
    named = [contents.look_up(name.lstrip("/")) for name in columns or () if split is None]
    if not named or not all(named):
        contents.walk()
    tables = choose_tables(str(holder), contents.members, columns, split, _SAMPLES_ADVICE, dim)
    labels, paths, found = labels_of(contents.members), contents.paths, []
    for table in tables:
        axes = {paths[name]: labels[name].dimensions.index(dim) for name in table} if dim is not None else {}
        by_labels = columns is None and table.keys() <= labels.keys()
        grid = grid_of(labels, table) if by_labels else []
        deciding = {paths[name]: one for name, one in labels.items()} if by_labels and dim is None else {}
        omitted = contents.left_beside(table) if columns is None and split is None and dim is None else []
        arrays = {paths[name]: fields for name, fields in table.items()}
        found.append(Table(arrays, omitted, axes, [paths[name] for name in grid], deciding))
    return found


def is_matlab_object(item: Any) -> bool:
    """Return whether an array is MATLAB's handle to a string, a categorical, a date, a table or another object."""
    return bool(h5py.h5a.exists(item, b"MATLAB_object_decode"))


class Contents:
    """The arrays that have been found, under the names that users know them by."""

    def __init__(self, holder: Holder, root: Any, joins_characters: bool, labelled: bool = False) -> None:
        self._labelled = labelled
        self._holder, self._root, self._joins_characters = holder, root, joins_characters
        self.members: dict[str, Member] = {}
        # Where each is stored.
        self.paths: dict[str, str] = {}
        # The lengths of the arrays that are NetCDF's bare dimensions and single strings.
        self.omitted: dict[str, int] = {}
        self._seen: set[object] = set()
        self._waiting: deque[tuple[str, int]] = deque([("", h5py.h5l.TYPE_HARD)])

    def look_up(self, column: str) -> bool:
        """Find the array that a column is, or is a field of."""
        name = column
        while name:
            for path in (name, netcdf.hidden_path(name)):
                with suppress(*FAILURES), closing(h5py.h5d.open(self._root, inside(self._holder, path))) as dataset:
                    if not netcdf.is_bare_dimension(dataset):
                        self._add(name, path, self._member(path, dataset))
                        return name == column or column[len(name) + 1 :] in self.members[name].fields
            name = name.rpartition("/")[0]
        return False

    def walk(self) -> None:
        """Enter each group once: by its own path if it has one, and otherwise by the first link to it."""
        while self._waiting:
            self._visit(*self._waiting.popleft())
        self.members = dict(sorted(self.members.items(), key=lambda item: self.paths[item[0]].split("/")))

    def left_beside(self, chosen: Collection[str]) -> list[str]:
        """Return the arrays that are no columns, if all are as long as the chosen. Release 0.2.0 read those too."""
        others = {self.paths[name]: one.rows for name, one in self.members.items() if name not in chosen and one.rows}
        lengths = self.omitted | others
        return list(lengths) if set(lengths.values()) == {self.members[min(chosen)].rows} else []

    def _add(self, name: str, path: str, member: Member) -> None:
        self.members[name], self.paths[name] = member, path

    def _visit(self, path: str, link: int) -> None:
        try:
            item = h5py.h5o.open(self._root, inside(self._holder, path))
        except FAILURES:
            if link == h5py.h5l.TYPE_HARD:
                raise
            if link != h5py.h5l.TYPE_SOFT:
                self._add(path, path, Member(None, problem="is a link to another file, which cannot be followed"))
            return
        with closing(item):
            if isinstance(item, h5py.h5d.DatasetID):
                if netcdf.is_bare_dimension(item):
                    self.omitted[path] = item.shape[0]
                else:
                    self._add(netcdf.shown_path(path), path, self._member(path, item))
            elif isinstance(item, h5py.h5g.GroupID) and is_matlab_object(item):
                self._add(path, path, Member(None, problem=MATLAB_OBJECT))
            elif isinstance(item, h5py.h5g.GroupID) and h5py.h5a.exists(item, b"MATLAB_sparse"):
                self._add(
                    path, path, Member(None, problem="is a sparse MATLAB matrix, which must be saved with full()")
                )
            elif isinstance(item, h5py.h5g.GroupID) and (group := identity(item)) not in self._seen:
                self._seen.add(group)
                self._enter(path, item)

    def _enter(self, path: str, group: Any) -> None:
        links: list[tuple[bytes, int]] = []
        group.links.iterate(lambda name, info: links.append((name, info.type)), info=True)
        entries = [(f"{path}/{decoded(name)}".lstrip("/"), link) for name, link in links]
        entries = [entry for entry in entries if entry[0] not in _MATLAB_GROUPS]
        self._waiting.extendleft(entry for entry in reversed(entries) if entry[1] == h5py.h5l.TYPE_HARD)
        self._waiting.extend(entry for entry in entries if entry[1] != h5py.h5l.TYPE_HARD)

    def _member(self, path: str, dataset: Any) -> Member:
        try:
            dtype = dataset.dtype
        except FAILURES:
            return Member(None, problem="has a type with no NumPy equivalent")
        if is_matlab_object(dataset):
            return Member(None, problem=MATLAB_OBJECT)
        labels = netcdf.labels_of(dataset) if self._labelled and dataset.shape is not None else None
        if dataset.shape == ():  # it may name its bounds
            return Member(None, dtype.names or (), labels=labels)
        # MATLAB stores the shape of an empty array in place of its values.
        if not dataset.shape or h5py.h5a.exists(dataset, b"MATLAB_empty"):
            return Member(None, dtype.names or ())
        if self._joins_characters and netcdf.is_one_string(dataset):
            self.omitted[path] = dataset.shape[0]
            return Member(None)
        problem = "holds references" if holds_references(dtype) else ""
        return Member(dataset.shape[0], dtype.names or (), problem, len(dataset.shape), labels)
