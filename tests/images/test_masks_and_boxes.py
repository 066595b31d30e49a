"""An image, its masks and its boxes get one crop. The answers are Pillow's and PyTorch's, as torchvision's are."""

import json
import pickle
import struct
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageOps

import stoker
from stoker.dataset.dataset import view_of
from stoker.images import Decode
from tests.images.support import difference, encoded, noise, photograph, png_of, upright, with_orientation
from tests.support import corpus

RANDOM = {"crop": "random", "flip": True}
NUMBERS = np.random.default_rng(0).integers(0, 256, (6, 8), np.uint8)
IMAGE = encoded(noise(8, 6))
BOXES = [[[1, 2, 5, 4], [0, 0, 8, 6]], [], [[2.5, 1, 3, 1]], [[1, 1, 2, 2]], [], []]


def file_of(numbers, format="PNG", **options):
    return encoded(Image.fromarray(numbers), format, **options)


def mask_from(mask, image=IMAGE, **options):
    data = stoker.from_arrays({"image": [image], "mask": [mask]})
    return data.map(Decode(masks=["mask"], **options))[0]["mask"]


def nearest(numbers, size):
    """PyTorch's "nearest-exact", and where its float32 may take a centre that is on an edge for either side."""
    resized = torch.nn.functional.interpolate(torch.tensor(numbers * 1.0)[None, None], size, mode="nearest-exact")
    down, across = (
        (2 * np.arange(new) + 1) * old % (2 * new) == 0 for old, new in zip(numbers.shape, size, strict=True)
    )
    return resized[0, 0].numpy(), down[:, None] | across


def assert_agrees(data, size, count):
    """Each row's crop is read from a second decoding, which is large enough to show every pixel's coordinates."""
    image = upright(data)
    generator, (ys, xs) = np.random.default_rng(0), np.indices(image.size[::-1], np.uint16)
    numbers = generator.integers(0, 256, ys.shape, np.uint8)
    boxes = np.sort(generator.random((5, 2, 2)) * image.size, axis=1).reshape(5, 4)
    row = {"image": data, "y": ys, "x": xs, "mask": file_of(numbers, compress_level=0), "boxes": boxes}
    rows = stoker.from_arrays([row]).take([0] * count)
    batch = rows.map(Decode(masks=["mask"], boxes="boxes", size=size, upright=True, **RANDOM))[:]
    shown = rows.map(Decode(masks=["y", "x"], size=ys.shape, upright=True, **RANDOM))[:]
    for at, (y, x) in enumerate(zip(shown["y"], shown["x"], strict=True)):
        left, top, right, bottom = x.min(), y.min(), x.max() + 1, y.max() + 1
        if right - left < 2:  # nothing shows whether it is flipped
            continue
        step = 1 if x[0, 0] == left else -1
        pixels = image.crop((left, top, right, bottom)).resize(size[::-1], Image.Resampling.BILINEAR)
        errors = difference(batch["image"][at, :, ::step], pixels)
        is_reduced = data.startswith(b"\xff\xd8") and bottom - top >= 2 * size[0] and right - left >= 2 * size[1]
        assert errors.mean() <= 4 if is_reduced else errors.max() <= 2
        wanted, ties = nearest(numbers[top:bottom, left:right], size)
        assert_array_equal(batch["mask"][at, :, ::step][~ties], wanted[~ties])
        moved = (boxes - [left, top] * 2).clip(0, [right - left, bottom - top] * 2)
        moved *= [size[1] / (right - left), size[0] / (bottom - top)] * 2
        moved[:, ::2] = moved[:, ::2] if step == 1 else size[1] - moved[:, 2::-2]
        assert_allclose(batch["boxes"][at], moved, atol=1e-4)


@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 50), st.integers(1, 50), st.integers(1, 8))
def test_all_get_the_same_random_crop(width, height, rows, columns, orientation):
    assert_agrees(encoded(noise(width, height), exif=with_orientation(orientation)), (rows, columns), 4)


@pytest.mark.parametrize("name", ["Portrait_6.jpg", "progressive3.jpg", "jpg-cmyk-1.jpg", "tbbn3p08.png"])
def test_files_from_other_programs_get_the_same_crop(name):
    assert_agrees(corpus(f"image/{name}").read_bytes(), (160, 200), 2)


def test_a_center_crop_is_a_resize_and_then_a_cut():
    numbers = np.random.default_rng(0).integers(0, 256, (45, 75), np.uint8)
    row = {"image": encoded(noise(75, 45)), "mask": file_of(numbers), "boxes": [[25, 5, 70, 20], [0, 0, 10, 45]]}
    got = stoker.from_arrays([row]).map(Decode(masks="mask", boxes="boxes", size=21, resize=27))[0]
    assert_array_equal(got["mask"], nearest(numbers, (27, 45))[0][3:24, 12:33])
    assert_allclose(got["boxes"], [[3, 0, 21, 9], [0, 0, 0, 21]], atol=1e-5)


def test_a_mask_that_is_halved_takes_the_pixels_that_pillow_takes():
    wanted = Image.fromarray(NUMBERS).resize((4, 3), Image.Resampling.NEAREST)
    assert_array_equal(mask_from(file_of(NUMBERS), size=(3, 4)), wanted)


def with_palette(numbers):
    image = Image.fromarray(numbers).convert("P")
    image.putpalette(np.random.default_rng(1).bytes(768))
    return image


def stored_masks():
    deep, bits = NUMBERS.astype(np.uint16) * 251, NUMBERS % 2
    for format in ("PNG", "TIFF", "BMP", "GIF"):
        yield f"palette {format}", encoded(with_palette(NUMBERS), format, optimize=False), NUMBERS
    yield "transparent palette", encoded(with_palette(NUMBERS), transparency=bytes(100)), NUMBERS
    yield "palette of 2 bits", encoded(with_palette(NUMBERS % 4), bits=2), NUMBERS % 4
    for format in ("PNG", "TIFF", "BMP", "PPM"):
        yield f"grey {format}", file_of(NUMBERS, format), NUMBERS
        yield f"1-bit {format}", file_of(bits > 0, format), bits
    for format in ("PNG", "TIFF"):
        yield f"16-bit {format}", file_of(deep, format), deep
    for mode in ("RGB", "RGBA", "LA"):
        yield f"grey as {mode}", encoded(Image.fromarray(NUMBERS).convert(mode)), NUMBERS
    yield "WebP", file_of(NUMBERS, "WEBP", lossless=True, exif=with_orientation(1)), NUMBERS
    for depth in (2, 4):
        few = NUMBERS % 2**depth
        packed = np.packbits(np.unpackbits(few[..., None], axis=2)[..., -depth:].reshape(6, -1), axis=1)
        yield f"{depth}-bit grey", png_of(8, 6, depth, 0, map(bytes, packed)), few
    yield "PGM up to 20", b"P5 8 6 20 " + bytes(NUMBERS % 21), NUMBERS % 21
    yield "PGM up to 1000", b"P5 8 6 1000 " + (deep % 1001).astype(">u2").tobytes(), deep % 1001
    yield "16-bit PGM", b"P5 8 6 65535 " + deep.astype(">u2").tobytes(), deep
    yield "int32", file_of(deep.astype(np.int32) * 9 - 1000, "TIFF"), deep.astype(np.int32) * 9 - 1000
    yield "int8", file_of(NUMBERS, "TIFF", tiffinfo={339: 2}), NUMBERS.view(np.int8)
    yield "float32", file_of(NUMBERS.astype(np.float32), "TIFF"), NUMBERS
    black, white = (struct.pack("<HHIH", 262, 3, 1, photometric) for photometric in (1, 0))
    for numbers in (NUMBERS, deep, bits > 0):
        yield f"zero is white in {numbers.dtype}", file_of(numbers, "TIFF").replace(black, white), numbers
    yield "Hugging Face", {"bytes": file_of(NUMBERS), "path": None}, NUMBERS
    for array in (NUMBERS, bits > 0, deep.astype(">i4") - 1):
        yield f"array of {array.dtype}", array, array


@pytest.mark.parametrize(("mask", "numbers"), [pytest.param(*case, id=name) for name, *case in stored_masks()])
def test_a_mask_keeps_its_class_numbers(mask, numbers):
    got = mask_from(mask)
    assert got.dtype == np.int64
    assert_array_equal(got, numbers)


@pytest.mark.parametrize("name", ["basn0g16.png", "tbbn3p08.png"])
def test_masks_from_other_programs(name):
    with Image.open(path := corpus(f"image/{name}")) as image:
        assert_array_equal(mask_from(path.read_bytes(), path.read_bytes()), image)


def bad_masks():
    yield file_of(NUMBERS[:, :7]), "is 7 × 6 pixels, and its image is 8 × 6 pixels"
    yield NUMBERS[:5], "is 8 × 5 pixels, and its image"
    yield file_of(NUMBERS.T), "is 6 × 8 pixels.*upright=False"
    yield IMAGE, "has colours, and no palette"
    yield file_of(NUMBERS, "JPEG"), "is a JPEG, whose compression"
    yield file_of(NUMBERS, "WEBP"), "is a WEBP, whose compression"
    yield file_of(NUMBERS, "TIFF", compression="jpeg"), "is a TIFF, whose compression"
    yield png_of(8, 6, 16, 2, [b"\0\1" * 24] * 6), "has several channels of 16 bits"
    yield file_of(NUMBERS / np.float32(255), "TIFF"), "not whole numbers"
    yield file_of(NUMBERS)[:60], "damaged or cut short"
    yield png_of(8, 6, 8, 0, [])[:33] + file_of(NUMBERS)[-12:], "damaged"
    yield b"", "is empty"
    yield None, "is null"


@pytest.mark.parametrize(("mask", "message"), list(bad_masks()), ids=range(13))
def test_a_bad_mask_names_its_column_row_and_cause(mask, message):
    data = stoker.from_arrays({"image": [IMAGE] * 2, "mask": [file_of(NUMBERS), mask]})
    with pytest.raises(stoker.DataError, match=f"column 'mask' of row 1 .*{message}"):
        data.map(Decode(masks=["mask"], size=4))[:]


def test_a_huge_mask_is_refused_from_its_header():
    mask_from(file_of(NUMBERS))
    tracemalloc.start()
    try:
        with pytest.raises(stoker.DataError, match="is 9,000 × 9,000 pixels, and its image"):
            mask_from(png_of(9000, 9000, 8, 0, []))
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["PNG", "TIFF"])
def test_each_file_is_turned_by_its_own_orientation_or_neither_is(format, orientation):
    exif = with_orientation(orientation)
    image, mask = encoded(noise(8, 6), format, exif=exif), file_of(NUMBERS, format, exif=exif)
    (turned := Image.fromarray(NUMBERS)).info["exif"] = exif.tobytes()
    assert_array_equal(mask_from(mask, image), ImageOps.exif_transpose(turned))
    data = stoker.from_arrays({"image": [image], "mask": [mask]}).map(Decode(masks=["mask"], upright=False))
    assert_array_equal(data[0]["mask"], NUMBERS)
    assert_array_equal(data[0]["image"], noise(8, 6))


def test_a_mask_of_a_jpegs_stored_pixels_needs_upright_false():
    image = encoded(photograph(8, 6), "JPEG", exif=with_orientation(6))
    with pytest.raises(stoker.DataError, match="upright=False"):
        mask_from(file_of(NUMBERS), image)
    assert_array_equal(mask_from(file_of(NUMBERS), image, upright=False), NUMBERS)


def test_two_folders_name_both_files_and_skip_a_bad_pair(tmp_path):
    for side in ("images", "masks"):
        (tmp_path / side).mkdir()
    for number in range(5):
        photograph(8, 6).save(tmp_path / f"images/{number}.jpg")
        Image.new("L", (8, 5 if number == 3 else 6), number).save(tmp_path / f"masks/{number}_mask.png")
    pairs = stoker.open({"image": tmp_path / "images", "mask": tmp_path / "masks"})
    data = pairs.map(Decode(masks=["mask"], size=4, **RANDOM))
    with pytest.raises(stoker.DataError, match=r"3\.jpg.*3_mask\.png.* is 8 × 5 pixels"):
        data[:]
    (batch,) = stoker.Loader(data, 5, skip_errors=1)
    assert batch["mask"][:, 0, 0].tolist() == [0, 1, 2, 4]


def with_boxes(form, folder):
    images = [IMAGE] * len(BOXES)
    if form == "parquet":
        pq.write_table(pa.table({"image": images, "boxes": BOXES}), folder / "a.parquet")
        return stoker.open(folder / "a.parquet")
    if form == "jsonl":
        (folder / "a.jsonl").write_text("".join(json.dumps({"boxes": boxes}) + "\n" for boxes in BOXES))
        return stoker.zip([stoker.from_arrays({"image": images}), stoker.open(folder / "a.jsonl")])
    if form == "own rows":
        return stoker.Dataset([{"image": IMAGE, "boxes": boxes} for boxes in BOXES])
    flat = [np.ravel(boxes) for boxes in BOXES]
    return stoker.from_arrays({"image": images, "boxes": BOXES if form == "lists" else flat})


@pytest.mark.parametrize("form", ["lists", "flat", "parquet", "jsonl", "own rows"])
def test_boxes_are_ragged_in_every_batch_and_are_padded_with_no_area(form, tmp_path):
    data = with_boxes(form, tmp_path).map(Decode(boxes="boxes", size=(12, 16)))
    wanted = [(2 * np.array(boxes)).tolist() for boxes in BOXES]
    assert data.schema["boxes"] == stoker.Field(np.dtype(np.float32), (None, 4))
    assert [boxes for batch in data.batches(2) for boxes in batch["boxes"].tolist()] == wanted
    first, second, third = (batch["boxes"] for batch in stoker.Loader(data, 2))
    assert first.tolist() == [wanted[0], [[0] * 4] * 2] and second.shape == (2, 1, 4) and third.shape == (2, 0, 4)


def test_a_dataset_may_have_no_boxes_at_all():
    data = stoker.from_arrays({"image": [IMAGE] * 2, "boxes": [[], []]}).map(Decode(boxes="boxes", size=4))
    assert data[0]["boxes"].shape == (0, 4)


@pytest.mark.parametrize("shape", [(4,), (3, 4)])
def test_boxes_in_a_plain_array_keep_its_shape_and_are_not_written_to(shape):
    boxes = np.broadcast_to(np.float32([1, 2, 5, 4]), (2, *shape)).copy()
    data = stoker.from_arrays({"image": [IMAGE] * 2, "boxes": boxes}).map(Decode(boxes="boxes", size=(3, 4)))
    assert data.schema["boxes"].shape == shape
    assert_array_equal(data[:]["boxes"], boxes / 2, strict=True)
    assert boxes.min() == 1


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([[5, 2, 2, 3]], r"the box \[5.0, 2.0, 2.0, 3.0\].*COCO"),
        ([[0, 0, float("nan"), 1]], "the box"),
        ([[0, 0, 1, 1, 7]], "each of four numbers"),
        ([[0, 0, 1, 1], [0, 0, 1]], "each of four numbers"),
        ({"bbox": [[0, 0, 1, 1]]}, "each of four numbers"),
        (None, "is null"),
    ],
)
def test_bad_boxes_name_their_row(boxes, message):
    data = stoker.from_arrays({"image": [IMAGE] * 2, "boxes": [[[0, 0, 1, 1]], boxes]})
    with pytest.raises(stoker.DataError, match=f"column 'boxes' of row 1 .*{message}"):
        data.map(Decode(boxes="boxes"))[:]


def annotated():
    columns = {"image": [IMAGE] * 12, "mask": [file_of(NUMBERS)] * 12, "boxes": BOXES * 2, "row": np.arange(12)}
    return stoker.from_arrays(columns).map(Decode(masks=["mask"], boxes="boxes", size=5, jitter=0.3, **RANDOM))


def test_draws_depend_on_the_row_seed_and_epoch_alone():
    def by_row(data, batch_size, ranks=1, epoch=0, **options):
        rows = {}
        for rank in range(ranks):
            with stoker.Loader(data, batch_size, rank=rank, world_size=ranks, **options) as loader:
                loader.set_epoch(epoch)
                for batch in loader:
                    for at, row in enumerate(batch["row"].tolist()):
                        boxes = batch["boxes"][at, : len(BOXES[row % 6])]
                        rows[row] = batch["image"][at].tobytes(), batch["mask"][at].tobytes(), boxes.tobytes()
        return rows

    first = by_row(annotated(), 12, workers=0)
    assert by_row(annotated(), 5, ranks=2, workers=3, shuffle=True) == first
    assert by_row(pickle.loads(pickle.dumps(annotated())), 1) == first
    assert by_row(annotated(), 12, epoch=1) != first != by_row(annotated(), 12, seed=1)


@pytest.mark.parametrize("name", ["image", "mask", "boxes"])
def test_a_selected_column_has_the_same_crop_and_reads_only_the_image_beside_it(name):
    data = annotated().select(name)
    assert data[:][name].tolist() == annotated()[:][name].tolist()
    assert set(view_of(data).children[0].schema) == {"image", name}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"masks": ["masks"]}, ValueError, "did you mean 'mask'"),
        ({"masks": ["row"]}, ValueError, "'row' is int64, and a mask must be"),
        ({"masks": ["image"]}, ValueError, "named twice"),
        ({"boxes": "row"}, ValueError, "boxes must be lists"),
        ({"boxes": ["boxes"]}, TypeError, "one column"),
    ],
)
def test_bad_columns_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        stoker.from_arrays({"image": [IMAGE], "mask": [IMAGE], "row": [0]}).map(Decode(**options))
