"""On a cluster of two nodes. test_ray.py runs this in a process of its own."""

from itertools import islice

import pytest

import stoker
from stoker import Loader, Shuffle
from stoker.ray import Workers
from tests.doubles import Blocks, plain
from tests.ray_cluster import two_nodes

pytestmark = pytest.mark.filterwarnings("default", "ignore:a shuffle window")


def test_killing_a_node_that_holds_part_of_a_window_changes_no_batch():
    def with_node(batch):
        import ray

        return batch | {"node": [ray.get_runtime_context().get_node_id()] * len(batch["id"])}

    data, shuffle = stoker.Dataset(Blocks([50] * 400)), Shuffle(1_000_000)
    with two_nodes() as (cluster, second):
        # Ray reads the settings that keep it on loopback as it is imported, so that must not come sooner.
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # Every task goes to the second node for as long as it lives, so that is where the first window lies.
        workers, seen = Workers(2, scheduling_strategy=NodeAffinitySchedulingStrategy(second.node_id, soft=True)), []
        with Loader(data.map(with_node), 100, shuffle=shuffle, workers=workers, prefetch=4, timeout=120) as loader:
            batches = iter(loader)
            seen += islice(batches, 10)
            cluster.remove_node(second, allow_graceful=False)
            seen += batches
    nodes = [batch.pop("node")[0] for batch in seen]
    assert plain(seen) == plain(Loader(data, 100, shuffle=shuffle)) and nodes[0] == second.node_id != nodes[-1]
