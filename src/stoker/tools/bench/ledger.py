"""What Stoker has written into a folder, so that it replaces and deletes nothing else."""

import json
import os
import shutil
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b

from stoker.messages import size_text
from stoker.storage.home import cache_folder

_VERSION = 1
_FOLDER = (-1, -1)


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_size, status.st_mtime_ns


class Ledger:
    """A file is Stoker's while it has the size and the time that were noted. Thread-safe.

    The notes are in the cache folder, a page for each process. If they are lost, the files count as the user's.
    """

    def __init__(self, root: str) -> None:
        self.root = root
        name = blake2b(os.fsencode(os.path.realpath(root)), digest_size=16).hexdigest()
        self._pages = os.path.join(cache_folder("bench"), f"{_VERSION}-{name}")
        self._page = os.path.join(self._pages, os.urandom(8).hex())
        self._lock, self._folders = threading.Lock(), set[str]()

    def require_own(self, paths: Iterable[str], key: str) -> int:
        """Raise if writing these files would replace one of the user's. Return the bytes that it would free."""
        noted, freed = self._noted(), 0
        for path in paths:
            if (stamp := _stamp(path)) is not None:
                if (path, stamp) not in noted:
                    raise FileExistsError(
                        f"{path} is there already, and Stoker did not write it; delete such files yourself, or give "
                        f"another {key}"
                    )
                freed += stamp[0]
        return freed

    def require_room(self, needed: float, what: str) -> None:
        existing = self.root
        while not os.path.exists(existing):
            existing = os.path.dirname(existing)
        if needed > (free := shutil.disk_usage(existing).free):
            raise OSError(
                f"{what} would take {size_text(needed)} in {self.root}, which has {size_text(free)} of free space; "
                "choose another folder, or shrink the workload, as with --scale 0.01"
            )

    def make_folder(self, path: str) -> None:
        if path not in self._folders and not os.path.isdir(path):
            self.make_folder(os.path.dirname(path))
            try:
                os.mkdir(path)
                self._note(path, _FOLDER)
            except FileExistsError:
                if not os.path.isdir(path):
                    raise
        self._folders.add(path)

    @contextmanager
    def writing(self, path: str) -> Iterator[str]:
        """Give the path to write to. The file gets its own name only when it is whole."""
        self.make_folder(folder := os.path.dirname(path))
        unfinished = os.path.join(folder, f".unfinished-{os.urandom(8).hex()}")
        try:
            yield unfinished
            self._note(path, _stamp(unfinished))
            os.rename(unfinished, path)
        except BaseException:
            with suppress(FileNotFoundError):
                os.unlink(unfinished)
            raise

    def delete(self, paths: Iterable[str]) -> int:
        """Delete those that are Stoker's, and the folders of its own that this empties. Return how many are left."""
        noted, left = self._noted(), 0
        for path in paths:
            if (path, stamp := _stamp(path)) in noted:
                os.unlink(path)
            else:
                left += stamp is not None
        for folder in sorted((path for path, stamp in noted if stamp == _FOLDER), reverse=True):
            with suppress(OSError):
                os.rmdir(folder)
        return left

    def _note(self, path: str, stamp: tuple[int, int] | None) -> None:
        with self._lock:
            if not os.path.exists(self._page):
                os.makedirs(self._pages, exist_ok=True)
            with open(self._page, "a") as page:
                page.write(json.dumps([os.path.relpath(path, self.root), stamp]) + "\n")

    def _noted(self) -> set[tuple[str, tuple[int, ...] | None]]:
        noted = set[tuple[str, tuple[int, ...] | None]]()
        for name in os.listdir(self._pages) if os.path.isdir(self._pages) else ():
            # A process that was killed may have left half a line.
            with open(os.path.join(self._pages, name)) as page, suppress(ValueError, TypeError):
                for path, stamp in map(json.loads, page):
                    noted.add((os.path.normpath(os.path.join(self.root, path)), tuple(stamp)))
        return noted
