"""Lists of numbers that are read straight from their pages, against pyarrow's reading of the same file."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker import _kernels
from stoker.sources.arrow import pages, row_groups

DTYPES = ["f4", "f8", "i8", "u8", "i4", "u4", "i2", "u2", "i1", "u1"]


@pytest.fixture
def taken(monkeypatch):
    """The rows of each piece that came straight from the pages."""
    counts, real, fill = [], pages.Lists.take, pages.Lists.fill
    monkeypatch.setattr(pages.Lists, "fill", lambda lists, out: fill(lists, out) and not counts.append(len(out)))
    monkeypatch.setattr(pages.Lists, "take", lambda lists, rows: (real(lists, rows), counts.append(rows))[0])
    monkeypatch.setattr(row_groups, "_PIECE_BYTES", 2000)
    monkeypatch.setattr(row_groups, "_COLUMN_BYTES", 1)
    return counts


def some_lists(chance, dtype, count, width=None, nullable=True):
    lengths = np.full(count, width) if width else chance.integers(1, chance.choice([2, 4, 90]), count)
    kinds = chance.integers(-(2**63), 2**63, chance.choice([1, 3, 300, 70_000])).astype(dtype)
    values = np.repeat(chance.choice(kinds, lengths.sum()), chance.choice([1, 20]))[: lengths.sum()]
    item = pa.field("element", pa.from_numpy_dtype(values.dtype), nullable)
    kind = pa.list_(item, width) if width else (pa.large_list if chance.random() < 0.3 else pa.list_)(item)
    return pa.array(np.split(values, np.cumsum(lengths)[:-1]), kind)


def read(path, column="x"):
    return [None if row is None else row.tolist() for row in stoker.open(path)[:][column]]


@pytest.mark.parametrize("seed", range(60))
def test_every_usual_way_of_writing_gives_pyarrows_values(tmp_path, taken, seed):
    chance, count = np.random.default_rng(seed), 700
    x = some_lists(chance, DTYPES[seed % 10], count, [None, 1, 7, 64][seed % 4], chance.random() < 0.5)
    schema = pa.schema([("id", pa.int64()), pa.field("x", x.type, chance.random() < 0.5)])
    pq.write_table(
        pa.table([np.arange(count), x], schema=schema),
        path := tmp_path / "a.parquet",
        row_group_size=int(chance.choice([99, count])),
        compression=str(chance.choice(["none", "snappy", "zstd"])),
        data_page_version=str(chance.choice(["1.0", "2.0"])),
        data_page_size=int(chance.choice([100, 3000, 1 << 20])),
        write_batch_size=int(chance.choice([5, 1024])),
        use_dictionary=bool(chance.random() < 0.7),
        dictionary_pagesize_limit=int(chance.choice([500, 1 << 20])),
        write_page_checksum=bool(chance.random() < 0.5),
    )
    assert read(path) == pq.read_table(path)["x"].to_pylist()
    assert sum(taken) == count
    some = stoker.open(path)[[5, 650, 6]]
    assert some["id"].tolist() == [5, 650, 6] and [row.tolist() for row in some["x"]] == x.take([5, 650, 6]).to_pylist()


@pytest.mark.parametrize("writer", ["polars", "duckdb"])
def test_the_pages_of_other_writers(tmp_path, taken, writer):
    table = pa.table({"x": some_lists(np.random.default_rng(1), "i4", 3000)})
    path = str(tmp_path / "a.parquet")
    pl.from_arrow(table).write_parquet(path) if writer == "polars" else duckdb.from_arrow(table).write_parquet(path)
    assert read(path) == table["x"].to_pylist()
    assert sum(taken) == 3000


@pytest.mark.parametrize("odd", [[], [1.0, None]])
def test_pyarrow_goes_on_from_an_unusual_page(tmp_path, taken, odd):
    rows = [[float(row), 0.5] for row in range(2000)]
    rows[1500] = odd
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"x": rows, "id": range(2000)}), path, data_page_size=500, write_batch_size=10)
    batch = stoker.open(path).fill_null(-1)[:]
    rows[1500] = odd and [1.0, -1.0]
    assert [row.tolist() for row in batch["x"]] == rows and batch["id"].tolist() == list(range(2000))
    assert 0 < sum(taken) <= 1500


def test_a_row_may_go_on_in_the_next_page(tmp_path, monkeypatch):
    split = [([0, 2], [0, 1, 2]), ([], [3, 4]), ([1], [5, 6]), ([], [7])]
    decoded = ((np.array(starts, np.int64), np.array(values)) for starts, values in split)
    monkeypatch.setattr(pages, "_decoded", lambda *_: decoded)
    pq.write_table(pa.table({"x": [[9]] * 3}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == [[0, 1], [2, 3, 4, 5], [6, 7]]


@pytest.mark.parametrize(
    ("starts", "expected"), [([[0, 3], [], [1]], [[0, 1, 2], [3, 4, 5], [6, 7, 8]]), ([[0, 2], [], [1]], [[9] * 3] * 3)]
)
def test_so_may_a_row_of_fixed_size_and_one_of_another_size_is_left_to_pyarrow(tmp_path, monkeypatch, starts, expected):
    decoded = zip(map(np.int64, starts), np.split(np.arange(9), [4, 5]), strict=True)
    monkeypatch.setattr(pages, "_decoded", lambda *_: decoded)
    pq.write_table(pa.table({"x": pa.array([[9] * 3] * 3, pa.list_(pa.int64(), 3))}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet") == expected


@pytest.mark.parametrize("width", [None, 6])
@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("compression", ["none", "snappy"])
def test_a_damaged_page_is_refused_or_read_as_pyarrow_reads_it(tmp_path, version, compression, width):
    chance, path = np.random.default_rng(0), tmp_path / "a.parquet"
    rows = [chance.integers(0, 40, width or length).tolist() for length in chance.integers(1, 12, 40)]
    options = {"data_page_size": 100, "write_batch_size": 40, "dictionary_pagesize_limit": 280}
    table = pa.table({"x": pa.array(rows, pa.list_(pa.int64(), width or -1))})
    pq.write_table(table, path, compression=compression, data_page_version=version, **options)
    whole, size = path.read_bytes(), pq.read_metadata(path).row_group(0).column(0).total_compressed_size

    def outcome():
        try:
            return read(path)
        except stoker.DataError:
            return None

    refused = 0
    for at in chance.integers(4, 4 + size, 150):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << chance.integers(8)]) + whole[at + 1 :])
        ours = outcome()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pages, "suits", lambda _: False)
            assert ours == outcome() or ours == rows, at
        refused += ours is None
    assert refused


def test_codes_of_every_width_against_plain_arithmetic():
    chance = np.random.default_rng(0)
    for width in range(33):
        dictionary = chance.random(min(2**width, 5000))
        codes, out = chance.integers(0, len(dictionary), 24).tolist(), np.empty(26)
        packed = sum(code << width * at for at, code in enumerate(codes)).to_bytes(3 * width, "little")
        data = bytes([width, 5 << 1]) + codes[0].to_bytes(-(-width // 8), "little") + bytes([3 << 1 | 1]) + packed
        assert _kernels.look_up(np.frombuffer(data, np.uint8), dictionary, out)
        assert np.array_equal(out, dictionary[(codes[:1] * 5 + codes)[:26]])
        assert not _kernels.look_up(np.frombuffer(data, np.uint8), dictionary, np.empty(30))
        assert not _kernels.look_up(np.frombuffer(data, np.uint8), dictionary[: max(codes[:21])], out)
