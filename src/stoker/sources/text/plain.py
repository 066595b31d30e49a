"""UTF-8 that can be read at any place: the user's own file where it is that, and else a copy in the cache folder."""

from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from stoker.columns.arrays import Array, Indices
from stoker.errors import DataError
from stoker.sources.text.encoding import decoded, text_pieces, undecodable
from stoker.sources.text.json_layout import Layout
from stoker.sources.text.json_lines import as_lines
from stoker.sources.text.json_reader import Reader
from stoker.storage import unpack
from stoker.storage.files import File

T = TypeVar("T")

_COUNTED_BYTES = 8 << 20


class Misread(Exception):
    """Is raised with a place in some bytes, and with what is wrong with the line that holds it."""


class Plain:
    """`copy` is None for a file that is read in place. Otherwise it is empty, or the `Layout` of JSON rows."""

    def __init__(self, file: File, encoding: str | None, copy: tuple[Any, ...] | None = None) -> None:
        self.file, self.encoding, self.copy = file, encoding, copy
        self._made: File | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Plain, (self.file, self.encoding, self.copy)

    def copied(self, *layout: Any) -> "Plain":
        plain = Plain(self.file, self.encoding, layout)
        plain._stored()
        return plain

    def readable(self) -> "Plain":
        """Return itself, or for a file that is compressed or in another encoding, a copy that is made when read."""
        head = self.file.read(0, 1 << 16)
        if unpack.packing_of(head) or self.encoding not in (None, "utf-8"):
            return Plain(self.file, self.encoding, ())
        # A parser would find some other fault with the wrong encoding, before the first pass could name it.
        next(decoded(self.file.path, [head], self.encoding), None)
        return self

    def _stored(self) -> File:
        if self.copy is None:
            return self.file
        if self._made is None:
            self.file.check()
            self._made = unpack.rewritten(self.file, ("text", 3, self.encoding, self.copy), self._contents())
        return self._made

    def _contents(self) -> Iterator[bytes]:
        if self.copy:
            return as_lines(lambda: Reader(self.file.path, text_pieces(self.file, self.encoding)), Layout(*self.copy))
        return (text.encode() for text in text_pieces(self.file, self.encoding))

    def _reading(self, read: Callable[[File], T]) -> T:
        stored = self._stored()
        try:
            return read(stored)
        except (FileNotFoundError, DataError):
            if self.copy is None:
                raise
        self._made = None  # the cache folder may be emptied at any time
        return read(self._stored())

    @property
    def start(self) -> int:
        return len(BOM_UTF8) if self.size >= len(BOM_UTF8) and self.read(0, len(BOM_UTF8)) == BOM_UTF8 else 0

    @property
    def size(self) -> int:
        return self._stored().size

    def read(self, offset: int, count: int) -> bytes:
        """Return up to `count` bytes."""
        count = min(count, self.size - offset)
        data = self._reading(lambda file: file.read(offset, count))
        if len(data) < count:
            raise self.changed()
        return data

    def read_ranges(self, offsets: Indices, sizes: Indices) -> Array:
        out = np.empty(int(sizes.sum()), np.uint8)
        self._reading(lambda file: file.read_ranges(offsets, sizes, out))
        return out

    def require_utf8(self, data: bytes, offset: int) -> None:
        """Raise unless these whole lines, which lie at `offset`, are UTF-8."""
        if self.copy is None and not data.isascii():
            try:
                data.decode()
            except UnicodeDecodeError as error:
                raise self.explain(Misread(error.start, undecodable(error, "utf-8")), offset) from None

    def changed(self) -> DataError:
        self.file.check()
        return DataError(f"{self.file.path} has changed since it was opened; open it again")

    def explain(self, error: Misread, base: int) -> DataError:
        """`base` is where the bytes that the error is about begin."""
        at, problem = error.args
        feeds = returns = 0
        for offset in range(0, base + at, _COUNTED_BYTES):
            data = self.read(offset, min(_COUNTED_BYTES, base + at - offset))
            feeds, returns = feeds + data.count(b"\n"), returns + data.count(b"\r")
        place = f"item {feeds + 1:,}" if self.copy else f"line {(feeds or returns) + 1:,}"
        return DataError(f"{place} of {self.file.path} {problem}")
