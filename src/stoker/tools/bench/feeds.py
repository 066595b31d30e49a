"""Batches of one split, from Stoker's own readers."""

import math
import time
from collections.abc import Generator
from typing import NamedTuple, Protocol

import numpy as np

from stoker import Dataset, Loader
from stoker.columns.arrays import Array, Indices
from stoker.engine.buffers import Pool
from stoker.tools.bench.formats import format_of
from stoker.tools.bench.order import Share
from stoker.tools.bench.usage import Usage, queued_seconds

_BYTE = np.dtype(np.uint8)


class Fetched(NamedTuple):
    batch: Array | None
    stored: float  # the bytes that its samples take in their files
    stages: dict[str, float]
    reads: int  # that were timed as the stage "read"
    usage: Usage


class Feed(Protocol):
    def start(self) -> None:
        """Prepare, before anything is timed."""

    def batches(self, epoch: int) -> Generator[Fetched, None, None]: ...

    def alone(self, epoch: int, count: int) -> list[Fetched]:
        """Make some batches one after another, so that no two reads are in flight."""

    def finish(self) -> None:
        """Clean up after the last epoch, if all went well."""

    def close(self) -> None: ...


class _Samples:
    """A batch has a row of bytes for each sample, which is cut or padded to the workload's resized length."""

    def __init__(self, share: Share) -> None:
        self._share, self.epoch, settings = share, 1, share.settings
        self.format = None if settings.is_synthetic else format_of(settings)
        self._width = math.prod(settings.resized[0]) * settings.resized[1].itemsize
        self.pool, self._random = Pool(256 << 20), np.random.default_rng([settings.seed, share.rank])
        # The wait for a CPU is dear to ask for, and only a verdict needs it.
        self._queued = queued_seconds if share.split.step_time else lambda: 0.0

    def begin(self, epoch: int) -> None:
        self.epoch = epoch
        if self.format is not None:
            self.format.forget()

    def __len__(self) -> int:
        return self._share.steps * self._share.split.batch_size

    def __getitem__(self, positions: Indices) -> Fetched:
        share, width, clock = self._share, self._width, time.perf_counter
        cpu, queued = time.thread_time(), self._queued()
        began, reading, stored, reads, row, batch = clock(), 0.0, 0.0, 0, 0, None
        if self.format is not None:
            batch = self.pool.allocate((len(positions), width), _BYTE)
            for path, items in share.by_file(share.at(self.epoch, positions)):
                asked = clock()
                samples, size = self.format.read(path, items)
                reading, stored, reads = reading + clock() - asked, stored + size, reads + 1
                for block in [samples] if isinstance(samples, np.ndarray) else (one[None] for one in samples):
                    count, length = block.shape
                    batch[row : row + count, :length] = block[:, :width]
                    if length < width:
                        batch[row : row + count, length:] = 0
                    row += count
        stages = {"read": reading, "collate": clock() - began - reading}
        if share.settings.preprocess_time:
            stages["preprocess"] = share.settings.preprocess_time.draw(self._random, len(positions))
            time.sleep(stages["preprocess"])
        return Fetched(batch, stored, stages, reads, Usage(time.thread_time() - cpu, self._queued() - queued))


class OwnFeed:
    def __init__(self, share: Share, timeout: float) -> None:
        self._batch_size = share.split.batch_size
        self._samples, threads = _Samples(share), share.settings.read_threads
        self._loader = Loader(
            Dataset(self._samples, batched=True),
            share.split.batch_size,
            workers=threads,
            prefetch=share.settings.prefetch,
            world_size=1,
            # A timeout would move the reading to a thread.
            timeout=timeout if threads else None,
        )

    def start(self) -> None:
        pass

    def batches(self, epoch: int) -> Generator[Fetched, None, None]:
        self._samples.begin(epoch)
        yield from self._loader

    def alone(self, epoch: int, count: int) -> list[Fetched]:
        self._samples.begin(epoch)
        steps = np.arange(count * self._batch_size).reshape(count, -1)
        return [self._samples[positions]._replace(batch=None) for positions in steps]

    def finish(self) -> None:
        pass

    def close(self) -> None:
        self._loader.close()
        self._samples.pool.close()
