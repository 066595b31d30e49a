"""Making the parts that a dataset lacks, together with any other processes that want the same."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import islice

import numpy as np

from stoker.columns import batch
from stoker.columns.arrays import Indices
from stoker.dataset.cache.batches import Task
from stoker.dataset.cache.check import Made, Rerun, spread
from stoker.dataset.cache.inputs import Inputs
from stoker.dataset.cache.names import Names
from stoker.dataset.cache.records import Record
from stoker.dataset.cache.stock import Holder, Stock, Workspace
from stoker.engine.options import Workers
from stoker.errors import DataError
from stoker.messages import listing
from stoker.order.spans import Spans
from stoker.sources.cache.parts import SUFFIX, Damaged, PartWriter
from stoker.sources.cache.pieces import Piece, Stretch
from stoker.views.flows import Chunk

log = logging.getLogger("stoker")

# A claim should take this long, or so many times what it costs to begin one. It grows by at most this factor.
_CLAIM_SECONDS, _CLAIM_STARTS, _GROWTH = 1.0, 10, 8
_SHORTEST_WAIT, _LONGEST_WAIT, _QUIET_WAIT = 0.02, 1.0, 30.0


class Work:
    """One call's share. `tasks` and `parts` are those of the whole dataset, in order."""

    def __init__(self, folder: str, names: Names, now: Inputs, rerun: Rerun, rejected: Iterable[str]) -> None:
        self.names, self.now, self.batching, self._rerun = names, now, rerun.batching, rerun
        self.tasks = list(self.batching.tasks())
        self.parts = [names.of_part(np.arange(task.start, task.stop), task.size) for task in self.tasks]
        self._wanted = {part.key: task for part, task in zip(self.parts, self.tasks, strict=True)}
        self.stock, self._has_run = Stock(os.path.join(folder, names.family), now), False
        self._columns: list[str] | None = None
        with self.stock.locked():
            self.workspace = Workspace(self.stock.family, Record(now.digests, now.digests, now.opaque))
            self.stock.refresh(set(rejected))
        self._own = self.stock.holders[self.workspace.path]
        self._own.verdict, self._own.is_checked = "current", True

    def close(self) -> None:
        with self.stock.locked():
            self.workspace.close()

    def record(self) -> Record:
        """Return the record of the code as it is now. What moved when others ran it counts as moving here too."""
        after = self.names.inputs()
        moving = (path for holder in self.stock.usable for path in holder.record.moving)
        moved = {path: "" for path in moving if after.digests.get(path) == self.now.digests.get(path)}
        return Record(self.now.digests, after.digests | moved, self.now.opaque or after.opaque)

    def make_missing(self, workers: Workers, show: Callable[[int], None]) -> None:
        """Return once every part exists. Those of a process that dies are taken over."""
        most, waited = 1, 0.0
        while True:
            self.check(peers=False)
            began = time.monotonic()
            missing, keys = self._claim(most)
            if not missing:
                return
            show(done := self.batching.base.count - sum(map(self._rows_of, missing)))
            if keys:
                starting = self._make(keys, workers, show, done) - began
                seconds = max(_CLAIM_SECONDS, _CLAIM_STARTS * starting)
                most, waited = math.ceil(len(keys) * min(seconds / (time.monotonic() - began), _GROWTH)), 0.0
                continue
            time.sleep(pause := min(_SHORTEST_WAIT + waited / 10, _LONGEST_WAIT))
            if waited < _QUIET_WAIT <= (waited := waited + pause):
                log.warning("waiting for other processes to finish %d parts of %s", len(missing), self.stock.family)

    def _rows_of(self, key: str) -> int:
        return self._wanted[key].stop - self._wanted[key].start

    def _claim(self, most: int) -> tuple[list[str], list[str]]:
        """Return the keys of the parts that nobody has finished, and of those that this process is now to make."""
        with self.stock.locked():
            self.workspace.claim([])
            self.stock.refresh()
            done = set[str]().union(*(holder.keys for holder in self.stock.usable))
            claims = [one.claim for one in self.stock.usable if one.claim is not None and one is not self._own]
            missing, claimed = [key for key in self._wanted if key not in done], set[str]().union(*claims)
            free = [key for key in missing if key not in claimed]
            # Claims shrink as the end nears, so that all the processes reach it together.
            keys = free[: min(most, math.ceil(len(free) / (2 * len(claims) + 1)))]
            self.workspace.claim(keys)
        return missing, keys

    def _make(self, keys: Sequence[str], workers: Workers, show: Callable[[int], None], done: int) -> float:
        """Make some parts. Return the time at which the first batch was ready."""
        for key in self._own.lost.intersection(keys) & self._own.loose:
            raise DataError(f"{self._own.file_of(key)} was damaged as soon as it was written; choose another disk")
        tasks, first = [self._wanted[key] for key in keys], 0.0
        with closing(self.batching.made(tasks, workers)) as made:
            for key, task in zip(keys, tasks, strict=True):
                with closing(PartWriter(self._own.file_of(key))) as writer:
                    for ends, chunk in islice(made, None if self.batching.is_stream else len(task.batches)):
                        first = first or time.monotonic()
                        if len(chunk.origins):
                            writer.append(self._stretch(ends, chunk).shifted(-task.start), int(ends[0]) - task.start)
                        show(done := done + int(ends[1] - ends[0]) + 1)
                    if not self._has_run:  # others must know what moves before they can use a part
                        self._has_run = True
                        self.record().save(self.workspace.path)
                    writer.finish()
                self._own.lost.discard(key)
        return first

    def _stretch(self, ends: Indices, chunk: Chunk) -> Stretch:
        root, is_exact, columns = self.batching.root, self.batching.is_exact, {}

        def describe(place: int) -> str:
            where = root.locate(int(chunk.origins[place] if is_exact else ends[0]))
            return where if is_exact else f"the batch that starts with {where}"

        self._columns = self._columns or list(chunk.columns)
        if not chunk.columns:
            raise DataError(f"there are no columns in {describe(0)}; a cache needs at least one")
        require_same_columns(self._columns, chunk.columns, partial(describe, 0))
        for name, column in chunk.columns.items():
            # The width of fixed strings that the user's code makes may change.
            is_text = root.schema is None and isinstance(column, np.ndarray) and column.dtype.kind in "SU"
            columns[name] = Piece.of(name, np.asarray(column).tolist() if is_text else column, describe)
        count = len(chunk.origins)
        origins = [chunk.origins] if is_exact else [np.full(count, end) for end in ends]
        return Stretch(columns, dict(zip(self.batching.origins, origins, strict=False)))

    def check(self, peers: bool) -> None:
        """Run a few rows of each doubtful holder again. Only the process that joins the parts checks its `peers`."""
        for holder in self.stock.usable:
            if holder.is_checked or (holder.is_peer and not peers) or not (keys := holder.keys & self._wanted.keys()):
                continue
            if not holder.is_peer and holder.record.moving and self._rerun.depends_on_history:
                holder.verdict, holder.is_checked = "stale", True
            elif holder.verdict == "current":
                holder.is_checked = True
            else:
                with suppress(Damaged):
                    agrees = self._agrees_with(holder, keys) or (holder.is_peer and self._rerun.is_unsteady())
                    holder.verdict, holder.is_checked = "current" if agrees else "stale", True

    def _agrees_with(self, holder: Holder, common: set[str]) -> bool:
        keys = sorted(common, key=self._wanted.__getitem__)
        starts, stops, _ = np.array([self._wanted[key] for key in keys]).T
        held = Spans(starts, stops)

        def stored(rows: Indices) -> Made:
            found: list[Made] = []
            for at in np.unique(starts.searchsorted(rows, "right") - 1).tolist():
                with holder.reading(keys[at]):
                    found += _chosen(holder.part(keys[at]).stretches(), self._wanted[keys[at]], rows)
            names = found[0].columns if found else ()
            columns = {name: batch.join([made.columns[name] for made in found]) for name in names}
            return Made(columns, np.concatenate([rows[:0], *(made.origins for made in found)]))

        return self._rerun.agrees_with(stored, held.at(spread(len(held))))

    def holders_of_parts(self) -> list[Holder] | None:
        """Return a holder that has been found right for each part, or None if some part has none after all."""
        self.check(peers=True)
        found = {key: one for one in self.stock.usable if one.verdict == "current" for key in one.keys}
        return [found[part.key] for part in self.parts] if found.keys() >= self._wanted.keys() else None

    def discard(self) -> None:
        """Remove the parts that this call has made."""
        for name in os.listdir(self.workspace.path):
            if name.endswith(SUFFIX):
                os.remove(os.path.join(self.workspace.path, name))


def require_same_columns(first: Iterable[str], other: Iterable[str], describe: Callable[[], str]) -> None:
    if set(first) != set(other):
        raise DataError(
            f"some rows have the columns {listing(first)} and others {listing(other)}, as in {describe()}; "
            "make them agree"
        )


def _chosen(stretches: Iterable[Stretch], task: Task, rows: Indices) -> Iterable[Made]:
    """Yield the rows of a part that were made from some rows of the base."""
    before = 0
    for stretch in stretches:
        origins = task.start + stretch.origins.get("first", before + np.arange(stretch.rows))
        before += stretch.rows
        places = Spans.of_rows(np.flatnonzero(np.isin(origins, rows)))
        for start, stop in zip(places.starts.tolist(), places.stops.tolist(), strict=True):
            columns = {name: piece.column() for name, piece in stretch.cut(start, stop).columns.items()}
            yield Made(columns, origins[start:stop])
