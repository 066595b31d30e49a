"""What must be seen in a JPEG or a PNG before a decoder is given it."""

import re
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

JPEG, PNG = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
# A marker that starts a segment. Like libjpeg, a search passes over stray bytes and markers that stand alone.
_MARKER = re.compile(rb"\xff([^\x00\x01\xd0-\xd8\xff])(..)", re.DOTALL)
_START_OF_SCAN = 0xDA
_LOSSY_FRAMES, _LOSSLESS_FRAMES = (0xC0, 0xC1, 0xC2, 0xC9, 0xCA), (0xC3, 0xCB)

_PNG_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")
# Pillow looks for the orientation under these.
_PNG_KEYWORDS = (b"XML:com.adobe.xmp", b"Raw profile type exif", b"exif")
_MOST_TEXT_BYTES = 1 << 20


def jpeg_segments(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the marker and the contents of each segment that comes before the pixels."""
    at = 2
    while (found := _MARKER.search(data, at)) and (marker := found[1][0]) != _START_OF_SCAN:
        at = found.end() + max(int.from_bytes(found[2]) - 2, 0)
        yield marker, data[found.end() : at]


class Frame(NamedTuple):
    """How a JPEG's pixels are coded."""

    bits: int = 8
    # Only lossy JPEGs can be decoded at a smaller size. Asked to do so with another, libjpeg overruns its buffer.
    can_shrink: bool = False


def jpeg_frame(segments: Iterable[tuple[int, bytes]]) -> Frame:
    for marker, contents in segments:
        if contents and marker in _LOSSY_FRAMES + _LOSSLESS_FRAMES:
            return Frame(contents[0], marker in _LOSSY_FRAMES)
    return Frame()


def png_without_metadata(data: bytes) -> bytes:
    """Leave out a PNG's colour profile and its texts, for whose size Pillow would refuse the whole image.

    A text that may hold the orientation stays, unless it is itself too large.
    """
    whole, kept, wanted = memoryview(data), list[memoryview](), set(_PNG_KEYWORDS)
    start, at = 0, len(PNG)
    while (end := at + 12 + int.from_bytes(data[at : at + 4])) <= len(data):
        if (kind := data[at + 4 : at + 8]) in _PNG_METADATA:
            keyword, _, text = data[at + 8 : end - 4].partition(b"\0")
            if keyword not in wanted or not _is_small(kind, text):
                kept.append(whole[start:at])
                start = end
            wanted.discard(keyword)
        elif kind == b"IEND":
            break
        at = end
    return b"".join([*kept, whole[start:]]) if kept else data


def _is_small(kind: bytes, text: bytes) -> bool:
    if kind == b"tEXt" or (kind == b"iTXt" and text.startswith(b"\0")):
        return len(text) <= 16 * _MOST_TEXT_BYTES
    # A compressed iTXt has two flags, a language and a translated keyword before its text.
    packed = text[2:].split(b"\0", 2)[-1] if kind == b"iTXt" else text[1:]
    try:
        return len(zlib.decompressobj().decompress(packed, _MOST_TEXT_BYTES)) < _MOST_TEXT_BYTES
    except zlib.error:
        return False
