"""`Dataset.load` on local files."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import stoker
from stoker import DataError, Loader
from stoker.storage.roots import MOST_BYTES

NAMES = [f"{number % 3}/é {number}.bin" for number in range(40)]


@pytest.fixture
def root(tmp_path):
    for name in NAMES:
        (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "root" / name).write_text(name)
    (tmp_path / "root2").mkdir()
    (tmp_path / "root2" / "other").write_text("other")
    return tmp_path / "root"


def table(names):
    return stoker.from_arrays({"file": names, "id": np.arange(len(names))})


def is_right(batches):
    pairs = [pair for batch in batches for pair in zip(batch["id"].tolist(), batch["file"], strict=True)]
    return sorted(pairs) == [(number, name.encode()) for number, name in enumerate(NAMES)]


def test_each_row_gets_its_file_in_loaders_flows_and_processes(root):
    data = table(NAMES).load("file", root=root)
    assert data.schema["file"].dtype == object and data[:0]["file"] == []
    assert is_right(Loader(data, 7, shuffle=True)) and is_right(data.batches())
    assert is_right(Loader(table(NAMES).filter(lambda batch: batch["id"] >= 0).load("file", root=root), 7))
    assert is_right(Loader(table(NAMES).map_rows(dict).load("file", root=root), 7))
    with Loader(data.map(dict), 7, workers=stoker.Processes(1)) as loader:
        assert is_right(loader)


def test_paths_may_be_of_any_usual_type_and_spelling(root):
    (root / "link").symlink_to(NAMES[0])
    (root / "a\\b").write_text(NAMES[0])
    spellings = [str(root / NAMES[0]), f"./1/../{NAMES[0]}", NAMES[0].replace("/", "\\"), "link", "a\\b"]
    (alias := root.parent / "alias").symlink_to(root)
    for column in (spellings, np.array(spellings), list(map(os.fsencode, spellings)), list(map(Path, spellings))):
        assert table(column).load("file", root=alias)[:]["file"] == [NAMES[0].encode()] * 5


def test_without_a_root_paths_start_from_where_load_was_called(root, monkeypatch):
    monkeypatch.chdir(root)
    data = table([NAMES[1], "../root2/other", str(root / NAMES[2])]).load("file")
    monkeypatch.chdir(root / "0")
    assert data[:]["file"] == [NAMES[1].encode(), b"other", NAMES[2].encode()]


def test_a_path_that_leads_outside_the_root_is_refused(root):
    (root / "link").symlink_to("../root2/other")
    (root / "door").symlink_to("../root2")
    for name in ("../root2/other", "..\\root2\\other", str(root.parent / "root2/other"), "link", "door/other", ".."):
        with pytest.raises(DataError, match=r"row 1 .* outside the root"):
            table([NAMES[0], name]).load("file", root=root)[:]


def test_a_missing_file_names_its_row_and_path_and_can_be_skipped(root):
    (root / "table.csv").write_text("file,id\n" + "".join(f"{name},{at}\n" for at, name in enumerate(NAMES)))
    (root / NAMES[21]).unlink()
    data = stoker.open(root / "table.csv").load("file", root=root)
    with pytest.raises(FileNotFoundError, match=rf"row 21 of .*table.csv.*does not exist.*{NAMES[21]}"):
        list(Loader(data, 8))
    for size in (8, stoker.ByLength("file", max_rows=8)):
        ids = np.concatenate([batch["id"] for batch in Loader(data, size, skip_errors=1)])
        assert sorted(ids) == sorted({*range(40)} - {21})
    assert len(data.select("id")[:]["id"]) == 40


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "null or empty"),
        ("", "null or empty"),
        (["a"], "is a list"),
        (b"RIFF\0\0", "no path"),
        ("0", "is a folder"),
        ("pipe", "no regular file"),
        ("huge", "over the limit of 1"),
    ],
)
def test_what_names_no_file_is_refused(root, value, message):
    os.mkfifo(root / "pipe")
    with open(root / "huge", "wb") as huge:
        huge.truncate(MOST_BYTES + 1)
    data = stoker.Dataset([{"file": NAMES[0]}, {"file": value}]).load("file", root=root)
    with pytest.raises(DataError, match=f"row 1 .*{message}"):
        data[:]
    assert not [name for name in os.listdir("/dev/fd") if os.path.realpath(f"/dev/fd/{name}").startswith(str(root))]


def test_bad_arguments_are_refused_at_once(root):
    with pytest.raises(ValueError, match="needs a path"):
        table(NAMES).load("id")
    with pytest.raises(ValueError, match="did you mean 'file'"):
        table(NAMES).load("files")
    with pytest.raises(FileNotFoundError, match="root is no folder"):
        table(NAMES).load("file", root=root / "nothing")


def test_a_cache_needs_a_key_and_notices_files_that_were_all_replaced(root, tmp_path):
    data = table(NAMES).load("file", root=root)
    with pytest.raises(ValueError, match="pass key="):
        data.cache(tmp_path / "cache")
    assert is_right(data.cache(tmp_path / "cache", key="v1").batches())
    for name in NAMES:
        (root / name).write_text("new")
    assert data.cache(tmp_path / "cache", key="v1")[:]["file"] == [b"new"] * 40


def test_a_scan_holds_few_files_at_a_time(root):
    assert max(len(batch["id"]) for batch in table(NAMES * 50).load("file", root=root).batches()) <= 64


def test_a_table_of_names_feeds_the_decoding_of_images(tmp_path):
    for name in ("red", "blue"):
        Image.new("RGB", (9, 7), name).save(tmp_path / f"{name}.png")
    data = table(["blue.png", "red.png"]).load("file", root=tmp_path).map(stoker.images.Decode("file", size=4))
    assert data[:]["file"][:, 0, 0].tolist() == [[0, 0, 255], [255, 0, 0]]


@pytest.mark.parametrize("name", ["loop/../door/other", "gone/../door/other", "detour", "loop", "dangling"])
def test_a_path_that_cannot_be_resolved_is_never_read_and_can_be_skipped(root, name):
    for link, target in {"loop": "loop", "door": "../root2", "detour": "loop/../door/other", "dangling": "no"}.items():
        (root / link).symlink_to(target)
    data = table([NAMES[0], NAMES[0], name]).load("file", root=root)
    with pytest.raises((OSError, DataError), match="row 2 "):
        data[:]
    assert [batch["id"].tolist() for batch in Loader(data, 3, skip_errors=1)] == [[0, 1]]


def test_a_missing_file_names_its_near_match_or_its_drive(root):
    (root / "Sub").mkdir()
    (root / "Sub" / "Cat.JPG").touch()
    for name in ("sub/cat.jpg", "Sub\\Cat.jpg", " Sub/Cat.JPG\r"):
        if not (root / name.replace("\\", "/")).exists():  # Some file systems ignore the case.
            with pytest.raises(FileNotFoundError, match=r"row 0 .*but '.*Cat.JPG' does"):
                table([name]).load("file", root=root)[0]
    with pytest.raises(FileNotFoundError, match="Windows drive C:"):
        table(["C:\\data\\Sub\\Cat.JPG"]).load("file", root=root)[0]
