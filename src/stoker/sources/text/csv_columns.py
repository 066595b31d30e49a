"""The columns of some delimited files, which are matched by name as DuckDB's `union_by_name` matches them."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from stoker.errors import DataError
from stoker.sources.arrow.unify import spellings
from stoker.sources.text.index import Index


def respelled(indexes: Sequence[Index], asked: Collection[str]) -> list[Index]:
    """Return the indexes with one spelling for names that differ only in case: the user's, or else the first."""
    written = {name for index in indexes for name in index.facts["names"]}
    known, result = dict.fromkeys(name for name in asked if name in written), []
    for index in indexes:
        names = spellings(index.facts["names"], known)
        if len(index.counts):
            known |= dict.fromkeys(names.values())
        if any(old != new for old, new in names.items()):
            index = replace(
                index,
                facts=index.facts | {"names": list(names.values())},
                kinds={names[name]: kinds for name, kinds in index.kinds.items()},
                sizes={names[name]: sizes for name, sizes in index.sizes.items()},
            )
        result.append(index)
    return result


def stored_columns(indexes: Sequence[Index], asked: Sequence[str] | None) -> dict[str, bool]:
    """Return the columns of all files, and whether each is read by default.

    Files with no rows have no say, unless all are so. A column with neither a name nor a value is only a delimiter
    too many.
    """
    filled = [index for index in indexes if len(index.counts)] or [i for i in indexes if i.facts["names"]][:1]
    if not filled:
        raise DataError(
            f"{indexes[0].plain.file.path} is empty, and so has no columns; check that it is the right file"
        )
    used = {name for index in filled for name, kinds in index.kinds.items() if kinds.keys() - {"rough"}}
    usual: list[set[str]] = []
    columns: dict[str, bool] = {}
    for index in filled:
        names = index.facts["names"]
        usual.append(set(names) - (set(index.facts["unnamed"]) - used) or set(names))
        columns |= {name: columns.get(name, False) or name in usual[-1] for name in names}
    wanted = [name for name in asked or columns if columns.get(name) or (asked and name in columns)]
    if not all(set(index.facts["names"]).issuperset(wanted) for index in filled):
        for index, names in zip(filled[1:], usual[1:], strict=True):
            _require_related(filled[0], usual[0], index, names)
    for index in indexes if len(filled[0].counts) else ():
        if not len(index.counts) and (written := _written(index)) and columns.keys().isdisjoint(written):
            raise DataError(
                f"{index.plain.file.path} has one row, which begins with {written[0]!r:.60} and has no name of a "
                f"column of {filled[0].plain.file.path}; leave the file out, or pass header= and names= if some have "
                "no header"
            )
    return columns


def _written(index: Index) -> list[str]:
    unnamed = set(index.facts["unnamed"])
    return [name for name in index.facts["names"] if name not in unnamed]


def _require_related(first: Index, ours: set[str], other: Index, theirs: set[str]) -> None:
    """Raise if the first rows of two files may be data, which would become columns that are null in all other rows."""
    if ours == theirs:
        return
    paths = f"{first.plain.file.path} and {other.plain.file.path}"
    if not _written(first) and not _written(other):
        raise DataError(
            f"{paths} have no header, and {len(ours)} and {len(theirs)} columns, so these cannot be matched; open them "
            "apart with names=[...] and concat them"
        )
    if set(_written(first)).isdisjoint(_written(other)):
        raise DataError(
            f"{paths} have no column in common; open them apart, or pass header= and names= if some have no header"
        )
    if not (ours < theirs or theirs < ours) and (first.facts["assumed"] or other.facts["assumed"]):
        raise DataError(
            f"the first rows of {paths} differ, as in {min(ours - theirs)!r:.60} and {min(theirs - ours)!r:.60}, and "
            "may be names or values; pass header=True or header=False"
        )
