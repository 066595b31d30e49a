"""Zarr arrays as sources, in blocks of whole chunks."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from hashlib import blake2b
from itertools import chain
from typing import TypeAlias

import numpy as np

from stoker.columns import ragged
from stoker.columns.arrays import Array, native, offsets_of
from stoker.columns.boxes import Crops
from stoker.columns.schema import OBJECT_BYTES, Batch, Column, Field
from stoker.errors import DataError
from stoker.messages import counted
from stoker.sources.cf.decoding import Decoding
from stoker.sources.cf.source import Omitted, common_dtypes, decoded
from stoker.sources.labelled import label, named_axes, require_agreement
from stoker.sources.npy import pickle_refusal
from stoker.sources.opened import Opened
from stoker.sources.protocol import Place
from stoker.sources.series import Chosen, Fields, Series, open_runs
from stoker.sources.turned import turned
from stoker.sources.zarr.arrays import Foreign, Local
from stoker.sources.zarr.labels import decoding_of, dimensions_of
from stoker.storage.files import Extent

ZarrArray: TypeAlias = Local | Foreign

# These fix the blocks, and so the order that saved states depend on.
_LEAST_BLOCK_BYTES, _MOST_BLOCKS = 64 << 10, 1 << 20
_SAMPLED_ARRAYS = 16


class Chunks(Series[ZarrArray]):
    format = "zarr"

    def __init__(self, arrays: Sequence[ZarrArray], fields: Fields, least_rows: int, row_bytes: int) -> None:
        self._ragged = arrays[0].ragged if len(arrays[0].shape) == 1 else None
        steps = [-(-least_rows // array.chunks[0]) * array.chunks[0] for array in arrays]
        super().__init__(arrays, fields, steps, row_bytes if arrays[0].dtype.hasobject else 0)
        self.files = [array.file for array in arrays if array.file]

    def _field(self, field: str | None) -> Field:
        return super()._field(field) if self._ragged is None else Field(native(self._ragged), (None,))

    def _column(self, rows: Array, name: str) -> Column:
        if self._ragged is None:
            return super()._column(rows, name)
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return ragged.unchecked(np.concatenate(rows.tolist(), dtype=native(self._ragged)), offsets_of(lengths))

    def chunk_shape(self, column: str) -> tuple[int, ...] | None:
        if self._fields[column] is not None or self._dtype.hasobject:
            return None
        return tuple(map(max, zip(*{array.chunks[1:] for array in self.parts}, strict=True)))

    def read_crops(self, crops: Crops, columns: Sequence[str], place: Place) -> Batch:
        (name,) = columns
        out = place(name, crops.shape_of(self._shape), native(self._dtype))
        for part, (row, *origin), places in crops.runs(self._starts):
            self.parts[part].fill([(row, out[places].view(self._dtype))], origin)
        return {name: out if self._dtype.isnative else out.byteswap(inplace=True)}

    def crop_ranges(self, crops: Crops, columns: Sequence[str]) -> Iterator[Extent]:
        return chain.from_iterable(
            self.parts[part].extents(row, row + places.stop - places.start, origin, crops.shape)
            for part, (row, *origin), places in crops.runs(self._starts)
        )

    @property
    def fingerprint(self) -> str:
        summary = blake2b(repr([(array.shape, array.chunks) for array in self.parts]).encode(), digest_size=8)
        for array in self.parts[:: -(-len(self.parts) // _SAMPLED_ARRAYS)]:
            for sample in array.samples():
                summary.update(sample)
        return summary.hexdigest()

    def content_version(self, columns: Sequence[str]) -> str | None:
        versions = [array.version() for array in self.parts]
        return None if None in versions else ascii((versions, self._starts.tolist(), self._fields))

    def check_unchanged(self) -> None:
        for array in self.parts:
            array.check()

    def __str__(self) -> str:
        more = len(self.parts) - 1
        return self.parts[0].where + (f" and {counted(more, 'more store')}" if more else "")


def refuse_pickles(array: ZarrArray, allow_pickle: bool) -> None:
    if array.runs_code and not allow_pickle:
        raise DataError(f"{pickle_refusal(f'{array.name!r} in {array.where}')} to stoker.open")


def open_chosen(stores: Sequence[Chosen[ZarrArray]], decode_cf: bool, dim: str | None = None) -> Opened:
    def axis(array: ZarrArray) -> int:
        return 0 if dim is None else dimensions_of(*array.metadata()).index(dim)

    stores = [store for store in stores if any(one.shape[axis(one)] for one in store.arrays.values())] or stores[:1]
    axes = {
        array: named_axes(dimensions_of(*array.metadata()), axis(array))
        for store in stores
        for array in store.arrays.values()
    }
    require_agreement(
        (store.path, dict.fromkeys(store.fields[name], axes[array]))
        for store in stores
        for name, array in store.arrays.items()
    )
    omitted = {store.arrays[name] for store in stores for name in store.omitted}
    decodings: dict[ZarrArray, Decoding] = {}
    for array in (array for store in stores for array in store.arrays.values()):
        array.pin(decode_cf)
        decodings[array] = decoding_of(array) if decode_cf and array not in omitted else Decoding(native(array.dtype))
    dtypes = common_dtypes(
        (store.path, dict.fromkeys(store.fields[name], decodings[array]))
        for store in stores
        for name, array in store.arrays.items()
    )

    def finished(one: Chunks) -> Opened:
        source = turned(decoded(one, [decodings[array] for array in one.parts], dtypes), axis(one.parts[0]))
        return label(source, dict.fromkeys(one.schema, axes[one.parts[0]]))

    def open_run(arrays: Mapping[str, Sequence[ZarrArray]], fields: Mapping[str, Fields]) -> list[Opened]:
        return [Omitted(one) if one.parts[0] in omitted else finished(one) for one in in_blocks(arrays, fields)]

    def likeness(array: ZarrArray) -> Hashable:
        return array.dtype, array.shape[1:], str(array.ragged), axis(array) and (axis(array), array.shape, array.chunks)

    return open_runs(stores, likeness, open_run)


def in_blocks(arrays: Mapping[str, Sequence[ZarrArray]], fields: Mapping[str, Fields]) -> list[Chunks]:
    """Small chunks are grouped by the size of the whole row, so that a narrow column does not widen the blocks."""
    sizes = {name: _row_bytes(run[0]) for name, run in arrays.items()}
    count = sum(array.shape[0] for array in next(iter(arrays.values())))
    least = max(_LEAST_BLOCK_BYTES // max(sum(sizes.values()), 1), -(-count // _MOST_BLOCKS), 1)
    return [Chunks(run, fields[name], least, sizes[name]) for name, run in arrays.items()]


def _row_bytes(array: ZarrArray) -> int:
    items, count, step = math.prod(array.shape[1:]), array.shape[0], array.chunks[0]
    if not array.dtype.hasobject:
        return items * array.dtype.itemsize
    # No metadata gives the size of strings, so the first chunk and the middle one are measured.
    sizes: list[int] = []
    for first in sorted({0, count // 2 // step * step}):
        out = np.empty((min(step, count - first, 4096), *array.shape[1:]), object)
        with suppress(DataError):  # it is raised when those rows are read
            array.fill([(first, out)])
            sizes += map(_size, out.flat)
    return max(items * (OBJECT_BYTES + sum(sizes) // max(len(sizes), 1)), 1)


def _size(item: object) -> int:
    if isinstance(item, str):
        return len(item.encode(errors="replace"))
    return len(item) if isinstance(item, bytes) else item.nbytes if isinstance(item, np.ndarray) else 0
