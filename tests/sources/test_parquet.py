import gc
import multiprocessing
import os
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from operator import getitem

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow.parquet import encryption

import stoker
from stoker.dataset.dataset import view_of
from stoker.sources.arrow import footers, row_groups
from stoker.support.meter import Meter
from stoker.testing import check_source
from tests.support import decode_ratio, epoch_on_ranks, run_python


def columns(count, first=0):
    ids = np.arange(first, first + count)
    return {
        "id": ids,
        "x": (ids[:, None] * 16 + np.arange(16)).astype(np.float32),
        "tokens": [list(range(at % 5)) for at in ids.tolist()],
        "text": [f"row {at}" for at in ids.tolist()],
    }


def write(path, data, **options):
    if not isinstance(data, pa.Table):
        even = {name: values for name, values in data.items() if getattr(values, "ndim", 1) == 2}
        data = pa.table(data | {n: pa.FixedSizeListArray.from_arrays(v.ravel(), v.shape[1]) for n, v in even.items()})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(data, path, **options)
    return path


def source_of(dataset):
    return view_of(dataset).source


def fetch(source, rows, meter):
    columns = source.read_columns(rows, list(source.schema), place := stoker.formats.Place())
    meter.decoded += place.decoded
    return columns


def descriptors():
    gc.collect()
    return len(os.listdir("/dev/fd"))


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(row_groups, "_MOST_PIECE_BYTES", 8192)


@pytest.mark.parametrize("group", [37, 1000])
def test_files_keep_the_contract(tmp_path, small_pieces, group):
    for number, (first, count) in enumerate([(0, 300), (300, 1), (301, 199)]):
        write(tmp_path / f"part-{number * 5}.parquet", columns(count, first), row_group_size=group)
    check_source(stoker.open(tmp_path), columns(500))


def test_empty_files_and_row_groups_are_passed_over(tmp_path):
    write(tmp_path / "0.parquet", {"other": pa.array([], pa.string())})
    table = pa.table({"id": [1, 2, 3]})
    with pq.ParquetWriter(tmp_path / "1.parquet", table.schema) as writer:
        for part in (table[:0], table[:2], table[:0], table[2:]):
            writer.write_table(part)
    check_source(stoker.open(tmp_path), {"id": [1, 2, 3]})
    check_source(stoker.open(tmp_path / "0.parquet"), {"other": []})


def test_partitions_are_columns(tmp_path):
    table = pa.table({"id": range(6), "year": [9, 9, 10, 10, -1, 10], "city": ["a/b é", "7", "7", None, "7", "x=y"]})
    pq.write_to_dataset(table, tmp_path / "lr=0.1" / "data", partition_cols=["year", "city"])
    dataset = stoker.open(tmp_path / "lr=0.1" / "data")
    assert {name: str(field) for name, field in dataset.schema.items()} == {
        "id": "int64",
        "year": "int64",
        "city": "object",
    }
    check_source(dataset, table.take(dataset[:]["id"]).to_pydict())
    assert sorted(stoker.open(tmp_path, columns="year")[:]["year"]) == sorted(table["year"].to_pylist())
    assert stoker.open(tmp_path, partitions=False).columns == ["id"]
    assert stoker.open(tmp_path / "lr=0.1/data/year=-1")[0] == {"id": 4, "year": -1, "city": 7}


def test_a_null_partition_of_integers_needs_filling(tmp_path):
    pq.write_to_dataset(pa.table({"id": [0, 1], "k": [5, None]}), tmp_path, partition_cols=["k"])
    with pytest.raises(stoker.DataError, match=r"'k' is null in row 0 of .*HIVE_DEFAULT.*fill_null"):
        stoker.open(tmp_path)[:]
    assert stoker.open(tmp_path).fill_null(-1)[:]["k"].tolist() == [5, -1]


def test_a_stored_column_comes_before_a_partition(tmp_path):
    assert stoker.open(write(tmp_path / "k=1" / "a.parquet", {"k": [0.5]}))[0] == {"k": 0.5}


def test_a_file_outside_the_partitions_is_named(tmp_path):
    write(tmp_path / "k=1" / "a.parquet", {"id": [0]})
    write(tmp_path / "z.parquet", {"id": [1]})
    with pytest.raises(stoker.DataError, match=r"z\.parquet has no column 'k'"):
        stoker.open(tmp_path)


def test_the_fields_of_a_struct_are_typed_columns(tmp_path):
    rows = [{"a": 1, "in": {"v": [1.5], "w": "x"}}, None, {"a": 3, "in": None}]
    path = write(tmp_path / "t.parquet", {"first": [[1], [2], []], "s": rows, "s.a": ["own"] * 3, "t": rows})
    assert stoker.open(path)[:]["s"] == rows
    got = stoker.open(path, columns=["t.in.w", "s.in.v", "s.a", "t.a", "t.in"]).fill_null(0)[:]
    assert got["t.a"].tolist() == [1, 0, 3] and got["s.in.v"].tolist() == [[1.5], [], []]
    assert got["s.a"] == ["own"] * 3 and got["t.in.w"] == ["x", None, None] and got["t.in"][0] == rows[0]["in"]
    with pytest.raises(ValueError, match=r"t\.parquet: there is no column 't\.b'"):
        stoker.open(path, columns="t.b")


def test_only_an_unnamed_pandas_index_is_left_out(tmp_path):
    frame = pd.DataFrame({"v": [1, 2, 3]}, index=[7, 5, 9])
    frame.to_parquet(tmp_path / "a.parquet")
    frame.reset_index(drop=True).to_parquet(tmp_path / "b.parquet")
    assert stoker.open(tmp_path).columns == ["v"]
    assert stoker.open(tmp_path / "a.parquet", columns="__index_level_0__")[1] == {"__index_level_0__": 5}
    frame.rename_axis("key").to_parquet(tmp_path / "a.parquet")
    assert stoker.open(tmp_path / "a.parquet").columns == ["v", "key"]


def test_files_may_differ_in_what_does_not_show(tmp_path):
    write(tmp_path / "0.parquet", {"n": [None], "s": [None], "l": [[]]})
    write(tmp_path / "1.parquet", {"s": pa.array(["a"], pa.large_string()), "l": [[1]], "n": [1]})
    schema = pa.schema([pa.field("n", pa.int64(), False), ("l", pa.large_list(pa.int64())), ("s", pa.string())])
    write(tmp_path / "2.parquet", pa.table({"n": [2], "l": [[2, 3]], "s": ["b"]}, schema))
    write(tmp_path / "3.parquet", {"n": [3], "s": pa.array(["c"]).dictionary_encode(), "l": [None]})
    expected = {"n": [-1, 1, 2, 3], "s": [None, "a", "b", "c"], "l": [[], [1], [2, 3], []]}
    check_source(stoker.open(tmp_path).fill_null(-1), expected)


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({"v": ["1"], "s": ["a"]}, r"'v' is string in .*b\.parquet, and int64 in .*a\.parquet"),
        ({"v": [1], "s": [["a"]]}, r"'s' is list<.*> in .*b\.parquet, and string in .*a\.parquet"),
    ],
)
def test_files_that_differ_name_the_file_and_the_column(tmp_path, second, words):
    write(tmp_path / "a.parquet", {"id": [0], "v": [1], "s": ["a"]})
    write(tmp_path / "b.parquet", {"id": [1]} | second)
    with pytest.raises(stoker.DataError, match=words):
        stoker.open(tmp_path)
    assert stoker.open(tmp_path, columns="id")[:]["id"].tolist() == [0, 1]


def test_a_name_that_is_there_twice_is_refused(tmp_path):
    path = write(tmp_path / "t.parquet", pa.table([[1], [2], [3]], names=["a", "a", "b"]))
    with pytest.raises(stoker.DataError, match="two columns named 'a'"):
        stoker.open(path)
    assert stoker.open(path, columns="b")[0] == {"b": 3}


@pytest.mark.parametrize("claimed", [0, 2, 9])
def test_a_file_counts_the_rows_of_its_row_groups(tmp_path, claimed):
    paths = [write(tmp_path / "a.parquet", columns(2)), write(tmp_path / "b.parquet", columns(3, 2))]
    stored = paths[1].read_bytes()
    # In Thrift's compact form: the file's 3 rows, and then its list of one row group.
    assert stored.count(b"\x16\x06\x19\x1c") == 1
    paths[1].write_bytes(stored.replace(b"\x16\x06\x19\x1c", b"\x16%c\x19\x1c" % (2 * claimed)))
    assert pq.read_metadata(paths[1]).num_rows == claimed
    dataset = stoker.open(tmp_path)
    assert dataset[:]["id"].tolist() == pq.read_table(tmp_path)["id"].to_pylist() == [0, 1, 2, 3, 4]
    assert source_of(dataset).file_starts.tolist() == [0, 2, 5]


def test_a_row_group_whose_own_count_is_wrong_is_refused(tmp_path):
    stored = (path := write(tmp_path / "a.parquet", {"id": [1, 2, 3]})).read_bytes()
    at = stored.rindex(b"\x16\x06\x26")  # the group's 3 rows, and then its offset
    path.write_bytes(stored[: at + 1] + b"\0" + stored[at + 2 :])
    assert pq.read_metadata(path).row_group(0).num_rows == 0
    with pytest.raises(stoker.DataError, match="it counts 3 rows, and its row groups 0"):
        stoker.open(path)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"write_page_checksum": True, "compression": "zstd"},
        {"use_dictionary": False},
        {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}},
    ],
)
def test_sizes_are_those_of_decoded_values(tmp_path, options):
    data = {
        "zeros": np.zeros(2000),
        "list": [[7] * 50] * 2000,
        "text": ["x" * 499 + "ab"[at % 2] for at in range(2000)],
    }
    sizes = source_of(stoker.open(write(tmp_path / "t.parquet", data, **options))).block_bytes
    for name, row_bytes in {"zeros": 8, "list": 408, "text": 564}.items():
        assert sizes[name].sum() == pytest.approx(2000 * row_bytes, rel=0.05)


@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize("memory", ["200KB", "20KB"])
def test_an_epoch_decodes_the_data_once(tmp_path, small_pieces, ranks, memory):
    path = write(tmp_path / "t.parquet", columns(12_345), row_group_size=250)
    ids, stats = epoch_on_ranks(stoker.open(path), 100, ranks, "id", shuffle=stoker.Shuffle(memory), workers=3)
    assert sorted(ids) == list(range(12_345)) and decode_ratio(stats) <= 1.2


@pytest.mark.parametrize("shuffle", [stoker.Shuffle("100KB"), stoker.Shuffle("100KB", lanes=2)])
def test_huge_row_groups_are_decoded_once(tmp_path, small_pieces, shuffle):
    path = write(tmp_path / "t.parquet", columns(20_000), row_group_size=10_000)
    ids, stats = epoch_on_ranks(stoker.open(path), 100, 1, "id", shuffle=shuffle, workers=4)
    assert sorted(ids) == list(range(20_000)) and decode_ratio(stats) <= 1.2


def test_ranges_that_arrive_out_of_order_share_a_cursor(tmp_path, small_pieces):
    source, meter = source_of(stoker.open(write(tmp_path / "t.parquet", {"id": np.arange(20_000)}))), Meter()
    for first in np.arange(0, 20_000, 2000).reshape(-1, 2)[:, ::-1].ravel():
        rows = np.arange(first, first + 2000)
        np.testing.assert_array_equal(fetch(source, rows, meter)["id"], rows)
    assert meter.decoded == pytest.approx(20_000 * 8)


def test_many_threads_may_read_one_row_group(tmp_path, small_pieces):
    dataset = stoker.open(write(tmp_path / "t.parquet", {"id": np.arange(50_000)}))
    bounds = np.sort(np.random.default_rng(0).integers(0, 50_000, (200, 2)))
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(lambda pair: np.array_equal(dataset[slice(*pair)]["id"], np.arange(*pair)), bounds))


def test_a_huge_row_group_is_never_held_whole(tmp_path):
    values = np.random.default_rng(0).integers(0, 1 << 62, 8_000_000)
    path = write(tmp_path / "t.parquet", {"v": values}, row_group_size=len(values), use_dictionary=False)
    code = """
        import sys, tracemalloc, warnings, pyarrow as pa, stoker
        warnings.simplefilter("ignore")
        dataset = stoker.open(sys.argv[1])
        tracemalloc.start()
        dataset[[0, -1]]
        assert sum(len(b["v"]) for b in stoker.Loader(dataset, 8192, shuffle=stoker.Shuffle("2MiB"), prefetch=2)) == 8e6
        print(pa.default_memory_pool().max_memory() + tracemalloc.get_traced_memory()[1])
    """
    assert int(run_python(code, path)) < values.nbytes / 2


def test_sorted_labels_in_few_row_groups_give_a_warning(tmp_path):
    path = write(tmp_path / "t.parquet", {"label": np.arange(40_000) // 400}, row_group_size=10_000)
    with pytest.warns(stoker.StokerWarning, match=r"poorly mixed.*Shuffle\(memory="):
        list(stoker.Loader(stoker.open(path), 256, shuffle=stoker.Shuffle("40KB")))
    assert len(set(next(iter(stoker.Loader(stoker.open(path), 256, shuffle=True)))["label"])) > 80


@pytest.mark.parametrize("checksums", [False, True])
def test_a_damaged_chunk_names_its_file_column_and_rows(tmp_path, checksums):
    options = {"write_page_checksum": checksums, "compression": "none", "use_dictionary": False}
    path = write(tmp_path / "t.parquet", columns(300), row_group_size=100, **options)
    chunk, data = pq.read_metadata(path).row_group(1).column(1), bytearray(path.read_bytes())
    at = chunk.data_page_offset + (chunk.total_compressed_size - 9 if checksums else 0)
    data[at : at + 8] = b"\xff" * 8
    path.write_bytes(data)
    with pytest.raises(stoker.DataError, match=r"column 'x' of .*t\.parquet .* rows 100 to 199"):
        stoker.open(path)[:]
    assert stoker.open(path)[200:]["id"][0] == 200
    assert len(stoker.open(path, columns=["id", "text"])[:]["id"]) == 300


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: data[:-20], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"a,b\n1,2\n" * 9, "not a Parquet file"),
        (lambda data: data[:-4] + b"PARE", "encrypted"),
        (lambda data: data[:-200] + b"\xff" * 192 + data[-8:], "damaged Parquet footer"),
    ],
)
def test_a_bad_file_among_many_is_named(tmp_path, change, words):
    paths = [write(tmp_path / f"{number}.parquet", {"id": [number]}, store_schema=False) for number in range(12)]
    paths[10].write_bytes(change(paths[10].read_bytes()))
    before = threading.active_count()
    with pytest.raises(stoker.DataError, match=rf"10\.parquet .*{words}"):
        stoker.open(tmp_path)
    assert threading.active_count() == before


@pytest.mark.parametrize("x", [[1.0], ["a"], [[1.0, 2.0]], pa.array([[1.0]], pa.list_(pa.float32(), 1))])
def test_an_encrypted_column_beside_a_plain_footer_is_refused_and_the_others_are_read(tmp_path, x):
    class Keys(encryption.KmsClient):
        def wrap_key(self, key, _):
            return key.hex()

    table, path = pa.table({"x": x, "y": [[7]]}), tmp_path / "a.parquet"
    leaf = "x.list.element" if pa.types.is_nested(table["x"].type) else "x"
    options = encryption.EncryptionConfiguration("f", column_keys={"k": [leaf]}, plaintext_footer=True)
    keys = encryption.CryptoFactory(lambda _: Keys())
    properties = keys.file_encryption_properties(encryption.KmsConnectionConfig(), options)
    pq.write_table(table, path, encryption_properties=properties)
    with pytest.raises(stoker.DataError, match="column 'x' of .*a.parquet is encrypted"):
        stoker.open(path)
    assert stoker.open(path, columns=["y"])[0]["y"].tolist() == [7]


def test_a_file_that_changes_is_an_error(tmp_path):
    dataset = stoker.open(write(tmp_path / "t.parquet", columns(10)))
    write(tmp_path / "t.parquet", columns(20))
    with pytest.raises(stoker.DataError, match="open it again"):
        dataset[0]


def test_footers_that_are_not_kept_parsed_are_parsed_again(tmp_path, monkeypatch):
    monkeypatch.setattr(footers, "_MOST_PARSED_BYTES", 0)
    for number in range(12):
        write(tmp_path / f"{number}.parquet", {"id": [number]})
    check_source(stoker.open(tmp_path), {"id": range(12)})


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_source_in_use_works_in_a_child(tmp_path, small_pieces, method):
    dataset = stoker.open(write(tmp_path / "t.parquet", columns(2000)))
    assert dataset[5]["id"] == 5
    context = multiprocessing.get_context(method)
    if method == "fork":
        child = context.Process(target=lambda: os._exit(dataset[1500]["text"] != "row 1500"))
        child.start()
        child.join()
        assert child.exitcode == 0
    else:
        with ProcessPoolExecutor(1, context) as pool:
            assert pool.submit(getitem, dataset, 1500).result()["text"] == "row 1500"
    assert dataset[1000]["id"] == 1000


def test_descriptors_are_few_and_are_given_back(tmp_path, small_pieces):
    path, before = write(tmp_path / "t.parquet", columns(8000), row_group_size=200), descriptors()
    dataset = stoker.open(path)
    assert descriptors() == before
    for _ in range(2):
        source_of(dataset).close()
        assert descriptors() == before
        dataset[::200]
        assert before < descriptors() <= before + 16
    assert pickle.loads(pickle.dumps(dataset))[7999]["id"] == 7999
    del dataset
    assert descriptors() == before and os.listdir(tmp_path) == ["t.parquet"]


def test_five_thousand_files_need_few_descriptors(tmp_path):
    first = write(tmp_path / "part=0" / "t.parquet", {"v": [1, 2]})
    for number in range(1, 5000):
        (tmp_path / f"part={number}").mkdir()
        os.link(first, tmp_path / f"part={number}" / "t.parquet")
    code = """
        import resource, sys, stoker
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        batches = stoker.Loader(stoker.open(sys.argv[1]), 500, shuffle=True)
        print(len({pair for batch in batches for pair in zip(batch["part"], batch["v"])}))
    """
    assert int(run_python(code, tmp_path)) == 10_000


def test_a_missing_library_gives_its_install_command(tmp_path):
    code = """
        import sys, stoker
        sys.modules["pyarrow"] = None
        try:
            stoker.open(sys.argv[1])
        except ModuleNotFoundError as error:
            print(error)
    """
    assert "pip install pyarrow" in run_python(code, write(tmp_path / "t.parquet", {"v": [1]}))
