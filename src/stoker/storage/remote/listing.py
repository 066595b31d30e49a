"""Prefixes as folders, and patterns over them."""

import errno
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from stoker.storage.remote.reading import current
from stoker.storage.remote.urls import Url

_MAGIC = re.compile(r"[*?[]")
# A name that holds only brackets may well be meant as it stands.
_WILDCARD = re.compile(r"[*?]")


def _unless_denied(test: Callable[[Url], bool], url: Url) -> bool:
    """Return the test's result, or False if it is denied, as missing objects are to one who may not list."""
    context = current()
    if (before := context.failure) is not None:
        raise before
    with suppress(PermissionError):
        return test(url)
    context.failure = None
    return False


def _is_object(url: Url) -> bool:
    return url.store.entry(url.key) is not None


def _is_prefix(url: Url) -> bool:
    above, _, name = url.key.rpartition("/")
    if name and (folder := url.store.listed(above)) is not None:
        return name in folder.folders
    return url.store.lists and bool(names_in(url))


def exists(url: Url) -> bool:
    return _unless_denied(_is_object, url) or _unless_denied(_is_prefix, url)


def is_folder(url: Url) -> bool:
    if not url.store.lists:  # a folder shows only in the names below it, so whatever is no file may be one
        return not _unless_denied(_is_object, url)
    entry = url.store.known.get(url.key)
    return not (entry and entry.size) and _unless_denied(_is_prefix, url)


def names_in(url: Url) -> list[str]:
    folder = url.store.folder(url.key)
    return [*folder.files, *folder.folders]


def look_up(urls: Sequence[Url]) -> None:
    """Look up many objects at once, so that later questions about them need no request."""
    for store in {url.store for url in urls} if len(urls) > 1 else ():
        with suppress(PermissionError):
            store.look_up(url.key for url in urls if url.store is store and not _WILDCARD.search(url.key))
        current().failure = None


def matches(url: Url, is_store: Callable[[str], bool]) -> list[Url]:
    if not url.store.lists:
        if url.store.entry(url.key) is not None or is_store(url):
            return [url]
        problem = "No such file; check the address, and give a list for many, as a web server has no listing"
        raise FileNotFoundError(errno.ENOENT, problem, str(url))
    parts = url.key.split("/")
    if not _WILDCARD.search(url.key) and (_unless_denied(_is_object, url) or _is_prefix(url)):
        return [url]
    if (fixed := _first_pattern(url, parts)) is None:
        raise FileNotFoundError(errno.ENOENT, "No such object or prefix; check the address", str(url))
    top = Url(url.store, "/".join(parts[:fixed]))
    url.store.folder(top.key, deep=fixed + 1 < len(parts) or parts[-1] == "**")
    if url.store.known.get(url.key) is not None:
        return [url]
    if not (found := list(dict.fromkeys(_matching(top, parts[fixed:])))):
        raise FileNotFoundError(errno.ENOENT, "No object matches; check the pattern", str(url))
    # As on a disk, a pattern with ** matches the folders on the way too.
    return [match for match in found if "**" not in parts or url.store.known.get(match.key)] or found


def _first_pattern(url: Url, parts: Sequence[str]) -> int | None:
    """Return the place of the first part that is a pattern. The name of a folder that exists is none."""
    for at, part in enumerate(parts):
        if _WILDCARD.search(part):
            return at
        if _MAGIC.search(part) and not _is_prefix(Url(url.store, "/".join(parts[: at + 1]))):
            return at
    return None


def _matching(top: Url, parts: Sequence[str]) -> Iterator[Url]:
    folder, (part, *rest) = top.store.folder(top.key), parts
    if part == "**":
        yield from _matching(top, rest or ["*"])
    names = [*folder.folders, *(() if rest or part == "**" else folder.files)]
    is_name = part in names and not _WILDCARD.search(part)
    for name in [part] if is_name else names:
        if is_name or (fnmatchcase(name, part) and (part.startswith(".") or not name.startswith("."))):
            onward = parts if part == "**" else rest
            yield from _matching(top.child(name), onward) if onward else [top.child(name)]


def below(top: Url, is_store: Callable[[str], bool], is_shown: Callable[[str], bool]) -> Iterator[Url]:
    folder = top.store.folder(top.key)
    if folder.folders:
        folder = top.store.folder(top.key, deep=True)
    yield from map(top.child, filter(is_shown, folder.files))
    for inner in map(top.child, filter(is_shown, folder.folders)):
        yield from [inner] if is_store(inner) else below(inner, is_store, is_shown)


def note_series(paths: list[str]) -> list[str]:
    """Note that these are about to be opened one after another, so that their headers can be fetched together."""
    if len(paths) > 1 and isinstance(paths[-1], Url):
        context = current()
        context.series, context.places = paths, {path: place for place, path in enumerate(paths)}
    return paths
