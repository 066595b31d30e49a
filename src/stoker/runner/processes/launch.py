"""Workers that start as new interpreters. They never run the user's main script, so it needs no guard."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import Any

from stoker.runner.processes.arena import nameless_file
from stoker.runner.processes.pool import ProcessPool
from stoker.runner.processes.serving import Server
from stoker.runner.processes.shipping import pack, unpack
from stoker.runner.processes.values import Values

_BOOT = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[4:];"
    "from stoker.runner.processes.launch import main; main(*map(int, sys.argv[1:4]))"
)
# Each worker is to keep one core busy.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")


class _Interpreter:
    def __init__(self, link: socket.socket, cargo: int) -> None:
        numbers = link.fileno(), cargo, os.getpid()
        self._popen = subprocess.Popen(
            [sys.executable, "-P", "-c", _BOOT, *map(str, (*numbers, *sys.path))],
            stdin=subprocess.DEVNULL,
            pass_fds=numbers[:2],
            env=_ONE_THREAD | dict(os.environ),
        )
        self.pid, self.kill = self._popen.pid, self._popen.kill

    def ended(self, seconds: float) -> int | None:
        try:
            return self._popen.wait(seconds)
        except subprocess.TimeoutExpired:
            return None


def start_pool(
    count: int, prepare: Callable[[Server], Callable[[Any], Any]], suspects: Mapping[str, Any]
) -> ProcessPool:
    """Start the worker processes.

    Each process gets a copy of `prepare`, and calls it for the function that does its jobs.
    """
    cargo = nameless_file()
    try:
        values = Values(pack(prepare, cargo, suspects), by_value=True)
        return ProcessPool(count, lambda number, link: _Interpreter(link, cargo), values)
    finally:
        os.close(cargo)


def main(link: int, cargo: int, parent: int) -> None:
    for descriptor in (link, cargo):
        os.set_inheritable(descriptor, False)
    server = Server(socket.socket(fileno=link), parent)

    def prepare() -> Any:
        made, known = unpack(cargo)
        server.channel.values = Values(known, by_value=True)
        return made(server)

    server.serve(prepare)
