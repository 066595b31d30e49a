"""Many small objects below one prefix, each fetched whole by one request. Nothing is remembered about them."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from stoker.storage.remote import direct, loop
from stoker.storage.remote.failures import Failed, Fault
from stoker.storage.remote.runtime import obstore
from stoker.storage.remote.server import Server
from stoker.storage.remote.store import Store
from stoker.storage.remote.urls import Url
from stoker.storage.remote.web import Site


class Missing(NamedTuple):
    """Stands for an object that is not there, or that is `too_large`."""

    too_large: bool = False


def key_below(root: Url, address: str) -> str | None:
    """Return the key of an address that lies below `root`, or None. It never makes a store or a request."""
    store, (top, rest) = root.store, (address[: len(root.store.root) + 1], address[len(root.store.root) + 1 :])
    if top.lower() != f"{store.root.lower()}/":
        return None
    key = unquote(re.split(r"[?#]", rest)[0]) if isinstance(store, Site) else rest
    if ".." in re.split(r"[/\\]", key) or not key.startswith(f"{root.key}/" if root.key else ""):
        return None
    # A signed or escaped address must be sent as it was written.
    return store.key_for(key, address.partition("#")[0]) if isinstance(store, Site) and key != rest else key


def read_whole(store: Store, keys: Sequence[str], most_bytes: int) -> list[bytes | Missing]:
    """Return the objects' bytes. All are requested at once, and the process's limit on requests in flight applies."""
    fetch = _through_disk if store.options.disk_cache else _fetched
    futures = [loop.submit(fetch(store, key, most_bytes)) for key in keys]
    try:
        return list(map(loop.wait, futures))
    finally:
        loop.cancel(futures)


async def _fetched(store: Store, key: str, most_bytes: int) -> bytes | Missing:
    async def ask(client: Any, path: str) -> bytes | Missing:
        try:
            answer = await obstore().get_async(client, path)
            return Missing(too_large=True) if answer.meta["size"] > most_bytes else bytes(await answer.bytes_async())
        except Exception as error:
            fault = Fault.of(error)
        # obstore cannot read an answer of no stated length, nor the headers that say how long a rate limit lasts.
        if not (isinstance(store, Server) and (fault.unusual or fault.status == 429)):
            raise Failed(fault)
        async with store._answer(store._origin + store._target(key), {"Accept-Encoding": "identity"}) as streamed:
            body = await direct._body(streamed, most_bytes)
        return Missing(too_large=True) if body is None else body

    found = await store._request(key, ask, 404)
    return Missing() if isinstance(found, int) else found


async def _through_disk(store: Store, key: str, most_bytes: int) -> bytes | Missing:
    """The disk cache files an object under its version, so that is looked up first."""
    if (entry := store.known.get(key) or await store._stat(key)) is None or entry.size > most_bytes:
        return Missing(too_large=entry is not None)
    store.known[key] = entry
    return bytes(await store._get_cached(key, 0, entry.size)) if entry.size else b""
