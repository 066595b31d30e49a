"""AWS profiles, and Azure's connection strings."""

import traceback
from urllib.parse import parse_qsl, urlsplit

import pytest

from stoker.storage.remote import aws, azure
from tests.cloud.mocks import SECRET, bucket, values
from tests.support import run_python


@pytest.fixture
def config(monkeypatch, tmp_path):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    return tmp_path / "config"


def test_a_profile_gives_the_endpoint_of_its_services_its_region_and_its_keys(folder, config, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    with bucket(folder) as server:
        config.write_text(
            "[profile 'my job']\nservices = own\nregion = eu-west-3\n"
            f"aws_access_key_id = KEY\naws_secret_access_key = {SECRET}\naws_session_token = session\n"
            f"[services own]\ns3 =\n  endpoint_url = {server.url}\n"
        )
        assert aws.place({"profile": "my job"}, False) == {"endpoint": server.url, "region": "eu-west-3"}
        monkeypatch.setenv("AWS_PROFILE", "my job")
        for options, region in (({}, "eu-west-3"), ({"region": "us-west-2"}, "us-west-2")):
            assert values("s3://data/train", **options) == [1, 2, 10]
            headers = server.asked[-1].headers
            assert "Credential=KEY/" in headers["Authorization"] and f"/{region}/" in headers["Authorization"]
            assert headers["x-amz-security-token"] == "session"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("", {}),
        ("region = eu-west-3", {"region": "eu-west-3"}),
        ("region = cn-north-1", {"region": "cn-north-1", "endpoint": "https://s3.cn-north-1.amazonaws.com.cn"}),
    ],
)
def test_only_an_unusual_endpoint_is_passed_on(config, monkeypatch, lines, expected):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    config.write_text(f"[default]\n{lines}\n")
    assert aws.place({}, False) == expected


def test_a_profile_that_is_broken_is_an_error_that_shows_no_key(config):
    for text, kind, message in (
        (SECRET, ValueError, "config cannot be parsed"),
        ("[default]\ncredential_process = false\n", PermissionError, "failed with CredentialRetrievalError"),
    ):
        config.write_text(text)
        with pytest.raises(kind, match=message) as caught:
            values("s3://data/x", retries=0)
        assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_keys_and_an_endpoint_need_no_other_library(folder):
    code = """
        import sys, stoker
        stoker.open("s3://data/train", storage_options={"endpoint": sys.argv[1], "key": "a", "secret": "b"})[:]
        print({"botocore", "httpx2", "huggingface_hub"} & set(sys.modules))
    """
    with bucket(folder) as server:
        assert run_python(code, server.url) == "set()\n"


@pytest.mark.parametrize("where", ["option", "variable"])
@pytest.mark.parametrize("sas", ["sv=1&sig=a%2Bb%3D", "?sv=1&sig=a%2Bb%3D"])
def test_a_connection_string_keeps_its_endpoint_and_its_sas(folder, monkeypatch, where, sas):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", SECRET)
    with bucket(folder) as server:
        options = {"connection_string": f"BlobEndpoint={server.url}/;SharedAccessSignature={sas};"}
        if where == "variable":
            monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", options.pop("connection_string"))
        assert values("az://data/train", **options) == [1, 2, 10]
    for asked in server.asked:
        assert dict(parse_qsl(urlsplit(asked.target).query))["sig"] == "a+b=" and "Authorization" not in asked.headers


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("UseDevelopmentStorage=true", {"use_emulator": True}),
        (
            "DefaultEndpointsProtocol=https;AccountName=me;EndpointSuffix=core.chinacloudapi.cn",
            {"account_name": "me", "endpoint": "https://me.blob.core.chinacloudapi.cn"},
        ),
        (
            "accountname=me; blobendpoint=https://data.example/me",
            {"account_name": "me", "endpoint": "https://data.example/me"},
        ),
    ],
)
def test_a_connection_string_says_where_its_account_is(text, expected):
    assert azure.settings_from({"connection_string": text}) == expected


def test_a_credential_that_is_given_by_name_wins_over_a_connection_string(folder):
    with bucket(folder) as server:
        text = f"AccountName=me;AccountKey={SECRET};BlobEndpoint={server.url}"
        assert values("az://data/train", connection_string=text, sas_token="sig=mine") == [1, 2, 10]
    assert all("sig=mine" in asked.target for asked in server.asked)
