"""Where an S3 bucket is, and who asks for it. boto3 reads the profiles and finds the credentials."""

import os
import re
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from typing import Any

from stoker.arguments import need

_KEYS = ("access_key_id", "secret_access_key")
# With one of these settings, obstore finds the credentials itself.
_OBSTORE_SOURCES = {
    "credential_provider",
    "container_credentials_full_uri",
    "container_credentials_relative_uri",
    "imdsv1_fallback",
    "metadata_endpoint",
    "web_identity_token_file",
}
# boto3 renews credentials that have less than this left, so those that it gives last at least so long.
_LIFETIME = timedelta(minutes=10)


def place(given: dict[str, Any], anonymous: bool) -> dict[str, Any]:
    """Return the endpoint and the region that the environment and the profile state."""
    if "access_key_id" in given and "secret_access_key" not in given:
        raise ValueError("an access_key_id is given without its secret_access_key; give both")
    has_identity = anonymous or "access_key_id" in given or not _OBSTORE_SOURCES.isdisjoint(given)
    if has_identity and "endpoint" in given and "profile" not in given:
        return {}  # Nothing is left to look up, and boto3 is slow to import.
    botocore, errors = need("botocore", "cloud", "boto3"), need("botocore.exceptions", "cloud", "boto3")
    try:
        session = _session(given.get("profile"))
        region = os.environ.get("AWS_REGION") or session.region_name
        unsigned = need("botocore.config", "cloud", "boto3").Config(signature_version=botocore.UNSIGNED)
        endpoint = session.client("s3", given.get("region", region), config=unsigned).meta.endpoint_url
    except errors.ProfileNotFound as error:
        name = error.kwargs["profile"]
        problem = f"there is no AWS profile {name!r} in ~/.aws/config or ~/.aws/credentials; check its name"
    except errors.ConfigParseError as error:
        problem = f"{error.kwargs['path']} cannot be parsed; mend it"
    else:
        # obstore builds AWS's usual address itself, as it differs for some kinds of bucket.
        if re.fullmatch(r"https://s3([.-][\w-]+)?\.amazonaws\.com", endpoint):
            endpoint = os.environ.get("AWS_ENDPOINT")
        return {name: value for name, value in (("endpoint", endpoint), ("region", region)) if value}
    # It is raised here, since the parser's own error quotes a line, which may hold a key.
    raise ValueError(problem)


def with_credentials(given: dict[str, Any]) -> dict[str, Any]:
    """Return obstore's settings, with a function that gives the credentials in place of any keys or profile."""
    settings = dict(given)
    profile, token = settings.pop("profile", None), settings.pop("session_token", settings.pop("token", None))
    if "access_key_id" in settings:
        # As settings, these keys would be sent with a session token from the environment, which belongs to others.
        keys = {name: settings.pop(name) for name in _KEYS}
        settings.setdefault("credential_provider", partial(dict, keys, token=token, expires_at=None))
    elif _OBSTORE_SOURCES.isdisjoint(settings):
        settings["credential_provider"] = partial(_credentials, cache(partial(_session, profile)))
    return settings


def _session(profile: str | None) -> Any:
    return need("boto3", "cloud", "boto3").Session(profile_name=profile)


def _credentials(session: Any) -> dict[str, Any]:
    """Return credentials. obstore calls this off the shared thread, so a slow source holds up no other store."""
    if (found := session().get_credentials()) is None:
        raise need("botocore.exceptions", "cloud", "boto3").NoCredentialsError
    frozen = found.get_frozen_credentials()
    return {
        "access_key_id": frozen.access_key,
        "secret_access_key": frozen.secret_key,
        "token": frozen.token,
        "expires_at": datetime.now(UTC) + _LIFETIME,
    }
