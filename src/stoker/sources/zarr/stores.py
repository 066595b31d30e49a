"""Where a store's keys lie: in a folder, or in a zip archive."""

import json
import os
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from stoker.errors import DataError
from stoker.sources.zips import Cursor, Damage, list_entries
from stoker.storage.descriptors import lacks_descriptors, naming_the_limit, open_descriptor
from stoker.storage.files import Extent, File, exists, is_folder
from stoker.storage.remote.listing import below
from stoker.storage.remote.urls import Url, is_url, located

# In the order that zarr-python prefers them.
DOCUMENTS = ("zarr.json", ".zarray", ".zgroup")


class Blob(NamedTuple):
    """The bytes under one key: part of an open file or of an object, or else `held`. `stamp` changes if they do."""

    size: int
    stamp: Hashable
    descriptor: int = -1
    offset: int = 0
    held: bytes = b""
    remote: File | None = None

    def read(self, offset: int, count: int) -> bytes:
        if offset < 0 or offset + count > self.size:
            raise Damage("it is cut short")
        if self.remote:
            return self.remote.read(self.offset + offset, count)
        if self.descriptor < 0:
            return self.held[offset : offset + count]
        found = os.pread(self.descriptor, count, self.offset + offset)
        while len(found) < count:  # one call gives at most 2 GiB
            if not (more := os.pread(self.descriptor, count - len(found), self.offset + offset + len(found))):
                raise Damage("it is cut short")
            found += more
        return found

    def hint(self, offset: int, count: int) -> None:
        if self.remote:
            self.remote.hint(self.offset + offset, count)

    def close(self) -> None:
        if self.descriptor >= 0:
            os.close(self.descriptor)


class Folder:
    file = None

    def __init__(self, path: str) -> None:
        self.path = path

    def open(self, key: str, in_parts: bool = False) -> Blob | None:
        try:
            descriptor = open_descriptor(f"{self.path}/{key}", os.O_RDONLY | os.O_NONBLOCK)
        except (FileNotFoundError, NotADirectoryError):
            return None
        status = os.fstat(descriptor)
        return Blob(status.st_size, (status.st_size, status.st_mtime_ns), descriptor)

    def has(self, key: str) -> bool:
        """A folder that may not be read is an error, and not an empty one."""
        try:
            os.stat(f"{self.path}/{key}")
        except FileNotFoundError:
            return False
        return True

    @naming_the_limit()
    def files_below(self, prefix: str) -> list[str]:
        def unlisted(error: OSError) -> None:
            if lacks_descriptors(error):
                raise error

        walk = os.walk(f"{self.path}/{prefix}", onerror=unlisted)
        return sorted(f"{top}/{name}" for top, _, names in walk for name in names)

    def check(self) -> None:
        """Nothing stands for a folder as a whole. Each array checks its own metadata."""

    @naming_the_limit()
    def folders(self, prefix: str) -> list[str]:
        """Leave out links to the folders above."""
        here = os.path.join(os.path.realpath(f"{self.path}/{prefix}"), "")
        with os.scandir(here) as listed:
            found = [entry for entry in listed if entry.is_dir()]
        return [entry.name for entry in found if not here.startswith(os.path.join(os.path.realpath(entry), ""))]


class Prefix:
    """A folder in an object store, or on a web server. Each array is listed once, where that can be done."""

    file = None

    def __init__(self, path: str) -> None:
        self.path = located(path)

    def open(self, key: str, in_parts: bool = False) -> Blob | None:
        if self.path.store.entry((url := self.path.child(key)).key) is None:
            return None
        file = File.at(url)
        return Blob(file.size, file.size, remote=file)

    def has(self, key: str) -> bool:
        return exists(self.path.child(key))

    def survey(self, prefix: str, keys: Iterable[str]) -> None:
        """Find out at once which of an array's keys exist."""
        store = self.path.store
        if store.lists:
            store.folder(self._folder(prefix).key, deep=True)
        else:
            store.look_up(self.path.child(key).key for key in keys)

    def _folder(self, prefix: str) -> Url:
        return self.path.child(prefix[:-1]) if prefix else self.path

    def files_below(self, prefix: str) -> list[str] | None:
        return sorted(below(self._folder(prefix), lambda _: False, bool)) if self.path.store.lists else None

    def check(self) -> None:
        """Every answer is checked as it comes."""

    def folders(self, prefix: str) -> list[str]:
        if self.path.store.lists:
            return list(self.path.store.folder(self._folder(prefix).key).folders)
        # A web server has no listing, so the group's consolidated metadata stands in for one.
        if self.has(".zmetadata"):
            names = [name.rpartition("/")[0] for name in Node(self, "", ".zmetadata").document().get("metadata", ())]
        else:
            summary = self.has("zarr.json") and Node(self, "", "zarr.json").document().get("consolidated_metadata")
            if not summary:
                raise DataError(
                    f"{self.path} is a group, and a web server has no listing; give the addresses of its arrays "
                    "in a dict, or consolidate its metadata"
                )
            names = list(summary.get("metadata", ()))
        return list({name[len(prefix) :].partition("/")[0] for name in names if name.startswith(prefix)} - {""})


class Zipped:
    def __init__(self, path: str) -> None:
        self.path, self.file = path, File.opened(path)
        entries = list_entries(self.file)
        root = zipped_root(entries) or ""
        self._entries = {name[len(root) :]: entry for name, entry in entries.items() if name.startswith(root)}
        self._nodes = [name.split("/")[:-1] for name in self._entries if name.rpartition("/")[2] in DOCUMENTS]

    def open(self, key: str, in_parts: bool = False) -> Blob | None:
        """What is to be read `in_parts` is left in the file if it is stored, so its checksum is not verified."""
        entry = self._entries.get(key)
        if entry is None:
            return None
        start = entry.start()
        if in_parts and entry.is_stored and self.file.remote:
            return Blob(entry.size, entry.crc, offset=start, remote=self.file)
        if in_parts and entry.is_stored:
            return Blob(entry.size, entry.crc, open_descriptor(self.path), start)
        return Blob(entry.size, entry.crc, held=Cursor(entry, start).read(entry.size))

    def has(self, key: str) -> bool:
        return key in self._entries

    def extent(self, key: str) -> Extent | None:
        """Return an entry with its header, whose length is not known until it is read."""
        if (entry := self._entries.get(key)) is None:
            return None
        return Extent.between(self.file, entry.header, entry.header + entry.packed_size + len(entry.name) + 256)

    def files_below(self, prefix: str) -> list[str]:
        return [self.path]

    def check(self) -> None:
        self.file.check()

    def folders(self, prefix: str) -> list[str]:
        above = prefix.split("/")[:-1]
        return list({node[-1] for node in self._nodes if node and node[:-1] == above})


Store: TypeAlias = Folder | Prefix | Zipped


def store_at(path: str) -> Store:
    return Zipped(path) if not is_folder(path) else Prefix(path) if is_url(path) else Folder(path)


def zipped_root(names: Collection[str]) -> str | None:
    """Return what the keys of a zipped store begin with: nothing, or the one folder that was zipped."""
    tops = {name.partition("/")[0] for name in names} - {"__MACOSX"}
    roots = ["", f"{tops.pop()}/"] if len(tops) == 1 else [""]
    return next((root for root in roots if any(root + document in names for document in DOCUMENTS)), None)


class Stamp(NamedTuple):
    """The inode of an array's folder, and the inode and the time of change of its metadata."""

    folder: int
    inode: int
    time: int


class Node(NamedTuple):
    """An array or a group. `prefix` is its path and a slash, or empty for the root."""

    store: Store
    prefix: str
    key: str

    def document(self) -> dict[str, Any]:
        try:
            if (blob := self.store.open(self.key)) is None:
                raise FileNotFoundError(2, "The Zarr metadata has gone; restore it", f"{self.store.path}/{self.key}")
            try:
                document = json.loads(blob.read(0, blob.size))
            finally:
                blob.close()
            if not isinstance(document, dict):
                raise ValueError("it is no JSON object")
        except (Damage, ValueError, RecursionError) as error:
            raise DataError(
                f"{self.store.path}/{self.key} is damaged Zarr metadata ({error}); copy or write the store again"
            ) from error
        return document

    def attributes(self, document: Mapping[str, Any]) -> Mapping[str, Any]:
        """Version 2 keeps them apart from the document."""
        if self.key.endswith("zarr.json"):
            return document.get("attributes") or {}
        key = f"{self.prefix}.zattrs"
        return Node(self.store, self.prefix, key).document() if self.store.has(key) else {}

    def stamp(self) -> Stamp | None:
        """Return what changes when an array in a folder is written anew, moved or resized."""
        if not isinstance(self.store, Folder):
            return None
        try:
            folder, document = os.stat(f"{self.store.path}/{self.prefix}"), os.stat(f"{self.store.path}/{self.key}")
        except (FileNotFoundError, NotADirectoryError):
            return Stamp(0, 0, 0)
        return Stamp(folder.st_ino, document.st_ino, document.st_mtime_ns)

    def beside(self) -> dict[str, "Node"]:
        """Return the arrays of the group that it is in, by name. That may lie above the path that was opened."""
        store, prefix = self.store, "".join(f"{part}/" for part in self.prefix.split("/")[:-2])
        if not self.prefix and isinstance(store, Folder):
            store = Folder(os.path.dirname(store.path))
        if (group := node_at(store, prefix)) is None or not group.is_group():
            return {}
        nodes = {name: node_at(store, f"{prefix}{name}/") for name in store.folders(prefix)}
        return {name: node for name, node in nodes.items() if node and not node.is_group()}

    def is_group(self) -> bool:
        if not self.key.endswith("zarr.json"):
            return self.key.endswith(".zgroup")
        try:
            return self.document().get("node_type") == "group"
        except DataError:
            return False  # it fails as an array, if it is chosen

    def arrays(self) -> Iterator["Node"]:
        """Yield those below a group, at any depth, by name."""
        for name in sorted(self.store.folders(self.prefix)):
            if child := node_at(self.store, f"{self.prefix}{name}/"):
                yield from child.arrays() if child.is_group() else [child]


def node_at(store: Store, prefix: str) -> Node | None:
    return next((Node(store, prefix, prefix + name) for name in DOCUMENTS if store.has(prefix + name)), None)
