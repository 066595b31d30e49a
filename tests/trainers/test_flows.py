"""Runs and evaluations over rows that are made on the fly. Threads stand for the ranks."""

import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import pytest

import stoker
from stoker.trainers import _flows
from stoker.trainers._checks import set_ranks
from stoker.trainers._flows import evaluation, run_of
from stoker.trainers._order import check_predictable
from stoker.trainers._run import END
from tests.trainers.support import documents, flow, is_kept, shuffled, stream, table


class Ranks:
    """The two calls of torch.distributed that the glue makes."""

    def __init__(self, count):
        self._values, self._barrier = {}, threading.Barrier(count, timeout=30)

    def get_world_size(self):
        return self._barrier.parties

    def all_gather_object(self, values, own):
        self._values[threading.get_ident()] = own
        self._barrier.wait()
        values[:] = self._values.values()
        self._barrier.wait()


@pytest.fixture
def on_ranks(monkeypatch):
    def run(count, work):
        ranks = Ranks(count)
        monkeypatch.setattr(_flows, "torch_distributed", lambda: ranks)
        with ThreadPoolExecutor(count) as threads:
            return list(threads.map(lambda rank: work(rank=rank, world_size=count, workers=0), range(count)))

    return run


def rows(batches):
    return [batch["row"].tolist() for batch in batches]


@pytest.mark.parametrize("epochs", [1, 2, None])
@pytest.mark.parametrize("ahead", [0, 1, 2])
def test_a_run_resumes_at_every_batch_however_far_the_trainer_is_ahead(on_ranks, epochs, ahead):
    def work(**place):
        first, states = run_of(shuffled(flow(), epochs=epochs, **place)), []
        whole = rows(first.next() for _ in range(ahead))
        for _ in range(13):
            states.append(json.loads(json.dumps(first.state(ahead))))
            whole += rows([first.next()])
        for done, state in enumerate(states[:10]):
            (second := run_of(shuffled(flow(), epochs=epochs, **place))).load(state)
            assert rows(second.next() for _ in range(3)) == whole[done : done + 3]
        return states

    first, second = on_ranks(2, work)
    assert first == second and len(first[0]["loader"]) == 2


@pytest.mark.parametrize("seed", range(12))
def test_other_ranks_get_just_the_rows_that_were_not_trained_on(on_ranks, seed):
    random = np.random.default_rng(seed)
    before, after, done, ahead = (int(random.integers(low, 4)) for low in (1, 1, 0, 0))

    def trained(**place):
        run = run_of(shuffled(flow(200), **place), depth=3)
        return rows(run.next() for _ in range(done + ahead))[:done], run.state(ahead)

    def rest(**place):
        run_of(loader := shuffled(flow(200), **place)).load(state)
        return rows(loader.together(bool))

    batches, (state, *_) = zip(*on_ranks(before, trained), strict=True)
    seen = [row for batch in chain(*batches, *on_ranks(after, rest)) for row in batch]
    assert sorted(seen) == [row for row in range(200) if is_kept(row)]


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    "keep", [is_kept, lambda row: row < 20, lambda row: row >= 0], ids=["some", "one rank's", "all"]
)
def test_epochs_end_together_and_what_a_rank_has_left_comes_next(on_ranks, keep, drop_last):
    def work(**place):
        data = table(60).filter(lambda batch: keep(batch["row"]))
        run = run_of(stoker.Loader(data, 4, drop_last=drop_last, **place))
        epochs = [rows(iter(run.take, END)) for _ in range(6)]
        line = rows(stoker.Loader(data, 4, drop_last=drop_last, epochs=6, **place).together(bool))
        assert list(chain(*epochs)) == line[: sum(map(len, epochs))]
        return list(map(len, epochs)), len(line)

    steps, lengths = zip(*on_ranks(3, work), strict=True)
    assert steps[0] == steps[1] == steps[2] and sum(steps[0]) == min(lengths) > 0


def test_a_filter_that_keeps_nothing_is_an_error_on_every_rank(on_ranks):
    def work(**place):
        with pytest.raises(ValueError, match="makes no batch on some rank; check that its filter"):
            run_of(shuffled(table().filter(lambda batch: batch["row"] < 0), **place)).next()

    on_ranks(2, work)


@pytest.mark.parametrize("epochs", [1, 2, None])
@pytest.mark.parametrize("keep", [is_kept, lambda row: row < 7], ids=["some", "one rank's"])
def test_an_evaluation_has_each_row_once_in_as_many_steps_on_every_rank(on_ranks, epochs, keep):
    def work(**place):
        data = table().map(lambda batch: batch | {"name": list(map(str, batch["row"]))})
        loader = stoker.Loader(data.filter(lambda batch: keep(batch["row"])), 4, epochs=epochs, **place)
        next(evaluation(loader))
        batches = list(evaluation(loader))
        assert all(batch["x"].shape == (len(batch["name"]), 3) for batch in batches)
        return rows(batches)

    ranks = on_ranks(3, work)
    assert len(set(map(len, ranks))) == 1
    assert Counter(chain(*chain(*ranks))) == Counter(filter(keep, range(51)))


def test_an_empty_packed_batch_has_no_document(on_ranks):
    def work(**place):
        return list(evaluation(stoker.Loader(documents(1).stream(), packed, **place)))

    packed = stoker.Packed("input_ids", 8, 2, cu_seqlens=True)
    empty = min((batch for (batch,) in on_ranks(2, work)), key=lambda batch: len(batch["input_ids"]))
    assert empty["input_ids"].shape == (0, 8) and empty["cu_seqlens"].tolist() == [0]


def test_a_stream_that_splits_itself_resumes_once_it_is_on_the_fly(on_ranks):
    def work(**place):
        data = stoker.from_iterable(lambda at, _: ({"row": 100 * at + n} for n in range(9 + 5 * at)), sharded=True)
        first, second = (run_of(stoker.Loader(data.stream(), 4, **place)) for _ in range(2))
        first.next()
        second.load(first.state())
        assert rows(first.next() for _ in range(6)) == rows(second.next() for _ in range(6))

    on_ranks(2, work)


@pytest.mark.parametrize(
    ("loader", "fix"),
    [
        (lambda: stoker.Loader(flow(), 4, rank=0, world_size=2), "cache the dataset"),
        (lambda: stoker.Loader(documents(9).stream(), stoker.ByLength("input_ids", max_tokens=16)), "cache the"),
        (lambda: stoker.Loader(stoker.mix([flow(), stream()], [1, 1]), 4), "predict on each part"),
        (lambda: shuffled(flow()), "shuffle=False"),
    ],
)
def test_predictions_that_would_be_out_of_order_are_refused(loader, fix):
    with pytest.raises(ValueError, match=fix):
        check_predictable(loader())


def test_a_loader_that_has_a_place_cannot_become_another_rank():
    loader = shuffled(flow())
    loader.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="before it loads a state"):
        set_ranks(loader, 1, 2)


def test_ranks_that_cannot_ask_each_other_are_told_so():
    with pytest.raises(RuntimeError, match="start torch.distributed"):
        run_of(shuffled(flow(), rank=0, world_size=2)).next()
