"""Where a workload's files lie, and the shapes of their samples."""

import math
import os

import numpy as np

from stoker.messages import counted
from stoker.storage.files import File
from stoker.storage.remote.urls import is_url
from stoker.tools.bench import stores
from stoker.tools.bench.settings import FORMATS, Settings, Split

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


def discover(
    settings: Settings, split: Split, extensions: tuple[str, ...] = (), every: bool = False
) -> tuple[list[str], str | None]:
    """Return the files to read, and a warning. A plugin's `extensions` come before the name of the format.

    They are those that the workload generates, or else the first by name, or with `every` all that there are.
    """
    folder = f"{settings.root}/{split.name}"
    present, endings = _files_in(folder, settings), tuple(map(str.lower, extensions))
    found = [path for path in present if path.lower().endswith(endings)]
    found = found or [path for path in present if path.endswith(f".{settings.format}")]
    count = max(len(found), 1) if every else split.files
    if len(found) < count:
        kind = " or ".join(extensions) if extensions and settings.format not in FORMATS else f".{settings.format}"
        remedy = (
            f"to make them, {GENERATE}" if settings.format in FORMATS else "put them there, or correct the workload"
        )
        raise FileNotFoundError(
            f"{folder} has {counted(len(found), f'{kind} file')}, and the workload needs {count:,}; {remedy}"
        )
    # An address that was listed knows its store, and one that was only spelled out does not.
    listed = {path: path for path in found}
    own = [path_of(settings, split, number) for number in range(count)]
    if all(path in listed for path in own):
        return [listed[path] for path in own], None
    warning = f"{folder} has {len(found):,} files, and only the first {count:,} are read"
    return sorted(found, key=lambda path: (os.path.basename(path), path))[:count], warning if len(
        found
    ) > count else None


def mean_size(paths: list[str]) -> float:
    """Return the mean size of up to a thousand of the files."""
    sample = paths[:: len(paths) // 1000 + 1]
    return sum(File.at(path).size for path in sample) / max(len(sample), 1)


def _files_in(folder: str, settings: Settings) -> list[str]:
    """Return the files in a folder and in its subfolders, less the hidden ones."""
    if is_url(folder):
        found = stores.objects_below(stores.connect(folder, settings.storage_options))
        return [url for url in found if "/." not in (below := url[len(folder) :]) and below.count("/") <= 2]
    return [one.path for entry in _entries(folder) for one in (_entries(entry.path) if entry.is_dir() else [entry])]


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.name.startswith(".")]
    except FileNotFoundError:
        return []
