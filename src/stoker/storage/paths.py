"""Turning what the user typed into a list of files, in an order that no file system can change."""

import errno
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cache, lru_cache
from typing import Literal, NamedTuple, TypeAlias

from stoker.storage.descriptors import naming_the_limit, require_descriptor
from stoker.storage.files import is_folder
from stoker.storage.remote import listing
from stoker.storage.remote.urls import Url, is_url, parsed

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Iterable[PathLike]

# This is given the visible files and a way to list those that a leading `_` hides. It returns any of those to keep.
Rescue: TypeAlias = Callable[[list[str], Callable[[], list[str]]], list[str]]

_NUMBERS = re.compile(r"([0-9]+)")
_WILDCARD = re.compile(r"[*?[]")
# Copying tools and browsers give a file one of these endings until it is whole.
_UNFINISHED = ("._COPYING_", ".crdownload", ".gstmp", ".incomplete", ".inprogress", ".part", ".partial", ".tmp")
_NEVER_DATA = ("_temporary", "__MACOSX")


class Found(NamedTuple):
    """The files that one path, folder or pattern stands for, in natural order."""

    kind: Literal["file", "folder", "pattern"]
    root: str  # the folder that was searched, or that holds the file
    files: list[str]
    folders: list[str]  # those that were named or matched, and so were read whole


def natural(path: str) -> tuple[str, str]:
    """Return a sort key that puts `part-2` before `part-10`.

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


def find(
    paths: Paths,
    choose: Callable[[str, list[str]], list[str]],
    is_store: Callable[[str], bool] = lambda folder: False,
    rescue: Rescue = lambda shown, underscored: [],
) -> list[Found]:
    """Return the absolute paths or URLs of each item of `paths`, in the order given.

    `choose` is given each folder and the files below it, and returns those that are data. A folder that `is_store`
    counts as a file.
    """
    given = [paths] if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable) else paths
    if not (texts := list(map(_text, given))):
        raise ValueError("the list of paths is empty; give at least one file, folder or pattern")
    listing.look_up([text for text in texts if isinstance(text, Url)])
    key, found = cache(natural), list[Found]()
    for text in texts:
        root, matches = _matches(text, is_store, rescue)
        files, folders = list[str](), list[str]()
        for path in matches:
            if not is_folder(path) or is_store(path):
                files.append(path)
                continue
            if not (below := sorted(_files_in(path, is_store, rescue), key=key)):
                raise FileNotFoundError(errno.ENOENT, "The folder holds no files; check the path", str(path))
            files += choose(path, listing.note_series(below))
            folders.append(path)
        if root is not None:
            found.append(Found("pattern", root, sorted(files, key=key), folders))
        elif folders:
            found.append(Found("folder", folders[0], sorted(files, key=key), folders))
        else:
            found.append(Found("file", parent(files[0]), files, []))
    return found


def in_natural_order(files: Iterable[str]) -> list[str]:
    """Return the files sorted, and tell their store that they are about to be opened one after another."""
    return listing.note_series(sorted(files, key=natural))


def expand(paths: Paths, choose: Callable[[str, list[str]], list[str]]) -> list[str]:
    """Return all the files that `find` finds, in natural order."""
    return in_natural_order(file for found in find(paths, choose) for file in found.files)


def parent(path: str) -> str:
    """Return the folder that holds a path or a URL. A root is its own parent."""
    return Url(path.store, path.key.rpartition("/")[0]) if isinstance(path, Url) else os.path.dirname(path)


def child(folder: str, name: str) -> str:
    return folder.child(name) if isinstance(folder, Url) else os.path.join(folder, name)


def _files_in(folder: str, is_store: Callable[[str], bool], rescue: Rescue) -> list[str]:
    def walk(is_wanted: Callable[[str], bool]) -> list[str]:
        if isinstance(folder, Url):
            return list(listing.below(folder, is_store, is_wanted))
        return list(_below(folder, is_store, is_wanted))

    def noting(name: str) -> bool:
        if not (shown := is_shown(name)):
            first_letters.add(name[0])
        return shown

    first_letters: set[str] = set()
    found = walk(noting)
    if "_" not in first_letters:
        return found
    return found + rescue(found, lambda: list(set(walk(may_be_shown)).difference(found)))


def _text(item: object) -> str:
    if not isinstance(item, str | bytes | os.PathLike):
        raise TypeError(
            f"a path must be a string or a Path, not {type(item).__name__}; for data in memory use from_arrays"
        )
    text = os.fsdecode(item)
    if re.match(r"(s3|gs|az|hf|https?):/(?!/)", text) and not os.path.exists(text.partition("/")[0]):
        raise ValueError("an address needs two slashes after its colon, and a Path drops one; give it as a string")
    return parsed(text) if is_url(text) and not isinstance(text, Url) else text


def may_be_shown(name: str) -> bool:
    """Say whether a name is neither hidden nor unfinished, though it may start with `_`."""
    return not (name.startswith(".") or name.endswith(_UNFINISHED) or name in _NEVER_DATA)


def is_shown(name: str) -> bool:
    """Say whether a name counts as data. Writers start their markers with `_`, but a partition's column may too."""
    return may_be_shown(name) and (not name.startswith("_") or "=" in name)


def _matches(text: str, is_store: Callable[[str], bool], rescue: Rescue) -> tuple[str | None, list[str]]:
    """Return the folder in which a pattern starts, or None for a plain path, and what it matches."""
    matches: list[str]
    if isinstance(text, Url):
        if (matches := list(listing.matches(text, is_store))) == [text]:
            return None, matches
        root = _fixed_part(text, matches[0])
        pattern = text[len(root) :]
    elif os.path.exists(path := os.path.expanduser(text)):
        return None, [os.path.abspath(path)]
    else:
        root, pattern, matches = _glob(path)
    shown = [match for match in matches if _passes(is_shown, match[len(root) :], pattern)]
    if len(shown) < len(matches):
        hidden = set(matches).difference(shown)
        kept = [match for match in hidden if _passes(may_be_shown, match[len(root) :], pattern)]
        shown += rescue(shown, lambda: kept)
    if not shown:
        what = "No file matches; check the pattern" if _WILDCARD.search(text) else "No such file; check the path"
        where = "" if isinstance(text, Url) or os.path.isabs(path) else f", which starts from {os.getcwd()}"
        others = f". It matches only hidden or unfinished files, such as {matches[0]}" if matches else ""
        raise FileNotFoundError(errno.ENOENT, what + where + others, str(text))
    return root, shown


def _fixed_part(pattern: str, match: str) -> str:
    """Return the deepest folder of a match that the pattern spells out."""
    folder = parent(match)
    while not pattern.startswith(f"{folder}/"):
        folder = parent(folder)
    return folder


def _glob(path: str) -> tuple[str, str, list[str]]:
    """Return the deepest folder that exists under its very name, the rest of the pattern, and its matches."""
    root = os.path.dirname(path)
    while root and not os.path.isdir(root):
        root = os.path.dirname(root)
    pattern, root = path[len(root) :].lstrip("/"), os.path.abspath(root)
    found = [os.path.normpath(os.path.join(root, match)) for match in glob.glob(pattern, root_dir=root, recursive=True)]
    require_descriptor(path)  # without one, `glob` takes each folder for empty
    if "**" in pattern:  # it matches the folders on the way too
        found = [match for match in found if not os.path.isdir(match)] or found
    return root, pattern, list(dict.fromkeys(found))


def _passes(test: Callable[[str], bool], relative: str, pattern: str) -> bool:
    """Say whether each name in a match passes the test, or is asked for by a pattern such as `_*` or `*.tmp`."""
    return all(
        test(name) or any(not is_shown(part) and fnmatchcase(name, part) for part in pattern.split("/"))
        for name in relative.split("/")
    )


def _below(
    folder: str, is_store: Callable[[str], bool], is_wanted: Callable[[str], bool], above: frozenset[str] = frozenset()
) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:
        return
    with naming_the_limit(), os.scandir(folder) as listed:
        entries = [entry for entry in listed if is_wanted(entry.name)]
    for entry in entries:
        if entry.is_dir() and not is_store(entry.path):
            yield from _below(entry.path, is_store, is_wanted, above | {real})
        else:
            yield entry.path
