"""Opening an image with Pillow, within limits, and explaining what goes wrong."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from stoker.arguments import need
from stoker.columns.pixels import headers
from stoker.columns.pixels.crops import Size
from stoker.columns.pixels.orientation import EXIF_TAG, UPRIGHT, Turn, turn_for

# Pillow knows more, and opens some of them by running another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
TIFF_BITS, TIFF_PHOTOMETRIC, TIFF_SAMPLE_FORMAT, _TIFF_PLANAR = 258, 262, 339, 284
WHITE_IS_ZERO, SIGNED = 0, 2
# Pillow counts the bits of a row in 31 bits, and a pixel may have 64.
_WIDEST = 33_000_000
SKIP = "replace it, or pass skip_errors to the Loader"


class BadImage(Exception):
    """Its text follows the words that name the image, the mask or the boxes."""


@cache
def libraries() -> tuple[Any, Any, list[str]]:
    """Return simplejpeg, Pillow's `Image`, and the formats that this build of it may open."""
    jpeg, pillow = (need(module, "images", "pillow simplejpeg") for module in ("simplejpeg", "PIL.Image"))
    pillow.init()
    return jpeg, pillow, [name for name in _FORMATS if name in pillow.OPEN]


def in_words(size: Size) -> str:
    return f"{size[1]:,} × {size[0]:,} pixels"


def require_within(size: Size, most_pixels: int, verb: str = "is") -> None:
    if size[0] * size[1] > most_pixels:
        raise BadImage(f"{verb} {in_words(size)}, over the limit of {most_pixels:,}; if it is sound, raise max_pixels")


def open_header(data: bytes) -> Any:
    """Return Pillow's image, with no pixels read yet."""
    _, pillow, formats = libraries()
    if not data:
        raise BadImage(f"is empty; {SKIP}")
    if data.startswith(headers.PNG):
        data = headers.png_without_metadata(data)
    with explained():
        try:
            image = pillow.open(io.BytesIO(data), formats=formats)
        except pillow.UnidentifiedImageError as error:
            if data.startswith(_TIFF_STARTS):
                raise BadImage(
                    "is a TIFF with a damaged header, or with bands or a sample type that Pillow cannot read; "
                    "decode it with tifffile in map_rows"
                ) from error
            raise BadImage(
                f"has a damaged header, or is in none of the formats {', '.join(formats)}; {SKIP}"
            ) from error
    if image.width > _WIDEST:
        raise BadImage(f"is {image.width:,} pixels wide, over the limit of {_WIDEST:,} for one row; {SKIP}")
    return image


def load(image: Any, upright: bool) -> tuple[Turn, Turn]:
    """Read the pixels. Return the file's orientation and the turn that is left to make, to obey or to ignore it."""
    is_tiff = image.format == "TIFF"
    # Loading turns a TIFF upright, and a PNG may keep its EXIF after the pixels.
    applied = _orientation(image) if is_tiff else UPRIGHT
    with explained():
        if is_tiff:
            _widen_planes(image)
        image.load()
    if not upright:
        return UPRIGHT, applied.undone()
    left = _orientation(image)
    return applied if is_tiff else left, left


def _orientation(image: Any) -> Turn:
    with suppress(Exception):
        return turn_for(image.getexif().get(EXIF_TAG))
    return UPRIGHT


def _widen_planes(tiff: Any) -> None:
    """Correct Pillow, which takes the planes of an uncompressed TIFF for 8 bits even if they have 16."""
    tags = tiff.tag_v2
    if tags.get(_TIFF_PLANAR) != 2 or tags.get(TIFF_BITS, (1,))[0] != 16 or tiff.use_load_libtiff:
        return
    order = "B" if tags.prefix == b"MM" else "" if tiff.mode.startswith("I") else "L"
    depth = f";16{order}{'S' if tiff.mode == 'I' else ''}"
    for at, tile in enumerate(tiff.tile):
        band, *rest = tile[3]
        # A tile is a named tuple from Pillow 11 on.
        tiff.tile[at] = getattr(tile, "_make", tuple)((*tile[:3], (band + depth, *rest)))


@contextmanager
def explained() -> Iterator[None]:
    """Turn a decoder's failure into a `BadImage`. Decoders raise every kind of exception for a damaged file."""
    try:
        yield
    except (BadImage, MemoryError):
        raise
    except Exception as error:
        pillow = libraries()[1]
        if isinstance(error, pillow.DecompressionBombError | pillow.DecompressionBombWarning):
            raise BadImage(
                f"has more pixels than Pillow's limit of {pillow.MAX_IMAGE_PIXELS:,}; if it is sound, raise "
                "PIL.Image.MAX_IMAGE_PIXELS and max_pixels"
            ) from None
        raise BadImage(f"is damaged or cut short ({error}); {SKIP}") from error
