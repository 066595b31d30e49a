"""Training and evaluation, with a sleep in the place of the accelerator."""

import time
from collections import defaultdict
from collections.abc import Mapping
from time import perf_counter

import numpy as np

from stoker.messages import counted
from stoker.tools.bench import cache, layout
from stoker.tools.bench.checkpoints import Checkpoints
from stoker.tools.bench.display import Display
from stoker.tools.bench.feeds import Feed
from stoker.tools.bench.metrics import Block, Saved, by_epoch
from stoker.tools.bench.order import Share
from stoker.tools.bench.ranks import Ranks
from stoker.tools.bench.settings import Settings


class Loop:
    """One rank's run. Its times count from `origin`, at which all ranks met."""

    def __init__(self, settings: Settings, ranks: Ranks, display: Display, cold: bool) -> None:
        self._settings, self._ranks, self._display, self._cold = settings, ranks, display, cold
        self._random = np.random.default_rng([settings.seed, ranks.rank, 1])
        self.blocks: list[Block] = []
        self.saved: list[Saved] = []
        self.stages: dict[str, float] = defaultdict(float)

    def run(self, feeds: Mapping[str, tuple[Share, Feed]], checkpoints: Checkpoints | None) -> None:
        settings = self._settings
        self._ranks.barrier()
        self.origin, self._zero = time.time(), perf_counter()
        for epoch in range(1, settings.epochs + 1):
            if "train" in feeds:
                self._pass(*feeds["train"], epoch, checkpoints)
            elif checkpoints:
                for step in checkpoints.steps_in(epoch):
                    time.sleep(max(settings.time_between_checkpoints, 0))
                    self._save(checkpoints, epoch, step)
            if settings.evaluates_after(epoch):
                self._pass(*feeds["valid"], epoch, None)

    def _pass(self, share: Share, feed: Feed, epoch: int, checkpoints: Checkpoints | None) -> None:
        settings, ranks, split, zero = self._settings, self._ranks, share.split, self._zero
        trains, due = split.name == "train", checkpoints.steps_in(epoch) if checkpoints else range(0)
        title = f"{'Epoch' if trains else 'Evaluation after epoch'} {epoch} of {settings.epochs}"
        if self._cold:
            self._evict(share)
        blocks, block, steps, stored = list[Block](), None, 0, 0.0
        with self._display.task(title, share.steps) as advance:
            ranks.barrier()
            batches = feed.batches(epoch)
            for step in range(1, share.steps + 1):
                asked = perf_counter() - zero
                if block is None:
                    blocks.append(
                        block := Block(epoch, f"block{len(blocks) + 1}" if trains else "eval", asked, split.batch_size)
                    )
                if (fetched := next(batches, None)) is not None:
                    block.load.append(perf_counter() - zero - asked)
                    if seconds := split.step_time.draw(self._random):
                        time.sleep(seconds)
                    block.proc.append(perf_counter() - zero - asked)
                    block.starts.append(asked)
                    block.compute.append(seconds)
                    steps, stored = step, stored + fetched.stored
                    block.stored += fetched.stored
                    for stage, spent in fetched.stages.items():
                        self.stages[stage] += spent
                # This stands for the all-reduce, and ends the epoch everywhere if a plugin runs dry.
                if not all(ranks.gather(fetched is not None) if trains else [fetched]):
                    break
                block.seconds = perf_counter() - zero - block.began
                if checkpoints and step in due:
                    self._save(checkpoints, epoch, step)
                    block = None
                advance(1)
            if steps == share.steps:
                next(batches, None)
            batches.close()
        for one in blocks:
            one.seconds = max(one.seconds, sum(one.proc))
        if settings.has_plugin:
            # A plugin also reads its modules, and may read a file again for each sample in it.
            each = layout.mean_size(share.paths) / settings.num_samples_per_file
            for one in blocks:
                one.stored = min(stored / max(steps, 1), each * split.batch_size) * len(one.proc)
        self.blocks += blocks
        counts, figures = zip(*ranks.gather((steps, by_epoch(blocks, settings)[0])), strict=True)
        if (fewest := min(counts)) < share.steps:
            short = f"the plugin gave {fewest:,} of the {share.steps:,} batches that were due in an epoch"
            if not fewest:
                raise ValueError(f"{short}; its next() must yield one for each batch_size samples")
            self._display.warn(short)
        au, samples, size = np.sum(figures, axis=0)
        self._display.say(
            f"{title}: {counted(fewest, 'step')}, AU {au / ranks.size:.1f}%, {samples:,.1f} samples/s, "
            f"{size / 2**20:,.1f} MiB/s"
        )

    def _evict(self, share: Share) -> None:
        each, own = self._settings.num_samples_per_file, share.samples
        paths = share.paths if self._settings.has_plugin else share.paths[own.start // each : -(-own.stop // each)]
        self._ranks.barrier()
        cache.evict(paths)

    def _save(self, checkpoints: Checkpoints, epoch: int, step: int) -> None:
        began = perf_counter()
        checkpoints.write(epoch, step)
        self.saved.append(Saved(epoch, began - self._zero, perf_counter() - began, checkpoints.size))
        self._ranks.barrier()
