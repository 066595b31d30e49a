"""What `Decode` makes of one image, against Pillow."""

import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image

import stoker
from stoker.columns.pixels import crops
from stoker.images import Decode
from tests.images.support import (
    dataset_of,
    decoded,
    difference,
    encoded,
    noise,
    photograph,
    resized_and_cropped,
    upright,
    with_orientation,
)
from tests.support import corpus

KINDS = [
    *[("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")],
    *[("JPEG", "RGB", options) for options in ({"progressive": True}, {"subsampling": 0}, {"subsampling": 1})],
    *[("PNG", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")],
    ("PNG", "P", {"transparency": bytes(range(200))}),
    *[("TIFF", mode, {}) for mode in ("RGB", "CMYK", "L")],
    *[(format, "RGB", {}) for format in ("WEBP", "BMP", "GIF", "PPM")],
]


def with_segment(jpeg, marker, contents):
    return jpeg[:2] + struct.pack(">BBH", 0xFF, marker, len(contents) + 2) + contents + jpeg[2:]


@pytest.mark.parametrize(("format", "mode", "options"), KINDS)
def test_every_kind_of_file_equals_pillow(format, mode, options):
    data = encoded(photograph(333, 270).convert(mode), format, **options)
    whole = decoded(data)
    assert whole.dtype == np.uint8 and difference(whole, upright(data)).max() <= (format == "JPEG")
    assert difference(decoded(data, size=160, resize=180), resized_and_cropped(upright(data), 180, 160)).max() <= 2
    assert difference(decoded(data, size=64), resized_and_cropped(upright(data), 64, 64)).mean() <= 4


@pytest.mark.parametrize("name", ["Portrait_6.jpg", "progressive3.jpg", "jpg-cmyk-1.jpg", "tbbn3p08.png"])
def test_files_from_other_programs_equal_pillow(name):
    data = corpus(f"image/{name}").read_bytes()
    assert difference(decoded(data), upright(data)).max() <= 1
    assert difference(decoded(data, size=224, resize=256), resized_and_cropped(upright(data), 256, 224)).mean() <= 4


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_keep_their_high_byte(format):
    values = np.random.default_rng(0).integers(0, 65536, (20, 30), np.uint16)
    data = b"P5 30 20 65535 " + values.astype(">u2").tobytes()
    data = data if format == "PPM" else encoded(Image.fromarray(values), format)
    assert_array_equal(decoded(data), np.dstack([values >> 8] * 3))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_zero_is_white_in_a_tiff_that_says_so(dtype, compression):
    values = np.array([[0, np.iinfo(dtype).max // 3, np.iinfo(dtype).max]], dtype)
    data = encoded(Image.fromarray(values), "TIFF", compression=compression)
    black, white = (struct.pack("<HHIH", 262, 3, 1, photometric) for photometric in (1, 0))
    assert decoded(data)[0, :, 0].tolist() == [0, 85, 255]
    assert decoded(data.replace(black, white))[0, :, 0].tolist() == [255, 170, 0]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_tiff_of_signed_samples_is_refused(dtype):
    data = encoded(Image.fromarray(np.array([[255, 127]], dtype)), "TIFF", tiffinfo={339: 2})
    with pytest.raises(stoker.DataError, match="has signed.*map_rows"):
        decoded(data)


def test_sixteen_bits_from_another_program():
    with Image.open(path := corpus("image/basn0g16.png")) as image:
        assert_array_equal(decoded(path.read_bytes()), np.dstack([np.asarray(image) >> 8] * 3))


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_turned_file_gives_what_its_upright_copy_gives(format, orientation):
    if format == "TIFF" and orientation in (0, 9):
        orientation = 1
    data = encoded(photograph(90, 70), format, exif=with_orientation(orientation))
    copy = encoded(upright(data))
    for options in ({"flip": True}, {"size": (40, 56), "crop": "random", "flip": True, "scale": (0.6, 1)}):
        got, wanted = (dataset_of(*[one] * 8).map(Decode(**options))[:]["image"] for one in (data, copy))
        assert difference(got, wanted).max() <= 2


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_scaled_decoding_keeps_the_crop_in_place(mode, orientation):
    data = encoded(photograph(701, 533).convert(mode), "JPEG", exif=with_orientation(orientation))
    options = {"size": 48, "crop": "random", "flip": True}
    got, wanted = (
        dataset_of(*[one] * 6).map(Decode(**options))[:]["image"] for one in (data, encoded(upright(data), "BMP"))
    )
    assert 0 < difference(got, wanted).mean(axis=(1, 2, 3)).max() <= 3


def test_orientation_is_found_wherever_a_jpeg_keeps_it():
    plain = encoded(photograph(40, 24), "JPEG")
    little = b"Exif\0\0II*\0" + struct.pack("<IH" + "HHII" * 2 + "I", 8, 2, 256, 4, 1, 40, 0x0112, 3, 1, 6, 0)
    xmp = b'http://ns.adobe.com/xap/1.0/\0<rdf:Description tiff:Orientation="6"/>'
    turned = np.rot90(decoded(plain), -1)
    for contents in (little, xmp):
        assert_array_equal(decoded(with_segment(with_segment(plain, 0xE1, contents), 0xFE, b"a comment")), turned)
    for cut in range(6, 34):
        assert decoded(with_segment(plain, 0xE1, little[:cut])).shape == (24, 40, 3)


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 40), st.integers(0, 9))
def test_any_size_equals_pillow(width, height, side, margin):
    image = noise(width, height)
    wanted = resized_and_cropped(image, side + margin, side)
    assert difference(decoded(encoded(image), size=side, resize=side + margin), wanted).max() <= 2
    stretched = image.resize((side + margin, side), Image.Resampling.BILINEAR)
    assert difference(decoded(encoded(image), size=(side, side + margin), crop=None), stretched).max() <= 2


def test_a_size_that_is_not_square_is_covered_and_not_stretched():
    pixels = np.asarray(image := noise(50, 40))
    assert_array_equal(decoded(encoded(image), size=(10, 50)), pixels[15:25])
    assert_array_equal(decoded(encoded(image), size=(40, 20)), pixels[:, 15:35])


def test_random_crops_keep_to_their_bounds_and_reach_them():
    draws = np.random.default_rng(0).random((2000, crops.DRAWS)).tolist()
    boxes = np.array([crops.random_crop((300, 400), (0.1, 0.5), (0.5, 2), one) for one in draws])
    assert boxes.min() == 0 and boxes[:, :, 1].max(0).tolist() == [300, 400]
    heights, widths = (boxes[:, :, 1] - boxes[:, :, 0]).T
    assert np.percentile(heights * widths / 120_000, [0, 50, 100]) == pytest.approx([0.1, 0.3, 0.5], abs=0.02)
    assert np.percentile(widths / heights, [0, 50, 100]) == pytest.approx([0.5, 1, 2], rel=0.06)
    assert crops.random_crop((30, 4000), (0.9, 1), (0.5, 2), draws[0]) == ((0, 30), (1970, 2030))


def test_bytes_between_a_jpegs_segments_are_harmless():
    plain = encoded(photograph(200, 150), "JPEG")
    for at in (plain.index(b"\xff\xdb"), len(plain) - 2):
        odd = plain[:at] + b"\x01" * 40 + plain[at:]
        assert difference(decoded(odd, size=32), decoded(plain, size=32)).max() <= 1
    assert_array_equal(decoded(plain + b"trailer"), decoded(plain))


def bad_files():
    jpeg, png = encoded(photograph(200, 150), "JPEG"), encoded(photograph(200, 150))
    yield b"", "is empty"
    yield None, "is null"
    yield "cat.jpg", "is a str"
    yield {"bytes": None, "path": "cat.jpg"}, "holds only the path 'cat.jpg'"
    yield b"<html>Not found</html>", "none of the formats JPEG, PNG"
    yield encoded(photograph(20, 20), "EPS"), "none of the formats"
    yield encoded(Image.new("F", (4, 4)), "TIFF"), "has signed, 32-bit or float values"
    yield jpeg[:30], "damaged"
    yield jpeg[: len(jpeg) // 2], "damaged or cut short"
    yield jpeg[: len(jpeg) // 2] + b"\xff\xd9", "damaged or cut short"
    yield png[: len(png) // 2], "damaged or cut short"


@pytest.mark.parametrize(("data", "message"), list(bad_files()), ids=range(11))
def test_a_bad_image_names_its_row_and_cause(data, message):
    good = encoded(noise(8, 8))
    with pytest.raises(stoker.DataError, match=f"column 'image' of row 1 .*{message}"):
        dataset_of(good, data).map(Decode(size=8))[:]


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["JPEG", "PNG", "GIF", "TIFF", "WEBP", "BMP"]), st.integers(0, 2**32))
def test_any_damage_gives_an_image_or_a_data_error(format, seed):
    generator = np.random.default_rng(seed)
    data = np.frombuffer(encoded(photograph(80, 64), format, exif=with_orientation(6)), np.uint8).copy()
    data[generator.integers(0, 300, 3)] = generator.integers(0, 256, 3)
    try:
        assert decoded(data.tobytes(), size=16, max_pixels=10**6).shape == (16, 16, 3)
    except stoker.DataError as error:
        assert "row 0" in str(error)


@pytest.mark.parametrize("side", [9000, 12_000, 60_000])
def test_a_huge_image_is_refused_from_its_header(side):
    jpeg, png = encoded(noise(8, 8), "JPEG"), encoded(noise(8, 8))
    at, header = jpeg.index(b"\xff\xc0") + 5, b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    jpeg = jpeg[:at] + struct.pack(">HH", side, side) + jpeg[at + 4 :]
    png = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    datasets = [dataset_of(data).map(Decode()) for data in (jpeg, png)]
    tracemalloc.start()
    try:
        for data in datasets:
            with pytest.raises(stoker.DataError, match="limit of .* max_pixels"):
                data[0]
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_the_limit_can_be_set():
    data = encoded(noise(10, 20))
    assert decoded(data, max_pixels=200).shape == (20, 10, 3)
    with pytest.raises(stoker.DataError, match="is 10 × 20 pixels, over the limit of 199"):
        decoded(data, max_pixels=199)
