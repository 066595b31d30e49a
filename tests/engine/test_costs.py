"""How the work grows, counted in calls, reads and bytes, and never timed."""

import sys
import tracemalloc
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker import Dataset, Loader, Shuffle
from stoker.engine import pipeline
from stoker.views.leaf import Leaf
from tests.doubles import Blocks, Numbers, ids

pytestmark = pytest.mark.filterwarnings("ignore:a shuffle window")


@pytest.fixture(autouse=True)
def jobs_of_any_length(monkeypatch):
    """The machine's speed has no say in how many batches a job makes."""
    monkeypatch.setattr(pipeline, "JOB_SECONDS", 1e6)
    monkeypatch.setattr(pipeline, "_MOST_JOB_SECONDS", 1e6)


def python_calls(work):
    calls, before = [], sys.getprofile()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(None))
    try:
        work()
    finally:
        sys.setprofile(before)
    return len(calls)


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def typed(count):
    source = Numbers(count)
    source.schema = {"id": stoker.Field(np.dtype(np.int64))}
    return source


@pytest.mark.parametrize("step", ["map", "collate_fn", "concat", "mix"])
def test_a_function_is_called_on_slices_of_a_few_large_reads(step):
    data = Dataset(source := typed(16_000))
    data = {
        "map": data.map(dict),
        "collate_fn": data,
        "concat": stoker.concat([data.map(dict), data]),
        "mix": stoker.mix([data.map(dict), data], [1, 1]),
    }[step]
    loader = Loader(data, 8, shuffle=True, workers=0, collate_fn=list if step == "collate_fn" else None)
    batches = sum(1 for _ in loader)
    assert batches >= 2000 and len(source.reads) < batches / 50


@pytest.mark.parametrize("combine", [stoker.concat, lambda parts: stoker.mix(parts, [1] * len(parts))])
def test_the_work_is_at_most_linear_in_the_parts(combine):
    def calls(count):
        data = combine([stoker.from_arrays({"x": np.zeros(20_000 // count)}) for _ in range(count)])
        return python_calls(lambda: list(Loader(data, 256, shuffle=True, workers=0)))

    assert calls(200) < 15 * calls(20)


def test_an_unshuffled_mix_shares_one_budget_of_memory():
    sources = [Blocks([1000] * 400) for _ in range(40)]  # 40 MB each, by their own account
    with Loader(stoker.mix(sources, [1] * 40), 80, workers=0) as loader:
        list(islice(loader, 3))
    assert 100 * sum(source.rows_read for source in sources) < 2 * (256 << 20)


def test_a_concat_after_a_mix_decodes_each_row_about_once():
    source = Blocks([20] * 1000)
    data = stoker.concat([stoker.mix([source, source], [1, 1], length=20_000), Blocks([10])])
    assert len(ids(Loader(data, 256, shuffle=Shuffle(100_000)))) == 20_010
    assert source.rows_read < 2 * 20_000


def test_a_damaged_block_is_read_a_few_times_and_not_once_a_row(tmp_path, monkeypatch):
    path, reads = tmp_path / "a.parquet", []
    pq.write_table(pa.table({"id": range(10_000)}), path, 500, use_dictionary=False, write_page_checksum=True)
    with open(path, "r+b") as file:
        file.seek(pq.read_metadata(path).row_group(6).column(0).data_page_offset + 200)
        file.write(b"damage")
    data = stoker.open(path)
    read = Leaf._fetch
    monkeypatch.setattr(Leaf, "_fetch", lambda leaf, asked, *rest: reads.append(asked.rows) or read(leaf, asked, *rest))
    rows = ids(Loader(data, 100, shuffle=Shuffle(20_000), skip_errors=500))
    assert sorted(rows) == [*range(3000), *range(3500, 10_000)]
    assert 0 < sum(((one >= 3000) & (one < 3500)).any() for one in reads) < 25


def test_rows_in_order_keep_their_block_and_a_lone_row_is_read_alone():
    data = Dataset(source := Blocks([100] * 5))
    assert data[250]["id"] == 250 and source.rows_read == 1
    assert [data[row]["text"] for row in range(500)] == [f"row {row}" for row in range(500)]
    assert len(source.reads) <= 1 + 2 * 5


def test_a_row_that_is_changed_leaves_the_kept_block_alone():
    data = Dataset(Blocks([100]))
    data[2], data[3]["run"].fill(0)
    assert data[3]["run"].tolist() == [4, 4, 4]


def test_the_first_row_of_large_ones_takes_little_memory(tmp_path):
    table = pa.table({"jpeg": [b"a" * 200_000] * 25})
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema, compression="zstd", use_dictionary=False) as out:
        for _ in range(80):
            out.write_table(table)
    data = stoker.open(tmp_path / "a.parquet")
    assert peak_bytes(lambda: next(iter(data))) < 150e6  # of 400 MB
