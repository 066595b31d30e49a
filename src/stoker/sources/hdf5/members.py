"""Finding the arrays under a group."""

from collections import deque
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

from stoker.messages import listing, warn
from stoker.sources.containers import Member, choose_members
from stoker.sources.hdf5.access import Holder, identity, inside
from stoker.sources.hdf5.library import FAILURES, decoded, h5py
from stoker.sources.hdf5.values import holds_references

# Where MATLAB keeps the contents of cells and objects.
_MATLAB_GROUPS = ("#refs#", "#subsystem#")


def choose(holder: Holder, root: Any, columns: Sequence[str] | None) -> dict[str, dict[str, str | None]]:
    """As `choose_members`. Columns that are named are looked up, so the rest of the file is not touched."""
    if columns is not None:
        named = [_look_up(holder, root, name.lstrip("/")) for name in columns]
        members = dict(filter(None, named))
        return choose_members(str(holder), members if all(named) else _Walk(holder, root).members | members, columns)
    walk = _Walk(holder, root)
    if walk.left_out:
        warn(f"{holder} is read without {listing(walk.left_out)}; choose with columns=[...] to say that this is meant")
    return choose_members(str(holder), walk.members, None)


def member_of(dataset: Any) -> Member:
    # MATLAB stores the shape of an empty array in place of its values.
    empty = not dataset.shape or h5py.h5a.exists(dataset, b"MATLAB_empty")
    return Member(None if empty else dataset.shape[0], dataset.dtype.names or ())


def _look_up(holder: Holder, root: Any, name: str) -> tuple[str, Member] | None:
    """The array that a column is, or is a field of."""
    path = name
    while path:
        with suppress(*FAILURES), closing(h5py.h5d.open(root, inside(holder, path))) as dataset:
            member = member_of(dataset)
            return (path, member) if path == name or name[len(path) + 1 :] in member.fields else None
        path = path.rpartition("/")[0]
    return None


class _Walk:
    """Enters each group once: by its own path if it has one, and otherwise by the first link to it."""

    def __init__(self, holder: Holder, root: Any) -> None:
        self._holder, self._root = holder, root
        self.members: dict[str, Member] = {}
        self.left_out: list[str] = []
        self._seen: set[object] = set()
        self._waiting: deque[tuple[str, int]] = deque([("", h5py.h5l.TYPE_HARD)])
        while self._waiting:
            self._visit(*self._waiting.popleft())
        self.members = dict(sorted(self.members.items(), key=lambda item: item[0].split("/")))

    def _visit(self, path: str, link: int) -> None:
        try:
            item = h5py.h5o.open(self._root, inside(self._holder, path))
        except FAILURES:
            if link == h5py.h5l.TYPE_HARD:
                raise
            if link != h5py.h5l.TYPE_SOFT:
                self.left_out.append(f"{path!r} (a link to another file, which cannot be followed)")
            return
        with closing(item):
            if isinstance(item, h5py.h5d.DatasetID):
                self._add(path, item)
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

    def _add(self, path: str, dataset: Any) -> None:
        try:
            dtype = dataset.dtype
        except FAILURES:
            self.left_out.append(f"{path!r} (its type has no NumPy equivalent)")
            return
        member = member_of(dataset)
        if member.rows is not None and holds_references(dtype):
            odd = [field for field in member.fields if holds_references(dtype[field])]
            self.left_out += [f"{name!r} (references)" for name in [f"{path}/{field}" for field in odd] or [path]]
            member = Member(member.rows, tuple(field for field in member.fields if field not in odd))
            if not member.fields:
                return
        self.members[path] = member
