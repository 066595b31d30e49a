"""Files on a web server, which has no listing, and whose addresses may be signed."""

import base64
import re
from collections.abc import Mapping
from functools import partial
from hashlib import blake2b
from typing import Any
from urllib.parse import unquote

from stoker.storage.remote.clouds import build
from stoker.storage.remote.library import library
from stoker.storage.remote.store import Entry, Store
from stoker.storage.remote.urls import Url


class Site(Store):
    lists = False

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        scheme, _, place = root.partition("://")
        login, _, host = place.rpartition("@")
        encoded = base64.b64encode(unquote(login if ":" in login else f"{login}:").encode()).decode()
        self._headers = {"Authorization": f"Basic {encoded}"} if login else {}
        # By key: what follows the host, where that is more than the key says.
        self._targets: dict[str, str] = {}
        super().__init__(f"{scheme}://{host}", options)

    def _prepare(self) -> str:
        self.options.allow(self.root, "token")
        if token := self.options.rest.get("token"):
            self._headers = {"Authorization": f"Bearer {token}"}
        return ""

    def typed(self, key: str, text: str) -> Url:
        """Files that differ only in their queries are told apart by a number."""
        target = re.sub(r"^\w+://[^/?]*", "", text)
        if re.search(r"\?|%2[fF]|//|/\.\.?/", target):
            name, number = key, 1
            while self._targets.setdefault(key, target) != target:
                number += 1
                folder, slash, file = name.rpartition("/")
                key = f"{folder}{slash}({number}) {file}"
        return Url(self, key)

    def _route(self, key: str) -> tuple[str, str]:
        return (self._targets[key], "") if key in self._targets else ("", key)

    def _connect(self, name: str) -> Any:
        settings = self.options.for_client(self._headers, self.root.startswith("http:"))
        return build(self.root, partial(library()._store.HTTPStore, self.root + name, **settings))

    def identity(self, key: str) -> str:
        return super().identity(key) + blake2b(self._targets.get(key, "").encode(), digest_size=16).hexdigest()

    async def _stat(self, key: str) -> Entry | None:
        """A signed address is good for GET alone."""

        async def ask(client: Any, path: str) -> Entry:
            answer = await library().get_async(client, path, options={"range": (0, 1)})
            entry = Entry.of(answer.meta)
            await answer.bytes_async()
            return entry

        found = await self._request(key, ask, 404, 416)
        return found if isinstance(found, Entry) else Entry(0, "") if found == 416 else None

    def _list(self, key: str, deep: bool) -> tuple[dict[str, Entry], list[str]]:
        raise ValueError(f"{Url(self, key)} is a folder, and a web server has no listing; give a list of its files")
