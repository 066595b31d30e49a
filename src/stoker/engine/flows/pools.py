"""Taking rows from the parts in proportion, a bounded pool at a time.

Each row has a turn: how far its part is along its share when the row is half delivered. A pool is the rows with the
earliest turns. It follows from the state at its start alone, so a resume makes the same pool again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

import numpy as np

from stoker.collate.fitting import Fitting
from stoker.columns import batch
from stoker.columns.arrays import Array, Indices, offsets_of
from stoker.columns.schema import Batch, schema_of
from stoker.engine.flows.grouping import Batches, Grouper, Pool
from stoker.engine.flows.parts import OrderedPart
from stoker.engine.flows.state import DONE, FlowState, PartState, Stretch
from stoker.engine.flows.supply import Supplied
from stoker.errors import DataError, StateError
from stoker.order.keys import key, permuted
from stoker.views.flows import Chunk
from stoker.views.request import Request
from stoker.views.view import View

# Rows that count for nothing in a mix still need turns of their own.
_LEAST_AMOUNT = 2.0**-10
# On several ranks, so many rows must have given nothing before that is taken to hold for all.
_CONCLUSIVE_ROWS = 10_000
# A part with fewer rows than this for each rank repeats within a pool, which would else be too small to group well.
_TINY_ROWS = 32


@dataclass
class _Held:
    """A chunk that has rows left."""

    stretch: Stretch
    chunk: Chunk
    lengths: Indices
    amounts: Array
    used: Indices


class _Buffer:
    """The rows that one part has in hand. `rest` is what follows them."""

    def __init__(self, part: OrderedPart, state: PartState, grouper: Grouper, world_size: int) -> None:
        self.part, self.rest, self._grouper = part, state, grouper
        self.due, self.clock = state.due, state.clock
        self.held: list[_Held] = []
        # A pass that was begun before the state was saved may have given all its rows then.
        self._barren_from = state.next_pass
        in_lane = (state.rows or _CONCLUSIVE_ROWS * world_size) / world_size
        self._most_barren = 1 if world_size == 1 else min(int(_CONCLUSIVE_ROWS / in_lane) + 1, 8 * world_size)
        self._is_tiny = in_lane < _TINY_ROWS
        self.measure()

    def add(self, supplied: Supplied) -> None:
        chunk, stretch, self.rest, _ = supplied
        if not (count := len(chunk.origins)):
            return
        if self.part.shuffles and not chunk.is_exact:
            chunk = _permuted(chunk, key(self.part.seed, stretch.pass_number, stretch.start))
        if stretch.used is not None and len(stretch.used) != count:
            raise StateError(
                f"the batch that starts with {self.locate(chunk, 0)} gave {len(stretch.used)} rows when the state was "
                f"saved, and gives {count} now; the functions must give the same rows each time"
            )
        lengths = self._grouper.lengths(chunk.columns, count)
        amounts = np.ones(count) if chunk.amounts is None else chunk.amounts
        used = np.zeros(count, np.int64) if stretch.used is None else stretch.used.copy()
        used[(lengths == 0) & (not self._grouper.keeps_empty)] = DONE
        if amounts[used != DONE].any():
            self._barren_from = max(self._barren_from, stretch.pass_number + 1)
        self.held.append(_Held(stretch, chunk, lengths, np.maximum(amounts, _LEAST_AMOUNT), used))
        self.measure()

    def require_rows(self) -> None:
        """Raise before another pass is begun, if whole ones have given nothing."""
        if self.rest.oldest_pass - self._barren_from >= self._most_barren:
            what = f"part {self.part.name!r} of the mix" if self.part.name else "the dataset"
            raise DataError(
                f"{what} has given this rank nothing to deliver in a whole pass, so the loader would wait for ever; "
                "check that it has rows, and that its filter or flat_map keeps some"
            )

    def measure(self) -> None:
        """Work out the turn of each row that is left, and the cost of the rows up to it."""
        self.held = [held for held in self.held if (held.used != DONE).any()]
        self.edges = offsets_of(np.array([len(held.used) for held in self.held], np.int64))
        self.used, lengths, amounts = (
            np.concatenate([np.zeros(0, np.int64), *(getattr(held, name) for held in self.held)])
            for name in ("used", "lengths", "amounts")
        )
        self.left = np.flatnonzero(self.used != DONE)
        used = self.used[self.left]
        # A document that has been begun has been counted, and goes on first.
        self.steps = np.where(used > 0, 0, amounts[self.left]) / self.part.weight
        self.turns = self.clock + np.cumsum(self.steps) - self.steps / 2
        self.costs = self._grouper.costs(lengths[self.left] - used)
        self._costs_before = np.append(0, np.cumsum(self.costs))
        due = sum(held.stretch.pass_number <= self.due for held in self.held)
        self.due_rows = int(self.left.searchsorted(self.edges[due]))

    def begins_pass(self) -> Array:
        """Mark each row that is left with which another pass begins."""
        passes = np.array([held.stretch.pass_number for held in self.held], np.int64)
        of_rows = np.repeat(passes, np.diff(self.edges))[self.left]
        marks: Array = (np.diff(of_rows, prepend=of_rows[:1]) > 0) & (not self._is_tiny)
        return marks

    @property
    def horizon(self) -> float:
        """The turn of its last row. The rows that it has yet to get all come later."""
        return float(self.turns[-1]) if len(self.turns) else -inf

    def cost_before(self, turn: float) -> float:
        return float(self._costs_before[self.turns.searchsorted(turn)])

    def locate(self, chunk: Chunk, row: int) -> str:
        where = self.part.view.locate(int(chunk.origins[row]))
        return where if chunk.is_exact else f"a row that was made from the batch that starts with {where}"


def _permuted(chunk: Chunk, draw: int) -> Chunk:
    """Part the rows that a `flat_map` has made of one, which lie together."""
    order = permuted(0, len(chunk.origins), len(chunk.origins), draw)
    return chunk._replace(columns={name: batch.take(column, order) for name, column in chunk.columns.items()})


class Progress(NamedTuple):
    """Gives the state after any of a pool's batches. It holds none of the rows."""

    start: FlowState
    # By part, with the chunks in hand at the head of the queue. The rows of those are numbered through all the parts.
    parts: dict[str, tuple[PartState, int]]
    rows: Indices
    used: Indices
    bounds: list[int]

    def after(self, batches: int) -> FlowState:
        chunks = [stretch.used for part, held in self.parts.values() for stretch in part.queue[:held]]
        used = np.concatenate([np.zeros(0, np.int64), *(own for own in chunks if own is not None)])
        # Of a row's several pieces the last counts.
        used[self.rows[: self.bounds[batches]]] = self.used[: self.bounds[batches]]
        parts, at = dict(self.start.parts), 0
        for name, (part, held) in self.parts.items():
            queue = []
            for stretch in part.queue[:held]:
                own = used[at : (at := at + len(np.asarray(stretch.used)))]
                queue += [stretch._replace(used=own if own.any() else None)] if (own != DONE).any() else []
            parts[name] = part._replace(queue=(*queue, *part.queue[held:]))
        return FlowState(self.start.epoch, parts)


class Pooled(View):
    """A pool's rows in memory, for the loader's collator to read."""

    can_probe = False

    def __init__(self, columns: Batch, count: int, stacked: frozenset[str], locate: Callable[[int], str]) -> None:
        super().__init__(count)
        self.columns, self.schema, self._stacked, self._locate = columns, schema_of(columns), stacked, locate

    def _read(self, request: Request) -> Batch:
        request.stacked |= self._stacked
        allocate = request.context.allocate
        return {name: batch.take(column, request.rows, allocate, later=True) for name, column in self.columns.items()}

    def locate(self, row: int) -> str:
        return self._locate(row)


class Planned(NamedTuple):
    """A pool's batches, of which `pieces` name the rows of `view`, and the states during and after them."""

    view: Pooled
    pieces: Array
    bounds: list[int]
    progress: Progress
    end: FlowState


class Pools:
    """Makes one pool after another. If it is `finite`, an epoch's last pool ends with the last row that is due."""

    def __init__(
        self, parts: Sequence[OrderedPart], state: FlowState, grouper: Grouper, fitting: Fitting | None, world_size: int
    ) -> None:
        self.state, self._grouper, self._fitting = state, grouper, fitting
        self._buffers = [_Buffer(part, state.parts[part.name], grouper, world_size) for part in parts]

    def next(self, take: Callable[[int], Supplied], finite: bool, drop_last: bool) -> Planned:
        """`take` gives the next chunk of the part that has a number."""
        buffers = self._buffers
        while not self._is_enough(finite):
            number = min(range(len(buffers)), key=lambda at: buffers[at].horizon)
            if not finite or buffers[number].rest.oldest_pass > buffers[number].due:
                buffers[number].require_rows()
            buffers[number].add(take(number))
        rows, is_last = self._chosen(finite)
        view, in_view = self._joined(rows)
        batches = self._batches(view, in_view, rows, is_last)
        progress = Progress(self.state, self._queues(), rows[batches.rows], batches.used, batches.bounds)
        self._move_past(progress, finite, is_last)
        pieces, bounds = batches.pieces.copy(), batches.bounds
        (pieces["row"] if pieces.dtype.names else pieces)[:] = in_view[batches.rows]
        if is_last and drop_last and len(bounds) > 1 and not self._grouper.is_full(pieces[bounds[-2] :]):
            pieces, bounds = pieces[: bounds[-2]], bounds[:-1]
        return Planned(view, pieces, bounds, progress, self.state)

    def _has_all_due(self) -> bool:
        return all(buffer.rest.oldest_pass > buffer.due for buffer in self._buffers)

    def _is_enough(self, finite: bool) -> bool:
        """Return whether no row that is still to be read could belong to the pool."""
        horizon = min(buffer.horizon for buffer in self._buffers)
        if finite and self._has_all_due():
            last_due = max((one.turns[one.due_rows - 1] for one in self._buffers if one.due_rows), default=-inf)
            if horizon >= last_due:
                return True
        return sum(buffer.cost_before(horizon) for buffer in self._buffers) >= self._grouper.target

    def _chosen(self, finite: bool) -> tuple[Indices, bool]:
        """Return the pool's rows in their turn, numbered through all the chunks in hand, and whether it is the last."""
        buffers = self._buffers
        order = np.argsort(np.concatenate([buffer.turns for buffer in buffers]), kind="stable")
        costs = np.cumsum(np.concatenate([buffer.costs for buffer in buffers])[order])
        count = int(costs.searchsorted(self._grouper.target)) + 1
        # It ends before a part's next pass, whose rows would else be permuted among those that must come first.
        begins = np.flatnonzero(np.concatenate([buffer.begins_pass() for buffer in buffers])[order][:count])
        count = int(begins[(begins > 0) & (costs[begins - 1] >= self._grouper.least)].min(initial=count))
        is_due = np.concatenate([np.arange(len(buffer.left)) < buffer.due_rows for buffer in buffers])
        due = int(np.flatnonzero(is_due[order]).max(initial=-1)) + 1
        is_last = finite and self._has_all_due() and due <= count
        firsts = offsets_of(np.array([len(buffer.used) for buffer in buffers]))
        rows = np.concatenate([buffer.left + first for buffer, first in zip(buffers, firsts, strict=False)])
        return rows[order[: due if is_last else count]], is_last

    def _joined(self, rows: Indices) -> tuple[Pooled, Indices]:
        """Return the stretches of the chunks that hold some rows as one batch, and where those rows are in it."""
        chunks = [(buffer, held.chunk) for buffer in self._buffers for held in buffer.held]
        edges, rising = offsets_of(np.array([len(chunk.origins) for _, chunk in chunks], np.int64)), np.sort(rows)
        bounds = rising.searchsorted(edges)
        touched = np.flatnonzero(np.diff(bounds))
        lows, highs = rising[bounds[touched]], rising[bounds[touched + 1] - 1] + 1
        starts = offsets_of(highs - lows)
        pieces = [
            (np.arange(start, start + high - low), batch.cut(chunks[at][1].columns, low - edges[at], high - edges[at]))
            for at, low, high, start in zip(
                touched.tolist(), lows.tolist(), highs.tolist(), starts.tolist(), strict=False
            )
        ]

        def locate(row: int) -> str:
            piece = int(starts.searchsorted(row, "right")) - 1
            buffer, chunk = chunks[int(touched[piece])]
            return buffer.locate(chunk, int(row - starts[piece] + lows[piece] - edges[touched[piece]]))

        stacked = frozenset[str]().union(*(chunks[at][1].stacked for at in touched))
        view = Pooled(batch.interleave(pieces) if pieces else {}, int(starts[-1]), stacked, locate)
        owners = lows.searchsorted(rows, "right") - 1
        return view, rows - lows[owners] + starts[owners]

    def _batches(self, view: Pooled, in_view: Indices, rows: Indices, is_last: bool) -> Batches:
        if not len(rows):
            return Batches(rows, [0], rows, rows)
        buffers, lengths = self._buffers, self._grouper.lengths(view.columns, view.count)[in_view]
        if self._fitting is not None:
            self._fitting.refuse_long(lengths, lambda at: view.locate(int(in_view[at])))
        used = np.concatenate([buffer.used for buffer in buffers])
        waited = np.concatenate([np.arange(len(one.used)) < np.flatnonzero(one.used).max(initial=0) for one in buffers])
        first = next(buffer for buffer in buffers if buffer.held)
        draw = key(first.part.seed, *first.held[0].stretch[:2], int(first.left[0])) if first.part.shuffles else None
        return self._grouper.batches(Pool(lengths, used[rows], waited[rows], is_last, draw))

    def _queues(self) -> dict[str, tuple[PartState, int]]:
        parts = {}
        for buffer in self._buffers:
            in_hand = (held.stretch._replace(used=held.used) for held in buffer.held)
            state = buffer.rest._replace(queue=(*in_hand, *buffer.rest.queue), due=buffer.due, clock=buffer.clock)
            parts[buffer.part.name] = state, len(buffer.held)
        return parts

    def _move_past(self, progress: Progress, finite: bool, is_last: bool) -> None:
        buffers = self._buffers
        used = np.concatenate([buffer.used for buffer in buffers])
        used[progress.rows] = progress.used
        for buffer, own in zip(buffers, np.split(used, np.cumsum([len(one.used) for one in buffers])), strict=False):
            buffer.clock += float(np.cumsum(np.append(0, buffer.steps[own[buffer.left] != 0]))[-1])
            for held, start in zip(buffer.held, buffer.edges.tolist(), strict=False):
                held.used = own[start : start + len(held.used)]
            buffer.held = [held for held in buffer.held if (held.used != DONE).any()]
        oldest = [one.held[0].stretch.pass_number if one.held else one.rest.oldest_pass for one in buffers]
        passed = max(min(number - buffer.due for number, buffer in zip(oldest, buffers, strict=True)), 0)
        epochs = int(is_last) if finite else passed
        least = min(buffer.clock for buffer in buffers)
        for number, buffer in zip(oldest, buffers, strict=True):
            # The small parts of a mix have gone through more passes than there have been epochs.
            buffer.due = number if epochs and len(buffers) > 1 else buffer.due + epochs
            buffer.clock -= least
            buffer.measure()
        after = Progress(self.state, self._queues(), progress.rows[:0], progress.used[:0], [0]).after(0)
        self.state = after._replace(epoch=self.state.epoch + epochs)
