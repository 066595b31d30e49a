import subprocess
import sys

import pytest

from tests.support import ROOT


@pytest.mark.timeout(500)
def test_on_a_real_cluster(tmp_path):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        f"--basetemp={tmp_path}",
        "tests/ranks/ray_checks.py",
    ]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout + done.stderr
