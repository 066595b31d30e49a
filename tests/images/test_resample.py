"""The resampling kernel against Pillow."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from stoker import _kernels
from tests.images.support import difference, noise


@st.composite
def axes(draw):
    """An image's extent, a span of it in eighths of a pixel, and the result's extent."""
    extent = draw(st.integers(1, 400))
    start = draw(st.integers(0, 8 * extent - 1))
    return extent, start / 8, draw(st.integers(start + 1, 8 * extent)) / 8, draw(st.integers(1, 60))


@given(axes(), axes(), st.booleans())
def test_any_box_is_within_one_level_of_pillow(down, across, turned):
    (height, top, bottom, rows), (width, left, right, columns) = down, across
    image, out = noise(width, height), np.empty((rows, columns, 3), np.uint8)
    if turned:
        out = out.reshape(columns, rows, 3).transpose(1, 0, 2)[::-1, ::-1]
    _kernels.resample(np.asarray(image.convert("RGBX")), top, bottom, left, right, out)
    wanted = image.resize((columns, rows), Image.Resampling.BILINEAR, (left, top, right, bottom))
    assert difference(out, wanted).max() <= 1


@pytest.mark.parametrize("box", [(-1, 4, 0, 4), (0, 4.1, 0, 4), (0, 4, 2, 2), (0, 4, 0, float("nan"))])
def test_a_box_outside_the_image_is_refused(box):
    with pytest.raises(ValueError, match="must lie in the image"):
        _kernels.resample(np.zeros((4, 4, 4), np.uint8), *box, np.empty((2, 2, 3), np.uint8))
