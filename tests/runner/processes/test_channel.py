import errno
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stoker.runner.processes.channel import Channel
from stoker.runner.processes.values import Values


@pytest.fixture(scope="module")
def ends():
    first, second = socket.socketpair()
    pair = Channel.offer(first, Values()), Channel.accept(second)
    yield pair
    for end in pair:
        end.close()


def passed(sender, receiver, value):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sender.send, "value", value)
        return receiver.open(receiver.receive())


@given(st.lists(st.tuples(st.integers(0, 60_000), st.booleans(), st.booleans()), max_size=12))
def test_what_is_held_never_changes(ends, messages):
    kept = []
    for stamp, (size, in_place, keep) in enumerate(messages):
        array = (ends[0].allocate if in_place else np.empty)((size,), np.dtype(np.int32))
        array[:] = stamp
        whole, again, part = passed(*ends, (array, array[:], array[size // 2 :]))
        assert whole.flags.writeable and whole.flags.aligned and len(whole) == len(again) == size
        kept += [(stamp, part[::2])] * keep
        passed(*ends[::-1], None)
    assert all((part == stamp).all() for stamp, part in kept)


def test_arrays_stay_out_of_the_pickle_and_slots_are_used_again(ends):
    addresses = set()
    for _ in range(20):
        array = ends[0].allocate((1 << 20,), np.dtype(np.uint8))
        ends[0].send("value", {"x": torch.from_numpy(array)})
        message = ends[1].receive()
        assert len(message.pickled) < 500
        array[7] = 9
        assert ends[1].open(message)["x"][7] == 9
        addresses.add(array.ctypes.data)
        del message
        passed(*ends[::-1], None)
    assert len(addresses) <= 2


def test_a_slot_that_a_forked_child_sees_is_used_again_only_when_it_has_ended(ends):
    def address():
        for _ in range(2):
            passed(*ends[::-1], None)
        return ends[0].allocate((5 << 20,), np.dtype(np.uint8)).ctypes.data

    lent = address()
    held = passed(*ends, ends[0].allocate((5 << 20,), np.dtype(np.uint8)))
    wait, go = os.pipe()
    if not (child := os.fork()):
        os._exit(len(os.read(wait, 1)))
    del held
    other = ends[0].allocate((5 << 20,), np.dtype(np.uint8))
    assert lent not in (address(), other.ctypes.data)
    os.write(go, b"."), os.waitpid(child, 0), os.close(wait), os.close(go)
    spare = ends[0].allocate((5 << 20,), np.dtype(np.uint8))
    assert address() == lent != spare.ctypes.data


def test_tensors_keep_their_layout(ends):
    values = torch.arange(120.0).reshape(2, 3, 4, 5)
    for tensor in (
        values.contiguous(memory_format=torch.channels_last),
        values[:, ::2],
        values.bfloat16(),
        values[:0],
        values[0, 0, 0, 1],
        values > 3,
        torch.ones(3).expand(2, 3),
        torch.ones(2, dtype=torch.cfloat).conj(),
        values.clone().requires_grad_(),
    ):
        got = passed(*ends, tensor)
        assert torch.equal(got, tensor) and (got.dtype, got.requires_grad) == (tensor.dtype, tensor.requires_grad)
    assert passed(*ends, values.permute(2, 0, 3, 1)).stride() == values.permute(2, 0, 3, 1).stride()


def test_full_shared_memory_is_no_bus_error(ends, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(os, "posix_fallocate", full)
    assert (passed(*ends, np.arange(3_000_000)) == np.arange(3_000_000)).all()
