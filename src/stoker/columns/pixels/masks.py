"""The class numbers in a segmentation mask, and a crop of them by nearest neighbour."""

from typing import Any

import numpy as np

from stoker import _kernels
from stoker.columns.arrays import Array, Indices
from stoker.columns.pixels import opening
from stoker.columns.pixels.crops import Crop, Size, Span
from stoker.columns.pixels.opening import BadImage, explained, in_words
from stoker.columns.pixels.orientation import Turn

# PyTorch's losses skip this class. It is what masks are padded with.
IGNORED = -100
_BY_HAND = "make a 2-D array of class numbers from it in map_rows, and give Decode that"
# A centre that lies on the edge between two pixels belongs to the second, however it has been rounded.
_TIE = 1e-7


def read_mask(data: bytes, size: Size, upright: bool) -> tuple[Array, Turn]:
    """Return a file's numbers and its orientation. It takes no memory unless it has as many pixels as `size`."""
    image = opening.open_header(data)
    if sorted(image.size) != sorted(size):
        _require_size((image.height, image.width), size)
    if _is_lossy(image, data):
        raise BadImage(
            f"is a {image.format}, whose compression may have changed its class numbers; use a PNG, or {_BY_HAND}"
        )
    with explained():
        top = _highest_stored(image)
        orientation, turn = opening.load(image, upright)
        numbers = _one_channel(image, top)
        if image.mode in ("P", "PA"):
            _require_sound_palette(image, numbers)
    return checked_mask(turn.of(_as_stored(numbers, image, top)), size), orientation


def checked_mask(numbers: Array, size: Size) -> Array:
    """Return a 2-D array as one that `draw_mask` takes."""
    _require_size(numbers.shape, size)
    if numbers.dtype in (np.uint8, np.uint16):
        return numbers
    if numbers.dtype.kind in "biuf" and not np.ma.is_masked(numbers):
        with np.errstate(invalid="ignore"):
            whole = numbers.astype(np.int64)
        if np.array_equal(whole, numbers):
            return whole
    raise BadImage("has values that are not whole numbers, so they are no classes; round them in map_rows")


def draw_mask(numbers: Array, crop: Crop, out: Array) -> None:
    """Give each pixel of `out` the number that lies under its centre."""
    rows, columns = map(_nearest, crop.box, crop.size)
    _kernels.pick(numbers, rows, columns[::-1].copy() if crop.flip else columns, out)


def _nearest(span: Span, count: int) -> Indices:
    centres: Array = span.start + np.arange(0.5, count) * (span.length / count) + _TIE
    return centres.clip(0, span.pixels.stop - 1).astype(np.int64)


def _require_size(own: tuple[int, ...], size: Size) -> None:
    if own != size:
        fix = "give them one size"
        if own == size[::-1]:
            fix = "if the mask takes no account of the image's EXIF orientation, pass upright=False"
        raise BadImage(f"is {in_words((own[0], own[1]))}, and its image is {in_words(size)}; {fix}")


def _is_lossy(image: Any, data: bytes) -> bool:
    if image.format == "TIFF":
        return "jpeg" in image.info["compression"]
    if image.format == "WEBP":
        # The chunk of the pixels follows any others.
        at = 12
        while data[at : at + 4] not in (b"VP8 ", b"VP8L", b""):
            length = int.from_bytes(data[at + 4 : at + 8], "little")
            at += 8 + length + length % 2
        return data[at : at + 4] != b"VP8L"
    return image.format not in ("PNG", "BMP", "GIF", "PPM")


def _highest_stored(image: Any) -> int | None:
    """Return the number that Pillow stretches or shrinks to white, if the file says. Loading forgets it."""
    if image.format == "TIFF":
        return int(2 ** image.tag_v2.get(opening.TIFF_BITS, (1,))[0] - 1)
    if image.format not in ("PNG", "PPM"):
        return None
    decoder, _, _, arguments = image.tile[0]
    if decoder.startswith("ppm") and image.mode != "1":
        return int(arguments[-1])
    return {"L;2": 3, "L;4": 15, "LA;16B": 65535, "RGB;16B": 65535, "RGBA;16B": 65535}.get(arguments)


def _one_channel(image: Any, top: int | None) -> Array:
    numbers = np.asarray(image)
    if numbers.ndim == 2:
        return numbers
    if (top or 0) > 255:
        raise BadImage(f"has several channels of 16 bits, of which Pillow reads only 8; save it as grey, or {_BY_HAND}")
    first = numbers[..., 0]
    if image.mode.endswith("A") and np.ptp(numbers[..., -1]) and (numbers[..., :-1] == numbers[0, 0, :-1]).all():
        raise BadImage(
            f"has one colour, and differs only in its alpha channel; save that channel as a grey PNG, or {_BY_HAND}"
        )
    is_grey = image.mode.startswith("RGB") and all(np.array_equal(first, numbers[..., other]) for other in (1, 2))
    if not is_grey and image.mode not in ("LA", "PA"):
        raise BadImage(f"has colours, and no palette that would number them; {_BY_HAND}")
    return first


def _require_sound_palette(image: Any, positions: Array) -> None:
    """Raise if the positions may not be the classes. To save room, writers number each file's colours anew."""
    palette = np.array(image.getpalette() or (), np.uint8).reshape(-1, 3)
    if (palette != palette[:, :1]).any():
        if image.format == "GIF" and len(palette) < 256:
            raise BadImage(
                "is a GIF with a shortened palette, whose positions may differ from file to file; save the original "
                f"as a PNG, or {_BY_HAND}"
            )
    elif palette.any():  # a palette that is all black says nothing
        moved = np.flatnonzero(palette[:, 0] != np.arange(len(palette)))
        if len(used := moved[np.isin(moved, positions)]):
            raise BadImage(
                f"has a grey palette with the level {palette[used[0], 0]} at position {used[0]}, and either could be "
                f'the class; if the levels are, save it as a PNG after Pillow\'s convert("L"), or else {_BY_HAND}'
            )


def _as_stored(numbers: Array, image: Any, top: int | None) -> Array:
    """Undo what Pillow does so that a file looks right."""
    if image.mode in ("P", "PA", "F"):
        return numbers
    tags = image.tag_v2 if image.format == "TIFF" else {}
    if tags.get(opening.TIFF_PHOTOMETRIC) == opening.WHITE_IS_ZERO and image.mode in ("1", "L"):
        numbers = ~numbers
    if image.mode == "1":
        return numbers.view(np.uint8).astype(bool)
    if opening.SIGNED in tags.get(opening.TIFF_SAMPLE_FORMAT, ()):
        return numbers.view(np.int8) if numbers.dtype == np.uint8 else numbers
    if tags and image.mode == "I":
        return numbers.view(np.uint32)
    white = 255 if numbers.dtype == np.uint8 else 65535
    if top is None or top == white or (tags and top > 255):
        return numbers
    stored: Array = np.rint(numbers * (top / white))
    return stored.astype(np.uint16)
