"""Lists of numbers, straight from their Parquet pages.

pyarrow spends most of its time on such a column in working out, value by value, that nothing is null. This reads only
the usual case. All else, damage included, is `Unusual`, and is left to pyarrow to read or to refuse.
"""

import zlib
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from stoker import _kernels
from stoker.columns.arrays import Array, Indices, store
from stoker.sources.arrow.convert import ArrowArray, ArrowType, pa
from stoker.sources.arrow.footers import first_page
from stoker.sources.arrow.thrift import read_struct, read_varint

# How each type of item is stored.
_STORED = {
    pa.float32(): ("FLOAT", "<f4"),
    pa.float64(): ("DOUBLE", "<f8"),
    pa.int64(): ("INT64", "<i8"),
    pa.uint64(): ("INT64", "<u8"),
    pa.int32(): ("INT32", "<i4"),
    pa.uint32(): ("INT32", "<u4"),
    pa.int16(): ("INT32", "<i2"),
    pa.uint16(): ("INT32", "<u2"),
    pa.int8(): ("INT32", "i1"),
    pa.uint8(): ("INT32", "u1"),
}
# The size that these give can be checked. pyarrow's `decompress` does not say when another gives too little.
_CODECS = {"UNCOMPRESSED": None, "SNAPPY": "snappy", "ZSTD": "zstd"}
_HEADER_BYTES, _MOST_PAGE_BYTES = 1024, 16 << 20
# Numbers from parquet.thrift: kinds of page, and encodings.
_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_PLAIN, _PLAIN_DICTIONARY, _RLE, _RLE_DICTIONARY = 0, 2, 3, 8
_FAILURES = (pa.ArrowException, OSError, LookupError, TypeError, ValueError)


class Unusual(Exception):
    pass


def _expect(usual: object) -> None:
    if not usual:
        raise Unusual


def suits(type: ArrowType) -> bool:
    return isinstance(type, pa.ListType | pa.LargeListType | pa.FixedSizeListType) and type.value_type in _STORED


class Lists:
    """The `count` rows of one column chunk, in order. `column` is its entry in the file's schema."""

    def __init__(self, stream: Any, chunk: Any, column: Any, type: ArrowType, count: int) -> None:
        physical, dtype = _STORED[type.value_type]
        _expect(column.physical_type == physical and column.max_repetition_level == 1)
        _expect(chunk.compression in _CODECS and not chunk.file_path)
        self._type, self._dtype, self._left = type, np.dtype(dtype), count
        stored = self._dtype if self._dtype.itemsize >= 4 else np.dtype("<i4")
        self._decode = partial(_decoded, stream, chunk, stored, column.max_definition_level)
        self._pages = self._decode()
        # Values that have been decoded and not yet taken, and where each row starts among them.
        self._parts: deque[Array] = deque()
        self._starts, self._held = np.empty(0, np.int64), 0

    def take(self, rows: int) -> ArrowArray:
        try:
            self._decode_past(rows)
        except _FAILURES as error:
            raise Unusual from error
        self._left -= rows
        _expect(len(self._starts) > rows if self._left else len(self._starts) == rows)
        offsets = np.append(self._starts[: rows + 1], self._held)[: rows + 1]
        _expect(offsets[0] == 0)
        count = int(offsets[-1])
        self._starts, self._held = self._starts[rows:] - count, self._held - count
        items = [pa.Array.from_buffers(self._type.value_type, count, [None, self._values(count)])]
        if isinstance(self._type, pa.FixedSizeListType):
            _expect((np.diff(offsets) == self._type.list_size).all())
            return pa.Array.from_buffers(self._type, rows, [None], children=items)
        large = pa.large_list(self._type.value_field)
        return pa.Array.from_buffers(large, rows, [None, pa.py_buffer(offsets)], children=items)

    def fill(self, out: Array) -> bool:
        """Fill `out` with all the rows, in place of `take`.

        Return False if `out` is not of their very shape and type.
        """
        width = getattr(self._type, "list_size", 0)
        if not width or out.shape != (self._left, width) or out.dtype != self._dtype:
            return False
        flat, at = out.reshape(-1), 0
        try:
            for starts, values in self._pages:
                _expect(starts.tobytes() == np.arange(-at % width, len(values), width, dtype=np.int64).tobytes())
                _expect(at + len(values) <= len(flat))
                store(values, flat[at : (at := at + len(values))])
        except _FAILURES as error:
            raise Unusual from error
        _expect(at == len(flat))
        return True

    def lengths(self) -> Indices:
        """Return the length of every row, from the levels alone."""
        parts, count = [], 0
        try:
            for starts, values in self._decode(with_values=False):
                parts.append(starts + count)
                count += len(values)
        except _FAILURES as error:
            raise Unusual from error
        edges = np.concatenate([*parts, [count]])
        _expect(len(edges) == self._left + 1 and edges[0] == 0)
        return np.diff(edges)

    def _decode_past(self, rows: int) -> None:
        """A row may go on in the next page, so it has ended only once another has begun."""
        while len(self._starts) <= rows and (page := next(self._pages, None)):
            starts, values = page
            self._starts = np.append(self._starts, starts + self._held)
            self._parts.append(values)
            self._held += len(values)

    def _values(self, count: int) -> Any:
        buffer = pa.allocate_buffer(count * self._dtype.itemsize)
        out = np.frombuffer(buffer, self._dtype)
        while len(out):
            part = self._parts.popleft()
            if len(part) > len(out):
                self._parts.appendleft(part[len(out) :])
            out[: len(part)] = part[: len(out)]
            out = out[len(part) :]
        return buffer


def _decoded(
    stream: Any, chunk: Any, dtype: np.dtype[Any], present: int, with_values: bool = True
) -> Iterator[tuple[Indices, Array]]:
    """Yield, for each data page, where its rows start, and its values or else as many empty rows."""
    codec, left, dictionary = _CODECS[chunk.compression], chunk.num_values, None
    for header, body in _pages(stream, first_page(chunk), chunk.total_compressed_size):
        kind, size = header[1], header[2]
        if kind == _DICTIONARY:
            _expect(dictionary is None and header[7][2] in (_PLAIN, _PLAIN_DICTIONARY))
            dictionary = _plain(_unpacked(body, codec, size), dtype, header[7][1]) if with_values else None
            continue
        _expect(kind in (_DATA, _DATA_V2))
        count, encoding, repetition, definition, data = (_split if kind == _DATA else _split_v2)(header, body, codec)
        _expect(0 <= count <= min(left, _MOST_PAGE_BYTES // dtype.itemsize))
        if not count:
            continue
        starts = _scratch(count, np.dtype(np.int64))
        _expect((rows := _kernels.list_starts(repetition, definition, present, starts)) is not None)
        if not with_values:
            values = np.empty((count, 0))
        elif encoding == _PLAIN:
            values = _plain(data, dtype, count)
        elif dictionary is not None and encoding in (_PLAIN_DICTIONARY, _RLE_DICTIONARY):
            _expect(_kernels.look_up(data, dictionary, values := _scratch(count, dtype)))
        else:
            raise Unusual
        yield starts[:rows], values
        if not (left := left - count):
            return
    raise Unusual


def _pages(stream: Any, offset: int, size: int) -> Iterator[tuple[dict[int, Any], Array]]:
    """Yield each page's header, by the numbers of its fields, and its stored bytes."""

    def read(offset: int, count: int) -> Array:
        stream.seek(offset)
        return np.frombuffer(stream.read_buffer(count), np.uint8)

    end, head = offset + size, read(offset, _HEADER_BYTES)
    while offset < end:
        header, used = read_struct(head.tobytes())
        stored = header[3]
        _expect(0 <= stored <= min(end - offset - used, _MOST_PAGE_BYTES) and 0 <= header[2] <= _MOST_PAGE_BYTES)
        both = read(offset + used, stored + _HEADER_BYTES)
        body, head, offset = both[:stored], both[stored:], offset + used + stored
        _expect(len(body) == stored and (4 not in header or zlib.crc32(body.data) == header[4] % 2**32))
        yield header, body


def _split(header: dict[int, Any], body: Array, codec: str | None) -> tuple[int, int, Array, Array, Array]:
    """Return the count and the encoding of a page's values, then its repetition levels, definition
    levels and values.
    """
    page, data, levels = header[5], _unpacked(body, codec, header[2]), []
    _expect(page[3] == page[4] == _RLE)
    for _ in range(2):
        end = 4 + int.from_bytes(data[:4].tobytes(), "little")
        levels.append(data[4:end])
        data = data[end:]
    return page[1], page[2], levels[0], levels[1], data


def _split_v2(header: dict[int, Any], body: Array, codec: str | None) -> tuple[int, int, Array, Array, Array]:
    page = header[8]
    middle, end = page[6], page[6] + page[5]
    _expect(0 <= middle <= end <= header[2])
    data = _unpacked(body[end:], codec if page.get(7, True) else None, header[2] - end)
    return page[1], page[4], body[:middle], body[middle:end], data


def _unpacked(data: Array, codec: str | None, size: int) -> Array:
    if codec is None:
        _expect(len(data) == size)
        return data
    _expect(codec != "snappy" or read_varint(data[:5].tobytes(), 0)[0] == size)
    return np.frombuffer(pa.decompress(data, size, codec), np.uint8)


def _plain(data: Array, dtype: np.dtype[Any], count: int) -> Array:
    _expect(len(data) == count * dtype.itemsize)
    return data.view(dtype)


def _scratch(count: int, dtype: np.dtype[Any]) -> Array:
    """Arrow's allocator keeps memory of this size for the next page, where NumPy's would fault it in again."""
    return np.frombuffer(pa.allocate_buffer(count * dtype.itemsize), dtype)
