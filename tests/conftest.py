import gc
import os
import re
import threading

import pytest
from hypothesis import HealthCheck, settings

# Seeded, so that a failure is the same on every machine. STOKER_EXAMPLES=2000 searches further.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("STOKER_EXAMPLES", "100")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

for name in [name for name in os.environ if re.match("RANK$|(LOCAL_)?WORLD_SIZE$|SLURM_|OMPI_|PMI_|MV2_|MPI_", name)]:
    os.environ.pop(name, None)
# Two test processes share the cores, and torch's threads spin while they wait for each other.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    os.environ["STOKER_CACHE"] = str(tmp_path_factory.mktemp("stoker-cache"))


@pytest.fixture
def our_threads():
    """A function that lists the threads that Stoker has started during the test and that still run."""
    gc.collect()
    before = set(threading.enumerate())
    return lambda: [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("stoker")]


def pytest_make_parametrize_id(val, argname):
    """Compressed bytes hold the time at which they were made, and each worker must collect the same names."""
    return argname if isinstance(val, bytes) else None
