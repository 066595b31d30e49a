"""Files on a web server, which has no listing, and whose addresses may be signed."""

import base64
import re
from collections.abc import Iterable, Mapping
from hashlib import blake2b
from typing import Any
from urllib.parse import quote, unquote

from stoker.storage.remote import loop
from stoker.storage.remote.failures import NO_RANGES, Failed
from stoker.storage.remote.server import RESERVED, Server
from stoker.storage.remote.store import Entry


class Site(Server):
    lists = False

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        scheme, _, place = root.partition("://")
        login, _, host = place.rpartition("@")
        encoded = base64.b64encode(unquote(login if ":" in login else f"{login}:").encode()).decode()
        self._login = {"Authorization": f"Basic {encoded}"} if login else {}
        self._origin = f"{scheme}://{host}"
        # This maps a key to what follows the host in the address that the user typed.
        self._targets: dict[str, str] = {}
        # The reserved characters that the user has never escaped. Other addresses are spelled in the same way.
        self._bare = RESERVED
        # This maps a folder to the first file that was found there without being typed, such as an array's metadata.
        self._first: dict[str, str] = {}
        super().__init__(self._origin, options)

    def _prepare(self) -> str:
        self.options.allow(self.root, "token")
        if token := self.options.rest.get("token"):
            self._login = {"Authorization": f"Bearer {token}"}
        return ""

    def key_for(self, key: str, text: str) -> str:
        """Return the key of a typed address. Files that differ only in query or escapes are told apart by a number."""
        path, mark, query = re.sub(r"^\w+://[^/?]*", "", text).partition("?")
        path = quote(path if mark else path.rstrip("/"), f"/%{RESERVED}")
        if "%" in path:
            self._bare = "".join(one for one in self._bare if quote(one) not in path.upper())
        target, name, number = path + mark + query, key, 1
        while self._targets.setdefault(key, target) != target:
            number += 1
            folder, slash, file = name.rpartition("/")
            key = f"{folder}{slash}({number}) {file}"
        return key

    def _target(self, key: str) -> str:
        return self._targets.get(key) or quote(f"/{key}", f"/{self._bare}")

    def _headers(self) -> dict[str, str]:
        return self._login

    def identity(self, key: str) -> str:
        """Add a digest of the address as it is sent, since a key shows neither its query nor its escapes."""
        return super().identity(key) + blake2b(self._route(key)[0].encode(), digest_size=16).hexdigest()

    def look_up(self, keys: Iterable[str]) -> None:
        """Look up files. A Zarr store's chunks are first seen during a run, when the store may have been replaced.

        So a file that was found earlier, beside them or above, must still be as it was.
        """
        unknown = [key for key in keys if key not in self.known]
        found = [key for key in unknown if key not in self._targets]
        earlier = {key: entry for key in set(map(self._earlier, found)) if (entry := self.known.get(key))}
        checks = [loop.submit(self._get(key, entry, 0, 1)) for key, entry in earlier.items()]
        try:
            entries = dict(self._stat_all(unknown))
            for check in checks:
                loop.wait(check)
        finally:
            loop.cancel(checks)
        for key, entry in entries.items():
            if self.known.setdefault(key, entry) and entry and entry.size and key not in self._targets:
                self._first.setdefault(key.rpartition("/")[0], key)

    def _earlier(self, key: str) -> str:
        while key:
            if (key := key.rpartition("/")[0]) in self._first:
                return self._first[key]
        return ""

    async def _stat(self, key: str) -> Entry | None:
        """Ask for the first byte, since a signed address is good for GET alone."""

        async def ask(client: Any, path: str) -> Entry:
            entry, data = await self._range(key, 0, 1, client, path)
            if data is None:
                raise Failed(NO_RANGES)
            return entry

        found = await self._request(key, ask, 404, 416)
        return found if isinstance(found, Entry) else Entry(0, "") if found == 416 else None

    def _list(self, key: str, deep: bool) -> tuple[dict[str, Entry], list[str]]:
        raise ValueError(f"{self.address(key)} is a folder, and a web server has no listing; give a list of its files")
