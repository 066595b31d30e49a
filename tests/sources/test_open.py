"""Finding files, and telling their format."""

import os
import textwrap

import numpy as np
import pytest

import stoker
from stoker import DataError
from tests import tfrecords


@pytest.fixture
def folder(tmp_path):
    for number in (10, 2, 1):
        np.save(tmp_path / f"part-{number}.npy", [number])
    return tmp_path


def values(*arguments, **options):
    return stoker.open(*arguments, **options)[:]["data"].tolist()


def test_folders_and_patterns_are_in_natural_order(folder):
    assert values(folder) == values(f"{folder}/*.npy") == [1, 2, 10]


def test_a_folder_is_searched_below_and_its_notes_are_left_out(folder):
    (folder / "sub").mkdir()
    (folder / "sub" / "loop").symlink_to(folder)
    (folder / "part-2.npy").rename(folder / "sub" / "no extension [1]")
    for name in ("README.md", "_SUCCESS", "._part-1.npy"):
        (folder / name).write_text("notes")
    assert values(folder) == [1, 10, 2]
    assert values(folder / "sub" / "no extension [1]") == [2]


def test_a_relative_path_survives_a_change_of_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    data = stoker.open("part-2.npy")
    monkeypatch.chdir("/")
    assert data[0]["data"] == 2


def test_content_decides_before_the_extension(folder):
    assert values((folder / "part-1.npy").rename(folder / "misnamed.parquet")) == [1]


@pytest.mark.parametrize(
    ("path", "options", "kind", "message"),
    [
        ("missing.npy", {}, FileNotFoundError, "check the path.*missing.npy"),
        ("*.nothing", {}, FileNotFoundError, r"No file matches.*\*.nothing"),
        ("empty", {}, FileNotFoundError, "holds no files"),
        ("notes", {}, DataError, "notes is in no format that Stoker knows"),
        ("pipe", {}, DataError, "not a regular file"),
        ([], {}, ValueError, "empty"),
        (3, {}, TypeError, "a path must be"),
        ("ftp://site/key", {}, ValueError, "ftp://"),
        ("part-1.npy", {"format": "nope"}, ValueError, "no format 'nope'; use one of npy"),
        ("part-1.npy", {"tabel": 1}, TypeError, "no option 'tabel'; it has allow_pickle"),
        ("part-1.npy", {"columns": ["x"]}, ValueError, r"part-1\.npy: there is no column 'x'; the columns are 'data'"),
    ],
)
def test_bad_input(folder, monkeypatch, path, options, kind, message):
    monkeypatch.chdir(folder)
    os.mkdir("empty")
    os.mkfifo("pipe")
    (folder / "notes").write_text("notes")
    with pytest.raises(kind, match=message):
        stoker.open(path, **options)


def install(monkeypatch, tmp_path, format, opener, code):
    (site := tmp_path / "site" / f"{format}_format-1.dist-info").mkdir(parents=True)
    (site / "METADATA").write_text(f"Name: {format}_format\nVersion: 1\n")
    (site / "entry_points.txt").write_text(f"[stoker.formats]\n{format} = {format}_format:{opener}\n")
    (site.parent / f"{format}_format.py").write_text(textwrap.dedent(code))
    monkeypatch.syspath_prepend(site.parent)


def test_a_package_adds_a_format_through_its_entry_point(tmp_path, monkeypatch):
    plugin = """
        import pathlib
        class Digits:
            magic, extensions = b"DIGITS", (".dig",)
            def __init__(self, path, times=1):
                self.values = [times * int(digit) for digit in pathlib.Path(path).read_text()[6:]]
            def __len__(self):
                return len(self.values)
            def read(self, rows, columns):
                return {"data": [self.values[row] for row in rows]}
    """
    install(monkeypatch, tmp_path, "digits", "Digits", plugin)
    (folder := tmp_path / "data").mkdir()
    (folder / "a").write_text("DIGITS12")
    (folder / "b.dig").write_text("......3")
    assert values(folder, times=2) == [2, 4, 6] and values(folder / "b.dig", format="digits") == [3]


def test_notes_labels_and_previews_beside_data_are_left_out(folder):
    for name in ("README.txt", "labels.csv", "info.json", "log.jsonl", "preview.png", "source.tar"):
        (folder / name).write_text("notes")
    assert values(folder) == [1, 2, 10]
    (folder / "other.parquet").touch()
    with pytest.raises(DataError, match="holds npy and parquet files; choose with format="):
        stoker.open(folder)


def test_a_tfds_folder_is_tfrecord(tmp_path):
    for name in ("dataset_info.json", "features.json", "label.labels.txt"):
        (tmp_path / name).write_text("{}")
    for number in range(2):
        tfrecords.write(tmp_path / f"set-train.tfrecord-0000{number}-of-00002", [{"data": number}])
    assert values(tmp_path) == [0, 1]


def test_a_plugin_that_claims_csv_wins(tmp_path, monkeypatch):
    plugin = """
        import os, numpy
        class sizes:
            extensions = ".csv"
            def __init__(self, path):
                self.size = os.path.getsize(path)
            def __len__(self):
                return 1
            def read(self, rows, columns):
                return {"data": numpy.full(len(rows), self.size)}
    """
    install(monkeypatch, tmp_path, "csv", "sizes", plugin)
    (folder := tmp_path / "data").mkdir()
    (folder / "a.csv").write_text("x\n1\n2\n")
    (folder / "b.jsonl").write_text("{}")
    assert values(folder) == values(folder / "a.csv") == values(folder / "a.csv", format="csv") == [6]


def pictures(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(name.encode())


def test_images_and_classes_may_start_with_an_underscore(tmp_path):
    names = ["_background_/1.avif", "cat/2.jp2", "cat/_DSC0001.JPG"]
    pictures(tmp_path, *names, "cat/._DSC0001.JPG", "_SUCCESS", "_logs/a.npy")
    rows = stoker.open(tmp_path)[:]
    assert list(rows["image"]) == [name.encode() for name in names] and rows["label"].tolist() == [0, 1, 1]
    (tmp_path / "cat" / "2.jp2").unlink()
    assert len(stoker.open(tmp_path / "cat")) == 1


def test_underscored_images_beside_other_data_stay_left_out(folder):
    pictures(folder, *(f"_plots/{number}.png" for number in range(40)), "tables/_plot.png")
    (folder / "tables" / "a.csv").write_text("data\n7\n")
    assert values(folder) == [1, 2, 10] and values(folder / "tables") == [7]


def test_the_thumbnails_of_windows_are_no_database(tmp_path):
    pictures(tmp_path, "a.jpg", "Thumbs.db")
    assert list(stoker.open(tmp_path)[:]["image"]) == [b"a.jpg"]


def test_a_stray_file_that_wins_over_many_is_refused(tmp_path):
    pictures(tmp_path, *(f"{number}.jpg" for number in range(11)))
    np.save(tmp_path / "mean.npy", [5])
    with pytest.raises(stoker.DataError, match=r'11 images files beside mean\.npy; pass format="images"'):
        stoker.open(tmp_path)
    assert len(stoker.open(tmp_path, format="images")) == 11 and values(tmp_path, format="npy") == [5]


def test_entry_points_are_scanned_once_for_each_search_path(folder, monkeypatch):
    scans = []
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: scans.append(group) or [])
    for count in (1, 2):
        monkeypatch.syspath_prepend(folder / str(count))
        assert values(folder) == values(folder) and len(scans) == count


def test_text_is_not_taken_for_another_format_or_for_its_neighbours(tmp_path):
    (tmp_path / "a.csv").write_text("id,name,DUCKS\n1,x,2\n")
    (tmp_path / "b.jsonl").write_text('{"id": 3}\n')
    assert stoker.open(tmp_path / "a.csv")[0] == {"id": 1, "name": "x", "DUCKS": 2}
    with pytest.raises(stoker.DataError, match=r"a\.csv is csv and .*b\.jsonl is jsonl"):
        stoker.open(tmp_path / "*")
    (tmp_path / "a.csv").unlink()
    (tmp_path / "c.json").write_text('[{"id": 4}]')
    assert stoker.open(tmp_path / "*")[:]["id"].tolist() == [3, 4]
    with pytest.raises(stoker.DataError, match="1 json file beside b.jsonl"):
        stoker.open(tmp_path)
