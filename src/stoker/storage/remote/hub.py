"""A repository on the Hugging Face Hub, at the commit that its revision named when it was opened.

huggingface_hub gives the token, the HTTP client and the rate limit. `HfApi` is not used, as nothing can end its
pauses, and it lists with no timeout.
"""

import os
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote, unquote

from stoker.arguments import need
from stoker.storage.remote import loop
from stoker.storage.remote.failures import Fault
from stoker.storage.remote.server import Server
from stoker.storage.remote.store import Entry


def _hub(module: str) -> Any:
    need("huggingface_hub", "cloud", "huggingface_hub")
    return need(f"huggingface_hub.{module}", "cloud", "huggingface_hub")


class Hub(Server):
    def _prepare(self) -> str:
        self.options.allow(self.root, "token", "endpoint")
        constants = _hub("constants")
        endpoint = self.options.rest.get("endpoint") or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT
        self._origin = str(endpoint).rstrip("/")
        if not self._origin.startswith(("https://", "http://")):
            raise ValueError("the Hub's endpoint must start with https:// or http://")
        self._client("")
        self._name, _, revision = self.root.removeprefix("hf://").partition("@")
        revision = {"": "main", "~parquet": "refs/convert/parquet"}.get(revision, unquote(revision))
        found, _ = self._ask("", f"{self._api()}/revision/{quote(revision, safe='')}")
        self._commit = found["sha"]
        # The repository may have been renamed, and then each request under its old name would be redirected.
        *kind, owner, name = self._name.split("/")
        self._name = "/".join([*kind, found.get("id", f"{owner}/{name}")])
        return self._origin

    def _api(self) -> str:
        kind = "models/" if self._name.count("/") == 1 else ""
        return f"{self._origin}/api/{kind}{self._name}"

    def _target(self, key: str) -> str:
        return quote(f"/{self._name}/resolve/{self._commit}/{key}")

    def _headers(self) -> dict[str, str]:
        given = False if self.options.anonymous else self.options.rest.get("token")
        token = _hub("utils").get_token_to_send(None if given == "" else given)
        return {"Authorization": f"Bearer {token.strip()}"} if token else {}

    def _session(self) -> Any:
        return _hub("utils").get_async_session()

    def _wait(self, headers: Mapping[str, str]) -> float:
        limit = _hub("utils").parse_ratelimit_headers(headers)
        # The Hub counts in whole seconds, so the limit may last for one more.
        return limit.reset_in_seconds + 1 if limit and not limit.remaining else super()._wait(headers)

    def _is_same(self, then: Entry, now: Entry) -> bool:
        """Compare only sizes. A commit never changes, and the servers that hold it have tags of their own."""
        return then.size == now.size

    def look_up(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.folder(key.rpartition("/")[0])

    def _list(self, key: str, deep: bool) -> tuple[dict[str, Entry], list[str]]:
        folder = f"/{quote(key, safe='')}" if key else ""
        query = "recursive=true" if deep else "recursive=false"
        entries, address = self._ask(key, f"{self._api()}/tree/{self._commit}{folder}?{query}", 404)
        while address:
            if not address.startswith(f"{self._origin}/"):
                raise Fault("its listing goes on at another server").error(self.address(key), 1)
            page, address = self._ask(key, address)
            entries += page
        objects = {one["path"]: Entry(one["size"], one["oid"]) for one in entries if one["type"] == "file"}
        return objects, [one["path"] for one in entries if one["type"] == "directory" and not deep]

    def _ask(self, key: str, address: str, *accepted: int) -> tuple[Any, str | None]:
        """Return the API's answer, which is empty for a status that is accepted, and the address of its next page."""

        async def ask(*_: object) -> tuple[Any, str | None]:
            async with self._answer(address, {}) as answer:
                await answer.aread()
                return answer.json(), answer.links.get("next", {}).get("url")

        found = loop.wait(loop.submit(self._request(key, ask, *accepted, route=("", ""))))
        return ([], None) if isinstance(found, int) else found
