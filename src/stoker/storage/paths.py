"""From what the user typed to a list of files, in an order that no file system can change."""

import errno
import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = PathLike | Iterable[PathLike]


def natural(path: str) -> tuple[list[list[str | int]], str]:
    """A sort key that puts `part-2` before `part-10`."""
    parts = (enumerate(re.split(r"([0-9]+)", name)) for name in path.split(os.sep))
    return [[int(piece) if at % 2 else piece for at, piece in part] for part in parts], path


def expand(
    paths: Paths, choose: Callable[[str, list[str]], list[str]], is_store: Callable[[str], bool] = lambda folder: False
) -> list[str]:
    """Absolute paths in natural order.

    `choose` is given each folder and the files below it. A folder that `is_store` counts as a file.
    """
    given = [paths] if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable) else paths
    files: list[str] = []
    for item in given:
        if not isinstance(item, str | bytes | os.PathLike):
            raise TypeError(
                f"a path must be a string or a Path, not {type(item).__name__}; for data in memory use from_arrays"
            )
        for path in _matches(os.fsdecode(item)):
            if not os.path.isdir(path) or is_store(path):
                files.append(path)
            elif below := sorted(_below(path, is_store), key=natural):
                files += choose(path, below)
            else:
                raise FileNotFoundError(errno.ENOENT, "The folder holds no files; check the path", path)
    if not files:
        raise ValueError("the list of paths is empty; give at least one file, folder or pattern")
    return sorted(files, key=natural)


def _matches(text: str) -> list[str]:
    if scheme := re.match(r"[a-zA-Z][a-zA-Z0-9+]+://", text):
        raise ValueError(f"{scheme[0]} addresses cannot be read; copy or mount the files, and give their path")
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
    """Leaves out hidden names, and those that writers keep for markers and unfinished parts."""
    real = os.path.realpath(folder)
    if real in above:
        return
    with os.scandir(folder) as listed:
        entries = [entry for entry in listed if not entry.name.startswith((".", "_")) or "=" in entry.name]
    for entry in entries:
        if entry.is_dir() and not is_store(entry.path):
            yield from _below(entry.path, is_store, above | {real})
        else:
            yield entry.path
