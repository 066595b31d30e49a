"""Making images, and Pillow's answer for them."""

import io
import struct
import tarfile
import zlib
from functools import cache

import numpy as np
from matplotlib.cbook import get_sample_data
from PIL import Image, ImageOps

import stoker
from stoker.images import Decode


@cache
def photograph(width, height):
    with Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as image:
        return image.resize((width, height))


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def encoded(image, format="PNG", **options):
    image.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def upright(data):
    with Image.open(io.BytesIO(data)) as image:
        image.info.pop("transparency", None)
        return ImageOps.exif_transpose(image).convert("RGB")


def resized_and_cropped(image, shorter, side):
    """torchvision's Resize and then CenterCrop."""
    width, height = (extent * shorter // min(image.size) for extent in image.size)
    left, top = round((width - side) / 2), round((height - side) / 2)
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))[top : top + side, left : left + side]


def dataset_of(*files):
    return stoker.from_arrays({"image": list(files)})


def decoded(data, **options):
    return dataset_of(data).map(Decode(**options))[0]["image"]


def with_orientation(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


def png_chunk(kind, contents):
    return struct.pack(">I", len(contents)) + kind + contents + struct.pack(">I", zlib.crc32(kind + contents))


def png_of(width, height, bits, colour_type, rows):
    """A PNG of a kind that Pillow does not write. Each row is its packed bytes."""
    header = struct.pack(">IIBBBBB", width, height, bits, colour_type, 0, 0, 0)
    chunks = {b"IHDR": header, b"IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)), b"IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(png_chunk(*chunk) for chunk in chunks.items())


def difference(first, second):
    first, second = np.asarray(first, np.int16), np.asarray(second, np.int16)
    assert first.shape == second.shape
    return np.abs(first - second)


def write_tar(path, members, mode="w", format=tarfile.PAX_FORMAT):
    """Each member is a name or a `TarInfo`, and its bytes."""
    with tarfile.open(path, mode, format=format) as archive:
        for name, data in members:
            member = tarfile.TarInfo(name) if isinstance(name, str) else name
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path
