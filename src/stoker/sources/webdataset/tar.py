"""The members of a tar file, from its headers: ustar, GNU and PAX.

`tarfile` is many times slower, and takes a damaged header for the end of the archive.
"""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from stoker.errors import DataError

_BLOCK = 512
_MOST_HEADER_BYTES = 1 << 20
_FILES, _LINKS, _NO_DATA = b"0\x007", b"12", b"123456"
_LONG_NAME, _LONG_LINK, _PAX, _PAX_GLOBAL, _IN_PARTS = b"L", b"K", b"xX", b"g", b"SM"


class Member(NamedTuple):
    name: bytes
    offset: int
    size: int
    is_link: bool


def members(stream: BinaryIO, size: int, label: str) -> Iterator[Member]:
    """Yield files and links in order, also through archives that were joined end to end. `label` is for messages."""
    at, ended = 0, False
    extended: dict[bytes, bytes] = {}
    while at + _BLOCK <= size:
        stream.seek(at)
        header = stream.read(_BLOCK)
        if ended := header.count(0) == _BLOCK:
            at = _after_zeros(stream, at + _BLOCK)
            continue
        try:
            _verify(header)
            kind, length = header[156:157], _number(header[124:136])
            describes_next = kind in _LONG_NAME + _LONG_LINK + _PAX + _PAX_GLOBAL
            if not describes_next:
                length = 0 if kind in _NO_DATA else int(extended.get(b"size", length))
            if length < 0 or (describes_next and length > _MOST_HEADER_BYTES):
                raise ValueError("its size cannot be right")
            if at + _BLOCK + length > size:
                break
            if kind == _LONG_NAME:
                extended[b"path"] = stream.read(length).partition(b"\0")[0]
            elif kind in _PAX:
                extended |= _pax_records(stream.read(length))
        except ValueError as error:
            if not at:
                raise DataError(f"{label} is not a tar file ({error}); check the path and the format") from None
            raise DataError(f"{label} has a damaged header at byte {at:,} ({error}); copy it again") from None
        if not describes_next:
            if kind in _IN_PARTS or any(key.startswith(b"GNU.sparse.") for key in extended):
                raise DataError(f"{label} has a sparse or split member at byte {at:,}; write it without --sparse or -M")
            if kind in _FILES + _LINKS:
                yield Member(extended.get(b"path") or _name(header), at + _BLOCK, length, kind in _LINKS)
            extended = {}
        at += _BLOCK + length + -length % _BLOCK
    if not ended:
        raise DataError(
            f"{label} is cut short: it ends at byte {size:,} with no end mark; copy it again, or close its writer"
        )


def _after_zeros(stream: BinaryIO, at: int) -> int:
    """Return the next block that is not all zeros, or the end."""
    while piece := stream.read(128 * _BLOCK):
        if rest := piece.lstrip(b"\0"):
            return at + (len(piece) - len(rest)) // _BLOCK * _BLOCK
        at += len(piece)
    return at


def _verify(header: bytes) -> None:
    stated, total = _number(header[148:156]), sum(header) - sum(header[148:156]) + 8 * ord(" ")
    # Some old writers add the bytes as signed.
    if stated != total and stated != total - 256 * sum(byte > 127 for byte in header):
        raise ValueError("its checksum is wrong")


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's, for 8 GiB and more
        return int.from_bytes(field[1:])
    try:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        raise ValueError("a number in it is not octal") from None


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    has_prefix = header[345] and header[257:263] == b"ustar\0"
    return header[345:500].partition(b"\0")[0] + b"/" + name if has_prefix else name


def _pax_records(text: bytes) -> dict[bytes, bytes]:
    """Each is "LENGTH key=value\\n", and its length counts all of that."""
    records, at = {}, 0
    while at < len(text) and text[at]:
        space = text.index(b" ", at)
        end = at + int(text[at:space])
        key, equals, value = text[space + 1 : end].partition(b"=")
        if end <= space or end > len(text) or not equals or not value.endswith(b"\n"):
            raise ValueError("a PAX record is malformed")
        records[key], at = value[:-1], end
    return records
