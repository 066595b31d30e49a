"""`cache` uses the parts of killed runs, of other ranks and of entries of other shards, but never a wrong one."""

import gc
import json
import os
import signal
import subprocess
import sys
import textwrap
from collections import Counter
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import stoker
from stoker import DataError, from_arrays
from stoker.dataset.cache import batches as cache_batches
from stoker.dataset.cache import joining as cache_join
from stoker.sources.cache import write
from tests.storage import formats
from tests.support import ROOT


def entries(folder):
    return [path for path in folder.iterdir() if path.is_dir()]


def write_shard(folder, name, count=50, suffix="parquet", **columns):
    folder.mkdir(exist_ok=True)
    table, path = pa.table(columns or {"id": name * 10_000 + np.arange(count)}), folder / f"{name}.{suffix}"
    if suffix == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))
    elif suffix == "npy":
        np.save(path, table["id"].to_numpy().view([("id", "i8")]))
    elif suffix == "arrow":
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    else:
        (pq.write_table if suffix == "parquet" else pa.csv.write_csv)(table, path)


@pytest.fixture
def made(monkeypatch):
    """The number of rows in each batch that is made for a part."""
    sizes, original = [], cache_batches.Batching.made

    def counted(self, tasks, workers):
        for ends, chunk in original(self, tasks, workers):
            sizes.append(int(ends[1] - ends[0]) + 1)
            yield ends, chunk

    monkeypatch.setattr(cache_batches.Batching, "made", counted)
    return sizes


def by_batch(batch):
    """Shows the batch that each row was in."""
    return batch | {"first": np.full(len(batch["id"]), batch["id"][0]), "size": [len(batch["id"])] * len(batch["id"])}


def same_as_fresh(data, folder):
    cached = data.cache(folder / "cache", key="v1")
    fresh = data.cache(folder / os.urandom(4).hex(), key="v1")
    assert cached.schema == fresh.schema
    np.testing.assert_equal(list(cached), list(fresh))
    assert [cached.locate(row) for row in (0, -1)] == [fresh.locate(row) for row in (0, -1)]


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl", "csv", "npy"])
def test_a_new_shard_costs_only_itself_wherever_it_sorts(tmp_path, made, suffix):
    for name, count in ((5, 1100), (9, 30), (1, 40), (7, 50)):
        write_shard(tmp_path / "data", name, count, suffix)
        flow = stoker.open(tmp_path / "data").map(by_batch).filter(lambda batch: batch["id"] % 3 > 0)
        made.clear()
        assert len(flow.cache(tmp_path / "cache", key="v1")) and sum(made) == count
    same_as_fresh(flow, tmp_path)


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "tfrecord", "tfrecord.gz"])
def test_a_new_shard_of_records_costs_only_itself(tmp_path, made, kind):
    (folder := tmp_path / "data").mkdir()
    for name, count in ((5, 1100), (9, 30), (1, 40), (7, 50)):
        formats.write(folder, kind, name * 10_000 + np.arange(count), str(name))
        flow = formats.opened(kind, folder).flat_map(lambda batch: by_batch({"id": np.array(formats.numbers(batch))}))
        made.clear()
        assert len(flow.cache(tmp_path / "cache", key="v1")) and sum(made) == count
    same_as_fresh(flow, tmp_path)


VIEWS = {
    "with_index": lambda data: data.with_index(),
    "slice": lambda data: data.take(slice(10, 90)),
    "shuffled": lambda data: data.take(np.random.default_rng(0).permutation(len(data))),
    "split": lambda data: data.split([0.5, 0.5])[0],
    "sliding": lambda data: data.sliding(3, across_files=True).map(lambda batch: {"id": batch["id"].sum(1)}),
    "zip": lambda data: stoker.zip([data, from_arrays({"n": np.arange(len(data))})]),
    "encode": lambda data: data.encode("id"),
    "twice": lambda data: stoker.concat([data, data.map(lambda batch: {"id": -batch["id"]}), data]),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_part_is_not_used_where_a_new_shard_changes_it(tmp_path, name):
    for shards in ((4, 6), (2,), (5,)):
        for shard in shards:
            write_shard(tmp_path / "data", shard)
        same_as_fresh(VIEWS[name](stoker.open(tmp_path / "data")).map(by_batch), tmp_path)


@pytest.mark.parametrize(
    ("suffix", "old", "new"),
    [
        ("parquet", [1, 2], [0.5, 1.5]),
        ("parquet", [{"a": 1}] * 2, [{"b": 1}] * 2),
        ("parquet", ["a", "b"], [b"a", b"b"]),
        ("jsonl", [1, 2], [0.5, 1.5]),
        ("csv", [1, 2], ["a", "b"]),
    ],
)
def test_a_part_is_not_used_once_its_file_is_read_in_another_type(tmp_path, suffix, old, new):
    for name, values in enumerate([old, new]):
        write_shard(tmp_path / "data", name, suffix=suffix, x=values)
        same_as_fresh(stoker.open(tmp_path / "data").map(lambda batch: {"x": list(map(repr, batch["x"]))}), tmp_path)


def test_a_part_gets_its_own_type_back_without_the_shard_that_widened_it(tmp_path, made):
    def varied(batch):
        odd = (batch["id"] // 10_000 % 2 * ("PATH" in os.environ)).tolist()
        return {"x": [0.5 if one else 1 for one in odd], "y": [[1] * (2 + one) for one in odd]}

    for names, fields, cost in (((2, 3), ["float32", "int64[*]"], 100), ((2, 4), ["int64", "int64[2]"], 50)):
        for name in set(names) - {2} if cost == 50 else names:
            write_shard(tmp_path / "data", name)
        made.clear()
        data = stoker.open([tmp_path / f"data/{name}.parquet" for name in names]).map(varied)
        for _ in range(2):
            assert list(map(str, data.cache(tmp_path / "cache", key="v1").schema.values())) == fields
        assert sum(made) == cost


def test_two_closures_of_one_function_keep_their_own_parts(tmp_path):
    def plus(step):
        return lambda batch: {"id": batch["id"] + step}

    data = from_arrays({"id": [0, 0]})
    assert stoker.concat([data.map(plus(1)), data.map(plus(2))]).cache(tmp_path, key="v1")[:]["id"].tolist() == [
        1,
        1,
        2,
        2,
    ]


@pytest.mark.parametrize("hidden", [False, True])
def test_old_parts_are_not_used_by_changed_code(tmp_path, monkeypatch, made, hidden):
    for name, step, cost in ((1, 1, 50), (2, 1, 50), (3, 2, 150)):
        write_shard(tmp_path / "data", name)
        monkeypatch.setenv("STEP", str(step))
        read = (lambda: int(os.environ["STEP"])) if hidden else (lambda step=step: step)
        data = stoker.open(tmp_path / "data").map(lambda batch, read=read: {"x": batch["id"] + read()})
        made.clear()
        assert data.cache(tmp_path / "cache", key="v1")[0]["x"] == 10_000 + step and sum(made) == cost


def test_code_that_remembers_other_batches_gets_no_old_parts(tmp_path):
    def numbering():
        count = [0]

        def number(batch):
            count[0] += len(batch["id"])
            return {"n": np.arange(count[0] - len(batch["id"]), count[0])}

        return number

    def only_new():
        seen = set()
        return lambda batch: [value not in seen and not seen.add(value) for value in batch["id"].tolist()]

    write_shard(tmp_path / "data", 1)
    stoker.open(tmp_path / "data").map(numbering()).cache(tmp_path / "cache", key="v1")
    stoker.open(tmp_path / "data").filter(only_new()).cache(tmp_path / "cache", key="v1")
    write_shard(tmp_path / "data", 2)
    numbers = stoker.open(tmp_path / "data").map(numbering()).cache(tmp_path / "cache", key="v1")[:]["n"]
    assert (np.diff(numbers) == 1).all()
    with pytest.raises(DataError, match="choose such rows with where"):
        stoker.open(tmp_path / "data").filter(only_new()).cache(tmp_path / "cache", key="v1")


def test_an_entry_goes_once_another_replaces_it_and_nobody_reads_it(tmp_path):
    def grown(name, count=50):
        write_shard(tmp_path / "data", name, count)
        gc.collect()
        return stoker.open(tmp_path / "data").map(by_batch).cache(tmp_path / "cache", key="v1")

    first = grown(1)
    grown(2)
    assert len(entries(tmp_path / "cache")) == 2 and len(first[:]["id"]) == 50
    del first
    grown(3)
    assert len(entries(tmp_path / "cache")) == 1
    assert len(grown(2, count=7)) == 107 and len(entries(tmp_path / "cache")) == 1


def failing_at(row):
    def function(batch):
        if row in batch["id"] and "FAIL" in os.environ:
            raise KeyError(row)
        return by_batch(batch)

    return from_arrays({"id": np.arange(5120)}).map(function)


@pytest.mark.parametrize("harm", ["none", "cut", "changed"])
def test_a_run_goes_on_after_an_error_and_makes_a_damaged_part_again(tmp_path, monkeypatch, made, harm):
    with monkeypatch.context() as patch, pytest.raises(KeyError):
        patch.setenv("FAIL", "1")
        failing_at(3072).cache(tmp_path / "cache", key="v1")
    part = min((tmp_path / "cache").glob("*/*.part"))
    content = part.read_bytes()
    part.write_bytes({"none": content, "cut": content[:-9], "changed": content[:800] + b"?" + content[801:]}[harm])
    made.clear()
    failing_at(3072).cache(tmp_path / "cache", key="v1")
    assert sum(made) == 2048 + 1024 * (harm != "none") and len(entries(tmp_path / "cache")) == 1
    same_as_fresh(failing_at(3072), tmp_path)


def test_parts_are_removed_as_they_are_joined_and_a_join_that_stops_loses_none(tmp_path, monkeypatch, made):
    left, save = [], write.EntryWriter.save

    def stopping(self, parts):
        left.append(len(list(tmp_path.glob("cache/*/*.part"))))
        if len(left) == 4:
            raise KeyboardInterrupt
        save(self, parts)

    monkeypatch.setattr(cache_join, "_SAVE_BYTES", 1)
    monkeypatch.setattr(write.EntryWriter, "save", stopping)
    with pytest.raises(KeyboardInterrupt):
        failing_at(0).cache(tmp_path / "cache", key="v1")
    failing_at(0).cache(tmp_path / "cache", key="v1")
    assert left[:4] == [5, 4, 3, 2] and sum(made) == 5120 and len(entries(tmp_path / "cache")) == 1
    same_as_fresh(failing_at(0), tmp_path)


def test_a_workspace_that_was_abandoned_a_week_ago_is_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("FAIL", "1")
    with pytest.raises(KeyError):
        failing_at(3072).cache(tmp_path, key="v1")
    (workspace,) = entries(tmp_path)
    from_arrays([1]).cache(tmp_path)
    os.utime(workspace, (1, 1))
    from_arrays([2]).cache(tmp_path)
    assert not workspace.exists()


# It names each whole batch that it is given, and then waits for a line of input or for its end.
RANK = """
    import sys, numpy as np, stoker
    def split(batch):
        if len(batch["id"]) == 1024:
            print(batch["id"][0], flush=True)
            sys.stdin.readline()
        return {"id": np.repeat(batch["id"], batch["id"] % 3)}
    data = stoker.open(sys.argv[1] + "/data").flat_map(split).cache(sys.argv[1] + "/cache", key="v1")
    assert data[:]["id"].tolist() == np.repeat(np.arange(20_480), np.arange(20_480) % 3).tolist()
"""
BATCHES = list(range(0, 20_480, 1024))


@pytest.fixture
def start(tmp_path):
    write_shard(tmp_path / "data", 0, 20_480)
    with ExitStack() as stack:

        def started():
            command, pipe = [sys.executable, "-c", textwrap.dedent(RANK), tmp_path], subprocess.PIPE
            process = stack.enter_context(subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=ROOT, bufsize=0))
            stack.callback(process.kill)
            return process

        yield started


def finished(process):
    printed = process.communicate(timeout=60)[0]
    assert process.returncode == 0
    return list(map(int, printed.split()))


def test_a_run_that_is_killed_inside_one_file_goes_on_from_there(tmp_path, start):
    doomed = start()
    doomed.stdin.write(b"\n" * 13)
    assert [int(doomed.stdout.readline()) for _ in range(14)] == BATCHES[:14]
    doomed.send_signal(signal.SIGKILL)
    doomed.wait()
    assert finished(start()) == BATCHES[12:] and len(entries(tmp_path / "cache")) == 1


def test_ranks_share_the_work_and_take_over_that_of_one_that_dies(tmp_path, start):
    doomed, *others = ranks = [start() for _ in range(3)]
    lost, *firsts = [int(rank.stdout.readline()) for rank in ranks]
    assert len({lost, *firsts}) == 3
    for rank in others:
        rank.stdin.close()
        rank.stdin = None
    doomed.send_signal(signal.SIGKILL)
    assert Counter(firsts + [first for rank in others for first in finished(rank)]) == Counter(BATCHES)
    assert len(entries(tmp_path / "cache")) == 1
