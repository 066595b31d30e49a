"""Each case in `cases.toml` names tests that exist."""

import ast
import tomllib
from functools import cache

import pytest

from tests.support import ROOT

CASES = tomllib.loads((ROOT / "tests" / "cases" / "cases.toml").read_text())


@cache
def defined_in(file):
    tree = ast.parse((ROOT / "tests" / file).read_text())
    return {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}


@pytest.mark.parametrize("group", CASES)
def test_each_case_names_tests_that_exist(group):
    for case, tests in CASES[group].items():
        assert tests, case
        for file, name in (test.split("::") for test in tests):
            assert name.startswith("test_") and name in defined_in(file), f"{file} has no {name}, for: {case}"
