import gzip
import io
import json
import os
import pickle
import random
import re
import shutil
import subprocess
import tarfile
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.images import Decode
from stoker.sources.webdataset import index, shard, values
from stoker.sources.webdataset.tar import members
from stoker.testing import check_source
from tests.images.support import difference, upright, write_tar
from tests.support import corpus

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]


def samples(numbers):
    for number in numbers:
        yield f"a.b/{number}.JPG", bytes([number]) * number * 37
        yield f"a.b/{number}.cls", b"%d\n" % (number - 3)
        yield f"a.b/{number}.en.txt", f"é{number}".encode()
        yield f"a.b/{number}.json", json.dumps({"box": [number, None]}).encode()


def columns(count):
    return {
        "__key__": [f"a.b/{number}" for number in range(count)],
        "jpg": [bytes([number]) * number * 37 for number in range(count)],
        "cls": np.arange(count) - 3,
        "en.txt": [f"é{number}" for number in range(count)],
        "json": [{"box": [number, None]} for number in range(count)],
    }


def by_tarfile(path):
    """The rows as WebDataset groups them, slowly."""
    rows = []
    with tarfile.open(path) as archive:
        for member in filter(tarfile.TarInfo.isreg, archive):
            key, extension = re.fullmatch(r"((?:.*/)?[^./]+)\.(.*)", member.name).groups()
            if not rows or rows[-1]["__key__"] != key:
                rows.append({"__key__": key})
            rows[-1][extension.lower()] = archive.extractfile(member).read()
    return rows


def test_shards_of_every_kind_are_one_dataset(tmp_path):
    kinds = zip(["tar", "tar.gz", "tgz", "tar.xz", "tar.bz2"], ["", "gz", "gz", "xz", "bz2"], FORMATS * 2, strict=False)
    for at, (extension, packing, format) in enumerate(kinds):
        write_tar(tmp_path / f"{at * 5}.{extension}", samples(range(at * 9, at * 9 + 9)), f"w:{packing}", format)
    write_tar(tmp_path / "7.tar", [])
    before = sorted(os.listdir(tmp_path))
    check_source(data := stoker.open(tmp_path), columns(45))
    assert data.columns == list(columns(0)) and sorted(os.listdir(tmp_path)) == before


@pytest.mark.parametrize("name", ["sample.tgz", "compressed.tar", "image1.tar", "mpdata.tar"])
def test_shards_from_other_programs(name):
    path = corpus(f"webdataset/{name}")
    assert list(stoker.open(path, decode=False)) == by_tarfile(path) != []


def test_the_values_of_shards_from_other_programs():
    rows = by_tarfile(path := corpus("webdataset/sample.tgz"))
    batch = stoker.open(path).map(Decode("png"))[:]
    assert batch["cls"].tolist() == [int(row["cls"]) for row in rows]
    assert difference(batch["png"], [upright(row["png"]) for row in rows]).max() == 0
    rows = by_tarfile(path := corpus("webdataset/compressed.tar"))
    assert stoker.open(path)[:]["txt.gz"] == [gzip.decompress(row["txt.gz"]).decode() for row in rows]


@pytest.mark.parametrize("format", ["gnu", "posix", "ustar", "v7"])
def test_shards_from_the_tar_command(tmp_path, format):
    if "GNU" not in subprocess.run(["tar", "--version"], capture_output=True, text=True).stdout:
        pytest.skip("tar is not GNU's")
    folder = tmp_path / "in" / ("d" * (9 if format == "v7" else 90)) / "more"
    folder.mkdir(parents=True)
    for name, data in samples(range(3)):
        (folder / f"sample-{name[4:]}").write_bytes(data)
    subprocess.run(["tar", "--sort=name", "-H", format, "-cf", "../a.tar", "."], cwd=tmp_path / "in", check=True)
    assert list(stoker.open(tmp_path / "a.tar", decode=False)) == by_tarfile(tmp_path / "a.tar") != []
    subprocess.run(["tar", "-H", format, "-cf", "../unsorted.tar", "."], cwd=tmp_path / "in", check=True)
    rows = sorted(stoker.open(tmp_path / "unsorted.tar", decode=False), key=lambda row: row["__key__"])
    assert rows == by_tarfile(tmp_path / "a.tar")


@given(st.sampled_from(FORMATS), st.integers(1, 16 * 512 - 1), st.booleans())
def test_no_cut_or_flipped_bit_loses_a_member_silently(format, place, cut):
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w", format=format) as archive:
        for number in range(4):
            member = tarfile.TarInfo(f"{'d' * 120}/{number}.bin")
            member.size = 300 * number
            archive.addfile(member, io.BytesIO(b"x" * member.size))
    data = bytearray(stream.getvalue()[: place if cut else None])
    data[place - 1] ^= not cut
    with suppress(stoker.DataError):
        assert [member.size for member in members(io.BytesIO(data), len(data), "a.tar")] == [0, 300, 600, 900]


@pytest.mark.parametrize("kind", [tarfile.GNUTYPE_SPARSE, b"M"], ids=["sparse", "split"])
def test_a_member_in_parts_is_refused(tmp_path, kind):
    (member := tarfile.TarInfo("a.bin")).type = kind
    with pytest.raises(stoker.DataError, match="a.tar has a sparse or split member at byte 0"):
        stoker.open(write_tar(tmp_path / "a.tar", [(member, b"")], format=tarfile.GNU_FORMAT))


@pytest.mark.parametrize("format", FORMATS[1:])
def test_a_member_of_9_gib_is_indexed_and_refused(tmp_path, format):
    huge, small = tarfile.TarInfo("0.mp4"), tarfile.TarInfo("0.cls")
    huge.size, small.size = 9 << 30, 1
    with open(tmp_path / "a.tar", "wb") as out:
        out.write(huge.tobuf(format))
        out.seek(huge.size, os.SEEK_CUR)
        out.write(small.tobuf(format) + b"7".ljust(1536, b"\0"))
    assert stoker.open(tmp_path / "a.tar", columns=["cls"])[0] == {"cls": 7}
    with pytest.raises(stoker.DataError, match="a.tar has a member of 9 GiB, over the limit of 1 GiB"):
        stoker.open(tmp_path / "a.tar")[0]


def test_missing_members_are_null(tmp_path):
    write_tar(tmp_path / "0.tar", [("a.jpg", b"1"), ("a.cls", b"4"), ("b.jpg", b""), ("b.png", b"unused")])
    write_tar(tmp_path / "1.tar", [("c.png", b"3"), ("c.txt", b"hi"), ("d.txt", b"")])
    data = stoker.open(tmp_path, columns=["jpg", "txt", "jpeg;jpg;png"])
    wanted = {"jpg": [b"1", b"", None, None], "txt": [None, None, "hi", ""], "jpeg;jpg;png": [b"1", b"", b"3", None]}
    check_source(data, wanted)
    with pytest.raises(stoker.DataError, match=r"'cls' is null in row 1 of .*0.tar \(key 'b'\)"):
        stoker.open(tmp_path)[:]
    assert stoker.open(tmp_path).fill_null({"cls": -1})[:]["cls"].tolist() == [4, -1, -1, -1]
    with pytest.raises(ValueError, match="no column 'jpeg'; did you mean 'jpg'"):
        stoker.open(tmp_path, columns=["jpeg"])


def test_what_is_not_data_is_left_out(tmp_path):
    folder, link = tarfile.TarInfo("x.d"), tarfile.TarInfo("x/b.txt")
    folder.type, link.type, link.linkname = tarfile.DIRTYPE, tarfile.SYMTYPE, str(tmp_path / "other")
    names = [folder, "README", "__meta__/a.txt", "x/._a.txt", "x/a.txt", "x/._a.bin", "x/a.bin", link]
    with pytest.raises(stoker.DataError, match="'x/b.txt' is a link.*--dereference"):
        stoker.open(write_tar(tmp_path / "b.tar", [(name, b"") for name in names]))
    data = stoker.open(write_tar(tmp_path / "a.tar", [(name, b"") for name in names[:-1]]))
    assert list(data) == [{"__key__": "x/a", "txt": "", "bin": b""}]


def test_a_name_never_becomes_a_path(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "deep/cache"))
    keys = ["../../../escaped", str(tmp_path / "escaped")]
    data = stoker.open(write_tar(tmp_path / "a.tgz", [(f"{key}.txt", b"hi") for key in keys], "w:gz"))
    assert data[:] == {"__key__": keys, "txt": ["hi", "hi"]}
    assert not list(tmp_path.rglob("escaped*"))


def test_a_pickle_stays_bytes(tmp_path):
    pickled = pickle.dumps({"a": 1})
    files = [("0.pkl", pickled), ("0.pyd", pickled), ("0.pth", pickled), ("0.pickle.gz", gzip.compress(pickled))]
    assert set(stoker.open(write_tar(tmp_path / "a.tar", files))[0].values()) == {"0", pickled}


@pytest.mark.parametrize(
    ("extension", "good", "bad"),
    [
        ("cls", b"1", b"cat"),
        ("cls", b"1", b"9" * 30),
        ("txt", b"a", b"\xff"),
        ("json", b"{}", b"{"),
        ("json", b"{}", b"[" * 100_000),
        ("txt.gz", gzip.compress(b"a"), gzip.compress(b"a")[:-9]),
        ("bin.gz", gzip.compress(b"a"), gzip.compress(bytes(2 << 20))),
    ],
    ids=range(7),
)
def test_a_member_that_cannot_be_parsed_is_named(tmp_path, monkeypatch, extension, good, bad):
    monkeypatch.setattr(values, "MOST_BYTES", 1 << 20)
    path = write_tar(tmp_path / "a.tar", [(f"a.{extension}", good), (f"b.{extension}", bad)])
    with pytest.raises(stoker.DataError, match=rf"\.{extension} member in row 1 of .*a.tar \(key 'b'\).*decode=False"):
        stoker.open(path)[:]
    assert stoker.open(path, decode=False)[:][extension] == [good, bad]
    assert [batch["__key__"] for batch in stoker.Loader(stoker.open(path), 2, skip_errors=1)] == [["a"]]


@pytest.mark.parametrize("seed", range(5))
def test_members_may_lie_in_any_order(tmp_path, seed):
    random.Random(seed).shuffle(shuffled := list(samples(range(12))))
    order = list(dict.fromkeys(int(re.search(r"\d+", name)[0]) for name, _ in shuffled))
    wanted = {name: [column[row] for row in order] for name, column in columns(12).items()}
    data = stoker.open(write_tar(tmp_path / "a.tar", shuffled), columns=list(wanted))
    check_source(data, wanted | {"cls": np.array(wanted["cls"])})


def test_a_key_that_comes_again_whole_is_another_row(tmp_path):
    data = stoker.open(write_tar(tmp_path / "a.tar", list(samples([0, 1, 0]))))
    assert data[:]["cls"].tolist() == [-3, -2, -3]


@pytest.mark.parametrize("names", ["a.jpg b.jpg a.jpg c.jpg a.txt", "a.jpg b.jpg a.txt c.jpg a.jpg"])
def test_members_that_lie_apart_and_repeat_are_refused(tmp_path, names):
    with pytest.raises(stoker.DataError, match="a.tar, the members with the key 'a' lie apart and some names repeat"):
        stoker.open(write_tar(tmp_path / "a.tar", [(name, b"") for name in names.split()]))


def test_members_twice_or_with_dotted_keys(tmp_path):
    with pytest.raises(stoker.DataError, match="b.tar has 'a.JPG' twice"):
        stoker.open(write_tar(tmp_path / "b.tar", [("a.jpg", b""), ("a.JPG", b"")]))
    with pytest.raises(stoker.DataError, match="over 256 extensions"):
        stoker.open(write_tar(tmp_path / "c.tar", [(f"frame.{at}.jpg", b"") for at in range(300)]))


def test_archives_joined_end_to_end_are_read_whole(tmp_path):
    parts = [write_tar(tmp_path / "a.tar", samples(numbers)).read_bytes() for numbers in (range(2), range(2, 5))]
    (tmp_path / "a.tar").write_bytes(b"".join(parts))
    assert stoker.open(tmp_path / "a.tar")[:]["jpg"] == columns(5)["jpg"]


def test_a_damaged_shard_is_never_taken_for_a_short_one(tmp_path):
    whole = write_tar(tmp_path / "a.tar", [(f"{at}.bin", b"x" * 1000) for at in range(4)]).read_bytes()
    cases = [(whole[:cut], "cut short") for cut in (100, 512, 1536, 1600, 2500, 6144)]
    cases += [
        (whole[:1537] + b"!" + whole[1538:], "damaged header at byte 1,536"),
        (whole[:1536] + bytes(512) + whole[2048:], "damaged header at byte 2,048"),
        (gzip.compress(whole)[:-20], "damaged or cut short"),
        (gzip.compress(whole[:2000]), "cut short"),
        (b"plain text " * 100, "not a tar file"),
    ]
    for at, (contents, message) in enumerate(cases):
        (path := tmp_path / f"bad-{at}.tar").write_bytes(contents)
        with pytest.raises(stoker.DataError, match=f"bad-{at}.tar .*{message}"):
            stoker.open(path)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_the_index_is_made_once_and_again_when_needed(tmp_path, monkeypatch, mode):
    monkeypatch.setenv("STOKER_CACHE", str(cache := tmp_path / "cache"))
    scans, scan = [], index.members
    monkeypatch.setattr(index, "members", lambda *arguments: scans.append(1) or scan(*arguments))
    path = write_tar(tmp_path / "a.tar", samples(range(5)), mode)
    data = stoker.open(path)
    assert stoker.open(path)[4]["cls"] == 1 and len(scans) == 1
    shutil.rmtree(cache)
    assert data[4]["cls"] == 1 and len(scans) == 2
    os.truncate(next(cache.rglob("index")), 10)
    assert stoker.open(path)[4]["cls"] == 1 and len(scans) == 3
    write_tar(path, samples(range(1, 9)), mode)
    assert stoker.open(path)[4]["cls"] == 2
    with pytest.raises(stoker.DataError, match="a.tar .*open it again"):
        list(stoker.Loader(data, 2))


def test_unselected_members_are_not_read(tmp_path, monkeypatch):
    data = stoker.open(write_tar(tmp_path / "a.tar", samples(range(9)))).select("cls")
    sizes, pieces = [], shard._pieces
    monkeypatch.setattr(shard, "_pieces", lambda file, entries: sizes.extend(entries[:, 1]) or pieces(file, entries))
    assert data[:]["cls"].tolist() == list(range(-3, 6)) and max(sizes) <= 3
