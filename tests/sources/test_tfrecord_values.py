"""What the records of a TFRecord file become."""

import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker import DataError, Ragged
from stoker.sources.tfrecord import table
from stoker.testing import check_source
from tests.support import corpus
from tests.tfrecords import FLOAT, entry, example, feature, field, write

NO_INTEGERS = np.empty(0, np.int64)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.tfrecord"


def kinds(data):
    return {name: str(field) for name, field in data.schema.items()}


def as_lists(column):
    return column if isinstance(column, list) else column.tolist()


def digest(value):
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


# From TensorFlow 2.22: the records of TFRecordDataset, and the sorted names and rows that parse_example or
# parse_sequence_example gives for a RaggedFeature of each key.
TENSORFLOW = {
    "example.tfrecord": (4, "6fc686ac638d7b98", "6f47d6be3a6586d9"),
    "mnist.tfrecord": (1000, "3fcdd0aca26ba867", "125324eb0ba65983"),
    "taxi_data_tfrecord-00001-of-00002.gz": (5012, "36b0b76ba0ccc49c", "58c1bce9c3a01e7d"),
    "sequence_data_tfrecord_eval.gz": (4500, "510b1e86e79f7a80", "51c40aca337a5a9f"),
    "test_reads.fastq.tfrecord.gz": (4, "41743b84a06e615f", None),
}


@pytest.mark.parametrize("name", TENSORFLOW)
def test_the_corpus_gives_what_tensorflow_gives(name):
    path, (count, records, values) = corpus(f"tfrecord/{name}"), TENSORFLOW[name]
    raw = stoker.open(path, raw=True)
    assert (len(raw), digest(raw[:]["data"])) == (count, records)
    if values is None:
        with pytest.raises(DataError, match=rf"record 0 of .*{name} .*no Example.*raw=True"):
            stoker.open(path)
        return
    inferred, blank = stoker.open(path), -123456

    def listed(row):
        return row if isinstance(row, list) else [] if row in (None, blank) else [row]

    columns = inferred.fill_null(blank)[:]
    assert digest([(key, list(map(listed, as_lists(column)))) for key, column in columns.items()]) == values
    uneven = stoker.open(path, schema={key: (field.dtype, (None,)) for key, field in inferred.schema.items()})
    assert digest([(key, as_lists(column)) for key, column in uneven[:].items()]) == values


def test_the_corpus_gets_the_narrowest_columns():
    assert kinds(stoker.open(corpus("tfrecord/mnist.tfrecord"))) == {
        "image_class": "int64",
        "image_floats": "float32[784]",
    }
    taxi = stoker.open(corpus("tfrecord/taxi_data_tfrecord-00001-of-00002.gz"))
    assert (kinds(taxi)["fare"], len(taxi.columns)) == ("float32", 18)
    assert taxi[:]["pickup_census_tract"] == [None] * 5012


@pytest.mark.parametrize("piece_bytes", [4 << 20, 700])
def test_every_kind_of_column_keeps_the_contract(tmp_path, monkeypatch, piece_bytes):
    monkeypatch.setattr(table, "_PIECE_BYTES", piece_bytes)
    chance, count = np.random.default_rng(0), 400
    lengths = chance.integers(0, 5, count)
    features = {
        "label": chance.integers(-(2**63), 2**63, count),
        "score": chance.random(count, np.float32),
        "x": chance.random((count, 7), np.float32),
        "pair": chance.integers(0, 999, (count, 2)),
        "ids": Ragged.from_rows([chance.integers(0, 10**6, n) for n in lengths]),
        "image": [chance.bytes(n * 50) for n in lengths],
        "tags": [[b"tag"[:n]] * n for n in lengths],
    }
    lists = {
        "clicks": Ragged.from_rows([chance.integers(0, 9, n) for n in lengths]),
        "frames": Ragged.from_rows([chance.random((n, 3), np.float32) for n in lengths]),
        "words": [[b"word"] * n for n in lengths],
        "groups": [[list(range(step + 1)) for step in range(n)] for n in lengths],
        "sentences": [[[b"a"] * step for step in range(n)] for n in lengths],
    }
    records = [
        example(*({name: column[row] for name, column in part.items()} for part in (features, lists)))
        for row in range(count)
    ]
    for number, (low, high) in enumerate([(0, 0), (0, 10), (10, 10), (10, 363), (363, count), (count, count)]):
        write(tmp_path / f"part-{number}.tfrecord", records[low:high])
    check_source(stoker.open(tmp_path), features | lists)
    check_source(stoker.open(tmp_path, raw=True), {"data": records})


@pytest.mark.parametrize(
    ("usual", "last", "kind", "expected"),
    [
        (1, [1, 2], "int64[*]", [1, 2]),
        ([1, 2, 3], [1, 2], "int64[*]", [1, 2]),
        (0.5, np.empty(0, np.float32), "float32[*]", []),
        (7, [], "int64[*]", []),  # an empty list of another kind
        (b"a", [b"b", b"c"], "object", [b"b", b"c"]),
        (None, 5, "int64", 5),
    ],
)
def test_a_change_in_the_last_record_of_the_last_file_is_learnt(tmp_path, usual, last, kind, expected):
    write(tmp_path / "1.tfrecord", [example({"a": usual})] * 3000)
    write(tmp_path / "2.tfrecord", [example({"a": usual})] * 3000 + [{"a": last}])
    data = stoker.open(tmp_path)
    assert kinds(data) == {"a": kind}
    assert as_lists(data[-1:]["a"]) == [expected]


@pytest.mark.parametrize("gap", [{}, dict.fromkeys(["i", "f", "b", "pair", "ids"])], ids=["no key", "no kind"])
def test_a_missing_feature_is_null_or_empty(path, gap):
    whole = {"i": 1, "f": 0.5, "b": b"x", "pair": [1, 2]}
    data = stoker.open(write(path, [whole | {"ids": [1]}, whole | {"ids": [1, 2]}, gap]))
    got = data.select("f", "b", "ids")[:]
    np.testing.assert_array_equal(got["f"], [0.5, 0.5, np.nan])
    assert (got["b"], got["ids"].tolist()) == ([b"x", b"x", None], [[1], [1, 2], []])
    with pytest.raises(DataError, match=r"'i' is null in record 2 of .*data.tfrecord \(at offset \d+\).*fill_null"):
        list(stoker.Loader(data, 3, shuffle=True))
    [got] = stoker.Loader(data.fill_null(-1), 3)
    assert (got["i"].tolist(), got["pair"].tolist()) == ([1, 1, -1], [[1, 2], [1, 2], [-1, -1]])


def test_nulls_survive_a_read_in_pieces(path, monkeypatch):
    monkeypatch.setattr(table, "_PIECE_BYTES", 100)
    data = stoker.open(write(path, [{"a": None if row == 31 else row} for row in range(50)]))
    assert data.fill_null(-1)[::-1]["a"].tolist() == [-1 if row == 31 else row for row in range(50)][::-1]


def test_a_feature_of_two_types_is_refused_only_if_it_is_chosen(tmp_path):
    write(tmp_path / "1.tfrecord", [{"a": 1, "b": 1}])
    write(tmp_path / "2.tfrecord", [{"a": 1, "b": 2}, {"a": 1.5, "b": 3}])
    with pytest.raises(DataError, match=r"'a' is int64 in record 0 of .*1.tfrecord, and float32 in record 1 of .*2.tf"):
        stoker.open(tmp_path)
    assert stoker.open(tmp_path, columns="b")[:]["b"].tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="there is no column 'c'"):
        stoker.open(tmp_path, columns="c")


def test_features_that_are_not_chosen_are_not_decoded(path):
    broken = field(1, entry("bad", field(FLOAT, field(1, b"123"))) + entry("a", feature([2, 3])))
    data = stoker.open(write(path, [{"a": 1, "bad": 0.5}, broken]))
    assert data.select("a")[:]["a"].tolist() == [[1], [2, 3]]
    with pytest.raises(DataError, match=r"record 1 of .* has a malformed feature 'bad'"):
        data[:]


def test_a_feature_and_a_feature_list_may_share_a_name(path):
    write(path, [example({"a": 1}, {"a": [2, 3]}), example({}, {"a": [4]})])
    for schema in (None, {"a": "int64", "feature_lists.a": ("int64", (None,))}):
        got = stoker.open(path, schema=schema).fill_null(0)[:]
        assert {name: column.tolist() for name, column in got.items()} == {
            "a": [1, 0],
            "feature_lists.a": [[2, 3], [4]],
        }


def test_names_need_not_be_ascii_or_even_text(path):
    odd = field(1, field(1, field(1, b"\xff") + field(2, feature(3))))
    write(path, [example({"größe": 1, "": 2}) + odd])
    assert stoker.open(path)[0] == stoker.open(path)[0] == {"": 2, "größe": 1, "\udcff": 3}


def test_a_given_schema_shapes_and_chooses_the_columns(path):
    features = {"x": np.arange(6.0), "boxes": np.arange(8), "name": "é".encode(), "n": 3, "other": 1}
    write(path, [example(features, {"steps": [[1, 2], [3, 4]], "words": [b"a", b"b"]})] * 2)
    schema = {
        "x": stoker.Field(np.dtype("float32"), (2, 3)),
        "boxes": ("int64", (None, 4)),
        "name": str,
        "n": (int, 1),
        "steps": ("int64", (2, 2)),
        "words": ("str", [None]),
    }
    expected = {
        "x": np.arange(6, dtype="float32").reshape(1, 2, 3).repeat(2, 0),
        "boxes": Ragged.from_rows([np.arange(8).reshape(2, 4)] * 2),
        "name": ["é"] * 2,
        "n": np.array([[3], [3]]),
        "steps": np.array([[[1, 2], [3, 4]]] * 2),
        "words": [["a", "b"]] * 2,
    }
    check_source(stoker.open(path, schema=schema), expected)
    assert stoker.open(path, schema=schema, columns=["n", "x"]).columns == ["n", "x"]


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"a": "int64"}, r"has 3 values of 'a', which does not fit the shape \(\)"),
        ({"a": ("int64", (None, 2))}, r"has 3 values of 'a', which does not fit the shape \(None, 2\)"),
        ({"a": ("int64", 4)}, r"has 3 values of 'a', which does not fit the shape \(4,\)"),
        ({"a": ("float32", 3)}, "has 'a' as int64, not float32"),
        ({"empty": "int64"}, "has 0 values of 'empty'"),
        ({"b": "str"}, "has a value of 'b' that is not UTF-8"),
        ({"s": ("int64", (None,))}, r"has 2 values of 's' in a step.*\(None, None\)"),
        ({"s": ("int64", (3, 2))}, "has 2 values of 's', which"),
    ],
)
def test_a_record_that_does_not_fit_the_schema_is_named(path, given, problem):
    write(path, [{}, example({"a": [1, 2, 3], "b": b"\xff", "empty": NO_INTEGERS}, {"s": [[1, 2]]})])
    with pytest.raises(DataError, match=rf"record 1 of .*data.tfrecord \(at offset 18\) {problem}"):
        stoker.open(path, schema=given)[:]


def test_a_name_that_no_record_has_is_refused_and_a_rare_one_is_read(path):
    write(path, [example({"label": 1})] * 4999 + [{"late": 2}])
    with pytest.raises(DataError, match="the schema has 'lat', which is in no record .* against 'label', 'late'"):
        stoker.open(path, schema={"lat": "float32"})
    data = stoker.open(path, schema={"late": "int64"})
    assert data.fill_null(0)[-2:]["late"].tolist() == [0, 2]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"schema": {"a": "int32"}}, ValueError, "cast"),
        ({"schema": {"a": None}}, ValueError, "'a' as None"),
        ({"schema": {"a": ["int64"]}}, ValueError, "alone or as"),
        ({"schema": {"a": ("bytes", 2)}}, ValueError, r"the shape \(2,\)"),
        ({"schema": {"a": ("int64", (2, None))}}, ValueError, "only the first is None"),
        ({"schema": {"a": ("int64", 0)}}, ValueError, "at least 1"),
        ({"schema": {"a": ("int64", (10**6, 10**6))}}, ValueError, "no record can hold"),
        ({"schema": ["a"]}, TypeError, "must be a dict"),
        ({"schema": {"a": "int64"}, "columns": "b"}, ValueError, "no column 'b'"),
        ({"schema": {"a": "int64"}, "raw": True}, ValueError, "one or the other"),
        ({"max_record_size": "3GiB"}, ValueError, "at most 2 GiB"),
    ],
)
def test_bad_options_are_refused(path, options, error, words):
    with pytest.raises(error, match=words):
        stoker.open(write(path, [{"a": 1}]), **options)


ROWS = st.fixed_dictionaries(
    {"id": st.just(0)},
    optional={
        "i": st.lists(st.integers(-(2**63), 2**63 - 1), max_size=2),
        "f": st.lists(st.floats(width=32, allow_nan=False), max_size=2),
        "b": st.lists(st.binary(max_size=3), max_size=2),
    },
).flatmap(lambda row: st.permutations(list(row.items())).map(dict))


@settings(max_examples=60)
@given(st.lists(ROWS, min_size=1, max_size=4))
def test_whatever_is_inferred_holds_every_value(tmp_path_factory, rows):
    data = stoker.open(write(tmp_path_factory.mktemp("inferred") / "data.tfrecord", rows))
    assert data.columns == sorted({name for row in rows for name in row})
    for name in set(data.columns) - {"id"}:
        counts = {len(row[name]) for row in rows if name in row}
        for at, row in enumerate(rows):
            if name in row:
                [got] = as_lists(data.select(name)[at : at + 1][name])
                assert got == (row[name][0] if counts == {1} else row[name])
