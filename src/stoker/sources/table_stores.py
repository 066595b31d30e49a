"""Where a Delta or Lance table lies, in the terms of its own library."""

import math
import os
from typing import Any, NamedTuple

from stoker.errors import DataError
from stoker.storage.files import is_folder
from stoker.storage.remote.clouds import settings_for
from stoker.storage.remote.urls import is_url, located

# Both libraries are built on the object_store crate, as obstore is. A name with its cloud's prefix wins over a
# variable of the environment.
_PREFIXES = {"s3": "aws_", "gs": "google_", "az": "azure_storage_"}
_NAMES = {
    "aws_token": "aws_session_token",
    "google_endpoint": "google_base_url",
    "google_token": "google_bearer_token",
    "azure_storage_access_key": "azure_storage_account_key",
    "azure_storage_skip_signature": "azure_skip_signature",
    "azure_storage_use_azure_cli": "azure_use_azure_cli",
}


class Access(NamedTuple):
    """A library's `storage_options`, and the time at which the credentials in them run out."""

    options: dict[str, str] | None = None
    expires: float = math.inf


def require_table_folder(path: str, kind: str) -> None:
    if is_url(path) and path.partition(":")[0] not in _PREFIXES:
        raise DataError(
            f"{path} is a {kind} table, which can be read from a disk or from s3://, gs:// and az://; download it first"
        )
    if not is_folder(path):
        raise DataError(f"{path} is a file, and a {kind} table is a folder; open the table's folder")


def access_to(path: str) -> Access:
    """Return the settings and the current credentials with which Stoker itself would read a path."""
    if not is_url(path):
        return Access()
    store = located(path).store
    settings = settings_for(store.root, store.options)
    provider = settings.pop("credential_provider", None)
    if provider is not None and not store.options.anonymous:
        settings |= provider()
    expires = settings.pop("expires_at", None)
    if path.startswith("s3"):
        settings.setdefault("region", "us-east-1")  # or the libraries would ask the network for one
        if not settings.get("token") and "AWS_SESSION_TOKEN" in os.environ:
            settings["token"] = ""  # or they would send that one, which belongs to other keys
    prefixed = {_PREFIXES[path[:2]] + name: value for name, value in settings.items() if value is not None}
    options = {_NAMES.get(name, name): value for name, value in prefixed.items()}
    options["allow_http"] = str(settings.get("endpoint")).startswith("http://") or bool(settings.get("use_emulator"))
    # deltalake and Lance each have their own name for this.
    options["max_retries"] = options["client_max_retries"] = store.options.retries
    texts = {name: _text(value) for name, value in (options | store.options.client).items()}
    return Access(texts, math.inf if expires is None else expires.timestamp())


def _text(value: Any) -> str:
    if hasattr(value, "total_seconds"):
        return f"{round(1000 * value.total_seconds())}ms"
    return str(value).lower() if isinstance(value, bool) else str(value)
