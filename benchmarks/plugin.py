"""500k rows of 64 float32 and an int64 label, fully shuffled, in the example package's format and in NPY files."""

import importlib
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import stoker
from benchmarks.harness import Figure, check_rows, made, race, speeds_as_figures, warm
from benchmarks.parquet import BATCH, ROWS, values
from tests.plugins import install_example


def shuffled(paths):
    return stoker.Loader(stoker.open(paths), BATCH, shuffle=True, output="torch")


def run():
    columns = {"x": values(), "y": np.arange(ROWS)}
    with tempfile.TemporaryDirectory() as site, mock.patch.object(sys, "path", [site, *sys.path]):
        install_example(Path(site))
        folder = made("plugin", partial(importlib.import_module("column_folder").write, arrays=columns))
        files = {name: made(f"plugin-{name}.npy", partial(np.save, arr=array)) for name, array in columns.items()}
        warm(*folder.iterdir(), *files.values())
        contenders = {"the example's format": partial(shuffled, folder), "NPY, built in": partial(shuffled, files)}
        for batches in contenders.values():
            check_rows(batches(), columns["x"], whole=True)
        speeds = race(contenders, {}, lambda batch: len(batch["y"]), rounds=21)
    ours, theirs = speeds.values()
    return [*speeds_as_figures(speeds), Figure("plugin / built-in", 100 * ours / theirs, "%", least=90, aim=100)]
