import bz2
import gzip
import io
import lzma
import os
import random
import shutil
import zlib
from types import SimpleNamespace

import pyarrow as pa
import pytest

from stoker import DataError
from stoker.storage import unpack
from stoker.storage.files import File

PACKERS = {
    "gzip": lambda data: gzip.compress(data, 1),
    "zlib": lambda data: zlib.compress(data, 1),
    "bz2": lambda data: bz2.compress(data, 1),
    "lzma": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}
NOISE = random.Random(0).randbytes(200_000)
each_packing = pytest.mark.parametrize("packing", PACKERS)


@pytest.fixture
def saved(tmp_path):
    def save(data):
        (tmp_path / "packed").write_bytes(data)
        return File.opened(str(tmp_path / "packed"))

    return save


@each_packing
def test_streams_in_a_row_come_out_as_one_in_small_pieces(saved, packing):
    parts = [NOISE, b"", bytes(5 << 20), b"end"]
    file = saved(b"".join(map(PACKERS[packing], parts)))
    assert unpack.packing_of(file.read(0, 16)) == (None if packing == "zlib" else packing)
    pieces = list(unpack.pieces(file, packing))
    assert b"".join(pieces) == b"".join(parts)
    assert all(0 < len(piece) <= 1 << 20 for piece in pieces)


@each_packing
@pytest.mark.parametrize("kept", [5, 1000, -2])
def test_a_file_that_is_cut_short_is_an_error(saved, packing, kept):
    with pytest.raises(DataError, match=f"packed is damaged or cut short \\({packing}"):
        unpack.unpacked(saved(PACKERS[packing](NOISE)[:kept]), packing)


@each_packing
def test_a_damaged_second_stream_is_not_taken_for_the_end(saved, packing):
    packed = PACKERS[packing](b"some text")
    with pytest.raises(DataError, match="damaged"):
        list(unpack.pieces(saved(packed + b"\xff" + packed[1:]), packing))


@pytest.mark.parametrize("packing", ["gzip", "zlib", "bz2", "lzma"])
def test_zeros_may_follow_a_stream(saved, packing):
    packed = PACKERS[packing](b"text") + bytes(300_000)
    assert b"".join(unpack.pieces(saved(packed * 2), packing)) == b"texttext"


def test_zstd_may_begin_with_a_frame_to_skip(saved):
    frame = PACKERS["zstd"](b"text")
    file = saved(b"\x50\x2a\x4d\x18\x04\0\0\0" + len(frame).to_bytes(4, "little") + frame)
    assert b"".join(unpack.pieces(file, unpack.packing_of(file.read(0, 16)))) == b"text"


@each_packing
def test_a_failure_of_the_storage_is_not_called_damage(packing):
    class Stalled(io.BytesIO):
        def read(self, size=-1):
            raise TimeoutError("no answer")

    with pytest.raises(TimeoutError, match="no answer"):
        list(unpack.pieces(SimpleNamespace(path="far", stream=Stalled), packing))


def test_a_copy_is_made_once_and_again_when_the_file_changes(saved, tmp_path):
    file = saved(gzip.compress(b"first"))
    copy = unpack.unpacked(file, "gzip")
    assert copy.read(0, 99) == b"first"
    assert unpack.rewritten(file, "gzip", iter([b"never read"])) == copy
    assert unpack.unpacked(saved(gzip.compress(b"second")), "gzip").read(0, 99) == b"second"
    assert os.listdir(tmp_path) == ["packed"]
    with pytest.raises(DataError, match="when it was opened"):
        unpack.rewritten(file, "stale", unpack.pieces(file, "gzip"))


def test_unpacking_stops_before_the_disk_is_full(saved, tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1000))
    with pytest.raises(DataError, match="packed unpacks to .*set STOKER_CACHE"):
        unpack.unpacked(saved(gzip.compress(NOISE)), "gzip")
    assert not list((tmp_path / "cache").rglob("data"))
