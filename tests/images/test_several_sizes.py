"""Images that keep their shapes, and their padding."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import stoker
from stoker.images import Decode
from tests.images.support import dataset_of, decoded, difference, encoded, noise

SIZES = [(5, 7), (8, 8), (9, 3), (5, 7), (2, 7), (13, 17)]


def numbers(height, width):
    return np.arange(height * width, dtype=np.uint8).reshape(height, width)


def pairs(sizes=SIZES):
    rows = [{"image": encoded(noise(*size[::-1])), "mask": encoded(Image.fromarray(numbers(*size)))} for size in sizes]
    return stoker.from_arrays(rows)


def assert_padded(batch, multiple):
    sizes = [(real.any(axis=1).sum(), real.any(axis=0).sum()) for real in batch["image_mask"]]
    whole = -(-np.max(sizes, axis=0) // multiple) * multiple
    assert batch["image_mask"].dtype == bool and set(sizes) <= set(SIZES)
    for at, size in enumerate(sizes):
        after = [(0, more) for more in whole - size]
        assert_array_equal(batch["image_mask"][at], np.pad(np.ones(size, bool), after))
        assert_array_equal(batch["mask"][at], np.pad(numbers(*size).astype(int), after, constant_values=-100))
        image = batch["image"][at]
        if image.dtype == np.uint8:
            assert_array_equal(image, np.pad(noise(*size[::-1]), [*after, (0, 0)]))
        else:
            wanted = np.asarray(noise(*size[::-1])).transpose(2, 0, 1) / 255 - 0.5
            assert_allclose(image, np.pad(wanted, [(0, 0), *after]), atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"layout": "NCHW", "mean": 0.5}])
@pytest.mark.parametrize("multiple", [1, 4])
@pytest.mark.parametrize("batch_size", [1, 2, 6])
def test_a_batch_is_padded_to_a_multiple_with_a_mask_of_its_real_pixels(batch_size, multiple, options):
    batches = list(stoker.Loader(pairs().map(Decode(masks=["mask"], multiple_of=multiple, **options)), batch_size))
    assert sum(batch["image_mask"].sum() for batch in batches) == sum(map(np.prod, SIZES))
    for batch in batches:
        assert_padded(batch, multiple)


@pytest.mark.parametrize("options", [{}, {"layout": "NCHW", "mean": 0.5}])
def test_parts_of_several_sizes_can_be_joined_after_decoding(options):
    parts = [pairs([size] * 2).map(Decode(masks=["mask"], multiple_of=2, **options)) for size in SIZES]
    for data in (stoker.concat(parts), stoker.mix(parts, [1] * 6), stoker.concat(parts[3:5])):
        for batch in stoker.Loader(data, 3, shuffle=True):
            assert_padded(batch, 2)


def test_a_mask_is_never_padded_with_a_class_unless_pad_names_one():
    data = pairs().map(Decode(masks=["mask"])).rename({"mask": "target"})
    (batch,) = stoker.Loader(data, 6)
    assert (batch["target"] != -100).sum() == sum(map(np.prod, SIZES))
    (batch,) = stoker.Loader(data, 6, collate_fn=stoker.Pad({"target": 255}))
    assert batch["target"][0, -1, -1] == 255
    (batch,) = stoker.Loader(pairs().map(Decode(masks=["mask"], size=4)), 8, collate_fn=stoker.Pad(fill_batch=True))
    assert (batch["mask"][6:] == -100).all()


def test_a_fixed_size_is_padded_too_and_its_schema_is_known():
    data = pairs().map(Decode(masks=["mask"], size=(5, 7), multiple_of=4))
    assert {name: field.shape for name, field in data.schema.items()} == {
        "image": (8, 8, 3),
        "mask": (8, 8),
        "image_mask": (8, 8),
    }
    assert_padded(data[[0, 3]], 4)
    assert data.select("image_mask")[0]["image_mask"].sum() == 35


@pytest.mark.parametrize(
    ("size", "max_size", "wanted"),
    [((30, 47), None, (20, 31)), ((47, 30), 25, (25, 16)), ((9, 9), 25, (20, 20)), ((1, 900), 25, (1, 25))],
)
def test_resize_without_a_size_keeps_the_shape(size, max_size, wanted):
    image = noise(*size[::-1])
    got = decoded(encoded(image), resize=20, max_size=max_size)
    assert difference(got, image.resize(wanted[::-1], Image.Resampling.BILINEAR)).max() <= 1


def test_a_result_over_the_limit_is_refused():
    with pytest.raises(stoker.DataError, match="would be resized to 8,000,000 × 800 pixels, over the limit"):
        decoded(encoded(noise(10_000, 1)), resize=800)


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(ValueError, match="max_size goes with resize"):
        Decode(size=8, resize=8, max_size=9)
    with pytest.raises(ValueError, match="max_size must be at least 8"):
        Decode(resize=8, max_size=7)
    with pytest.raises(ValueError, match="would add the column 'image_mask'"):
        dataset_of(b"").with_index("image_mask").map(Decode(multiple_of=2))
