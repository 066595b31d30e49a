"""Which part of an image is kept. Sizes are (height, width), and the rules are those of torchvision's transforms."""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

Size: TypeAlias = tuple[int, int]
_TRIES = 10
# How many numbers `random_crop` is given.
DRAWS = 2 + 2 * _TRIES


class Span(NamedTuple):
    """A stretch of one axis, in pixels. Pixel i covers `i` to `i + 1`."""

    start: float
    stop: float

    @property
    def length(self) -> float:
        return self.stop - self.start

    def mirrored(self, extent: int) -> "Span":
        return Span(extent - self.stop, extent - self.start)

    def shrunk(self, factor: int) -> "Span":
        return Span(self.start / factor, self.stop / factor)

    @property
    def pixels(self) -> slice:
        """The pixels that it covers, if only in part."""
        return slice(math.floor(self.start), math.ceil(self.stop))

    def within_pixels(self) -> "Span":
        """Return the same stretch, measured from the first of its `pixels`."""
        return Span(self.start - self.pixels.start, self.stop - self.pixels.start)


Box: TypeAlias = tuple[Span, Span]


class Crop(NamedTuple):
    """What one row's image, masks and boxes all go through: `box` is resized to `size`, and then perhaps mirrored."""

    box: Box
    size: Size
    flip: bool
    # Whether the box is cut out before it is resized, so that the pixels around it have no part in its edges.
    cut_first: bool = False


def whole(image: Size) -> Box:
    return Span(0, image[0]), Span(0, image[1])


def resized(image: Size, shorter: int, longest: int | None) -> Size:
    """Return the size in which an image's shorter side is `shorter`, or less if the other would exceed `longest`."""
    longer = shorter * max(image) // min(image)
    if longest is not None and longer > longest:
        shorter, longer = max(longest * shorter // longer, 1), longest
    return (longer, shorter) if image[0] > image[1] else (shorter, longer)


def center_crop(image: Size, size: Size, shorter: int | None) -> Box:
    """Return what is left by resizing and then cutting out `size`.

    The image's shorter side is resized to `shorter`, or else the image is made just large enough.
    """
    if shorter is not None:
        new, old = shorter, min(image)
    else:
        new, old = (size[0], image[0]) if size[0] * image[1] >= size[1] * image[0] else (size[1], image[1])

    def middle(extent: int, kept: int) -> Span:
        scaled = extent * new // old
        start = round((scaled - kept) / 2)
        return Span(start * extent / scaled, (start + kept) * extent / scaled)

    return middle(image[0], size[0]), middle(image[1], size[1])


def random_crop(image: Size, scale: tuple[float, float], ratio: tuple[float, float], draws: Sequence[float]) -> Box:
    """Return a box with a share of the area within `scale`, and a width over height within `ratio`.

    `draws` are uniform from 0 to 1. If no try fits, it is the largest such box in the middle.
    """
    height, width = image
    for at in range(2, DRAWS, 2):
        area = height * width * (scale[0] + (scale[1] - scale[0]) * draws[at])
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** draws[at + 1]
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = int(draws[0] * (height - rows + 1)), int(draws[1] * (width - columns + 1))
            break
    else:
        rows, columns = min(max(round(width / ratio[0]), 1), height), min(max(round(height * ratio[1]), 1), width)
        top, left = (height - rows) // 2, (width - columns) // 2
    return Span(top, top + rows), Span(left, left + columns)
