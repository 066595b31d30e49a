import io
import os
import pickle
import random
import tracemalloc
import zipfile

import numpy as np
import pytest

import stoker
from stoker.dataset.dataset import view_of
from stoker.sources.npz import packed
from stoker.testing import check_source
from tests.support import corpus, decode_ratio, epoch_on_ranks, few_blocks, run_python

METHODS = {
    "stored": zipfile.ZIP_STORED,
    "deflate": zipfile.ZIP_DEFLATED,
    "bzip2": zipfile.ZIP_BZIP2,
    "lzma": zipfile.ZIP_LZMA,
}


def save(path, method, **arrays):
    with zipfile.ZipFile(path, "w", METHODS[method]) as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                np.save(entry, array)
    return path


def native(array):
    return array.astype(array.dtype.newbyteorder("="))


def noise(*shape, dtype="f4"):
    return np.random.default_rng(0).integers(0, 100, shape).astype(dtype)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0x55
    path.write_bytes(data)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(packed, "_BLOCK_BYTES", 4096)
    monkeypatch.setattr(packed, "_LEAST_SPACING", 256)


@pytest.mark.parametrize("method", METHODS)
def test_every_kind_of_array_is_read_as_numpy_reads_it(tmp_path, small_blocks, method):
    records = np.zeros(400, [("a", ">i4"), ("b", "f8", (2,))])
    records["a"], records["b"] = np.arange(400), noise(400, 2)
    arrays = {
        "plain": noise(400, 7),
        "big": noise(400, 3, dtype=">i2"),
        "fortran": np.asfortranarray(noise(400, 2, 3, dtype=">f8")),
        "text": noise(400, dtype="U3"),
        "when": noise(400, dtype="M8[s]"),
        "deep/flag": noise(400) > 50,
        "hollow": np.empty((400, 0), "f4"),
    }
    path = save(tmp_path / "a.npz", method, **arrays, records=records, scalar=np.float32(1))
    expected = {name: native(array) for name, array in arrays.items()}
    check_source(stoker.open(path), expected | {"records/a": native(records["a"]), "records/b": records["b"]})
    check_source(stoker.open(path, columns="records"), {"records": native(records)})


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_numpys_own_files_are_read_whatever_their_name(tmp_path, write):
    with open(tmp_path / "data", "wb") as file:
        write(file, noise(50, 2), y=np.arange(50))
    check_source(stoker.open(tmp_path / "data"), {"y": np.arange(50), "arr_0": noise(50, 2)})
    assert os.listdir(tmp_path) == ["data"]


def test_stored_arrays_are_mapped_in_place(tmp_path):
    assert view_of(stoker.open(save(tmp_path / "a.npz", "stored", x=noise(9, 3)))).access == "mapped"


@pytest.mark.parametrize("name", ["sobol_direction_numbers", "fftpack_test"])
def test_corpus_files_equal_numpys_values(name):
    path = corpus(f"npy/{name}.npz")
    with np.load(path) as theirs:
        for key, array in theirs.items():
            if array.ndim:
                np.testing.assert_array_equal(stoker.open(path, columns=key)[:][key], array, strict=True)
        if name.startswith("sobol"):
            np.testing.assert_array_equal(stoker.open(path)[[20000, 3]]["vinit"], theirs["vinit"][[20000, 3]])


@pytest.mark.parametrize("method", ["stored", "deflate"])
def test_entries_with_zip64_offsets_and_bytes_before_the_archive(tmp_path, monkeypatch, method):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    path = save(tmp_path / "a.npz", method, x=noise(30, 2), y=np.arange(30))
    path.write_bytes(b"launcher" + path.read_bytes())
    check_source(stoker.open(path), {"x": noise(30, 2), "y": np.arange(30)})


def test_random_archives_and_rows_equal_numpy(tmp_path, small_blocks):
    chance = random.Random(0)
    for turn in range(60):
        shape, dtype = chance.choice([(), (1,), (5,), (2, 3), (700,)]), chance.choice(["u1", ">i4", "f8", "S2"])
        parts = [noise(chance.choice([0, 1, 17, 300]), *shape, dtype=dtype) for _ in range(chance.randint(1, 3))]
        paths = [
            save(tmp_path / f"{turn}-{at}.npz", chance.choice([*METHODS]), x=part.copy(chance.choice("CF")))
            for at, part in enumerate(parts)
        ]
        whole, data = native(np.concatenate(parts)), stoker.open(paths)
        for _ in range(4):
            rows = chance.choices(range(len(whole)), k=chance.randint(1, 9)) if len(whole) else []
            np.testing.assert_array_equal(data[rows]["x"], whole[rows], strict=True)
        np.testing.assert_array_equal(data[:]["x"], whole, strict=True)


@pytest.mark.parametrize("ranks", [1, 8])
def test_a_deflated_array_is_decoded_once_an_epoch_after_one_pass(tmp_path, small_blocks, ranks):
    data = stoker.open(save(tmp_path / "a.npz", "deflate", x=noise(20000, 8), id=np.arange(20000)))
    ratios = []
    for _ in range(2):
        ids, stats = epoch_on_ranks(data, 100, ranks, "id", shuffle=stoker.Shuffle(50_000))
        np.testing.assert_array_equal(np.sort(ids), np.arange(20000))
        ratios.append(decode_ratio(stats))
    assert 1.5 < ratios[0] <= 2.2 and 0.99 <= ratios[1] <= 1.2
    assert np.ptp(ids[:100]) > 10000


@pytest.mark.parametrize("method", ["deflate", "bzip2", "lzma"])
def test_reading_in_order_decodes_once_in_bounded_memory(tmp_path, method):
    rows = np.zeros((24_000, 128), np.int64)
    rows[:, 0] = np.arange(24_000)
    data, seen = stoker.open(save(tmp_path / "a.npz", method, x=rows)), 0
    tracemalloc.start()
    for start in range(0, 24_000, 1024):
        seen += data[start : start + 1024]["x"][:, 0].sum()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert seen == rows[:, 0].sum() and peak < rows.nbytes * 0.6
    data.close()
    with stoker.Loader(
        data, 1000, shuffle=False if method == "deflate" else stoker.Shuffle("4MiB"), workers=0
    ) as loader:
        with few_blocks():
            assert sum(len(batch["x"]) for batch in loader) == 24_000
        assert decode_ratio([loader.stats()]) <= 1.2


@pytest.mark.parametrize("method", METHODS)
def test_a_changed_byte_is_an_error_that_names_the_array(tmp_path, method):
    path = save(tmp_path / "a.npz", method, x=np.random.default_rng(0).random(50_000))
    flip(path, path.stat().st_size // 2)
    with pytest.raises(stoker.DataError, match=r"'x' in .*a\.npz.* damaged"):
        stoker.open(path)[:]


def test_after_a_bad_checksum_no_row_is_delivered(tmp_path, small_blocks):
    path = save(tmp_path / "a.npz", "deflate", x=np.random.default_rng(0).integers(0, 256, 200_000, np.uint8))
    flip(path, 100_000)
    data = stoker.open(path)
    for rows in (slice(None), slice(5)):
        with pytest.raises(stoker.DataError, match=r"rows 0-199999 of 'x'.*checksum"):
            data[rows]


def test_damage_anywhere_never_gives_wrong_rows(tmp_path):
    for method in METHODS:
        sound = save(tmp_path / "a.npz", method, x=np.arange(20, dtype="u1")).read_bytes()
        for at in range(len(sound)):
            (tmp_path / "a.npz").write_bytes(sound)
            flip(tmp_path / "a.npz", at)
            try:
                got = stoker.open(tmp_path / "a.npz", format="npz")[:]
            except stoker.DataError:
                continue
            assert [column.tolist() for column in got.values()] == [list(range(20))]


def test_bad_files_say_what_is_wrong(tmp_path):
    path = save(tmp_path / "a.npz", "deflate", x=noise(10), y=noise(3), one=np.int8(1))
    with pytest.raises(stoker.DataError, match=r"x has 10 rows, y has 3 rows; choose some with columns"):
        stoker.open(path)
    with pytest.raises(stoker.DataError, match="single value"):
        stoker.open(path, columns="one")
    with pytest.raises(ValueError, match=r"no column 'z'.*'x', 'y'"):
        stoker.open(path, columns="z")
    other = save(tmp_path / "b.npz", "deflate", x=noise(10, dtype="i8"))
    with pytest.raises(stoker.DataError, match=r"'x' is float32 in .*a\.npz and int64 in .*b\.npz"):
        stoker.open([path, other], columns="x")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(stoker.DataError, match=r"a\.npz is cut short"):
        stoker.open(path)
    np.savez(path)
    with pytest.raises(stoker.DataError, match="holds no array"):
        stoker.open(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("cat.jpg", "meow")
    with pytest.raises(stoker.DataError, match=r"no NPZ file.*cat\.jpg; unpack"):
        stoker.open(path)


def test_other_entries_and_damaged_arrays_that_are_not_chosen_do_no_harm(tmp_path):
    path, buffer = save(tmp_path / "a.npz", "stored", x=noise(10)), io.BytesIO()
    np.save(buffer, noise(10))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("notes.json", "{}")
        archive.writestr("LICENSE", "none")
        archive.writestr("bare", buffer.getvalue())
        archive.writestr("short.npy", buffer.getvalue()[:-4])
    check_source(stoker.open(path, columns=["bare", "x"]), {"bare": noise(10), "x": noise(10)})
    with pytest.raises(stoker.DataError, match=r"'short' in .* is cut short"):
        stoker.open(path)


@pytest.mark.parametrize("method", ["stored", "deflate"])
def test_pickles_are_refused_only_if_chosen(tmp_path, method):
    things = np.array([{"a": 1}, None, "c"], object)
    path = save(tmp_path / "a.npz", method, x=np.arange(3), things=things, settings=np.array({"lr": 1}))
    with pytest.raises(stoker.DataError, match=r"'things' in .* allow_pickle=True"):
        stoker.open(path)
    assert stoker.open(path, columns="x")[:]["x"].tolist() == [0, 1, 2]
    check_source(stoker.open(path, allow_pickle=True), {"x": np.arange(3), "things": things.tolist()})


def test_a_replaced_file_is_noticed_and_a_moved_one_keeps_its_fingerprint(tmp_path):
    path = save(tmp_path / "a.npz", "deflate", x=noise(5000))
    data = stoker.open(path)
    data[:]
    fingerprint = view_of(pickle.loads(pickle.dumps(data))).fingerprint
    assert view_of(stoker.open(path.rename(tmp_path / "b.npz"))).fingerprint == fingerprint
    assert view_of(stoker.open(save(path, "deflate", x=np.arange(5000, dtype="f4")))).fingerprint != fingerprint
    with pytest.raises(stoker.DataError, match="open it again"):
        data[:]


def test_a_cache_follows_the_array_and_the_file(tmp_path):
    for seed in (0, 1):
        arrays = {"x": np.arange(9) + seed, "y": np.arange(9) - 5}
        path = save(tmp_path / "a.npz", "deflate", **arrays)
        for name, array in arrays.items():
            np.testing.assert_array_equal(stoker.open(path, columns=name).cache(tmp_path / "cache")[:][name], array)


def test_5000_files_need_few_descriptors(tmp_path):
    for number in range(5000):
        save(tmp_path / f"{number}.npz", "stored" if number < 2500 else "deflate", id=np.arange(2) + 2 * number)
    code = """
        import os, resource, sys, numpy as np, stoker
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        before = len(os.listdir("/dev/fd"))
        with stoker.Loader(stoker.open(sys.argv[1]), 500, shuffle=True) as loader:
            ids = np.concatenate([batch["id"] for batch in loader])
        assert (np.sort(ids) == np.arange(10000)).all() and len(os.listdir("/dev/fd")) == before
    """
    run_python(code, tmp_path)


def test_opened_in_the_parent_then_read_from_threads_a_fork_and_a_spawn(tmp_path):
    for method in METHODS:
        save(tmp_path / f"{method}.npz", method, id=np.arange(300_000 if method == "deflate" else 1000))
    code = """
        import multiprocessing, operator, sys, numpy as np, stoker
        from concurrent.futures import ThreadPoolExecutor
        data = stoker.open(sys.argv[1])
        expected = np.concatenate([np.arange(count) for count in (1000, 300_000, 1000, 1000)])
        asked = [np.random.default_rng(seed).integers(0, len(data), 2000) for seed in range(4)]
        data[140_000]
        def read(rows):
            return data[rows]
        def require(results):
            assert all((got["id"] == expected[rows]).all() for got, rows in zip(results, asked, strict=True))
        with multiprocessing.get_context("fork").Pool(2) as pool:
            require(pool.map(read, asked))
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            require(pool.starmap(operator.getitem, [(data, rows) for rows in asked]))
        with ThreadPoolExecutor(4) as threads:
            require(threads.map(read, asked))
    """
    run_python(code, tmp_path)
