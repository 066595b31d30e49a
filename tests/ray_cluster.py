"""A local Ray cluster that listens on loopback alone, and reports and looks up nothing."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parent.parent


@contextmanager
def _confined():
    """Give a folder for Ray's files, under the settings that keep it to this machine."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        # Without this file, Ray asks the clouds' metadata servers where it is, even if it is to report nothing.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            # Despite its name, this keeps Ray on loopback on any system.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONPATH": str(ROOT),
        }
        with mock.patch.dict(os.environ, settings):
            yield home


@contextmanager
def local_ray(cpus):
    with _confined() as home:
        import ray

        ray.init(
            "local",
            num_cpus=cpus,
            num_gpus=0,
            include_dashboard=False,
            object_store_memory=2 << 30,
            log_to_driver=False,
            _node_ip_address="127.0.0.1",
            _temp_dir=home,
        )
        try:
            yield ray
        finally:
            ray.shutdown()


@contextmanager
def two_nodes():
    """Give the cluster, and the node that is not its head."""
    with _confined():
        import ray
        from ray.cluster_utils import Cluster

        cluster, node = Cluster(), {"num_cpus": 1, "node_ip_address": "127.0.0.1"}
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 4}
        try:
            cluster.add_node(**node, include_dashboard=False, _system_config=quick)
            second = cluster.add_node(**node)
            ray.init(cluster.address, log_to_driver=False, _node_ip_address="127.0.0.1")
            yield cluster, second
        finally:
            ray.shutdown()
            cluster.shutdown()
