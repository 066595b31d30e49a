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
from stoker.tools.profiling.unread import unread_files

PIPELINE = """
import types
import numpy as np
import stoker
from PIL import Image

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

def gather(rows):
    calls.append(len(rows))
    return np.array([row["x"] for row in rows])

def loader():
    return stoker.Loader(stoker.from_arrays({"x": np.arange(90)}), 3, collate_fn=gather)

def by_length():
    data = stoker.from_arrays({"ids": [[1] * (1 + row % 5) for row in range(100)]})
    return stoker.Loader(data, stoker.ByLength("ids", max_tokens=32), collate_fn=stoker.Pad(multiple_of=8))

def foreign():
    return types.SimpleNamespace(dataset=[1], batch_size=1)

def labels():
    return stoker.open("m.csv").map(lambda batch: batch)

def loaded():
    return stoker.open("m.csv").load("file", root=".").map(stoker.images.Decode("file", size=8))

def by_hand():
    return stoker.open("m.csv").map_rows(lambda row: row | {"pixels": np.asarray(Image.open(row["file"]))})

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


def test_a_loader_gives_its_batching_and_its_collate_fn(run):
    untuned = TIMED.replace("-b 4", "")
    assert "batch_size=3, shuffle=True, collate_fn=gather" in run(f"profile --dataset own_pipeline:loader {untuned}")
    assert set(sys.modules["own_pipeline"].calls) == {3}
    assert "batch_size=4," in run(f"profile --dataset own_pipeline:loader {TIMED}")
    shown = run(f"profile --dataset own_pipeline:by_length {untuned}")
    assert (
        "batch_size=ByLength(" in shown
        and "collate_fn=Pad(multiple_of=8)" in shown
        and "of the padded columns" in shown
    )
    assert "Rows 90" in run("inspect --dataset own_pipeline:loader")
    assert not other_batches(stoker.from_arrays([1] * 9), Settings(stoker.ByLength("x", max_rows=1)), False, 1)


def test_a_table_of_paths_gets_no_verdict_on_its_files(run, tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.tools.profiling.study._KEEPS_UP", 1)
    write_folder(tmp_path / "photos", image(), "JPG")
    (tmp_path / "m.csv").write_text("file,label\n" + "".join(f"photos/{row}.JPG,1\n" for row in range(8)))
    for choice in ("m.csv", "m.csv --no-decode", "--dataset own_pipeline:labels"):
        shown = run(f"profile {choice} --step 0.001 {TIMED}")
        assert "the images that 'file' names were not read or decoded" in shown and "keeps up" not in shown
        assert "--dataset" in shown and ".load('file', root=...)" in shown
        assert "verdict inconclusive" in (tmp_path / "report/report.html").read_text()
    for choice in ("m.csv -c label", "photos", "--dataset own_pipeline:loaded", "--dataset own_pipeline:by_hand"):
        shown = run(f"profile {choice} --step 0.001 {TIMED}")
        assert "keeps up" in shown and "not read" not in shown


def test_paths_are_found_in_addresses_lists_and_records(tmp_path):
    columns = {
        "url": ["https://example.com/a.png?size=2", None, "s3://bucket/b.webp"],
        "frames": [["a.jpg", "b.jpg"], ["c.jpg"], []],
        "speech": [{"bytes": None, "path": "a.flac"}] * 3,
        "caption": ["see a.jpg", "a dog", "a cat"],
        "embedding": [[0.5, 1.5]] * 3,
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    table = stoker.open(tmp_path / "t.parquet")
    assert unread_files(table, {}) == {"url": "images", "frames": "images", "speech": "audio"}
    assert unread_files(table, {"image": "images"}) == {"speech": "audio"}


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
        ("--dataset own_pipeline:foreign", TypeError, "return its dataset"),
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
