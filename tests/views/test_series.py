"""Sliding windows inside episodes, and at offsets, against plain loops."""

import itertools
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker import Loader, Processes, Shuffle

pytestmark = [pytest.mark.filterwarnings("ignore:a shuffle window"), pytest.mark.filterwarnings("ignore:sliding")]


def table(path, episode, first=0, group=7):
    rows = np.arange(first, first + len(episode))
    columns = {"episode": episode, "x": rows, "y": -rows, "state": [[row, row + 0.5] for row in rows.tolist()]}
    pq.write_table(pa.table(columns), path, row_group_size=group)
    return path


def anchors(episode, low, high, stride):
    """The rows around which a window from `low` to `high` stays in one run."""
    runs = [[row for row, _ in run] for _, run in itertools.groupby(enumerate(episode), lambda pair: pair[1])]
    return [row for run in runs for row in range(run[0] - low, run[-1] - high + 1, stride)]


steps = st.lists(st.integers(-4, 4), min_size=1, max_size=3)


@settings(max_examples=30)
@given(st.lists(st.integers(1, 25), min_size=1, max_size=8), steps, steps, st.integers(1, 3), st.integers(1, 3))
def test_offsets_inside_episodes_on_any_ranks(tmp_path_factory, lengths, x, y, stride, world_size):
    episode = np.repeat(np.arange(len(lengths)) % 2, lengths)
    path = table(tmp_path_factory.mktemp("series") / "a.parquet", episode)
    data = stoker.open(path).sliding(offsets={"x": x, "y": y}, by="episode", stride=stride)
    expected = np.array(anchors(episode, min(0, *x, *y), max(0, *x, *y), stride), int)
    assert data.columns == ["episode", "x", "y", "state"] and len(data) == len(expected)
    assert data[:]["x"].tolist() == (expected[:, None] + x).tolist()
    if not len(expected):
        return
    options, seen = {"shuffle": Shuffle(300), "workers": 0}, []
    first = Loader(data, 2, **options)
    batches = [next(iter(first))] if len(data) > 2 else []
    for rank in range(world_size):
        (loader := Loader(data, 3, rank=rank, world_size=world_size, **options)).load_state_dict(first.state_dict())
        batches += loader
    for batch in batches:
        rows = batch["state"][:, 0].astype(int)
        assert (batch["x"] == rows[:, None] + x).all() and (batch["y"] == -(rows[:, None] + y)).all()
        assert (batch["episode"] == episode[rows]).all()
        seen += rows.tolist()
    assert sorted(seen) == expected.tolist()


@pytest.mark.parametrize("workers", [0, Processes(1)])
def test_windows_stay_inside_episodes_when_that_column_is_left_out(tmp_path, workers):
    episode = ["a"] * 5 + ["b"] * 2 + ["a"] * 9
    data = stoker.open(table(tmp_path / "a.parquet", episode)).sliding(3, by="episode").select("x").map(dict)
    with Loader(data, 4, shuffle=True, workers=workers) as loader:
        windows = sorted(window for batch in loader for window in batch["x"].tolist())
    assert windows == [[row, row + 1, row + 2] for row in anchors(episode, 0, 2, 1)]


def test_a_change_is_found_between_the_batches_of_the_scan():
    episode = np.arange(300_000) // (1 << 15)
    assert len(stoker.from_arrays({"episode": episode}).sliding(2, by="episode")) == 300_000 - 10


def test_files_need_across_files_only_where_an_episode_may_go_on(tmp_path):
    first, second = table(tmp_path / "a.parquet", [0, 0, 1, 1]), table(tmp_path / "b.parquet", [2, 2, 2], 4)
    for paths in ([first, second], [second, first]):
        data = stoker.open(paths).sliding(2, by="episode")
        assert next(iter(Loader(data, 4, shuffle=True)))["x"][:, 0].tolist() == (
            next(iter(Loader(stoker.open(tmp_path).sliding(2, by="episode"), 4, shuffle=True)))["x"][:, 0].tolist()
        )
    table(second, [1, 1, 2], 4)
    with pytest.raises(ValueError, match="across_files"):
        stoker.open(tmp_path).sliding(2, by="episode")
    assert stoker.open(tmp_path).sliding(2, by="episode", across_files=True)[:]["x"][:, 0].tolist() == [0, 2, 3, 4]
    apart = stoker.open(tmp_path).sliding(offsets={"x": [1]}, across_files=False)
    assert apart[:]["x"][:, 0].tolist() == [1, 2, 3, 5, 6]


def test_files_that_are_not_in_the_order_of_time_are_no_series(tmp_path):
    for name, month in (("jan", "2020-01"), ("feb", "2020-02")):
        days = np.arange(month, np.datetime64(month) + 1, dtype="M8[D]").astype("M8[s]")
        pq.write_table(pa.table({"time": days}), tmp_path / f"{name}.parquet")
    with pytest.raises(stoker.DataError, match="'time' goes back at row 0 of .*jan.parquet"):
        stoker.open(tmp_path).sliding(2, across_files=True)
    assert len(stoker.open([tmp_path / "jan.parquet", tmp_path / "feb.parquet"]).sliding(2, across_files=True)) == 59


@pytest.mark.parametrize(("steps", "calendar"), [(1, "standard"), (4, "standard"), (4, "noleap")])
def test_short_files_and_other_calendars_are_checked_too(tmp_path, steps, calendar):
    for name, day in (("a", "2020-02-01"), ("b", "2020-01-31")):
        time = xr.date_range(day, periods=steps, freq="6h", calendar=calendar)
        xr.Dataset({"t": ("time", np.zeros(steps))}, {"time": time}).to_netcdf(tmp_path / f"{name}.nc")
    with pytest.raises(stoker.DataError, match="'time' goes back"):
        stoker.open(tmp_path / "*.nc").sliding(2, across_files=True)
    assert len(stoker.open([tmp_path / "b.nc", tmp_path / "a.nc"]).sliding(2, across_files=True)) == 2 * steps - 1


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_no_window_or_patch_spans_two_files_in_any_order_of_a_list(tmp_path, order):
    data = stoker.open([table(tmp_path / f"{at}.parquet", [0] * 3, 10 * at) for at in order]).select("x")
    expected = [[10 * at + row, 10 * at + row + 1] for at in order for row in range(2)]
    assert data.sliding(2, across_files=False)[:]["x"].tolist() == expected
    assert data.patches((2,), stride=1)[:]["x"].tolist() == expected


@pytest.mark.parametrize("options", [{"size": 2, "by": "episode"}, {"offsets": {"x": [0, 1]}}])
def test_a_state_fits_a_list_in_any_order(tmp_path, options):
    paths = [table(tmp_path / f"{at}.parquet", [0, 0, 0, 1, 1, 0, 0], 10 * at) for at in range(3)]
    loaders = [
        Loader(stoker.open(list(order)).sliding(**options, across_files=False), 2, shuffle=True, workers=0)
        for order in itertools.permutations(paths)
    ]
    assert len({str(loader.state_dict()) for loader in loaders}) == 1
    assert len({str([batch["x"].tolist() for batch in loader]) for loader in loaders}) == 1


def test_many_offsets_with_a_stride_take_no_memory_for_each_pair(tmp_path):
    pq.write_table(pa.table({"x": np.arange(200_000)}), tmp_path / "a.parquet")
    data = stoker.open(tmp_path / "a.parquet").sliding(offsets={"x": range(0, 200, 2)}, stride=3)
    tracemalloc.start()
    first = next(iter(Loader(data, 2, workers=0)))["x"]
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert first[1].tolist() == list(range(3, 203, 2)) and peak < 50 << 20


def test_only_the_rows_at_the_offsets_are_decoded(tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", mode="w")
    for name in "xy":
        group.create_array(name, data=np.arange(1.0, 101)[:, None].repeat(10_000, 1), chunks=(1, 10_000))
    for row in range(100):
        for name in (name for name, needed in (("x", (0, 1)), ("y", (7,))) if row % 10 not in needed):
            (tmp_path / f"a.zarr/{name}/c/{row}/0").write_bytes(b"never read")
    loader = Loader(stoker.open(tmp_path / "a.zarr").sliding(offsets={"x": [-1, 0], "y": 6}, stride=10), 10, workers=0)
    (batch,) = loader
    assert batch["x"].shape == (10, 2, 10_000) and batch["y"][:, 0].tolist() == list(range(8, 101, 10))
    assert loader.stats().decoded_bytes == 30 * 80_000


def test_a_list_column_is_an_array_only_if_every_row_is_as_long(tmp_path):
    pq.write_table(pa.table({"even": [[1, 2]] * 200, "late": [[1, 2]] * 199 + [[3]]}), tmp_path / "a.parquet")
    batch = stoker.open(tmp_path / "a.parquet").sliding(3)[:4]
    assert batch["even"].shape == (4, 3, 2) and isinstance(batch["late"], list)


def test_offsets_follow_a_map_and_share_codes_across_a_split():
    data = stoker.from_arrays({"x": np.arange(8), "name": list("aabbccdd")})
    doubled = data.map(lambda batch: batch | {"x": batch["x"] * 2}).sliding(offsets={"x": [-1, 1]})
    assert doubled[0]["x"].tolist() == [0, 4] and doubled[0]["name"] == "a"
    last = data.split([4, 4], shuffle=False)[1].sliding(offsets={"x": [1]}, by="name").encode("name")
    assert last[:]["name"].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either a size"),
        ({"size": 2, "offsets": {"x": [0]}}, "either a size"),
        ({"offsets": {"z": [0]}}, "'z'"),
        ({"offsets": {"x": []}}, "no offsets"),
        ({"offsets": {"x": [0.5]}}, "must be an integer"),
        ({"size": 2, "by": "wide"}, "one value a row"),
        ({"size": 2, "by": "gappy"}, "null in row 1"),
        ({"size": 2, "by": "name"}, "null in row 2"),
    ],
)
def test_bad_arguments_say_what_to_do(options, message):
    columns = {"x": [0, 1, 2], "wide": np.eye(3), "gappy": [0.0, np.nan, 1.0], "name": ["a", "a", None]}
    with pytest.raises((TypeError, ValueError), match=message):
        stoker.from_arrays(columns).sliding(**options)
