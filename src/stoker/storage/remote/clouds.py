"""Clients for S3, Google Cloud Storage and Azure. obstore reads the environment; profiles are read here."""

import configparser
import json
import os
import re
import shlex
import subprocess
from datetime import datetime
from functools import partial
from importlib import import_module
from typing import Any

from stoker.storage.remote.library import library
from stoker.storage.remote.options import Options

_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_PROFILE_KEYS = {f"aws_{name}": name for name in ("access_key_id", "secret_access_key", "session_token")}
_CONNECTION_KEYS = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_key",
    "BlobEndpoint": "endpoint",
}


def settings_for(root: str, options: Options) -> dict[str, Any]:
    """Read afresh each time, since credentials are renewed where they are kept."""
    scheme, settings = root[:2], dict(options.rest)
    if endpoint := next(filter(None, map(os.environ.get, _ENDPOINTS[scheme])), None):
        settings.setdefault("endpoint", endpoint)
    if scheme == "s3":
        settings = _for_s3(settings, options.anonymous)
    elif scheme == "az":
        text = settings.pop("connection_string", None)
        if text is None and "account_name" not in settings:
            text = os.environ.get("AZURE_STORAGE_CONNECTION_STRING")
        pairs = (part.partition("=") for part in (text or "").split(";"))
        settings = {_CONNECTION_KEYS[name]: value for name, _, value in pairs if name in _CONNECTION_KEYS} | settings
    return settings | ({"skip_signature": True} if options.anonymous else {})


def client_for(root: str, options: Options) -> Any:
    scheme, settings = root[:2], settings_for(root, options)
    plain_http = str(settings.get("endpoint")).startswith("http://") or bool(settings.get("use_emulator"))
    if "endpoint" in settings and scheme == "gs":
        settings["base_url"] = settings.pop("endpoint")
    elif "endpoint" in settings and "AWS_ENDPOINT_URL_S3" in os.environ and scheme == "s3":
        settings["aws_endpoint_url_s3"] = settings["endpoint"]  # or the variable would win
    kind = getattr(library()._store, {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}[scheme])
    return build(root, partial(kind, root[5:], **settings, **options.for_client({}, plain_http)))


def build(root: str, make: Any) -> Any:
    try:
        return make()
    except Exception as error:
        unknown = re.search(r"[Kk]ey:? '(\w+)' is not valid", str(error))
        account = "Account must be specified" in str(error)
    if unknown:
        raise ValueError(f"{root} has no storage option {unknown[1]!r}; see docs/cloud.md for those that it has")
    if account:
        raise ValueError(f'{root} needs its account; give storage_options={{"account_name": ...}}')
    raise ValueError(f"the credentials or storage_options for {root} are incomplete or malformed; see docs/cloud.md")


def _for_s3(settings: dict[str, Any], anonymous: bool) -> dict[str, Any]:
    """As in AWS's own tools, keys in the environment give way only to a profile that is named in the call."""
    environment, named = os.environ, settings.pop("profile", None)
    name = named or environment.get("AWS_PROFILE") or "default"
    profile = _profile(name)
    if not profile and name != "default":
        raise ValueError(f"there is no AWS profile {name!r} in ~/.aws/config or ~/.aws/credentials; check its name")
    if "token" in settings:
        settings["session_token"] = settings.pop("token")
    if "endpoint_url" in profile:
        settings.setdefault("endpoint", profile["endpoint_url"])
    if "region" in profile and not ("AWS_REGION" in environment or "AWS_DEFAULT_REGION" in environment):
        settings.setdefault("region", profile["region"])
    if anonymous or "credential_provider" in settings:
        return settings
    if "access_key_id" not in settings:
        if "AWS_ACCESS_KEY_ID" in environment and not named:
            return settings
        if any(key in profile for key in ("role_arn", "sso_session", "sso_start_url")):
            return settings | {"credential_provider": _through_boto3(name)}
        if "aws_access_key_id" not in profile:
            command = profile.get("credential_process")
            return settings | ({"credential_provider": partial(_run, command)} if command else {})
        settings |= {ours: profile[theirs] for theirs, ours in _PROFILE_KEYS.items() if theirs in profile}
    if "secret_access_key" not in settings:
        raise ValueError("an access_key_id is given without its secret_access_key; give both")
    # As settings, these keys would be sent with a session token from the environment, which belongs to others.
    keys = {key: settings.pop(key) for key in ("access_key_id", "secret_access_key")}
    return settings | {
        "credential_provider": partial(dict, keys, token=settings.pop("session_token", None), expires_at=None)
    }


def _profile(name: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for variable, default, section in (
        ("AWS_CONFIG_FILE", "~/.aws/config", name if name == "default" else f"profile {name}"),
        ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", name),
    ):
        parser, path = configparser.RawConfigParser(strict=False), os.path.expanduser(os.environ.get(variable, default))
        try:
            parser.read(path)
        except (configparser.Error, UnicodeError):
            pass  # its message quotes the line
        else:
            found |= dict(parser[section]) if parser.has_section(section) else {}
            continue
        raise ValueError(f"{path} cannot be parsed; mend it, or give the keys in storage_options=")
    return found


def _run(command: str) -> dict[str, Any]:
    given = json.loads(subprocess.run(shlex.split(command), stdout=subprocess.PIPE, check=True, timeout=120).stdout)
    return {
        "access_key_id": given["AccessKeyId"],
        "secret_access_key": given["SecretAccessKey"],
        "token": given.get("SessionToken"),
        "expires_at": datetime.fromisoformat(given["Expiration"]) if given.get("Expiration") else None,
    }


def _through_boto3(name: str) -> Any:
    try:
        boto3 = import_module("boto3")
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            f"the AWS profile {name!r} assumes a role or signs in through SSO, which needs boto3; "
            "install it with: pip install boto3"
        ) from None
    return import_module("obstore.auth.boto3").Boto3CredentialProvider(boto3.Session(profile_name=name))
