"""Where a workload's files lie, and the shapes of their samples."""

import math
import os

import numpy as np

from stoker.messages import counted
from stoker.tools.bench.settings import Settings, Split

GENERATE = "add ++workload.workflow.generate_data=True"


def path_of(settings: Settings, split: Split, number: int) -> str:
    name = f"{settings.file_prefix}_{number:0{len(str(split.files))}}_of_{split.files}.{settings.format}"
    below = f"{number % split.subfolders:0{len(str(split.subfolders))}}/" if split.subfolders > 1 else ""
    return f"{settings.root}/{split.name}/{below}{name}"


def indexes_of(settings: Settings, split: Split, path: str) -> list[str]:
    if settings.format == "tfrecord":
        return [f"{settings.root}/index/{split.name}/{os.path.basename(path)}.idx"]
    return [f"{path}.off.idx", f"{path}.sz.idx"] if settings.format.endswith("indexed_binary") else []


def shapes_of(settings: Settings) -> list[tuple[int, ...]]:
    """Return a sample's shape in each training file, and then in each evaluation file. The draws are DLIO's."""
    count, side = settings.num_files_train + settings.num_files_eval, int(math.sqrt(settings.record_length))
    if not settings.record_length_stdev:
        return [settings.record_dims or (side, side)] * count
    spread = settings.record_length_stdev / 2 / math.sqrt(settings.record_length)
    sides = np.random.RandomState(10).normal(side, spread, (count, 2)).astype(np.int64).clip(1)
    return list(map(tuple, sides.tolist()))


def discover(settings: Settings, split: Split) -> tuple[list[str], str | None]:
    """Return the files to read, and a warning.

    They are those that the workload generates, or else the first by name.
    """
    folder, found = os.path.join(settings.root, split.name), list[str]()
    for entry in _entries(folder):
        inside = _entries(entry.path) if entry.is_dir() else [entry]
        found += [one.path for one in inside if one.name.endswith(f".{settings.format}")]
    if len(found) < split.files:
        raise FileNotFoundError(
            f"{folder} has {counted(len(found), f'.{settings.format} file')}, and the workload needs {split.files:,}; "
            f"to make them, {GENERATE}"
        )
    own = [path_of(settings, split, number) for number in range(split.files)]
    if set(found).issuperset(own):
        return own, None
    warning = f"{folder} has {len(found):,} files, and only the first {split.files:,} are read"
    return sorted(found, key=os.path.basename)[: split.files], warning if len(found) > split.files else None


def mean_size(paths: list[str]) -> float:
    """Return the mean size of up to a thousand of the files."""
    sample = paths[:: len(paths) // 1000 + 1]
    return sum(map(os.path.getsize, sample)) / max(len(sample), 1)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.name.startswith(".")]
    except FileNotFoundError:
        return []
