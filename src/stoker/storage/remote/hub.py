"""A repository on the Hugging Face Hub, at the commit that its revision named when it was opened."""

import json
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from http.client import HTTPException
from itertools import count
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, unquote
from urllib.request import Request, urlopen

from stoker.storage.remote.clouds import build
from stoker.storage.remote.failures import Fault, pause
from stoker.storage.remote.library import library
from stoker.storage.remote.store import Entry, Store
from stoker.storage.remote.urls import Url


class Hub(Store):
    def _prepare(self) -> str:
        self.options.allow(self.root, "token", "endpoint")
        endpoint = self.options.rest.get("endpoint") or os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
        self._endpoint = str(endpoint).rstrip("/")
        if not self._endpoint.startswith(("https://", "http://")):
            raise ValueError("the Hub's endpoint must start with https:// or http://")
        library()
        self._name, _, revision = self.root.removeprefix("hf://").partition("@")
        self._api = f"{self._endpoint}/api/{'models/' * (self._name.count('/') == 1)}{self._name}"
        revision = {"": "main", "~parquet": "refs/convert/parquet"}.get(revision, unquote(revision))
        found, _ = self._ask("", f"{self._api}/revision/{quote(revision, safe='')}")
        if found is None:
            raise Fault.of_status(404).error(self.root, 1)
        self._commit = found["sha"]
        return self._endpoint

    def _headers(self) -> dict[str, str]:
        environment = os.environ
        token = self.options.rest.get("token") or environment.get("HF_TOKEN")
        home = environment.get("HF_HOME") or f"{environment.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
        with suppress(OSError):
            token = token or Path(environment.get("HF_TOKEN_PATH") or f"{home}/token").expanduser().read_text()
        return {"Authorization": f"Bearer {str(token).strip()}"} if token and not self.options.anonymous else {}

    def _connect(self, name: str) -> Any:
        settings = self.options.for_client(self._headers(), self._endpoint.startswith("http:"))
        return build(self.root, partial(library()._store.HTTPStore, self._endpoint, **settings))

    def _route(self, key: str) -> tuple[str, str]:
        return "", f"{self._name}/resolve/{self._commit}/{key}"

    def _is_same(self, then: Entry, now: Entry) -> bool:
        """A commit never changes, and the servers that it is fetched from have tags of their own."""
        return then.size == now.size

    def look_up(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.folder(key.rpartition("/")[0])

    def _list(self, key: str, deep: bool) -> tuple[dict[str, Entry], list[str]]:
        address: str | None = f"{self._api}/tree/{self._commit}{'/' * bool(key)}{quote(key, safe='')}?recursive={deep}"
        objects, folders = dict[str, Entry](), list[str]()
        while address and address.startswith(f"{self._endpoint}/"):
            page, address = self._ask(key, address)
            objects |= {one["path"]: Entry(one["size"], one["oid"]) for one in page or () if one["type"] == "file"}
            folders += [one["path"] for one in page or () if one["type"] == "directory" and not deep]
        if address:
            raise Fault("its listing goes on at another server").error(str(Url(self, key)), 1)
        return objects, folders

    def _ask(self, key: str, address: str) -> tuple[Any, str | None]:
        """The API's answer, or None for 404, and the address of its next page. obstore does not show that header."""
        for tries in count(1):
            request = Request(address)
            for name, value in (self._headers() | self.options.headers).items():
                request.add_unredirected_header(name, value)
            try:
                with urlopen(request, timeout=self.options.timeout) as answer:
                    more = re.search(r'<([^>]*)>;\s*rel="next"', answer.headers.get("Link", ""))
                    return json.load(answer), more and more[1]
            except HTTPError as error:
                fault = Fault.of_status(error.code)
                error.close()
            except (OSError, HTTPException, ValueError) as error:
                fault = Fault.of(error)
            if fault.status == 404:
                return None, None
            if self._gives_up(fault, tries, key):
                raise fault.error(str(Url(self, key)), tries)
            time.sleep(pause(tries))
        raise AssertionError
