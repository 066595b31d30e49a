"""One reader of a stream, for one epoch: it shuffles, cuts steps, and knows how to get back to where it is."""

from collections import deque
from collections.abc import Iterator
from copy import deepcopy
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np

from stoker.columns.arrays import Indices
from stoker.columns.ownership import owned
from stoker.errors import StateError
from stoker.order.keys import key, permuted
from stoker.order.schedule import Schedule
from stoker.views.stream import Stream, keeps_its_place


class StreamMark(NamedTuple):
    """So many `rows` have been delivered. To go on, read again from row `anchor`, where the stream had `state`."""

    rows: int = 0
    anchor: int = 0
    state: Any = None
    ended: bool = False


class Share(NamedTuple):
    """StreamReader `number` of `total`, which the ranks of `schedule` divide. `shuffle` is a key."""

    epoch: int
    number: int
    total: int
    schedule: Schedule
    shuffle: int | None


class Pulled(NamedTuple):
    """This rank's rows of a step, by their numbers. If it has none, `given` has one of another's."""

    numbers: Indices
    given: dict[int, Any]
    mark: StreamMark


def _same(row: Any) -> Any:
    """Return an iterator over the same items.

    Some iterators start again whenever `iter` is called on them, as `islice` does. A `map` over one does not.
    """
    return row


class StreamReader:
    """Ranks that divide a reader each read all of it, so they agree on every step and on the state.

    It shuffles one buffer of rows after another, so a resume reads one buffer again and no row need be saved.
    """

    def __init__(self, stream: Stream, share: Share, mark: StreamMark) -> None:
        self._stream, self._share, self._start = stream, share, mark
        self._step = share.schedule.batch_size * share.schedule.world_size
        self._rows: Iterator[Any] | None = None
        self._keeper: Any = None  # of the stream's own state
        self._read, self._delivered = mark.anchor, mark.rows
        self._pending: deque[tuple[int, Any]] = deque()
        self._anchors: deque[tuple[int, Any]] = deque()
        self._dry = False
        self._error: Exception | None = None

    def __iter__(self) -> Iterator[Pulled]:
        while (pulled := self.pull()) is not None:
            yield pulled

    def pull(self) -> Pulled | None:
        """Return the next step, if there is one. It looks far enough ahead to know the last."""
        schedule, pending = self._share.schedule, self._pending
        while len(pending) < self._step + (self._step if schedule.drop_last else schedule.world_size):
            if self._dry or self._error:
                break
            try:
                self._read_more()
            except Exception as error:
                self._error = error
        if self._error and len(pending) < self._step:
            self._raise_once()
        steps = schedule.steps(self._step if self._error else len(pending))
        if not steps.count:
            return None
        step = [pending.popleft() for _ in range(steps.edges(0, 1)[1])]
        own = [step[at] for at in steps.slices(0, 1, schedule.rank)[0].rows().tolist()]
        self._delivered += len(step)
        while len(self._anchors) > 1 and self._anchors[1][0] <= self._delivered:
            self._anchors.popleft()
        mark = StreamMark(self._delivered, *self._anchors[0], ended=self._dry and steps.count == 1)
        return Pulled(np.array([number for number, _ in own], np.int64), dict(own or step[:1]), mark)

    def _raise_once(self) -> None:
        """Raise the error, and end. To keep it would keep the loop's frames, and so its loader, in a cycle."""
        box, self._error, self._dry = [self._error], None, True
        self._pending.clear()
        raise cast(Exception, box.pop())

    def _read_more(self) -> None:
        share, first = self._share, self._read
        source = self._rows = self._rows or self._open()
        # Before its first row, a generator's owner may still show the end of the epoch before.
        state = deepcopy(self._keeper.state_dict()) if self._keeper is not None and first > self._start.anchor else None
        size, rows = self._step if share.shuffle is None else self._stream.buffer, list[Any]()
        try:
            for _ in range(size):
                if not (box := list(islice(source, 1))):
                    break
                rows.append(owned(box))
        except Exception as error:
            error.add_note(f"reading row {first + len(rows)} of the stream {self._stream}")
            raise
        self._anchors.append((first, self._start.state if first == self._start.anchor else state))
        self._read, self._dry = first + len(rows), len(rows) < size
        if self._dry and self._read < self._delivered:
            raise self._shrunk()
        order: Any = range(len(rows))
        if share.shuffle is not None and rows:
            order = permuted(0, len(rows), len(rows), key(share.shuffle, share.number, first)).tolist()
        skipped = max(self._delivered - first, 0)
        self._pending.extend(((first + at) * share.total + share.number, rows[at]) for at in order[skipped:])

    def _open(self) -> Iterator[Any]:
        share, (_, anchor, state, _) = self._share, self._start
        iterable = self._stream.iterable(share.epoch, share.number, share.total)
        if keeps_its_place(iterable) and state is not None:
            iterable.load_state_dict(deepcopy(state))  # type: ignore[attr-defined]
        rows = iter(iterable)
        self._keeper = iterable if keeps_its_place(iterable) else rows if keeps_its_place(rows) else None
        if state is None or self._keeper is None:
            if sum(1 for _ in islice(rows, anchor)) < anchor:
                raise self._shrunk()
        elif self._keeper is not iterable:
            self._keeper.load_state_dict(deepcopy(state))
        return map(_same, rows)

    def _shrunk(self) -> StateError:
        return StateError(
            f"the state is {self._delivered:,} rows into the stream {self._stream}, which now ends before that; give "
            f"it the same rows, or go on from the next epoch with set_epoch({self._share.epoch + 1})"
        )
