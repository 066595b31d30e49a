"""The cases that no one part's tests play through from end to end."""

import os
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker import DataError, Loader, Pad, Shuffle
from tests import tfrecords
from tests.doubles import Blocks, Numbers, ids, noisy, plain
from tests.support import on_ranks, run_python

pytestmark = pytest.mark.filterwarnings("ignore:a shuffle window")


def test_random_draws_follow_ranks_and_epochs_and_not_workers_or_a_resume():
    data, options = stoker.Dataset(Numbers(40)).map_rows(noisy, random=True), {"shuffle": True, "epochs": 2}
    inline, *threaded = (on_ranks(data, 4, 2, workers=workers, **options)[0] for workers in (0, 1, 4))
    assert all(list(map(plain, run)) == list(map(plain, inline)) for run in threaded)
    assert len({draw for rank in inline for draw in ids(rank, "noise")}) == 80
    _, state = on_ranks(data, 4, 2, steps=7, workers=4, **options)
    rest, _ = on_ranks(data, 4, 2, state, workers=1, **options)
    assert list(map(plain, rest)) == [plain(rank[7:]) for rank in inline]


@pytest.mark.parametrize("filled", [False, True])
@pytest.mark.parametrize("count", [1003, 3])
def test_a_metric_over_four_ranks_equals_that_of_one_process(count, filled):
    scores = np.arange(1, count + 1) ** 2
    ranks, _ = on_ranks(stoker.from_arrays({"score": scores}), 25, 4, collate_fn=Pad(fill_batch=filled))
    seen = np.concatenate([batch["score"][batch.get("valid", slice(None))] for rank in ranks for batch in rank])
    assert [len(rank) for rank in ranks] == [-(-count // 100)] * 4
    assert (len(seen), seen.sum()) == (count, scores.sum())


@pytest.mark.parametrize("pattern", ["", "*.npy"])
def test_ranks_that_list_a_folder_in_different_orders_share_it_exactly(tmp_path, monkeypatch, pattern):
    for number, rows in enumerate(np.array_split(np.arange(100), 12)):
        np.save(tmp_path / f"part-{number}.npy", rows)
    scandir, seen, listed = os.scandir, [], set()

    class Listing(nullcontext):
        def __init__(self, path):
            with scandir(path) as entries:
                super().__init__(iter(sorted(entries, key=lambda entry: entry.name, reverse=rank == 1)))
            listed.add(rank)

        def __iter__(self):
            return self.enter_result

    for rank in range(2):
        with monkeypatch.context() as patch:
            patch.setattr(os, "scandir", Listing)
            data = stoker.open(tmp_path / pattern)
        seen += ids(Loader(data, 8, shuffle=True, rank=rank, world_size=2), "data")
    assert listed == {0, 1} and sorted(seen) == list(range(100))


@pytest.mark.parametrize("shuffle", [True, Shuffle(8000)])
def test_a_mix_goes_from_four_ranks_to_two_to_three(shuffle):
    small = stoker.Dataset(Blocks([10] * 15)).map(lambda batch: batch | {"id": -1 - batch["id"]})
    data, seen, state = stoker.mix([Blocks([20] * 35), small], [7, 3], length=1000), [], None
    for world_size, batch_size, steps in [(4, 8, 7), (2, 16, 9), (3, 10, None)]:
        ranks, state = on_ranks(data, batch_size, world_size, state, steps, shuffle=shuffle)
        seen += [row for rank in ranks for row in ids(rank)]
    assert sorted(seen) == sorted([*range(-150, 0), *range(-150, 700)])


def test_an_object_that_seeks_and_then_reads_is_safe_by_default(tmp_path):
    np.arange(2000).astype("<i8").tofile(tmp_path / "numbers")

    class Seeker:
        def __len__(self):
            return 2000

        def __getitem__(self, row):
            file.seek(8 * row)
            return {"asked": row, "found": int.from_bytes(file.read(8), "little")}

    with open(tmp_path / "numbers", "rb", buffering=0) as file:
        batches = list(Loader(Seeker(), 16, shuffle=True))
    assert ids(batches, "found") == ids(batches, "asked") and sorted(ids(batches, "found")) == list(range(2000))


@pytest.mark.parametrize("shuffle", [False, True, Shuffle(1000, mode="blocks")])
def test_three_damaged_records_on_two_ranks(tmp_path, shuffle):
    damaged, records = [17, 18, 150], [bytearray(tfrecords.framed(tfrecords.example({"id": n}))) for n in range(200)]
    for row in damaged:
        records[row][-5] ^= 1
    (tmp_path / "a.tfrecord").write_bytes(b"".join(records))
    data = stoker.open(tmp_path / "a.tfrecord")
    with pytest.raises(DataError, match=r"record (17|18|150) of .*a\.tfrecord"):
        on_ranks(data, 8, 2, shuffle=shuffle)
    ranks, _ = on_ranks(data, 8, 2, shuffle=shuffle, skip_errors=3)
    assert len(ranks[0]) == len(ranks[1]) == 13
    assert sorted(ids(ranks[0] + ranks[1])) == [row for row in range(200) if row not in damaged]


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("kind", ["text", "list"])
def test_a_window_of_over_two_gibibytes_of_one_column(tmp_path, kind):
    count, size = 2200, 1 << 20

    def value(row):
        return f"{row:07}|" * (size // 8) if kind == "text" else np.full(size // 8 + row % 3, row)

    def table(rows):
        return pa.table({"id": list(rows), "value": list(map(value, rows))})

    with pq.ParquetWriter(tmp_path / "a.parquet", table([0]).schema, compression="zstd") as writer:
        for first in range(0, count, 50):
            writer.write_table(table(range(first, first + 50)))
    seen = []
    with Loader(stoker.open(tmp_path / "a.parquet"), 8, shuffle=Shuffle("4GiB"), collate_fn=Pad(columns=[])) as loader:
        for batch in loader:
            for row, got in zip(batch["id"].tolist(), batch["value"], strict=True):
                assert got == value(row) if kind == "text" else np.array_equal(got, value(row)), row
                seen.append(row)
        assert 2 << 30 < loader.stats().decoded_bytes < 1.2 * count * size, "one window did not hold it all"
    assert sorted(seen) == list(range(count))


def test_a_hundred_jax_batches_and_slices_of_them_never_change():
    code = """
        import numpy as np, stoker
        table = np.arange(25_600 * 128, dtype=np.int32).reshape(-1, 128)
        with stoker.Loader(stoker.from_arrays({"x": table}), 256, output="jax", prefetch=2, epochs=2) as loader:
            kept = [np.asarray(batch["x"])[3:9] if step % 2 else batch["x"] for step, batch in enumerate(loader)][:100]
        wanted = [rows[3:9] if step % 2 else rows for step, rows in enumerate(np.split(table, 100))]
        print(sum(map(np.array_equal, kept, wanted)))
    """
    assert run_python(code) == "100\n"
