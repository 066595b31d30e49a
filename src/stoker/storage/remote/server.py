"""What a web site and the Hub share: files at HTTP addresses, read by range."""

import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Any
from urllib.parse import unquote

from stoker.storage.remote import direct
from stoker.storage.remote.clouds import build
from stoker.storage.remote.failures import Failed, Fault
from stoker.storage.remote.runtime import obstore
from stoker.storage.remote.store import Entry, Store

# A server may tell these from their escapes. obstore never escapes them in a path that it is given.
RESERVED = "!$&'()*+,;=:@[]^|"
_UP_TO_LAST_ESCAPE = re.compile(rf"(?i).*%(?:{'|'.join(f'{ord(one):X}' for one in RESERVED)})[^/]*")


class Server(Store):
    # The scheme and the host, and for the Hub perhaps a path.
    _origin: str

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        # The keys whose answers obstore cannot read.
        self._unusual: set[str] = set()
        super().__init__(root, options)

    def _target(self, key: str) -> str:
        """Return what follows the origin in a file's address, as it is to be sent."""
        raise NotImplementedError

    def _headers(self) -> dict[str, str]:
        raise NotImplementedError

    def _session(self) -> Any:
        return direct.session(self.options)

    def _wait(self, headers: Mapping[str, str]) -> float:
        return direct.retry_after(headers)

    def _route(self, key: str) -> tuple[str, str]:
        """Put in the client's own address, which obstore sends as it is, all that it would spell in another way."""
        target = self._target(key)
        if re.search(r"\?|%2[fF]|//|/\.\.?/", target):
            return target, ""
        base = found[0] if (found := _UP_TO_LAST_ESCAPE.match(target)) else ""
        return base, unquote(target[len(base) + 1 :])

    def _connect(self, name: str) -> Any:
        settings = self.options.for_client(self._headers(), self._origin.startswith("http:"))
        return build(self.root, partial(obstore()._store.HTTPStore, self._origin + name, **settings))

    async def _range(self, key: str, start: int, stop: int, client: Any, path: str) -> tuple[Entry, Any]:
        if key not in self._unusual:
            try:
                return await self._range_as_asked(start, stop, client, path)
            except Exception as error:
                fault = Fault.of(error)
            # How long a rate limit lasts is in the answer's headers.
            if not (fault.unusual or fault.status == 429):
                raise Failed(fault)
            if fault.unusual:
                self._unusual.add(key)
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        async with self._answer(self._origin + self._target(key), headers) as answer:
            return await direct.read_range(answer, start, stop)

    @asynccontextmanager
    async def _answer(self, address: str, headers: dict[str, str]) -> AsyncIterator[Any]:
        """Give an answer of 200 or 206, whose body is still to be read, or raise `Failed`."""
        try:
            headers = self._headers() | self.options.headers | headers
            async with (
                self._session() as session,
                session.stream("GET", address, headers=headers, timeout=self.options.timeout) as answer,
            ):
                if answer.status_code not in (200, 206):
                    raise Failed(Fault.of_status(answer.status_code)._replace(wait=self._wait(answer.headers)))
                yield answer
        except (Failed, ImportError):
            raise
        except Exception as error:
            raise Failed(direct.fault_of(error)) from None
