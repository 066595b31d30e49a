"""Epochs, states and ranks."""

import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

import stoker
from stoker import Loader, Shuffle, StateError
from tests.doubles import Blocks, Items, Numbers, ids
from tests.support import run_python

pytestmark = pytest.mark.filterwarnings("ignore:a shuffle window")


def loader(**options):
    return Loader(Numbers(10), 4, **{"shuffle": True} | options)


def resumed(state, **options):
    new = loader(**options)
    new.load_state_dict(state)
    return new


@pytest.fixture(scope="module")
def epochs():
    one = loader()
    return [ids(one) for _ in range(6)]


def test_orders_are_pinned():
    """Saved states point into these, so they can never change."""
    assert ids(loader(seed=7)) == [4, 0, 7, 8, 3, 9, 2, 1, 5, 6]
    blocks = Loader(Blocks([3, 1, 4, 1, 5, 2, 6, 2]), 3, shuffle=Shuffle(700), seed=7, rank=1, world_size=2)
    blocks.set_epoch(2)
    assert ids(blocks) == [4, 20, 21, 6, 7, 5, 19, 15, 8, 22, 23, 14]
    assert stoker.Dataset(Numbers(10)).split([3, 7], seed=7)[0][:]["id"].tolist() == [0, 8, 9]


def test_a_state_of_version_1_loads():
    data = stoker.zip([Blocks([3, 1, 4, 1, 5, 2, 6, 2]), stoker.from_arrays({"y": np.arange(24)})])
    new = Loader(data, 2, shuffle=Shuffle(700), seed=7, rank=0, world_size=3)
    new.load_state_dict(
        {
            "version": 1,
            "epoch": 0,
            "position": 8,
            "cuts": [[0, 2]],
            "lanes": 2,
            "loop": None,
            "rows": 24,
            "files": 0,
            "data": "92a91304b0a6b525",
            "seed": 7,
            "shuffle": "blocks",
            "memory": 700,
            "blocks": "76b64719bce7de78",
        }
    )
    assert ids(new) == [9, 13, 14, 1, 0, 15]


def test_seed_and_epoch_are_not_added(epochs):
    assert len(set(map(tuple, [*epochs, ids(loader(seed=1)), ids(loader(seed=-1))]))) == 8


def test_the_next_loop_runs_the_next_epoch_even_after_a_break(epochs):
    one = loader()
    iter(one)
    assert ids(islice(one, 2)) == epochs[0][:8] and one.epoch == 0
    assert ids(resumed(one.state_dict())) == epochs[0][8:]
    assert ids(one) == epochs[1]
    assert ids(islice(one, 3)) == epochs[2] and one.epoch == 3
    assert ids(one) == epochs[3]


def test_one_loop_runs_several_epochs(epochs):
    one = loader(epochs=2)
    assert len(one) == 3 and ids(one) == epochs[0] + epochs[1] and ids(one) == epochs[2] + epochs[3]


def test_an_endless_loader_goes_on_where_it_stopped(epochs):
    one = loader(epochs=None)
    assert [row for _ in range(9) for row in ids(islice(one, 2))] == [row for epoch in epochs for row in epoch]


def test_an_endless_loop_follows_a_loaded_state(epochs):
    one = loader(epochs=None)
    batches, start = iter(one), one.state_dict()
    next(batches)
    one.load_state_dict(start)
    assert ids(islice(batches, 3)) == epochs[0]


def test_saving_before_the_first_batch_after_the_last_and_after_the_loop(epochs):
    one = loader()
    before, inside = one.state_dict(), [one.state_dict() for _ in one][-1]
    assert ids(resumed(before)) == epochs[0]
    assert ids(resumed(inside)) == ids(resumed(one.state_dict())) == epochs[1]


def test_a_resumed_loop_of_epochs_ends_where_the_original_would(epochs):
    one = loader(epochs=2)
    states = [one.state_dict() for _ in one]
    assert ids(resumed(states[3], epochs=2)) == epochs[1][4:]
    last = resumed(states[-1], epochs=2)
    assert ids(last) == [] and ids(last) == epochs[2] + epochs[3]
    assert ids(resumed(one.state_dict(), epochs=2)) == epochs[2] + epochs[3]


def test_set_epoch(epochs):
    one = loader()
    states = [one.state_dict() for _ in one]
    one.set_epoch(0)
    assert ids(one) == epochs[0]
    middle = resumed(states[0])
    batches = iter(middle)
    middle.set_epoch(0)
    assert ids(batches) == epochs[0][4:] and len(middle) == 3
    finished = resumed(states[-1])
    finished.set_epoch(0)
    assert ids(finished) == []
    finished.set_epoch(1)
    assert ids(finished) == epochs[1]
    elsewhere = resumed(states[0])
    elsewhere.set_epoch(4)
    assert ids(elsewhere) == epochs[4]


def test_a_loop_that_was_replaced_says_so():
    one = loader()
    old = iter(one)
    next(old)
    next(iter(one))
    with pytest.raises(RuntimeError, match="replaced"):
        next(old)


def test_a_resume_that_leaves_no_whole_batch_ends_the_epoch(epochs):
    one = loader()
    list(islice(one, 2))
    new = resumed(one.state_dict(), drop_last=True)
    assert ids(new) == [] and ids(new) == epochs[1][:8]


def test_no_batches():
    assert list(Loader(Numbers(0), 4, shuffle=True, epochs=3)) == []
    with pytest.raises(ValueError, match="3 rows make no batch of 4"):
        next(iter(Loader(Numbers(3), 4, drop_last=True, epochs=None)))


def test_a_pickled_loader_keeps_its_place(epochs):
    one = loader(epochs=None, output="torch", collate_fn=stoker.Pad(mask=True))
    next(iter(one))
    assert ids(islice(pickle.loads(pickle.dumps(one)), 2)) == epochs[0][4:]


def test_ten_billion_rows_resume_at_batch_a_million_in_a_new_process():
    state = Loader(Numbers(10**10), 256, shuffle=True).state_dict() | {"position": 256 * (10**6 - 1)}
    one = Loader(Numbers(10**10), 256, shuffle=True)
    one.load_state_dict(state)
    batches = iter(one)
    next(batches)
    code = """
        import json, sys, stoker
        from tests.doubles import Numbers
        source = Numbers(10**10)
        loader = stoker.Loader(source, 256, shuffle=True, workers=0)
        loader.load_state_dict(json.loads(sys.argv[1]))
        print(json.dumps([next(iter(loader))["id"].tolist(), source.rows_read]))
    """
    assert json.loads(run_python(code, json.dumps(one.state_dict()))) == [next(batches)["id"].tolist(), 256]


@pytest.fixture
def shards(tmp_path):
    (tmp_path / "data").mkdir()
    for number in range(3):
        np.save(tmp_path / "data" / f"{number}.npy", np.arange(10) + 10 * number)
    one = Loader(stoker.open(tmp_path / "data"), 4, shuffle=True)
    batches = iter(one)
    next(batches)
    return tmp_path / "data", one.state_dict(), ids(batches, "data")


def test_a_state_loads_after_the_data_has_moved(shards):
    folder, state, rest = shards
    new = Loader(stoker.open(folder.rename(folder.with_name("moved"))), 4, shuffle=True)
    new.load_state_dict(state)
    assert ids(new, "data") == rest


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("3.npy", {}, "from 30 rows, and this dataset has 40; the state is from 3 files, and this dataset has 4"),
        ("2.npy", {}, "from other data"),
        (None, {"seed": 5}, "has seed=0, and this loader has seed=5"),
        (None, {"shuffle": False}, "mode 'full', and this loader has 'none'"),
    ],
)
def test_a_state_that_does_not_fit_names_the_difference_and_the_way_on(shards, file, options, message):
    folder, state, _ = shards
    if file:
        np.save(folder / file, -np.arange(10))
    with pytest.raises(StateError, match=rf"{message}.*set_epoch\(1\)"):
        Loader(stoker.open(folder), 4, **{"shuffle": True} | options).load_state_dict(state)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (stoker.from_arrays(np.arange(9)), stoker.from_arrays(np.arange(9) + 1)),
        (stoker.from_arrays({"a": list("abc")}), stoker.from_arrays({"a": list("abd")})),
        (stoker.Dataset(Numbers(9)).take([1, 2]), stoker.Dataset(Numbers(9)).take([1, 3])),
        (Blocks([5] * 8), Blocks([4] * 10)),
    ],
)
def test_a_state_from_other_data_of_the_same_size_is_refused(first, second):
    with pytest.raises(StateError):
        Loader(second, 2, shuffle=Shuffle(900)).load_state_dict(Loader(first, 2, shuffle=Shuffle(900)).state_dict())


@pytest.mark.parametrize(
    "change", [{"version": 3}, {"position": 11}, {"position": -1}, {"epoch": "1"}, {"cuts": [[0, 1]]}, {"lanes": 0}]
)
def test_a_damaged_state_is_refused(change):
    with pytest.raises(StateError):
        resumed(loader().state_dict() | change)


@pytest.mark.parametrize("state", [None, {}, "{}", {"version": 1}])
def test_what_is_no_state_is_refused(state):
    with pytest.raises(StateError, match="state_dict"):
        resumed(state)


def test_ranks_come_from_the_environment_at_first_use(monkeypatch):
    loaders, seen = [Loader(Numbers(100), 4, shuffle=True) for _ in range(2)], []
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="RANK=None and WORLD_SIZE=2"):
        len(loaders[0])
    for rank, one in enumerate(loaders):
        monkeypatch.setenv("RANK", str(rank))
        seen.append([set(ids(islice(one, 5))) for _ in range(2)])
    assert not seen[0][0] & seen[1][0] and not seen[0][1] & seen[1][1] and seen[0][0] != seen[0][1]
    assert loaders[0].rank == 0 and len(loaders[0]) == 13


def test_a_last_step_with_fewer_rows_than_ranks_borrows():
    sizes = [[len(batch["id"]) for batch in Loader(Numbers(17), 4, rank=rank, world_size=4)] for rank in range(4)]
    assert sizes == [[4, 1], [3, 1], [3, 1], [3, 1]]


class Batched(Items):
    def __getitem__(self, rows):
        return {"id": rows, "pair": (np.ones((len(rows), 2)), ["a"] * len(rows))}


@pytest.mark.parametrize(
    "data", [Numbers(3), Items(3), stoker.Dataset(Batched(3), batched=True), stoker.Dataset(Blocks([3])).map(dict)]
)
def test_a_rank_with_no_rows_gets_empty_columns_or_none(data):
    (batch,) = Loader(data, 2, rank=3, world_size=4)
    (full,) = Loader(data, 2, rank=0, world_size=4)
    assert batch.keys() == full.keys() and batch["id"].shape == (0,) and batch["id"].dtype == np.int64
    assert list(Loader(data, 2, rank=3, world_size=4, collate_fn=len)) == [None]


RANK = """
    import sys, torch, torch.distributed as dist, stoker
    folder, rank = sys.argv[1], int(sys.argv[2])
    loader = stoker.Loader(stoker.open(folder + "/*.npy"), 16, shuffle=True, output="torch")
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    total = torch.zeros(2, dtype=torch.int64)
    for batch in loader:
        step = torch.tensor([len(batch["data"]), batch["data"].square().sum()])
        dist.all_reduce(step)
        total += step
    print(total.tolist())
    dist.destroy_process_group()
"""


def test_two_real_ranks_on_uneven_files_end_on_the_same_step(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    for number, rows in enumerate(np.split(np.arange(1047), [10, 1010])):
        np.save(tmp_path / f"{number}.npy", rows)
    with ThreadPoolExecutor(2) as threads:
        printed = list(threads.map(lambda rank: run_python(RANK, tmp_path, rank), range(2)))
    assert list(map(json.loads, printed)) == [[1047, int((np.arange(1047) ** 2).sum())]] * 2
