"""The first pass over a file: where its blocks lie and what its columns hold. It is made once and kept."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias
from zlib import crc32

import numpy as np

from stoker.columns.arrays import Indices
from stoker.errors import DataError
from stoker.messages import size_text
from stoker.runner.ordered import map_in_order
from stoker.sources.text.limits import LONGEST_ROW, MOST_COLUMNS
from stoker.sources.text.plain import Misread, Plain
from stoker.storage.derived import derived

_VERSION = 5


class Seen(NamedTuple):
    """How many values of one kind a column has, and the first of them where a message may need it."""

    number: int = 1
    row: int = 0
    value: str = ""


Kinds: TypeAlias = dict[str, Seen]
# Where each row of some bytes starts and ends, and how many of the bytes are whole rows.
Split: TypeAlias = tuple[Indices, Indices, int]


class Survey(NamedTuple):
    """Of some rows. Their weights decide the blocks, so they depend on the values and not on how those are spelled."""

    weights: Indices
    sizes: dict[str, tuple[Indices | slice, Indices]]  # by column: some of the rows, and their bytes in it
    kinds: dict[str, Kinds]
    notes: Kinds  # the kinds of whole rows


@dataclass(frozen=True)
class Scan:
    """How a format goes through one file."""

    plain: Plain
    start: int
    stop: int
    split: Callable[[bytes, bool], Split]  # is told whether the bytes are the last
    survey: Callable[[bytes, Indices, Indices], Survey]
    facts: dict[str, Any]  # whatever reading needs, as JSON
    chunk_bytes: int = 2 << 20
    block_bytes: int = 512 << 10
    too_long: str = "check the format, or split the row"


@dataclass(frozen=True)
class Index:
    plain: Plain
    facts: dict[str, Any]
    kinds: dict[str, Kinds]
    notes: Kinds
    offsets: Indices  # of each block, and of the end
    counts: Indices
    sizes: dict[str, Indices]


def index_of(
    plain: Plain, recipe: object, *ways: Callable[[Plain], Scan], check: Callable[[Kinds], None] = lambda notes: None
) -> Index:
    """Return the index by the first of some ways to begin that reads the whole file, and whose notes pass `check`.

    `recipe` is the format's name and every option that the ways depend on.
    """

    def scanned() -> bytes:
        errors = []
        for begin in ways:
            try:
                return _scanned(begin(plain.readable()), check)
            except DataError as error:
                errors.append(error)
        raise errors[0]

    def fill(folder: str) -> None:
        stored = scanned()
        plain.file.check()
        with open(os.path.join(folder, "index"), "wb") as out:
            out.write(crc32(stored).to_bytes(4, "little") + stored)

    return derived(plain.file, "text", (_VERSION, plain.encoding, recipe), partial(_load, plain), fill)


def _load(plain: Plain, folder: str) -> Index:
    with open(os.path.join(folder, "index"), "rb") as stream:
        checksum, stored = stream.read(4), stream.read()
    if not stored or crc32(stored).to_bytes(4, "little") != checksum:
        raise DataError(f"the index of {plain.file.path} is damaged")
    head, _, numbers = stored.partition(b"\n")
    about = json.loads(head)
    kinds = {name: {kind: Seen(*seen) for kind, seen in found.items()} for name, found in about["kinds"].items()}
    notes = {kind: Seen(*seen) for kind, seen in about["notes"].items()}
    offsets, counts, *sizes = np.frombuffer(numbers, "<i8").reshape(len(kinds) + 2, -1)
    plain = plain if about["copy"] is None else plain.copied(*about["copy"])
    offsets = np.append(offsets, about["stop"])
    return Index(plain, about["facts"], kinds, notes, offsets, counts, dict(zip(kinds, sizes, strict=True)))


def index_threads() -> int:
    """Return how many threads build an index. One rank builds it for all, so it may use the whole host."""
    return min(os.cpu_count() or 1, 8)


def _scanned(scan: Scan, check: Callable[[Kinds], None]) -> bytes:
    def survey(chunk: tuple[int, bytes, Indices, Indices]) -> tuple[Indices, Survey]:
        offset, data, starts, ends = chunk
        scan.plain.require_utf8(data, offset)
        try:
            return starts + offset, scan.survey(data, starts, ends)
        except Misread as error:
            raise scan.plain.explain(error, offset) from None

    tally = _Tally(scan.block_bytes)
    threads = index_threads() if scan.stop > scan.chunk_bytes else 1
    with closing(map_in_order(survey, _chunks(scan), threads)) as surveys:
        for offsets, found in surveys:
            tally.add(offsets, found)
            if len(tally.kinds) > MOST_COLUMNS:
                raise DataError(f"{scan.plain.file.path} has over {MOST_COLUMNS:,} columns; keep such data in lists")
    check(tally.notes)
    about = {
        "copy": scan.plain.copy,
        "facts": scan.facts,
        "kinds": tally.kinds,
        "notes": tally.notes,
        "stop": scan.stop,
    }
    return json.dumps(about).encode() + b"\n" + tally.table().astype("<i8").tobytes()


def _chunks(scan: Scan) -> Iterator[tuple[int, bytes, Indices, Indices]]:
    offset, size = scan.start, scan.chunk_bytes
    while offset < scan.stop:
        data = scan.plain.read(offset, min(size, scan.stop - offset))
        try:
            starts, ends, used = scan.split(data, offset + size >= scan.stop)
            if not used and size > LONGEST_ROW:
                raise Misread(0, f"starts a row of over {size_text(LONGEST_ROW)}, which is the limit; {scan.too_long}")
        except Misread as error:
            raise scan.plain.explain(error, offset) from None
        if len(starts):
            yield offset, data[:used], starts, ends
        offset, size = offset + used, scan.chunk_bytes if used else min(4 * size, LONGEST_ROW + 2)


class _Tally:
    """A block ends wherever the running weight passes a multiple of its size, however the rows were handed in."""

    def __init__(self, block_bytes: int) -> None:
        self.kinds: dict[str, Kinds] = {}
        self.notes: Kinds = {}
        self._block_bytes, self._weight, self._rows, self._last = block_bytes, 0, 0, -1
        self._offsets: list[int] = []
        self._firsts: list[int] = []
        self._sizes: dict[str, Indices] = {}

    def add(self, offsets: Indices, survey: Survey) -> None:
        after = self._weight + np.cumsum(survey.weights)
        marks = (after - survey.weights) // self._block_bytes
        begins = np.diff(marks, prepend=self._last) != 0
        blocks = np.cumsum(begins) + (len(self._offsets) - 1)
        self._offsets += offsets[begins].tolist()
        self._firsts += (np.flatnonzero(begins) + self._rows).tolist()
        low, high = int(blocks[0]), len(self._offsets)
        blocks -= low
        for name, (rows, sizes) in survey.sizes.items():
            self._room(name, high)[low:high] += np.bincount(blocks[rows], sizes, high - low).astype(np.int64)
        for name, found in survey.kinds.items():
            self._count(self.kinds.setdefault(name, {}), found)
        self._count(self.notes, survey.notes)
        self._weight, self._rows, self._last = int(after[-1]), self._rows + len(offsets), int(marks[-1])

    def _count(self, known: Kinds, found: Kinds) -> None:
        for kind, seen in found.items():
            first = known.get(kind) or Seen(0, seen.row + self._rows, seen.value)
            known[kind] = Seen(first.number + seen.number, first.row, first.value)

    def _room(self, name: str, count: int) -> Indices:
        sizes = self._sizes.get(name, np.zeros(0, np.int64))
        if len(sizes) < count:
            sizes = self._sizes[name] = np.append(sizes, np.zeros(count, np.int64))
        return sizes

    def table(self) -> Indices:
        count = len(self._offsets)
        sizes = [self._room(name, count)[:count] for name in self.kinds]
        return np.array([self._offsets, np.diff([*self._firsts, self._rows]), *sizes], np.int64)


def split_at(breaks: Indices, size: int, final: bool) -> Split:
    """Return the rows between line breaks, empty ones too."""
    if final and (not len(breaks) or breaks[-1] < size - 1):
        breaks = np.append(breaks, size)
    starts = np.append(0, breaks + 1)
    return starts[:-1], breaks, min(int(starts[-1]), size)


def line_breaks(data: bytes) -> Indices:
    """Return every LF and every CR, for formats in which an empty line means nothing."""
    codes = np.frombuffer(data, np.uint8)
    return np.flatnonzero((codes == 10) | (codes == 13) if b"\r" in data else codes == 10)
