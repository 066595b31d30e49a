"""What is made from a file once and kept in the cache folder, such as an index or a local copy."""

import errno
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import TypeVar

from stoker.errors import DataError
from stoker.storage.atomic import open_or_make
from stoker.storage.descriptors import lacks_descriptors, naming_the_limit
from stoker.storage.files import File, exists, version
from stoker.storage.home import PRIVATE, no_folder_error, private_folders, usual_folder

T = TypeVar("T")


def derived(file: File, kind: str, recipe: object, open_folder: Callable[[str], T], fill: Callable[[str], None]) -> T:
    """Open something that is made from a file once, such as an index, and again when the file changes.

    `recipe` is whatever else it depends on, with the version of its format. If a folder turns out to be full, `fill`
    is called again for the next.
    """
    name = blake2b(ascii((version([file.path]), recipe)).encode(), digest_size=16).hexdigest()
    with suppress(OSError, DataError):  # a folder that cannot be written may still have it
        return open_folder(os.path.join(usual_folder(kind), name))
    failure = None
    for folder in private_folders(kind):
        try:
            with naming_the_limit():
                return open_or_make(os.path.join(folder, name), open_folder, fill, PRIVATE)
        except OSError as error:
            unwritable = str(error.filename).startswith(folder) and not lacks_descriptors(error)
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) and not unwritable:
                raise
            failure = error
    raise no_folder_error(kind) from failure


def downloaded(url: str, endings: Sequence[str] = ()) -> str:
    """Return the path of a local copy. Objects that have its name and one of `endings` are copied beside it."""
    paths = [url, *filter(exists, (url + ending for ending in endings))]

    def fill(folder: str) -> None:
        for path in paths:
            with File.at(path).stream() as stream, open(os.path.join(folder, os.path.basename(path)), "wb") as out:
                shutil.copyfileobj(stream, out, 1 << 20)

    def find(folder: str) -> str:
        return File.at(os.path.join(folder, os.path.basename(url))).path

    return derived(File.at(url), "downloads", (1, version(paths)), find, fill)
