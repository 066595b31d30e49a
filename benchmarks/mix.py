"""A mix of three datasets like that of `rows`, each in its own files, beside one of them alone."""

import shutil
from functools import partial

import numpy as np

import stoker
from benchmarks import rows
from benchmarks.harness import Figure, made, race, speeds_as_figures, warm

WEIGHTS = [0.5, 0.3, 0.2]


def parts():
    own = rows.files()
    copies = (
        {name: made(f"mix-{copy}-{name}.npy", partial(shutil.copy, path)) for name, path in own.items()}
        for copy in (1, 2)
    )
    return [own, *copies]


def with_stoker(length=None):
    data = stoker.mix(list(map(stoker.open, parts())), WEIGHTS, length=length)
    return stoker.Loader(data, rows.BATCH, shuffle=True, output="torch")


def run():
    warm(*(path for files in parts() for path in files.values()))
    x, count = rows.Mapped().x, 0
    for batch in with_stoker():
        assert np.array_equal(batch["x"], x[batch["y"]])
        count += len(batch["y"])
    assert count == 3 * rows.ROWS
    # A short epoch maps the pages of three files for the rows of one.
    mixes = {"the mix": with_stoker, "the mix, a third as long": partial(with_stoker, rows.ROWS)}
    speeds = race(mixes | {"one part alone": rows.with_stoker}, {}, lambda batch: len(batch["y"]))
    yield from speeds_as_figures(speeds)
    for name in mixes:
        yield Figure(f"{name} / one part alone", 100 * speeds[name] / speeds["one part alone"], "%", least=60, aim=90)
