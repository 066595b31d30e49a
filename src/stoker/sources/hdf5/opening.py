"""From files to sources: which arrays are read, and which of them in place."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from stoker.columns.arrays import Array
from stoker.columns.schema import Schema, dense_bytes, is_ragged
from stoker.errors import DataError
from stoker.sources.cf.rules import ATTRIBUTES
from stoker.sources.cf.source import Omitted, common_dtypes, decoded
from stoker.sources.column_source import ColumnSource
from stoker.sources.dimensions import SameGrid
from stoker.sources.hdf5 import filters, members, netcdf, values
from stoker.sources.hdf5.access import Holder, file_at, file_name, inside
from stoker.sources.hdf5.layout import Layout
from stoker.sources.hdf5.library import FAILURES, h5py
from stoker.sources.hdf5.outside import Outside, outside_of
from stoker.sources.hdf5.piece import Piece
from stoker.sources.hdf5.reader import Reader
from stoker.sources.hdf5.remote import require_alone
from stoker.sources.hdf5.source import Decoded, InPlace
from stoker.sources.labelled import label, require_agreement
from stoker.sources.opened import Beside, Chain, Opened
from stoker.sources.turned import turned
from stoker.storage.descriptors import lacks_descriptors

# No metadata gives the size of variable-length values, so a few rows are measured at each of a few places.
_PLACES, _PLACE_ROWS, _MOST_SAMPLE_BYTES = 8, 4, 4 << 20
_UNKNOWN_ROW_BYTES = 1024
_MOST_BLOCKS = 1 << 24


@contextmanager
def examined(holder: Holder) -> Iterator[Any]:
    """Give the identifier that the holder's paths start from, and blame the file for what HDF5 cannot read."""
    with holder.reach() as (root, _):
        try:
            yield root
        except FAILURES as error:
            if str(holder) in str(error) or lacks_descriptors(error):
                raise
            raise DataError(f"{holder} has damaged HDF5 metadata ({error}); copy or write it again") from error


def pieces_in(
    holder: Holder,
    columns: Sequence[str] | None,
    split: str | None,
    decode_cf: bool | None,
    dim: str | None = None,
    same_grid: SameGrid | None = None,
) -> list[list[Piece]]:
    """Return the arrays of a group that hold the columns, for each split. `same_grid` is shown its coordinates."""
    with examined(holder) as root:

        def piece_at(path: str, fields: Mapping[str, str | None], decode_cf: bool | None) -> Piece:
            with closing(h5py.h5d.open(root, inside(holder, path))) as dataset:
                return describe(holder, path, dataset, fields, decode_cf)

        tables = []
        for arrays, omitted, axes, grid, labels in members.choose(holder, root, columns, split, decode_cf, dim):
            if same_grid is not None:
                for path in grid:
                    same_grid.check(str(holder), path, _coordinate(holder, root, path, decode_cf))
                coordinate = partial(_coordinate, holder, root, decode_cf=decode_cf)
                same_grid.check_dates(str(holder), labels, arrays, partial(_single, holder, root), coordinate)
            pieces = [
                replace(piece_at(path, fields, decode_cf), axis=axes.get(path, 0)) for path, fields in arrays.items()
            ]
            pieces += [replace(piece_at(path, {path: None}, False), omitted=True) for path in omitted]
            tables.append(sorted(pieces, key=lambda piece: piece.path.split("/")) if omitted else pieces)
        return tables


def _single(holder: Holder, root: Any, path: str) -> object:
    with closing(h5py.h5d.open(root, inside(holder, path))) as dataset:
        return repr(h5py.Dataset(dataset)[()]), netcdf.attributes_of(dataset, ["units"])


def _coordinate(holder: Holder, root: Any, path: str, decode_cf: bool | None) -> Array:
    with closing(h5py.h5d.open(root, inside(holder, path))) as dataset:
        piece = describe(holder, path, dataset, {path: None}, decode_cf)
        stored = Reader(dataset, piece.layout, [None], False, f"{path!r} in {holder}").read(0, dataset.shape[0])
    return stored if piece.decoding is None else piece.decoding.of(stored)


def describe(
    holder: Holder, path: str, dataset: Any, fields: Mapping[str, str | None], decode_cf: bool | None
) -> Piece:
    layout, label = Layout.of(dataset), f"column {next(iter(fields))!r} in {holder}"
    dtypes = {name: layout.dtype if field is None else layout.dtype[field] for name, field in fields.items()}
    for name, dtype in dtypes.items():
        if values.holds_references(dtype):
            raise DataError(f"column {name!r} in {holder} holds references, not values; leave it out of columns")
    schema = {name: values.field_for(dtype, layout.shape[1:]) for name, dtype in dtypes.items()}
    file, outside = holder.file, Outside()
    if file is not None:
        if file.remote:
            require_alone(dataset, file.path, label)
        elif file_name(dataset) != file.path:
            file = file_at(file_name(dataset))
        outside = outside_of(dataset, label)
        if layout.offset is not None and layout.offset + layout.shape[0] * layout.row_bytes > file.size:
            raise DataError(f"{label} runs past the end of {file.path}, which is cut short; copy or write it again")
    if filters.unavailable(layout.filters + outside.filters) and layout.shape[0]:
        # A filter may be optional and never have been applied, so only a read can tell if it is needed.
        Reader(dataset, layout, [None], False, label).read(0, 1)
    row_bytes = {name: _row_bytes(dataset, layout, field, {name: schema[name]}) for name, field in fields.items()}
    labels = netcdf.labels_of(dataset) if len(layout.shape) > 1 else None
    dimensions = labels.dimensions if labels else ()
    piece = Piece(holder, path, file, layout, outside, fields, schema, row_bytes, dimensions=dimensions)
    if decode_cf is False:
        return piece
    netcdf.require_whole(dataset, label)
    attributes = netcdf.attributes_of(dataset, ATTRIBUTES)
    decoding = netcdf.decoding_of(dataset, layout, attributes, label, decode_cf)
    return replace(piece, decoding=decoding, attributes=repr(attributes))


def _row_bytes(dataset: Any, layout: Layout, field: str | None, schema: Schema) -> int:
    dtype = layout.dtype if field is None else layout.dtype[field]
    (delivered,) = schema.values()
    if not delivered.dtype.hasobject and not is_ragged(delivered):
        return dense_bytes(schema)
    if not dtype.hasobject:
        return values.size_of(np.zeros(layout.shape[1:], dtype))
    reader, count = Reader(dataset, layout, [field], False, ""), layout.shape[0]
    rows = size = 0
    for start in sorted({count * place // _PLACES for place in range(_PLACES)}):
        # Damage is reported when its rows are asked for.
        with suppress(DataError):
            if size < _MOST_SAMPLE_BYTES:
                sample = reader.read(start, min(start + _PLACE_ROWS, count))
                rows, size = rows + len(sample), size + values.size_of(sample if field is None else sample[field])
    return size // rows + 8 if rows else _UNKNOWN_ROW_BYTES


def open_pieces(files: Sequence[Sequence[Piece]], encoding: str | None) -> Opened:
    """Return one source for each array in each run of like files."""

    def likeness(pieces: Sequence[Piece]) -> object:
        turns = [(p.axis, p.layout.shape, p.layout.chunks) for p in pieces if p.axis]
        return turns, [(p.path, p.fields, p.schema, p.omitted, (stored := p.stored) and stored.dtype) for p in pieces]

    # A writer that had no rows to save often saves the wrong dtype and shape.
    files = [pieces for pieces in files if pieces[0].layout.shape[pieces[0].axis]] or files[:1]
    require_agreement((str(p.holder), p.axes) for pieces in files for p in pieces if not p.omitted)
    runs = [list(run) for _, run in groupby(files, likeness)]
    dtypes = common_dtypes((str(p.holder), p.decodings) for pieces in files for p in pieces if not p.omitted)
    return Chain([_side_by_side(run, encoding, dtypes) for run in runs], [str(run[0][0].holder) for run in runs])


def _side_by_side(
    files: Sequence[Sequence[Piece]], encoding: str | None, dtypes: Mapping[str, np.dtype[Any]]
) -> Beside:
    totals = [sum(sum(piece.row_bytes.values()) for piece in pieces if not piece.axis) for pieces in files]
    parts: list[Opened] = []
    for pieces in zip(*files, strict=True):
        stored = InPlace(pieces) if pieces[0].stored else _in_blocks(pieces, totals, encoding)
        decodings = [next(iter(piece.decodings.values())) for piece in pieces]
        parts.append(
            Omitted(stored) if pieces[0].omitted else turned(decoded(stored, decodings, dtypes), pieces[0].axis)
        )
        label(parts[-1], pieces[0].axes)
    return Beside(parts, [piece.path for piece in files[0]])


def _in_blocks(pieces: Sequence[Piece], totals: Sequence[int], encoding: str | None) -> ColumnSource:
    steps = [piece.block_rows(total) for piece, total in zip(pieces, totals, strict=True)]
    # Blocks grow rather than outnumber what memory can list.
    factor = sum(piece.layout.shape[0] // step for piece, step in zip(pieces, steps, strict=True)) // _MOST_BLOCKS
    return Decoded(pieces, [step * (factor + 1) for step in steps], encoding)
