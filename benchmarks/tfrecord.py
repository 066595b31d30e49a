"""200k Examples of 64 floats and an integer in 4 TFRecord files, verified, parsed and shuffled.

TensorFlow runs in an environment of its own: the folder in STOKER_BENCH_TENSORFLOW, or one that is made on first use.
"""

import os
import statistics
import subprocess
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np

import stoker
from benchmarks.environments import command, conversation, environment
from benchmarks.harness import (
    DATA,
    Figure,
    check_rows,
    empty_cache,
    in_new_process,
    made,
    speeds_as_figures,
    timed,
    warm,
)
from benchmarks.memory import compare

ROWS, FILES, BATCH, ROUNDS = 200_000, 4, 1024, 3
PACKAGE = "tensorflow-cpu" if sys.platform == "linux" and os.uname().machine == "x86_64" else "tensorflow"


def values():
    return np.random.default_rng(0).random((ROWS, 64), np.float32)


def peer_command(*arguments):
    return command(environment("tensorflow", PACKAGE), "tfrecord_peer.py", *arguments)


def files():
    def write(folder):
        folder.mkdir(exist_ok=True)
        subprocess.run(peer_command("write", source, folder, FILES), check=True)

    source = made("tfrecord.npy", lambda path: np.save(path, values()))
    return source, made("tfrecord", write)


@contextmanager
def tensorflow(source, folder):
    """Gives its ways by name. Each runs an epoch in the other process, and returns its speed."""
    with conversation(peer_command("read", source, folder, BATCH)) as ask:
        yield {name: lambda name=name: float(ask(name)) for name in ask("").split(";")}


def with_stoker(shuffle=True, **settings):
    data = stoker.open(DATA / "tfrecord/train.tfrecord-*")
    return stoker.Loader(data, BATCH, shuffle=shuffle, output="torch", **settings)


def memory(folder):
    def write(path):
        path.mkdir(exist_ok=True)
        for shard in folder.iterdir():
            (path / shard.name).write_bytes(shard.read_bytes() * 10)

    large = made("tfrecord-large", write)
    figures = compare("memory beyond the index", "stoker.open(path), stoker.Shuffle('8MiB')", folder, large)
    code = """
import sys, tracemalloc, stoker
stoker.open(sys.argv[1])
tracemalloc.start()
data = stoker.open(sys.argv[2])
print(tracemalloc.get_traced_memory()[0] / len(data))
"""
    return [*figures, Figure("memory of the index", in_new_process(code, folder, large), "B/record", most=10)]


def run():
    source, folder = files()
    warm(*folder.iterdir())

    def speed(batches):
        return timed(batches, lambda batch: len(batch["y"]))

    def first_time():
        with empty_cache():
            return speed(with_stoker)

    ours = {
        "Stoker": lambda: speed(with_stoker),
        "Stoker, 16 MiB windows": lambda: speed(lambda: with_stoker(stoker.Shuffle("16MiB"))),
        "Stoker, with the indexing pass": first_time,
    }
    with mock.patch.dict(os.environ, TF_CPP_MIN_LOG_LEVEL="3"):
        for shuffle in (True, stoker.Shuffle("16MiB")):
            check_rows(with_stoker(shuffle), values(), whole=True)
        with tensorflow(source, folder) as theirs:
            runs = {name: [] for name in ours | theirs}
            for _ in range(ROUNDS):
                for name, epoch in (ours | theirs).items():
                    runs[name] += [epoch() for _ in range(3 if name in ours else 1)]
        speeds = {name: statistics.median(found) for name, found in runs.items()}
        shuffled, best = speeds[next(iter(theirs))], max(speeds[name] for name in theirs)
        return [
            *speeds_as_figures(speeds),
            Figure("Stoker / tf.data with a shuffle buffer", speeds["Stoker"] / shuffled, "×", least=12, aim=30),
            Figure("Stoker / the best tf.data", speeds["Stoker"] / best, "×"),
            Figure("Stoker in windows / the best tf.data", speeds["Stoker, 16 MiB windows"] / best, "×"),
            *memory(folder),
        ]
