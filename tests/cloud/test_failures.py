"""A store that fails, objects that change, and processes that end."""

import logging
import os
import pickle
import random
import threading
import traceback
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

import stoker
from stoker import DataError
from stoker.dataset.dataset import view_of
from stoker.engine.overflow import Allowance
from stoker.engine.window import Window
from stoker.order.spans import Spans
from stoker.storage.remote.reading import Abandoned
from stoker.views.request import Context
from tests.cloud.mocks import soon
from tests.proxy import refusal
from tests.support import few_blocks, run_python

X = np.random.default_rng(0).integers(0, 1 << 62, 200_000)


@pytest.fixture
def put(s3, tmp_path):
    def put(values=X):
        pq.write_table(pa.table({"x": values}), tmp_path / "x.parquet", row_group_size=10_000, use_dictionary=False)
        return s3.put(tmp_path / "x.parquet")

    return put


def batches(data, **options):
    with few_blocks(), stoker.Loader(data, 1000, shuffle=stoker.Shuffle("400kB"), **options) as loader:
        yield from (batch["x"] for batch in loader)


def epoch(data, **options):
    return np.concatenate(list(batches(data, **options)))


@pytest.mark.parametrize("fault", [refusal(503, "SlowDown"), refusal(429, "Busy"), "cut", "stall", "silence"], ids=str)
def test_a_passing_fault_changes_nothing(s3, put, tmp_path, fault):
    url, numbers = put(), count()
    s3.proxy.fault = lambda asked: fault if next(numbers) % 4 == 0 and len(s3.proxy.asked) < 14 else None
    assert_array_equal(epoch(s3.open(url, {"timeout": 0.25})), epoch(stoker.open(tmp_path / "x.parquet")))


def test_a_listing_is_tried_again(s3, put):
    put()
    s3.proxy.fault = lambda asked: refusal(500, "InternalError") if len(s3.proxy.asked) < 4 else None
    assert len(s3.open(f"{s3.url}/**")) == len(X)


@pytest.mark.parametrize(
    ("answer", "kind", "message", "most"),
    [
        (refusal(403, "AccessDenied"), PermissionError, r"403 Forbidden \(AccessDenied\); check the credentials", 2),
        (refusal(404, "NoSuchKey"), FileNotFoundError, "404 Not Found", 1),
        (refusal(503, "SlowDown"), ConnectionError, "Gave up after 4 attempts, as the store answered 503", 4),
    ],
)
def test_a_persistent_fault_is_the_stores_and_not_damage(s3, put, answer, kind, message, most):
    data = s3.open(url := put(), {"retries": 3})
    loader = iter(stoker.Loader(data, 1000))
    s3.proxy.fault = lambda asked: answer
    s3.proxy.reset()
    with pytest.raises(kind, match=f"{message}.*{url}"):
        data[50_000]
    assert len(s3.proxy.asked) == most
    with pytest.raises(kind, match=message):
        next(loader)
    s3.proxy.fault = lambda asked: None
    assert_array_equal(data[:]["x"], X)


def test_wrong_keys_fail_at_once_and_are_never_shown(s3, put, caplog):
    caplog.set_level(logging.DEBUG)
    url, secret = put(), "wrong" + "secret"
    with pytest.raises(PermissionError, match="403") as caught:
        s3.open(url, {"secret_access_key": secret, "session_token": secret})
    assert len(s3.proxy.asked) <= 2 and caught.value.__context__ is None
    loader = stoker.Loader(data := s3.open({"a": url}), 10)
    shown = f"{traceback.format_exception(caught.value)} {caplog.text} {loader!r} {loader.state_dict()} {data!r}"
    assert not any(word in shown for word in (secret, *s3.server.keys[0]))


@pytest.mark.parametrize("storage", [{}, {"disk_cache": "1GB"}])
def test_a_replaced_object_gives_new_rows_between_runs_and_an_error_during_one(s3, put, tmp_path, storage):
    url = put()
    assert_array_equal(s3.open(url, storage).cache(tmp_path / "cache")[:]["x"], X)
    put(X[::-1])
    running = batches(s3.open(url, storage), workers=0)
    assert (old := set(X.tolist())).issuperset(next(running).tolist())
    assert_array_equal(s3.open(url).cache(tmp_path / "cache")[:]["x"], X[::-1])
    put(X + 1)
    with pytest.raises(DataError, match=f"^{url} was replaced after it was opened"):
        for batch in running:
            assert old.issuperset(batch.tolist())


@pytest.mark.parametrize("source", ["profile", "environment", "provider"])
def test_credentials_that_expire_during_a_run_are_renewed(s3, put, monkeypatch, tmp_path, source):
    url, now, options = put(), {}, {"endpoint": s3.proxy.url}

    def issue(key, secret):
        now.update(access_key_id=key, secret_access_key=secret, expires_at=None)
        if source == "profile":
            (tmp_path / "keys").write_text(f"[job]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\n")
            monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
            monkeypatch.setenv("AWS_PROFILE", "job")
        elif source == "environment":
            monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
            monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
        else:
            options["credential_provider"] = now.copy

    old, new = s3.server.keys
    issue(*old)
    running = batches(stoker.open(url, storage_options=options), workers=0)
    seen = [next(running)]
    issue(*new)
    s3.proxy.fault = lambda asked: refusal(400, "ExpiredToken") if old[0] in asked.headers["Authorization"] else None
    assert_array_equal(np.sort(np.concatenate([*seen, *running])), np.sort(X))
    assert new[0] in s3.proxy.asked[-1].headers["Authorization"]


def test_a_named_profile_wins_over_the_environment_and_may_run_a_command(s3, put, monkeypatch, tmp_path):
    key, secret = s3.server.keys[1]
    (tmp_path / "keys").write_text(f'{{"Version": 1, "AccessKeyId": "{key}", "SecretAccessKey": "{secret}"}}')
    profile = f"[profile job]\nregion = eu-west-3\ncredential_process = cat '{tmp_path}/keys'\n"
    (tmp_path / "config").write_text(profile)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, "other")
    assert len(stoker.open(put(), storage_options={"profile": "job", "endpoint_url": s3.proxy.url})) == len(X)
    assert "/eu-west-3/" in s3.proxy.asked[-1].headers["Authorization"]
    assert len(s3.open(put())) == len(X) and "x-amz-security-token" not in s3.proxy.asked[-1].headers


def pages():
    folder = os.path.join(os.environ["STOKER_CACHE"], "objects")
    return [os.path.join(folder, name) for name in os.listdir(folder)] if os.path.exists(folder) else []


def test_the_disk_cache_serves_a_second_run_and_keeps_nothing_partial_or_damaged(s3, put):
    url, storage = put(), {"disk_cache": "1GB", "retries": 1}
    s3.proxy.fault = lambda asked: "cut"
    with pytest.raises(ConnectionError, match="cut short"):
        s3.open(url, storage)
    assert not pages()
    s3.proxy.fault = lambda asked: None
    first = epoch(s3.open(url, storage))
    s3.proxy.reset()
    assert_array_equal(epoch(s3.open(url, storage)), first)
    assert s3.proxy.sent == 0
    with open(pages()[0], "r+b") as page:
        page.write(b"damage")
    os.truncate(pages()[1], 1000)
    assert_array_equal(epoch(s3.open(url, storage)), first)


def test_the_disk_cache_is_private_keeps_to_its_size_and_may_be_unwritable(s3, put, monkeypatch, tmp_path, caplog):
    assert_array_equal(s3.open(url := put(), {"disk_cache": "600kB"})[:]["x"], X)
    assert {os.stat(path).st_mode & 0o777 for path in pages()} == {0o600}
    assert os.stat(os.path.dirname(pages()[0])).st_mode & 0o777 == 0o700
    assert 0 < sum(map(os.path.getsize, pages())) <= 600_000
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "x.parquet"))
    assert_array_equal(s3.open(url, {"disk_cache": "600kB"})[:]["x"], X)
    assert caplog.text.count("without the disk cache") == 1


def test_pause_stops_requests_and_close_leaves_no_thread(s3, put, our_threads):
    with few_blocks(), stoker.Loader(s3.open(put()), 1000, shuffle=stoker.Shuffle("200kB"), prefetch=2) as loader:
        next(running := iter(loader))
        loader.pause()
        assert soon(lambda: "stoker-requests" not in [thread.name for thread in our_threads()])
        asked = len(s3.proxy.asked)
        assert s3.proxy.sent < X.nbytes / 2
        loader.resume()
        assert len(list(running)) == 199 and len(s3.proxy.asked) > asked
    assert soon(lambda: not our_threads())


def test_a_window_that_is_dropped_gives_up_its_stalled_requests(s3, put, our_threads):
    data, dropped = s3.open(put()), threading.Event()
    window = Window.in_memory(view_of(data), Spans.between(0, len(X)), Allowance(0), Context(stopped=dropped.is_set))
    s3.proxy.fault = lambda asked: dropped.set() or "silence"
    with pytest.raises(Abandoned):
        window.fill()
    assert soon(lambda: not our_threads() and not s3.proxy.open)


@pytest.mark.parametrize("workers", [0, 2])
def test_ctrl_c_and_exit_do_not_wait_for_a_stalled_store(s3, put, workers):
    code = """
        import os, pickle, signal, sys, threading, stoker
        loader = stoker.Loader(pickle.loads(bytes.fromhex(sys.argv[1])), 1000, workers=int(sys.argv[2]))
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            list(loader)
        except KeyboardInterrupt:
            print("interrupted")
    """
    data = s3.open(put(), {"timeout": 600})
    view_of(data).fingerprint  # noqa: B018
    s3.proxy.fault = lambda asked: "stall"
    assert run_python(code, pickle.dumps(data).hex(), workers) == "interrupted\n"


def test_reads_equal_those_of_the_local_file(s3, tmp_path):
    from stoker.storage.files import Extent, File, expecting
    from stoker.storage.remote.urls import opening

    chance = random.Random(0)
    (tmp_path / "bytes").write_bytes(content := chance.randbytes(1_500_001))
    with opening(s3.options):
        file = File.at(s3.put(tmp_path / "bytes"))

    def ranges():
        offsets = np.array([chance.randrange(len(content)) for _ in range(chance.randrange(8))], np.int64)
        sizes = np.array([chance.choice([0, 1, 5000, 70_000, 200_000]) for _ in offsets], np.int64)
        return offsets, np.minimum(sizes, len(content) - offsets)

    with file.stream() as stream:
        assert b"".join(iter(lambda: stream.read(30_000), b"")) == content
        for _ in range(20):
            offsets, sizes = ranges()
            pieces = [content[at : at + size] for at, size in zip(offsets, sizes, strict=True)]
            with expecting([Extent(file, *ranges())]):
                file.read_ranges(offsets, sizes, out := np.empty(sizes.sum(), np.uint8))
                assert out.tobytes() == b"".join(pieces)
                for at, piece in zip(offsets.tolist(), pieces, strict=True):
                    assert stream.seek(at) == at and stream.read(len(piece)) == file.read(at, len(piece)) == piece
    assert file.read(len(content) - 1, 9) == content[-1:] and file.read(len(content) + 5, 1) == b""
    with pytest.raises(DataError, match="cut short"):
        file.read_ranges(np.array([len(content) - 1]), np.array([2]), np.empty(2, np.uint8))
