import asyncio
import base64
import json
import pickle
import random
import shutil

import numcodecs
import numpy as np
import pytest
import zarr
from zarr.codecs import BloscCodec, BytesCodec, Crc32cCodec, GzipCodec, ShardingCodec, TransposeCodec, ZstdCodec
from zarr.dtype import VariableLengthBytes

import stoker
from stoker.dataset.dataset import view_of
from stoker.testing import check_source
from tests.support import corpus, decode_ratio, epoch_on_ranks, run_python

pytestmark = pytest.mark.filterwarnings(
    "ignore::zarr.errors.UnstableSpecificationWarning", "ignore:(Numcodecs codecs|Combining a `sharding)"
)


def noise(*shape, dtype="f4", seed=0):
    return np.random.default_rng(seed).integers(1, 100, shape).astype(dtype)


def write(path, values, **options):
    zarr.create_array(path, shape=values.shape, dtype=options.pop("dtype", values.dtype), **options)[...] = values
    return path


def group(path, version=3, rows=16, **arrays):
    root = zarr.create_group(path, zarr_format=version)
    for name, values in arrays.items():
        root.create_array(name, data=values, chunks=(rows, *values.shape[1:])[: values.ndim])
    return root


def as_expected(values):
    return values.tolist() if values.dtype.kind in "OT" else values.astype(values.dtype.newbyteorder("="))


def theirs(path):
    return as_expected(zarr.open_array(path, mode="r")[...])


def write_v2(path, dtype, count, chunks, filters=None, fill=None):
    """What zarr-python 2 wrote and version 3 cannot."""
    path.mkdir(parents=True)
    document = {"zarr_format": 2, "shape": [count], "chunks": [len(chunks[0])], "dtype": dtype, "order": "C"}
    configs = filters and [filters.get_config()]
    (path / ".zarray").write_text(json.dumps(document | {"fill_value": fill, "compressor": None, "filters": configs}))
    for number, chunk in enumerate(chunks):
        (path / str(number)).write_bytes(filters.encode(chunk) if filters else chunk.tobytes())
    return path


def delta(dtype):
    return {"name": "numcodecs.delta", "configuration": {"dtype": dtype}}


V2, LZ4 = {"zarr_format": 2}, [{"name": "numcodecs.lz4", "configuration": {}}]
LAYOUTS = {
    "v3": {},
    "v3 raw": {"compressors": None},
    "v3 big-endian gzip": {"serializer": BytesCodec(endian="big"), "compressors": [GzipCodec(), Crc32cCodec()]},
    "v3 transposed blosc": {"filters": [TransposeCodec(order=(2, 0, 1))] * 2, "compressors": BloscCodec()},
    "v3 dotted keys": {"chunk_key_encoding": {"name": "v2", "separator": "."}, "compressors": LZ4},
    "v3 delta": {"filters": [delta("i4")]},
    "sharded": {"shards": (32, 6, 4)},
    "sharded index first": {"shards": {"shape": (16, 3, 4), "index_location": "start"}},
    "nested shards": {"shards": (32, 3, 4), "serializer": ShardingCodec(chunk_shape=(4, 3, 2)), "compressors": None},
    "compressed shards": {"serializer": ShardingCodec(chunk_shape=(8, 3, 2)), "compressors": ZstdCodec()},
    "v2": V2,
    "v2 F order": V2 | {"order": "F", "compressors": numcodecs.Blosc()},
    "v2 big-endian": V2 | {"dtype": ">i4", "compressors": numcodecs.GZip()},
    "v2 filters": V2 | {"filters": [numcodecs.Delta("i4"), numcodecs.Shuffle(4)], "compressors": numcodecs.BZ2()},
    "v2 nested keys": V2 | {"chunk_key_encoding": {"name": "v2", "separator": "/"}, "compressors": None},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_with_missing_chunks_equal_zarrs_values(tmp_path, layout):
    values, path = noise(70, 5, 4, dtype="i4"), tmp_path / "a.zarr"
    values[16:32, :3] = values[32:64] = 7
    write(path, values, chunks=(16, 3, 4), fill_value=7, **LAYOUTS[layout])
    np.testing.assert_array_equal(theirs(path), values)
    check_source(stoker.open(path), {"data": values})


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("dtype", ["?", "u8", "f2", "c8", "M8[s]", "m8[ms]", "S3", "U3", str, VariableLengthBytes()])
def test_types_and_their_default_fill_equal_zarrs(tmp_path, version, dtype):
    values = noise(20, dtype={str: "U3", VariableLengthBytes(): "S3"}.get(dtype, dtype))
    array = zarr.create_array(tmp_path, shape=(45,), chunks=(10,), dtype=dtype, zarr_format=version, fill_value=None)
    array[:20] = values.astype(object) if array.dtype.hasobject else values
    check_source(stoker.open(tmp_path), {"data": theirs(tmp_path)})


def test_strings_with_two_axes_are_lists_also_in_shards(tmp_path):
    write(tmp_path, noise(30, 3, dtype="U2"), dtype=str, chunks=(4, 2), shards=(8, 4))
    check_source(stoker.open(tmp_path), {"data": theirs(tmp_path)})


@pytest.mark.parametrize("version", [2, 3])
def test_records_give_a_column_for_each_field(tmp_path, version):
    records = np.zeros(40, [("a", ">i4" if version == 2 else "i4"), ("b", "f8")])
    records["a"][:20], records["b"][:20] = np.arange(20), noise(20)
    group(tmp_path, version, r=records)
    fields = {name: as_expected(records[name]) for name in "ab"}
    check_source(stoker.open(tmp_path / "r"), fields)
    check_source(stoker.open(tmp_path), {f"r/{name}": values for name, values in fields.items()})
    check_source(stoker.open(tmp_path, columns=["r", "r/b"]), {"r": as_expected(records), "r/b": fields["b"]})


def test_what_only_zarr_2_wrote_is_read(tmp_path):
    records = np.array([(1, [2, 3]), (4, [5, 6])], [("a", "<i2"), ("b", "<f4", (2,))])
    fill = base64.b64encode(records[1].tobytes()).decode()
    path = write_v2(tmp_path / "r", [["a", "<i2"], ["b", "<f4", [2]]], 3, [records], fill=fill)
    check_source(stoker.open(path), {name: records[name][[0, 1, 1]] for name in "ab"})
    rows = np.array([np.arange(3, dtype="i4"), np.arange(1, dtype="i4")], object)
    path = write_v2(tmp_path / "v", "|O", 3, [rows], numcodecs.VLenArray("<i4"), 0)
    check_source(stoker.open(path), {"data": stoker.Ragged(np.array([0, 1, 2, 0], "i4"), [0, 3, 4, 4])})
    path = write_v2(tmp_path / "j", "|O", 3, [np.array([{"a": 1}, "b"], object)], numcodecs.JSON())
    check_source(stoker.open(path), {"data": [{"a": 1}, "b", None]})


@pytest.mark.parametrize(
    "name", ["cities_v3", "v3_sharded_group", "astronaut_blosc", "array_blosc_F", "v2_delta_shuffle"]
)
def test_corpus_stores_equal_zarrs_values(name):
    path = corpus(f"zarr/{name}.zarr")
    expected = {"array": theirs(path / "array")} if "group" in name else {"data": theirs(path)}
    check_source(stoker.open(path), expected)


def test_random_grids_and_rows_equal_zarr(tmp_path):
    chance = random.Random(0)
    for turn in range(40):
        shape = [chance.choice([0, 1, 9, 30]), *(chance.randint(1, 5) for _ in range(chance.randint(0, 2)))]
        chunks = [chance.randint(2, 7) for _ in shape]
        options = chance.choice(
            [V2, V2 | {"order": "F"}, {}, {"shards": [size * chance.randint(1, 3) for size in chunks]}]
        )
        values = noise(*shape, dtype=chance.choice(["u1", "i8", "f4"]), seed=turn)
        values[chance.randint(0, 30) :] = 0
        data = stoker.open(write(tmp_path / str(turn), values, chunks=chunks, **options))
        rows = chance.choices(range(len(values)), k=6) if len(values) else []
        np.testing.assert_array_equal(data[rows]["data"], values[rows], strict=True)
        np.testing.assert_array_equal(data[:]["data"], values, strict=True)


@pytest.mark.parametrize("version", [2, 3])
def test_the_columns_of_a_group_are_paths(tmp_path, version):
    arrays = {"train/x": noise(50, 3), "train/y": np.arange(50), "names": noise(9, 3)}
    group(tmp_path, version, **arrays, scale=np.array(2.0))
    (tmp_path / "train" / "loop").symlink_to(tmp_path)
    (tmp_path / "notes").mkdir()
    with pytest.raises(stoker.DataError, match="names has 9 rows, train/x has 50 rows"):
        stoker.open(tmp_path)
    with pytest.raises(stoker.DataError, match="single value"):
        stoker.open(tmp_path, columns="scale")
    with pytest.raises(ValueError, match="did you mean 'train/x'"):
        stoker.open(tmp_path, columns="train/xx")
    names = ["train/y", "train/x"]
    check_source(stoker.open(tmp_path, columns=names), {name: arrays[name] for name in names})
    (tmp_path / "train" / "loop").unlink()
    check_source(stoker.open(tmp_path / "train"), {"x": arrays["train/x"], "y": arrays["train/y"]})


def test_several_stores_are_one_dataset(tmp_path):
    x = noise(100, 2)
    for number, rows in enumerate([slice(30), slice(0), slice(30, 100)]):
        group(tmp_path / f"{number}.zarr", 2 + number % 2, 7 + number, x=x[rows], id=np.arange(100)[rows])
    check_source(stoker.open(tmp_path), {"id": np.arange(100), "x": x})
    group(tmp_path / "3.zarr", x=noise(5, 2, dtype="i2"), id=np.arange(5))
    with pytest.raises(stoker.DataError, match=r"'x' is float32\[2\] in .*0\.zarr and int16\[2\] in .*3\.zarr"):
        stoker.open(tmp_path / "*.zarr")


def test_zipped_stores_are_read_in_place(tmp_path):
    root = group(tmp_path / "a.zarr", **{"deep/y": np.arange(40)})
    root.create_array("x", data=noise(40, 2), chunks=(4, 2), shards=(16, 2))
    expected = {"deep/y": np.arange(40), "x": noise(40, 2)}
    for name, folders in {"inside": (tmp_path / "a.zarr", "."), "outside": (tmp_path, "a.zarr")}.items():
        check_source(stoker.open(shutil.make_archive(tmp_path / name, "zip", *folders)), expected)
    with zarr.storage.ZipStore(tmp_path / "own.zip", mode="w") as store:
        array = zarr.create_array(store, data=noise(40, 2), chunks=(4, 2), shards=(16, 2))
        with pytest.raises(TypeError, match="open for writing"):
            pickle.dumps(stoker.from_arrays(array))
    check_source(stoker.open(tmp_path / "own.zip", format="zarr"), {"data": noise(40, 2)})
    with zarr.storage.ZipStore(tmp_path / "own.zip", mode="r") as store:
        check_source(stoker.from_arrays(zarr.open_array(store, mode="r")), {"data": noise(40, 2)})


@pytest.mark.parametrize("local", [True, False])
def test_open_arrays_and_groups_are_read_without_loading_them(tmp_path, local):
    root = group(tmp_path if local else zarr.storage.MemoryStore(), **{"g/x": noise(40, 2)})
    root["g"].create_array("s", shape=(40,), chunks=(30,), dtype=str)[:] = noise(40, dtype="U2")
    data, beside = stoker.from_arrays(root["g"]), stoker.from_arrays({"a": root["g/x"], "b": np.arange(40)})
    root["g/x"][:] = x = noise(40, 2, seed=1)
    check_source(data, {"s": noise(40, dtype="U2").tolist(), "x": x})
    check_source(beside, {"a": x, "b": np.arange(40)})
    with pytest.raises(TypeError, match=r"must be a zarr\.Array"):
        stoker.from_arrays({"a": root})


@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize("shards", [None, (8192, 64)])
def test_a_shuffled_epoch_decodes_each_chunk_about_once(tmp_path, ranks, shards):
    root = group(tmp_path, rows=1000, id=np.arange(20000))
    root.create_array("x", data=noise(20000, 64), chunks=(256, 64), shards=shards)
    whole_blocks = stoker.Shuffle("512KiB", disk=0)
    ids, stats = epoch_on_ranks(stoker.open(tmp_path), 100, ranks, "id", shuffle=whole_blocks)
    np.testing.assert_array_equal(np.sort(ids), np.arange(20000))
    assert 0.99 <= decode_ratio(stats) <= 1.2


def test_blocks_are_inner_chunks_and_tiny_ones_are_grouped(tmp_path):
    def rows_in_block(name, count=10**6, dtype="f4", **options):
        zarr.create_array(tmp_path / name, shape=(count, 64), dtype=dtype, **options)
        return view_of(stoker.open(tmp_path / name)).blocks.edges[1]

    assert rows_in_block("sharded", chunks=(1024, 64), shards=(65536, 64)) == 1024
    assert rows_in_block("tiny", chunks=(3, 64)) == 258
    assert rows_in_block("vast", 10**10, chunks=(1000, 64)) == 10000
    write(tmp_path / "blobs", np.array(["x" * 40_000] * 4, object), dtype=str, chunks=(1,))
    assert view_of(stoker.open(tmp_path / "blobs")).blocks.sizes.tolist() == [40_064] * 4


@pytest.mark.parametrize("codec", [None, ZstdCodec(), BloscCodec(), GzipCodec(), "lz4", "delta"])
@pytest.mark.parametrize("harm", ["cut", "empty", "smaller", "larger"])
def test_a_damaged_chunk_names_its_store_column_and_rows(tmp_path, codec, harm):
    options = {"compressors": LZ4 if codec == "lz4" else codec}
    options = {"filters": [delta("f4")]} if codec == "delta" else options
    root = zarr.create_group(tmp_path / "a.zarr")
    for name, rows in {"x": 100, "smaller": 50, "larger": 200}.items():
        root.create_array(name, data=noise(400, 4), chunks=(rows, 4), **options)
    chunk = tmp_path / "a.zarr/x/c/1/0"
    given = {"cut": chunk.read_bytes()[:-9], "empty": b""}
    chunk.write_bytes(given[harm] if harm in given else (tmp_path / f"a.zarr/{harm}/c/1/0").read_bytes())
    data = stoker.open(tmp_path / "a.zarr", columns="x")
    with pytest.raises(stoker.DataError, match=r"rows 100-199 of 'x' in .*a\.zarr.*chunk x/c/1/0 is damaged"):
        data[:]
    np.testing.assert_array_equal(data[200:]["x"], noise(400, 4)[200:])


def test_a_damaged_shard_index_is_an_error(tmp_path):
    data = stoker.open(write(tmp_path, noise(64), chunks=(8,), shards=(32,)))
    sound = (tmp_path / "c/1").read_bytes()
    for harmed in (sound[:-20] + b"\xff" * 16 + sound[-4:], sound[:10]):
        (tmp_path / "c/1").write_bytes(harmed)
        with pytest.raises(stoker.DataError, match=r"rows 56-63 of 'data'.*c/1 is damaged"):
            data[60]


def test_damaged_metadata_matters_only_if_the_array_is_chosen(tmp_path):
    group(tmp_path, x=noise(5), y=noise(5))
    sound = json.loads((tmp_path / "y/zarr.json").read_text())
    changes = [{"shape": [-1]}, {"data_type": "odd"}, {"codecs": [{"name": "odd"}]}, {"codecs": []}, {"shape": None}]
    for text in ["{", "[]", "{}", *(json.dumps(sound | change) for change in changes)]:
        (tmp_path / "y/zarr.json").write_text(text)
        with pytest.raises(stoker.DataError, match=r"(y/zarr\.json|'y' in .*) is damaged"):
            stoker.open(tmp_path)
        assert len(stoker.open(tmp_path, columns="x")) == 5
    # Zarr 3.5 takes this for chunks of one row, which the stored one does not fit.
    grid = {"name": "regular", "configuration": {"chunk_shape": [0]}}
    (tmp_path / "y/zarr.json").write_text(json.dumps(sound | {"chunk_grid": grid}))
    with pytest.raises(stoker.DataError, match="'y' in .* is damaged"):
        stoker.open(tmp_path)[:]


class Trap:
    def __reduce__(self):
        return pytest.fail, ("a pickle was run",)


@pytest.mark.filterwarnings("ignore:The Pickle codec is deprecated")
def test_pickles_are_refused_unless_allowed(tmp_path, monkeypatch):
    group(tmp_path / "g", 2, x=np.arange(2))
    for name, dtype in {"objects": "|O", "numbers": "<i8"}.items():
        path = write_v2(tmp_path / "g" / name, dtype, 2, [np.array([Trap(), 1], object)], numcodecs.Pickle())
        with pytest.raises(stoker.DataError, match="allow_pickle=True"):
            stoker.open(path)
    with pytest.raises(stoker.DataError, match="allow_pickle=True"):
        stoker.from_arrays(zarr.open_group(tmp_path / "g", mode="r"))
    assert stoker.open(tmp_path / "g", columns="x")[1] == {"x": 1}
    path = write_v2(tmp_path / "safe", "|O", 2, [np.array([{1}, "b"], object)], numcodecs.Pickle())
    if hasattr(numcodecs.pickles, "ALLOW_UNSAFE_PICKLE_DECODE"):
        with pytest.raises(stoker.DataError, match=r"numcodecs refuses .*ALLOW_UNSAFE_PICKLE_DECODE"):
            stoker.open(path, allow_pickle=True)[:]
        monkeypatch.setattr(numcodecs.pickles, "ALLOW_UNSAFE_PICKLE_DECODE", True)
    assert stoker.open(path, allow_pickle=True)[:] == {"data": [{1}, "b"]}


def test_the_fingerprint_follows_the_contents_and_not_the_path(tmp_path):
    def fingerprint(path):
        return view_of(stoker.open(path)).fingerprint

    first = fingerprint(write(tmp_path / "a", noise(500, 4), chunks=(10, 4), compressors=None))
    zarr.open_array(tmp_path / "a").attrs["note"] = "moved"
    assert fingerprint((tmp_path / "a").rename(tmp_path / "b")) == first
    assert fingerprint(write(tmp_path / "c", noise(500, 4, seed=1), chunks=(10, 4), compressors=None)) != first


def test_a_cache_is_made_again_when_any_chunk_is_written(tmp_path):
    root = group(tmp_path / "a", rows=2, x=np.arange(100), y=np.arange(100) + 1)
    for value in (-1, -2):
        root["x"][3] = value
        for name in "xy":
            cached = stoker.open(tmp_path / "a" / name).cache(tmp_path / "cache")
            np.testing.assert_array_equal(cached[:]["data"], root[name][:])
    with pytest.raises(ValueError, match="pass key="):
        stoker.from_arrays(group(zarr.storage.MemoryStore(), x=np.arange(3))).cache(tmp_path / "cache")


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("how", ["written again", "swapped", "other dtype"])
def test_a_store_that_is_replaced_never_gives_its_new_values(tmp_path, version, how):
    def save(path, values):
        zarr.create_array(path, data=values, chunks=(10,), zarr_format=version, overwrite=True)

    save(tmp_path / "a", np.arange(1, 101))
    data = stoker.open(tmp_path / "a")
    copy = pickle.loads(pickle.dumps(data))
    zarr.open_array(tmp_path / "a").attrs["note"] = "harmless"
    assert data[50]["data"] == 51
    if how == "swapped":
        save(tmp_path / "b", -np.arange(1, 101))
        (tmp_path / "a").rename(tmp_path / "old")
        (tmp_path / "b").rename(tmp_path / "a")
    else:
        save(tmp_path / "a", np.arange(1.0, 101) if how == "other dtype" else -np.arange(1, 101))
    for stale in (data, copy):
        with pytest.raises(stoker.DataError, match="open it again"):
            stale[50]


def test_a_zip_that_is_replaced_never_gives_its_new_shards(tmp_path):
    for name, sign in (("a.zarr.zip", 1), ("b.zarr.zip", -1)):
        with zarr.storage.ZipStore(tmp_path / name, mode="w") as store:
            zarr.create_array(store, data=sign * np.arange(1, 41), chunks=(10,), shards=(20,), compressors=None)
    data = stoker.open(tmp_path / "a.zarr.zip")
    assert data[30]["data"] == 31
    (tmp_path / "b.zarr.zip").replace(tmp_path / "a.zarr.zip")
    with pytest.raises(stoker.DataError, match="open it again"):
        data[30]


def test_a_store_may_grow_but_not_shrink_or_go(tmp_path):
    data = stoker.open(write(tmp_path / "a", noise(25), chunks=(10,)))
    array = zarr.open_array(tmp_path / "a")
    array.append(noise(10))
    np.testing.assert_array_equal(next(iter(stoker.Loader(data, 99)))["data"], noise(25))
    array.resize((5,))
    with pytest.raises(stoker.DataError, match="changed or cut"):
        data[:]
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(FileNotFoundError, match="has gone"):
        data[:]


def test_uncommon_codecs_are_read_inside_a_running_event_loop(tmp_path):
    write(tmp_path, noise(20), chunks=(10,), filters=[delta("f4")])

    async def read():
        return stoker.open(tmp_path)[:]["data"]

    np.testing.assert_array_equal(asyncio.run(read()), noise(20))


def test_it_works_after_a_fork_and_a_spawn_and_leaves_nothing_behind(tmp_path):
    root = group(tmp_path, rows=100_000, id=np.arange(300_000))
    root.create_array("blosc", data=np.arange(300_000), chunks=(300_000,), compressors=BloscCodec(blocksize=4096))
    root.create_array("delta", data=np.arange(300_000), chunks=(100_000,), filters=[delta("i8")])
    before = sorted(tmp_path.rglob("*"))
    code = """
        import multiprocessing, operator, os, sys, time, numpy as np, stoker, zarr
        def held():
            return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd") if sys.platform == "linux"]
        def read(rows):
            return data[rows]
        before, data, rows = held(), stoker.open(sys.argv[1]), [299_999, 5, 123_456]
        results = [read(rows)]
        with stoker.Loader(data, 50_000, shuffle=True) as loader:
            assert sum(len(batch["id"]) for batch in loader) == 300_000
        deadline = time.monotonic() + 5
        while held() != before and time.monotonic() < deadline:
            time.sleep(0.01)
        assert held() == before
        with multiprocessing.get_context("fork").Pool(1) as pool:
            results.append(pool.apply(read, [rows]))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            results.append(pool.apply(operator.getitem, [data, rows]))
        assert all(column.tolist() == rows for result in results for column in result.values())
    """
    run_python(code, tmp_path)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_missing_extra_gives_its_install_command_and_npz_needs_none(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.arange(3))
    code = """
        import sys, stoker
        sys.modules["zarr"] = sys.modules["numcodecs"] = None
        stoker.open(sys.argv[2])[:]
        try:
            stoker.open(sys.argv[1])
        except ModuleNotFoundError as error:
            print(error)
    """
    assert "pip install zarr" in run_python(code, write(tmp_path / "a.zarr", noise(3)), tmp_path / "a.npz")
