"""Where the documents come from: text files, or a column of a dataset."""

import io
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from typing import NamedTuple, Protocol
from zlib import crc32

import numpy as np

from stoker.arguments import one_of
from stoker.columns.schema import Column
from stoker.dataset.dataset import Dataset, view_of
from stoker.errors import DataError
from stoker.sources.text.encoding import codec_name, decoded, stored_pieces
from stoker.storage import files
from stoker.storage.files import File
from stoker.storage.unpack import packing_of
from stoker.views.layout import leaves

log = logging.getLogger("stoker")

# A run of blank lines ends a paragraph, and is no document.
_BREAKS = {"file": None, "line": re.compile(r"\n(?:[^\S\n]*\n)*"), "paragraph": re.compile(r"\n(?:[^\S\n]*\n)+")}
# Saved positions count in these.
_UNIT_ROWS = 256
# Only the progress bar depends on it.
_USUAL_PACKING = 3


class Passage(NamedTuple):
    """Consecutive documents of one unit, which is a file or some rows. A unit can be read again from its start."""

    unit: int
    texts: list[str]
    open: bool  # whether the last text goes on in the first of the next passage
    done: int  # of `Inputs.total`
    checksum: int | None = None  # of the text up to the end of the unit, where nothing else tells of a change


class Inputs(Protocol):
    options: dict[str, str | None]
    total: int

    def version(self) -> str:
        """Return a text that changes with the input, as far as can be told without reading it."""

    def passages(self, unit: int, checksum: int | None) -> Iterator[Passage]:
        """Yield passages from the start of a unit, whose checksum is given if it has been read before."""

    def locate(self, unit: int) -> str: ...


class TextFiles:
    def __init__(self, paths: Sequence[str], document: str, encoding: str | None) -> None:
        one_of("--document", document, _BREAKS)
        self.options = {"document": document, "encoding": codec_name(encoding)}
        self._files, self._break = list(map(File.at, paths)), _BREAKS[document]
        self.total = sum(file.size for file in self._files)

    def version(self) -> str:
        return files.version(file.path for file in self._files)

    def locate(self, unit: int) -> str:
        return self._files[unit].path

    def passages(self, unit: int, checksum: int | None) -> Iterator[Passage]:
        before = sum(file.size for file in self._files[:unit])
        for number, file in enumerate(self._files[unit:], unit):
            scale, read = _USUAL_PACKING if packing_of(file.read(0, 16)) else 1, 0
            pieces = decoded(file.path, stored_pieces(file), self.options["encoding"])
            parts = ([piece] for piece in pieces) if self._break is None else _split(pieces, self._break)
            # Each waits for the next, as only the last of the file is closed.
            held = next(parts, [""] if self._break is None else [])
            for texts in parts:
                read += sum(map(len, held))
                yield Passage(number, held, True, before + min(read // scale, file.size))
                held = texts
            before += file.size
            yield Passage(number, held, False, before)


def _split(pieces: Iterable[str], pattern: re.Pattern[str]) -> Iterator[list[str]]:
    """Yield `pattern.split` of the text less its blank ends, in lists that each continue the one before."""
    newlines, blank, started = io.IncrementalNewlineDecoder(None, translate=True), "", False
    for piece in pieces:
        piece = newlines.decode(piece)
        # White space waits for what follows it, so that no break lies across two pieces.
        if not (solid := piece.rstrip()):
            blank += piece
            continue
        yield pattern.split(blank + solid) if started else pattern.split(f"\n\n{blank}{solid}")[1:]
        blank, started = piece[len(solid) :], True
    if started:
        yield [blank.partition("\n")[0]]


class TextColumn:
    """Each row is a document. `choices` are whatever else decides which rows the dataset has."""

    def __init__(self, dataset: Dataset, column: str, choices: object, keep_nulls: bool = False) -> None:
        self._dataset, self._column, self._choices = dataset.select(column), column, choices
        self.options: dict[str, str | None] = {"column": column}
        self.total, self._keep_nulls, self._warned = len(dataset), keep_nulls, False
        field = self._dataset.schema[column]
        if self.total and (field.dtype.kind not in "OUS" or field.shape):
            in_csv = any(getattr(leaf.source, "format", None) == "csv" for leaf in leaves(view_of(self._dataset)))
            as_written = f", or take it as it is written with -o \"dtypes={{{column!r}: 'str'}}\"" * in_csv
            raise DataError(f"column {column!r} is {field}, not text; choose another with --column{as_written}")

    def _versions(self) -> list[str | None]:
        return [leaf.version() for leaf in leaves(view_of(self._dataset))]

    def version(self) -> str:
        return blake2b(ascii((self.total, self._choices, self._versions())).encode(), digest_size=16).hexdigest()

    def locate(self, unit: int) -> str:
        return f"{view_of(self._dataset).locate(unit * _UNIT_ROWS)} or one of the next {_UNIT_ROWS - 1}"

    def passages(self, unit: int, checksum: int | None) -> Iterator[Passage]:
        # A database server has no version, so the rows that were done are read again and compared.
        summed, running = None in self._versions(), 0
        first = 0 if summed else unit
        rest = self._dataset.take(slice(first * _UNIT_ROWS, None)) if first else self._dataset
        for number, batch in enumerate(rest.batches(_UNIT_ROWS), first):
            texts = self._texts(batch[self._column], number * _UNIT_ROWS)
            if summed:
                running = crc32("\0".join([*texts, ""]).encode(errors="replace"), running)
            if number == unit and checksum not in (None, running):
                raise DataError("the rows have changed since they were tokenized; give --output a new folder")
            if number >= unit:
                yield Passage(number, texts, False, number * _UNIT_ROWS + len(texts), running if summed else None)

    def _texts(self, column: Column, first: int) -> list[str]:
        cells = column if isinstance(column, list) else np.asarray(column).tolist()
        return [
            cell if type(cell) is str and cell.isascii() else self._as_text(cell, row)
            for row, cell in enumerate(cells, first)
        ]

    def _as_text(self, cell: object, row: int) -> str:
        if cell is None:
            if not self._keep_nulls:
                raise DataError(
                    f"{self._name(row)} is null; check --column, or pass --keep-nulls to go on with an empty "
                    "document for each null"
                )
            return ""
        if not isinstance(cell, bytes | str):
            raise DataError(f"{self._name(row)} is of type {type(cell).__name__}, not text; choose another --column")
        try:
            if isinstance(cell, bytes):
                return cell.decode()
            cell.encode()
            return str(cell)
        except UnicodeEncodeError:
            # JSON can spell half of a surrogate pair, and does where text was cut inside an emoji.
            if not self._warned:
                log.warning("%s has half of a surrogate pair; each such half becomes U+FFFD", self._name(row))
            self._warned = True
            return str(cell).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        except UnicodeDecodeError as error:
            raise DataError(f"{self._name(row)} is not UTF-8 at byte {error.start}; store it as UTF-8") from None

    def _name(self, row: int) -> str:
        return f"column {self._column!r} in {view_of(self._dataset).locate(row)}"
