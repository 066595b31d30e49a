import json
import re
import threading

import numpy as np
import pytest
from typer.testing import CliRunner

import stoker
from stoker.tools.cli import app
from stoker.tools.profiling.settings import Settings
from stoker.tools.profiling.trial import measure
from tests.readers.plugins import Numbers, write
from tests.tools.test_cli import command


def profile(*arguments):
    done = CliRunner().invoke(app, ["profile", *map(str, arguments)], catch_exceptions=False, env={"COLUMNS": "300"})
    assert done.exit_code == 0, done.output
    return " ".join(done.output.split())


def test_it_gives_a_speed_a_limit_a_report_and_a_trace(tmp_path):
    (tmp_path / "data").mkdir()
    np.save(tmp_path / "data/[bold]<b>.npy", np.zeros((5000, 4)))
    shown = command("profile", tmp_path / "data", "--seconds", 2, "-b", 50)
    assert re.search(r"The loader gives [\d,]+ rows/s\. The limit is ", shown) and "Rows 5,000" in shown
    assert "Loader batch_size=50, shuffle=True" in shown
    report, trace = re.search(r"Report: (\S+) Trace: (\S+)", shown).groups()
    with open(report) as page, open(trace) as events:
        assert "[bold]&lt;b&gt;.npy</h1>" in page.read()
        assert "wait" in {event["name"] for event in json.load(events)["traceEvents"]}
    assert len(list((tmp_path / "data").iterdir())) == 1


def test_a_reader_in_the_current_folder_runs_with_its_options_and_a_step(tmp_path, monkeypatch):
    write(tmp_path / "data", [8, 8])
    (tmp_path / "profiled_reader.py").write_text(
        "import stoker\n"
        "class Own(stoker.FormatReader):\n"
        "    def __init__(self, width): self.width = width\n"
        "    def get_sample(self, filename, sample_index): return {'x': [0.5] * self.width}\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "data")
    options = "--samples-per-file 8 -o width=3 --step 0.01 --seconds 1 --no-tune --no-shuffle --out here"
    shown = profile("data", "--reader", "profiled_reader.Own", *options.split())
    assert "a step of 10 ms" in shown and "x float32[3]" in shown and "Tried" not in shown and "Shuffle" not in shown
    computes = [
        one for one in json.loads((tmp_path / "here/trace.json").read_text())["traceEvents"] if one["name"] == "compute"
    ]
    assert computes and min(one["dur"] for one in computes) > 9_900


def test_it_takes_tokens_and_ranks(tmp_path):
    np.arange(5000, dtype="u2").tofile(tmp_path / "t.bin")
    options = "--seq-len 16 -o dtype=uint16 -c inputs --world-size 2 --workers 1 --prefetch 4 --seconds 1 --no-tune"
    shown = profile(tmp_path / "t.bin", *options.split())
    assert "workers=1, prefetch=4, world_size=2" in shown and "inputs int64[16]" in shown and "targets" not in shown


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--seconds 0", "--seconds must be finite and longer than a step"),
        ("--seconds nan", "--seconds must be finite"),
        ("--step 30", "longer than a step, which is 30 s"),
        ("--processes 2", "--processes runs a --reader"),
        ("--mode blocks --no-shuffle", "cannot go with --no-shuffle"),
        ("--mode sideways", "mode must be one of"),
        ("--prefetch lots", "prefetch must be a positive size"),
        ("--seq-len 4 --reader a.B", "--reader is for files of rows"),
        ("--samples-per-file 3", "samples_per_file is for a reader"),
        ("", "no rows"),
    ],
)
def test_bad_options_say_what_to_do(tmp_path, options, message):
    np.save(tmp_path / "x.npy", np.zeros(5 * bool(options)))
    with pytest.raises(ValueError, match=message):
        profile(tmp_path / "x.npy", *options.split())


def test_a_trial_counts_the_rows_of_the_steps_that_it_timed():
    trial = measure(stoker.from_arrays(np.arange(70)), Settings(7), 0, 0.001, 0.1, 60, lambda rate: None)
    assert trial.total.rows == 7 * len(trial.steps) > trial.stats.rows == 7 * trial.stats.batches > 0
    timed = slice(-trial.stats.batches, None)
    assert trial.rate == pytest.approx(trial.stats.rows / (trial.steps.wait + trial.steps.compute)[timed].sum())


@pytest.mark.parametrize("good", [0, 6])
def test_a_reader_that_hangs_is_given_up(tmp_path, good):
    release = threading.Event()

    class Hanging(Numbers):
        def get_sample(self, filename, sample_index):
            return sample_index if sample_index < good else release.wait(60)

    try:
        trial = measure(stoker.open(write(tmp_path, [9]), reader=Hanging), Settings(2), 0, 0, 60, 1.5, lambda _: None)
    finally:
        release.set()
    assert (trial and trial.stats.rows) == (good or None)


def test_a_readers_error_arrives_as_it_is(tmp_path):
    with pytest.raises(KeyError, match="unlucky"):
        profile(write(tmp_path, [20]), "--reader", "tests.readers.plugins.Faulty", "-o", "samples_per_file=20")
