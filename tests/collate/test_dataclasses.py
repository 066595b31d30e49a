"""Rows that are dataclasses. The same rows as dicts give the expected batches."""

from dataclasses import InitVar, asdict, dataclass, field, fields, is_dataclass
from typing import Any

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_equal

import stoker
from stoker import Loader, Pad
from stoker.support.lazy import cached_property
from tests.support import run_python


@dataclass(frozen=True, slots=True)
class Text:
    ids: Any
    language: Any


@dataclass(kw_only=True)
class Sample:
    text: Text
    pixels: Any
    label: Any


def sample(number):
    text = Text(list(range(1, number % 4 + 2)), f"language {number}")
    return Sample(text=text, pixels=np.full((2, 3), number, np.float32), label=int(number))


def sample_from(row):
    return sample(row["data"])


ROWS = [sample(number) for number in range(10)]


def as_dicts(batch):
    if is_dataclass(batch):
        return {one.name: as_dicts(getattr(batch, one.name)) for one in fields(batch)}
    return batch if isinstance(batch, list) else np.asarray(batch)


def assert_batches(batches, kind=np.ndarray):
    for batch, expected in zip(batches, Loader(list(map(asdict, ROWS)), 4), strict=True):
        assert type(batch) is Sample and type(batch.text) is Text
        assert all(isinstance(part, kind) for part in (batch.text.ids, batch.pixels, batch.label))
        assert_equal(as_dicts(batch), expected)


@given(st.lists(st.integers(0, 50), min_size=1, max_size=9), st.integers(1, 4), st.sampled_from(["left", "right"]))
def test_each_field_holds_what_a_dicts_key_would(numbers, size, side):
    rows, pad = list(map(sample, numbers)), Pad(side=side, columns=["text.ids"], multiple_of=2)
    ours, theirs = (list(Loader(one, size, collate_fn=pad, workers=0)) for one in (rows, list(map(asdict, rows))))
    assert {type(batch) for batch in ours} == {Sample}
    assert_equal(list(map(as_dicts, ours)), theirs)


@pytest.mark.parametrize("workers", [0, 2, stoker.Processes(1)], ids=str)
def test_map_rows_may_return_them(workers):
    with Loader(stoker.from_arrays(np.arange(10)).map_rows(sample_from), 4, workers=workers) as loader:
        assert_batches(loader)


def test_a_stream_may_give_them():
    assert_batches(Loader(stoker.from_iterable(lambda: iter(ROWS)), 4, workers=0))


def test_their_fields_become_tensors():
    torch = pytest.importorskip("torch")
    assert_batches(Loader(ROWS, 4, output="torch"), torch.Tensor)
    assert_batches(Loader(ROWS, 4, output="torch", device="cpu"), torch.Tensor)
    assert_batches(torch.utils.data.DataLoader(ROWS, 4, collate_fn=Pad()), torch.Tensor)


def test_their_fields_become_jax_arrays():
    """JAX runs in a process of its own, as its threads make any later fork unsafe."""
    code = """
        import jax
        from tests.collate.test_dataclasses import ROWS, Loader, assert_batches

        assert_batches(Loader(ROWS, 4, output="jax"), jax.Array)
        print("equal")
    """
    assert run_python(code) == "equal\n"


def test_the_drop_in_refuses_them_as_pytorch_does():
    torch = pytest.importorskip("torch")
    from stoker.compat.torch import DataLoader

    for make in (torch.utils.data.DataLoader, DataLoader):
        with pytest.raises(TypeError, match="default_collate: batch must contain"):
            next(iter(make(ROWS, 4)))


def test_their_fields_are_a_datasets_columns():
    data = stoker.Dataset(ROWS)
    assert data.columns == ["text", "pixels", "label"]
    (batch,) = Loader(data.select("text", "label").take([1, 2]), 2)
    assert batch["label"].tolist() == [1, 2] and batch["text"].ids.tolist() == [[1, 2, 0], [1, 2, 3]]
    text, label = next(iter(Loader(ROWS, 2).tuples("text", "label")))
    assert type(text) is Text and label.tolist() == [0, 1]


def test_a_mask_fills_the_field_of_its_name_or_else_makes_the_batch_a_dict():
    @dataclass(frozen=True)
    class Masked:
        ids: Any
        attention_mask: Any = None
        valid: Any = None

    pad = Pad(mask={"ids": "attention_mask"}, fill_batch=True)
    (batch,) = Loader([Masked([7]), Masked([8, 9])], 3, collate_fn=pad)
    assert batch.attention_mask.tolist() == [[1, 0], [1, 1], [0, 0]] and batch.valid.tolist() == [1, 1, 0]
    (batch,) = Loader([Text([7], "a"), Text([8, 9], "b")], 2, collate_fn=Pad(lengths=True))
    assert_equal(batch, {"ids": [[7, 0], [8, 9]], "language": ["a", "b"], "ids_length": [1, 2]})


def test_code_for_one_row_is_not_run_on_a_batch_and_leaves_nothing_in_it():
    @dataclass
    class Scaled:
        value: int
        factor: InitVar[int]
        is_odd: bool = field(init=False)

        def __post_init__(self, factor):
            self.value *= factor
            self.is_odd = bool(self.doubled % 4)

        @cached_property
        def doubled(self):
            return self.value * 2

    (batch,) = Loader([Scaled(1, 3), Scaled(2, 3)], 2)
    assert (batch.value.tolist(), batch.is_odd.tolist(), batch.doubled.tolist()) == ([3, 6], [True, False], [6, 12])


def test_rows_of_two_classes_are_refused():
    with pytest.raises(stoker.DataError, match="classes Sample, Text.*collate_fn"):
        list(Loader([ROWS[0], ROWS[0].text], 2))


@pytest.mark.parametrize("batched", [False, True])
def test_a_rank_with_no_rows_gets_the_class_with_empty_fields(batched):
    class Batches:
        def __len__(self):
            return 1

        def __getitem__(self, rows):
            return Text(np.ones((len(rows), 2), int), rows)

    data = stoker.Dataset(Batches(), batched=True) if batched else [Text([1, 2], 0)]
    batches = [next(iter(Loader(data, 1, rank=rank, world_size=2))) for rank in range(2)]
    assert {type(batch) for batch in batches} == {Text} and sorted(len(batch.ids) for batch in batches) == [0, 1]


@pytest.mark.parametrize("shape", [(), (2,)], ids=["first axis", "later axis"])
def test_by_length_cuts_their_fields(shape):
    rows = [Text(np.ones((*shape, length), int), "a") for length in (9, 3)]
    batches = list(Loader(rows, stoker.ByLength("ids", max_tokens=4, truncate=True)))
    assert {type(batch) for batch in batches} == {Text} and sorted(batch.ids.shape[-1] for batch in batches) == [3, 4]


def test_their_fields_count_towards_prefetch():
    from stoker.columns.batch import size_of

    assert size_of(Text(np.zeros(1000), Text(np.zeros(500), np.zeros(1)))) == 12_008


@dataclass
class Wrapped:
    values: Any

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.values, dtype)


@dataclass
class Words:
    items: Any

    def __len__(self):
        return len(self.items)

    def __getitem__(self, at):
        return self.items[at]


@dataclass
class Pair:
    x: Any
    y: Any

    def __iter__(self):
        return iter((self.x, self.y))


@pytest.mark.parametrize("value", [Wrapped([1, 2]), Words(["a", "b"])])
def test_arrays_and_containers_are_not_split_into_their_fields(value):
    assert list(next(iter(Loader(stoker.from_arrays([0, 1]).map_rows(lambda row: value).select("data"), 2)))) == [
        "data"
    ]


def test_a_record_that_can_be_unpacked_is_still_one():
    assert next(iter(Loader([Pair(1, 2), Pair(3, 4)], 2))).y.tolist() == [2, 4]
