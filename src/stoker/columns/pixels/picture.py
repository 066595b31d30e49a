"""One encoded image: its size from the header, and then its pixels."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker import _kernels
from stoker.columns.arrays import Array
from stoker.columns.pixels import headers, opening
from stoker.columns.pixels.colours import Change, Normalization
from stoker.columns.pixels.crops import Crop, Size
from stoker.columns.pixels.opening import BadImage, explained, libraries
from stoker.columns.pixels.orientation import UPRIGHT, jpeg_turn

# libjpeg only warns of these, and makes up the pixels that are lost.
_LOST_PIXELS = re.compile("premature end of data|bad Huffman code|bad arithmetic code|instead of RST")
# In a smaller JPEG, the size of the result does not tell libjpeg's scales apart.
_LEAST_SCALED = 64


class Picture:
    """Takes no memory for pixels unless there are at most `most_pixels`. Whatever is wrong raises `BadImage`."""

    def __init__(self, data: bytes, most_pixels: int, upright: bool) -> None:
        self._data, self._image = data, None
        is_jpeg = data.startswith(headers.JPEG)
        frame = headers.jpeg_frame(headers.jpeg_segments(data) if is_jpeg else ())
        if frame.bits != 8:
            raise BadImage(f"is a JPEG of {frame.bits} bits, and only those of 8 are read; decode it with map_rows")
        stored = self._plain_jpeg_size() if is_jpeg else None
        if stored is None:
            self._image = image = opening.open_header(data)
            stored = image.height, image.width
        opening.require_within(stored, most_pixels)
        if is_jpeg:
            self.orientation = self._turn = jpeg_turn(headers.jpeg_segments(data)) if upright else UPRIGHT
        else:
            self.orientation, self._turn = opening.load(image, upright)
            stored = image.height, image.width
        self._can_shrink = frame.can_shrink and max(stored) >= _LEAST_SCALED
        self._stored: Size = stored
        self.size: Size = stored[::-1] if self._turn.swap else stored

    def draw(self, crop: Crop, changes: Sequence[Change], normalization: Normalization | None, out: Array) -> None:
        """Fill `out`, which is height × width × 3, with a crop of the picture."""
        turn, (height, width) = self._turn, self._stored
        rows, columns = crop.box[::-1] if turn.swap else crop.box
        rows = rows.mirrored(height) if turn.rows else rows
        columns = columns.mirrored(width) if turn.columns else columns
        out = out.transpose(1, 0, 2) if turn.swap else out
        spare = min(rows.length / out.shape[0], columns.length / out.shape[1])
        # libjpeg has other scales too, which are slower than none.
        factor = next((by for by in (8, 4, 2) if by <= spare), 1) if self._can_shrink else 1
        with explained():
            pixels, factor = self._pixels(factor)
        rows, columns = rows.shrunk(factor), columns.shrunk(factor)
        if crop.cut_first:
            pixels, rows, columns = pixels[rows.pixels, columns.pixels], rows.within_pixels(), columns.within_pixels()
        turn = turn.flipped() if crop.flip else turn
        out = out[:: -1 if turn.rows else 1, :: -1 if turn.columns else 1]
        _kernels.resample(pixels, *rows, *columns, out, changes, *(normalization or ()))

    def _plain_jpeg_size(self) -> Size | None:
        try:
            height, width, colours, _ = libraries()[0].decode_jpeg_header(self._data)
        except (ValueError, KeyError):  # the second is for a rare subsampling
            return None
        return (height, width) if colours in ("YCbCr", "Gray", "RGB") else None

    def _pixels(self, factor: int) -> tuple[Array, int]:
        """Return the stored pixels as RGBX, and how many times smaller they are: `factor`, if the format allows."""
        height, width = self._stored
        if self._image is None:
            least = {"min_height": -(-height // factor), "min_width": -(-width // factor)} if factor > 1 else {}
            try:
                return libraries()[0].decode_jpeg(self._data, "RGBX", **least), factor
            except ValueError as error:
                # Pillow reads on past harmless oddities, such as bytes between segments.
                if _LOST_PIXELS.search(str(error)):
                    raise
        image = self._image or opening.open_header(self._data)
        drafted = factor > 1 and image.draft(None, (width // factor, height // factor))
        return _as_rgbx(image), round(width / drafted[1][2]) if drafted else 1


def _as_rgbx(image: Any) -> Array:
    tags = image.tag_v2 if image.format == "TIFF" else {}
    deep = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
    # Pillow takes signed bytes for unsigned ones.
    if (image.mode in ("I", "F") and not deep) or opening.SIGNED in tags.get(opening.TIFF_SAMPLE_FORMAT, ()):
        raise BadImage("has signed, 32-bit or float values, which have no set range; decode it with map_rows")
    if deep:
        # Pillow's own conversion clips these to 255, and it honours WhiteIsZero only up to 8 bits.
        grey = (np.asarray(image) >> (tags.get(opening.TIFF_BITS, (16,))[0] - 8)).astype(np.uint8)
        is_inverted = tags.get(opening.TIFF_PHOTOMETRIC) == opening.WHITE_IS_ZERO
        image = libraries()[1].fromarray(~grey if is_inverted else grey)
    image.info.pop("transparency", None)
    image = image if image.mode == "RGB" else image.convert("RGB")
    return np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8).reshape(image.height, image.width, 4)
