"""A workload's folders in an object store. They are read and written through Stoker's own storage layer."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from stoker.storage.remote.urls import Url

# These are all that a result file may show of storage.storage_options.
_PUBLIC = ("region", "s3_force_path_style", "s3_max_attempts", "retries", "timeout", "anonymous")
_HIDDEN = "(hidden)"
# A credential stays one if its section is misspelt.
_SECRET = re.compile(r"storage_options|access_key|account_key|session_token")


def options(key: str, value: Any) -> dict[str, Any]:
    """Check storage.storage_options, and give DLIO's names as Stoker's. No message repeats a value."""
    if not isinstance(value, Mapping):
        raise TypeError(f"{key} must be a section of keys, such as endpoint_url and region")
    given = {str(name): one for name, one in value.items() if one is not None}
    if "disk_cache" in given:
        raise ValueError(f"{key}.disk_cache would measure the local disk in place of the store; leave it out")
    given.pop("s3_force_path_style", None)  # the bucket is in the path unless virtual_hosted_style_request is set
    if (attempts := given.pop("s3_max_attempts", None)) is not None:
        if not isinstance(attempts, int) or attempts < 1:
            raise ValueError(f"{key}.s3_max_attempts must be a whole number, and at least 1")
        given["retries"] = attempts - 1
    # YAML reads a key that has only digits as a number.
    return given | {name: str(given[name]) for name in ("access_key_id", "secret_access_key") if name in given}


def without_secrets(value: Any, key: str = "") -> Any:
    """Return a workload, or its part under a dotted key, as it may be saved beside its results."""
    if isinstance(value, Mapping):
        return {name: without_secrets(one, f"{key}.{name}") for name, one in value.items()}
    return _HIDDEN if _SECRET.search(key) and key.rpartition(".")[2] not in _PUBLIC else value


def shown_override(argument: str) -> str:
    """Return an argument of the command as it may be saved beside its results."""
    key = argument.partition("=")[0]
    return f"{key}={_HIDDEN}" if _SECRET.search(argument) and key.rpartition(".")[2] not in _PUBLIC else argument


def check_address(key: str, address: str) -> None:
    if not re.fullmatch(r"(s3|gs|az)://[\w.-]+(/[^?]*)?", address):
        raise ValueError(
            f"{key} must be a folder, or s3://, gs:// or az:// with a bucket and a prefix; "
            "give any endpoint and credentials in storage.storage_options"
        )


def connect(address: str, storage_options: Mapping[str, Any] | None) -> Url:
    """Return an address in a new store, which sees the objects as they are now."""
    from stoker.storage.remote.writing import WritableStore

    scheme, _, rest = address.partition("://")
    bucket, _, key = rest.partition("/")
    return Url(WritableStore(f"{scheme}://{bucket}", storage_options or {}), key)


def beside(known: Url, address: str) -> Url:
    """Return another address in the store of a known one."""
    return Url(known.store, address[len(known.store.root) + 1 :])


def objects_below(top: Url) -> Iterator[Url]:
    """Yield all the objects under a prefix, from one listing."""
    folder = top.store.folder(top.key, deep=True)
    yield from map(top.child, folder.files)
    for name in folder.folders:
        yield from objects_below(top.child(name))
