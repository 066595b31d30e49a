"""Blocks that are too large to mix in memory, decoded once to the disk so that windows can take pieces of them."""

import errno
import pickle
import sys
import threading
import weakref
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from math import inf
from typing import Any, NamedTuple

import numpy as np

from stoker.columns import batch
from stoker.columns.arrays import Allocate, offsets_of
from stoker.columns.schema import Batch
from stoker.engine.builder import is_skippable
from stoker.engine.reading import Steps, bytes_of, extents, held_views
from stoker.engine.scratch import ScratchFile
from stoker.messages import size_text
from stoker.order.arrangements import Spill
from stoker.order.spans import Spans
from stoker.storage.files import Extent
from stoker.support.lru import LRU
from stoker.views.request import Context, Request
from stoker.views.tiles import Tiles
from stoker.views.view import View

# A file is freed once all its blocks have been dropped, so each holds only a small part of them.
_FILES = 16
# Such files, and windows that still need a block, keep some for longer, so only this share of the limit is planned.
_PLANNED, _TOLERANCE = 0.75, 1.1
# Rows in so small a part at the start of a block, as a sliding window reaches into the next, are decoded again instead.
_HEAD, _LEAST_BYTES_WITH_HEAD = 64, 16 << 20
# So is a block that a piece holds so many of.
_SMALL = 4
# A window is read from the disk in about so many pages, of which a piece has one or two.
_PAGES, _LEAST_PAGE_BYTES = 512, 256 << 10
_ALIGNMENT = 64


class _Page(NamedTuple):
    """Consecutive rows as a pickle, and after it the buffers of its arrays."""

    rows: range
    offset: int
    sizes: list[int]


class SpilledBlock:
    """Holds no rows until it is filled. One that cannot be decoded holds those before the fault."""

    def __init__(self, view: View, number: int, window: int, files: "_Files") -> None:
        self.view, self.rows = view, range(*view.blocks.edges[number : number + 2].tolist())
        self.size = int(view.blocks.sizes[number])
        self._window, self._page_bytes, self._files = window, max(window // _PAGES, _LEAST_PAGE_BYTES), files
        self._pages: list[_Page] = []
        self._stacked: set[str] = set()
        self._lock = threading.Lock()
        self.is_filled = False

    def extents(self) -> Iterator[Extent]:
        return extents(self.view, Spans.between(self.rows.start, self.rows.stop))

    def fill(self, context: Context) -> None:
        """Decode it, or wait for the thread that is doing so. It stays empty while the disk's limit leaves no room."""
        with self._lock:
            if self.is_filled:
                return
            with self._files.room_for(self.size) as file:
                if file is None:
                    return
                self._file, self._pages = file, []
                try:
                    self._decode(context)
                except Exception as error:
                    # Bad rows are found, and fail in their turn, when they are read from the source.
                    if not is_skippable(error):
                        raise
            self.is_filled = True

    def _decode(self, context: Context) -> None:
        spans, written = Spans.between(self.rows.start, self.rows.stop), 0
        for positions in (steps := Steps(self.view, self._window)).over(spans, range(len(spans))):
            context.check()
            rows = self.rows[positions.start : positions.stop]
            request = Request.of(np.arange(rows.start, rows.stop), context)
            piece = steps.measured(self.view.read(request), len(rows))
            self._stacked |= request.stacked
            pages = min(max(round(sum(map(bytes_of, piece.values())) / self._page_bytes), 1), len(rows))
            for low, high in pairwise(len(rows) * page // pages for page in range(pages + 1)):
                self._pages.append(self._written(rows[low:high], batch.cut(piece, low, high)))
                written += sum(self._pages[-1].sizes)
            if written > _TOLERANCE * self.size:
                self._files.require_room()

    def _written(self, rows: range, columns: Batch) -> _Page:
        buffers: list[pickle.PickleBuffer] = []
        parts: list[Any] = [
            pickle.dumps(columns, 5, buffer_callback=buffers.append),
            *(buffer.raw() for buffer in buffers),
        ]
        padded = [piece for part in parts for piece in (part, bytes(-len(part) % _ALIGNMENT))]
        # Many narrow columns cost less to join than to write one by one.
        return _Page(rows, self._file.append([b"".join(padded)] if len(parts) > 8 else padded), list(map(len, parts)))

    @property
    def filled_to(self) -> int:
        return self._pages[-1].rows.stop if self._pages else self.rows.start

    def read(self, request: Request) -> Iterator[tuple[int, Batch]]:
        """Yield some rising rows that it holds a page at a time, each time with their number."""
        rows = request.rows
        request.stacked |= self._stacked
        while len(rows):
            page = self._pages[bisect_right(self._pages, int(rows[0]), key=lambda page: page.rows.stop)]
            own, rows = np.split(rows, [int(rows.searchsorted(page.rows.stop))])
            columns, first = self._loaded(page, request.context.allocate), int(own[0]) - page.rows.start
            if own[-1] - own[0] == len(own) - 1:
                yield len(own), batch.cut(columns, first, first + len(own))
            else:
                yield len(own), {name: batch.take(column, own - page.rows.start) for name, column in columns.items()}

    def _loaded(self, page: _Page, allocate: Allocate) -> Batch:
        sizes = np.array(page.sizes, np.int64)
        starts = offsets_of(sizes + -sizes % _ALIGNMENT)
        data = allocate((int(starts[-1]),), np.dtype(np.uint8))
        self._file.read(np.array([page.offset]), starts[-1:], data)
        pickled, *buffers = (
            data[start : start + size] for start, size in zip(starts.tolist(), page.sizes, strict=False)
        )
        columns: Batch = pickle.loads(pickled.data, buffers=buffers)
        return columns


class SpilledBlocks:
    """The blocks of one dataset that are on the disk. Those that were used longest ago make room for new ones."""

    def __init__(self, root: View, spill: Spill, window: int) -> None:
        self._window = window
        total = sum(view.blocks.total for view in held_views(root))
        # The share is of the dataset's own blocks, which count twice what two of them share.
        limit = spill.share * max(total, root.blocks.total)
        self._piece_bytes, room = spill.piece_bytes, int(min(limit, total))
        self._blocks = LRU[tuple[View, int], SpilledBlock](
            int(_PLANNED * room) if room < total else total, lambda block: block.size
        )
        need = (
            f"The data's blocks are too large to mix in memory, so up to {size_text(room)} of them are decoded there; "
            "Shuffle(disk=...) sets a smaller limit, and disk=0 suits data that is stored shuffled"
        )
        self._files = _Files(need, room // _FILES if room < total else sys.maxsize, limit if spill.is_limit else inf)

    def needed(self, view: View, spans: Spans) -> dict[int, SpilledBlock]:
        """Return, by their numbers, those blocks of some rows that are read through the disk."""
        blocks, found = view.blocks, {}
        touched = Spans(blocks.holding(spans.starts), blocks.holding(spans.stops - 1) + 1).merged().rows()
        starts, stops = blocks.edges[touched], blocks.edges[touched + 1]
        # Each tile serves the patches of several pieces, however small it is.
        is_worth_it = _SMALL * blocks.costs[touched] >= (1 if isinstance(view, Tiles) else self._piece_bytes)
        only_head = spans.count_below(stops) == spans.count_below(starts + (stops - starts) // _HEAD)
        only_head &= blocks.streams & (blocks.costs[touched] >= _LEAST_BYTES_WITH_HEAD)
        for number, is_cheap in zip(touched[is_worth_it].tolist(), only_head[is_worth_it].tolist(), strict=True):
            if not is_cheap or (view, number) in self._blocks:
                make = partial(SpilledBlock, view, number, self._window, self._files)
                found[number] = self._blocks.get_or_make((view, number), make)
        return found

    def close(self) -> None:
        """Free the disk now, whoever still holds a block."""
        self._files.close()


class _Files:
    """The files that blocks are written to. A new one is begun once the last has grown to `most` bytes."""

    def __init__(self, need: str, most: int, limit: float) -> None:
        self._need, self._most, self._limit = need, most, limit
        self._last: ScratchFile | None = None
        self._all = weakref.WeakSet[ScratchFile]()
        # The bytes of the blocks that are being written.
        self._reserved = 0
        self._lock = threading.Lock()
        self._is_over_limit = False

    def close(self) -> None:
        with self._lock:
            for file in self._all:
                file.discard()

    @contextmanager
    def room_for(self, size: int) -> Iterator[ScratchFile | None]:
        """Give the file to write a block to, or None if blocks that windows still need take all that is allowed."""
        if self._is_over_limit:
            self.require_room()
        with self._lock:
            self._reserved += size
            fits = sum(file.size for file in self._all) + _TOLERANCE * self._reserved <= self._limit
            if fits and (self._last is None or self._last.size >= self._most):
                self._last = ScratchFile(self._need)
                self._all.add(self._last)
            file = self._last if fits else None
        try:
            yield file
        finally:
            with self._lock:
                self._reserved -= size

    def require_room(self) -> None:
        """Raise if blocks that are larger than their estimate have used up the user's limit."""
        with self._lock:
            self._is_over_limit = sum(file.size for file in self._all) > self._limit
            if self._is_over_limit:
                raise OSError(
                    errno.EDQUOT,
                    f"the data's blocks are larger than their metadata suggests, and need more than the "
                    f"{size_text(self._limit)} that Shuffle(disk=...) allows; raise that, leave it out, or pass disk=0",
                )
