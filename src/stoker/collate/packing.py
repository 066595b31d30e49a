"""Laying documents side by side in rows of one length."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from stoker import _kernels
from stoker.collate.conventions import ATTENTION_MASK, IGNORED, LABELS, LOSS_MASKS
from stoker.collate.grouping import Packed
from stoker.collate.padding import Padding, Setting, pad_columns
from stoker.columns import ragged
from stoker.columns.arrays import Array, Indices, offsets_of
from stoker.columns.batch import to_rows
from stoker.columns.kinds import kind_of
from stoker.columns.ragged import Ragged, Scattered
from stoker.columns.schema import Batch, Column
from stoker.errors import DataError
from stoker.messages import listing

POSITIONS, SEGMENTS = "position_ids", "segment_ids"
_PER_TOKEN = (LABELS, ATTENTION_MASK, *LOSS_MASKS)


def pack_columns(
    packed: Packed, padding: Padding, batch: Batch, pieces: Array, bounds: Sequence[int], setting: Setting
) -> dict[str, Sequence[Any]]:
    """Return each column, as it is in the batch that the pieces between each pair of bounds make."""
    if taken := batch.keys() & {POSITIONS, SEGMENTS}:
        raise ValueError(f"Packed adds the column {min(taken)!r}, and there already is one; leave that out with select")
    sizes, starts = np.minimum(pieces["size"], packed.seq_len), pieces["start"]
    firsts = np.flatnonzero(np.diff(pieces["group"], prepend=-1))
    row_bounds = firsts.searchsorted(bounds).tolist()
    if packed.hugging_face and packed.truncate and ATTENTION_MASK in batch:
        sizes = pieces["length"]  # They are cut once their padding is dropped.
    sequences = _sequences(packed, batch, pieces["length"], setting)
    values = {
        name: Scattered(*ragged.where_rows_lie(column, starts), sizes, setting.allocate).values
        for name, column in sequences.items()
    }
    if packed.hugging_face:
        values, sizes = _for_causal_model(packed, values, sizes, batch.keys())
    offsets = offsets_of(sizes)[np.append(firsts, len(sizes))]
    rows: Batch = {name: ragged.unchecked(flat, offsets) for name, flat in values.items()}
    columns = pad_columns(padding_for(packed, padding, rows), rows, row_bounds, replace(setting, stacked=()))
    columns = _marks(packed, padding, sizes, np.append(firsts, len(sizes)), row_bounds, setting) | columns
    others = {
        name: []
        if name in sequences
        else kind_of(column).for_users([column[low:high] for low, high in pairwise(bounds)])
        for name, column in batch.items()
    }
    result: dict[str, Sequence[Any]] = others | columns
    if packed.cu_seqlens:
        result["cu_seqlens"] = edges = list(map(_boundaries, result[SEGMENTS]))
        result["max_seqlen"] = [int(np.diff(part).max(initial=0)) for part in edges]
    return _for_hugging_face(packed.column, result) if packed.hugging_face else result


def _marks(
    packed: Packed, padding: Padding, sizes: Indices, firsts: Indices, row_bounds: Sequence[int], setting: Setting
) -> dict[str, Sequence[Column]]:
    """Return each batch's positions and segments. `firsts` are the bounds of the packed rows among the pieces."""
    least = packed.rows if padding.fill_batch is True else int(padding.fill_batch)
    blanks = np.maximum(least - np.diff(row_bounds), 0)
    ends = np.repeat(row_bounds[1:], blanks)
    firsts, edges = np.insert(firsts, ends, firsts[ends]), offsets_of(np.diff(row_bounds) + blanks).tolist()
    marks = {name: setting.allocate((edges[-1], packed.seq_len), np.dtype(np.int64)) for name in (POSITIONS, SEGMENTS)}
    flat = (mark.reshape(-1) for mark in marks.values())
    _kernels.mark_segments(np.ascontiguousarray(sizes), firsts, packed.seq_len, padding.side == "left", *flat)
    return {name: [mark[low:high] for low, high in pairwise(edges)] for name, mark in marks.items()}


def packed_rows(batch: dict[str, Any]) -> list[dict[str, Any]]:
    """Return each packed row for a `collate_fn`, without the columns that have a value for each document."""
    shape = batch[POSITIONS].shape
    return to_rows({name: column for name, column in batch.items() if getattr(column, "shape", ())[:2] == shape})


def _sequences(packed: Packed, batch: Batch, lengths: Indices, setting: Setting) -> dict[str, Ragged]:
    """Return the packed column, and those that go with it token by token."""
    name = packed.column
    if packed.hugging_face:
        # Their names say that these are sequences, even if they are stored with one length.
        named = {one: batch[one] for one in _PER_TOKEN if one in batch and one != name}
        even = {one: column for one, column in named.items() if isinstance(column, np.ndarray) and column.ndim == 2}
        batch = batch | {one: ragged.from_even(column) for one, column in even.items()}
    if isinstance(batch[name], list):
        raise DataError(f"Packed needs sequences of numbers, and column {name!r} has others; tokenize it with map")
    found = {}
    for other, column in batch.items():
        if isinstance(column, Ragged):
            if len(odd := np.flatnonzero(column.lengths != lengths)):
                raise DataError(
                    f"column {other!r} has {column.lengths[odd[0]]} items in {setting.describe(int(odd[0]))} and "
                    f"{name!r} has {lengths[odd[0]]}, so they cannot be packed together; make them agree with "
                    "map, or leave it out with select"
                )
            found[other] = column
    return found | {
        other: ragged.from_even(even) for other, even in even_sequences(name, batch, lengths, setting.stacked).items()
    }


def even_sequences(name: str, batch: Batch, lengths: Indices, stacked: Collection[str]) -> dict[str, Array]:
    """Return the plain arrays that go with a column token by token."""
    # Beside uneven sequences, a stored column of one size is something else, whatever this batch holds.
    uneven = not isinstance(batch[name], np.ndarray) or name in stacked
    return {
        other: column
        for other, column in batch.items()
        if isinstance(column, np.ndarray) and column.ndim > 1 and (lengths == column.shape[1]).all()
        if other in stacked or not uneven
    }


def padding_for(packed: Packed, padding: Padding, sequences: Collection[str]) -> Padding:
    """Return the padding of a packed row's columns. Its segments show the padding, so no column needs a mask."""
    if padding.columns is not None and not packed.hugging_face and (left_out := set(sequences) - set(padding.columns)):
        raise ValueError(f"Packed pads {listing(map(repr, sorted(left_out)))} too; leave columns= out of Pad")
    if packed.hugging_face:
        value = padding.value.get(packed.column, 0) if isinstance(padding.value, dict) else padding.value
        padding = Padding({packed.column: value}, side=padding.side, fill_batch=padding.fill_batch)
    return replace(padding, length=packed.seq_len, encoded=frozenset())


def _for_causal_model(
    packed: Packed, values: dict[str, Array], sizes: Indices, columns: Collection[str]
) -> tuple[dict[str, Array], Indices]:
    """Return the tokens and labels of the documents, end to end, and each one's size.

    Tokens that a loss mask leaves out get the label that is skipped. Those that the attention mask leaves out are
    dropped, since the model is given no mask.
    """
    name = packed.column
    if odd := [one for one in _PER_TOKEN if one in columns and one not in values]:
        raise DataError(
            f"a causal model needs a {'label' if odd[0] == LABELS else 'mask'} for each token, and {odd[0]!r} has not; "
            "leave it out with select"
        )
    labels = values.get(LABELS, values[name]).astype(np.int64)
    for mask in filter(values.__contains__, LOSS_MASKS):
        labels[values[mask] == 0] = IGNORED
    both = {name: values[name], LABELS: labels}
    if ATTENTION_MASK not in values:
        return both, sizes
    real = values[ATTENTION_MASK] != 0
    if real.all() and sizes.max(initial=0) <= packed.seq_len:
        return both, sizes
    before = offsets_of(real)
    edges = before[offsets_of(sizes)]
    if (counts := np.diff(edges)).max(initial=0) > packed.seq_len:
        real &= before[:-1] - np.repeat(edges[:-1], sizes) < packed.seq_len
    return {one: flat[real] for one, flat in both.items()}, np.minimum(counts, packed.seq_len)


def _boundaries(segments: Array) -> Array:
    """Return the sequences' boundaries in the batch laid flat.

    A row's padding counts as a sequence, so that they cover all of it.
    """
    begins = np.diff(segments, axis=1, prepend=-1) != 0
    return np.append(np.flatnonzero(begins), segments.size).astype(np.int32)


def _for_hugging_face(name: str, columns: dict[str, Sequence[Any]]) -> dict[str, Sequence[Column | bool]]:
    """Lay a packed batch out for Hugging Face.

    The model finds the documents from their positions, but only if it is given no mask and keeps no cache.
    """
    positions = columns[POSITIONS]
    pairs = zip(positions, columns[LABELS], strict=True)
    result: dict[str, Sequence[Any]] = {
        "input_ids": [part.astype(np.int64, copy=False) for part in columns[name]],
        # The model shifts the labels, so a document's first would be predicted from the document before it.
        LABELS: [np.where(at == 0, IGNORED, labels) for at, labels in pairs],
        POSITIONS: positions,
        "use_cache": [False] * len(positions),
    }
    for ours, theirs in (("cu_seqlens", "cu_seq_lens"), ("max_seqlen", "max_length")):
        result |= {f"{theirs}_{side}": columns[ours] for side in "qk" if ours in columns}
    return result
