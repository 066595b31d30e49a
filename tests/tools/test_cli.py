import os
import sqlite3
import subprocess
import sys
from contextlib import closing

import h5py
import numpy as np


def command(*arguments, status=0):
    environment = os.environ | {"COLUMNS": "300"}
    done = subprocess.run(
        [sys.executable, "-m", "stoker", *map(str, arguments)], capture_output=True, text=True, env=environment
    )
    assert done.returncode == status, done.stderr
    return " ".join((done.stderr if status else done.stdout).split())


def test_inspect_shows_rows_columns_and_the_shuffle_with_its_reason(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(1234, [("[bold]x", "f4", (3,)), ("y", "i8")]))
    shown = command("inspect", tmp_path / "x.npy")
    assert "Rows 1,234 Columns [bold]x float32[3] y int64 Layout uncompressed" in shown
    assert "Shuffle full: the files are uncompressed and total at most 1 GiB" in shown


def test_inspect_takes_a_formats_options(tmp_path):
    (path := tmp_path / "large").touch()
    os.truncate(path, 2 << 30)
    shown = command("inspect", path, "--format", "raw", "-o", "dtype=float32", "-o", "shape=64")
    assert "Shuffle blocks: 2 GiB of rows under 4 KiB" in shown and "32,768 blocks of about 256 rows" in shown
    assert "inputs int64[512]" in command("inspect", path, "--seq-len", 512, "-o", "dtype=uint16")


def test_inspect_shows_the_disk_that_large_blocks_take(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "cache"))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("x", (32 << 20, 64), "f4", chunks=(1 << 20, 64), compression="gzip")
    shown = command("inspect", tmp_path / "x.h5")
    assert f"Disk each rank decodes up to 8 GiB into {tmp_path}/cache/" in shown and "Warning" not in shown
    assert "Disk" not in command("inspect", tmp_path / "x.h5", "--memory", "8GiB")


def test_inspect_takes_a_database_url_and_says_how_to_give_options(tmp_path):
    with closing(sqlite3.connect(tmp_path / "x.db")) as database:
        database.executescript("CREATE TABLE a (x REAL); CREATE TABLE b (y REAL); INSERT INTO b VALUES (1)")
    assert "-o NAME=VALUE" in command("inspect", tmp_path / "x.db", status=1)
    assert "Rows 1 Columns y float64" in command("inspect", f"sqlite:///{tmp_path}/x.db", "-o", "table=b")


def test_an_option_that_is_text_may_look_like_a_number(tmp_path):
    (path := tmp_path / "x.csv").write_text("a,b\n1,-999.0\n2,3\n")
    assert "b float64" in command("inspect", path, "-o", "skip_rows=0")
    assert "b int64" in command("inspect", path, "-o", "null_values=-999.0")


def test_inspect_ignores_no_flag(tmp_path):
    np.save(path := tmp_path / "ids.npy", np.arange(100, dtype="uint16"))
    assert "Columns targets int64[4] Layout" in command("inspect", path, "--seq-len", 4, "-c", "targets")
    assert "--format is for files of rows" in command("inspect", path, "--seq-len", 4, "--format", "csv", status=1)


def test_an_error_is_one_line(tmp_path):
    message = command("inspect", tmp_path / "missing.npy", status=1)
    assert message.startswith("stoker: ") and "missing.npy" in message and "Traceback" not in message


def test_the_demo_stops_resumes_and_compares():
    shown = command("demo", "--rows", 20_000)
    assert "10/20" in shown and "20/20" in shown and "Each row came once" in shown and "× as fast" in shown
