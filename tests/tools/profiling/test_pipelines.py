"""`profile` and `inspect` on the user's own pipeline, and on images and audio."""

import io
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from PIL import Image
from typer.testing import CliRunner

import stoker
from stoker.tools.cli import app
from stoker.tools.profiling.settings import Settings, other_batches, same_batches

PIPELINE = """
import numpy as np
import stoker

calls = []

def widen(batch):
    calls.append(len(batch["x"]))
    return {"wide": np.zeros((len(batch["x"]), 3), "float32")}

def make(rows=100):
    return stoker.from_arrays({"x": np.arange(rows)}).map(widen)

def filtered():
    return make().filter(lambda batch: batch["wide"][:, 0] == 0)

def stream():
    return stoker.from_iterable(lambda: ({"x": row} for row in range(100))).map(widen)

def photos():
    return stoker.open("photos")

def loader():
    return stoker.Loader(make(), 4)

def parts():
    return make().split([0.5, 0.5])

def broken():
    return stoker.open("absent.csv")
"""
# No machine is too slow for this, and the fixture ends each run after a few steps.
TIMED = "--no-tune -b 4 --seconds 600 --out report"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Give a function that runs a command line in a folder with `own_pipeline.py`, and returns its output."""
    (tmp_path / "own_pipeline.py").write_text(PIPELINE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("stoker.tools.profiling.trial._MOST_STEPS", 8)

    def run(line):
        done = CliRunner().invoke(app, line.split(), catch_exceptions=False, env={"COLUMNS": "400"})
        assert done.exit_code == 0, done.output
        return " ".join(done.output.split())

    yield run
    sys.modules.pop("own_pipeline", None)


def image(format="JPEG"):
    Image.new("RGB", (40, 30), "red").save(stream := io.BytesIO(), format)
    return stream.getvalue()


def clip(format="WAV"):
    soundfile.write(stream := io.BytesIO(), np.zeros(8000), 8000, format=format)
    return stream.getvalue()


def write_folder(folder, content, extension):
    folder.mkdir()
    for number in range(8):
        (folder / f"{number}.{extension}").write_bytes(content)


@pytest.mark.parametrize("function", ["make", "filtered", "stream"])
def test_the_users_maps_are_timed_and_named(function, run, tmp_path):
    shown = run(f"profile --dataset own_pipeline:{function} {TIMED}")
    assert "wide float32[3]" in shown and "What was timed: reading, the function widen" in shown
    assert sum(sys.modules["own_pipeline"].calls) >= 32
    assert f"Profile of own_pipeline:{function}" in (tmp_path / "report/report.html").read_text()


def test_inspect_takes_a_function_with_its_arguments_or_a_reader(run, tmp_path):
    for module in ("own_pipeline", "own_pipeline.py"):
        assert "Rows 7 Columns wide float32[3]" in run(f"inspect --dataset {module}:make -o rows=7")
    from tests.readers.plugins import write

    write(tmp_path / "data", [5, 6])
    assert "11 samples, read by" in run("inspect data --reader tests.readers.plugins.Numbers")


def test_images_are_decoded_unless_that_is_turned_off(run, tmp_path):
    write_folder(tmp_path / "photos", image(), "jpg")
    shown = run(f"profile photos {TIMED}")
    assert "image uint8[224, 224, 3]" in shown and "timed: reading, decoding 'image' to random 224 × 224 crops" in shown
    for choice in ("photos --no-decode", "--dataset own_pipeline:photos"):
        assert "without decoding the images in 'image'" in run(f"profile {choice} {TIMED}")
    assert "image object" in run("inspect photos") and "uint8[32, 32, 3]" in run("inspect photos --image-size 32")
    (tmp_path / "photos/3.jpg").write_bytes(image()[:100])
    with pytest.raises(stoker.DataError, match=r"3\.jpg"):
        run(f"profile photos {TIMED}")


def test_audio_is_decoded(run, tmp_path):
    write_folder(tmp_path / "clips", clip(), "wav")
    shown = run(f"profile clips {TIMED}")
    assert "audio float32[*]" in shown and "decoding 'audio' to clips of at most 30 s at 16,000 Hz" in shown


def test_files_inside_tables_and_shards_are_found_by_their_content(run, tmp_path):
    pictures = {kind: image(kind) for kind in ("JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "PPM", "JPEG2000")}
    sounds = {kind: clip(kind) for kind in ("WAV", "FLAC", "OGG", "MP3")}
    columns = {name: [content] for name, content in (pictures | sounds).items()}
    others = {"hub": [{"bytes": image(), "path": "a.jpg"}], "blob": [b"BMW"], "text": ["ID3"]}
    pq.write_table(pa.table(columns | others), tmp_path / "t.parquet")
    shown = run("inspect t.parquet --decode")
    assert all(f"{name} uint8[224, 224, 3]" in shown for name in [*pictures, "hub"])
    assert all(f"{name} float32[*]" in shown for name in sounds) and "blob object text object" in shown
    with tarfile.open(tmp_path / "s.tar", "w") as shard:
        (member := tarfile.TarInfo("0.jpg")).size = len(image())
        shard.addfile(member, io.BytesIO(image()))
    assert "jpg uint8[224, 224, 3]" in run("inspect s.tar --decode")


def test_threads_and_processes_are_tried_for_the_users_maps_alone():
    files = stoker.from_arrays({"image": [image()]})
    for step, is_users in ((dict, True), (stoker.images.Decode(size=8), False)):
        tried = same_batches(files.map(step), Settings(1), False)
        assert any(isinstance(one.workers, stoker.Processes) for one in tried) == is_users
    stream = stoker.from_iterable(lambda: range(9))
    assert [one.batch_size for one in other_batches(stream, Settings(1, stoker.Shuffle()), False, 1)] == [4]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ("", ValueError, "either the data's paths, or --dataset"),
        ("x.npy --dataset own_pipeline:make", ValueError, "either the data's paths, or --dataset"),
        ("--dataset own_pipeline.make", ValueError, "written MODULE:FUNCTION"),
        ("--dataset no_such_module:make", ImportError, "no_such_module"),
        ("--dataset own_pipeline:other", ImportError, "no attribute 'other'"),
        ("--dataset own_pipeline:loader", TypeError, "return its dataset"),
        ("--dataset own_pipeline:parts", TypeError, "several datasets"),
        ("--dataset own_pipeline:broken", FileNotFoundError, r"at line \d+ of .*own_pipeline.py"),
        ("--dataset own_pipeline:make --format csv", ValueError, "--format is for paths"),
        ("x.npy --image-size 8", ValueError, "no column holds any"),
        ("x.npy --image-size 8 --no-decode", ValueError, "cannot go with --no-decode"),
    ],
)
def test_bad_choices_say_what_to_do(options, error, message, run):
    np.save("x.npy", np.zeros(3))
    with pytest.raises(error, match=message):
        run(f"inspect {options}")
