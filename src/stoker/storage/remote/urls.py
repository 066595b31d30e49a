"""Addresses that are safe to show, and still lead to their stores."""

import re
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from stoker.storage.remote import runtime  # noqa: F401  (it must hear of every fork)
from stoker.storage.remote.reading import current, reading

if TYPE_CHECKING:
    from stoker.storage.remote.store import Store

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+)://")
_SCHEMES = ("s3", "gs", "az", "hf", "https", "http")
_SITE = r"\w+://(?:.*@)?(?:[\w.-]+|\[[\w:]+\])(?::\d+)?"
_HUB = re.compile(r"((?:(?:datasets|spaces)/)?+[^/@]+/[^/@]+(?:@(?:refs/(?:convert|pr)/)?[^/]+)?)(?:/(.*))?")
# The store that was last used for each bucket or site.
_LATEST: "weakref.WeakValueDictionary[str, Store]" = weakref.WeakValueDictionary()


class Url(str):
    """The address of an object or a prefix, without any login or query. Its pickle has the store's options."""

    __slots__ = ("key", "store")
    key: str
    store: "Store"

    def __new__(cls, store: "Store", key: str) -> "Url":
        url = super().__new__(cls, store.address(key))
        url.store, url.key = store, key
        return url

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.store, self.key)

    def child(self, name: str) -> "Url":
        return Url(self.store, f"{self.key}/{name}" if self.key else name)


def _unpickled(store: "Store", key: str) -> Url:
    _LATEST.setdefault(store.root, store)
    return Url(store, key)


def is_url(path: str) -> bool:
    return not path.startswith("/") and _SCHEME.match(path) is not None


def shown(path: object) -> str:
    """Return what the user typed, less anything that may be secret."""
    if not isinstance(path, str) or not is_url(path):
        return str(path)
    return re.sub(r"://[^/]*@", "://", re.split(r"\?(?=[\w-]+[=&])" if path[:4] != "http" else r"\?", path)[0])


def _split(text: str) -> tuple[str, str]:
    """Return the bucket, site or repository of an address, and what follows it."""
    scheme, rest = text.split("://", 1)
    if (scheme := scheme.lower()) not in _SCHEMES:
        raise ValueError(
            f"{scheme}:// addresses cannot be read, only {', '.join(f'{one}://' for one in _SCHEMES)}; "
            "copy or mount the files, and give their path"
        )
    if scheme != "hf":
        top, _, key = rest.partition("/")
    elif found := _HUB.fullmatch(rest):
        top, key = found[1], found[2] or ""
    else:
        raise ValueError(f"{shown(text)} names no repository; write hf://datasets/OWNER/NAME[@REVISION]/PATH")
    return f"{scheme}://{top}", key.strip("/")


def located(path: str) -> Url:
    """Return the `Url` of a path that is one, or is a plain string that was made from one."""
    if isinstance(path, Url):
        return path
    (root, key), context = _split(path), current()
    store = context.stores.get(root) or (_LATEST.get(root) if context.options is None else None)
    return Url(store, key) if store and not (path.startswith("http") and "?" in path) else parsed(path)


@contextmanager
def opening(options: Mapping[str, Any] | None) -> Iterator[Mapping[str, "Store"]]:
    """Give one call of `open` stores of its own, so that it sees the objects as they are now."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not {type(options).__name__}")
    with reading() as context:
        context.stores, context.options = {}, options or {}
        yield context.stores


def parsed(text: str) -> Url:
    """Return the `Url` of what the user typed, and make its store if this context has none."""
    from stoker.storage.remote.hub import Hub
    from stoker.storage.remote.store import Store
    from stoker.storage.remote.web import Site

    web, context = text.lower().startswith("http"), current()
    root, key = _split(re.split(r"[?#]", text)[0] if web else text)
    if not re.fullmatch(_SITE if web else r"hf:.*|\w+://[\w.-]+", root):
        raise ValueError(
            f"a {root.partition(':')[0]}:// address has no valid {'host' if web else 'bucket'} after its slashes; "
            "give any credentials in storage_options="
        )
    if not web and re.search(r"\?[\w-]+=[^/]*&", key):
        raise ValueError(f"{shown(text)} is followed by a query; give credentials in storage_options=")
    if (store := context.stores.get(root)) is None:
        store = (Site if web else Hub if root.startswith("hf") else Store)(root, context.options or {})
        context.stores[root] = context.stores[store.root] = _LATEST[store.root] = store
    return Url(store, store.key_for(unquote(key), text.partition("#")[0]) if isinstance(store, Site) else key)
