"""Each framework's checks, in one launch."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.trainers.support import OFFLINE, checks_in, launch, plain_loop, shuffled

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

LAUNCHES = {
    "lightning": ("on_lightning", 2, "torch"),
    "accelerate": ("on_accelerate", 2, "torch"),
    "transformers": ("on_transformers", 2, "torch"),
    "keras_torch": ("on_keras", 2, "torch"),
    "keras_jax": ("on_keras", 1, "jax"),
    "page": ("on_page", 1, "torch"),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_the_checks_pass_on_every_rank(name, tmp_path):
    module, ranks, backend = LAUNCHES[name]
    results = launch(module, tmp_path, ranks, KERAS_BACKEND=backend)
    assert list(results) == checks_in(module) != []
    for check, failure in results.items():
        assert not failure, f"{check}:\n{failure}"


def test_lightnings_own_launcher_gives_each_rank_its_share(tmp_path):
    variables = os.environ | OFFLINE | {"PYTHONPATH": str(ROOT), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    command = [sys.executable, "-m", "tests.trainers.self_launched"]
    subprocess.run(command, cwd=tmp_path, env=variables, check=True, timeout=300)
    for rank in range(2):
        seen = json.loads((tmp_path / f"seen-{rank}.json").read_text())
        assert seen == plain_loop(shuffled(rank=rank, world_size=2), 2)
