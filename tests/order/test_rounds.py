"""Lanes go through a part's passes together."""

import numpy as np
import pytest

from stoker.order.rounds import NEVER, Rounds
from stoker.order.spans import Spans


def dealt_one_at_a_time(draws, count, sizes):
    """Return each lane's draws: it takes a stretch of each pass, as long as dealing would have given it."""
    least = min(sizes)
    takers = np.array(
        [*range(len(sizes))] * least + [lane for lane, size in enumerate(sizes) for _ in range(size - least)]
    )
    takers = takers[np.lexsort((takers, draws // count))]
    return draws[np.argsort(takers, kind="stable")]


@pytest.mark.parametrize("seed", range(40))
def test_rounds_agree_with_dealing_and_know_what_is_left(seed):
    rng = np.random.default_rng(seed)
    count, first = int(rng.integers(1, 40)), int(rng.integers(30))
    queue = Spans.chain([Spans.of_rows(np.flatnonzero(rng.random(60) < 0.5)), Spans.between(60, NEVER)]).merged()
    sizes = (rng.integers(40) + rng.integers(1, 4, rng.integers(1, 6))).tolist()
    rounds, turns = Rounds(queue, count, np.cumsum([first, *sizes]).tolist()), first + np.arange(sum(sizes))
    draws = dealt_one_at_a_time(queue.at(turns), count, sizes)
    assert rounds.draws_of(turns).tolist() == draws.tolist()
    runs = rounds.runs(first, first + sum(sizes))
    assert queue.at(np.concatenate([at + np.arange(len(own)) for own, at in runs])).tolist() == draws.tolist()
    owed = rng.random(len(turns)) < rng.choice([0, 0.5, 0.95, 1])
    expected = [*sorted(draws[owed]), *queue.rows(first + sum(sizes), first + sum(sizes) + 9)]
    assert rounds.left(Spans.of_rows(turns[owed])).rows(0, len(expected)).tolist() == expected


def test_what_is_left_stays_small_when_lanes_are_many_passes_apart():
    rounds = Rounds(Spans.between(0, NEVER), 10_000, [0, 10**12, 2 * 10**12])
    left = rounds.left(Spans(np.array([5, 10**12 + 10**11]), np.array([10**12, 2 * 10**12])))
    assert left.starts[0] == 5
    assert len(left.starts) <= 66
