"""Which samples a rank reads at each step. As in DLIO, it owns one range of them, and shuffles only within that."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from stoker import _kernels
from stoker.columns.arrays import Indices, offsets_of
from stoker.order.keys import key
from stoker.support.lazy import cached_property
from stoker.tools.bench import layout
from stoker.tools.bench.settings import Settings, Split


@dataclass(frozen=True)
class Share:
    """One rank's part of one split. Sample g is item `g % n` of file `g // n`, where each file has n.

    If a plugin has counted other numbers of samples, `starts` has the first sample of each file, and then the total.
    """

    settings: Settings
    split: Split
    paths: list[str]
    rank: int
    ranks: int
    chance: int = field(default_factory=lambda: int.from_bytes(os.urandom(8)))
    starts: Indices | None = None
    # The order of the counted files in the latest epoch, as their first samples and the places that those come at.
    _moves: dict[int, tuple[Indices, Indices]] = field(default_factory=dict)

    @cached_property
    def file_bytes(self) -> float:
        return layout.mean_size(self.paths)

    @cached_property
    def samples_per_file(self) -> float:
        return self.split.samples / max(self.split.files, 1)

    @property
    def sample_bytes(self) -> float:
        """Return the bytes of the files for each of their samples."""
        return self.file_bytes / self.samples_per_file

    @cached_property
    def _counts(self) -> dict[str, int]:
        return {} if self.starts is None else dict(zip(self.paths, np.diff(self.starts).tolist(), strict=True))

    def count(self, path: str) -> int:
        return self._counts.get(path, self.settings.num_samples_per_file)

    def locate(self, samples: Any) -> tuple[Any, Any]:
        """Return the numbers of the files that hold one sample or an array of them, and the places there."""
        if self.starts is None:
            places: tuple[Any, Any] = divmod(samples, self.settings.num_samples_per_file)
            return places
        files = self.starts.searchsorted(samples, "right") - 1
        return files, samples - self.starts[files]

    @property
    def samples(self) -> range:
        count = self.split.samples // self.ranks
        return range(self.rank * count, (self.rank + 1) * count)

    @property
    def steps(self) -> int:
        return self.settings.steps(self.split, self.ranks)

    def steps_of(self, worker: int, workers: int) -> range:
        """Return a run of steps for one worker, so that it goes through files of its own. The first have the most."""
        each, more = divmod(self.steps, workers)
        return range(worker * each + min(worker, more), (worker + 1) * each + min(worker + 1, more))

    def at_step(self, epoch: int, step: int) -> Indices:
        size = self.split.batch_size
        return self.at(epoch, np.arange(step * size, (step + 1) * size))

    def at(self, epoch: int, positions: Indices) -> Indices:
        """Return the samples at some rising positions of an epoch."""
        settings, own, each = self.settings, self.samples, math.ceil(self.samples_per_file)
        samples = positions + own.start
        if settings.sample_shuffle != "off":
            # Reading by index goes anywhere. Iterating mixes a file, or a buffer of TFRecords.
            window = settings.shuffle_size if settings.format == "tfrecord" else each
            window = own.stop if settings.sampler == "index" else window
            for number, run in _runs(samples // window) if window > 1 else ():
                first, stop = max(number * window, own.start), min((number + 1) * window, own.stop)
                inside = samples[run] - first
                _kernels.permute(inside, stop - first, self._key(settings.sample_shuffle, epoch, number))
                samples[run] = inside + first
        if self.starts is not None:
            return samples if settings.file_shuffle == "off" else self._among_counted_files(epoch, samples, self.starts)
        first, stop = -(-own.start // each), own.stop // each
        if settings.file_shuffle != "off" and stop > first + 1:
            # A file that is shared with the next rank stays in its place.
            files, items = np.divmod(samples, each)
            whole = (files >= first) & (files < stop)
            moved = files[whole] - first
            _kernels.permute(moved, stop - first, self._key(settings.file_shuffle, epoch, "files"))
            samples[whole] = (moved + first) * each + items[whole]
        return samples

    def by_file(self, samples: Indices) -> Iterator[tuple[str, Indices]]:
        """Yield each file that has some of these samples, with their rising places in it."""
        files, items = self.locate(np.sort(samples))
        return ((self.paths[file], items[run]) for file, run in _runs(files))

    def _among_counted_files(self, epoch: int, samples: Indices, starts: Indices) -> Indices:
        """Shuffle files of different lengths. The rank's part of a file that it shares counts as a file."""
        own = self.samples
        if (moves := self._moves.get(epoch)) is None:
            edges = np.unique(starts.clip(own.start, own.stop))
            order = np.arange(len(edges) - 1)
            _kernels.permute(order, len(order), self._key(self.settings.file_shuffle, epoch, "files"))
            self._moves.clear()
            moves = self._moves[epoch] = edges[order], own.start + offsets_of(np.diff(edges)[order])
        firsts, places = moves
        files = places.searchsorted(samples, "right") - 1
        moved: Indices = firsts[files] + samples - places[files]
        return moved

    def _key(self, shuffle: str, epoch: int, part: int | str) -> int:
        seed = self.settings.seed if shuffle == "seed" else self.chance
        changes = self.settings.seed_change_epoch or shuffle == "random"
        return key(seed, epoch * changes, self.split.name, self.rank, part)


def _runs(values: Indices) -> Iterator[tuple[int, slice]]:
    """Yield the runs of equal items among sorted values."""
    if values[0] == values[-1]:
        return iter([(int(values[0]), slice(None))])
    cuts = [0, *((values[1:] != values[:-1]).nonzero()[0] + 1).tolist(), len(values)]
    return zip(values[cuts[:-1]].tolist(), (slice(*pair) for pair in pairwise(cuts)), strict=True)
