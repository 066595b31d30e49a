"""Checkpoints: files of random bytes, which each rank writes in order and may read back."""

import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from stoker.errors import DataError
from stoker.storage.files import File
from stoker.storage.remote.urls import Url, is_url
from stoker.tools.bench import cache, shards, stores
from stoker.tools.bench.formats.disk import Disk
from stoker.tools.bench.ledger import ledger_for
from stoker.tools.bench.ranks import Ranks
from stoker.tools.bench.settings import Settings

_PIECE_BYTES = 16 << 20
# A store serves a read of this size over 16 connections.
_REMOTE_READ_BYTES = 64 << 20


class Checkpoints:
    """One rank's part of each checkpoint. It reads back the part of the rank `shift` places after it."""

    def __init__(self, settings: Settings, ranks: Ranks, shift: int) -> None:
        self._settings, self._ranks, self._root = settings, ranks, settings.checkpoint_root
        self._written = shards.files_of(settings, ranks.rank, ranks.size)
        self._read = shards.files_of(settings, (ranks.rank + shift) % ranks.size, ranks.size)
        self._ledger, self._disk = ledger_for(settings, self._root), Disk(settings)
        self.size = sum(self._written.values())
        count = min(self.size, _PIECE_BYTES) // 8 + 1
        self._piece = np.random.SFC64(ranks.rank).random_raw(count) * np.uint64(settings.randomize_tensor)
        # Whether what is read back comes from the storage, and not from this machine's memory.
        self.reads_are_cold = is_url(self._root)
        with suppress(ValueError):
            cache.require_evictable(self._root)
            self.reads_are_cold = True

    def steps_in(self, epoch: int) -> range:
        """Return the steps after which a checkpoint is written."""
        s = self._settings
        if not s.do_train:
            return range(1, s.num_checkpoints_write + 1 if epoch == 1 else 0)
        steps, since = s.steps(s.train, self._ranks.size), epoch - s.checkpoint_after_epoch
        if s.steps_between_checkpoints > 0:
            return range(s.steps_between_checkpoints, steps + 1, s.steps_between_checkpoints)
        return range(steps, steps + (since >= 0 and not since % s.epochs_between_checkpoints))

    def check(self) -> None:
        """Check before the run, so that it does not fail at its end."""
        epochs = range(1, self._settings.epochs + 1)
        if not (count := sum(len(self.steps_in(epoch)) for epoch in epochs)):
            return
        freed = 0
        if is_url(self._root) or os.path.isdir(self._root):
            steps = ((epoch, step) for epoch in epochs for step in self.steps_in(epoch))
            paths = (f"{self._folder(*step)}/{name}" for step in steps for name in self._written)
            freed = self._ledger.require_own(paths, "checkpoint.checkpoint_folder")
        needed = self.size * count - freed + min(freed, self.size)
        self._ledger.require_room(sum(self._ranks.gather(needed)), "the checkpoints")

    def write(self, epoch: int, step: int) -> int:
        """Write this rank's files, and return their size."""
        for name, size in self._written.items():
            path = f"{self._folder(epoch, step)}/{name}"
            self._ledger.write(path, partial(self._pieces, size), size, self._settings.checkpoint_fsync)
        return self.size

    def find(self, step: int) -> list[File]:
        """Return the files that this rank reads of a checkpoint, and drop them from the page cache."""
        folder = self._folder(1, step)
        top = stores.connect(folder, self._settings.storage_options) if is_url(folder) else folder
        files = [
            self._file(top.child(name) if isinstance(top, Url) else f"{top}/{name}", size)
            for name, size in self._read.items()
        ]
        if self.reads_are_cold and not is_url(folder):
            # With a shift, another machine reads these, and must find them written.
            cache.evict(path for name in self._written if os.path.exists(path := f"{folder}/{name}"))
            cache.evict(file.path for file in files)
        return files

    def read(self, files: list[File]) -> int:
        """Read the files that `find` gave, and return their size."""
        for file in files:
            most = _REMOTE_READ_BYTES if file.remote else _PIECE_BYTES
            for start in range(0, file.size, most):
                self._disk.read(file.path, start, min(file.size - start, most))
        return sum(file.size for file in files)

    def _file(self, path: str, size: int) -> File:
        remedy = "write it first with checkpoint.num_checkpoints_write, and the same ranks, model and --scale"
        try:
            file = File.at(path)
        except FileNotFoundError:
            raise FileNotFoundError(f"the checkpoint {path} is not there; {remedy}") from None
        if file.size != size:
            raise DataError(f"{path} has {file.size:,} bytes, and the workload gives it {size:,}; {remedy}")
        return file

    def _pieces(self, size: int) -> Iterator[memoryview]:
        """Yield a file's bytes. Each piece lasts until the next is asked for."""
        for start in range(0, size, _PIECE_BYTES):
            # A word in each page changes, so that storage cannot deduplicate the pieces.
            self._piece[::512] += np.uint64(self._settings.randomize_tensor)
            yield self._piece.view(np.uint8)[: min(size - start, _PIECE_BYTES)].data

    def _folder(self, epoch: int, step: int) -> str:
        return f"{self._root}/global_epoch{epoch}_step{step}"
