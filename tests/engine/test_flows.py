"""Filtering, mixing and packing on the fly."""

import json
import logging
import pickle
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker import ByLength, DataError, Loader, Packed, Processes, Shuffle, StateError
from stoker.engine.flows import grouping, parts
from tests.doubles import Blocks, Documents, Numbers, ids, plain

pytestmark = pytest.mark.filterwarnings("ignore:a shuffle window")

BATCHINGS = [7, ByLength("tokens", max_tokens=60), Packed("tokens", 32, 2), Packed("tokens", 10, 3, split=True)]
SHUFFLES = [False, True, Shuffle(6000)]
FILTERS = {
    "everything": lambda rows: rows >= 0,
    "nothing": lambda rows: rows < 0,
    "two in three": lambda rows: rows % 3 > 0,
    "one rank's rows": lambda rows: rows % 1000 < 40,
}


@pytest.fixture(scope="module", autouse=True)
def small_look_ahead():
    """Data of a test's size then takes many chunks and pools."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_FEWEST_ROWS", "_MOST_ROWS", "_STREAM_ROWS"):
            patch.setattr(parts, name, 16)
        patch.setattr(grouping, "_MOST_PACKED_ROWS", 9)
        patch.setattr(grouping._ByLength, "target", 5)
        yield


def documents(count=200, first=0, longest=30):
    return stoker.Dataset(Documents([1 + row * row % longest for row in range(count)], 10, first))


def kept(data, keep):
    return data.filter(lambda batch: keep(batch["id"]))


def tokens_of(batches):
    return [token for batch in batches for token in batch["tokens"][batch["tokens"] > 0].tolist()]


def run(data, batching, world_size=1, states=None, steps=None, **options):
    """Each rank's batches and its state after them. No rank waits for another."""
    batches, after = [], []
    for rank in range(world_size):
        with Loader(data, batching, rank=rank, world_size=world_size, **{"workers": 0} | options) as loader:
            if states is not None:
                loader.load_state_dict(json.loads(json.dumps(states)))
            batches.append(list(islice(loader.together(bool), steps)))
            after.append(loader.state_dict())
    return batches, after


@given(st.sampled_from(BATCHINGS), st.sampled_from(SHUFFLES), st.sampled_from(sorted(FILTERS)), st.data())
def test_every_token_comes_once_through_any_changes_of_world_size(batching, shuffle, keep, data):
    flow, states, seen = kept(documents(), FILTERS[keep]), None, []
    for steps in (data.draw(st.integers(0, 12)), data.draw(st.integers(0, 5)), None):
        if states and any(state["epoch"] for state in states):
            break
        batches, states = run(flow, batching, data.draw(st.integers(1, 4)), states, steps, shuffle=shuffle)
        seen += [token for own in batches for token in tokens_of(own)]
    else:
        want = documents().where(lambda batch: FILTERS[keep](batch["id"]), "id")[:]["tokens"].values.tolist()
        assert sorted(seen) == want and all(state["epoch"] == 1 for state in states)
    assert len(seen) == len(set(seen))


@pytest.mark.parametrize("batching", BATCHINGS[:3])
def test_the_rest_of_a_few_begun_chunks_is_shared_evenly_among_more_ranks(monkeypatch, batching):
    monkeypatch.setattr(parts, "_MOST_ROWS", 1024)
    flow, states, seen = kept(documents(600), FILTERS["two in three"]), None, []
    for world_size, steps in ((2, 3), (7, 2), (3, 1), (5, None)):
        batches, states = run(flow, batching, world_size, states, steps, shuffle=True)
        seen += [token for own in batches for token in tokens_of(own)]
    shares = [len(tokens_of(own)) for own in batches]
    assert min(shares) > 0.7 * max(shares)
    assert sorted(seen) == documents(600).where(lambda batch: batch["id"] % 3 > 0, "id")[:]["tokens"].values.tolist()


def a_mix(weights, by=None, streams=False):
    sources = {"a": documents(300), "b": documents(200, 1000, 9), "c": documents(5, 2000), "d": documents(250, 3000)}
    if streams:
        rows = [{"id": row["id"], "tokens": row["tokens"].tolist()} for row in sources["b"]]
        sources["b"] = stoker.from_iterable(lambda: rows, buffer=40, sharded=False)
    return stoker.mix({name: kept(sources[name], lambda rows: rows % 7 > 0) for name in weights}, weights, by=by)


@given(
    st.sampled_from(BATCHINGS), st.sampled_from(SHUFFLES), st.integers(0, 70), st.sampled_from([None, 2]), st.booleans()
)
@settings(max_examples=60)
def test_a_resume_gives_the_rest_byte_for_byte(batching, shuffle, steps, epochs, streams):
    data = a_mix({"a": 3, "b": 2, "c": 0.1}, "tokens", streams).flat_map(lambda batch: dict(batch))
    options = {"shuffle": shuffle, "epochs": epochs, "world_size": 2}
    whole, _ = run(data, batching, steps=steps + 25, **options)
    _, states = run(data, batching, steps=steps, **options)
    if all(len(own) > steps for own in whole):
        rest, _ = run(data, batching, states=states, steps=25, workers=3, **options)
        assert [plain(own) for own in rest] == [plain(own[steps:]) for own in whole]


@given(st.sampled_from(BATCHINGS), st.sampled_from(SHUFFLES), st.lists(st.integers(1, 3), min_size=3, max_size=3))
@settings(max_examples=40)
def test_a_mix_can_change_and_no_row_comes_again_early_or_is_lost(batching, shuffle, sizes):
    states, seen, options = None, Counter(), {"shuffle": shuffle, "epochs": None}
    for weights, world_size in zip(({"a": 1, "b": 1}, {"b": 1, "d": 3}, {"a": 3, "b": 1, "d": 2}), sizes, strict=True):
        batches, states = run(a_mix(weights), batching, world_size, states, 6 // world_size, **options)
        seen.update(token for own in batches for token in tokens_of(own))
    assert set(seen.values()) == {1}
    # What is left of each part's first pass then comes, before or among the rows of its second.
    for name, first, count in (("a", 0, 300), ("b", 1000, 200), ("d", 3000, 250)):
        part = a_mix({name: 1})
        (rest,), _ = run(part, batching, states=states, shuffle=shuffle)
        before = [token for token in seen if first <= token // 1000 < first + count]
        assert sorted(before + tokens_of(rest)) == sorted(token for row in part for token in row["tokens"].tolist())


def test_the_change_is_logged_and_other_data_or_unnamed_weights_are_refused(caplog):
    _, (state,) = run(a_mix({"a": 1, "b": 1}), 7, steps=3)
    with caplog.at_level(logging.WARNING, "stoker"):
        Loader(a_mix({"a": 1, "d": 3}), 7).load_state_dict(state)
    assert "changed from a 50.0%, b 50.0% to a 25.0%, d 75.0%" in caplog.text
    with pytest.raises(StateError, match="part 'a' of the mix was 300 rows and is 20 rows.*new name"):
        Loader(stoker.mix({"a": documents(20).stream()}, {"a": 1}), 7).load_state_dict(state)
    both = [documents().stream(), documents(9)]
    with pytest.raises(StateError):
        Loader(stoker.mix(both, [1, 2]), 7).load_state_dict(Loader(stoker.mix(both, [1, 1]), 7).state_dict())


@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize("by", [None, "tokens"])
def test_shares_count_rows_or_items(batching, by):
    (batches,), _ = run(a_mix({"a": 6, "b": 3, "c": 1}, by), batching, steps=400, shuffle=True, epochs=None)
    tokens = np.array(tokens_of(batches))
    shares = np.bincount((tokens if by else tokens[tokens % 1000 == 1]) // 1_000_000)
    assert np.abs(shares / shares.sum() - [0.6, 0.3, 0.1]).max() < 0.01


def test_an_epoch_of_a_mix_ends_once_every_part_has_been_through():
    loader = Loader(stoker.mix([documents(90).stream(), documents(5, 1000)], [1, 1]), 8, shuffle=True)
    for epoch in (1, 2):
        rows = Counter(ids(loader))
        assert [rows[row] for row in range(90)] == [1] * 90 and rows[1000] >= 17 and loader.epoch == epoch


@pytest.mark.parametrize("shuffle", SHUFFLES)
def test_a_stream_of_a_dataset_has_its_order_and_draws(shuffle):
    data = documents().map_rows(lambda row, generator: row | {"noise": generator.random()}, random=True)
    options = {"shuffle": shuffle, "epochs": 2, "seed": 3}
    assert plain(Loader(data.stream(), 7, **options)) == plain(Loader(data, 7, **options))
    assert plain(Loader(data.stream(), 7, drop_last=True, **options)) == plain(
        Loader(data, 7, drop_last=True, **options)
    )


def test_each_rank_reads_and_transforms_only_its_share_and_each_document_once():
    source, calls = Blocks([50] * 40), []

    def tokenize(batch):
        calls.extend(batch["id"].tolist())
        return {"tokens": [[1] * 100] * len(batch["id"])}

    run(stoker.Dataset(source).map(tokenize).stream(), Packed("tokens", 8, 4, split=True), 4, shuffle=Shuffle(20_000))
    # A few rows are also run once to see what the columns are like.
    assert set(calls) == set(range(2000)) and len(calls) < 2100 and source.rows_read < 2100


def test_a_resume_makes_only_the_look_ahead_again():
    calls = []
    data = stoker.Dataset(Numbers(10**9)).filter(lambda batch: calls.append(1) or batch["id"] % 2 == 0)
    _, states = run(data, 10, steps=500, shuffle=True)
    calls.clear()
    run(data, 10, states=states, steps=1, shuffle=True)
    assert len(calls) <= 4 and len(json.dumps(states)) < 1000


@pytest.mark.parametrize("workers", [None, 3, Processes(2)])
def test_batches_do_not_depend_on_workers(workers):
    data = a_mix({"a": 2, "b": 1}, "tokens", streams=True).map(dict)
    options = {"shuffle": Shuffle(6000), "epochs": None, "steps": 40}
    assert plain(run(data, BATCHINGS[2], workers=workers, **options)[0][0]) == plain(
        run(data, BATCHINGS[2], **options)[0][0]
    )


def test_a_flat_map_may_split_drop_and_rename_and_its_pieces_are_parted():
    def sentences(batch):
        return {"id": np.repeat(batch["id"], batch["id"] % 9)}

    data = documents().flat_map(sentences).cast({"id": "int32"}).filter(lambda batch: batch["id"] != 10)
    want = [row for row in range(200) for _ in range(row % 9) if row != 10]
    assert [row["id"] for row in data] == want and data.schema["id"].dtype == np.int32
    shuffled = ids(Loader(data, 16, shuffle=True))
    assert sorted(shuffled) == want and (np.diff(shuffled) == 0).mean() < 0.2


def test_a_plain_stream_can_be_packed():
    rows = [{"tokens": list(range(1, 2 + row % 9))} for row in range(100)]
    batches = list(Loader(stoker.from_iterable(lambda: rows), Packed("tokens", 16, 2), output="torch"))
    assert sum(int(batch["tokens"].count_nonzero()) for batch in batches) == sum(len(row["tokens"]) for row in rows)


def test_a_mix_that_has_a_length_and_names_can_change_on_the_fly_too():
    def data(weights):
        return stoker.mix({"a": documents(), "b": documents(200, 1000)}, weights).filter(lambda b: b["id"] % 2 == 0)

    (before,), states = run(data({"a": 1, "b": 1}), 10, steps=5, shuffle=True)
    (after,), _ = run(data({"a": 4, "b": 1}), 10, states=states, steps=5, shuffle=True)
    assert len(set(ids(before + after))) == 100 and sum(row < 1000 for row in ids(after)) > 33


def test_a_finite_loop_on_several_ranks_needs_together():
    loader = Loader(documents().stream(), 7, rank=0, world_size=2)
    with pytest.raises(ValueError, match="epochs=None.*together"):
        next(iter(loader))
    votes = iter([True, True, False])
    assert len(list(loader.together(lambda mine: next(votes)))) == 2
    with pytest.raises(TypeError, match="cache"):
        len(loader)


def test_an_incomplete_list_or_another_ranks_state_is_refused():
    data = documents().stream()
    _, states = run(data, 7, 3, steps=2)
    loader = Loader(data, 7, rank=0, world_size=2)
    for given_, message in (
        ([], "no rank"),
        (states[:2], "each rank"),
        ([*states, states[0]], "once"),
        (states[0], "list of all"),
    ):
        with pytest.raises(StateError, match=message):
            loader.load_state_dict(given_)
    with pytest.raises(StateError, match="damaged"):
        loader.load_state_dict(states[0] | {"flow": {"rank 0 of 3": "[0]"}})
    with pytest.raises(StateError, match="on the fly"):
        loader.load_state_dict(Loader(documents(), 7).state_dict())
    with pytest.raises(StateError, match="stream cannot be shared out"):
        run(a_mix({"b": 1}, streams=True), 7, 2, run(a_mix({"b": 1}, streams=True), 7, 3, steps=1)[1])


@pytest.mark.parametrize("steps", [1, 2])
def test_a_function_that_gives_other_rows_after_a_resume_is_noticed(steps):
    _, states = run(documents().stream(), 7, steps=steps)
    with pytest.raises(StateError, match="when the state was saved.*functions must"):
        run(kept(documents(), lambda rows: rows % 2 == 0), 7, states=states)


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize(
    "data",
    [
        kept(documents(), FILTERS["nothing"]),
        documents().take([]).stream(),
        stoker.from_iterable(list, sharded=False).stream(),
    ],
)
def test_an_endless_loader_that_gets_nothing_raises(data, world_size):
    with pytest.raises(DataError, match="wait for ever"):
        run(data, 7, world_size, epochs=None, workers=None)
    assert list(Loader(data, 7)) == []


@pytest.mark.parametrize("batching", [ByLength("tokens", max_tokens=200), Packed("tokens", 64, 2)])
def test_a_small_part_is_all_but_finished_before_its_next_pass_begins(batching, monkeypatch):
    monkeypatch.setattr(grouping, "_MOST_PACKED_ROWS", 256)
    monkeypatch.setattr(grouping._ByLength, "target", 64)
    data = stoker.mix([documents(300).stream(), documents(200, 1000)], [1, 1])
    rows = ids(run(data, batching, steps=120, shuffle=True, epochs=None)[0][0])
    for own, count in (([row for row in rows if row < 1000], 300), ([row for row in rows if row >= 1000], 200)):
        assert len(set(own[: count - 20])) == count - 20


def test_draws_follow_a_parts_name_and_not_the_other_parts():
    noisy = documents().map_rows(lambda row, generator: {"id": row["id"], "noise": generator.random()}, random=True)

    def noise(*names):
        parts = {name: noisy.stream().map(lambda b, name=name: b | {"part": [name] * len(b["id"])}) for name in names}
        return {(row["part"], row["id"]): row["noise"] for row in stoker.mix(parts, dict.fromkeys(names, 1))}

    alone, both = noise("b"), noise("a", "b")
    assert alone.items() <= both.items() and both["a", 0] != both["b", 0]


def test_a_state_moves_between_an_endless_loader_and_a_finite_one():
    (before,), states = run(documents().stream(), BATCHINGS[2], steps=30, shuffle=True, epochs=None)
    (after,), _ = run(documents().stream(), BATCHINGS[2], states=states, shuffle=True)
    assert sorted(ids(before + after)) == list(range(200))


def test_ranks_can_tell_that_they_have_other_parts_or_weights():
    mixes = (a_mix(weights) for weights in ({"a": 1, "b": 1}, {"a": 1, "b": 2}, {"a": 1, "d": 1}))
    assert len({Loader(data, 7).state_dict()["parts"] for data in mixes}) == 3


def test_more_ranks_than_rows_all_get_batches():
    batches, _ = run(documents(2).stream(), 3, 5, steps=2, epochs=None, shuffle=True)
    assert all(len(ids(own)) == 6 for own in batches)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda data: data.filter(lambda batch: [True]),
            r"filter\(.*lambda.*\) returned \(1,\) bool for a batch of 16",
        ),
        (lambda data: data.filter(lambda batch: batch["id"]), "one boolean a row"),
        (lambda data: data.flat_map(lambda b: {"a": [1], "b": [1, 2]}), r"flat_map\(.*'a' has 1, 'b' has 2.*row 0 of"),
    ],
)
def test_a_function_that_returns_the_wrong_thing_is_named(make, message):
    with pytest.raises(DataError, match=message):
        list(Loader(make(documents()), 7))


def test_errors_name_the_file_and_its_row(tmp_path):
    pq.write_table(pa.table({"tokens": [[1] * (99 if row == 41 else 3) for row in range(60)]}), tmp_path / "a.parquet")
    data = stoker.open(tmp_path / "a.parquet").filter(lambda batch: batch["tokens"].lengths > 0)
    with pytest.raises(DataError, match="has 99 items in row 41 of .*a.parquet"):
        list(Loader(data, Packed("tokens", 10, 2), shuffle=True))


def test_bad_rows_can_be_skipped_up_to_a_limit():
    data = stoker.Dataset(Numbers(100, bad=[3, 50])).stream()
    with Loader(data, 7, skip_errors=2) as loader:
        assert ids(loader) == [row for row in range(100) if row not in (3, 50)]
        assert (loader.stats().skipped_rows, loader.stats().rows) == (2, 98)
    with pytest.raises(OSError, match="damaged"):
        list(Loader(data, 7, skip_errors=1))


def test_what_needs_a_length_says_so():
    data = kept(documents(), FILTERS["everything"])
    for use in (len, lambda data: data[0], lambda data: data.split([1.0]), lambda data: stoker.concat([data])):
        with pytest.raises(TypeError, match="after filter.*cache"):
            use(data)


def test_a_loader_peeks_is_copied_and_leaves_no_thread(our_threads):
    with Loader(a_mix({"a": 1, "b": 2}), BATCHINGS[2], shuffle=True, epochs=None) as loader:
        first, batches = loader.peek(), iter(loader)
        assert plain([first]) == plain([next(batches)])
        with Loader(documents().stream(), 7, shuffle=True) as other:
            list(islice(other, 3))
            copy = pickle.loads(pickle.dumps(other))
            assert copy.state_dict() == other.state_dict()
    assert not our_threads()
