"""A bucket: what is known of its objects, and requests that are tried again."""

import asyncio
import logging
import os
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, NamedTuple, TypeVar

from stoker.storage.remote import aws, clouds, loop
from stoker.storage.remote.disk import DiskCache
from stoker.storage.remote.failures import NO_RANGES, Failed, Fault, pause, replaced
from stoker.storage.remote.options import Options
from stoker.storage.remote.runtime import obstore, require_usable
from stoker.support.forks import PerProcess, abandon, after_fork
from stoker.support.lru import LRU

log = logging.getLogger("stoker")

T = TypeVar("T")
_MOST_RENEWALS = 2
_AT_ONCE = 1024
_PAGE_RETRIES = 3
# A blocking read of more than this is fetched in pieces, of which obstore has ten in flight.
_SPLIT_BYTES, _PIECES = 8 << 20, 20
# The Hub's rate limits last five minutes.
_LONGEST_WAIT_SECONDS = 600


class Entry(NamedTuple):
    """An object's size and version. `tag` changes when the object does, or is empty if the server shows no change."""

    size: int
    tag: str

    @staticmethod
    def of(meta: Mapping[str, Any]) -> "Entry":
        return Entry.tagged(meta["size"], meta["e_tag"], meta["last_modified"].timestamp())

    @staticmethod
    def tagged(size: int, etag: str | None, modified: float) -> "Entry":
        return Entry(size, (etag or "").removeprefix("W/").strip('"') or str(modified or ""))


@dataclass
class Folder:
    files: list[str] = field(default_factory=list)
    folders: set[str] = field(default_factory=set)
    # Whether all below it has been listed too.
    deep: bool = False


class _Client:
    """One of obstore's clients. A forked child never frees it, since it has the parent's connections."""

    def __init__(self, store: Any) -> None:
        self.store, self.has_worked = store, False
        after_fork(self, abandon)


def _new_clients() -> LRU[str, _Client]:
    return LRU(2 * loop.IN_FLIGHT)


class Store:
    """A bucket. Each object is looked up once, and every later answer must be of that version. Thread-safe."""

    lists = True

    def __init__(self, root: str, options: Mapping[str, Any]) -> None:
        self.root, self.options = root, Options.of(options)
        self.known: dict[str, Entry | None] = {}
        self._folders: dict[str, Folder] = {}
        # Blocking requests have their own clients, so that they never wait for another thread to find credentials.
        self._shared_clients, self._blocking_clients = PerProcess(_new_clients), PerProcess(_new_clients)
        self._disk = DiskCache(self.options.disk_cache) if self.options.disk_cache else None
        # This tells what this store has seen of the objects from what any other has.
        self.nonce = os.urandom(8).hex()
        # When the last wait that was logged ends.
        self._announced = 0.0
        self._place = self._prepare()

    def __repr__(self) -> str:
        return f"Store({self.root})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"known": self.known.copy()}

    def address(self, key: str) -> str:
        return f"{self.root}/{key}" if key else self.root

    def _prepare(self) -> str:
        """Check the options, and return what, beside its name, tells this bucket from others."""
        if self.root.startswith("s3"):
            self.options.rest = aws.place(self.options.rest, self.options.anonymous) | self.options.rest
        self._client("")
        settings = clouds.settings_for(self.root, self.options)
        return f"{settings.get('endpoint')} {settings.get('account_name')}"

    def _connect(self, name: str) -> Any:
        return clouds.client_for(self.root, self.options)

    def _route(self, key: str) -> tuple[str, str]:
        """Return the name of the client that serves an object, and the object's path there."""
        return "", key

    def identity(self, key: str) -> str:
        """Return a name for an object's contents, which is the same in any process."""
        entry = self.known[key]
        assert entry is not None
        return ascii((self._place, self.root, key, entry.size, entry.tag or self.nonce))

    def _clients(self) -> LRU[str, _Client]:
        return (self._blocking_clients if loop.is_blocking() else self._shared_clients).get()

    def _client(self, name: str) -> _Client:
        require_usable(self.root)
        return self._clients().get_or_make(name, lambda: _Client(self._connect(name)))

    async def _request(
        self, key: str, ask: Callable[[Any, str], Awaitable[T]], *accepted: int, route: tuple[str, str] | None = None
    ) -> T | int:
        """Return the answer, or a status that is `accepted`. A transient failure is tried again."""
        (name, path), renewals = route or self._route(key), 0
        for tries in count(1):
            async with loop.slot():
                client = self._client(name)
                try:
                    answer = await ask(client.store, path)
                except ImportError:
                    raise
                except Exception as error:
                    fault = Fault.of(error)
                else:
                    client.has_worked = True
                    return answer
            if fault.status in accepted:
                return fault.status
            if fault.denied and self._clients().get(name) is client:
                self._clients().pop(name)
            # Credentials that have worked may have expired, and a new client looks for their successors.
            if fault.denied and client.has_worked and renewals < _MOST_RENEWALS:
                renewals += 1
            elif self._gives_up(fault, tries - renewals, key):
                raise fault.error(self.address(key), tries)
            else:
                await asyncio.sleep(self._announce(fault) + pause(tries))
        raise AssertionError

    def _announce(self, fault: Fault) -> float:
        """Return the seconds that the store asks for. A wait is logged once, however many requests share it."""
        seconds = min(fault.wait, _LONGEST_WAIT_SECONDS)
        if seconds and time.time() > self._announced:
            self._announced = time.time() + seconds
            log.warning("waiting %.0f s for %s, as %s", seconds, self.root, fault.cause)
        return seconds

    def _gives_up(self, fault: Fault, tries: int, key: str) -> bool:
        """Say whether to stop trying. A store that has never answered is probably misnamed, so it gets fewer tries."""
        reached = self.known or (fault.status and not fault.denied)
        most = self.options.retries if reached else min(self.options.retries, 2)
        if fault.transient and tries <= most:
            log.log(
                logging.INFO if tries < 4 else logging.WARNING, "trying %s again: %s", self.address(key), fault.cause
            )
            return False
        return True

    def get(self, key: str, start: int, stop: int) -> Future[memoryview]:
        """Request some bytes of an object that is known."""
        return loop.submit(self._get_cached(key, start, stop))

    def get_blocking(self, key: str, start: int, stop: int) -> memoryview:
        """Return some bytes of an object that is known, with no help from any other thread that runs Python."""
        return loop.run_blocking(partial(self._get_cached, key, start, stop))

    def _get_cached(self, key: str, start: int, stop: int) -> Coroutine[Any, Any, memoryview]:
        entry = self.known[key]
        assert entry is not None
        get = partial(self._get, key, entry)
        if self._disk is not None and entry.tag:
            return self._disk.get(self.identity(key), entry.size, start, stop, get)
        return get(start, stop)

    async def _get(self, key: str, entry: Entry, start: int, stop: int) -> memoryview:
        async def ask(client: Any, path: str) -> memoryview | None:
            now, data = await self._range(key, start, stop, client, path)
            if not self._is_same(entry, now):
                return None
            if data is None:
                raise Failed(NO_RANGES)
            if len(data) != stop - start:
                raise EOFError("incomplete")
            return memoryview(data)

        if not isinstance(found := await self._request(key, ask, 416), memoryview):
            raise replaced(self.address(key))
        return found

    async def _range(self, key: str, start: int, stop: int, client: Any, path: str) -> tuple[Entry, Any]:
        """Make one attempt. Return the object's version, and the range's bytes, or None if others were sent."""
        try:
            return await self._range_as_asked(start, stop, client, path)
        except Exception as error:
            if Fault.of(error) is not NO_RANGES:
                raise
        # A store may answer 200 to a range that is the whole object. obstore reads that only if it asked for none.
        now = Entry.of((answer := await _send(client, path)).meta)
        return now, await _body(answer) if (start, stop) == (0, now.size) else None

    async def _range_as_asked(self, start: int, stop: int, client: Any, path: str) -> tuple[Entry, Any]:
        if stop - start > _SPLIT_BYTES and loop.is_blocking():
            # The pieces do not show the object's version, so its last byte is fetched after them.
            pieces = _get_pieces(client, path, start, stop - 1)
            entry, last = await self._range_as_asked(stop - 1, stop, client, path)
            return entry, b"".join([*pieces, last])
        answer = await _send(client, path, options={"range": (start, stop)})
        return Entry.of(answer.meta), await _body(answer)

    def _is_same(self, then: Entry, now: Entry) -> bool:
        return then == now

    def entry(self, key: str) -> Entry | None:
        """Return an object's size and version, or None if there is no such object."""
        if key not in self.known:
            self.look_up([key])
        return self.known.get(key)

    def look_up(self, keys: Iterable[str]) -> None:
        for key, entry in self._stat_all(keys):
            self.known.setdefault(key, entry)

    def _stat_all(self, keys: Iterable[str]) -> Iterator[tuple[str, Entry | None]]:
        unknown = [key for key in keys if key and key not in self.known and _parent(key) not in self._folders]
        for first in range(0, len(unknown), _AT_ONCE):
            futures = {key: loop.submit(self._stat(key)) for key in unknown[first : first + _AT_ONCE]}
            try:
                for key, future in futures.items():
                    yield key, loop.wait(future)
            finally:
                loop.cancel(futures.values())

    async def _stat(self, key: str) -> Entry | None:
        meta = await self._request(key, obstore().head_async, 404)
        return None if isinstance(meta, int) else Entry.of(meta)

    def listed(self, key: str) -> Folder | None:
        return self._folders.get(key)

    def folder(self, key: str, deep: bool = False) -> Folder:
        """Return what lies directly under a prefix. With `deep`, all below it is listed in the same pass."""
        if (found := self._folders.get(key)) is not None and (found.deep or not deep):
            return found
        objects, prefixes = self._list(key, deep)
        listed = {key: Folder([], {prefix.rpartition("/")[2] for prefix in prefixes}, deep)}
        for path in objects.keys() - {key}:
            parent, _, name = path.rpartition("/")
            listed.setdefault(parent, Folder(deep=True)).files.append(name)
            while parent != key:
                parent, _, name = parent.rpartition("/")
                listed.setdefault(parent, Folder(deep=True)).folders.add(name)
        for folder in listed.values():
            # Some tools mark a folder with an empty object of its name.
            folder.files = [name for name in folder.files if name not in folder.folders]
        for path, entry in objects.items():
            if path not in listed:
                self.known.setdefault(path, entry)
        self._folders |= listed
        return listed[key]

    def _list(self, key: str, deep: bool) -> tuple[dict[str, Entry], list[str]]:
        async def ask(client: Any, path: str) -> tuple[dict[str, Entry], list[str]]:
            # A store may list in no order, so a listing that has failed starts again. A long one might never get
            # through in one go, so now obstore tries each page again too.
            if next(attempts):
                client = clouds.client_for(self.root, self.options, _PAGE_RETRIES)
            if not deep:
                found = await obstore().list_with_delimiter_async(client, path or None)
                return {meta["path"]: Entry.of(meta) for meta in found["objects"]}, found["common_prefixes"]
            pages = obstore().list(client, path or None, chunk_size=1000)
            return {meta["path"]: Entry.of(meta) async for page in pages for meta in page}, []

        attempts = count()
        found = loop.wait(loop.submit(self._request(key, ask, 404)))
        return ({}, []) if isinstance(found, int) else found


def _parent(key: str) -> str:
    return key.rpartition("/")[0]


async def _send(client: Any, path: str, **options: Any) -> Any:
    """Send a GET. obstore's async calls end by running Python on a thread of its own, and its plain calls do not."""
    if loop.is_blocking():
        return obstore().get(client, path, **options)
    return await obstore().get_async(client, path, **options)


def _get_pieces(client: Any, path: str, start: int, stop: int) -> list[Any]:
    """Fetch a range over several connections. obstore joins pieces that touch, so alternate ones go together."""
    edges = [start + (stop - start) * at // _PIECES for at in range(_PIECES + 1)]
    pieces: list[Any] = [None] * _PIECES
    for first in (0, 1):
        starts, ends = edges[first:-1:2], edges[first + 1 :: 2]
        pieces[first::2] = obstore().get_ranges(client, path, starts=starts, ends=ends, coalesce=0)
    return pieces


async def _body(answer: Any) -> Any:
    return answer.bytes() if loop.is_blocking() else await answer.bytes_async()
