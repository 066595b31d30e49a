"""Whole runs, whose verdicts are asserted only where no load on the machine could change them."""

import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from stoker.tools.bench.launch import Command
from stoker.tools.bench.order import Share
from stoker.tools.bench.run import bench
from stoker.tools.bench.settings import Settings
from stoker.tools.bench.usage import Counter, Ticks

READERS = """
import fcntl, os, subprocess, sys, time
import numpy as np
import stoker

class Late(stoker.FormatReader):
    def get_sample(self, filename, sample_index):
        time.sleep(0.1)
        with open(filename, "rb") as file:
            return file.read()

class Queued(Late):
    def get_sample(self, filename, sample_index):
        with open(__file__) as device:
            fcntl.flock(device, fcntl.LOCK_EX)
            return super().get_sample(filename, sample_index)

class Computes(stoker.FormatReader):
    def get_sample(self, filename, sample_index):
        start = time.thread_time()
        while time.thread_time() - start < 0.05:
            pass

BURN = "import sys, time\\nfor _ in sys.stdin:\\n end = time.process_time() + 0.05\\n" + (
    " while time.process_time() < end: pass\\n print(flush=True)"
)

class Spawns(stoker.FormatReader):
    def get_sample(self, filename, sample_index):
        subprocess.run([sys.executable, "-S", "-c", BURN], input=b"\\n", capture_output=True)

class Serves(stoker.FormatReader):
    child = None
    def get_sample(self, filename, sample_index):
        self.child = self.child or subprocess.Popen([sys.executable, "-S", "-c", BURN], 0, stdin=-1, stdout=-1)
        self.child.stdin.write(b"\\n")
        self.child.stdout.readline()
    def finalize(self):
        if self.child:
            self.child.communicate()
            self.child = None

class Idle(stoker.FormatReader):
    def get_sample(self, filename, sample_index):
        pass

class Repeats(stoker.FormatReader):
    def get_sample(self, filename, sample_index):
        self.first = getattr(self, "first", filename)
        with open(self.first, "rb") as file:
            return file.read()

class Frames(stoker.FormatReader):
    extensions = (".frm", ".frames")
    def open(self, filename):
        return open(filename, "rb", buffering=0)
    def count(self, filename):
        return os.fstat(self.open_file_map[filename].fileno()).st_size // 4096
    def get_sample(self, filename, sample_index):
        frame = os.pread(self.open_file_map[filename].fileno(), 4096, 4096 * sample_index)
        with open("frames.log", "a") as log:
            log.write(f"{np.frombuffer(frame, np.int64)[0]}\\n")
"""


@pytest.fixture
def reader(run):
    Path("advised.py").write_text(READERS)

    def go(name, **keys):
        keys = {"dataset__num_files_train": 8, "reader__batch_size": 1, "train__computation_time": 0.01} | keys
        return run(reader__reader_classname=f"advised.{name}", **keys)["verdict"]

    yield go
    sys.modules.pop("advised", None)


def rate(verdict):
    return verdict["measurement"]["samples_per_second"]


def test_a_late_reader_misses_and_check_exits_with_1(reader, words):
    keys = {"reader__reader_classname": "advised.Late", "reader__batch_size": 1, "train__computation_time": 0.01}
    command = [sys.executable, "-m", "stoker", "bench", "--check", *words(reader__read_threads=0, **keys)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "Miss: " in done.stdout and "Set reader.read_threads=" in done.stdout
    page = Path("out/report.html").read_text()
    assert all(words in page for words in ("verdict failed", "MiB/s needed", "CPU use", "Read latency", "Depth"))


def test_check_exits_with_3_if_nothing_is_proved(words):
    command = [sys.executable, "-m", "stoker", "bench", *words(reader__batch_size=8, train__computation_time=0.001)]
    assert subprocess.run([*command, "--check"], capture_output=True).returncode == 3
    assert "verdict inconclusive" in Path("out/report.html").read_text()
    assert subprocess.run(command, capture_output=True).returncode == 0


def test_a_pass_needs_bytes_from_the_storage(run, reader):
    easy = {"metric__au": 0, "reader__batch_size": 1, "train__computation_time": 0.001}
    easy["dataset__record_length_bytes"] = 1 << 20
    assert "Pass --cold" in run(**easy)["verdict"]["advice"][0]
    try:
        assert run(options={"cold": True}, **easy)["verdict"]["outcome"] == "pass"
    except ValueError as error:
        assert "honour" in str(error)
        pytest.skip("the temporary folder is in memory")
    idle = reader("Idle", options={"cold": True}, **easy)
    assert idle["outcome"] == "inconclusive" and "The plugin read" in idle["advice"][0]
    repeats = reader("Repeats", options={"cold": True}, **easy)
    assert "were read again" in repeats["advice"][0] or not repeats["setup"]["cacheable"]


@pytest.mark.slow
def test_more_readers_hide_a_known_latency(reader):
    first = reader("Late", dataset__num_files_train=24, reader__read_threads=2, train__computation_time=0.02)
    assert first["outcome"] == "miss" and "has room" in first["advice"][0]
    assert 0.1 <= first["measurement"]["latency"] < 0.2 and 1.5 < first["measurement"]["depth"] <= 2
    threads = int(re.search(r"read_threads=(\d+)", first["advice"][0])[1])
    second = reader("Late", dataset__num_files_train=48, reader__read_threads=threads, train__computation_time=0.02)
    assert rate(second) > 1.5 * rate(first)


@pytest.mark.slow
def test_reads_that_queue_call_for_faster_storage(reader, monkeypatch):
    monkeypatch.setattr(Ticks, "now", Ticks)  # as on an idle machine
    verdict = reader("Queued", dataset__num_files_train=16, reader__read_threads=4)
    assert verdict["outcome"] == "miss" and "faster storage" in verdict["advice"][0]


@pytest.mark.slow
def test_a_reader_that_computes_is_told_so(reader):
    verdict = reader("Computes", dataset__num_files_train=16)
    assert verdict["outcome"] == "miss" and "not the storage" in verdict["advice"][0]


@pytest.mark.parametrize(("name", "readers"), [("Spawns", 0), ("Serves", 1)])
def test_the_cpu_time_of_a_readers_child_processes_counts(reader, name, readers):
    assert reader(name, reader__read_threads=readers)["measurement"]["cpu_time"] > 0.04


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of waits for a CPU")
def test_other_threads_waits_for_a_cpu_count_and_outlast_them(monkeypatch):
    (helper := threading.Thread(target=(done := threading.Event()).wait)).start()
    waits = {
        f"/proc/self/task/{own}/schedstat": b"1 2000000000 1" for own in (helper.native_id, threading.get_native_id())
    }
    monkeypatch.setattr("stoker.tools.bench.usage._read", lambda path: waits.get(path, b""))
    during = (counter := Counter()).helpers()
    done.set()
    helper.join()
    assert during.queued == counter.helpers().queued == 2
    assert 0 < (ticks := Ticks.now()).busy <= ticks.total


@pytest.mark.parametrize(("ranks", "sampler"), [(1, "index"), (2, "iterative")])
def test_a_plugin_brings_its_own_extensions_and_counts(reader, ranks, sampler):
    Path("frames/train/more").mkdir(parents=True)
    Path("frames/train/notes.txt").write_text("no data")
    frames = np.arange(24).repeat(512).reshape(24, -1)
    for name, part in zip(("a.frm", "b.FRM", "c.frm", "more/d.frames"), np.split(frames, [1, 8, 8]), strict=True):
        part.tofile(f"frames/train/{name}")
    Path("own.yaml").write_text(
        "dataset: {data_folder: frames}\ntrain: {epochs: 2}\noutput: {folder: out}\nreader: {reader_classname: "
        f"advised.Frames, batch_size: 2, read_threads: 0, file_shuffle: seed, data_loader_sampler: {sampler}}}"
    )
    assert bench(Command(["workload=own.yaml"], ranks=ranks)) == "measured"
    assert sorted(map(int, Path("frames.log").read_text().split())) == sorted([*range(24)] * 2)
    with pytest.raises(ValueError, match="cannot generate frm files"):
        bench(Command(["workload=own.yaml", "++workload.dataset.format=frm", "++workload.workflow.generate_data=True"]))


@pytest.mark.parametrize("sampler", ["index", "iterative"])
def test_counted_files_are_shuffled_within_each_rank(sampler):
    starts = np.append(0, np.random.default_rng(0).integers(0, 9, 30).cumsum())
    keys = {"file_shuffle": "seed", "sample_shuffle": "seed", "data_loader_sampler": sampler}
    settings = Settings(num_files_train=30, counted_train=int(starts[-1]), **keys)
    for rank in range(3):
        share = Share(settings, settings.train, list(map(str, range(30))), rank, 3, starts=starts)
        first, second = (share.at(epoch, np.arange(share.steps)) for epoch in (1, 2))
        assert first.tolist() != second.tolist() and sorted(first) == sorted(second) == list(share.samples)
        assert all((items < share.count(path)).all() for path, items in share.by_file(first))
