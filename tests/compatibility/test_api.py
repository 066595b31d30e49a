"""The public API is that of api.json."""

import json

import pytest

from tests.compatibility.surface import SNAPSHOT, breaks, parameters
from tests.support import run_python


def test_nothing_public_has_changed_unnoticed(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    now = json.loads(run_python("from tests.compatibility.surface import *; print(as_text(surface()))"))
    recorded = json.loads(SNAPSHOT.read_text())
    assert breaks(recorded, now) == [], "programs that use these would break"
    assert now == recorded, "if this is meant to be public for good, run python -m tests.compatibility.surface"


@pytest.mark.parametrize(
    ("old", "new", "compatible"),
    [
        (lambda a, b=1: 0, lambda a, b=1, c=2, *, d=3: 0, True),
        (lambda a, *, b=1: 0, lambda a=0, b=1, **rest: 0, True),
        (lambda a, /: 0, lambda a: 0, True),
        (lambda *, a=1, b=2: 0, lambda *, b=2, a=1: 0, True),
        (lambda a, b: 0, lambda b, a: 0, False),
        (lambda a: 0, lambda b: 0, False),
        (lambda a: 0, lambda a, b: 0, False),
        (lambda a: 0, lambda a, *, b: 0, False),
        (lambda a: 0, lambda *, a: 0, False),
        (lambda a: 0, lambda a, /: 0, False),
        (lambda a=1: 0, lambda a=10: 0, False),
        (lambda a=1: 0, lambda a: 0, False),
        (lambda *, a=1: 0, lambda: 0, False),
        (lambda *rest: 0, lambda a=1, *rest: 0, False),
        (lambda **rest: 0, lambda *rest: 0, False),
    ],
)
def test_a_signature_may_only_accept_more(old, new, compatible):
    assert (breaks({"f": parameters(old)}, {"f": parameters(new)}) == []) == compatible


def test_a_name_may_come_but_not_go_or_change_its_kind():
    assert breaks({"a": "class"}, {"a": "class", "b": []}) == []
    assert len(breaks({"a": "class", "b": [], "c": "attribute"}, {"c": []})) == 3
