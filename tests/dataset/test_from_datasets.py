"""The names of Hugging Face's `datasets` lead to Stoker's."""

import inspect
import pickle

import pytest

import stoker

DATA = stoker.from_arrays({"x": [1, 2, 3]})


@pytest.mark.parametrize("method", ["map", "map_rows", "filter", "flat_map"])
@pytest.mark.parametrize(
    ("argument", "ours"),
    [
        ("batched", "map_rows"),
        ("num_proc", "Processes"),
        ("remove_columns", "select"),
        ("batch_size", "Loader"),
        ("with_indices", "with_index"),
        ("fn_kwargs", "partial"),
        ("input_columns", "select"),
    ],
)
def test_an_argument_of_a_transform_names_ours(method, argument, ours):
    with pytest.raises(TypeError) as caught:
        getattr(DATA, method)(dict, **{argument: True})
    assert f"{argument}=" in str(caught.value) and ours in str(caught.value)


def test_all_foreign_arguments_are_explained_at_once():
    with pytest.raises(TypeError, match=r"(?s)probabilities=.*weights.*stopping_strategy=.*length=.*seed=.*Loader"):
        stoker.mix([DATA, DATA], probabilities=[0.5, 0.5], stopping_strategy="all_exhausted", seed=1)


@pytest.mark.parametrize(("name", "text"), [("a.jsonl", '{"x": 1}\n'), ("a.csv", "x\n1\n"), ("a.txt", "x\n")])
def test_open_explains_those_of_load_dataset(name, text, tmp_path):
    (path := tmp_path / name).write_text(text)
    for given in ([], ["json"], [path]):
        with pytest.raises(TypeError, match="pass the files as the path"):
            stoker.open(*given, data_files=str(path))
    with pytest.raises(TypeError, match=r"stream\(\)"):
        stoker.open(path, streaming=True)
    with pytest.raises(FileNotFoundError, match=r"stream\(\)"):
        stoker.open(tmp_path / "absent", streaming=True)


@pytest.mark.parametrize(
    ("name", "ours"),
    [
        ("shuffle", "shuffle=True"),
        ("train_test_split", "data.split"),
        ("remove_columns", "select"),
        ("select_columns", "select"),
        ("rename_column", "data.rename"),
        ("with_format", "output="),
        ("shard", "rank"),
        ("save_to_disk", "data.cache"),
        ("column_names", "data.columns"),
        ("num_rows", "len"),
    ],
)
def test_a_method_names_ours_and_is_still_absent(name, ours):
    with pytest.raises(AttributeError, match=ours):
        getattr(DATA, name)
    assert not hasattr(DATA, name) and name not in dir(DATA)


def test_other_errors_signatures_and_pickles_are_as_they_were():
    with pytest.raises(AttributeError, match="'Dataset' object has no attribute 'other'"):
        _ = DATA.other
    with pytest.raises(AttributeError, match="'dict' object has no attribute 'x'"):
        _ = DATA.map(lambda batch: batch.x).schema
    with pytest.raises(TypeError, match="unexpected keyword argument 'other'"):
        DATA.map(dict, other=1)
    assert list(inspect.signature(DATA.map).parameters) == ["fn", "random"] and "each batch" in DATA.map.__doc__
    assert pickle.loads(pickle.dumps(stoker.open)) is stoker.open
    assert pickle.loads(pickle.dumps(DATA))[1] == {"x": 2}
