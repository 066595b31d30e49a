"""The drop-in, against PyTorch's own DataLoader."""

import collections
import gc
import inspect
import json
import os
import pickle
import random
import signal
import threading
import time
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data as td

import stoker
from stoker.compat.torch import DataLoader, get_worker_info
from tests.doubles import Items

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

Pair = collections.namedtuple("Pair", "left right")

LEAVES = st.sampled_from(
    [
        int,
        float,
        str,
        lambda row: row % 2 == 0,
        lambda row: b"%d" % row,
        np.float32,
        lambda row: np.full((2, 3), row, np.int16),
        lambda row: torch.full((9000,), row / 2),
        lambda row: torch.tensor(row).bfloat16(),
        lambda row: [row, row + 1],
        lambda row: (random.random(), np.random.rand(), torch.rand(1)),
        lambda row: (info.id, info.num_workers, info.seed) if (info := get_worker_info()) else -1,
    ]
)


def containers(makers):
    def build(kind, parts):
        return lambda row: kind([part(row) for part in parts])

    kinds = [
        list,
        tuple,
        lambda values: dict(zip("abc", values, strict=False)),
        lambda values: collections.OrderedDict(enumerate(values)),
        lambda values: Pair(values[0], values[-1]),
    ]
    return st.builds(build, st.sampled_from(kinds), st.lists(makers, min_size=1, max_size=3))


ROWS = st.recursive(LEAVES, containers, max_leaves=5)


class Made(td.Dataset):
    def __init__(self, count, make=int):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.make(row)


class Streamed(td.IterableDataset):
    """Its workers' shares are uneven."""

    def __init__(self, count, make=int):
        self.count, self.make = count, make

    def __iter__(self):
        info = get_worker_info()
        for row in range(self.count):
            if info is None or min(row % 3, info.num_workers - 1) == info.id:
                yield self.make(row)


class Eager(td.Sampler):
    """Draws as soon as it is asked for an iterator, from NumPy."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(np.random.permutation(self.count).tolist())

    def __len__(self):
        return self.count


SAMPLINGS = [
    lambda n, g: {},
    lambda n, g: {"shuffle": True},
    lambda n, g: {"sampler": td.RandomSampler(range(n), True, 2 * n, g)},
    lambda n, g: {"sampler": td.SubsetRandomSampler(range(0, n, 2), g)},
    lambda n, g: {"sampler": td.WeightedRandomSampler(range(1, n + 1), n, generator=g)},
    lambda n, g: {"sampler": td.DistributedSampler(range(n), 2, 1)},
    lambda n, g: {"sampler": list(range(n))[::-1]},
    lambda n, g: {"sampler": Eager(n)},
    lambda n, g: {
        "batch_sampler": td.BatchSampler(td.RandomSampler(range(n)), 3, False),
        "batch_size": 1,
        "drop_last": False,
    },
]
SIZES = st.sampled_from(
    [{"batch_size": None}, {"batch_size": 1}, {"batch_size": 4}, {"batch_size": 3, "drop_last": True}]
)
WORKERS = st.sampled_from([{"num_workers": 2}, {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 1}])


def same(ours, theirs):
    assert type(ours) is type(theirs)
    if torch.is_tensor(ours):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape) and torch.equal(ours, theirs)
    elif isinstance(ours, dict):
        assert list(ours) == list(theirs)
        same(list(ours.values()), list(theirs.values()))
    elif isinstance(ours, list | tuple):
        for mine, other in zip(ours, theirs, strict=True):
            same(mine, other)
    else:
        assert ours == theirs


def seed_all(seed):
    torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)


def build(kind, dataset, sampling, options, own_generator):
    generator = torch.Generator().manual_seed(5) if own_generator else None
    return kind(dataset, generator=generator, **options | sampling(dataset.count, generator))


def compare(dataset, sampling, options, own_generator):
    """Three epochs, of which the second is cut short, with the program's own draws between the batches."""
    runs = []
    for kind in (DataLoader, td.DataLoader):
        seed_all(3)
        loader, seen = build(kind, dataset, sampling, options, own_generator), []
        for epoch, steps in enumerate([None, 2, None]):
            getattr(loader.sampler, "set_epoch", int)(epoch)
            seen += [(batch, torch.rand(1)) for batch in islice(loader, steps)]
        runs.append([seen, np.random.rand(), random.random(), torch.rand(1)])
    same(*runs)


@given(ROWS, st.integers(1, 14), st.sampled_from(SAMPLINGS), SIZES, st.booleans())
def test_a_map_dataset_in_process(make, count, sampling, sizes, own_generator):
    compare(Made(count, make), sampling, sizes, own_generator)


@pytest.mark.parametrize("sampling", SAMPLINGS)
@settings(max_examples=4)
@given(ROWS, st.integers(5, 20), SIZES, WORKERS, st.booleans())
def test_a_map_dataset_in_workers(sampling, make, count, sizes, workers, own_generator):
    compare(Made(count, make), sampling, sizes | workers, own_generator)


@settings(max_examples=30)
@given(ROWS, st.integers(0, 20), SIZES, WORKERS | st.just({}), st.booleans())
def test_an_iterable_dataset(make, count, sizes, workers, own_generator):
    compare(Streamed(count, make), SAMPLINGS[0], sizes | workers, own_generator)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_datapipe_is_shuffled_and_sharded_alike(workers):
    pipe = td.datapipes.iter.IterableWrapper(range(20)).shuffle().sharding_filter()
    pipe.count = 20
    compare(pipe, SAMPLINGS[1], {"batch_size": 3, "num_workers": workers}, False)


def test_it_has_pytorchs_arguments_and_attributes():
    assert inspect.signature(DataLoader) == inspect.signature(td.DataLoader)
    ours, theirs = (kind(range(10), 4, num_workers=1) for kind in (DataLoader[int], td.DataLoader))
    for name in (name for name in dir(theirs) if not name.startswith("_") and not callable(getattr(theirs, name))):
        assert type(getattr(ours, name)) is type(getattr(theirs, name))
    assert ours.collate_fn is td.default_collate and len(ours) == len(iter(ours)) == 3
    same(list(pickle.loads(pickle.dumps(ours))), list(theirs))


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "sampler": [0]},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_size": None, "drop_last": True},
        {"persistent_workers": True},
        {"prefetch_factor": 2},
        {"num_workers": -1},
        {"timeout": 1},
        {"num_workers": 1, "prefetch_factor": 0},
        {"multiprocessing_context": "spawn"},
    ],
)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_it_refuses_what_pytorch_refuses(options):
    with pytest.raises((ValueError, AssertionError)) as theirs:
        iter(td.DataLoader(range(4), **options))
    with pytest.raises(theirs.type):
        iter(DataLoader(range(4), **options))
    del theirs
    gc.collect()


def test_whole_batches_are_fetched_each_way_and_never_copied():
    table = torch.arange(24.0).reshape(12, 2)

    class Many(Made):
        def __getitems__(self, rows):
            return table[rows[0] : rows[-1] + 1]

    lists = td.BatchSampler(range(12), 4, False)
    for dataset, options in (
        (Made(12, lambda rows: table[rows[0] : rows[-1] + 1]), {"sampler": lists, "batch_size": None}),
        (Many(12), {"batch_size": 4}),
        (Streamed(3, lambda row: table[4 * row : 4 * row + 4]), {"batch_size": None}),
    ):
        batches = list(DataLoader(dataset, collate_fn=lambda batch: batch, **options))
        assert [batch.data_ptr() for batch in batches] == [part.data_ptr() for part in table.split(4)]
        same(list(DataLoader(dataset, collate_fn=lambda batch: batch, num_workers=1, **options)), batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_tensors_and_stokers_datasets_are_gathered_at_once(workers, monkeypatch):
    x = torch.rand(30, 3, 4)
    tensors = td.TensorDataset(x, x.transpose(1, 2), x[:, 0, 0].bfloat16(), torch.arange(30) > 9)
    own = stoker.from_arrays({"x": x, "name": list(map(str, range(30))), "y": np.arange(30, dtype="i2")})

    class Doubled(td.TensorDataset):
        def __getitem__(self, row):
            return 2 * super().__getitem__(row)[0]

    for dataset in (
        tensors,
        td.Subset(td.Subset(tensors, [5, -1, 7, 9]), range(1, 4)),
        own,
        td.Subset(Doubled(x), [3, 1]),
    ):
        dataset.count = len(dataset)
        compare(dataset, SAMPLINGS[1], {"batch_size": 4, "num_workers": workers}, False)
    with pytest.raises(IndexError, match="row 30"):
        list(DataLoader(tensors, 2, sampler=[0, 30], num_workers=workers))
    for kind, name in ((td.TensorDataset, "__getitem__"), (stoker.Dataset, "__getitems__")):
        monkeypatch.setattr(kind, name, None)
    assert len(list(DataLoader(td.Subset(tensors, [1, 2]), 2)) + list(DataLoader(own, 30))) == 2


@pytest.mark.parametrize("workers", [0, 1])
def test_uneven_sequences_are_padded(workers):
    rows = [
        {"ids": torch.ones(n), "pair": ([0.5] * n, np.arange(n), n), "words": ["a"] * n, "even": [n, 7]}
        for n in (1, 2, 0, 2, 2, 2)
    ]
    first, second = DataLoader(rows, 3, num_workers=workers)
    assert first["ids"].tolist() == [[1, 0], [1, 1], [0, 0]] and first["words"] == [["a"], ["a", "a"], []]
    floats = torch.tensor([[0.5, 0], [0.5, 0.5], [0, 0]], dtype=torch.float64)
    same(first["pair"], [floats, torch.tensor([[0, 0], [0, 1], [0, 0]]), torch.tensor([1, 2, 0])])
    same(first["even"], [torch.tensor([1, 2, 0]), torch.tensor([7, 7, 7])])
    assert second["pair"][0].shape == (3, 2)
    (batch,) = DataLoader(stoker.from_arrays({"ids": [[1], [2, 3]]}), 2, num_workers=workers)
    assert batch["ids"].tolist() == [[1, 0], [2, 3]]
    with pytest.raises(RuntimeError, match="equal size"):
        list(DataLoader([torch.ones(3, 2), torch.ones(3, 4)], 2, num_workers=workers))


@pytest.mark.parametrize("shapes", [[(3, 4, 4), (1, 4, 4)], [(2, 5), (1, 5)]], ids=["images", "stereo and mono"])
def test_rows_of_several_axes_are_never_padded(shapes):
    arrays = [np.ones(shape, "float32") for shape in shapes]
    for dataset in (
        arrays,
        [{"x": torch.tensor(array), "ids": [1] * len(array)} for array in arrays],
        [(array.tolist(), 0) for array in arrays],
        stoker.from_arrays({"x": arrays}),
    ):
        with pytest.raises(RuntimeError, match="equal size"):
            list(DataLoader(dataset, 2))


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, "stored"])
def test_padding_never_reaches_a_loss(kind):
    values = {"ids": 0, "labels": -100, "attention_mask": 0, "loss_mask": 0, "special_tokens_mask": 1}
    rows = [dict.fromkeys(values, row if kind == "stored" else kind(row)) for row in ([5], [6, 7])]
    (batch,) = DataLoader(stoker.from_arrays(rows) if kind == "stored" else rows, 2)
    assert {name: part.tolist() for name, part in batch.items()} == {
        name: [[5, value], [6, 7]] for name, value in values.items()
    }


def test_labels_are_found_in_any_structure_and_must_be_signed():
    row = collections.namedtuple("Row", "ids labels")
    ((batch, _),) = DataLoader([(row(np.ones(n, int), np.ones(n, int)), 0) for n in (1, 2)], 2)
    assert (batch.ids[0].tolist(), batch.labels[0].tolist()) == ([1, 0], [1, -100])
    with pytest.raises(ValueError, match="cast it to int64"):
        list(DataLoader([{"labels": np.ones(n, "uint8")} for n in (1, 2)], 2))


def test_an_encoded_list_gets_a_mask():
    (batch,) = DataLoader(stoker.from_arrays({"tags": [[7], [9, 7]]}).encode("tags"), 2)
    assert batch["tags"][batch["tags_mask"]].tolist() == [0, 1, 0]


def test_lists_that_came_as_fields_do_not_turn_into_sequences():
    with pytest.raises(RuntimeError, match=r"row\['ids'\] were even in an earlier batch"):
        list(DataLoader([{"ids": [1] * n} for n in (2, 2, 1, 3)], 2))


def check_resume(dataset, sampling, options, own_generator, cut):
    seed_all(1)
    loader, seen, saved = build(DataLoader, dataset, sampling, options, own_generator), [], []
    for epoch in range(3):
        getattr(loader.sampler, "set_epoch", int)(epoch)
        for batch in loader:
            seen.append(batch)
            torch.rand(1)
            saved.append((epoch, json.dumps(loader.state_dict()), torch.get_rng_state(), np.random.get_state()))
    if not seen:
        return
    cut %= 2 * len(seen) // 3
    epoch, state, torchs, numpys = saved[cut]
    seed_all(2)
    loader, rest = build(DataLoader, dataset, sampling, options, own_generator), []
    loader.load_state_dict(json.loads(state))
    assert loader.state_dict() == json.loads(state)
    torch.set_rng_state(torchs), np.random.set_state(numpys)
    at_end = saved[cut + 1][0] > epoch and isinstance(dataset, Made)
    for later in range(epoch + at_end, 3):
        getattr(loader.sampler, "set_epoch", int)(later)
        for batch in loader:
            rest.append(batch)
            torch.rand(1)
    same(rest, seen[cut + 1 :])


@given(st.sampled_from(SAMPLINGS), SIZES, st.booleans(), st.integers(0, 99))
def test_any_sampler_resumes(sampling, sizes, own_generator, cut):
    check_resume(Made(11), sampling, sizes, own_generator, cut)


@settings(max_examples=25)
@given(st.sampled_from([*SAMPLINGS, None, None]), SIZES, WORKERS, st.booleans(), st.integers(0, 99))
def test_workers_and_streams_resume(sampling, sizes, workers, own_generator, cut):
    dataset = (Made if sampling else Streamed)(11, lambda row: (row, get_worker_info().id, get_worker_info().seed))
    check_resume(dataset, sampling or SAMPLINGS[0], sizes | workers, own_generator, cut)


def test_a_resume_reads_no_row_again_and_refuses_another_order():
    loader = DataLoader(Items(100), 10, shuffle=True)
    list(islice(loader, 7))
    resumed = DataLoader(items := Items(100), 10, shuffle=True)
    resumed.load_state_dict(state := loader.state_dict())
    iter(resumed)
    assert len(list(resumed)) == 3 and len(items.calls) == 30 and len(list(resumed)) == 10
    with pytest.raises(stoker.StateError, match="batch_size=10"):
        DataLoader(items, 5, shuffle=True).load_state_dict(state)
    first, second = (DataLoader(items, 10, sampler=order) for order in ([*range(100)], [*range(100)][::-1]))
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(stoker.StateError, match="does not give the rows"):
        iter(second)


@pytest.mark.skipif("in_order" not in inspect.signature(td.DataLoader).parameters, reason="new in PyTorch 2.6")
def test_out_of_order_a_slow_batch_holds_nothing_up_and_is_not_lost(tmp_path):
    def make(row):
        while row == 0 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return row

    loader = DataLoader(Made(12, make), None, num_workers=2, in_order=False)
    batches = iter(loader)
    seen, state = list(islice(batches, 5)), loader.state_dict()
    (tmp_path / "go").touch()
    assert 0 not in seen and sorted(seen + list(batches)) == list(range(12))
    loader.load_state_dict(state)
    assert sorted(seen + list(loader)) == list(range(12))


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_start_and_end_as_pytorchs_do(persistent, our_threads):
    calls = []

    class Watched(td.Sampler):
        def __iter__(self):
            for row in range(8):
                calls.append((row, os.getpid(), threading.current_thread()))
                yield row

    def start(number):
        get_worker_info().dataset.tag = 10 + number

    dataset = Made(8, lambda row: (os.getpid(), get_worker_info().dataset.tag))
    loader = DataLoader(
        dataset, None, sampler=Watched(), num_workers=2, worker_init_fn=start, persistent_workers=persistent
    )
    first = list(loader)
    assert [tag for _, tag in first] == [10, 11] * 4
    assert calls == [(row, os.getpid(), threading.current_thread()) for row in range(8)]
    assert (next(iter(loader)) == first[0]) == persistent
    assert loader.stats().rows == 9 and "Bottleneck" in str(loader.stats())
    del loader
    assert not our_threads() and not torch.multiprocessing.active_children()


@pytest.mark.parametrize("context", ["spawn", "forkserver"])
def test_other_start_methods_work_and_name_what_cannot_be_sent(context):
    dataset = td.TensorDataset(torch.arange(6))
    same(list(DataLoader(dataset, 4, num_workers=1, multiprocessing_context=context)), list(td.DataLoader(dataset, 4)))
    dataset.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"TensorDataset\.lock, which is a lock"):
        iter(DataLoader(dataset, num_workers=1, multiprocessing_context=context))


def test_a_stream_that_fails_to_start_its_second_epoch_is_not_taken_for_empty():
    class Once(td.IterableDataset):
        opened = False

        def __iter__(self):
            assert not self.opened, "again"
            self.opened = True
            return iter(range(2))

    loader = DataLoader(Once(), num_workers=1, persistent_workers=True)
    assert len(list(loader)) == 2
    with pytest.raises(AssertionError, match="again"):
        list(loader)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_forked_worker_keeps_the_batches_that_its_parent_has_dropped(persistent):
    first = DataLoader(Made(4, lambda row: torch.rand(20_000) + 1), num_workers=1, persistent_workers=persistent)
    features = list(first)
    second = DataLoader(features, None, num_workers=1, persistent_workers=True, sampler=range(4))
    before = [batch.clone() for batch in second]
    features.clear()
    assert len(list(first) + list(first)) == 8
    same(list(second), before)


def test_failures_in_workers():
    batches = iter(DataLoader(Items(6, bad=[3]), 2, num_workers=2))
    next(batches)
    with pytest.raises(KeyError, match=r"(?s)row 3 of Items.*in __getitem__"):
        next(batches)
    assert next(batches)["id"].tolist() == [4, 5]
    with pytest.raises(ZeroDivisionError):
        list(DataLoader(range(4), num_workers=1, worker_init_fn=lambda number: 1 / number))
    with pytest.raises(RuntimeError, match="SIGKILL"):
        list(DataLoader(Made(4, lambda row: os.kill(os.getpid(), signal.SIGKILL)), num_workers=1))
    with pytest.raises(RuntimeError, match="timed out after 0.2 seconds: .*Made in process"):
        list(DataLoader(Made(4, lambda row: time.sleep(99)), num_workers=1, timeout=0.2))
