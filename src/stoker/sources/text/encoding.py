"""A text file as UTF-8, however it was saved."""

import codecs
import logging
import re
from collections.abc import Generator, Iterator
from itertools import chain

from stoker.errors import DataError
from stoker.storage import unpack
from stoker.storage.files import File

log = logging.getLogger("stoker")

_PIECE_BYTES = 1 << 20
_SAMPLE_BYTES = 1 << 16
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {name: "\ufeff".encode(name) for name in ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")}
_ADVICE = 'name its encoding, as in encoding="cp1252" or encoding="shift_jis", or save it as UTF-8'


def codec_name(encoding: object) -> str | None:
    """The usual name of an encoding that the user gave."""
    if encoding is None:
        return None
    if not isinstance(encoding, str):
        raise TypeError(f'encoding must be a name such as "utf-8" or "cp1252", not {encoding!r}')
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name.removesuffix("-sig")
    except LookupError:
        raise ValueError(f'there is no text encoding {encoding!r}; use a name such as "utf-8" or "cp1252"') from None


def declared(head: bytes) -> str | None:
    """The encoding that a file's first bytes show: by a byte-order mark, or by the zeros of UTF-16 or UTF-32."""
    if marked := next((name for name, mark in _MARKS.items() if head.startswith(mark)), None):
        return marked
    head = head[:_SAMPLE_BYTES]
    if len(head) >= 4 and b"\0" in head:
        for name, zeros, letters in (("utf-32-le", head[2::4], head[::4]), ("utf-32-be", head[1::4], head[3::4])):
            if zeros.count(0) > 0.9 * len(zeros) and letters.count(0) < 0.1 * len(letters):
                return name
        for name, zeros, letters in (("utf-16-le", head[1::2], head[::2]), ("utf-16-be", head[::2], head[1::2])):
            if zeros.count(0) > max(0.2 * len(zeros), 1) and letters.count(0) < 0.1 * zeros.count(0):
                return name
    return None


def is_binary(head: bytes) -> bool:
    """Text may have a stray zero, and codes from 1 up may be its delimiters."""
    return b"\0" in head[:1024] and len(re.findall(rb"[\0-\x08]", head[:1024])) > 8


def is_utf8(data: bytes) -> bool:
    try:
        return data.isascii() or bool(data.decode())
    except UnicodeDecodeError:
        return False


def stored_pieces(file: File) -> Iterator[bytes]:
    """A file's bytes, unpacked if it is compressed."""
    if packing := unpack.packing_of(file.read(0, 16)):
        yield from unpack.pieces(file, packing)
    else:
        with file.stream() as stream:
            yield from iter(lambda: stream.read(_PIECE_BYTES), b"")


def utf8_pieces(file: File, encoding: str | None = None) -> Generator[bytes, None, None]:
    """The text of a plain or compressed file as valid UTF-8, in one pass and in pieces of whole characters.

    A byte-order mark is dropped and line ends are kept. Without `encoding`, the file may be in UTF-8, UTF-16, UTF-32
    or Windows-1252, and any other is a `DataError`.
    """
    encoding, pieces = codec_name(encoding), stored_pieces(file)
    first = _topped_up(b"", pieces)
    shown = declared(first)
    if encoding is None or (shown and shown.startswith(encoding)):
        encoding = shown
        if encoding is None and is_binary(first):
            raise DataError(f"{file.path} is not text, as it is full of control codes; check the format, or {_ADVICE}")
    if encoding in _MARKS:
        first = first.removeprefix(_MARKS[encoding])
    pieces, lines = chain([first], pieces), 0
    if encoding is None:
        # ASCII is the same in both, so the choice can wait for the first byte that is not.
        for piece in pieces:
            if not piece.isascii():
                piece = _topped_up(piece, pieces, len(piece) + _SAMPLE_BYTES)
                encoding, pieces = _eight_bit(file, piece), chain([piece], pieces)
                break
            lines += piece.count(b"\n")
            yield piece
    yield from _decoded(file, pieces, encoding or "utf-8", lines)


def _topped_up(start: bytes, pieces: Iterator[bytes], size: int = _SAMPLE_BYTES) -> bytes:
    while len(start) < size and (piece := next(pieces, None)) is not None:
        start += piece
    return start


def _eight_bit(file: File, piece: bytes) -> str:
    """Windows-1252 only for what looks like it, as nearly any bytes are valid in it. UTF-8 then fails in its place."""
    text = piece.decode(errors="surrogateescape")
    stray = len(re.findall("[\udc80-\udcff]", text))
    if not stray or len(re.findall("[^\0-\x7f\udc80-\udcff]", text)) * 20 > stray:
        return "utf-8"
    # Western words have an accent here and there. Those of other scripts are long runs of such bytes.
    if sum(map(len, re.findall(rb"[\x80-\xff]{4,}", piece))) * 4 > stray or re.search(b"[\x81\x8d\x8f\x90\x9d]", piece):
        return "utf-8"
    log.warning("%s is not UTF-8, and is read as Windows-1252; pass encoding= if it is another", file.path)
    return "cp1252"


def _decoded(file: File, pieces: Iterator[bytes], encoding: str, lines: int) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)()
    for piece in chain(filter(None, pieces), [b""]):
        try:
            text = decoder.decode(piece, final=not piece).encode()
        except UnicodeError as error:
            place = ""
            if isinstance(error, UnicodeDecodeError):
                line = lines + error.object[: error.start].decode(encoding, "replace").count("\n") + 1
                place = f": line {line:,} has the byte 0x{error.object[error.start]:02x}"
            raise DataError(f"{file.path} is not {encoding.upper()}{place}; {_ADVICE}") from None
        lines += text.count(b"\n")
        yield text
