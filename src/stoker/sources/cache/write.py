"""Writing an entry's files, in bounded memory."""

import json
import os
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from stoker.columns.arrays import Array
from stoker.columns.kinds import stored_field
from stoker.columns.schema import OBJECTS, Field, Schema, is_ragged
from stoker.sources.cache.cells import MANIFEST, VERSION
from stoker.sources.cache.parts import TABLE, Joined
from stoker.sources.cache.pieces import Piece, Stretch
from stoker.storage.atomic import flush

# So that the header need not move when the shape is known.
_HEADER_ROOM = 256


class _Growing:
    """An NPY file whose first axis grows."""

    def __init__(self, path: str, dtype: Any, item: tuple[Any, ...] = ()) -> None:
        self.path, self.dtype, self.item, self.count = path, np.dtype(dtype), item, 0
        self._descr = np.lib.format.dtype_to_descr(self.dtype)
        self._start = -(-(len(ascii(self._descr)) + len(str(item)) + _HEADER_ROOM) // 64) * 64
        with open(path, "wb") as stream:
            stream.write(bytes(self._start))

    def append(self, values: Array) -> None:
        with open(self.path, "ab") as stream:
            stream.write(np.ascontiguousarray(values, self.dtype).reshape(-1).view(np.uint8).data)
        self.count += len(values)

    def save(self) -> None:
        header = ascii({"descr": self._descr, "fortran_order": False, "shape": (self.count, *self.item)})
        with open(self.path, "r+b") as stream:
            stream.write(b"\x93NUMPY\x02\x00" + (self._start - 12).to_bytes(4, "little"))
            stream.write(header.ljust(self._start - 13).encode() + b"\n")
        flush(self.path)


class _ColumnWriter:
    def __init__(self, stem: str, field: Field) -> None:
        field = stored_field(field)
        self.kind = "objects" if field == OBJECTS else "ragged" if is_ragged(field) else "array"
        dtype, item = (np.uint8, ()) if field == OBJECTS else (field.dtype, field.shape[is_ragged(field) :])
        self.files = [_Growing(f"{stem}.npy", dtype, item)]
        if self.kind != "array":
            self.files.append(_Growing(f"{stem}.offsets.npy", np.int64))
            self.files[1].append(np.zeros(1))
        if self.kind == "objects":
            self.files.append(_Growing(f"{stem}.tags.npy", np.uint8))

    def append(self, piece: Piece) -> None:
        if piece.offsets is not None:
            self.files[1].append(piece.offsets[1:] + self.files[0].count)
        if piece.tags is not None:
            self.files[2].append(piece.tags)
        self.files[0].append(piece.values)


class EntryWriter:
    """After each `save`, the folder is a whole entry of the rows so far, whatever becomes of this process.

    `widened` are the columns in which some rows had another dtype.
    """

    def __init__(self, folder: str, schema: Schema, origins: Collection[str], widened: Collection[str]) -> None:
        self._folder, self.rows, self.unsaved_bytes = folder, 0, 0
        self._columns = {
            name: _ColumnWriter(os.path.join(folder, str(number)), field)
            for number, (name, field) in enumerate(schema.items())
        }
        self._origins = {name: _Growing(os.path.join(folder, f"origins.{name}.npy"), np.int64) for name in origins}
        columns = [{"name": name, "kind": writer.kind} for name, writer in self._columns.items()]
        manifest = {"version": VERSION, "columns": columns, "origins": list(origins), "widened": list(widened)}
        with open(os.path.join(folder, MANIFEST), "w") as stream:
            json.dump(manifest, stream, indent=1)

    def append(self, stretch: Stretch) -> None:
        """Add rows whose pieces have the schema's fields."""
        for name, writer in self._columns.items():
            writer.append(stretch.columns[name])
            self.unsaved_bytes += stretch.columns[name].values.nbytes
        for name, file in self._origins.items():
            file.append(stretch.origins[name])
        self.rows += stretch.rows

    def save(self, parts: Iterable[Joined]) -> None:
        """Put the rows on the disk, and only then add their parts to the table."""
        for file in (*(file for writer in self._columns.values() for file in writer.files), *self._origins.values()):
            file.save()
        with open(table := os.path.join(self._folder, TABLE), "a") as stream:
            stream.writelines(json.dumps(part._asdict()) + "\n" for part in parts)
        flush(table)
        self.unsaved_bytes = 0
