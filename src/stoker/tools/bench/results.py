"""DLIO's result files and console lines."""

import json
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from typing import Any

import numpy as np

from stoker.tools.bench import cache
from stoker.tools.bench.display import now
from stoker.tools.bench.loop import Loop
from stoker.tools.bench.metrics import by_epoch
from stoker.tools.bench.ranks import Ranks
from stoker.tools.bench.settings import Settings

_RULE = "[METRIC] " + "=" * 58


def host_facts() -> dict[str, Any]:
    facts: dict[str, Any] = {
        "hostname": platform.node(),
        "host_cpu_count": os.cpu_count(),
        "host_memory_GB": cache.memory_bytes() / 2**30,
        "host_processor_name": platform.machine(),
    }
    for name in ("cpuinfo", "meminfo"):
        facts[f"host_{name}"] = {}
        with suppress(OSError), open(f"/proc/{name}") as file:
            lines = (line.partition(":") for line in file.read(8192).partition("\n\n")[0].splitlines())
            facts[f"host_{name}"] = {key.strip(): value.strip() for key, _, value in lines}
    return facts


def save(folder: str, name: str, value: Any) -> None:
    with open(os.path.join(folder, name), "w") as file:
        json.dump(value, file, indent=1)


def save_rank(folder: str, settings: Settings, rank: int, loop: Loop, facts: dict[str, Any]) -> None:
    def period(began: float, seconds: float) -> dict[str, Any]:
        start, end = (
            datetime.fromtimestamp(loop.origin + at).isoformat("T", "microseconds") for at in (began, began + seconds)
        )
        return {"start": start, "end": end, "duration": f"{seconds:.2f}"}

    output, periods, firsts = dict(facts), dict[str, Any](), dict[int, float]()
    for block in loop.blocks:
        au, samples, _ = block.figures(settings)
        lists = {"load": block.load, "proc": block.proc, "compute": block.compute, "au": au, "throughput": samples}
        for name, value in lists.items():
            output.setdefault(str(block.epoch), {}).setdefault(name, {})[block.name] = value
        epoch, first = periods.setdefault(str(block.epoch), {}), firsts.setdefault(block.epoch, block.began)
        if block.name != "eval" or not epoch:
            epoch |= period(first, block.began + block.seconds - first)
        epoch[block.name] = period(block.began, block.seconds)
    for verb, transfers in (("save", loop.saved), ("load", loop.loaded)):
        for one in transfers:
            epoch = periods.setdefault(str(one.epoch), {})
            name = f"ckpt{sum(key.startswith(f'{verb}_ckpt') for key in epoch) + 1}"
            times = period(one.began, one.seconds)
            if verb == "save":
                epoch[name] = times
            epoch[f"{verb}_{name}"] = times | {"duration": one.seconds, "throughput": one.size / 2**30 / one.seconds}
    save(folder, f"{rank}_output.json", output)
    for name in (f"{rank}_per_epoch_stats.json", *["per_epoch_stats.json"] * (not rank)):
        save(folder, name, periods)


def summarize(settings: Settings, ranks: Ranks, loop: Loop) -> dict[str, Any]:
    """Utilization is averaged over the ranks, and rates are summed."""
    metric: dict[str, Any] = {}

    def spread(before: str, after: str, values: Any) -> None:
        metric[f"{before}_mean_{after}"], metric[f"{before}_stdev_{after}"] = (
            float(np.mean(values)),
            float(np.std(values)),
        )

    for phase in ("train", "eval"):
        if blocks := [block for block in loop.blocks if (block.name == "eval") == (phase == "eval")]:
            au, samples, size = np.sum(ranks.gather(by_epoch(blocks, settings)), axis=0).T
            metric[f"{phase}_au_percentage"] = (au := au / ranks.size).tolist()
            spread(f"{phase}_au", "percentage", au)
            metric[f"{phase}_au_meet_expectation"] = "success" if au.mean() >= 100 * settings.au else "fail"
            metric[f"{phase}_throughput_samples_per_second"] = samples.tolist()
            spread(f"{phase}_throughput", "samples_per_second", samples)
            spread(f"{phase}_io", "MB_per_second", size / 2**20)
    for verb, transfers in (("save", loop.saved), ("load", loop.loaded)):
        if transfers:
            each = np.array(ranks.gather(transfers))
            seconds, sizes = each[..., 2].max(axis=0), each[..., 3].sum(axis=0) / 2**30
            spread(f"{verb}_checkpoint_io", "GB_per_second", sizes / seconds)
            spread(f"{verb}_checkpoint_duration", "seconds", seconds)
            metric["checkpoint_size_GB"] = float(sizes[0])
    return {
        "start": datetime.fromtimestamp(loop.origin).isoformat("T", "microseconds"),
        "end": now(),
        "num_accelerators": ranks.size,
        "epochs": settings.epochs,
        "num_files_train": settings.num_files_train,
        "num_files_eval": settings.num_files_eval,
        "num_samples_per_file": settings.num_samples_per_file,
        "bytes_read": round(sum(ranks.gather(sum(block.stored for block in loop.blocks)))),
        "metric": metric,
    }


def console_lines(summary: dict[str, Any]) -> Iterator[str]:
    metric = summary["metric"]

    def line(label: str, before: str, after: str) -> str:
        return f"[METRIC] {label}: {metric[f'{before}_mean_{after}']:.4f} ({metric[f'{before}_stdev_{after}']:.4f})"

    yield _RULE
    yield f"[METRIC] Number of Simulated Accelerators: {summary['num_accelerators']}"
    for phase, word, io in (("train", "Training", "I/O "), ("eval", "Eval", "")):
        if f"{phase}_au_percentage" in metric:
            yield line(f"{word} Accelerator Utilization [AU] (%)", f"{phase}_au", "percentage")
            yield line(f"{word} Throughput (samples/second)", f"{phase}_throughput", "samples_per_second")
            yield line(f"{word} {io}Throughput (MB/second)", f"{phase}_io", "MB_per_second")
            yield f"[METRIC] {phase}_au_meet_expectation: {metric[f'{phase}_au_meet_expectation']}"
    for verb in ("save", "load"):
        if f"{verb}_checkpoint_duration_mean_seconds" in metric:
            yield line(f"Checkpoint {verb} duration (seconds)", f"{verb}_checkpoint_duration", "seconds")
            yield line(f"Checkpoint {verb} I/O Throughput (GB/second)", f"{verb}_checkpoint_io", "GB_per_second")
    yield _RULE
