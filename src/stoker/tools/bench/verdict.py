"""The judgement of a run. It is pure arithmetic on what was measured.

A pass needs a steady state, the needed rate in it, and bytes that really came from the storage. Whatever could only
have flattered a run leaves a miss standing, and turns a pass into "inconclusive".
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from stoker.messages import counted, size_text
from stoker.tools.bench import advice
from stoker.tools.bench.measurement import (
    Measurement,
    Setup,
    capacity,
    cores_needed,
    has_other_size,
    measured_rate,
    needed_rate,
    on_an_idle_machine,
    steps_needed,
)

# The least shares of a sample's bytes that must have been read: in all, and after the first round of an epoch.
_LEAST_READ, _LEAST_READ_LATE = 0.8, 0.4


class Verdict(NamedTuple):
    # A run that has no rate to meet is only "measured".
    outcome: Literal["pass", "miss", "inconclusive", "measured"]
    sentence: str
    advice: list[str]


def judge(setup: Setup, run: Measurement) -> Verdict:
    speed = measured_rate(run)
    if not run.step_time:
        remedy = "With no compute time there is no rate to meet. For a verdict, set the time of a step."
        return Verdict("measured", f"Measured: the readers gave {speed}.", [*_unread(setup, run), remedy])
    asked = f"the {100 * setup.target:g}% asked for ({needed_rate(setup, run)})"
    au = min(run.au, run.steady_au) if run.steps >= steps_needed(setup.ahead) else run.au
    busy = f"{counted(setup.ranks, 'accelerator')} {'was' if setup.ranks == 1 else 'were'} {percent(au)} busy"
    doubts = list(_other_data(setup, run))
    if au >= setup.target:
        doubts += [*_unsteady(setup, run), *_unread(setup, run)]
        if not doubts:
            return Verdict("pass", f"Pass: {busy}, at {speed}, which meets {asked}.", [])
    else:
        doubts += _unfair(setup, run)
        if not doubts:
            return Verdict("miss", f"Miss: {busy}, at {speed}, short of {asked}.", advice.for_miss(setup, run))
    return Verdict("inconclusive", f"Inconclusive: this run neither proves nor rules out {asked}.", doubts)


def of_checkpoints(metric: Mapping[str, Any], flushed: bool, reads_are_cold: bool) -> Verdict:
    """Return the result of a run that only writes and reads checkpoints, for which a workload sets no rate."""
    rates = {
        word: f"{word} at {size_text(metric[name] * 2**30)}/s"
        for word, verb in (("written", "save"), ("read", "load"))
        if (name := f"{verb}_checkpoint_io_mean_GB_per_second") in metric
    }
    doubts = []
    if "written" in rates and not flushed:
        doubts.append("The writes may have reached only the page cache. Set checkpoint.fsync=True.")
    if "read" in rates and not reads_are_cold:
        doubts.append("The reads may have come from memory, which cannot be emptied here. Use a disk, on Linux.")
    found = f"checkpoints of {size_text(metric['checkpoint_size_GB'] * 2**30)} were {' and '.join(rates.values())}."
    return (
        Verdict("inconclusive", f"Inconclusive: {found}", doubts)
        if doubts
        else Verdict("measured", f"Measured: {found}", [])
    )


def percent(share: float) -> str:
    """Round down, so that a miss never shows as the figure that was asked for."""
    return f"{int(share * 1000) / 10:.1f}%"


def _other_data(setup: Setup, run: Measurement) -> Iterator[str]:
    """Yield the reasons why the run was not one of this workload."""
    if setup.reader == "synthetic":
        yield "The workload is synthetic, so nothing was read. Set dataset.format and reader.data_loader to real ones."
    elif has_other_size(setup, run):
        yield (
            f"A sample in the files has {size_text(run.stored_bytes)}, and the workload has "
            f"{size_text(setup.sample_bytes or 0)}, so the workload was not measured. Use the --scale that the data "
            "was generated with, generate it again, or correct dataset.record_length_bytes."
        )


def _too_short(setup: Setup, run: Measurement) -> Iterator[str]:
    if run.steps < setup.steps:
        yield f"The plugin gave {run.steps:,} of an epoch's {setup.steps:,} batches. Make it yield them all."
    elif run.steps < (needed := steps_needed(setup.ahead)):
        yield (
            f"An epoch of {counted(run.steps, 'step')} shows no steady state, as the reading of "
            f"{setup.ahead:,} can hide in the first. It needs {needed:,}: {advice.more_steps(setup, needed)}."
        )


def _unsteady(setup: Setup, run: Measurement) -> Iterator[str]:
    """Yield the reasons why the rate might not last."""
    yield from (reasons := list(_too_short(setup, run)))
    if (most := capacity(setup, run)) < setup.target:
        remedy = "" if reasons else f" Measure longer epochs: {advice.more_steps(setup, 4 * setup.steps)}."
        yield (
            f"By the time that their batches took, the readers can keep the accelerators only {percent(most)} busy. "
            f"The rest of their work was done while the loop started or paused.{remedy}"
        )


def _unread(setup: Setup, run: Measurement) -> Iterator[str]:
    """Yield the reasons why the bytes may not have come from the storage."""
    if setup.reader == "synthetic":
        return
    due = run.read_bytes if setup.reader == "own" else setup.due_bytes
    if run.read_bytes < _LEAST_READ * due:
        remedy = "Make it read all of each sample in each epoch; a memory map counts only under --cold."
        if setup.remote:
            remedy = "On an object store only what a stoker.FormatReader's get_sample returns counts, so return it all."
        yield f"The plugin read {size_text(run.read_bytes)} for each sample of {size_text(due)}. {remedy}"
    elif (
        setup.reader != "own"
        and run.steps >= steps_needed(setup.ahead)
        and run.late_read_bytes < _LEAST_READ_LATE * due
    ):
        yield (
            "The plugin did most of its reading as an epoch started, and then served samples from memory. "
            "Give each of its workers many files to read."
        )
    elif setup.cacheable and run.fetched_bytes < _LEAST_READ * due:
        remedy = "Pass --cold, or use five times as much data as memory."
        if setup.cold:
            remedy = "The same bytes were read again within an epoch; give each sample bytes of its own."
        yield (
            f"Linux saw {run.fetched_bytes / due:.0%} of the bytes come from the storage, so this may have measured "
            f"the page cache. {remedy}"
        )


def _unfair(setup: Setup, run: Measurement) -> Iterator[str]:
    """Yield the reasons why a shortfall may not be the reading's."""
    most, is_short = capacity(setup, run), any(_too_short(setup, run))
    is_slow = most < setup.target
    is_starved = run.queued_time > run.batch_time / 4 and capacity(setup, on_an_idle_machine(setup, run)) > max(most, 1)
    # A short epoch shows a miss if its steps went at the readers' own pace, so that nothing hid in the first.
    if is_short and not (is_slow and run.steps > 1 and run.au < 1.1 * most):
        yield from _unsteady(setup, run)
    elif is_starved and cores_needed(run) < setup.cpus:
        yield (
            f"The readers waited for a CPU for {run.queued_time / run.batch_time:.0%} of their time, while other "
            "programs had them. Run it again on an idle machine."
        )
    elif not is_slow and run.steady_au < setup.target <= run.waiting_au:
        yield (
            f"Waits for batches cost only {1 - run.waiting_au:.1%} of the time. The rest was lost to the loop itself "
            "and to ranks waiting for each other's steps. Use longer steps, with a larger --scale or a larger "
            "batch_size and computation_time, on an idle machine."
        )
