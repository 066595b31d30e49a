"""From what the user typed to a list of files, in an order that no file system can change."""

import errno
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from typing import TypeAlias

from stoker.storage.files import is_folder
from stoker.storage.remote import listing
from stoker.storage.remote.urls import Url, is_url, parsed

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Iterable[PathLike]

_NUMBERS = re.compile(r"([0-9]+)")


def natural(path: str) -> tuple[str, str]:
    """A sort key that puts `part-2` before `part-10`.

    Paths compare name by name, and names by their runs of text and of digits. One string compares far faster than
    lists do, so the end of a name is written as the least character, and the start of a number as the next.
    """
    escaped = path.replace("\2", "\2\3").replace("\1", "\2\2").replace("\0", "\2\1")
    pieces = _NUMBERS.split(escaped.replace(os.sep, "\0"))
    pieces[1::2] = map(_by_value, pieces[1::2])
    return "".join(pieces), path


@lru_cache(4096)
def _by_value(number: str) -> str:
    digits = number.lstrip("0")
    return f"\1{chr(len(digits))}{digits}"


def expand(
    paths: Paths,
    choose: Callable[[str, list[str]], list[str]],
    is_store: Callable[[str], bool] = lambda folder: False,
    rescue: Callable[[list[str], Callable[[], list[str]]], list[str]] = lambda shown, underscored: [],
) -> list[str]:
    """Absolute paths and URLs in natural order.

    `choose` is given each folder and the files below it. A folder that `is_store` counts as a file. If names were
    left out for starting with `_`, `rescue` is given the other files and a way to list those, and gives any to keep.
    """
    given = [paths] if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable) else paths
    texts = list(map(_text, given))
    listing.look_up([text for text in texts if isinstance(text, Url)])
    files: list[str] = []
    key = cache(natural)
    for text in texts:
        for path in listing.matches(text, is_store) if isinstance(text, Url) else _matches(text):
            if not is_folder(path) or is_store(path):
                files.append(path)
                continue
            if not (below := sorted(_files_in(path, is_store, rescue), key=key)):
                raise FileNotFoundError(errno.ENOENT, "The folder holds no files; check the path", str(path))
            files += choose(path, listing.in_turn(below))
    if not files:
        raise ValueError("the list of paths is empty; give at least one file, folder or pattern")
    return listing.in_turn(sorted(files, key=key))


def _files_in(
    folder: str, is_store: Callable[[str], bool], rescue: Callable[[list[str], Callable[[], list[str]]], list[str]]
) -> list[str]:
    def walk(is_shown: Callable[[str], bool]) -> list[str]:
        if isinstance(folder, Url):
            return list(listing.below(folder, is_store, is_shown))
        return list(_below(folder, is_store, is_shown))

    def noting(name: str) -> bool:
        if not (shown := _is_shown(name)):
            first_letters.add(name[0])
        return shown

    def underscored() -> list[str]:
        return list(set(walk(lambda name: _is_shown(name) or name.startswith("_"))).difference(found))

    first_letters: set[str] = set()
    found = walk(noting)
    return found + rescue(found, underscored) if "_" in first_letters else found


def _text(item: object) -> str:
    if not isinstance(item, str | bytes | os.PathLike):
        raise TypeError(
            f"a path must be a string or a Path, not {type(item).__name__}; for data in memory use from_arrays"
        )
    text = os.fsdecode(item)
    if re.match(r"(s3|gs|az|hf|https?):/(?!/)", text) and not os.path.exists(text.partition("/")[0]):
        raise ValueError("an address needs two slashes after its colon, and a Path drops one; give it as a string")
    return parsed(text) if is_url(text) and not isinstance(text, Url) else text


def _is_shown(name: str) -> bool:
    """Leaves out hidden names, and those that writers keep for markers and unfinished parts."""
    return not name.startswith((".", "_")) or "=" in name


def _matches(text: str) -> list[str]:
    path = os.path.expanduser(text)
    if os.path.exists(path):
        return [os.path.abspath(path)]
    if found := glob.glob(path, recursive=True):
        if "**" in path:  # it matches the folders on the way too
            found = [match for match in found if not os.path.isdir(match)] or found
        return list(dict.fromkeys(map(os.path.abspath, found)))
    what = "No file matches; check the pattern" if re.search(r"[*?[]", path) else "No such file; check the path"
    where = "" if os.path.isabs(path) else f", which starts from {os.getcwd()}"
    raise FileNotFoundError(errno.ENOENT, what + where, text)


def _below(
    folder: str, is_store: Callable[[str], bool], is_shown: Callable[[str], bool], above: frozenset[str] = frozenset()
) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:
        return
    with os.scandir(folder) as listed:
        entries = [entry for entry in listed if is_shown(entry.name)]
    for entry in entries:
        if entry.is_dir() and not is_store(entry.path):
            yield from _below(entry.path, is_store, is_shown, above | {real})
        else:
            yield entry.path
