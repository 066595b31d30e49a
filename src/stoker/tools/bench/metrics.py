"""What one rank measured, and the figures that follow from it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from stoker.tools.bench.settings import Settings


class Figures(NamedTuple):
    au: float  # in per cent
    samples: float  # a second
    bytes: float  # a second


@dataclass
class Block:
    """Steps with no checkpoint between them. `compute` is the time that was asked for, and `proc` is as measured."""

    epoch: int
    name: str  # "block1" and so on, or "eval"
    began: float
    batch_size: int
    seconds: float = 0.0
    starts: list[float] = field(default_factory=list)
    load: list[float] = field(default_factory=list)
    compute: list[float] = field(default_factory=list)
    proc: list[float] = field(default_factory=list)
    stored: float = 0.0

    def figures(self, settings: Settings) -> Figures:
        """Utilization leaves out the first step, as in DLIO. Rates leave out steps only if the workload says so."""
        first, last, count = settings.exclude_start_steps, settings.exclude_end_steps, len(self.proc)
        window = range(1 if first is None else first, count - (last or 0)) or range(count)
        inside = slice(window.start, window.stop)
        seconds = self.seconds - sum(self.proc) + sum(self.proc[inside])
        if not count or seconds <= 0:
            return Figures(0.0, 0.0, 0.0)
        whole = (first, last) == (None, None) or self.name == "eval"
        steps = count / self.seconds if whole else len(window) / seconds
        return Figures(100 * sum(self.compute[inside]) / seconds, steps * self.batch_size, steps * self.stored / count)


class Transfer(NamedTuple):
    """One rank's writing or reading of a checkpoint."""

    epoch: int
    began: float
    seconds: float
    size: int


def by_epoch(blocks: list[Block], settings: Settings) -> list[Figures]:
    """Each is the mean of its blocks, weighted by their steps."""
    epochs: dict[int, list[Block]] = {}
    for block in blocks:
        epochs.setdefault(block.epoch, []).append(block)
    result = []
    for own in epochs.values():
        steps = max(sum(len(block.proc) for block in own), 1)
        weighted = [[value * len(block.proc) / steps for value in block.figures(settings)] for block in own]
        result.append(Figures(*map(sum, zip(*weighted, strict=True))))
    return result
