"""Files that lie among the data and are none of it, and files that are missing."""

import os
from pathlib import Path

import pytest

import stoker
from stoker import DataError
from tests.sources.finding.support import values, write


@pytest.mark.parametrize(
    ("log", "name"),
    [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg"), (".hoodie/hoodie.properties", "Hudi")],
)
def test_a_table_with_a_log_is_refused_by_name(log, name):
    file = write("lake/t/data/day=1/0.parquet")
    Path("lake/t", log).parent.mkdir()
    Path("lake/t", log).write_text("{}")
    whole = () if name == "Delta" else ("lake", "lake/t")
    for path in (*whole, "lake/t/data", "lake/t/data/day=1", "lake/**/*.parquet", "lake/t/data/day=1/*"):
        with pytest.raises(DataError, match=f"lake/t is an? {name} table"):
            stoker.open(path)
    assert values(stoker.open([file])) == [1]


@pytest.mark.parametrize("path", ["out", "out/*", "out/**", "out/**/*.parquet*"])
def test_unfinished_and_hidden_files_stay_out(path):
    for name in ("_temporary/0/1.parquet", "1.parquet._COPYING_", "1.parquet.tmp", ".a=1.parquet", "_1.parquet"):
        write(f"out/{name}", [9])
    write("out/1.parquet")
    assert values(stoker.open(path)) == [1]


def test_a_pattern_may_ask_for_hidden_names_and_cameras_write_some():
    write("out/_staged/1.npy"), write("photos/_DSC1.png"), write("photos/DSC2.png"), write("photos/_temporary/3.png")
    assert len(stoker.open("out/_*/*.npy")) == len(stoker.open("out/_staged/*.npy")) == 1
    assert len(stoker.open("photos/**/*.png")) == len(stoker.open("photos")) == 2
    with pytest.raises(FileNotFoundError, match="only hidden or unfinished files, such as .*_staged"):
        stoker.open("out/*/*.npy")


@pytest.mark.parametrize(("present", "missing"), [((0, 2), 1), ((0, 1), 2), ((1, 3), 2), ((1, 2), 0)])
def test_a_folder_needs_all_its_shards_and_a_pattern_or_a_list_does_not(present, missing):
    files = [write(f"d/train-{number:05}-of-00003.parquet") for number in present]
    with pytest.raises(DataError, match=f"2 of the 3 shards.*train-0000{missing}-of-00003 cannot be found"):
        stoker.open("d")
    assert len(stoker.open("d/*.parquet")) == len(stoker.open(files)) == 2
    write("d/test-00000-of-00001.parquet")
    assert len(stoker.open("d", split="test")) == 1
    write(f"d/train-{missing:05}-of-00003.parquet")
    assert len(stoker.open("d", split="train")) == 3


def test_tar_shards_win_over_their_sidecars():
    write("d/00000.tar", [1, 2]), write("d/00000.parquet", [9])
    Path("d/00000_stats.json").write_text("{}")
    assert values(stoker.open("d")) == values(stoker.open("d/*")) == [1, 2]
    assert values(stoker.open("d", format="parquet")) == values(stoker.open("d/*.parquet")) == [9]


def test_brackets_in_a_folders_name_are_no_pattern():
    write("[raw] v2/a1.npy", [1]), write("[raw] v2/b.npy", [2]), write("r v2/a1.npy", [3])
    assert values(stoker.open("[raw] v2/*.npy")) == values(stoker.open("[raw] v2")) == [1, 2]
    assert values(stoker.open(os.path.abspath("[raw] v2/a[0-9].npy"))) == [1]


@pytest.mark.parametrize(
    "names",
    [
        ["00000-of-00001", "00000-of-00002", "00001-of-00002"],
        ["00000-of-00001-0123456789abcdef", "00000-of-00001-fedcba9876543210"],
    ],
)
def test_shards_of_an_earlier_write_are_not_read_with_the_new_ones(names):
    files = [write(f"d/train-{name}.parquet") for name in names]
    for path in ("d", "d/*.parquet"):
        with pytest.raises(DataError, match="two different writes"):
            stoker.open(path)
    assert len(stoker.open(files)) == len(names)
