"""Files that their formats allow, and that decoders stumble on."""

import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, PngImagePlugin

import stoker
from tests.images.support import decoded, difference, encoded, noise, photograph, png_chunk, png_of, with_orientation

XMP = '<rdf:Description tiff:Orientation="6"/>'


def segment(marker, contents):
    return struct.pack(">BBH", 0xFF, marker, len(contents) + 2) + contents


def lossless_jpeg(height, width, bits=8):
    """Every difference is 0, in a code of one bit, so every pixel is half of the highest value."""
    frame = segment(0xC3, struct.pack(">BHHB3B", bits, height, width, 1, 1, 0x11, 0))
    codes, scan = segment(0xC4, bytes([0, 1, *[0] * 15, 0])), segment(0xDA, bytes([1, 1, 0, 1, 0, 0]))
    return b"\xff\xd8" + frame + codes + scan + bytes(height * width // 8) + b"\xff\xd9"


@pytest.mark.parametrize("stray", [b"", b"\xff\xfe\0\2stray\xff\0\xff\xff"])
def test_a_lossless_jpeg_is_reduced_only_after_it_is_decoded(stray):
    data = lossless_jpeg(256, 320)
    assert_array_equal(decoded(data[:2] + stray + data[2:], size=16), np.full((16, 16, 3), 128))


def test_a_jpeg_of_twelve_bits_is_named_as_one():
    with pytest.raises(stoker.DataError, match="is a JPEG of 12 bits"):
        decoded(lossless_jpeg(8, 8, 12))


def test_orientation_is_found_after_stray_bytes():
    data = encoded(photograph(40, 24), "JPEG", exif=with_orientation(6))
    at = data.index(b"\xff\xe1")
    assert decoded(data[:at] + b"stray" + data[at:]).shape == (40, 24, 3)


@pytest.mark.parametrize("kind", ["profile", "zTXt", "iTXt", "XMP", "bad checksum"])
def test_a_png_is_read_whatever_its_metadata(kind):
    texts, large = PngImagePlugin.PngInfo(), "a" * (3 << 20)
    if kind == "zTXt":
        texts.add_text("Comment", large, zip=True)
    elif kind in ("iTXt", "XMP"):
        texts.add_itxt("XML:com.adobe.xmp" if kind == "XMP" else "Comment", large, zip=True)
    data = encoded(noise(9, 7), pnginfo=texts, icc_profile=large.encode() if kind == "profile" else None)
    if kind == "bad checksum":
        data = data[:33] + png_chunk(b"tEXt", b"Comment\0a")[:-1] + b"!" + data[33:]
    assert_array_equal(decoded(data), noise(9, 7))


@pytest.mark.parametrize("compressed", [False, True])
def test_a_png_keeps_the_orientation_in_its_texts(compressed):
    xmp, raw = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    xmp.add_itxt("XML:com.adobe.xmp", XMP, zip=compressed)
    raw.add_text("Raw profile type exif", f"\nexif\n 0\n{with_orientation(6).tobytes().hex()}\n", zip=compressed)
    for texts in (xmp, raw):
        data = encoded(noise(9, 7), pnginfo=texts, icc_profile=b"profile")
        assert_array_equal(decoded(data), np.rot90(noise(9, 7), -1))


def planar_tiff(planes, order, photometric=2):
    """An uncompressed TIFF of 16 bits, with a strip for each of its three bands, or for its one."""
    (bands, height, width), size = planes.shape, planes[0].nbytes
    lists = struct.pack(f"{order}9I", *[16] * 3, *(44 + size * band for band in range(3)), *[size] * 3)
    bits, offsets, sizes = (8, 20, 32) if bands == 3 else (16, 44, size)
    tags = [(256, 1, width), (257, 1, height), (258, bands, bits), (262, 1, photometric), (273, bands, offsets)]
    tags += [(277, 1, bands), (279, bands, sizes), (284, 1, 2)]
    entries = b"".join(struct.pack(f"{order}HHII", tag, 4, count, value) for tag, count, value in tags)
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 44 + planes.nbytes)
    pixels = planes.astype(f"{order}u2").tobytes()
    return start + lists + pixels + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("bands", [1, 3])
def test_a_planar_tiff_of_sixteen_bits(order, bands):
    planes = np.random.default_rng(0).integers(0, 65536, (bands, 5, 6), np.uint16)
    got = decoded(planar_tiff(planes, order, photometric=2 if bands == 3 else 1))
    assert_array_equal(got, np.broadcast_to(planes.transpose(1, 2, 0) >> 8, (5, 6, 3)))


def test_a_tiff_that_pillow_cannot_read_is_named_as_one():
    with pytest.raises(stoker.DataError, match="is a TIFF .* bands.*tifffile"):
        decoded(planar_tiff(np.zeros((3, 5, 6), np.uint16), "<", photometric=10))


@pytest.mark.parametrize(("format", "length"), [("PNG", 300_000), ("JPEG", 65_500)])
@pytest.mark.parametrize("is_wide", [False, True])
def test_an_image_may_be_one_long_line(format, length, is_wide):
    data = encoded(Image.new("RGB", (length, 1) if is_wide else (1, length), (200, 100, 50)), format)
    for crop in ("center", "random", None):
        assert difference(decoded(data, size=3, crop=crop), np.full((3, 3, 3), (200, 100, 50))).max() <= 2


def test_a_row_that_is_too_long_for_pillow_is_refused_from_its_header():
    with pytest.raises(stoker.DataError, match="is 79,000,000 pixels wide, over the limit"):
        decoded(png_of(79_000_000, 1, 8, 0, []), size=4)
