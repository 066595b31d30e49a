"""What the readers of named arrays share."""

from collections.abc import Collection, Iterable, Mapping

from stoker.arguments import column_names
from stoker.errors import DataError
from stoker.messages import listing


def checked_keys(keys: str | Iterable[str] | None) -> tuple[str, ...] | None:
    if (names := None if keys is None else column_names("keys", keys)) == ():
        raise ValueError("keys is empty; name at least one array, or leave it out to read all")
    return names


def chosen(filename: str, present: Collection[str], keys: Collection[str] | None) -> Collection[str]:
    if missing := [key for key in keys or () if key not in present]:
        raise DataError(f"{filename} has no array {missing[0]!r}; choose keys= among {listing(map(repr, present), 20)}")
    return present if keys is None else keys


def common_length(filename: str, shapes: Mapping[str, tuple[int, ...]], axis: int) -> int:
    lengths = {name: shape[axis] if -len(shape) <= axis < len(shape) else None for name, shape in shapes.items()}
    distinct = set(lengths.values())
    if len(distinct) != 1 or (length := distinct.pop()) is None:
        found = listing(f"{name} is {shape}" for name, shape in shapes.items()) or "it has none"
        raise DataError(f"the arrays of {filename} must be equally long on axis {axis}, and {found}; choose with keys=")
    return length
