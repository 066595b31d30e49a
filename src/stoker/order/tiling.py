"""The arithmetic of patches: where they lie, which tiles they touch, and which of them are best read together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stoker.order.blocks import Blocks
from stoker.order.keys import Indices
from stoker.order.shuffle import STRATA, USUAL_MEMORY
from stoker.order.starts import Starts

# A region grows until it decodes no more than this multiple of the chunks that are needed, or would pass this size.
_ENOUGH, _REGION_BYTES = 1.2, 64 << 20
_FEWEST_STRATA = 32


@dataclass(frozen=True, eq=False)
class Grid:
    """Patches of one shape, whose corners take every combination of each axis's `starts`, in C order."""

    starts: tuple[Starts, ...]
    shape: tuple[int, ...]

    @property
    def count(self) -> int:
        return math.prod(map(len, self.starts))

    def corners(self, numbers: Indices) -> Indices:
        places = np.unravel_index(numbers, tuple(map(len, self.starts)))
        return np.column_stack([starts.at(place) for starts, place in zip(self.starts, places, strict=True)])


class Axis:
    """Each chunk is cut into `parts` tiles of `size`, at `most` so large. A short chunk's last ones are empty."""

    def __init__(self, chunk_edges: Indices, most: int) -> None:
        self.chunk_edges, self.chunks, longest = chunk_edges, len(chunk_edges) - 1, int(np.diff(chunk_edges).max())
        self.parts = -(-longest // most)
        self.size = -(-longest // self.parts)
        starts = np.minimum(chunk_edges[:-1, None] + np.arange(self.parts) * self.size, chunk_edges[1:, None])
        self.edges = np.append(starts, chunk_edges[-1])

    def tile_at(self, places: Indices) -> Indices:
        return self.edges.searchsorted(places, "right") - 1


class Pieces(NamedTuple):
    """The parts of patches that each lie in one tile, with where they begin in both."""

    patches: Indices
    tiles: Indices
    in_patch: Indices
    in_tile: Indices
    sizes: Indices


class Tiling:
    """A volume cut into tiles. Those of one chunk have consecutive numbers, and the chunks are in C order."""

    def __init__(self, axes: Sequence[Axis]) -> None:
        self.axes, self.shape = tuple(axes), tuple(axis.size for axis in axes)
        self.chunks, self.tiles_in_chunk = (
            math.prod(axis.chunks for axis in axes),
            math.prod(axis.parts for axis in axes),
        )
        self._digits = (*(axis.chunks for axis in axes), *(axis.parts for axis in axes))

    def boxes(self, tiles: Indices) -> tuple[Indices, Indices]:
        """Return the corner and the size of each tile."""
        digits = np.unravel_index(tiles, self._digits)
        places = [(axis, digits[at] * axis.parts + digits[at + len(self.axes)]) for at, axis in enumerate(self.axes)]
        corners = np.column_stack([axis.edges[place] for axis, place in places])
        return corners, np.column_stack([axis.edges[place + 1] for axis, place in places]) - corners

    def touched(self, corners: Indices, shape: Sequence[int]) -> tuple[Indices, Indices]:
        """Return each pair of a patch and a tile that it touches."""
        patches, chunks, parts = np.arange(len(corners)), *np.zeros((2, len(corners)), np.int64)
        for axis, starts, size in zip(self.axes, corners.T, shape, strict=True):
            firsts = axis.tile_at(starts)
            counts = (axis.tile_at(starts + size - 1) - firsts + 1)[patches]
            pairs = np.repeat(np.arange(len(patches)), counts)
            tiles = (firsts[patches] - np.cumsum(counts) + counts)[pairs] + np.arange(len(pairs))
            is_real = axis.edges[tiles + 1] > axis.edges[tiles]
            pairs, (chunk, part) = pairs[is_real], np.divmod(tiles[is_real], axis.parts)
            patches, chunks, parts = (
                patches[pairs],
                chunks[pairs] * axis.chunks + chunk,
                parts[pairs] * axis.parts + part,
            )
        return patches, chunks * self.tiles_in_chunk + parts

    def pieces(self, corners: Indices, shape: Sequence[int]) -> Pieces:
        patches, tiles = self.touched(corners, shape)
        own, (theirs, sizes) = corners[patches], self.boxes(tiles)
        starts, stops = np.maximum(own, theirs), np.minimum(own + shape, theirs + sizes)
        return Pieces(patches, tiles, starts - own, starts - theirs, stops - starts)


class Regions:
    """Groups `count` of a grid's patches by boxes of chunks, which are their blocks.

    Patches reach into the next box, whose chunks are then decoded for both. Large boxes waste less, and small ones mix
    better.
    """

    def __init__(self, grid: Grid, tiling: Tiling, count: int, tile_bytes: int) -> None:
        self._grid, self._tiling, self._tile_bytes = grid, tiling, tile_bytes
        self._reaches = list(map(_Reach, tiling.axes, grid.starts, grid.shape))
        self._sizes = self._chosen(count)

    def _chosen(self, count: int) -> list[int]:
        """Return a region's size in chunks. Only arithmetic that every machine rounds alike decides it."""
        reaches, chunk_bytes = self._reaches, self._tile_bytes * self._tiling.tiles_in_chunk
        wanted = count * math.prod(reach.mean_chunks for reach in reaches)

        def decoded(sizes: Sequence[int]) -> float:
            """Estimate the chunks that an epoch decodes. Patches that are few seldom share one."""
            every = math.prod(reach.decoded(size) for reach, size in zip(reaches, sizes, strict=True))
            return min(every, wanted) if count == self._grid.count else every * wanted / (every + wanted)

        def fits(sizes: Sequence[int]) -> bool:
            held = (min(size + reach.beyond, reach.chunks) for reach, size in zip(reaches, sizes, strict=True))
            return math.prod(held) * chunk_bytes <= _REGION_BYTES

        sizes, least = [1] * len(reaches), decoded([reach.chunks for reach in reaches])
        while decoded(sizes) > _ENOUGH * least:
            larger = [
                [*sizes[:at], size + max(size // 4, 1), *sizes[at + 1 :]]
                for at, size in enumerate(sizes)
                if reaches[at].decoded(size) > reaches[at].decoded(reaches[at].chunks)
            ]
            if not (larger := list(filter(fits, larger))):
                break
            sizes = min(larger, key=lambda sizes: (decoded(sizes), max(sizes)))
        return sizes

    def grouped(self, numbers: Indices) -> tuple[Indices, Blocks]:
        """Return an order for some patches, and their blocks in it.

        Within a block they follow a Z-order curve, so that a part of one is compact too.
        """
        regions, curve = np.zeros((2, len(numbers)), np.int64)
        axes, inner = self._tiling.axes, []
        tiles = [axis.tile_at(starts) for axis, starts in zip(axes, self._grid.corners(numbers).T, strict=True)]
        for axis, size, firsts in zip(axes, self._sizes, tiles, strict=True):
            region, within = np.divmod(firsts, size * axis.parts)
            regions = regions * axis.chunks + region
            inner.append((within, (size * axis.parts - 1).bit_length()))
        for bit in reversed(range(max(bits for _, bits in inner))):
            for within in (within for within, bits in inner if bit < bits):
                curve = curve << 1 | within >> bit & 1
        order = np.lexsort((curve, regions))
        edges = np.flatnonzero(np.diff(regions[order], prepend=-1, append=-1))
        of_patch = math.prod(reach.most_tiles for reach in self._reaches)
        of_region = np.ones(len(edges) - 1, np.int64)
        for reach, size, firsts in zip(self._reaches, self._sizes, tiles, strict=True):
            of_region *= reach.tiles_by_region(size)[firsts[order[edges[:-1]]] // (size * reach.parts)]
        sizes = np.minimum(of_region, np.diff(edges) * of_patch) * self._tile_bytes
        # Patches that each have their tiles to themselves share nothing with the rest of their block.
        overlap = of_patch * self._tile_bytes * any(reach.shares_tiles for reach in self._reaches)
        # Large patches come in small batches, so the usual window mixes them though it holds fewer parts of blocks.
        strata = min(max(USUAL_MEMORY // max(2 * overlap, 1), _FEWEST_STRATA), STRATA)
        return order, Blocks(edges, sizes, sizes, overlap=overlap, strata=strata)


class _Reach:
    """How far along one axis the patches reach that begin in each tile."""

    def __init__(self, axis: Axis, starts: Starts, size: int) -> None:
        self.parts, self.chunks, before = axis.parts, axis.chunks, starts.before(axis.edges)
        firsts = np.flatnonzero(np.diff(before))
        lasts = axis.tile_at(starts.at(before[firsts + 1] - 1) + size - 1)
        crossings = starts.before(axis.chunk_edges) - starts.before(axis.chunk_edges - size + 1)
        self.mean_chunks = 1 + int(crossings.sum()) / len(starts)
        self.beyond, self.most_tiles = (
            int((lasts // axis.parts - firsts // axis.parts).max()),
            int((lasts - firsts).max()) + 1,
        )
        self.shares_tiles = len(firsts) < len(starts) or bool((firsts[1:] <= lasts[:-1]).any())
        self._spans = np.array([firsts, lasts])
        self._decoded: dict[int, int] = {}

    def decoded(self, size: int) -> int:
        """Return the sum of the chunks that each region of so many touches."""
        if size not in self._decoded:
            self._decoded[size] = int(_touched_by_region(self._spans // self.parts, size).sum())
        return self._decoded[size]

    def tiles_by_region(self, size: int) -> Indices:
        return _touched_by_region(self._spans, size * self.parts)


def _touched_by_region(spans: Indices, size: int) -> Indices:
    """Count the cells that rising spans cover, for each region of `size` cells in which they begin."""
    firsts, lasts = spans
    before = np.where(np.diff(firsts // size, prepend=-1), -1, np.append(-1, lasts[:-1]))
    return np.bincount(firsts // size, lasts - np.maximum(before, firsts - 1)).astype(np.int64)
