"""Strings reach `encode` as codes, and lengths come from offsets, in Arrow files and in tables."""

import pickle
import random

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import stoker
from stoker.columns.coded import Coded
from stoker.formats import Place
from stoker.sources.arrow import chunks, ipc_file
from stoker.sources.arrow.choice import Choice
from tests.sources.arrow_files import save, source_of

WORDS = [random.Random(row).choice(["a", "b", "a rather long word", None]) for row in range(30)]
CODED = pa.array(WORDS).dictionary_encode()
TEXTS = {
    "plain": pa.array(WORDS),
    "views": pa.array(WORDS, pa.string_view()),
    "dictionary": CODED,
    "null entry": pa.array(WORDS).dictionary_encode(null_encoding="encode"),
    "runs": pa.array(WORDS, pa.run_end_encoded(pa.int32(), pa.string())),
}


def read_coded(data, rows, name="x"):
    column = source_of(data).read_columns(np.array(rows), [name], Place(coded=frozenset([name])))[name]
    assert isinstance(column, Coded)
    assert None not in [value for dictionary in column.dictionaries for value in dictionary.values]
    return column


def assert_coded(data, words=WORDS):
    for rows in (range(len(words)), [7, 2, 29, 7], [4]):
        assert read_coded(data, rows).tolist() == [words[row] for row in rows]
    codes = {"a": 0, "b": 1, "a rather long word": 2, "none": 3}
    assert data.fill_null({"x": "none"}).encode("x", codes)[:]["x"].tolist() == [codes[w or "none"] for w in words]


@pytest.mark.parametrize("kind", TEXTS)
def test_arrow_strings_are_coded(tmp_path, kind):
    array = TEXTS[kind]
    assert_coded(stoker.from_arrays({"x": pa.chunked_array([array[:11], array[11:]])}))
    assert_coded(stoker.open(save(tmp_path, "mapped", [{"x": array}], rows=8)))


def test_strings_of_frames_are_coded():
    frames = [pd.DataFrame({"x": pd.Series(WORDS, dtype=dtype)}) for dtype in ("category", "string[pyarrow]")]
    frames += [pl.DataFrame({"x": pl.Series(WORDS, dtype=dtype)}) for dtype in (pl.Categorical, pl.String)]
    for frame in frames:
        assert_coded(data := stoker.from_arrays(frame))
        assert_coded(pickle.loads(pickle.dumps(data)))
    assert_coded(stoker.from_arrays(datasets.Dataset.from_dict({"x": WORDS[::-1]}).select(range(29, -1, -1))))


def test_strings_are_coded_across_files_that_differ(tmp_path):
    shards = [{"id": range(10), "x": CODED[:10]}, {"id": range(10)}, {"id": range(10), "x": TEXTS["plain"][20:]}]
    assert_coded(stoker.open(save(tmp_path, "mapped", shards)), WORDS[:10] + [None] * 10 + WORDS[20:])


def test_reads_share_one_dictionary(tmp_path):
    save(tmp_path / "k=a", "mapped", [{"x": CODED}], rows=8)
    save(tmp_path / "k=b", "mapped", [{"x": CODED}], rows=8)
    frame = pd.DataFrame({"x": pd.Categorical(WORDS * 2)})
    for data, name in [(stoker.open(tmp_path), "x"), (stoker.open(tmp_path), "k"), (stoker.from_arrays(frame), "x")]:
        (first,), (second,) = (read_coded(data, rows, name).dictionaries for rows in ([0, 1], [50, 9]))
        assert first is second


def test_a_read_takes_only_what_it_uses_of_a_large_dictionary(monkeypatch):
    monkeypatch.setattr(chunks, "MOST_SHARED", 2)
    assert_coded(data := stoker.from_arrays({"x": CODED}))
    assert read_coded(data, [WORDS.index("b")] * 2).dictionaries[0].values == ["b"]


def test_damaged_text_names_its_file_also_when_it_is_coded(tmp_path):
    path = save(tmp_path, "mapped", [{"x": ["sound", "broken"]}]) / "0.arrow"
    path.write_bytes(path.read_bytes().replace(b"broken", b"\xffroken"))
    with pytest.raises(stoker.DataError, match=r"'x' is damaged in .*0\.arrow"):
        stoker.open(path).encode("x", {"sound": 0})[:]


ROWS = [None if row % 7 == 3 else [row] * (row % 4) for row in range(20)]
LENGTHS = [len(row or ()) for row in ROWS]


@pytest.mark.parametrize("make", [pa.list_, pa.large_list, pa.list_view])
def test_tables_and_mapped_files_give_lengths(tmp_path, make):
    array = pa.array([[0], *ROWS], make(pa.int32()))[1:]
    table = pa.table({"x": pa.chunked_array([array[:9], array[9:]]), "id": range(20)})
    for data in (stoker.from_arrays(table), stoker.open(save(tmp_path, "mapped", [table]))):
        assert source_of(data).lengths("x").tolist() == LENGTHS
        assert source_of(data).lengths("id") is None


def test_lengths_follow_the_order_of_a_hugging_face_dataset():
    data = stoker.from_arrays(datasets.Dataset.from_dict({"x": ROWS}).select([6, 1, 3]))
    assert source_of(data).lengths("x").tolist() == [2, 1, 0]


@pytest.mark.parametrize("codec", ["zstd", "lz4", None])
def test_a_compressed_batch_gives_lengths_without_being_decoded(tmp_path, monkeypatch, codec):
    boxes = pa.array([row and [[item, 0] for item in row] for row in ROWS], pa.large_list(pa.list_(pa.int8(), 2)))
    table = pa.table({"views": pa.array(["long enough for a buffer"] * 20, pa.string_view()), "x": ROWS, "y": boxes})
    with pa.ipc.new_stream(tmp_path / "a", table.schema, options=pa.ipc.IpcWriteOptions(compression=codec)) as writer:
        writer.write_table(table, 9)
    file = ipc_file.IpcFile(str(tmp_path / "a"), True, {})
    file.survey(Choice(None), even_if_empty=False)
    monkeypatch.delattr(ipc_file.IpcFile, "decode_stored")
    for name in ("x", "y"):
        assert np.concatenate([file.lengths(block, name) for block in range(3)]).tolist() == LENGTHS
