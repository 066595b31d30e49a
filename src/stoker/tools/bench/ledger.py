"""What Stoker has written into a folder, so that it replaces and deletes nothing else."""

import json
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, cast

from stoker.messages import size_text
from stoker.runner.cpus import usable_cpus
from stoker.storage.home import cache_folder
from stoker.storage.remote.urls import Url, is_url
from stoker.tools.bench import stores
from stoker.tools.bench.settings import Settings

if TYPE_CHECKING:
    from stoker.storage.remote.writing import WritableStore

_VERSION = 1
_FOLDER = (-1, -1)
_UPLOADS_AT_ONCE = 8

# A file's size, and then its time or an object's tag.
Stamp: TypeAlias = tuple[int, int | str]
Pieces: TypeAlias = Callable[[], Iterator[memoryview]]


def ledger_for(settings: Settings, root: str) -> "Ledger":
    return StoreLedger(stores.connect(root, settings.storage_options)) if is_url(root) else Ledger(root)


class Ledger:
    """A file is Stoker's while it has the size and the time that were noted. Thread-safe.

    The notes are in the cache folder, a page for each process. If they are lost, the files count as the user's.
    """

    def __init__(self, root: str) -> None:
        self.root, self.writers = root, usable_cpus()
        name = blake2b(os.fsencode(root if is_url(root) else os.path.realpath(root)), digest_size=16).hexdigest()
        self._pages = os.path.join(cache_folder("bench"), f"{_VERSION}-{name}")
        self._page = os.path.join(self._pages, os.urandom(8).hex())
        self._lock, self._folders = threading.Lock(), set[str]()

    def require_own(self, paths: Iterable[str], key: str) -> int:
        """Raise if writing these files would replace one of the user's. Return the bytes that it would free."""
        noted, freed = self._noted(), 0
        for path in paths:
            if (stamp := self._stamp(path)) is not None:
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
            self._note(path, self._stamp(unfinished))
            os.rename(unfinished, path)
        except BaseException:
            with suppress(FileNotFoundError):
                os.unlink(unfinished)
            raise

    def write(self, path: str, pieces: Pieces, size: int, fsync: bool) -> None:
        """Write a file of `size` bytes, piece by piece."""
        with self.writing(path) as unfinished, open(unfinished, "wb") as file:
            file.writelines(pieces())
            if fsync:
                file.flush()
                os.fsync(file.fileno())

    def delete(self, paths: Iterable[str]) -> int:
        """Delete those that are Stoker's, and the folders of its own that this empties. Return how many are left."""
        noted = self._noted()
        present = [(path, stamp) for path in paths if (stamp := self._stamp(path)) is not None]
        self._remove(own := [path for path, stamp in present if (path, stamp) in noted])
        for folder in sorted((path for path, stamp in noted if stamp == _FOLDER), reverse=True):
            with suppress(OSError):
                os.rmdir(folder)
        return len(present) - len(own)

    def _stamp(self, path: str) -> Stamp | None:
        try:
            status = os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        return status.st_size, status.st_mtime_ns

    def _remove(self, paths: list[str]) -> None:
        for path in paths:
            os.unlink(path)

    def _path(self, relative: str) -> str:
        return os.path.normpath(os.path.join(self.root, relative))

    def _note(self, path: str, stamp: Stamp | None) -> None:
        with self._lock:
            if not os.path.exists(self._page):
                os.makedirs(self._pages, exist_ok=True)
            with open(self._page, "a") as page:
                page.write(json.dumps([os.path.relpath(path, self.root), stamp]) + "\n")

    def _noted(self) -> set[tuple[str, Stamp]]:
        noted = set[tuple[str, Stamp]]()
        for name in os.listdir(self._pages) if os.path.isdir(self._pages) else ():
            # A process that was killed may have left half a line.
            with open(os.path.join(self._pages, name)) as page, suppress(ValueError, TypeError):
                for path, stamp in map(json.loads, page):
                    noted.add((self._path(path), tuple(stamp)))
        return noted


class StoreLedger(Ledger):
    """The same for a prefix in an object store, where an object is Stoker's while it has the tag that was noted."""

    def __init__(self, root: Url) -> None:
        super().__init__(root)
        self._top, self._store, self.writers = root, cast("WritableStore", root.store), _UPLOADS_AT_ONCE

    def require_room(self, needed: float, what: str) -> None:
        """Do nothing, as a store does not tell its free space."""

    def make_folder(self, path: str) -> None:
        """Do nothing, as a store has no folders."""

    @contextmanager
    def writing(self, path: str) -> Iterator[str]:
        """Give a temporary file to write to, and then upload it."""
        with tempfile.NamedTemporaryFile(prefix="stoker-bench-") as local:
            yield local.name
            self._note(path, self._store.put(self._key(path), lambda: Path(local.name), os.path.getsize(local.name)))

    def write(self, path: str, pieces: Pieces, size: int, fsync: bool) -> None:
        """Upload an object. Each piece is copied, as several are in flight."""
        self._note(path, self._store.put(self._key(path), lambda: (bytes(piece) for piece in pieces()), size))

    def _stamp(self, path: str) -> Stamp | None:
        self._store.folder(self._top.key, deep=True)
        return self._store.known.get(self._key(path))

    def _remove(self, paths: list[str]) -> None:
        self._store.delete(list(map(self._key, paths)))

    def _path(self, relative: str) -> str:
        return f"{self.root}/{relative}"

    def _key(self, path: str) -> str:
        return stores.beside(self._top, path).key
