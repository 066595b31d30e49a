"""Parts: what a few batches have become, in a file of its own or as some rows of an entry.

A part's origins count from its own first row, so it can be used wherever those rows come in a dataset.
"""

import json
import math
import os
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from stoker.columns.arrays import Array
from stoker.columns.schema import OBJECTS, is_ragged
from stoker.errors import DataError
from stoker.sources.cache.pieces import Form, Piece, Stretch

SUFFIX, TABLE = ".part", "parts.jsonl"
# A file ends with the length of its footer.
_END_BYTES = 8


class Damaged(DataError):
    """A part cannot be read, and must be made again."""


class Part(NamedTuple):
    rows: int
    # The forms that each column has, and the origin of the first row of each. Both are empty if there are no rows.
    forms: dict[str, dict[Form, int]]
    stretches: Callable[[], Iterator[Stretch]]


def _bytes_of(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class PartWriter:
    """The file gets its name at `finish`. Each array has a checksum, so a part need not be flushed to the disk."""

    def __init__(self, path: str) -> None:
        self._path, self._batches = path, list[dict[str, Any]]()
        self._stream = open(f"{path}.unfinished", "wb")  # noqa: SIM115

    def append(self, stretch: Stretch, origin: int) -> None:
        checksum = 0
        for array in (*(one for piece in stretch.columns.values() for one in piece), *stretch.origins.values()):
            if array is not None:
                self._stream.write(content := _bytes_of(array))
                checksum = zlib.crc32(content, checksum)
        columns = {name: [piece.form.to_json(), len(piece.values)] for name, piece in stretch.columns.items()}
        about = {"rows": stretch.rows, "origin": origin, "columns": columns, "origins": list(stretch.origins)}
        self._batches.append(about | {"crc32": checksum})

    def finish(self) -> None:
        with self._stream:
            self._stream.write((footer := json.dumps(self._batches).encode()) + len(footer).to_bytes(_END_BYTES))
        os.replace(self._stream.name, self._path)

    def close(self) -> None:
        """Remove the file, unless it is finished."""
        if not self._stream.closed:
            os.remove(self._stream.name)
            self._stream.close()


def read_part(path: str) -> Part:
    forms: dict[str, dict[Form, int]] = {}
    try:
        with open(path, "rb") as stream:
            end = stream.seek(-_END_BYTES, os.SEEK_END)
            stream.seek(end - (length := int.from_bytes(stream.read())))
            batches = json.loads(stream.read(length))
        for batch in batches:
            for name, (form, _) in batch["columns"].items():
                forms.setdefault(name, {}).setdefault(Form.from_json(form), batch["origin"])
        rows = sum(batch["rows"] for batch in batches)
    except (OSError, ValueError, KeyError, TypeError, SyntaxError) as error:
        raise Damaged(f"{path} cannot be read ({error})") from error

    def stretches() -> Iterator[Stretch]:
        try:
            with open(path, "rb") as stream:
                for batch in batches:
                    yield _read_stretch(stream, batch)
        except FileNotFoundError as error:
            raise Damaged(f"{path} has gone") from error

    return Part(rows, forms, stretches)


def _read_stretch(stream: BinaryIO, batch: dict[str, Any]) -> Stretch:
    rows, checksum, columns = batch["rows"], 0, {}

    def read(dtype: Any, *shape: Any) -> Array:
        nonlocal checksum
        content = stream.read(size := math.prod(shape) * np.dtype(dtype).itemsize)
        checksum = zlib.crc32(content, checksum)
        return np.ndarray(shape, dtype, content.ljust(size))

    for name, (form, count) in batch["columns"].items():
        dtype, shape = field = Form.from_json(form).field
        if field == OBJECTS:
            columns[name] = Piece(read(np.uint8, count), read(np.int64, rows + 1), read(np.uint8, rows))
        elif is_ragged(field):
            columns[name] = Piece(read(dtype, count, *shape[1:]), read(np.int64, rows + 1))
        else:
            columns[name] = Piece(read(dtype, count, *shape))
    origins = {name: read(np.int64, rows) for name in batch["origins"]}
    if checksum != batch["crc32"]:
        raise Damaged(f"{stream.name} does not match its checksum")
    return Stretch(columns, origins)


class Joined(NamedTuple):
    """A line of an entry's table: where a part lies among its rows."""

    key: str
    start: int
    rows: int
    # The row of the base that the part's origins count from.
    origin: int
    # The path and the version of a file that it was made from, if that is known.
    file: list[str] | None
    forms: dict[str, list[list[Any]]]

    @staticmethod
    def forms_of(part: Part) -> dict[str, list[list[Any]]]:
        return {name: [[form.to_json(), row] for form, row in forms.items()] for name, forms in part.forms.items()}

    def part(self, whole: Stretch) -> Part:
        forms = {name: {Form.from_json(form): row for form, row in found} for name, found in self.forms.items()}
        stop = self.start + self.rows
        return Part(
            self.rows, forms, lambda: iter([whole.cut(self.start, stop).shifted(-self.origin)] if self.rows else [])
        )


def read_table(folder: str) -> dict[str, Joined]:
    """Return an entry's parts by their keys. The last line of one that is being written may not be whole."""
    try:
        with open(os.path.join(folder, TABLE)) as stream:
            lines = [Joined(**json.loads(line)) for line in stream if line.endswith("\n")]
    except (ValueError, TypeError) as error:
        raise Damaged(f"{TABLE} in {folder} is damaged") from error
    return {line.key: line for line in lines}
