"""`workers=Processes(n)`."""

import gc
import os
import signal
import sqlite3
import subprocess
import sys
import textwrap
import threading
import time
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import stoker
from stoker import ByLength, Loader, Packed, Processes, Shuffle
from tests.doubles import Blocks, Documents, Items, Numbers, eventually, ids, noisy, plain
from tests.support import ROOT, few_blocks, run_python


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def shared_bytes():
    """In the arenas that this process has open."""
    files = [path for path in Path("/proc/self/fd").iterdir() if path.exists() and "memfd:stoker" in os.readlink(path)]
    return sum({status.st_ino: status.st_blocks * 512 for status in map(os.stat, files)}.values())


class Big:
    def __len__(self):
        return 60

    def __getitem__(self, row):
        return {"id": row, "x": np.full(50_000, row, np.int32), "pid": os.getpid()}


@pytest.mark.parametrize("batch_size", [7, ByLength("tokens", max_tokens=40), Packed("tokens", 16, 2)])
def test_batches_and_states_are_those_of_an_inline_run(batch_size):
    chunked = stoker.Dataset(Documents(np.arange(200) % 9 + 1, 5)).map_rows(noisy, random=True)
    direct = stoker.Dataset(Documents([3, 8] * 9, None, 500)).map_rows(noisy, random=True)
    data = stoker.mix([chunked.resample(np.arange(200) % 3), stoker.mix([direct, chunked], [1, 2])], [3, 2]).map(dict)
    options = {"shuffle": Shuffle(6000), "epochs": 2, "rank": 1, "world_size": 2}
    inline = Loader(data, batch_size, workers=0, **options)
    with few_blocks(), Loader(data, batch_size, workers=Processes(2), **options) as loader:
        batches, states = zip(*((batch, inline.state_dict()) for batch in inline), strict=True)
        assert plain(islice(loader, 5)) == plain(batches[:5]) and loader.state_dict() == states[4]
        loader.load_state_dict(states[9])
        assert plain(loader) == plain(batches[10:])


def test_sources_stay_in_the_loaders_process_and_are_decoded_once():
    source = Blocks([20] * 50)
    source.lock = threading.Lock()
    with (
        few_blocks(),
        Loader(stoker.Dataset(source).map(dict), 16, shuffle=Shuffle(20_000), workers=Processes(2)) as loader,
    ):
        assert sorted(ids(loader)) == list(range(1000))
        assert loader.stats().decode_ratio < 1.3 and 1000 <= source.rows_read <= 1400
    direct = Numbers(10)
    assert ids(Loader(direct, 4, workers=Processes(1))) == list(range(10)) and not direct.reads


def test_workers_last_through_epochs_and_breaks_and_batches_outlast_them(our_threads):
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    loader = Loader(Big(), 2, shuffle=True, workers=Processes(2), output="torch", prefetch=4)
    kept = [batch["x"][:, 5:9] for batch in islice(loader, 6)]
    stamps = [part.clone() for part in kept]
    pids = {pid for _ in range(3) for pid in ids(loader, "pid")}
    assert len(pids) == 2 and os.getpid() not in pids
    assert 6 * 400_000 <= shared_bytes() < 40 * 400_000
    loader.close()
    assert not any(map(alive, pids)) and not our_threads() and shared_bytes() < 7 * 410_000
    kept[0] += 1
    assert all((part == stamp + (part is kept[0])).all() for part, stamp in zip(kept, stamps, strict=True))
    del kept
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) == before


def test_a_script_with_no_guard_sends_its_closures_and_gets_its_own_classes_back():
    code = """
        import collections, dataclasses, numpy as np, stoker
        print("once")
        Row = collections.namedtuple("Row", "x y")
        @dataclasses.dataclass
        class Batch:
            rows: list
        class Odd(Exception):
            def __init__(self, row, why):
                super().__init__(f"{row} is {why}")
                self.row = row
        def make(scale):
            class Rows:
                table = np.arange(100_000)
                def __len__(self): return 5
                def __getitem__(self, row):
                    if row == 4: raise Odd(row, "odd")
                    return Row(int(self.table[row]) * scale, "a")
            return Rows()
        try:
            for batch in stoker.Loader(make(3), 2, collate_fn=lambda rows: Batch(rows), workers=stoker.Processes(1)):
                print(type(batch) is Batch, type(batch.rows[0]) is Row, batch.rows[1].x)
        except Odd as error:
            print(error, error.row, "row 4 of" in error.__notes__[0], "__getitem__" in error.__notes__[-1])
    """
    assert run_python(code).splitlines() == ["once", "True True 3", "True True 9", "4 is odd 4 True True"]


def test_a_failure_arrives_in_its_turn_and_names_the_file(tmp_path, caplog, our_threads):
    def check(row):
        if row["data"] == 13:
            error = KeyError("bad")
            error.lock = threading.Lock()
            raise error
        return {"id": row["data"], "pid": os.getpid()}

    np.save(tmp_path / "x.npy", np.arange(40))
    data, seen = stoker.open(tmp_path / "x.npy").map_rows(check), []
    with pytest.raises(KeyError, match=r"row 13 of .*x\.npy"):
        seen.extend(loader := Loader(data, 4, workers=Processes(2)))
    assert ids(seen) == list(range(12)) and loader.state_dict()["position"] == 12
    assert not any(map(alive, ids(seen, "pid"))) and not our_threads()
    assert len(ids(Loader(data, 4, workers=Processes(1), skip_errors=1))) == 39 and "skipped row 13" in caplog.text


@pytest.mark.parametrize(
    ("end", "message"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL.* memory ran out"),
        (lambda: os.kill(os.getpid(), signal.SIGSEGV), "SIGSEGV.* compiled code"),
        (lambda: os._exit(3), "exited with status 3"),
    ],
)
def test_a_death_is_reported_even_while_another_worker_is_stuck(end, message):
    data = stoker.Dataset(Items(2)).map_rows(lambda row: end() if row["id"] else time.sleep(1000))
    with pytest.raises(stoker.WorkerError, match=message):
        list(Loader(data, 1, workers=Processes(2), timeout=30))


def test_an_object_may_fill_one_buffer_again_and_again():
    class Refilled:
        buffer = np.zeros(2, np.int64)

        def __len__(self):
            return 400

        def __getitem__(self, rows):
            self.buffer[:] = rows
            return {"id": self.buffer}

    assert ids(Loader(stoker.Dataset(Refilled(), batched=True), 2, workers=Processes(1))) == list(range(400))


def test_a_huge_buffer_that_follows_small_batches_may_be_filled_again_too():
    class Refilled:
        buffer = np.zeros(2 << 20, np.int64)

        def __len__(self):
            return 100

        def __getitem__(self, rows):
            self.buffer[0] = rows[0]
            return {"id": self.buffer if rows[0] % 30 > 27 else self.buffer[:1]}

    loader = Loader(stoker.Dataset(Refilled(), batched=True), 1, workers=Processes(1))
    assert [batch["id"][0] for batch in loader] == list(range(100))


def test_what_cannot_be_sent_is_named():
    items, lock = Items(3), threading.Lock()
    items.parts = {"db": [sqlite3.connect(":memory:")]}
    with pytest.raises(TypeError, match=r"Items\.parts\['db'\]\[0\], which is a Connection, cannot be sent"):
        list(Loader(items, 1, workers=Processes(1)))
    items.parts["db"][0].close()
    with pytest.raises(TypeError, match="'s variable lock, which is a lock"):
        list(Loader(stoker.Dataset(Items(3)).map(lambda batch: lock and batch), 1, workers=Processes(1)))
    with pytest.raises(TypeError, match="must be picklable to leave a worker"):
        list(Loader(Items(3), 1, collate_fn=lambda rows: threading.Lock(), workers=Processes(1)))
    with pytest.raises(ValueError, match="at least 1"):
        Processes(0)


def test_a_stuck_worker_times_out_and_is_ended_at_close(our_threads):
    data = stoker.Dataset(Items(2)).map_rows(lambda row: time.sleep(1000))
    with Loader(data, 1, workers=Processes(1), timeout=0.5) as loader, pytest.raises(TimeoutError) as failure:
        list(loader)
    assert "Items" in str(failure.value) and not our_threads()
    assert not alive(int(str(failure.value).split()[-1]))


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL, signal.SIGINT])
def test_nothing_is_left_when_the_trainer_is_ended(ending):
    code = """
        import os, time, stoker
        def slow(row):
            os.write(1, b"%d\\n" % os.getpid())
            time.sleep(1000)
        list(stoker.Loader(stoker.Dataset(range(9)).map_rows(slow), 1, workers=stoker.Processes(2)))
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, cwd=ROOT) as trainer:
        pids = [int(trainer.stdout.readline()) for _ in range(2)]
        trainer.send_signal(ending)
        eventually(lambda: not any(map(alive, [trainer.pid, *pids])), seconds=5)


@pytest.mark.parametrize("limit", ["FSIZE, (1 << 20,) * 2", "AS, (8 << 30,) * 2"])
def test_without_shared_memory_batches_come_down_the_socket(limit):
    code = f"""
        import resource, stoker
        from tests.runner.processes.test_workers import Big, shared_bytes
        resource.setrlimit(resource.RLIMIT_{limit})
        for batch in stoker.Loader(Big(), 10, workers=stoker.Processes(1)):
            assert (batch["x"] == batch["id"][:, None]).all() and not shared_bytes()
    """
    run_python(code)


def test_memory_does_not_multiply_by_workers():
    def private(pid):
        return int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0]) << 10

    class Table:
        values = np.ones((1000, 25_000), np.float32)

        def __len__(self):
            return 1000

        def __getitem__(self, row):
            return {"sum": self.values[row].sum()}

    strings = stoker.from_arrays({"text": [str(row) for row in range(2_000_000)]})
    for data, size in ((strings, 10_000), (stoker.Dataset(Table()), 50)):
        stamped = data.map(lambda batch: {"pid": np.full(len(next(iter(batch.values()))), os.getpid())})
        with Loader(stamped, size, shuffle=True, workers=Processes(2), epochs=3) as loader:
            pids = {int(batch["pid"][0]) for batch in loader}
            assert max(map(private, pids)) < 60 << 20


@pytest.mark.parametrize(("work", "bound"), [(lambda: sum(range(100_000)), True), (lambda: time.sleep(0.003), False)])
def test_stats_say_when_processes_would_help(work, bound):
    loader = Loader(
        stoker.from_arrays({"id": np.arange(100)}).map_rows(lambda row: (work() and row) or row), 5, workers=2
    )
    list(loader)
    assert loader.stats().gil_bound == bound == ("Processes(n)" in str(loader.stats()))
