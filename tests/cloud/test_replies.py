"""What servers may legally answer, how addresses are spelled, and objects that are replaced."""

import asyncio
import logging
import re
from contextlib import ExitStack
from email.utils import formatdate
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import zarr

import stoker
from stoker import DataError
from tests.cloud import mocks
from tests.cloud.mocks import SECRET, bucket, chunked, served, site, values
from tests.proxy import Loopback
from tests.storage.test_descriptors import PRELUDE
from tests.support import run_python

X = np.arange(50_000)


def whole(status, headers, body):
    """Answers 200 to a range that is the whole file."""
    if headers.get("Content-Range") != f"bytes 0-{len(body) - 1}/{len(body)}":
        return status, headers, body
    return 200, {name: value for name, value in headers.items() if name != "Content-Range"}, body


def dated(status, headers, body):
    """Gives a date that changes with the file, and no ETag."""
    date = formatdate(int(headers.pop("ETag", "0").strip('"')), usegmt=True)
    return status, headers | {"Last-Modified": date}, body


def reshaped(server, *changes):
    def answer(asked, plain=server.answer):
        reply = plain(asked)
        for change in changes:
            reply = change(*reply)
        return reply

    server.answer = answer
    return server


@pytest.fixture
def serve(folder):
    """A function that gives the folder's address under a scheme, and the options for it."""

    def serve(scheme, *changes):
        server = stack.enter_context(reshaped(site(folder) if scheme in ("http", "hf") else bucket(folder), *changes))
        if scheme == "http":
            return server.url, {}
        if scheme == "hf":
            hub = stack.enter_context(mocks.hub(folder, server))
            return "hf://datasets/me/set", {"endpoint": hub.url, "token": SECRET}
        account = {"account_name": "me"} if scheme == "az" else {}
        return f"{scheme}://data", {"endpoint": server.url, "anonymous": True} | account

    with ExitStack() as stack:
        yield serve


@pytest.mark.parametrize(
    ("scheme", "changes"),
    [
        *((scheme, [whole]) for scheme in ("http", "hf", "s3", "gs", "az")),
        *((scheme, changes) for scheme in ("http", "hf") for changes in ([chunked], [whole, chunked])),
    ],
)
def test_a_chunked_206_and_a_200_for_a_whole_file_are_read(folder, serve, scheme, changes):
    url, options = serve(scheme, *changes)
    np.save(folder / "x.npy", X)
    assert values(f"{url}/x.npy", retries=0, **options) == X.tolist()
    assert values(f"{url}/train/a b/2.npy", retries=0, **options) == [2]


@pytest.mark.parametrize("changes", [[], [chunked]])
def test_other_bytes_than_those_asked_for_are_refused(folder, changes):
    np.save(folder / "x.npy", X)
    with reshaped(site(folder), *changes) as server:
        data, answer = stoker.open(f"{server.url}/x.npy", storage_options={"retries": 1}), server.answer
        for headers in ({}, {"Range": "bytes=0-16383"}):
            server.answer = lambda asked, headers=headers: answer(asked._replace(headers=headers))
            with pytest.raises(OSError, match="does not serve ranges"):
                data[30_000]
        server.answer, server.fault = answer, lambda asked: "cut"
        with pytest.raises(ConnectionError, match="cut short"):
            data[30_000]


def test_a_site_is_left_alone_for_as_long_as_it_asks(folder, monkeypatch, caplog):
    slept, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: slept.append(seconds) or sleep(0))
    caplog.set_level(logging.DEBUG)
    with site(folder) as server:
        server.fault = lambda asked: None if slept else (429, {"Retry-After": 90}, b"")
        assert values(f"{server.url}/train/a b/2.npy?sig={SECRET}", retries=1) == [2]
    assert 90 < sum(slept) < 91 and SECRET not in caplog.text


def test_an_address_is_sent_as_it_was_spelled(folder):
    """As S3 does, this site reads a bare + as a space."""
    for name, number in (("a+b", 1), ("a b", 2)):
        np.save(folder / f"{name}.npy", [number])
        zarr.create_array(folder / f"{name}.zarr", data=np.array([number]))

    def answer(asked):
        name = "a b.npy" if "?" in asked.target else unquote(urlsplit(asked.target).path[1:].replace("+", " "))
        return served(folder / name, asked)

    with Loopback(answer) as server:
        for ending in ("npy", "zarr"):
            assert values(f"{server.url}/a%2Bb.{ending}") == [1]
            assert values(f"{server.url}/a+b.{ending}") == [2]
        for other in ("a+b.npy", "a%2Bb.npy?version=2"):
            assert sorted(values([f"{server.url}/a%2Bb.npy", f"{server.url}/{other}"])) == [1, 2]


@pytest.mark.parametrize("successor", [X + 1, X[:35_000], X[:1]], ids=["same size", "shorter", "tiny"])
@pytest.mark.parametrize(
    ("scheme", "changes"),
    [
        *((scheme, []) for scheme in ("http", "s3", "gs", "az")),
        *(("http", changes) for changes in ([chunked], [dated], [dated, chunked])),
    ],
)
def test_an_object_that_is_replaced_is_an_error(folder, serve, scheme, changes, successor):
    url, options = serve(scheme, *changes)
    np.save(folder / "x.npy", X)
    data = stoker.open(f"{url}/x.npy", storage_options=options)
    assert data[10_000]["data"] == 10_000
    np.save(folder / "x.npy", successor)
    with pytest.raises(DataError, match=re.escape(f"{url}/x.npy was replaced")):
        data[30_000:]


@pytest.mark.parametrize("scheme", ["http", "s3"])
@pytest.mark.parametrize("version", [2, 3])
def test_a_zarr_array_that_is_replaced_is_an_error_even_in_chunks_not_yet_read(folder, serve, scheme, version):
    url, options = serve(scheme)
    zarr.create_array(folder / "x.zarr", data=X[:1000], chunks=(10,), zarr_format=version)
    data = stoker.open(f"{url}/x.zarr", storage_options=options)
    assert data[5]["data"] == 5
    zarr.create_array(folder / "x.zarr", data=X[:1000] / 2, chunks=(10,), zarr_format=version, overwrite=True)
    for _ in range(2):
        with pytest.raises(DataError, match="was replaced"):
            data[555]


@pytest.mark.parametrize(("scheme", "changes"), [("s3", []), ("http", [chunked])])
def test_too_many_open_files_is_not_blamed_on_the_store(folder, serve, tmp_path, scheme, changes):
    url, options = serve(
        scheme, lambda status, headers, body: (status, headers | {"Connection": "close"}, body), *changes
    )
    np.save(folder / "x.npy", X)
    code = f"""
work = lambda: stoker.open("{url}/x.npy", storage_options={options | {"retries": 0}})[40_000]["data"]
attempt(work)
attempt(lambda data=stoker.open("{url}/x.npy", storage_options={options | {"retries": 0}}): data[:]["data"].sum())
"""
    assert set(run_python(PRELUDE + code, tmp_path).splitlines()) == {"same", "named"}
