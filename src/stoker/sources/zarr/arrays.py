"""Reading the rows of one array."""

import struct
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from zlib import crc32

import numpy as np

from stoker.columns.arrays import Array, store
from stoker.columns.boxes import chunks_in
from stoker.errors import DataError
from stoker.sources.arrays import Arrays
from stoker.sources.zarr.codecs import library
from stoker.sources.zarr.labels import meaning_of
from stoker.sources.zarr.layout import Index, essence, held_as, layout_of, may_run_code, shape_of
from stoker.sources.zarr.stores import Blob, Folder, Node, Prefix, Stamp, Zipped
from stoker.sources.zips import Damage
from stoker.storage import files
from stoker.storage.descriptors import lacks_descriptors
from stoker.storage.files import Extent

_ABSENT = 2**64 - 1
_SAMPLED_CHUNKS, _SAMPLE_BYTES = 16, 1024


def _decoded_rows(first: int, count: int, step: int, total: int) -> int:
    return min(-(-(first + count) // step) * step, total) - first // step * step


def _spread(count: int, most: int) -> list[int]:
    """Return some numbers below `count`, from the first to the last."""
    return sorted({at * (count - 1) // max(most - 1, 1) for at in range(most)}) if count else []


def _sampled(blob: Blob) -> list[tuple[int, int]]:
    count = min(blob.size, _SAMPLE_BYTES)
    return [((blob.size - count) * half // 2, count) for half in range(3)]


class Local:
    """An array in a folder or a zip archive, read from its chunks' bytes. Thread-safe."""

    def __init__(self, node: Node, name: str) -> None:
        self._stamp = self._first_stamp = node.stamp()
        document = node.document()
        self.name, self.where, self._node, self.file = name, node.store.path, node, node.store.file
        self.runs_code = may_run_code(document)
        try:
            self.shape = shape_of(document)
            if self.shape:
                self._layout = layout = layout_of(essence(document))
                self.dtype, self.chunks, self.ragged = layout.dtype, layout.chunks, layout.ragged
        except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            raise DataError(
                f"the metadata of {name!r} in {self.where} is damaged, or needs a data type or a codec that is "
                f"not installed ({type(error).__name__}: {error!s:.200}); install that, write the array again, "
                "or leave it out with columns=[...]"
            ) from error
        # The shards whose index has passed its checksum, so that only the entries that are needed are read.
        self._sound: dict[str, Hashable] = {}
        if self.shape and isinstance(node.store, Prefix):
            node.store.survey(node.prefix, ())
        self._document = document
        self._attributes: Mapping[str, Any] | None = None
        # Set when it is chosen: samples of its first and last chunks, and the attributes that its values follow.
        self._ends: dict[int, int] = {}
        self._meaning: str | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Another machine may have its own copy, which only the samples can vouch for."""
        return self.__dict__ | {"_first_stamp": None}

    @property
    def fill_value(self) -> Any:
        return self._layout.fill[0]

    def metadata(self) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """Return its document, and its attributes."""
        if self._attributes is None:
            self._attributes = self._node.attributes(self._document)
        return self._document, self._attributes

    def single(self) -> object:
        """Return what tells one array with no axis from another: its stored bytes, its fill value and its units."""
        document, attributes = self.metadata()
        with _Blobs(self._node) as blobs:
            # Its one chunk is called "c" in version 3, and "0" under version 2's names.
            found = [blob.read(0, blob.size) for key in "c0" if (blob := blobs.open(self._node.prefix + key, False))]
            return list(map(bytes, found)), repr(document.get("fill_value")), attributes.get("units")

    def beside(self) -> dict[str, "Local"]:
        """Return the arrays of its group, by name, but for those that cannot be read."""
        arrays = {}
        for name, node in self._node.beside().items():
            with suppress(DataError):
                arrays[name] = Local(node, name)
        return arrays

    @property
    def own_name(self) -> str:
        return f"{self.where}/{self._node.prefix}".rstrip("/").rpartition("/")[2]

    def pin(self, decode_cf: bool) -> None:
        """Note what `check` needs to tell this array from one that is written in its place."""
        self._meaning = repr(meaning_of(*self.metadata())) if decode_cf else None
        if isinstance(self._node.store, Folder) and self.shape[0]:
            grid = self._layout.index.grid[0] if self._layout.index else 1
            step = self.chunks[0] * grid
            tops = {0, max(self.shape[0] // step - 1, 0) * step, (self.shape[0] - 1) // step * step}
            self._ends = {top + step: self._sum_chunk(top + step - 1) for top in tops}

    def _sum_chunk(self, row: int) -> int:
        try:
            with _Blobs(self._node) as blobs:
                if blob := blobs.open(self._key((row // self.chunks[0], *[0] * (len(self.shape) - 1))), True):
                    return crc32(b"".join(blob.read(*span) for span in _sampled(blob)), blob.size & 0xFFFFFFFF)
        except (Damage, OSError) as error:
            if lacks_descriptors(error):
                raise
        return -1

    def check(self) -> None:
        """Rows may have been appended, and attributes changed that do not bear on the values."""
        self._node.store.check()
        stamp, document = self._node.stamp(), self._node.document()
        with suppress(ValueError, TypeError, LookupError):
            rows = shape_of(document)[0]
            if (
                essence(document) == self._layout.text
                and rows >= self.shape[0]
                and (
                    self._meaning is None
                    or self._meaning == repr(meaning_of(document, self._node.attributes(document)))
                )
                and (stamp == self._stamp or not self._was_written_again(stamp, rows > self.shape[0]))
            ):
                self._stamp = stamp
                return
        raise DataError(f"{self.name!r} in {self.where} was changed or cut after it was opened; open it again")

    def _was_written_again(self, stamp: Stamp | None, grown: bool) -> bool:
        """Its metadata has been written. Appending does that too, and fills up the last chunk."""
        if stamp and (first := self._first_stamp) and stamp.folder != first.folder and stamp.time != first.time:
            return True
        ends = ((stop, total) for stop, total in self._ends.items() if stop <= self.shape[0] or not grown)
        return any(self._sum_chunk(stop - 1) != total for stop, total in ends)

    def version(self) -> str | None:
        """Any chunk can be written without a trace in the metadata, so each one is looked at."""
        paths = self._node.store.files_below(self._node.prefix)
        return None if paths is None else self._node.prefix + files.version(paths)

    def extents(self, start: int, stop: int, origin: Sequence[int] = (), shape: Sequence[int] = ()) -> Iterator[Extent]:
        store, index = self._node.store, self._layout.index
        box = (stop - start, *shape, *self.shape[1 + len(shape) :])
        keys = {part.place: self._key(part.place) for part in chunks_in((start, *origin), box, self.chunks)}
        if isinstance(store, Zipped) and not index:
            return filter(None, map(store.extent, keys.values()))
        if isinstance(store, Folder) or (store.file and not store.file.remote):
            return iter(())
        if isinstance(store, Prefix):
            store.survey(self._node.prefix, keys.values())
        blobs = {key: blob for key in set(keys.values()) if (blob := store.open(key, True))}
        for blob in blobs.values():
            if index:
                blob.hint(0 if index.at_start else blob.size - index.size, index.size)
        return (
            Extent.between(file, blobs[key].offset + found[0], blobs[key].offset + sum(found))
            for place, key in keys.items()
            if key in blobs
            and (file := blobs[key].remote)
            and (found := self._find(index, key, blobs[key], place) if index else (0, blobs[key].size))
        )

    def fill(self, wanted: Sequence[tuple[int, Array]], origin: Sequence[int] = ()) -> list[int]:
        """Fill each array from its row on, and from `origin` on the later axes."""
        step, absent = self.chunks[0], False
        with _Blobs(self._node) as blobs:
            for first, out in wanted:
                for place, inside, into in chunks_in((first, *origin), out.shape, self.chunks):
                    absent |= not self._copy(blobs, place, inside, out[into])
        self._node.store.check()
        # Every chunk of a store that has been moved is absent too.
        if absent or self._node.stamp() != self._stamp:
            self.check()
        return [_decoded_rows(first, len(out), step, self.shape[0]) for first, out in wanted]

    def _copy(self, blobs: "_Blobs", place: tuple[int, ...], inside: tuple[slice, ...], target: Array) -> bool:
        """Fill `target` from part of a chunk. Return False if the chunk was never written."""
        layout = self._layout
        key = self._key(place)
        try:
            blob = blobs.open(key, layout.index is not None)
            extent = blob and (self._find(layout.index, key, blob, place) if layout.index else (0, blob.size))
            if blob is None or extent is None:
                target[...] = layout.fill
                return False
            whole = target.shape == self.chunks and target.flags.c_contiguous
            chunk = layout.decode(blob.read(*extent), target if whole else None)
        except Exception as error:  # each codec has errors of its own
            if isinstance(error, OSError) and error.errno:
                error.add_note(f"reading the chunk {key} of {self.where}")
                raise
            if type(error).__name__ == "UnsafeDecodeError":  # newer numcodecs asks for consent of its own
                raise DataError(f"numcodecs refuses the pickles of {self.name!r} in {self.where}: {error}") from error
            self.check()
            top = place[0] * self.chunks[0]
            raise DataError(
                f"rows {top}-{min(top + self.chunks[0], self.shape[0]) - 1} of {self.name!r} in {self.where} cannot "
                f"be decoded, as the chunk {key} is damaged ({str(error) or repr(error):.200}); copy or write it again"
            ) from error
        if chunk is not target:
            store(chunk[inside], target)
        return True

    def _key(self, place: tuple[int, ...]) -> str:
        if index := self._layout.index:
            place = tuple(at // count for at, count in zip(place, index.grid, strict=True))
        return self._node.prefix + self._layout.key(place)

    def _find(self, index: Index, key: str, shard: Blob, place: tuple[int, ...]) -> tuple[int, int] | None:
        start, number = 0 if index.at_start else shard.size - index.size, 0
        if self._sound.get(key) != shard.stamp:
            table = shard.read(start, index.size)
            if index.checksum:
                index.checksum.decode(table)
            self._sound[key] = shard.stamp
        for at, count in zip(place, index.grid, strict=True):
            number = number * count + at % count
        offset, length = struct.unpack(index.format, shard.read(start + 16 * number, 16))
        return None if offset == length == _ABSENT else (offset, length)

    def samples(self) -> Iterator[bytes]:
        """Yield stored bytes from chunks all through the array."""
        grid = [-(-length // size) for length, size in zip(self.shape, self.chunks, strict=True)]
        places = [
            (row, *(at % max(n, 1) for n in grid[1:])) for at, row in enumerate(_spread(grid[0], _SAMPLED_CHUNKS))
        ]
        keys = list(dict.fromkeys(map(self._key, places)))
        if isinstance(store := self._node.store, Prefix):
            store.survey(self._node.prefix, keys)
            for found in filter(None, map(store.open, keys)):
                for span in _sampled(found):
                    found.hint(*span)
        with _Blobs(self._node) as blobs:
            for key in keys:
                with suppress(Damage):
                    if blob := blobs.open(key, True):
                        yield repr((key.removeprefix(self._node.prefix), blob.size)).encode()
                        yield from (blob.read(*span) for span in _sampled(blob))


class _Blobs:
    """Keeps the latest key open, for the chunks that share a shard."""

    def __init__(self, node: Node) -> None:
        self._store, self._key = node.store, ""
        self._blob: Blob | None = None

    def open(self, key: str, in_parts: bool) -> Blob | None:
        if key != self._key:
            self.__exit__()
            self._blob, self._key = self._store.open(key, in_parts), key
        return self._blob

    def __enter__(self) -> "_Blobs":
        return self

    def __exit__(self, *_: object) -> None:
        blob, self._blob, self._key = self._blob, None, ""
        if blob:
            blob.close()


class Foreign:
    """An open array on any other store, read through zarr-python."""

    file = ragged = None

    def __init__(self, array: Any, name: str) -> None:
        self.name, self._array = name, array
        # A store's address may hold a password.
        self.where = f"a Zarr {type(array.store).__name__}"
        self.dtype, self.shape, self.chunks = held_as(array.dtype), tuple(array.shape), tuple(array.chunks)
        self.runs_code = may_run_code(array.metadata.to_dict())

    def __getstate__(self) -> dict[str, Any]:
        if type(self._array.store).__name__ == "ZipStore":
            # Unpickling would open it for writing again, and so empty it.
            raise TypeError("a ZipStore that is open for writing cannot be pickled; close it, and use stoker.open")
        return self.__dict__

    @property
    def fill_value(self) -> Any:
        return self._array.fill_value

    def metadata(self) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        return self._array.metadata.to_dict(), self._array.attrs.asdict()

    def beside(self) -> dict[str, "Foreign"]:
        with suppress(FileNotFoundError, ValueError):  # it is in no group
            group = library().open_group(self._array.store, path=self._array.path.rpartition("/")[0], mode="r")
            return {name: Foreign(array, name) for name, array in group.arrays()}
        return {}

    @property
    def own_name(self) -> str:
        return str(self._array.basename)

    def pin(self, decode_cf: bool) -> None:
        """Nothing but zarr-python can see its store."""

    def check(self) -> None:
        """The array's own metadata is what the user opened."""

    def version(self) -> str | None:
        return None

    def extents(self, start: int, stop: int, origin: Sequence[int] = (), shape: Sequence[int] = ()) -> list[Extent]:
        return []

    def fill(self, wanted: Sequence[tuple[int, Array]], origin: Sequence[int] = ()) -> list[int]:
        for first, out in wanted:
            try:
                box = zip((first, *origin), out.shape, strict=False)
                out[...] = self._array[tuple(slice(at, at + size) for at, size in box)]
            except Exception as error:
                rows = f"rows {first}-{first + len(out) - 1} of {self.name!r} in {self.where}"
                # Codecs raise these, and stores errors of their own, which the user may be catching.
                if type(error) in (ValueError, RuntimeError, EOFError) or type(error).__module__ in ("zlib", "gzip"):
                    raise DataError(f"{rows} cannot be decoded ({error!s:.200}); write them again") from error
                error.add_note(f"reading {rows}")
                raise
        return [_decoded_rows(first, len(out), self.chunks[0], self.shape[0]) for first, out in wanted]

    def samples(self) -> Iterator[bytes]:
        for row in _spread(self.shape[0], 3):
            out = np.empty(
                (min(16, self.chunks[0] - row % self.chunks[0], self.shape[0] - row), *self.shape[1:]), self.dtype
            )
            with suppress(DataError):
                self.fill([(row, out)])
                fields = {name: out[name] for name in self.dtype.names or ()} or {"data": out}
                yield Arrays(fields).fingerprint.encode()
