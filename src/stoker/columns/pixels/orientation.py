"""How a camera was held: EXIF's eight ways from the stored pixels to the upright picture."""

import re
import struct
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from stoker.columns.arrays import Array

EXIF_TAG = 0x0112
_APP1 = 0xE1
_EXIF, _XMP = b"Exif\0\0", b"http://ns.adobe.com/xap/1.0/\0"
_XMP_TAG = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')


class Turn(NamedTuple):
    """Reverses the stored rows, or the stored columns, and then swaps the two axes."""

    rows: bool = False
    columns: bool = False
    swap: bool = False

    def flipped(self) -> "Turn":
        """Return the same turn, with the result's left and right exchanged too."""
        return Turn(self.rows != self.swap, self.columns == self.swap, self.swap)

    def undone(self) -> "Turn":
        """Return the turn that leads back to the stored pixels."""
        return Turn(self.columns, self.rows, True) if self.swap else self

    def of(self, plane: Array) -> Array:
        """Return a turned view of an array that has one number for each pixel."""
        plane = plane[:: -1 if self.rows else 1, :: -1 if self.columns else 1]
        return plane.T if self.swap else plane


_TURNS: dict[object, Turn] = {
    2: Turn(columns=True),
    3: Turn(rows=True, columns=True),
    4: Turn(rows=True),
    5: Turn(swap=True),
    6: Turn(rows=True, swap=True),
    7: Turn(rows=True, columns=True, swap=True),
    8: Turn(columns=True, swap=True),
}
UPRIGHT = Turn()


def turn_for(orientation: object) -> Turn:
    return _TURNS.get(orientation, UPRIGHT)


def jpeg_turn(segments: Iterable[tuple[int, bytes]]) -> Turn:
    """Return a JPEG's orientation, from EXIF or else from XMP. Metadata that cannot be read says nothing."""
    fallback = None
    for contents in (contents for marker, contents in segments if marker == _APP1):
        if contents.startswith(_EXIF) and (found := _exif_orientation(contents[len(_EXIF) :])) is not None:
            return turn_for(found)
        if contents.startswith(_XMP) and (match := _XMP_TAG.search(contents)):
            fallback = int(match[1])
    return turn_for(fallback)


def _exif_orientation(tiff: bytes) -> int | None:
    order = "<" if tiff.startswith(b"II") else ">"
    with suppress(struct.error):
        (directory,) = struct.unpack_from(f"{order}I", tiff, 4)
        (count,) = struct.unpack_from(f"{order}H", tiff, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(f"{order}HH", tiff, entry)
            if tag == EXIF_TAG:  # a short by the standard, and a long from some writers
                return int(struct.unpack_from(order + ("I" if kind in (4, 9) else "H"), tiff, entry + 8)[0])
    return None
