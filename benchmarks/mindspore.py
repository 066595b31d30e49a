"""MindSpore's interface: its iterators on the rows workload, short epochs, and a sink that hides slow loading."""

import statistics
import time

import numpy as np

import stoker.compat.mindspore as ds
from benchmarks.environments import command, conversation, environment
from benchmarks.harness import SLOW_SECONDS, Figure, check_rows, race, speeds_as_figures, timed

SHORT_EPOCHS, SHORT_ROWS = 200, 256
STEPS, STEP_SECONDS = 60, 0.01


def peer():
    return environment("mindspore", "mindspore==2.10.0 numpy==1.26.4 cloudpickle")


def iterators():
    from benchmarks import rows  # which imports torch

    paths = list(rows.files().values())
    x, y = map(np.load, paths)

    def dataset():
        return ds.NumpySlicesDataset((x, y), ["x", "y"]).batch(rows.BATCH)

    ours = {
        "Stoker, tuple iterator": lambda: timed(dataset().create_tuple_iterator, lambda row: len(row[1])),
        "Stoker, dict iterator": lambda: timed(dataset().create_dict_iterator, lambda row: len(row["y"])),
    }
    check_rows(dataset().create_dict_iterator(), x, whole=True)
    ways = {"MindSpore": "1 tensor", "MindSpore, NumPy output": "1 numpy", "MindSpore, 2 workers": "2 numpy"}
    runs = {name: [] for name in ours | ways}
    with conversation(command(peer(), "mindspore_peer.py", *paths, rows.BATCH, SLOW_SECONDS), GLOG_v="3") as ask:
        for _ in range(3):
            for name, way in ways.items():
                runs[name].append(float(ask(way)))
            for name, epoch in ours.items():
                runs[name] += [epoch() for _ in range(3)]
    speeds = {name: statistics.median(found) for name, found in runs.items()}
    ratio = min(map(speeds.get, ours)) / max(map(speeds.get, ways))
    return [*speeds_as_figures(speeds), Figure("the slower iterator / MindSpore's best", ratio, "×", least=100)]


def short_epochs():
    data = ds.NumpySlicesDataset((np.zeros((SHORT_ROWS, 64), np.float32), np.arange(SHORT_ROWS))).batch(32)

    def one():
        iterator = data.create_tuple_iterator(num_epochs=SHORT_EPOCHS)
        return (row for _ in range(SHORT_EPOCHS) for row in iterator)

    def many():
        return (row for _ in range(SHORT_EPOCHS) for row in data)

    fast = {"short epochs, one iterator": one, "short epochs, a new iterator each": many}
    speeds = race(fast, {}, lambda row: len(row[1]), rounds=5)
    kept, renewed = speeds.values()
    return [*speeds_as_figures(speeds), Figure("one iterator / a new one each epoch", kept / renewed, "×", least=1)]


class Slow:
    """A batch takes as long to load as a step takes. Both sleep, as if for a disk and an accelerator."""

    def __len__(self):
        return STEPS

    def __getitem__(self, number):
        time.sleep(STEP_SECONDS)
        return np.full((32, 64), number, np.float32)


def step(_):
    time.sleep(STEP_SECONDS)


def sinking():
    data, model = ds.GeneratorDataset(Slow(), ["x"]), ds.Model(step, progress=False)
    ways = {
        "the steps alone": lambda: list(map(step, range(STEPS))),
        "an epoch in sink mode": lambda: model.train(1, data, dataset_sink_mode=True),
        "an epoch without it": lambda: model.train(1, data, dataset_sink_mode=False),
    }
    runs = {name: [] for name in ways}
    for _ in range(5):
        for name, epoch in ways.items():
            began = time.perf_counter()
            epoch()
            runs[name].append(1000 * (time.perf_counter() - began))
    alone, sunk, _ = spent = [statistics.median(found) for found in runs.values()]
    figures = [Figure(name, value, "ms") for name, value in zip(ways, spent, strict=True)]
    return [*figures, Figure("sink mode / the steps alone", sunk / alone, "×", most=1.1)]


def run():
    return [*iterators(), *short_epochs(), *sinking()]
