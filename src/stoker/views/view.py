"""What every view in a dataset's tree can do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import Any, Literal, Self, TypeAlias, TypeVar

import numpy as np

from stoker.columns import nulls, probing
from stoker.columns.arrays import Indices
from stoker.columns.batch import for_users, interleave, size_of, slices, to_rows
from stoker.columns.schema import Batch, Schema, dense_bytes, schema_of
from stoker.order.blocks import Blocks
from stoker.order.keys import key
from stoker.order.schedule import Drawing
from stoker.order.spans import Spans
from stoker.support.lazy import cached_property
from stoker.views.large_reads import read_in_parts
from stoker.views.request import Context, Request, WindowRows

T = TypeVar("T")
Form = Literal["columns", "rows", "finished"]
# The code of each value, by column.
Vocabularies: TypeAlias = Mapping[str, Mapping[Any, int]]
_FROM_CHILDREN = (
    "blocks",
    "gaps",
    "seams",
    "overlaps",
    "holdable",
    "varies",
    "fingerprint",
    "reads_runs",
    "_dense_row_bytes",
)


class View(ABC):
    """Immutable. The defaults suit a view that has its children's rows, under the same numbers."""

    # What it makes by nature: columns, a list of the user's rows, or the user's own finished batch.
    form: Form = "columns"
    # None where only running the user's code would tell.
    schema: Schema | None = None
    # The arguments that its rows depend on, with a repr that is complete and the same in every process.
    recipe: Any = None
    # Whether it has one child, whose rows it has under the same numbers.
    keeps_rows = False
    # The epoch whose rows it has, if it `varies`.
    drawing = Drawing()
    # Its cached attributes that follow from that.
    _drawn: tuple[str, ...] = ()
    # The columns whose Python floats it leaves in float64, because a cast follows.
    exact: frozenset[str] = frozenset()
    # Whether its rows are a part of a split whose other parts cannot be reached through it.
    hides_split = False
    # Whether `count` is the number of its rows. It is asked of a view's `numbering`.
    has_length = True
    # Whether its rows can be read out of turn, to see what its columns are like.
    can_probe = True
    # Whether its `blocks` are those that version 1 of a state was saved with.
    has_old_blocks = False
    # A guess at the bytes that it fetches for each row, beyond what its children hold.
    fetched_row_bytes = 0
    # How many threads a loader should have by default, however few the cores, if it mostly waits.
    least_threads = 1
    _probed: Schema | None = None

    def __init__(self, count: int, children: Sequence["View"] = ()) -> None:
        self.count, self.children = count, tuple(children)

    @property
    def kind(self) -> str:
        """The names of users' caches depend on it, so a class that is renamed must keep its old one here."""
        return type(self).__name__

    @abstractmethod
    def _read(self, request: Request) -> Batch: ...

    def read(self, request: Request) -> Batch:
        """Return the rows as columns, from the job's windows where they hold them. Nulls are left masked."""
        windows = request.context.windows.get(self)
        return self._serve(windows, request) if windows and len(request.rows) else self._read(request)

    def read_whole(self, request: Request, to_pad: bool = False) -> Batch:
        """Return the rows as a user will see them. Unless they are to be padded, each column has its usual kind."""
        batch = self._without_nulls(request, to_pad)
        return batch if to_pad or not request.stacked else self.with_usual_kinds(batch, request)

    def with_usual_kinds(self, batch: Batch, request: Request) -> Batch:
        """Return a batch that it has read, with the columns that are even only by chance made uneven."""
        return probing.with_usual_kinds(batch, request.stacked, lambda: self.probed(request.context))

    def _without_nulls(self, request: Request, to_pad: bool = False) -> Batch:
        return nulls.refuse(self.read(request), partial(self.describe, request), to_pad)

    def probed(self, context: Context) -> Schema | None:
        """Return what the columns are like over a few rows, which are the same whoever asks. A stream gives None."""
        view = self.original if self.varies else self
        if view._probed is None and view.numbering.can_probe:
            quiet = replace(context, seed=0, epoch=0, allocate=np.empty, explains=False)
            view._probed = probing.probe(view.count, lambda rows: view._sample(Request.of(rows, quiet))) or {}
        return view._probed

    def _sample(self, request: Request) -> Schema:
        return schema_of(probing.flattened(self.read(request)))

    def read_rows(self, request: Request) -> Any:
        """Return a sequence of rows, which have the user's own structure if the form is "rows"."""
        return to_rows(self._without_nulls(request))

    def read_finished(self, request: Request) -> Any:
        return self.read_whole(request)

    @cached_property
    def reads_runs(self) -> bool:
        """Whether many batches can be read as one, since nothing about a row depends on the rows beside it."""
        return self.schema is not None and all(child.reads_runs for child in self.children)

    @cached_property
    def _dense_row_bytes(self) -> int:
        return dense_bytes(self.schema or {})

    def read_run(self, request: Request) -> Batch:
        """Read the rows of a view that `reads_runs`. Idle threads take parts of a large read."""
        assert self.schema is not None
        return read_in_parts(self.read, self.schema, self._dense_row_bytes, request)

    def batches(self, request: Request, bounds: Sequence[int]) -> Iterator[Batch]:
        """Return what `read` gives for the rows between each pair of bounds, of which none is empty.

        All that runs no function or object of the user's is read now, in as few calls as can be. The iterator does
        the rest, for each batch as it is asked for.
        """
        if self.reads_runs:
            return _sliced(self.read_run(request), request, bounds)
        if request.context.windows.get(self):
            return View._batches(self, request, bounds)
        return self._batches(request, bounds)

    def _batches(self, request: Request, bounds: Sequence[int]) -> Iterator[Batch]:
        """Read each batch by itself, for want of a better way."""
        read = list(map(self.read, request.split(bounds)))
        request.context.meter.held += sum(map(size_of, read))
        return iter(read)

    def whole_batches(self, request: Request, bounds: Sequence[int]) -> Iterator[Batch]:
        """Return each batch as `read_whole` would, and read as `batches` does."""
        if self.reads_runs:
            return _sliced(nulls.refuse(self.read_run(request), partial(self.describe, request)), request, bounds)
        return map(self._whole, self.batches(request, bounds), repeat(request), bounds)

    def user_batches(self, request: Request, bounds: Sequence[int]) -> Iterator[dict[str, Any]]:
        """Return `whole_batches` with each column as the type that users know."""
        batches = self.whole_batches(request, bounds)
        is_plain = self.schema is not None and not any(field.is_sparse for field in self.schema.values())
        return batches if is_plain else map(for_users, batches)

    def _whole(self, batch: Batch, request: Request, first: int, usual_kinds: bool = True) -> Batch:
        batch = nulls.refuse(batch, lambda place: self.describe(request, first + place))
        return self.with_usual_kinds(batch, request) if request.stacked and usual_kinds else batch

    def row_batches(self, request: Request, bounds: Sequence[int]) -> Iterator[Any]:
        """Return each batch as `read_rows` would, and read as `batches` does."""
        if self.form == "rows":
            return map(self.read_rows, request.split(bounds))
        if self.reads_runs:
            return map(to_rows, self.whole_batches(request, bounds))
        return map(to_rows, map(self._whole, self.batches(request, bounds), repeat(request), bounds, repeat(False)))

    def describe(self, request: Request, place: int) -> str:
        """Say where the row at one place of a request comes from."""
        return self.locate(int(request.rows[place]))

    def _serve(self, windows: Sequence[WindowRows], request: Request) -> Batch:
        places, pieces = np.arange(len(request.rows)), list[tuple[Indices, Batch]]()
        for window in windows:
            positions, missed = window.find(request.rows[places] if pieces else request.rows)
            if not missed and not pieces:
                return window.take(positions, request)
            if missed < len(places):
                found = positions >= 0
                pieces.append((places[found], window.take(positions[found], request.to(None))))
                places = places[~found]
        if len(places):
            missing = request.part(places)
            for window in windows:
                window.refuse_damaged(missing)
            pieces.append((places, self._read(missing)))
        return interleave(pieces, request.context.allocate)

    def pruned(self, wanted: frozenset[str]) -> "View":
        """Return a view that has those of `wanted` that this one has, and reads as little else as it can."""
        return self

    def floats(self, name: str) -> type:
        """Return the type that Python floats take in one of its columns."""
        return np.float64 if name in self.exact else np.float32

    def vocabularies(self, inherited: Vocabularies) -> Vocabularies:
        """Return the codes of its columns, given those of its children's."""
        return inherited

    @property
    def numbering(self) -> "View":
        """The highest view, from this one down, that numbers its own rows."""
        return self.children[0].numbering if self.keeps_rows else self

    def locate(self, row: int) -> str:
        """Say in words where a row comes from."""
        return self.children[0].locate(row)

    def below(self, spans: Spans) -> Iterator[tuple["View", Spans]]:
        """Yield the rows of each child that these rows are made from. Both are merged spans."""
        return ((child, spans) for child in self.children)

    @cached_property
    def varies(self) -> bool:
        """Whether its rows are drawn afresh in each epoch."""
        return any(child.varies for child in self.children)

    def in_epoch(self, drawing: Drawing) -> "View":
        """Return the view that has one epoch's rows. What does not vary is shared with this one."""
        if not self.varies:
            return self
        view = self.over(self._children_in(drawing))
        view.drawing = drawing
        return view

    def _children_in(self, drawing: Drawing) -> Sequence["View"]:
        return [child.in_epoch(drawing) for child in self.children]

    def over(self, children: Sequence["View"]) -> Self:
        """Return this view of other children. They have the same columns, and as many rows unless it `keeps_rows`."""
        view = object.__new__(type(self))
        state = self._state_without(*_FROM_CHILDREN, "_probed")
        state |= {"children": tuple(children), "original": self.original}
        state |= {"child": children[0]} if "child" in state else {}
        vars(view).update(state | {"count": children[0].count} if self.keeps_rows else state)
        return view

    @property
    def original(self) -> "View":
        """The view that `over` made this one from, or else this one."""
        original: View = vars(self).get("original", self)
        return original

    def walk(self) -> Iterator["View"]:
        """Yield this view and all below it, each before its children."""
        waiting = [self]
        while waiting:
            yield (view := waiting.pop())
            waiting += reversed(view.children)

    @cached_property
    def blocks(self) -> Blocks:
        child = self.children[0]
        known = self.schema is not None and child.schema is not None
        return child.blocks.grown(dense_bytes(self.schema or {}) - dense_bytes(child.schema or {}) if known else 0)

    @cached_property
    def gaps(self) -> Indices:
        """The rows, from 0 to `count`, before which a subset has left something out or jumped."""
        return np.unique(np.concatenate([np.zeros(0, np.int64), *(child.gaps for child in self.children)]))

    @cached_property
    def seams(self) -> Indices:
        """The rows, other than the first, with which another file or another part of a concat begins."""
        return np.unique(np.concatenate([np.zeros(0, np.int64), *(child.seams for child in self.children)]))

    @cached_property
    def overlaps(self) -> bool:
        """Whether two of its rows may be windows over the same stored row."""
        return any(child.overlaps for child in self.children)

    @cached_property
    def holdable(self) -> bool:
        """Whether a window can hold its rows: they are the same in every epoch, and lie in blocks in order."""
        return all(child.holdable for child in self.children)

    @cached_property
    def fingerprint(self) -> int:
        """Changes with the rows and their order, but not with transforms or with where files are kept."""
        prints = [child.fingerprint for child in self.children]
        return prints[0] if len(prints) == 1 else key(*prints)

    def stand_in(self, read: Callable[[Request], T], request: Request) -> T:
        """Read one row, where only that can show what no rows look like. Any that is not bad will do."""
        *others, last = dict.fromkeys((self.count - 1) * step // 7 for step in range(8))

        def attempt(row: int) -> T:
            rows = np.array([row], np.int64)
            return read(Request(rows, request.context, rows, stacked=request.stacked))

        for row in others:
            with suppress(Exception):
                return attempt(row)
        return attempt(last)

    @property
    def all_fetched_row_bytes(self) -> int:
        return sum(view.fetched_row_bytes for view in self.walk())

    def __getstate__(self) -> dict[str, Any]:
        return self._state_without("blocks", "original")

    def _state_without(self, *names: str) -> dict[str, Any]:
        """Return the attributes less these. They come from a copy, as another thread may be caching a property."""
        return {name: value for name, value in vars(self).copy().items() if name not in (*names, *self._drawn)}


def _sliced(run: Batch, request: Request, bounds: Sequence[int]) -> Iterator[Batch]:
    request.context.meter.held += size_of(run)
    return slices(run, bounds)
