import errno
import gc
import os
import pickle
import sqlite3
import threading
from collections import Counter

import numpy as np
import pytest

import stoker
from stoker import DataError, FormatReader, Loader, Processes, Shuffle
from tests.readers.plugins import Faulty, Logged, Numbers, calls, write
from tests.support import few_blocks, on_ranks, run_python

COUNTS = [7, 0, 12, 1, 20]
WORKERS = [None, 0, 3, Processes(2)]


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path / "data", COUNTS)


def numbers(batches):
    return [n for batch in batches for n in batch["n"].tolist()]


def test_what_get_sample_returns_is_the_row(folder):
    (folder / "notes.txt").write_text("not data")
    with stoker.open(folder, reader="tests.readers.plugins.Numbers") as data:
        assert (len(data), data.columns, data[19], data[-1]) == (40, ["n"], {"n": 19}, {"n": 39})
        assert data[[39, 0, 7, 7, 6]]["n"].tolist() == [39, 0, 7, 7, 6]
        assert [row["n"] for row in data] == list(range(40))


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_the_order_is_that_of_any_other_data_with_any_workers(folder, workers):
    plain = stoker.from_arrays({"n": np.arange(40)})
    with Loader(stoker.open(folder, reader=Numbers), 6, shuffle=True, epochs=2, workers=workers) as loader:
        assert numbers(loader) == numbers(Loader(plain, 6, shuffle=True, epochs=2))


@pytest.mark.parametrize("shuffle", [True, Shuffle(170, mode="blocks")], ids=["full", "blocks"])
def test_a_state_resumes_on_other_ranks_and_each_row_comes_once(folder, shuffle):
    data = stoker.open(folder, reader=Numbers)
    with few_blocks():
        before, state = on_ranks(data, 4, 2, steps=2, shuffle=shuffle)
        after, _ = on_ranks(pickle.loads(pickle.dumps(data)), 3, 3, state, shuffle=shuffle, workers=2)
    assert sorted(n for rank in before + after for n in numbers(rank)) == list(range(40))


def test_a_shuffle_by_blocks_opens_each_file_once(tmp_path):
    class Few(Logged):
        max_open_files = 5

    data = stoker.open(write(tmp_path / "data", [10] * 40), reader=Few, log=tmp_path / "log")
    with few_blocks():
        assert sorted(numbers(Loader(data, 4, shuffle=Shuffle(320, mode="blocks")))) == list(range(400))
    assert Counter(call[2] for call in calls(tmp_path / "log")[0])["open"] == 40


def test_the_fingerprint_follows_the_files_and_not_their_place(folder, tmp_path):
    state = Loader(stoker.open(folder, reader=Numbers), 4).state_dict()
    Loader(stoker.open(write(tmp_path / "copy", COUNTS), reader=Numbers), 4).load_state_dict(state)
    np.arange(100, 107).tofile(folder / "part-0.num")
    for other in (folder, write(tmp_path / "cut", [8, 0, 11, 1, 20])):
        with pytest.raises(stoker.StateError):
            Loader(stoker.open(other, reader=Numbers), 4).load_state_dict(state)


def test_a_file_that_changes_after_opening_is_an_error(folder):
    data = stoker.open(folder, reader=Numbers)
    (folder / "part-2.num").write_bytes(b"short")
    with pytest.raises(DataError, match="part-2.num had 96 bytes"):
        list(Loader(data, 4))


@pytest.mark.parametrize("leave", ["end", "close"])
@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_each_worker_has_a_reader_that_ends_in_its_own_thread(folder, tmp_path, workers, leave):
    data = stoker.open(folder, reader=Logged, log=tmp_path / "log")
    gc.disable()
    try:
        with Loader(data, 2, shuffle=True, workers=workers, prefetch=2) as loader:
            loop = iter(loader)
            list(loop) if leave == "end" else next(loop)
        readers = calls(tmp_path / "log")
    finally:
        gc.enable()
    assert 1 <= len(readers) == len({own[0][:2] for own in readers}) <= (getattr(workers, "count", workers) or 1)
    for own in readers:
        assert len({call[:2] for call in own}) == 1
        opened, closed = ([call[3] for call in own if call[2] == method] for method in ("open", "close"))
        assert sorted(set(opened)) == sorted(opened) == sorted(closed)
        assert [call[2] for call in own].index("finalize") == len(own) - 1
    if workers in (None, 0):
        assert readers[0][0][:2] == (str(os.getpid()), str(threading.get_ident()))


def test_threads_have_different_indexes(folder):
    together = threading.Barrier(3)

    class Meeting(Numbers):
        def __init__(self, dataset_type, thread_index, epoch):
            together.wait(30)

        count = FormatReader.count

        def get_sample(self, filename, sample_index):
            return self.thread_index

    with Loader(stoker.open(folder, reader=Meeting, samples_per_file=4), 1, workers=3) as loader:
        assert {int(batch[0]) for batch in loader} == {0, 1, 2}


@pytest.mark.parametrize("end", ["close", "drop"])
def test_a_dataset_ends_the_reader_that_indexing_made(folder, tmp_path, end):
    data = stoker.open(folder, reader=Logged, log=tmp_path / "log")
    assert [data[0], data[1]] == [{"n": 0}, {"n": 1}]
    if end == "close":
        data.select("n").close()
        data.close()
    else:
        del data
    assert [call[2] for call in calls(tmp_path / "log")[0]] == ["open", "close", "finalize"]
    if end == "close":
        assert data[2] == {"n": 2}


@pytest.mark.parametrize("workers", [None, 2])
def test_a_connection_that_belongs_to_its_thread_works(tmp_path, workers, caplog):
    class Rows(FormatReader):
        def open(self, filename):
            return sqlite3.connect(filename)

        def count(self, filename):
            return self.open_file_map[filename].execute("select count(*) from t").fetchone()[0]

        def get_sample(self, filename, sample_index):
            return {"n": self.open_file_map[filename].execute("select n from t").fetchall()[sample_index][0]}

    database = sqlite3.connect(tmp_path / "a.db")
    database.executescript("create table t(n); insert into t values (5), (6), (7), (8)")
    database.close()
    with Loader(stoker.open(tmp_path / "a.db", reader=Rows), 1, workers=workers) as loader:
        assert numbers(loader) == numbers(loader) == [5, 6, 7, 8]
    assert not caplog.records


def test_five_thousand_files_with_256_descriptors(tmp_path):
    code = """
        import os, resource, sys, stoker
        from tests.readers.plugins import Numbers
        class Greedy(Numbers):
            def open(self, filename):
                self.spare = getattr(self, "spare", {})
                self.spare[filename] = [open(filename) for _ in range(7)]
                return super().open(filename)
            def close(self, filename):
                del self.spare[filename]
                super().close(filename)
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        before = len(os.listdir("/dev/fd"))
        for reader, workers in (Numbers, None), (Numbers, 4), (Greedy, None):
            with stoker.Loader(stoker.open(sys.argv[1], reader=reader), 64, shuffle=True, workers=workers) as loader:
                assert sorted(n for batch in loader for n in batch["n"]) == list(range(10_000))
            assert len(os.listdir("/dev/fd")) == before
    """
    run_python(code, write(tmp_path / "data", [2] * 5000))


def test_loaded_files_are_kept_within_a_limit_of_memory(folder, monkeypatch):
    held = []

    class Loading(Numbers):
        def open(self, filename):
            return {"n": np.fromfile(filename, "<i8"), "ballast": bytes(1000)}

        def get_sample(self, filename, sample_index):
            held.append(sum(handle is not None for handle in self.open_file_map.values()))
            return {"n": self.open_file_map[filename]["n"][sample_index]}

    monkeypatch.setattr("stoker.views.plugins.managed._MOST_BYTES", 2500)
    assert sorted(numbers(Loader(stoker.open(folder, reader=Loading), 4, shuffle=True))) == list(range(40))
    assert max(held) == 2


def test_a_forked_child_makes_its_own_reader_and_leaves_the_parents_alone(folder, tmp_path):
    code = """
        import os, sys, stoker
        from tests.readers.plugins import Logged
        data = stoker.open(sys.argv[1], reader=Logged, log=sys.argv[2])
        data[0]
        if not os.fork():
            sys.exit(data[3] != {"n": 3})
        assert os.wait()[1] == 0 and data[1] == {"n": 1}
    """
    run_python(code, folder, tmp_path / "log")
    readers = calls(tmp_path / "log")
    assert [[call[2] for call in own] for own in readers] == [["open", "close", "finalize"]] * 2
    assert all(len({call[0] for call in own}) == 1 for own in readers)


@pytest.mark.parametrize("workers", [None, Processes(1)], ids=str)
def test_an_error_names_the_file_and_the_sample(folder, workers):
    with pytest.raises(KeyError, match="unlucky") as caught:
        list(Loader(stoker.open(folder, reader=Faulty), 5, workers=workers))
    assert f"in Faulty.get_sample, reading sample 6 of {folder / 'part-2.num'}" in caught.value.__notes__


def test_bad_samples_and_bad_files_can_be_skipped(folder, caplog):
    class Worse(Faulty):
        def open(self, filename):
            if filename.endswith("part-0.num"):
                raise OSError(errno.EIO, "bad disk")
            return super().open(filename)

    loader = Loader(stoker.open(folder, reader=Worse), 10, shuffle=True, skip_errors=8)
    assert sorted(numbers(loader)) == [n for n in range(7, 40) if n != 13]
    assert f"skipped sample 6 of {folder / 'part-2.num'}: KeyError" in caplog.text


def test_many_samples_are_asked_of_one_file_at_once(folder):
    asked = []

    class Many(Numbers):
        def get_samples(self, filename, sample_indices):
            asked.append((os.path.basename(filename), sample_indices))
            return [{"n": n} for n in np.fromfile(filename, "<i8")[sample_indices]]

    class Changed(Many):
        def get_sample(self, filename, sample_index):
            return {"n": -super().get_sample(filename, sample_index)["n"]}

    assert stoker.open(folder, reader=Many)[[9, 3, 8, 3]]["n"].tolist() == [9, 3, 8, 3]
    assert asked == [("part-0.num", [3, 3]), ("part-2.num", [1, 2])]
    assert stoker.open(folder, reader=Changed)[[9, 3]]["n"].tolist() == [-9, -3]


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"get_sample": lambda *_: None}, "get_sample gave None for sample 0 of .*part-0.num"),
        ({"get_samples": lambda *_: [1]}, "get_samples gave 1 rows for samples 0, 1 of .*part-0.num"),
        ({"get_samples": lambda *_: {"a": 1, "b": 2}}, "get_samples gave a dict"),
    ],
)
def test_a_reader_that_gives_no_rows_is_an_error(folder, methods, message):
    with pytest.raises(DataError, match=message):
        stoker.open(folder, reader=type("Bad", (Numbers,), methods))[:2]


def test_counts_are_never_guessed(tmp_path):
    folder, mute = write(tmp_path / "data", [3, 3]), type("Mute", (Numbers,), {"count": FormatReader.count})
    with pytest.raises(ValueError, match="Mute does not say how many samples .*part-0.num has.*samples_per_file="):
        stoker.open(folder, reader=mute)
    assert stoker.open(folder, reader=mute, samples_per_file=3)[:]["n"].tolist() == list(range(6))
    with pytest.raises(ValueError, match="samples_per_file is 4, and Numbers.count finds 3 samples"):
        stoker.open(folder, reader=Numbers, samples_per_file=4)
    with pytest.warns(stoker.StokerWarning, match="the rest are never read"):
        stoker.open(folder, reader=Numbers, samples_per_file=2)
    with pytest.raises(TypeError, match="count of samples must be an integer, not 1.5(.|\n)*part-0.num"):
        stoker.open(folder, reader=type("Half", (Numbers,), {"count": lambda *_: 1.5}))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"reader": "no_such.Reader"}, ImportError, "no module no_such in .*site-packages.*PYTHONPATH"),
        ({"reader": "tests.readers.plugins.Nope"}, ImportError, "plugins.py has no Nope.*Numbers, Logged, Faulty"),
        ({"reader": "tests.readers.plugins.NOT_A_CLASS"}, TypeError, r"\(from .*plugins.py\) is no reader"),
        ({"reader": "Numbers"}, ValueError, "dotted name"),
        ({"reader": dict}, TypeError, "dict is no reader"),
        ({"reader": Numbers()}, TypeError, "give the class"),
        ({"reader": FormatReader}, TypeError, "define get_sample"),
        ({"reader": Numbers, "format": "npy"}, ValueError, "format= or reader="),
        ({"reader": Numbers, "samples_per_file": 0}, ValueError, "at least 1"),
        ({"reader": Logged}, TypeError, "missing a required argument: 'log'"),
        ({"reader": Logged, "log": "a", "lag": 1}, TypeError, "'lag'.*it has log"),
        ({"reader": "stoker.readers.NPZReader"}, DataError, "holds no .npz files for NPZReader, only '.num'"),
    ],
)
def test_bad_arguments_say_what_to_do(folder, arguments, error, message):
    with pytest.raises(error, match=message):
        stoker.open(folder, **arguments)


@pytest.mark.parametrize(
    ("constructor", "options", "expected"),
    [
        (lambda self, dataset_type, thread_index, epoch: (dataset_type, thread_index, epoch), {}, ("train", 0, 3)),
        (lambda self, dataset_type, index, epoch_number: (dataset_type, index, epoch_number), {}, ("train", 0, 3)),
        (lambda self, dataset_type, thread_index, scale: (dataset_type, scale), {"scale": 2}, ("train", 2)),
        (lambda self, dataset_type, thread_index: (dataset_type,), {"dataset_type": "valid"}, ("valid",)),
        (lambda self, *given, **named: (given, named), {"scale": 2}, (("train", 0, 3), {"scale": 2})),
        (lambda self, scale=1, *, epoch: (scale, epoch), {}, (1, 3)),
        (lambda self: (), {}, ()),
    ],
)
def test_a_constructor_gets_what_it_has_a_place_for(folder, constructor, options, expected):
    seen = []

    def init(*given, **named):
        seen.append(constructor(*given, **named))

    init.__wrapped__ = constructor
    loader = Loader(stoker.open(folder, reader=type("Own", (Numbers,), {"__init__": init}), **options), 40)
    loader.set_epoch(3)
    list(loader)
    assert seen[-1] == expected


def test_the_default_next_and_read_index_work(folder, tmp_path):
    first, second = str(folder / "part-0.num"), str(folder / "part-2.num")
    reader = Logged(tmp_path / "log")
    reader.batch_size, reader.file_map = 2, {-1: [(0, first, 0), (1, first, 1), (8, second, 1)]}
    reader.global_index_map = {5: (first, 5), 6: (first, 6)}
    assert list(reader.next()) == [[{"n": 0}, {"n": 1}], [{"n": 8}]]
    assert [reader.read_index(5, 7), reader.read_index(6, 7)] == [{"n": 5}, {"n": 6}]
    assert (reader.step, reader.image_idx) == (7, 6)
    FormatReader.finalize(reader)
    assert [call[2] for call in calls(tmp_path / "log")[0]] == ["open", "close"] * 3
    assert reader.open_file_map == {first: None, second: None}


def test_it_is_a_dataset_like_any_other(folder, tmp_path):
    data = stoker.open({"a": folder, "b": folder}, reader=Numbers, columns="b")
    assert data.columns == ["b"]
    both = stoker.concat([stoker.open(folder, reader=Numbers, columns="n"), stoker.from_arrays({"n": [40, 41]})])
    doubled = both.map(lambda batch: {"n": batch["n"] * 2})
    with Loader(doubled, 16, workers=Processes(1)) as loader:
        assert numbers(loader) == list(range(0, 84, 2))
    assert both.cache(tmp_path / "cache", key="v1")[:]["n"].tolist() == list(range(42))


def test_each_worker_process_has_a_thread_index_of_its_own(folder):
    reader = type("Numbered", (Numbers,), {"get_sample": lambda self, *_: {"n": self.thread_index}})
    with Loader(stoker.open(folder, reader=reader), 1, workers=Processes(2)) as loader:
        assert set(numbers(loader)) == {0, 1}


def test_importing_stoker_does_not_import_readers():
    code = "import sys, stoker; print(any('plugins' in name or 'stoker.readers' in name for name in sys.modules))"
    assert run_python(code).strip() == "False"


@pytest.mark.parametrize("workers", [None, 2])
def test_a_reader_that_fails_is_ended_while_its_error_is_still_held(folder, tmp_path, workers):
    reader = type("Both", (Faulty, Logged), {})
    with (
        pytest.raises(KeyError) as caught,
        Loader(stoker.open(folder, reader=reader, log=tmp_path / "log"), 4, workers=workers) as loader,
    ):
        list(loader)
    assert caught.value.__traceback__ and {own[-1][2] for own in calls(tmp_path / "log")} == {"finalize"}


def test_readers_are_ended_when_the_program_exits_in_the_middle_of_a_loop(folder, tmp_path):
    code = """
        import sys, stoker
        from tests.readers.plugins import Logged
        data = stoker.open(sys.argv[1], reader=Logged, log=sys.argv[2])
        loops = [iter(stoker.Loader(data, 1, epochs=None, workers=workers)) for workers in (None, 3)]
        for loop in loops:
            next(loop)
    """
    run_python(code, folder, tmp_path / "log")
    assert len(readers := calls(tmp_path / "log")) > 1 and {own[-1][2] for own in readers} == {"finalize"}


def test_caches_of_other_options_are_kept_apart(folder, tmp_path):
    class Scaled(Numbers):
        def __init__(self, factors):
            self.factors = factors

        def get_sample(self, filename, sample_index):
            return {"n": super().get_sample(filename, sample_index)["n"] * self.factors["n"][0]}

    for factor in (2, 3):
        data = stoker.open(folder, reader=Scaled, factors={"n": [factor]})
        assert data.cache(tmp_path / "cache", key="v1")[1]["n"] == factor


@pytest.mark.parametrize("workers", [None, Processes(1)], ids=str)
def test_a_local_class_pickles_and_can_be_mixed_and_batched_by_length(folder, workers):
    class Uneven(Numbers):
        def get_sample(self, filename, sample_index):
            row = super().get_sample(filename, sample_index)
            return row | {"ids": np.ones(1 + row["n"] % 5, np.int64)}

    data = pickle.loads(pickle.dumps(stoker.open(folder, reader=Uneven)))
    mixed = stoker.mix(data.split([20, 20]), [1, 1])
    with Loader(mixed, stoker.ByLength("ids", max_tokens=16), shuffle=True, workers=workers) as loader:
        batches = list(loader)
    assert sorted(numbers(batches)) == list(range(40))
    assert all((batch["ids"].sum(1) == 1 + batch["n"] % 5).all() for batch in batches)


def test_a_reader_in_dlios_style_may_call_every_inherited_method(folder, caplog):
    class Styled(FormatReader):
        def __init__(self, dataset_type, thread_index, epoch):
            super().__init__(dataset_type, thread_index)

        def open(self, filename):
            super().open(filename)
            return np.fromfile(filename, "<i8")

        def close(self, filename):
            super().close(filename)

        def get_sample(self, filename, sample_index):
            super().get_sample(filename, sample_index)
            return self.open_file_map[filename][..., sample_index], self.image_idx

        def finalize(self):
            return super().finalize()

    [(values, indexes)] = Loader(stoker.open(folder / "part-0.num", reader=Styled, samples_per_file=7), 7)
    assert values.tolist() == indexes.tolist() == list(range(7)) and not caplog.records
