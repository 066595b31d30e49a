"""A window's bytes are asked for before it is filled, and given up when its loader closes."""

import numpy as np
import pytest

import stoker
from stoker.dataset.dataset import view_of
from stoker.storage.files import expecting
from stoker.storage.remote import pages
from tests.cloud.test_formats import CASES
from tests.proxy import refusal


@pytest.mark.parametrize("name", ["shards", "one.parquet", "tfds", "x.csv", "megatron", "datatrove", "tokens"])
def test_a_source_reads_only_what_it_said_it_would(s3, tmp_path, monkeypatch, name):
    CASES["megatron" if name == "tokens" else name][0](path := tmp_path / name)
    data = stoker.tokens(s3.put(path), 8, storage_options=s3.options) if name == "tokens" else s3.open(s3.put(path))
    leaf, rows = view_of(data), np.arange(1, len(data))
    pages._pages.take()
    with expecting(leaf.extents(rows)):
        monkeypatch.setattr("stoker.storage.remote.store.Store.get", None)
        assert len(data[rows][data.columns[0]]) == len(rows)


def test_a_token_reader_takes_storage_options(s3, tmp_path):
    np.save(path := tmp_path / "ids.npy", np.arange(100))
    with stoker.TokenReader(s3.put(path), 1, 3, storage_options=s3.options) as reader:
        assert reader.next_batch()[1].tolist() == [[1, 2, 3]]


def test_close_leaves_no_worker_waiting_for_a_stalled_store(s3, tmp_path, our_threads):
    CASES["one.parquet"][0](path := tmp_path / "one.parquet")
    data = s3.open(s3.put(path))
    view_of(data).fingerprint  # noqa: B018
    s3.proxy.fault = lambda asked: "silence"
    with stoker.Loader(data, 10, timeout=0.3) as loader, pytest.raises(TimeoutError):
        list(loader)
    assert "stoker-worker" not in [thread.name for thread in our_threads()]


def test_skip_errors_does_not_skip_rows_for_an_outage(s3, tmp_path):
    CASES["one.parquet"][0](path := tmp_path / "one.parquet")
    data = s3.open(s3.put(path), {"retries": 0})
    view_of(data).fingerprint  # noqa: B018
    s3.proxy.fault = lambda asked: refusal(503, "SlowDown")
    with stoker.Loader(data, 10, skip_errors=10**6) as loader, pytest.raises(ConnectionError):
        next(iter(loader))
