"""`cache` gives a length back to `filter`, `flat_map` and streams."""

import os
import pickle
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker import DataError, Loader, from_arrays
from stoker.testing import check_source


def shards(folder, counts):
    folder.mkdir(exist_ok=True)
    for number, count in enumerate(counts):
        ids = pa.array(number * 10_000 + np.arange(count))
        pq.write_table(pa.table({"id": ids}), folder / f"{number}.parquet", row_group_size=700)
    return folder


def repeated(batch):
    return {"id": np.repeat(batch["id"], batch["id"] % 3)}


def with_tokens(batch):
    return batch | {"tokens": [[7] * (1 + number % 4) for number in batch["id"]]}


def in_parts(parts):
    """Return a dataset with a shard for each list, whose values a map gives as they are."""
    numbered = [from_arrays({"at": [(part, row) for row in range(len(rows))]}) for part, rows in enumerate(parts)]
    return stoker.concat(numbered).map(lambda batch: {"x": [parts[part][row] for part, row in batch["at"]]})


@pytest.mark.parametrize("seed", range(8))
def test_any_flow_gives_the_rows_of_a_plain_loop(tmp_path, seed):
    chance = np.random.default_rng(seed)
    counts = [*chance.choice([0, 1, 2, 30, 2500], 5), 3]
    paths = chance.permutation(sorted(map(str, shards(tmp_path / "data", counts).iterdir()))).tolist()
    data = stoker.open(paths)
    ids = data[:]["id"]
    dropped, modulus = chance.choice(6, 2), int(chance.integers(1, 4))
    flow = data.filter(lambda batch: ~np.isin(batch["id"] // 10_000, dropped) & (batch["id"] % modulus == 0))
    ids = ids[~np.isin(ids // 10_000, dropped) & (ids % modulus == 0)]
    if seed % 2:
        flow, ids = flow.flat_map(repeated), np.repeat(ids, ids % 3)
    cached = flow.map(with_tokens).cache(tmp_path / "cache", key="v1", workers=[None, 0, 2][seed % 3])
    assert len(cached) == len(ids)
    if len(ids):
        assert cached[:]["id"].tolist() == ids.tolist()
        assert cached[:]["tokens"].lengths.tolist() == (1 + ids % 4).tolist()


def test_it_keeps_the_promises_of_a_dataset_with_a_length(tmp_path):
    flow = stoker.open(shards(tmp_path / "data", [1500, 40])).flat_map(repeated).map(with_tokens)
    cached = flow.cache(tmp_path / "cache", key="v1", workers=stoker.Processes(1))
    ids = repeated({"id": np.append(np.arange(1500), 10_000 + np.arange(40))})["id"]
    check_source(cached, {"id": ids, "tokens": stoker.Ragged.from_rows(with_tokens({"id": ids})["tokens"])})
    ranks = [Loader(cached.select("id"), 64, shuffle=True, rank=rank, world_size=3) for rank in range(3)]
    assert sorted(np.concatenate([batch["id"] for loader in ranks for batch in loader])) == ids.tolist()
    assert len(Loader(cached.select("tokens"), stoker.Packed("tokens", 64, 2))) >= (1 + ids % 4).sum() / 128


def test_a_flow_that_keeps_nothing_is_an_empty_dataset(tmp_path):
    data = from_arrays({"id": np.arange(2000)})
    none = data.filter(lambda batch: batch["id"] < 0)
    flows = [none, none.map(with_tokens), data.flat_map(lambda batch: {"y": []}), none.flat_map(repeated)]
    for _ in range(2):
        cached = [flow.cache(tmp_path, key="v1") for flow in flows]
        assert [data.columns for data in cached] == [["id"], ["id", "tokens"], ["y"], []]
        assert all(len(data) == 0 and list(data) == [] for data in cached)


@pytest.mark.parametrize(
    ("parts", "field"),
    [
        ([[[1, 2], [3, 4]], [[5, 6], [7, 8]]], "int64[2]"),
        ([[[1, 2], [3, 4]], [[5], [6]]], "int64[*]"),
        ([[[], []], [[0.5], [1.5]]], "float32[*]"),
        ([[1, 2], [0.5, 1.5], [True, False]], "float32"),
        ([[[1], [2]], [[0.5], []]], "float32[*]"),
        ([[None, None], [0.5, 1.5]], "float32"),
        ([[None, None], ["a", "b"]], "object"),
        ([[[], []], [["a"], []]], "object"),
        ([[1, 2], ["a", 3]], "object"),
    ],
    ids=str,
)
def test_a_column_is_what_it_would_be_in_one_batch(tmp_path, parts, field):
    for ordered in (parts, parts[::-1]):
        cached, whole = in_parts(ordered).cache(tmp_path, key="v1"), from_arrays({"x": list(chain(*ordered))})
        assert str(cached.schema["x"]) == field
        np.testing.assert_equal(list(cached), list(whole))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([[1, 2**24 + 1], [0.5, 1.5]], "holds 16777217 in row 1 of arrays in memory.*float32"),
        ([[1, 2], [None, None]], "is null in the batch that starts with row 0.*fill_null"),
        ([[1, 2], [np.datetime64(1, "s")] * 2], r"is int64 in .* and datetime64\[s\] in"),
    ],
)
def test_parts_that_no_one_type_holds_are_refused(tmp_path, parts, message):
    with pytest.raises(DataError, match=message):
        in_parts(parts).cache(tmp_path, key="v1")


def test_rows_and_errors_name_the_original_file(tmp_path):
    data, folder = stoker.open(shards(tmp_path / "data", [1500, 40])), tmp_path / "cache"
    first, second = tmp_path / "data/0.parquet", tmp_path / "data/1.parquet"
    odd = data.filter(lambda batch: batch["id"] % 2 == 1)
    assert data.map(with_tokens).cache(folder, key="v1").locate(1503) == f"row 3 of {second}"
    kept = pickle.loads(pickle.dumps(odd.cache(folder, key="v1")))
    assert kept.locate(751) == kept.take([751]).cache(folder).locate(0) == f"row 3 of {second}"
    with pytest.raises(DataError, match=f"row 129 of {first}"):
        kept.cast({"id": "int8"})[:]
    split = odd.flat_map(repeated).cache(folder, key="v1")
    assert split.locate(600) == f"a row made from row 1024 of {first} to row 1499 of {first}"
    with pytest.raises(DataError, match="cannot keep") as caught:
        odd.map(lambda batch: {"x": [{1} if row == 10_005 else "" for row in batch["id"]]}).cache(folder, key="v1")
    assert caught.value.__notes__ == [f"in row 5 of {second}"]


def test_a_cache_keeps_neither_data_in_memory_nor_code_nor_the_need_for_its_files(tmp_path):
    data = stoker.concat([from_arrays({"id": np.arange(50_000)})] * 2).take([5, 50_007]).map(with_tokens)
    cached = data.cache(tmp_path, key="v1")
    assert len(pickle.dumps(cached)) < 20_000 and cached.locate(1) == data.locate(1)
    np.save(tmp_path / "x.npy", np.arange(5))
    for path in (tmp_path / "x.npy", shards(tmp_path / "data", [5]) / "0.parquet"):
        cached = stoker.open(path).cache(tmp_path)
        path.unlink()
        assert len(list(copy := pickle.loads(pickle.dumps(cached)))) == 5 and copy.locate(2) == f"row 2 of {path}"


def test_no_window_spans_the_rows_that_a_filter_dropped(tmp_path):
    kept = from_arrays(np.arange(7)).filter(lambda batch: batch["data"] != 3).cache(tmp_path, key="v1")
    assert kept.sliding(3)[:]["data"].tolist() == [[0, 1, 2], [4, 5, 6]]


def rows(count):
    return ({"id": number} for number in range(count))


def test_a_stream_is_cached_under_its_key(tmp_path):
    for count in (2100, 2100, 10, 0):
        stream = stoker.from_iterable(partial(rows, count))
        odd = stream.filter(lambda batch: batch["id"] % 2 == 1).cache(tmp_path, key="v1")
        assert [row["id"] for row in odd] == list(range(1, count, 2))
        assert len(stream.flat_map(repeated).cache(tmp_path, key="v1")) == (np.arange(count) % 3).sum()
        assert len(stream.map(with_tokens).cache(tmp_path, key="v1")) == count
        assert not count or odd.locate(2).startswith("row 5 of the stream")
    assert sum(path.is_dir() for path in tmp_path.iterdir()) == 9


def test_only_stream_needs_no_key_and_a_mix_is_refused(tmp_path):
    data = from_arrays({"id": np.arange(9)})
    assert len(data.stream().cache(tmp_path)) == 9
    for parts in ([data, data], [data.stream(), data]):
        with pytest.raises(ValueError, match="cache each of the parts"):
            stoker.mix(parts, [1, 1]).filter(lambda batch: batch["id"] > 0).cache(tmp_path, key="v1")


@pytest.mark.parametrize("step", ["filter", "flat_map"])
def test_a_change_that_no_digest_sees_is_found_in_a_few_rows(tmp_path, monkeypatch, step):
    def kept(batch):
        return batch["id"] % int(os.environ["MODULUS"]) == 0

    data = from_arrays({"id": np.arange(3000)})
    flow = data.filter(kept) if step == "filter" else data.flat_map(lambda batch: {"id": batch["id"][kept(batch)]})
    for modulus in (2, 2, 5, 2, 3000):
        monkeypatch.setenv("MODULUS", str(modulus))
        assert flow.cache(tmp_path, key="v1")[:]["id"].tolist() == list(range(0, 3000, modulus))
    assert sum(path.is_dir() for path in tmp_path.iterdir()) == 3
