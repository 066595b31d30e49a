"""Plain checkpoints: files of the sizes that the workload gives, written in order."""

import os
from collections.abc import Iterator

import numpy as np

from stoker.tools.bench.ledger import Ledger
from stoker.tools.bench.ranks import Ranks
from stoker.tools.bench.settings import Settings

_PIECE_BYTES = 16 << 20


class Checkpoints:
    def __init__(self, settings: Settings, ranks: Ranks) -> None:
        self._settings, self._ranks, s = settings, ranks, settings
        self._ledger = Ledger(os.path.abspath(os.path.expanduser(os.path.join(s.storage_root, s.checkpoint_folder))))
        # DLIO keeps two tensors for each group, and one for all of them.
        sizes = {"model_states": s.model_size, "optim_states": 3 * sum(s.optimization_groups)}
        sizes |= {f"layer_{layer}": sum(s.layer_parameters) for layer in range(s.num_layers)}
        writes, ending = s.checkpoint_type == "all_ranks" or not ranks.rank, "pt" if s.framework == "pytorch" else "pb"
        self._sizes = {f"{name}-{ranks.rank}.{ending}": size for name, size in sizes.items() if size and writes}
        self.size = sum(self._sizes.values())
        count = min(self.size, _PIECE_BYTES) // 8 + 1
        self._piece = np.random.SFC64(ranks.rank).random_raw(count) * np.uint64(s.randomize_tensor)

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
        freed = 0
        if os.path.isdir(self._ledger.root):
            paths = (path for epoch in epochs for step in self.steps_in(epoch) for path, _ in self._files(epoch, step))
            freed = self._ledger.require_own(paths, "checkpoint.checkpoint_folder")
        needed = self.size * sum(len(self.steps_in(epoch)) for epoch in epochs) - freed
        self._ledger.require_room(sum(self._ranks.gather(needed + min(freed, self.size))), "the checkpoints")

    def write(self, epoch: int, step: int) -> None:
        for path, size in self._files(epoch, step):
            with self._ledger.writing(path) as unfinished, open(unfinished, "wb") as file:
                for start in range(0, size, _PIECE_BYTES):
                    # A word in each page changes, so that storage cannot deduplicate the pieces.
                    self._piece[::512] += np.uint64(self._settings.randomize_tensor)
                    file.write(self._piece.view(np.uint8)[: min(size - start, _PIECE_BYTES)].data)
                if self._settings.checkpoint_fsync:
                    file.flush()
                    os.fsync(file.fileno())
        if self._settings.checkpoint_rank_sync:
            self._ranks.barrier()

    def _files(self, epoch: int, step: int) -> Iterator[tuple[str, int]]:
        folder = f"{self._ledger.root}/global_epoch{epoch}_step{step}"
        return ((f"{folder}/{name}", size) for name, size in self._sizes.items())
