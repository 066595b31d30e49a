"""Finding an entry that has the rows which a dataset gives now, among those that have its name."""

import glob
import logging
import os
import shutil
from functools import partial

import numpy as np

from stoker.columns.arrays import Indices
from stoker.dataset.cache.check import Made, Rerun, spread
from stoker.dataset.cache.inputs import Inputs
from stoker.dataset.cache.names import Names
from stoker.dataset.cache.records import Record, Verdict
from stoker.dataset.cache.view import Cached, Origin
from stoker.engine.scan import batch_rows
from stoker.errors import DataError
from stoker.order.spans import Spans
from stoker.views.request import Context, Request

log = logging.getLogger("stoker")


class Entries:
    """A dataset's entries lie at `stem` and a suffix. One of version 1 has another name, and no record."""

    def __init__(self, folder: str, names: Names, now: Inputs, rerun: Rerun) -> None:
        self.stem, self._old = os.path.join(folder, names.entry), os.path.join(folder, names.of_version_1)
        self._now, self._rerun, self._origin = now, rerun, Origin(rerun.batching)
        self._old_verdict: Verdict = "doubtful" if names.unknown else "current"
        # Those that have other rows, and those that cannot be read.
        self.rejected, self._damaged = set[str](), dict[str, Exception]()

    def open(self, path: str) -> Cached:
        return Cached.open(path, self._origin)

    def find(self, is_new: bool = False) -> Cached | None:
        """If an entry `is_new`, it is another rank's. Ranks share it even if the code never gives the same twice."""
        self._damaged.clear()
        found = []
        for path in [*sorted(glob.glob(f"{glob.escape(self.stem)}-*")), self._old]:
            if path in self.rejected or not os.path.isdir(path):
                continue
            try:
                verdict = self._old_verdict if path == self._old else Record.load(path).judge(self._now)
                entry = None if verdict == "stale" else self.open(path)
            except (FileNotFoundError, DataError) as error:
                self._damaged[path] = error
                continue
            if entry is not None and verdict == "current":
                return entry
            found += [entry] if entry else []
        for entry in found:
            if self._agrees_with(entry) or (is_new and self._rerun.is_unsteady()):
                return entry
            self.rejected.add(entry.entry.path)
        return None

    def _agrees_with(self, entry: Cached) -> bool:
        root, batch_of = self._rerun.batching.root, None
        if entry.entry.path == self._old:
            batch_of = partial(_even_batch, batch_rows(root), root.count)
        return self._rerun.agrees_with(partial(_made, entry), spread(root.count), batch_of)

    def discard_damaged(self) -> None:
        """Remove what the last `find` could not read. The caller holds the lock of `stem`."""
        for path, error in self._damaged.items():
            log.warning("making %s again: %s", path, error)
            shutil.rmtree(path, ignore_errors=True)


def _even_batch(size: int, count: int, row: int) -> Indices:
    return np.arange(start := row // size * size, min(start + size, count))


def _made(entry: Cached, base_rows: Indices) -> Made:
    rows, origins = entry.made_from(Spans.of_rows(base_rows)).rows(), entry.entry.origins
    columns = entry.read_whole(Request.of(rows, Context()))
    return Made(columns, origins["first"][rows] if origins else rows, entry.entry.manifest.widened)
