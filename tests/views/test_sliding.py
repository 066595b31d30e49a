import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import Dataset, Loader, Shuffle, StokerWarning, from_arrays
from stoker.testing import check_source
from tests.doubles import Blocks, ids
from tests.support import decode_ratio, epoch_on_ranks


def runs_of(rows, size, stride):
    stretches = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return [part[at : at + size].tolist() for part in stretches for at in range(0, len(part) - size + 1, stride)]


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
@given(
    st.lists(st.integers(1, 20), min_size=2, max_size=15),
    st.sampled_from(["all", "slice", "where", "pieces", "backwards", "mapped"]),
    st.integers(1, 9),
    st.integers(1, 12),
    st.sampled_from([False, True, Shuffle(1), Shuffle(3000)]),
)
def test_rows_are_consecutive_and_never_span_a_gap(lengths, subset, size, stride, shuffle):
    whole, rows = Dataset(Blocks(lengths)), np.arange(sum(lengths))
    half = len(rows) // 2
    data, rows = {
        "all": lambda: (whole, rows),
        "slice": lambda: (whole.take(slice(1, -1)), rows[1:-1]),
        "where": lambda: (whole.where(lambda batch: batch["id"] % 17 > 0, "id").with_index(), rows[rows % 17 > 0]),
        "pieces": lambda: (
            stoker.concat([whole.take(slice(half)), whole.take(slice(half + 1, None))]),
            rows[rows != half],
        ),
        "backwards": lambda: (whole.take(np.roll(rows, half)), np.roll(rows, half)),
        "mapped": lambda: (whole.map(dict).take(rows[rows != half]), rows[rows != half]),
    }[subset]()
    windows, want = data.sliding(size, stride=stride), runs_of(rows, size, stride)
    assert len(windows) == len(want) and (not want or windows[:]["id"].tolist() == want)
    batches = list(Loader(windows, 5, shuffle=shuffle))
    assert sorted(ids(batches)) == sorted(want)
    for batch in batches:
        assert batch["text"] == [[f"row {row}" for row in window] for window in batch["id"]]


def test_it_equals_numpys_sliding_window_view_and_runs_on_across_files(tmp_path):
    series = np.random.default_rng(0).random((900, 3))
    for number, part in enumerate(np.split(series, [400])):
        np.save(tmp_path / f"{number}.npy", np.asfortranarray(part))
    want = np.lib.stride_tricks.sliding_window_view(series, 24, axis=0)[::5].transpose(0, 2, 1)
    check_source(stoker.open(tmp_path).sliding(24, stride=5, across_files=True), {"data": want})


@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize(("size", "stride"), [(2, 1), (10, 10), (7, 3), (25, 4)])
def test_an_epoch_decodes_little_more_than_the_data(size, stride, ranks):
    source = Blocks([10] * 1300)
    data = Dataset(source).select("id").sliding(size, stride=stride)
    windows, stats = epoch_on_ranks(data, 64, ranks, "id", shuffle=Shuffle(100_000), workers=0)
    assert sorted(windows[:, 0]) == list(range(0, 13_001 - size, stride))
    assert sum(len(np.unique(rows // 10)) for rows in source.reads) <= 1.2 * 1300
    assert 0.99 <= decode_ratio(stats) <= 1.2


def test_reaching_into_the_next_row_group_is_paid_for_too(tmp_path):
    pq.write_table(pa.table({"i": np.arange(200_000)}), tmp_path / "x.parquet", row_group_size=9000)
    data = stoker.open(tmp_path / "x.parquet").sliding(50, stride=10)
    windows, (stats,) = epoch_on_ranks(data, 1000, 1, "i", shuffle=Shuffle("400KiB"), workers=0)
    assert sorted(windows[:, 0]) == list(range(0, 199_951, 10)) and stats.decoded_bytes <= 1.2 * 8 * 200_000


def test_no_rows_is_warned_of_and_bad_sizes_are_refused():
    data = from_arrays(np.arange(5))
    with pytest.warns(StokerWarning, match="gives no rows"):
        assert len(data.sliding(6)) == 0
    for options in ({"size": 0}, {"size": 2, "stride": 0}):
        with pytest.raises(ValueError, match="at least 1"):
            data.sliding(**options)


def test_several_files_or_parts_must_be_called_one_series_or_not(tmp_path):
    np.save(tmp_path / "1.npy", np.arange(3)), np.save(tmp_path / "2.npy", np.arange(10, 13))
    files = stoker.open(tmp_path / "*.npy")
    parts = stoker.concat([np.arange(3), np.arange(10, 13)])
    for data in (files, parts, files.map(dict), files.cache(tmp_path / "cache"), files.take([0, 1, 2, 3, 4, 5])):
        with pytest.raises(ValueError, match="across_files=True .* or across_files=False"):
            data.sliding(3)
        assert data.sliding(3, across_files=False)[:]["data"].tolist() == [[0, 1, 2], [10, 11, 12]]
        assert data.sliding(3, across_files=True)[1]["data"].tolist() == [1, 2, 10]
    assert len(files.take(slice(3)).sliding(2)) == 2


@pytest.mark.parametrize("shuffle", [True, False])
def test_windows_that_overlap_are_never_split(tmp_path, shuffle):
    data = stoker.from_arrays(np.arange(100))
    for windows in (data.sliding(4), data.sliding(4, stride=3).map(dict), data.sliding(4).cache(tmp_path)):
        with pytest.raises(ValueError, match="split first"):
            windows.split([0.8, 0.2], shuffle=shuffle)
    train, test = data.sliding(4, stride=4).split([0.8, 0.2], shuffle=shuffle)
    assert sorted([*train[:]["data"].ravel(), *test[:]["data"].ravel()]) == list(range(100))
