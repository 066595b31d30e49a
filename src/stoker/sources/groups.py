"""Groups of an HDF5 file or a Zarr store that are not columns: splits, and samples."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from stoker.errors import DataError
from stoker.messages import listing
from stoker.sources.containers import Member, choose_members, members_along
from stoker.sources.finding.split_names import SYNONYMS, WORD

_NUMBER = re.compile(r"[-_. ]?\d+")
# More arrays than this, with several axes and names that differ only in a number, are rarely columns.
_MOST_NUMBERED_COLUMNS = 16


def choose_tables(
    where: str,
    members: Mapping[str, Member],
    columns: Sequence[str] | None,
    split: str | None,
    advice: str = "",
    dim: str | None = None,
) -> list[dict[str, dict[str, str | None]]]:
    """Return what `choose_members` does, for each split that is asked for.

    `advice` says how to read samples as rows. Its two `{}` take the group that holds them, and "group" or "array".
    """
    tables = []
    for paths in choose_splits(where, members, split, columns is None):
        within = members_along(where, {name: members[path] for name, path in paths.items()}, columns, dim)
        # Variables that share a named dimension are columns, whatever they are called.
        if columns is None and not all(member.labels and "/" not in name for name, member in within.items()):
            refuse_samples(where, within, advice + "name the arrays that are columns with columns=[...]")
        tables.append({paths[name]: fields for name, fields in choose_members(where, within, columns).items()})
    return tables


def choose_splits(where: str, members: Mapping[str, Member], split: str | None, whole: bool) -> list[dict[str, str]]:
    """Return the paths of the arrays of each chosen split, under their names within it.

    `whole` says that the user has chosen no arrays, so that several splits would be read together.
    """
    everything = [{path: path for path in members}]
    if split is None:
        if whole and (found := splits_among(members)):
            raise DataError(
                f"{where} holds the splits {listing(map(repr, found))}; choose one with split={found[0]!r}, join them "
                'with split="all", or name arrays with columns=[...]'
            )
        return everything
    splits = _by_split(members)
    if split == "all":
        return list(splits.values()) or everything
    alike = [name for words in SYNONYMS if split.lower() in words for name in words if name in splits]
    if split.lower() not in splits and len(alike) != 1:
        has = f"its splits are {listing(map(repr, splits))}" if splits else "it has none, so leave split out"
        raise ValueError(f"{where} has no split {split!r}; {has}")
    return [splits.get(split.lower()) or splits[alike[0]]]


def _by_split(members: Mapping[str, Member]) -> dict[str, dict[str, str]]:
    """Within its split, `train/x` and `x_train` are both called `x`."""
    splits: dict[str, dict[str, str]] = {word: {} for words in SYNONYMS for word in words}
    for path in members:
        parts = path.split("/")
        for at, part in enumerate(parts):
            if found := WORD.search(part):
                before, after = part[: found.start()], part[found.end() :]
                parts[at] = before + after.lstrip("-._ ") if after else before.rstrip("-._ ")
                paths, name = splits[found[0].lower()], "/".join(filter(None, parts)) or "data"
                paths[path if name in paths else name] = path
                break
    return {name: paths for name, paths in splits.items() if paths}


def splits_among(members: Mapping[str, Member]) -> list[str]:
    """Return the splits, if there are several. `train_mask` and `test_mask` may be just columns of a table."""
    members = {path: member for path, member in members.items() if member.rows is not None or "/" in path}
    splits = _by_split(members)
    grouped = [name for name, paths in splits.items() if any(map(_is_in_split_group, paths.values()))]
    repeated = any(count > 1 for count in Counter(name for paths in splits.values() for name in paths).values())
    is_table = sum(map(len, splits.values())) < len(members) and len({one.rows for one in members.values()}) == 1
    return list(splits) if len(grouped) > 1 or (repeated and not is_table) else []


def _is_in_split_group(path: str) -> bool:
    return any(map(WORD.search, path.split("/")[:-1]))


def without_numbers(name: str) -> str:
    """Return what names such as `scan_0` and `scan_1` have in common."""
    return _NUMBER.sub("", name)


def refuse_samples(where: str, members: Mapping[str, Member], advice: str) -> None:
    """Raise if groups or arrays that lie side by side may each be a sample, and not columns."""
    paths = [path for path, member in members.items() if member.rows is not None] or list(members)
    arrays, groups = _numbered_arrays({path: members[path] for path in paths}), _numbered_groups(paths)
    if arrays and not groups:
        found, kind, samples = f"the numbered arrays {listing(map(repr, arrays), 3)}", "array", arrays
    elif like := _like_groups(paths, str):
        array, samples = like
        found, kind = f"the array {array!r} in each of the groups {listing(map(repr, samples), 3)}", "group"
    elif groups:
        found, kind, samples = f"the numbered groups {listing(map(repr, groups), 3)}", "group", groups
    elif like := _like_groups(paths, without_numbers):
        array, samples = like
        found, kind = f"a numbered {array!r} in each of the groups {listing(map(repr, samples), 3)}", "group"
    else:
        return
    if kind == "group" and len({members[path].rows for path in paths}) > 1:
        first, second = (
            {without_numbers(path[len(group) :]) for path in paths if path.startswith(f"{group}/")}
            for group in samples[:2]
        )
        if first != second:
            return  # The lengths refuse it, and are more to the point.
    parent, one = samples[0].rpartition("/")[0] or "/", "a group" if kind == "group" else "an array"
    raise DataError(f"{where} has {found}, so {one} may be a sample; {advice.format(parent, kind)}")


def _numbered_arrays(members: Mapping[str, Member]) -> list[str]:
    """Return arrays that are numbered as samples are: `0` and `1`, or many such as `image_0` with several axes."""
    for family in _numbered(members):
        many = len(family) > _MOST_NUMBERED_COLUMNS and members[family[0]].axes > 1
        if many or not without_numbers(family[0].rpartition("/")[2]):
            return family
    return []


def _numbered_groups(paths: Collection[str]) -> list[str]:
    """Return the highest groups whose names differ only in a number."""
    groups = dict.fromkeys(path[: slash.start()] for path in paths for slash in re.finditer("/", path))
    return min(_numbered(groups), key=lambda family: family[0].count("/"), default=[])


def _numbered(paths: Collection[str]) -> list[list[str]]:
    """Return each set of several paths that lie side by side and differ only in a number."""
    families: dict[tuple[str, str], list[str]] = {}
    for path in paths:
        parent, _, name = path.rpartition("/")
        if (stem := without_numbers(name)) != name:
            families.setdefault((parent, stem), []).append(path)
    return [family for family in families.values() if len(family) > 1]


def _like_groups(paths: Collection[str], key: Callable[[str], str]) -> tuple[str, list[str]] | None:
    """Return the highest groups that lie side by side and have an array with the same key, after that key."""
    split = [path.split("/") for path in paths]
    for depth in range(max(map(len, split), default=0) - 1):
        groups: dict[tuple[str, str], dict[str, None]] = {}
        for parts in split:
            if len(parts) > depth + 1:
                place = "/".join(parts[:depth]), key("/".join(parts[depth + 1 :]))
                groups.setdefault(place, {})["/".join(parts[: depth + 1])] = None
        (_, name), most = max(groups.items(), key=lambda item: len(item[1]))
        if len(most) > 1:
            return name, list(most)
    return None
