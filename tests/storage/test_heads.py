"""Opening many files from a record of their heads and footers."""

import fcntl
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker.storage import heads
from stoker.storage.files import File

COUNT = 70
CHILD = """
import sys, stoker, pyarrow.parquet
from stoker.storage import files, heads
heads._SETTLED_SECONDS, touched, real = 0, set(), files.File._read
files.File._read = lambda file, *where: touched.add(file.path) or real(file, *where)
print(flush=True), input()
print(len(stoker.open(sys.argv[1], format="parquet")), len(touched))
"""


def write(folder, kind, number, value=None):
    values = np.full(3, number if value is None else value)
    if kind == "npy":
        np.save(folder / f"{number}.npy", values)
    else:
        pq.write_table(pa.table({"data": values, "text": ["a" * number] * 3}), folder / f"{number}.parquet")


@pytest.fixture
def kind():
    return "parquet"


@pytest.fixture
def folder(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(heads, "_SETTLED_SECONDS", 0)
    (folder := tmp_path / "data").mkdir()
    for number in range(COUNT):
        write(folder, kind, number)
    return folder


@pytest.fixture
def opened(folder, monkeypatch, kind):
    """Gives the dataset, and the number of files that were read to open it."""
    touched = set()
    for name in ("_read", "_sum_ends", "read_ranges", "stream"):
        real = getattr(File, name)
        monkeypatch.setattr(File, name, lambda file, *rest, real=real: touched.add(file.path) or real(file, *rest))
    return lambda: (touched.clear(), stoker.open(folder, format=kind), len(touched))[1:]


def record(folder):
    (path,) = (folder.parent / "cache" / "heads").iterdir()
    return path


def run(data):
    with stoker.Loader(data, 16, shuffle=True) as loader:
        return [(batch["data"].tolist(), loader.state_dict()) for batch in loader]


@pytest.mark.parametrize("kind", ["parquet", "npy"])
def test_a_later_start_reads_no_file_and_gives_the_same_batches_and_states(opened, monkeypatch):
    (first, cost), (later, later_cost) = opened(), opened()
    monkeypatch.setattr(heads, "_LEAST_FILES", 1000)
    assert (cost, later_cost) == (COUNT, 0) and run(first) == run(later) == run(opened()[0])


@pytest.mark.parametrize("kind", ["parquet", "npy"])
def test_changed_added_and_removed_files_are_noticed(folder, opened, kind):
    opened()
    before = (path := folder / f"5.{kind}").stat()
    write(folder, kind, 5, 99)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    data, cost = opened()
    assert path.stat().st_size == before.st_size and cost == COUNT and data[15]["data"] == 99
    write(folder, kind, COUNT)
    assert len(opened()[0]) == 3 * COUNT + 3
    path.unlink()
    assert opened()[0][15]["data"] == 6


def test_files_that_were_just_written_are_not_recorded(opened, monkeypatch):
    monkeypatch.setattr(heads, "_SETTLED_SECONDS", 3600)
    assert opened()[1] == opened()[1] == COUNT


@pytest.mark.parametrize("place", [b"SQLite", b"CREATE", b"x\x01", None])
def test_a_damaged_record_is_made_again(folder, opened, place):
    expected = run(opened()[0])
    data = bytearray(record(folder).read_bytes())
    data[data.rindex(place) if place else 0] ^= 1
    record(folder).write_bytes(b"" if place is None else data)
    assert run(opened()[0]) == expected
    opened()
    assert opened()[1] == 0


def test_a_record_whose_schema_is_no_text_is_made_again(folder, opened):
    opened()
    record(folder).write_bytes(record(folder).read_bytes().replace(b"CREATE TABLE", b"CREATE \xffABLE"))
    assert [opened()[1] for _ in range(3)] == [COUNT, COUNT, 0]


def test_a_cache_folder_that_cannot_be_written_has_a_stand_in(folder, opened, monkeypatch):
    (folder.parent / "cache").touch()
    monkeypatch.setenv("TMPDIR", str(folder.parent))
    assert (opened()[1], opened()[1]) == (COUNT, 0)


def test_an_error_is_the_same_from_the_record(folder, opened):
    (folder / "40.parquet").write_bytes(b"PAR1 and no more")
    for _ in range(2):
        with pytest.raises(stoker.DataError, match=r"40\.parquet has no Parquet footer"):
            opened()


def test_nobody_waits_for_ever_on_a_maker_that_has_stalled(folder, opened, monkeypatch):
    opened()
    (path := record(folder)).unlink()
    monkeypatch.setattr(heads, "_STALLED_SECONDS", 0.05)
    with open(f"{path}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert opened()[1] == COUNT and opened()[1] == 0


def test_of_several_processes_at_once_only_one_reads_the_files(folder):
    command = [sys.executable, "-c", CHILD, folder]
    children = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) for _ in range(3)]
    for child in children:
        child.stdout.readline()
    for child in children:
        child.stdin.write(b"\n")
    answers = sorted(tuple(map(int, child.communicate()[0].split())) for child in children)
    assert answers == [(3 * COUNT, 0), (3 * COUNT, 0), (3 * COUNT, COUNT)]


def test_what_lies_beside_a_token_file_is_never_taken_from_the_record(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(heads, "_SETTLED_SECONDS", 0)
    paths = [tmp_path / f"{number}.ds" for number in range(COUNT)]
    for width, dtype in ((2, "<u2"), (4, "<u4")):
        for path in paths:
            if not path.exists():
                np.arange(8, dtype="<u2").tofile(path)
            np.array([16 // width], "<u8").tofile(f"{path}.index")
        expected = np.fromfile(paths[0], dtype)[:3]
        assert stoker.tokens(paths, 3)[0]["inputs"].tolist() == expected.tolist()
        assert len(os.listdir(tmp_path / "cache" / "heads")) == 1
