"""The path to a device, on the CPU: with torch's "meta" device, and with a slow asynchronous copier."""

import collections
import ctypes
import dataclasses
import logging
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import stoker
from stoker import Loader, Pad, Processes
from stoker.delivery import devices
from stoker.engine.buffers import Pool
from tests.delivery.support import WAYS, assert_as_on_the_cpu
from tests.doubles import Items, eventually


class Stream:
    """Does its work in order, in a thread of its own."""

    def __init__(self, device=None):
        self.queue = ThreadPoolExecutor(1)

    def record_event(self):
        future = self.queue.submit(int)
        return SimpleNamespace(query=future.done, synchronize=future.result)

    def wait_event(self, event):
        self.queue.submit(event.synchronize)


@pytest.fixture
def accelerator(monkeypatch):
    """Like a DMA engine, its copies hold only an address, and its pinned memory is used again as soon as it is free."""
    fake = SimpleNamespace(compute=Stream(), side=Stream(), pool=Pool(1 << 30), copies=0, recorded=0, pinned=[])
    module = SimpleNamespace(
        Stream=lambda device: fake.side,
        stream=nullcontext,
        device=nullcontext,
        current_stream=lambda device: fake.compute,
        device_count=lambda: 2,
        current_device=lambda: 1,
    )

    def empty(self, size):
        fake.pinned.append(self._device)
        return torch.from_numpy(fake.pool.allocate((size,), np.dtype(np.uint8)))

    def copy(self, source):
        out, address = torch.full_like(source, 99), source.data_ptr()
        fake.side.queue.submit(lambda: (time.sleep(0.002), ctypes.memmove(out.data_ptr(), address, out.nbytes)))
        fake.copies += 1
        return out

    def split(self, tensor, sizes):
        outs = [torch.full_like(part, 99) for part in tensor.split(sizes)]
        fake.side.queue.submit(lambda: list(map(torch.Tensor.copy_, outs, tensor.split(sizes))))
        return outs

    def record_stream(tensor, stream):
        fake.recorded += stream is fake.compute

    monkeypatch.setattr(devices, "_module_of", lambda device: module)
    monkeypatch.setattr(devices.Pins, "empty", empty)
    monkeypatch.setattr(devices.DeviceDelivery, "_copy", copy)
    monkeypatch.setattr(devices.DeviceDelivery, "_split", split)
    monkeypatch.setattr(torch.Tensor, "record_stream", record_stream)
    yield fake
    fake.side.queue.shutdown(), fake.compute.queue.shutdown()


def stamped(count=200):
    return stoker.from_arrays({"x": np.broadcast_to(np.arange(count, dtype=np.int32)[:, None], (count, 20_000)).copy()})


def sums_on(fake, loader):
    """Each batch is dropped at once, and summed later by a kernel on the consumer's stream."""
    return [future.result() for future in [fake.compute.queue.submit(lambda x: int(x.sum()), b["x"]) for b in loader]]


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_no_buffer_is_used_again_and_no_batch_read_before_its_copy_has_ended(accelerator, workers):
    with Loader(stamped(), 1, output="torch", device="cuda", workers=workers, prefetch=4) as loader:
        assert sums_on(accelerator, loader) == [20_000 * row for row in range(200)]
    assert accelerator.recorded == 200 and set(accelerator.pinned) == {torch.device("cuda", 1)}


@pytest.mark.parametrize("fault", ["_keep_until", "arrive"])
def test_that_check_fails_without_either_guard(accelerator, monkeypatch, fault):
    kept = [accelerator.pool.allocate((1 << 17,), np.dtype(np.uint8)) for _ in range(8)]
    del kept
    monkeypatch.setattr(devices.DeviceDelivery, fault, lambda self, first, *rest: getattr(first, "batch", None))
    with Loader(stamped(20), 1, output="torch", device="cuda", workers=0, prefetch=1) as loader:
        assert sums_on(accelerator, loader) != [20_000 * row for row in range(20)]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("device", ["cuda", "pinned"])
def test_batches_are_those_of_the_cpu(accelerator, device, way):
    assert_as_on_the_cpu(way, device, lambda tensor: True, accelerator.compute.record_event)


@pytest.mark.parametrize("device", ["cuda", "pinned"])
def test_the_current_device_is_asked_for_at_the_first_loop(accelerator, device):
    module = devices._module_of(None)
    module.current_device = lambda: pytest.fail("asked too early")
    with Loader(stamped(4), 1, output="torch", device=device) as loader:
        len(loader), loader.state_dict()
        module.current_device = lambda: 0
        assert len(list(loader)) == 4 and set(accelerator.pinned) == {torch.device("cuda", 0)}


def test_small_batches_cross_together(accelerator):
    with Loader({"y": np.arange(4000)}, 2, output="torch", device="cuda") as loader:
        assert len(list(loader)) == accelerator.recorded == 2000 and accelerator.copies < 200


def test_the_loop_waits_once_it_is_far_ahead_of_its_kernels(accelerator, monkeypatch):
    monkeypatch.setattr(devices, "_MARK_BYTES", 160_000)
    ran, leads = [], []
    for step, _ in enumerate(Loader(stamped(40), 1, output="torch", device="cuda")):
        leads.append(step - len(ran))
        accelerator.compute.queue.submit(lambda: (time.sleep(0.005), ran.append(1)))
    assert max(leads) <= 6


def test_copies_start_before_the_step_asks(accelerator):
    with Loader(stamped(), 1, output="torch", device="cuda:0", prefetch=6) as loader:
        next(batches := iter(loader))
        eventually(lambda: accelerator.copies >= 5)
        assert accelerator.recorded == 1 and next(batches) is not None


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_pinned_batches_are_gathered_in_place_and_stay_the_users(accelerator, output):
    with Loader(stamped(), 2, output=output, device="pinned", workers=0, prefetch=1) as loader:
        kept = [batch["x"][:, :3] for batch in islice(loader, 50)]
    assert len(accelerator.pinned) == 50 and type(kept[0]) is (np.ndarray if output == "numpy" else torch.Tensor)
    assert [part.tolist() for part in kept] == [[[row] * 3, [row + 1] * 3] for row in range(0, 100, 2)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_without_cuda_pinned_is_ordinary_memory_and_cuda_is_refused(caplog):
    with caplog.at_level(logging.WARNING, "stoker"):
        batches = list(Loader(Items(4), 2, output="torch", device="pinned"))
    assert batches[1]["id"].tolist() == [2, 3] and len(caplog.records) == 1
    with pytest.raises(ValueError, match="finds no cuda devices"):
        Loader(Items(4), 2, output="torch", device="cuda")


@pytest.mark.parametrize("device", ["cuda:99", "tpu", "gpu", "ipu", 3.5])
def test_a_device_that_does_not_exist_fails_at_once(device):
    with pytest.raises(ValueError, match="device="):
        Loader(Items(4), 2, output="torch", device=device)


@pytest.mark.parametrize("workers", [None, Processes(1)])
def test_every_part_of_a_batch_reaches_another_device(workers):
    data = stoker.from_arrays({"ids": [[1], [2, 3]], "loose": [[1], [2, 3]], "text": ["a", "b"]}).map(dict)
    loader = Loader(data, 2, collate_fn=Pad(columns="ids", mask=True), output="torch", device="meta", workers=workers)
    with pickle.loads(pickle.dumps(loader)) as loader:
        (batch,) = loader
    assert batch["ids"].is_meta and batch["ids_mask"].is_meta and batch["loose"].offsets.is_meta
    assert batch["text"] == ["a", "b"] and loader.stats().bytes > 0


def test_the_users_own_classes_reach_it_too():
    @dataclasses.dataclass(frozen=True)
    class Plain:
        x: object

    class Graph:
        def to(self, device):
            return str(device), threading.current_thread()

    def collate(rows):
        packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
        return collections.UserDict(plain=Plain(np.ones(2)), graph=Graph(), packed=packed)

    (batch,) = Loader(Items(2), 2, collate_fn=collate, output="torch", device="meta", workers=1)
    assert type(batch) is collections.UserDict and batch["plain"].x.is_meta
    assert batch["graph"] == ("meta", threading.current_thread())
    assert batch["packed"].data.is_meta and batch["packed"].batch_sizes.is_cpu
