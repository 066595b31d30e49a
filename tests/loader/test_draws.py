"""`mix` and `resample`."""

import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import Loader, Shuffle
from tests.doubles import Blocks, Documents, Items, Numbers, ids, noisy, plain
from tests.support import decode_ratio, epoch_on_ranks, on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:a shuffle window")

SHUFFLES = st.one_of(
    st.sampled_from([False, True, Shuffle(1, mode="full")]),
    st.builds(Shuffle, st.integers(1, 9000), lanes=st.none() | st.integers(1, 6)),
)
PARTS = st.lists(
    st.tuples(st.integers(1, 90), st.sampled_from([None, 1, 7]), st.integers(1, 9)), min_size=1, max_size=4
)
STAGES = st.lists(st.tuples(st.integers(1, 6), st.integers(1, 5), st.integers(0, 6)), max_size=4)


def mixed(parts, length=None):
    sources = [Documents([1] * count, block, 100 * at) for at, (count, block, _) in enumerate(parts)]
    return stoker.mix(sources, [weight for *_, weight in parts], length=length)


def check_passes(seen, parts, in_order):
    total = sum(weight for *_, weight in parts)
    for at, (count, _, weight) in enumerate(parts):
        own = [row - 100 * at for row in seen if row // 100 == at]
        assert abs(len(own) - len(seen) * weight / total) < 1.5
        times = np.bincount(own, minlength=count) if own else np.zeros(1)
        assert times.max() - times.min() <= 1
        for start in range(0, len(own), count) if in_order else ():
            assert len(set(own[start : start + count])) == len(own[start : start + count])


@given(PARTS, SHUFFLES, st.none() | st.integers(1, 300), st.integers(1, 9), st.sampled_from([0, 2]))
def test_every_beginning_has_exact_shares_and_whole_passes(parts, shuffle, length, batch_size, workers):
    loader = Loader(mixed(parts, length), batch_size, shuffle=shuffle, epochs=3, workers=workers)
    seen, one_lane = ids(loader), getattr(shuffle, "lanes", None) in (None, 1)
    assert len(seen) == 3 * (length or sum(count for count, *_ in parts))
    for stop in range(1, len(seen) + 1, 17) if one_lane else (len(seen) // 3, len(seen)):
        check_passes(seen[:stop], parts, one_lane)


@given(PARTS, SHUFFLES, STAGES, st.booleans())
def test_no_change_of_world_size_loses_or_repeats_a_row_of_a_mix(parts, shuffle, stages, nested):
    data, seen, state = mixed(parts), [], None
    data = stoker.mix([data.map(dict)], [1], length=len(data) // 2 + 1) if nested else data
    for batch_size, world_size, steps in [*stages, (4, 3, None), (5, 2, None)]:
        batches, state = on_ranks(data, batch_size, world_size, state, steps, shuffle=shuffle, workers=0)
        seen += [row for rank in batches for row in ids(rank)]
    assert len(seen) == state["epoch"] * len(data)
    if not nested or (len(seen) >= (whole := len(mixed(parts))) and len(seen) % whole == 0):
        check_passes(seen, parts, in_order=False)


@st.composite
def drawn(draw):
    parts = draw(PARTS)
    base = stoker.Dataset(Documents([2] * 60, draw(st.sampled_from([None, 5])), 500))
    weighted = base.resample(np.arange(60) % 3)
    data = draw(
        st.sampled_from(
            [
                weighted,
                mixed(parts),
                stoker.mix([weighted, mixed(parts)], [1, 2]),
                stoker.concat([weighted, base]),
                stoker.concat([base, mixed(parts)]).take(slice(3, None)),
            ]
        )
    )
    return data.map_rows(noisy, random=True)


@given(drawn(), SHUFFLES, st.integers(5, 20), st.integers(1, 3), st.data())
def test_a_resume_gives_the_rest_byte_for_byte(data, shuffle, batch_size, world_size, cuts):
    options = {"shuffle": shuffle, "epochs": 2, "rank": world_size - 1, "world_size": world_size}
    loader = Loader(data, batch_size, workers=0, **options)
    batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    cut = cuts.draw(st.integers(0, len(states) - 1))
    with Loader(pickle.loads(pickle.dumps(data)), batch_size, workers=3, **options) as resumed:
        resumed.load_state_dict(states[cut])
        assert plain(resumed) == plain(batches[cut + 1 :])
    noise = ids(batches, "noise")
    assert len(set(noise)) >= len(noise) - 1


def test_thirty_million_rows_mix_with_a_thousand_in_exact_shares_across_a_resume():
    small = stoker.Dataset(Numbers(1000)).map(lambda batch: batch | {"id": -1 - batch["id"]})
    data = stoker.mix([Numbers(30_000_000), small], [0.7, 0.3])
    assert len(data) == 30_001_000
    (first,), state = on_ranks(data, 100, 1, steps=17, shuffle=True)
    rest, _ = on_ranks(data, 50, 2, state, steps=83, shuffle=True)
    seen = np.array(ids(first) + [row for step in zip(*rest, strict=True) for row in ids(step)])
    assert ((seen < 0).reshape(-1, 10).sum(axis=1) == 3).all()
    assert len(set(seen[seen >= 0])) == 7000
    passes = -1 - seen[seen < 0].reshape(3, 1000)
    assert (np.sort(passes) == np.arange(1000)).all() and (passes[0] != passes[1]).any()


def test_the_order_of_a_mix_is_pinned():
    parts = [(5, None, 2), (80, None, 1), (70, 7, 1)]
    assert ids(Loader(mixed(parts, 8), 8, shuffle=Shuffle(1500), seed=1)) == [3, 160, 1, 264, 0, 106, 4, 263]
    assert ids(Loader(mixed(parts, 8), 8)) == [0, 100, 1, 200, 2, 101, 3, 201]
    weighted = stoker.Dataset(Numbers(6)).resample([1, 2, 3, 0, 1, 1])
    assert ids(Loader(weighted, 6, shuffle=True, epochs=2)) == [2, 2, 0, 2, 4, 1, 5, 4, 2, 1, 2, 1]


@given(PARTS, st.lists(st.integers(0, 49), max_size=9))
def test_rows_of_a_mix_come_in_the_order_asked(parts, rows):
    data = mixed(parts, 50)
    assert data[rows]["id"].tolist() == data[:]["id"][rows].tolist() == [data[row]["id"] for row in rows]
    assert ids(data.batches(7)) == data[:]["id"].tolist()


def test_a_share_of_less_than_a_row_an_epoch_is_kept_over_epochs():
    data = mixed([(50, None, 99), (50, None, 1)], length=10)
    assert sum(row >= 100 for row in ids(Loader(data, 10, shuffle=True, epochs=30))) == 3


@pytest.mark.parametrize("ranks", [1, 8])
def test_a_mix_and_a_resample_decode_each_block_about_once(ranks):
    big, other = Blocks([50] * 200), Blocks([20] * 300)
    data = stoker.mix([big, other], [10, 6])
    rows, stats = epoch_on_ranks(data, 32, ranks, "id", shuffle=Shuffle(60_000))
    assert Counter(rows.tolist()) == Counter([*range(10_000), *range(6000)]) and decode_ratio(stats) < 1.1
    source = Blocks([50] * 200)
    weighted = stoker.Dataset(source).resample(np.arange(10_000) % 5)
    epoch_on_ranks(weighted, 32, ranks, "id", shuffle=Shuffle(30_000), workers=0)
    assert sum(len(np.unique(rows // 50)) for rows in source.reads) <= 200 + ranks - 1


def test_the_parts_share_the_memory_and_a_small_one_is_decoded_once():
    big, small = Blocks([10] * 500), Blocks([10] * 3)
    loader = Loader(stoker.mix([big, small], [1, 1]), 10, shuffle=Shuffle(20_000), workers=0)
    next(iter(loader))
    assert 120 <= big.rows_read <= 170
    ids(loader), ids(loader)
    assert small.rows_read == 30


def test_objects_with_their_own_rows_mix():
    batch = next(iter(Loader(stoker.mix([[(1, "a")] * 3, [(2, "b")]], [1, 1]), 4)))
    assert batch[0].tolist() == [1, 2, 1, 2] and batch[1] == ["a", "b", "a", "b"]
    with pytest.raises(KeyError) as failure:
        list(Loader(stoker.mix([Items(9), Items(5, bad=[3])], [1, 1]), 4, shuffle=True))
    assert "row 3 of Items" in failure.value.__notes__[0]


@given(st.lists(st.floats(0, 100) | st.just(0), min_size=1, max_size=60), st.integers(1, 200), SHUFFLES)
def test_each_row_is_resampled_its_share_rounded(weights, length, shuffle):
    weights = np.array([*weights, 1])
    data = stoker.Dataset(Documents([1] * len(weights), 4)).resample(weights, length=length)
    batches, _ = on_ranks(data, 7, 2, shuffle=shuffle, workers=0)
    counts = np.bincount(ids(batches[0] + batches[1]), minlength=len(weights))
    assert counts.sum() == length and not counts[weights == 0].any()
    assert (abs(counts - weights / weights.sum() * length) < 1 + 1e-6).all()


def test_rounding_is_fair_and_blind_to_patterns_in_the_data():
    weights = np.tile([1, 1, 2, 4], 25)
    loader = Loader(stoker.Dataset(Numbers(100)).resample(weights, length=25), 25, epochs=400)
    epochs = np.array([batch["id"] for batch in loader])
    assert np.allclose(np.bincount(epochs.ravel()) / 400, weights / 8, atol=0.09)
    assert min(len(set(epoch % 4)) for epoch in epochs) >= 2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda data: data.resample([1, 2]), "2 weights for 4 rows"),
        (lambda data: data.resample([1, 2, -1, 1]), "weight of row 2 is -1"),
        (lambda data: data.resample([1, np.nan, 1, 1]), "weight of row 1 is nan"),
        (lambda data: data.resample([0] * 4), "nothing to draw"),
        (lambda data: data.resample([1] * 4, length=0), "length must be at least 1"),
        (lambda data: stoker.mix([data, data], [1]), "1 weights for 2 datasets"),
        (lambda data: stoker.mix([data, data.take([])], [1, 1]), "dataset 1 has no rows"),
        (lambda data: stoker.mix([data, data.rename({"x": "y"})], [1, 1]), "has the column"),
        (lambda data: stoker.mix([data], [1]).split([0.5, 0.5]), "split must come before"),
        (lambda data: data.resample([1] * 4).where(len, "x"), "where must come before"),
        (lambda data: data.resample([1] * 4).cache("unused"), "cache must come before"),
    ],
)
def test_bad_draws_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build(stoker.from_arrays({"x": np.arange(4)}))


def test_a_state_from_other_weights_is_refused():
    state = Loader(mixed([(9, None, 1), (9, None, 2)]), 2).state_dict()
    with pytest.raises(stoker.StateError, match="other data"):
        Loader(mixed([(9, None, 2), (9, None, 1)]), 2).load_state_dict(state)
