"""One `for` over a `DataLoader`. PyTorch's base class makes the random draws, so they are the same as its own."""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import chain, cycle, islice
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import IterableDataset, IterDataPipe, MapDataPipe, _utils, dataloader

from stoker.columns.batch import size_of
from stoker.compat.torch import _progress
from stoker.compat.torch._fetch import Fetcher, FetchOptions
from stoker.compat.torch._progress import Draws, Epoch, Progress, RngState
from stoker.compat.torch._workers import FETCH, RESTART, Setup, start_pool
from stoker.errors import StateError, WorkerError
from stoker.messages import name_of
from stoker.runner.job import Job, JobQueue
from stoker.runner.processes.pool import Worker
from stoker.runner.runner import FORKED, Runner

# The size of a batch is measured now and then, as that can cost more than making it.
_SIZED_EVERY = 16
# Before PyTorch 2.6, memory is pinned for CUDA.
_current_device, _set_device = (
    (torch.accelerator.current_device_index, torch.accelerator.set_device_index)
    if hasattr(torch, "accelerator")
    else (torch.cuda.current_device, torch.cuda.set_device)
)


class _Iterator(dataloader._BaseDataLoaderIter):  # type: ignore[misc]
    """Keeps the loader's place and statistics. A subclass fetches the batch for each index of the sampler."""

    closed = False
    _callers = 0

    def __init__(self, loader: Any, progress: Progress) -> None:
        self._progress, self._streams = progress, isinstance(loader.dataset, IterableDataset)
        # A persistent iterator belongs to its loader, and must not keep it alive.
        self._loader = weakref.proxy(loader) if loader.persistent_workers else loader
        self._row_bytes, self._clock = 0.0, perf_counter()
        resumed = None if progress.loaded is None else _progress.decode(progress.loaded)
        if resumed is not None and self._has_finished(resumed):
            resumed = None
        # An unbroken run would not draw a seed for workers now.
        seeded = progress.base_seed is not None and (
            resumed is not None or (progress.loaded and loader.persistent_workers)
        )
        before = RngState.now(loader)
        super().__init__(loader)
        if seeded:
            before.restore(loader)
            self._base_seed: Any = self._base_seed if progress.seeded_apart else progress.base_seed
        progress.base_seed = self._base_seed
        self._fetching = FetchOptions(self._dataset, self._auto_collation, self._collate_fn, self._drop_last)
        with nullcontext() if resumed is None else _progress.shared_rng_state_kept(loader):
            self._start(before, resumed)

    def _start(self, before: RngState, resumed: Epoch | None) -> None:
        raise NotImplementedError

    def _has_finished(self, epoch: Epoch) -> bool:
        """Return whether the state is from just after an epoch's last batch. If so, run the sampler to its end."""
        loader = self._loader
        if self._streams or not hasattr(loader.sampler, "__len__") or not hasattr(loader._index_sampler, "__len__"):
            return False
        if epoch.done < len(loader._index_sampler):
            return False
        epochs = _progress.sampler_epochs(loader)
        with _progress.shared_rng_state_kept(loader):
            deque(self._replayed(epoch), 0)
        _progress.set_sampler_epochs(loader, epochs)
        return True

    def _replayed(self, epoch: Epoch) -> Iterator[tuple[int, Any]]:
        """Run the sampler up to the saved place now, and return the numbered indices that it has left."""
        loader, (latest, expected) = self._loader, epoch.latest
        assert epoch.before_next is not None
        _progress.set_sampler_epochs(loader, epoch.sampler_epochs)
        epoch.before_iter.restore(loader)
        numbered = enumerate(loader._index_sampler)
        after_iter = RngState.now(loader)
        epoch.before_next.restore(loader)
        if self._streams:
            return numbered
        missed, found = [], latest < 0
        for number, index in islice(numbered, max([epoch.done - 1, *epoch.beyond]) + 1):
            if number == latest:
                found, epoch.latest = _progress.checksum(index) == expected, (number, index)
            if number >= epoch.done and number not in epoch.beyond:
                missed.append((number, index))
        if found and latest >= 0 and self._progress.foreign and self._became_the_other(epoch, after_iter):
            raise StateError(
                f"the state is another rank's, and with it {name_of(loader.sampler)} gives that rank's rows; give "
                "each rank its own state, or use a DistributedSampler"
            )
        # Another rank's checksum is of that rank's rows.
        if not found and not self._progress.foreign:
            raise StateError(
                f"{name_of(loader.sampler)} does not give the rows that it gave before the state was saved; build it "
                "as it was, and give it a torch.Generator as `generator`, or state_dict and load_state_dict"
            )
        return chain(missed, numbered)

    def _became_the_other(self, epoch: Epoch, after_iter: RngState) -> bool:
        """Return whether the sampler gave another rank's rows only because it had that rank's state or seed."""
        loader, before_next = self._loader, epoch.before_next
        assert before_next is not None and self._progress.loaded is not None
        if before_next.samplers and _progress.share_of(loader) and self._progress.loaded["rank"] is not None:
            return True
        drew = not (after_iter.shares_with(epoch.before_iter) and RngState.now(loader).shares_with(before_next))
        return drew and self._progress.seeded_apart

    def _begin(self, before: RngState, resumed: Epoch | None) -> None:
        """Start an epoch whose sampler has just been asked for its iterator."""
        self._epoch = resumed or Epoch(before)
        self._progress.epoch, self._clock = self._epoch, perf_counter()
        self._numbered = enumerate(self._sampler_iter) if resumed is None else self._replayed(resumed)
        self._num_yielded = self._epoch.done

    def _skip_replayed(self) -> None:
        """Read a stream up to the saved place, which is the only way to resume one."""
        for _ in range(self._epoch.done if self._streams else 0):
            try:
                self._fetched()
            except StopIteration:
                raise StateError("the stream now ends before the place that was saved; give it the same rows") from None

    def _next_numbered(self) -> tuple[int, Any]:
        epoch = self._epoch
        if epoch.before_next is None:
            epoch.before_next, epoch.sampler_epochs = RngState.now(self._loader), _progress.sampler_epochs(self._loader)
        if epoch.draws is None:
            epoch.draws = self._progress.next_draws(self._loader)
        return next(self._numbered)

    def _fetched(self) -> tuple[int, Any, Any, int, float, float]:
        """Return the next batch's number and index, the batch, its rows, and its seconds of reading and collating."""
        raise NotImplementedError

    def _next_data(self) -> Any:
        progress, epoch, began = self._progress, self._epoch, perf_counter()
        try:
            number, index, batch, rows, read, collated = self._fetched()
        except StopIteration:
            if progress.epoch is epoch:
                progress.epoch = progress.loaded = None
            raise
        epoch.deliver(epoch.done if self._streams else number, index)
        if progress.epoch is epoch:
            progress.loaded, progress.drawn = None, epoch.draws
        if not progress.batches % _SIZED_EVERY or not self._row_bytes:
            self._row_bytes = size_of(batch) / (rows or 1)
        now = perf_counter()
        progress.batches += 1
        progress.rows += rows
        progress.bytes += round(rows * self._row_bytes)
        progress.read += read
        progress.collated += collated
        progress.waited += now - began
        progress.elapsed += now - self._clock
        self._clock = now
        return batch

    def __next__(self) -> Any:
        # No other thread can run between these two lines, and Ctrl-C cannot come before the `try`.
        others, self._callers = self._callers, self._callers + 1
        try:
            if others:
                raise RuntimeError("two threads are taking batches from one iterator at once; take turns, with a lock")
            # The base class's marks for the profiler cost more than a small batch does.
            if self._IterableDataset_len_called is not None or torch.autograd._profiler_enabled():
                return super().__next__()
            self._num_yielded += 1
            return self._next_data()
        finally:
            self._callers -= 1


class InProcess(_Iterator):
    """Fetches each batch in the caller's thread when it is asked for, so it has nothing to wait for."""

    def _start(self, before: RngState, resumed: Epoch | None) -> None:
        if self._timeout:
            raise AssertionError("timeout needs num_workers above 0; give it workers, or leave timeout at 0")
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            torch.utils.data.graph_settings.apply_sharding(self._dataset, self._world_size, self._rank)
        if resumed is not None:
            resumed.before_iter.restore(self._loader)
        self._fetch = Fetcher(self._fetching)
        self._begin(before, resumed)
        self._skip_replayed()

    def _fetched(self) -> tuple[int, Any, Any, int, float, float]:
        (number, index), fetch = self._next_numbered(), self._fetch
        try:
            batch = fetch(index, self._epoch.draws)
        except Exception:
            # The loop may go on without it.
            self._epoch.beyond.update(() if self._streams else [number])
            raise
        if self._pin_memory:
            batch = _utils.pin_memory.pin_memory(batch)
        return number, index, batch, fetch.rows, fetch.read, fetch.collated


class _Fetch(Job):
    """Waits for a job that its worker already has. A failure is kept as a result, since the loop may go on."""

    def __init__(
        self, worker: Worker, numbered: tuple[int, Any], draws: Draws | None, pin_device: int | None, subject: str
    ) -> None:
        super().__init__(1)
        self.worker, (self.number, self.index), self._pin_device = worker, numbered, pin_device
        self._ticket = worker.give((FETCH, (self.index, draws and tuple(draws))))
        self.outcome: Any = None
        self.meter.enter("read", f"{subject} in process {worker.process.pid}")

    def work(self) -> None:
        try:
            self.outcome = self.worker.result(self._ticket)
            if self._pin_device is not None and self.outcome is not None:
                _set_device(self._pin_device)
                self.outcome = _utils.pin_memory.pin_memory(self.outcome[0]), *self.outcome[1:]
        except Exception as error:
            self.outcome = error


class InWorkers(_Iterator):
    """Gives the sampler's indices to worker processes in PyTorch's turns. A runner waits for their batches."""

    def _start(self, before: RngState, resumed: Epoch | None) -> None:
        loader, init_fn = self._loader, self._loader.worker_init_fn
        if loader.prefetch_factor <= 0:
            raise AssertionError("prefetch_factor must be greater than 0")
        if isinstance(self._dataset, IterDataPipe | MapDataPipe):
            init_fn = partial(dataloader._sharding_worker_init_fn, init_fn, self._world_size, self._rank)
        self._in_order, self._most_pending = (
            getattr(loader, "in_order", True),
            loader.prefetch_factor * self._num_workers,
        )
        self._pin_device = _current_device() if self._pin_memory else None
        setup = Setup(self._fetching, self._num_workers, self._base_seed, self._shared_seed, init_fn)
        pool = start_pool(loader.multiprocessing_context or torch.multiprocessing, setup)
        self._workers, self._queue = list(pool.workers), JobQueue()
        threads = self._num_workers if self._in_order else self._most_pending
        self._runner = Runner(threads, timeout=self._timeout or None, in_order=self._in_order)
        self.close = weakref.finalize(self, pool.close, self._runner.close)
        self._runner.start(self._queue)
        try:
            self._reset(loader, True, resumed)
        except BaseException:
            self.close()
            raise

    @property
    def closed(self) -> bool:  # type: ignore[override]
        """Whether the next `for` needs new workers. Those that a forked child inherits are its parent's."""
        return not self.close.alive or self._runner.forked

    def _reset(self, loader: Any, first_iter: bool = False, resumed: Epoch | None = None) -> None:
        if not first_iter and self._progress.loaded is not None:
            # No batch has come since the state was loaded, so the loop that is under way is the right one.
            return
        for _ in range(0 if first_iter else sum(self._pending.values())):
            self._take()
        before = RngState.now(loader)
        super()._reset(loader, first_iter)
        for worker in () if first_iter else self._workers:
            worker.give((RESTART, self._shared_seed))
        self._begin(before, resumed)
        self._pending: dict[Worker, int] = dict.fromkeys(self._workers, 0)
        self._active = set(self._workers)
        self._turns = islice(cycle(self._workers), 0 if self._streams else self._epoch.done % self._num_workers, None)
        # After loading a checkpoint, Lightning makes the iterator first, and then tells the sampler its epoch.
        self._starts_late = resumed is None and self._progress.loaded is not None
        if not self._starts_late:
            self._fill()
        self._skip_replayed()

    def _fill(self) -> None:
        if self._runner.forked:
            raise RuntimeError(FORKED)
        self._starts_late = False
        for _ in range(self._most_pending):
            self._submit()

    def _submit(self) -> None:
        try:
            numbered = self._next_numbered()
        except StopIteration:
            return
        fair = self._most_pending // max(len(self._active), 1)
        for worker in islice(self._turns, self._num_workers):
            if worker in self._active and (
                self._in_order or self._pending[worker] < fair or self._pending[worker] == 0
            ):
                break
        else:
            if not self._active:
                return
            worker = min((worker for worker in self._workers if worker in self._active), key=self._pending.__getitem__)
        self._queue.append(_Fetch(worker, numbered, self._epoch.draws, self._pin_device, name_of(self._dataset)))
        self._pending[worker] += 1
        self._runner.nudge()

    def _take(self) -> _Fetch:
        try:
            job = self._runner.take()
        except TimeoutError as error:
            raise RuntimeError(
                f"DataLoader timed out after {self._timeout} seconds: {str(error).partition(': ')[2]}"
            ) from None
        assert isinstance(job, _Fetch)
        self._pending[job.worker] -= 1
        if failure := job.error or (isinstance(job.outcome, WorkerError) and job.outcome):
            self._pending = {}
            self.close()
            raise failure
        return job

    def _fetched(self) -> tuple[int, Any, Any, int, float, float]:
        if self._starts_late:
            self._fill()
        while any(self._pending.values()):
            job = self._take()
            outcome, job.outcome = job.outcome, None
            if outcome is None:
                self._active.discard(job.worker)
            self._submit()
            if isinstance(outcome, Exception):
                self._epoch.beyond.update(() if self._streams else [job.number])
                try:
                    raise outcome
                finally:
                    del outcome  # a cycle through its traceback would keep the workers alive
            if outcome is not None:
                batch, rows, read, collated = outcome
                return job.number, job.index, batch, rows, read, collated
        if not self._persistent_workers:
            self.close()
        raise StopIteration
