"""The soak can fail."""

import subprocess
import sys
import textwrap
from collections import Counter

import pytest

import stoker
from tests.soak.data import Recipe
from tests.soak.trainer import Job
from tests.soak.usage import grown, measure

LEAKER = """
    import os, socket, sys, threading
    kept = []
    for line in sys.stdin:
        if line.strip():
            kept.append(b"x" * (8 << 20))
            os.write(os.memfd_create("leak"), bytes(2 << 20))
            os.pipe()
            kept += [socket.socketpair() for _ in range(4)]
            for _ in range(2):
                threading.Thread(target=threading.Event().wait, daemon=True).start()
        print(flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_leaks_are_seen_and_a_steady_process_passes():
    def after(line):
        print(line, file=process.stdin, flush=True)
        process.stdout.readline()
        return measure(process.pid)

    command = [sys.executable, "-c", textwrap.dedent(LEAKER)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert not grown([after("") for _ in range(8)])
        leaked = ["private MiB", "threads", "descriptors", "shared MiB", "sockets"]
        assert grown([after("leak") for _ in range(8)]) == leaked


@pytest.mark.parametrize(
    ("rows", "message"), [([0, 1, 3], r"\[2\] came \[0\]"), ([0, 1, 2, 3, 1], r"\[1\] came \[2\]")]
)
def test_a_row_that_is_lost_or_repeated_is_seen(rows, message):
    job = Job("job", Recipe(stoker.from_arrays({"id": rows}), 2, {}, rows=4), Counter())
    job.open(2)
    with pytest.raises(AssertionError, match=message):
        job.run(2)
    job.end()
