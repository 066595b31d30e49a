"""`Decode` in datasets and loaders."""

import pickle
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import stoker
from stoker.columns.pixels.picture import Picture
from stoker.dataset.dataset import view_of
from stoker.images import Decode
from tests import tfrecords
from tests.images.support import dataset_of, encoded, noise
from tests.support import few_blocks

PIXELS = np.stack([noise(12, 12, seed) for seed in range(30)])
FILES = [encoded(noise(12, 12, seed)) for seed in range(30)]
AUGMENT = Decode(size=8, crop="random", flip=True)


def labelled(files=FILES):
    return stoker.from_arrays({"image": files, "label": np.arange(len(files))})


def by_label(data, batch_size, ranks=1, epoch=0, **options):
    images = {}
    for rank in range(ranks):
        with stoker.Loader(data, batch_size, rank=rank, world_size=ranks, **options) as loader, few_blocks():
            loader.set_epoch(epoch)
            for batch in loader:
                images.update(zip(batch["label"].tolist(), batch["image"], strict=True))
    return np.stack([images[label] for label in sorted(images)])


def test_the_schema_is_known_without_decoding():
    data = labelled([b"not an image"]).map(Decode(size=(6, 9)))
    assert data.schema["image"] == stoker.Field(np.dtype(np.uint8), (6, 9, 3))
    assert data[:0]["image"].shape == (0, 6, 9, 3)
    assert data.select("label")[:]["label"].tolist() == [0]


def test_selecting_the_image_leaves_the_other_columns_unread():
    data = labelled().map(Decode(size=12)).select("image")
    assert list(view_of(data).children[0].schema) == ["image"]
    assert_array_equal(data[:]["image"], PIXELS)


def test_without_a_size_a_batch_is_an_array_if_it_can_be():
    data = dataset_of(*FILES[:2], encoded(noise(5, 7))).map(Decode())
    even, uneven = data[:2]["image"], data[:]["image"]
    assert isinstance(even, np.ndarray) and isinstance(uneven, list)
    assert_array_equal(even, PIXELS[:2])
    for got, wanted in zip(uneven, [*PIXELS[:2], noise(5, 7)], strict=True):
        assert_array_equal(got, wanted)
    (batch,) = stoker.Loader(data, 3)
    assert_array_equal(batch["image"][2], np.pad(noise(5, 7), [(0, 5), (0, 7), (0, 0)]))


def test_draws_depend_on_the_row_seed_and_epoch_alone():
    data = labelled().map(AUGMENT)
    first = by_label(data, 30, workers=0)
    assert_array_equal(by_label(data, 7, ranks=2, workers=3, shuffle=True), first)
    assert_array_equal(by_label(pickle.loads(pickle.dumps(data)), 1), first)
    for other in (by_label(data, 30, epoch=1), by_label(data, 30, seed=1)):
        assert (other != first).any(axis=(1, 2, 3)).all()


def test_draws_and_the_name_in_caches_are_those_of_release_0_2_0():
    rows, columns = np.indices((40, 50), np.uint8)
    file = encoded(Image.fromarray(np.dstack([rows, columns, columns])))
    data = dataset_of(*[file] * 4).map(Decode(size=50, crop="random", flip=True))
    (batch,) = stoker.Loader(data, 4, seed=3)
    corners = batch["image"][:, [0, -1], [0, -1], :2].reshape(4, 4)
    assert corners.tolist() == [[1, 33, 23, 12], [7, 37, 31, 6], [5, 19, 39, 44], [0, 7, 39, 45]]
    assert repr(view_of(data).recipe) == (
        "Decoder(column='image', size=(50, 50), crop='random', flip=True, resize=None, scale=(0.08, 1.0), "
        "ratio=(0.75, 1.3333333333333333), max_pixels=80000000)"
    )


def test_a_repeated_row_and_a_second_transform_draw_afresh():
    repeated = labelled().map(AUGMENT).take([3] * 10)[:]["image"]
    assert len(np.unique(repeated, axis=0)) == 10
    both = stoker.from_arrays({"image": FILES, "view": FILES}).map(AUGMENT)
    batch = both.map(Decode("view", size=8, crop="random", flip=True))[:]
    assert (batch["image"] != batch["view"]).any(axis=(1, 2, 3)).all()


def test_about_half_are_flipped():
    images = dataset_of(*FILES[:1] * 400).map(Decode(flip=True))[:]["image"]
    same, mirrored = ((images == wanted).all(axis=(1, 2, 3)) for wanted in (PIXELS[0], PIXELS[0, :, ::-1]))
    assert (same ^ mirrored).all() and 160 < mirrored.sum() < 240


def test_a_resumed_run_goes_on_byte_for_byte():
    def loader():
        return stoker.Loader(labelled().map(AUGMENT), 8, shuffle=True, epochs=2)

    with loader() as first:
        steps = [(batch["image"], first.state_dict()) for batch in first]
    for at, (_, state) in enumerate(steps[:-1]):
        with loader() as second:
            second.load_state_dict(state)
            assert [batch["image"].tobytes() for batch in second] == [images.tobytes() for images, _ in steps[at + 1 :]]


def test_threads_decode_side_by_side_by_default(monkeypatch):
    if stoker.runner.cpus.usable_cpus() < 2:
        pytest.skip("there is one CPU")
    inside, met, draw = set(), threading.Event(), Picture.draw

    def meeting(*arguments):
        inside.add(threading.get_ident())
        if len(inside) > 1:
            met.set()
        met.wait(0.05)
        inside.discard(threading.get_ident())
        draw(*arguments)

    monkeypatch.setattr(Picture, "draw", meeting)
    assert_array_equal(by_label(labelled().map(Decode(size=12)), 1), PIXELS)
    assert met.is_set()


@pytest.mark.parametrize("as_struct", [False, True])
def test_parquet_windows_hold_the_encoded_bytes(tmp_path, as_struct):
    column = [{"bytes": data, "path": "a.png"} for data in FILES] if as_struct else FILES
    pq.write_table(pa.table({"image": column, "label": range(30)}), tmp_path / "a.parquet", row_group_size=4)
    data = stoker.open(tmp_path / "a.parquet")
    assert_array_equal(by_label(data.map(Decode(size=12)), 4, shuffle=stoker.Shuffle(6000)), PIXELS)
    assert_array_equal(by_label(data.map(Decode()).take(range(1, 30, 2)), 4, shuffle=True), PIXELS[1::2])
    assert view_of(data.map(Decode(size=500))).blocks.total == view_of(data).blocks.total


def test_a_tfrecord_feature(tmp_path):
    records = [tfrecords.example({"image": [data], "label": [at]}) for at, data in enumerate(FILES)]
    tfrecords.write(tmp_path / "a.tfrecord", records)
    assert_array_equal(by_label(stoker.open(tmp_path / "a.tfrecord").map(Decode(size=12)), 4, shuffle=True), PIXELS)


def test_a_row_that_a_mix_or_resample_repeats_draws_afresh():
    one = labelled(FILES[:1])
    for data in (stoker.mix([one.map(AUGMENT)] * 2, [1, 1], length=10), one.resample([1], length=10).map(AUGMENT)):
        (batch,) = stoker.Loader(data, 10, shuffle=True)
        assert len(np.unique(batch["image"], axis=0)) == 10


def test_a_hugging_face_image_column():
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_dict({"image": [{"bytes": data, "path": None} for data in FILES]})
    data = stoker.from_arrays(table.cast_column("image", datasets.Image()))
    assert_array_equal(data.map(Decode())[:]["image"], PIXELS)


def test_bytes_as_uint8_rows_and_from_the_users_code():
    rows = stoker.Ragged.from_rows([np.frombuffer(data, np.uint8) for data in FILES])
    assert_array_equal(stoker.from_arrays({"image": rows}).map(Decode(size=12))[:]["image"], PIXELS)
    data = stoker.Dataset([{"image": data, "label": at} for at, data in enumerate(FILES)])
    assert_array_equal(by_label(data.map(Decode(size=12)), 4), PIXELS)


def test_a_null_label_can_be_filled_afterwards():
    data = stoker.from_arrays({"image": FILES[:2], "label": [1, None]}).map(Decode(size=4))
    assert data.fill_null({"label": -1})[:]["label"].tolist() == [1, -1]


def test_only_the_bad_images_are_skipped():
    files = [data[:60] if at in (4, 17) else data for at, data in enumerate(FILES)]
    got = by_label(labelled(files).map(AUGMENT), 8, ranks=2, shuffle=True, skip_errors=2)
    assert_array_equal(got, np.delete(by_label(labelled().map(AUGMENT), 8), [4, 17], axis=0))
    with pytest.raises(stoker.DataError, match="row 4 "):
        by_label(labelled(files).map(AUGMENT), 8)


def test_decoded_images_are_cached_by_their_settings(tmp_path):
    assert_array_equal(labelled().map(Decode(size=12)).cache(tmp_path, key="v1")[:]["image"], PIXELS)
    cropped = labelled().map(Decode(size=12, resize=20))
    assert_array_equal(cropped.cache(tmp_path, key="v1")[:]["image"], cropped[:]["image"])
    with pytest.raises(ValueError, match="cannot be cached"):
        labelled().map(AUGMENT).cache(tmp_path, key="v1")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"column": 224}, TypeError, "column names"),
        ({"column": "img"}, ValueError, "no column 'img'; did you mean 'image'"),
        ({"column": "label"}, ValueError, "'label' is int64, and Decode needs the bytes"),
        ({"size": 0}, ValueError, "size must be at least 1"),
        ({"size": 2.5}, TypeError, "size must be an integer"),
        ({"size": (3, 8, 8)}, ValueError, r"\(height, width\)"),
        ({"crop": "middle"}, ValueError, "'center', 'random', None"),
        ({"crop": "random"}, ValueError, "needs a size"),
        ({"flip": 0.5}, ValueError, "flip must be one of"),
        ({"size": 8, "resize": 7}, ValueError, "resize must be at least 8"),
        ({"size": 8, "scale": (0.5, 1)}, ValueError, "scale is for crop='random'"),
        ({"size": 8, "crop": "random", "scale": (0.5, 2)}, ValueError, "most <= 1"),
        ({"size": 8, "crop": "random", "ratio": 1}, TypeError, "two numbers"),
    ],
)
def test_bad_arguments_are_refused_at_once(options, error, message):
    with pytest.raises(error, match=message):
        labelled().map(Decode(**options))
