"""Writing batches into a cache's folder, in bounded memory."""

import json
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from stoker.columns import ragged
from stoker.columns.arrays import Array
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Batch, Column, field_of
from stoker.errors import DataError
from stoker.messages import listing
from stoker.sources.cache.cells import MANIFEST, VERSION, to_cell

# So that the header need not move when the shape is known.
_HEADER_ROOM = 256


class _Growing:
    """An NPY file whose first axis grows."""

    def __init__(self, path: str, dtype: np.dtype[Any], item: tuple[int, ...]) -> None:
        self.path, self.dtype, self.item, self.count = path, dtype, item, 0
        self._descr = np.lib.format.dtype_to_descr(dtype)
        self._start = -(-(len(ascii(self._descr)) + len(str(item)) + _HEADER_ROOM) // 64) * 64
        with open(path, "wb") as stream:
            stream.write(bytes(self._start))

    def append(self, values: Array) -> None:
        with open(self.path, "ab") as stream:
            stream.write(np.ascontiguousarray(values, self.dtype).reshape(-1).view(np.uint8).data)
        self.count += len(values)

    def finish(self, *axes: int) -> None:
        header = ascii({"descr": self._descr, "fortran_order": False, "shape": (*(axes or [self.count]), *self.item)})
        with open(self.path, "r+b") as stream:
            stream.write(b"\x93NUMPY\x02\x00" + (self._start - 12).to_bytes(4, "little"))
            stream.write(header.ljust(self._start - 13).encode() + b"\n")


class _ColumnWriter:
    """Whether sequences from the user's code are even is known only at the end, and their bytes are the same."""

    def __init__(self, stem: str, name: str, first: Column) -> None:
        self._name, self._first = name, field_of(first)
        self._rows, self._lengths = 0, set[int | None]()
        self._offsets = self._tags = None
        objects = isinstance(first, list)
        self._values = _Growing(f"{stem}.npy", *self._layout(np.empty(0, np.uint8) if objects else first))
        if objects or self._first.shape:
            self._offsets = _Growing(f"{stem}.offsets.npy", np.dtype(np.int64), ())
            self._offsets.append(np.zeros(1))
        if objects:
            self._tags = _Growing(f"{stem}.tags.npy", np.dtype(np.uint8), ())

    @staticmethod
    def _layout(column: Column) -> tuple[np.dtype[Any], tuple[int, ...]]:
        dtype, shape = field_of(column)
        return dtype, tuple(axis or 0 for axis in shape[1:])

    def append(self, column: Column) -> None:
        self._rows += len(column)
        if self._tags is not None:
            items = column.tolist() if isinstance(column, np.ndarray) and column.ndim == 1 else column
            tags, cells = zip(*(to_cell(self._name, item) for item in items), strict=True) if len(items) else ((), ())
            self._tags.append(np.array(tags, np.uint8))
            column = Ragged(np.frombuffer(b"".join(cells), np.uint8), np.cumsum([0, *map(len, cells)]))
        elif isinstance(column, list) or bool(field_of(column).shape) != bool(self._first.shape):
            raise self._changed(column)
        if isinstance(column, np.ndarray) and self._offsets is None:
            return self._add(column, column)
        assert self._offsets is not None
        self._lengths.add(None if isinstance(column, Ragged) else column.shape[1])
        sequences = column if isinstance(column, Ragged) else ragged.from_even(column)
        self._offsets.append(sequences.offsets[1:] + self._values.count)
        return self._add(sequences.values, column)

    def _add(self, values: Array, column: Column) -> None:
        # Rows that are all empty have no dtype of their own.
        if not self._values.count and len(values):
            self._values = _Growing(self._values.path, *self._layout(column))
        if len(values) and self._layout(column) != (self._values.dtype, self._values.item):
            raise self._changed(column)
        self._values.append(values)

    def _changed(self, column: Column) -> DataError:
        return DataError(
            f"column {self._name!r} is {self._first} in the first rows and {field_of(column)} before row "
            f"{self._rows}, and a cache keeps one type; make them agree in the map, or with cast"
        )

    def finish(self) -> dict[str, str]:
        even = [length for length in self._lengths if length is not None and len(self._lengths) == 1]
        self._values.finish(*((self._rows, *even) if even else ()))
        if even and self._offsets is not None:
            os.remove(self._offsets.path)
            self._offsets = None
        for part in filter(None, (self._offsets, self._tags)):
            part.finish()
        return {"name": self._name, "kind": "objects" if self._tags else "ragged" if self._offsets else "array"}


def write_cache(folder: str, batches: Iterable[Batch], typed: bool) -> None:
    """There must be at least one batch. Unless `typed`, the width of fixed strings may change, so they become lists."""
    writers: dict[str, _ColumnWriter] = {}
    for batch in batches:
        for name, column in batch.items():
            if not typed and isinstance(column, np.ndarray) and column.dtype.kind in "SU":
                batch[name] = column.tolist()
        writers = writers or {
            name: _ColumnWriter(os.path.join(folder, str(number)), name, column)
            for number, (name, column) in enumerate(batch.items())
        }
        if batch.keys() != writers.keys():
            raise DataError(
                f"some rows have the columns {listing(writers)} and others {listing(batch)}; make them agree"
            )
        for name, writer in writers.items():
            writer.append(batch[name])
    with open(os.path.join(folder, MANIFEST), "w") as stream:
        json.dump({"version": VERSION, "columns": [writer.finish() for writer in writers.values()]}, stream, indent=1)
