"""Bilinear resizing with antialiasing."""

import numpy as np

from stoker.columns.arrays import Array
from stoker.columns.pixels.crops import Box


def resample(pixels: Array, box: Box, mirror: bool, out: Array) -> None:
    """Fills `out`, which is RGB, with a box of `pixels`, which are RGBX. `mirror` reverses the columns."""
    from PIL import Image

    (top, bottom), (left, right) = box
    image = Image.frombuffer("RGBX", (pixels.shape[1], len(pixels)), pixels, "raw", "RGBX", 0, 1)
    image = image.resize((out.shape[1], len(out)), Image.Resampling.BILINEAR, (left, top, right, bottom))
    if mirror:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    out[...] = np.frombuffer(image.tobytes("raw", "RGB"), np.uint8).reshape(out.shape)
