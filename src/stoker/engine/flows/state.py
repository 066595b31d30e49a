"""What one rank has left of a flow, that as JSON, and sharing it out among other ranks."""

import base64
import json
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, groupby
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from stoker.arguments import integer
from stoker.columns.arrays import Indices
from stoker.engine.stream_reader import StreamMark
from stoker.order.windows import lane_edge

# In place of the items that have been delivered of a row, once that is all of them.
DONE = -1


class Stretch(NamedTuple):
    """Consecutive places in the order of one pass through a part's base.

    One that has `used` is a single chunk that has been begun. It has, for each row that the chunk gives, the items of
    that row which have been delivered.
    """

    pass_number: int
    start: int
    stop: int
    # What the pass's order was drawn for: the number of its lanes, and `PartState.ordering`.
    lanes: int = 1
    ordering: tuple[Any, ...] = ()
    # Where a stream is at `start`. A stream's last stretch has no `stop` yet, and gives its `start` for that.
    mark: StreamMark | None = None
    used: Indices | None = None


class PartState(NamedTuple):
    """The `queue` comes first, and then this rank's lane of each pass from `next_pass` on."""

    # The base's rows, or None for a stream, and its fingerprint.
    rows: int | None
    data: str
    # The part's share of the shuffle, and a digest of the order that this gives.
    ordering: tuple[Any, ...]
    next_pass: int
    # The epoch ends once every part has finished this pass.
    due: int
    queue: tuple[Stretch, ...] = ()
    # How far ahead of its share of the mix it is.
    clock: float = 0

    def lane(self, number: int, rank: int, world_size: int) -> Stretch:
        """Return a rank's share of a pass. The lanes go round, so that no rank always has the same rows, or none."""
        if self.rows is None:
            return Stretch(number, 0, 0, mark=StreamMark())
        lane = (rank + number) % world_size
        start, stop = (lane_edge(self.rows, world_size, edge) for edge in (lane, lane + 1))
        return Stretch(number, start, stop, world_size, self.ordering)

    @property
    def oldest_pass(self) -> int:
        return self.queue[0].pass_number if self.queue else self.next_pass


class FlowState(NamedTuple):
    """`parts` also has those that a mix once had, so that they can go on if they come back."""

    epoch: int
    parts: dict[str, PartState]


def begun_chunks(state: FlowState) -> set[tuple[str, int, int, bytes]]:
    """Return what tells whether two states have been through the same rows of the same chunks."""
    stretches = ((name, stretch) for name, part in state.parts.items() for stretch in part.queue)
    return {(name, one.pass_number, one.start, one.used.tobytes()) for name, one in stretches if one.used is not None}


def resharded(states: Sequence[FlowState], rank: int, world_size: int) -> FlowState:
    """Return one rank's share of all that the ranks of another run had left. The states are in the order of rank."""
    parts = {}
    for name, first in states[0].parts.items():
        olds = [state.parts[name] for state in states]
        next_pass, left = max(old.next_pass for old in olds), []
        for old_rank, old in enumerate(olds):
            left += [*old.queue, *(old.lane(n, old_rank, len(olds)) for n in range(old.next_pass, next_pass))]
        queue = [
            stretch
            for number, in_pass in groupby(_joined(left), lambda stretch: stretch.pass_number)
            for stretch in _lane_of(list(in_pass), (rank + number) % world_size, world_size)
        ]
        parts[name] = first._replace(next_pass=next_pass, due=min(old.due for old in olds), queue=tuple(queue), clock=0)
    return FlowState(min(state.epoch for state in states), parts)


def _joined(stretches: Sequence[Stretch]) -> Iterator[Stretch]:
    """Yield the stretches in order. A begun chunk whose rows were shared among ranks becomes one again."""
    place = attrgetter("pass_number", "start", "stop")
    for _, same in groupby(sorted(stretches, key=place), place):
        first, *others = same
        shares = [one.used for one in (first, *others) if one.used is not None]
        yield first._replace(used=np.max(shares, axis=0)) if shares else first


def _lane_of(stretches: Sequence[Stretch], lane: int, lanes: int) -> Iterator[Stretch]:
    """Yield an equal share of what is left.

    A chunk that has been begun is made again whole, as it was, so each rank marks the other ranks' rows as delivered.
    """
    sizes = list(map(_places_left, stretches))
    low, high = (lane_edge(sum(sizes), lanes, edge) for edge in (lane, lane + 1))
    for stretch, size, before in zip(stretches, sizes, accumulate(sizes, initial=0), strict=False):
        start, stop = max(low - before, 0), min(high - before, size)
        if start >= stop:
            continue
        if stretch.used is None:
            yield stretch._replace(start=stretch.start + start, stop=stretch.start + stop)
            continue
        rows = np.flatnonzero(stretch.used != DONE)
        if len(own := rows[len(rows) * start // size : len(rows) * stop // size]):
            used = np.full_like(stretch.used, DONE)
            used[own] = stretch.used[own]
            yield stretch._replace(used=used)


def _places_left(stretch: Stretch) -> int:
    """Return a stretch's length, of which a begun chunk counts only the part that its undelivered rows stand for."""
    places = stretch.stop - stretch.start
    if stretch.used is None:
        return places
    return -(-places * int(np.count_nonzero(stretch.used != DONE)) // max(len(stretch.used), 1))


def to_json(state: FlowState) -> list[Any]:
    parts = {name: [*part[:-2], list(map(_saved, part.queue)), part.clock] for name, part in state.parts.items()}
    return [state.epoch, parts]


def _saved(stretch: Stretch) -> list[Any]:
    *plain, mark, used = stretch
    if mark is not None:
        # Without its own state a stream is read again up to the same row.
        kept = mark._replace(state=None)
        with suppress(TypeError, ValueError):
            kept = mark if json.loads(json.dumps(mark.state)) == mark.state else kept
        mark = kept
    if used is None:
        return [*plain, mark, None]
    done = base64.b64encode(zlib.compress(np.packbits(used == DONE).tobytes())).decode()
    return [*plain, mark, [len(used), done, [[row, int(used[row])] for row in np.flatnonzero(used > 0).tolist()]]]


def from_json(saved: Any) -> FlowState:
    """Raise `TypeError`, `ValueError`, `LookupError`, `AttributeError` or `zlib.error` if it is damaged."""
    epoch, parts = saved
    return FlowState(_whole(epoch), {name: _part(*fields) for name, fields in parts.items()})


def _part(rows: Any, data: Any, ordering: Any, next_pass: Any, due: Any, queue: Any, clock: Any) -> PartState:
    stretches = tuple(_stretch(*fields) for fields in queue)
    if rows is not None and not all(one.start <= one.stop <= rows and one.lanes for one in stretches):
        raise ValueError("a stretch lies outside its part")
    return PartState(rows, str(data), tuple(ordering), _whole(next_pass), _whole(due), stretches, float(clock))


def _stretch(number: Any, start: Any, stop: Any, lanes: Any, ordering: Any, mark: Any, saved: Any) -> Stretch:
    used = None
    if saved is not None:
        count, done, begun = saved
        bits = np.frombuffer(zlib.decompress(base64.b64decode(done)), np.uint8)
        used = np.where(np.unpackbits(bits)[: _whole(count)], DONE, 0).astype(np.int64)
        for row, items in begun:
            used[_whole(row)] = _whole(items)
    numbers = _whole(number), _whole(start), _whole(stop), _whole(lanes)
    return Stretch(*numbers, tuple(ordering), mark and StreamMark(*mark), used)


def _whole(value: Any) -> int:
    return integer("each number of a state", value, 0)
