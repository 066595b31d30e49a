"""Files that are compressed as one stream, and so cannot be read from the middle until they are unpacked."""

import os
import shutil
import zlib
from collections.abc import Iterator
from importlib import import_module
from typing import Any, BinaryIO

from stoker.arguments import need
from stoker.errors import DataError
from stoker.messages import size_text
from stoker.storage.derived import derived
from stoker.storage.files import File

_MAGICS = {
    "gzip": (b"\x1f\x8b\x08",),
    "bz2": tuple(b"BZh%d%s" % (level, block) for level in range(1, 10) for block in (b"1AY&SY", b"\x17rE8P\x90")),
    "lzma": (b"\xfd7zXZ\0",),
    # pzstd begins with a frame that holds only the size of the next.
    "zstd": (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18\x04\0\0\0"),
    "lz4": (b"\x04\x22\x4d\x18",),
}
_PIECE_BYTES = 1 << 20
# What is left of a read is copied after each stream, and a file may have a stream for every row.
_READ_BYTES = 128 << 10
_SPARE_BYTES = 256 << 20


def packing_of(head: bytes) -> str | None:
    """Return the compression of a file that starts with `head`. zlib's mark is too short to be recognized."""
    return next((name for name, magics in _MAGICS.items() if head.startswith(magics)), None)


def pieces(file: File, packing: str) -> Iterator[bytes]:
    """Yield the unpacked bytes, a little at a time. Streams that follow one another are read as one."""
    with file.stream() as stream:
        try:
            yield from (_through_arrow if packing in ("zstd", "lz4") else _members)(stream, packing)
        except _Damage as error:
            raise DataError(f"{file.path} is damaged or cut short ({packing}: {error}); copy it again") from error


class _Damage(Exception):
    """A failure of the decoder, as opposed to one of the disk or the network."""


def _through_arrow(stream: BinaryIO, packing: str) -> Iterator[bytes]:
    reader = need("pyarrow", "arrow", "pyarrow").CompressedInputStream(stream, packing)
    try:
        yield from iter(lambda: reader.read(_PIECE_BYTES), b"")
    except OSError as error:
        if type(error) is not OSError or error.errno:
            raise
        raise _Damage(error) from error


def _members(stream: BinaryIO, packing: str) -> Iterator[bytes]:
    """Decode each stream in turn.

    `bz2.open` and `lzma.open` take a damaged second stream for the end, and `gzip.open` is slower: see the benchmark
    `plumbing`.
    """
    given = stream.read(_READ_BYTES)
    while given:
        decoder = _decoder(packing)
        while not decoder.eof:
            try:
                piece = decoder.decompress(given, _PIECE_BYTES)
            except MemoryError:
                raise
            except Exception as error:
                raise _Damage(error) from error
            given = getattr(decoder, "unconsumed_tail", b"")
            if piece:
                yield piece
            elif not (decoder.eof or given or (given := stream.read(_READ_BYTES))):
                raise _Damage("it ends inside the stream")
        # Tapes and xz pad a stream with zeros.
        given = decoder.unused_data.lstrip(b"\0")
        while not given and (more := stream.read(_READ_BYTES)):
            given = more.lstrip(b"\0")


def _decoder(packing: str) -> Any:
    if packing in ("gzip", "zlib"):
        return zlib.decompressobj(zlib.MAX_WBITS + 16 * (packing == "gzip"))
    return import_module("bz2").BZ2Decompressor() if packing == "bz2" else import_module("lzma").LZMADecompressor()


def unpacked(file: File, packing: str) -> File:
    """Return an uncompressed copy in the cache folder, which one process makes once."""
    return rewritten(file, packing, pieces(file, packing))


def rewritten(file: File, recipe: object, contents: Iterator[bytes]) -> File:
    """Return a file in the cache folder with these contents, which are read only if it is not there yet."""
    tried: list[str] = []

    def fill(folder: str) -> None:
        if tried:  # some of the contents are gone
            raise DataError(
                f"{file.path} must be unpacked, and {tried[0]} has no room for it; "
                "set STOKER_CACHE to a folder with more room"
            )
        tried.append(os.path.dirname(folder))
        with open(os.path.join(folder, "data"), "wb") as out:
            for piece in contents:
                if shutil.disk_usage(folder).free < _SPARE_BYTES:
                    raise DataError(
                        f"{file.path} unpacks to over {size_text(out.tell())}, and {os.path.dirname(folder)} is "
                        "nearly full; set STOKER_CACHE to a folder with more room"
                    )
                out.write(piece)
        file.check()

    return derived(file, "unpacked", (1, recipe), lambda folder: File.made(os.path.join(folder, "data")), fill)
