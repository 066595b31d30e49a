"""Where the members of each sample lie in a shard. It is kept in the cache folder, and read from there as needed.

The index file is a table and then the keys, end to end. The table has a row for each sample, with an offset and a
size for its key and for each extension. The size of a missing member is -1.
"""

import json
import os
import re
from array import array
from dataclasses import dataclass

import numpy as np

from stoker.columns.arrays import Indices, offsets_of
from stoker.errors import DataError
from stoker.messages import listing
from stoker.sources.webdataset.tar import members
from stoker.storage.derived import derived
from stoker.storage.files import File

KEY = "__key__"
MOST_EXTENSIONS = 256
_VERSION = 2
_ENTRY = np.dtype("<i8")
# The type of a member that goes on from another volume.
_CONTINUED = b"M"
_METADATA = re.compile(r"__[^/]*__($|/)")


@dataclass(frozen=True)
class Summary:
    count: int
    # The bytes in each column, in the table's order.
    totals: dict[str, int]
    # The first member that is a link.
    link: str | None


@dataclass(frozen=True)
class Index:
    file: File
    summary: Summary

    def entries(self, rows: Indices) -> Indices:
        """Return rows × columns × (offset, size). A key's offset is in the index file."""
        table = np.empty((len(rows), len(self.summary.totals), 2), _ENTRY)
        width = table[:1].nbytes
        self.file.read_ranges(rows * width, np.full(len(rows), width), table)
        return table.astype(np.int64, copy=False)


def index_of(shard: File, plain: File) -> Index:
    """`plain` is the shard itself, or its unpacked copy."""
    return derived(shard, "webdataset", _VERSION, _open, lambda folder: _write(folder, plain, shard.path))


def _open(folder: str) -> Index:
    file = File.made(os.path.join(folder, "index"))
    try:
        with open(os.path.join(folder, "summary.json")) as stream:
            summary = Summary(**json.load(stream))
        whole = file.size == summary.count * len(summary.totals) * 2 * _ENTRY.itemsize + summary.totals[KEY]
    except (ValueError, TypeError, KeyError):
        whole = False
    if not whole:
        raise DataError(f"the index in {folder} is damaged")
    return Index(file, summary)


def split_name(name: str) -> tuple[str, str] | None:
    """Return a member's key and extension, which meet at the first dot after the last slash.

    Return None if it is not data.
    """
    folder, slash, base = name.rpartition("/")
    stem, dot, extension = base.partition(".")
    if not stem or not dot or _METADATA.match(name):
        return None
    return folder + slash + stem, extension.lower()


class _Samples:
    """Gives the members of one key one row, wherever they lie. Rows are in the order of their first members.

    A key that comes again with an extension that it already has begins another row, as in shards that were joined.
    """

    def __init__(self, label: str) -> None:
        self._label, self.keys = label, list[str]()
        self._latest: dict[str, int] = {}  # the last row of each key
        self._filled: list[int] = []  # the columns of each row, as bits
        self._previous: str | None = None
        # The keys that have several rows, and those whose members lie apart. No key can be both.
        self._repeated, self._apart = set[str](), set[str]()

    def row_of(self, name: str, key: str, column: int) -> int:
        row = self._latest.get(key)
        if row is None:
            row = self._begin(key)
        elif key != self._previous:
            is_taken = self._filled[row] >> column & 1
            (self._repeated if is_taken else self._apart).add(key)
            if key in self._repeated and key in self._apart:
                raise DataError(
                    f"in {self._label}, the members with the key {key!r:.200} lie apart and some names repeat, so "
                    "their rows cannot be told; write it with one member of each name"
                )
            row = self._begin(key) if is_taken else row
        if self._filled[row] >> column & 1:
            raise DataError(
                f"{self._label} has {name!r:.200} twice in one sample; write it with one member of each name"
            )
        self._filled[row] |= 1 << column
        self._previous = key
        return row

    def _begin(self, key: str) -> int:
        row = self._latest[key] = len(self.keys)
        self.keys.append(key)
        self._filled.append(1)
        return row


def _write(folder: str, plain: File, label: str) -> None:
    columns, samples, found, link = {KEY: 0}, _Samples(label), array("q"), None
    with plain.stream() as stream:
        for member in members(stream, plain.size, label):
            if member.issparse() or member.type == _CONTINUED:
                raise DataError(
                    f"{label} has a sparse or split member at byte {member.offset:,}; write it without --sparse or -M"
                )
            if (parts := split_name(name := member.name)) is None:
                continue
            if member.islnk() or member.issym():
                link = link or name
            if not member.isfile():
                continue
            column = columns.setdefault(parts[1], len(columns))
            if column > MOST_EXTENSIONS:
                raise DataError(
                    f"{label} has over {MOST_EXTENSIONS} extensions, such as {listing(list(columns)[1:], 3)}. An "
                    "extension starts at the first dot of a file's name, so write it with no dots in the keys"
                )
            found.extend((samples.row_of(name, parts[0], column), column, member.offset_data, member.size))
    plain.check()
    keys = [key.encode(errors="surrogateescape") for key in samples.keys]
    table = np.full((len(keys), len(columns), 2), [0, -1], _ENTRY)
    places, sizes = np.array(found, np.int64).reshape(-1, 4), np.fromiter(map(len, keys), np.int64)
    table[places[:, 0], places[:, 1]] = places[:, 2:]
    table[:, 0, 0], table[:, 0, 1] = table.nbytes + offsets_of(sizes)[:-1], sizes
    totals = dict(zip(columns, np.maximum(table[..., 1], 0).sum(0).tolist(), strict=True))
    with open(os.path.join(folder, "index"), "wb") as out:
        out.writelines([table.tobytes(), *keys])
    with open(os.path.join(folder, "summary.json"), "w") as text:
        json.dump(vars(Summary(len(keys), totals, link)), text)
