"""Splits are chosen, or joined when that is asked for."""

import os

import datasets
import numpy as np
import pytest
from datasets.data_files import get_data_patterns

import stoker
from stoker.images import classes
from tests.sources.finding.support import WRITERS, values, write

LAYOUTS = [
    "d/data/{}-00000-of-00001.parquet",
    "d/{}/0.parquet",
    "d/{}.parquet",
    "d/my_{}_2.parquet",
    "d/en/{}2017/part.parquet",
    "d/c4-{}.00000-of-00001.parquet",
    "d/training_data/{}.parquet",
]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_names_that_hugging_face_knows_are_splits(layout):
    for number, split in enumerate(["train", "validation", "test"]):
        write(layout.format(split), [number])
    assert get_data_patterns(os.path.abspath("d/training_data" if "training" in layout else "d")).keys() == {
        "train",
        "validation",
        "test",
    }
    for path in ("d", "d/**/*.parquet", "d/*"):
        with pytest.raises(ValueError, match="holds the splits 'test', 'train', 'validation'; choose one with split="):
            stoker.open(path)
        assert [values(stoker.open(path, split=split)) for split in ("train", "val", "test")] == [[0], [1], [2]]
        assert sorted(values(stoker.open(path, split="all"))) == [0, 1, 2]
    with pytest.raises(ValueError, match="no split 'tset'.*'test', 'train'"):
        stoker.open("d", split="tset")


@pytest.mark.parametrize("extension", WRITERS)
def test_every_format_has_splits(extension):
    write(f"d/Train{extension}", [1, 2]), write(f"d/Test{extension}", [3])
    with pytest.raises(ValueError, match="split="):
        stoker.open("d")
    assert (
        values(stoker.open("d", split="train")) == [1, 2] == values(stoker.open(f"d/Train{extension}", split="train"))
    )
    assert values(stoker.open("d", split="all")) == [3, 1, 2]


def test_what_names_one_split_or_none_opens_as_it_is():
    for name in ("d/train/a.npy", "d/train/b.npy", "d/test/a.npy", "e/contest.npy", "e/trainer.npy", "e/develop.npy"):
        write(name)
    assert len(stoker.open("d/train")) == len(stoker.open("d/train", split="train")) == len(stoker.open("d/tr*")) == 2
    assert len(stoker.open(["d/train", "d/test"])) == len(stoker.open("e")) == len(stoker.open("e", split="all")) == 3
    with pytest.raises(ValueError, match="no split 'train'; leave out split="):
        stoker.open("e", split="train")


def test_two_spellings_of_a_split_stay_apart():
    write("d/val.npy", [1]), write("d/dev.npy", [2])
    assert values(stoker.open("d", split="dev")) == [2]
    with pytest.raises(ValueError, match="one of 'dev', 'val'"):
        stoker.open("d", split="validation")


def test_shards_may_name_any_split():
    for number, split in enumerate(["train_sft", "train_gen", "unsupervised"]):
        write(f"hub/data/{split}-00000-of-00001-0a1b.parquet", [number])
    for number, split in enumerate(["test", "translate-test", "translate-train"]):
        write(f"tfds/xquad-{split}.tfrecord-00000-of-00001", [number])
    assert values(stoker.open("hub", split="train_gen")) == values(stoker.open("tfds", split="translate-test")) == [1]
    assert values(stoker.open("tfds", split="test")) == [0]
    for path in ("hub", "tfds", "tfds/*"):
        with pytest.raises(ValueError, match="split="):
            stoker.open(path)
        with pytest.raises(ValueError, match="no split 'train'"):
            stoker.open(path, split="train")


def test_a_saved_dataset_dict_can_be_joined():
    parts = {name: datasets.Dataset.from_dict({"v": [number]}) for number, name in enumerate(["train", "test"])}
    datasets.DatasetDict(parts).save_to_disk("d")
    assert values(stoker.open("d", split="all")) == [0, 1] and values(stoker.open("d", split="test")) == [1]


def test_tokens_readers_and_files_side_by_side_have_splits():
    class Lines(stoker.FormatReader):
        def open(self, filename):
            return np.load(filename)

        def get_sample(self, filename, sample_index):
            return self.open_file_map[filename][sample_index]

    for folder in ("x", "y"):
        write(f"{folder}/train.npy", [1] * 9), write(f"{folder}/val.npy", [2] * 9)
    openers = [
        lambda **split: stoker.tokens("x", 4, **split)[:]["inputs"],
        lambda **split: stoker.TokenReader("x", 1, 4, **split).next_batch()[0],
        lambda **split: stoker.open("x", reader=Lines, samples_per_file=9, **split)[:]["data"],
        lambda **split: stoker.open({"x": "x", "y": "y"}, **split)[:]["y"],
    ]
    for opener in openers:
        assert (opener(split="val") == 2).all()
        with pytest.raises(ValueError, match="split="):
            opener()


@pytest.mark.parametrize(("train", "other"), [("train", "val"), ("seg_train", "seg_test"), ("Training", "Testing")])
def test_every_split_of_images_has_the_classes_of_the_training_split(train, other):
    for name in (f"{train}/ant", f"{train}/cat", f"{train}/dog", f"{other}/ant", f"{other}/dog"):
        write(f"d/{name}/0.png")
    os.makedirs(f"d/{train}/bee"), os.makedirs(f"d/{train}/.ipynb_checkpoints")
    split = other.removeprefix("seg_")
    for data in (stoker.open("d", split=split), stoker.open(f"d/{other}"), stoker.open(f"d/{other}/*/*.png")):
        assert data[:]["label"].tolist() == [0, 3]
        assert classes(data) == data.vocabulary("label") == ["ant", "bee", "cat", "dog"]
    assert sorted(stoker.open("d", split="all")[:]["label"].tolist()) == [0, 0, 2, 3, 3]
    write(f"d/{other}/elk/0.png")
    with pytest.raises(ValueError, match="'elk'.*classes="):
        stoker.open(f"d/{other}")
    assert stoker.open(f"d/{other}", classes=["elk", "dog", "ant"])[:]["label"].tolist() == [2, 1, 0]


def test_classes_that_sound_like_splits_are_classes():
    for name in ("bus", "car", "ship", "test_tube", "train"):
        write(f"d/{name}/0.png")
    assert stoker.open("d")[:]["label"].tolist() == [0, 1, 2, 3, 4]


def test_the_arrays_of_an_archive_may_be_splits():
    np.savez("digits.npz", x_train=[1, 2], y_train=[3, 4], x_test=[5, 6], y_test=[7, 8])
    with pytest.raises(ValueError, match="holds the splits 'train', 'test'"):
        stoker.open("digits.npz")
    assert stoker.open("digits.npz", split="test")[0] == {"x": 5, "y": 7}
    assert stoker.open("digits.npz", split="all", columns="y")[:]["y"].tolist() == [3, 4, 7, 8]
