"""A column of encoded images as pixels, with the masks and boxes that go with them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from stoker.arguments import require_columns
from stoker.columns import nulls
from stoker.columns.arrays import Array
from stoker.columns.pixels.boxes import moved_boxes, read_boxes
from stoker.columns.pixels.crops import Size
from stoker.columns.pixels.decoder import Decoder
from stoker.columns.pixels.masks import IGNORED, checked_mask, draw_mask, read_mask
from stoker.columns.pixels.opening import BadImage
from stoker.columns.pixels.orientation import UPRIGHT
from stoker.columns.pixels.picture import Picture
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Batch, Column, Field, Schema, dense_shape, field_of
from stoker.errors import DataError
from stoker.views.annotations import Annotated, Annotations
from stoker.views.file_transform import FileTransform
from stoker.views.request import Request
from stoker.views.view import View

_UINT8, _INT64, _FLOAT32, _BOOL = map(np.dtype, (np.uint8, np.int64, np.float32, bool))
_WHICH_WAY = "give Decode upright=True if it was drawn on the upright image, or upright=False if on the stored pixels"


class Decoded(Annotated, FileTransform):
    """Decodes a column of images, and cuts their masks and boxes alike."""

    def __init__(self, child: View, decoder: Decoder) -> None:
        super().__init__(child, decoder, decoder.is_random)
        self.decoder = self.recipe = decoder
        self.annotations = Annotations(frozenset(decoder.masks), boxes=decoder.boxes is not None)
        if child.schema is not None:
            self._check(child.schema)
            if decoder.size is not None:
                self.schema = child.schema | _planes(decoder, decoder.size)
                if decoder.boxes is not None:
                    self.schema[decoder.boxes] = Field(_FLOAT32, self._stored_boxes_shape or (None, 4))

    def __str__(self) -> str:
        return f"the decoding of {self.decoder.column!r}"

    def after(self, child: View) -> "Decoded":
        return Decoded(child, self.decoder)

    def pruned(self, wanted: frozenset[str]) -> View:
        decoder = self.decoder
        if wanted.isdisjoint([*decoder.inputs, decoder.real_pixels]):
            return self.child.pruned(wanted)
        masks, boxes = tuple(filter(wanted.__contains__, decoder.masks)), decoder.boxes
        fewer = replace(decoder, masks=masks, boxes=boxes if boxes in wanted else None)
        return Decoded(self.child.pruned(wanted | {decoder.column}), fewer)

    @property
    def _stored_boxes_shape(self) -> tuple[int, ...] | None:
        """The shape of a row's boxes, if they are stored as a plain array of fours. Any others become a `Ragged`."""
        schema, name = self.child.schema, self.decoder.boxes
        shape = None if schema is None or name is None else dense_shape(schema[name])
        return shape if shape and shape[-1] == 4 else None

    def _check(self, schema: Schema) -> None:
        decoder = self.decoder
        require_columns(decoder.inputs, schema)
        if not _holds_files(field := schema[decoder.column]):
            raise ValueError(
                f"column {decoder.column!r} is {field}, and Decode needs the bytes of image files; "
                "name their column, as in Decode('jpg')"
            )
        for name in decoder.masks:
            if not _holds_files(field := schema[name]) and len(field.shape) != 2:
                raise ValueError(f"column {name!r} is {field}, and a mask must be the bytes of a file or a 2-D array")
        if decoder.boxes is not None and not _may_hold_boxes(field := schema[decoder.boxes]):
            raise ValueError(f"column {decoder.boxes!r} is {field}, and boxes must be lists of x0, y0, x1, y1")
        if decoder.real_pixels in schema:
            raise ValueError(
                f"multiple_of would add the column {decoder.real_pixels!r}, and there already is one; rename that one"
            )

    def _apply(self, given: Batch, request: Request) -> Batch:
        decoder = self.decoder
        request.context.meter.enter("transform", self)
        self._check({name: field_of(column) for name, column in given.items()})
        planes, boxes = _Planes(decoder, request), list[Array]()
        values = {name: _rows_of(given[name]) for name in decoder.inputs}
        for at, row_id in enumerate(request.ids.tolist()):
            request.context.check()
            name = decoder.column
            try:
                picture = Picture(_contents(values[name][at]), decoder.max_pixels, decoder.upright is not False)
                crop, changes = decoder(picture.size, self._generator(request, row_id) if self.random else None)
                out = planes.next_row(crop.size)
                picture.draw(crop, changes, decoder.normalization, out[name])
                for name in decoder.masks:
                    draw_mask(_class_numbers(values[name][at], picture, decoder.upright), crop, out[name])
                if decoder.boxes is not None:
                    name = decoder.boxes
                    boxes.append(moved_boxes(_boxes(values[name][at], picture, decoder.upright), crop))
            except BadImage as error:
                where = self.locate(int(request.rows[at]))
                raise DataError(f"column {name!r} of {where} {error}") from error.__cause__
        decoded = given | planes.columns()
        if decoder.boxes is not None:
            moved, shape = Ragged.from_rows(boxes, _FLOAT32), self._stored_boxes_shape
            decoded[decoder.boxes] = moved if shape is None else moved.values.reshape(len(boxes), *shape)
        request.stacked.difference_update(decoder.inputs)
        return decoded


class _Planes:
    """The memory for a batch's columns that have a value for each pixel."""

    def __init__(self, decoder: Decoder, request: Request) -> None:
        self._decoder, self._request = decoder, request
        self._rows: list[dict[str, Array]] = []
        self._whole = None if decoder.size is None else self._placed(_planes(decoder, decoder.size))

    def _placed(self, schema: Schema) -> dict[str, Array]:
        count, place = len(self._request.rows), self._request.place
        return {name: place(name, (count, *_shape(field)), field.dtype) for name, field in schema.items()}

    def next_row(self, size: Size) -> dict[str, Array]:
        """Pad one more row, and return the parts of it that are left to fill. Each has height and width first."""
        decoder, (height, width) = self._decoder, size
        if self._whole is None:
            row = {name: np.empty(_shape(field), field.dtype) for name, field in _planes(decoder, size).items()}
        else:
            row = {name: column[len(self._rows)] for name, column in self._whole.items()}
        self._rows.append(row)
        if decoder.layout == "NCHW":
            row = row | {decoder.column: row[decoder.column].transpose(1, 2, 0)}
        if decoder.real_pixels is None:
            return row
        for name, plane in row.items():
            plane[height:] = plane[:height, width:] = IGNORED if name in decoder.masks else 0
        row[decoder.real_pixels][:height, :width] = True
        return {name: plane[:height, :width] for name, plane in row.items()}

    def columns(self) -> Batch:
        """Return the columns, as lists if the images keep their own sizes and those differ."""
        if self._whole is not None:
            return dict(self._whole)
        lists = {name: [row[name] for row in self._rows] for name in self._rows[0]}
        if len({image.shape for image in lists[self._decoder.column]}) > 1:
            return dict(lists)
        whole = self._placed({name: Field(plane.dtype, plane.shape) for name, plane in self._rows[0].items()})
        return {name: np.stack(planes, out=whole[name]) for name, planes in lists.items()}


def _planes(decoder: Decoder, size: Size) -> Schema:
    """Return the columns that have a value for each pixel, for an image of this size before its padding."""
    size = decoder.padded(size)
    planes = {decoder.column: Field(decoder.dtype, decoder.image_shape(size))}
    planes |= dict.fromkeys(decoder.masks, Field(_INT64, size))
    return planes if decoder.real_pixels is None else planes | {decoder.real_pixels: Field(_BOOL, size)}


def _shape(field: Field) -> tuple[int, ...]:
    return dense_shape(field) or ()


def _holds_files(field: Field) -> bool:
    return (field.dtype.kind in "OS" and not field.shape) or (field.dtype, len(field.shape)) == (_UINT8, 1)


def _may_hold_boxes(field: Field) -> bool:
    return field.dtype.hasobject or (field.dtype.kind in "iuf" and bool(field.shape))


def _rows_of(column: Column) -> list[Any]:
    """Return each row's value. The first that is null is None, and it is an error before any other is needed."""
    rows = list(column)
    if (null := nulls.first_null(column)) is not None:
        rows[null] = None
    return rows


def _class_numbers(value: Any, picture: Picture, upright: bool | None) -> Array:
    if isinstance(value, np.ndarray) and value.ndim == 2:
        numbers, orientation = checked_mask(value, picture.size), UPRIGHT
    else:
        numbers, orientation = read_mask(_contents(value), picture.size, upright is not False)
    fits_as_stored = orientation.swap == picture.orientation.swap or picture.size[0] == picture.size[1]
    if upright is None and orientation != picture.orientation and fits_as_stored:
        raise BadImage(f"has another EXIF orientation than its image, and fits it either way; {_WHICH_WAY}")
    return numbers


def _boxes(value: Any, picture: Picture, upright: bool | None) -> Array:
    boxes = read_boxes(value)
    if upright is None and picture.orientation != UPRIGHT and len(boxes):
        raise BadImage(f"belongs to an image that its EXIF orientation turns; {_WHICH_WAY}")
    return boxes


def _contents(value: Any) -> bytes:
    if isinstance(value, Mapping) and "bytes" in value:  # as Hugging Face stores an image
        if value["bytes"] is None and value.get("path"):
            raise BadImage(f"holds only the path {value['path']!r:.200}; read the files first, with load")
        value = value["bytes"]
    if value is None:
        raise BadImage("is null; leave such rows out with where, or pass skip_errors to the Loader")
    if isinstance(value, str):
        raise BadImage("is a str; Decode needs the bytes of an image file, which load reads from a column of paths")
    if not isinstance(value, bytes | bytearray | memoryview) and getattr(value, "dtype", None) != _UINT8:
        raise BadImage(f"is a {type(value).__name__}; Decode needs the bytes of an image file")
    return bytes(value)
