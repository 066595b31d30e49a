"""A run as the report shows it."""

from collections.abc import Iterator
from typing import Any

from stoker.messages import counted, size_text
from stoker.storage.remote.urls import is_url
from stoker.tools.bench.loop import Loop
from stoker.tools.bench.measurement import SATURATED, Measurement, Setup, measured_rate, needed_rate, steps_needed
from stoker.tools.bench.ranks import Ranks
from stoker.tools.bench.settings import Settings
from stoker.tools.bench.verdict import Verdict, percent
from stoker.tools.report import Bars, Run, Steps
from stoker.tools.report.words import duration

_MOST_BARS = 50


def record(
    settings: Settings,
    ranks: Ranks,
    loop: Loop,
    summary: dict[str, Any],
    verdict: Verdict,
    reading: tuple[Setup, Measurement] | None,
    warnings: list[str],
) -> Run:
    own = [[one for block in loop.blocks for one in getattr(block, name)] for name in ("starts", "load", "compute")]
    steps, spent = zip(*ranks.gather((own, loop.stages)), strict=True)
    stages = {stage: sum(one.get(stage, 0.0) for one in spent) for own in spent for stage in own}
    for name, transfers in (("checkpoint writing", loop.saved), ("checkpoint reading", loop.loaded)):
        if transfers:
            stages[name] = sum(one.seconds for one in transfers)
    return Run(
        f"stoker bench: {settings.model}",
        verdict.sentence,
        _facts(settings, summary, reading is not None),
        [Steps(*one) for one in steps] if reading else [],
        stages,
        list(_charts(summary["metric"], reading[0].split if reading else None)),
        warnings,
        passed={"pass": True, "miss": False}.get(verdict.outcome),
        inconclusive=verdict.outcome == "inconclusive",
        advice=verdict.advice,
        key_charts=list(_key_charts(*reading)) if reading else [],
        figures=_figures(*reading) if reading else {},
    )


def _figures(setup: Setup, run: Measurement) -> dict[str, str]:
    """Return what the verdict and the advice rest on, for the console and the report."""
    found = {"Rate": f"{measured_rate(run).mib:,.2f} MiB/s measured"}
    if run.steps < steps_needed(setup.ahead):
        found["Rate"] += " with no steady state"
    if run.step_time:
        found["Rate"] += f", {needed_rate(setup, run).mib:,.2f} MiB/s needed"
        found["Utilization"] = f"{percent(run.au)} by DLIO's rule"
        if run.steps >= steps_needed(setup.ahead):
            found["Utilization"] += f", {percent(run.steady_au)} in the steady state"
    share = min(run.cpu_time / run.batch_time, 1) if run.batch_time else 0
    found["CPU use"] = (
        f"{run.cores:.2f} of {setup.cpus:.3g} cores a rank; readers computed for {share:.0%} of their time"
    )
    if run.machine_busy > SATURATED:
        found["Machine"] = f"its CPUs were {run.machine_busy:.0%} busy, counting all programs"
    if run.latency is not None:
        alone = f", and {duration(run.latency_alone)} with no other in flight" if run.latency_alone else ""
        found["Read latency"] = f"{duration(run.latency)} on average{alone}"
        found["Depth"] = f"{run.depth:.2f} reads in flight on a rank, of at most {setup.readers:,}"
    if setup.reader != "synthetic":
        found["Bytes read"] = f"{size_text(run.read_bytes)} for each sample of {size_text(run.stored_bytes)}"
    return found


def _key_charts(setup: Setup, run: Measurement) -> Iterator[Bars]:
    if run.step_time:
        rates = {"measured": measured_rate(run).mib, "needed": needed_rate(setup, run).mib}
        note = f"The needed rate keeps the accelerators {100 * setup.target:g}% busy."
        yield Bars("Measured and needed rate", "MiB/s", rates, "measured", note)
    parts = {"computing": run.cpu_time, "waiting for a CPU": run.queued_time, "preprocess_time": run.preprocess_time}
    rest = "waiting for reads or a CPU" if run.machine_busy > SATURATED else "waiting for reads"
    parts[rest] = max(run.batch_time - sum(parts.values()), 0)
    if parts := {name: seconds for name, seconds in parts.items() if seconds}:
        note = "A slow reader computes, and one on slow storage waits for reads."
        yield Bars("A reader's time for one batch", "s", parts, max(parts, key=parts.__getitem__), note)


def _charts(metric: dict[str, Any], phase: str | None) -> Iterator[Bars]:
    if phase and len(metric[f"{phase}_au_percentage"]) > 1:
        for title, unit, name in (
            ("Utilization", "%", "au_percentage"),
            ("Speed", "samples/s", "throughput_samples_per_second"),
        ):
            values = {f"epoch {epoch}": one for epoch, one in enumerate(metric[f"{phase}_{name}"][:_MOST_BARS], 1)}
            yield Bars(f"{title} in each epoch", unit, values, note="These are DLIO's figures.")
    names = {"written": "save_checkpoint_io_mean_GB_per_second", "read": "load_checkpoint_io_mean_GB_per_second"}
    if rates := {word: metric[name] for word, name in names.items() if name in metric}:
        yield Bars("Checkpoints", "GiB/s", rates, note=f"Each has {size_text(metric['checkpoint_size_GB'] * 2**30)}.")


def _facts(settings: Settings, summary: dict[str, Any], reads: bool) -> dict[str, str]:
    facts = {"Workload": settings.model, "Accelerators": f"{summary['num_accelerators']:,}"}
    if reads:
        facts |= {
            "Data": f"{counted(settings.num_files_train, f'{settings.format} file')} in {settings.root}",
            "Reader": settings.data_loader_classname or settings.reader_classname or "Stoker's own",
            "Readers for each accelerator": f"{settings.read_threads:,}",
            "Batch size": f"{settings.batch_size:,}",
            "Read": size_text(summary["bytes_read"]),
        }
        if not is_url(settings.root):
            facts["Page cache"] = "emptied before each epoch" if summary["cold"] else "left as it was"
    if "checkpoint_size_GB" in summary["metric"]:
        facts["Checkpoints"] = settings.checkpoint_root
    return facts | {"Scale": f"{summary['scale']:g}", "Status": "Not an official MLPerf result"}
