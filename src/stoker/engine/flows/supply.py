"""Reading and transforming the parts of a flow ahead of need, a chunk at a time, on one runner."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from stoker.engine.builder import BadRow, Result
from stoker.engine.epoch_jobs import EpochJobs
from stoker.engine.flows.parts import EMPTY, AllParts, ChunkPlan, OrderedPart
from stoker.engine.flows.state import PartState, Stretch
from stoker.engine.jobs import BatchJob, Workshop
from stoker.engine.planner import Epoch
from stoker.engine.stream_reader import Pulled, Share, StreamMark, StreamReader
from stoker.engine.window import Window
from stoker.order.keys import key
from stoker.order.schedule import Schedule
from stoker.order.state import Position
from stoker.runner.job import Job
from stoker.runner.pace import Pace, Prefetch
from stoker.runner.runner import Runner
from stoker.support.meter import Meter
from stoker.views.flows import Chunk
from stoker.views.request import Stopped
from stoker.views.view import View


class Supplied(NamedTuple):
    """A chunk, where it lies, and what the part has left after it."""

    chunk: Chunk
    stretch: Stretch
    rest: PartState
    bad_rows: Sequence[BadRow]


class Setting(NamedTuple):
    """What the parts are read with. `persistent` keeps the windows that serve every pass."""

    workshop: Workshop
    schedule: Schedule
    threads: int
    persistent: dict[View, Window]
    # Says when the chunks are no longer wanted. The workshop's own context outlasts that, as those windows do.
    stopped: Callable[[], bool]


class _Feed(ABC):
    """The chunks of one part, in order. `offset` makes its rows those of `AllParts`."""

    def __init__(self, part: OrderedPart, state: PartState, setting: Setting, offset: int) -> None:
        self.part, self._rest, self._schedule, self._offset = part, state, setting.schedule, offset
        self._depth = 2 + round(2 * setting.threads * part.weight) if setting.threads else 1
        self.ready: deque[Result] = deque()
        # The first is counted by the thread that asks for jobs, and the second by the one that takes chunks.
        self.issued = self.taken = 0

    @abstractmethod
    def allow(self, last_pass: int) -> None:
        """Let it work ahead up to the end of a pass. It is called before each chunk is taken."""

    @abstractmethod
    def next_job(self) -> Job | None: ...

    def spare_job(self) -> Job | None:
        """Return work that is not needed yet, for a thread that would be idle."""
        return None

    @abstractmethod
    def advance(self) -> tuple[Stretch, PartState]:
        """Return where the next chunk lies, and what is left after it."""

    def stop(self) -> None:  # noqa: B027
        """Tell its running jobs to end."""

    def _with_next(self, state: PartState) -> PartState:
        """Return a state whose queue is not empty."""
        if state.queue:
            return state
        lane = state.lane(state.next_pass, self._schedule.rank, self._schedule.world_size)
        return state._replace(queue=(lane,), next_pass=state.next_pass + 1)


class _DatasetFeed(_Feed):
    """Each pass is planned, and its windows loaded, as a loader's epoch is."""

    def __init__(self, part: OrderedPart, state: PartState, setting: Setting, offset: int) -> None:
        super().__init__(part, state, setting, offset)
        workshop, _, threads, persistent, _ = setting
        self._first, self._root = state, workshop.builder.root
        self._begun = [list(stretches) for _, stretches in groupby(state.queue, _pass_of)]
        workshop = workshop._replace(pace=Pace(Prefetch(self._depth), threads, 0), finish_in="worker")
        # Its epochs count the plans: those for the queue, and then one for each pass.
        self._jobs = EpochJobs(workshop, self._plan, Position(), persistent, reads_ahead=threads > 0)
        self._jobs.horizon = -1

    def _plan(self, at: Position) -> Epoch:
        if (fresh := at.epoch - len(self._begun)) < 0:
            stretches = self._begun[at.epoch]
        else:
            stretches = [
                self._first.lane(self._first.next_pass + fresh, self._schedule.rank, self._schedule.world_size)
            ]
        arranged = self.part.arranged(stretches[0])
        plan = ChunkPlan(arranged, stretches, self.part.chunk_rows, self._offset)
        return Epoch(self._root.in_epoch(arranged.view.drawing) if self.part.base.varies else self._root, plan)

    def allow(self, last_pass: int) -> None:
        begun = sum(stretches[0].pass_number <= last_pass for stretches in self._begun)
        self._jobs.horizon = max(self._jobs.horizon, begun + max(last_pass + 1 - self._first.next_pass, 0) - 1)

    def next_job(self) -> Job | None:
        return self._jobs.needed_job(self.issued - self.taken)

    def spare_job(self) -> Job | None:
        return self._jobs.spare_job()

    def advance(self) -> tuple[Stretch, PartState]:
        state = self._with_next(self._rest)
        first, *queue = state.queue
        if first.used is None and (edge := first.start + self.part.chunk_rows) < first.stop:
            first, queue = first._replace(stop=edge), [first._replace(start=edge), *queue]
        self._rest = state._replace(queue=tuple(queue))
        return first, self._rest

    def stop(self) -> None:
        self._jobs.stop()


def _pass_of(stretch: Stretch) -> tuple[object, ...]:
    return stretch.pass_number, stretch.lanes, stretch.ordering


class _StreamJob(Job):
    def __init__(self, workshop: Workshop, pass_number: int, pulled: Pulled | None, offset: int) -> None:
        super().__init__(1)
        self._workshop, self._pass, self._pulled, self._offset = workshop, pass_number, pulled, offset
        self.results: list[Result] = [(EMPTY, 0, ())]

    def work(self) -> None:
        (builder, executor, context, *_), pulled = self._workshop, self._pulled
        if pulled is not None and len(pulled.numbers):
            context = replace(context, epoch=self._pass, meter=self.meter, given=pulled.given)
            self.results = list(executor.run(builder, pulled.numbers + self._offset, [0, len(pulled.numbers)], context))


class _StreamFeed(_Feed):
    """The thread that takes the chunks also pulls their rows, so the stream stays in one thread."""

    def __init__(self, part: OrderedPart, state: PartState, setting: Setting, offset: int) -> None:
        super().__init__(part, state, setting, offset)
        self._workshop = setting.workshop._replace(context=replace(setting.workshop.context, stopped=setting.stopped))
        self._reader: StreamReader | None = None
        self._mark = StreamMark()
        self._jobs: deque[Job] = deque()
        self._coming: deque[tuple[Stretch, PartState]] = deque()

    def allow(self, last_pass: int) -> None:
        while len(self._coming) < self._depth and self._rest.oldest_pass <= last_pass:
            self._pull()

    def _pull(self) -> None:
        state = self._with_next(self._rest)
        first, *queue = state.queue
        assert self.part.stream is not None and first.mark is not None
        if self._reader is None:
            self._reader, self._mark = (
                StreamReader(self.part.stream, self._share(first.pass_number), first.mark),
                first.mark,
            )
        # The chunks between those of the queue have been delivered.
        while (pulled := self._reader.pull()) is not None and self._mark.rows < first.start:
            self._mark = pulled.mark
        self._jobs.append(_StreamJob(self._workshop, first.pass_number, pulled, self._offset))
        if pulled is None or pulled.mark.ended:
            self._reader = None
        else:
            self._mark = pulled.mark
            if first.stop == first.start:
                queue.insert(0, Stretch(first.pass_number, pulled.mark.rows, pulled.mark.rows, mark=pulled.mark))
            if not queue or queue[0].pass_number != first.pass_number:
                self._reader = None
        self._rest = state._replace(queue=tuple(queue))
        self._coming.append((first._replace(stop=first.start if pulled is None else pulled.mark.rows), self._rest))

    def _share(self, pass_number: int) -> Share:
        part, (rank, world_size) = self.part, (self._schedule.rank, self._schedule.world_size)
        shuffle = key(part.seed, pass_number) if part.shuffles else None
        if part.stream is not None and part.stream.sharded:
            return Share(pass_number, rank, world_size, Schedule(part.chunk_rows, False, 0, 1, 1), shuffle)
        return Share(pass_number, 0, 1, Schedule(part.chunk_rows, False, rank, world_size, 1), shuffle)

    def next_job(self) -> Job | None:
        return self._jobs.popleft() if self._jobs else None

    def advance(self) -> tuple[Stretch, PartState]:
        return self._coming.popleft()


class Supply:
    """Gives each part's chunks on demand. Its runner works ahead on the parts that have the least in hand."""

    def __init__(
        self, parts: Sequence[OrderedPart], states: Sequence[PartState], setting: Setting, runner: Runner
    ) -> None:
        root, self._runner, self._stopped = setting.workshop.builder.root, runner, setting.stopped
        assert isinstance(root, AllParts)
        self._feeds = [
            (_DatasetFeed if part.stream is None else _StreamFeed)(part, state, setting, at * root.stride)
            for at, (part, state) in enumerate(zip(parts, states, strict=True))
        ]
        self._wanted, self._owners = self._feeds[0], deque[_Feed]()

    def next_job(self, ahead: int) -> Job | None:
        by_need = sorted(self._feeds, key=lambda feed: (feed.issued - feed.taken, -feed.part.weight))
        for feed in by_need if self._runner.threads else [self._wanted]:
            if (job := feed.next_job()) is not None:
                if job.batches:
                    feed.issued += job.batches
                    self._owners.append(feed)
                return job
        # Until every part has given a chunk, the first batch waits for all that is done.
        spare = (feed.spare_job() for feed in by_need) if all(feed.taken for feed in by_need) else ()
        return next(filter(None, spare), None)

    def take(self, number: int, last_pass: int, meter: Meter) -> Supplied:
        """Wait for a part's next chunk, which is of `last_pass` at the latest. The work's cost is added to `meter`."""
        feed = self._wanted = self._feeds[number]
        for one in self._feeds if self._runner.threads else [feed]:
            one.allow(last_pass)
        while not feed.ready:
            if self._stopped():
                raise Stopped
            job = self._runner.take()
            meter.add(job.meter)
            if job.error is not None:
                error, job.error = job.error, None
                raise error
            assert isinstance(job, BatchJob | _StreamJob)
            self._owners.popleft().ready.extend(job.results)
            if isinstance(job, BatchJob):
                meter.add(job.inherited)
        chunk, _, bad_rows = feed.ready.popleft()
        feed.taken += 1
        self._runner.nudge()
        return Supplied(chunk or EMPTY, *feed.advance(), bad_rows)

    def stop(self) -> None:
        for feed in self._feeds:
            feed.stop()
