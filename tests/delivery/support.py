"""Batches of every kind, to compare between a device and the CPU."""

import numpy as np
import pytest
import torch

import stoker
from stoker import ByLength, Loader, Packed, Pad, Processes, Ragged, Shuffle
from tests.support import few_blocks

ON_CUDA = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")]


def every_kind(count=300):
    random = np.random.default_rng(0)
    numbers = random.integers(0, 100, (count, 3))
    dtypes = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16", ">i4", ">f8"]
    columns = {dtype: numbers.astype(dtype) for dtype in dtypes} | {
        "half": numbers.astype("f4"),
        "scalar": np.arange(count),
        "empty": np.zeros((count, 0), "f4"),
        "fortran": np.asfortranarray(random.random((count, 5, 7))),
        "ids": [random.integers(1, 99, length) for length in random.integers(1, 30, count)],
        "text": [str(row) for row in range(count)],
    }
    return stoker.from_arrays(columns).cast({"half": "bfloat16"})


def assert_same(batch, expected, is_there):
    assert list(batch) == list(expected)
    for name, wanted in expected.items():
        got = batch[name]
        if isinstance(wanted, Ragged):
            assert_same({"v": got.values, "o": got.offsets}, {"v": wanted.values, "o": wanted.offsets}, is_there)
        elif torch.is_tensor(wanted):
            assert is_there(got) or not got.numel(), name
            assert (got.dtype, got.shape, got.tolist()) == (wanted.dtype, wanted.shape, wanted.tolist()), name
        else:
            assert got == wanted, name


WAYS = {
    "plain": lambda data: (data, 7, {}),
    "numbers alone": lambda data: (data.select("ids", "f4", "half"), 7, {}),
    "padded": lambda data: (data, 7, {"collate_fn": Pad(columns="ids", mask=True, lengths=True, fill_batch=True)}),
    "ragged": lambda data: (data, 7, {"collate_fn": Pad(columns=[])}),
    "by length": lambda data: (data, ByLength("ids", max_tokens=90), {}),
    "packed": lambda data: (data.select("ids", "scalar"), Packed("ids", 32, 2, cu_seqlens=True), {}),
    "in windows": lambda data: (data, 7, {"shuffle": Shuffle("64KiB", mode="blocks")}),
    "mapped": lambda data: (data.map(lambda batch: batch | {"backwards": batch["i4"][::-1]}), 7, {}),
    "in a process": lambda data: (data.map(dict), 64, {"workers": Processes(1)}),
    "a stream": lambda data: (stoker.from_iterable(lambda: ({"x": np.full(3, row)} for row in range(99))), 7, {}),
    "empty last batch": lambda data: (data, 1, {"rank": 6, "world_size": 7}),
}


def assert_as_on_the_cpu(way, device, is_there, record_event):
    data, size, options = WAYS[way](every_kind())
    options = {"shuffle": True, "output": "torch"} | options
    with few_blocks(), Loader(data, size, device=device, **options) as there, Loader(data, size, **options) as here:
        batches = list(there)
        record_event().synchronize()
        for batch, expected in zip(batches, here, strict=True):
            assert_same(batch, expected, is_there)
