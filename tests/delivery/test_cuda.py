"""What only a CUDA device can show. `make gpu` runs these."""

import gc
from itertools import islice

import numpy as np
import pytest
import torch

import stoker
from stoker import Loader, Processes
from stoker.compat.torch import DataLoader
from stoker.delivery.devices import DeviceDelivery
from tests.delivery.support import ON_CUDA, WAYS, assert_as_on_the_cpu
from tests.doubles import Items
from tests.support import run_python

pytestmark = ON_CUDA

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


def rows_of(count, width):
    return np.repeat(np.arange(count, dtype=np.int32)[:, None], width, axis=1)


def stamps_under_a_slow_kernel(count):
    sums = torch.zeros(count, dtype=torch.int64, device="cuda")
    with Loader({"x": rows_of(count, WIDTH)}, 1, output="torch", device="cuda", prefetch=64, workers=2) as loader:
        for step, batch in enumerate(loader):
            torch.cuda._sleep(500_000)
            sums[step] = batch["x"].sum()
    return (sums // WIDTH).tolist()


def test_so_it_does_when_many_batches_are_made_together():
    assert stamps_under_a_slow_kernel(10_000) == list(range(10_000))


def test_that_check_fails_if_torch_is_not_told_which_stream_reads_a_batch(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, stream: None)
    assert stamps_under_a_slow_kernel(1000) != list(range(1000))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("device", ["cuda", "pinned"])
def test_batches_are_those_of_the_cpu(device, way):
    is_there = torch.Tensor.is_pinned if device == "pinned" else lambda tensor: tensor.is_cuda
    assert_as_on_the_cpu(way, device, is_there, torch.cuda.current_stream().record_event)


@pytest.mark.parametrize("waits", [True, False])
def test_a_batch_is_right_however_late_its_copy_only_because_the_loops_stream_waits(monkeypatch, waits):
    copy = DeviceDelivery._copy
    monkeypatch.setattr(DeviceDelivery, "_copy", lambda *given: (torch.cuda._sleep(20_000_000), copy(*given))[1])
    if not waits:
        monkeypatch.setattr(torch.cuda.Stream, "wait_event", lambda stream, event: None)
    x = np.random.default_rng(int(waits)).integers(1 << 60, size=600)
    seen = [batch["x"].tolist() for batch in Loader({"x": x}, 2, output="torch", device="cuda", prefetch=32, workers=1)]
    assert (seen == x.reshape(-1, 2).tolist()) == waits


def test_each_batch_is_a_tensor_of_its_own():
    """Changing one in place must not upset another's gradient, and keeping or saving one must not keep the rest."""
    batches = [batch["x"] for batch in Loader({"x": np.ones((999, 3), "f4")}, 3, output="torch", device="cuda")]
    weight = torch.ones(3, device="cuda", requires_grad=True)
    sum((x.mul_(2) * weight).sum() for x in batches).backward()
    assert weight.grad.tolist() == [1998] * 3
    assert all(x.untyped_storage().nbytes() == x.nbytes and not x.data_ptr() % 256 for x in batches)


def test_a_state_resumes_on_the_device_and_closing_frees_its_memory():
    gc.collect()
    data, before = {"x": rows_of(2000, 1000)}, torch.cuda.memory_allocated()
    with Loader(data, 10, shuffle=True, output="torch", device="cuda") as first:
        seen = [batch["x"][:, 0].tolist() for batch in islice(first, 33)]
    with Loader(data, 10, shuffle=True, output="torch", device="cuda") as second:
        second.load_state_dict(first.state_dict())
        seen += [batch["x"][:, 0].tolist() for batch in second]
    assert seen == [batch["x"][:, 0].tolist() for batch in Loader(data, 10, shuffle=True)]
    assert torch.cuda.memory_allocated() == before


def test_a_loop_that_runs_ahead_of_its_kernels_does_not_fill_the_device():
    torch.cuda.synchronize(), torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    before, total = torch.cuda.memory_reserved(), torch.zeros((), dtype=torch.int64, device="cuda")
    with Loader({"x": rows_of(8, 4 << 20)}, 1, epochs=40, output="torch", device="cuda", prefetch="64MiB") as loader:
        for batch in loader:
            torch.cuda._sleep(20_000_000)
            total += batch["x"][0, -1]
    assert total.item() == 40 * 28 and torch.cuda.max_memory_reserved() - before <= 256 << 20


@pytest.mark.parametrize("mode", ["thread_local", "global"])
def test_a_graph_is_captured_beside_a_loader(mode):
    """The global mode forbids calls from other threads too, so the loader is paused for it."""
    code = f"""
        import threading, time, numpy as np, stoker, torch
        x = np.repeat(np.arange(3000, dtype="f4")[:, None], 20_000, axis=1)
        captured, made = threading.Event(), []

        def slow_at_first(batch):
            made.append(captured.wait(0.02))
            return batch

        loader = stoker.Loader(stoker.from_arrays({{"x": x}}).map(slow_at_first), 10, output="torch", device="cuda")
        given, total, graph = torch.zeros(10, 20_000).cuda(), torch.zeros(()).cuda(), torch.cuda.CUDAGraph()
        for step, batch in enumerate(loader):
            if not step:
                {"loader.pause()" if mode == "global" else ""}
                with torch.cuda.graph(graph, capture_error_mode="{mode}"):
                    before = len(made)
                    total += given[:, -1].sum()
                    time.sleep(0.3)
                    assert (len(made) > before + 1) == {mode != "global"}
                captured.set()
                loader.resume()
            given.copy_(batch["x"])
            graph.replay()
        print(total.item())
    """
    assert float(run_python(code)) == sum(range(3000))


def test_the_users_own_tensors_and_classes():
    def collate(rows):
        packed = torch.nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
        turned = torch.arange(6).reshape(2, 3).T
        return packed, turned, torch.eye(2).to_sparse(), torch.full((2,), 7, device="cuda"), torch.tensor(5)

    for batch in Loader(Items(8), 2, collate_fn=collate, output="torch", device="cuda", workers=2):
        packed, turned, sparse, there, scalar = batch
        assert all(part.is_cuda for part in (packed.data, turned, sparse, there, scalar)) and packed.batch_sizes.is_cpu
        assert turned.tolist() == [[0, 3], [1, 4], [2, 5]] and sparse.to_dense().tolist() == [[1, 0], [0, 1]]
        assert there.tolist() == [7, 7] and scalar.item() == 5


def test_data_that_is_on_the_device_already():
    x = torch.arange(20, device="cuda").reshape(10, 2)
    for data in (stoker.from_arrays((x,)), torch.utils.data.TensorDataset(x)):
        batches = [part for (part,) in Loader(data, 4, output="torch", device="cuda").tuples()]
        assert torch.equal(torch.cat(batches), x)
    assert torch.equal(torch.cat([part for (part,) in DataLoader(torch.utils.data.TensorDataset(x), 4)]), x)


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
