import os
import uuid

import numpy as np
import pytest

import stoker
from tests.proxy import Loopback, proxy_to
from tests.seaweed import Server


@pytest.fixture(scope="package")
def seaweed():
    with Server() as server:
        yield server


@pytest.fixture(scope="package")
def nothing():
    with Loopback(lambda asked: (404, {}, b"")) as server:
        yield server


@pytest.fixture(autouse=True)
def no_cloud(monkeypatch, tmp_path, nothing):
    """Hides the machine's credentials, and points every default address at a server that has nothing."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_", "HF_TOKEN", "HUGGING_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name in ("HOME", "HF_HOME", "STOKER_CACHE"):
        monkeypatch.setenv(name, str(tmp_path / f".{name.lower()}"))
    addresses = (
        "AWS_ENDPOINT_URL",
        "AWS_METADATA_ENDPOINT",
        "GOOGLE_BASE_URL",
        "AZURE_STORAGE_ENDPOINT",
        "HF_ENDPOINT",
    )
    for name in (*addresses, "AZURE_MSI_ENDPOINT"):
        monkeypatch.setenv(name, nothing.url)
    # huggingface_hub reads these from the environment once, as it is imported.
    for name, value in (("HF_HUB_OFFLINE", False), ("ENDPOINT", nothing.url), ("HF_TOKEN_PATH", f"{tmp_path}/token")):
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, nothing.url.removeprefix("http://"))


class S3:
    """A prefix of one test's own, behind a proxy."""

    def __init__(self, server, proxy):
        self.server, self.proxy, self.prefix = server, proxy, uuid.uuid4().hex
        self.url = f"s3://{server.bucket}/{self.prefix}"
        key, secret = server.keys[0]
        self.options = {"endpoint": proxy.url, "access_key_id": key, "secret_access_key": secret}

    def put(self, path):
        return self.server.upload(path, f"{self.prefix}/{path.name}")

    def open(self, url, storage=None, **options):
        return stoker.open(url, storage_options=self.options | (storage or {}), **options)


@pytest.fixture
def s3(seaweed):
    with proxy_to(seaweed.port) as proxy:
        yield S3(seaweed, proxy)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr("stoker.storage.remote.failures._FIRST_PAUSE_SECONDS", 0.002)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "served" / "train" / "a b").mkdir(parents=True)
    for number in (1, 2, 10):
        np.save(folder / f"{number}.npy", [number])
    return tmp_path / "served"
