"""The parts that lie in a cache's folder, and the claims on those that are being made.

Every call of `cache` that has work to do makes a workspace: a folder with the record of its code, the parts that it has
finished, and a claim that lists the parts it is on. It holds a lock on the claim, which the system frees when it dies.
Entries and workspaces are both holders of parts.
"""

import glob
import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from stoker.dataset.cache.inputs import Inputs
from stoker.dataset.cache.records import RECORD, Record, Verdict
from stoker.errors import DataError
from stoker.sources.cache.cells import MANIFEST
from stoker.sources.cache.parts import SUFFIX, TABLE, Damaged, Joined, Part, read_part, read_table
from stoker.sources.cache.pieces import Stretch
from stoker.sources.cache.read import read_stretch
from stoker.storage import files, locks
from stoker.storage.atomic import leftovers, locked, scratch_name
from stoker.storage.remote.urls import is_url

CLAIM = "claim.lock"
# A workspace that nobody has touched for so long is removed, whatever it holds.
_ABANDONED_SECONDS = 7 * 24 * 3600


class Holder:
    """A folder with parts. One that `is_peer` belongs to a process that has been at work while this one was."""

    def __init__(self, path: str, is_peer: bool) -> None:
        self.path, self.is_peer, self.is_workspace = path, is_peer, ".unfinished-" in os.path.basename(path)
        self.record = Record({}, {}, True)
        self.verdict: Verdict = "stale"
        # Whether a few rows were run again, which settles the verdict for good.
        self.is_checked = False
        self.claim: list[str] | None = None
        self.loose, self.joined, self.lost = set[str](), dict[str, Joined](), set[str]()
        self._table_bytes = 0
        self._whole: Stretch | None = None

    def refresh(self, now: Inputs) -> None:
        self.claim = _claim_in(self.path)
        self.is_peer |= self.claim is not None
        try:
            if self.verdict == "stale" and not self.is_checked:
                self.record = Record.load(self.path)
                self.verdict = self.record.judge(now)
            names = os.listdir(self.path)
            self.loose = {name.removesuffix(SUFFIX) for name in names if name.endswith(SUFFIX)}
            size = os.path.getsize(os.path.join(self.path, TABLE)) if TABLE in names else 0
            if size != self._table_bytes and self.verdict != "stale":
                self._table_bytes, self.joined, self._whole = size, read_table(self.path), None
        except (OSError, DataError):
            self.verdict = "stale"

    @property
    def keys(self) -> set[str]:
        return (self.loose | self.joined.keys()) - self.lost

    def file_of(self, key: str) -> str:
        return os.path.join(self.path, key + SUFFIX)

    def part(self, key: str) -> Part:
        if key in self.loose:
            return read_part(self.file_of(key))
        try:
            if self._whole is None:
                self._whole = read_stretch(self.path)
        except (OSError, DataError) as error:
            raise Damaged(f"{self.path} cannot be read ({error})") from error
        return self.joined[key].part(self._whole)

    @contextmanager
    def reading(self, key: str) -> Iterator[None]:
        """Note a part that turns out to be damaged, or to have been moved into an entry."""
        try:
            yield
        except Damaged:
            self.lost |= {key} if key in self.loose else self.joined.keys()
            raise


def _claim_in(folder: str) -> list[str] | None:
    """Return the keys that a workspace's process is on, or None if no process has it."""
    with suppress(OSError), open(os.path.join(folder, CLAIM)) as stream:
        if locks.take(stream.fileno(), shared=True) is False:
            return stream.read().split()
    return None


class Workspace:
    """It is made, and its claim is changed, under the lock of the stock."""

    def __init__(self, family: str, record: Record) -> None:
        os.mkdir(path := scratch_name(family))
        self.path, self._claim = path, open(os.path.join(path, CLAIM), "w")  # noqa: SIM115
        locks.take(self._claim.fileno())
        record.save(path)

    def claim(self, keys: Iterable[str]) -> None:
        self._claim.truncate(self._claim.seek(0))
        self._claim.write("\n".join(keys))
        self._claim.flush()

    def close(self) -> None:
        """Let go of the folder, and remove it unless it has parts."""
        with suppress(FileNotFoundError):
            if not any(name == TABLE or name.endswith(SUFFIX) for name in os.listdir(self.path)):
                shutil.rmtree(self.path, ignore_errors=True)
        locks.release(self._claim.fileno())
        self._claim.close()


class Stock:
    """The holders whose names start with `family`. Parts move between them only under its lock, so none is missed."""

    def __init__(self, family: str, now: Inputs) -> None:
        self.family, self._now = family, now
        self.holders: dict[str, Holder] = {}
        self._has_looked = False

    def locked(self) -> AbstractContextManager[bool]:
        return locked(self.family, quiet=True)

    def refresh(self, rejected: Collection[str] = ()) -> None:
        """Look at the folder again. The caller holds the lock."""
        paths = [*sorted(glob.glob(f"{glob.escape(self.family)}{'?' * 24}-*")), *sorted(leftovers(self.family))]
        self.holders = {path: self.holders.get(path) or Holder(path, self._has_looked) for path in paths}
        self._has_looked = True
        for path, holder in self.holders.items():
            if path in rejected:
                holder.verdict, holder.is_checked = "stale", True
            holder.refresh(self._now)

    @property
    def usable(self) -> list[Holder]:
        return [holder for holder in self.holders.values() if holder.verdict != "stale"]

    def tidy(self, entry: str, keys: set[str]) -> None:
        """Remove what a new entry, which has these parts, leaves with no use. The caller holds the lock."""
        self.refresh()
        for holder in self.holders.values():
            if holder.path == entry or holder.claim is not None:
                continue
            replaced = holder.verdict == "current" and not holder.keys.isdisjoint(keys)
            if replaced and all(_is_obsolete(holder.joined.get(key)) for key in holder.keys - keys):
                self._remove(holder.path, CLAIM if holder.is_workspace else MANIFEST)
            elif holder.is_workspace and not holder.keys and TABLE not in _names_in(holder.path):
                self._remove(holder.path, CLAIM)
        for path in glob.glob(f"{glob.escape(os.path.dirname(self.family))}/{'[0-9a-f]' * 8}.unfinished-*"):
            with suppress(OSError):
                if time.time() - os.path.getmtime(path) > _ABANDONED_SECONDS:
                    self._remove(path, CLAIM)

    def _remove(self, path: str, lock: str) -> None:
        """Remove a folder, unless a process is using it, the file system cannot tell, or it is another user's."""
        with suppress(OSError):
            with open(os.path.join(path, lock), "ab") as stream:
                if not locks.take(stream.fileno()):
                    return
                os.rename(path, doomed := scratch_name(self.family))
            with suppress(FileNotFoundError):
                os.remove(os.path.join(doomed, RECORD))
            shutil.rmtree(doomed)


def _names_in(folder: str) -> list[str]:
    with suppress(OSError):
        return os.listdir(folder)
    return []


def _is_obsolete(part: Joined | None) -> bool:
    """Return whether a part was made from a local file that has since been changed or removed."""
    if part is None or part.file is None or is_url(part.file[0]):
        return False
    try:
        return files.version(part.file[:1]) != part.file[1]
    except OSError as error:
        return isinstance(error, FileNotFoundError)
