"""Python 3.11's parser may fail while another thread is in it, so whatever parses an NPY header tries again."""

import ast
import itertools

import numpy as np
import pytest

import stoker
from stoker.tools.bench.plugins.bases import NPYReader, NPZReader

EYE, OBJECTS = np.eye(2), np.array(["text", 7], object)


@pytest.fixture(autouse=True)
def every_other_parse_fails(monkeypatch):
    upsets, real = itertools.cycle([True, False]), ast.literal_eval

    def parse(text):
        if next(upsets):
            raise SystemError("AST constructor recursion depth mismatch")
        return real(text)

    monkeypatch.setattr(ast, "literal_eval", parse)


def saved(folder, extension, array):
    path = folder / f"x.{extension}"
    np.save(path, array) if extension == "npy" else np.savez(path, x=array)
    return path


@pytest.mark.parametrize("array", [EYE, OBJECTS], ids=["plain", "pickled"])
@pytest.mark.parametrize("extension", ["npy", "npz"])
def test_in_a_source(tmp_path, extension, array):
    [column] = stoker.open(saved(tmp_path, extension, array), allow_pickle=True)[:].values()
    assert np.array(column, array.dtype).tolist() == array.tolist()


def test_in_a_cache(tmp_path):
    assert np.array_equal(stoker.from_arrays({"cell": [EYE, "text"]}).cache(tmp_path)[0]["cell"], EYE)


@pytest.mark.parametrize(("reader", "extension"), [(NPYReader, "npy"), (NPZReader, "npz")])
def test_in_the_bases_of_dlios_plugins(tmp_path, reader, extension):
    assert np.array_equal(reader.__new__(reader).open(saved(tmp_path, extension, EYE)), EYE)
