"""Plain text, and what all text formats share: blocks, the index, shuffling and resume."""

import csv
import gzip
import json
import os
import pickle
import shutil

import numpy as np
import pytest

import stoker
from stoker import DataError
from stoker.dataset.dataset import view_of
from stoker.sources.text import index, open_text
from stoker.testing import check_source
from tests.support import corpus, decode_ratio, epoch_on_ranks, few_blocks, run_python

COUNT = 40_000
TEXTS = [f'row {number}, "é"' + "\nmore" * (number % 7) for number in range(COUNT)]
EXPECTED = {"id": np.arange(COUNT), "x": np.arange(COUNT) / 8, "text": TEXTS}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    rows = [[number, number / 8, text] for number, text in enumerate(TEXTS)]
    with open(folder / "clean.csv", "w", newline="", encoding="utf-8") as out:
        csv.writer(out, lineterminator="\n").writerows([EXPECTED, *rows])
    with open(folder / "excel.csv", "w", newline="", encoding="utf-8-sig") as out:
        writer = csv.writer(out, delimiter=";", quoting=csv.QUOTE_ALL)
        writer.writerows([["A title"], EXPECTED])
        for number, x, text in rows:
            writer.writerows([[number, f"{x:f}".replace(".", ","), text], *[[""] * 3] * (number % 9000 == 5)])
    objects = [dict(zip(EXPECTED, row, strict=True)) for row in rows]
    (folder / "clean.jsonl").write_text("\n".join(map(json.dumps, objects)))
    (folder / "list.json.gz").write_bytes(gzip.compress(json.dumps(objects, indent=1).encode(), 1))
    return folder


def ids(loader):
    with loader, few_blocks():
        return [batch["id"].tolist() for batch in loader]


@pytest.mark.parametrize("name", ["excel.csv", "clean.jsonl"])
def test_a_table_of_many_blocks_keeps_the_contract(folder, name):
    data = stoker.open(folder / name)
    assert len(view_of(data).blocks) > 5
    assert data[:]["text"] == TEXTS
    check_source(data.select("id", "x"), {"id": EXPECTED["id"], "x": EXPECTED["x"]})


@pytest.mark.parametrize("names", [("clean.csv", "excel.csv"), ("clean.jsonl", "list.json.gz")])
def test_the_shuffled_order_does_not_depend_on_how_a_table_was_saved(folder, names):
    first, second = (
        ids(stoker.Loader(stoker.open(folder / name), 512, shuffle=stoker.Shuffle("2MiB"))) for name in names
    )
    assert first == second


def test_blocks_are_pinned(folder):
    """Saved states depend on them."""
    for name, starts, total in (("clean.csv", [4821, 9631], 4388865), ("clean.jsonl", [4006, 8008], 4612380)):
        blocks = view_of(stoker.open(folder / name)).blocks
        assert (blocks.edges[1:3].tolist(), blocks.total) == (starts, total)


@pytest.mark.parametrize("name", ["clean.csv", "list.json.gz"])
def test_an_epoch_parses_each_block_once_and_resumes_exactly(folder, name):
    data, shuffle = stoker.open(folder / name), stoker.Shuffle("2MiB")
    seen, stats = epoch_on_ranks(data, 512, 1, "id", shuffle=shuffle)
    assert np.array_equal(np.sort(seen), EXPECTED["id"])
    assert decode_ratio(stats) < 1.05
    with stoker.Loader(data, 512, shuffle=shuffle) as loader, few_blocks():
        next(batch for step, batch in enumerate(loader) if step == 29)
        state = loader.state_dict()
    resumed = stoker.Loader(stoker.open(folder / name), 512, shuffle=shuffle, workers=0)
    with few_blocks():
        resumed.load_state_dict(state)
    assert np.array_equal(np.concatenate(ids(resumed)), seen[30 * 512 :])


@pytest.mark.parametrize(("name", "top", "row"), [("late.csv", "v\n", "%s\n"), ("late.jsonl", "", '{"v":%s}\n')])
def test_integers_may_turn_to_decimals_after_a_million_rows(tmp_path, name, top, row):
    (tmp_path / name).write_text(top + (row % 7) * 1_000_001 + row % 2.5)
    column = stoker.open(tmp_path / name)[:]["v"]
    assert column.dtype == np.float64
    assert np.array_equal(column, [7] * 1_000_001 + [2.5])


def test_late_faults_are_found_and_placed(tmp_path):
    path, rows = tmp_path / "late.csv", b"k,v\n" + (b"x" * 100 + b",12\n") * 50_000
    path.write_bytes(rows + b"caf\xe9,012\n")
    with pytest.raises(DataError, match="line 50,002 of .*late.csv is not UTF-8.*encoding="):
        stoker.open(path)
    assert stoker.open(path, encoding="cp1252")[-2:] == {"k": ["x" * 100, "café"], "v": ["12", "012"]}
    path.write_bytes(rows + b"a,b,c\n" + rows + b'"')
    with pytest.raises(DataError, match="line 50,002 of .*late.csv has 3 cells"):
        stoker.open(path)


@pytest.mark.parametrize(
    ("name", "shape"), [("a.csv", 'k,text\n1,"%s"\n'), ("a.jsonl", '{"text":"%s"}\n'), ("a.txt", "%s\n")]
)
def test_a_long_row_is_read_up_to_the_limit(tmp_path, name, shape):
    (tmp_path / name).write_text(shape % ("x" * 5_000_000))
    assert stoker.open(tmp_path / name)[:]["text"] == ["x" * 5_000_000]
    (tmp_path / name).write_text(shape % ("x" * (index.LONGEST_ROW + 9)))
    with pytest.raises(DataError, match=f"{name} starts a row of over 64 MiB"):
        stoker.open(tmp_path / name)
    (tmp_path / name).unlink()


def test_the_index_is_kept_and_made_again_when_it_must_be(tmp_path, monkeypatch):
    monkeypatch.setenv("STOKER_CACHE", str(cache := tmp_path / "cache"))
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"v\n1\n2\n"))
    data = stoker.open(path)
    with monkeypatch.context() as patch:
        patch.setattr(index, "_scanned", None)
        assert len(stoker.open(path, dtypes={"v": "int8"})) == 2
    next(cache.rglob("index")).write_bytes(b"damaged")
    assert len(stoker.open(path)) == 2
    shutil.rmtree(cache)
    assert data[1] == pickle.loads(pickle.dumps(data))[1] == {"v": 2}
    path.write_bytes(gzip.compress(b"v\n1\n2.5\n3\n"))
    assert stoker.open(path)[1] == {"v": 2.5}
    assert sorted(os.listdir(tmp_path)) == ["a.csv.gz", "cache"]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("a.csv", "v\n1\n2\n", "v\n1\nx\n"),
        ("a.jsonl", '{"v":1}', '{"v":x}'),
        ("a.txt", "a\nb", "abc"),
        ("a.txt", "ab", ""),
    ],
)
def test_a_file_that_changes_while_it_is_open_is_an_error(tmp_path, name, before, after):
    (tmp_path / name).write_text(before)
    data = stoker.open(tmp_path / name)
    (tmp_path / name).write_text(after)
    with pytest.raises(DataError, match=f"{name}.*open it again"):
        data[:]


def test_options_are_part_of_a_caches_version(tmp_path):
    (path := tmp_path / "a.csv").write_text('v\n"1,234"\n')
    assert len({view_of(stoker.open(path, decimal=mark)).version() for mark in ".,,"}) == 2


@pytest.mark.parametrize(
    ("stored", "lines"),
    [
        (b"", []),
        (b"\n", [""]),
        (b"a\n\n b \nc", ["a", "", " b ", "c"]),
        (b"\xef\xbb\xbfa\r\nb\n\r\n", ["a", "b", ""]),
        (b"a\rb\r", ["a", "b"]),
        ("a\rb\x0c\u2028\nc\n".encode(), ["a\rb\x0c\u2028", "c"]),
        (gzip.compress("café\n".encode()), ["café"]),
    ],
)
def test_plain_text_is_a_row_a_line(tmp_path, stored, lines):
    (tmp_path / "a.txt").write_bytes(stored)
    assert stoker.open(tmp_path / "a.txt")[:] == {"text": lines}


def test_files_keep_their_order_and_say_where_they_start(tmp_path):
    for name, text in {"b": "1\n2\n", "c": "", "a": "3\n"}.items():
        (tmp_path / name).write_text(text)
    source = open_text([str(tmp_path / name) for name in "bca"])
    assert source.file_starts.tolist() == [0, 2, 2, 3] and source.read(np.arange(3), None) == {"text": ["1", "2", "3"]}


def test_the_corpus_gives_its_lines():
    path = corpus("text/tinyshakespeare.txt")
    check_source(stoker.open(path), {"text": path.read_text().splitlines()})


def test_plain_text_needs_no_pyarrow_and_tables_say_that_they_do(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\n")
    code = """
        import sys, stoker
        sys.modules["pyarrow"] = None
        print(stoker.open(sys.argv[1])[:])
        try:
            stoker.open(sys.argv[1], format="csv")
        except ModuleNotFoundError as error:
            print(error)
    """
    first, second = run_python(code, tmp_path / "a.txt").splitlines()
    assert first == "{'text': ['a', 'b']}"
    assert "pip install pyarrow" in second
