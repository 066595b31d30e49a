"""Worker processes that start, and are seeded, as PyTorch's are."""

import os
import random
import socket
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterDataPipe, _utils
from torch.utils.data.graph_settings import apply_random_seed

from stoker.compat.torch._collate import share_stacks
from stoker.compat.torch._fetch import Fetcher, FetchOptions
from stoker.messages import name_of
from stoker.runner.processes.pool import ProcessPool
from stoker.runner.processes.serving import Server
from stoker.runner.processes.shipping import fault_among
from stoker.runner.processes.values import Values

FETCH, RESTART = "fetch", "restart"


class Setup(NamedTuple):
    fetching: FetchOptions
    workers: int
    base_seed: int
    shared_seed: int | None  # of a DataPipe
    init_fn: Callable[[int], None] | None


class _Child:
    def __init__(self, context: Any, setup: Setup, number: int, link: socket.socket) -> None:
        self._process = context.Process(target=_serve, args=(setup, number, link, os.getpid()), daemon=True)
        try:
            self._process.start()
        except Exception as error:
            parts = (setup.fetching.dataset, setup.fetching.collate_fn, setup.init_fn)
            if where := fault_among({name_of(part): part for part in parts}, ForkingPickler.dumps):
                error.add_note(f"{where} cannot be sent to a worker; make it on first use, or at a module's top level")
            raise
        self.pid, self.kill = self._process.pid, self._process.kill

    def ended(self, seconds: float) -> int | None:
        self._process.join(seconds)
        status: int | None = self._process.exitcode
        return status


def start_pool(context: Any, setup: Setup) -> ProcessPool:
    return ProcessPool(setup.workers, lambda number, link: _Child(context, setup, number, link), Values())


def _serve(setup: Setup, number: int, link: socket.socket, parent: int) -> None:
    _utils.signal_handling._set_worker_signal_handlers()
    server = Server(link, parent)
    server.serve(lambda: _Handler(setup, number, server))


class _Handler:
    def __init__(self, setup: Setup, number: int, server: Server) -> None:
        self._fetching, self._allocate, seed = setup.fetching, server.channel.allocate, setup.base_seed + number
        torch.set_num_threads(1)
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(_utils.worker._generate_state(setup.base_seed, number))
        share_stacks(self._allocate)
        self._seed_pipe(setup.shared_seed)
        dataset = setup.fetching.dataset
        _utils.worker._worker_info = _utils.worker.WorkerInfo(
            id=number, num_workers=setup.workers, seed=seed, dataset=dataset
        )
        if setup.init_fn is not None:
            setup.init_fn(number)
        self._failure: Exception | None = None
        self._fetch: Fetcher | None = Fetcher(self._fetching, self._allocate)

    def _seed_pipe(self, seed: int | None) -> None:
        if isinstance(self._fetching.dataset, IterDataPipe):
            apply_random_seed(self._fetching.dataset, torch.Generator().manual_seed(seed))

    def __call__(self, job: tuple[str, Any]) -> tuple[Any, int, float, float] | None:
        """Return a batch with its rows and its seconds, or None if this worker's stream has ended."""
        kind, value = job
        if kind == RESTART:
            # Nobody waits for this job, so its failure belongs to the next.
            try:
                self._seed_pipe(value)
                self._fetch, self._failure = Fetcher(self._fetching, self._allocate), None
            except Exception as error:
                self._fetch, self._failure = None, error
        elif self._failure is not None:
            failure, self._failure = self._failure, None
            raise failure
        elif (fetch := self._fetch) is not None:
            try:
                return fetch(*value), fetch.rows, fetch.read, fetch.collated
            except StopIteration:
                if not isinstance(self._fetching.dataset, torch.utils.data.IterableDataset):
                    raise
                self._fetch = None
        return None
