import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import DataError, Dataset, Field, Loader, Shuffle, from_arrays
from stoker.testing import check_source
from tests.doubles import Blocks, Items, Numbers, expected, ids


def lists(batch):
    return {name: column if isinstance(column, list) else column.tolist() for name, column in batch.items()}


class Noting:
    """One column, and a note of whether it was read."""

    def __init__(self, name, values):
        self.schema, self.values, self.was_read = {name: Field(values.dtype)}, values, False
        self.block_starts = [0, 2]

    def __len__(self):
        return len(self.values)

    def read(self, rows, columns):
        self.was_read = True
        return dict.fromkeys(self.schema, self.values[rows])


@given(st.data(), st.booleans())
def test_any_chain_of_views_equals_the_same_steps_on_a_dict(data, opaque):
    model = {name: np.arange(6) * (number + 1) for number, name in enumerate("abcd")}
    stored = data.draw(st.lists(st.sampled_from("abcd"), min_size=4, max_size=4))
    view = stoker.zip(
        Dataset(Noting(old, model[new])).rename({old: new}) for old, new in zip(stored, model, strict=True)
    )
    view = view.map(dict) if opaque else view
    for number in range(data.draw(st.integers(1, 6))):
        step = data.draw(
            st.sampled_from(["select", "rename", "swap", "cast", "fill", "index", "stack", "take", "concat"])
        )
        names = data.draw(st.lists(st.sampled_from(list(model)), min_size=1, unique=True))
        new, count = f"new{number}", len(view)
        if step == "select":
            view, model = view.select(*names), {name: model[name] for name in names}
        elif step in ("rename", "swap"):
            mapping = {names[0]: new} if step == "rename" else dict(zip(names, reversed(names), strict=True))
            view, model = view.rename(mapping), {mapping.get(name, name): values for name, values in model.items()}
        elif step == "cast":
            view, model = view.cast({names[0]: "f8"}), model | {names[0]: model[names[0]].astype("f8")}
        elif step == "fill":
            view = view.fill_null({names[0]: 0})
        elif step == "index":
            view, model = view.with_index(new), model | {new: np.arange(count)}
        elif step == "stack" and all(model[name].ndim == 1 for name in names):
            view, matrix = view.stack(new, names), np.stack([model[name] for name in names], 1).astype("f4")
            model = {name: values for name, values in model.items() if name not in names} | {new: matrix}
        elif step == "take":
            rows = data.draw(st.lists(st.integers(-count, count - 1), min_size=1, max_size=8))
            view, model = view.take(rows), {name: values[rows] for name, values in model.items()}
        elif step == "concat":
            view, model = stoker.concat([view, view]), {n: np.concatenate([v, v]) for n, v in model.items()}
    assert list(view.schema.items()) == [(name, (values.dtype, values.shape[1:])) for name, values in model.items()]
    assert lists(pickle.loads(pickle.dumps(view))[:]) == lists(model)
    assert list(map(lists, view.batches())) == [lists(model)]
    assert all(lists(next(view.select(name).batches())) == lists({name: model[name]}) for name in model)


def test_unselected_columns_are_never_read():
    parts = [Noting(name, np.arange(4)) for name in "abcd"]
    data = stoker.zip(parts).rename({"a": "x"}).cast({"b": "f4"}).stack("m", ["c"]).fill_null(0).with_index()
    assert stoker.concat([data, data.take([1])]).select("x", "index")[:]["x"].tolist() == [0, 1, 2, 3, 1]
    assert [part.was_read for part in parts] == [True, False, False, False]


def test_indexing():
    data = Dataset(Blocks([2, 3]))
    assert data[-2]["text"] == "row 3" and data[np.int32(3)]["run"].tolist() == [4, 4, 4]
    assert lists(data[[4, 0, 4]]) == lists(expected(np.array([4, 0, 4])))
    assert data[np.arange(5) > 2]["id"].tolist() == data[3:99]["id"].tolist() == [3, 4]
    assert lists(data[[]]) == {"id": [], "run": [], "text": []}
    assert [row["id"] for row in data] == [0, 1, 2, 3, 4]
    assert repr(data) == "Dataset(5 rows; id: int64, run: int64[*], text: object)"


@pytest.mark.parametrize("key", [5, -6, [0, 5], [-6], [2**70], np.array([2**63 + 1], np.uint64), [True]])
def test_an_index_out_of_range_is_named(key):
    with pytest.raises(IndexError, match="5 rows"):
        from_arrays(np.arange(5))[key]


@pytest.mark.parametrize("key", [1.5, [1.5], "data", (0, 1), None, [[0]], True, [None], [1.5, 2**70]])
def test_what_is_no_index_is_refused(key):
    with pytest.raises(TypeError):
        from_arrays(np.arange(5))[key]


def test_batches_gives_every_row_unpadded_and_decodes_each_block_once(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr("stoker.order.schedule._UNSHUFFLED_BYTES", 5000)
    source = Blocks([20] * 10)
    batches = list(Dataset(source).batches(7))
    assert ids(batches) == list(range(200)) and len(batches) == 29 and type(batches[0]["run"]) is stoker.Ragged
    assert sum(len(np.unique(rows // 20)) for rows in source.reads) == 10


@given(st.integers(0, 300), st.lists(st.integers(0, 9), min_size=1, max_size=4).filter(any), st.booleans())
def test_splits_are_disjoint_complete_and_in_proportion(count, weights, shuffle):
    shares = [weight / sum(weights) for weight in weights]
    parts = [part[:]["data"].tolist() for part in from_arrays(np.arange(count)).split(shares, shuffle=shuffle)]
    rows = [row for part in parts for row in part]
    assert (sorted(rows) if shuffle else rows) == list(range(count))
    assert all(abs(len(part) - share * count) < 1 for part, share in zip(parts, shares, strict=True))


def test_split_by_counts_and_seeds():
    data = from_arrays(np.arange(100))
    first, again, other = (data.split([10, 90], seed=seed)[0][:]["data"].tolist() for seed in (1, 1, 2))
    assert len(first) == 10 and first == again != other
    with pytest.raises(ValueError, match="add up to 50; give fractions"):
        data.split([10, 40])


@pytest.mark.filterwarnings("ignore:a shuffle window")
@pytest.mark.parametrize(
    "subset",
    [
        lambda data: data.split([0.3, 0.7])[0],
        lambda data: data.map(dict).split([0.3, 0.7])[1],
        lambda data: data.take(np.random.default_rng(0).permutation(2000)[:900]),
        lambda data: data.take(slice(None, None, -2)),
        lambda data: data.where(lambda batch: batch["id"] % 3 == 0, "id"),
    ],
)
def test_subsets_keep_block_locality(subset):
    source = Blocks([50] * 40)
    data = subset(Dataset(source))
    want = sorted(data[:]["id"])
    source.reads.clear()
    assert sorted(ids(Loader(data, 16, shuffle=Shuffle(15_000), workers=0))) == want
    assert sum(len(np.unique(rows // 50)) for rows in source.reads) == 40


def test_where_scans_only_its_columns():
    parts = [Noting(name, np.arange(9)) for name in "ab"]
    kept = stoker.zip(parts).where(lambda batch: batch["a"] > 6, ["a"])
    assert not parts[1].was_read and kept[:]["b"].tolist() == [7, 8]
    with pytest.raises(ValueError, match="one boolean a row"):
        kept.where(lambda batch: batch["a"], "a")


@pytest.fixture
def gaps():
    return from_arrays(
        {"i": [2**60 + 1, None], "f": [None, 1.5], "s": [None, "b"], "b": [None, True], "l": [[1, None], None]}
    )


@pytest.mark.parametrize(("column", "row"), [("i", 1), ("b", 0), ("l", 0)])
def test_a_null_that_has_no_value_names_its_column_row_and_fill_null(gaps, column, row):
    data = gaps.select(column)
    for read in (lambda: data[:], lambda: list(Loader(data, 2, shuffle=True)), lambda: data.map(dict)[:]):
        with pytest.raises(DataError, match=f"'{column}' is null in row {row} of.*fill_null"):
            read()


def test_fill_null(gaps):
    assert gaps.select("s")[:]["s"] == [None, "b"] and np.isnan(gaps.select("f")[0]["f"])
    filled = {"i": [2**60 + 1, 0], "f": [0, 1.5], "s": [None, "b"], "b": [False, True], "l": [[1, 0], []]}
    assert lists(gaps.fill_null(0)[:]) == filled
    assert lists(gaps.fill_null({"s": "", "l": [8, 9]}).fill_null(0)[:]) == filled | {
        "s": ["", "b"],
        "l": [[1, 0], [8, 9]],
    }
    assert gaps.stack("m", ["b", "i"], "int64").fill_null(5).select("m")[:]["m"].tolist() == [[5, 2**60 + 1], [1, 5]]
    assert np.isnan(gaps.cast({"i": "f4"}).select("i")[1]["i"])
    with pytest.raises(ValueError, match=r"'i' is int64, which cannot hold 0\.5"):
        gaps.fill_null({"i": 0.5})


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, 70_000], "uint16"),
        ([1, -1], "uint64"),
        (np.array([1, 2**63], np.uint64), "int64"),
        ([1.0, float("nan")], "int32"),
        (np.array([1.0, 2.0**63]), "int64"),
        ([1.0, 1e6], "float16"),
        (["1", "one"], "int64"),
        ([[1], [2, 300]], "int8"),
    ],
)
def test_a_cast_that_would_change_a_value_names_it(values, dtype):
    data = from_arrays({"x": values}).cast({"x": dtype})
    assert np.ravel(data[0]["x"]) == 1
    with pytest.raises(DataError, match="'x' holds .* in row 1 of"):
        data[:]


def test_text_becomes_infinite_only_if_it_says_so():
    data = from_arrays({"x": ["-Infinity", "inf", "1e308", "1e400"]}).cast({"x": "float64"})
    assert data[:3]["x"].tolist() == [-np.inf, np.inf, 1e308]
    with pytest.raises(DataError, match="holds 1e400 in row 3"):
        data[:]


def test_fill_null_covers_nan_among_text_and_a_batch_of_nothing_but_none():
    assert from_arrays({"t": ["a", float("nan")]}).fill_null("z")[:]["t"] == ["a", "z"]
    for value in (0.5, {"a": 0.5}):
        batches = Loader(Dataset([{"a": 1.5}, {"a": None}]).fill_null(value), 1)
        assert [(batch["a"].dtype, batch["a"][0]) for batch in batches] == [("f4", 1.5), ("f4", 0.5)]


def test_a_dataset_with_a_lambda_is_picklable():
    data = from_arrays([1, 2]).map(lambda batch: {"x": batch["data"] * 2})
    assert list(pickle.loads(pickle.dumps(Loader(data, 2, collate_fn=lambda rows: rows[1]["x"])))) == [4]


def test_concat_and_zip_keep_the_contract():
    both = stoker.concat(
        [Blocks([3, 4]), Dataset(Blocks([5, 5])).take(slice(7, None)), from_arrays(expected(np.arange(10, 20)))]
    )
    check_source(stoker.zip([both, from_arrays({"y": np.ones(20)})]), expected(np.arange(20)) | {"y": np.ones(20)})


def test_concat_widens_without_changing_values():
    parts = [{"x": [[1, 2]], "s": np.array(["a"])}, {"x": [[3]], "s": np.array(["long"])}]
    assert lists(stoker.concat(map(from_arrays, parts))[::-1]) == {"x": [[3], [1, 2]], "s": ["long", "a"]}
    assert ids(Loader(stoker.concat([Items(2), Items(1)]), 3)) == [0, 1, 0]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda d: stoker.concat([d, d.cast({"id": "f4"})]), "'id' is int64 in dataset 0 and float32 in dataset 1"),
        (lambda d: stoker.concat([d, d.select("id", "run")]), "dataset 0 has the column 'text' and dataset 1 does not"),
        (lambda d: stoker.concat([d, Numbers(1)])[:], "some rows have the columns"),
        (lambda d: stoker.concat([]), "at least one"),
        (lambda d: stoker.zip([d, d.take([0])]), "dataset 0 has 4 rows, dataset 1 has 1 rows"),
        (lambda d: stoker.zip([d, d]), "have the column 'id'"),
        (lambda d: d.select("txt"), "did you mean 'text'"),
        (lambda d: d.map(dict).select("txt")[0], "no column 'txt'"),
        (lambda d: d.select("id", "id"), "twice"),
        (lambda d: d.rename({"id": "text"}), "two columns would be called 'text'"),
        (lambda d: d.with_index("id"), "already a column 'id'"),
        (lambda d: d.stack("m", ["run"]), "scalar columns"),
    ],
)
def test_views_that_cannot_be_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build(Dataset(Blocks([4])))


def test_stack_refuses_a_list_of_arrays():
    data = stoker.from_arrays({"mask": [np.zeros((2, 3)), np.zeros((3, 2))]})
    with pytest.raises(stoker.DataError, match="stack takes scalar columns, and 'mask' holds arrays"):
        data.stack("features", ["mask"])[:]
