"""Finding, unpacking and indexing TFRecord files, and what happens when they are damaged."""

import gzip
import os
import pickle
import shutil
import struct
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest

import stoker
from stoker import DataError, _kernels
from stoker.dataset.dataset import view_of
from stoker.sources.tfrecord import framing, is_tfrecord
from stoker.testing import check_source
from tests.support import decode_ratio, epoch_on_ranks, few_blocks, run_python
from tests.tfrecords import example, field, framed, header, write

ROWS = [{"y": row} for row in range(100)]
SIZE = len(framed(example(ROWS[0])))
SCHEMA = {"y": "int64"}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.tfrecord"


def labels(path, **options):
    return stoker.open(path, **options)[:]["y"].tolist()


def write_large(path, payloads):
    """With the compiled checksum, since the twin's is slow."""
    path.write_bytes(b"".join(framed(one, lambda data: _kernels.crc32c(np.frombuffer(data, "u1"))) for one in payloads))
    return path


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def write_dali(path, index):
    data, offset, lines = path.read_bytes(), 0, []
    while offset < len(data):
        size = struct.unpack_from("<Q", data, offset)[0] + 16
        lines.append(f"{offset} {size}\n")
        offset += size
    index.parent.mkdir(parents=True, exist_ok=True)
    index.write_text("".join(lines))


def in_two_members(data):
    return gzip.compress(data[:77]) + gzip.compress(data[77:])


@pytest.mark.parametrize("pack", [bytes, gzip.compress, zlib.compress, in_two_members])
@pytest.mark.parametrize("name", ["data.tfrecord.gz", "train-00000-of-00001", "data.txt"])
def test_content_tells_the_format_and_the_compression(tmp_path, pack, name):
    assert labels(write(tmp_path / name, ROWS, pack)) == list(range(100))
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize(
    "written",
    [
        "789cb36380809b971c9e73897189703165a608f149f17071fdfc0f058c422a5c4a5c4c159542325c3c425c5c1c0c0c07ec1918141c60bc04"
        "070686090e69da6e07eca86a1a00a5be27dd",
        "1f8b0800000000000003b36380809b971c9e73897189703165a608f149f17071fdfc0f058c422a5c4a5c4c159542325c3c425c5c1c0c0c07"
        "ec1918141c60bc04070686090e69da6e07eca86a1a00d44aead89c000000",
    ],
    ids=["zlib", "gzip"],
)
def test_files_that_tensorflow_compressed_are_read(path, written):
    path.write_bytes(bytes.fromhex(written))
    steps = np.array([[1.5, 2.5], [3.5, 4.5]], np.float32)
    check_source(stoker.open(path), {"id": np.array([-7, -7]), "xy": stoker.Ragged.from_rows([steps] * 2)})


@pytest.mark.parametrize("length", [0x088B1F, 0x9C78], ids=["gzip", "zlib"])
def test_a_length_that_looks_like_a_compressed_files_mark_is_a_length(path, length):
    assert stoker.open(write_large(path, [bytes(length)]), raw=True)[0] == {"data": bytes(length)}


def test_other_files_are_not_taken_for_tfrecord(tmp_path):
    for content in (b"a,b\n" * 99, gzip.compress(b"a,b\n" * 99), zlib.compress(bytes(99)), b"x^ is a zlib mark", b"x"):
        (other := tmp_path / "other").write_bytes(content)
        assert not is_tfrecord(str(other), content[:64])


def test_sniffing_imports_no_more_of_the_reader():
    code = "import sys, stoker.sources.tfrecord; print([name for name in sys.modules if 'tfrecord.' in name])"
    assert run_python(code).strip() == "['stoker.sources.tfrecord.detection']"


def test_numbered_shards_are_found_among_notes_and_a_damaged_one_is_not_passed_over(tmp_path):
    for number in range(2):
        shard = write(tmp_path / f"mnist-train.tfrecord-0000{number}-of-00002", ROWS[50 * number :][:50])
    (tmp_path / "features.json").write_text("{}")
    (tmp_path / "label.labels.txt").write_text("a\nb\n")
    assert labels(tmp_path / "mnist-train*") == labels(tmp_path) == list(range(100))
    flip(shard, 0)
    with pytest.raises(DataError, match=r"record 0 of .*00001-of-00002 .*if it is a TFRecord file at all"):
        stoker.open(tmp_path)


def test_the_splits_of_tensorflow_datasets_are_not_mixed(tmp_path):
    (folder := tmp_path / "1.0.0").mkdir()
    write(folder / "mnist-train.tfrecord-00000-of-00001", ROWS[:3])
    write(folder / "mnist-test.tfrecord-00000-of-00001", ROWS[3:5])
    assert labels(tmp_path, split="test") == [3, 4]
    assert labels(folder / "mnist-*", split="all") == [3, 4, 0, 1, 2]
    for path in (tmp_path, folder / "mnist-*"):
        with pytest.raises(ValueError, match="holds the splits 'test', 'train'"):
            stoker.open(path)
    with pytest.raises(ValueError, match="choose with split=, one of 'test', 'train'"):
        stoker.open(tmp_path, split="dev")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_file_of_no_records_needs_a_schema(path, pack):
    write(path, [], pack)
    with pytest.raises(DataError, match="no records.*schema="):
        stoker.open(path)
    check_source(stoker.open(path, schema=SCHEMA), {"y": np.empty(0, np.int64)})
    assert len(stoker.open(path, raw=True)) == 0


@pytest.mark.parametrize("piece_bytes", [1, 13, 64])
def test_records_may_straddle_the_pieces_of_the_pass(path, monkeypatch, piece_bytes):
    monkeypatch.setattr(framing, "_PIECE_BYTES", piece_bytes)
    records = [bytes([size]) * size for size in (0, 1, 100, 0, 0, 37, 0)]
    assert stoker.open(write(path, records), raw=True)[:]["data"] == records


def test_the_index_is_made_once_and_again_when_the_file_or_the_index_changes(path, cache, monkeypatch):
    write(path, ROWS)
    assert labels(path) == list(range(100))
    with monkeypatch.context() as patch:
        patch.delattr(framing.Shard, "runs")
        assert labels(path) == list(range(100))
    for name in ("sizes", "features.json"):
        [kept] = cache.glob(f"tfrecord/*/{name}")
        kept.write_bytes(kept.read_bytes()[:-5])
        assert labels(path) == list(range(100))
    version = view_of(stoker.open(path)).version()
    write(path, ROWS[::-1])
    assert labels(path) == list(range(100))[::-1]
    assert view_of(stoker.open(path)).version() != version


def test_a_cache_tells_one_schema_from_another(path, tmp_path):
    write(path, [{"a": b"text"}])
    for kind, value in (("bytes", b"text"), ("str", "text")):
        assert stoker.open(path, schema={"a": kind}).cache(tmp_path / "kept")[0] == {"a": value}


def test_a_compressed_file_is_unpacked_again_where_its_copy_is_missing(path, cache):
    pickled = pickle.dumps(stoker.open(write(path, ROWS, gzip.compress)))
    shutil.rmtree(cache)
    assert pickle.loads(pickled)[99] == {"y": 99}


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("train/data.tfrecord.idx", None),
        ("train/data.tfindex", None),
        ("index/train/data.tfrecord.idx", None),
        ("elsewhere/data.tfrecord.idx", "elsewhere"),
        ("elsewhere/any.idx", "elsewhere/any.idx"),
    ],
)
def test_a_dali_index_saves_the_pass(tmp_path, cache, name, option):
    (tmp_path / "train").mkdir()
    write_dali(write(tmp_path / "train" / "data.tfrecord", ROWS), tmp_path / name)
    index = option and tmp_path / option
    check_source(stoker.open(tmp_path / "train", schema=SCHEMA, index=index), {"y": np.arange(100)})
    assert len(stoker.open(tmp_path / "train" / "data.tfrecord*", raw=True, index=index)) == 100
    assert not os.listdir(cache)


def test_an_index_that_was_named_must_exist(path, tmp_path):
    with pytest.raises(FileNotFoundError, match="check index="):
        stoker.open(write(path, ROWS), schema=SCHEMA, index=tmp_path / "nowhere")


@pytest.mark.parametrize("text", ["", "0", "0 30\n", "0 30\n60 2940\n", "0 3000\n", "0 -1", "0 " + "9" * 30, "\0\1"])
def test_an_index_that_does_not_fit_is_not_used(path, text, caplog):
    assert SIZE == 30
    Path(f"{write(path, ROWS)}.idx").write_text(text)
    assert labels(path, schema=SCHEMA) == list(range(100))
    assert "is stale" in caplog.text


def test_a_stale_index_that_passes_the_probes_is_caught_when_it_is_read(path):
    records = [b"a" * (10 + row % 2) for row in range(200)]
    write_dali(write(path, records), Path(f"{path}.idx"))
    records[2:4] = records[3], records[2]
    data = stoker.open(write(path, records), raw=True)
    for row in (2, 3):
        with pytest.raises(DataError, match=rf"record {row} of .*delete .*data.tfrecord.idx if that is stale"):
            data[row]


def test_the_order_is_the_same_with_a_dali_index_and_with_compression(tmp_path):
    records = [example({"y": row, "ids": [row] * (row % 40)}) for row in range(4000)]
    plain, packed = write_large(tmp_path / "a.tfrecord", records), tmp_path / "b.tfrecord"
    packed.write_bytes(gzip.compress(plain.read_bytes(), 1))

    def order(path, **options):
        data = stoker.open(path, **options)
        return epoch_on_ranks(data, 64, 1, "y", shuffle=stoker.Shuffle("300KiB", disk=0))[0].tolist()

    given = {"y": "int64", "ids": ("int64", (None,))}
    expected = order(plain, schema=given)
    write_dali(plain, tmp_path / "a.idx")
    assert order(plain, schema=given) == order(packed, schema=given) == expected
    # Saved states depend on these.
    assert expected[:4] == order(plain)[:4] == [1282, 1406, 3214, 982]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("left", [1, 11, 12, 29])
def test_a_record_that_is_cut_short_is_named(path, pack, left):
    write(path, ROWS, lambda data: pack(data[: 40 * SIZE + left]))
    with pytest.raises(DataError, match=rf"record 40 of .*data.tfrecord \(at offset {40 * SIZE}\b.* is cut short"):
        stoker.open(path)


@pytest.mark.parametrize("pack", [gzip.compress, zlib.compress])
def test_a_compressed_stream_that_is_cut_short_is_refused(path, pack):
    write(path, ROWS, lambda data: pack(data)[:-20])
    with pytest.raises(DataError, match=r"data.tfrecord is damaged or cut short.*record \d+ of .*at offset \d+"):
        stoker.open(path)


def test_a_damaged_length_is_named(path):
    flip(write(path, ROWS), 7 * SIZE + 3)
    with pytest.raises(DataError, match=rf"record 7 of .* \(at offset {7 * SIZE}\) has a length that fails"):
        stoker.open(path)


@pytest.mark.parametrize("options", [{}, {"schema": SCHEMA}, {"raw": True}])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_damaged_record_fails_in_its_turn_and_alone(tmp_path, options, pack):
    write(tmp_path / "1.tfrecord", ROWS)
    flip(second := write(tmp_path / "2.tfrecord", ROWS), 42 * SIZE + 20)
    second.write_bytes(pack(second.read_bytes()))
    data, seen = stoker.open(tmp_path, **options).with_index(), []
    with pytest.raises(DataError, match=rf"record 42 of .*2.tfrecord \(at offset {42 * SIZE}\b.* fails its checksum"):
        for batch in stoker.Loader(data, 10):
            seen += batch["index"].tolist()
    assert seen == list(range(140))
    assert len(data[np.delete(np.arange(200), 142)]["index"]) == 199


def test_a_file_whose_only_record_is_damaged_says_so(path):
    flip(write(path, ROWS[:1]), 20)
    with pytest.raises(DataError, match=r"record 0 of .* fails its checksum"):
        stoker.open(path)


def test_records_that_are_no_examples_are_refused_at_once_if_most_are_and_else_in_their_turn(path):
    for options in ({}, {"schema": SCHEMA}):
        with pytest.raises(DataError, match=rf"record 1 of .*offset {SIZE}\) is no Example.*raw=True"):
            stoker.open(write(path, [ROWS[0], b"text", b"more text"]), **options)
        data = stoker.open(write(path, [ROWS[0], b"text", ROWS[2]]), **options)
        assert data[[0, 2]]["y"].tolist() == [0, 2]
        with pytest.raises(DataError, match=r"record 1 of .* is no Example"):
            data[1]
    with pytest.raises(DataError, match="have no features; pass raw=True"):
        stoker.open(write(path, [b""]))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("length", "problem"), [((256 << 20) + 1, "256 MiB; raise max_record_size"), (2**64 - 1, "write smaller")]
)
def test_a_record_past_the_limit_is_refused_before_memory_or_disk_is_taken(path, cache, pack, length, problem):
    path.write_bytes(pack(framed(b"first") + header(length) + bytes(40 << 20)))
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=rf"record 1 of .*offset 21\b.* has {length:,} bytes.*{problem}"):
            stoker.open(path, raw=True)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()
    assert not any(kept.stat().st_size for kept in cache.rglob("*") if kept.is_file())


def test_the_limit_holds_for_an_index_that_exists(path):
    write(path, [b"a", b"b" * 100])
    for _ in range(2):
        assert len(stoker.open(path, raw=True, max_record_size=100)) == 2
        with pytest.raises(DataError, match=r"record 1 of .*offset 17\) has 100 bytes.* is 99 B"):
            stoker.open(path, raw=True, max_record_size=99)
        write_dali(path, Path(f"{path}.idx"))


def test_endless_feature_names_need_a_schema(path):
    entries = b"".join(b"\x0a\x07\x0a\x05%05x" % number for number in range(100_001))
    write_large(path, [example(ROWS[7]) + field(1, entries)])
    with pytest.raises(DataError, match="over 100,000 features.*schema="):
        stoker.open(path)
    assert labels(path, schema=SCHEMA) == [7]


def test_a_file_that_changes_after_it_was_opened_is_noticed(path):
    data = stoker.open(write(path, ROWS))
    write(path, ROWS[:50])
    with pytest.raises(DataError, match="had 3,000 bytes when it was opened"):
        data[70]


def test_a_narrow_column_of_wide_records_is_read_in_bounded_memory(path):
    data = stoker.open(write_large(path, (example({"y": row, "image": bytes(100_000)}) for row in range(400))))
    assert view_of(data).access == "mapped"
    tracemalloc.start()
    try:
        assert data.select("y")[::-1]["y"].tolist() == list(range(400))[::-1]
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("schema", [None, {"y": "int64", "ids": ("int64", (None,))}])
def test_windows_are_sized_by_decoded_bytes_and_each_block_is_decoded_once(path, schema):
    tokens = example({"ids": [5] * 300}), example({"ids": [5] * 100})
    write_large(path, (example({"y": row}) + tokens[row % 2] for row in range(20_000)))
    data = stoker.open(path, schema=schema)
    assert view_of(data).blocks.total == pytest.approx(20_000 * (200 * 8 + 16), rel=0.02)
    rows, stats = epoch_on_ranks(data, 256, 3, "y", shuffle=stoker.Shuffle("4MiB"))
    assert np.array_equal(np.sort(rows), np.arange(20_000))
    assert decode_ratio(stats) < 1.2


def test_a_resumed_epoch_over_moved_files_goes_on_where_it_stopped(tmp_path):
    (tmp_path / "old").mkdir()
    for number in range(4):
        write(tmp_path / "old" / f"{number}.tfrecord", ROWS[25 * number :][:25])
    options = {"batch_size": 10, "shuffle": stoker.Shuffle(400)}
    with few_blocks():
        loader = stoker.Loader(stoker.open(tmp_path / "old"), **options)
        run = [(batch["y"].tolist(), loader.state_dict()) for batch in loader]
        loader = stoker.Loader(stoker.open((tmp_path / "old").rename(tmp_path / "new")), **options)
        loader.load_state_dict(run[3][1])
        assert [batch["y"].tolist() for batch in loader] == [rows for rows, _ in run[4:]]


def test_many_files_fit_few_descriptors(tmp_path):
    for number in range(200):
        write(tmp_path / f"{number}.tfrecord", [{"y": number}])
    code = """
        import resource, sys, stoker
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        print(sum(batch["y"].sum() for batch in stoker.Loader(stoker.open(sys.argv[1]), 32, shuffle=True)))
    """
    assert int(run_python(code, tmp_path)) == sum(range(200))
