"""Real processes on loopback, under torchrun and under JAX."""

import os
import socket
import subprocess
import sys
import textwrap
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.ranks import train, train_on_the_fly
from tests.support import run_python

pytestmark = pytest.mark.timeout(400)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(ranks, script, *arguments):
    """Its own store listens on every interface, so the agent is given one that listens on loopback alone."""
    launch = """
        import socket, sys
        import torch.distributed as dist
        from torch.distributed import run
        from torch.distributed.elastic.rendezvous import static_tcp_rendezvous as static

        server = socket.create_server(("127.0.0.1", 0))
        port = server.getsockname()[1]
        static.TCPStore = lambda *given, **named: dist.TCPStore(*given, **named, master_listen_fd=server.fileno())
        run.main(["--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
    """
    command = [sys.executable, "-c", textwrap.dedent(launch), f"--nproc-per-node={ranks}", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})


def test_killed_on_four_ranks_and_restarted_on_three_and_two_every_row_is_trained_on_once(tmp_path):
    for name in ("broken", "unbroken"):
        (tmp_path / name).mkdir()
        train.write_table(tmp_path / name)
    for ranks, step in ((4, 9), (3, 16)):
        assert "SIGKILL" in torchrun(ranks, train.__file__, tmp_path / "broken", step).stderr
        assert torch.load(tmp_path / "broken" / "checkpoint.pt")["step"] == step - 2
    for ranks, name in ((2, "broken"), (1, "unbroken")):
        done = torchrun(ranks, train.__file__, tmp_path / name)
        assert done.returncode == 0, done.stderr
    broken, unbroken = (torch.load(tmp_path / name / "checkpoint.pt") for name in ("broken", "unbroken"))
    for name, seen in broken["seen"].items():
        assert Counter(seen) == Counter([*range(600), *[*range(600, 650)] * 3 * (name == "mix")]), name
    assert broken["losses"] == pytest.approx(unbroken["losses"], rel=1e-6)
    assert len(broken["losses"]) == 25 and broken["losses"][-1] < broken["losses"][0] / 10


def test_killed_on_three_ranks_and_restarted_on_two_every_document_on_the_fly_is_trained_on_once(tmp_path):
    script = train_on_the_fly
    script.write_corpus(tmp_path)
    assert "SIGKILL" in torchrun(3, script.__file__, tmp_path, 23).stderr
    assert torch.load(tmp_path / "checkpoint.pt")["step"] == 21
    done = torchrun(2, script.__file__, tmp_path)
    assert done.returncode == 0, done.stderr

    run, first_pass = torch.load(tmp_path / "checkpoint.pt"), {}
    for batch in script.new_loader(tmp_path, epochs=1, shuffle=False):
        first_pass = {visit >> 40: visit for visit in batch["visit"].tolist()} | first_pass
    kept = {number for part in script.PARTS.values() for number in part if len(script.words_of(number)) >= 3}
    assert first_pass.keys() == kept and {*first_pass.values()} <= set(run["visits"])
    assert len(set(run["visits"])) == len(run["visits"])
    words = Counter(word for visit in run["visits"] for word in script.words_of(visit >> 40))
    assert run["weights"].tolist() == [words[word] for word in range(len(run["weights"]))]


def test_a_data_parallel_group_and_ranks_that_disagree(tmp_path):
    code = """
        import time, pytest, stoker, torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        rank = dist.get_rank()
        for group in (mesh["dp"], mesh.get_group("dp")):
            loader = stoker.Loader(range(8), 2, group=group)
            loader.check_ranks()
            assert [batch.tolist() for batch in loader] == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]][rank // 2]
        with pytest.raises(ValueError, match="several dimensions"):
            stoker.Loader(range(8), 2, group=mesh)
        for message, loader in {
            "seed: rank 2 differs": stoker.Loader(range(8), 1, seed=int(rank == 2)),
            "the number of rows: rank 3 differs": stoker.Loader(range(8 + rank // 3), 1),
            "the data: rank 0 differs": stoker.Loader({"x": [1, 2, min(rank, 1)]}, 1),
            "no process is rank 1, 2, 3 of 4": stoker.Loader(range(8), 1, rank=0, world_size=4),
        }.items():
            with pytest.raises(stoker.StateError, match=message):
                loader.check_ranks()
        pairs = dist.new_group([0, 1])
        if rank == 0:
            with pytest.raises(RuntimeError, match="every rank must make the same call"):
                stoker.Loader(range(8), 1, group=pairs).check_ranks(timeout=0.5)
        dist.barrier()
        if rank == 1:
            stoker.Loader(range(8), 1, group=pairs).check_ranks()
        dist.barrier()
        dist.destroy_process_group()
    """
    (script := tmp_path / "groups.py").write_text(textwrap.dedent(code))
    done = torchrun(4, script)
    assert done.returncode == 0, done.stderr


def test_two_jax_processes_build_a_global_array():
    code = """
        import sys, jax, numpy as np, pytest, stoker
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        from jax._src.lib import _jax

        # Gloo would listen on the address that the host's name has.
        make = _jax.make_gloo_tcp_collectives
        _jax.make_gloo_tcp_collectives = lambda **named: make(**named, hostname="127.0.0.1")
        address = f"127.0.0.1:{sys.argv[1]}"
        jax.distributed.initialize(
            address, 2, int(sys.argv[2]), cluster_detection_method="deactivate", coordinator_bind_address=address
        )
        mesh = Mesh(jax.devices(), ("data",))
        data = stoker.from_arrays({"x": np.arange(32)})
        loader = stoker.Loader(data, 4, shuffle=True, output="jax", device=NamedSharding(mesh, PartitionSpec("data")))
        loader.check_ranks()
        whole = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, PartitionSpec()))
        batches = [batch["x"] for batch in loader.together()]
        assert (loader.rank, loader.world_size) == (int(sys.argv[2]), 2) and not batches[0].is_fully_addressable
        alone = stoker.Loader(data, 8, shuffle=True, world_size=1)
        assert [np.asarray(whole(x)).tolist() for x in batches] == [batch["x"].tolist() for batch in alone]

        def on(names, spec, data=data, batch_size=4, **options):
            sharding = NamedSharding(Mesh(np.reshape(jax.devices(), (2, 2)), names), PartitionSpec(*spec))
            return stoker.Loader(data, batch_size, shuffle=True, output="jax", device=sharding, **options)

        # The first axis of the mesh runs over the processes. If it is not the batch's, they are replicas.
        for replicas in (on(("model", "data"), ["data"]), on(("data", "model"), [])):
            assert (replicas.rank, replicas.world_size) == (0, 1) and replicas.peek()["x"].shape == (4,)
            local = [sorted({int(x) for shard in b["x"].addressable_shards for x in shard.data}) for b in replicas]
            assert local == [sorted(b["x"].tolist()) for b in stoker.Loader(data, 4, shuffle=True, world_size=1)]
        uneven = stoker.from_arrays({"x": [[1] * (1 + row % 3) for row in range(32)]})
        for fix, options in {
            "drop_last=True": {"batch_size": 6},
            "fill_batch=True": {"skip_errors": 1},
            "Pad.length=": {"data": uneven},
            "pad it to one size": {"data": uneven.map(dict)},
            "only max_rows": {"data": uneven, "batch_size": stoker.ByLength("x", max_tokens=9), "collate_fn": list},
            "leave out rank=": {"world_size": 1},
        }.items():
            with pytest.raises(ValueError, match=fix):
                list(on(("data", "model"), ["data"], **options))
        assert on(("data", "model"), ["data"], uneven, collate_fn=stoker.Pad(length=3)).peek()["x"].shape == (8, 3)
    """
    port, two_each = free_port(), {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda rank: run_python(code, port, rank, env=os.environ | two_each), range(2)))


def test_ranks_that_start_late_run_alone_or_save_a_distributed_checkpoint(tmp_path):
    code = """
        import sys, numpy as np, pytest, stoker, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from itertools import islice

        rank, folder = int(sys.argv[1]), sys.argv[2]
        loader, reader = stoker.Loader(np.arange(8), 2), stoker.TokenReader(f"{folder}/tokens.npy", 1, 4)
        next(iter(loader))
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        assert [batch.tolist() for batch in loader] == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]][rank]
        assert reader.next_batch()[0][0, 0] == 4 * rank

        def alone(data, **options):
            return stoker.Loader(data, 2, timeout=1, **options)

        with pytest.raises(stoker.StateError, match="world_size=1"):
            list(alone(np.arange(8) + 100 * rank))
        if rank == 0:
            assert len(list(alone(np.arange(10), world_size=1))) == 5
            looked = alone(np.arange(10))
            looked.peek(), next(iter(looked)), list(islice(looked, 2))
            with pytest.raises(stoker.StateError, match="no other rank"):
                next(iter(looked))
            stoker.loader.roll_call._LONG_LOOP_SECONDS = 0
            with pytest.raises(stoker.StateError, match="no other rank"):
                list(islice(alone(np.arange(10), epochs=None), 100))
            stoker.loader.roll_call._LONG_LOOP_SECONDS = 180
        dist.barrier()

        shares = stoker.from_iterable(lambda index, count: range(100 * index, 100 * index + 8), sharded=True)
        first, second = stoker.Loader(shares, 2), stoker.Loader(shares, 2)
        list(islice(first, 2 + rank))
        dcp.save({"loader": first}, checkpoint_id=f"{folder}/saved")
        dcp.load({"loader": second}, checkpoint_id=f"{folder}/saved")
        assert [batch.tolist() for batch in second] == [[[4, 5], [6, 7]], [[106, 107]]][rank]
        dist.barrier()
        dist.destroy_process_group()
    """
    np.save(tmp_path / "tokens.npy", np.arange(100))
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda rank: run_python(code, rank, tmp_path, env=loopback), range(2)))
