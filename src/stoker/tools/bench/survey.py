"""What is known before a run: the files that it reads, their sizes, and whether memory could hold them."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.columns.arrays import offsets_of
from stoker.messages import counted, size_text
from stoker.storage.remote.urls import is_url
from stoker.tools.bench import cache, layout, usage
from stoker.tools.bench.display import Display
from stoker.tools.bench.launch import Command
from stoker.tools.bench.measurement import Setup
from stoker.tools.bench.order import Share
from stoker.tools.bench.ranks import Ranks
from stoker.tools.bench.settings import FORMATS, Settings, Split

_ENCODED = ("csv", "jpeg", "png", "parquet")
# MLPerf Storage asks for this many times as much data as memory.
_UNCACHEABLE = 5


def shares(settings: Settings, used: list[str], ranks: Ranks, display: Display) -> tuple[Share, Share]:
    """Return this rank's share of the training and the evaluation files, with settings that fit what was found."""
    found: list[tuple[list[str], list[int] | None]] = []
    for split, key in ((settings.train, "train"), (settings.valid, "eval")):
        paths, counts = _files(settings, split, key, ranks, display) if split.name in used else ([], None)
        if paths:
            changes: dict[str, Any] = {f"num_files_{key}": len(paths), f"counted_{key}": counts and sum(counts)}
            settings = replace(settings, **changes)
        found.append((paths, counts))
    train, valid = (
        Share(settings, split, paths, ranks.rank, ranks.size, starts=offsets_of(np.array(counts)) if counts else None)
        for split, (paths, counts) in zip((settings.train, settings.valid), found, strict=True)
    )
    return train, valid


def _files(
    settings: Settings, split: Split, key: str, ranks: Ranks, display: Display
) -> tuple[list[str], list[int] | None]:
    """Return a split's files, and their numbers of samples if a plugin counts them."""
    if settings.is_synthetic:
        return [], None
    if not settings.has_plugin:
        paths, warning = layout.discover(settings, split)
        display.warn(warning)
        return paths, None
    from stoker.tools.bench.plugins import files

    every = settings.format not in FORMATS and f"num_files_{key}" not in settings.stated
    paths, warning = layout.discover(settings, split, files.extensions(settings), every)
    display.warn(warning)
    # In DLIO's formats, the workload says how many samples are read of each file, as it does for any other reader.
    is_dlios = settings.format in FORMATS and all(path.endswith(f".{settings.format}") for path in paths[:1])
    if not paths or not files.counts_samples(settings) or (is_dlios and "num_samples_per_file" in settings.stated):
        return paths, None
    counts = files.counts(settings, paths, ranks)
    if set(counts) == {settings.num_samples_per_file}:
        return paths, None
    if "num_samples_per_file" in settings.stated:
        display.warn(
            f"dataset.num_samples_per_file is {settings.num_samples_per_file:,}, and the plugin counts "
            f"{counted(sum(counts), 'sample')} in {counted(len(paths), 'file')}; its count is used"
        )
    return paths, counts


def caching(share: Share, hosts: list[dict[str, Any]], cold: bool, display: Display) -> tuple[dict[str, Any], bool]:
    """Return DLIO's facts about the machines, and whether their page caches could serve much of the reading."""
    settings, machines = share.settings, {host["hostname"]: host for host in hosts}
    each = share.file_bytes * len(share.paths) / len(hosts)
    sizes = [each * sum(host["hostname"] == name for host in hosts) for name in machines]
    memories = [host["host_memory_GB"] * 2**30 for host in machines.values()]
    is_local = not is_url(settings.root)
    fits = [int(is_local and size <= memory) for size, memory in zip(sizes, memories, strict=True)]
    through_cache = bool(share.paths) and is_local and not (cold or settings.odirect)
    if through_cache and any(fits):
        display.warn(
            f"the page cache could hold the data ({size_text(sizes[fits.index(1)])} on a machine with "
            f"{size_text(memories[fits.index(1)])}), so this may measure memory and not storage; "
            "pass --cold, or use five times as much data as memory"
        )
    facts = {
        "num_hosts": len(machines),
        "host_cpu_count": [host["host_cpu_count"] for host in machines.values()],
        "host_memory_GB": [host["host_memory_GB"] for host in machines.values()],
        "data_size_per_host_GB": max(sizes) / 2**30,
        "potential_caching": fits,
    }
    if cold and is_local and share.paths:
        # A reader may still go back to bytes that it has read earlier in the epoch.
        return facts, cache.misses_are_counted(share.paths[0])
    small = (size < _UNCACHEABLE * memory for size, memory in zip(sizes, memories, strict=True))
    return facts, through_cache and any(small)


def setup_of(share: Share, ranks: Ranks, ranks_on_host: int, cacheable: bool, command: Command) -> Setup:
    s, split = share.settings, share.split
    is_known = s.format in FORMATS
    comparable = s.compression == "none" and s.format not in _ENCODED and (is_known or "record_length" in s.stated)
    stated = s.sample_bytes if is_known else s.record_length
    # A plugin need not read the headers of a file, nor the columns that the workload leaves out.
    due = min(share.sample_bytes, stated) if comparable or s.parquet_columns else share.sample_bytes
    files_read = max(share.steps * split.batch_size * ranks.size / share.samples_per_file, 1)
    return Setup(
        target=s.au,
        ranks=ranks.size,
        batch_size=split.batch_size,
        steps=share.steps,
        read_threads=s.read_threads,
        ahead=s.ahead,
        cpus=min(ranks.gather(usage.cpus_of_rank(ranks_on_host))),
        reader="synthetic"
        if s.is_synthetic
        else "loader"
        if s.data_loader_classname
        else "plugin"
        if s.has_plugin
        else "own",
        format=s.format,
        samples_per_file=share.samples_per_file,
        sample_bytes=stated if comparable else None,
        size_spread=s.record_length_stdev / s.record_length / math.sqrt(files_read),
        due_bytes=due * s.share_of_columns_read,
        cacheable=any(ranks.gather(cacheable)),
        cold=command.cold,
        split="train" if split.name == "train" else "eval",
        remote=is_url(s.root),
        scaled=command.scale < 1,
        capped=split.name == "train" and share.steps == s.total_training_steps,
    )
