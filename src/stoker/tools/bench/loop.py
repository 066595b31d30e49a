"""Training and evaluation, with a sleep in the place of the accelerator."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from stoker.messages import counted
from stoker.tools.bench import cache
from stoker.tools.bench.checkpoints import Checkpoints
from stoker.tools.bench.display import Display
from stoker.tools.bench.feeds import Feed
from stoker.tools.bench.measurement import Meter
from stoker.tools.bench.metrics import Block, Transfer, by_epoch
from stoker.tools.bench.order import Share
from stoker.tools.bench.ranks import Ranks
from stoker.tools.bench.settings import Settings
from stoker.tools.bench.usage import Counter, Ticks

_LONE_BATCHES = 3


class Loop:
    """One rank's run. Its times count from `origin`, at which all ranks met."""

    def __init__(self, settings: Settings, ranks: Ranks, display: Display, cold: bool) -> None:
        self._settings, self._ranks, self._display, self._cold = settings, ranks, display, cold
        self._random = np.random.default_rng([settings.seed, ranks.rank, 1])
        self.blocks: list[Block] = []
        self.saved: list[Transfer] = []
        self.loaded: list[Transfer] = []
        self.meters: dict[str, Meter] = {}
        self.stages: dict[str, float] = defaultdict(float)

    def run(self, feeds: Mapping[str, tuple[Share, Feed]], checkpoints: Checkpoints | None) -> None:
        settings = self._settings
        self.meters = {name: Meter(share.steps, settings.ahead) for name, (share, _) in feeds.items()}
        self._ranks.barrier()
        self.origin, self._zero = time.time(), perf_counter()
        for epoch in range(1, settings.epochs + 1):
            if "train" in feeds:
                self._pass(*feeds["train"], epoch, checkpoints)
            elif checkpoints and epoch == 1:
                self._only_checkpoints(checkpoints)
            if settings.evaluates_after(epoch):
                self._pass(*feeds["valid"], epoch, None)

    def lone_latency(self, share: Share, feed: Feed) -> float | None:
        """Return the time that a read takes on rank 0 while all other readers rest."""
        self._evict(share)
        self._ranks.barrier()
        batches = [] if self._ranks.rank else feed.alone(self._settings.epochs + 1, min(_LONE_BATCHES, share.steps))
        reads = sum(one.reads for one in batches)
        latency: float | None = self._ranks.gather(
            sum(one.stages["read"] for one in batches) / reads if reads else None
        )[0]
        return latency

    def _only_checkpoints(self, checkpoints: Checkpoints) -> None:
        pause, writes, reads = (
            max(self._settings.time_between_checkpoints, 0),
            checkpoints.steps_in(1),
            self._settings.num_checkpoints_read,
        )
        with self._display.task("Checkpoints", len(writes) + max(reads, 0)) as advance:
            for step in writes:
                time.sleep(pause)
                self.saved.append(self._transfer(1, partial(checkpoints.write, 1, step)))
                advance(1)
            for step in range(1, reads + 1):
                time.sleep(pause)
                self.loaded.append(self._transfer(1, partial(checkpoints.read, checkpoints.find(step))))
                advance(1)

    def _pass(self, share: Share, feed: Feed, epoch: int, checkpoints: Checkpoints | None) -> None:
        settings, ranks, split, zero = self._settings, self._ranks, share.split, self._zero
        trains, due = split.name == "train", checkpoints.steps_in(epoch) if checkpoints else range(0)
        title = f"{'Epoch' if trains else 'Evaluation after epoch'} {epoch} of {settings.epochs}"
        meter, counter = self.meters[split.name], Counter()
        self._evict(share)
        blocks, block, steps, stored, last = list[Block](), None, 0, 0.0, 0.0
        with self._display.task(title, share.steps) as advance:
            ranks.barrier()
            ticks, before, batches = Ticks.now(), counter.read(), feed.batches(epoch)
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
                wait = None if fetched is None else block.load[-1]
                waits: list[Any] = ranks.gather(wait) if trains else [wait]
                if fetched is None or None in waits:
                    break
                ended = perf_counter() - zero
                block.seconds = ended - block.began
                meter.add_step(step, fetched, seconds, max(waits), ended - (last if len(block.proc) > 1 else asked))
                last = ended
                if checkpoints and step in due:
                    meter.add_process(counter.read().since(before))
                    meter.add_machine(ticks, Ticks.now())
                    self.saved.append(self._transfer(epoch, partial(checkpoints.write, epoch, step)))
                    ticks, before = Ticks.now(), counter.read()
                    block = None
                advance(1)
            meter.add_process(counter.read().since(before))
            meter.add_machine(ticks, Ticks.now())
            if steps == share.steps:
                next(batches, None)
            batches.close()
        for one in blocks:
            one.seconds = max(one.seconds, sum(one.proc))
        if settings.has_plugin:
            # A plugin also reads its modules, and may read a file again for each sample in it.
            for one in blocks:
                one.stored = min(stored / max(steps, 1), share.sample_bytes * split.batch_size) * len(one.proc)
        self.blocks += blocks
        counts, figures = zip(*ranks.gather((steps, by_epoch(blocks, settings)[0])), strict=True)
        if (fewest := min(counts)) < share.steps:
            short = f"the plugin gave {fewest:,} of the {share.steps:,} batches that were due in an epoch"
            if not fewest:
                raise ValueError(f"{short}; its next() must yield one for each batch_size samples")
            self._display.warn(short)
            meter.fewest_steps = min(meter.fewest_steps, fewest)
        au, samples, size = np.sum(figures, axis=0)
        self._display.say(
            f"{title}: {counted(fewest, 'step')}, AU {au / ranks.size:.1f}%, {samples:,.1f} samples/s, "
            f"{size / 2**20:,.1f} MiB/s"
        )

    def _evict(self, share: Share) -> None:
        if not self._cold:
            return
        each, own = self._settings.num_samples_per_file, share.samples
        paths = share.paths if self._settings.has_plugin else share.paths[own.start // each : -(-own.stop // each)]
        self._ranks.barrier()
        cache.evict(paths)

    def _transfer(self, epoch: int, work: Callable[[], int]) -> Transfer:
        """Time the writing or the reading of a checkpoint, which all ranks start together."""
        self._ranks.barrier()
        began, size = perf_counter(), work()
        if self._settings.checkpoint_rank_sync:
            self._ranks.barrier()
        transfer = Transfer(epoch, began - self._zero, perf_counter() - began, size)
        self._ranks.barrier()
        return transfer
