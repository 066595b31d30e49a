import os
import shutil

import numpy as np
import pytest

import stoker
from stoker.dataset.dataset import view_of
from stoker.images import Decode, classes
from stoker.sources.media import IMAGE_FILES
from stoker.storage.files import File
from stoker.testing import check_source
from tests.images.support import encoded, noise

NAMES = ["cat/1.png", "cat/2.PNG", "cat/10.png", "cat/old/1.png", "dog/é.jpg", "emu/a.jpeg", "emu/b.png"]


def write(root, names):
    contents = [encoded(noise(6, 6, seed)) for seed in range(len(names))]
    for name, data in zip(names, contents, strict=True):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return contents


def labels(data):
    return data[:]["label"].tolist()


def test_a_folder_for_each_class(tmp_path):
    contents = write(tmp_path, NAMES)
    for note in ("README.txt", "cat/desktop.ini", "cat/._1.png"):
        (tmp_path / note).write_text("not an image")
    check_source(data := stoker.open(tmp_path), {"image": contents, "label": np.array([0, 0, 0, 0, 1, 2, 2])})
    assert data.columns == ["image", "label"]
    assert classes(data.map(Decode(size=4)).split([0.5, 0.5])[1]) == ["cat", "dog", "emu"]


def test_classes_fix_the_labels(tmp_path):
    write(tmp_path, NAMES)
    data = stoker.open(tmp_path, classes=["emu", "fox", "cat", "dog"])
    assert labels(data) == [2, 2, 2, 2, 3, 0, 0] and classes(data) == ["emu", "fox", "cat", "dog"]
    assert labels(stoker.open([tmp_path / "cat", tmp_path / "dog"], classes=["dog", "cat"])) == [1, 1, 1, 1, 0]
    with pytest.raises(ValueError, match="'emu' is not among the classes 'cat', 'dog'"):
        stoker.open(tmp_path, classes=["cat", "dog"])
    with pytest.raises(ValueError, match="'cat' twice"):
        stoker.open(tmp_path, classes=["cat", "cat"])
    for wrong in ("cat", {"cat", "dog", "emu"}, [1, 2], {"cat": 2, "dog": 1, "emu": 0}):
        with pytest.raises(TypeError, match="classes must be"):
            stoker.open(tmp_path, classes=wrong)


def test_classes_are_sorted_as_torchvision_sorts_them(tmp_path):
    write(tmp_path, ["2/a.png", "10/a.png", "b/a.png", "C/a.png"])
    assert classes(stoker.open(tmp_path)) == ["10", "2", "C", "b"]


def test_a_flat_folder_has_no_label(tmp_path):
    contents = write(tmp_path, ["1.png", "2.png"])
    for path in (tmp_path, tmp_path / "*.png"):
        check_source(stoker.open(path), {"image": contents})
    with pytest.raises(ValueError, match="no classes"):
        classes(stoker.open(tmp_path / "1.png"))


def test_flat_folders_that_are_named_together_are_classes(tmp_path):
    write(tmp_path, ["cat/1.png", "cat/2.png", "dog/1.png"])
    for paths in (tmp_path / "*", [tmp_path / "cat", tmp_path / "dog"], tmp_path / "*/*.png"):
        assert labels(data := stoker.open(paths)) == [0, 0, 1] and classes(data) == ["cat", "dog"]


def test_patterns_and_several_folders(tmp_path):
    write(tmp_path, ["train/cat/x/1.png", "train/dog/x/1.png", "val/dog/x/1.png"])
    assert labels(stoker.open([tmp_path / "train", tmp_path / "val"])) == [0, 1, 1]
    assert classes(stoker.open(tmp_path / "train/**/*.png")) == ["cat", "dog"]
    assert labels(stoker.open(tmp_path / "**/*.png", split="all")) == [0, 1, 1]
    assert labels(stoker.open(tmp_path / "**/*.png", split="all", classes=["dog", "cat"])) == [1, 0, 0]
    assert labels(stoker.open(tmp_path, split="all", classes=["dog", "cat"])) == [1, 0, 0]
    assert classes(stoker.concat([stoker.open(tmp_path / "train"), stoker.open(tmp_path / "val")])) == ["cat", "dog"]


def test_an_image_outside_the_classes_has_a_null_label(tmp_path):
    write(tmp_path, ["cat/1.png", "preview.png"])
    with pytest.warns(stoker.StokerWarning, match="1 image outside the classes' folders"):
        data = stoker.open(tmp_path)
    assert labels(data.fill_null(-1)) == [0, -1]
    with pytest.raises(stoker.DataError, match="null in row 1 .*preview.png"):
        data[:]
    assert len(stoker.open(tmp_path, columns=["image"])) == 2


def test_paths_are_given_if_asked_for(tmp_path):
    write(tmp_path, names := [*NAMES, os.fsdecode(b"fox/\xff.png")])
    assert stoker.open(tmp_path, columns=["path", "label"])[:]["path"] == [str(tmp_path / name) for name in names]


def test_opening_and_labels_read_no_more_than_one_file(tmp_path, monkeypatch):
    write(tmp_path, NAMES)
    touched, at = set(), File.at
    monkeypatch.setattr(File, "at", lambda path: touched.add(path) or at(path))
    assert len(list(stoker.Loader(stoker.open(tmp_path).select("label"), 2, shuffle=True))) == 4
    assert len(touched) <= 1


def test_a_state_follows_a_moved_folder_and_not_a_changed_one(tmp_path):
    def fingerprint(name, **options):
        return view_of(stoker.open(tmp_path / name, **options)).fingerprint

    write(tmp_path / "a", NAMES)
    shutil.copytree(tmp_path / "a", tmp_path / "elsewhere")
    assert fingerprint("a") == fingerprint("elsewhere") != fingerprint("a", classes=["emu", "dog", "cat"])
    (tmp_path / "a/emu/b.png").rename(tmp_path / "a/emu/c.png")
    assert fingerprint("a") != fingerprint("elsewhere")


def test_a_cache_is_made_again_when_a_file_changes(tmp_path):
    write(tmp_path / "a", NAMES)
    stoker.open(tmp_path / "a").cache(tmp_path / "cache")
    (tmp_path / "a" / NAMES[3]).write_bytes(b"other")
    assert stoker.open(tmp_path / "a").cache(tmp_path / "cache")[3]["image"] == b"other"


def test_a_bad_file_is_named_and_can_be_skipped(tmp_path, monkeypatch):
    write(tmp_path, NAMES)
    data = stoker.open(tmp_path).map(Decode(size=4))
    (tmp_path / NAMES[0]).write_bytes(b"")
    (tmp_path / NAMES[2]).unlink()
    os.truncate(tmp_path / NAMES[5], IMAGE_FILES.most_bytes + 1)
    with pytest.raises(stoker.DataError, match="cat/1.png.* is empty"):
        data[0]
    with pytest.raises(FileNotFoundError, match="cat/10.png"):
        data[2]
    with pytest.raises(stoker.DataError, match="a.jpeg has .* over the limit of 256 MiB"):
        data[5]
    with stoker.Loader(data, 4, skip_errors=3) as loader:
        assert [batch["label"].tolist() for batch in loader] == [[0, 0], [1, 2]]
