"""The states of loaders whose rows are made on the fly: the list of all ranks', and the batches that must follow."""

from itertools import islice

import stoker
from tests.compatibility.archives import Case, load, save
from tests.compatibility.states import Rows


def case(*legs):
    """A leg is a maker of loaders, a number of ranks and a number of steps. It starts from the states of the last."""

    def run(states, make, world_size, steps):
        batches, after = [], []
        for rank in range(world_size):
            with make(rank=rank, world_size=world_size) as loader:
                if states:
                    loader.load_state_dict(states)
                batches.append([batch["id"].tolist() for batch in islice(loader, steps)])
                after.append(loader.state_dict())
        return batches, after

    def write():
        (_, states), expected = run(None, *legs[0]), []
        for number, leg in enumerate(legs[1:], 1):
            save(f"before-leg-{number}.json", states)
            batches, states = run(states, *leg)
            expected.append(batches)
        return expected

    def read():
        return [run(load(f"before-leg-{number}.json"), *leg)[0] for number, leg in enumerate(legs[1:], 1)]

    return Case(lambda: None, write, read, in_place=False)


def _part(first):
    return stoker.Dataset(Rows(3000, 50, first)).filter(lambda batch: batch["id"] % 7 > 0)


def _single(batching):
    return lambda **ranks: stoker.Loader(_part(0), batching, shuffle=True, seed=7, epochs=None, **ranks)


def _mix(**weights):
    def make(**ranks):
        parts = {name: _part(10_000 * "abc".index(name)) for name in weights}
        packed, blocks = stoker.Packed("tokens", 16, 16, split=True), stoker.Shuffle("1MiB", mode="blocks")
        data = stoker.mix(parts, weights, by="tokens")
        return stoker.Loader(data, packed, shuffle=blocks, seed=7, epochs=None, **ranks)

    return make


_ROWS, _PACKED = _single(64), _single(stoker.Packed("tokens", 16, 16))
_FIRST, _SECOND = _mix(a=7, b=3), _mix(b=1, c=1)

# Each goes on with as many ranks, then with fewer and with more. A leg outlasts a look-ahead.
CASES = {
    "flow": case((_ROWS, 3, 5), (_ROWS, 3, 18), (_ROWS, 2, 9), (_ROWS, 4, 18)),
    "flow-packed": case((_PACKED, 3, 5), (_PACKED, 3, 18), (_PACKED, 2, 9), (_PACKED, 4, 18)),
    "flow-mix": case((_FIRST, 3, 5), (_FIRST, 3, 18), (_FIRST, 2, 9), (_SECOND, 2, 9), (_FIRST, 4, 18)),
}
