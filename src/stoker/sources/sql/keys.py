"""The key of every row that there was at opening, in little memory."""

from collections.abc import Iterable, Iterator
from hashlib import blake2b
from typing import Any, NoReturn, Protocol

import numpy as np

from stoker.columns.arrays import Array, Indices, runs_of
from stoker.errors import DataError
from stoker.sources.sql.database import Database, Key, Relation, pa

_PAGE = 1024
_TEXT_PAGE = 256


class Keys(Protocol):
    count: int
    digest: bytes

    def at(self, rows: Indices) -> Array:
        """Return the keys of rising rows: integers, or literals as objects."""


class IntegerKeys:
    """For each page of rows: its first key and, only if it has gaps, how many numbers each row has skipped."""

    def __init__(self, count: int, firsts: Array, gappy: Array, skips: Array) -> None:
        self.count, self._firsts = count, firsts
        self._slots = (np.cumsum(gappy) * gappy).astype(np.uint32)
        self._skips = np.concatenate([np.zeros((1, _PAGE), np.uint8), skips])
        summary = blake2b(digest_size=16)
        for part in (self._firsts, self._slots, self._skips):
            summary.update(part.astype(part.dtype.newbyteorder("<"), copy=False).data)
        self.digest = summary.digest()

    @staticmethod
    def consecutive(first: int, count: int) -> "IntegerKeys":
        firsts = np.arange(0, count, _PAGE, dtype=np.int64) + first
        return IntegerKeys(count, firsts, np.zeros(len(firsts), bool), np.empty((0, _PAGE), np.uint8))

    @staticmethod
    def of(pieces: Iterable[Array]) -> "IntegerKeys":
        count, firsts, gappy, skips = 0, [np.empty(0, np.int64)], [np.empty(0, bool)], [np.empty((0, _PAGE), np.uint8)]
        for keys in _in_pages(pieces, _PAGE):
            count += len(keys)
            # Unsigned, as keys may lie further apart than an int64 can tell.
            steps = keys.view(np.uint64) - np.arange(len(keys), dtype=np.uint64)
            pages = np.pad(steps, (0, -len(keys) % _PAGE), "edge").reshape(-1, _PAGE)
            skipped = pages - pages[:, :1]
            firsts.append(keys[::_PAGE].copy())
            gappy.append(skipped[:, -1] > 0)
            skips.append(skipped[gappy[-1]].astype(np.min_scalar_type(skipped.max())))
        return IntegerKeys(count, np.concatenate(firsts), np.concatenate(gappy), np.concatenate(skips))

    def at(self, rows: Indices) -> Array:
        pages, places = np.divmod(rows, _PAGE)
        keys: Array = self._firsts[pages] + places + self._skips[self._slots[pages], places].astype(np.int64)
        return keys


class LiteralKeys:
    """Compressed pages of literals. Sorted keys have much in common."""

    def __init__(self, pieces: Iterable[Array]) -> None:
        self.count, summary = 0, blake2b(digest_size=16)
        self._pages: list[tuple[bytes, int]] = []
        for keys in _in_pages(pieces, _TEXT_PAGE):
            self.count += len(keys)
            for start in range(0, len(keys), _TEXT_PAGE):
                page = "\0".join(keys[start : start + _TEXT_PAGE].tolist()).encode()
                summary.update(page)
                self._pages.append((pa.compress(page, "zstd").to_pybytes(), len(page)))
        self.digest = summary.digest()

    def at(self, rows: Indices) -> Array:
        pages, places = np.divmod(rows, _TEXT_PAGE)
        keys: list[str] = []
        for low, high in runs_of(pages):
            packed, size = self._pages[pages[low]]
            page = pa.decompress(packed, size, "zstd", asbytes=True).decode().split("\0")
            keys += map(page.__getitem__, places[low:high].tolist())
        return np.array(keys, object)


def as_keys(key: Key, column: Any) -> Array:
    """Return an Arrow column with no nulls, in the form that `Keys.at` gives."""
    if key.literal is not None:
        return np.array(column.to_pylist(), object)
    chunks = getattr(column, "chunks", [column])
    parts = (np.from_dlpack(chunk) for chunk in chunks if len(chunk))
    return np.concatenate([np.empty(0, np.int64), *parts], dtype=np.int64)


def read_keys(database: Database, relation: Relation, key: Key) -> Keys:
    source, columns = f"FROM {relation.sql} AS s", ", ".join(key.columns)

    def refuse(problem: str) -> NoReturn:
        raise DataError(
            f"the key {key.name} of {relation} {problem}; "
            "pass key= a column, or a list of them, that is unique and never null"
        )

    def checked(pieces: Iterator[Any]) -> Iterator[Array]:
        last = np.empty(0, np.int64)
        for piece in pieces:
            if piece.column(0).null_count:
                refuse("has nulls")
            try:
                keys = as_keys(key, piece.column(0))
            except UnicodeDecodeError:
                refuse("has text that is not UTF-8")
            if key.literal is None:
                joined = np.concatenate([last, keys])
                if len(repeats := joined[1:][joined[1:] <= joined[:-1]]):
                    refuse(f"has the value {repeats[0]} more than once")
                last = joined[-1:]
            yield keys

    if key.literal is not None:
        if not key.enforced:
            nulls = " OR ".join(f"{column} IS NULL" for column in key.columns)
            if database.rows(relation, f"SELECT 1 {source} WHERE {nulls} LIMIT 1"):
                refuse("has nulls")
            # Only the database knows which values are equal.
            repeated = f"SELECT min({key.literal}) {source} GROUP BY {columns} HAVING count(*) > 1 LIMIT 1"
            for (value,) in database.rows(relation, repeated):
                refuse(f"has the value {value:.100} more than once")
        scan = f"SELECT {key.literal} AS k {source} ORDER BY {columns}"
        return database.scan(relation, scan, lambda pieces: LiteralKeys(checked(pieces)))
    if key.enforced:
        facts = (f"(SELECT {fact} {source})" for fact in ("count(*)", f"min({columns})", f"max({columns})"))
        [(count, low, high)] = database.rows(relation, f"SELECT {', '.join(facts)}")
        if count and count == high - low + 1:
            return IntegerKeys.consecutive(low, count)
    scan = f"SELECT {columns} {source} ORDER BY {columns}"
    return database.scan(relation, scan, lambda pieces: IntegerKeys.of(checked(pieces)))


def _in_pages(pieces: Iterable[Array], page: int) -> Iterator[Array]:
    """Yield the same keys, in pieces of whole pages but for the last."""
    rest = None
    for piece in pieces:
        keys = piece if rest is None else np.concatenate([rest, piece])
        whole = len(keys) - len(keys) % page
        if whole:
            yield keys[:whole]
        rest = keys[whole:]
    if rest is not None and len(rest):
        yield rest
