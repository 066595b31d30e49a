"""One encoded image: its size from the header, and then its pixels."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import numpy as np

from stoker import _kernels
from stoker.arguments import need
from stoker.columns.arrays import Array
from stoker.columns.pixels.crops import Box, Size
from stoker.columns.pixels.orientation import EXIF_TAG, UPRIGHT, jpeg_turn, turn_for

# Pillow knows more, and opens some of them by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
# libjpeg only warns of these, and makes up the pixels that are lost.
_LOST_PIXELS = re.compile("premature end of data|bad Huffman code|bad arithmetic code|instead of RST")
_TIFF_BITS, _TIFF_PHOTOMETRIC, _TIFF_SAMPLE_FORMAT = 258, 262, 339
_WHITE_IS_ZERO, _SIGNED = 0, 2
# In a smaller JPEG, the size of the result does not tell libjpeg's scales apart.
_LEAST_SCALED = 64


class BadImage(Exception):
    """Its text follows the words that name the image."""


@cache
def libraries() -> tuple[Any, Any, list[str]]:
    """Return simplejpeg, Pillow's `Image`, and the formats that this build of it may open."""
    jpeg, pillow = (need(module, "images", "pillow simplejpeg") for module in ("simplejpeg", "PIL.Image"))
    pillow.init()
    return jpeg, pillow, [name for name in _FORMATS if name in pillow.OPEN]


class Picture:
    """Takes no memory for pixels unless there are at most `most_pixels`. Whatever is wrong raises `BadImage`."""

    def __init__(self, data: bytes, most_pixels: int) -> None:
        self._data, self._image = data, None
        self._is_jpeg = data.startswith(b"\xff\xd8\xff")
        stored = self._plain_jpeg_size() if self._is_jpeg else None
        if stored is None:
            self._image = image = self._open()
            stored = image.height, image.width
        if stored[0] * stored[1] > most_pixels:
            raise BadImage(
                f"is {stored[1]:,} × {stored[0]:,} pixels, over the limit of {most_pixels:,}; if it is sound, "
                "raise max_pixels"
            )
        if self._is_jpeg:
            self._turn = jpeg_turn(data)
        else:
            # A PNG may keep its EXIF after the pixels, and loading turns a TIFF upright.
            with _explained():
                image.load()
            stored, self._turn = (image.height, image.width), UPRIGHT
            with suppress(Exception):
                self._turn = turn_for(image.getexif().get(EXIF_TAG))
        self._stored: Size = stored
        self.size: Size = stored[::-1] if self._turn.swap else stored

    def draw(self, box: Box, flip: bool, out: Array) -> None:
        """Fill `out`, which is height × width × 3, with a box of the upright picture."""
        turn, (height, width) = self._turn, self._stored
        rows, columns = box[::-1] if turn.swap else box
        rows = rows.mirrored(height) if turn.rows else rows
        columns = columns.mirrored(width) if turn.columns else columns
        out = out.transpose(1, 0, 2) if turn.swap else out
        spare = min(rows.length / out.shape[0], columns.length / out.shape[1])
        # libjpeg has other scales too, which are slower than none.
        factor = next((by for by in (8, 4, 2) if by <= spare), 1) if max(height, width) >= _LEAST_SCALED else 1
        with _explained():
            pixels, factor = self._pixels(factor)
        turn = turn.flipped() if flip else turn
        out = out[:: -1 if turn.rows else 1, :: -1 if turn.columns else 1]
        _kernels.resample(pixels, *rows.shrunk(factor), *columns.shrunk(factor), out)

    def _plain_jpeg_size(self) -> Size | None:
        try:
            height, width, colours, _ = libraries()[0].decode_jpeg_header(self._data)
        except (ValueError, KeyError):  # the second is for a rare subsampling
            return None
        return (height, width) if colours in ("YCbCr", "Gray", "RGB") else None

    def _open(self) -> Any:
        _, pillow, formats = libraries()
        if not self._data:
            raise BadImage("is empty; replace it, or pass skip_errors to the Loader")
        with _explained():
            return pillow.open(io.BytesIO(self._data), formats=formats)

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
        image = self._image or self._open()
        drafted = self._is_jpeg and factor > 1 and image.draft(None, (width // factor, height // factor))
        return _as_rgbx(image), round(width / drafted[1][2]) if drafted else 1


def _as_rgbx(image: Any) -> Array:
    tags = image.tag_v2 if image.format == "TIFF" else {}
    deep = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
    # Pillow takes signed bytes for unsigned ones.
    if (image.mode in ("I", "F") and not deep) or _SIGNED in tags.get(_TIFF_SAMPLE_FORMAT, ()):
        raise BadImage("has signed, 32-bit or float values, which have no set range; decode it with map_rows")
    if deep:
        # Pillow's own conversion clips these to 255, and it honours WhiteIsZero only up to 8 bits.
        grey = (np.asarray(image) >> (tags.get(_TIFF_BITS, (16,))[0] - 8)).astype(np.uint8)
        image = libraries()[1].fromarray(~grey if tags.get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO else grey)
    image.info.pop("transparency", None)
    image = image if image.mode == "RGB" else image.convert("RGB")
    return np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8).reshape(image.height, image.width, 4)


@contextmanager
def _explained() -> Iterator[None]:
    """Turn a decoder's failure into a `DataError`. Decoders raise every kind of exception for a damaged file."""
    try:
        yield
    except (BadImage, MemoryError):
        raise
    except Exception as error:
        _, pillow, formats = libraries()
        if isinstance(error, pillow.DecompressionBombError | pillow.DecompressionBombWarning):
            raise BadImage(
                f"has more pixels than Pillow's limit of {pillow.MAX_IMAGE_PIXELS:,}; if it is sound, raise "
                "PIL.Image.MAX_IMAGE_PIXELS and max_pixels"
            ) from None
        cause = f"is damaged or cut short ({error})"
        if isinstance(error, pillow.UnidentifiedImageError):
            cause = f"has a damaged header, or is in none of the formats {', '.join(formats)}"
        raise BadImage(f"{cause}; replace it, or pass skip_errors to the Loader") from error
