import json
import sys

import pytest

from stoker.tools.bench.launch import Command
from stoker.tools.bench.run import bench

SMALL = {
    "workflow.generate_data": True,
    "workflow.evaluation": False,
    "dataset.data_folder": "data",
    "dataset.num_files_train": 8,
    "dataset.num_files_eval": 2,
    "dataset.record_length_bytes": 1024,
    "train.epochs": 1,
    "train.computation_time": 0,
    "evaluation.eval_time": 0,
    "output.folder": "out",
}


@pytest.fixture
def words(tmp_path, monkeypatch):
    """Overrides for a small workload in an empty folder. In a key, two underscores stand for a dot."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def make(**keys):
        keys = SMALL | {key.replace("__", "."): value for key, value in keys.items()}
        return [f"++workload.{key}={value}" for key, value in keys.items()]

    return make


@pytest.fixture
def run(words, tmp_path):
    """Runs that workload, and returns its summary."""

    def go(*first, options=None, **keys):
        bench(Command([*first, *words(**keys)], **options or {}))
        summary = tmp_path / "out/summary.json"
        return json.loads(summary.read_text()) if summary.exists() else None

    return go
