"""Where Stoker keeps its own files, since none may appear beside the user's data."""

import os
import shutil
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import TypeVar

from stoker.storage.atomic import open_or_make
from stoker.storage.files import File, exists, version

T = TypeVar("T")


def cache_folder(kind: str) -> str:
    """The folder for one kind of file, which may not exist yet. Anything in it can be deleted and made again."""
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(os.path.abspath(os.environ.get("STOKER_CACHE") or os.path.join(shared, "stoker")), kind)


def derived(file: File, kind: str, recipe: object, open_folder: Callable[[str], T], fill: Callable[[str], None]) -> T:
    """Something that is made from a file once, such as an index, and again when the file changes.

    `recipe` is whatever else it depends on, with the version of its format.
    """
    name = blake2b(ascii((version([file.path]), recipe)).encode(), digest_size=16).hexdigest()
    return open_or_make(os.path.join(cache_folder(kind), name), open_folder, fill)


def downloaded(url: str, endings: Sequence[str] = ()) -> str:
    """A local copy under the same name, with those of the objects beside it whose names have these endings."""
    paths = [url, *filter(exists, (url + ending for ending in endings))]

    def fill(folder: str) -> None:
        for path in paths:
            with File.at(path).stream() as stream, open(os.path.join(folder, os.path.basename(path)), "wb") as out:
                shutil.copyfileobj(stream, out, 1 << 20)

    def find(folder: str) -> str:
        return File.at(os.path.join(folder, os.path.basename(url))).path

    return derived(File.at(url), "downloads", (1, version(paths)), find, fill)
