"""Patches, against slices of the same arrays in NumPy."""

import itertools
import pickle

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker import Loader, Processes, Shuffle, _kernels
from stoker.dataset.dataset import view_of
from stoker.engine.reading import needed_rows
from stoker.order.schedule import Drawing
from stoker.views.layout import arrange, choose_order
from tests.support import corpus

pytestmark = pytest.mark.filterwarnings("ignore:a shuffle window")


def volume(shape, dtype="i4"):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def saved(kind, path, arrays, chunks):
    """Write the arrays in some format, and return what `stoker.open` takes."""
    if kind.startswith("zarr"):
        group = zarr.open_group(path := f"{path}.zarr", mode="w")
        for name, array in arrays.items():
            own = (*chunks, *array.shape[len(chunks) :])
            shards = tuple(2 * size for size in own) if kind == "zarr in shards" else None
            group.create_array(name, data=array, chunks=own, shards=shards)
    elif kind.startswith("npy"):
        for name, array in arrays.items():
            np.save(f"{path}-{name}.npy", array if kind == "npy" else np.asfortranarray(array))
        return {name: f"{path}-{name}.npy" for name in arrays}
    elif kind == "npz":
        np.savez_compressed(path := f"{path}.npz", **arrays)
    else:
        with h5py.File(path := f"{path}.h5", "w") as file:
            for name, array in arrays.items():
                own = tuple(map(min, (*chunks, *array.shape[len(chunks) :]), array.shape))
                options = {} if kind == "plain hdf5" else {"chunks": own, "compression": "gzip", "shuffle": True}
                file.create_dataset(name, data=array, **options)
    return path


def check(batch, arrays, shape):
    """Return the corners, once each patch is known to hold what its corner says."""
    corners = [tuple(corner) for corner in np.asarray(batch["corner"]).tolist()]
    for at, corner in enumerate(corners):
        box = tuple(slice(start, start + size) for start, size in zip(corner, shape, strict=True))
        for name, array in arrays.items():
            np.testing.assert_array_equal(batch[name][at], array[box])
    return corners


def corners_of(batches, arrays, shape):
    return [corner for batch in batches for corner in check(batch, arrays, shape)]


def grid(lengths, shape, stride):
    axes = (range(0, length - size + 1, step) for length, size, step in zip(lengths, shape, stride, strict=True))
    return list(itertools.product(*axes))


KINDS = ["zarr", "zarr in shards", "hdf5", "plain hdf5", "npy", "npy in Fortran order", "npz", "memory"]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8)
@given(st.integers(0, 2**32))
def test_any_grid_on_any_chunks(tmp_path_factory, kind, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, [14, 60, 90])[: rng.integers(1, 4)]
    shape, chunks = (tuple(rng.integers((lengths + 3) // 4, lengths + 1).tolist()) for _ in range(2))
    stride = tuple(rng.integers((lengths + 4) // 5, lengths + 2).tolist())
    arrays = {"x": volume((*lengths, 8), ">f8"), "y": volume(lengths, "u2")}
    path = tmp_path_factory.mktemp("grid") / "a"
    whole = stoker.from_arrays(arrays) if kind == "memory" else stoker.open(saved(kind, path, arrays, chunks))
    data, expected = whole.patches(shape, stride=stride), grid(lengths, shape, stride)
    assert check(data[:], arrays, shape) == expected
    assert corners_of(Loader(data, 5, workers=0), arrays, shape) == expected
    shuffled = Loader(data, 5, shuffle=Shuffle(int(rng.integers(1, 1 << 18))), seed=seed, workers=0)
    assert sorted(corners_of(shuffled, arrays, shape)) == expected
    assert len(corners_of(Loader(whole.patches(shape, count=9), 4, shuffle=True), arrays, shape)) == 9


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    arrays = {"x": volume((70, 90, 100), "f4"), "y": volume((70, 90, 100), "u1")}
    return stoker.open(saved("zarr", tmp_path_factory.mktemp("scan") / "a", arrays, (16, 32, 32))), arrays


@pytest.mark.parametrize("count", [None, 150])
@pytest.mark.parametrize(("before", "after"), [(1, 3), (3, 2)])
def test_a_state_loads_on_another_world_size(scan, count, before, after):
    data, shape = scan[0].patches((12, 16, 16), count=count), (12, 16, 16)

    def ranks(world_size):
        options = {"shuffle": Shuffle("1MiB"), "seed": 3, "world_size": world_size}
        return [Loader(data, 4, rank=rank, **options) for rank in range(world_size)]

    first = ranks(before)
    seen = [corner for loader in first for corner in corners_of(itertools.islice(loader, 5), scan[1], shape)]
    for loader in ranks(after):
        loader.load_state_dict(first[0].state_dict())
        seen += corners_of(loader, scan[1], shape)
    assert len(seen) == len(set(seen)) == 150
    assert set(seen) == set(corners_of(ranks(1)[0], scan[1], shape))


@pytest.mark.parametrize("workers", [2, Processes(1)])
def test_draws_differ_by_epoch_and_seed_but_not_by_workers(scan, workers):
    data = scan[0].patches((8, 8, 8), count=40).map(dict)

    def epochs(**options):
        with Loader(data, 8, shuffle=True, **options) as loader:
            return [corners_of(loader, scan[1], (8, 8, 8)) for _ in range(2)]

    first, second = epochs(workers=0)
    assert epochs(workers=workers) == [first, second]
    assert not set(first) & set(second) and not set(first) & set(epochs(seed=1)[0])


def test_random_patches_are_uniform_over_files_of_two_sizes(tmp_path):
    for name, depth in (("a", 6), ("b", 14)):
        saved("zarr", tmp_path / name, {"x": volume((depth, 9, 10))}, (4, 4, 4))
    data = stoker.open(tmp_path / "*.zarr").patches((3, 4, 5), count=200).select("corner")
    seen = np.zeros((20, 9, 10), int)
    for batch in Loader(data, 200, epochs=60, workers=0):
        np.add.at(seen, tuple(batch["corner"].T), 1)
    valid = seen[[*range(4), *range(6, 18)], :6, :6]
    assert valid.sum() == 12_000 and valid.min() > 0
    # A patch comes at most once an epoch, so its count is binomial.
    chance = 200 / valid.size
    assert 0.85 < valid.var() / (60 * chance * (1 - chance)) < 1.15


def test_a_very_long_recording_costs_no_memory_for_each_sample(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=(10**11,), chunks=(10**6,), dtype="i1", fill_value=3)
    batch = next(iter(Loader(stoker.open(tmp_path / "a.zarr").patches((400_000,), count=4), 4, shuffle=True)))
    assert (batch["data"] == 3).all() and batch["corner"].max() > 10**9


def test_volumes_of_one_shape_draw_their_own_corners_and_cannot_be_zipped():
    first, second = (stoker.from_arrays(volume((30, 30)) + at).patches((2, 2), count=5) for at in range(2))
    assert len(np.unique(stoker.concat([first, second])[:]["corner"], axis=0)) > 5
    with pytest.raises(ValueError, match="zip first, and then call patches"):
        stoker.zip([first.select("data"), second.select("corner")])
    assert (
        stoker.zip([first.select("data"), first.select("corner")])[:]["corner"].tolist() == first[:]["corner"].tolist()
    )


def test_more_patches_than_places_cover_each_alike():
    corners = stoker.from_arrays(volume((3, 3))).patches((2, 2), count=10)[:]["corner"]
    assert sorted(np.unique(corners, axis=0, return_counts=True)[1]) == [2, 2, 3, 3]


@pytest.fixture
def chunks_read(monkeypatch):
    from stoker.sources.zarr.arrays import Local

    places, copy = [], Local._copy
    monkeypatch.setattr(Local, "_copy", lambda self, blobs, *rest: places.append(rest[0]) or copy(self, blobs, *rest))
    return places


def test_only_the_chunks_that_are_touched_are_read(scan, chunks_read):
    data = scan[0].select("x").cast({"x": "float64"}).patches((8, 8, 8), count=3)
    corners = corners_of(Loader(data, 2, shuffle=True, workers=0), {"x": scan[1]["x"]}, (8, 8, 8))
    ends = (
        np.add(corner, reach) // (16, 32, 32) for corner in corners for reach in itertools.product((0, 7), repeat=3)
    )
    assert sorted(chunks_read) == sorted({tuple(place.tolist()) for place in ends})


@pytest.mark.parametrize("memory", ["1MiB", "64MiB"])
@pytest.mark.parametrize("options", [{}, {"stride": 6}, {"count": 600}])
def test_a_chunk_is_decoded_about_once(scan, chunks_read, memory, options):
    data = scan[0].select("x").patches((12, 12, 12), **options)
    assert sum(len(batch["x"]) for batch in Loader(data, 64, shuffle=Shuffle(memory), workers=0)) == len(data)
    assert len(chunks_read) <= 1.3 * 5 * 3 * 4


def test_a_volume_that_is_sorted_by_depth_gives_mixed_batches(tmp_path):
    path = saved("zarr", tmp_path / "a", {"x": np.zeros((256, 128, 128), "f4")}, (16, 16, 16))
    loader = Loader(stoker.open(path).patches((16, 16, 16), count=2048), 64, shuffle=Shuffle("8MiB"))
    assert min(len(set(batch["corner"][:, 0] // 32)) for batch in loader) >= 6


def test_a_small_window_over_a_large_volume_keeps_to_its_memory(tmp_path):
    zarr.create_array(tmp_path / "a.zarr", shape=(2048, 1024, 1024), chunks=(64, 64, 64), dtype="u2")
    data, shuffle = stoker.open(tmp_path / "a.zarr").patches((64, 64, 64), count=16_000), Shuffle("64MiB")
    view, arrangement = arrange(view_of(data), choose_order(view_of(data), shuffle), Drawing(shuffle=shuffle))
    for window in arrangement.windows_for(0, 2000):
        (tiles,) = needed_rows(view, window.contents()).values()
        assert len(tiles) * 2 * 64**3 < 1.7 * (64 << 20)


@pytest.mark.parametrize("kind", ["zarr", "hdf5", "plain hdf5"])
def test_a_patch_spans_two_files_only_if_asked(tmp_path, kind):
    whole = volume((16, 6, 6))
    paths = [
        saved(kind, tmp_path / name, {"x": part}, (4, 4, 4))
        for name, part in zip("ab", np.split(whole, [7]), strict=True)
    ]
    data = stoker.open(paths)
    within = check(data.patches((3, 6, 6), stride=1)[:], {"x": whole}, (3, 6, 6))
    across = check(data.patches((3, 6, 6), stride=1, across_files=True)[:], {"x": whole}, (3, 6, 6))
    assert [corner[0] for corner in within] == [*range(5), *range(7, 14)] and len(across) == 14
    with pytest.raises(ValueError, match=r"larger than the 7 rows from row 0 of .*a\..*across_files"):
        data.patches((8, 2, 2))


@pytest.mark.parametrize("count", [None, 20])
def test_ranks_agree_whatever_the_order_of_their_lists(tmp_path, count):
    parts = {name: volume((depth, 6, 6)) + 1000 * depth for name, depth in zip("abc", (4, 9, 6), strict=True)}
    paths = {name: saved("zarr", tmp_path / name, {"x": part}, (4, 4, 4)) for name, part in parts.items()}

    def values(names):
        data = stoker.open([paths[name] for name in names]).patches((2, 3, 3), count=count)
        batches = list(Loader(data, 4, shuffle=True))
        corners_of(batches, {"x": np.concatenate([parts[name] for name in names])}, (2, 3, 3))
        return [batch["x"].tolist() for batch in batches]

    assert values("cab") == values("abc")


def test_cached_corners_count_the_rows_in_the_order_of_the_list(tmp_path):
    parts = {"a": volume((2, 4)), "b": volume((4, 4)) + 100}
    paths = {name: saved("zarr", tmp_path / name, {"x": part}, (2, 2)) for name, part in parts.items()}
    for names in ("ab", "ba"):
        data = stoker.open([paths[name] for name in names]).patches((2, 2)).cache(tmp_path / "cache")
        assert len(check(data[:], {"x": np.concatenate([parts[name] for name in names])}, (2, 2))) == 6


def test_netcdf_values_are_decoded_as_xarray_does(tmp_path):
    values = np.random.default_rng(0).normal(280, 10, (12, 20, 30))
    values[3, 4:9] = np.nan
    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -999, "zlib": True}
    xr.Dataset({"t": (("time", "y", "x"), values)}).to_netcdf(
        tmp_path / "a.nc", encoding={"t": packing | {"chunksizes": (5, 8, 8)}}
    )
    data = stoker.open(tmp_path / "a.nc", columns=["t"]).patches((4, 6, 7), count=50)
    assert (
        len(corners_of(Loader(data, 8, shuffle=True), {"t": xr.load_dataset(tmp_path / "a.nc").t.values}, (4, 6, 7)))
        == 50
    )


def test_a_microscope_volume_from_the_corpus():
    array = zarr.open_group(path := corpus("ome/volume.zarr"), mode="r")["0"][:]
    shape = tuple(max(size // 3, 1) for size in array.shape)
    data = stoker.open(path, columns=["0"]).patches(shape, count=12)
    assert len(corners_of(Loader(data, 4, shuffle=True), {"0": array}, shape)) == 12


def test_parts_of_a_split_by_depth_share_no_voxel(scan, tmp_path):
    train, test = scan[0].split([50, 20], shuffle=False)
    later = {name: array[50:] for name, array in scan[1].items()}
    assert len(corners_of(Loader(test.patches((9, 9, 9), count=30), 8, shuffle=True), later, (9, 9, 9))) == 30
    grid = pickle.loads(pickle.dumps(train.patches((25, 45, 50))))
    assert len(check(grid.cache(tmp_path)[:], scan[1], (25, 45, 50))) == 8 == sum(map(len, grid.split([0.5, 0.5])))
    with pytest.raises(ValueError, match="overlap"):
        train.patches((25, 45, 50), stride=10).split([0.5, 0.5])


def test_parts_of_a_split_share_their_codes():
    late = stoker.from_arrays({"label": np.repeat([5, 7], 8).reshape(4, 4)}).split([2, 2], shuffle=False)[1]
    assert late.patches((2, 2)).encode("label")[0]["label"].tolist() == [[1, 1], [1, 1]]


def test_a_step_names_its_random_patches(scan):
    data = scan[0].patches((8, 8, 8), count=20)
    loader = Loader(data, 4, shuffle=True, seed=5)
    rows = loader.rows_at(0)
    assert data[rows]["corner"].tolist() == next(iter(loader))["corner"].tolist()
    assert "the patch at" in data.locate(int(rows[0]))


def test_a_damaged_chunk_costs_only_its_patches(tmp_path):
    path = saved("zarr", tmp_path / "a", arrays := {"x": volume((8, 64, 64))}, (4, 32, 32))
    (tmp_path / "a.zarr/x/c/1/0/1").write_bytes(b"torn")
    data = stoker.open(path).patches((4, 32, 32))
    with pytest.raises(stoker.DataError, match="x/c/1/0/1 is damaged"):
        list(Loader(data, 2))
    seen = corners_of(Loader(data, 2, shuffle=True, skip_errors=1), arrays, (4, 32, 32))
    assert len(seen) == 7 and (4, 0, 32) not in seen


def test_nulls_are_refused_until_they_are_filled():
    data = stoker.from_arrays({"x": np.ma.masked_equal(volume((4, 4)), 15)}).patches((2, 2))
    assert data[0]["x"].tolist() == [[0, 1], [4, 5]] and data.fill_null(-1)[3]["x"].tolist() == [[10, 11], [14, -1]]
    with pytest.raises(stoker.DataError, match="is null in the patch"):
        data[3]


@pytest.mark.parametrize(
    ("columns", "shape", "options", "message"),
    [
        ({"x": (4, 5)}, (2, 6), {}, r"larger than column 'x', of \(4, 5\); use a smaller"),
        ({"x": (4, 5), "y": (4, 6)}, (2, 2), {}, r"leading axes of 'x' are \(4, 5\) and those of 'y' are \(4, 6\)"),
        ({"x": (4, 5), "time": (4,)}, (2, 2), {}, "'time' has the shape .* select"),
        ({"corner": (4, 5)}, (2, 2), {}, "already is one"),
        ({"x": (4, 5)}, (2, 2), {"stride": 1, "count": 1}, "not both"),
        ({"x": (4, 5)}, (2, 2), {"stride": (1, 1, 1)}, "one for each axis"),
        ({"x": (4, 5)}, (2, 0), {}, "at least 1"),
        ({"x": (4, 5)}, (2, 2), {"count": 10**12}, "at most 33,554,432"),
    ],
)
def test_bad_arguments_say_what_to_do(columns, shape, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        stoker.from_arrays({name: volume(own) for name, own in columns.items()}).patches(shape, **options)


@pytest.mark.parametrize(
    ("corner", "size"), [([2, 0], [1]), ([0, 3], [2]), ([0, -1], [1]), ([0, 0], [-1]), ([0, 2**62], [2**62])]
)
def test_the_kernel_refuses_a_box_outside_its_array(corner, size):
    for source, to in ((corner, [0, 0]), ([0, 0], corner)):
        with pytest.raises((ValueError, IndexError)):
            _kernels.copy_boxes(volume((2, 4)), np.array([source]), volume((2, 4)), np.array([to]), np.array([size]))
