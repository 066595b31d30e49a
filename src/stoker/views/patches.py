"""Boxes of a volume as rows: all those of a grid, or some at random."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from stoker.columns.arrays import Array, Indices
from stoker.columns.boxes import Crops, copy_boxes
from stoker.columns.schema import Batch, Field, Schema, dense_bytes
from stoker.order.blocks import Blocks
from stoker.order.keys import digest, key, permuted
from stoker.order.spans import Spans
from stoker.order.starts import Starts
from stoker.order.tiling import Grid, Pieces, Regions
from stoker.support.lazy import cached_property
from stoker.views.layout import leaves
from stoker.views.request import Request
from stoker.views.sliding import unbroken
from stoker.views.subsets import Take
from stoker.views.tiles import Tiles, boxed, chunk_shapes, read_crops
from stoker.views.view import View

CORNER = "corner"
# Each patch of an epoch takes some bytes while the epoch is planned.
MOST_PATCHES = 1 << 25
_PLANNED_TOGETHER = 1 << 16


class Patches(View):
    """The patches of a grid, in C order. None spans a gap, or unless `across_files` two files.

    Where the volume is in chunks, the child is its `Tiles`, which windows hold. Any other is read patch by patch.
    `given_rows` says what the volume's rows are called in the dataset that the user has, if that is another order.
    """

    holdable = False

    def __init__(
        self,
        volume: View,
        shape: tuple[int, ...],
        stride: tuple[int, ...],
        across_files: bool,
        given_rows: Spans | None = None,
    ) -> None:
        self.shape, self.stride, self.across_files, self._given_rows = shape, stride, across_files, given_rows
        self._columns = boxed(volume.schema or {}, shape)
        lengths = next(iter((volume.schema or {}).values())).shape[: len(shape) - 1]
        edges = [unbroken(volume, across_files), *(np.array([0, length]) for length in lengths)]
        self.grid = Grid(tuple(map(Starts, edges, shape, stride)), shape)
        # The number of patches before each stretch of rows.
        self.starts, *later = self.grid.starts
        self.offsets = self.starts.offsets * math.prod(map(len, later))
        is_direct = chunk_shapes(volume) is not None and all(leaf.access != "chunked" for leaf in leaves(volume))
        self.child = volume if is_direct else Tiles(volume, shape)
        super().__init__(self.grid.count, [self.child])
        self.schema: Schema = self._columns | {CORNER: Field(np.dtype(np.int64), (len(shape),))}
        self._geometry = (shape, stride, digest(self.starts.firsts, self.offsets))
        self.recipe = (*self._geometry, given_rows and digest(given_rows.starts, given_rows.stops))

    @property
    def volume(self) -> View:
        return self.child.child if isinstance(self.child, Tiles) else self.child

    def of(self, volume: View, given_rows: Spans | None = None) -> "Patches":
        """Return the same patches of another volume."""
        return Patches(volume, self.shape, self.stride, self.across_files, given_rows or self._given_rows)

    def _read(self, request: Request) -> Batch:
        corners, meter = self.grid.corners(request.rows), request.context.meter
        outs = {
            name: request.place(name, (len(corners), *cast(Any, shape)), dtype)
            for name, (dtype, shape) in self.schema.items()
            if name != CORNER
        }
        if len(corners) and isinstance(self.child, Tiles):
            needed = meter.needed
            outs = self._from_tiles(self.child, corners, request, outs)
            meter.needed = needed + len(corners) * dense_bytes(self._columns)
        elif len(corners):
            outs = self._from_volume(corners, request, outs)
        if self._given_rows is not None:
            corners[:, 0] = self._given_rows.at(corners[:, 0])
        return {**outs, CORNER: corners}

    def _from_volume(self, corners: Indices, request: Request, outs: Mapping[str, Array]) -> dict[str, Array]:
        depth = self.shape[0]
        crops = Crops((corners[:, :1] + np.arange(depth)).ravel(), corners[:, 1:].repeat(depth, axis=0), self.shape[1:])
        by_row = {name: out.reshape(len(crops.rows), *out.shape[2:]) for name, out in outs.items()}
        read = read_crops(self.child, crops, request, True, by_row)
        return {
            name: out if read[name] is by_row[name] else read[name].reshape(out.shape) for name, out in outs.items()
        }

    def _from_tiles(self, tiles: Tiles, corners: Indices, request: Request, outs: dict[str, Array]) -> dict[str, Array]:
        """Copy each piece of each patch straight out of the window that holds its tile."""
        left, context = tiles.tiling.pieces(corners, self.shape), request.context
        for window in context.windows.get(tiles, ()):
            if len(left.tiles) and (held := window.arrays()) is not None:
                context.meter.enter("read", "a window")
                positions = window.find(left.tiles)[0]
                outs = _assembled(held, _chosen(left._replace(tiles=positions), positions >= 0), outs)
                left = _chosen(left, positions < 0)
        if len(left.tiles):
            needed, positions = np.unique(left.tiles, return_inverse=True)
            outs = _assembled(tiles.read(Request.of(needed, context)), left._replace(tiles=positions), outs)
        return outs

    def pruned(self, wanted: frozenset[str]) -> View:
        kept = wanted.intersection(self._columns) or frozenset([next(iter(self._columns))])
        pruned = self.of(self.volume.pruned(kept))
        # A column that is left out may be the one with the gaps or the seams.
        return pruned if pruned.recipe == self.recipe else self

    def locate(self, row: int) -> str:
        first, *rest = self.grid.corners(np.array([row]))[0].tolist()
        return f"the patch {f'at {tuple(rest)} ' if rest else ''}from {self.volume.locate(first)}"

    def below(self, spans: Spans) -> Iterator[tuple[View, Spans]]:
        if isinstance(self.child, Tiles) and len(spans):
            parts = (
                spans.rows(at, min(at + _PLANNED_TOGETHER, len(spans)))
                for at in range(0, len(spans), _PLANNED_TOGETHER)
            )
            touched = (self.child.tiling.touched(self.grid.corners(rows), self.shape)[1] for rows in parts)
            yield self.child, Spans.chain([Spans.of_rows(tiles) for tiles in touched]).merged()

    def regions(self, count: int) -> Regions | None:
        """Return how so many of these patches are grouped into blocks, or None if each is as cheap by itself."""
        child = self.child
        return Regions(self.grid, child.tiling, count, dense_bytes(child.schema)) if isinstance(child, Tiles) else None

    @cached_property
    def blocks(self) -> Blocks:
        if not 0 < self.count <= MOST_PATCHES or (regions := self.regions(self.count)) is None:
            return Blocks.virtual(self.count, dense_bytes(self.schema))
        order, blocks = regions.grouped(np.arange(self.count))
        return blocks if (order[1:] > order[:-1]).all() else replace(blocks, rows=order)

    @cached_property
    def gaps(self) -> Indices:
        return self.offsets[:0]

    @cached_property
    def seams(self) -> Indices:
        return self.offsets[:0]

    @cached_property
    def overlaps(self) -> bool:
        axes = zip(self.stride, self.shape, self.grid.starts, strict=True)
        return self.volume.overlaps or any(step < size and len(starts) > 1 for step, size, starts in axes)

    @cached_property
    def fingerprint(self) -> int:
        return key(self.volume.fingerprint, "patches", *map(str, self._geometry))


def _chosen(pieces: Pieces, mask: Array) -> Pieces:
    return Pieces(*(column[mask] for column in pieces))


def _assembled(tiles: Mapping[str, Any], pieces: Pieces, outs: Mapping[str, Array]) -> dict[str, Array]:
    source, to = np.column_stack([pieces.tiles, pieces.in_tile]), np.column_stack([pieces.patches, pieces.in_patch])
    return {name: copy_boxes(tiles[name], source, out, to, pieces.sizes) for name, out in outs.items()}


class RandomPatches(Take):
    """So many of a grid's patches, drawn afresh in each epoch. None comes twice before all have come.

    They are numbered block by block, so that neighbouring rows share their chunks.
    """

    varies, holdable = True, False
    _drawn = ("_draws",)

    def __init__(self, patches: Patches, count: int) -> None:
        View.__init__(self, count, [patches])
        self.child, self.schema, self.recipe = patches, patches.schema, key("random patches", count)
        self._regions, self._choices = patches.regions(count), patches.count
        # Volumes of one shape, as in a concat, must not all draw the same corners.
        self._salt = patches.fingerprint

    @cached_property
    def _draws(self) -> tuple[Indices, Blocks]:
        total, drawn = self._choices, key(self.drawing.key, self._salt)
        numbers = np.append(
            np.arange(self.count - self.count % total) % total, permuted(0, self.count % total, total, drawn)
        )
        if self._regions is None:
            return numbers, Blocks.virtual(self.count, dense_bytes(self.schema or {}))
        order, blocks = self._regions.grouped(numbers)
        return numbers[order], blocks

    @property
    def _index(self) -> Indices:  # type: ignore[override]
        return self._draws[0]

    @cached_property
    def blocks(self) -> Blocks:
        return self._draws[1]

    @property
    def identity(self) -> tuple[object, ...]:
        """What two of these have in common only if they draw the same patches in the same order."""
        return self._salt, self._regions, self.count

    def pruned(self, wanted: frozenset[str]) -> View:
        """Return the same draws, which stay in the order that suited all the columns."""
        view = self.over([self.child.pruned(wanted)])
        view.schema = view.child.schema
        del vars(view)["original"]
        return view
