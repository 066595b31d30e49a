"""User code may write to its buffer again, and what it has let go of is not copied."""

from array import array as typed_array
from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import stoker
from stoker import Dataset, Loader, Ragged

NUMBERS = stoker.from_arrays({"x": np.arange(12)})


def refiller(wrap):
    """Returns a function that writes a number into one buffer, and gives that in some form."""
    array, tensor, row, items = np.zeros(3, "i8"), torch.zeros(3, dtype=torch.int64), {}, [0]

    def refill(number):
        array[:], tensor[:], items[0] = number, int(number), number
        row["x"] = wrap(array, tensor, items)
        return row

    return refill


FORMS = {
    "array": lambda array, tensor, items: array[:1],
    "list": lambda array, tensor, items: items,
    "tensor": lambda array, tensor, items: tensor[:1],
    "detached": lambda array, tensor, items: tensor.detach().resize_(1),
    "tensor over an array": lambda array, tensor, items: torch.from_numpy(array[:1]),
    "array over a tensor": lambda array, tensor, items: tensor.numpy()[:1],
    "buffer": lambda array, tensor, items: np.frombuffer(memoryview(array), "i8", 1),
    "sliding window": lambda array, tensor, items: np.lib.stride_tricks.sliding_window_view(array, 1)[0],
}


def seen(loader):
    return [value for batch in list(loader) for value in batch["x"].ravel().tolist()]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_stream_and_a_map_may_use_a_buffer_again(form):
    refill = refiller(form)
    stream = stoker.from_iterable(lambda: map(refill, range(12)))
    assert sorted(seen(Loader(stream, 4, shuffle=True))) == seen(Loader(stream, 1)) == list(range(12))
    assert seen(Loader(NUMBERS.map_rows(lambda row: refill(row["x"])), 4)) == list(range(12))
    assert seen(Loader(NUMBERS.map(lambda batch: refill(batch["x"][0])), 1)) == list(range(12))


def test_so_may_a_ragged_column_a_dataclass_a_collate_function_and_a_batched_object():
    @dataclass
    class Row:
        x: np.ndarray

    class Batches(list):
        def __getitem__(self, rows):
            return {"x": fill(rows)}

    def fill(value):
        buffer[:] = value
        return buffer

    buffer = np.zeros(1, "i8")
    rows = stoker.from_iterable(lambda: (Row(fill(number)) for number in range(12)))
    for loader in (
        Loader(NUMBERS.map(lambda batch: {"x": Ragged(fill(batch["x"]), [0, 1])}), 1),
        Loader(NUMBERS, 1, collate_fn=lambda rows: {"x": fill(rows[0]["x"])}),
        Loader(Dataset(Batches(range(12)), batched=True), 1, workers=1),
        Loader(rows, 4, collate_fn=lambda rows: {"x": np.stack([row.x for row in rows])}),
    ):
        assert seen(loader) == list(range(12))


@pytest.mark.parametrize("width", [2, 1 << 14])
def test_what_nobody_else_holds_is_delivered_where_it_lies(width):
    addresses = []

    def make(batch):
        made = batch | {"new": batch["x"] * 2, "view": (batch["x"] + 1)[:, 1:], "tensor": torch.ones(4, 3)}
        addresses.append([torch.as_tensor(column).data_ptr() for column in made.values()])
        return made

    batches = list(Loader(stoker.from_arrays({"x": np.ones((8, width))}).map(make), 4, workers=0))
    # A slice of a small run that is not pooled may be copied.
    first = int(width == 2)
    found = [[column.ctypes.data for column in batch.values()][first:] for batch in batches]
    assert found == [given[first:] for given in addresses]


@pytest.mark.parametrize(
    "make", [list, deque, lambda items: typed_array("q", items), lambda items: memoryview(np.array(items))]
)
@pytest.mark.parametrize("record", [dict, OrderedDict, namedtuple("Row", "x")])
def test_a_stream_may_use_any_container_again(make, record):
    def rows():
        buffer = make([0])
        for number in range(6):
            buffer[0] = number
            yield record(x=buffer)

    def firsts(batch):
        return [int((row["x"] if isinstance(row, dict) else row.x)[0]) for row in batch]

    assert list(map(list, Loader(stoker.from_iterable(rows), 3, collate_fn=firsts))) == [[0, 1, 2], [3, 4, 5]]
