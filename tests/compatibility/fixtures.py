"""Writes and checks fixtures. A release's fixture is never replaced.

python -m tests.compatibility.fixtures write [NAME...]    by default, the cases that no release has frozen yet
python -m tests.compatibility.fixtures check ARCHIVE...
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import stoker
from tests.compatibility import checkpoints, flows, folders, states
from tests.compatibility.archives import FROZEN, backdate, files, load, pack, save, unpack, working_in

_STATES = states.CASES | flows.CASES | checkpoints.CASES
CASES = {f"state-{name}": case for name, case in _STATES.items()} | folders.CASES


def write(name, archive):
    if archive.exists():
        raise FileExistsError(f"{archive} is frozen; give a changed case a new name, or wait for the next version")
    with tempfile.TemporaryDirectory() as folder, working_in(folder):
        CASES[name].prepare()
        backdate()
        save("expected.json", CASES[name].write())
        for path in files():
            for local in (folder, Path(stoker.__file__).parent, FROZEN.parent):
                assert os.fsencode(local) not in path.read_bytes(), f"{path} names {local}"
        pack(archive)


def check(archive):
    def stamps():
        return {str(path): path.stat().st_mtime_ns for path in files() if "home" not in path.parts}

    case = CASES[archive.stem]
    with tempfile.TemporaryDirectory() as folder, working_in(folder):
        unpack(archive)
        before = stamps()
        assert json.loads(json.dumps(case.read())) == load("expected.json"), "the values differ"
        assert not case.in_place or stamps() == before, "what was stored was not used, and has been made again"


def main(verb, *names):
    os.environ |= {"KERAS_BACKEND": "torch", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    if verb == "check":
        for name in names:
            check(Path(name).absolute())
    elif verb == "write":
        for name in names or [name for name in CASES if not any(FROZEN.glob(f"*/{name}.zip"))]:
            write(name, archive := FROZEN / stoker.__version__ / f"{name}.zip")
            print(f"wrote {archive}")
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:] or ["help"])
