"""Decoders that only go forward, kept between reads so that a block that is read in parts is decoded once."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeAlias

from stoker.sources.arrow.convert import ArrowArray
from stoker.support.lru import LRU

# A cursor keeps its last few pieces, for a read that arrives just after the one that should follow it.
_TRAIL = 6
# Before it lets go of rows that such a read is likely to want, it waits so long for it.
_PATIENCE_SECONDS = 0.2
_MOST_IDLE, _MOST_IDLE_BYTES = 16, 128 << 20
# This many idle cursors are kept whatever their size. No more are kept of those that have reached their end.
_FEW = 2


class Piece(NamedTuple):
    """Rows of a block, counted from its first."""

    start: int
    stop: int
    arrays: Mapping[str, ArrowArray]
    nbytes: int


# A decoder yields all of a block's rows in order, or raises.
Decoder: TypeAlias = Generator[Piece, None, None]


@dataclass
class Demand:
    """What is wanted of a block's decoder. `size` is the estimate for the block's chosen columns."""

    size: int
    # The columns of strings that had best be dictionary arrays.
    coded: frozenset[str] = frozenset()
    # How many more rows the present read needs, if that is known. A piece that ends with them saves it a copy.
    rows: int = 0


class _Cursor:
    def __init__(self, visit: "Visit") -> None:
        self.key, self.count, self.demand = visit.key, visit.count, replace(visit.demand)
        self.decoder, self.end = visit.begin(self.demand), 0
        self.trail: deque[Piece] = deque(maxlen=_TRAIL)
        self.visits: list[Visit] = []
        self.served = self.served_to = 0
        self.busy = self.broken = self.spent = False

    @property
    def first(self) -> int:
        return self.trail[0].start if self.trail else self.end

    @property
    def reach(self) -> int:
        """Return the first row that is sure to be there for a new visit."""
        return self.trail[1].start if self.busy and len(self.trail) == _TRAIL else self.first

    def lets_pass(self, visit: "Visit") -> bool:
        """Return False if it is about to drop rows from a gap that looks like the window before this visit's."""
        gap, length = visit.start - self.served_to, visit.stop - visit.start
        dropping = len(self.trail) == _TRAIL and self.served_to < self.trail[0].stop <= visit.start
        return not (dropping and self.served and length <= 2 * gap <= 8 * length)


@dataclass(eq=False)
class Visit:
    """One read of a block. `row` is the next that it needs, and `decoded` counts those that it had to decode."""

    key: Hashable
    count: int
    begin: Callable[[Demand], Decoder]
    demand: Demand
    start: int
    stop: int
    row: int = 0
    patient: bool = True
    cursor: _Cursor | None = None
    decoded: int = 0


def _cost(cursor: _Cursor) -> int:
    """Return a cursor's bytes, within bounds that make room for between `_FEW` and `_MOST_IDLE` cursors."""
    held = sum(piece.nbytes for piece in cursor.trail)
    return min(max(held, _MOST_IDLE_BYTES // _MOST_IDLE), _MOST_IDLE_BYTES // _FEW)


def _close(cursor: _Cursor, _: _Cursor) -> None:
    cursor.decoder.close()


class Cursors:
    """Reads of one block share a cursor. Only the hindmost moves it, so the others wait until it reaches them.

    It belongs to one process.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._in_use: set[_Cursor] = set()
        self._idle = LRU(_MOST_IDLE_BYTES, _cost, _close)
        self._spent = LRU(_FEW, evicted=_close)

    @contextmanager
    def visiting(self, visit: Visit) -> Iterator[None]:
        start, stop = visit.start, visit.stop
        try:
            yield
        finally:
            with self._changed:
                if cursor := visit.cursor:
                    cursor.served, cursor.served_to = cursor.served + stop - start, max(cursor.served_to, stop)
                    cursor.spent = cursor.end == cursor.count and 4 * (cursor.count - stop) < stop - start
                    # Pieces that have been read in full are freed now, so that the next ones get memory that is cached.
                    while (
                        cursor.trail
                        and cursor.trail[0].stop <= cursor.served == cursor.served_to
                        and len(cursor.visits) == 1
                    ):
                        cursor.trail.popleft()
                self._leave(visit)

    def piece(self, visit: Visit, row: int) -> Piece:
        """Return the piece that holds a row. A visit must ask for its rows in rising order."""
        while True:
            with self._changed:
                visit.row = row
                self._changed.notify_all()
                while True:
                    cursor = self._cursor_for(visit)
                    if row < cursor.end:
                        return next(piece for piece in cursor.trail if row < piece.stop)
                    if cursor.busy or any(other.row < row for other in cursor.visits):
                        self._changed.wait()
                    elif visit.patient and not cursor.lets_pass(visit):
                        visit.patient = False
                        self._changed.wait_for(partial(cursor.lets_pass, visit), _PATIENCE_SECONDS)
                    else:
                        break
                cursor.busy = True
            self._advance(cursor, visit)

    def _advance(self, cursor: _Cursor, visit: Visit) -> None:
        piece = None
        try:
            cursor.demand.rows = visit.stop - cursor.end
            piece = next(cursor.decoder)
            visit.decoded += piece.stop - piece.start
            if piece.stop == cursor.count:
                cursor.decoder.close()
        finally:
            with self._changed:
                if piece is None:
                    cursor.broken = True
                else:
                    cursor.trail.append(piece)
                    cursor.end = piece.stop
                cursor.busy = False
                self._changed.notify_all()

    def _cursor_for(self, visit: Visit) -> _Cursor:
        if visit.cursor and not visit.cursor.broken:
            return visit.cursor
        self._leave(visit)
        kept = [*self._in_use, *(one for one, _ in self._spent.items() + self._idle.items())]
        behind = [one for one in kept if one.key == visit.key and not one.broken and one.reach <= visit.row]
        if cursor := max(behind, key=lambda one: one.end, default=None):
            self._idle.pop(cursor)
            self._spent.pop(cursor)
        visit.cursor = cursor = cursor or _Cursor(visit)
        self._in_use.add(cursor)
        cursor.visits.append(visit)
        return cursor

    def _leave(self, visit: Visit) -> None:
        if (cursor := visit.cursor) is None:
            return
        cursor.visits.remove(visit)
        visit.cursor = None
        self._changed.notify_all()
        if cursor.visits:
            return
        self._in_use.remove(cursor)
        if cursor.broken or (cursor.spent and cursor.served >= cursor.count):
            cursor.decoder.close()
        else:
            (self._spent if cursor.spent else self._idle).put(cursor, cursor)

    def close(self) -> None:
        """Close the cursors that no read is using."""
        with self._changed:
            self._idle.clear()
            self._spent.clear()
