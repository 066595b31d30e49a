"""What only a CUDA device can show. `make gpu` runs these."""

import numpy as np
import pytest
import torch

import stoker
from stoker import Loader, Processes
from stoker.compat.torch import DataLoader
from tests.support import run_python

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch finds no CUDA device")]

WIDTH = 30_000


def stamp(batch):
    return {"x": np.repeat(batch["id"].astype(np.int32)[:, None], WIDTH, axis=1)}


def stamped(count):
    return stoker.from_arrays({"id": np.arange(count)}).map(stamp)


@pytest.mark.parametrize("workers", [0, 4, Processes(2)])
@pytest.mark.parametrize("device", ["cuda", "pinned"])
def test_a_slow_kernel_sees_every_stamp_though_each_batch_is_dropped_at_once(device, workers):
    sums = torch.zeros(10_000, dtype=torch.int64, device="cuda")
    with Loader(stamped(10_000), 1, output="torch", device=device, workers=workers, prefetch=8) as loader:
        for step, batch in enumerate(loader):
            torch.cuda._sleep(500_000)
            assert batch["x"].is_cuda or batch["x"].is_pinned()
            sums[step] = batch["x"].cuda(non_blocking=True).sum()
    assert torch.equal(sums.cpu(), torch.arange(10_000) * WIDTH)


def test_a_consumer_on_a_stream_of_its_own_waits_too():
    data = stoker.from_arrays({"x": np.arange(64 << 20, dtype=np.int32).reshape(64, -1)})
    with torch.cuda.stream(torch.cuda.Stream()):
        lasts = [batch["x"][-1, -1].item() for batch in Loader(data, 8, output="torch", device="cuda", workers=0)]
    assert lasts == [(step << 23) - 1 for step in range(1, 9)]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="torch finds fewer than two CUDA devices")
def test_delivering_to_the_second_device_makes_no_context_on_the_first():
    code = """
        import numpy, stoker, torch
        batches = list(stoker.Loader({"x": numpy.ones((64, 9999))}, 8, output="torch", device="cuda:1"))
        print(batches[0]["x"].device, torch._C._cuda_hasPrimaryContext(0))
    """
    assert run_python(code).split() == ["cuda:1", "False"]


def test_the_token_reader_and_the_drop_in(tmp_path):
    np.arange(100, dtype=np.int32).tofile(path := tmp_path / "tokens.bin")
    with stoker.TokenReader(path, 1, 2, dtype="int32", device="cuda") as reader:
        on_device, on_host, pinned = (reader.next_batch(device)[0] for device in (None, "cpu", "pinned"))
    assert on_device.is_cuda and on_host.is_cpu and pinned.is_pinned()
    assert [part.tolist() for part in (on_device, on_host, pinned)] == [[[0, 1]], [[2, 3]], [[4, 5]]]
    for workers in (0, 1):
        assert all(batch.is_pinned() for batch in DataLoader(range(9), 2, pin_memory=True, num_workers=workers))
