"""TFRecord files in a real S3 server."""

import gzip

import numpy as np

import stoker
from stoker.testing import check_source
from tests.tfrecords import write


def test_shards_are_read_with_many_requests_in_flight(s3, tmp_path):
    (folder := tmp_path / "shards").mkdir()
    for number in range(12):
        rows = [{"y": 20 * number + row} for row in range(20)]
        write(folder / f"train.tfrecord-{number:05}-of-00012", rows, bytes if number else gzip.compress)
    data = s3.open(s3.put(folder))
    check_source(data, {"y": np.arange(240)})
    s3.proxy.delay = 0.1
    for read in (lambda: data[::-20], lambda: list(stoker.Loader(data, 16, shuffle=True))):
        s3.proxy.reset()
        read()
        assert s3.proxy.deepest > 4


def test_a_dali_index_beside_an_object_saves_the_pass(s3, tmp_path):
    path = write(tmp_path / "data.tfrecord", [b"abc", b"def"])
    (index := tmp_path / "data.tfrecord.idx").write_text("0 19\n19 19\n")
    s3.put(index)
    assert s3.open(s3.put(path), raw=True)[:]["data"] == [b"abc", b"def"]
    assert not (tmp_path / ".stoker_cache" / "tfrecord").exists()
