import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.timeout(500)
@pytest.mark.parametrize("checks", ["ray_checks.py", "ray_node_checks.py"])
def test_on_a_real_cluster(tmp_path, checks):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        f"--basetemp={tmp_path}",
        f"tests/ranks/{checks}",
    ]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
