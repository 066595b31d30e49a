"""The checking of `storage_options`. No message here repeats a value that may be secret."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from stoker import arguments, messages

# This maps fsspec's names to obstore's.
_SYNONYMS = {
    "anon": "anonymous",
    "skip_signature": "anonymous",
    "endpoint_url": "endpoint",
    "key": "access_key_id",
    "secret": "secret_access_key",
    "region_name": "region",
    "sas_token": "sas_key",
    "requester_pays": "request_payer",
}


@dataclass(repr=False)
class Options:
    retries: int = 10
    timeout: float = 20.0
    disk_cache: int = 0
    anonymous: bool = False
    headers: dict[str, str] = field(default_factory=dict)
    client: dict[str, Any] = field(default_factory=dict)
    # These are the options that only one kind of store has.
    rest: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(given: Mapping[str, Any]) -> "Options":
        named = {str(name).lower().removeprefix("aws_"): value for name, value in given.items() if value is not None}
        rest = {_SYNONYMS.get(name, name): value for name, value in named.items()}
        timeout = rest.pop("timeout", Options.timeout)
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not 0 < timeout < 1e6:
            raise ValueError(f"the storage option timeout must be a positive number of seconds, not {timeout!r}")
        for name in ("headers", "client_options"):
            if not isinstance(rest.get(name, {}), Mapping):
                raise TypeError(f"the storage option {name} must be a dict, not {type(rest[name]).__name__}")
        arguments.one_of("the storage option anonymous", anonymous := rest.pop("anonymous", False), (True, False))
        return Options(
            arguments.integer("the storage option retries", rest.pop("retries", Options.retries), 0),
            timeout,
            arguments.byte_size("the storage option disk_cache", size) if (size := rest.pop("disk_cache", 0)) else 0,
            anonymous,
            dict(rest.pop("headers", {})),
            dict(rest.pop("client_options", {})),
            rest,
        )

    def allow(self, root: str, *names: str) -> None:
        if unknown := [name for name in self.rest if name not in names]:
            known = messages.listing([*names, "headers", "retries", "timeout", "disk_cache"])
            raise ValueError(f"{root} has no storage option {unknown[0]!r}; it has {known}")

    def for_client(self, headers: Mapping[str, str], plain_http: bool, retries: int = 0) -> dict[str, Any]:
        """Return obstore's settings. A read may last while bytes come. Stoker retries, to renew credentials."""
        stall = timedelta(seconds=self.timeout)
        client = {"timeout": timedelta(days=1), "read_timeout": stall, "connect_timeout": stall}
        extras = {"allow_http": plain_http, "default_headers": {**headers, **self.headers}}
        again = {"max_retries": retries, "retry_timeout": stall}
        return {"client_options": client | extras | self.client, "retry_config": again}
