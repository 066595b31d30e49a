"""The entries of a zip archive, read with no handle kept open."""

import copy
import os
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from stoker.errors import DataError
from stoker.storage.descriptors import open_descriptor
from stoker.storage.files import Extent, File

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_PIECE_BYTES = 256 << 10


class Damage(Exception):
    """Why some bytes cannot be decoded. Whoever catches it knows which rows they hold."""


class BadChecksum(Damage):
    """Any byte of the entry may be wrong."""


class Entry(NamedTuple):
    file: File
    name: str
    header: int
    method: int
    encrypted: bool
    packed_size: int
    size: int
    crc: int

    @property
    def is_stored(self) -> bool:
        return self.method == zipfile.ZIP_STORED

    @property
    def is_deflated(self) -> bool:
        return self.method == zipfile.ZIP_DEFLATED

    def start(self) -> int:
        """Return where its bytes begin in the file."""
        where = f"{self.name!r} in {self.file.path}"
        if self.encrypted or self.method not in _METHODS:
            why = "is encrypted" if self.encrypted else f"has the zip compression method {self.method}"
            raise DataError(f"{where} {why}; unpack the archive, and zip it again stored or deflated")
        head = self.file.read(max(self.header, 0), _LOCAL_HEADER.size).ljust(_LOCAL_HEADER.size)
        magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(head)
        start: int = self.header + _LOCAL_HEADER.size + name_bytes + extra_bytes
        fits = self.header >= 0 and start + self.packed_size <= self.file.size
        if magic != b"PK\x03\x04" or not fits or (self.is_stored and self.size != self.packed_size):
            self.file.check()
            raise DataError(f"{where} has a damaged zip header; copy or write the file again")
        return start


def list_entries(file: File) -> dict[str, Entry]:
    """Of two entries with one name the later counts, as it does for `zipfile`."""
    try:
        with file.stream() as stream, zipfile.ZipFile(stream) as archive:
            listed = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise DataError(
            f"{file.path} is cut short, damaged or no zip archive ({error}); copy or write it again"
        ) from error
    return {
        one.filename: Entry(
            file,
            one.filename,
            one.header_offset,
            one.compress_type,
            bool(one.flag_bits & 1),
            one.compress_size,
            one.file_size,
            one.CRC,
        )
        for one in listed
        if not one.filename.endswith("/")
    }


class Cursor:
    """A place in an entry's unpacked bytes, which moves only forwards.

    The checksum is verified at the entry's end, unless `crc` has been set to None.
    """

    def __init__(self, entry: Entry, start: int) -> None:
        self.position = 0
        self.crc: int | None = 0
        self._entry, self._next, self._end = entry, start, start + entry.packed_size
        self._decoder: Any = None
        self._faults: tuple[type[Exception], ...] = (zlib.error, OSError, EOFError)
        if entry.is_deflated:
            self._decoder = zlib.decompressobj(-zlib.MAX_WBITS)
        elif entry.method == zipfile.ZIP_BZIP2:
            import bz2

            self._decoder = bz2.BZ2Decompressor()
        elif entry.method == zipfile.ZIP_LZMA:
            import lzma

            self._decoder, self._faults = lzma.LZMADecompressor(lzma.FORMAT_ALONE), (lzma.LZMAError, EOFError)
            # Zip puts four bytes before LZMA's five of properties, and leaves out the length after them.
            self._decode(entry.file.read(start + 4, 5) + b"\xff" * 8, 0)
            self._next += 9

    @property
    def offset(self) -> int:
        """Return how far into the file it has read."""
        return self._next

    def copy(self) -> "Cursor":
        """Copy the cursor of a deflated entry, which takes about 40 kB."""
        twin = copy.copy(self)
        twin._decoder = self._decoder.copy()
        return twin

    def read(self, count: int) -> bytes:
        out = bytearray(min(count, self._entry.size - self.position))
        self.advance(self.position + len(out), memoryview(out))
        return bytes(out)

    def advance(self, stop: int, out: memoryview | None = None) -> None:
        """Move to `stop`, and put the bytes on the way into `out`."""
        if stop <= self.position:
            return
        began = self.position
        with self._reader(stop - began) as read:
            while self.position < stop:
                piece = self._piece(read, min(stop - self.position, _PIECE_BYTES))
                if out is not None:
                    out[self.position - began : self.position - began + len(piece)] = piece
                if self.crc is not None:
                    self.crc = zlib.crc32(piece, self.crc)
                self.position += len(piece)
        if stop == self._entry.size and self.crc not in (None, self._entry.crc):
            raise BadChecksum("its checksum does not match")

    @contextmanager
    def _reader(self, count: int) -> Iterator[Callable[[int, int], bytes]]:
        """Give a function of a size and an offset, for unpacking about `count` bytes."""
        file = self._entry.file
        if file.remote:
            from stoker.storage.remote.streams import InterleavedStream

            likely = count * self._entry.packed_size // self._entry.size * 17 // 16
            if likely < _PIECE_BYTES // 16:
                yield lambda size, offset: file.read(offset, size)
                return
            with InterleavedStream(Extent.between(file, self._next, min(self._next + likely, self._end))) as stream:
                yield stream.read_at
            return
        descriptor = open_descriptor(file.path)
        try:
            yield partial(os.pread, descriptor)
            file.confirm(descriptor)
        finally:
            os.close(descriptor)

    def _piece(self, read: Callable[[int, int], bytes], most: int) -> bytes:
        # A deflate decoder keeps the input that it leaves over, and so do its copies. Asking for little near
        # the end of a stretch keeps that small.
        wanted = most if self._decoder is None else most * self._entry.packed_size // (2 * self._entry.size) + 512
        hungry = getattr(self._decoder, "needs_input", True)
        packed = read(max(min(wanted, self._end - self._next, _PIECE_BYTES), 0) * hungry, self._next)
        piece = packed if self._decoder is None else self._decode(packed, most)
        self._next += len(packed) - len(getattr(self._decoder, "unconsumed_tail", b""))
        if not piece and ((hungry and not packed) or getattr(self._decoder, "eof", False)):
            raise Damage("it ends too soon")
        return piece

    def _decode(self, packed: bytes, most: int) -> bytes:
        try:
            piece: bytes = self._decoder.decompress(packed, most)
        except self._faults as error:
            raise Damage(str(error)) from error
        return piece
