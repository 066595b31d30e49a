"""From a run of rows to finished batches: read, transform, collate, deliver."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, pairwise
from typing import Any, NamedTuple, Protocol, Self, TypeAlias

import numpy as np

from stoker.columns.arrays import Array, Indices
from stoker.delivery.base import Delivery
from stoker.engine.scratch import FULL
from stoker.storage.descriptors import lacks_descriptors
from stoker.storage.remote.urls import is_url
from stoker.support.search import find_faults
from stoker.views.flows import Filter, FlatMap
from stoker.views.leaf import Leaf
from stoker.views.maps import Map, MapRows
from stoker.views.request import Context, Request
from stoker.views.stream import Stream
from stoker.views.user_code import UserCode, UserObject
from stoker.views.view import View


class BadRow(NamedTuple):
    where: str
    error: BaseException


# A batch, its bytes, and the rows that it has lost.
Result: TypeAlias = tuple[Any, int, Sequence[BadRow]]


class Collator(Protocol):
    """Says what a batch is made into."""

    @property
    def function(self) -> object:
        """The user's function that it calls, or None."""

    def results(
        self, view: View, request: Request, pieces: Array, bounds: Sequence[int], delivery: Delivery
    ) -> Iterator[Result]:
        """Do now all that runs none of the user's functions, and return an iterator that does the rest."""

    def check(self, view: View, request: Request, pieces: Array) -> None:
        """Raise if these rows cannot be read, or cannot be collated by Stoker itself."""


def runs_user_code(view: View) -> bool:
    """Say whether a tree runs code of the user's. A source of theirs counts, unless windows are filled from it."""
    return any(isinstance(inner, UserCode) or _is_users_source(inner) for inner in view.walk())


def _is_users_source(view: View) -> bool:
    return isinstance(view, Leaf) and not view.is_trusted and view.access == "direct"


def is_skippable(error: BaseException) -> bool:
    """Say whether an error may be the rows' fault. That of a store that is down, or of a full disk, is not."""
    unreached = isinstance(error, ConnectionError | PermissionError) and is_url(str(error.filename))
    exhausted = isinstance(error, MemoryError) or getattr(error, "errno", None) in FULL
    return isinstance(error, Exception) and not (exhausted or unreached or lacks_descriptors(error))


def numbers_of(pieces: Array) -> Indices:
    """Return the row numbers in what a plan gives, which is either those or pieces of rows."""
    return pieces["row"].copy() if pieces.dtype.names else pieces


class BatchBuilder:
    """Makes a view's batches. It is thread-safe, and holds nothing that changes."""

    def __init__(self, root: View, collator: Collator, delivery: Delivery) -> None:
        self.root, self.collator, self.delivery = root, collator, delivery
        views = list(root.walk())
        self.has_object = any(isinstance(view, UserObject | Stream) for view in views)
        stages = {
            "read": self.has_object or any(map(_is_users_source, views)),
            "transform": any(isinstance(view, Map | MapRows | Filter | FlatMap) for view in views),
            "collate": collator.function is not None,
        }
        self.user_stages = frozenset(stage for stage, runs in stages.items() if runs)
        # Whether `run` leaves more to its iterator than cutting and converting arrays.
        self.is_lazy = not root.reads_runs or root.form != "columns" or collator.function is not None
        self.leaves = sum(not view.children for view in views)

    def over(self, root: View, delivery: Delivery | None = None) -> Self:
        """Return the same builder for one epoch's tree, or for another process."""
        if root is self.root and delivery is None:
            return self
        builder = object.__new__(type(self))
        vars(builder).update(vars(self), root=root, delivery=delivery or self.delivery)
        return builder

    def run(self, pieces: Array, bounds: Sequence[int], context: Context) -> Iterator[Result]:
        """Read the rows of several batches at once, and return an iterator that finishes each in turn.

        A failure is raised by that iterator, in its own batch's turn.
        """
        if len(bounds) > 2:
            try:
                results = self._start(pieces, bounds, replace(context, explains=False))
            except Exception as error:
                return self._one_by_one(pieces, bounds, context, error)
            return self._skipping(results, pieces, bounds, context) if context.skip_errors else results
        return self._one_by_one(pieces, bounds, context)

    def _start(self, pieces: Array, bounds: Sequence[int], context: Context) -> Iterator[Result]:
        return self.collator.results(self.root, Request.of(numbers_of(pieces), context), pieces, bounds, self.delivery)

    def _one_by_one(
        self, pieces: Array, bounds: Sequence[int], context: Context, failure: Exception | None = None
    ) -> Iterator[Result]:
        """Read each batch apart, up to the first that fails. `failure` is what reading them together raised."""
        started: list[Iterator[Result]] = []
        for low, high in pairwise(bounds):
            context.check()
            own, edges = pieces[low:high], [0, high - low]
            try:
                results = self._start(own, edges, context)
            except Exception as error:
                if not context.skip_errors or not len(own):
                    return chain(*started, raising(error))
                started.append(iter([salvaged := self._salvage(own, context)]))
                if len(salvaged[2]) > context.skip_errors:
                    break
            else:
                started.append(self._skipping(results, own, edges, context) if context.skip_errors else results)
        if failure is not None and not context.skip_errors:
            failure.add_note(f"reading the batches from {self.root.locate(int(numbers_of(pieces)[0]))}")
            return raising(failure)
        return started[0] if len(started) == 1 else chain(*started)

    def _skipping(
        self, results: Iterator[Result], pieces: Array, bounds: Sequence[int], context: Context
    ) -> Iterator[Result]:
        """Yield the results, with a batch that fails made again without its bad rows."""
        left = list(pairwise(bounds))[::-1]
        while left:
            try:
                result = next(results)
            except Exception:
                break
            left.pop()
            yield result
        for turn, (low, high) in enumerate(reversed(left)):
            if turn or low == high:
                yield from self._one_by_one(pieces[low:high], [0, high - low], context)
            else:
                yield self._salvage(pieces[low:high], context)

    def _salvage(self, pieces: Array, context: Context) -> Result:
        """Return the batch without the rows that fail, or None in its place once too many have."""
        numbers, damaged = numbers_of(pieces), dict[int, Exception]()

        def attempt(places: range) -> None:
            # Rows of a block that a window found damaged are known to be bad, and need no search.
            while unknown := [place for place in places if int(numbers[place]) not in damaged]:
                request, known = Request.of(numbers[unknown], context, damaged), len(damaged)
                try:
                    return self.collator.check(self.root, request, pieces[unknown])
                except Exception:
                    if len(damaged) == known:
                        raise
            return None

        faults = islice(find_faults(len(pieces), attempt, is_fault=is_skippable), context.skip_errors + 1)
        errors = {fault.places.start: fault.error for fault in faults}
        errors |= {place: damaged[row] for place, row in enumerate(numbers.tolist()) if row in damaged}
        bad = [BadRow(self.root.locate(int(numbers[place])), errors[place]) for place in sorted(errors)]
        if len(bad) > context.skip_errors:
            return None, 0, bad
        good = np.delete(pieces, list(errors))
        batch, size, _ = next(self._start(good, [0, len(good)], context))
        return batch, size, bad


def raising(error: BaseException) -> Iterator[Result]:
    """Return an iterator that raises at its first step."""
    return map(_raise_from, [[error]])


def _raise_from(box: list[BaseException]) -> Result:
    """Raise the error in a box. The error's traceback leads to this frame, so nothing here may still hold the error."""
    raise box.pop()
