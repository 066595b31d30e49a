"""Clients for S3, Google Cloud Storage and Azure."""

import os
import re
from functools import partial
from typing import Any

from stoker.storage.descriptors import require_descriptor
from stoker.storage.remote import aws, azure
from stoker.storage.remote.options import Options
from stoker.storage.remote.runtime import obstore

_ENDPOINTS = {"s3": (), "gs": ("GOOGLE_BASE_URL",), "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT")}


def settings_for(root: str, options: Options) -> dict[str, Any]:
    """Return obstore's settings. They are read afresh each time, since credentials are renewed where they are kept."""
    scheme, settings = root[:2], dict(options.rest)
    if scheme == "s3":
        settings = aws.with_credentials(settings)
    elif scheme == "az":
        settings = azure.settings_from(settings)
    if endpoint := next(filter(None, map(os.environ.get, _ENDPOINTS[scheme])), None):
        settings.setdefault("endpoint", endpoint)
    return settings | ({"skip_signature": True} if options.anonymous else {})


def client_for(root: str, options: Options, retries: int = 0) -> Any:
    """Return a new client. `retries` are obstore's own, for each request."""
    scheme, settings = root[:2], settings_for(root, options)
    plain_http = str(settings.get("endpoint")).startswith("http://") or bool(settings.get("use_emulator"))
    if "endpoint" in settings and scheme == "gs":
        settings["base_url"] = settings.pop("endpoint")
    elif "endpoint" in settings and "AWS_ENDPOINT_URL_S3" in os.environ and scheme == "s3":
        settings["aws_endpoint_url_s3"] = settings["endpoint"]  # or the variable would win
    kind = getattr(obstore()._store, {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}[scheme])
    return build(root, partial(kind, root[5:], **settings, **options.for_client({}, plain_http, retries)))


def build(root: str, make: Any) -> Any:
    try:
        return make()
    except Exception as error:
        unknown = re.search(r"[Kk]ey:? '(\w+)' is not valid", str(error))
        account = "Account must be specified" in str(error)
    require_descriptor(root)  # without one, obstore says only that it has found no certificates
    if unknown:
        raise ValueError(f"{root} has no storage option {unknown[1]!r}; see docs/cloud.md for those that it has")
    if account:
        raise ValueError(f'{root} needs its account; give storage_options={{"account_name": ...}}')
    raise ValueError(f"the credentials or storage_options for {root} are incomplete or malformed; see docs/cloud.md")
