"""A cache follows what the user's code reaches, under one key."""

import dataclasses
import enum
import functools
import logging
import os
import re
import types
from collections import Counter, defaultdict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pytest
import torch

import stoker
from stoker import Dataset, from_arrays
from stoker.dataset.cache.inputs import inputs_of
from stoker.dataset.cache.names import Names
from stoker.dataset.dataset import view_of
from tests.support import run_python

ROWS = 3000
# The few rows that are run again do not include it, so only a digest can notice its change.
RARE = 777
DATA = from_arrays(np.arange(ROWS))
SETTING = 0


def entries(folder):
    return [path for path in folder.iterdir() if path.is_dir()]


def marked(batch, value):
    return {"x": np.where(batch["data"] == RARE, int(value), 0)}


def read_global(batch):
    return marked(batch, helper())


def helper():
    return next(SETTING for _ in "a")


def by_global(value):
    globals()["SETTING"] = value
    return read_global


@dataclasses.dataclass(slots=True)
class Slotted:
    value: int

    @property
    def shown(self):
        return self.value


class Marker:
    def __init__(self, value):
        self.value, self.unused = value, os.urandom(8)

    def __call__(self, batch):
        return self.mark(batch)

    def mark(self, batch):
        return marked(batch, self.value)


class Child(Marker):
    def mark(self, batch):
        return super().mark(batch)


class Layer(torch.nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, batch):
        return marked(batch, self.value)


def holding(held, read):
    return lambda batch: marked(batch, read(held))


def a_module(value):
    module = types.ModuleType("settings")
    module.value = value
    return module


def a_cycle(value):
    cycle = [{"value": value}]
    cycle[0]["back"] = cycle
    return cycle


def in_the_middle(value):
    values = np.zeros((400, 400))
    values[200, 200] = value
    return values


Pair = namedtuple("Pair", "left right")
Level = enum.Enum("Level", "LOW HIGH")
FUNCTIONS = {
    "closure": lambda value: lambda batch: marked(batch, value),
    "default": lambda value: lambda batch, given=value: marked(batch, given),
    "keyword": lambda value: lambda batch, *, given=value: marked(batch, given),
    "global of a helper": by_global,
    "helper's code": lambda value: holding([lambda: 1, lambda: 2][value - 1], lambda held: held()),
    "partial": lambda value: functools.partial(marked, value=np.array(value)),
    "callable": Marker,
    "inherited": Child,
    "method": lambda value: Marker(value).mark,
    "torch module": Layer,
    "decorated": lambda value: torch.no_grad()(lambda batch: marked(batch, value)),
    "memoised": lambda value: holding(functools.cache(lambda: value), lambda held: held()),
    "slots": lambda value: holding(Slotted(value), lambda held: held.shown),
    "namespace": lambda value: holding(types.SimpleNamespace(value=value), lambda held: held.value),
    "getattr": lambda value: holding(Marker(value), lambda held: getattr(held, "value", 0)),
    "class": lambda value: holding(type("Settings", (), {"value": value}), lambda held: held.value),
    "module": lambda value: holding(a_module(value), lambda held: held.value),
    "array": lambda value: holding(in_the_middle(value), np.sum),
    "strided": lambda value: holding(in_the_middle(value).T[::2], np.sum),
    "mask": lambda value: holding(np.ma.masked_less([1, 2], value), np.ma.count),
    "tensor": lambda value: holding(torch.tensor(value).bfloat16(), int),
    "dict": lambda value: holding({row: value * (row == 500) for row in range(999)}, lambda held: held[500]),
    "dict's method": lambda value: holding({"a": value}.get, lambda held: held("a")),
    "factory": lambda value: holding(defaultdict(lambda: value), lambda held: held.default_factory()),
    "set": lambda value: holding({("a", value), ("b", 0)}, lambda held: min(held)[1]),
    "named tuple": lambda value: holding(Pair(0, value), sum),
    "many objects": lambda value: holding([Marker(0)] * 99 + [Marker(value)], lambda held: held[-1].value),
    "rows": lambda value: holding([{"a": [0]}] * 999 + [{"a": [value]}], lambda held: held[-1]["a"][0]),
    "cycle": lambda value: holding(a_cycle(value), lambda held: held[0]["value"]),
    "enum": lambda value: holding(Level(value), lambda held: held.value),
    "pattern": lambda value: holding(re.compile("a" * 300 + "()" * value), lambda held: held.groups),
    "decimal": lambda value: holding(Decimal(value), int),
    "ufunc": lambda value: holding([np.minimum, np.maximum][value - 1], lambda held: held(1, 2)),
}


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_value_that_changes_one_row_gives_another_entry_and_the_same_value_does_not(tmp_path, kind):
    rows = []
    for value in (1, 2, 1, 2):
        data = DATA.map(FUNCTIONS[kind](value))
        rows.append(data.cache(tmp_path, key="v1")[RARE])
        assert rows[-1] == data[RARE]
    assert rows[0] != rows[1] and len(entries(tmp_path)) == 2


def test_digests_are_the_same_in_every_process():
    code = """
        import enum, numpy as np
        from stoker.dataset.cache.inputs import inputs_of
        words, pairs = set("abcdefghij"), {frozenset({word, word * 2}) for word in "abcdef"}
        class Thing:
            def __init__(self): self.size = np.arange(3)
        things, deep = {Thing(), Thing()}, []
        for _ in range(5000): deep = [deep]
        def function(batch, thing=Thing()):
            return words, pairs, things, deep, thing.size, batch in {"x", "y", "z"}, np.random.rand, 10**5000
        print(inputs_of([function]))
    """
    first, second = (run_python(code, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12")
    assert first == second and "0/words" in first


def test_a_huge_map_is_known_by_its_file_and_is_not_read(tmp_path):
    with open(path := tmp_path / "table", "wb") as stream:
        stream.truncate(1 << 38)
    table = np.memmap(path, mode="r")
    before = inputs_of([lambda: table])
    os.utime(path, (1, 1))
    assert before.opaque and before.digests != inputs_of([lambda: table]).digests


def counting(scale):
    state, seen, memo = {"scale": scale, "rows": 0}, [], Counter()

    def function(batch):
        state["rows"] += len(batch["data"])
        seen.append(dict(batch))
        memo.update(batch["data"].tolist())
        return marked(batch, state["scale"])

    return DATA.map(function), state


def test_what_the_function_itself_changes_is_no_reason_to_run_it_and_hides_no_setting(tmp_path):
    (data, state), (again, other) = counting(1), counting(1)
    for dataset in (data, data, again):
        dataset.cache(tmp_path, key="v1")
    assert (state["rows"], other["rows"]) == (ROWS, 0)
    data[:5]
    data.cache(tmp_path, key="v1")
    assert state["rows"] < ROWS + 50 and len(entries(tmp_path)) == 1
    state["scale"] = 2
    assert data.cache(tmp_path, key="v1")[RARE]["x"] == 2


def scaled(factor):
    """The factor is in an object that has no digest."""
    log = logging.getLogger("test")
    linear = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    linear.weight.fill_(factor)

    def function(batch):
        log.debug("%d", len(batch["data"]))
        return {"x": linear(torch.tensor(batch["data"]).float()[:, None]).numpy()}

    return DATA.map(function)


def test_other_objects_are_checked_on_a_few_rows_and_an_old_entry_stays_readable(tmp_path, caplog):
    old = scaled(1).cache(tmp_path, key="v1")
    assert scaled(1.001).cache(tmp_path, key="v1")[1000]["x"] == pytest.approx([1001])
    with caplog.at_level("DEBUG", "test"):
        assert scaled(1).cache(tmp_path, key="v1")[1000]["x"] == old[1000]["x"] == [1000]
    assert [record.message for record in caplog.records] == ["24"] and len(entries(tmp_path)) == 2


def test_floats_may_differ_in_their_last_bits(tmp_path):
    for factor in (1, 1 + 2**-22):
        assert scaled(factor).cache(tmp_path, key="v1")[1]["x"] == [1]
    assert len(entries(tmp_path)) == 1


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (1, 1.0),
        (np.int8(1), np.int16(1)),
        ("a", "b"),
        ("a", b"a"),
        ([1, 2], [1, 2, 3]),
        ({"a": [float("nan"), 1]}, {"a": [float("nan"), True]}),
        (np.array([np.nan, 1e12, 1e-3, 1e-3]), np.array([np.nan, 1e12, 1e-3, 2e-3])),
        (np.datetime64("NaT", "s"), np.datetime64(1, "s")),
    ],
)
def test_a_few_rows_tell_every_kind_of_value_apart(tmp_path, monkeypatch, before, after):
    counts = []
    for value in (before, before, after, after):
        monkeypatch.setattr(os, "stoker_test_value", [value], raising=False)
        from_arrays([0, 1]).map(lambda batch: {"x": os.stoker_test_value * 2}).cache(tmp_path, key="v1")
        counts.append(len(entries(tmp_path)))
    assert counts == [1, 1, 2, 2]


def test_rows_that_depend_on_their_batch_are_not_taken_for_stale(tmp_path, monkeypatch):
    def centred(batch):
        assert len(batch["data"]) > 100
        return {"x": batch["data"] - batch["data"].mean() + int(os.environ["SHIFT"])}

    for shift, count in ((0, 1), (0, 1), (5, 2), (5, 2)):
        monkeypatch.setenv("SHIFT", str(shift))
        assert DATA.map(centred).cache(tmp_path, key="v1")[0]["x"] == shift - 511.5
        assert len(entries(tmp_path)) == count


def test_rows_that_never_come_out_the_same_are_made_again_with_a_warning(tmp_path):
    data = DATA.map(lambda batch: {"x": np.random.default_rng().random(len(batch["data"])) + len(os.environ)})
    first = data.cache(tmp_path, key="v1")
    with pytest.warns(stoker.StokerWarning, match="differ each time"):
        assert data.cache(tmp_path, key="v1")[0] != first[0]


class Rows:
    def __init__(self, value, path):
        self.value, self.path = value, path

    def __len__(self):
        return 1000

    def __getitem__(self, row):
        return {"x": self.value * (row == RARE) + os.path.getsize(self.path)}


class Source:
    def __init__(self, value):
        self.value = value

    def __len__(self):
        return 1000

    def read(self, rows, columns):
        return marked({"data": rows}, self.value)


def test_objects_and_sources_are_followed_too(tmp_path):
    for value, size in ((1, 0), (2, 0), (2, 10), (1, 0)):
        (path := tmp_path / "data").write_bytes(bytes(size))
        assert Dataset(Rows(value, str(path))).cache(tmp_path, key="v1")[RARE]["x"] == value + size
        assert Dataset(Source(value)).cache(tmp_path, key="v1")[RARE]["x"] == value
    assert len(entries(tmp_path)) == 3 + 2


def test_an_entry_without_a_record_is_used_while_it_is_right_and_is_left_when_it_is_not(tmp_path):
    def scaled_by(factor):
        return DATA.map(lambda batch: {"x": batch["data"] * factor})

    def times(factor):
        return scaled_by(factor).cache(tmp_path, key="v1")

    times(1)
    (entry,) = entries(tmp_path)
    (entry / "inputs.json").unlink()
    (entry / "parts.jsonl").unlink()
    (entry / "manifest.json").write_text('{"version": 1, "columns": [{"name": "x", "kind": "array"}]}')
    entry = entry.rename(tmp_path / Names(view_of(scaled_by(1)), "v1").of_version_1)
    old = times(1)
    assert entries(tmp_path) == [entry]
    assert (times(2)[5]["x"], old[5]["x"], len(entries(tmp_path))) == (10, 5, 2)


@pytest.mark.parametrize("name", ["inputs.json", "0.npy"])
def test_a_damaged_entry_is_made_again(tmp_path, name):
    data = DATA.map(Marker(1))
    data.cache(tmp_path, key="v1")
    os.truncate(entries(tmp_path)[0] / name, 20)
    assert data.cache(tmp_path, key="v1")[RARE]["x"] == 1 and len(entries(tmp_path)) == 1


def test_ranks_that_find_a_stale_entry_together_make_one_new_one(tmp_path):
    code = """
        import os, sys, numpy as np, stoker
        class Job:
            rank = os.getpid()
            def __init__(self): self.started = os.getpid()
            def scale(self, batch): return {"x": batch["data"] * int(os.environ["FACTOR"])}
        print(stoker.from_arrays(np.arange(3000)).map(Job().scale).cache(sys.argv[1], key="v1")[7]["x"])
    """
    assert run_python(code, tmp_path, env=os.environ | {"FACTOR": "1"}) == "7\n"
    with ThreadPoolExecutor(3) as threads:
        ranks = [threads.submit(run_python, code, tmp_path, env=os.environ | {"FACTOR": "2"}) for _ in range(3)]
    assert [rank.result() for rank in ranks] == ["14\n"] * 3 and len(entries(tmp_path)) == 2
