"""Users' objects and functions: how they are called, and what becomes of their results."""

import collections
import sqlite3
import threading
import time
from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch

import stoker
from stoker import Dataset, Loader
from tests.doubles import Items, Numbers, eventually, ids, plain

ROWS = [
    {"x": [11, 12], "y": 0},
    {"x": [13, 14, 15], "y": 0},
    {"x": [16, 17, 18, 19, 20], "y": 0},
    {"x": [21, 22, 23], "y": 1},
]


@pytest.mark.parametrize(
    "data", [ROWS, stoker.from_arrays(ROWS), Dataset(ROWS).map(dict), Dataset(ROWS).select("x", "y")]
)
@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_uneven_rows_are_padded_with_no_collate_function(data, output):
    batches = list(Loader(data, 2, output=output))
    assert [batch["x"].tolist() for batch in batches] == [
        [[11, 12, 0], [13, 14, 15]],
        [[16, 17, 18, 19, 20], [21, 22, 23, 0, 0]],
    ]
    assert ids(batches, "y") == [0, 0, 0, 1] and torch.is_tensor(batches[0]["x"]) == (output == "torch")


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_a_collate_function_gets_the_rows_and_its_result_is_untouched(output):
    results = []

    def collate(rows):
        results.append({"rows": rows, "tensor": torch.ones(1)})
        return results[-1]

    first, second = Loader(ROWS, 2, collate_fn=collate, output=output)
    assert first is results[0] and second is results[1] and first["rows"][1] is ROWS[1]
    (rows,) = Loader(stoker.from_arrays(ROWS), 4, collate_fn=lambda rows: rows)
    assert type(rows) is list and [row["x"].tolist() for row in rows] == [row["x"] for row in ROWS]


class Batches:
    def __init__(self):
        self.asked, self.made = [], []

    def __len__(self):
        return 50

    def __getitem__(self, rows):
        self.asked.append(rows)
        self.made.append((torch.from_numpy(rows), {"any": object()}))
        return self.made[-1]


@pytest.mark.parametrize("workers", [None, 0, 1, 3])
@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_a_batched_object_gets_one_call_a_batch_and_its_result_is_passed_on(workers, output):
    thing = Batches()
    with Loader(Dataset(thing, batched=True), 8, shuffle=True, workers=workers, output=output) as loader:
        batches = list(loader)
        loader.state_dict(), repr(loader), loader.stats()
    assert len(thing.asked) == 7 and all(rows.dtype == np.int64 for rows in thing.asked)
    assert set(map(id, batches)) == set(map(id, thing.made))


def test_a_collate_function_gets_the_finished_batch_of_a_batched_object():
    thing = Batches()
    data = Dataset(thing, batched=True).take(slice(10, 20))
    assert list(Loader(data, 8, collate_fn=lambda batch: batch[0].tolist())) == [list(range(10, 18)), [18, 19]]


def test_getitems_is_used_when_present():
    class Many(Items):
        def __getitems__(self, rows):
            self.calls.append(rows)
            return [{"id": row} for row in rows]

    thing = Many(5)
    assert ids(Loader(thing, 3)) == [0, 1, 2, 3, 4] and thing.calls == [[0, 1, 2], [3, 4]]


def test_batches_have_the_structure_of_the_rows():
    Pair = collections.namedtuple("Pair", "left right")
    rows = [
        ({"a": {"f": i / 2, "b": i > 0, "s": f"s{i}", "l": [1] * (i + 1)}, 3: (i, 2)}, Pair(np.ones(2), torch.ones(3)))
        for i in range(2)
    ]
    ((nested, pair),) = Loader(rows, 2)
    assert nested["a"]["f"].dtype == np.float32 and nested["a"]["b"].tolist() == [False, True]
    assert nested["a"]["s"] == ["s0", "s1"] and nested["a"]["l"].tolist() == [[1, 0], [1, 1]]
    assert nested[3].tolist() == [[0, 2], [1, 2]]
    assert type(pair) is Pair and pair.left.shape == (2, 2) and pair.right.dtype == np.float32


@pytest.mark.parametrize("data", [range(4), np.arange(4), torch.arange(4), [0, 1, 2, 3]])
def test_bare_rows_make_bare_batches(data):
    assert [batch.tolist() for batch in Loader(data, 3)] == [[0, 1, 2], [3]]


def test_a_pandas_series_is_read_by_position():
    assert ids(Loader(pd.Series([10, 20, 30], index=[2, 0, 1]), 3), "data") == [10, 20, 30]


def test_pytorch_datasets_work_here_and_ours_work_there():
    pairs = torch.utils.data.TensorDataset(torch.arange(6.0).bfloat16(), torch.arange(6))
    x, y = next(iter(Loader(pairs, 4, output="torch")))
    assert torch.equal(x, pairs.tensors[0][:4]) and x.dtype == torch.bfloat16 and y.tolist() == [0, 1, 2, 3]
    theirs = torch.utils.data.DataLoader(stoker.from_arrays(ROWS), 2, collate_fn=stoker.Pad())
    assert torch.equal(next(iter(theirs))["x"], torch.tensor([[11, 12, 0], [13, 14, 15]]))


def test_tuples():
    data = stoker.from_arrays(ROWS)
    y, lengths = next(Loader(data, 2, collate_fn=stoker.Pad(lengths=True)).tuples("y", "x_length"))
    assert y.tolist() == [0, 0] and lengths.tolist() == [2, 3]
    pairs = Loader(data, 2).tuples()
    assert len(pairs) == 2 and [len(batch) for _ in range(2) for batch in pairs] == [2] * 4
    assert next(Loader([(1, 2)], 1).tuples("column_1")) == (2,)
    with pytest.raises(ValueError, match="no column 'z'"):
        Loader(data, 2).tuples("z")


def test_by_default_an_object_stays_in_the_callers_thread_and_is_not_read_ahead():
    class Table(Items):
        connection = sqlite3.connect(":memory:")

        def __getitem__(self, row):
            return {"id": self.connection.execute("select ?", [super().__getitem__(row)["id"]]).fetchone()[0]}

    thing = Table(100)
    assert len(ids(islice(Loader(Dataset(thing).map(dict), 4, shuffle=True), 9))) == len(thing.calls) == 36
    assert thing.threads == {threading.current_thread()}
    Table.connection.close()


def test_with_a_timeout_an_object_stays_in_one_background_thread(monkeypatch):
    monkeypatch.setattr("stoker.runner.threads._IDLE_SECONDS", 0.001)
    thing = Items(50)
    with Loader(thing, 4, timeout=30) as loader:
        for _ in range(2):
            assert ids(loader) == list(range(50))
            time.sleep(0.05)
    assert len(thing.calls) == 100 and len(thing.threads - {threading.current_thread()}) == len(thing.threads) == 1


def test_workers_call_an_object_in_parallel():
    barrier = threading.Barrier(4, timeout=30)

    class Meeting(Items):
        def __getitem__(self, row):
            barrier.wait()
            return {"id": row}

    assert ids(Loader(Meeting(4), 1, workers=4)) == list(range(4))


def test_by_default_a_function_runs_in_one_thread_at_a_time_even_across_loaders(monkeypatch):
    monkeypatch.setattr("stoker.engine.pipeline.usable_cpus", lambda: 4)
    lock = threading.Lock()

    def alone(batch):
        assert lock.acquire(blocking=False)
        time.sleep(0.0005)
        lock.release()
        return batch

    first, second = (Loader(Dataset(Numbers(200)).map(alone), 4) for _ in range(2))
    assert [ids(pair) for pair in zip(first, second, strict=True)][-1] == [196, 197, 198, 199] * 2


def test_prefetch_is_bounded_and_runs_into_the_next_epoch_but_no_further():
    for prefetch, rows in ((3, 16), ("1GiB", 200)):
        source = Numbers(100)
        with Loader(source, 4, prefetch=prefetch, epochs=None) as loader:
            batches = iter(loader)
            next(batches)
            eventually(lambda source=source, rows=rows: source.rows_read >= rows)
            time.sleep(0.05)
            assert source.rows_read == rows


def test_the_next_epoch_is_prepared_between_two_loops():
    source = Numbers(100)
    with Loader(source, 4) as loader:
        list(loader)
        eventually(lambda: source.rows_read == 200)


def draws(data, **options):
    loader = Loader(data, options.pop("batch_size", 4), **options)
    return [{row: draw for batch in loader for row, draw in zip(batch["id"], batch["draw"], strict=True)} for _ in "ab"]


def test_draws_are_keyed_by_seed_epoch_transform_row_and_occurrence():
    def draw(row, generator):
        return row | {"draw": generator.random(), "before": row.get("draw", 0)}

    data = Dataset(Numbers(20)).map_rows(draw, random=True)
    first, second = draws(data, workers=0)
    assert [first, second] == draws(data, workers=4, shuffle=True, batch_size=3)
    assert draws(data, rank=1, world_size=2)[0].items() < first.items()
    assert len({*first.values(), *second.values(), *draws(data, seed=1)[0].values()}) == 60
    assert len(set(data.take([5, 5, 5])[:]["draw"])) == 3
    assert len(set(stoker.concat([data, data])[[0, 20]]["draw"])) == 2
    twice = data.map_rows(draw, random=True)[:]
    assert (twice["draw"] != twice["before"]).all()
    views = stoker.zip([data.select("draw"), data.select("draw").rename({"draw": "other"})])[:]
    assert (views["draw"] != views["other"]).all()


def test_map_runs_after_shuffling_and_before_padding():
    seen = []

    def note(batch):
        seen.append(batch["x"])
        return {"x": batch["x"], "total": [int(row.sum()) for row in batch["x"]]}

    data = stoker.from_arrays(ROWS)
    batches = list(Loader(data.map(note), 2, shuffle=True, workers=0))
    assert [type(x) for x in seen] == [stoker.Ragged] * 2
    assert plain([{"x": b["x"]} for b in batches]) == plain(Loader(data.select("x"), 2, shuffle=True))
    assert ids(batches, "total") == [total for batch in batches for total in batch["x"].sum(axis=1)]


def test_a_random_map_draws_afresh_in_each_epoch_whoever_indexes_it():
    data = Dataset(Numbers(4)).map_rows(lambda row, generator: {"x": generator.random()}, random=True)
    wrapped = torch.utils.data.ConcatDataset([data])
    for loader in (torch.utils.data.DataLoader(data, 4), torch.utils.data.DataLoader(wrapped, 4), Loader(wrapped, 4)):
        assert len({value for _ in range(2) for batch in loader for value in batch["x"].tolist()}) == 8
    assert data[0] == data[0]
    with pytest.raises(ValueError, match="stoker.compat.torch"):
        list(torch.utils.data.DataLoader(stoker.mix([data], [1])))
