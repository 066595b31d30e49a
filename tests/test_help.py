"""The main calls show an example in `help()`, and each example runs."""

import inspect
import re
import sqlite3
import textwrap
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker

MAIN_CALLS = [
    *("open", "from_arrays", "sql", "tokens", "from_iterable", "concat", "zip", "mix"),
    *("Loader", "TokenReader", "Shuffle", "Processes", "Pad", "Ragged", "ByLength", "Packed"),
]


def example_of(documented):
    """Return the indented blocks of a docstring, as one program."""
    blocks = re.findall(r"\n\n((?:    .*\n)+)", inspect.getdoc(documented) + "\n")
    return textwrap.dedent("".join(blocks))


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Work in a folder that holds the files which the examples name."""
    monkeypatch.chdir(tmp_path)
    table = pa.table({"x": np.linspace(0, 1, 600), "y": np.arange(600) % 3, "text": ["some words"] * 600})
    for folder in ("train", "web", "code"):
        (tmp_path / folder).mkdir()
        pq.write_table(table, f"{folder}/0.parquet")
    (tmp_path / "tokens").mkdir()
    np.arange(5000, dtype="uint16").tofile("tokens/0.bin")
    np.save("x.npy", np.zeros((10, 4)))
    np.save("y.npy", np.arange(10))
    (tmp_path / "manifest.jsonl").write_text('{"audio": "a.flac", "duration": 2.5}\n')
    with closing(sqlite3.connect("shop.db")) as database:
        database.execute("CREATE TABLE orders AS SELECT 1 AS id, 120.0 AS price")


@pytest.mark.parametrize("name", ["stoker", *MAIN_CALLS])
def test_help_shows_an_example_that_runs(name, files):
    example = example_of(stoker if name == "stoker" else getattr(stoker, name))
    assert ("stoker." if name == "stoker" else f"stoker.{name}(") in example
    exec(example, {"stoker": stoker, "np": np, "__name__": "__main__"})
