"""Input past each limit of docs/limits.md is refused, and is neither read nor allocated first."""

import io
import json
import os
import struct
import tarfile
import tracemalloc
import zipfile
from functools import reduce
from pathlib import Path

import h5py
import numpy as np
import pytest

import stoker
from stoker import DataError, Loader, Packed, Shuffle, StateError
from stoker.images import Decode
from tests import tfrecords
from tests.doubles import Numbers, ids

TEN = stoker.Dataset(Numbers(10))
HUGE = 3 << 30


def nested(depth, wrap, core=1):
    return reduce(lambda inner, _: wrap(inner), range(depth), core)


def first(data, **options):
    return next(iter(Loader(data, 2, workers=0, **options)))


def opened(name, head, size=None, **options):
    """The file has `size` bytes, and takes no room."""
    Path(name).write_bytes(head)
    os.truncate(name, size or len(head))
    return stoker.open(name, **options)


def npy_header(shape):
    np.lib.format.write_array_header_1_0(out := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": shape})
    return out.getvalue()


def npz_that_claims(shape):
    with zipfile.ZipFile("a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy_header(shape))
    return stoker.open("a.npz")


def tar_with(kind):
    member = tarfile.TarInfo("0.mp4")
    member.type, member.size = kind, HUGE
    return opened("a.tar", member.tobuf(tarfile.GNU_FORMAT), HUGE + 1536)


def zarr_with(text):
    os.makedirs("a.zarr", exist_ok=True)
    Path("a.zarr/.zarray").write_text(text)
    return stoker.open("a.zarr")


def zarr_of(shape, chunks):
    unset = dict.fromkeys(["compressor", "filters", "fill_value"])
    return zarr_with(
        json.dumps(unset | {"zarr_format": 2, "shape": shape, "chunks": chunks, "dtype": "<f4", "order": "C"})
    )


def virtual_chain(depth):
    with h5py.File("a.h5", "w") as file:
        file["0"] = np.arange(3)
        for level in range(depth):
            layout = h5py.VirtualLayout((3,), "i8")
            layout[:] = h5py.VirtualSource(".", str(level), (3,))
            file.create_virtual_dataset(str(level + 1), layout)
    return stoker.open("a.h5", columns=[str(depth)])[:]


def megatron_that_claims(count):
    Path("a.bin").write_bytes(bytes(8))
    return opened("a.idx", b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, count, count))


def image_of(side):
    header = b"BM" + struct.pack("<IIIIiiHH", 0, 0, 54, 40, side, side, 1, 24) + bytes(24)
    return stoker.from_arrays({"image": [header]}).map(Decode())[0]


def loads(**changes):
    loader = Loader(TEN, 2, shuffle=True)
    loader.load_state_dict(loader.state_dict() | changes)


def late_in_a_mix():
    loader = Loader(stoker.mix([TEN], [1]), 2, workers=0)
    loader.set_epoch(10**19)
    next(iter(loader))


DEEP = nested(5000, lambda inner: [inner])
ROWS, VIEWS, DAMAGED = (ValueError, r"at most 2\*\*62 rows"), (ValueError, "views deep"), (StateError, "damaged")
PAST = {
    "rows": (lambda: stoker.Dataset(Numbers(2**62 + 1)), *ROWS),
    "rows of a concat": (lambda: stoker.concat([Numbers(2**62)] * 4), *ROWS),
    "rows of a mix": (lambda: stoker.mix([TEN], [1], length=10**30), *ROWS),
    "rows of a resample": (lambda: TEN.resample([1] * 10, length=10**30), *ROWS),
    "epochs of a mix": (late_in_a_mix, ValueError, "over all its epochs"),
    "maps": (lambda: nested(2000, lambda data: data.map(dict), TEN), *VIEWS),
    "concats": (lambda: nested(2000, lambda data: stoker.concat([data, TEN]), TEN), *VIEWS),
    "ranks": (lambda: first(TEN, rank=0, world_size=2**20 + 1), ValueError, "at most 1,048,576"),
    "lanes": (lambda: Shuffle(lanes=2**20 + 1), ValueError, "at most 1,048,576"),
    "packed length": (lambda: Packed("x", 2**26 + 1, 1), ValueError, "at most 67,108,864"),
    "nesting of a row": (lambda: first([nested(5000, lambda inner: {"a": inner})] * 2), DataError, "over 32 deep"),
    "position of a state": (lambda: loads(position=10**30), *DAMAGED),
    "lanes of a state": (lambda: loads(lanes=2**20 + 1), *DAMAGED),
    "nesting in a state": (lambda: loads(seed=DEEP), *DAMAGED),
    "nesting in a state's numbers": (lambda: loads(epoch=DEEP), *DAMAGED),
    "nesting in a state's version": (lambda: loads(version=DEEP), StateError, "has version"),
    "nesting for a state": (lambda: Loader(TEN, 2).load_state_dict(DEEP), StateError, "not a loader's state"),
    "npy header": (
        lambda: opened("a.npy", b"\x93NUMPY\2\0" + struct.pack("<I", HUGE), 2 * HUGE),
        DataError,
        "a.npy.*header",
    ),
    "npy axes": (lambda: opened("a.npy", npy_header((1,) * 33) + bytes(4)), DataError, "a.npy.*header"),
    "npy shape": (lambda: opened("a.npy", npy_header((10**15, 9)), HUGE), DataError, "a.npy is cut short"),
    "npz shape": (lambda: npz_that_claims((10**15, 9)), DataError, "a.npz is cut short"),
    "parquet footer": (
        lambda: opened("a.parquet", b"PAR1" + bytes(99) + struct.pack("<I", HUGE) + b"PAR1"),
        DataError,
        "a.parquet has no Parquet footer",
    ),
    "arrow message": (
        lambda: opened("a.arrow", struct.pack("<ii", -1, 2**31 - 8) + bytes(99)),
        DataError,
        "a.arrow is cut short",
    ),
    "megatron index": (lambda: megatron_that_claims(2**60), DataError, "a.idx"),
    "zarr shape": (lambda: zarr_of([10**30], [1]), DataError, "a.zarr is damaged"),
    "zarr metadata": (lambda: zarr_with("[" * 100_000), DataError, "damaged Zarr metadata"),
    "hdf5 virtual sources": (lambda: virtual_chain(17), DataError, "virtual dataset that leads back"),
    "tfrecord": (lambda: opened("a.tfrecord", tfrecords.header(HUGE), 2 * HUGE), DataError, "has 3,221,225,472 bytes"),
    "tar header": (lambda: tar_with(tarfile.XHDTYPE), DataError, "a.tar.*size cannot be right"),
    "tar member": (lambda: tar_with(tarfile.REGTYPE)[0], DataError, "over the limit of 1 GiB"),
    "image file": (lambda: opened("a.jpg", b"\xff\xd8\xff\xe0", HUGE)[0], DataError, "over the limit of 256 MiB"),
    "pixels": (lambda: image_of(60_000), DataError, "max_pixels"),
    "json nesting": (lambda: opened("a.jsonl", b'{"a":%s}' % (b"[" * 9999 + b"]" * 9999)), DataError, "nested over 64"),
    "a row that no memory holds": (lambda: first(zarr_of([2, 2**55], [1, 2**20])), MemoryError, "allocate"),
}


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1]) if os.path.exists("/proc/self/io") else 0


def cost_of_refusing(attempt, kind, message):
    """The bytes that were read, and the most that were allocated."""
    before = bytes_read()
    tracemalloc.start()
    try:
        with pytest.raises(kind, match=message):
            attempt()
        return bytes_read() - before, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for path in tmp_path.glob("a.*"):
        if path.is_file():
            path.unlink()


@pytest.mark.parametrize("limit", PAST)
def test_input_past_a_limit_is_refused_from_what_it_declares(limit):
    attempt, kind, message = PAST[limit]
    with pytest.raises(kind, match=message):  # with its imports
        attempt()
    assert max(cost_of_refusing(attempt, kind, message)) < 16 << 20


def test_an_endless_line_is_read_no_further_than_the_limit():
    costs = cost_of_refusing(
        lambda: opened("a.txt", b"x" * (1 << 20), HUGE, encoding="utf-8"), DataError, "over 64 MiB"
    )
    assert max(costs) < 200 << 20


def test_input_at_the_limits_is_read():
    assert len(set(ids([first(Numbers(2**62), shuffle=True, rank=2**20 - 1, world_size=2**20)]))) == 2
    assert first([nested(32, lambda inner: {"a": inner})] * 2).keys() == {"a"}
    assert virtual_chain(15)["15"].tolist() == [0, 1, 2]
    for view in (lambda data: data.map(dict), lambda data: stoker.mix([data], [1])):
        assert sorted(ids(Loader(nested(200, view, TEN), 10, shuffle=True, workers=0))) == list(range(10))
