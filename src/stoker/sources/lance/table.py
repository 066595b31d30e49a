"""One version of a Lance table, which each process opens for itself."""

import errno
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any, NamedTuple

from stoker.arguments import need
from stoker.errors import DataError
from stoker.sources.table_stores import access_to, require_table_folder
from stoker.storage.files import File, names_in
from stoker.storage.paths import child
from stoker.storage.remote.reading import current
from stoker.storage.remote.urls import is_url
from stoker.support.forks import PerProcess, after_fork

# Lance would keep up to 1 GiB of its files' metadata.
_METADATA_BYTES = 128 << 20
# A table is opened again this long before its credentials run out.
_MARGIN_SECONDS = 60


class _Runtime:
    """Lance's threads do not survive a fork, and a child may wait for ever on a lock that one of them held."""

    inherited = False

    def note_fork(self) -> None:
        self.inherited = "lance" in sys.modules


_runtime = _Runtime()
after_fork(_runtime, _Runtime.note_fork)


class Handle(NamedTuple):
    dataset: Any
    fragments: list[Any]
    fingerprint: str
    expires: float


class Table:
    """Stays at the version that it opened, whatever is written later. Thread-safe."""

    def __init__(self, path: str, version: int | str | None) -> None:
        require_table_folder(path, "Lance")
        self.path = path
        self._handles: PerProcess[list[Handle]] = PerProcess(list)
        self._require_usable()
        handle = self._open(version)
        self.version: int = handle.dataset.version
        self.fingerprint = handle.fingerprint
        self._handles.get().append(handle)

    def __str__(self) -> str:
        return f"version {self.version} of {self.path}"

    def handle(self) -> Handle:
        self._require_usable()
        if (held := self._handles.get()[:]) and time.time() < held[0].expires - _MARGIN_SECONDS:
            return held[0]
        handle = self._open(self.version, again=True)
        if handle.fingerprint != self.fingerprint:
            raise DataError(f"{self.path} was replaced by another table after it was opened; open it again")
        self._handles.get()[:] = [handle]
        return handle

    def manifest(self) -> File:
        """Return one of the table's manifests, under which to keep what is derived from it."""
        folder = child(self.path, "_versions")
        return File.at(child(folder, max(name for name in names_in(folder) if name.endswith(".manifest"))))

    def close(self) -> None:
        self._handles.get().clear()

    def _require_usable(self) -> None:
        if _runtime.inherited:
            raise RuntimeError(
                f"{self.path} cannot be read in a process that was forked after Lance was loaded; start it with "
                '"spawn", as in DataLoader(multiprocessing_context="spawn"), or use stoker.Loader'
            )

    def _open(self, version: int | str | None, again: bool = False) -> Handle:
        lance, access = need("lance", "lance", "pylance"), access_to(self.path)
        try:
            dataset = lance.dataset(
                str(self.path), version, storage_options=access.options, metadata_cache_size_bytes=_METADATA_BYTES
            )
            fragments = dataset.get_fragments()
        except (OSError, ValueError) as error:
            if again:
                raise self._failure(error) from error
            which = "the latest version" if version is None else f"version {version!r}"
            raise DataError(
                f"Lance cannot read {which} of the table {self.path} ({str(error).strip():.400}); "
                "choose another with version=, or upgrade pylance if a newer one wrote it"
            ) from error
        # A table never changes a file, and gives each a random name.
        names = [file.path for fragment in fragments for file in fragment.metadata.files]
        fingerprint = blake2b(ascii((dataset.version, names)).encode(), digest_size=8).hexdigest()
        return Handle(dataset, fragments, fingerprint, access.expires)

    @contextmanager
    def reading(self) -> Iterator[Handle]:
        """Give this process's handle, and explain whatever Lance raises while it is used."""
        handle = self.handle()
        try:
            yield handle
        except (OSError, ValueError) as error:
            raise self._failure(error) from error

    def _failure(self, error: Exception) -> Exception:
        cause = f"{str(error).strip():.400}"
        if not is_url(self.path):
            return DataError(
                f"{self} cannot be read ({cause}); if it was cleaned up, open a later one, or else restore it"
            )
        # Lance has tried again already, and does not tell damage from an outage, for which no row may be skipped.
        problem = f"Lance cannot read version {self.version} ({cause}); check the store, and that the version is kept"
        current().failure = failure = ConnectionError(errno.EIO, problem, str(self.path))
        return failure
