"""An entry as a view, which remembers where its rows came from."""

import os
import weakref
from typing import Any

import numpy as np

from stoker.columns.arrays import Indices
from stoker.dataset.cache.batches import Batching
from stoker.errors import DataError
from stoker.order.spans import Spans
from stoker.sources.cache.cells import MANIFEST
from stoker.sources.cache.read import read_cache, read_manifest, read_origins
from stoker.storage import locks
from stoker.support.lazy import cached_property
from stoker.views.annotations import Stored, annotations_of
from stoker.views.axes import axes_of
from stoker.views.flows import Flow
from stoker.views.leaf import Leaf
from stoker.views.opened import view_from
from stoker.views.request import Request
from stoker.views.splitting import is_part
from stoker.views.stream import Stream
from stoker.views.user_code import UserCode
from stoker.views.view import View, Vocabularies
from stoker.views.vocabularies import vocabularies


class Entry:
    """A cache's folder. While this lives, in any process, it holds a lock that keeps the folder from being removed."""

    def __init__(self, path: str) -> None:
        descriptor = os.open(os.path.join(path, MANIFEST), os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        locks.take(descriptor, wait=True, shared=True)
        self.path, self.manifest = path, read_manifest(path)
        self.origins = read_origins(path, self.manifest.origins)

    def __reduce__(self) -> tuple[Any, ...]:
        return Entry, (self.path,)


class Origin:
    """What an entry's files do not know about the dataset that they were made from."""

    def __init__(self, batching: Batching) -> None:
        base = batching.base
        self.gaps, self.seams, self.count = base.gaps, base.seams, base.count
        self.overlaps, self.hides_split = base.overlaps, is_part(base)
        self.vocabularies, self.places = vocabularies(batching.root), _places(base)
        self.annotations, self.axes = annotations_of(batching.root), axes_of(batching.root)


class _Numbered(View):
    """Stands for data in memory or an object of the user's, which a cache need not keep alive to name its rows."""

    def __init__(self, count: int, name: str) -> None:
        super().__init__(count)
        self._name = name

    def locate(self, row: int) -> str:
        return f"row {row} of {self._name}"

    def _read(self, request: Request) -> Any:
        raise TypeError(f"the rows of {self._name} are not kept beside their cache")


def _places(view: View) -> View:
    """Return a view that can only `locate`, with no data and none of the user's code in it."""
    is_stored = isinstance(view, Leaf) and hasattr(view.source, "locate_row") and view.access != "memory"
    if is_stored or isinstance(view, Cached):
        return view
    if view.keeps_rows or isinstance(view, Flow) or (isinstance(view, UserCode) and view.children):
        return _places(view.children[0])
    if not view.children:
        return _Numbered(view.count, f"the stream {view}" if isinstance(view, Stream) else str(view))
    stripped = view.over(list(map(_places, view.children)))
    del vars(stripped)["original"]
    return stripped


class Cached(Stored):
    def __init__(self, child: View, entry: Entry, origin: Origin, codes: Vocabularies) -> None:
        super().__init__(child)
        self.schema, self.entry, self._origin, self._codes = child.schema, entry, origin, codes
        self.hides_split, self.annotations, self.axes = origin.hides_split, origin.annotations, origin.axes

    @staticmethod
    def open(path: str, origin: Origin) -> "Cached":
        entry = Entry(path)
        view = view_from(read_cache(path))
        for count in [len(rows) for rows in entry.origins.values()] or [origin.count]:
            if view.count != count:
                raise DataError(f"{path} has {view.count} rows, not {count}")
        return Cached(view, entry, origin, origin.vocabularies)

    def _inner(self, request: Request) -> Request:
        return request

    def pruned(self, wanted: frozenset[str]) -> View:
        kept = {name: codes for name, codes in self._codes.items() if name in wanted}
        return Cached(self.child.pruned(wanted), self.entry, self._origin, kept)

    def vocabularies(self, inherited: Vocabularies) -> Vocabularies:
        return self._codes

    def rows_before(self, base_rows: Indices) -> Indices:
        """Return how many of its rows came from the rows before each of these."""
        firsts = self.entry.origins.get("first")
        return base_rows if firsts is None else firsts.searchsorted(base_rows)

    def made_from(self, base_rows: Spans) -> Spans:
        return Spans(self.rows_before(base_rows.starts), self.rows_before(base_rows.stops))

    def locate(self, row: int) -> str:
        first, *last = [int(rows[row]) for rows in self.entry.origins.values()] or [row]
        place = self._origin.places.locate(first)
        if not last:
            return place
        return f"a row made from {place}" + (f" to {self._origin.places.locate(last[0])}" if last[0] > first else "")

    @cached_property
    def gaps(self) -> Indices:
        """Rows that a filter has dropped leave gaps, as those of `where` do."""
        gaps = np.unique(self.rows_before(self._origin.gaps))
        if self.entry.manifest.origins != ["first"]:
            return gaps
        steps = np.diff(self.entry.origins["first"], prepend=-1, append=self._origin.count)
        return np.union1d(gaps, np.flatnonzero(steps > 1))

    @cached_property
    def seams(self) -> Indices:
        return np.setdiff1d(self.rows_before(self._origin.seams), [0, self.count])

    @cached_property
    def overlaps(self) -> bool:
        return self._origin.overlaps
