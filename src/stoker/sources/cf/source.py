"""A source of stored values, as one of what they mean."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from stoker.columns.arrays import Array, Indices
from stoker.columns.boxes import Crops
from stoker.columns.schema import OBJECTS, Batch, Column, Field, dense_bytes
from stoker.errors import DataError
from stoker.sources.cf.decoding import Decoding
from stoker.sources.cf.rules import RAW_ADVICE, undecodable
from stoker.sources.column_source import ColumnSource
from stoker.sources.protocol import Place
from stoker.storage.files import Extent


def common_dtypes(files: Iterable[tuple[str, Mapping[str, Decoding]]]) -> dict[str, np.dtype[Any]]:
    """Return, for each column that some file encodes, the dtype that holds the values of every file."""
    kinds: dict[str, dict[tuple[np.dtype[Any], str], str]] = {}
    encoded = set()
    for path, decodings in files:
        for name, decoding in decodings.items():
            kinds.setdefault(name, {}).setdefault((decoding.dtype, _meaning(decoding)), path)
            if decoding.changes:
                encoded.add(name)
    for name in sorted(encoded):
        ((_, first), first_path), *others = kinds[name].items()
        for (_, meaning), path in others:
            if meaning != first:
                raise DataError(
                    f"column {name!r} holds {first} in {first_path} and {meaning} in {path}; leave it out with "
                    f"columns=[...], or {RAW_ADVICE}"
                )
    return {name: np.result_type(*(dtype for dtype, _ in kinds[name])) for name in encoded}


def _meaning(decoding: Decoding) -> str:
    if decoding.calendar is not None or decoding.dtype.kind == "M":
        return "dates"
    kind = decoding.dtype.kind
    return "durations" if kind == "m" else "strings" if kind in "SUO" else "numbers" if kind in "biufc" else "records"


def decoded(stored: ColumnSource, decodings: Sequence[Decoding], dtypes: Mapping[str, np.dtype[Any]]) -> ColumnSource:
    """Return `stored`, which is one array with a decoding for each file, as its column of `dtypes` if it has one."""
    name = next(iter(stored.schema))
    if name not in dtypes:
        return stored
    if not any(one.changes for one in decodings) and stored.schema[name].dtype == dtypes[name]:
        return stored
    if len({one.joined for one in decodings}) > 1:
        raise DataError(f"column {name!r} holds strings in some of {stored} and characters in others; {RAW_ADVICE}")
    return Unpacked(stored, decodings, dtypes[name])


class Wrapper(ColumnSource):
    """It has the blocks, sizes and fingerprint of the stored values, so that the order does not depend on decoding."""

    def __init__(self, stored: Any) -> None:
        self._stored = stored
        self.format, self.files, self.mapped_row_bytes = (
            stored.format,
            stored.files,
            getattr(stored, "mapped_row_bytes", 0),
        )
        if hasattr(stored, "block_starts"):
            self.block_starts, self.block_bytes = stored.block_starts, stored.block_bytes

    def __len__(self) -> int:
        return len(self._stored)

    @property
    def file_starts(self) -> Indices:
        starts: Indices = self._stored.file_starts
        return starts

    @property
    def file_paths(self) -> list[str]:
        return list(self._stored.file_paths)

    def byte_ranges(self, rows: Indices, columns: Sequence[str]) -> Iterable[Extent]:
        return self._stored.byte_ranges(rows, columns) if hasattr(self._stored, "byte_ranges") else ()

    @property
    def fingerprint(self) -> str:
        return str(self._stored.fingerprint)

    def content_version(self, columns: Sequence[str]) -> str | None:
        version: str | None = self._stored.content_version(columns)
        return version

    def estimate_row_bytes(self, columns: Sequence[str]) -> int:
        return dense_bytes({name: self._stored.schema[name] for name in columns})

    def locate_row(self, row: int) -> str:
        return str(self._stored.locate_row(row))

    def check_unchanged(self) -> None:
        self._stored.check_unchanged()

    def close(self) -> None:
        if close := getattr(self._stored, "close", None):
            close()

    def __str__(self) -> str:
        return str(self._stored)


class Omitted(Wrapper):
    """A bare dimension. It gives no column, but counts towards the order, as it does in the states of release 0.2.0."""

    def __init__(self, stored: Any) -> None:
        super().__init__(stored)
        self.schema = {}
        if hasattr(stored, "block_starts"):
            self.block_bytes = sum(stored.block_bytes.values())

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        return {}

    def estimate_row_bytes(self, columns: Sequence[str]) -> int:
        return dense_bytes(self._stored.schema)


class Unpacked(Wrapper):
    """One array, continued through files that each have their own attributes."""

    def __init__(self, stored: Any, decodings: Sequence[Decoding], dtype: np.dtype[Any]) -> None:
        super().__init__(stored)
        self._decodings, self._dtype = decodings, dtype
        self.schema = {
            name: OBJECTS if dtype.hasobject else Field(dtype, field.shape[:-1] if decodings[0].joined else field.shape)
            for name, field in stored.schema.items()
        }
        # Files that differ only in their scale, offset and first date are decoded together, however many they are.
        numbers: dict[str, int] = {}
        self._kinds = np.array([numbers.setdefault(_kind(one, dtype), len(numbers)) for one in decodings])
        self._scales, self._offsets = (_table([getattr(one, key) for one in decodings]) for key in ("scale", "offset"))
        self._origins = np.array([one.clock[1:3] if one.clock else (0, 0) for one in decodings], np.int64)
        self._alike = all(one == decodings[0] for one in decodings) and len(numbers) == 1

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        fetched = self._stored.read_columns(rows, columns, Place())
        return {name: self._column(name, rows, fetched[name], place) for name in columns}

    def chunk_shape(self, column: str) -> tuple[int, ...] | None:
        can_crop = hasattr(self._stored, "chunk_shape") and not self._decodings[0].joined
        return self._stored.chunk_shape(column) if can_crop else None

    def read_crops(self, crops: Crops, columns: Sequence[str], place: Place) -> Batch:
        fetched = self._stored.read_crops(crops, columns, Place())
        return {name: self._column(name, crops.rows, fetched[name], place) for name in columns}

    def crop_ranges(self, crops: Crops, columns: Sequence[str]) -> Iterable[Extent]:
        return self._stored.crop_ranges(crops, columns) if hasattr(self._stored, "crop_ranges") else ()

    def _column(self, name: str, rows: Indices, column: Column, place: Place) -> Column:
        stored = np.array(column, object) if isinstance(column, list) else np.asarray(column)
        shape = stored.shape[:-1] if self._decodings[0].joined else stored.shape
        out = np.empty(shape, object) if self._dtype.hasobject else place(name, shape, self._dtype)
        try:
            self._decode(rows, stored, out)
        except (OverflowError, ValueError) as error:
            where = self.locate_row(int(rows[0])) if len(rows) == 1 else self
            raise undecodable(f"column {name!r} in {where}", self._dtype, error) from error
        return out.tolist() if self._dtype.hasobject else out

    def _decode(self, rows: Indices, stored: Array, out: Array) -> None:
        if self._alike or not len(rows):
            self._decodings[0].apply(stored, out)
            return
        owners = self.file_starts.searchsorted(rows, "right") - 1
        kinds = self._kinds[owners]
        if (kinds == kinds[0]).all():
            self._of_rows(owners, stored.ndim).apply(stored, out)
            return
        for kind in np.unique(kinds):
            places = np.flatnonzero(kinds == kind)
            part = np.empty((len(places), *out.shape[1:]), out.dtype)
            self._of_rows(owners[places], stored.ndim).apply(stored[places], part)
            out[places] = part

    def _of_rows(self, owners: Indices, axes: int) -> Decoding:
        """Return one decoding for rows of several files of one kind."""
        one: Decoding = self._decodings[owners[0]]
        if (owners == owners[0]).all():
            return one
        owners = owners.reshape(-1, *[1] * (axes - 1))
        return one._replace(
            scale=None if one.scale is None else self._scales[owners].astype(one.scale.dtype),
            offset=None if one.offset is None else self._offsets[owners].astype(one.offset.dtype),
            clock=one.clock
            and one.clock._replace(seconds=self._origins[owners, 0], nanoseconds=self._origins[owners, 1]),
        )

    def content_version(self, columns: Sequence[str]) -> str | None:
        version = self._stored.content_version(columns)
        return version and ascii((version, self._decodings))


def _table(values: Sequence[Any]) -> Array:
    return np.array([0 if value is None else value for value in values])


def _kind(decoding: Decoding, dtype: np.dtype[Any]) -> str:
    """Describe all of a decoding but the numbers that can be given row by row."""
    clock = decoding.clock and decoding.clock._replace(seconds=0, nanoseconds=0)
    calendar = decoding.calendar if dtype.hasobject else None
    scale, offset = type(decoding.scale), type(decoding.offset)
    return repr(decoding._replace(scale=scale, offset=offset, clock=clock, calendar=calendar))
