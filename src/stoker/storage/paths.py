"""From what the user typed to a list of files, in an order that no file system can change."""

import errno
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from stoker.storage.files import is_folder
from stoker.storage.remote import listing
from stoker.storage.remote.urls import Url, is_url, parsed

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Iterable[PathLike]


def natural(path: str) -> tuple[list[list[str | int]], str]:
    """A sort key that puts `part-2` before `part-10`."""
    parts = (enumerate(re.split(r"([0-9]+)", name)) for name in path.split(os.sep))
    return [[int(piece) if at % 2 else piece for at, piece in part] for part in parts], path


def expand(
    paths: Paths, choose: Callable[[str, list[str]], list[str]], is_store: Callable[[str], bool] = lambda folder: False
) -> list[str]:
    """Absolute paths and URLs in natural order.

    `choose` is given each folder and the files below it. A folder that `is_store` counts as a file.
    """
    given = [paths] if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable) else paths
    texts = list(map(_text, given))
    listing.look_up([text for text in texts if isinstance(text, Url)])
    files: list[str] = []
    for text in texts:
        for path in listing.matches(text, is_store) if isinstance(text, Url) else _matches(text):
            if not is_folder(path) or is_store(path):
                files.append(path)
                continue
            found = listing.below(path, is_store, _is_shown) if isinstance(path, Url) else _below(path, is_store)
            if not (below := sorted(found, key=natural)):
                raise FileNotFoundError(errno.ENOENT, "The folder holds no files; check the path", str(path))
            files += choose(path, listing.in_turn(below))
    if not files:
        raise ValueError("the list of paths is empty; give at least one file, folder or pattern")
    return listing.in_turn(sorted(files, key=natural))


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


def _below(folder: str, is_store: Callable[[str], bool], above: frozenset[str] = frozenset()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:
        return
    with os.scandir(folder) as listed:
        entries = [entry for entry in listed if _is_shown(entry.name)]
    for entry in entries:
        if entry.is_dir() and not is_store(entry.path):
            yield from _below(entry.path, is_store, above | {real})
        else:
            yield entry.path
