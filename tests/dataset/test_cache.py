import json
import os
from decimal import Decimal
from functools import partial

import numpy as np
import pytest
import torch

import stoker
from stoker import DataError, Dataset, Loader, from_arrays
from stoker.testing import check_source
from tests.doubles import Blocks, Items, expected, plain


def entries(folder):
    return [path for path in folder.iterdir() if path.is_dir()]


def test_every_kind_of_column_comes_back_unchanged(tmp_path):
    columns = expected(np.arange(9)) | {
        "matrix": np.arange(54.0).reshape(9, 2, 3),
        "nothing": np.zeros((9, 0)),
        "time": np.arange(9).astype("M8[ms]"),
        "half": torch.arange(9).bfloat16(),
        "fixed": np.array(list("abcdefghi")),
        "frames": [np.ones((row, 2), np.float16) for row in range(9)],
        "../odd name": [None, "", b"", "\ud800é", b"\xff", {"a": [1, None]}, ["x"], 2**70, np.eye(2)],
    }
    data = from_arrays(columns)
    cached = data.cache(tmp_path)
    assert cached.schema == data.schema
    check_source(cached, columns)
    assert len(data.take([]).cache(tmp_path)) == 0


def test_the_files_are_those_that_the_manual_describes(tmp_path):
    from_arrays({"x": [1, 2], "r": [[1], [2, 3]], "s": ["é", None]}).cache(tmp_path)
    (entry,) = entries(tmp_path)
    kinds = [{"name": "x", "kind": "array"}, {"name": "r", "kind": "ragged"}, {"name": "s", "kind": "objects"}]
    manifest = {"version": 2, "columns": kinds, "origins": [], "widened": []}
    assert json.loads((entry / "manifest.json").read_text()) == manifest
    assert {path.name: np.load(path).tolist() for path in entry.glob("*.npy")} == {
        "0.npy": [1, 2],
        "1.npy": [1, 2, 3],
        "1.offsets.npy": [0, 1, 3],
        "2.npy": [195, 169],
        "2.offsets.npy": [0, 2, 2],
        "2.tags.npy": [1, 0],
    }


def test_it_decodes_once_and_gives_the_same_batches(tmp_path):
    source = Blocks([700] * 4)

    def varied(batch):
        late = batch["id"] >= 1024
        return batch | {
            "even at first": [[1] * (1 + row % 2 * is_late) for row, is_late in zip(batch["id"], late, strict=True)],
            "empty at first": [[0.5] * int(is_late) for is_late in late],
            "words": np.array(batch["text"]),
        }

    data = Dataset(source).map(varied)
    first = data.cache(tmp_path, key="v1")
    second = data.cache(tmp_path, key="v1")
    batches = list(Loader(second, 64, shuffle=True))
    assert source.rows_read == 2800 and plain(batches) == plain(Loader(first, 64, shuffle=True))
    for batch, fresh in zip(batches, Loader(data, 64, shuffle=True), strict=True):
        assert all(np.array_equal(batch[name], fresh[name]) for name in fresh)


def test_a_change_of_the_data_the_views_or_the_key_is_never_served_stale(tmp_path):
    values, folder = np.arange(50_000.0), tmp_path / "cache"
    values[1] = np.nan
    np.save(path := tmp_path / "x.npy", values)
    views = [
        lambda data: data,
        lambda data: data.take([1, 2]),
        lambda data: data.take([1, 3]),
        lambda data: data.fill_null(1),
        lambda data: data.fill_null(2),
        lambda data: data.take([0, 2]).encode("data", [0, 2]),
        lambda data: data.take([0, 2]).encode("data", [2, 0]),
    ]
    for _ in range(2):
        for view in views:
            for data in (view(stoker.open(path)), view(from_arrays(values))):
                np.testing.assert_array_equal(data.cache(folder)[:]["data"], data[:]["data"])
        values[12_345] = -1
        status = path.stat()
        np.save(path, values)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    for step in (1, 2):
        data = stoker.open(path).map(lambda batch, step=step: {"x": batch["data"] + step})
        assert data.cache(folder, key=f"v{step}")[0]["x"] == step


def test_two_maps_under_one_key_are_told_apart(tmp_path):
    def add(batch, step):
        return {"x": batch["data"] + step}

    maps = [lambda batch: add(batch, 1), lambda batch: add(batch, 2), partial(add, step=3), partial(add, step=4)]
    assert [from_arrays([0]).map(fn).cache(tmp_path, key="v1")[0]["x"] for fn in maps] == [1, 2, 3, 4]


def test_what_could_go_stale_needs_a_key(tmp_path):
    for data in (from_arrays([1]).map(dict), Dataset(Items(2)), Dataset(Blocks([2]))):
        with pytest.raises(ValueError, match="pass key="):
            data.cache(tmp_path)
    source = Blocks([2])
    source.fingerprint = "etag"
    assert len(Dataset(source).cache(tmp_path)) == 2
    with pytest.raises(ValueError, match="random map"):
        from_arrays([1]).map(lambda batch, generator: batch, random=True).cache(tmp_path, key="v1")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (from_arrays({"x": [Decimal(1)]}), "Decimal.*cannot keep unchanged"),
        (from_arrays({"x": [{1: 2}]}), "cannot keep unchanged"),
        (from_arrays({"x": [1, None]}), "fill_null"),
    ],
)
def test_what_cannot_be_kept_is_refused_and_leaves_nothing(tmp_path, data, message):
    with pytest.raises(DataError, match=message):
        data.cache(tmp_path, key="v1")
    assert not entries(tmp_path)


@pytest.mark.parametrize("victim", ["manifest.json", "0.npy", "1.offsets.npy", "2.tags.npy"])
@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, os.path.getsize(path) - 1)])
def test_a_damaged_cache_is_made_again(tmp_path, victim, harm):
    data = from_arrays(expected(np.arange(9)))
    data.cache(tmp_path)
    harm(entries(tmp_path)[0] / victim)
    assert plain(Loader(data.cache(tmp_path), 9)) == plain(Loader(data, 9)) and len(entries(tmp_path)) == 1


def test_a_cached_subset_keeps_its_gaps(tmp_path):
    assert from_arrays(np.arange(9)).take([0, 1, 5, 6]).cache(tmp_path).sliding(2)[:]["data"].tolist() == [
        [0, 1],
        [5, 6],
    ]
