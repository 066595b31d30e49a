"""Trials of the settings as given and of likely changes, within a budget of time."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter

from stoker.dataset.dataset import Dataset
from stoker.tools.profiling.settings import Settings, other_batches, rows_of, same_batches
from stoker.tools.profiling.trial import Trial, measure

# A change must be this much faster, in each of its runs, than the best run without it.
GAIN = 1.15
# A cheaper change is preferred to the fastest if it has this much of its speed.
_AS_FAST = 0.93
# Shares of the time, for the first trial and for each later one.
_FIRST, _LATER = 0.3, 0.07
# A loop that waits for less of its time than this has nothing to gain.
_KEEPS_UP = 0.05

# Is told the share of the time that has gone, what is running, and its rows a second.
Watch = Callable[[float, str, float], None]


@dataclass
class Study:
    dataset: Dataset
    given: Settings
    step: float
    # Every run of each of the settings, in the order they were first tried.
    trials: dict[Settings, list[Trial]] = field(default_factory=dict)
    # Why each of the others has no figure.
    untried: dict[Settings, str] = field(default_factory=dict)
    # The best change that leaves the batches as they were, and a further one that does not.
    better: Settings | None = None
    bolder: Settings | None = None
    # The settings as given with no step, where the loader kept up with it.
    alone: Trial | None = None
    # How many tasks wanted a core before it began.
    load: float = field(default_factory=lambda: os.getloadavg()[0])

    @property
    def first(self) -> Trial:
        return self.trials[self.given][0]

    @property
    def keeps_up(self) -> bool:
        return bool(self.step) and self.first.waiting <= _KEEPS_UP

    def label(self, settings: Settings) -> str:
        return settings.written(self.given) or "as given"

    def rates(self, settings: Settings) -> list[float]:
        return [trial.rate for trial in self.trials.get(settings, ())]

    def beats(self, one: Settings, other: Settings) -> bool:
        return min(self.rates(one), default=0) > GAIN * max(self.rates(other))


class _Bench:
    def __init__(self, study: Study, seconds: float, watch: Watch) -> None:
        self._study, self._seconds, self._watch = study, seconds, watch
        self._began, self._seed = perf_counter(), 0

    @property
    def _left(self) -> float:
        return self._began + self._seconds - perf_counter()

    def run(self, settings: Settings, step: float, share: float, limit: float | None = None) -> Trial | None:
        """Each has a seed of its own, so as not to read just what the last one left in the page cache."""
        label = self._study.label(settings)
        watch = partial(self._tell, label + ", with no step" * (step != self._study.step))
        self._seed += 1
        limit = self._left if limit is None else limit
        return measure(self._study.dataset, settings, self._seed - 1, step, share * self._seconds, limit, watch)

    def _tell(self, label: str, rate: float) -> None:
        self._watch(min(1 - self._left / self._seconds, 1), label, rate)

    def attempt(self, settings: Settings, spare: int) -> bool:
        """Leave time for `spare` more trials. A change that fails is noted: a reader may not suit processes."""
        study, slot = self._study, _LATER * self._seconds
        trial, limit = None, self._left - spare * slot
        try:
            if limit < slot:
                problem = "there was no time left; raise --seconds"
            else:
                trial = self.run(settings, study.step, _LATER, min(limit, 4 * slot + 2 * study.first.steps.wait[0]))
                problem = "no batch came in its time; raise --seconds"
        except Exception as error:
            if settings == study.given:
                raise
            problem = f"it failed with {type(error).__name__}: {error}"
        if trial is not None:
            study.trials.setdefault(settings, []).append(trial)
        elif settings not in study.trials:
            study.untried[settings] = problem
        return trial is not None

    def winner(self, changes: list[Settings], holder: Settings) -> Settings | None:
        """Return the first change that is about as fast as any, if it beats the holder twice.

        The holder runs again in between, since a change may only have found the data cached, or the machine quiet.
        """
        study = self._study
        tried = [settings for settings in changes if self.attempt(settings, spare=2)]
        if not (gains := [settings for settings in tried if study.beats(settings, holder)]):
            return None
        gains = [settings for settings in gains if study.trials[settings][0].waiting <= _KEEPS_UP] or gains
        fastest = max(study.rates(settings)[0] for settings in gains)
        best = next(settings for settings in gains if study.rates(settings)[0] >= _AS_FAST * fastest)
        if not (self.attempt(holder, spare=0) and (not study.beats(best, holder) or self.attempt(best, spare=0))):
            study.untried[best] = "there was no time to confirm its gain; raise --seconds"
            return None
        return best if study.beats(best, holder) else None


def run_study(dataset: Dataset, given: Settings, step: float, seconds: float, tune: bool, watch: Watch) -> Study:
    """Take at most about `seconds`."""
    if rows_of(dataset) == 0:
        raise ValueError("the data has no rows, so there is nothing to time; check the path")
    study = Study(dataset, given, step)
    bench = _Bench(study, seconds, watch)
    if (first := bench.run(given, step, _FIRST if tune else 1)) is None:
        raise TimeoutError(f"no step ended within {seconds:g} s; raise --seconds, or lower --batch-size or --memory")
    study.trials[given] = [first]
    if tune and study.keeps_up:
        study.alone = bench.run(given, 0, 2 * _LATER)
    elif tune:
        study.better = bench.winner(same_batches(dataset, given, bool(step)), given)
        best = study.better or given
        if not step or study.trials[best][-1].waiting > _KEEPS_UP:
            study.bolder = bench.winner(other_batches(dataset, best, bool(step), first.decode_ratio), best)
    return study
