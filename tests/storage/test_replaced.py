"""A file that changes while it is open gives its old rows or a `DataError`."""

import os
import pickle
import time

import numpy as np
import pytest

import stoker
from stoker import DataError
from stoker.storage import files
from tests.storage.formats import WRITERS, numbers, opened, write

# Every value has five digits, so that a file of the new ones has the size of the old.
OLD = np.arange(10_000, 30_000)
NEW = OLD + 50_000
KINDS = [kind for kind in WRITERS if kind != "sqlite"]
COPIED = ("csv.gz", "wide.csv", "json", "tfrecord.gz", "tar.gz")


def replace(path, content):
    (new := path.with_name("new")).write_bytes(content)
    status = path.stat()
    os.utime(new, ns=(status.st_atime_ns, status.st_mtime_ns))
    new.replace(path)


def rewrite(path, content):
    later = path.stat().st_mtime_ns + 10**9  # the clock of a file system may be coarse
    with open(path, "r+b") as stream:
        stream.write(content)
    os.utime(path, ns=(later, later))
    time.sleep(0.001)  # many mapped files are looked at no oftener than four times in this


def saved(folder, kind, values, stem="a"):
    """The path, and the bytes of a file that differs from it only in one row in the middle."""
    changed = values.copy()
    changed[len(values) // 2] += 50_000
    content = write(folder, kind, changed, stem).read_bytes()
    return write(folder, kind, values, stem), content


@pytest.mark.parametrize("change", [replace, rewrite])
@pytest.mark.parametrize("kind", KINDS)
def test_no_read_gives_new_bytes(tmp_path, kind, change):
    values = OLD[:200] if "tar" in kind or "tfrecord" in kind else OLD
    path, content = saved(tmp_path, kind, values)
    data, fresh = opened(kind, path), opened(kind, path)
    scattered, run = [len(values) // 2, 3, 150], slice(0, len(values) - 1)
    assert numbers(data[scattered]) == values[scattered].tolist()
    pickled = pickle.dumps(data)
    change(path, content)
    for rows in (scattered, run):
        for dataset in (data, fresh, pickle.loads(pickled)):
            try:
                assert numbers(dataset[rows]) == values[rows].tolist()
            except DataError as error:
                assert path.name in str(error) and "open it again" in str(error)
    if kind not in COPIED:
        with pytest.raises(DataError, match="open it again"):
            fresh[run]


@pytest.mark.parametrize("change", [replace, rewrite])
@pytest.mark.parametrize("shuffle", [False, True, stoker.Shuffle("32KiB", mode="blocks")])
@pytest.mark.filterwarnings("ignore:a shuffle window")
def test_a_loop_stops_before_it_gives_a_new_row(tmp_path, change, shuffle):
    content = write(tmp_path, "npy", OLD.astype(np.float64)).read_bytes()
    path, seen = write(tmp_path, "npy", OLD), []
    loader = stoker.Loader(stoker.open(path), 500, shuffle=shuffle, prefetch=1, workers=0)
    with loader, pytest.raises(DataError, match=r"a\.npy was replaced"):
        for step, batch in enumerate(loader):
            seen += numbers(batch)
            if step == 2:
                change(path, content)
    assert set(seen) < set(OLD.tolist())


@pytest.mark.parametrize("kind", ["npy", "raw", "tokens"])
def test_one_of_many_mapped_files_is_noticed_at_once_when_it_is_written_again(tmp_path, kind):
    content = write(tmp_path, kind, NEW[:50], 17).read_bytes()
    paths = [write(tmp_path, kind, OLD[:50], number) for number in range(300)]
    data = opened(kind, paths)
    rows = np.arange(0, len(data), 7)
    data[rows]
    rewrite(paths[17], content)
    for _ in range(3):
        with pytest.raises(DataError, match=rf"17\.{kind} was replaced"):
            data[rows]


def test_an_edit_in_the_middle_of_one_of_many_mapped_files_is_noticed_in_turn(tmp_path):
    paths, contents = zip(*(saved(tmp_path, "npy", OLD, number) for number in range(8)), strict=True)
    data, rows = stoker.open(paths), np.arange(8) * len(OLD)
    data[rows]
    rewrite(paths[5], contents[5])
    with pytest.raises(DataError, match=r"5\.npy was written to or touched"):
        for _ in paths:
            time.sleep(0.001)
            data[rows]


@pytest.mark.parametrize("change", [replace, rewrite])
def test_long_runs_that_are_not_in_the_page_cache_are_checked_too(tmp_path, change):
    values = np.arange(400_000)
    path, content = saved(tmp_path, "npy", values)
    data = stoker.open(path)
    change(path, content)
    with open(path, "rb") as stream:
        os.fsync(stream.fileno())
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with pytest.raises(DataError, match="open it again"):
        data[values.reshape(-1, 5000)[::2].ravel()]


@pytest.mark.parametrize("kind", ["npy", "tokens", "deflated.npz", "parquet", "arrow", "csv"])
def test_a_new_mode_or_link_is_no_change_and_neither_is_touching_a_small_file(tmp_path, kind):
    paths = [write(tmp_path, kind, OLD if number else OLD[:100], number) for number in range(6)]
    data = opened(kind, paths)
    rows = np.arange(0, len(data), 97)
    expected = numbers(data[rows]), numbers(data[:])
    for path in paths:
        path.chmod(0o400)
        os.link(path, f"{path}.link")
    os.utime(paths[0], (1, 1))
    assert (numbers(data[rows]), numbers(data[:])) == expected


@pytest.mark.parametrize("kind", ["npy", "csv"])
def test_another_machine_may_have_a_copy_of_the_file_but_no_other_file(tmp_path, kind, monkeypatch):
    other = write(tmp_path, kind, NEW).read_bytes()
    pickled = pickle.dumps(stoker.open(path := write(tmp_path, kind, OLD)))
    monkeypatch.setattr(files, "_machine", lambda: "elsewhere")
    replace(path, path.read_bytes())
    assert numbers(pickle.loads(pickled)[[7, 3]]) == [10_007, 10_003]
    replace(path, other)
    with pytest.raises(DataError, match="was replaced"):
        pickle.loads(pickled)[[7, 3]]


@pytest.mark.parametrize("change", [replace, rewrite, lambda path, content: os.truncate(path, 10)])
@pytest.mark.parametrize("name", ["0.npy", "1.npy", "1.offsets.npy", "2.tags.npy"])
def test_the_files_of_a_cache_are_checked(tmp_path, name, change):
    data = stoker.from_arrays({"x": [1, 2], "run": [[1], [2, 3]], "text": ["a", None]}).cache(tmp_path)
    data[:]
    (path,) = tmp_path.glob(f"*/{name}")
    change(path, path.read_bytes()[:-1] + b"\1")
    time.sleep(0.001)
    with pytest.raises(DataError, match=f"{name} .*open it again"):
        data[:]


def test_one_of_many_mapped_arrow_files_is_noticed(tmp_path):
    content = write(tmp_path, "arrow", NEW, 7).read_bytes()
    paths = [write(tmp_path, "arrow", OLD, number) for number in range(12)]
    data, rows = stoker.open(paths), np.arange(12) * len(OLD)
    data[rows]
    rewrite(paths[7], content)
    with pytest.raises(DataError, match=r"7\.arrow was replaced"):
        data[rows]


def test_a_parquet_decoder_that_is_left_open_gives_no_new_rows(tmp_path):
    values = np.arange(1_000_000)
    content = write(tmp_path, "parquet", -values).read_bytes()
    data = stoker.open(path := write(tmp_path, "parquet", values))
    data[:10]
    rewrite(path, content)
    with pytest.raises(DataError, match="open it again"):
        data[900_000:900_010]
