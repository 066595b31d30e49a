"""A state of a mix with named parts loads under other weights and parts, and each part keeps its place."""

import json
import logging
import pickle
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import stoker
from tests.support import few_blocks, on_ranks

FIRSTS = {"web": 0, "code": 1000, "books": 2000, "tiny": 3000}
SIZES = {"web": 300, "code": 170, "books": 90, "tiny": 5}
SHUFFLES = {"none": False, "full": True, "blocks": stoker.Shuffle(12_000)}
BATCHINGS = {
    "rows": 4,
    "by-length": stoker.ByLength("tokens", max_tokens=24),
    "packed": stoker.Packed("tokens", 16, 2),
    "split": stoker.Packed("tokens", 5, 2, split=True),
}


def length_of(ids):
    return 1 + ids * ids % 13


class Documents:
    """Item i of document d is `100 * d + i`."""

    def __init__(self, first, count, chunked):
        self.first, self.count = first, count
        self.schema = {"tokens": stoker.Field(np.dtype(np.int64), (None,))}
        if chunked:
            self.block_starts, self.block_bytes = np.arange(0, count, 7), 700

    def __len__(self):
        return self.count

    def read(self, rows, columns):
        ids = rows + self.first
        offsets = np.append(0, np.cumsum(length_of(ids)))
        values = np.repeat(100 * ids - offsets[:-1], length_of(ids)) + np.arange(offsets[-1])
        return {"tokens": stoker.Ragged(values + 1, offsets)}


def mixed(weights, mode="blocks", sizes=SIZES, **options):
    parts = {name: Documents(FIRSTS[name], sizes[name], mode != "full") for name in weights}
    return stoker.mix(parts, weights, **options)


def run(data, batching, world_size, state=None, steps=None, mode="blocks", **options):
    """Return the items of each step over all ranks, and the state after them."""
    with few_blocks():
        options = {"shuffle": SHUFFLES[mode], "seed": 3, "epochs": None, "workers": 0} | options
        batches, state = on_ranks(data, batching, world_size, state, steps, **options)
    steps = [np.concatenate([batch["tokens"].ravel() for batch in step]) for step in zip(*batches, strict=True)]
    return [(step[step > 0] - 1).tolist() for step in steps], state


def counts_by_part(steps, sizes=SIZES):
    """Return how often each item of each part has come."""
    seen = Counter(item for step in steps for item in step)
    return {
        name: [
            seen[100 * one + at] for one in range(FIRSTS[name], FIRSTS[name] + count) for at in range(length_of(one))
        ]
        for name, count in sizes.items()
    }


@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize("mode", SHUFFLES)
def test_over_any_changes_no_item_is_repeated_or_passed_over(mode, batching):
    draw = random.Random(f"{mode} {batching}")
    steps, state, weights = [], None, {}
    for _ in range(6):
        # Some legs only change the ranks, so that lanes are cut again before the next change.
        if not weights or draw.random() < 0.7:
            weights = {name: draw.randint(1, 9) for name in draw.sample(list(SIZES), draw.randint(1, 4))}
            data = mixed(weights, mode, length=draw.choice([None, 97, 700]))
        data = data.map(dict) if draw.random() < 0.3 else data
        taken, state = run(data, BATCHINGS[batching], draw.randint(1, 3), state, draw.randint(1, 14), mode)
        steps += taken
    # If a part is run alone to the end of a pass, all its items must have come equally often.
    for name, count in SIZES.items():
        loader = stoker.Loader(mixed({name: 1}, mode, length=1), BATCHINGS[batching], shuffle=SHUFFLES[mode], seed=3)
        loader.load_state_dict(state)
        ends = np.cumsum(json.loads(loader.state_dict()["mix"])["ledger"]["parts"][name]["queue"])
        holes = int(np.diff(ends[:-2])[::2].sum())
        alone = mixed({name: 1}, mode, length=holes + count - int(ends[-2]) % count)
        rest, _ = run(alone, BATCHINGS[batching], 1, state, None, mode, epochs=1)
        assert len(set(counts_by_part(steps + rest)[name])) == 1, name


@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize("mode", SHUFFLES)
def test_no_row_comes_again_before_its_pass_is_nearly_over(mode, batching):
    steps, state = [], None
    legs = [
        ({"web": 7, "code": 3}, 2),
        ({"web": 1, "code": 4, "books": 2}, 3),
        ({"books": 1}, 1),
        ({"web": 5, "code": 5}, 2),
    ]
    for weights, world_size in legs:
        taken, state = run(mixed(weights, mode, length=5000), BATCHINGS[batching], world_size, state, 20, mode)
        steps += taken
    for upto in range(0, len(steps), 4):
        for name, counts in counts_by_part(steps[:upto]).items():
            late = np.mean(np.array(counts) < max(counts) - 1)
            # Lanes end a pass within a few steps of each other.
            assert late <= (0.2 if mode == "blocks" else 0 if batching != "split" else 0.05), (name, upto)


@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize("mode", SHUFFLES)
def test_a_state_saved_after_a_change_resumes_exactly(mode, batching):
    batching, changed = BATCHINGS[batching], mixed({"web": 1, "books": 2}, mode, length=100)
    _, state = run(mixed({"web": 7, "code": 3}, mode), batching, 3, None, 7, mode)
    whole, _ = run(changed, batching, 2, state, 30, mode)
    for cut in (0, 1, 17):
        _, later = run(changed, batching, 2, state, cut, mode)
        assert later.keys() == state.keys()
        assert run(changed, batching, 2, later, 30 - cut, mode, workers=2)[0] == whole[cut:]


@pytest.mark.parametrize("mode", SHUFFLES)
def test_a_part_goes_through_one_order_whatever_the_other_parts_are(mode):
    def web(steps):
        return [item for step in steps for item in step if item < 100 * FIRSTS["code"]]

    _, start = run(mixed({"web": 1, "code": 1}, mode), 4, 1, None, 0, mode)
    alone, _ = run(mixed({"web": 1}, mode), 4, 1, start, 100, mode)
    steps, state = [], start
    for weights in ({"web": 1, "code": 1}, {"web": 0, "code": 1}, {"web": 9, "books": 1, "tiny": 1}):
        taken, state = run(mixed(weights, mode), 4, 1, state, 60, mode)
        steps += taken
    assert len(web(steps)) > 2000
    assert web(steps) == web(alone)[: len(web(steps))]


def test_the_new_weights_hold_at_once_and_the_change_is_logged(caplog):
    _, state = run(mixed({"web": 7, "code": 3}), 10, 2, None, 3)
    with caplog.at_level(logging.WARNING, "stoker"):
        _, same = run(mixed({"code": 0.3, "web": 0.7}), 10, 2, state, 0)
        assert same["position"] == 60
        assert not caplog.records
        steps, _ = run(mixed({"web": 2, "books": 8}), 10, 1, state, 10)
    assert "from 470 rows (code 30%, web 70%) to 390 rows (books 80%, web 20%)" in caplog.text
    documents = Counter(item // 100_000 for step in steps for item in step if item % 100 == 0)
    assert abs(documents[0] - 20) <= 2
    assert documents[0] + documents[2] == 100


@pytest.mark.parametrize("batching", ["rows", "packed"])
def test_an_unchanged_mix_finishes_its_epoch_on_other_ranks(batching):
    data, batching = mixed({"web": 7, "code": 3, "tiny": 1}), BATCHINGS[batching]
    whole, _ = run(data, batching, 2, run(data, batching, 2, None, 0)[1], epochs=1)
    first, state = run(data, batching, 2, None, 9, epochs=1)
    rest, _ = run(data, batching, 3, state, epochs=1)
    assert counts_by_part(first + rest) == counts_by_part(whole)


@pytest.mark.parametrize("batching", BATCHINGS)
def test_after_a_change_rows_are_still_read_by_whole_blocks(batching, monkeypatch):
    _, state = run(mixed({"web": 7, "code": 3}), BATCHINGS[batching], 3, None, 7)
    read, asked = Documents.read, []
    monkeypatch.setattr(Documents, "read", lambda self, rows, columns: asked.append(rows) or read(self, rows, columns))
    run(mixed({"web": 1, "code": 1}), BATCHINGS[batching], 2, state, 40)
    blocks = [np.unique(rows // 7, return_counts=True) for rows in asked]
    # Only the last block of each part is short.
    assert asked
    assert all(set(numbers[counts < 7]) <= {300 // 7, 170 // 7} for numbers, counts in blocks)


def test_a_changed_mix_can_be_pickled_and_sent_to_processes():
    _, state = run(mixed({"web": 7, "code": 3}), 4, 2, None, 5)
    data = mixed({"web": 1, "books": 1}).map(dict)
    expected, _ = run(data, 4, 1, state, 9)
    loader = stoker.Loader(data, 4, shuffle=SHUFFLES["blocks"], seed=3, workers=stoker.Processes(1))
    loader.load_state_dict(state)
    with pickle.loads(pickle.dumps(loader)) as other, few_blocks():
        found = [batch["tokens"] for batch in islice(other, 9)]
    assert [(tokens[tokens > 0] - 1).tolist() for tokens in found] == expected


def test_what_may_not_change_is_refused_and_leaves_the_loader_as_it_was():
    _, state = run(mixed({"web": 7, "code": 3}), 4, 1, None, 5)
    weights = {"web": 1, "code": 1}

    def refused(match, data, saved=state, batching=4, **options):
        loader = stoker.Loader(data, batching, **{"shuffle": SHUFFLES["blocks"], "seed": 3} | options)
        before = loader.state_dict()
        with pytest.raises(stoker.StateError, match=match):
            loader.load_state_dict(saved)
        assert loader.state_dict() == before

    refused("part 'web' had 300 rows.*another name", mixed(weights, sizes=SIZES | {"web": 301}))
    refused("seed=3", mixed(weights), seed=4)
    refused("seed=3", mixed({"web": 7, "code": 3}), seed=4)
    refused("its shuffle cannot", mixed(weights), shuffle=False)
    refused("mode of part 'code'", mixed(weights), shuffle=stoker.Shuffle(12_000, mode="full"))
    refused("batching", mixed(weights), batching=BATCHINGS["packed"])
    refused("damaged", mixed(weights), state | {"mix": state["mix"][:-9]})
    refused("damaged", mixed(weights), state | {"position": 10**6})
    unnamed = stoker.mix([Documents(0, 300, True), Documents(1000, 170, True)], [7, 3])
    refused("other data", unnamed)
    refused("not from a mix with named parts", mixed(weights), run(unnamed, 4, 1, None, 5)[1])


def test_a_packed_state_stays_small_and_rows_stay_full():
    lengths = np.random.default_rng(0).integers(1, 200, 60_000)
    part = stoker.from_arrays(
        {"tokens": stoker.Ragged(np.ones(lengths.sum(), np.int8), np.append(0, lengths.cumsum()))}
    )
    loader = stoker.Loader(
        stoker.mix({"a": part, "b": part}, {"a": 3, "b": 1}), stoker.Packed("tokens", 1024, 8), shuffle=True
    )
    loader.skip(700)
    assert len(json.dumps(loader.state_dict())) < 2000
    assert 2 * lengths.sum() / (len(loader) * 8 * 1024) > 0.99
