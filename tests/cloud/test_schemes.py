"""Web servers, Google Cloud Storage and Azure, against mocks on loopback that serve a folder."""

import base64
import logging
import ssl
import subprocess
import traceback
from datetime import timedelta
from pathlib import Path
from shutil import which
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import obstore
import pytest
import zarr

import stoker
from stoker import DataError
from tests.cloud.mocks import SECRET, bucket, chunked, served, site, values
from tests.proxy import Loopback


def test_a_web_server_serves_files_and_zarr_stores(folder):
    group = zarr.open_group(folder / "g.zarr", mode="w", zarr_format=2)
    group.create_array("inner/data", data=np.arange(9) // 3, chunks=(3,))
    with site(folder) as server:
        assert values([f"{server.url}/train/a%20b/{number}.npy" for number in (10, 2)]) == [10, 2]
        assert values(f"{server.url}/g.zarr/inner/data") == [0, 0, 0, 1, 1, 1, 2, 2, 2]
        with pytest.raises(DataError, match="consolidate its metadata"):
            stoker.open(f"{server.url}/g.zarr")
        zarr.consolidate_metadata(folder / "g.zarr")
        assert stoker.open(f"{server.url}/g.zarr")[8] == {"inner/data": 2}
        with pytest.raises(FileNotFoundError, match="a web server has no listing"):
            stoker.open(f"{server.url}/train/*.npy")
        (folder / "empty").touch()
        with pytest.raises(DataError, match="is empty"):
            stoker.open(f"{server.url}/empty")
        server.fault = lambda asked: (200, {}, b"the whole file")
        with pytest.raises(OSError, match="does not serve ranges"):
            stoker.open(f"{server.url}/train/a%20b/1.npy")


@pytest.mark.skipif(not which("openssl"), reason="it needs openssl to make a certificate")
def test_https_checks_the_certificate(folder, tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run(
        [*command.split(), *extensions, "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    server = site(folder)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with server:
        url = f"https://127.0.0.1:{server.server_port}/train/a b/2.npy"
        with pytest.raises(OSError, match="certificate is not trusted"):
            values(url)
        assert values(url, client_options={"root_certificate": certificate.read_text()}) == [2]
        answer = server.answer
        server.answer = lambda asked: chunked(*answer(asked))
        assert values(url, client_options={"root_certificate": certificate.read_text()}) == [2]


def test_queries_and_logins_are_sent_and_never_shown(folder, caplog):
    caplog.set_level(logging.DEBUG)

    def answer(asked):
        assert asked.headers["Authorization"] == f"Basic {base64.b64encode(f'me:{SECRET}'.encode()).decode()}"
        return served(folder / f"train/a b/{dict(parse_qsl(urlsplit(asked.target).query))['id']}.npy", asked)

    with Loopback(answer) as server:
        urls = [f"{server.url.replace('//', f'//me:{SECRET}@')}/get?id={number}&sig={SECRET}" for number in (1, 2)]
        assert sorted(values(urls)) == [1, 2]
        data = stoker.open({"x": urls[0], "y": urls[1]})
        shown = f"{data!r} {stoker.Loader(data, 1).state_dict()}"
        for status in (403, 404, 503):
            server.fault = lambda asked, status=status: (status, {}, asked.target.encode())
            with pytest.raises(OSError, match=f"{server.url}/get") as caught:
                values(urls[0], retries=1)
            shown += "".join(traceback.format_exception(caught.value))
    assert "trying" in caplog.text and SECRET not in shown + caplog.text


def test_an_address_signed_for_s3_is_read_as_a_web_address(s3, folder):
    key = s3.put(folder / "train/a b/2.npy").split("/", 3)[3]
    assert values(obstore.sign(s3.server.store, "GET", key, timedelta(minutes=5))) == [2]


def test_one_name_in_two_stores_stays_two_datasets(folder, tmp_path):
    np.save(tmp_path / "x.npy", [7])
    np.save(folder / "x.npy", [8])
    with bucket(tmp_path) as first, bucket(folder) as second:
        options = [{"endpoint": server.url, "anonymous": True, "disk_cache": "1MB"} for server in (first, second)]
        both = [stoker.open("s3://data/x.npy", storage_options=one) for one in options]
        assert stoker.concat(both)[:]["data"].tolist() == [7, 8]


@pytest.mark.parametrize(
    ("scheme", "options", "authorization"),
    [
        ("gs", {"bearer_token": SECRET}, f"Bearer {SECRET}"),
        ("gs", {"anonymous": True}, ""),
        ("az", {"account_name": "me", "account_key": SECRET}, "SharedKey me"),
        ("az", {"connection_string": f"AccountName=me;AccountKey={SECRET}"}, "SharedKey me"),
    ],
)
def test_google_and_azure(folder, scheme, options, authorization):
    with bucket(folder) as server:
        for tail, expected in (("train", [1, 2, 10]), ("train/*/?.npy", [1, 2]), ("train/a b/10.npy", [10])):
            assert values(f"{scheme}://data/{tail}", endpoint=server.url, **options) == expected
        assert {asked.headers.get("Authorization", "").partition(":")[0] for asked in server.asked} == {authorization}


@pytest.mark.parametrize(
    ("url", "options", "kind", "message"),
    [
        (f"s3://me:{SECRET}@data/x", {}, ValueError, "no valid bucket"),
        (f"az://data/x?sv=1&sig={SECRET}", {}, ValueError, "az://data/x is followed by a query"),
        (f"http://me:{SECRET}/{SECRET}@127.0.0.1/x", {}, ValueError, "no valid host"),
        (Path("s3://data/x"), {}, ValueError, "a Path drops one"),
        ("hf://datasets/me", {}, ValueError, "names no repository"),
        ("az://data/x", {"account_key": SECRET}, ValueError, "needs its account"),
        ("gs://data/x", {"service_account_key": SECRET}, ValueError, "incomplete or malformed"),
        ("s3://data/x", {"anonymous": True, "pasword": SECRET}, ValueError, "no storage option 'pasword'"),
        ("hf://me/x", {"tokn": SECRET}, ValueError, "no storage option 'tokn'; it has token"),
        ("s3://data/x", {"key": SECRET}, ValueError, "without its secret_access_key"),
        ("s3://data/x", {"profile": "nope"}, ValueError, "no AWS profile 'nope'"),
        ("s3://data/x", {"timeout": 0}, ValueError, "positive number of seconds"),
        ("s3://data/x", {"disk_cache": "lots"}, ValueError, "positive size"),
        ("s3://data/x", [SECRET], TypeError, "must be a dict"),
        ("s3://data/x", {"retries": 0}, PermissionError, "no credentials were given.*anonymous"),
        (
            "s3://data/x",
            {"retries": 0, "credential_provider": lambda: 1 / 0},
            PermissionError,
            "with ZeroDivi",
        ),
    ],
)
def test_bad_input(url, options, kind, message):
    with pytest.raises(kind, match=message) as caught:
        stoker.open(url, storage_options=options)
    assert SECRET not in "".join(traceback.format_exception(caught.value))
