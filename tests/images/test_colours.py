"""Jitter, normalization and the layout."""

import colorsys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageEnhance

import stoker
from stoker import _kernels
from stoker.columns.pixels import colours
from stoker.images import Decode
from tests.images.support import dataset_of, difference, encoded, noise, photograph, with_orientation

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
ENHANCERS = [ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color]


def changed(image, changes):
    out = np.empty((image.height, image.width, 3), np.uint8)
    _kernels.resample(np.asarray(image.convert("RGBX")), 0, image.height, 0, image.width, out, changes)
    return out


def with_hue(pixels, turns):
    def turned(pixel):
        hue, saturation, value = colorsys.rgb_to_hsv(*pixel)
        return colorsys.hsv_to_rgb((hue + turns) % 1, saturation, value)

    return np.apply_along_axis(turned, 2, np.asarray(pixels, float))


@given(st.integers(0, 2), st.floats(0, 2), st.integers(1, 40))
def test_each_change_is_pillows(kind, factor, width):
    image = noise(width, 9)
    # Pillow rounds the grey, and then rounds the result down.
    assert difference(changed(image, [(kind, factor)]), ENHANCERS[kind](image).enhance(factor)).max() <= 1


@given(st.permutations(range(4)), st.lists(st.floats(0.5, 1.5), min_size=4, max_size=4))
def test_changes_follow_one_another_as_in_plain_arithmetic(order, factors):
    pixels = np.array(noise(19, 5))
    pixels[0, :4] = [[0, 0, 0], [255, 255, 255], [9, 9, 200], [200, 200, 9]]
    changes, wanted = [(kind, factors[kind] - (kind == 3)) for kind in order], pixels.astype(float)
    for kind, factor in changes:
        grey = wanted @ [[0.299], [0.587], [0.114]]
        other = (0, grey.mean(), grey, None)[kind]
        wanted = with_hue(wanted, factor) if kind == 3 else (other + (wanted - other) * factor).clip(0, 255)
    assert difference(changed(Image.fromarray(pixels), changes), wanted.round()).max() <= 3


def test_factors_fill_their_bounds_and_come_in_every_order():
    jitter, draws = colours.Jitter(0.2, 0, 1.5, 0.1), np.random.default_rng(0).random((999, colours.DRAWS)).tolist()
    changes = [jitter.changes(one) for one in draws]
    assert len({tuple(dict(one)) for one in changes}) == 6
    factors = np.array([[dict(one)[kind] for kind in (0, 2, 3)] for one in changes])
    assert_allclose([factors.min(0), factors.max(0)], [[0.8, 0, -0.1], [1.2, 2.5, 0.1]], atol=0.02)


def test_jitter_alone_draws_for_each_row_and_cannot_be_cached(tmp_path):
    data = dataset_of(*[encoded(Image.new("RGB", (4, 4), (100, 100, 100)))] * 200).map(Decode(jitter=(0.5, 0, 0)))
    assert np.percentile(data[:]["image"], [0, 50, 100]) == pytest.approx([50, 100, 150], abs=8)
    with pytest.raises(ValueError, match="cannot be cached"):
        data.cache(tmp_path, key="v1")


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
@pytest.mark.parametrize("jitter", [None, (0.4, 0, 0.4), (0.4, 0.4, 0.4, 0.1)])
def test_normalization_and_layout_only_rearrange_the_same_pixels(orientation, jitter):
    data = dataset_of(*[encoded(photograph(50, 40), "JPEG", exif=with_orientation(orientation))] * 6)

    def images(**options):
        decoded = data.map(Decode(size=(21, 37), crop="random", flip=True, **{"jitter": jitter} | options))
        found = decoded[:]["image"]
        assert decoded.schema["image"] == stoker.Field(found.dtype, found.shape[1:]) and found.flags.c_contiguous
        return found

    plain, normalized = images(), images(mean=MEAN, std=np.array(STD))
    assert normalized.dtype == np.float32
    assert_allclose(normalized, (plain / 255 - MEAN) / STD, atol=1e-5)
    assert_allclose(images(mean=0), plain / 255, atol=1e-6)
    assert_array_equal(images(layout="NCHW"), plain.transpose(0, 3, 1, 2))
    assert_allclose(images(layout="NCHW", mean=MEAN, std=STD), normalized.transpose(0, 3, 1, 2), atol=1e-6)
    assert_array_equal(images(jitter=1e-6), images(jitter=None))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mean": (123.675, 116.28, 103.53)}, ValueError, "scale of 0 to 1.*divide"),
        ({"std": 58}, ValueError, "scale of 0 to 1"),
        ({"std": (0.2, 0, 0.2)}, ValueError, "std must be above 0"),
        ({"mean": float("nan")}, ValueError, "scale of 0 to 1"),
        ({"mean": (0.5, 0.5)}, TypeError, "red, green and blue"),
        ({"jitter": True}, TypeError, "brightness, contrast"),
        ({"jitter": -0.1}, ValueError, "jitter must have"),
        ({"jitter": (0, 0, 0, 0.6)}, ValueError, "hue from 0 to 0.5"),
        ({"layout": "CHW"}, ValueError, "'NHWC', 'NCHW'"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        Decode(**options)
