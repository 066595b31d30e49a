"""Matching the files of two folders by their names."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import chain

from stoker.errors import DataError
from stoker.messages import counted

_EXTENSION = re.compile(r"\.[A-Za-z]\w*(\.(gz|bz2|xz|zst|lz4))?$")
_LEADING_ZEROS = re.compile(r"(?<!\d)0+(?=\d)")


def partners(leaders: Sequence[list[str]], others: Sequence[list[str]], sides: tuple[str, str]) -> list[str]:
    """Return the files of `others` in the order of their partners. Each side has the files of each folder it lists.

    Lists of one length pair folder by folder, since names may repeat from one folder to the next.
    """
    if len(leaders) != len(others):
        leaders, others = [list(chain(*leaders))], [list(chain(*others))]
    pairs = zip(leaders, others, strict=True)
    return [theirs[at] for ours, theirs in pairs for at in _pair_by_name(ours, theirs, sides)]


def _pair_by_name(leaders: Sequence[str], others: Sequence[str], sides: tuple[str, str]) -> list[int]:
    """Return the position among `others` of each leader's partner.

    Partners have the same name, less its extension and less a prefix and a suffix that all names on one side share.
    """
    closest: list[str] | None = None
    for ours, theirs in zip(_keys(leaders), _keys(others), strict=True):
        places, wanted = {key: place for place, key in enumerate(theirs)}, set(ours)
        if len(places) < len(others) or len(wanted) < len(set(leaders)):
            continue
        lonely = [path for path, key in zip(leaders, ours, strict=True) if key not in places]
        lonely += [path for path, key in zip(others, theirs, strict=True) if key not in wanted]
        if not lonely:
            return [places[key] for key in ours]
        closest = min(closest or lonely, lonely, key=len)
    example = f"{closest[0]} has no partner" if closest else "their names repeat"
    raise DataError(
        f"the {counted(len(leaders), 'file')} of {sides[0]!r} and the {len(others):,} of {sides[1]!r} cannot be paired "
        f"by name: {example}; add or rename files, or give each side as a list of files in the order that is meant"
    )


def _keys(paths: Sequence[str]) -> Iterator[Sequence[object]]:
    """Yield ways to name the files, from the strictest to the loosest."""
    folders = _cores([os.path.dirname(path) for path in paths], suffix_first=True)
    stems = [_EXTENSION.sub("", os.path.basename(path)) for path in paths]
    yield list(zip(folders, stems, strict=True))
    for suffix_first in (True, False):
        cores = _cores(stems, suffix_first)
        yield list(zip(folders, cores, strict=True))
        yield cores
        yield [_LEADING_ZEROS.sub("", core) for core in cores]


def _cores(names: list[str], suffix_first: bool) -> list[str]:
    """Remove what all the names start and end with."""
    if suffix_first:
        return _without_prefix(_without_suffix(names))
    return _without_suffix(_without_prefix(names))


def _without_prefix(names: list[str]) -> list[str]:
    """A number is never cut, or `a10` and `a11` would pair with `b20` and `b21`."""
    size = len(prefix := os.path.commonprefix(names))
    if any(name[size : size + 1].isdigit() for name in names):
        size = len(prefix.rstrip("0123456789"))
    return [name[size:] for name in names]


def _without_suffix(names: list[str]) -> list[str]:
    return [name[::-1] for name in _without_prefix([name[::-1] for name in names])]
