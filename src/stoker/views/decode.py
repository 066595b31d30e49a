"""A column of encoded images as pixels."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.arguments import require_columns
from stoker.columns import batch
from stoker.columns.arrays import Array
from stoker.columns.pixels import crops
from stoker.columns.pixels.crops import Box, Size
from stoker.columns.pixels.picture import BadImage, Picture
from stoker.columns.schema import Batch, Column, Field, field_of
from stoker.errors import DataError
from stoker.order.blocks import Blocks
from stoker.support.lazy import cached_property
from stoker.views.request import Request
from stoker.views.user_code import Transform
from stoker.views.view import View

_UINT8 = np.dtype(np.uint8)


@dataclass(frozen=True)
class Decoder:
    """The arguments of `stoker.images.Decode`, checked."""

    column: str
    size: Size | None
    crop: str | None
    flip: bool
    resize: int | None
    scale: tuple[float, float]
    ratio: tuple[float, float]
    max_pixels: int

    def __call__(self, picture: Picture, generator: "np.random.Generator | None", out: Array) -> None:
        coin, *draws = [1.0] if generator is None else generator.random(1 + crops.DRAWS).tolist()
        picture.draw(self._box(picture.size, draws), self.flip and coin < 0.5, out)

    def _box(self, image: Size, draws: list[float]) -> Box:
        if self.size is None or self.crop is None:
            return crops.whole(image)
        if self.crop == "center":
            return crops.center_crop(image, self.size, self.resize)
        return crops.random_crop(image, self.scale, self.ratio, draws)


class Decoded(Transform):
    """Takes no turn, as it runs none of the user's code."""

    def __init__(self, child: View, decoder: Decoder) -> None:
        super().__init__(child, decoder, decoder.flip or decoder.crop == "random")
        self._decoder = self.recipe = decoder
        if child.schema is not None:
            require_columns([decoder.column], child.schema)
            self._check(child.schema[decoder.column])
            if decoder.size is not None:
                self.schema = child.schema | {decoder.column: Field(_UINT8, (*decoder.size, 3))}

    def __str__(self) -> str:
        return f"the decoding of {self._decoder.column!r}"

    def after(self, child: View) -> "Decoded":
        return Decoded(child, self._decoder)

    def pruned(self, wanted: frozenset[str]) -> View:
        child = self.child.pruned(wanted)
        return self.after(child) if self._decoder.column in wanted else child

    @cached_property
    def blocks(self) -> Blocks:
        """Windows hold the encoded bytes."""
        return self.child.blocks

    def _check(self, field: Field) -> None:
        if not (field.dtype.kind in "OS" and not field.shape) and (field.dtype, len(field.shape)) != (_UINT8, 1):
            raise ValueError(
                f"column {self._decoder.column!r} is {field}, and Decode needs the bytes of image files; "
                "name their column, as in Decode('jpg')"
            )

    def _read(self, request: Request) -> Batch:
        if self.schema is not None and not len(request.rows):
            return batch.empty(self.schema)
        return super()._read(request)

    def _columns(self, request: Request) -> Batch:
        return self._decoded(self.child.read(request.to(None)), request)

    def _batches(self, request: Request, bounds: Sequence[int]) -> Iterator[Batch]:
        return map(self._decoded, self.child.batches(request.to(None), bounds), request.split(bounds))

    def _decoded(self, given: Batch, request: Request) -> Batch:
        name = self._decoder.column
        request.context.meter.enter("transform", self)
        require_columns([name], given)
        self._check(field_of(given[name]))
        request.stacked.discard(name)
        return given | {name: self._decode(given[name], request)}

    def _decode(self, encoded: Column, request: Request) -> Column:
        """Return the pixels, as a list if the images keep their own sizes and those differ."""
        decoder, count, images = self._decoder, len(encoded), list[Array]()
        out = None if decoder.size is None else request.place(decoder.column, (count, *decoder.size, 3), _UINT8)
        for at, (value, row_id) in enumerate(zip(encoded, request.ids.tolist(), strict=True)):
            request.context.check()
            try:
                picture = Picture(_contents(value), decoder.max_pixels)
                images.append(np.empty((*picture.size, 3), _UINT8) if out is None else out[at])
                decoder(picture, self._generator(request, row_id) if self.random else None, images[-1])
            except BadImage as error:
                where = self.locate(int(request.rows[at]))
                raise DataError(f"column {decoder.column!r} of {where} {error}") from error.__cause__
        if out is None and len({image.shape for image in images}) == 1:
            return np.stack(images, out=request.place(decoder.column, (count, *images[0].shape), _UINT8))
        return images if out is None else out


def _contents(value: Any) -> bytes:
    if isinstance(value, Mapping) and "bytes" in value:  # as Hugging Face stores an image
        if value["bytes"] is None and value.get("path"):
            raise BadImage(f"holds only the path {value['path']!r:.200}; read the file into it with map_rows")
        value = value["bytes"]
    if value is None:
        raise BadImage("is null; leave such rows out with where, or pass skip_errors to the Loader")
    if not isinstance(value, bytes | bytearray | memoryview) and getattr(value, "dtype", None) != _UINT8:
        raise BadImage(f"is a {type(value).__name__}; Decode needs the bytes of an image file")
    return bytes(value)
