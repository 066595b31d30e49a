import json
import multiprocessing
import os
import pickle
import random
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from operator import getitem

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

import stoker
from stoker.dataset.dataset import view_of
from stoker.testing import check_source
from tests.support import decode_ratio, epoch_on_ranks, run_python

KINDS = [("file", None), ("stream", None), ("file", "zstd"), ("stream", "lz4")]


def columns(count, first=0):
    ids = range(first, first + count)
    return {"id": list(ids), "tokens": [list(range(at % 5)) for at in ids], "text": [f"row {at}" for at in ids]}


def write(path, data, kind="file", codec=None, rows=None, **options):
    batches = data if isinstance(data, list) else pa.table(data).to_batches(rows)
    schema = batches[0].schema if batches else pa.table(data).schema
    options = pa.ipc.IpcWriteOptions(compression=codec, **options)
    with getattr(pa.ipc, f"new_{kind}")(path, schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return path


@pytest.mark.parametrize(("kind", "codec"), KINDS)
def test_files_keep_the_contract(tmp_path, kind, codec):
    write(tmp_path / "1.arrow", columns(200), kind, codec, 37)
    write(tmp_path / "2.arrow", {"other": pa.array([], pa.int8())}, kind, codec)
    write(tmp_path / "10.arrow", dict(reversed(columns(100, 200).items())))
    check_source(stoker.open(tmp_path), columns(300))
    check_source(stoker.open(tmp_path / "2.arrow"), {"other": []})


@pytest.mark.parametrize("codec", ["uncompressed", "zstd"])
def test_what_polars_writes_is_read(tmp_path, codec):
    data = columns(50) | {"kind": ["a long name of a kind", "b"] * 25}
    frame = pl.DataFrame(data).with_columns(pl.col("kind").cast(pl.Categorical))
    frame.write_ipc(tmp_path / "a.ipc", compression=codec)
    frame.write_ipc_stream(tmp_path / "b.ipc", compression=codec)
    frame.write_parquet(tmp_path / "c.parquet", compression=codec)
    for path in tmp_path.iterdir():
        check_source(stoker.open(path), data)


@pytest.mark.parametrize("codec", [None, "lz4"])
@pytest.mark.parametrize(("kind", "deltas"), [("stream", False), ("stream", True), ("file", True)])
def test_dictionaries_may_grow_and_be_replaced(tmp_path, kind, deltas, codec):
    words = ["a", "ab", "abc", "abc"] + ["xy", "xyz"] * (kind == "stream")
    arrays = [pa.DictionaryArray.from_arrays([len(word) - 1, 0], list(word)) for word in words]
    batches = [pa.record_batch({"v": array, "same": arrays[0], "w": array}) for array in arrays]
    path = write(tmp_path / "t.arrow", batches, kind, codec, emit_dictionary_deltas=deltas)
    expected = pa.Table.from_batches(batches).to_pydict()
    check_source(stoker.open(path), expected)
    assert stoker.open(path, columns="w")[:] == {"w": expected["w"]}


@pytest.mark.parametrize(("kind", "codec"), KINDS)
def test_fields_of_structs_are_chosen_and_sizes_are_estimated(tmp_path, kind, codec):
    views = pa.array(["v" * 300] * 100, pa.string_view())
    data = {"none": [None] * 100, "view": views, "s": [{"a": [1] * 50, "b": "x" * 500}] * 100}
    dataset = stoker.open(write(tmp_path / "t.arrow", data, kind, codec), columns=["s.b", "s.a", "view"])
    assert dataset[3]["s.a"].tolist() == [1] * 50 and dataset[3]["s.b"] == "x" * 500
    for name, row_bytes in {"s.a": 408, "s.b": 564, "view": 364}.items():
        assert view_of(dataset.select(name)).blocks.total == pytest.approx(100 * row_bytes, rel=0.05)


def test_one_huge_batch_is_read_in_place(tmp_path):
    path = write(tmp_path / "t.arrow", {"id": np.arange(2_000_000)})
    before, dataset = pa.total_allocated_bytes(), stoker.open(path)
    assert dataset[[1_999_999, 3]]["id"].tolist() == [1_999_999, 3]
    assert view_of(dataset).access == "mapped" and pa.total_allocated_bytes() <= before
    assert len(pickle.dumps(dataset)) < 10_000


@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize("memory", ["200KB", "15KB"])
def test_an_epoch_decodes_the_data_once(tmp_path, ranks, memory):
    path = write(tmp_path / "t.arrow", columns(12_345), "stream", "zstd", 250)
    ids, stats = epoch_on_ranks(stoker.open(path), 100, ranks, "id", shuffle=stoker.Shuffle(memory))
    assert sorted(ids) == list(range(12_345)) and decode_ratio(stats) <= 1.2


@pytest.mark.parametrize("kind", ["file", "stream"])
def test_a_file_cut_anywhere_never_gives_fewer_rows_in_silence(tmp_path, kind):
    data = write(tmp_path / "t.arrow", {"id": range(6)}, kind, rows=2).read_bytes()
    for size in reversed(range(len(data))):
        os.truncate(tmp_path / "t.arrow", size)
        with pytest.raises(stoker.DataError, match=r"t\.arrow .*cut short"):
            stoker.open(tmp_path / "t.arrow")


def test_a_stream_with_no_end_or_with_more_after_it_is_refused(tmp_path):
    data = write(tmp_path / "t.arrow", {"id": range(6)}, "stream").read_bytes()
    (tmp_path / "t.arrow").write_bytes(data[:-8])
    with pytest.raises(stoker.DataError, match="end_mark=False"):
        stoker.open(tmp_path / "t.arrow")
    assert stoker.open(tmp_path / "t.arrow", end_mark=False)[:]["id"].tolist() == list(range(6))
    (tmp_path / "t.arrow").write_bytes(data + data)
    with pytest.raises(stoker.DataError, match="bytes after the end"):
        stoker.open(tmp_path / "t.arrow")


def test_a_damaged_batch_names_its_file_column_and_rows(tmp_path):
    path = write(tmp_path / "t.arrow", {"a": range(300), "b": range(300)}, "file", "zstd", 100)
    parts = path.read_bytes().split(magic := b"\x28\xb5\x2f\xfd")
    path.write_bytes(magic.join(parts[:4]) + b"oops" + magic.join(parts[4:]))
    with pytest.raises(stoker.DataError, match=r"column 'b' of .*t\.arrow .* rows 100 to 199"):
        stoker.open(path)[:]
    assert len(stoker.open(path, columns="a")[:]["a"]) == 300


def test_a_damaged_offset_is_not_followed(tmp_path):
    path = write(tmp_path / "t.arrow", {"text": ["abc"] * 9})
    path.write_bytes(path.read_bytes().replace(np.int32([9, 12]).tobytes(), np.int32([9, 1 << 30]).tobytes()))
    with pytest.raises(stoker.DataError, match=r"'text' is damaged in row 3 of .*t\.arrow"):
        stoker.open(path)[3]


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
@pytest.mark.parametrize("kind", ["file", "stream"])
def test_random_damage_raises_only_data_errors(tmp_path, kind):
    data = columns(20) | {"kind": pa.array(["a", "b"] * 10).dictionary_encode(), "s": [{"k": ["x"]}, None] * 10}
    data, chance = write(tmp_path / "t.arrow", data, kind, rows=8).read_bytes(), random.Random(0)
    for number in range(150):
        changed = bytearray(data)
        changed[chance.randrange(len(data))] = chance.randrange(256)
        (tmp_path / f"{number}.arrow").write_bytes(changed)
        with suppress(stoker.DataError):
            stoker.open(tmp_path / f"{number}.arrow")[::-1]


def test_files_that_differ_name_the_file_and_the_column(tmp_path):
    write(tmp_path / "a.arrow", {"v": [1]})
    write(tmp_path / "b.arrow", {"v": ["1"]})
    with pytest.raises(stoker.DataError, match=r"'v' is string in .*b\.arrow"):
        stoker.open(tmp_path)


def test_a_mapped_file_that_is_cut_later_is_an_error(tmp_path):
    dataset = stoker.open(write(tmp_path / "t.arrow", columns(5000)))
    assert dataset[0]["id"] == 0
    os.truncate(tmp_path / "t.arrow", 100)
    with pytest.raises(stoker.DataError, match="open it again"):
        dataset[4999]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_sources_in_use_work_in_a_child(tmp_path, method):
    parts = [stoker.open(write(tmp_path / f"{codec}.arrow", columns(100), codec=codec)) for codec in (None, "lz4")]
    dataset, context = stoker.concat(parts), multiprocessing.get_context(method)
    assert dataset[[1, 101]]["text"] == ["row 1"] * 2
    if method == "fork":
        child = context.Process(target=lambda: os._exit(dataset[[5, 107]]["text"] != ["row 5", "row 7"]))
        child.start()
        child.join()
        assert child.exitcode == 0
    else:
        with ProcessPoolExecutor(1, context) as pool:
            assert pool.submit(getitem, dataset, [5, 107]).result()["text"] == ["row 5", "row 7"]
    for part in parts * 2:
        view_of(part).source.close()
        assert part[9]["id"] == 9


def test_five_thousand_files_need_few_descriptors(tmp_path):
    first = write(tmp_path / "0.arrow", {"v": [1, 2]})
    for number in range(1, 5000):
        os.link(first, tmp_path / f"{number}.arrow")
    code = """
        import resource, sys, stoker
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        print(sum(batch["v"].sum() for batch in stoker.Loader(stoker.open(sys.argv[1]), 500, shuffle=True)))
    """
    assert int(run_python(code, tmp_path)) == 15_000


def test_hugging_faces_cache_is_read_by_split(tmp_path):
    (tmp_path / "dataset_info.json").write_text(json.dumps({"splits": {"train": {}, "test": {}}}))
    names = ["d-train-00000-of-00002", "d-train-00001-of-00002", "d-test", "cache-0123-train"]
    for number, name in enumerate(names):
        write(tmp_path / f"{name}.arrow", {"id": [number]}, "stream")
    assert stoker.open(tmp_path, split="train")[:]["id"].tolist() == [0, 1]
    assert stoker.open(tmp_path, split="test")[:]["id"].tolist() == [2]
    (tmp_path / f"{names[0]}.arrow").unlink()
    with pytest.raises(stoker.DataError, match="1 of the 2 files"):
        stoker.open(tmp_path, split="train")
