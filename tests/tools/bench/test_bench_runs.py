import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from stoker.tools.bench.metrics import Block
from stoker.tools.bench.ranks import RankError
from stoker.tools.bench.settings import Settings
from tests.support import run_python

PLUGINS = """
import os, time
import numpy as np
import stoker.readers
from dlio_benchmark.common.constants import MODULE_DATA_READER
from dlio_benchmark.data_loader.base_data_loader import BaseDataLoader
from dlio_benchmark.reader.reader_factory import ReaderFactory
from dlio_benchmark.reader.reader_handler import FormatReader
from dlio_benchmark.utils.utility import DLIOMPI, Profile

dlp = Profile(MODULE_DATA_READER)

def note(*words):
    with open("calls", "a") as file:
        file.write(" ".join(map(str, words)) + "\\n")

class Reader(FormatReader):
    @dlp.log_init
    def __init__(self, dataset_type, thread_index, epoch):
        super().__init__(dataset_type, thread_index)
    @dlp.log
    def open(self, filename):
        with np.load(filename) as archive:
            return archive["x"]
    def close(self, filename):
        note("close")
    def get_sample(self, filename, sample_index):
        dlp.update(image_size=self.open_file_map[filename][..., sample_index].nbytes)
        note("sample", self.thread_index, os.path.basename(filename), sample_index)
    def next(self):
        note("iterative")
        yield from super().next()
    def read_index(self, image_idx, step):
        note("index")
        return super().read_index(image_idx, step)
    def finalize(self):
        note("finalize")

class Slow(FormatReader):
    def get_sample(self, filename, sample_index):
        dlp.update(image_size=1 << 30)
        time.sleep(0.04)

class Dies(FormatReader):
    def get_sample(self, filename, sample_index):
        if DLIOMPI.get_instance().rank():
            os._exit(9)

class Fails(FormatReader):
    def get_sample(self, filename, sample_index):
        assert not DLIOMPI.get_instance().rank(), "out of luck"

class Own(stoker.readers.NPZReader):
    def __init__(self):
        super().__init__()
    def open(self, filename):
        return open(filename, "rb")
    def get_sample(self, filename, sample_index):
        return self.open_file_map[filename].read()

class Loader(BaseDataLoader):
    def __init__(self, format_type, dataset_type, epoch):
        super().__init__(format_type, dataset_type, epoch, None)
    def read(self):
        self.reader = ReaderFactory.get_reader(
            type=self.format_type, dataset_type=self.dataset_type, thread_index=-1, epoch_number=1)
    def next(self):
        return self.reader.next()
"""
MODULE = "dlio_benchmark.plugins.experimental.mine"


@pytest.fixture
def plugin(run, tmp_path):
    folder = tmp_path / "elsewhere/dlio_benchmark/plugins/experimental"
    (folder / "configs/workload").mkdir(parents=True)
    (folder / "configs/workload/mine.yaml").write_text("defaults: [default]")
    (folder / "mine.py").write_text(PLUGINS)

    def go(name, key="reader__reader_classname", ranks=1, **keys):
        options = {"config_dir": str(folder / "configs"), "ranks": ranks}
        return run("workload=mine", options=options, **{key: f"{MODULE}.{name}"}, **keys)

    yield go
    for name in [name for name in sys.modules if name.startswith("dlio_benchmark")]:
        del sys.modules[name]


@pytest.mark.parametrize(("sampler", "workers"), [("index", 2), ("iterative", 2), ("index", 0), ("iterative", 0)])
def test_a_dlio_reader_reads_each_sample_once_an_epoch(plugin, sampler, workers):
    keys = {"reader__data_loader_sampler": sampler, "reader__read_threads": workers, "reader__sample_shuffle": "seed"}
    summary = plugin("Reader", dataset__num_samples_per_file=2, train__epochs=2, **keys)
    calls = [line.split() for line in Path("calls").read_text().splitlines()]
    samples = [call for call in calls if call[0] == "sample"]
    assert sorted(call[2:] for call in samples) == sorted(
        [[f"img_{n}_of_8.npz", i] for n in range(8) for i in "01"] * 2
    )
    assert {call[1] for call in samples} == ({"0", "1"} if workers else {"-1"})
    assert {call[0] for call in calls} == {"sample", "close", "finalize", sampler}
    assert 32 * 1024 <= summary["bytes_read"] <= 2 * sum(path.stat().st_size for path in Path("data/train").glob("*/*"))


@pytest.mark.slow
def test_a_reader_of_40_ms_with_a_step_of_20_gives_half(plugin):
    summary = plugin("Slow", dataset__num_files_train=30, reader__batch_size=1, train__computation_time=0.02)
    assert 35 < summary["metric"]["train_au_mean_percentage"] < 56
    assert summary["metric"]["train_au_meet_expectation"] == "fail" and summary["bytes_read"] == 0


def test_the_figures_of_a_block():
    block = Block(1, "block1", 0, 4, 2.0, [0, 1, 1.5], [0.75, 0.25, 0.25], [0.25] * 3, [1, 0.5, 0.5], 600)
    assert block.figures(Settings()) == (50, 6, 300)
    assert block.figures(Settings(exclude_start_steps=1)) == (50, 8, 400)


def test_a_data_loader_and_a_stoker_reader_run(plugin):
    assert (
        plugin("Loader", "reader__data_loader_classname", reader__data_loader_sampler="iterative")["bytes_read"] > 8192
    )
    assert plugin("Own", reader__read_threads=0)["bytes_read"] > 8192


def test_bad_classes_say_where_they_were_looked_for(plugin, run):
    with pytest.raises(ImportError, match="no_such.Reader.*looked for in .*site-packages"):
        run(reader__reader_classname="no_such.Reader")
    assert find_spec("dlio_benchmark") is None
    with pytest.raises(TypeError, match="mine.py. is no reader"):
        plugin("note")
    assert not Path("calls").exists()


def test_a_real_install_is_not_shadowed(plugin, tmp_path):
    (real := tmp_path / "real/dlio_benchmark/common").mkdir(parents=True)
    (real / "constants.py").write_text("MODULE_DATA_READER = 'real'")
    sys.path.append(str(tmp_path / "real"))
    plugin("Reader", reader__read_threads=0)
    assert sys.modules[MODULE].MODULE_DATA_READER == "real"


@pytest.mark.parametrize(("name", "message"), [("Dies", "rank 1 has ended"), ("Fails", "(?s)rank 1 has failed.*luck")])
def test_a_failure_on_one_rank_ends_all(plugin, name, message):
    with pytest.raises(RankError, match=message):
        plugin(name, ranks=2, reader__read_threads=0)


def test_results_checkpoints_and_report(run, capsys):
    keys = {"checkpoint__steps_between_checkpoints": 2, "checkpoint__type": "all_ranks", "reader__batch_size": 1}
    keys |= {"workflow__checkpoint": True, "workflow__evaluation": True, "model__name": "<script>x"}
    summary = run(options={"ranks": 2}, train__epochs=2, train__computation_time=0.01, **keys)
    printed = capsys.readouterr()
    assert (summary["num_accelerators"], summary["bytes_read"], summary["potential_caching"]) == (2, 20 * 1024, [1])
    assert f"[AU] (%): {summary['metric']['train_au_mean_percentage']:.4f} (" in printed.out
    assert "page cache" in printed.err and len(summary["metric"]["eval_au_percentage"]) == 2
    assert list(json.loads(Path("out/1_output.json").read_text())["2"]["load"]) == ["block1", "block2", "eval"]
    assert [path.stat().st_size for path in Path("checkpoints").glob("*/*.pt")] == [10240] * 8
    assert "<script>x" not in Path("out/report.html").read_text()
    assert json.loads(Path("out/trace.json").read_text())["traceEvents"]


@pytest.mark.parametrize(
    ("names", "local"), [("RANK WORLD_SIZE LOCAL_WORLD_SIZE", 2), ("PMI_RANK PMI_SIZE MPI_LOCALNRANKS", 1)]
)
def test_a_launchers_ranks_find_each_other(words, names, local):
    def start(rank, *more):
        env = os.environ | dict(zip(names.split(), map(str, (rank, 2, local)), strict=True))
        return subprocess.Popen(
            [sys.executable, "-m", "stoker", "bench", *words(), *more], env=env, stderr=subprocess.PIPE
        )

    alone = start(0, "--timeout", "0.2")
    assert b"rank 1 did not answer" in alone.communicate()[1] and alone.returncode == 1
    for process in [start(1), start(0)]:
        error = process.communicate()[1]
        assert process.returncode == 0, error
    assert json.loads(Path("out/summary.json").read_text())["num_accelerators"] == 2
    assert not list(Path().glob(".stoker*"))


def test_a_run_imports_nothing_heavy(words, tmp_path):
    code = """
        import os, sys
        from stoker.tools.cli import app
        os.chdir(sys.argv[1])
        app(["bench", *sys.argv[2:]], standalone_mode=False)
        print("heavy:", *{"torch", "h5py", "pyarrow", "PIL", "omegaconf", "matplotlib"} & sys.modules.keys())
    """
    assert run_python(code, tmp_path, *words()).endswith("heavy:\n")


def test_data_of_another_size_than_the_workloads_gets_no_pass(run, capsys):
    run()
    keys = {"workflow__generate_data": False, "dataset__record_length_bytes": 1 << 16, "metric__au": 0.01}
    assert run(train__computation_time=0.001, **keys)["verdict"]["outcome"] == "inconclusive"
    assert "the workload has 64 KiB, so the workload was not measured" in capsys.readouterr().out
