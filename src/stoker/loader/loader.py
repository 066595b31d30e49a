"""`Loader`: how a dataset is delivered."""

import logging
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, Self

from stoker import arguments, messages
from stoker.collate.collator import LoaderCollator
from stoker.collate.grouping import ByLength, Packed
from stoker.columns.arrays import Indices
from stoker.dataset.dataset import Dataset, view_of
from stoker.delivery.choice import delivery_for
from stoker.engine.assembly import pipeline_for
from stoker.engine.builder import BatchBuilder
from stoker.engine.mix_states import Takeover
from stoker.engine.options import OnCluster, Options, Processes, checked_shuffle, checked_timeout, checked_workers
from stoker.engine.pipeline import EpochEnded, Pipeline
from stoker.engine.stats import Stats
from stoker.loader.loops import Loop, Running, Tuples
from stoker.loader.migration import in_version, tree_to_shuffle
from stoker.loader.ranks import Gather, agreed_ranks, checked_group, gatherer, given_ranks, require_agreement
from stoker.loader.roll_call import RollCall
from stoker.loader.seeking import StepRows, after_steps
from stoker.order.cursor import Cursor
from stoker.order.schedule import Schedule
from stoker.order.shuffle import Shuffle
from stoker.order.state import VERSION, Position, State
from stoker.runner.pace import Prefetch
from stoker.runner.runner import FORKED
from stoker.support.forks import abandon, after_fork
from stoker.support.launchers import Place, doubt_about_tasks, find_place, framework_place, torch_distributed
from stoker.views.layout import poor_mixing
from stoker.views.stream import Stream

log = logging.getLogger("stoker")

_SHARED = (
    *("rows", "files", "data", "seed", "shuffle", "memory", "blocks", "batching", "lengths", "buffer", "parts", "mix"),
    *("lanes", "epoch", "position", "cuts", "loop"),
)


class Loader:
    """Batches of a dataset, in an order that depends only on the data, the seed and the epoch.

        loader = stoker.Loader(stoker.open("train/*.parquet"), batch_size=256, shuffle=True)
        for epoch in range(3):
            for batch in loader:
                x, y = batch["x"], batch["y"]
        state = loader.state_dict()  # load_state_dict(state) goes on from the next batch

    Batches are NumPy arrays, or tensors with `output="torch"` or `"jax"`, on `device` if one is given. Under a launcher
    such as torchrun, each rank gets its own share of the rows.

    Each `for` runs `epochs` epochs, or for ever with None, and the next `for` runs the ones after.
    `batch_size` is the rows of each rank, or a `ByLength` or a `Packed`. `workers` is 0 to work inline, a number of
    threads, which declares the user's code thread-safe, or `Processes(n)`; None is always safe. `prefetch` is a size
    or a count of batches.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | ByLength | Packed,
        *,
        shuffle: bool | Shuffle = False,
        seed: int = 0,
        drop_last: bool = False,
        epochs: int | None = 1,
        collate_fn: Callable[[Any], Any] | None = None,
        output: str = "numpy",
        device: Any = None,
        workers: int | Processes | OnCluster | None = None,
        prefetch: int | str = "256MiB",
        rank: int | None = None,
        world_size: int | None = None,
        timeout: float | None = None,
        skip_errors: int = 0,
        group: Any = None,
    ) -> None:
        self._group, self._made_in = checked_group(group), os.getpid()
        self._dataset = dataset if isinstance(dataset, Dataset) else Dataset(dataset)
        root, shuffling, delivery = view_of(self._dataset), checked_shuffle(shuffle), delivery_for(output, device)
        self._shuffle, root = shuffling, tree_to_shuffle(root, shuffling)
        self._options = Options(
            BatchBuilder(root, LoaderCollator(root, batch_size, collate_fn, fixed=delivery.is_global), delivery),
            Prefetch.of(prefetch),
            shuffling,
            arguments.integer("seed", seed),
            bool(drop_last),
            checked_workers(workers),
            agreed_ranks(given_ranks(rank, world_size, self._group), delivery.place),
            checked_timeout(timeout),
            arguments.integer("skip_errors", skip_errors, 0),
            output,
            device,
        )
        self._options.require_equal_shapes()
        if self._options.ranks is not None:
            self._require_stated_stream(self._options.ranks[1])
        self._cursor = Cursor(None if epochs is None else arguments.integer("epochs", epochs, 1))
        self._lanes = self._options.shuffle and self._options.shuffle.lanes
        self._open()

    def _open(self) -> None:
        options = self._options
        self._ranks = options.ranks  # or fixed by the first loop that finds a framework
        self._launched: Place | None = None  # what the launcher said as the latest loop began
        self._running: Running | None = None
        self._roll_call = RollCall(self._group, options.timeout)
        self._warned = self._ran_at_fork = False
        self._step_rows: StepRows | None = None
        self._pipeline = pipeline_for(options, self._cursor)
        self._pipeline.before_waiting = self._roll_call.check_if_due
        self._finalizer = weakref.finalize(self, _close, self._pipeline, self._roll_call)
        after_fork(self, Loader._note_fork)

    def _note_fork(self) -> None:
        self._ran_at_fork |= self._running is not None
        self._end_loop()

    def _end_loop(self) -> None:
        if self._running is not None:
            self._running.is_current, self._running = False, None

    @property
    def dataset(self) -> Dataset:
        return self._dataset

    @property
    def batch_size(self) -> int | ByLength | Packed:
        return self._options.collator.batch_size

    @property
    def rank(self) -> int:
        return self._schedule().rank

    @property
    def world_size(self) -> int:
        return self._schedule().world_size

    @property
    def epoch(self) -> int:
        """The epoch that the state is in. After the last batch of epoch e it is e + 1."""
        return self._cursor.epoch

    def __len__(self) -> int:
        """Return the number of batches that each rank gets in a whole epoch."""
        return self._pipeline.planner.length(self._schedule(), self.epoch)

    def __iter__(self) -> Iterator[Any]:
        return Loop(self)

    def peek(self) -> Any:
        """Return the batch that comes next, and move nothing: the running loop or the next `for` still gives it."""
        if self._running is not None and not self._running.is_over:
            with suppress(EpochEnded):
                return self._pipeline.peek()
        self._require_usable()
        cursor = self._cursor
        before = copy(cursor)
        try:
            cursor.settle_look()
            # A state that was saved at an epoch's end may first owe one empty loop.
            for _ in range(2):
                with suppress(EpochEnded):
                    if not self._start(before.position).is_over:
                        return self._pipeline.peek()
            raise ValueError(f"there is no batch to peek at: {self._dataset!r} makes none of {self.batch_size}")
        finally:
            moved = cursor.position != before.position
            cursor.go_back_to(before)
            self._pipeline.leave(keep=not moved)

    def rows_at(self, step: int) -> Indices:
        """Return the numbers of this rank's rows in a step of the current epoch, without reading them or moving.

        `dataset[rows]` gives those rows and `dataset.locate(row)` says where one is stored. The rows of a mix or a
        resample change with the epoch, so their numbers start at 2**62 and name the rows that it draws from.
        """
        self._require_length("rows_at", "which rows a step has")
        step, cursor = arguments.integer("step", step, 0), self._cursor
        start = Position(cursor.epoch, cursor.resumed, cursor.cuts if cursor.resumed else ())
        asked = self._pipeline.planner, self._schedule(), start
        if self._step_rows is None or self._step_rows.asked != asked:
            self._step_rows = StepRows(*asked, view_of(self._dataset), self._shuffle is not None)
        return self._step_rows.at(step)

    def skip(self, n: int) -> None:
        """Move past the next `n` batches without reading them, into later epochs if need be. Each rank calls it."""
        self._require_length("skip", "where a batch ends")
        self._require_usable()
        if not arguments.integer("n", n, 0):
            return
        cursor = copy(self._cursor)
        end = cursor.begin_skip() if self._running is None else self._running.end
        cursor.skip_to(after_steps(self._pipeline.planner, self._schedule(), cursor.position, int(n)), end)
        self._cursor.go_back_to(cursor)
        self._pipeline.moved()

    def _require_length(self, method: str, unknown: str) -> None:
        if not view_of(self._dataset).numbering.has_length:
            raise TypeError(
                f"{method} needs a dataset with a length: in a stream, or after filter or flat_map, only reading can "
                f"tell {unknown}; cache the dataset, or iterate the loader"
            )

    def tuples(self, *columns: str) -> Iterator[tuple[Any, ...]]:
        """Return the same loop, with each batch as a tuple of these columns, or of all."""
        names = arguments.column_names("tuples", columns)
        self._options.collator.check_columns(self._options.builder.root, names)
        return Tuples(self.__iter__, self.__len__, names)

    def together(self, agree: Callable[[bool], bool] | None = None) -> Iterator[Any]:
        """Return the same loop, ended on every rank as soon as one has no batch: for a stream that splits itself.

        Before each step, `agree` is told whether this rank has a batch, and says whether all have. By default it
        asks through `torch.distributed` or JAX.
        """
        if agree is None and self.world_size > 1:
            agree = partial(_all_say, gatherer(self._group, self._options.timeout))
        agree = agree or bool
        for batch in Loop(self, agreed=True):
            if not agree(True):
                return
            yield batch
        agree(False)

    def check_ranks(self, timeout: float = 300) -> None:
        """Raise `StateError` on every rank if they differ in data, seed, batching or position. All must call it."""
        if self.world_size > 1:
            options, state = self._options, self.state_dict()
            own = self._pipeline.planner.own_keys
            facts = {name: state.get(name) for name in _SHARED if name not in own}
            facts |= {"batch_size": self.batch_size, "drop_last": options.drop_last, "epochs": self._cursor.epochs}
            require_agreement(self.rank, facts, self.world_size, gatherer(self._group, checked_timeout(timeout)))

    def set_epoch(self, epoch: int) -> None:
        """Make the next `for` run this epoch. A loaded state that is in it keeps its position."""
        before, epoch = self._cursor.position, arguments.integer("epoch", epoch, 0)
        looked = self._cursor.settle_look()
        self._cursor.set_epoch(epoch)
        if looked or self._cursor.position != before:
            self._jumped()

    def state_dict(self) -> dict[str, Any]:
        """Return the place just after the last batch that was delivered, as JSON.

        It is the same on every rank, unless the rows are made on the fly.
        """
        schedule = self._schedule()
        lanes = schedule.lanes if self._options.order.mode == "blocks" else None
        return self._pipeline.planner.encode(self._cursor.state(lanes), schedule)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on from a state, or from the list of all ranks' states, on any number of ranks.

        Raise `StateError` if it is from another order. A mix with named parts may have changed, and then the state's
        epoch starts again, with each part going on where it was.
        """
        planner = self._pipeline.planner
        saved: Any = planner.joined(state, self._schedule()) if isinstance(state, list | tuple) else state
        if (takeover := planner.takeover(saved)) is not None:
            loaded = self._take_over(saved, takeover)
        else:
            self._migrate_for(saved)
            loaded = self._pipeline.planner.decode(saved, self._schedule())
        self._cursor.load(loaded)
        self._lanes = loaded.lanes or self._lanes
        self._jumped()

    def _take_over(self, state: Mapping[str, Any], takeover: Takeover) -> State:
        """Follow the mix that a state leads to, and return the place in it. A state that is refused changes nothing."""
        options, planner = takeover.options, self._pipeline.planner
        planner = planner if options is self._options else planner.over(options)
        loaded = takeover.start or planner.decode(state, self._schedule())
        if options is not self._options:
            self._reopen(options)
            self._pipeline.planner = planner
        if takeover.news:
            log.warning("%s; each part goes on where it was, and the epoch counts from here", takeover.news)
        return loaded

    def _reopen(self, options: Options) -> None:
        self.close()
        self._options = options
        self._open()

    def _migrate_for(self, state: Any) -> None:
        """Follow the orders of a state's version. Without a shuffle there is only one."""
        version = state.get("version") if isinstance(state, Mapping) else None
        if self._shuffle is not None and version in (1, VERSION) and version != self._options.state_version:
            self._reopen(in_version(self._options, view_of(self._dataset), self._shuffle, version))

    def pause(self) -> None:
        """Stop background work. Finished batches can still be taken."""
        self._pipeline.pause()

    def resume(self) -> None:
        self._pipeline.resume()

    def stats(self) -> Stats:
        return self._pipeline.stats()

    def close(self) -> None:
        """End the threads and free the buffers.

        It can be called again. Batches stay valid, and the state can be read.
        """
        self._end_loop()
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Loader({self._dataset!r}, batch_size={self.batch_size}, epoch={self.epoch})"

    def _copy(self, **changes: Any) -> Self:
        """Return an independent loader at the same place, with these fields of its `Options` changed.

        If `epochs` is among the changes, the copy starts where this loader's next `for` would.
        """
        self._require_usable()
        cursor = copy(self._cursor)
        if "epochs" in changes:
            cursor.settle_look()
            cursor.begin_loop()
            start, cursor = State(cursor.position, None, None), Cursor(changes.pop("epochs"))
            cursor.load(start)
        other, options = object.__new__(type(self)), replace(self._options, **changes)
        other.__setstate__(self.__getstate__() | {"_options": options, "_cursor": cursor, "_group": self._group})
        return other

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("_dataset", "_options", "_shuffle", "_lanes", "_made_in")} | {
            "_cursor": copy(self._cursor),
            "_group": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def _schedule(self) -> Schedule:
        options = self._options
        rank, world_size = self._ranks or framework_place() or self._launched or find_place()
        return Schedule(options.collator.positions, options.drop_last, rank, world_size, self._lanes or world_size)

    def _refuse_in_torch_worker(self) -> None:
        module = sys.modules.get("torch.utils.data")
        info = module and self._made_in != os.getpid() and module.get_worker_info()
        if info and info.num_workers > 1:
            raise RuntimeError(
                f"each of a DataLoader's {info.num_workers} workers has a copy of this loader, and would give all of "
                "its batches; iterate the loader itself, which has its own workers and shards itself"
            )

    def _jumped(self) -> None:
        self._end_loop()
        self._pipeline.moved()

    def _require_stated_stream(self, world_size: int) -> None:
        for view in self._options.builder.root.walk():
            if isinstance(view, Stream):
                view.require_stated(world_size)

    def _require_usable(self) -> None:
        if not self._finalizer.alive:
            raise RuntimeError("the loader is closed; make a new one, and give it this one's state_dict() to go on")
        self._refuse_in_torch_worker()
        if self._ran_at_fork:
            raise RuntimeError(FORKED)
        if self._pipeline.forked:
            abandon(self._pipeline)
            self._open()

    def _begin(self, replaced: Running | None = None, agreed: bool = False) -> Running:
        """Start a loop. `replaced` is the one that the same iterator had, which only an endless one may outlive.

        With `agreed`, the ranks agree on where it ends.
        """
        self._require_usable()
        if replaced is not None and (replaced.end is not None or self._running is not None):
            raise RuntimeError(
                "this loop was replaced by a newer one, by set_epoch or by load_state_dict; "
                "start a new `for`, and give each of two loops at once its own loader"
            )
        self._ranks = self._ranks or framework_place()
        if self._ranks is None and (doubt := doubt_about_tasks()):
            raise ValueError(doubt)
        if not agreed and self._cursor.epochs is not None:
            self._pipeline.planner.require_equal_steps(self._schedule())
        before = self._cursor.position
        if not self._cursor.settle_look() and self._cursor.epochs is not None:
            self._roll_call.check()  # in case the loop before was left early
        self._end_loop()
        running = self._running = self._start(before)
        schedule = self._schedule()
        if self._ranks is not None:
            self._lanes = schedule.lanes
        if schedule.world_size > 1 and self._has_rank_from_torch():
            self._roll_call.post((self._pipeline.planner.identity, self.batch_size))
        return running

    def _leave(self, running: Running, finished: bool) -> None:
        if not running.is_current:
            return
        self._end_loop()
        if finished:
            self._cursor.end_loop()
        self._pipeline.leave(keep=running.end is None or not self._cursor.row)
        if finished:
            self._roll_call.check()
        elif self._cursor.is_look:
            self._roll_call.withdraw()

    def _has_rank_from_torch(self) -> bool:
        return bool(torch_distributed()) and (self._group is not None or self._options.ranks is None)

    def _start(self, before: Position) -> Running:
        """Move the cursor to where a new loop starts, and set the pipeline going from there instead of `before`."""
        self._launched = None if self._ranks else find_place()
        cursor, schedule, planner = self._cursor, self._schedule(), self._pipeline.planner
        self._require_stated_stream(schedule.world_size)
        self._options.builder.delivery.settle()
        if not self._warned and (warning := poor_mixing(self._options.order, schedule.lanes)):
            messages.warn(warning)
        self._warned = True
        end = cursor.begin_loop()
        if cursor.row and not planner.steps(schedule, cursor.position) and cursor.epoch != end:
            cursor.start_epoch(cursor.epoch + 1)
        if not planner.steps(schedule, cursor.position):
            if end is None:
                raise ValueError(
                    f"epochs=None would wait for ever: {len(self._dataset)} rows make no batch of {self.batch_size} on "
                    f"{messages.counted(schedule.world_size, 'rank')}; use a smaller batch_size or drop_last=False"
                )
            cursor.start_epoch(max(end, cursor.epoch))
        if cursor.position != before:
            self._pipeline.moved()
        self._pipeline.begin(schedule, end)
        return Running(self._pipeline, cursor, end)


def _close(pipeline: Pipeline, roll_call: RollCall) -> None:
    pipeline.close()
    if not pipeline.forked:
        roll_call.withdraw()


def _all_say(gather: Gather, mine: bool) -> bool:
    return all(said for (said,) in gather([int(mine)]))
