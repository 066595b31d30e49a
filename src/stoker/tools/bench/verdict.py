"""A run in a sentence, and as a record for the report."""

from typing import Any

from stoker.messages import counted, size_text
from stoker.tools.bench.loop import Loop
from stoker.tools.bench.ranks import Ranks
from stoker.tools.bench.settings import Settings
from stoker.tools.report import Bars, Run, Steps

_REMEDIES = {
    "read": "reading; try more reader.read_threads, or faster storage",
    "preprocess": "preprocess_time; try more reader.read_threads",
    "collate": "making batches; try more reader.read_threads, or a smaller record_length_bytes_resize",
}


def record(
    settings: Settings, ranks: Ranks, loop: Loop, summary: dict[str, Any], warnings: list[str], in_doubt: bool
) -> Run:
    """It is `in_doubt` if the samples were not of the workload's size."""
    own = [[one for block in loop.blocks for one in getattr(block, name)] for name in ("starts", "load", "compute")]
    steps, spent = zip(*ranks.gather((own, loop.stages)), strict=True)
    stages = {stage: sum(one.get(stage, 0.0) for one in spent) for own in spent for stage in own}
    metric = summary["metric"]
    if loop.saved:
        stages["checkpoint"] = sum(saved.seconds for saved in loop.saved)
    facts = {
        "Workload": settings.model,
        "Data": f"{counted(settings.num_files_train, f'{settings.format} file')} in {settings.root}",
        "Reader": settings.data_loader_classname or settings.reader_classname or "Stoker's own",
        "Accelerators": f"{ranks.size}, each with {counted(settings.read_threads, 'reader')}",
        "Batch size": f"{settings.batch_size:,}",
        "Page cache": "emptied before each epoch" if summary["cold"] else "left as it was",
        "Scale": f"{summary['scale']:g}",
        "Read": size_text(summary["bytes_read"]),
        "Status": "Not an official MLPerf result",
    }
    charts, passed = [], None
    if (phase := next((one for one in ("train", "eval") if f"{one}_au_percentage" in metric), None)) is None:
        verdict = f"Checkpoints were written at {metric['save_checkpoint_io_mean_GB_per_second']:.3g} GiB/s."
    else:
        au, rates = metric[f"{phase}_au_mean_percentage"], metric[f"{phase}_throughput_samples_per_second"]
        size = size_text(metric[f"{phase}_io_mean_MB_per_second"] * 2**20)
        speed = f"{metric[f'{phase}_throughput_mean_samples_per_second']:,.1f} samples/s and {size}/s"
        for title, unit, values in (
            ("Utilization", "%", metric[f"{phase}_au_percentage"]),
            ("Speed", "samples/s", rates),
        ):
            charts.append(Bars(f"{title} in each epoch", unit, {str(n): one for n, one in enumerate(values[:50], 1)}))
        busy = f"{counted(ranks.size, 'accelerator')} {au:.1f}% busy, at {speed}"
        if not (settings.computation_time if phase == "train" else settings.eval_time):
            verdict = f"The storage gives {speed}; with no compute time there is no utilization to measure."
        elif in_doubt:
            verdict = f"The storage keeps {busy}, but on samples of another size, so the workload was not measured."
        elif passed := metric[f"{phase}_au_meet_expectation"] == "success":
            verdict = f"The storage keeps {busy}, which meets the {100 * settings.au:g}% asked for."
        else:
            remedy = _REMEDIES[max(_REMEDIES, key=lambda stage: stages.get(stage, 0))]
            verdict = f"The storage keeps {busy}, short of {100 * settings.au:g}%: most work went to {remedy}."
    ranked = [Steps(*one) for one in steps]
    return Run(f"stoker bench: {settings.model}", verdict, facts, ranked, stages, charts, warnings, passed=passed)
