"""`ByLength` with a list of columns."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker import ByLength, DataError, Loader, Pad, Ragged, StateError
from stoker.collate.fitting import Fitting
from stoker.collate.padding import Padding
from stoker.order.groups import PIECE
from stoker.order.joint_budget import MOST_COLUMNS, codes_in, combined, from_codes
from tests.support import on_ranks

PAIR = ["chosen", "rejected"]


def columns_of(**lengths):
    """Each sequence counts from 1, so 0 is padding and a cut shows which end it kept."""
    columns = {name: Ragged.from_rows([np.arange(1, n + 1) for n in own], np.int32) for name, own in lengths.items()}
    return columns | {"id": np.arange(len(next(iter(lengths.values()))))}


def pairs(chosen, rejected):
    return stoker.from_arrays(columns_of(chosen=chosen, rejected=rejected))


def real(batch, name):
    return [row[row > 0].tolist() for row in batch[name]]


@pytest.mark.parametrize("columns", range(2, MOST_COLUMNS + 1))
def test_combined_lengths_are_rounded_up_and_short_ones_are_exact(columns):
    lengths = (2 ** np.random.default_rng(0).uniform(-1, 32, (columns, 2000))).astype(np.int64)
    numbers = combined(lengths)
    codes, exact = codes_in(numbers, columns), 2 ** (63 // columns - 4)
    assert (numbers >= 0).all()
    assert (from_codes(codes - 1, columns) < lengths).all() and (lengths <= from_codes(codes, columns)).all()
    assert (from_codes(codes, columns) - lengths <= np.where(lengths > exact, 2 * lengths // exact, 0)).all()


@settings(max_examples=40)
@given(
    seed=st.integers(0, 999),
    rows=st.integers(1, 150),
    columns=st.integers(2, MOST_COLUMNS),
    boundaries=st.sampled_from([None, [5, 20]]),
    max_rows=st.none() | st.integers(1, 9),
    pad=st.sampled_from([{}, {"multiple_of": 8}, {"length": 40}, {"length": 16, "truncate": True}]),
    form=st.sampled_from(["columns", "map", "rows"]),
    ranks=st.integers(1, 3),
)
def test_each_row_comes_once_and_the_sum_is_bounded(seed, rows, columns, boundaries, max_rows, pad, form, ranks):
    rng = np.random.default_rng(seed)
    lengths = {f"c{at}": rng.integers(0, rng.integers(2, 41), rows) for at in range(columns)}
    data, most = stoker.from_arrays(columns_of(**lengths)), columns * int(rng.integers(40, 200))
    data = {"columns": data, "map": data.map(dict), "rows": data.map_rows(dict)}[form]
    grouping = ByLength(list(lengths), max_tokens=most, max_rows=max_rows, boundaries=boundaries)
    by_rank, _ = on_ranks(data, grouping, ranks, shuffle=bool(seed % 2), collate_fn=Pad(**pad), workers=0)
    batches = [batch for own in by_rank for batch in own]
    assert sorted(row for batch in batches for row in batch["id"].tolist()) == list(range(rows))
    for batch in batches:
        assert sum(batch[name].size for name in lengths) <= most and len(batch["id"]) <= (max_rows or rows)
        for name, own in lengths.items():
            assert (batch[name] > 0).sum(1).tolist() == own[batch["id"]].clip(0, pad.get("length")).tolist()
            assert len(set(np.searchsorted(boundaries or [], own[batch["id"]], "right"))) <= 1


@pytest.mark.parametrize("longest", [(500, 500), (20, 1000)])
def test_little_is_wasted_and_each_epoch_has_other_batches(longest):
    lengths = np.random.default_rng(0).integers(1, longest, (4000, 2)).T
    loader = Loader(pairs(*lengths), ByLength(PAIR, max_tokens=4096), shuffle=True, workers=0)
    first, second = list(loader), list(loader)
    assert lengths.sum() > 0.92 * sum(batch[name].size for batch in first for name in PAIR)
    assert lengths.sum() > 0.85 * 4096 * len(first) and len(first) == len(second)
    again = set.intersection(*({tuple(batch["id"]) for batch in epoch} for epoch in (first, second)))
    assert len(again) < len(first) / 5


def test_a_row_fits_if_its_sum_does_and_is_else_refused_before_the_first_batch():
    assert len(list(Loader(pairs([10, 0, 9, 1], [0, 10, 1, 1]), ByLength(PAIR, max_tokens=10)))) == 4
    with pytest.raises(DataError, match=r"'chosen', 'rejected' take 11 places together in row 1.*truncate=True"):
        len(Loader(pairs([1, 5], [1, 6]), ByLength(PAIR, max_tokens=10)))
    with pytest.raises(DataError, match="take 12 places"):
        len(Loader(pairs([1, 5], [1, 2]), ByLength(PAIR, max_tokens=10), collate_fn=Pad(multiple_of=4)))
    with pytest.raises(DataError, match="'rejected' has 6 items in row 1"):
        len(Loader(pairs([1, 5], [1, 6]), ByLength(PAIR, max_tokens=10), collate_fn=Pad(length=5)))
    with pytest.raises(ValueError, match="rows of 12, and max_tokens is 10"):
        Loader(pairs([1], [1]), ByLength(PAIR, max_tokens=10), collate_fn=Pad(length=6))


def test_the_budget_is_exact_where_lengths_are_kept_rounded():
    data = stoker.from_arrays(columns_of(**{name: [1, 1001] for name in "abcdef"}))
    assert len(list(Loader(data, ByLength(list("abcdef"), max_tokens=6006)))) == 2
    with pytest.raises(DataError, match="take 6,006 places"):
        list(Loader(data, ByLength(list("abcdef"), max_tokens=6005)))


@pytest.mark.parametrize("rows", [False, True])
@pytest.mark.parametrize("left", [False, True])
def test_truncate_cuts_the_longest_first_and_their_companions(rows, left):
    chosen, rejected = [20, 2, 9, 3, 9], [3, 30, 8, 4, 9]
    data = stoker.from_arrays(columns_of(chosen=chosen, rejected=rejected, labels=chosen))
    grouping, pad = ByLength(PAIR, max_tokens=12, truncate=True), Pad(truncate=left and "left")
    batches = list(Loader(data.map_rows(dict) if rows else data, grouping, collate_fn=pad))
    for name, lengths, kept in (("chosen", chosen, [9, 2, 6, 3, 6]), ("rejected", rejected, [3, 10, 6, 4, 6])):
        wanted = [
            list(range(1, n + 1))[slice(-k, None) if left else slice(k)] for n, k in zip(lengths, kept, strict=True)
        ]
        assert [row for batch in batches for row in real(batch, name)] == wanted
    assert all(real(batch, "labels") == real(batch, "chosen") for batch in batches)


def test_a_stored_even_column_that_is_cut_in_some_rows_has_one_kind_in_all_batches():
    data = stoker.from_arrays(columns_of(chosen=[1, 20, 4]) | {"rejected": np.ones((3, 8), np.float32)})
    batches = list(Loader(data, ByLength(PAIR, max_tokens=10, truncate=True), collate_fn=Pad(mask=True)))
    assert [batch["rejected_mask"].shape[1] for batch in batches] == [8, 5, 6]


def test_each_column_counts_its_own_uneven_axis():
    rng = np.random.default_rng(0)
    rows = [{"mel": np.ones((3, n), np.float32), "text": [1] * m} for n, m in rng.integers(1, 30, (60, 2)).tolist()]
    batches = list(Loader(rows, ByLength(["mel", "text"], max_tokens=40, truncate=True)))
    assert max(batch["mel"][:, 0].size + batch["text"].size for batch in batches) == 40
    assert sum(len(batch["text"]) for batch in batches) == 60


def test_one_scan_serves_all_columns_and_skips_bad_rows():
    calls = []

    def spoil(row):
        calls.append(int(row["id"]))
        return row | {"share": 1 / (int(row["id"]) - 3)}

    data = pairs(range(1, 9), range(8, 0, -1))
    assert len(Loader(data.take(slice(3)).map_rows(spoil), ByLength(PAIR, max_tokens=30))) and calls == [0, 1, 2]
    batches = Loader(data.map_rows(spoil), ByLength(PAIR, max_tokens=30), skip_errors=1)
    assert sorted(row for batch in batches for row in batch["id"]) == [0, 1, 2, 4, 5, 6, 7]


def test_a_length_that_changes_is_named():
    rows = [{"chosen": [1], "rejected": [1, 2]}]
    loader = Loader(rows, ByLength(PAIR, max_tokens=30))
    assert len(loader) == 1
    rows[0]["rejected"].append(3)
    with pytest.raises(DataError, match=r"'rejected' has 3 items.*had 2"):
        list(loader)


def test_a_mix_resumes_on_other_ranks_but_not_with_other_columns():
    parts = [pairs(*np.random.default_rng(seed).integers(1, 30, (2, 50))) for seed in (0, 1)]
    data, grouping = stoker.mix(parts, [3, 1]).with_index("at"), ByLength(PAIR, max_tokens=128)
    before, state = on_ranks(data, grouping, 3, steps=2, shuffle=True)
    after, _ = on_ranks(data, grouping, 2, state, shuffle=True)
    assert sorted(row for own in before + after for batch in own for row in batch["at"]) == list(range(100))
    with pytest.raises(StateError):
        on_ranks(data, ByLength("chosen", max_tokens=128), 1, state, shuffle=True)


@pytest.mark.parametrize("names", [["chosen"], PAIR])
def test_a_batch_in_memory_can_be_planned(names):
    lengths = np.random.default_rng(0).integers(1, 50, (2, 300))
    pool = columns_of(chosen=lengths[0], rejected=lengths[1])
    fitting, pieces = Fitting(ByLength(names, max_tokens=200), Padding()), np.zeros(300, PIECE)
    pieces["length"] = numbers = fitting.lengths_in(pool)
    order = np.argsort(-fitting.rule.classes(numbers), kind="stable")
    for rows in np.split(order, fitting.rule.shape(numbers).bounds[1:-1]):
        assert 0 < len(rows) * lengths[: len(names), rows].max(1).sum() <= 200
    assert fitting.fitted(pool, pieces, str, ()) is pool


def test_bad_lists_of_columns_are_refused():
    assert ByLength(["chosen"], max_rows=1) == ByLength("chosen", max_rows=1)
    for names, problem in (([], "from 1 to 6"), (list("abcdefg"), "from 1 to 6"), (["a", "a"], "twice")):
        with pytest.raises(ValueError, match=problem):
            ByLength(names, max_rows=1)
    with pytest.raises(ValueError, match="'id' is int64"):
        Loader(pairs([1], [1]), ByLength(["chosen", "id"], max_rows=1))
