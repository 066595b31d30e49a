import numpy as np
import pytest

from stoker import DataError, Loader, from_arrays


def codes(column, *arguments, **options):
    data = from_arrays({"c": column, "other": range(len(column))}).encode("c", *arguments, **options)
    result = data.select("c")[:]["c"]
    assert result.dtype == data.schema["c"].dtype == np.int64
    return result.tolist()


@pytest.mark.parametrize(
    "make", [list, np.array, lambda words: np.array(words, "S"), lambda words: list(map(len, words))]
)
def test_codes_are_positions_in_the_sorted_distinct_values(make):
    words = ["a" * length for length in np.random.default_rng(0).integers(1, 40, 300)]
    assert codes(make(words)) == np.unique(words, return_inverse=True)[1].tolist()


def test_values_fix_the_order_and_match_as_text_or_bytes():
    assert codes(["é", "b"], ["b", "x", "é"]) == codes(["é".encode(), b"b"], np.array(["b", "x", "é"])) == [2, 0]


def test_a_mapping_gives_the_codes_and_floats_match_as_they_were_written():
    assert codes(list("abc"), {"a": 7, "b": 1, "c": 0}) == [7, 1, 0]
    assert codes([0.1, 0.2], [0.2, 0.1]) == [1, 0]


def test_an_unlisted_value_is_named_unless_it_has_a_code():
    with pytest.raises(DataError, match="'c' holds 'z' in row 1 of .*unknown="):
        codes(["a", "z"], ["a"])
    assert codes(["a", "z", None], ["a"], unknown=-1) == [0, -1, -1]
    assert codes(["a", "z"], ["?", "a"], unknown="?") == [1, 0]


@pytest.mark.parametrize("column", [["b", None, "a"], [9, None, 3], [9.0, float("nan"), 3.0]])
def test_a_null_stays_null(column):
    data = from_arrays({"c": column})
    assert data.distinct("c") == [column[2], column[0]]
    with pytest.raises(DataError, match="null in row 1.*fill_null"):
        data.encode("c")[:]
    assert data.encode("c").fill_null(2)[:]["c"].tolist() == [1, 2, 0]


def test_lists_of_categories_become_ragged():
    data = from_arrays({"c": [["b", "a"], [], None, ["c"]]}).encode("c").fill_null(0)
    assert str(data.schema["c"]) == "int64[*]"
    assert next(iter(Loader(data, 4)))["c"].tolist() == [[1, 0], [0, 0], [0, 0], [2, 0]]
    assert codes([[7, 5], [9]]) == [[1, 0], [2]]


def test_a_column_from_a_map():
    data = from_arrays(np.arange(4)).map_rows(lambda row: {"c": "odd" if row["data"] % 2 else "even"})
    assert data.encode("c")[:]["c"].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        (["a"], {"values": ["a", "a"]}, "'a' more than once"),
        (["a"], {"values": {"a"}}, "whose order gives the codes"),
        (["a"], {"unknown": "?"}, "not in values"),
        (["a", b"b"], {}, "no order"),
        ([{"k": 1}], {}, "no categories"),
    ],
)
def test_bad_input(column, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        codes(column, **options)
