"""Masks and boxes that could be read in two ways, and masks whose way to the loader is not plain."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import stoker
from stoker.images import Decode
from tests.images.support import encoded, noise, with_orientation

# Images that differ only in height may become a `Ragged`, which is padded by other code.
UNEVEN = pytest.mark.parametrize("sizes", [[(5, 7), (8, 3)], [(5, 7), (8, 7)]], ids=["both sides", "height"])


def pairs(sizes, **options):
    rows = [
        {"image": encoded(noise(*size[::-1])), "mask": np.full(size, 3, np.uint8), "boxes": [[0, 0, 2, 2]]}
        for size in sizes
    ]
    return stoker.from_arrays(rows).map(Decode(masks=["mask"], **options))


def first_batch(data, pad=None, size=2):
    (batch,) = stoker.Loader(data, size, collate_fn=pad)
    return batch


def decoded(mask, image=None, **options):
    row = {"image": image or encoded(noise(8, 6)), "mask": mask}
    return stoker.from_arrays([row]).map(Decode(masks=["mask"], **options))[0]


def stripes(*classes):
    return np.resize(np.uint8(classes), (6, 8))


@UNEVEN
def test_a_cached_mask_is_not_padded_with_a_class(sizes, tmp_path):
    for _ in ("made", "found"):
        data = pairs(sizes).rename({"mask": "y"}).cache(tmp_path, key="k")
        assert set(np.unique(first_batch(data)["y"])) == {-100, 3}
    again = pickle.loads(pickle.dumps(data.select("y").rename({"y": "z"}).cache(tmp_path, key="again")))
    assert set(np.unique(first_batch(again)["z"])) == {-100, 3}


@UNEVEN
@pytest.mark.parametrize("way", ["map", "rows", "unsigned", "then cache", "after cache"])
def test_a_mask_that_a_map_renames_needs_a_value(sizes, way, tmp_path):
    def renamed(given):
        return {"x": given["image"], "y": given["mask"]}

    data = pairs(sizes).cache(tmp_path, key="k") if way == "after cache" else pairs(sizes)
    data = data.map_rows(renamed) if way == "rows" else data.map(renamed)
    data = data.cast({"y": "uint8"}) if way == "unsigned" else data
    data = data.cache(tmp_path, key="k") if way == "then cache" else data
    with pytest.raises(ValueError, match=r'Pad\(\{"y": '):
        first_batch(data)
    for value in (0, 255):
        assert set(np.unique(first_batch(data, stoker.Pad({"y": value}))["y"])) == {value, 3}


def test_a_short_batch_of_renamed_masks_is_not_filled_with_a_class():
    data = pairs([(4, 4)]).map(lambda batch: {"y": batch["mask"]})
    with pytest.raises(ValueError, match="may be a segmentation mask"):
        first_batch(data, stoker.Pad(fill_batch=True))


def test_integers_that_no_decode_made_are_padded_with_zero():
    grids = stoker.from_arrays({"grid": [np.ones((2, 3), int), np.ones((3, 2), int)]})
    for data in (grids.map(dict), stoker.zip([grids, pairs([(2, 3), (3, 2)])])):
        assert set(np.unique(first_batch(data)["grid"])) == {0, 1}


@UNEVEN
def test_left_padding_never_shifts_images_from_under_their_boxes(sizes, tmp_path):
    data, left = pairs(sizes, boxes="boxes"), stoker.Pad(side="left")
    for one in (data, data.map(dict).select("image", "boxes"), data.cache(tmp_path, key="k")):
        with pytest.raises(ValueError, match="and not their boxes"):
            first_batch(one, left)
    assert first_batch(pairs(sizes, boxes="boxes", size=4), left)["image"].shape == (2, 4, 4, 3)
    assert first_batch(pairs(sizes), left)["mask"][0, 0, 0] == -100


def test_pads_options_point_to_decodes_for_images():
    with pytest.raises(stoker.DataError, match=r"for images, use Decode\(multiple_of=\.\.\.\)"):
        first_batch(pairs([(5, 7), (8, 3)]), stoker.Pad(multiple_of=4))


@UNEVEN
def test_uneven_masks_can_be_cast(sizes, tmp_path):
    for data in (pairs(sizes), pairs(sizes).cache(tmp_path, key="k")):
        wanted = first_batch(data)["mask"].astype(np.int8)
        assert_array_equal(first_batch(data.cast({"mask": "int8"}))["mask"], wanted, strict=True)
    wide = stoker.from_arrays({"mask": [np.ones((2, 3), int), np.full((3, 2), 300)]})
    with pytest.raises(stoker.DataError, match="holds 300 in row 1"):
        wide.cast({"mask": "uint8"})[:]


def with_palette(numbers, palette):
    image = Image.fromarray(numbers)
    image.putpalette(bytes(palette))
    return image


@pytest.mark.parametrize("classes", [(0, 2), (0, 7), (7,), (0, 255)])
def test_a_grey_palette_that_was_renumbered_is_refused(classes):
    positions = with_palette(stripes(*range(len(classes))), np.repeat(np.uint8(classes), 3))
    for mask in (encoded(Image.fromarray(stripes(*classes)), "GIF"), encoded(positions), encoded(positions, "TIFF")):
        with pytest.raises(stoker.DataError, match=f"grey palette with the level {classes[-1]} .*convert"):
            decoded(mask)


def test_a_gif_whose_colours_were_renumbered_is_refused():
    mask = with_palette(stripes(0, 7), np.random.default_rng(0).bytes(768))
    with pytest.raises(stoker.DataError, match="GIF with a shortened palette"):
        decoded(encoded(mask, "GIF", optimize=True))


def test_a_palette_with_one_reading_is_kept():
    numbers = stripes(0, 1, 2)
    grey, black = Image.fromarray(numbers), with_palette(numbers, bytes(768))
    for mask in (encoded(grey, "GIF"), encoded(grey.convert("P")), encoded(black)):
        assert_array_equal(decoded(mask)["mask"], numbers)


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize("colour", ["black", "white", "red"])
def test_a_mask_that_is_only_in_alpha_is_refused(mode, colour):
    mask = Image.new(mode, (8, 6), colour)
    mask.putalpha(Image.fromarray(stripes(0, 255)))
    with pytest.raises(stoker.DataError, match="only in its alpha channel"):
        decoded(encoded(mask))


def test_alpha_beside_classes_is_dropped():
    mask = Image.fromarray(stripes(0, 4)).convert("RGBA")
    mask.putalpha(Image.fromarray(stripes(0, 255)))
    assert_array_equal(decoded(encoded(mask))["mask"], stripes(0, 4))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_turned_image_needs_upright_for_a_mask_that_fits_either_way(orientation, format):
    numbers = np.zeros((8, 8) if orientation > 4 else (6, 8), np.uint8)
    numbers[:2, :4] = 1
    image = encoded(Image.fromarray(numbers * 255), format, exif=with_orientation(orientation))
    for mask in (numbers, encoded(Image.fromarray(numbers))):
        with pytest.raises(stoker.DataError, match=r"upright=True.*upright=False"):
            decoded(mask, image)
        stored, turned = (decoded(mask, image, upright=upright) for upright in (False, True))
        assert_array_equal(stored["image"][..., 0] > 128, stored["mask"])
        assert_array_equal(turned["mask"], numbers)
        assert not np.array_equal(turned["image"], stored["image"])


def test_a_mask_that_fits_only_the_upright_image_needs_no_argument():
    image = encoded(noise(6, 8), exif=with_orientation(6))
    assert_array_equal(decoded(stripes(0, 1), image)["mask"], stripes(0, 1))


@pytest.mark.parametrize("orientation", [3, 6])
def test_a_turned_image_needs_upright_for_boxes(orientation):
    image = encoded(noise(8, 6), "JPEG", exif=with_orientation(orientation))
    data = stoker.from_arrays({"image": [image] * 2, "boxes": [[], [[0, 0, 2, 3]]]})
    assert data.map(Decode(boxes="boxes"))[0]["boxes"].size == 0
    with pytest.raises(stoker.DataError, match=r"'boxes' of row 1 .*upright=True.*upright=False"):
        data.map(Decode(boxes="boxes"))[1]
    for upright in (False, True):
        assert data.map(Decode(boxes="boxes", upright=upright))[1]["boxes"].tolist() == [[0, 0, 2, 3]]
