"""Loading a stream: its jobs, its state, and epochs whose end is known only when it comes."""

import json
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from stoker import arguments, messages
from stoker.engine.builder import Result
from stoker.engine.jobs import Workshop, handed_out
from stoker.engine.options import Options
from stoker.engine.pipeline import NOTHING, OpenEndedPipeline
from stoker.engine.planner import Planner
from stoker.engine.stream_reader import Share, StreamMark, StreamReader
from stoker.errors import StateError
from stoker.order.keys import key
from stoker.order.schedule import Schedule
from stoker.order.state import Position, State
from stoker.runner.job import Job
from stoker.views.request import Context
from stoker.views.stream import Stream, stream_in

# The keys of a state that differ between the ranks of a stream that splits itself.
_OWN = ("epoch", "position", "loop")


class _Place(NamedTuple):
    """Within an epoch: where each reader is, and whose turn is next. It takes the place of a position's cuts."""

    turn: int
    marks: tuple[StreamMark, ...]


def _stream_of(options: Options) -> Stream:
    stream = stream_in(options.builder.root)
    assert stream is not None
    return stream


def _strands(options: Options) -> int:
    """Return the number of strands on each rank."""
    return options.processes if options.processes and _stream_of(options).splits_among_workers else 1


def _place_of(position: Position, options: Options) -> _Place:
    return position.strands or _Place(0, (StreamMark(),) * _strands(options))


class StreamPlanner(Planner):
    def length(self, schedule: Schedule, epoch: int) -> int:
        raise TypeError(f"{_stream_of(self._options)} is a stream, so the number of its batches is not known")

    def count(self, schedule: Schedule, start: Position) -> int:
        """There may always be more."""
        return start.row + schedule.batch_size * schedule.world_size

    def _identify(self) -> dict[str, Any]:
        buffer = self._options.shuffle and _stream_of(self._options).buffer
        return super()._identify() | {"rows": "uncounted", "shuffle": "buffer" if buffer else "none", "buffer": buffer}

    @property
    def own_keys(self) -> tuple[str, ...]:
        return ("position",) if _stream_of(self._options).sharded else ()

    def joined(self, saved: Sequence[Any], schedule: Schedule) -> Mapping[str, Any]:
        if self.own_keys and len(saved) == schedule.world_size:
            saved = saved[schedule.rank : schedule.rank + 1]
        return super().joined(saved[:1] if self.own_keys else saved, schedule)

    def _share(self, schedule: Schedule) -> list[int] | None:
        return [schedule.rank, schedule.world_size] if _stream_of(self._options).sharded else None

    def encode(self, state: State, schedule: Schedule) -> dict[str, Any]:
        """Return the state as JSON.

        torch.distributed.checkpoint loads only the keys that a new loader's state has, with one rank's values.

        So the keys never change, and all that differs between ranks lies under this rank's name.
        """
        saved, place = super().encode(state, schedule), _place_of(state.position, self._options)
        share = self._share(schedule)
        strands: dict[str, Any] = {"rank": share, "turn": place.turn, "marks": list(map(_saved_mark, place.marks))}
        if share is not None:
            strands = {"rank {} of {}".format(*share): strands | {name: saved[name] for name in _OWN}}
        return saved | {"strands": strands}

    def decode(self, saved: Mapping[str, Any], schedule: Schedule) -> State:
        strands: Any = saved.get("strands") if isinstance(saved, Mapping) else None
        if (
            isinstance(strands, Mapping)
            and len(strands) == 1
            and isinstance(own := next(iter(strands.values())), Mapping)
        ):
            saved, strands = {**saved, **{name: own.get(name) for name in _OWN}}, own
        state = super().decode(saved, schedule)
        if not state.position.row:
            return state
        try:
            marks = tuple(_loaded_mark(*mark) for mark in strands["marks"])
            place, share = _Place(_whole(strands["turn"]) % len(marks), marks), strands["rank"]
            if all(mark.ended for mark in marks) or any(mark.anchor > mark.rows for mark in marks):
                raise ValueError
        except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
            raise StateError("the state is damaged; pass what Loader.state_dict() returned, unchanged") from error
        if (share, len(marks)) != (now := (self._share(schedule), _strands(self._options))):
            raise StateError(
                f"this stream splits itself, and the state is from {_readers(share, len(marks))} where this loader is "
                f"{_readers(*now)}. Give each rank its own state and the same workers, or go on from the next epoch "
                f"with set_epoch({state.position.epoch + 1})"
            )
        return replace(state, position=replace(state.position, strands=place))


def _saved_mark(mark: StreamMark) -> Sequence[Any]:
    """Return a mark as a state holds it.

    A checkpoint makes keys of a dict in a list, so the stream's own state is JSON text, or else lies in a tuple.
    """
    with suppress(TypeError, ValueError):
        if json.loads(text := json.dumps(mark.state)) == mark.state:
            return [mark.rows, mark.anchor, None if mark.state is None else text, mark.ended, "json"]
    return tuple(mark)


def _loaded_mark(rows: Any, anchor: Any, state: Any, ended: Any, form: Any = None) -> StreamMark:
    return StreamMark(_whole(rows), _whole(anchor), json.loads(state) if form and state else state, bool(ended))


def _whole(value: Any) -> int:
    return arguments.integer("each number of a state", value, 0)


def _readers(share: Any, count: int) -> str:
    return messages.counted(count, "reader") + (f" on rank {share[0]} of {share[1]}" if share else "")


class _Pull(Job):
    """Makes the next batch of one reader, if it has one. `fetch` returns that batch's rows and the mark after it."""

    def __init__(self, reader: int, fetch: Callable[[Context, list[Result]], Any], jobs: "StreamJobs") -> None:
        super().__init__(1)
        self.reader, self._fetch, self._jobs = reader, fetch, jobs
        self.results: list[Result] = []
        self.outcome: tuple[int, StreamMark] | None = None

    def work(self) -> None:
        jobs = self._jobs
        self.outcome = self._fetch(replace(jobs.context, meter=self.meter), self.results)
        if self.outcome is None or self.outcome[1].ended:
            jobs.ended.add(self.reader)
        if self.results:
            jobs.pace.record(1, self.results[0][1], 1)


class StreamJobs:
    """Asks the readers for a batch in turn, to the end of one epoch."""

    def __init__(self, workshop: Workshop, options: Options, schedule: Schedule, start: Position) -> None:
        self.horizon, self.pace, self._workshop = start.epoch, workshop.pace, workshop
        self._stopped = threading.Event()
        self.context = replace(workshop.context, epoch=start.epoch, stopped=self._stopped.is_set)
        self._turn, marks = _place_of(start, options)
        self.ended = {number for number, mark in enumerate(marks) if mark.ended}
        self._stream, self._count = _stream_of(options), len(marks)
        first, total = 0, len(marks)
        if self._stream.sharded:
            first, total = schedule.rank * total, schedule.world_size * total
            schedule = replace(schedule, rank=0, world_size=1)
        shuffle = None if options.shuffle is None else key(options.seed, start.epoch)
        self._starts = {
            number: (Share(start.epoch, first + number, total, schedule, shuffle), mark)
            for number, mark in enumerate(marks)
        }
        in_workers = options.processes and self._stream.splits_among_workers
        self._here = None if in_workers else StreamReader(self._stream, *self._starts[0])
        self._free = threading.Event()  # it is set once the latest job has pulled its rows
        self._free.set()

    def stop(self) -> None:
        self._stopped.set()

    def next_job(self, ahead: int) -> Job | None:
        turns = ((self._turn + step) % self._count for step in range(self._count))
        number = next((number for number in turns if number not in self.ended), None)
        if number is None or ahead >= self.pace.most_ahead:
            return None
        self._turn = number + 1
        if self._here is None:
            processes: Any = self._workshop.executor
            return _Pull(number, partial(self._collect, processes.pull(number, self._starts.pop(number, None))), self)
        before, self._free = self._free, threading.Event()
        return _Pull(number, partial(self._fetch, self._here, before, self._free), self)

    def _collect(self, wait: Callable[[Context], Any], context: Context, results: list[Result]) -> Any:
        outcome = wait(context)
        results += outcome.delivered(self._workshop.builder.delivery, context.meter)
        return outcome.value

    def _fetch(
        self,
        reader: StreamReader,
        before: threading.Event,
        after: threading.Event,
        context: Context,
        results: list[Result],
    ) -> tuple[int, StreamMark] | None:
        """Pull this job's rows. Jobs pull their rows in turn, and then make their batches at once."""
        try:
            context.meter.enter("queue", self._stream)
            before.wait()
            context.check()
            context.meter.enter("read", self._stream)
            pulled = reader.pull()
        finally:
            after.set()
        if pulled is None:
            return None
        context.given = pulled.given
        results += self._workshop.executor.run(
            self._workshop.builder, pulled.numbers, [0, len(pulled.numbers)], context
        )
        return len(pulled.numbers), pulled.mark


class StreamPipeline(OpenEndedPipeline):
    def _new_jobs(self, workshop: Workshop, schedule: Schedule) -> StreamJobs:
        self._place = _place_of(self._cursor.position, self._options)
        return StreamJobs(workshop, self._options, schedule, self._cursor.position)

    def _receive(self, job: Job) -> None:
        if not isinstance(job, _Pull) or job.error is not None:
            return
        marks, (rows, mark) = list(self._place.marks), job.outcome or (0, None)
        marks[job.reader] = mark or marks[job.reader]._replace(ended=True)
        self._place = _Place((job.reader + 1) % len(marks), tuple(marks))
        position = None if all(mark.ended for mark in marks) else sum(mark.rows for mark in marks)
        if position is None and not job.results:
            job.results.append((NOTHING, 0, ()))
        self._results, self._marks, job.results = handed_out(deque(job.results)), iter([(rows, position)]), []

    def _pass_nothing(self) -> None:
        cursor = self._cursor
        if not cursor.row and self._end is None:
            self.stop()
            raise ValueError(f"epochs=None would wait for ever: {_stream_of(self._options)} makes no batch")
        cursor.start_epoch(cursor.epoch + 1)
        self.moved()

    def next(self) -> Any:
        cursor = self._cursor
        self._pass_an_end()
        batch = super().next()
        if cursor.row:
            cursor.strands = self._place
        else:
            self.stop()
        return batch
