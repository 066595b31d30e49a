"""The drop-in's draws in each epoch, and its states in other programs' checkpoints."""

import json
from itertools import islice

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils import data as td

import stoker
from stoker.compat.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def numbers(start=0, stop=12):
    return stoker.from_arrays({"x": np.arange(start, stop)})


def noise():
    return numbers().map_rows(lambda row, random: {"x": random.integers(1 << 40)}, random=True)


def mixed():
    return stoker.mix([numbers(0, 500), numbers(500, 1000)], [1, 1], length=12)


DRAWN = {
    "map_rows": noise,
    "map": lambda: numbers().map(lambda batch, random: {"x": random.integers(1 << 40, size=4)}, random=True),
    "mix": mixed,
    "resample": lambda: numbers(0, 1000).resample(np.ones(1000), length=12),
    "concat": lambda: td.ConcatDataset([noise(), mixed()]),
    "subset": lambda: td.Subset(mixed(), range(8)),
}


def values(batches):
    return [batch["x"].tolist() for batch in batches]


@pytest.mark.parametrize("name", DRAWN)
@pytest.mark.parametrize("workers", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_each_epoch_draws_afresh_and_a_resume_draws_the_same(name, workers):
    torch.manual_seed(0)
    loader, epochs, states = DataLoader(DRAWN[name](), 4, **workers), [], []
    for _ in range(3):
        epochs.append([])
        for batch in loader:
            epochs[-1].append(batch["x"].tolist())
            states.append(json.dumps(loader.state_dict()))
    assert all(len(set(map(tuple, step))) == 3 for step in zip(*epochs, strict=True))
    whole = [batch for epoch in epochs for batch in epoch]
    for cut in (len(loader), len(loader) + 1):
        resumed = DataLoader(DRAWN[name](), 4)
        resumed.load_state_dict(json.loads(states[cut - 1]))
        assert values(resumed) + values(resumed) == whole[cut:]


def test_a_new_loader_draws_afresh_unless_torch_is_seeded_again():
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append([values(DataLoader(noise(), 4)) for _ in range(2)])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


def sharded(data, rank, ranks=2, seed=0):
    torch.manual_seed(rank)
    return DataLoader(data, 2, sampler=td.DistributedSampler(data, ranks, rank, seed=seed))


def test_ranks_share_out_one_mix_whatever_their_seeds():
    data = stoker.mix([numbers(0, 20), numbers(20, 40)], [1, 1], length=40)
    assert sorted(np.ravel([values(sharded(data, rank)) for rank in range(2)])) == list(range(40))


def test_a_rank_goes_on_from_the_first_ranks_state():
    first, second, resumed = sharded(noise(), 0), sharded(noise(), 1), sharded(noise(), 1)
    for loader in (first, second):
        loader.sampler.set_epoch(3)
    next(iter(first))
    resumed.load_state_dict(first.state_dict())
    assert values(resumed) == values(second)[1:]
    for other in (sharded(noise(), 1, ranks=3), sharded(noise(), 1, seed=1)):
        with pytest.raises(stoker.StateError, match="the state has ranks="):
            other.load_state_dict(first.state_dict())


def test_ranks_that_shuffle_by_their_own_seeds_refuse_the_first_ranks_state(monkeypatch):
    def on_rank(rank, seed, **options):
        monkeypatch.setattr("stoker.compat.torch._progress._rank", lambda loader: rank)
        torch.manual_seed(seed)
        return DataLoader(numbers(), 2, shuffle=True, **options)

    next(loop := iter(first := on_rank(0, 0)))
    state = first.state_dict()
    (replica := on_rank(1, 0)).load_state_dict(state)
    assert values(replica) == values(loop)
    (other := on_rank(1, 1)).load_state_dict(state)
    with pytest.raises(stoker.StateError, match="give each rank its own state"):
        list(other)
    state = on_rank(0, 0, generator=torch.Generator().manual_seed(0)).state_dict()
    with pytest.raises(stoker.StateError, match="whose generator had the seed 0"):
        on_rank(1, 0, generator=torch.Generator().manual_seed(1)).load_state_dict(state)


def test_after_an_epochs_end_the_sampler_may_be_told_its_epoch_late():
    def make():
        return DataLoader(numbers(), 2, sampler=td.DistributedSampler(range(12), 2, 0), num_workers=1)

    first, resumed = make(), make()
    list(islice(first, len(first)))
    resumed.load_state_dict(first.state_dict())
    loop = iter(resumed)
    for loader in (first, resumed):
        loader.sampler.set_epoch(1)
    assert values(loop) == values(first)


class Counting(td.Sampler):
    """Its state has other keys once it has run."""

    def __init__(self):
        self.state = {}

    def __iter__(self):
        shift = len(self.state)
        self.state[f"epoch {shift}"] = torch.tensor(shift)
        return iter(np.roll(np.arange(12), shift).tolist())

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Streamed(td.IterableDataset):
    def __iter__(self):
        return ({"x": row} for row in range(12))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(noise(), 2, shuffle=True),
        lambda: DataLoader(numbers(), 2, sampler=Counting()),
        lambda: DataLoader(Streamed(), 2),
    ],
    ids=["shuffled", "stateful sampler", "stream"],
)
def test_a_state_survives_a_distributed_checkpoint(make, tmp_path):
    first, second = make(), make()
    list(first)
    list(islice(loop := iter(first), 4))
    dcp.save({"loader": first}, checkpoint_id=tmp_path)
    dcp.load({"loader": second}, checkpoint_id=tmp_path)
    assert values(second) == values(loop) != []


@pytest.fixture
def accelerator():
    accelerate = pytest.importorskip("accelerate")
    yield accelerate.Accelerator(cpu=True)
    accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize("loads", ["before", "the original", "the prepared"])
def test_it_resumes_after_accelerate_has_prepared_it(accelerator, loads):
    def make():
        return DataLoader(noise(), 4, shuffle=True, generator=torch.Generator().manual_seed(1))

    prepared, whole, states = accelerator.prepare(loader := make()), [], []
    for _ in range(3):
        for batch in prepared:
            whole.append(batch["x"].tolist())
            states.append(prepared.state_dict())
            assert loader.state_dict() == states[-1]
    assert len(set(map(tuple, whole))) == 9
    for cut, state in enumerate(states[:-1], 1):
        loader = make()
        if loads == "before":
            loader.load_state_dict(state)
        prepared = accelerator.prepare(loader)
        if loads != "before":
            (loader if loads == "the original" else prepared).load_state_dict(state)
        with pytest.raises(ValueError, match="leave out skip_first_batches"):
            accelerator.skip_first_batches(prepared, 1)
        assert [batch for _ in range(prepared.iteration, 3) for batch in values(prepared)] == whole[cut:]


def test_a_prepared_loader_still_pads_and_pytorchs_own_is_left_alone(accelerator):
    rows = [torch.ones(1), torch.ones(2)]
    ours, theirs = accelerator.prepare(DataLoader(rows, 2), td.DataLoader(rows, 2))
    assert next(iter(ours)).tolist() == [[1, 0], [1, 1]]
    assert type(theirs.base_dataloader) is td.DataLoader


def test_a_dataset_whose_length_is_lost_says_what_to_do():
    flow = stoker.from_arrays({"x": range(8)}).filter(lambda batch: batch["x"] > 2)
    for shuffle in (False, True):
        with pytest.raises(TypeError, match=r"after filter\(.*\) is not known.*call cache first"):
            list(DataLoader(flow, 2, shuffle=shuffle))
