"""A Parquet or Arrow file as one of a dataset's: with the columns that it lacks, and in the types that all share."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing, suppress
from typing import Any

import numpy as np

from stoker.columns.arrays import Indices
from stoker.columns.schema import Field
from stoker.errors import DataError
from stoker.sources.arrow.choice import Choice, Layout, Spot
from stoker.sources.arrow.convert import ArrowArray, ArrowType, field_for, pa
from stoker.sources.arrow.cursors import Decoder, Demand
from stoker.sources.arrow.limits import Limit, limits
from stoker.sources.arrow.partitions import partition_type, repeated
from stoker.sources.arrow.streamed import decoded_bytes
from stoker.storage.files import File


class TableFile(ABC):
    """A subclass shows its schema to `join`, and decodes the columns that the file stores."""

    file: File
    # The rows of each block.
    counts: Indices
    # For the stored columns that are no plain arrays: each block's innermost values, and its bytes of strings.
    contents: Mapping[str, Indices]

    def join(self, choice: Choice, schema: Any, partition: Mapping[str, str | None]) -> None:
        self.choice, self.partition = choice, partition
        self.layout: Layout = choice.add(self.file.path, schema)
        self._range_index = _range_index(schema)

    @abstractmethod
    def decode_stored(self, block: int, columns: Sequence[str], demand: Demand) -> Decoder:
        """Yield some of the columns of `layout`, in the file's own types."""

    @abstractmethod
    def stored_lengths(self, block: int, name: str) -> Indices | None:
        """Return the length of each row of a list column of `layout`, or None if only decoding it can tell."""

    @property
    def index(self) -> Mapping[str, range]:
        """Return pandas' named `RangeIndex`. A file that was cut from a larger table may still describe that one's."""
        return {name: values for name, values in self._range_index.items() if len(values) == self.counts.sum()}

    def decode(self, block: int, columns: Sequence[str], demand: Demand) -> Decoder:
        stored = [name for name in columns if name in self.layout]
        if len(stored) == len(columns) and not self.choice.widened:
            return self.decode_stored(block, stored, demand)
        return self._completed(self.decode_stored(block, stored, demand), block, columns)

    def _completed(self, pieces: Decoder, block: int, columns: Sequence[str]) -> Decoder:
        first = int(self.counts[:block].sum())
        with closing(pieces):
            for piece in pieces:
                rows = np.arange(first + piece.start, first + piece.stop)
                arrays = {
                    name: self.fit(name, piece.arrays[name] if name in self.layout else self.unstored(name, rows))
                    for name in columns
                }
                yield piece._replace(arrays=arrays)

    def fit(self, name: str, array: ArrowArray) -> ArrowArray:
        """Return one of the file's arrays in a type that reads as the dataset's column does."""
        return self.choice.conform(self.file.path, name, array)

    def reads_as_stored(self, name: str) -> bool:
        """Return whether the file stores a column, and its arrays need no `fit`."""
        if name not in self.layout or name not in self.choice.widened:
            return name in self.layout
        field = self.choice.schema[name]
        return not field.dtype.hasobject and field_for(self.layout[name].field) == field

    def unstored(self, name: str, rows: Indices) -> ArrowArray:
        """Return some rows of a column that a folder's name or pandas' index gives, or else nulls."""
        if name in self.partition:
            return repeated(self.partition[name], self.choice.unstored[name], len(rows))
        if name not in self.index:
            return pa.nulls(len(rows))
        values = self.index[name]
        numbers = rows * values.step + values.start
        return pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(numbers)])

    def lengths(self, block: int, name: str) -> Indices | None:
        if name not in self.layout or pa.types.is_null(self.layout[name].field.type):
            return np.zeros(self.counts[block], np.int64)
        return self.stored_lengths(block, name)

    def sizes(self, name: str, field: Field) -> Indices:
        """Estimate a column by its type alone, whatever its lengths have shown, as saved states depend on this."""
        if name in self.choice.weightless:
            return np.zeros_like(self.counts)
        if name in self.contents:
            return decoded_bytes(self.choice.schema[name], self.counts, *self.contents[name])
        values = self.counts
        if name in self.choice.widened and name in self.layout:  # Lists of a fixed size may have become ragged.
            values = values * math.prod(filter(None, field_for(self.layout[name].field).shape))
        return decoded_bytes(self.choice.schema[name], self.counts, values, 0 * values)

    def doubted(self) -> list[str]:
        """Return the columns that may hold a value which their wider type would change."""
        spots = {name: self.layout[name] for name in self.choice.widened if name in self.layout}
        return [
            name
            for name, spot in spots.items()
            if not all(self.stays_within(spot, limit) for limit in limits(spot.field.type, self.choice.types[name]))
        ]

    def stays_within(self, spot: Spot, limit: Limit) -> bool:
        """Return whether the file's statistics prove that a column's values are within a limit."""
        return False

    def scan(self, columns: Sequence[str]) -> Generator[Mapping[str, ArrowArray] | None, None, None]:
        """Yield all the rows of some stored columns a piece at a time, and None for a block that is damaged."""
        sizes = np.sum([self.sizes(name, self.choice.schema[name]) for name in columns], axis=0)
        for block in np.flatnonzero(self.counts).tolist():
            try:
                with closing(self.decode_stored(block, columns, Demand(int(sizes[block])))) as pieces:
                    yield from (piece.arrays for piece in pieces)
            except DataError:
                yield None


def _range_index(schema: Any) -> dict[str, range]:
    """pandas stores no values for a `RangeIndex`, only its ends. One that has no name is no column."""
    with suppress(ValueError, TypeError, KeyError, AttributeError):
        (index,) = json.loads(schema.metadata[b"pandas"])["index_columns"]
        if index["name"] is not None and index["name"] not in schema.names:
            return {str(index["name"]): range(index["start"], index["stop"], index["step"])}
    return {}


def settle(files: Sequence[TableFile], choice: Choice, optional_partitions: bool = False) -> None:
    """Finish the choice of columns, once all the files have joined it.

    A column that no file stores is left out by default if only some files have it: always an index, and a partition if
    those are optional. Such columns count for no bytes, as 0.2.0 did not have them and its states must still load.
    """
    unstored: dict[str, tuple[str, ArrowType]] = {}
    indexes = [file.index for file in files]
    for file, index in zip(files, indexes, strict=True):
        for name in index.keys() - unstored.keys() - file.partition.keys():
            if choice.wants(name) and (choice.needs(name) or all(name in other for other in indexes)):
                unstored[name] = file.file.path, pa.int64()
    optional = set(unstored)
    for key in dict.fromkeys(key for file in files for key in file.partition if choice.wants(key)):
        if not (having := [file for file in files if key in file.partition and key not in file.layout]):
            continue
        if optional_partitions:
            optional.add(key)
        if stray := next((file for file in files if key not in file.partition and key not in file.layout), None):
            if optional_partitions and not choice.needs(key):
                continue
            raise DataError(
                f"{stray.file.path} has no column {key!r}, which a folder gives to {having[0].file.path}; move it "
                "into such a folder, leave it out, or pass partitions=False"
            )
        unstored[key] = having[0].file.path, partition_type(key, [file.partition for file in having])
    choice.settle(unstored, optional)
