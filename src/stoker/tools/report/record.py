"""The record of one run. All of its words are plain text, and all of its times are seconds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray

Seconds = NDArray[np.float64]


class Steps:
    """One rank's steps, in order. Each waits for its batch from `start`, and then computes.

    All ranks share a clock, which may have any zero. Time between steps, as at a barrier, is neither wait nor compute.
    """

    def __init__(self, start: ArrayLike, wait: ArrayLike, compute: ArrayLike) -> None:
        self.start, self.wait, self.compute = columns = [np.asarray(x, np.float64) for x in (start, wait, compute)]
        if self.start.ndim != 1 or not self.start.shape == self.wait.shape == self.compute.shape:
            raise ValueError(f"each step needs a start, a wait and a compute time; got {[x.shape for x in columns]}")
        if not all(np.isfinite(x).all() for x in columns) or (self.wait < 0).any() or (self.compute < 0).any():
            raise ValueError("the times of steps must be finite, and no duration may be negative")
        if (np.diff(self.start) < 0).any():
            raise ValueError("steps must be in the order in which they started")

    def __len__(self) -> int:
        return len(self.start)

    def edges(self) -> tuple[Seconds, Seconds, Seconds]:
        """Return when each step began, got its batch and ended. None runs into the next, as rounded times can."""
        following = np.append(self.start[1:], np.inf)[: len(self)]
        fetched = np.minimum(self.start + self.wait, following)
        return self.start, fetched, np.minimum(fetched + self.compute, following)


@dataclass(frozen=True)
class Bars:
    """A further chart, such as the speed of each setting that was tried. The bar called `marked` stands out."""

    title: str
    unit: str
    values: Mapping[str, float]
    marked: str | None = None
    note: str = ""


@dataclass(frozen=True)
class Run:
    title: str
    verdict: str
    facts: Mapping[str, str]
    ranks: Sequence[Steps]
    stages: Mapping[str, float]
    charts: Sequence[Bars] = ()
    warnings: Sequence[str] = ()
    # Whether the verdict is good news, if it is either.
    passed: bool | None = field(default=None, kw_only=True)
    # Whether the run could prove neither.
    inconclusive: bool = field(default=False, kw_only=True)
    # These come straight after the verdict: what to change, and the charts and figures that it rests on.
    advice: Sequence[str] = field(default=(), kw_only=True)
    key_charts: Sequence[Bars] = field(default=(), kw_only=True)
    figures: Mapping[str, str] = field(default_factory=dict, kw_only=True)

    def span(self) -> tuple[float, float]:
        """Return the span from the start of the first step to the end of the last."""
        ranks = [steps for steps in self.ranks if len(steps)]
        first = min((steps.start[0] for steps in ranks), default=0)
        last = max((steps.start[-1] + steps.wait[-1] + steps.compute[-1] for steps in ranks), default=0)
        return float(first), float(last)
