"""Folders of images with a metadata.jsonl or a metadata.csv. Hugging Face's imagefolder is the reference."""

import gc
import json
import os
import pickle
import random
import warnings

import numpy as np
import pandas as pd
import pytest

import stoker
from stoker import DataError
from stoker.testing import check_source
from tests.images.support import encoded, noise


def image(number):
    return encoded(noise(2, 2, number))


def write(folder, names, table="metadata.jsonl", first=0, **columns):
    """Write the images, and a table whose rows are in another order."""
    rows = []
    for at, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(image(number := first + at))
        row = {"file_name": name, "caption": f'tile, "é"\n{number}', "count": number, "score": number + 0.1}
        rows.append(row | {column: values[at] for column, values in columns.items()})
    random.Random(first).shuffle(rows)
    write_table(folder / table, rows)
    return folder


def write_table(path, rows):
    if path.suffix == ".csv":
        pd.DataFrame(rows).to_csv(path, index=False)
    else:
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def by_hugging_face(folder, cache):
    """Return the rows of each split by their image's path."""
    datasets = pytest.importorskip("datasets")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)  # It leaves a CSV file open.
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        splits = datasets.load_dataset("imagefolder", data_dir=str(folder), cache_dir=str(cache))
        gc.collect()
    stored = {name: rows.cast_column("image", datasets.Image(decode=False)) for name, rows in splits.items()}
    return {name: {row.pop("image")["path"]: row for row in rows} for name, rows in stored.items()}


@pytest.mark.parametrize("table", ["metadata.jsonl", "metadata.csv"])
def test_each_split_has_the_rows_that_imagefolder_gives(tmp_path, table):
    folder = tmp_path / "data"
    write(folder / "train/a", ["1.png", "2.png", "10.png"], table)
    write(folder / "train/b", ["1.png", "deep/er/1.png", "./2.png"], table, 10)
    write(folder / "test", ["cat/1.png", "dog/1.png"], table, 20)
    expected = by_hugging_face(folder, tmp_path / "converted")
    assert expected.keys() == {"train", "test"}
    for split, rows in expected.items():
        data = stoker.open(folder, split=split)
        assert data.columns == ["image", "caption", "count", "score"]
        paths = stoker.open(folder, split=split, columns=["path"])[:]["path"]
        wanted = {name: [rows[path][name] for path in paths] for name in data.columns[1:]}
        assert sorted(paths) == sorted(rows) and {name: list(data[:][name]) for name in wanted} == wanted
        check_source(data, wanted | {"image": list(map(image, wanted["count"])), "score": np.array(wanted["score"])})


def test_lists_objects_and_nulls_are_as_in_the_table_alone(tmp_path):
    values = {"ids": [[1], [2, 3], []], "objects": [{"kinds": ["a"]}, None, {"kinds": []}], "age": [4, None, 6]}
    data = stoker.open(write(tmp_path, ["0.png", "1.png", "2.png"], **values))
    with pytest.raises(DataError, match=r"'age' is null in row 1 \(.*1\.png"):
        data[:]
    (batch,) = stoker.Loader(pickle.loads(pickle.dumps(data)).fill_null({"age": 0}), 3)
    assert batch["ids"].tolist() == [[1, 0], [2, 3], [0, 0]] and batch["age"].tolist() == [4, 0, 6]
    assert batch["objects"] == values["objects"]
    batch["objects"][0]["kinds"].clear()
    data.select("objects")[0]["objects"]["kinds"].clear()
    assert data.select("objects")[0]["objects"] == {"kinds": ["a"]}


def test_one_table_may_serve_all_splits_and_any_choice_of_images(tmp_path):
    write(tmp_path, ["train/0.png", "train/1.png", "test/2.png"])
    assert stoker.open(tmp_path, split="test")[:]["count"].tolist() == [2]
    assert stoker.open(tmp_path / "**", split="train")[:]["count"].tolist() == [0, 1]
    assert stoker.open(tmp_path / "train", columns=["count", "file_name"])[1] == {
        "count": 1,
        "file_name": "train/1.png",
    }
    listed = [tmp_path / "train/1.png", tmp_path / "test/2.png", tmp_path / "train/0.png"]
    assert stoker.open(listed, metadata=True)[:]["count"].tolist() == [1, 2, 0]


def test_a_split_without_a_table_has_its_folders_labels(tmp_path):
    write(tmp_path / "train", ["cat/0.png", "dog/1.png"])
    (write(tmp_path / "test", ["dog/2.png"]) / "metadata.jsonl").unlink()
    assert stoker.open(tmp_path, split="test")[0] == {"image": image(0), "label": 1}
    with pytest.raises(ValueError, match="there is no metadata.jsonl or metadata.csv in or above .*dog"):
        stoker.open(tmp_path, split="test", metadata=True)


def test_folders_give_labels_only_when_asked_and_never_in_place_of_the_tables(tmp_path):
    folder = write(tmp_path / "a", ["cat/0.png", "dog/1.png"])
    assert stoker.open(folder, columns=["label", "count"])[:]["label"].tolist() == [0, 1]
    assert stoker.open(folder, classes=["dog", "cat"])[:]["label"].tolist() == [1, 0]
    folder = write(tmp_path / "b", ["cat/0.png", "dog/1.png"], label=[7, 5])
    assert (
        stoker.open(folder)[:]["label"].tolist() == stoker.open(folder, columns="label")[:]["label"].tolist() == [7, 5]
    )
    with pytest.raises(ValueError, match="has a column 'label', and classes="):
        stoker.open(folder, classes=["cat", "dog"])


def test_naming_the_format_or_only_the_images_leaves_the_table_out(tmp_path):
    folder = write(tmp_path, ["cat/0.png", "dog/1.png"])
    for data in (
        stoker.open(folder, format="images"),
        stoker.open(folder, metadata=False),
        stoker.open(folder / "*/*.png"),
    ):
        assert data.columns == ["image", "label"]
    assert "caption" in stoker.open(folder, format="images", metadata=True).columns
    assert "file_name" in stoker.open(folder, format="jsonl").columns


def test_a_changed_table_changes_states_and_caches(tmp_path):
    folder, names = tmp_path / "data", ["0.png", "1.png"]
    before = stoker.open(write(folder, names, label=[0, 1]))
    assert before.cache(tmp_path / "cache")[:]["label"].tolist() == [0, 1]
    state = stoker.Loader(before, 1).state_dict()
    write_table(folder / "metadata.jsonl", [{"file_name": name, "label": 1} for name in names])
    after = stoker.open(folder)
    assert after.cache(tmp_path / "cache")[:]["label"].tolist() == [1, 1]
    with pytest.raises(stoker.StateError):
        stoker.Loader(after, 1).load_state_dict(state)


def test_names_may_have_backslashes(tmp_path):
    write_table(write(tmp_path, ["a/0.png"]) / "metadata.jsonl", [{"file_name": "a\\0.png", "count": 3}])
    assert stoker.open(tmp_path)[0]["count"] == 3


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], r"has no file_name for 1 image, such as .*1\.png"),
        ([{"file_name": "1.png"}, {"file_name": "2.png"}], r"has a row for '2\.png', and there is no image"),
        ([{"file_name": "1.png"}, {"file_name": "./1.png"}], r"1\.png has more than one row"),
        ([{"file_name": "1.png", "image": 1}], "has a column 'image'"),
        *(([{"file_name": name}], "no path inside its folder") for name in (None, "", "../1.png", "/1.png")),
    ],
)
def test_images_and_rows_must_pair_off(tmp_path, rows, message):
    write_table(write(tmp_path, ["0.png", "1.png"]) / "metadata.jsonl", [{"file_name": "0.png"}, *rows])
    with pytest.raises(DataError, match=f"{message}.*metadata=False"):
        stoker.open(tmp_path)
    assert stoker.open(tmp_path, metadata=False)[:] == {"image": [image(0), image(1)]}


def test_tables_need_the_images_names_and_one_format(tmp_path):
    write_table(write(tmp_path, ["0.png"]) / "metadata.csv", [{"name": "0.png", "count": 1}])
    with pytest.raises(DataError, match=r"metadata\.csv and .*metadata\.jsonl both describe images"):
        stoker.open(tmp_path)
    os.unlink(tmp_path / "metadata.jsonl")
    with pytest.raises(DataError, match="has no column 'file_name', only 'name', 'count'"):
        stoker.open(tmp_path)
    os.unlink(tmp_path / "0.png")
    assert np.array_equal(stoker.open(tmp_path)[:]["count"], [1])
