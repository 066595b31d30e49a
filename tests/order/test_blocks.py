from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.order.blocks import Blocks, side_by_side
from stoker.order.schedule import Drawing, Order, Schedule
from stoker.order.spans import Spans
from stoker.order.state import Position
from stoker.order.windows import window_edges


def chunks(count, rows, row_bytes, streams=False):
    edges = np.append(np.arange(0, count, rows), count)
    return Blocks(edges, np.diff(edges) * row_bytes, np.diff(edges) * row_bytes, streams=streams)


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 9)), max_size=12), st.integers(0, 70), st.integers(0, 70))
def test_spans_act_as_lists_of_rows(pairs, low, high):
    starts, lengths = np.array(pairs, np.int64).reshape(-1, 2).T
    spans, rows = Spans(starts, starts + lengths), [row for at, n in pairs for row in range(at, at + n)]
    merged, distinct = spans.merged(), sorted(set(rows))
    first, last = sorted((min(low, len(rows)), min(high, len(rows))))
    assert spans.rows().tolist() == rows
    assert spans.cut(first, last).rows().tolist() == rows[first:last]
    assert spans.within(low, high).rows().tolist() == [row for row in rows if low <= row < high]
    assert merged.rows().tolist() == distinct
    assert merged.find(np.arange(70))[0].tolist() == [distinct.index(r) if r in distinct else -1 for r in range(70)]
    assert merged.count_below(np.arange(70)).tolist() == [sum(d < row for d in distinct) for row in range(70)]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=60), st.integers(1, 2000), st.booleans())
def test_a_window_fits_its_memory_or_is_one_block(lengths, memory, streams):
    edges = np.cumsum([0, *lengths])
    blocks = Blocks(edges, 10 * np.diff(edges), 10 * np.diff(edges), streams=streams)
    cuts = window_edges(blocks, 0, blocks.count, memory)
    assert cuts[0] == 0 and cuts[-1] == blocks.count and (streams or set(cuts) <= set(edges))
    for low, high in pairwise(cuts):
        least = high - low == 1 if streams else not any(low < edge < high for edge in edges)
        assert low < high and (10 * (high - low) <= memory or least)


def test_windows_are_near_equal():
    assert np.diff(window_edges(chunks(1010, 10, 1), 0, 1010, 1000)).tolist() == [510, 500]


@pytest.mark.parametrize(("first", "second"), [(1000, 1024), (100, 100), (100, 700), (64, 50_000), (333, 77)])
def test_columns_chunked_differently_are_decoded_little_more_than_once(first, second):
    parts = [chunks(400_000, first, 256), chunks(400_000, second, 64)]
    both = side_by_side(parts)
    touched = sum(
        part.sizes[part.holding(low) : part.holding(high - 1) + 1].sum()
        for part in parts
        for low, high in pairwise(both.edges)
    )
    assert both.total == 400_000 * 320 and touched <= 1.11 * both.total
    assert np.diff(both.edges).max() <= 10 * max(first, second)


@pytest.mark.parametrize("ranks", [1, 3, 8])
def test_sorted_labels_come_out_nearly_as_mixed_as_by_a_true_shuffle(ranks):
    def entropy(rows):
        labels = (rows[: len(rows) // 256 * 256] // 3200).reshape(-1, 256)
        shares = np.array([np.bincount(batch, minlength=100) for batch in labels]) / 256
        return -(shares * np.log(shares, where=shares > 0, out=np.zeros_like(shares))).sum(axis=1).mean()

    order = Order(320_000, "blocks", "", chunks(320_000, 64, 1), memory=250 * 64)
    schedule, start = Schedule(256, False, ranks - 1, ranks, ranks), Position(cuts=((0, ranks),))
    plan = schedule.plan(order.arranged(Drawing().in_lanes(order.count, ranks)), start, schedule.steps(order.count))
    assert entropy(plan.rows(0, plan.steps.count)[0]) > 0.985 * entropy(np.random.default_rng(0).permutation(320_000))
