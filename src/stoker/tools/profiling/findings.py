"""A study in words."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from stoker.collate.grouping import ByLength
from stoker.dataset.dataset import view_of
from stoker.engine.options import Processes
from stoker.messages import counted, listing, size_text
from stoker.runner.cpus import usable_cpus
from stoker.tools.profiling.settings import (
    WASTEFUL,
    Settings,
    functions_of,
    has_reader,
    has_user_code,
    has_user_maps,
    rows_of,
)
from stoker.tools.profiling.study import GAIN, Study
from stoker.tools.profiling.unread import advice_for
from stoker.tools.report import Bars, Run
from stoker.tools.report.words import duration, number
from stoker.views.layout import leaves

_WORK = {
    "read": "reading and decoding",
    "transform": "transforming rows",
    "collate": "putting batches together",
    "deliver": "handing batches over",
}


def record_of(
    study: Study,
    data: Mapping[str, str],
    warnings: Sequence[str],
    steps: str = "",
    name: str | None = None,
    unread: Mapping[str, str] | None = None,
) -> Run:
    """Return what a report shows. `data` are facts about the dataset, and `steps` says what is done to its rows.

    `unread` are the columns that only name files. A loader that misses without those files would miss with them too,
    but one that keeps up has proved nothing.
    """
    first = study.first
    rates = {study.label(settings): fmean(study.rates(settings)) for settings in study.trials}
    note = f"Each is the mean of its runs. A change is advised if it won twice, by over {GAIN - 1:.0%}."
    chart = Bars("Settings tried", "rows/s", rates, study.label(study.better or study.given), note)
    words = [_speed(study, bool(unread)), advice_for(unread) if unread else "", _limit(study), *_advice(study)]
    inconclusive = bool(unread) and study.keeps_up
    return Run(
        f"Profile of {name or leaves(view_of(study.dataset))[0]}",
        " ".join(filter(None, [*words, steps and f"What was timed: {steps}."])),
        dict(_facts(study)) | dict(data),
        [first.steps],
        first.stats.stage_seconds,
        [chart] * (len(rates) > 1),
        [*warnings, *_warnings(study)],
        passed=study.keeps_up if study.step and not inconclusive else None,
        inconclusive=inconclusive,
    )


def _speed(study: Study, unread: bool) -> str:
    first = study.first
    speed = f"The loader gives {number(first.rate)} rows/s"
    if not study.step:
        return f"{speed}."
    step = f"a step of {duration(study.step)}"
    if not study.keeps_up:
        return f"{speed}, and {step} waits for it {first.waiting:.0%} of the time."
    if unread:
        return f"{speed}, which does not tell whether {step} would wait for the data."
    alone = f" With no step it gave {number(study.alone.rate)} rows/s." if study.alone else ""
    return f"{speed} and keeps up: {step} is the limit, so no setting would help.{alone}"


def _limit(study: Study) -> str:
    first = study.first
    stages = first.stats.stage_seconds
    if study.keeps_up or not (work := sum(stages.values())):
        return ""
    stage = max(stages, key=stages.__getitem__)
    # Workers that together were busy for under half of the wait cannot be what was waited for.
    if work < first.stats.wait_seconds / 2 and not isinstance(study.given.workers, Processes):
        return "The limit is the fixed cost of a batch, as the workers were mostly idle."
    what = "the reader" if stage == "read" and has_reader(study.dataset) else _WORK[stage]
    if (functions := functions_of(study.dataset)) and stage == "transform":
        what = functions[0] if len(functions) == 1 else f"{what} ({listing(functions)})"
    elif functions and what == _WORK["read"]:
        what = "reading"
    limit = f"The limit is {what}, which is {stages[stage] / work:.0%} of the work"
    if isinstance(study.given.workers, Processes) and (has_user_code(study.dataset) or study.given.has_user_collate):
        return f"{limit}."
    return f"{limit}, with {first.cores:.1f} of {counted(usable_cpus(), 'core')} busy."


def _advice(study: Study) -> Iterator[str]:
    given, best = study.given, study.better or study.given
    if study.better:
        yield f"Set {best.written(given)}: {_gain(study, best, given)}."
    elif unconfirmed := [one for one in study.untried if study.beats(one, given)]:
        yield f"It looked faster with {unconfirmed[0].written(given)}; raise --seconds to confirm that."
    elif len(study.trials) > 1:
        yield "No setting that was tried " + "and keeps the same batches " * bool(study.bolder) + "was clearly faster."
    # Each thread has its own reader plugin, which lies over a leaf. All share the user's other objects and functions.
    is_shared = has_user_maps(study.dataset) or (has_reader(study.dataset) and not leaves(view_of(study.dataset)))
    is_shared |= given.has_user_collate
    if is_shared and isinstance(best.workers, int) and best.workers > 1 and not given.workers:
        yield "That calls your code from several threads at once, so it must be thread-safe."
    if study.bolder:
        change = "the size of a batch" if study.bolder.batch_size != best.batch_size else "the order of rows"
        start = f"With {study.bolder.written(best)}{' as well' * bool(study.better)}"
        yield f"{start}, which changes {change}, {_gain(study, study.bolder, best)}."


def _gain(study: Study, new: Settings, old: Settings) -> str:
    rate, before = fmean(study.rates(new)), max(study.rates(old))
    waiting = f", and the step waited {study.trials[new][-1].waiting:.0%} of the time" * bool(study.step)
    return f"it gave {number(rate)} rows/s, {rate / before:.1f}× as many{waiting}"


def _epochs(study: Study) -> float:
    """Return how many epochs the first trial ran, or 0 if their length is not known."""
    return study.first.total.rows * study.given.world_size / (rows_of(study.dataset) or math.inf)


def _facts(study: Study) -> Iterator[tuple[str, str]]:
    first, given = study.first, study.given
    stats, total = first.stats, first.total
    yield "Loader", given.written()
    speeds = stats.batches / stats.elapsed_seconds, stats.bytes / stats.elapsed_seconds
    yield "Speed", f"{number(first.rate)} rows/s, {number(speeds[0])} batches/s, {size_text(speeds[1])}/s delivered"
    counted_in = "counted" if stats.batches == total.batches else "not counted"
    yield "First batch", f"after {duration(first.steps.wait[0])}, which is {counted_in} in the speed"
    epochs = _epochs(study)
    extent = f"{number(epochs)} epochs" if epochs > 1 else f"{number(100 * epochs)}% of an epoch"
    yield (
        "Timed",
        f"{counted(stats.rows, 'row')} in {duration(stats.elapsed_seconds)}"
        + f", from a run of {extent}" * bool(epochs),
    )
    yield "Work", ", ".join(f"{stage} {duration(spent)}" for stage, spent in stats.stage_seconds.items() if spent)
    if first.disk_bytes:
        yield "From disk", f"{size_text(first.disk_bytes / stats.elapsed_seconds)}/s"
    if first.decode_ratio > WASTEFUL:
        yield "Decoded", f"{size_text(total.decoded_bytes)}, at least {first.decode_ratio:.1f}× what the rows needed"
    if total.padding:
        yield "Padding", f"{total.padding:.0%} of the padded columns"
    if total.skipped_rows:
        yield "Skipped", counted(total.skipped_rows, "row")
    if len(study.trials) > 1:
        runs = {study.label(one): ", then ".join(map(number, study.rates(one))) for one in study.trials}
        yield "Tried", "\n".join(f"{label}: {rates} rows/s" for label, rates in runs.items())
    if study.untried:
        yield "Unsettled", "\n".join(f"{study.label(one)}: {why}" for one, why in study.untried.items())


def _warnings(study: Study) -> Iterator[str]:
    first, order = study.first, study.given.order(study.dataset)
    epochs, holds = _epochs(study), view_of(study.dataset).holdable
    if study.load > (cores := os.cpu_count() or 1):
        yield f"The machine was busy, with a load of {study.load:.1f} on {counted(cores, 'core')}, so speeds may vary."
    if order.fits and holds:
        yield "The data fits one window and is decoded only once, so more of it would be slower than this."
    elif epochs > 2:
        yield (
            f"The data was read {number(epochs)} times over, so a cache probably served it; "
            "data that is larger than memory would come at the speed of its storage."
        )
    elif study.step and order.mode == "blocks" and holds and first.total.bytes < 2 * order.memory:
        yield "The run ended within its first two shuffle windows; raise --seconds to see whether later ones keep up."
    if max(study.rates(study.given)) > 1.5 * first.rate:
        yield (
            f"The settings as given ran {max(study.rates(study.given)) / first.rate:.1f}× as fast the second time, "
            "as they do once the data is cached or when the machine is busy. Changes were held against the faster run."
        )
    if first.total.padding > 0.5 and not isinstance(study.given.batch_size, ByLength):
        yield f"{first.total.padding:.0%} of the padded columns is padding. ByLength cuts that, and was not tried."
