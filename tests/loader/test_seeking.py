"""`rows_at` and `skip` agree with what a loop delivers, and read nothing."""

from itertools import islice

import numpy as np
import pytest

import stoker
from tests.compatibility.states import Rows
from tests.support import few_blocks

SHUFFLES = [False, True, stoker.Shuffle(3000, mode="blocks")]
BATCHINGS = [
    5,
    stoker.ByLength("tokens", max_tokens=20),
    stoker.Packed("tokens", 12, 2),
    stoker.Packed("tokens", 8, 2, split=True),
]
DATASETS = {
    "plain": lambda: stoker.Dataset(Rows(61, 7, 1)),
    "resample": lambda: stoker.Dataset(Rows(50, 7, 1)).resample(np.arange(50) % 4, length=41),
    "mix": lambda: stoker.mix([Rows(9, first=1), Rows(80, 6, 100)], [1, 3], length=50).map(dict),
    "named": lambda: stoker.mix({"a": DATASETS["resample"](), "b": Rows(80, 6, 100)}, {"a": 2, "b": 3}, length=60),
    "concat": lambda: stoker.concat([Rows(20, 5, 300), DATASETS["mix"]()]),
    "take": lambda: DATASETS["mix"]().take(slice(3, 40)),
}


@pytest.fixture(autouse=True)
def _few_blocks():
    with few_blocks():
        yield


def ids_in(batch):
    return set(batch["tokens"].ravel().tolist()) - {0} if "segment_ids" in batch else batch["id"].tolist()


def ids_at(loader, step):
    ids = loader.dataset[loader.rows_at(step)]["id"].tolist()
    return set(ids) if isinstance(loader.batch_size, stoker.Packed) else ids


@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.parametrize("shuffle", SHUFFLES, ids=["none", "full", "blocks"])
def test_rows_at_names_the_rows_of_each_step(name, shuffle):
    for batching in BATCHINGS:
        loader = stoker.Loader(DATASETS[name](), batching, shuffle=shuffle, seed=5, rank=1, world_size=2, workers=0)
        loader.set_epoch(2)
        before = loader.state_dict()
        named = [ids_at(loader, step) for step in range(len(loader))]
        assert loader.state_dict() == before
        with pytest.raises(IndexError, match=f"{len(named)} steps of epoch 2"):
            loader.rows_at(len(named))
        assert named == list(map(ids_in, loader))


@pytest.mark.parametrize("shuffle", SHUFFLES, ids=["none", "full", "blocks"])
def test_rows_at_numbers_files_as_they_were_listed(tmp_path, shuffle):
    for number in range(3):
        np.save(tmp_path / f"{number}.npy", 100 * number + np.arange(10 + number))
    data = stoker.open({"id": [tmp_path / f"{number}.npy" for number in (2, 0, 1)]})
    for dataset in (data, data.resample(np.arange(33) % 3), stoker.mix([data.take(slice(5, 30)), data], [1, 2])):
        loader = stoker.Loader(dataset, 4, shuffle=shuffle)
        assert [ids_at(loader, step) for step in range(len(loader))] == list(map(ids_in, loader))
        for row, value in zip(loader.rows_at(0), loader.peek()["id"], strict=True):
            assert dataset[int(row)]["id"] == value
            assert f"{value // 100}.npy" in dataset.locate(row)
            assert f"row {value % 100} " in dataset.locate(row) + " "


@pytest.mark.parametrize("shuffle", SHUFFLES, ids=["none", "full", "blocks"])
def test_rows_at_counts_from_the_start_of_a_resumed_epoch(shuffle):
    def loader(world_size, state=None):
        made = stoker.Loader(Rows(120, 7, 1), 4, shuffle=shuffle, rank=0, world_size=world_size)
        made.load_state_dict(state or made.state_dict())
        return made

    first = loader(2)
    taken = list(map(ids_in, islice(first, 4)))
    same, other = loader(2, first.state_dict()), loader(3, first.state_dict())
    assert [ids_at(same, step) for step in range(15)] == taken + list(map(ids_in, same))
    with pytest.raises(IndexError, match="another world size or batch size, which was at step 3"):
        other.rows_at(2)
    named = [ids_at(other, step) for step in range(3, 11)]
    loop = iter(other)
    assert [ids_in(next(loop)) for _ in range(2)] == named[:2] == [ids_at(other, 3), ids_at(other, 4)]
    assert list(map(ids_in, loop)) == named[2:]


@pytest.mark.parametrize("name", ["plain", "named"])
@pytest.mark.parametrize("shuffle", SHUFFLES, ids=["none", "full", "blocks"])
def test_skip_lands_where_reading_does(name, shuffle):
    for batching in BATCHINGS:
        read, during = (
            stoker.Loader(
                DATASETS[name](), batching, shuffle=shuffle, epochs=None, rank=1, world_size=2, workers=workers
            )
            for workers in (0, 2)
        )
        batches, states = zip(*((ids_in(batch), read.state_dict()) for batch in islice(read, 50)), strict=True)
        loop, done = iter(during), 0
        for count in (3, 0, 1, 33, 6):
            during.skip(count)
            done += count + 1
            assert ids_in(next(loop)) == batches[done - 1]
            assert during.state_dict() == states[done - 1]


def test_skip_keeps_the_ends_of_loops():
    def loader(epochs):
        return stoker.Loader(stoker.from_arrays({"id": np.arange(5)}), 1, epochs=epochs)

    def rest(loop):
        return [batch["id"][0] for batch in loop]

    for epochs, count, left in [(1, 2, 3), (1, 5, 5), (1, 7, 3), (3, 7, 8), (3, 16, 14), (1, 5 * 10**15 + 4, 1)]:
        (skipping := loader(epochs)).skip(count)
        assert skipping.epoch == count // 5
        assert len(rest(skipping)) == left

    loop = iter(skipping := loader(1))
    next(loop)
    skipping.skip(6)
    assert (rest(loop), rest(skipping), skipping.epoch) == ([], [2, 3, 4], 2)

    next(iter(skipping := loader(1)))  # A look takes no batch.
    skipping.skip(1)
    skipping.set_epoch(0)
    assert rest(skipping) == [1, 2, 3, 4]


def test_neither_reads_a_row():
    class Unreadable(Rows):
        def read(self, rows, columns):
            raise AssertionError

    loader = stoker.Loader(Unreadable(10**9), 8, shuffle=True)
    rows = loader.rows_at(10**6)
    loader.skip(10**6)
    assert loader.state_dict()["position"] == 8 * 10**6
    assert loader.rows_at(10**6).tolist() == rows.tolist()


def test_what_cannot_be_known_is_refused():
    stream = stoker.Loader(stoker.from_iterable(lambda: [{"id": 1}]), 1)
    for method in (stream.rows_at, stream.skip):
        with pytest.raises(TypeError, match="needs a dataset with a length"):
            method(1)
    zipped = stoker.zip([DATASETS["resample"]().select("id"), stoker.from_arrays({"y": np.arange(41)})])
    with pytest.raises(TypeError, match="no number names one"):
        stoker.Loader(zipped, 4).rows_at(0)
    with pytest.raises(ValueError, match="no batch to skip"):
        stoker.Loader(Rows(3), 4, drop_last=True).skip(1)
