"""Splits are chosen, or joined when that is asked for."""

import os
from pathlib import Path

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


def write_all(names):
    """Each file's one row is its position among the names."""
    for number, name in enumerate(names.split()):
        write(f"d/{name}", [number])


SHARD = "tfrecord-00000-of-00001"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        *(
            (f"{outer}/train.npy {outer}/test.npy {outer}/meta.npy", {"train": [0], "test": [1]})
            for outer in ("train_test_split", "train_data", "unit_test", "train_val")
        ),
        ("train_data/train/0.npy train_data/val/0.npy", {"train": [0], "val": [1]}),
        ("train_val/train.npy train_val/val.npy test/test.npy", {"train": [0], "val": [1], "test": [2]}),
        ("train/train.npy train/val.npy test/test.npy", {"train": [0], "val": [1], "test": [2]}),
        ("dev/train.npy dev/test.npy prod/train.npy prod/test.npy", {"train": [0, 2], "test": [1, 3]}),
        ("unit_test/train.npy other/test.npy", {"train": [0], "test": [1]}),
        ("train/train_1.npy val/train_2.npy", {"train": [0], "val": [1]}),
        ("train.npy val.npy train_val.npy", {"train": [0], "val": [1], "train_val": [2]}),
        ("eval_train.npy eval_test.npy", {"train": [0], "test": [1]}),
        (f"train/coco-2017.{SHARD} val/coco-2017.{SHARD}", {"train": [0], "val": [1]}),
        (f"train/coco-a.{SHARD} train/coco-b.{SHARD} val/coco-c.{SHARD}", {"train": [0, 1], "val": [2]}),
        (f"train-data.{SHARD} test-data.{SHARD}", {"train": [0], "test": [1]}),
        (f"mnist-train.{SHARD} test.tfrecord", {"train": [0], "test": [1]}),
        (f"unit_test/stl-extra.{SHARD} unit_test/stl-unlabelled.{SHARD}", {"extra": [0], "unlabelled": [1]}),
        ("split=train/0.parquet split=holdout/0.parquet", {"train": [0], "holdout": [1]}),
    ],
)
def test_one_name_does_not_hide_the_splits_that_others_tell(names, expected):
    write_all(names)
    with pytest.raises(ValueError, match="holds the splits"):
        stoker.open("d")
    assert {split: values(stoker.open("d", split=split)) for split in expected} == expected
    assert len(stoker.open("d", split="all")) == len(names.split())


def test_folders_and_files_that_disagree_on_the_split_are_refused():
    write_all("train/train_1.npy train/val_1.npy val/val_2.npy test/0.npy")
    for split in ("train", "val"):
        with pytest.raises(ValueError, match="d/train is named after the split 'train' and holds .*ambiguous"):
            stoker.open("d", split=split)
    assert values(stoker.open("d/train", split="all")) == [0, 1] and values(stoker.open("d", split="test")) == [3]


def test_the_advice_for_a_partition_names_its_folder():
    write_all("subset=train/0.parquet subset=test/0.parquet")
    with pytest.raises(ValueError, match="open the partition .*d/subset=train itself"):
        stoker.open("d", split="train")
    assert values(stoker.open("d/subset=train")) == [0] and len(stoker.open("d")) == 2


def test_a_file_named_after_a_split_may_hold_several():
    np.savez("test_run.npz", v_train=[1], v_test=[2])
    assert [values(stoker.open("test_run.npz", split=split)) for split in ("train", "test")] == [[1], [2]]


def test_a_split_in_another_format_is_not_left_out_unnoticed():
    write_all("train.csv test.parquet")
    for options in ({}, {"split": "all"}, {"split": "train"}):
        with pytest.raises(stoker.DataError, match='train.csv is csv.*format="csv"'):
            stoker.open("d", **options)
    assert values(stoker.open("d", format="csv")) == [0] and values(stoker.open("d", split="test")) == [1]


def test_notes_named_after_a_split_are_no_data_unless_they_are_named_like_it():
    write_all("train.jsonl")
    Path("d/eval_results.json").write_text("{}")
    assert values(stoker.open("d")) == [0]
    Path("d/test.json").write_text("{}")
    with pytest.raises(stoker.DataError, match="test.json is json"):
        stoker.open("d")


def labelled(path, **options):
    data = stoker.open(path, **options)
    return classes(data), data[:]["label"].tolist()


@pytest.mark.parametrize("train", ["train", "train/train", "train/images", "data/train"])
def test_a_folder_with_only_a_training_split_has_its_classes(train):
    write_all(f"{train}/ant/0.png {train}/cat/0.png")
    for options in ({}, {"split": "train"}, {"split": "all"}):
        assert labelled("d", **options) == (["ant", "cat"], [0, 1])


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train/train", "test/test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train/images", "test/images"),
        ("train", "test/test"),
        ("train/train", "test"),
    ],
)
def test_folders_that_only_wrap_the_classes_are_no_class(train, test):
    write_all(f"{train}/bus/0.png {train}/car/0.png {train}/train/0.png {test}/train/0.png")
    names = ["bus", "car", "train"]
    for split, folder, expected in (("train", train, [0, 1, 2]), ("test", test, [2])):
        assert labelled("d", split=split) == labelled("d", split=split, classes=names) == (names, expected)
        assert labelled(f"d/{folder}") == labelled(f"d/{folder.partition('/')[0]}") == (names, expected)
    assert labelled("d", split="all") == (names, [2, 0, 1, 2])


def test_wrappers_may_be_nested():
    write_all("train/train/images/bus/0.png train/train/images/car/0.png test/test/images/car/0.png")
    assert labelled("d", split="test") == labelled("d/test/test/images") == (["bus", "car"], [1])


def test_annotations_beside_the_images_are_no_class_and_an_empty_folder_is_one():
    write_all("a/images/ant/0.png a/images/cat/0.png b/cat/old/0.png b/cat/new/0.png")
    os.makedirs("d/a/labels/ant"), Path("d/a/labels/ant/0.txt").write_text("0"), os.mkdir("d/b/dog")
    assert labelled("d/a") == (["ant", "cat"], [0, 1]) and labelled("d/b") == (["cat", "dog"], [0, 0])


@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("seg_train", "seg_test")])
def test_the_names_of_pictures_do_not_count_inside_a_splits_folder(train, test):
    write_all(f"{train}/ant/train_1.png {train}/ant/val_1.png {train}/cat/val_2.png {test}/ant/val_3.png")
    for path, split in (("d", "train"), (f"d/{train}", None), (f"d/{train}", "train"), (f"d/{train}/*/*.png", None)):
        assert labelled(path, split=split) == (["ant", "cat"], [0, 0, 1])
    assert len(stoker.open(f"d/{train}/ant")) == 2


def test_the_names_of_pictures_and_inner_folders_count_elsewhere():
    write_all("a/train_data/ant/train_1.png a/train_data/ant/val_1.png a/train_data/cat/val_2.png")
    write_all("b/train/train/ant/0.png b/train/train/cat/0.png b/train/val/cat/0.png")
    for path, expected in (("d/a", [0, 1]), ("d/a/train_data", [0, 1]), ("d/b", [1]), ("d/b/train", [1])):
        with pytest.raises(ValueError, match="holds the splits 'train', 'val'"):
            stoker.open(path)
        assert labelled(path, split="val") == (["ant", "cat"], expected)
