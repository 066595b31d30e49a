"""What each release stored is still used, and gives the values that it gave."""

import json
import subprocess
import sys
import zipfile
from importlib.util import find_spec

import pytest

from tests.compatibility import fixtures
from tests.compatibility.archives import FROZEN, HERE
from tests.compatibility.fixtures import CASES
from tests.support import ROOT

pytestmark = pytest.mark.skipif(not HERE.exists(), reason="needs /proc/self/cwd")

ARCHIVES = sorted(FROZEN.glob("*/*.zip"))


@pytest.mark.parametrize(
    "archive",
    [path for path in ARCHIVES if not CASES[path.stem].slow],
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_a_fixture_gives_its_values(archive):
    if missing := [name for name in CASES[archive.stem].needs if not find_spec(name)]:
        pytest.skip(f"needs {missing}")
    fixtures.check(archive)


@pytest.mark.slow
def test_the_trainers_resume_from_their_fixtures():
    archives = [path for path in ARCHIVES if CASES[path.stem].slow]
    command = [sys.executable, "-m", "tests.compatibility.fixtures", "check", *archives]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert archives and done.returncode == 0, done.stderr


def test_every_case_has_a_fixture():
    assert {path.stem for path in ARCHIVES} == set(CASES), "run python -m tests.compatibility.fixtures write"


def test_a_fixture_is_not_replaced(tmp_path):
    fixtures.write("state-full", archive := tmp_path / "state-full.zip")
    fixtures.check(archive)
    with pytest.raises(FileExistsError, match="is frozen"):
        fixtures.write("state-full", archive)


def moved_on(content):
    return json.dumps([state | {"position": state["position"] + 1} for state in json.loads(content)])


@pytest.mark.parametrize(
    ("name", "member", "change", "complaint"),
    [
        ("state-full", "before-leg-1.json", moved_on, "values differ"),
        ("cache-of-npy", "/0.npy", lambda content: content[:-1] + b"\1", "values differ"),
        ("cache-of-npy", "/0.npy", lambda content: content[:-4], "made again"),
    ],
)
def test_the_check_notices_other_values_and_an_entry_that_is_not_used(name, member, change, complaint, tmp_path):
    original = next(path for path in ARCHIVES if path.stem == name)
    with zipfile.ZipFile(original) as old, zipfile.ZipFile(tmp_path / original.name, "w") as new:
        for path in old.namelist():
            new.writestr(path, change(old.read(path)) if member in path else old.read(path))
    with pytest.raises(AssertionError, match=complaint):
        fixtures.check(tmp_path / original.name)
