"""Where the messages of an Arrow file lie, and what their headers say. pyarrow tells only by decoding them."""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker.columns.arrays import Indices
from stoker.errors import DataError
from stoker.sources.arrow.choice import children
from stoker.sources.arrow.convert import ArrowType, is_text, pa

MAGIC = b"ARROW1"
DICTIONARY, BATCH = 2, 3
_CONTINUATION = -1
_CODECS = {0: "lz4", 1: "zstd"}
_BLOCK = np.dtype([("offset", "<i8"), ("header", "<i4"), ("padding", "<i4"), ("body", "<i8")])


class _Table(NamedTuple):
    """A FlatBuffers table, whose fields are found by number. Damage raises `struct.error` or `ValueError`."""

    data: bytes
    at: int

    @staticmethod
    def root(data: bytes) -> "_Table":
        return _Table(data, _number("<I", data, 0))

    def _place(self, field: int) -> int:
        index = self.at - _number("<i", self.data, self.at)
        offset = (
            _number("<H", self.data, index + 4 + 2 * field) if 4 + 2 * field < _number("<H", self.data, index) else 0
        )
        return offset and self.at + offset

    def _follow(self, field: int) -> int:
        return (place := self._place(field)) and place + _number("<I", self.data, place)

    def has(self, field: int) -> bool:
        return bool(self._place(field))

    def number(self, field: int, format: str) -> int:
        return (place := self._place(field)) and _number(format, self.data, place)

    def table(self, field: int) -> "_Table":
        if not (place := self._follow(field)):
            raise ValueError("a header lacks a part")
        return _Table(self.data, place)

    def vector(self, field: int, dtype: Any) -> Any:
        place = self._follow(field)
        return np.frombuffer(self.data, dtype, place and _number("<I", self.data, place), place + 4)


def _number(format: str, data: Any, at: int) -> int:
    if at < 0:
        raise ValueError("a header points outside itself")
    return int(struct.unpack_from(format, data, at)[0])


def _stored(format: str, data: Any, at: int) -> int:
    """Read a number from a file's bytes, which can be sliced and may not be in memory."""
    return _number(format, data[max(at, 0) : max(at, 0) + 8], min(at, 0))


class Message(NamedTuple):
    kind: int
    start: int
    body: int
    stop: int
    header: _Table

    @property
    def rows(self) -> int:
        rows, outermost = self.header.number(0, "<q"), self.header.vector(1, "<i8")[:1]
        if rows < 0 or (outermost != rows).any():
            raise ValueError(f"the batch at byte {self.start:,} has {rows} rows, and its first column has not")
        return rows

    @property
    def compressed(self) -> bool:
        batch = self.header.table(1) if self.kind == DICTIONARY else self.header
        return batch.has(3) or b"ARROW:experimental_compression" in batch.data

    @property
    def dictionary(self) -> tuple[int, bool]:
        """Return which one it is, and whether it adds to the one before."""
        return self.header.number(0, "<q"), bool(self.header.number(2, "<B"))

    def contents(self, data: Any, leaves: Sequence["Leaf"], wanted: Sequence[int]) -> Indices:
        """Return each wanted leaf's number of values, and the bytes of its strings."""
        lengths, buffers = self.header.vector(1, "<i8,<i8")["f0"], self.header.vector(2, "<i8,<i8")
        extra = [0, *np.cumsum(self.header.vector(4, "<i8")).tolist()]
        found, compressed = np.zeros((len(wanted), 2), np.int64), self.compressed
        for row, leaf in enumerate(map(leaves.__getitem__, wanted)):
            found[row, 0] = lengths[leaf.node]
            first = leaf.buffer + extra[leaf.views] + 1
            count = 0 if not leaf.text else 1 + extra[leaf.views + 1] - extra[leaf.views] if leaf.view else 2
            for offset, size in buffers[first : first + count].tolist():
                # A compressed buffer starts with its full size, or with -1 if it was left as it is.
                full = _stored("<q", data, self.body + offset) if compressed and size else -1
                found[row, 1] += size if full < 0 else full
        return found

    def list_lengths(self, data: Any, lists: "Leaf", width: int) -> Indices | None:
        """Return the lengths of an array of lists from its own two buffers, or None if they do not fit its items."""
        nodes = self.header.vector(1, "<i8,<i8")
        first = lists.buffer + int(self.header.vector(4, "<i8")[: lists.views].sum())
        (rows, nulls), (items, _) = nodes[lists.node : lists.node + 2].tolist()
        offsets = np.frombuffer(self._buffer(data, first + 1), f"<i{width}", rows + 1)
        lengths: Indices = np.diff(offsets).astype(np.int64)
        if offsets[0] < 0 or offsets[-1] > items or (lengths < 0).any():
            return None
        if nulls:
            lengths *= np.unpackbits(np.frombuffer(self._buffer(data, first), np.uint8), bitorder="little")[:rows]
        return lengths

    def _buffer(self, data: Any, number: int) -> Any:
        offset, size = self.header.vector(2, "<i8,<i8")[number].tolist()
        stored = data[self.body + offset : self.body + offset + size]
        if not self.compressed:
            return stored
        if (full := _number("<q", stored, 0)) < 0:
            return stored[8:]
        return pa.decompress(stored[8:], full, _CODECS.get(self.header.table(3).number(0, "<b")))


class Leaf(NamedTuple):
    """An innermost array, by how many nodes, buffers and arrays of views come before it in a batch."""

    node: int
    buffer: int
    views: int
    text: bool
    view: bool


def leaves_of(types: Sequence[ArrowType]) -> list[Leaf]:
    leaves: list[Leaf] = []
    waiting, node, buffer, views = list(reversed(types)), 0, 0, 0
    while waiting:
        type = waiting.pop()
        type = getattr(type, "storage_type", type)
        view = type in (pa.string_view(), pa.binary_view())
        if not (below := children(type)):
            leaves.append(Leaf(node, buffer, views, is_text(type), view))
        waiting += reversed(below)
        node, buffer, views = node + 1, buffer + _buffer_count(type), views + view
    return leaves


def outermost(type: ArrowType, first: Leaf) -> Leaf:
    """Return where an array of lists begins in a batch, from where its innermost items do."""
    node, buffer = first.node, first.buffer
    while below := children(type):
        type = getattr(type, "storage_type", type)
        node, buffer = node - 1, buffer - _buffer_count(type)
        type = below[0]
    return first._replace(node=node, buffer=buffer)


def _buffer_count(type: ArrowType) -> int:
    # These types have a place for a bitmap of nulls, and store none.
    bare = pa.types.is_null(type) or pa.types.is_union(type) or pa.types.is_run_end_encoded(type)
    return int(type.num_buffers - bare)


def message_at(path: str, data: Any, start: int) -> Message | None:
    """Return None for the mark that ends a stream."""
    at = start + 4
    length = _stored("<i", data, start) if at <= len(data) else _CONTINUATION
    if length == _CONTINUATION:  # which streams had none of before Arrow 0.15
        at += 4
        length = _stored("<i", data, at - 4) if at <= len(data) else 1
    if not length:
        return None
    if length > 0 and at + length <= len(data):
        root = _Table.root(bytes(data[at : at + length]))
        if (body := root.number(3, "<q")) >= 0 and at + length + body <= len(data):
            return Message(root.number(1, "<B"), start, at + length, at + length + body, root.table(2))
    raise DataError(f"{path} is cut short or damaged in its message at byte {start:,}; copy or write it again")


def stream_messages(path: str, data: Any) -> Iterator[Message]:
    """Yield the messages up to the mark that ends the stream, or the end of the data."""
    at = 0
    while at < len(data) and (message := message_at(path, data, at)):
        yield message
        at = message.stop


def file_footer(path: str, data: Any) -> tuple[int, Any, Any]:
    """Return where the footer starts, and its lists of the dictionaries and of the batches."""
    end = len(data) - len(MAGIC) - 4
    if end < len(MAGIC) or bytes(data[end + 4 :]) != MAGIC:
        raise DataError(
            f"{path} has no Arrow footer, so it is cut short or still being written; copy or write it again"
        )
    start = max(end - _stored("<I", data, end), 0)
    footer = _Table.root(bytes(data[start:end]))
    return start, footer.vector(2, _BLOCK), footer.vector(3, _BLOCK)


def file_messages(path: str, data: Any) -> Iterator[Message]:
    """Yield the dictionaries, and then the batches."""
    for blocks, kind in zip(file_footer(path, data)[1:], (DICTIONARY, BATCH), strict=True):
        for start in blocks["offset"].tolist():
            if not (message := message_at(path, data, start)) or message.kind != kind:
                raise ValueError(f"its footer points to byte {start:,}, where no batch starts")
            yield message
