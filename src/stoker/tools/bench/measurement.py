"""What a verdict rests on: the sums that each rank keeps, and the figures that follow from those of all ranks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from stoker.tools.bench.feeds import Fetched
from stoker.tools.bench.usage import Ticks, Usage

# An epoch starts with a burst, as every reader asks for a batch at once. Two more rounds show the lasting rate.
_ROUNDS, _FEWEST_STEPS = 3, 8
# CPUs that are busy for more of their time than this are saturated.
SATURATED = 0.85


def steps_needed(ahead: int) -> int:
    """Return the fewest steps of an epoch that show a steady state, with so many batches in flight."""
    return max(_ROUNDS * ahead, _FEWEST_STEPS)


def steady_steps(steps: int, ahead: int) -> range:
    """Return the steps, counted from 1, whose batches were asked for after the epoch's first wait.

    They make whole rounds, since readers that start together deliver together. A shorter epoch has all its steps.
    """
    rounds = steps // ahead
    return range(ahead + 1, rounds * ahead + 1) if rounds > 1 else range(1, steps + 1)


class Meter:
    """Sums one rank's steps of one split, over all epochs."""

    def __init__(self, steps: int, ahead: int) -> None:
        self._ahead, self._steady = ahead, steady_steps(steps, ahead)
        self.sums: dict[str, float] = defaultdict(float)
        self.fewest_steps = steps

    def add_step(self, step: int, fetched: Fetched, compute: float, wait: float, seconds: float) -> None:
        """Add a step that took `seconds` in all. `wait` is the longest that any rank waited for its batch."""
        sums = self.sums
        sums["steps"] += 1
        sums["seconds"] += seconds
        sums["compute"] += compute
        sums["bytes"] += fetched.stored
        sums["reads"] += fetched.reads
        sums["cpu"] += fetched.usage.cpu
        sums["queued"] += fetched.usage.queued
        sums["fetched"] += fetched.usage.fetched
        for stage, spent in fetched.stages.items():
            sums[stage] += spent
        if step > self._ahead:
            sums["late_steps"] += 1
            sums["late_bytes"] += fetched.stored
        if step in self._steady:
            sums["steady_steps"] += 1
            sums["steady_seconds"] += seconds
            sums["steady_compute"] += compute
            sums["steady_wait"] += wait

    def add_process(self, used: Usage) -> None:
        """Add what the rank's own process used during some steps, which includes the threads of a store's client."""
        self.sums["process_cpu"] += used.cpu
        self.sums["process_fetched"] += used.fetched

    def add_machine(self, before: Ticks, after: Ticks) -> None:
        """Add how busy the rank's CPUs were during some steps."""
        self.sums["busy_ticks"] += after.busy - before.busy
        self.sums["ticks"] += after.total - before.total


@dataclass(frozen=True)
class Setup:
    """What the workload asked for, and where it ran. Counts are those of one rank."""

    target: float  # the utilization that passes, as a fraction
    ranks: int
    batch_size: int
    steps: int  # in an epoch
    read_threads: int
    ahead: int  # batches in flight
    cpus: float
    reader: str  # "own", "plugin", "loader" or "synthetic"
    format: str
    samples_per_file: float
    sample_bytes: float | None  # as the workload states it, if the files can be compared with that
    size_spread: float  # the standard deviation of the files' mean size, as a share of it
    due_bytes: float  # what a reader must fetch for each sample
    cacheable: bool  # whether the page cache could have served the reads
    split: str = "train"  # or "eval", as in the key num_files_eval
    cold: bool = False
    remote: bool = False
    scaled: bool = False
    capped: bool = False  # whether total_training_steps ends the epoch

    @property
    def readers(self) -> int:
        return max(self.read_threads, 1)


@dataclass(frozen=True)
class Measurement:
    """Utilizations are fractions, times are seconds and sizes are bytes. Rates are those of all ranks together."""

    steps: int  # in the shortest epoch of any rank
    step_time: float  # the mean compute time
    au: float  # DLIO's figure
    steady_au: float
    waiting_au: float  # what `steady_au` would be if only waits for batches were lost
    samples_per_second: float  # in the steady state
    stored_bytes: float  # of a sample in its file
    read_bytes: float  # for each sample
    late_read_bytes: float  # the same, after the first round of an epoch
    fetched_bytes: float  # for each sample, from the storage and not from the page cache
    batch_time: float  # that a reader takes to make a batch
    cpu_time: float  # the parts of `batch_time` on a CPU, waiting for one, in preprocess_time and in making the batch
    queued_time: float
    preprocess_time: float
    collate_time: float
    cores: float  # that each rank kept busy
    latency: float | None  # of one read, if reads could be timed
    depth: float  # the mean number of reads in flight on each rank
    latency_alone: float | None = None  # of a read with no other in flight, if that was tried
    machine_busy: float = 0.0  # the share of its time that any program had the CPUs, for the rank where that is most


def measured(setup: Setup, ranks: Sequence[Mapping[str, float]], steps: int, au: float, stored: float) -> Measurement:
    """Combine the sums of each rank's `Meter`. `stored` is the size of a sample, where the reader does not tell it."""
    sums: dict[str, float] = defaultdict(float)
    for own in ranks:
        for name, value in own.items():
            sums[name] += value

    def ratio(name: str, to: str = "steps") -> float:
        return sums[name] / sums[to] if sums[to] else 0.0

    sums["busy"] = sums["read"] + sums["preprocess"] + sums["collate"]
    sums["steady_fed"] = sums["steady_compute"] + sums["steady_wait"]
    read = ratio("bytes") / setup.batch_size
    return Measurement(
        steps=steps,
        step_time=ratio("compute"),
        au=au,
        steady_au=ratio("steady_compute", "steady_seconds"),
        waiting_au=ratio("steady_compute", "steady_fed"),
        samples_per_second=ratio("steady_steps", "steady_seconds") * setup.batch_size * setup.ranks,
        stored_bytes=read if setup.reader == "own" else stored,
        read_bytes=read,
        late_read_bytes=ratio("late_bytes", "late_steps") / setup.batch_size,
        fetched_bytes=max(ratio("fetched"), ratio("process_fetched")) / setup.batch_size,
        batch_time=ratio("busy"),
        cpu_time=ratio("cpu"),
        queued_time=min(ratio("queued"), ratio("busy")),  # several threads may wait at once
        preprocess_time=ratio("preprocess"),
        collate_time=ratio("collate"),
        cores=max(ratio("cpu", "seconds"), ratio("process_cpu", "seconds")),
        latency=ratio("read", "reads") or None,
        depth=min(ratio("read", "seconds"), setup.readers),
        machine_busy=max(own.get("busy_ticks", 0) / (own.get("ticks") or 1) for own in ranks),
    )


class Rate(NamedTuple):
    samples: float  # a second
    mib: float  # a second

    def __str__(self) -> str:
        return f"{self.samples:,.1f} samples/s and {self.mib:,.2f} MiB/s"


def measured_rate(run: Measurement) -> Rate:
    """Return the rate in the steady state. Only bytes that were read count, and none counts twice."""
    return Rate(run.samples_per_second, run.samples_per_second * min(run.read_bytes, run.stored_bytes) / 2**20)


def needed_rate(setup: Setup, run: Measurement) -> Rate:
    """Return the rate that keeps the accelerators as busy as the workload asks."""
    samples = setup.target * setup.ranks * setup.batch_size / run.step_time
    size = setup.sample_bytes if setup.sample_bytes and has_other_size(setup, run) else run.stored_bytes
    return Rate(samples, samples * size / 2**20)


def has_other_size(setup: Setup, run: Measurement) -> bool:
    """Return whether the samples in the files are not of the workload's size."""
    if not setup.sample_bytes:
        return False
    share = run.stored_bytes / setup.sample_bytes
    # The size of a plugin's samples is that of their files, with any headers.
    return share < max(0.9 - 3 * setup.size_spread, 0.5) or (share > 2 and setup.reader == "own")


def on_an_idle_machine(setup: Setup, run: Measurement) -> Measurement:
    """Return the run without its readers' waits for a CPU, if they waited while the rank left its CPUs to others."""
    if run.cores > 0.7 * setup.cpus:
        return run
    return replace(run, batch_time=max(run.batch_time - run.queued_time, run.cpu_time), queued_time=0.0)


def cores_needed(run: Measurement) -> float:
    """Return the cores that one accelerator's reading would take, if that accelerator were always busy."""
    return max(run.cpu_time / run.step_time, run.cores / max(run.steady_au, 1e-9))


def capacity(setup: Setup, run: Measurement) -> float:
    """Return the utilization that the readers could sustain if they never rested. It may be above 1.

    It follows from the time that each batch took, so no reading can hide from it in a pause of the loop.
    """
    if not setup.read_threads:
        return run.step_time / (run.step_time + run.batch_time)
    return setup.read_threads * run.step_time / max(run.batch_time, 1e-9)
