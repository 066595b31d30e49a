"""What the four kinds of glue share, without their frameworks."""

import json
import pickle
import warnings

import numpy as np
import pytest

import stoker
from stoker.trainers._checks import check_share
from stoker.trainers._order import in_order, rows_by_step
from stoker.trainers._rows import cut, filling_of, present
from stoker.trainers._run import Run, first_epoch
from tests.support import run_python
from tests.trainers.support import plain_loop, shuffled, stream, table


def rows(run, count):
    return [run.next()["row"].tolist() for _ in range(count)]


def test_no_framework_is_imported_before_its_glue():
    code = """
        import sys, stoker.trainers
        print(*sys.modules.keys() & {"torch", "jax", "lightning", "accelerate", "transformers", "keras"})
        print(hasattr(stoker.trainers, "other"))
    """
    assert run_python(code).split() == ["False"]


@pytest.mark.parametrize("data", [table(10), stream(10), stream(12)], ids=["table", "stream", "even stream"])
@pytest.mark.parametrize("epochs", [1, 2, None])
@pytest.mark.parametrize("ahead", [0, 1, 2])
def test_a_run_resumes_at_every_batch_however_far_the_trainer_is_ahead(data, epochs, ahead):
    whole = plain_loop(shuffled(data), 4)
    for done in range(8):
        first, second = Run(shuffled(data, epochs=epochs)), Run(shuffled(data, epochs=epochs))
        assert rows(first, done + ahead) == whole[: done + ahead]
        second.load(json.loads(json.dumps(first.state(ahead))))
        first.give_back(ahead)
        assert rows(second, 4) == rows(first, 4) == whole[done : done + 4]


def test_another_global_batch_warns_and_loses_no_row():
    first, second = Run(shuffled(table(20), 4)), Run(pickle.loads(pickle.dumps(shuffled(table(20), 3))))
    seen = rows(first, 2)
    with pytest.warns(stoker.StokerWarning, match="had 5 steps and now has 7"):
        second.load(first.state())
    assert sorted(np.concatenate(seen + rows(second, 4))) == list(range(20))


@pytest.mark.parametrize("state", [{}, {"version": 2, "loader": {}}, shuffled().state_dict()])
def test_a_foreign_state_is_refused(state):
    with pytest.raises(stoker.StateError, match="no state of a loader|version 2"):
        Run(shuffled()).load(state)


def test_a_loader_with_no_batch_does_not_spin():
    with pytest.raises(ValueError, match="makes no batch"):
        Run(shuffled(table(3), drop_last=True)).next()


@pytest.mark.parametrize("data", [table(10), stream(10), stream(12)], ids=["table", "stream", "even stream"])
@pytest.mark.parametrize("epochs", [1, None])
def test_every_evaluation_is_of_the_first_epoch(data, epochs):
    loader = shuffled(data, epochs=epochs)
    next(first_epoch(loader))
    loader.load_state_dict(loader.state_dict())
    for _ in range(2):
        assert [batch["row"].tolist() for batch in first_epoch(loader)] == plain_loop(shuffled(data), 1)


def test_a_share_that_is_not_the_trainers_is_refused():
    check_share(shuffled(rank=1, world_size=2), 1, 2)
    with pytest.raises(ValueError, match="loader is rank 1 of 2 and the trainer's data-parallel rank is 0 of 1"):
        check_share(shuffled(rank=1, world_size=2), 0, 1)


@pytest.mark.parametrize("wrap", [lambda pad: pad, lambda pad: lambda rows: pad(rows)], ids=["Pad", "own function"])
def test_filling_is_cut_off(wrap):
    *_, last = loader = stoker.Loader(table(6), 4, collate_fn=wrap(stoker.Pad(fill_batch=4)))
    assert cut(last, *filling_of(last, loader))["row"].tolist() == [4, 5]


def test_a_users_column_named_valid_is_no_filling():
    valid = np.array([True, False, False, False])
    stored, made = stoker.from_arrays({"valid": valid}), table(4).map(lambda batch: {"valid": valid[batch["row"]]})
    for data, collate_fn in ((stored, None), (made, None), (stored, lambda rows: stoker.Pad()(rows))):
        loader = stoker.Loader(data, 2, collate_fn=collate_fn)
        assert [filling_of(batch, loader) for batch in loader] == [None, None]


def test_a_missing_batch_is_an_error():
    (batch,) = stoker.Loader(table(1), 1, collate_fn=list, rank=1, world_size=2)
    with pytest.raises(ValueError, match="pass drop_last=True"):
        present(batch)


def test_a_length_from_before_the_ranks_started_is_not_kept(monkeypatch):
    run = Run(shuffled(table(16)))
    assert run.length == 4
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert run.length == 2


@pytest.mark.parametrize("shuffle", [True, stoker.Shuffle(memory=200)], ids=["full", "blocks"])
@pytest.mark.parametrize("size", [4, stoker.ByLength("ids", max_tokens=12)], ids=["rows", "by length"])
def test_results_are_put_back_in_the_order_of_a_list_of_files(tmp_path, shuffle, size):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    paths = [tmp_path / f"{name}.parquet" for name in "cab"]
    for number, path in enumerate(paths):
        numbers = range(20 * number, 20 * number + 20)
        part = arrow.table({"row": numbers, "ids": [[1] * (1 + row % 5) for row in numbers]})
        parquet.write_table(part, path, row_group_size=5)
    with warnings.catch_warnings(action="ignore", category=stoker.StokerWarning):
        loader = stoker.Loader(stoker.open(paths), size, shuffle=shuffle)
        steps = rows_by_step(loader)
        results = np.concatenate([batch["row"] for batch in first_epoch(loader)])
    assert in_order(results, np.concatenate(steps)).tolist() == list(range(60)) != results.tolist()


def test_a_restored_run_that_is_left_after_one_batch_has_moved_on():
    first, second = Run(shuffled()), Run(shuffled())
    whole = rows(first, 2)
    second.load(first.state())
    second.next()
    second.start(0)
    assert rows(second, 2) == whole
