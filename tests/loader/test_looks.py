"""Looking at a batch costs no rows."""

import json
from itertools import islice

import numpy as np
import pytest
import torch.distributed.checkpoint as dcp

import stoker
from stoker import Loader, Shuffle
from tests.doubles import Blocks, Numbers
from tests.loader.test_streams import Seekable
from tests.support import few_blocks

KINDS = {
    "rows": lambda **options: Loader(Numbers(20), 4, shuffle=True, **options),
    "blocks": lambda **options: Loader(Blocks([4] * 5), 4, shuffle=Shuffle(900), **options),
    "object": lambda **options: Loader([{"id": row} for row in range(20)], 4, shuffle=True, **options),
    "stream": lambda **options: Loader(stoker.from_iterable(Seekable(20), buffer=6), 4, shuffle=True, **options),
}


@pytest.fixture(params=KINDS)
def make(request):
    with few_blocks():
        yield KINDS[request.param]


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


def resumed(make, steps, **options):
    first, second = make(**options), make(**options)
    list(islice(first, steps))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    return second


@pytest.mark.parametrize("cut", [0, 2, 4, 5])
@pytest.mark.parametrize("look", [Loader.peek, lambda loader: next(iter(loader))])
def test_the_next_loop_starts_at_the_batch_that_was_looked_at(make, cut, look):
    whole, loader = ids(make(epochs=2)), resumed(make, cut) if cut else make()
    batch = look(loader)
    assert ids([batch]) == [whole[cut]]
    batch["id"][:] = -1
    assert ids(loader) == whole[cut : 10 if cut == 5 else 5]


@pytest.mark.parametrize("epochs", [1, 2, None])
def test_peek_moves_nothing_at_any_moment(make, epochs):
    plain, loader = make(epochs=epochs), make(epochs=epochs)
    for steps in (3, 12, 2):
        expected, got = ids(islice(plain, steps)), []
        state, coming = loader.state_dict(), loader.peek()
        assert loader.state_dict() == state
        for batch in islice(loader, steps):
            got.append(batch)
            assert ids([batch]) == ids([coming])
            state, coming = loader.state_dict(), loader.peek()
            assert loader.state_dict() == state
        assert ids(got) == expected


def test_a_state_after_a_look_points_after_the_batch(make):
    assert ids(resumed(make, 1)) == ids(make())[1:]


def test_only_the_first_loop_is_a_look(make):
    whole, loader = ids(make(epochs=3)), make()
    assert [ids(islice(loader, 1)) for _ in range(3)] == [whole[:1], whole[:1], whole[5:6]]
    endless, told = make(epochs=None), make()
    told.set_epoch(0)
    assert [ids(islice(endless, 1)) for _ in range(2)] == [whole[:1], whole[1:2]]
    assert [ids(islice(told, 1)) for _ in range(2)] == [whole[:1], whole[5:6]]


def test_setting_the_epoch_after_a_look_keeps_a_restored_position(make):
    loader = resumed(make, 2)
    next(iter(loader))
    loader.set_epoch(0)
    assert ids(loader) == ids(make())[2:]


def test_a_whole_epoch_of_one_batch_is_no_look_and_no_batch_is_an_error():
    loader = Loader(np.arange(8), 8, shuffle=True)
    assert [batch.tolist() for batch in loader] != [batch.tolist() for batch in loader] and loader.epoch == 2
    with pytest.raises(ValueError, match="no batch to peek at"):
        Loader(np.arange(3), 8, drop_last=True).peek()


@pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage")
@pytest.mark.parametrize("cut", [2, 5])
def test_a_state_survives_torchs_distributed_checkpoint(make, cut, tmp_path):
    first, second = make(epochs=2), make(epochs=2)
    list(islice(first, cut))
    dcp.save({"loader": first}, checkpoint_id=tmp_path)
    dcp.load({"loader": second}, checkpoint_id=tmp_path)
    assert ids(second) == ids(make(epochs=2))[cut:]
