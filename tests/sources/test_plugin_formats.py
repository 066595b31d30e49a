"""Formats that other packages add: the example of a folder format, and a callable as an entry point."""

import ast
import importlib
import sys

import numpy as np
import pytest

import stoker
from stoker.testing import check_source
from tests.plugins import EXAMPLE, install_example, register

VALUES = {"x": np.random.default_rng(0).random((50, 3, 2), np.float32), "y": np.arange(50)}


@pytest.fixture
def write(tmp_path_factory, monkeypatch):
    monkeypatch.syspath_prepend(install_example(tmp_path_factory.mktemp("site")))
    yield importlib.import_module("column_folder").write
    del sys.modules["column_folder"]


def test_the_example_uses_only_public_names():
    imports = [
        node for node in ast.walk(ast.parse((EXAMPLE / "column_folder.py").read_text())) if hasattr(node, "module")
    ]
    ours = {node.module: {alias.name for alias in node.names} for node in imports if node.module.startswith("stoker")}
    assert ours.keys() == {"stoker", "stoker.formats"}
    assert all(names <= set(importlib.import_module(module).__all__) for module, names in ours.items())


def test_the_example_is_found_by_its_entry_point_and_keeps_the_contract(tmp_path, write):
    write(tmp_path / "table", VALUES)
    check_source(stoker.open(tmp_path / "table"), VALUES)
    check_source(stoker.open(tmp_path / "table", format="column_folder"), VALUES)


def test_it_is_told_the_columns(tmp_path, write):
    write(tmp_path / "table", VALUES)
    (tmp_path / "table" / "0.bin").write_bytes(b"short")
    check_source(stoker.open(tmp_path / "table", columns=["y"]), {"y": VALUES["y"]})
    with pytest.raises(stoker.DataError, match="0.bin has 5 bytes"):
        stoker.open(tmp_path / "table")


def test_its_folders_are_found_below_others_and_in_lists_and_patterns(tmp_path, write):
    for name, value in (("train/part-2", 2), ("train/part-10", 10), ("train/deep/er", 0), ("test", 5)):
        write(tmp_path / name, {"y": np.array([value, value])})
    (tmp_path / "train" / "README.txt").write_text("notes")
    for paths, options, expected in (
        (tmp_path / "train", {}, [0, 2, 10]),
        (tmp_path / "train", {"format": "column_folder"}, [0, 2, 10]),
        (tmp_path / "train/part-*", {}, [2, 10]),
        ([tmp_path / "train/part-10", tmp_path / "test", tmp_path / "train/deep"], {}, [10, 5, 0]),
        (tmp_path, {"split": "test"}, [5]),
    ):
        assert stoker.open(paths, **options)[:]["y"].tolist() == np.repeat(expected, 2).tolist()
    assert stoker.open({"a": tmp_path / "test", "b": tmp_path / "train/part-2"})[0] == {"a": 5, "b": 2}


@pytest.mark.parametrize("name", ["lines", "lance"])
def test_a_function_opens_each_file_and_may_have_a_tables_name(tmp_path, monkeypatch, name):
    (site := register(tmp_path / "site", name, {name: f"{name}_plugin:open_one"})).joinpath(
        f"{name}_plugin.py"
    ).write_text(
        "import numpy\n"
        "class Lines:\n"
        "    def __init__(self, values): self.values = values\n"
        "    def __len__(self): return len(self.values)\n"
        "    def read(self, rows, columns): return {'y': self.values[rows]}\n"
        "def open_one(path, plus=0): return Lines(numpy.loadtxt(path, int) + plus)\n"
    )
    monkeypatch.syspath_prepend(site)
    (folder := tmp_path / "data").mkdir()
    for number in (1, 3):
        (folder / f"{number}.dat").write_text(f"{number}\n{number + 1}\n")
    check_source(stoker.open(folder / "*.dat", format=name, plus=10), {"y": np.arange(11, 15)})
