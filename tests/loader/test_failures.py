"""Errors, stalls and bad arguments."""

import logging
import threading

import h5py
import numpy as np
import pytest
import zarr

import stoker
from stoker import DataError, Dataset, Loader, Pad, Shuffle
from tests.doubles import Blocks, Items, Numbers, eventually, ids

pytestmark = pytest.mark.filterwarnings("ignore:a shuffle window")


def fail_on_57(row):
    if row["id"] == 57:
        raise KeyError("damaged")
    return row


@pytest.mark.parametrize("workers", [0, None, 3])
@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (Numbers(500, [57]), OSError),
        (Blocks([20] * 25, [57]), OSError),
        (Items(500, [57]), KeyError),
        (Dataset(Numbers(500)).map_rows(fail_on_57), KeyError),
    ],
)
def test_a_failure_arrives_in_order_as_itself_with_its_row(data, kind, workers, our_threads):
    loader, seen = Loader(data, 5, workers=workers), []
    with pytest.raises(kind, match="damaged") as caught:
        for batch in loader:
            seen += ids([batch])
    assert seen == list(range(55)) and loader.state_dict()["position"] == 55
    assert "row 57 of" in caught.value.__notes__[0]
    assert not our_threads()


@pytest.mark.parametrize("source", [Numbers, lambda count: Blocks([10] * (count // 10))])
@pytest.mark.parametrize("nth", [0, 1, 4])
def test_a_failure_that_does_not_recur_is_still_raised_and_the_loop_can_go_on(source, nth):
    data = source(2000)
    read, calls = data.read, iter(range(10**6))
    data.read = lambda rows, columns: read(rows, columns) if next(calls) != nth else 1 / 0
    batches, seen, failures = iter(Loader(data, 5, shuffle=Shuffle(9000), workers=0)), [], 0
    while len(seen) < 2000:
        try:
            seen += ids([next(batches)])
        except ZeroDivisionError:
            failures += 1
    assert failures == 1 and sorted(seen) == list(range(2000))


@pytest.mark.parametrize("shuffle", [False, True, Shuffle(3000)])
@pytest.mark.parametrize("make", [Numbers, Items, lambda count, bad: Blocks([10] * (count // 10), bad)])
def test_skip_errors_loses_only_the_bad_rows_and_keeps_steps_equal(make, shuffle, caplog):
    data, bad = make(200, [3, 4, 150]), {3, 4, 150}
    loaders = [Loader(data, 8, shuffle=shuffle, skip_errors=3, rank=rank, world_size=2) for rank in range(2)]
    for epoch in (1, 2):
        batches = [list(loader) for loader in loaders]
        assert len(batches[0]) == len(batches[1]) == 13
        assert sorted(ids(batches[0] + batches[1])) == [row for row in range(200) if row not in bad]
        assert sum(loader.stats().skipped_rows for loader in loaders) == 3 * epoch
        assert caplog.text.count("skipped row 150 of") == epoch


@pytest.mark.parametrize("kind", ["hdf5", "zarr"])
def test_a_damaged_chunk_costs_only_its_own_rows_of_a_block(tmp_path, kind):
    path, values = tmp_path / "store", np.arange(600)
    if kind == "zarr":
        zarr.open_group(path, mode="w").create_array("id", data=values, chunks=(20,))
        (path / "id" / "c" / "3").write_bytes(b"xx")
    else:
        with h5py.File(path, "w") as file:
            chunk = file.create_dataset("id", data=values, chunks=(20,), compression="gzip")
            chunk.id.write_direct_chunk((60,), b"xx")
    assert stoker.open(path)[[80, 59, 80]]["id"].tolist() == [80, 59, 80]
    assert sorted(ids(Loader(stoker.open(path), 50, shuffle=True, skip_errors=20))) == [*range(60), *range(80, 600)]


def test_one_bad_row_too_many_is_raised():
    seen = []
    with pytest.raises(OSError, match="damaged") as caught:
        for batch in Loader(Numbers(20, [0, 1, 9]), 2, skip_errors=2):
            seen.append(batch["id"].tolist())
    assert seen == [[], [2, 3], [4, 5], [6, 7]]
    assert "row 9 of Numbers is one bad row more than skip_errors=2" in caught.value.__notes__[-1]


def test_nulls_and_overlong_rows_can_be_skipped():
    data = stoker.from_arrays({"id": [0, None, 2, 3], "x": [[1], [1], [1, 2, 3], [1]]})
    assert ids(Loader(data, 4, skip_errors=2, collate_fn=Pad(length=2))) == [0, 3]


def test_stop_iteration_in_the_users_code_does_not_end_the_loop_in_silence():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Loader(Dataset(Numbers(4)).map(lambda batch: next(iter(()))), 2))


class Stuck(Numbers):
    def __init__(self):
        super().__init__(8)
        self.release = threading.Event()

    def read(self, rows, columns):
        if 4 in rows:
            assert self.release.wait(60)
        return super().read(rows, columns)


@pytest.mark.parametrize("workers", [None, 0, 2])
def test_a_timeout_names_the_stage_and_source_and_loses_nothing(workers):
    source = Stuck()
    with Loader(source, 4, timeout=0.5, workers=workers) as loader:
        batches = iter(loader)
        next(batches)
        with pytest.raises(TimeoutError, match=r"timeout=0\.5 s: the work is in the read stage, on Stuck"):
            next(batches)
        source.release.set()
        assert ids(batches) == [4, 5, 6, 7]


@pytest.mark.parametrize("inline", [False, True])
def test_a_long_stall_is_logged(inline, monkeypatch, caplog):
    monkeypatch.setattr("stoker.runner.stalls.FIRST_WARNING_SECONDS", 0.1)
    source = Stuck()

    class Slow(Items):
        def __getitem__(self, row):
            return {"id": source.read(np.array([row]), None)["id"][0]}

    def release():
        eventually(lambda: f"in the read stage, on {(Slow if inline else Stuck).__qualname__}" in caplog.text)
        source.release.set()

    watcher = threading.Thread(target=release)
    watcher.start()
    assert ids(Loader(Slow(8) if inline else source, 4)) == list(range(8))
    watcher.join()
    assert caplog.records[0].levelno == logging.WARNING


def test_close_logs_and_leaves_a_stuck_thread(caplog, our_threads):
    source = Stuck()
    with Loader(source, 8, timeout=0.3) as loader, pytest.raises(TimeoutError):
        list(loader)
    assert "behind: the work is in the read stage, on Stuck" in caplog.text
    source.release.set()
    eventually(lambda: not our_threads())


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size must be at least 1, not 0"),
        ({"batch_size": 2.5}, TypeError, "batch_size must be an integer"),
        ({"epochs": 0}, ValueError, "epochs"),
        ({"shuffle": "yes"}, TypeError, "shuffle must be"),
        ({"seed": None}, TypeError, "seed"),
        ({"workers": -1}, ValueError, "workers"),
        ({"prefetch": "lots"}, ValueError, "256MiB"),
        ({"prefetch": 256 << 20}, ValueError, "as a string"),
        ({"rank": 2, "world_size": 2}, ValueError, "rank=2 is outside world_size=2"),
        ({"rank": 0}, ValueError, "give both"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"skip_errors": True}, TypeError, "skip_errors"),
        ({"output": "tensorflow"}, ValueError, "output must be one of"),
        ({"device": "cuda"}, ValueError, "device='cuda'"),
        ({"collate_fn": Pad}, TypeError, "instance"),
        ({"collate_fn": Pad(columns=["idd"])}, ValueError, "did you mean 'id'"),
        ({"dataset": "x.npy"}, TypeError, "stoker.open"),
        ({"dataset": iter([])}, TypeError, "__len__ and __getitem__"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, kind, message):
    with pytest.raises(kind, match=message):
        Loader(**{"dataset": Blocks([4]), "batch_size": 2} | options)


@pytest.mark.parametrize("options", [{"memory": 0}, {"memory": "1 parsec"}, {"mode": "half"}, {"lanes": 0}])
def test_bad_shuffles_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Shuffle(**options)


@pytest.mark.parametrize(
    ("data", "kind", "message"),
    [
        (Dataset(Numbers(4)).map(lambda batch: {"id": batch["id"][:1]}), DataError, "1 rows of 'id' for a batch of 4"),
        (Dataset(Numbers(4)).map(lambda batch: None), TypeError, "must return a dict"),
        (Dataset(Numbers(4)).map(lambda batch: {"id": 3}), TypeError, "a value a row"),
        (Dataset(Numbers(4)).map_rows(lambda row: None), TypeError, "returned None"),
        ([{"a": 1}, {"b": 1}], DataError, "keys a and another has the keys b"),
        ([{"a": 1}, {"a": None}], DataError, "'a' is null in row 1 of list"),
    ],
)
def test_results_that_cannot_be_a_batch_are_refused(data, kind, message):
    with pytest.raises(kind, match=message):
        list(Loader(data, 4))
