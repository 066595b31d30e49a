"""The promises about order and resume, over random data, layouts, batch sizes, ranks, workers and cuts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import Loader, Shuffle
from tests.doubles import Blocks, Numbers, expected, ids, plain
from tests.support import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:a shuffle window")

LENGTHS = st.lists(st.integers(1, 25), max_size=20)
WORKERS = st.sampled_from([0, 1, 3, None])
SHUFFLES = st.one_of(
    st.sampled_from([False, True, Shuffle(1, mode="full")]),
    st.builds(Shuffle, st.integers(1, 9000), lanes=st.none() | st.integers(1, 6)),
    st.builds(Shuffle, st.integers(2000, 6000)),
)
OPTIONS = st.fixed_dictionaries({"shuffle": SHUFFLES, "seed": st.integers(0, 99)})


def jitter(batch, generator):
    return batch | {"draw": generator.random(len(batch["id"]))}


@st.composite
def datasets(draw, random=False):
    """A dataset over chunked sources, and the ids that it holds."""
    source = Blocks(draw(LENGTHS))
    data, held = stoker.Dataset(source), np.arange(len(source))
    for view in draw(st.lists(st.sampled_from(["map", "sorted", "any", "slice", "concat", "zip"]), max_size=3)):
        if view == "map" and len(held):
            data = data.map(dict)
        elif view in ("sorted", "any") and len(held):
            rows = np.random.default_rng(draw(st.integers(0, 9))).integers(0, len(held), len(held))
            rows = np.sort(rows) if view == "sorted" else rows
            data, held = data.take(rows), held[rows]
        elif view == "slice":
            rows = slice(draw(st.none() | st.integers(0, 9)), None, draw(st.sampled_from([1, 2, -1])))
            data, held = data.take(rows), held[rows]
        elif view == "concat":
            more = Blocks(draw(LENGTHS))
            data, held = stoker.concat([data, more]), np.append(held, np.arange(len(more)))
        elif view == "zip" and len(held):
            data = stoker.zip([data.select("id", "text"), data.select("run")])
    return data.map(jitter, random=True) if random and len(held) else data, held


def check_values(batch):
    want = expected(batch["id"])
    assert batch["text"] == want["text"]
    assert [row[row > 0].tolist() for row in batch["run"]] == want["run"].tolist()


@given(datasets(), OPTIONS, st.integers(1, 12), st.integers(1, 5), st.booleans(), WORKERS)
def test_each_row_comes_once_in_equal_steps(made, options, batch_size, world_size, drop_last, workers):
    data, held = made
    batches, _ = on_ranks(data.with_index(), batch_size, world_size, drop_last=drop_last, workers=workers, **options)
    seen = [row for rank in batches for row in ids(rank, "index")]
    assert len(set(seen)) == len(seen) == len(held) - (len(held) % (batch_size * world_size) if drop_last else 0)
    for batch in (batch for rank in batches for batch in rank):
        check_values(batch)
        assert np.array_equal(batch["id"], held[batch["index"]])
        assert len(batch["id"]) == batch_size if drop_last else len(batch["id"]) <= batch_size
        assert len(batch["id"]) or batch_size == 1 or len(held) < world_size
    if not options["shuffle"]:
        assert [row for step in zip(*batches, strict=True) for row in ids(step, "index")] == list(range(len(seen)))


@given(datasets(random=True), OPTIONS, st.integers(1, 12), WORKERS, st.sampled_from([1, 3, "1KiB", "256MiB"]))
def test_batches_do_not_depend_on_workers_or_prefetch(made, options, batch_size, workers, prefetch):
    (inline,), _ = on_ranks(made[0], batch_size, 1, epochs=2, workers=0, **options)
    (other,), _ = on_ranks(made[0], batch_size, 1, epochs=2, workers=workers, prefetch=prefetch, **options)
    assert plain(other) == plain(inline)


@given(datasets(random=True), OPTIONS, st.integers(3, 20), st.integers(1, 3), st.booleans(), WORKERS)
def test_resuming_at_any_cut_gives_the_rest_byte_for_byte(made, options, batch_size, world_size, drop_last, workers):
    options |= {"epochs": 2, "drop_last": drop_last, "rank": world_size - 1, "world_size": world_size}
    loader = Loader(made[0], batch_size, workers=0, **options)
    states, batches = [loader.state_dict()], []
    for batch in loader:
        batches.append(batch)
        states.append(loader.state_dict())
    for cut in [*range(0, len(states), len(states) // 8 + 1), len(batches) // 2, len(batches)]:
        with Loader(made[0], batch_size, workers=workers, **options) as resumed:
            resumed.load_state_dict(states[cut])
            assert plain(resumed) == plain(batches[cut:])


@given(
    datasets(),
    OPTIONS,
    st.lists(st.tuples(st.integers(1, 6), st.integers(1, 5), st.integers(0, 6)), max_size=4),
    WORKERS,
)
def test_no_change_of_world_size_loses_or_repeats_a_row(made, options, stages, workers):
    data, seen, state = made[0].with_index(), [], None
    for batch_size, world_size, steps in [*stages, (4, 3, None)]:
        batches, state = on_ranks(data, batch_size, world_size, state, steps, workers=workers, **options)
        seen += [row for rank in batches for row in ids(rank, "index")]
        for batch in batches[-1]:
            check_values(batch)
        if state["epoch"]:
            break
    assert sorted(seen) == list(range(len(data)))
    batches, _ = on_ranks(data, 5, 2, state, workers=0, **options)
    assert sorted(row for rank in batches for row in ids(rank, "index")) == list(range(len(data)))


@given(
    LENGTHS, st.sampled_from([True, Shuffle(2000, lanes=12)]), st.sampled_from([1, 2, 3, 4, 6, 12]), st.integers(0, 5)
)
def test_the_global_batch_is_the_same_on_any_world_size_that_fits(lengths, shuffle, world_size, cut):
    def global_batches(batches):
        return [sorted(ids(step)) for step in zip(*batches, strict=True)]

    data = Blocks([100, *lengths, 50])
    whole, _ = on_ranks(data, 6, 4, shuffle=shuffle, workers=0)
    _, state = on_ranks(data, 6, 4, steps=cut, shuffle=shuffle, workers=0)
    rest, _ = on_ranks(data, 24 // world_size, world_size, state, shuffle=shuffle, workers=0)
    assert global_batches(rest)[:-2] == global_batches(whole)[cut:-2]


@pytest.mark.parametrize("shuffle", [False, True, Shuffle(30_000)])
def test_resuming_reads_at_most_one_window_before_the_first_batch(shuffle):
    make = (lambda: Numbers(20_000)) if shuffle is True else lambda: Blocks([10] * 2000)
    _, state = on_ranks(make(), 10, 1, steps=1234, shuffle=shuffle)
    source = make()
    on_ranks(source, 10, 1, state, steps=1, shuffle=shuffle, workers=0)
    assert source.rows_read <= (7660 if not shuffle else 10 if shuffle is True else 300)


@pytest.mark.parametrize("ranks", [1, 8])
def test_an_epoch_decodes_the_data_and_at_most_a_block_a_lane(ranks):
    source = Blocks([50] * 41)
    loaders = [Loader(source, 7, shuffle=Shuffle(15_000), rank=r, world_size=ranks, workers=0) for r in range(ranks)]
    assert sorted(row for loader in loaders for row in ids(loader)) == list(range(2050))
    decoded = sum(len(np.unique(rows // 50)) for rows in source.reads)
    assert decoded <= 41 + ranks - 1
    assert sum(loader.stats().decoded_bytes for loader in loaders) == decoded * 5000
    assert sum(loader.stats().needed_bytes for loader in loaders) == 205_000


def test_data_that_fits_one_window_is_fully_shuffled_and_decoded_once():
    source = Blocks([50] * 10)
    loader = Loader(source, 32, shuffle=True)
    epochs = [ids(loader) for _ in range(3)]
    assert source.rows_read == 500
    assert epochs[0] == ids(Loader(Numbers(500), 32, shuffle=True)) != epochs[1]
