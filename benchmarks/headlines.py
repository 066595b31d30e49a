"""The README's table of speeds, and its list of where Stoker is slower."""

import re
import sys
from typing import NamedTuple

from benchmarks.harness import number


class Race(NamedTuple):
    """Stoker beside the fastest of some others, in one workload. `ours` and `theirs` are patterns of figures' names."""

    title: str
    workload: str
    ours: str = "Stoker"
    # By default the others are all loaders, which leaves out limits and hand-written loops.
    theirs: str = r"(?!.*(Stoker|TokenReader|limit|hand)).*"
    # What to call the other, if its figure's name does not tell a newcomer.
    called: str | None = None


_HAND = {"theirs": ".*hand loop.*", "called": "a hand-written NumPy loop"}

EVERYDAY = [
    Race("NPY rows", "rows"),
    Race("Uneven sequences, padded", "ragged"),
    Race("Token files", "tokens"),
    Race("Parquet vectors", "parquet"),
    Race("JPEG files to random crops", "images"),
    Race("FLAC files, batched by duration", "audio", theirs="PyTorch|SPDL"),
    Race("Random patches of a Zarr volume", "patches"),
    Race("Text, tokenized and packed on the fly", "on_the_fly"),
]
# Each of these is listed among the limits whenever Stoker loses it.
CLOSE = [
    *EVERYDAY,
    Race("TFRecord", "tfrecord", theirs="tf.data, shuffle.*", called="tf.data"),
    Race("Images with masks", "segmentation", theirs="(PyTorch|DALI|a hand loop).*"),
    Race("Cells from plain `.h5ad` files", "cells", "plain: Stoker", "annbatch.*", "annbatch, on its own copy"),
    Race("Cells from gzip `.h5ad` files", "cells", "gzip: Stoker", "annbatch.*", "annbatch, on its own copy"),
    Race("NPY rows", "rows", **_HAND),
    Race("Batches of 32 small rows", "small", **_HAND),
    Race(
        "Batches of 32 small rows with a `map`",
        "map",
        "batches of 32: Stoker",
        "batches of 32: hand loop",
        _HAND["called"],
    ),
    Race("Token files", "tokens", **_HAND),
    Race("Parquet vectors", "parquet", theirs="limit: pyarrow.*", called="pyarrow, unshuffled"),
    Race(
        "Parquet with 100 columns in default row groups",
        "wide",
        "Stoker, stacked, default row groups",
        "limit: read_table, default row groups",
        "pyarrow, unshuffled",
    ),
    Race("Zarr rows", "zarr", theirs="tensorstore.*", called="tensorstore, unshuffled"),
    Race("CSV", "tables", "csv: Stoker", "csv: limit: pyarrow.*", "pyarrow, unshuffled"),
]
QUOTED = {race.workload for race in CLOSE}


def results_of(races, figures):
    """Yield each race's title, Stoker's speed, the name of the fastest other, and its speed."""
    for race in races:
        speeds = [figure for figure in figures[race.workload] if figure.unit.endswith("/s")]
        ours = next((figure for figure in speeds if re.fullmatch(race.ours, figure.name)), None)
        others = [figure for figure in speeds if re.fullmatch(race.theirs, figure.name)]
        if ours is None or not others:
            print(f"the README leaves out {race}, as the workload has no such figures", file=sys.stderr)
            continue
        best = max(others, key=lambda figure: figure.value)
        title = f"[{race.title}](docs/performance.md#{race.workload})"
        yield title, ours, race.called or re.sub(r", \d+ (threads|workers)$", "", best.name), best


def speed_table(figures):
    lines = (
        f"| {title} | {ours.text} | {name} | {best.text} | {number(ours.value / best.value)}× |\n"
        for title, ours, name, best in results_of(EVERYDAY, figures)
    )
    return f"| Workload | Stoker | Fastest other loader | Its speed | Ratio |\n|---|--:|---|--:|--:|\n{''.join(lines)}"


def slower_table(figures):
    lines = (
        f"| {title} | {name} | {number(ours.value / best.value)}× |\n"
        for title, ours, name, best in results_of(CLOSE, figures)
        if ours.value < best.value
    )
    return f"| Workload | Slower than | Stoker's speed |\n|---|---|--:|\n{''.join(lines)}"


def write(readme, figures):
    text = readme.read_text()
    for name, table in {"speeds": speed_table(figures), "losses": slower_table(figures)}.items():
        mark, end = f"<!-- `make bench` writes these {name}. -->", f"<!-- End of the {name}. -->"
        text = f"{text[: text.index(mark)]}{mark}\n\n{table}\n{text[text.index(end) :]}"
    readme.write_text(text)
