"""A list keeps its order where order shows, and folders side by side pair by name."""

from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker import DataError, Loader, Shuffle
from stoker.testing import check_source
from tests.sources.finding.support import WRITERS, values, write
from tests.support import few_blocks

ROWS = {"c": [1, 2, 3], "a": [4], "e": [], "b": [5, 6, 7, 8]}


def epoch(data, column="v", **options):
    with few_blocks():
        return [row for batch in Loader(data, 2, **options) for row in batch[column].tolist()]


@pytest.mark.parametrize("extension", WRITERS)
def test_a_list_keeps_its_order_in_every_format(extension):
    names = [name for name in "caebc" if ROWS[name] or extension not in (".jsonl", ".csv", ".tar", ".tfrecord")]
    paths = {name: write(f"{name}{extension}", ROWS[name]) for name in dict.fromkeys(names)}
    data, expected = stoker.open([paths[name] for name in names]), [*range(1, 9), 1, 2, 3]
    column = next(name for name in data.columns if name != "__key__")
    assert values(data) == np.ravel(epoch(data, column)).tolist() == expected
    assert values(data.cache("cache", key="v1")) == expected
    assert values(data.select(column).sliding(3, across_files=False)) == [1, 2, 3, 5, 6, 7, 6, 7, 8, 1, 2, 3]


def test_a_list_of_tokens_and_one_of_images_keep_their_order():
    paths = [write(f"{name}.npy", [number] * 3) for number, name in enumerate("bca")]
    assert stoker.tokens(paths, 2)[:]["inputs"][:, 0].tolist() == [0, 1, 2]
    levels = np.random.default_rng(0).permutation(40)
    images = [write(f"{level}.png", [int(level)]) for level in levels]
    np.save("labels.npy", levels)
    for data in (
        stoker.open({"image": images, "data": "labels.npy"}),
        stoker.zip([stoker.open(images), stoker.open("labels.npy")]),
    ):
        (batch,) = Loader(data.map(stoker.images.Decode()), 40, shuffle=True)
        assert batch["image"][:, 0, 0, 0].tolist() == batch["data"].tolist()


@settings(max_examples=25)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=5), st.randoms())
def test_any_order_of_files_is_a_sound_source(tmp_path_factory, counts, random):
    folder, parts = tmp_path_factory.mktemp("listed"), np.split(np.arange(sum(counts)), np.cumsum(counts)[:-1])
    names = random.sample(range(len(counts)), len(counts))
    data = stoker.open([write(folder / f"{name}.parquet", part) for name, part in zip(names, parts, strict=True)])
    check_source(data, {"v": np.arange(sum(counts))})
    beside = stoker.zip([data, stoker.from_arrays({"row": np.arange(sum(counts))})])
    with few_blocks():
        batches = list(Loader(beside, 3, shuffle=Shuffle(64, mode="blocks")))
    assert all((batch["v"] == batch["row"]).all() for batch in batches)
    assert sorted(np.concatenate([batch["v"] for batch in batches])) == list(range(sum(counts)))


VIEWS = {
    "plain": lambda data: data,
    "map": lambda data: data.map(dict).rename({"v": "w"}).rename({"w": "v"}),
    "split": lambda data: data.split([0.75, 0.25], seed=3)[0],
    "where": lambda data: data.where(lambda batch: batch["v"] % 3 > 0, "v"),
    "concat": lambda data: stoker.concat([data, stoker.from_arrays({"v": [99]})]),
    "mix": lambda data: stoker.mix([data, stoker.from_arrays({"v": [99]})], [3, 1]),
    "resample": lambda data: data.resample(data[:]["v"] % 3),
    "sliding": lambda data: data.sliding(2, across_files=False),
    "cache": lambda data: data.cache("cache"),
    "zip": lambda data: stoker.zip([data, data.rename({"v": "w"})]),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("shuffle", [True, Shuffle(48, mode="blocks")])
def test_a_shuffled_loader_is_that_of_the_folder_whatever_order_glob_gave(view, shuffle):
    paths = [write(f"d/{name}.parquet", ROWS[name]) for name in "abc"]
    reference = view(stoker.open("d"))
    state, expected = Loader(reference, 2, shuffle=shuffle).state_dict(), epoch(reference, shuffle=shuffle)
    for order in permutations(paths):
        data = view(stoker.open(order))
        assert epoch(data, shuffle=shuffle) == expected and Loader(data, 2, shuffle=shuffle).state_dict() == state


def test_an_index_counts_in_the_order_of_the_list_and_parts_split_apart_are_not_zipped():
    data = stoker.open([write(f"{name}.npy", ROWS[name]) for name in "cab"])
    (batch,) = Loader(data.with_index(), 8, shuffle=True)
    assert (batch["index"] + 1 == batch["data"]).all()
    labels = stoker.from_arrays({"y": np.arange(8)})
    with pytest.raises(ValueError, match="zip first"):
        stoker.zip([data.split([4, 4])[0], labels.split([4, 4])[0]])


@pytest.mark.parametrize(
    ("first", "second"),
    [("img_{}", "img_{}_mask"), ("img_{}", "mask_{}"), ("{}/image", "{}/label"), ("cat/{}", "gt-{}"), ("{}", "{}_")],
)
def test_folders_and_patterns_pair_by_name(first, second):
    for number, name in enumerate(["1", "1_2", "2", "10", "1a"]):
        write(f"x/{first.format(name)}.npy", [number]), write(f"y/{second.format(name)}.parquet", [number])
    listed = sorted(map(str, Path("x").rglob("*.npy")), reverse=True)
    for sides in ({"x": "x", "y": "y/**/*.parquet"}, {"y": "y", "x": listed}):
        batch = stoker.open(sides)[:]
        assert batch["x"].tolist() == batch["y"].tolist() and len(batch["x"]) == 5
    assert batch["x"].tolist() == values(stoker.open(listed))


@pytest.mark.parametrize(
    ("others", "problem"),
    [
        ({"10": [1], "12": [2]}, "11.npy has no partner"),
        ({"20": [1], "21": [2]}, "cannot be paired"),
        ({"10": [1], "11": [2], "12": []}, "12.npy has no partner"),
        ({"10": [1, 2], "11": []}, "10.npy has 1 rows and its partner .*10.npy has 2"),
    ],
)
def test_files_that_cannot_be_paired_are_an_error(others, problem):
    write("x/10.npy"), write("x/11.npy")
    for name, rows in others.items():
        write(f"y/{name}.npy", rows)
    with pytest.raises(DataError, match=problem):
        stoker.open({"x": "x", "y": "y"})


def test_lists_of_folders_pair_by_name_and_keep_their_order():
    for base, folder in ((0, "a"), (10, "b")):
        for number, name in enumerate(["1", "1_2", "2"], base):
            write(f"{folder}/x/{name}.npy", [number]), write(f"{folder}/y/{name}_mask.npy", [number])
    for masks in (["b/y", "a/y"], ["b/y/*.npy", "a/y"], "*/y/*.npy"):
        batch = stoker.open({"y": masks, "x": ["b/x", "a/x"]})[:]
        assert batch["x"].tolist() == batch["y"].tolist() and (batch["x"] >= 10).tolist() == [True] * 3 + [False] * 3
    Path("a/y/2_mask.npy").rename("a/y/9_mask.npy")
    with pytest.raises(DataError, match="2.npy has no partner"):
        stoker.open({"x": ["b/x", "a/x"], "y": ["b/y", "a/y"]})
