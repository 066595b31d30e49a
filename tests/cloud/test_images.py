"""Folders of images and WebDataset shards in a bucket."""

import numpy as np
import pytest

import stoker
from stoker.testing import check_source
from tests.images.support import write_tar

CONTENTS = [np.random.default_rng(seed).bytes(40_000) for seed in range(24)]
LABELS = np.arange(24) // 12


def test_a_folder_for_each_class(s3, tmp_path):
    for number, data in enumerate(CONTENTS):
        (tmp_path / f"train/{LABELS[number]}").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"train/{LABELS[number]}/{number}.jpg").write_bytes(data)
    data = s3.open(s3.put(tmp_path / "train"))
    check_source(data, {"image": CONTENTS, "label": LABELS})
    assert stoker.images.classes(data) == ["0", "1"]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_shards(s3, tmp_path, mode):
    (tmp_path / "shards").mkdir()
    for label in range(2):
        rows = np.flatnonzero(label == LABELS)
        members = [one for row in rows for one in ((f"{row}.jpg", CONTENTS[row]), (f"{row}.cls", b"%d" % label))]
        write_tar(tmp_path / f"shards/{label}.tar", members, mode)
    data = s3.open(s3.put(tmp_path / "shards"))
    check_source(data, {"__key__": list(map(str, range(24))), "jpg": CONTENTS, "cls": LABELS})


def test_a_batch_of_images_is_asked_for_all_at_once(s3, tmp_path):
    (tmp_path / "flat").mkdir()
    for number, data in enumerate(CONTENTS):
        (tmp_path / f"flat/{number}.jpg").write_bytes(data)
    data = s3.open(s3.put(tmp_path / "flat"))
    s3.proxy.reset()
    s3.proxy.delay = 0.1
    assert data[:]["image"] == CONTENTS
    assert s3.proxy.deepest > 4 and len(s3.proxy.asked) <= len(CONTENTS)


def test_a_table_of_metadata(s3, tmp_path):
    (tmp_path / "described/a b").mkdir(parents=True)
    for number in range(3):
        (tmp_path / f"described/a b/{number}.jpg").write_bytes(CONTENTS[number])
    (tmp_path / "described/metadata.csv").write_text("file_name,count\na b/2.jpg,7\na b/0.jpg,5\na b/1.jpg,6\n")
    check_source(s3.open(s3.put(tmp_path / "described")), {"image": CONTENTS[:3], "count": np.array([5, 6, 7])})
