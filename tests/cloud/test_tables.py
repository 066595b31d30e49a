"""Delta tables, Lance tables and a plugin's folders in an object store."""

import importlib
import pickle
import sys
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta

import lance
import numpy as np
import pyarrow as pa
import pytest
from deltalake import write_deltalake

import stoker
from stoker.testing import check_source
from tests.cloud.mocks import SECRET, bucket, site
from tests.delta_tables import delete_rows
from tests.plugins import install_example

TABLE = pa.table({"id": range(60), "city": ["New York", "a/b"] * 30, "grid": [[[1, 2]]] * 60})


@pytest.fixture(autouse=True)
def only_loopback(no_cloud, monkeypatch, nothing):
    """Whatever address these libraries might fall back on, the request goes to the server that has nothing."""
    for name, value in (("HTTP_PROXY", nothing.url), ("HTTPS_PROXY", nothing.url), ("NO_PROXY", "127.0.0.1")):
        monkeypatch.setenv(name, value)


def delta_table(path):
    write_deltalake(path, TABLE, partition_by=["city"])
    delete_rows(path, lambda count: [0, 7])
    return path


def lance_table(path):
    lance.write_dataset(TABLE, path, max_rows_per_file=25).delete("id IN (0, 1, 14, 15)")
    return path


TABLES = pytest.mark.parametrize("write", [delta_table, lance_table])


@TABLES
def test_a_remote_table_equals_the_local_one_and_takes_its_state(s3, tmp_path, monkeypatch, write):
    local = stoker.open(path := write(tmp_path / "my table"))
    monkeypatch.setenv("AWS_SESSION_TOKEN", "another's")
    remote = s3.open(s3.put(path))
    assert len(local) == 56 and len(s3.open(s3.url, version=int(write is lance_table))) == 60
    check_source(remote, local[:])
    stoker.Loader(remote, 8, shuffle=True).load_state_dict(stoker.Loader(local, 8, shuffle=True).state_dict())


@TABLES
def test_credentials_come_from_the_environment_too(s3, tmp_path, monkeypatch, write):
    url = s3.put(write(tmp_path / "table"))
    for name, option in (("ENDPOINT_URL", "endpoint"), ("ACCESS_KEY_ID", None), ("SECRET_ACCESS_KEY", None)):
        monkeypatch.setenv(f"AWS_{name}", s3.options[option or name.lower()])
    assert len(stoker.open(url)[:]["id"]) == 56


@TABLES
@pytest.mark.parametrize(
    ("scheme", "options", "authorization"),
    [
        ("gs", {"bearer_token": SECRET}, f"Bearer {SECRET}"),
        ("gs", {"anonymous": True}, ""),
        ("az", {"account_name": "me", "account_key": SECRET}, "SharedKey me"),
    ],
)
def test_google_and_azure(tmp_path, write, scheme, options, authorization):
    local = stoker.open(write(tmp_path / "served" / "table"))
    refused = write is delta_table and "bearer_token" in options
    with bucket(tmp_path / "served") as server, pytest.raises(ValueError, match="bearer") if refused else nullcontext():
        remote = stoker.open(
            f"{scheme}://data/table", storage_options={"endpoint": server.url, "retries": 0, **options}
        )
        assert remote[:]["id"].tolist() == local[:]["id"].tolist()
        assert {asked.headers.get("Authorization", "").partition(":")[0] for asked in server.asked} == {authorization}


def test_lance_gets_new_credentials_before_the_old_ones_run_out(s3, tmp_path):
    url, keys = s3.put(lance_table(tmp_path / "table")), list(s3.server.keys)

    def provider():
        soon = datetime.now(UTC) + timedelta(seconds=30)
        return {"access_key_id": keys[0][0], "secret_access_key": keys[0][1], "token": None, "expires_at": soon}

    data = stoker.open(url, storage_options={"endpoint": s3.proxy.url, "credential_provider": provider})
    keys.pop(0)
    assert len(data[:]["id"]) == 56 and keys[0][0] in s3.proxy.asked[-1].headers["Authorization"]


def test_no_row_of_a_lance_table_is_skipped_for_a_failing_store(s3, tmp_path):
    data = s3.open(s3.put(lance_table(tmp_path / "table")), {"retries": 0}, columns=["id"])
    for file in (tmp_path / "table" / "data").iterdir():
        s3.server.store.delete(f"{s3.prefix}/table/data/{file.name}")
    with pytest.raises(ConnectionError, match="Lance cannot read version 2") as caught:
        list(stoker.Loader(pickle.loads(pickle.dumps(data)), 8, skip_errors=100))
    assert s3.options["secret_access_key"] not in str(caught.value)


def test_a_table_on_a_web_server_is_refused(tmp_path):
    delta_table(tmp_path / "table")
    with site(tmp_path) as server, pytest.raises(stoker.DataError, match="from a disk or from s3://"):
        stoker.open(f"{server.url}/table/_delta_log/{0:020}.json", format="delta")


def test_a_plugins_folders_are_read_in_place(s3, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(install_example(tmp_path / "site"))
    try:
        for start in (0, 30):
            importlib.import_module("column_folder").write(tmp_path / f"all/{start}", {"y": np.arange(30) + start})
        check_source(s3.open(s3.put(tmp_path / "all")), {"y": np.arange(60)})
    finally:
        del sys.modules["column_folder"]
