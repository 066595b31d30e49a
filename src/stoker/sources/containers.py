"""Choosing among the named arrays of an HDF5 file, a Zarr group or an NPZ archive."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stoker.arguments import require_columns
from stoker.errors import DataError
from stoker.messages import listing
from stoker.sources.dimensions import Labels, axes_along, require_along


class Member(NamedTuple):
    """`rows` is None for an array with no axis. `fields` are those of a compound dtype."""

    rows: int | None
    fields: tuple[str, ...] = ()
    # Why it cannot be read whole, as the end of a sentence. If it has rows, some of its fields may still be read.
    problem: str = ""
    axes: int = 1
    labels: Labels | None = None


def members_along(
    where: str, members: Mapping[str, Member], columns: Sequence[str] | None, dim: str | None
) -> Mapping[str, Member]:
    """Return the arrays that run along `dim`, with its length as their rows.

    If neither `dim` nor `columns` is given and all the arrays name their dimensions, it is the records' dimension.
    """
    labelled = labels_of(members)
    unlabelled = any(member.rows is not None and member.labels is None for member in members.values())
    if dim is None and (columns is not None or unlabelled or not any(one.shape for one in labelled.values())):
        return members
    for name in columns or ():
        if dim is not None and (member := members.get(name.lstrip("/"))):
            require_along(where, name, member.labels, dim)
    if columns is not None and not any(dim in labels.dimensions for labels in labelled.values()):
        return members  # No column is there, as the choice among these will say.
    axes = axes_along(where, labelled, dim)
    return {name: members[name]._replace(rows=labelled[name].shape[axis]) for name, axis in axes.items()}


def labels_of(members: Mapping[str, Member]) -> dict[str, Labels]:
    return {name: member.labels for name, member in members.items() if member.labels is not None}


def choose_members(
    where: str, members: Mapping[str, Member], columns: Sequence[str] | None
) -> dict[str, dict[str, str | None]]:
    """Return the columns of each array to read, each with its field, or with None for the whole array.

    A column is an array's path, or that of a compound array and then `/field`. By default they are all the
    arrays that have rows, with compound ones as their fields.
    """
    offered: dict[str, tuple[str, str | None]] = {}
    for path, member in members.items():
        offered |= {path: (path, None)} | {f"{path}/{field}": (path, field) for field in member.fields}
    if columns is None:
        if problems := [f"{path!r} {member.problem}" for path, member in members.items() if member.problem]:
            raise DataError(f"in {where}, {'; '.join(problems[:8])}; choose the arrays to read with columns=[...]")
        columns = [
            name
            for name, (path, field) in offered.items()
            if members[path].rows is not None and (field is not None or not members[path].fields)
        ]
        if not columns:
            raise DataError(f"{where} holds no array with rows; check that it is the right file")
    chosen: dict[str, dict[str, str | None]] = {}
    for name in columns:
        require_columns([name if name in offered else name.lstrip("/")], offered, where)
        path, field = offered.get(name) or offered[name.lstrip("/")]
        if members[path].rows is None:
            problem = members[path].problem or "is a single value and has no rows"
            raise DataError(f"{name!r} in {where} {problem}; leave it out of columns")
        chosen.setdefault(path, {})[name] = field
    if len({members[path].rows for path in chosen}) > 1:
        found = listing((f"{path} has {members[path].rows} rows" for path in chosen), 30)
        raise DataError(f"the arrays of {where} differ in length: {found}; choose some with columns=[...]")
    return chosen
