"""Groups of an HDF5 file or a Zarr store that are not columns: splits, and samples."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from stoker.errors import DataError
from stoker.messages import listing
from stoker.sources.containers import Member, choose_members
from stoker.sources.finding.splits import SYNONYMS, WORD


def choose_tables(
    where: str, members: Mapping[str, Member], columns: Sequence[str] | None, split: str | None, advice: str = ""
) -> list[dict[str, dict[str, str | None]]]:
    """As `choose_members`, for each split that is asked for.

    `advice` says how to read a row from each group, with `{}` for the group that holds them.
    """
    tables = []
    for paths in choose_splits(where, members, split, columns is None):
        within = {name: members[path] for name, path in paths.items()}
        if columns is None:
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


def refuse_samples(where: str, members: Mapping[str, Member], advice: str) -> None:
    """Raise if groups that lie side by side have arrays of the same name, as groups that are samples do."""
    paths = [path for path, member in members.items() if member.rows is not None] or list(members)
    if found := _like_groups(paths):
        parent, name, groups = found
        first, second = ({path[len(one) :] for path in paths if path.startswith(f"{one}/")} for one in groups[:2])
        if first != second and len({members[path].rows for path in paths}) > 1:
            return  # The lengths refuse it, and are more to the point.
        raise DataError(
            f"{where} has the array {name!r} in each of the groups {listing(map(repr, groups), 3)}, so a group may be "
            f"a sample; {advice.format(parent or '/')}"
        )


def _like_groups(paths: Collection[str]) -> tuple[str, str, list[str]] | None:
    """Return the highest group whose groups share an array's name, that name, and those groups."""
    split = [path.split("/") for path in paths]
    for depth in range(max(map(len, split), default=0) - 1):
        groups: dict[tuple[str, str], list[str]] = {}
        for parts in split:
            if len(parts) > depth + 1:
                place = "/".join(parts[:depth]), "/".join(parts[depth + 1 :])
                groups.setdefault(place, []).append("/".join(parts[: depth + 1]))
        (parent, name), most = max(groups.items(), key=lambda item: len(item[1]))
        if len(most) > 1:
            return parent, name, most
    return None
