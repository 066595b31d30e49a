"""Tables of many narrow columns, whose windows keep them together by row."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker import Loader, Shuffle
from stoker.sources.arrow import convert, row_groups

pytestmark = pytest.mark.filterwarnings("ignore:a shuffle window")
DTYPES = st.sampled_from(["?", "i1", "u2", "f2", "i4", "f4", "f4", "i8", "f8", "M8[ms]"])


@given(st.lists(st.tuples(DTYPES, st.booleans()), min_size=4, max_size=20), st.integers(0, 99))
@settings(max_examples=25)
def test_columns_of_any_types_come_back_as_they_were(tmp_path_factory, kinds, seed):
    generator, path = np.random.default_rng(seed), tmp_path_factory.mktemp("wide") / "a.parquet"
    arrays, want = {"id": np.arange(500)}, {"id": np.arange(500)}
    for at, (dtype, has_nulls) in enumerate(kinds):
        values = generator.integers(0, 100, 500).astype(dtype)
        nulls = (generator.random(500) < 0.1) & (has_nulls and dtype[0] in "iu")
        arrays[f"c{at}"], want[f"c{at}"] = pa.array(values, mask=nulls), np.where(nulls, np.ones(1, dtype), values)
    pq.write_table(pa.table(arrays), path, row_group_size=int(generator.integers(20, 600)))
    fillers = {name: 1 for name, values in want.items() if values.dtype.kind in "iu"}
    # A reordered subset leaves the nulls in the window.
    data = stoker.open(path).take(np.arange(500)[::-1]).fill_null(fillers)
    for batch in Loader(data, 64, shuffle=Shuffle(int(generator.choice([2000, 1 << 20]))), workers=0):
        assert list(batch) == list(want)
        for name, values in want.items():
            assert batch[name].dtype == values.dtype and np.array_equal(batch[name], values[batch["id"]])


@pytest.mark.parametrize("workers", [0, 4])
def test_one_large_row_group_is_decoded_once_on_several_threads(tmp_path, workers):
    values = np.random.default_rng(0).random((20, 900_000), np.float32)
    columns = {f"c{at}": column for at, column in enumerate(values)}
    table = pa.table(columns | {"id": np.arange(900_000)})
    pq.write_table(table, tmp_path / "a.parquet", compression="none", use_dictionary=False)
    with Loader(
        stoker.open(tmp_path / "a.parquet").stack("x", list(columns)), 50_000, shuffle=True, workers=workers
    ) as loader:
        assert all(np.array_equal(batch["x"], values[:, batch["id"]].T) for batch in loader)
        assert loader.stats().rows == 900_000 and loader.stats().decoded_bytes <= 1.5 * table.nbytes


@pytest.mark.parametrize("type", [pa.string(), pa.large_string(), pa.binary()])
@pytest.mark.parametrize("shuffle", [False, True, Shuffle("2MiB", disk=0)])
def test_long_strings_come_back_from_a_window_that_holds_their_bytes(tmp_path, type, shuffle):
    texts = [
        None if row == 1500 else "" if row % 9 == 0 else f"{row} ünï😀 " * (2 if 3000 < row < 3100 else 90)
        for row in range(4000)
    ]
    texts = [text.encode() if text is not None and type == pa.binary() else text for text in texts]
    pq.write_table(
        pa.table({"id": np.arange(4000), "text": pa.array(texts, type)}), tmp_path / "a.parquet", row_group_size=1000
    )
    data = stoker.open(tmp_path / "a.parquet")
    joined = stoker.concat([data.take(range(700)), data.take(range(700, 4000))]).with_index()
    filler = texts[1]
    for dataset, want in (
        (joined, texts),
        (data.fill_null({"text": filler}), [filler if text is None else text for text in texts]),
    ):
        batches = list(Loader(dataset, 300, shuffle=shuffle))
        assert all(batch["text"] == [want[row] for row in batch["id"]] for batch in batches) and len(batches) == 14


def test_long_strings_that_are_not_utf_8_are_named(tmp_path):
    values = pa.array([b"a" * 200] * 5 + [b"\xff" * 200]).view(pa.string())
    pq.write_table(pa.table({"text": values}), tmp_path / "a.parquet", write_statistics=False)
    with pytest.raises(stoker.DataError, match="'text' of .*a.parquet cannot be decoded"):
        list(Loader(stoker.open(tmp_path / "a.parquet"), 6))


WORDS = [f"word {code}" for code in range(50)]


@pytest.fixture(params=[{}, {"use_dictionary": False}, {"dictionary_pagesize_limit": 100, "write_batch_size": 8}])
def words(request, tmp_path):
    codes = np.random.default_rng(0).integers(-1, 50, 6000)
    table = pa.table({"id": np.arange(6000), "word": [None if code < 0 else WORDS[code] for code in codes]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2500, **request.param)
    return stoker.open(tmp_path / "a.parquet"), codes


def test_encode_makes_a_string_for_each_distinct_value_and_not_for_each_row(words, monkeypatch):
    (data, codes), made, objects = words, [], convert._objects
    parts = [data.take(range(3000)), data.take(range(3000, 6000))]
    data = stoker.concat(parts).rename({"word": "w"}).fill_null({"w": "none"}).encode("w", [*WORDS, "none"])
    monkeypatch.setattr(convert, "_objects", lambda array: made.append(len(array)) or objects(array))
    batches = list(Loader(data, 1000, shuffle=True))
    assert all(np.array_equal(batch["w"], codes[batch["id"]] % 51) for batch in batches) and 0 < sum(made) < 1000
    rows = np.array([5999, 3, 3, 2600])
    assert np.array_equal(data[rows]["w"], codes[rows] % 51)


def test_encoding_does_not_look_like_decoding_again(words):
    with Loader(words[0].encode("word", WORDS, unknown=0), 1000, workers=0) as loader:
        list(loader)
        assert loader.stats().decoded_bytes == pytest.approx(loader.stats().needed_bytes, rel=0.01)


def test_nulls_and_unlisted_values_are_told_apart_in_a_dictionary(words):
    data, codes = words
    assert np.array_equal(data.encode("word", WORDS).fill_null({"word": -1})[:]["word"], codes)
    assert np.array_equal(data.encode("word", WORDS[:9], unknown=9)[:]["word"], np.minimum(codes % 51, 9))
    with pytest.raises(stoker.DataError, match=f"holds 'word 49' in row {np.argmax(codes == 49)} of"):
        data.encode("word", WORDS[:-1])[:]


@pytest.mark.parametrize("options", [{}, {"data_page_version": "2.0", "data_page_size": 500}, {"compression": "gzip"}])
@pytest.mark.parametrize("least", [0, 1])
def test_lengths_come_from_the_levels_or_else_from_a_scan(tmp_path, monkeypatch, options, least):
    lengths = np.random.default_rng(0).integers(least, 40, 900)
    table = pa.table({"ids": [[7] * length for length in lengths.tolist()]})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=400, **options)
    decoded, decode = [], row_groups.RowGroups.decode
    monkeypatch.setattr(row_groups.RowGroups, "decode", lambda *given: decoded.append(1) or decode(*given))
    loader = Loader(stoker.open(tmp_path / "a.parquet"), stoker.Packed("ids", 64, 1, split=True))
    assert len(loader) == -(-lengths.sum() // 64) and bool(decoded) == (not least or "compression" in options)
    assert sum(int((batch["ids"] == 7).sum()) for batch in loader) == lengths.sum()
