import gc
import os
import sys
import time
import types
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
import stoker.compat.mindspore as ds
from tests.support import run_python

ROWS = [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]


@pytest.fixture(autouse=True)
def no_seed(monkeypatch):
    monkeypatch.setattr(ds.config, "_seed", None)


def numbers(count=10, **options):
    return ds.NumpySlicesDataset(np.arange(count), ["a"], **{"shuffle": False} | options)


def made(rows, names="a", **options):
    return ds.GeneratorDataset(lambda: iter(rows), list(names), **options)


def epochs(data, count):
    iterator = data.create_tuple_iterator(num_epochs=count, output_numpy=True)
    return [[row[0].tolist() for row in iterator] for _ in range(count)]


def column(data):
    return epochs(data, 1)[0]


def test_every_way_of_iterating_gives_the_rows():
    data = ds.NumpySlicesDataset(ROWS, column_names=["data"], shuffle=False)
    assert [item[0].tolist() for item in data.create_tuple_iterator()] == ROWS
    assert [item["data"].tolist() for item in data.create_dict_iterator()] == ROWS
    assert [(at, item[0].tolist()) for at, item in enumerate(data)] == list(enumerate(ROWS))
    first = next(iter(data))
    assert type(first) is list and first[0].dtype == torch.int64


@pytest.mark.parametrize("data", [numbers(3), numbers(3).batch(1), made(range(3))])
def test_an_iterator_ends_after_its_epochs_and_goes_on_after_a_break(data, our_threads):
    iterator = data.create_tuple_iterator(num_epochs=2)
    assert [len(list(part)) for part in (islice(iterator, 1), iterator, iterator)] == [1, 2, 3]
    for _ in range(3):
        with pytest.raises(RuntimeError, match="EOF buffer encountered"):
            list(iterator)
    stopped, dropped = data.create_dict_iterator(), data.create_dict_iterator()
    next(stopped), next(dropped), stopped.stop()
    with pytest.raises(RuntimeError, match="stopped"):
        next(stopped)
    del dropped
    assert not our_threads()


def test_values_are_mindspores_once_it_is_imported_and_strings_stay_arrays(monkeypatch):
    data = ds.NumpySlicesDataset({"x": [1.5], "s": ["one"]})
    assert [type(value) for value in next(iter(data))] == [torch.Tensor, np.ndarray]
    monkeypatch.setitem(sys.modules, "mindspore", types.SimpleNamespace(Tensor=lambda array: ("theirs", array.dtype)))
    assert next(iter(data)) == [("theirs", np.float64), "one"]


STEPS = st.one_of(
    st.tuples(st.sampled_from(["take", "skip", "repeat"]), st.integers(1, 4)),
    st.tuples(st.sampled_from(["take", "skip"]), st.integers(1, 20)),
    st.tuples(st.sampled_from(["concat", "zip", "rename"]), st.just(0)),
)


@given(st.integers(1, 12), st.lists(STEPS, max_size=4), st.integers(1, 5), st.booleans(), st.integers(0, 2))
def test_pipelines_match_plain_lists(count, steps, size, drop, kind):
    rows = list(range(count))
    data = [numbers(count), made(tuple(rows)), ds.GeneratorDataset(tuple(rows), "a", shuffle=False)][kind]
    for name, n in steps:
        if name == "concat":
            data, rows = data + data.skip(1), rows + rows[1:]
        elif name == "zip":
            data, rows = data.zip(numbers(7).rename("a", "z")).project("a"), rows[:7]
        elif name == "rename":
            data = data.rename("a", "b").rename("b", "a")
        else:
            data, rows = getattr(data, name)(n), {"take": rows[:n], "skip": rows[n:], "repeat": rows * n}[name]
    batches = [rows[at : at + size] for at in range(0, len(rows) - drop * (size - 1), size)]
    assert epochs(data, 2) == [rows] * 2
    data = data.batch(size, drop)
    assert len(data) == len(batches)
    assert epochs(data.repeat(2).skip(1).take(5), 3) == [(batches * 2)[1:6]] * 3


def test_no_python_runs_for_each_row_of_a_whole_batch_pipeline():
    def calls(count):
        data = ds.NumpySlicesDataset({"x": np.zeros((count, 2)), "y": np.arange(count)}).split([0.5, 0.5])[0]
        data = data.shuffle(100).skip(1).repeat(2).rename("y", "z").project("z").take(count - 5).batch(count // 4)
        seen, model = [], ds.Model(len)
        sys.setprofile(lambda *_: seen.append(1))
        try:
            model.train(1, data.repeat(2), dataset_sink_mode=False)
        finally:
            sys.setprofile(None)
        return len(seen)

    calls(1000)
    assert calls(100_000) < 1.2 * calls(1000)


@pytest.mark.parametrize(
    "data",
    [
        numbers(50, shuffle=None),
        numbers(50).shuffle(8),
        made(range(50)).shuffle(8),
        ds.GeneratorDataset(range(50), "a"),
    ],
)
def test_each_epoch_has_a_new_order_and_a_seed_replays_them(data):
    assert column(data) != column(data)
    ds.config.set_seed(1)
    first, second = epochs(data, 2)
    assert first != second and sorted(first) == sorted(second) == list(range(50))
    assert epochs(data, 2) == [first, second]
    assert column(data.repeat(2).batch(100)) == [first + second]
    assert column(data.batch(50).repeat(2)) == [first, second]


def test_a_random_map_is_called_on_each_pass_of_a_repeat_apart():
    def tagged(batch, rng):
        return {"a": np.full(len(batch["a"]), len(batch["a"]))}

    data = ds.StokerDataset(stoker.from_arrays({"a": np.arange(3)}).map(tagged, random=True), shuffle=False)
    assert column(data.repeat(3).batch(5)) == [[3, 3, 3, 2, 2], [1, 3, 3, 3]]


def test_a_buffer_brings_no_row_forward_by_more_than_its_size():
    (rows,) = np.array(column(numbers(300_000).shuffle(8).batch(300_000)))
    assert np.array_equal(np.sort(rows), np.arange(len(rows))) and (rows - np.arange(len(rows))).max() == 7


def test_shards_and_samples():
    shards = [column(numbers(num_shards=4, shard_id=shard)) for shard in range(4)]
    assert shards == [[0, 4, 8], [1, 5, 9], [2, 6, 0], [3, 7, 1]]
    mixed = [row for shard in range(5) for row in column(numbers(shuffle=None, num_shards=5, shard_id=shard))]
    assert sorted(mixed) == list(range(10)) != mixed
    assert len(set(column(numbers(100, shuffle=True, num_samples=90)))) == 90
    for sampler in ([3, 1, 3], iter([3, 1, 3]), ds.SubsetSampler([3, 1, 3])):
        assert epochs(numbers(shuffle=None, sampler=sampler), 2) == [[3, 1, 3]] * 2
    assert set(column(numbers(shuffle=None, sampler=ds.WeightedRandomSampler([0, 1, 0], 5)))) == {1}
    batched = ds.GeneratorDataset(range(6), "a", batch_sampler=[[0, 2], [5]], collate_fn=sum)
    assert column(batched) == [2, 5]


@pytest.mark.parametrize("randomize", [True, False])
@pytest.mark.parametrize(
    "data", [numbers(20, shuffle=True), made(range(20)).shuffle(5), ds.GeneratorDataset(range(20), "a").map(abs)]
)
def test_splits_never_overlap(data, randomize):
    (one, again), (other, _) = (epochs(part, 2) for part in data.split([0.7, 0.3], randomize))
    assert one == again and len(one) == 14 and sorted(one + other) == list(range(20))


def test_endless_repeats_report_one_pass_and_end_if_empty():
    assert len(numbers().repeat().batch(4)) == len(made(range(10)).repeat().batch(4)) == 3
    assert [row[0].tolist() for row in islice(numbers(3).repeat().batch(2), 3)] == [[0, 1], [2, 0], [1, 2]]
    assert column(numbers().filter(lambda a: False).repeat()) == column(numbers().skip(10).repeat()) == []


UNEVEN = [[1], [2, 3, 4], [5, 6], [7]]


@pytest.mark.parametrize(
    "data",
    [
        ds.NumpySlicesDataset(UNEVEN, "a", shuffle=False),
        made([(row,) for row in UNEVEN]),
        ds.StokerDataset(stoker.from_arrays({"a": UNEVEN}), shuffle=False),
        ds.StokerDataset(stoker.from_iterable(lambda: ({"a": row} for row in UNEVEN))),
    ],
)
def test_padding_and_buckets(data):
    assert column(data) == UNEVEN
    assert column(data.padded_batch(2, pad_info={})) == [[[1, 0, 0], [2, 3, 4]], [[5, 6], [7, 0]]]
    assert column(data.padded_batch(3, True, pad_info={"a": ([2], -1)})) == [[[1, -1], [2, 3], [5, 6]]]
    assert column(data.bucket_batch_by_length("a", [2], [2, 3])) == [[[1], [7]], [[2, 3, 4], [5, 6, 0]]]
    to_boundary = data.bucket_batch_by_length("a", [3, 5], [3, 1, 1], None, {"a": ([None], 9)}, True)
    assert column(to_boundary) == [[[2, 3, 4, 9]], [[1, 9], [5, 6], [7, 9]]]
    with pytest.raises(RuntimeError, match="differ in shape.*padded_batch"):
        column(data.batch(2))


def test_strings_are_padded_with_longer_ones():
    data = ds.NumpySlicesDataset([["a"], ["b", "c"]], "a", shuffle=False)
    assert column(data.padded_batch(2, pad_info={"a": (None, "<pad>")})) == [[["a", "<pad>"], ["b", "c"]]]
    assert column(data.padded_batch(2, pad_info={})) == [[["a", ""], ["b", "c"]]]


def test_functions_replace_columns_and_leave_the_source_alone():
    def doubled(a):
        a *= 2
        return a

    data = ds.NumpySlicesDataset({"a": [1, 2, 3], "b": [4, 5, 6], "c": [7, 8, 9]}, shuffle=False)
    assert epochs(data.map([doubled, doubled]), 2) == [[4, 8, 12]] * 2
    wide = data.map(lambda b: (b, -b), "b", ["p", "q"]).filter(lambda q: q < -4, "q")
    assert list(next(wide.create_dict_iterator()).items()) == [("p", 5), ("q", -5), ("a", 2), ("c", 8)]
    growing = data.batch(
        lambda info: info.get_batch_num() + 1, per_batch_map=lambda a, info: (a[::-1],), input_columns="a"
    )
    assert column(growing) == [[1], [3, 2]] and len(growing) == 2
    data = data.batch(2).repeat(3)
    assert (data.output_shapes(), data.output_types()) == ([[2]] * 3, [np.int64] * 3)
    assert (data.get_batch_size(), data.get_repeat_count(), len(data)) == (2, 3, 6)


class Rewinding:
    """Its own iterator, which fills one array again and again."""

    def __iter__(self):
        self.row = np.array([-1])
        return self

    def __next__(self):
        self.row += 1
        if self.row[0] == 40:
            raise StopIteration
        return self.row


@pytest.mark.parametrize("source", [Rewinding, lambda: (row for row in Rewinding())])
def test_sources_with_one_position_serve_several_iterators(source):
    data, rows = ds.GeneratorDataset(source(), "a"), [[row] for row in range(40)]
    begun = iter(data)
    first = next(begun)
    assert epochs(data, 2) == [rows] * 2
    assert [row[0].tolist() for row in (first, *begun)] == rows


@pytest.mark.parametrize("processes", [True, False])
def test_workers_keep_the_order(processes):
    class Source:
        def __len__(self):
            return 30

        def __getitem__(self, row):
            return row, os.getpid()

    ds.config.set_seed(0)
    data = ds.GeneratorDataset(Source(), ["a", "pid"], num_parallel_workers=2, python_multiprocessing=processes)
    iterator = data.create_tuple_iterator(num_epochs=2, output_numpy=True)
    found = np.array([list(iterator), list(iterator)])
    assert found[..., 0].tolist() == epochs(ds.GeneratorDataset(Source(), ["a", "pid"]), 2)
    assert (os.getpid() in found[..., 1]) != processes


def test_stoker_datasets_of_every_kind(tmp_path):
    pq.write_table(pa.table({"a": range(40), "s": list(map(str, range(40)))}), tmp_path / "t.parquet", row_group_size=8)
    np.save(tmp_path / "a.npy", np.arange(40))
    table, array = stoker.open(tmp_path / "t.parquet"), stoker.open({"a": tmp_path / "a.npy"})
    user = stoker.Dataset([(row, 0) for row in range(40)])
    for data in (table, array, array.map(dict), user, stoker.mix([array], [1])):
        first, second = (np.concatenate(rows).tolist() for rows in epochs(ds.StokerDataset(data).batch(7), 2))
        assert first != second and sorted(first) == sorted(second) == list(range(40))
    for data in (table, array, user):
        assert column(ds.StokerDataset(data, shuffle=False, num_shards=13, shard_id=2)) == [2, 15, 28, 1]
        assert column(ds.StokerDataset(data, sampler=[5, 3])) == [5, 3]
        one, other = map(column, ds.StokerDataset(data).split([30, 10]))
        assert sorted(one + other) == list(range(40))
        assert len(set(column(ds.StokerDataset(data, num_samples=9)))) == 9
    batch = next(ds.StokerDataset(table, shuffle=False).batch(2).create_dict_iterator())
    assert batch["s"].dtype.kind == "U" and batch["s"].tolist() == ["0", "1"] and torch.is_tensor(batch["a"])


def test_a_failure_comes_in_its_turn_and_ends_the_iterator(our_threads):
    iterator = made(range(9)).map(lambda a: 1 // (5 - int(a))).create_tuple_iterator()
    assert len(list(islice(iterator, 5))) == 5
    with pytest.raises(RuntimeError, match="ZeroDivisionError") as caught:
        next(iterator)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(RuntimeError, match="make a new one"):
        next(iterator)
    gc.collect()
    assert not our_threads()


@pytest.mark.parametrize(
    ("attempt", "error", "words"),
    [
        (lambda: numbers().project("aa"), RuntimeError, "no column 'aa'"),
        (lambda: numbers().create_tuple_iterator(["z"]), RuntimeError, "no column 'z'"),
        (lambda: numbers().map(abs, "z"), RuntimeError, "no column 'z'"),
        (lambda: numbers().zip(numbers()), RuntimeError, "two columns"),
        (lambda: column(made([(1, 2)])), RuntimeError, "row 0 .* 2 items for 1 column"),
        (lambda: column(made([object()])), TypeError, "makes no array"),
        (lambda: column(numbers().map(lambda a: next(iter(())))), RuntimeError, "StopIteration"),
        (lambda: column(numbers() + made([1.0])), RuntimeError, "int64.*float64"),
        (lambda: column(made([1, 2.5]).batch(2)), RuntimeError, "float64 and int64"),
        (lambda: column(made([1], column_types=[np.float32])), RuntimeError, "declared as float32"),
        (lambda: ds.NumpySlicesDataset([[1, 2], [3, 4]], ["a", "b"]), ValueError, "2 names for 1 column"),
        (lambda: ds.NumpySlicesDataset(([1], [2, 3])), ValueError, "differ in length"),
        (lambda: ds.NumpySlicesDataset([]), ValueError, "empty"),
        (lambda: ds.GeneratorDataset([1]), ValueError, "needs column_names"),
        (lambda: made([1], num_shards=2, shard_id=0), ValueError, "__getitem__"),
        (lambda: made([1], shuffle=True), ValueError, "cannot shuffle it"),
        (lambda: numbers(num_shards=2), RuntimeError, "give both"),
        (lambda: numbers(shuffle=None, sampler=[10]), IndexError, "out of range"),
        (lambda: numbers().create_dict_iterator(num_epochs=0), RuntimeError, "num_epochs"),
        (lambda: numbers().take(0), ValueError, "at least 1"),
        (lambda: numbers().split([0.01, 0.99]), RuntimeError, "none of the 10 rows"),
    ],
)
def test_bad_input_is_explained(attempt, error, words):
    with pytest.raises(error, match=words):
        attempt()


def test_an_endless_repeat_is_not_empty_once_a_whole_pass_is_skipped():
    rest = ds.NumpySlicesDataset([1, 2, 3], shuffle=False).repeat().skip(4)
    taken = [row.item() for (row,) in rest.take(5).create_tuple_iterator(num_epochs=1, output_numpy=True)]
    assert taken == [2, 3, 1, 2, 3] and len(rest.take(5)) == 5 and len(rest) == 3


def test_integers_that_need_uint64_are_not_rounded():
    rows = ds.NumpySlicesDataset([2**63 + 1, 1], shuffle=False).create_tuple_iterator(num_epochs=1, output_numpy=True)
    assert [row.item() for (row,) in rows] == [2**63 + 1, 1]


def test_an_iterator_leaves_its_source_alone_between_epochs():
    class OnePosition:
        passes = 0

        def __iter__(self):
            self.position, self.passes = 0, self.passes + 1
            while self.position < 40:
                self.position += 1
                yield (self.position - 1,)

    data, every = ds.GeneratorDataset(source := OnePosition(), ["a"]), list(range(40))
    first = data.create_tuple_iterator(output_numpy=True)
    for _ in range(3):
        before = source.passes
        assert [row.item() for (row,) in first] == every
        time.sleep(0.05)
        assert source.passes == before + 1
        assert [row.item() for (row,) in data.create_tuple_iterator(num_epochs=1, output_numpy=True)] == every


def test_a_child_that_is_forked_while_a_generator_runs_ahead_can_make_its_own_iterator():
    code = """
        import os, signal, threading, stoker.compat.mindspore as ds

        def rows():
            yield (0,)
            if os.getpid() == parent:
                inside.set(), forked.wait()
            yield (1,)

        parent, inside, forked, data = os.getpid(), threading.Event(), threading.Event(), ds.GeneratorDataset(rows, "a")
        threading.Thread(target=lambda: list(data.create_tuple_iterator(num_epochs=1, output_numpy=True))).start()
        inside.wait()
        if not (child := os.fork()):
            signal.alarm(20)
            os._exit(data.get_dataset_size())
        forked.set()
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert run_python(code) == "2\n"
