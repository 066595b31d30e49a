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
_VERSION = 1
_ENTRY = np.dtype("<i8")
_METADATA = re.compile(r"__[^/]*__($|/)")


@dataclass(frozen=True)
class Summary:
    count: int
    # The bytes in each column, in the table's order.
    totals: dict[str, int]
    # The first member that is a link, and the first that lies apart from others with its key.
    link: str | None
    stray: str | None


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


def _write(folder: str, plain: File, label: str) -> None:
    columns, keys, found = {KEY: 0}, list[bytes](), array("q")
    seen: dict[str, int] = {}  # the columns of each key, as bits
    current, filled, link, stray = None, 0, None, None
    with plain.stream() as stream:
        for member in members(stream, plain.size, label):
            name = member.name.decode(errors="surrogateescape")
            if (parts := split_name(name)) is None:
                continue
            if member.is_link:
                link = link or name
                continue
            key, column = parts[0], columns.setdefault(parts[1], len(columns))
            if key != current:
                current, filled = key, 1
                keys.append(key.encode(errors="surrogateescape"))
                if key in seen and not seen[key] >> column & 1:
                    stray = stray or name
            if filled >> column & 1:
                raise DataError(f"{label} has {name!r:.200} twice in one sample; write it with one member of each name")
            if column > MOST_EXTENSIONS:
                raise DataError(
                    f"{label} has over {MOST_EXTENSIONS} extensions, such as {listing(list(columns)[1:], 3)}. An "
                    "extension starts at the first dot of a file's name, so write it with no dots in the keys"
                )
            seen[key] = filled = filled | 1 << column
            found.extend((len(keys) - 1, column, member.offset, member.size))
    plain.check()
    table = np.full((len(keys), len(columns), 2), [0, -1], _ENTRY)
    places, sizes = np.array(found, np.int64).reshape(-1, 4), np.fromiter(map(len, keys), np.int64)
    table[places[:, 0], places[:, 1]] = places[:, 2:]
    table[:, 0, 0], table[:, 0, 1] = table.nbytes + offsets_of(sizes)[:-1], sizes
    totals = dict(zip(columns, np.maximum(table[..., 1], 0).sum(0).tolist(), strict=True))
    with open(os.path.join(folder, "index"), "wb") as out:
        out.writelines([table.tobytes(), *keys])
    with open(os.path.join(folder, "summary.json"), "w") as text:
        json.dump(vars(Summary(len(keys), totals, link, stray)), text)
