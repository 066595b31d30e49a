"""`ByLength` and `Packed`."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker import ByLength, DataError, Loader, Packed, Pad, Ragged, Shuffle
from tests.doubles import Documents, ids, plain
from tests.support import decode_ratio, epoch_on_ranks, on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:a shuffle window")

SOURCES = st.builds(Documents, st.lists(st.integers(0, 20), max_size=120), st.sampled_from([None, 1, 9]))
SHUFFLES = st.one_of(
    st.sampled_from([False, True, Shuffle(1, mode="full")]),
    st.builds(Shuffle, st.integers(1, 9000), lanes=st.none() | st.integers(1, 6)),
)
BY_LENGTH = st.builds(
    ByLength,
    st.just("tokens"),
    max_tokens=st.integers(20, 90),
    max_rows=st.none() | st.integers(1, 9),
    boundaries=st.sampled_from([None, [4], [3, 10, 50]]),
)
PACKED = st.builds(Packed, st.just("tokens"), st.integers(20, 50), st.integers(1, 4), split=st.booleans())
SPLIT = st.builds(Packed, st.just("tokens"), st.integers(1, 9), st.integers(1, 9), split=st.just(True))
GROUPINGS = BY_LENGTH | PACKED | SPLIT


def tokens_in(batches):
    return [token for batch in batches for token in batch["tokens"][batch["tokens"] > 0].tolist()]


def all_tokens(source):
    return [token for document in range(len(source)) for token in source.tokens(document + source.first)]


def check_batch(batch, grouping, source):
    tokens = batch["tokens"]
    if isinstance(grouping, ByLength):
        assert tokens.size <= grouping.max_tokens and len(tokens) <= (grouping.max_rows or len(tokens))
        assert [row[row > 0].tolist() for row in tokens] == list(map(source.tokens, batch["id"]))
        assert len(set(np.searchsorted(grouping.boundaries or [], (tokens > 0).sum(axis=1), "right"))) <= 1
        return
    assert tokens.shape[1] == grouping.seq_len and len(tokens) <= grouping.rows
    pieces = []
    for row, positions, segments in zip(tokens, batch["position_ids"], batch["segment_ids"], strict=True):
        assert ((segments == 0) == (row == 0)).all() and (np.diff(segments[segments > 0]) >= 0).all()
        for segment in range(1, segments.max() + 1):
            pieces.append(piece := row[segments == segment].tolist())
            assert positions[segments == segment].tolist() == list(range(len(piece)))
            assert piece == list(range(piece[0], piece[0] + len(piece)))
            assert grouping.split or piece == source.tokens(piece[0] // 1000)
    assert [piece[0] // 1000 for piece in pieces] == batch["id"].tolist()


@given(SOURCES, GROUPINGS, SHUFFLES, st.integers(1, 5), st.sampled_from([0, 2]))
def test_each_token_comes_once_in_equal_steps_in_every_epoch(source, grouping, shuffle, world_size, workers):
    batches, _ = on_ranks(source, grouping, world_size, shuffle=shuffle, workers=workers, epochs=2)
    for epoch in (slice(len(batches[0]) // 2), slice(len(batches[0]) // 2, None)):
        given_out = [batch for rank in batches for batch in rank[epoch]]
        assert sorted(tokens_in(given_out)) == all_tokens(source)
        assert isinstance(grouping, Packed) or sorted(ids(given_out)) == list(range(len(source)))
        for batch in given_out:
            check_batch(batch, grouping, source)


@given(SOURCES, GROUPINGS, SHUFFLES, st.lists(st.tuples(st.integers(1, 5), st.integers(0, 5)), max_size=4))
def test_no_change_of_world_size_loses_or_repeats_a_token(source, grouping, shuffle, stages):
    seen, state = [], None
    for world_size, steps in [*stages, (3, None), (2, None)]:
        batches, state = on_ranks(source, grouping, world_size, state, steps, shuffle=shuffle, workers=0)
        seen += [token for rank in batches for token in tokens_in(rank)]
    assert sorted(seen) == sorted(all_tokens(source) * state["epoch"])


@given(SOURCES, GROUPINGS, SHUFFLES, st.integers(1, 4), st.booleans(), st.sampled_from(["", "mix", "resample"]))
def test_a_resume_gives_the_rest_byte_for_byte(source, grouping, shuffle, world_size, drop_last, draw):
    data = stoker.Dataset(source)
    if draw and len(source):
        other = Documents([3, 19, 7] * 9, 4, 500)
        data = stoker.mix([data, other], [2, 1]) if draw == "mix" else data.resample(np.arange(len(source)) + 1)
    options = {"shuffle": shuffle, "epochs": 2, "drop_last": drop_last, "rank": 0, "world_size": world_size}
    loader = Loader(data, grouping, workers=0, **options)
    states, batches = [loader.state_dict()], []
    for batch in loader:
        batches.append(batch)
        states.append(loader.state_dict())
    for cut in {len(states) // 3, *range(max(len(batches) // 2 - 2, 0), len(batches) // 2 + 1)}:
        with Loader(data, grouping, workers=2, **options) as resumed:
            resumed.load_state_dict(states[cut])
            assert plain(resumed) == plain(batches[cut:])


@given(GROUPINGS, SHUFFLES, st.integers(1, 3), st.sampled_from(["mix", "resample", "both", "zip"]))
def test_draws_keep_their_rows_and_are_measured_once(grouping, shuffle, world_size, draw):
    first, second, calls = Documents([5, 20, 1, 9] * 10, 3), Documents([2, 13] * 4, None, 500), []
    weighted = stoker.Dataset(first).resample(np.arange(40) % 4)
    data = {
        "mix": stoker.mix([first, second], [3, 1]),
        "resample": weighted,
        "both": stoker.mix([weighted, second], [1, 1]),
        "zip": stoker.zip([weighted.select("id"), weighted.select("tokens")]),
    }[draw].map(lambda batch: calls.append(len(batch["id"])) or batch)
    by_rows, _ = on_ranks(data, 5, world_size, shuffle=shuffle, workers=0, epochs=2)
    seen = []
    for rank in range(world_size):
        loader = Loader(data, grouping, shuffle=shuffle, workers=0, rank=rank, world_size=world_size)
        for _ in range(2):
            count, batches = len(loader), list(loader)
            assert count == len(batches)
            seen += tokens_in(batches)
    assert len(seen) and (draw == "both" or Counter(seen) == Counter(tokens_in(b for r in by_rows for b in r)))
    loader = Loader(data, grouping, shuffle=shuffle, workers=0)
    len(loader), calls.clear(), loader.set_epoch(5), len(loader)
    assert bool(calls) == (draw == "zip")


def log_normal(count, seed=0):
    lengths = np.clip(np.random.default_rng(seed).lognormal(4.5, 0.8, count), 4, 1024).astype(np.int64)
    return stoker.from_arrays({"tokens": Ragged(np.ones(lengths.sum(), np.int32), np.append(0, lengths.cumsum()))})


@pytest.mark.parametrize("seed", range(20))
def test_heavy_tailed_lengths_on_three_ranks(seed):
    batches, _ = on_ranks(
        log_normal(700, seed).with_index(), ByLength("tokens", max_tokens=2048), 3, shuffle=True, seed=seed
    )
    every = [batch for rank in batches for batch in rank]
    assert all(0 < batch["tokens"].size <= 2048 for batch in every)
    assert sorted(ids(every, "index")) == list(range(700))


def test_little_is_padding_and_epochs_differ():
    data = log_normal(30_000).with_index()
    for grouping, most in ((ByLength("tokens", max_tokens=8192), 0.02), (Packed("tokens", 1024, 8), 0.003)):
        loader = Loader(data, grouping, shuffle=True)
        first, second = ({frozenset(batch["index"].tolist()) for batch in loader} for _ in range(2))
        assert loader.stats().padding < most and len(first & second) < len(first) / 10


@pytest.mark.parametrize("grouping", [ByLength("tokens", max_tokens=200), Packed("tokens", 64, 2)])
def test_eight_ranks_decode_sorted_blocks_about_once(grouping):
    source = Documents(np.sort(np.random.default_rng(0).integers(1, 40, 6000)), 20)
    rows, stats = epoch_on_ranks(source, grouping, 8, "id", shuffle=Shuffle(40_000), workers=0)
    assert sorted(rows) == list(range(6000)) and decode_ratio(stats) < 1.1


@given(st.integers(0, 999), st.integers(300, 900), st.sampled_from(["max_rows", "max_tokens", "packed"]))
@settings(max_examples=15)
def test_rows_of_unique_length_are_regrouped_within_their_budget(seed, count, kind):
    lengths = np.random.default_rng(seed).choice(np.arange(200, 2000), count, replace=False)
    data = stoker.from_arrays({"wave": [np.ones(length, np.int8) for length in lengths]}).with_index()
    grouping = {
        "max_rows": ByLength("wave", max_rows=16),
        "max_tokens": ByLength("wave", max_tokens=20_000),
        "packed": Packed("wave", 5000, 1),
    }[kind]
    loader, epochs = Loader(data, grouping, shuffle=True, seed=seed, workers=0), []
    for _ in range(2):
        steps, batches = len(loader), list(loader)
        assert len(batches) == steps == len(loader) and sorted(ids(batches, "index")) == list(range(count))
        assert sum(int(batch["wave"].sum()) for batch in batches) == lengths.sum()
        assert all(
            len(batch["wave"]) <= 16 if kind == "max_rows" else batch["wave"].size <= 20_000 for batch in batches
        )
        epochs.append({frozenset(batch["index"].tolist()) for batch in batches})
    assert len(epochs[0] & epochs[1]) < len(epochs[0]) / 2 and loader.stats().padding < 0.1


def test_the_orders_of_version_1_are_pinned():
    def in_version_1(loader):
        loader.load_state_dict(loader.state_dict() | {"version": 1})
        return loader

    source = Documents([3, 1, 4, 1, 5, 2, 6, 5, 3, 5], 2)
    orders = [
        [batch["id"].tolist() for batch in in_version_1(Loader(source, grouping, shuffle=shuffle, seed=1))]
        for shuffle in (True, Shuffle(600))
        for grouping in (ByLength("tokens", max_tokens=10), Packed("tokens", 8, 1), Packed("tokens", 12, 1, split=True))
    ]
    assert orders == [
        [[1, 3], [6], [0, 5, 8], [2, 4], [7, 9]],
        [[2], [5, 6], [0, 4], [7, 8], [1, 3, 9]],
        [[0, 6, 5, 4], [9, 1, 7, 0], [4, 8, 2, 3]],
        [[0, 5, 8], [4, 9], [1], [3], [2, 7], [6]],
        [[4, 8], [0, 9], [1, 5], [2], [7], [3, 6]],
        [[0, 4, 1], [8, 9, 5, 0], [6, 7, 2], [2, 3]],
    ]


def test_three_documents_in_one_row():
    data = stoker.from_arrays({"ids": [[1, 2, 3], [4], [5, 6, 7, 8]], "labels": [[-100, 2, 3], [4], [5, 6, 7, 8]]})
    (batch,) = Loader(data, Packed("ids", 8, 1, cu_seqlens=True))
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 0, 1, 2, 3]]
    assert batch["segment_ids"].tolist() == [[1, 1, 1, 2, 3, 3, 3, 3]]
    assert batch["cu_seqlens"].tolist() == [0, 3, 4, 8] and batch["cu_seqlens"].dtype == np.int32
    assert batch["max_seqlen"] == 4
    (batch,) = Loader(data, Packed("ids", 10, 2, cu_seqlens=True), collate_fn=Pad(9, fill_batch=True))
    assert batch["ids"].tolist() == [[1, 2, 3, 4, 5, 6, 7, 8, 9, 9], [9] * 10]
    assert batch["labels"][0].tolist() == [-100, 2, 3, 4, 5, 6, 7, 8, -100, -100]
    assert batch["cu_seqlens"].tolist() == [0, 3, 4, 8, 10, 20] and batch["valid"].tolist() == [True, False]
    (batch,) = Loader(data, Packed("ids", 9, 1, hugging_face=True))
    assert batch["labels"].tolist() == [[-100, 2, 3, -100, -100, 6, 7, 8, -100]]


def test_a_hugging_face_model_has_the_same_loss_packed_and_unpacked():
    from transformers import LlamaConfig, LlamaForCausalLM

    def tokenize(batch):
        tokens = [list(text.encode()) for text in batch["text"]]
        labels = [[-100] * row.index(32) + row[row.index(32) :] for row in tokens]
        return {"input_ids": tokens, "attention_mask": [[1] * len(row) for row in tokens], "labels": labels}

    data = stoker.from_arrays({"text": ["a cat", "the dog ran", " b", "it is", "on and on and on"]}).map(tokenize)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=128, initializer_range=0.5, **sizes))

    def total_loss(loader):
        return sum(model(**batch).loss.item() * (batch["labels"][:, 1:] >= 0).sum().item() for batch in loader)

    packed = Loader(data, Packed("input_ids", 24, 2, hugging_face=True, cu_seqlens=True), output="torch")
    assert total_loss(packed) == pytest.approx(total_loss(Loader(data, 1, output="torch")), rel=1e-5)


def test_the_budget_counts_the_padded_length():
    for pad in (Pad(multiple_of=16), Pad(length=20)):
        sizes = [
            b["tokens"].size for b in Loader(Documents(range(21)), ByLength("tokens", max_tokens=70), collate_fn=pad)
        ]
        assert max(sizes) in (60, 64)


@pytest.mark.parametrize("rows", [False, True])
def test_a_long_document_is_refused_or_cut_with_its_labels(rows):
    columns = {"ids": [[1, 2], [3, 4, 5, 6, 7]], "labels": [[1, 2], [3, 4, 5, 6, 7]]}
    data = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)] if rows else columns
    for grouping in (ByLength("ids", max_tokens=4), Packed("ids", 4, 1)):
        with pytest.raises(DataError, match=r"5 items in row 1 .* room for 4 .*truncate=True"):
            len(Loader(data, grouping))
    for grouping in (ByLength("ids", max_tokens=4, truncate=True), Packed("ids", 4, 1, truncate=True)):
        batch = list(Loader(data, grouping))[1]
        assert batch["ids"].tolist() == batch["labels"].tolist() == [[3, 4, 5, 6]]


def test_a_collate_fn_gets_the_users_rows_or_packed_rows():
    rows = [(torch.arange(length), length) for length in (5, 1, 2, 5)]
    batches = list(Loader(rows, ByLength("column_0", max_tokens=8, truncate=True), collate_fn=list))
    assert [[label for _, label in batch] for batch in batches] == [[5], [1, 2], [5]]
    assert all(torch.is_tensor(row[0]) for batch in batches for row in batch)
    (batch,) = Loader(rows, Packed("column_0", 7, 2), collate_fn=list)
    assert [row["column_0"].tolist() for row in batch] == [[0, 1, 2, 3, 4, 0, 0], [0, 1, 0, 1, 2, 3, 4]]


def test_what_is_not_by_token_is_never_taken_for_a_sequence():
    data = stoker.from_arrays({"ids": [[5] * 6, [9] * 3], "labels": [1, 0], "embedding": np.ones((2, 6))})
    for grouping in (ByLength("ids", max_tokens=4, truncate=True), Packed("ids", 6, 1)):
        assert [batch["embedding"].shape for batch in Loader(data, grouping)] == [(1, 6)] * 2
    with pytest.raises(DataError, match="a label for each token"):
        list(Loader(data, Packed("ids", 6, 1, hugging_face=True)))


def test_a_failure_that_another_rank_might_not_meet_stops_the_scan():
    def flaky(row):
        if row["id"] == 7:
            raise ConnectionError
        return row

    with pytest.raises(ConnectionError):
        len(Loader(stoker.Dataset(Documents([3] * 9)).map_rows(flaky), Packed("tokens", 8, 1), skip_errors=5))


def test_a_length_that_changes_is_an_error():
    data = stoker.Dataset(Documents([9] * 20)).map_rows(
        lambda row, generator: {"tokens": row["tokens"][: generator.integers(1, 9)]}, random=True
    )
    for grouping in (ByLength("tokens", max_rows=4), Packed("tokens", 16, 2)):
        with pytest.raises(DataError, match="when the batches were planned"):
            list(Loader(data, grouping, epochs=2))


def test_bad_rows_are_skipped_alone():
    def spoil(row):
        assert row["id"] not in (3, 17)
        return row

    data = stoker.Dataset(Documents([4, 7, 2] * 10)).map_rows(spoil)
    for grouping in (ByLength("tokens", max_tokens=16), Packed("tokens", 16, 2)):
        batches, _ = on_ranks(data, grouping, 2, shuffle=True, skip_errors=2)
        assert sorted(ids(batches[0] + batches[1])) == sorted({*range(30)} - {3, 17})
        with pytest.raises(AssertionError):
            len(Loader(data, grouping))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda data: ByLength("ids"), "max_tokens=, max_rows= or both"),
        (lambda data: ByLength("ids", max_tokens=0), "at least 1"),
        (lambda data: ByLength("ids", max_rows=2, boundaries=[4, 4]), "that rise"),
        (lambda data: Packed("ids", 0, 1), "seq_len must be at least 1"),
        (lambda data: Packed("ids", 4, 0), "rows must be at least 1"),
        (lambda data: Loader(data, Packed("id", 4, 1)), "did you mean 'ids'"),
        (lambda data: Loader(data, ByLength(["ids", "y"], max_rows=2)), "needs sequences"),
        (lambda data: Loader(data, Packed("ids", 4, 1), collate_fn=Pad(length=8)), "pads to seq_len"),
        (lambda data: list(Loader(data, Packed("ids", 4, 1))), "'other' has 2 items in row 0 .* with select"),
    ],
)
def test_bad_groupings_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build(stoker.from_arrays({"ids": [[1], [2, 3]], "other": [[1, 2], [3]], "y": [0, 1]}))


def test_a_state_from_another_batching_is_refused_but_packed_rows_may_change():
    source = Documents([3, 5, 7] * 9)
    for before, after in ((4, Packed("tokens", 8, 2)), (Packed("tokens", 8, 2), Packed("tokens", 9, 2))):
        for saved, loading in ((before, after), (after, before)):
            with pytest.raises(stoker.StateError, match="has the batching"):
                Loader(source, loading).load_state_dict(Loader(source, saved).state_dict())
    (first,), state = on_ranks(source, Packed("tokens", 8, 4), 1, steps=2, shuffle=True)
    rest, _ = on_ranks(source, Packed("tokens", 8, 1), 4, state, shuffle=True)
    assert sorted(tokens_in(first) + [token for rank in rest for token in tokens_in(rank)]) == all_tokens(source)
