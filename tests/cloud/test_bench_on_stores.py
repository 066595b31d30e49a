"""`stoker bench` on the S3 server. It lies here to share that server with the other tests of stores."""

import io
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from stoker.tools.bench import layout, workload
from stoker.tools.bench.checks import settings_of
from stoker.tools.bench.feeds import OwnFeed
from stoker.tools.bench.launch import Command
from stoker.tools.bench.order import Share
from stoker.tools.bench.run import bench
from stoker.tools.bench.settings import FORMATS
from tests.proxy import refusal

SMALL = {
    "workflow.evaluation": False,
    "dataset.data_folder": "data",
    "dataset.num_files_train": 8,
    "dataset.num_files_eval": 0,
    "dataset.record_length_bytes": 4096,
    "reader.batch_size": 1,
    "train.epochs": 1,
    "train.computation_time": 0,
    "output.folder": "out",
}
GENERATE = {"workflow.generate_data": True, "workflow.train": False}


def words(keys):
    return [f"++workload.{key}={value}" for key, value in (SMALL | keys).items()]


def run(keys, *first, **options):
    outcome = bench(Command([*first, *words(keys)], **options))
    return outcome and json.loads(Path("out/summary.json").read_text())


@pytest.fixture
def direct(s3, tmp_path, monkeypatch):
    """DLIO's keys for the server itself, since the proxy takes no writes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    options = s3.options | {"endpoint": None, "endpoint_url": f"http://127.0.0.1:{s3.server.port}"}
    keys = {f"storage.storage_options.{name}": value for name, value in options.items() if value}
    return keys | {"storage.storage_type": "s3", "storage.storage_root": s3.url.removeprefix("s3://")}


@pytest.fixture
def proxied(s3, direct):
    return direct | {"storage.storage_options.endpoint_url": s3.proxy.url}


def objects(s3):
    return {one["path"].partition("/")[2]: one["size"] for one in s3.server.store.list(s3.prefix).collect()}


CASES = [{"dataset.format": name, "dataset.num_samples_per_file": 2} for name in FORMATS[:-1]]
CASES += [{"dataset.format": "tfrecord"}, CASES[3] | {"dataset.compression": "gzip"}]


@pytest.mark.parametrize("keys", CASES, ids=lambda keys: "-".join(map(str, keys.values())))
def test_each_epoch_gets_the_disks_samples_from_the_store(s3, direct, proxied, keys):
    keys = keys | {"dataset.num_files_train": 2, "reader.read_threads": 2}
    run(keys | GENERATE)
    run(keys | GENERATE | direct)
    assert objects(s3) == {str(path): path.stat().st_size for path in Path("data").rglob("*") if path.is_file()}
    epochs = []
    for place in ({}, proxied):
        settings, _ = settings_of(workload.load(words(keys | place), None))
        feed = OwnFeed(Share(settings, settings.train, layout.discover(settings, settings.train)[0], 0, 1), 60)
        for epoch in (1, 2):
            s3.proxy.reset()
            batches = [(one.batch.tobytes(), one.stored) for one in feed.batches(epoch)]
            epochs.append(batches)
            assert not place or s3.proxy.sent >= sum(stored for _, stored in batches) > 0
        feed.close()
    assert epochs[:2] == epochs[2:]


def test_a_run_passes_deletes_only_its_own_and_saves_no_secret(s3, direct, capsys):
    keys = direct | {"workflow.generate_data": True, "train.computation_time": 0.001, "metric.au": 0}
    summary = run(keys | {"dataset.num_files_train": 16}, ranks=2, cold=True)
    assert (summary["verdict"]["outcome"], summary["bytes_read"]) == ("pass", 16 * 4096)
    saved = "".join(path.read_text() for path in Path("out").rglob("*") if path.is_file()) + str(capsys.readouterr())
    assert s3.url in saved and not any(secret in saved for secret in s3.server.keys[0])
    np.savez(mine := io.BytesIO(), x=np.zeros((64, 64, 1), np.uint8))
    s3.server.store.put(f"{s3.prefix}/data/train/0/img_00_of_16.npz", mine.getvalue())
    with pytest.raises(FileExistsError, match="img_00_of_16.npz is there already"):
        run(keys | {"dataset.num_files_train": 16})
    run(direct | {"dataset.num_files_train": 16, "dataset.keep_files": False})
    assert list(objects(s3)) == ["data/train/0/img_00_of_16.npz"]


def test_checkpoints_go_to_the_store_and_come_back(s3, direct, proxied):
    keys = {"checkpoint.time_between_checkpoints": 0, "checkpoint.num_checkpoints_read": 1}
    for _ in range(2):  # the second replaces the first, of which one file is sent in parts
        summary = run(direct | keys | {"checkpoint.num_checkpoints_write": 1}, "workload=llama3_8b", scale=2e-4)
    size = summary["metric"]["checkpoint_size_GB"] * 2**30
    assert sum(objects(s3).values()) == size and summary["verdict"]["outcome"] == "measured"
    run(proxied | keys | {"checkpoint.num_checkpoints_write": 0}, "workload=llama3_8b", scale=2e-4)
    assert s3.proxy.sent == size


def test_a_plugin_gets_addresses_and_is_credited_with_what_it_returns(direct, s3):
    Path("fetching.py").write_text(
        "import stoker\nclass Reader(stoker.FormatReader):\n    def get_sample(self, filename, sample_index):\n"
        f"        return stoker.open(filename, storage_options={s3.options})[:]"
    )
    keys = {"workflow.generate_data": True, "dataset.format": "npy", "reader.reader_classname": "fetching.Reader"}
    assert run(direct | keys)["bytes_read"] == 8 * 4096


def test_missing_data_and_a_refusal_name_their_cause(s3, direct, proxied):
    with pytest.raises(FileNotFoundError, match=f"{s3.url}/data/train has 0 .npz files"):
        run(proxied)
    with pytest.raises(PermissionError, match="check the credentials"):
        run(direct | GENERATE | {"storage.storage_options.secret_access_key": "wrong"})
    run(direct | GENERATE)
    s3.proxy.fault = lambda asked: refusal(503, "SlowDown") if "img_" in asked.target else None
    with pytest.raises(ConnectionError, match="Gave up after 2 attempts"):
        run(proxied | {"storage.storage_options.s3_max_attempts": 2})


@pytest.mark.slow
def test_more_readers_hide_the_proxys_delay(s3, direct, proxied):
    keys = {"dataset.num_files_train": 48, "train.computation_time": 0.025, "reader.read_threads": 2}
    run(direct | keys | GENERATE)
    s3.proxy.delay = 0.1
    first = run(proxied | keys)["verdict"]
    assert first["outcome"] == "miss" and "has room" in first["advice"][0]
    assert 0.1 <= first["measurement"]["latency"] < 0.2 and s3.proxy.deepest == 2
    threads = int(re.search(r"read_threads=(\d+)", first["advice"][0])[1])
    second = run(proxied | keys | {"reader.read_threads": threads})["verdict"]
    assert second["measurement"]["samples_per_second"] > 1.5 * first["measurement"]["samples_per_second"]
