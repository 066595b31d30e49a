"""A dataset as a volume, whose rows are its first axis: reading boxes of it, and its tiles as rows."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from stoker.columns.arrays import Array, Indices, runs_of
from stoker.columns.boxes import Crops, copy_boxes, crop
from stoker.columns.schema import Batch, Field, Schema, dense_bytes
from stoker.order.blocks import Blocks
from stoker.order.spans import Spans
from stoker.order.tiling import Axis, Tiling
from stoker.support.lazy import cached_property
from stoker.views.columns import Cast, FillNull, Rename, Select
from stoker.views.combine import Concat, Zip
from stoker.views.layout import leaves
from stoker.views.leaf import Leaf
from stoker.views.request import Request
from stoker.views.subsets import Take
from stoker.views.view import View

# These treat each value by itself, so they can be given a part of a row.
_PASS_CROPS = (Leaf, Select, Rename, Cast, FillNull, Take, Concat, Zip)
# Smaller tiles would cost more to keep track of than they save.
_LEAST_TILE_BYTES = 16 << 10


class Box(NamedTuple):
    """A part of a row."""

    origin: Indices
    shape: tuple[int, ...]

    def in_rows(self, rows: Indices) -> Crops:
        return Crops(rows, np.broadcast_to(self.origin, (len(rows), len(self.shape))), self.shape)


def chunk_shapes(view: View) -> list[tuple[int, ...]] | None:
    """Return the shape that the chunks of each chunked column have within a row, or None if rows come only whole."""
    shapes = [shape for leaf in leaves(view) for shape in leaf.chunk_shapes()]
    if None in shapes or not all(isinstance(inner, _PASS_CROPS) for inner in view.walk()):
        return None
    return list(filter(None, shapes))


def read_crops(view: View, crops: Crops, request: Request, can_crop: bool, out: Any = None) -> dict[str, Array]:
    """Read crops of a view's dense columns, into `out` if that is easy. Unless it `can_crop`, rows are read whole."""
    context = replace(request.context, windows={}, explains=False)
    if can_crop or not crops.shape:
        context.crop = (crops.origins, crops.shape) if crops.shape else None
        return cast(dict[str, Array], view.read(Request(crops.rows, context, np.arange(len(crops.rows)), out=out)))
    rows, places = np.unique(crops.rows, return_inverse=True)
    whole = cast(dict[str, Array], view.read(Request.of(rows, context)))
    return {
        name: crop(array, crops._replace(rows=places), np.empty(crops.shape_of(array.shape[1:]), array.dtype))
        for name, array in whole.items()
    }


def boxed(schema: Schema, shape: Sequence[int]) -> Schema:
    """Return the fields of a box, whose first axis runs along the rows."""
    return {name: Field(field.dtype, (*shape, *field.shape[len(shape) - 1 :])) for name, field in schema.items()}


class Tiles(View):
    """Each row is a tile of the child, and each block the tiles of one chunk. A tile at an edge is padded with zeros.

    Tiles are about as large as the `patch` that they are for, so that a window holds little that it does not need.
    """

    holdable = True

    def __init__(self, child: View, patch: tuple[int, ...]) -> None:
        self.child, chunks = child, chunk_shapes(child)
        self._can_crop, self.tiling = chunks is not None, _tiling(child, patch, chunks)
        super().__init__(self.tiling.chunks * self.tiling.tiles_in_chunk, [child])
        self.schema: Schema = boxed(child.schema or {}, self.tiling.shape)

    def _by_chunk(self, tiles: Indices) -> Iterator[tuple[slice, range, Box, Indices, Indices]]:
        """Yield the places of a chunk's tiles, the rows and the box around them, their corners there, and sizes."""
        corners, sizes = self.tiling.boxes(tiles)
        for low, high in runs_of(tiles // self.tiling.tiles_in_chunk):
            is_real = sizes[low:high].min(axis=1) > 0
            if len(own := corners[low:high][is_real]):
                start, stop = own.min(axis=0), (own + sizes[low:high][is_real]).max(axis=0)
                box, rows = Box(start[1:], tuple((stop - start)[1:].tolist())), range(int(start[0]), int(stop[0]))
                inner = (corners[low:high] - start) * is_real[:, None]
                yield slice(low, high), rows, box, inner, sizes[low:high] * is_real[:, None]

    def _read(self, request: Request) -> Batch:
        meter, count = request.context.meter, len(request.rows)
        outs = {
            name: request.place(name, (count, *cast(Any, shape)), dtype) for name, (dtype, shape) in self.schema.items()
        }
        is_short = self.tiling.boxes(request.rows)[1].prod(axis=1) < math.prod(self.tiling.shape)
        for out in outs.values():
            out[is_short] = np.zeros((), out.dtype)
        for places, rows, box, corners, sizes in self._by_chunk(request.rows):
            # A lone tile is decoded straight into its place.
            is_lone = len(sizes) == 1 and not is_short[places.start]
            own = {name: np.asarray(out)[places.start] for name, out in outs.items()} if is_lone else {}
            counted = meter.decoded, meter.needed
            read = read_crops(self.child, box.in_rows(np.arange(rows.start, rows.stop)), request, self._can_crop, own)
            meter.decoded, meter.needed = counted[0] + self._chunk_bytes, counted[1]
            to = np.column_stack([np.arange(places.start, places.stop), np.zeros_like(sizes)])
            for name, array in read.items():
                if array is not own.get(name):
                    outs[name] = copy_boxes(array[None], np.column_stack([to[:, 1], corners]), outs[name], to, sizes)
        return dict(outs)

    def boxes(self, spans: Spans) -> Iterator[tuple[Spans, Box | None]]:
        """Yield the child's rows that each chunk of some tiles needs, with the part of them unless they come whole."""
        for _, rows, box, _, _ in self._by_chunk(spans.rows()):
            yield Spans.between(rows.start, rows.stop), box if self._can_crop and box.shape else None

    def below(self, spans: Spans) -> Iterator[tuple[View, Spans]]:
        corners, sizes = self.tiling.boxes(spans.rows())
        yield self.child, Spans(corners[:, 0], corners[:, 0] + sizes[:, 0]).merged()

    def locate(self, row: int) -> str:
        first, *rest = self.tiling.boxes(np.array([row]))[0][0].tolist()
        return f"the tile at {tuple(rest)} in {self.child.locate(min(first, self.child.count - 1))}"

    @cached_property
    def _chunk_bytes(self) -> int:
        return dense_bytes(self.schema) * self.tiling.tiles_in_chunk

    @cached_property
    def blocks(self) -> Blocks:
        sizes = np.full(self.tiling.chunks, self._chunk_bytes)
        return Blocks(np.arange(0, self.count + 1, self.tiling.tiles_in_chunk), sizes, sizes)


def _tiling(volume: View, patch: tuple[int, ...], chunks: list[tuple[int, ...]] | None) -> Tiling:
    schema = volume.schema or {}
    lengths = [volume.count, *(size or 0 for size in next(iter(schema.values())).shape[: len(patch) - 1])]
    # On each axis, the size of a chunk, or 0 if there are none.
    steps = [int(np.diff(volume.blocks.edges).max()) if volume.blocks.costs.any() else 0]
    for axis, length in enumerate(lengths[1:]):
        steps.append(length if chunks is None else min(max((shape[axis] for shape in chunks), default=0), length))
    room, item_bytes = (
        [step or length for step, length in zip(steps, lengths, strict=True)],
        dense_bytes(boxed(schema, [1] * len(patch))),
    )
    tile = [size if size <= 2 * wanted else wanted for size, wanted in zip(room, patch, strict=True)]
    while math.prod(tile) * item_bytes < _LEAST_TILE_BYTES and tile != room:
        tile = [min(2 * size, most) for size, most in zip(tile, room, strict=True)]
    edges = [
        np.append(np.arange(0, length, step or size), length)
        for length, step, size in zip(lengths, steps, tile, strict=True)
    ]
    if steps[0] and volume.blocks.rows is None:
        edges[0] = volume.blocks.edges
    return Tiling(list(map(Axis, edges, tile)))
