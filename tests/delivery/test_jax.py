"""JAX, on four virtual devices. It runs in a process of its own, as its threads make any later fork unsafe."""

import os

from tests.support import run_python

ON_FOUR = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=4"}


def test_batches_are_placed_on_a_device_or_a_sharding_and_never_change():
    code = """
        import jax, numpy as np, pytest, stoker
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        from stoker import Loader, Pad

        x = np.repeat(np.arange(404, dtype="f4")[:, None], 10_000, axis=1)
        data = stoker.from_arrays({"x": x, "y": np.arange(404), "ids": [[1], [2, 3]] * 202, "text": ["a"] * 404})
        for device, number in ((None, 0), (jax.devices()[2], 2), ("cpu:3", 3)):
            with Loader(data, 4, output="jax", device=device, prefetch=2) as loader:
                kept = [batch["x"] for batch in loader]
            assert kept[0].devices() == {jax.devices()[number]} and np.array_equal(np.concatenate(kept), x)

        sharding = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data", None))
        pad = Pad(columns=[], fill_batch=True)
        *_, last = Loader(data.cast({"x": "bfloat16"}), 8, output="jax", device=sharding, collate_fn=pad)
        assert last["x"].sharding == sharding and last["x"].dtype == jax.numpy.bfloat16
        shards = [shard.data.tolist() for shard in last["y"].addressable_shards]
        assert shards == [[400, 401], [402, 403], [0, 0], [0, 0]]
        assert last["valid"].sum() == 4 and last["text"][0] == "a" and last["ids"].values.is_fully_replicated
        with pytest.raises(ValueError, match="drop_last=True"):
            list(Loader(data, 6, output="jax", device=sharding))

        packed = stoker.Packed("ids", 5, 4, cu_seqlens=True)
        batch = next(iter(Loader(data.select("ids", "y"), packed, output="jax", device=sharding)))
        assert batch["ids"].sharding == sharding and batch["y"].is_fully_replicated and batch["cu_seqlens"][-1] == 20
        with jax.default_device(jax.devices()[1]), jax.enable_x64():
            y = next(iter(Loader(data, 4, output="jax")))["y"]
        assert y.devices() == {jax.devices()[1]} and y.dtype == np.int64

        for column in (np.array([1, 2**31]), np.array([0, 2**32], "u8"), np.array([1, 1e300])):
            with pytest.raises(stoker.DataError, match="column 'big' holds .*jax_enable_x64"):
                list(Loader({"big": column}, 2, output="jax"))
        (batch,) = Loader({"y": np.array([-100, 2**31 - 1]), "x": np.array([0.1, np.inf])}, 2, output="jax")
        assert batch["y"].tolist() == [-100, 2**31 - 1] and batch["x"].dtype == np.float32
        jax.config.update("jax_enable_x64", True)
        assert next(iter(Loader({"big": np.array([2**40])}, 1, output="jax")))["big"].tolist() == [2**40]
        for device in ("cpu:4", "tpu", "pinned", 1):
            with pytest.raises(ValueError, match="device"):
                Loader(data, 2, output="jax", device=device)
    """
    run_python(code, env=ON_FOUR)
