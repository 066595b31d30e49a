"""Batches from a plugin: a reader in each of the loader's processes, or a data loader that has workers of its own."""

import multiprocessing
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from stoker import Loader, Processes, from_iterable
from stoker.errors import StokerError
from stoker.messages import name_of
from stoker.storage.remote.urls import is_url
from stoker.tools.bench.feeds import Fetched
from stoker.tools.bench.order import Share
from stoker.tools.bench.plugins import names
from stoker.tools.bench.plugins.stage import IndexMap, Stage
from stoker.tools.bench.usage import Counter, Usage
from stoker.views.plugins.classes import ReaderFactory, overrides, reads_many
from stoker.views.plugins.managed import ManagedReader
from stoker.views.plugins.reader import FormatReader

# DLIO counts epochs from 1. In these two, each worker only starts, or only ends.
_BEGIN, _END = 0, 1 << 31
# In these, only the first worker reads, for as many steps as the number is above this one.
_ALONE = 1 << 32
_DRY = object()
# A process may have hundreds of threads, so they are not looked at after every quick batch.
_HELPER_SECONDS = 0.1


class PluginError(StokerError, RuntimeError):
    """A plugin's own code has raised."""


@contextmanager
def blamed(doing: str) -> Iterator[None]:
    try:
        yield
    except StokerError:
        raise
    except Exception as error:
        import traceback

        trace = "".join(traceback.format_exception(error)).rstrip()
        raise PluginError(f"{doing} failed:\n{trace}") from error


class _Ticket(NamedTuple):
    epoch: int
    worker: int
    step: int
    last: bool


class _Tickets:
    """One worker's steps. A stream looks ahead, so the reading is left to the `collate_fn`, in the same process."""

    def __init__(self, share: Share, worker: int, workers: int) -> None:
        self._share, self._worker, self._workers, self._epoch = share, worker, workers, _BEGIN

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[_Ticket]:
        share, worker = self._share, self._worker
        steps = range(worker, share.steps, self._workers)
        steps = share.steps_of(worker, self._workers) if share.settings.sampler == "iterative" else steps
        if self._epoch > _ALONE:
            alone = () if worker else steps[: self._epoch - _ALONE]
            return (_Ticket(share.settings.epochs + 1, worker, step, False) for step in alone)
        steps = range(1) if self._epoch in (_BEGIN, _END) else steps
        return (_Ticket(self._epoch, worker, step, step == steps[-1]) for step in steps)


class _Worker:
    """As in DLIO, a reader lasts the run if it reads by index, and an epoch if it iterates."""

    def __init__(self, stage: Stage, share: Share) -> None:
        self._stage, self._share, self._counter = stage, share, Counter()
        self._reader: Any = None
        self._managed: ManagedReader | None = None
        self._batches: Iterator[Any] | None = None
        self._epoch, self._returned = _BEGIN, 0
        self._helpers, self._looked = Usage(), 0.0
        self._remote, self._random = (
            is_url(share.settings.root),
            np.random.default_rng([share.settings.seed, share.rank]),
        )

    def tickets(self, worker: int, workers: int) -> _Tickets:
        return _Tickets(self._share, worker, workers)

    def __call__(self, tickets: list[_Ticket]) -> Fetched | None:
        ticket, settings = tickets[0], self._stage.settings
        with blamed(f"the reader {settings.reader_classname}"):
            if ticket.epoch == _END:
                self._end()
                return None
            if ticket.epoch == _BEGIN:
                self._stage.enter(self._share, 1)
                if settings.sampler == "index":
                    self._begin(ticket._replace(epoch=1))
                self._helped()
                return None
            if ticket.epoch != self._epoch:
                self._helped()
            before, began, self._returned = self._counter.read(), time.perf_counter(), 0
            if ticket.epoch != self._epoch:
                self._begin(ticket)
            size = self._share.split.batch_size
            # A reader of DLIO's sleeps by itself, for a draw of its own that is much the same.
            preprocess = settings.preprocess_time.draw(self._random, size)
            if self._managed and preprocess:
                time.sleep(preprocess)
            dry = self._read(ticket) is _DRY
            seconds, used = time.perf_counter() - began, self._counter.read().since(before)
            if ticket.last or time.perf_counter() > self._looked + _HELPER_SECONDS:
                used = used.plus(self._helped())
            stages = {"read": max(seconds - preprocess, 0)} | (
                {"preprocess": min(preprocess, seconds)} if preprocess else {}
            )
            # Linux does not count what a socket receives.
            fetched = Fetched(
                None, self._returned if self._remote else max(used.called, used.fetched), stages, size, used
            )
            if ticket.last and settings.sampler == "iterative":
                self._end()
        return None if dry else fetched

    def _helped(self) -> Usage:
        """Return what the reader's other threads and its child processes have used since the last call."""
        before, self._helpers, self._looked = self._helpers, self._counter.helpers(), time.perf_counter()
        return self._helpers.since(before)

    def _begin(self, ticket: _Ticket) -> None:
        stage, share, settings = self._stage, self._share, self._stage.settings
        duties, kind, self._epoch = stage.enter(share, ticket.epoch), stage.args.reader_class, ticket.epoch
        if self._reader is None:
            number = ticket.worker if settings.read_threads else -1
            if issubclass(kind, FormatReader):
                reader = self._reader = ReaderFactory(kind, {})(number, ticket.epoch)
                reader.dataset_type, reader.batch_size = share.split.name, share.split.batch_size
                reader.global_index_map, reader.file_map = IndexMap(share), duties
                self._managed = ManagedReader(reader)
            else:
                self._reader = kind(stage.member("DatasetType", share.split.name), number, ticket.epoch)
        if self._managed and settings.read_type == "on_demand":
            self._managed.set_epoch(ticket.epoch)

    def _read(self, ticket: _Ticket) -> Any:
        reader, share, settings = self._reader, self._share, self._stage.settings
        iterates = settings.sampler == "iterative"
        if self._managed and not overrides(type(reader), "next" if iterates else "read_index"):
            for path, items in share.by_file(share.at_step(ticket.epoch, ticket.step)):
                self._managed.open(path, share.count(path))
                if reads_many(type(reader)):
                    self._note(reader.get_samples(path, items.tolist()))
                else:
                    for item in items.tolist():
                        self._note(reader.get_sample(path, item))
                self._managed.count_read(len(items) * (settings.read_type == "on_demand"))
            return None
        if not iterates:
            return [
                reader.read_index(one, ticket.step + 1) for one in share.at_step(ticket.epoch, ticket.step).tolist()
            ]
        self._batches = self._batches or iter(reader.next())
        batch = next(self._batches, _DRY)
        if ticket.last:
            next(self._batches, None)  # it closes its last file on the way out
        return batch

    def _note(self, value: Any) -> None:
        """Count the bytes that a reader has returned from an object store."""
        if not self._remote:
            return
        if isinstance(value, Mapping | list | tuple):
            for part in value.values() if isinstance(value, Mapping) else value:
                self._note(part)
        else:
            self._returned += len(value) if isinstance(value, bytes | bytearray | str) else getattr(value, "nbytes", 0)

    def _end(self) -> None:
        reader, managed = self._reader, self._managed
        self._reader = self._managed = self._batches = None
        if managed:
            managed.end()
        elif reader is not None:
            reader.finalize()


class ReaderFeed:
    def __init__(self, stage: Stage, share: Share, timeout: float) -> None:
        worker, count = _Worker(stage, share), stage.settings.read_threads
        self._loader = Loader(
            from_iterable(worker.tickets, sharded=True),
            1,
            collate_fn=worker,
            workers=Processes(count) if count else 0,
            prefetch=stage.settings.prefetch,
            world_size=1,
            timeout=timeout if count else None,
        )
        self.close = self._loader.close

    def start(self) -> None:
        list(self.batches(_BEGIN))

    def batches(self, epoch: int) -> Generator[Fetched, None, None]:
        self._loader.set_epoch(epoch)
        yield from (one for one in self._loader if one is not None)

    def alone(self, epoch: int, count: int) -> list[Fetched]:
        return list(self.batches(_ALONE + count))

    def finish(self) -> None:
        list(self.batches(_END))


class LoaderFeed:
    def __init__(self, stage: Stage, share: Share, timeout: float) -> None:
        self._stage, self._share = stage, share
        self._name = f"the data loader {stage.settings.data_loader_classname}"

    def start(self) -> None:
        stage = self._stage
        stage.enter(self._share, 1)
        kind, self._counter = names.loader_class(str(stage.settings.data_loader_classname)), Counter(descendants=True)
        multiprocessing.set_start_method("fork", force=True)
        with blamed(self._name):
            self._loader = kind(stage.args.format, stage.member("DatasetType", self._share.split.name), 1)
            self._loader.read()

    def batches(self, epoch: int) -> Generator[Fetched, None, None]:
        """Its workers cannot be timed, so each counts as busy all the time.

        They read ahead, so what they used is taken only with the first batch and with the last.
        """
        self._stage.enter(self._share, epoch)
        before, last, workers = self._counter.read(), self._share.steps - 1, self._stage.settings.read_threads
        with blamed(self._name):
            began = time.perf_counter()
            if (batches := self._loader.next()) is None:
                raise TypeError(f"{name_of(self._loader)}.next must yield batches")
            for step, _ in zip(range(last + 1), batches, strict=False):
                ready, used = time.perf_counter(), Usage()
                if step in (0, last):
                    used, before = (now := self._counter.read()).since(before), now
                yield Fetched(
                    None, max(used.called, used.fetched), {"read": (ready - began) * max(workers, 1)}, 0, used
                )
                began = ready if workers else time.perf_counter()
            del batches
            self._loader.finalize()

    def alone(self, epoch: int, count: int) -> list[Fetched]:
        return []

    def finish(self) -> None:
        pass

    def close(self) -> None:
        vars(self).pop("_loader", None)
