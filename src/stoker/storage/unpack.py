"""Files that are compressed as one stream, and so cannot be read from the middle until they are unpacked."""

import os
import shutil
import zlib
from collections.abc import Iterator
from importlib import import_module
from typing import BinaryIO

from stoker.arguments import need, size_text
from stoker.errors import DataError
from stoker.storage.files import File
from stoker.storage.home import derived

_MAGICS = {
    "gzip": (b"\x1f\x8b\x08",),
    "bz2": tuple(b"BZh%d%s" % (level, block) for level in range(1, 10) for block in (b"1AY&SY", b"\x17rE8P\x90")),
    "lzma": (b"\xfd7zXZ\0",),
    "zstd": (b"\x28\xb5\x2f\xfd",),
    "lz4": (b"\x04\x22\x4d\x18",),
}
_PIECE_BYTES = 1 << 20
_SPARE_BYTES = 256 << 20


def packing_of(head: bytes) -> str | None:
    """How a file that starts so is compressed. "zlib" has too short a mark to be told this way."""
    return next((name for name, magics in _MAGICS.items() if head.startswith(magics)), None)


def pieces(file: File, packing: str) -> Iterator[bytes]:
    """The unpacked bytes, a little at a time."""
    with file.stream() as stream:
        try:
            if packing == "zlib":
                yield from _inflate(stream)
            else:
                if packing in ("zstd", "lz4"):
                    reader = need("pyarrow", "arrow", "pyarrow").CompressedInputStream(stream, packing)
                else:
                    reader = import_module(packing).open(stream)
                yield from iter(lambda: reader.read(_PIECE_BYTES), b"")
        except Exception as error:
            if isinstance(error, ImportError | MemoryError) or getattr(error, "errno", None):
                raise
            raise DataError(f"{file.path} is damaged or cut short ({packing}: {error}); copy it again") from error


def _inflate(stream: BinaryIO) -> Iterator[bytes]:
    while given := stream.read(_PIECE_BYTES):
        inflater = zlib.decompressobj()
        while not inflater.eof:
            if not (piece := inflater.decompress(given, _PIECE_BYTES)) and not given:
                raise EOFError("it ends inside the stream")
            yield piece
            given = inflater.unconsumed_tail or (b"" if inflater.eof else stream.read(_PIECE_BYTES))
        stream.seek(-len(inflater.unused_data), os.SEEK_CUR)


def unpacked(file: File, packing: str) -> File:
    """A plain copy in the cache folder, which one process makes once."""
    return rewritten(file, packing, pieces(file, packing))


def rewritten(file: File, recipe: object, contents: Iterator[bytes]) -> File:
    """A file in the cache folder with these contents, which are read only if it is not there yet."""

    def fill(folder: str) -> None:
        with open(os.path.join(folder, "data"), "wb") as out:
            for piece in contents:
                if shutil.disk_usage(folder).free < _SPARE_BYTES:
                    raise DataError(
                        f"{file.path} unpacks to over {size_text(out.tell())}, and {os.path.dirname(folder)} is "
                        "nearly full; set STOKER_CACHE to a folder with more room"
                    )
                out.write(piece)

    return derived(file, "unpacked", (1, recipe), lambda folder: File.opened(os.path.join(folder, "data")), fill)
