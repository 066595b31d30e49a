"""The frameworks and commands that put batches on a CUDA device. `make gpu` runs these."""

import os
from importlib.util import find_spec

import numpy as np
import pytest

from tests.compat.test_mindspore_model import classifier, each_mode, each_source
from tests.delivery.support import ON_CUDA
from tests.support import run_python
from tests.trainers.support import launch

pytestmark = ON_CUDA


@pytest.mark.skipif(not find_spec("jax_plugins"), reason="JAX has no plugin for CUDA")
def test_jax_batches_on_the_device_never_change():
    code = """
        import jax, numpy as np, stoker
        from jax.sharding import Mesh, NamedSharding, PartitionSpec

        x = np.repeat(np.arange(4000, dtype="f4")[:, None], 30_000, axis=1)
        sharding = NamedSharding(Mesh(jax.devices()[:1], ("data",)), PartitionSpec("data"))
        for device in (None, "gpu", sharding):
            for size in (4, 200):
                with stoker.Loader({"x": x, "y": np.arange(4000)}, size, output="jax", device=device) as loader:
                    kept = list(loader)
                assert {one.platform for batch in kept for one in batch["x"].devices()} == {"gpu"}
                assert np.array_equal(np.concatenate([batch["x"] for batch in kept]), x)
                assert np.concatenate([batch["y"] for batch in kept]).tolist() == list(range(4000))
    """
    run_python(code, env=os.environ | {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"})


def test_ranks_ask_each_other_through_nccl(tmp_path):
    code = """
        import sys, torch.distributed as distributed
        from stoker.loader.ranks import gatherer

        for number, backend in enumerate(("nccl", "cuda:nccl", "cpu:gloo,cuda:nccl", None)):
            distributed.init_process_group(backend, f"file://{sys.argv[1]}/{number}", rank=0, world_size=1)
            assert gatherer(None, 30)([3, 2**31 - 1]) == [[3, 2**31 - 1]], backend
            distributed.destroy_process_group()
    """
    run_python(code, tmp_path, env=os.environ | {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"})


@each_mode
@each_source
def test_a_model_trains_as_on_the_cpu(source, sink):
    results = []
    for device in ("cpu", "cuda"):
        model = classifier(device=device, metrics={"accuracy", "loss"})
        model.train(3, source(), dataset_sink_mode=sink)
        results.append(model.eval(source()))
        assert model.train_network.weight.device.type == device
    assert results[1] == pytest.approx(results[0], rel=1e-4)


# The checks that hold on one rank. Where none is named, all do.
CHECKS = {
    "on_lightning": "resume_at_every_step_with_accumulation resume_a_stream evaluation_is_that_of_one_process",
    "on_accelerate": "resume_at_every_update resume_a_stream gathering_gives_each_row_once_in_order",
    "on_transformers": "resume_a_language_model_on_a_packed_mix evaluation_is_that_of_one_process "
    "a_language_models_loss_is_the_mean_over_all_tokens",
    "on_keras": "",
    "on_page": "",
}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("module", CHECKS)
def test_a_trainers_checks_pass_on_one_device(module, tmp_path):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    results = launch(module, tmp_path, 1, CHECKS[module].split(), KERAS_BACKEND="torch", CUDA_VISIBLE_DEVICES=visible)
    assert results and not any(results.values()), "\n".join(f"{name}:\n{why}" for name, why in results.items() if why)


def test_profile_times_the_device(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((20_000, 64), "f4"))
    flags = ["--output", "torch", "--device", "cuda", "--seconds", 3, "--out", tmp_path]
    printed = run_python("from stoker.tools.cli import main; main()", "profile", tmp_path / "x.npy", *flags)
    assert "rows/s" in printed and "cuda" in (tmp_path / "report.html").read_text()
