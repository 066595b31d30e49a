"""`from_iterable`, and PyTorch's `IterableDataset` in a `Loader`."""

import json
from functools import partial
from itertools import count, islice

import datasets
import datasets.distributed
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import Loader, Processes, StateError
from tests.doubles import ids, noisy, plain, rows
from tests.support import run_python


class Seekable:
    """Keeps its own place, and counts what it reads."""

    def __init__(self, total):
        self.total, self.at, self.start, self.read = total, 0, 0, 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        while self.at < self.total:
            self.at, self.read = self.at + 1, self.read + 1
            yield {"id": self.at - 1}

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


def on_ranks(data, batch_size, world_size, state=None, steps=None, **options):
    loaders = [Loader(data, batch_size, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    batches, states = [list(islice(loader, steps)) for loader in loaders], [one.state_dict() for one in loaders]
    assert len(set(map(len, batches))) == 1 and all(state == states[0] for state in states)
    return [batch for step in zip(*batches, strict=True) for batch in step], states[0]


SIZES = st.integers(0, 70), st.integers(1, 30), st.integers(1, 6), st.integers(1, 4)


@given(*SIZES, st.booleans(), st.sampled_from([None, 0, 3]))
def test_unshuffled_it_gives_the_batches_that_a_list_would(total, buffer, batch_size, world_size, drop_last, workers):
    stream = stoker.from_iterable(partial(rows, total), buffer=buffer, sharded=False)
    options = {"drop_last": drop_last, "epochs": 2, "workers": workers}
    streamed, state = on_ranks(stream, batch_size, world_size, **options)
    assert plain(streamed) == plain(on_ranks(list(rows(total)), batch_size, world_size, **options)[0])
    assert state["epoch"] == 2


@given(*SIZES, st.booleans(), st.booleans(), st.integers(0, 12))
def test_a_resume_gives_the_rest_byte_for_byte(total, buffer, batch_size, world_size, shuffle, seeks, cut):
    source = partial(Seekable if seeks else rows, total)
    data = stoker.from_iterable(source, buffer=buffer, sharded=False).map_rows(noisy, random=True)
    whole, _ = on_ranks(data, batch_size, world_size, shuffle=shuffle, epochs=2, workers=0)
    first, state = on_ranks(data, batch_size, world_size, steps=cut, shuffle=shuffle, epochs=2, workers=2)
    rest, _ = on_ranks(data, batch_size, world_size, state, shuffle=shuffle, epochs=2)
    assert plain(first + rest) == plain(whole) or (len(first) == len(whole) < cut * world_size)
    assert sorted(ids(whole)) == sorted([*range(total)] * 2) and len(set(ids(whole, "noise"))) == 2 * total


@given(*SIZES, st.integers(0, 6))
def test_a_state_loads_on_any_number_of_ranks(total, buffer, batch_size, world_size, cut):
    data = stoker.from_iterable(partial(Seekable, total), buffer=buffer, sharded=False)
    first, state = on_ranks(data, batch_size, world_size, steps=cut, shuffle=True)
    rest, _ = on_ranks(data, 5, 3, state, shuffle=True) if not state["epoch"] else ([], None)
    assert sorted(ids(first + rest)) == list(range(total))


def test_its_own_state_saves_the_replay_and_epochs_differ():
    loader = Loader(stoker.from_iterable(source := Seekable(5000), buffer=100), 10, shuffle=True)
    first = ids(islice(loader, 345))
    state, source.read = loader.state_dict(), 0
    loader.load_state_dict(state)
    first += ids(islice(batches := iter(loader), 1))
    assert source.read == 100 and len(json.dumps(state)) < 400
    first, second = first + ids(batches), ids(loader)
    assert sorted(first) == sorted(second) == list(range(5000)) and first != second
    assert first[:5] == [84, 96, 73, 86, 2]


def test_an_endless_loop_goes_on_after_a_break_without_opening_it_again():
    opened = []
    data = stoker.from_iterable(lambda: opened.append(1) or ({"id": row} for row in count()))
    for workers in (None, 2):
        with Loader(data, 2, epochs=None, workers=workers) as loader:
            assert ids(islice(loader, 2)) + ids(islice(loader, 2)) == list(range(8))
    assert len(opened) == 2


@pytest.mark.parametrize("workers", [None, Processes(2)])
def test_a_sharded_stream_is_split_among_ranks_and_workers(workers):
    data, seen = stoker.from_iterable(partial(rows, 41), sharded=True, buffer=4), []
    for rank in range(2):
        with Loader(data, 3, shuffle=True, workers=workers, rank=rank, world_size=2) as loader:
            whole, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
            for cut in range(len(whole) - 1):
                loader.load_state_dict(states[cut])
                assert plain(loader) == plain(whole[cut + 1 :])
            assert states[-1]["epoch"] == 1
            seen += ids(whole)
    assert sorted(seen) == list(range(41))
    with pytest.raises(StateError, match=r"on rank 1 of 2 .* set_epoch\(1\)"):
        Loader(data, 3, shuffle=True, rank=0, world_size=2).load_state_dict(states[0])


def test_an_iterable_dataset_splits_itself_among_processes_and_is_divided_among_ranks():
    class ByWorker(torch.utils.data.IterableDataset):
        def __iter__(self):
            info = torch.utils.data.get_worker_info()
            for row in range(info.id, 23, info.num_workers) if info else range(23):
                yield {"id": row, "worker": info.id if info else -1}

    assert ids(Loader(ByWorker(), 4)) == list(range(23))
    batches, _ = on_ranks(stoker.from_iterable(ByWorker(), sharded=False), 2, 2, workers=Processes(2), epochs=2)
    assert sorted(ids(batches)) == sorted([*range(23)] * 2)
    assert [row % 2 for row in ids(batches)] == ids(batches, "worker")


def test_a_plain_stream_is_read_once_and_mapped_in_the_processes():
    data = stoker.from_iterable(partial(rows, 30)).map_rows(noisy, random=True)
    with Loader(data, 4, shuffle=True, workers=Processes(2)) as loader:
        assert plain(loader) == plain(Loader(data, 4, shuffle=True))


def test_a_hugging_face_stream_resumes_by_its_own_state():
    stream = datasets.Dataset.from_dict({"id": range(50)}).to_iterable_dataset(num_shards=5)
    first, state = on_ranks(stream, 4, 1, steps=7)
    assert state["strands"]["marks"][0][2] is not None
    assert ids(first + on_ranks(stream, 3, 2, state)[0]) == list(range(50))
    shuffled = stream.shuffle(seed=0, buffer_size=10)
    for source in (stream, shuffled):
        whole, (first, state) = ids(Loader(source, 4)), on_ranks(source, 4, 1, steps=7)
        assert ids(first + on_ranks(source, 4, 1, state)[0]) == whole == ids(Loader(source, 4))
    halves = [datasets.distributed.split_dataset_by_node(stream, rank, 2) for rank in range(2)]
    seen = [row for rank in range(2) for row in ids(Loader(halves[rank], 4, rank=rank, world_size=2))]
    assert sorted(seen) == list(range(50))
    with pytest.raises(ValueError, match="split by rank already"):
        list(stoker.from_iterable(lambda: halves[0]))


def test_real_ranks_with_uneven_shares_end_together(tmp_path):
    (script := tmp_path / "train.py").write_text(
        """
import os, stoker, torch.distributed as dist
dist.init_process_group("gloo", f"file://{os.environ['STORE']}", rank=int(os.environ["RANK"]), world_size=2)
loader = stoker.Loader(stoker.from_iterable(lambda index, count: range(8 + 30 * index), sharded=True), 2)
print(*([len(list(loader.together())), loader.epoch + bool(loader.state_dict()["position"])] for _ in range(2)))
dist.destroy_process_group()
"""
    )
    code = """
        import os, subprocess, sys
        shared = os.environ | {"STORE": sys.argv[2], "GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
        ranks = [subprocess.Popen([sys.executable, sys.argv[1]], env=shared | {"RANK": rank}) for rank in "01"]
        sys.exit(any([rank.wait() for rank in ranks]))
    """
    printed = run_python(code, script, tmp_path / "store")
    assert printed.count("[4, 1]") == printed.count("[4, 2]") == 2


@pytest.mark.parametrize("workers", [None, 2])
def test_a_failure_arrives_in_its_turn_and_bad_rows_can_be_skipped(workers):
    def broken():
        yield from rows(9)
        raise OSError("cut")

    batches = iter(Loader(stoker.from_iterable(broken), 4, workers=workers))
    assert ids(islice(batches, 2)) == list(range(8))
    with pytest.raises(OSError, match="cut") as failure:
        next(batches)
    assert "reading row 9 of the stream" in failure.value.__notes__[0]
    data = stoker.from_iterable(partial(rows, 9)).map_rows(lambda row: {"id": 12 // (row["id"] - 2)})
    assert len(ids(Loader(data, 4, workers=workers, skip_errors=1))) == 8


def test_views_work_and_what_needs_a_length_is_refused():
    data = stoker.from_iterable(partial(rows, 5))
    assert data.columns == ["id", "run"] and "a stream" in repr(data) and len(list(data)) == 5
    (batch,) = Loader(data.select("id").rename({"id": "y"}).cast({"y": "int8"}).with_index(), 8)
    assert batch["y"].dtype == np.int8 and batch["index"].tolist() == batch["y"].tolist() == list(range(5))
    for use in (
        len,
        lambda data: data[0],
        lambda data: data.split([0.5, 0.5]),
        lambda data: data.cache("unused"),
        lambda data: stoker.zip([data]),
        lambda data: len(Loader(data, 2)),
    ):
        with pytest.raises(TypeError, match="is a stream"):
            use(data)
    with pytest.raises(TypeError, match="only once"):
        stoker.from_iterable(rows(3))
    with pytest.raises(ValueError, match="wait for ever"):
        next(iter(Loader(stoker.from_iterable(list), 2, epochs=None)))
    _, state = on_ranks(data, 2, 1, steps=2)
    with pytest.raises(StateError, match="now ends before that"):
        on_ranks(stoker.from_iterable(partial(rows, 3)), 2, 1, state)
    with pytest.raises(StateError, match="uncounted rows"):
        Loader([1, 2], 1).load_state_dict(state)


def test_on_several_ranks_a_stream_must_say_whether_it_splits_itself(monkeypatch):
    data = stoker.from_iterable(partial(rows, 8)).map(dict)
    with pytest.raises(ValueError, match="sharded=False .* or with sharded=True"):
        Loader(data, 2, rank=0, world_size=2)
    loader = Loader(data, 2)
    assert len(list(loader)) == 4
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="sharded="):
        list(loader)
