import numpy as np
import pytest

import stoker
from stoker import DataError, Loader, StokerWarning
from stoker.testing import check_source
from tests.support import corpus


def rows_of(files, length, stride):
    starts = [(ids, start) for ids in files for start in range(0, len(ids) - length, stride)]
    both = np.array([ids[start : start + length + 1] for ids, start in starts], np.int64)
    return {"inputs": both[:, :-1], "targets": both[:, 1:]}


@pytest.fixture
def write(tmp_path):
    def write(ids, dtype, name="tokens.bin"):
        np.asarray(ids, dtype).tofile(tmp_path / name)
        return tmp_path / name

    return write


def text_like(count, vocabulary):
    return np.random.default_rng(count).permutation(vocabulary)[np.random.default_rng(0).zipf(1.2, count) % vocabulary]


@pytest.mark.parametrize(
    ("dtype", "vocabulary"), [("u1", 256), ("u2", 65_536), (">u2", 50_257), ("i4", 200_000), ("u8", 999)]
)
@pytest.mark.parametrize("stride", [None, 3, 40])
def test_rows_equal_slices_and_never_span_files(write, dtype, vocabulary, stride):
    files = [text_like(count, vocabulary) for count in (17, 32, 33, 700)]
    paths = [write(ids, dtype, f"{number}.bin") for number, ids in enumerate(files)]
    data = stoker.tokens(paths, 16, dtype=dtype, stride=stride, vocab_size=vocabulary)
    check_source(data, rows_of(files, 16, stride or 16))


def test_the_corpus():
    path = corpus("tokens/nanogpt_shakespeare_char_val.bin")
    check_source(stoker.tokens(path, 256, dtype="uint16", vocab_size=65), rows_of([np.fromfile(path, "u2")], 256, 256))
    with pytest.raises(DataError, match='pass dtype="uint16"'):
        stoker.tokens(path, 256, dtype="int32")


def test_the_first_batches(write):
    batches = Loader(stoker.tokens(write(range(14), "i4"), 3, dtype="int32"), 2).tuples()
    assert [part.tolist() for part in next(batches)] == [[[0, 1, 2], [3, 4, 5]], [[1, 2, 3], [4, 5, 6]]]


def test_headers_give_the_width_and_are_never_read_as_tokens(tmp_path):
    files = [text_like(99, 50_000), text_like(50, 128_000), text_like(70, 50_000)]
    for name, ids, magic, dtype in (("0.bin", files[0], 20240520, "<u2"), ("1.bin", files[1], 20240801, "<u4")):
        (tmp_path / name).write_bytes(
            np.array([magic, 1, len(ids), *[0] * 253], "<i4").tobytes() + ids.astype(dtype).tobytes()
        )
    np.save(tmp_path / "2.npy", files[2].astype("u2"))
    (tmp_path / "meta.json").write_text("{}")
    check_source(stoker.tokens(tmp_path, 8), rows_of(files, 8, 8))
    with pytest.raises(DataError, match="says uint32, and dtype says uint16"):
        stoker.tokens(tmp_path, 8, dtype="u2")
    with open(tmp_path / "0.bin", "ab") as stream:
        stream.write(b"xx")
    with pytest.raises(DataError, match=r"0\.bin has an llm\.c header for 99 tokens"):
        stoker.tokens(tmp_path, 8)


def test_large_ids_stay_positive_and_ignored_labels_stay(write):
    assert stoker.tokens(write([40_000, 65_535], "u2"), 1, dtype="u2")[0]["targets"] == 65_535
    assert stoker.tokens(write([-100] * 90 + [5] * 9, "i4"), 1, dtype="i4", vocab_size=9)[0]["targets"] == -100
    with pytest.raises(DataError, match='token 1 of .* is -25536 as int16.*"uint16"'):
        stoker.tokens(write([1, 40_000], "u2"), 1, dtype="i2")[0]


@pytest.mark.parametrize(
    ("ids", "written", "options", "message"),
    [
        (range(99), "u2", {}, "no header.*pass dtype="),
        (range(99), "u1", {"dtype": "u2"}, "99 bytes, which is no whole number of 2-byte"),
        (range(4), "u2", {"dtype": "u2"}, "has 4 tokens, and one row of seq_len=4 needs 5"),
        (range(14), "i4", {"dtype": "u2"}, 'pass dtype="uint32"'),
        (text_like(5000, 128_000), "u4", {"dtype": "u2"}, 'pass dtype="uint32"'),
        (text_like(5000, 50_257), "u2", {"dtype": "u4"}, 'pass dtype="uint16"'),
        (text_like(5000, 50_257), "i8", {"dtype": "i4"}, 'pass dtype="uint64"'),
        (range(99), "u2", {"dtype": "u2", "vocab_size": 70_001}, "cannot hold the ids of vocab_size=70001"),
        (range(99), "u2", {"dtype": "u2", "vocab_size": 50}, "token 50 of .* is 50 as uint16, and vocab_size is 50"),
    ],
)
def test_bad_files_say_what_is_wrong_and_what_to_pass(write, ids, written, options, message):
    with pytest.raises(DataError, match=message) as caught:
        stoker.tokens(write(ids, written, "tokens.npy"), 4, **options)[:]
    assert "tokens.npy" in str(caught.value)


def test_the_guess_at_the_width_can_be_overruled(write):
    assert len(stoker.tokens(write(range(14), "i4"), 3, dtype="u2", check_width=False)) == 9


def test_a_short_file_among_others_is_warned_of(write):
    with pytest.warns(StokerWarning, match=r"1 token file will give no rows: .*b\.bin has 2 tokens"):
        assert len(stoker.tokens([write(range(9), "u2", "a.bin"), write([1, 2], "u2", "b.bin")], 4, dtype="u2")) == 2


@pytest.mark.parametrize("options", [{"seq_len": 0}, {"stride": 0}, {"vocab_size": 0}, {"dtype": "f4"}])
def test_bad_arguments(write, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        stoker.tokens(write(range(9), "u2"), **{"seq_len": 2, "dtype": "u2"} | options)


def test_rows_that_overlap_are_not_split(write):
    path = write(range(1, 34), "uint16")
    overlapping = stoker.tokens(path, 4, dtype="uint16", stride=3)
    for data in (overlapping, overlapping.select("inputs").map(dict)):
        with pytest.raises(ValueError, match="overlap.*stride="):
            data.split([0.5, 0.5])
    first, second = stoker.tokens(path, 4, dtype="uint16").split([0.5, 0.5])
    assert not np.isin(first[:]["targets"], second[:]["targets"]).any()
