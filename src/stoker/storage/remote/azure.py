"""Azure's connection strings and keys, as obstore's settings."""

import os
import re
from functools import partial
from typing import Any

_CREDENTIALS = {"account_key", "access_key", "sas_key", "token", "client_id", "use_azure_cli", "credential_provider"}


def settings_from(given: dict[str, Any]) -> dict[str, Any]:
    """Return obstore's settings. What is given by name wins over a connection string, and that over the environment."""
    settings = dict(given)
    text = settings.pop("connection_string", None)
    if text is None and "account_name" not in settings:
        text = os.environ.get("AZURE_STORAGE_CONNECTION_STRING")
    if text:
        place, credentials = _parse(text)
        settings = place | (credentials if _CREDENTIALS.isdisjoint(settings) else {}) | settings
    # As settings, these would give way to another kind of credential in the environment.
    for name, kind in (("account_key", "access_key"), ("sas_key", "sas_token")):
        if name in settings:
            secret = settings.pop(name)
            settings.setdefault("credential_provider", partial(dict, {kind: secret, "expires_at": None}))
    return settings


def _parse(text: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings that say where the account is, and those that hold its credentials."""
    pairs = (part.partition("=") for part in text.split(";"))
    parts = {name.strip().lower(): value.strip() for name, _, value in pairs}
    if parts.get("usedevelopmentstorage", "").lower() == "true":
        return {"use_emulator": True}, {}
    account, endpoint = parts.get("accountname"), parts.get("blobendpoint", "").rstrip("/")
    if not endpoint and ("endpointsuffix" in parts or "defaultendpointsprotocol" in parts):
        protocol, suffix = parts.get("defaultendpointsprotocol", "https"), parts.get("endpointsuffix")
        endpoint = f"{protocol.lower()}://{account}.blob.{suffix or 'core.windows.net'}"
    elif not account and (host := re.match(r"https?://([\w-]+)", endpoint)):
        # A string with a SAS names no account. obstore wants one, though no such request holds it.
        account = host[1]
    if not account:
        raise ValueError("the Azure connection string has neither an AccountName nor a BlobEndpoint; copy it again")
    place = {"account_name": account, "endpoint": endpoint}
    credentials = {"account_key": parts.get("accountkey"), "sas_key": parts.get("sharedaccesssignature")}
    return _stated(place), _stated(credentials)


def _stated(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value}
