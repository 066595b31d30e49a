"""`stoker bench` beside DLIO Benchmark 2.0.0, on the same files and with no compute."""

import json
import os
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path
from time import perf_counter

from benchmarks.environments import environment
from benchmarks.harness import DATA, Figure, made

# DLIO also asks for DALI, which only its DALI loader uses. mpich is the MPI library that mpi4py loads.
PACKAGES = "torch==2.13.0 tensorflow pydftracer==1.0.2 hydra-core h5py mpi4py mpich pandas pillow psutil"
# Files, bytes in each, the batch size, and the least ratio.
SIZES = {"small": (2048, 4096, 16, 3), "large": (16, 16 << 20, 2, 1)}


def peer():
    return environment("dlio", PACKAGES, "--no-deps dlio-benchmark==2.0.0")


def launch(tool, keys, **variables):
    """Runs the workload `default` with these keys. Returns each epoch's times, or None if it only generated."""
    command = [sys.executable, "-m", "stoker", "bench"] if tool == "Stoker" else [peer() / "bin/dlio_benchmark"]
    with tempfile.TemporaryDirectory() as folder:
        keys = {
            "workflow.evaluation": False,
            "dataset.num_files_eval": 0,
            "dataset.num_subfolders_eval": 0,
            "train.computation_time": 0,
            "output.folder": folder,
        } | keys
        words = [f"++workload.{key}={value}" for key, value in keys.items()]
        done = subprocess.run(
            [*command, *words], cwd=folder, env=os.environ | variables, capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"{tool} failed:\n{done.stderr[-2000:]}")
        times = Path(folder, "per_epoch_stats.json")
        return json.loads(times.read_text()) if times.exists() else None


def speed(tool, keys):
    """Over whole epochs, by each tool's own clock."""
    epochs = launch(tool, keys | {"train.epochs": 2, "reader.read_threads": 2}).values()
    spans = (datetime.fromisoformat(one["end"]) - datetime.fromisoformat(one["start"]) for one in epochs)
    return len(epochs) * keys["dataset.num_files_train"] / sum(span.total_seconds() for span in spans)


def run():
    figures = []
    for size, (files, length, batch, least) in SIZES.items():
        for format in ("npz", "hdf5"):
            keys = {"dataset.format": format, "dataset.num_files_train": files, "dataset.record_length": length}
            making = keys | {"workflow.generate_data": True, "workflow.train": False}
            folder = made(
                f"dlio-{size}-{format}",
                lambda path, making=making: launch("Stoker", making | {"dataset.data_folder": path.absolute()}),
            )
            keys |= {"dataset.data_folder": folder.absolute(), "reader.batch_size": batch}
            speed("Stoker", keys)  # warms the page cache
            theirs, ours = speed("DLIO", keys), speed("Stoker", keys)
            figures += [
                Figure(f"{size} {format}: DLIO", theirs, "rows/s"),
                Figure(f"{size} {format}: Stoker", ours, "rows/s"),
                Figure(f"{size} {format}: against DLIO", ours / theirs, "×", least=least),
            ]
    tiny = {"dataset.data_folder": (DATA / "dlio-small-npz").absolute(), "dataset.num_files_train": 4}
    seconds = []
    for _ in range(3):
        began = perf_counter()
        launch("Stoker", tiny | {"train.epochs": 1})
        seconds.append(perf_counter() - began)
    return [*figures, Figure("a whole run of one step", min(seconds), "s", most=1)]
