"""Documents as batches of bounded pieces, and those as tokens.

A tokenizer gives one core to a text, and takes some hundred times its size in memory. So a long document is cut, at
places where the tokenizer is seen to start a token anyway. Each later part is encoded behind a little of the text
before it, whose tokens are then dropped, because many tokenizers treat the start of a text specially.
"""

import re
from array import array
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from stoker.columns.arrays import Array, Indices
from stoker.errors import DataError
from stoker.tools.tokenizing.inputs import Inputs, Passage
from stoker.tools.tokenizing.tokenizer import Tokenizer

# In characters. Saved positions depend on the first three.
PART, CONTEXT, _TRIES = 1 << 15, 128, 8
MOST_UNCUT = 1 << 23
# What a piece costs the tokenizer beyond its text, in characters.
_PIECE_COST = 32
# For no more than this, a list is quicker than an array.
_FEW_TOKENS = 64
_WORD_END = re.compile(r"(?<=\S)\s|(?<=\w)\W")


class Part(str):
    """Some of a long document. Its first `skip` tokens are those of the context."""

    skip: int
    first: bool
    last: bool


class Position(NamedTuple):
    """Just after some pieces of a unit of the input."""

    unit: int = 0
    pieces: int = 0
    checksum: int | None = None


class Encoded(NamedTuple):
    """A run of tokens, which may start and stop inside a document."""

    tokens: Array
    ends: Indices  # of documents, among these tokens


def batches(
    inputs: Inputs, tokenizer: Tokenizer, start: Position, size: int
) -> Iterator[tuple[list[str], Position, int]]:
    """Yield the pieces after `start`, about `size` characters at a time, with the position and the
    progress after each.
    """
    cutter, batch, room = _Cutter(tokenizer, inputs), list[str](), size
    position, done = Position(start.unit), 0
    for passage in inputs.passages(start.unit, start.checksum):
        count = position.pieces if passage.unit == position.unit else 0
        pieces, done = cutter.pieces(passage), passage.done
        at = max(start.pieces - count, 0) if passage.unit == start.unit else 0
        position = Position(passage.unit, count + len(pieces), passage.checksum)
        if at >= len(pieces):
            continue
        costs = np.cumsum([0, *map(len, pieces)]) + _PIECE_COST * np.arange(len(pieces) + 1)
        while (stop := int(costs.searchsorted(costs[at] + room))) <= len(pieces):
            yield batch + pieces[at:stop], position._replace(pieces=count + stop), done
            batch, room, at = [], size, stop
        batch += pieces[at:]
        room -= int(costs[-1] - costs[at])
    if batch:
        yield batch, position, done


def encode(tokenizer: Tokenizer, pieces: list[str]) -> Encoded:
    encodings, tokens, ends = tokenizer.encode(pieces), array("q"), []
    # From tokenizers 1.0 on, ids can be had as an array. A list of them takes as long to make as they did to find.
    exports = hasattr(encodings[0], "ids_dlpack")
    for piece, encoding in zip(pieces, encodings, strict=True):
        skip, first, last = (piece.skip, piece.first, piece.last) if type(piece) is Part else (0, True, True)
        if first:
            tokens.fromlist(tokenizer.head)
        if exports and len(encoding) > _FEW_TOKENS:
            tokens.frombytes(np.from_dlpack(encoding.ids_dlpack)[skip:].data.cast("B"))
        else:
            tokens.fromlist(encoding.ids[skip:] if skip else encoding.ids)
        if last:
            tokens.fromlist(tokenizer.tail)
            ends.append(len(tokens))
    return Encoded(np.frombuffer(tokens, np.int64), np.array(ends, np.int64))


class _Cutter:
    """Holds the part of a document that has been read and not yet cut off."""

    def __init__(self, tokenizer: Tokenizer, inputs: Inputs) -> None:
        self._tokenizer, self._inputs = tokenizer, inputs
        self._held, self._skip, self._first = "", 0, True

    def pieces(self, passage: Passage) -> list[str]:
        pieces, last = list[str](), len(passage.texts) - 1
        for at, text in enumerate(passage.texts):
            if 0 < at < last and len(text) <= 2 * PART:
                pieces.append(text)
            else:
                pieces += self._cut(self._held + text, at < last or not passage.open, passage.unit)
        return pieces

    def _cut(self, text: str, closed: bool, unit: int) -> Iterator[str]:
        start = 0
        while len(text) - start > 2 * PART and (found := self._find_cut(text, start)):
            cut, skip = found
            yield self._part(text[start:cut], False)
            start, self._skip, self._first = cut - CONTEXT, skip, False
        if len(text) - start > MOST_UNCUT:
            raise DataError(
                f"{self._inputs.locate(unit)} has over {MOST_UNCUT:,} characters with no end of a word at which to "
                "divide the work; break them into lines, and pass --document line"
            )
        self._held = "" if closed else text[start:]
        if closed:
            yield text if self._first else self._part(text[start:], True)
            self._skip, self._first = 0, True

    def _part(self, text: str, last: bool) -> Part:
        part = Part(text)
        part.skip, part.first, part.last = self._skip, self._first, last
        return part

    def _find_cut(self, text: str, start: int) -> tuple[int, int] | None:
        """Return a place, and the tokens of the context before it, which what follows does not change."""
        encode = self._tokenizer.inner.encode
        for low in range(start + PART, min(len(text) - CONTEXT, start + MOST_UNCUT), PART):
            for match in islice(_WORD_END.finditer(text, low, min(low + PART, len(text) - CONTEXT)), _TRIES):
                cut = match.start()
                before = encode(text[cut - CONTEXT : cut], add_special_tokens=False).ids
                across = encode(text[cut - CONTEXT : cut + CONTEXT], add_special_tokens=False).ids
                if across[: len(before)] == before:
                    return cut, len(before)
        return None
