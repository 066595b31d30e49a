"""Data for the trainers, and a way to run many checks in one launch of real ranks, as the imports are slow."""

import json
import os
import subprocess
import sys
import time
import traceback
import warnings
from itertools import chain, islice, repeat
from pathlib import Path

import numpy as np

import stoker
from tests.support import ROOT

RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
ON_CPU = not os.environ.get("CUDA_VISIBLE_DEVICES")
# 7 steps on 2 ranks in batches of 4, the last of them uneven.
ROWS, EPOCHS = 51, 3
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "JAX_PLATFORMS": "cpu",
}


class Stop(Exception):
    """Stands for a crash."""


def columns(count):
    x = np.random.default_rng(0).normal(size=(count, 3)).astype("float32")
    y = x.sum(axis=1, keepdims=True) + np.arange(count, dtype="float32")[:, None] / count * 5
    return {"row": np.arange(count), "x": x, "y": y}


def table(count=ROWS):
    return stoker.from_arrays(columns(count))


def stream(count=ROWS):
    made = columns(count)
    return stoker.from_iterable(
        lambda: ({name: made[name][row] for name in made} for row in range(count)), sharded=False
    )


def is_kept(row):
    """Keeps more of the early rows, so that ranks end on different steps."""
    return (row < 20) | (row % 3 == 0)


def flow(count=ROWS):
    return table(count).filter(lambda batch: is_kept(batch["row"]))


def line_of(loader, steps):
    """The first batches of this rank's passes, whatever the other ranks have."""
    return [batch["row"].tolist() for batch in islice(chain.from_iterable(map(loader.together, repeat(bool))), steps)]


def documents(count, seed=0):
    random = np.random.default_rng(seed)
    return stoker.from_arrays({"input_ids": [random.integers(1, 20, random.integers(2, 9)) for _ in range(count)]})


class Watched:
    """Notes each row that is read."""

    def __init__(self):
        self.columns, self.read = columns(ROWS), []

    def __len__(self):
        return ROWS

    def __getitem__(self, row):
        self.read.append(int(row))
        return {name: column[row] for name, column in self.columns.items()}


def shuffled(data=None, batch_size=4, **options):
    options = options if ON_CPU else {"output": "torch", "device": "cuda"} | options
    return stoker.Loader(table() if data is None else data, batch_size, shuffle=True, seed=3, **options)


def plain_loop(loader, epochs=EPOCHS, column="row"):
    return [batch[column].tolist() for _ in range(epochs) for batch in loader]


def evaluations():
    """Of 1,003 rows: with last batches that are uneven, filled, empty, and only filling."""
    filled = stoker.Pad(fill_batch=True)
    return [
        stoker.Loader(table(1003), 100),
        stoker.Loader(table(1003), 100, collate_fn=filled),
        stoker.Loader(table(1003), 1),
        stoker.Loader(table(3), 1, collate_fn=filled),
    ]


def checks_in(name):
    """Without importing the module, and so its framework."""
    lines = (Path(__file__).parent / f"{name}.py").read_text().splitlines()
    return [line[10:].partition("(")[0] for line in lines if line.startswith("def check_")]


def launch(name, folder, ranks, only=(), **environment):
    """Runs a module's checks on each rank, and returns what each check has raised."""
    processes = []
    for rank in range(ranks):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
        # Frameworks read these two, but the ranks meet through a file.
        place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1}
        variables = os.environ | OFFLINE | environment | {"KERAS_HOME": str(folder), "PYTHONPATH": str(ROOT)}
        variables |= {key: str(value) for key, value in place.items() if ranks > 1}
        with open(folder / f"log-{rank}", "w") as log:
            command = [sys.executable, "-m", f"tests.trainers.{name}", *only]
            processes.append(subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log))
    deadline = time.monotonic() + 500
    try:
        while time.monotonic() < deadline and {process.poll() for process in processes} in ({None}, {None, 0}):
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    logs = "\n".join((folder / f"log-{rank}").read_text()[-3000:] for rank in range(ranks))
    paths = [folder / f"results-{rank}.json" for rank in range(ranks)]
    results = [json.loads(path.read_text()) if path.exists() else {} for path in paths]
    return {
        check: "".join(one.get(check, "") for one in results) or ("" if all(check in one for one in results) else logs)
        for check in only or checks_in(name)
    }


def main(namespace):
    """Each check gets a folder that the ranks share. After a failure they may be out of step, so they end."""
    if RANKS > 1:
        import torch.distributed

        torch.distributed.init_process_group("gloo", f"file://{Path.cwd()}/meeting", rank=RANK, world_size=RANKS)
    warnings.simplefilter("error", stoker.StokerWarning)
    results = {}
    for name in sys.argv[1:] or [name[6:] for name in namespace if name.startswith("check_")]:
        (folder := Path.cwd() / name).mkdir(exist_ok=True)
        try:
            namespace[f"check_{name}"](folder)
            results[name] = ""
        except Exception:
            results[name] = traceback.format_exc()
        Path(f"results-{RANK}.json").write_text(json.dumps(results))
        if results[name] and RANKS > 1:
            sys.exit(results[name])
        barrier()


def barrier():
    if RANKS > 1:
        sys.modules["torch.distributed"].barrier()
