"""PyTorch's default collation, which pads sequences of one axis where that would raise."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate as theirs

from stoker.collate.conventions import PAD_VALUES
from stoker.columns.arrays import Allocate
from stoker.columns.convert import from_values
from stoker.columns.ragged import Ragged
from stoker.runner.processes.arena import LEAST_SHARED

_BYTES = np.dtype(np.uint8)


def stack_into(allocate: Allocate, batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    """In a worker, stacks straight into the memory that it shares with the loader."""
    first = batch[0]
    if type(first) is not torch.Tensor or first.layout != torch.strided or first.is_nested or not first.is_cpu:
        return theirs.collate_tensor_fn(batch)
    size = first.nbytes * len(batch)
    if size < LEAST_SHARED or any(row.dtype != first.dtype or row.requires_grad for row in batch):
        return torch.stack(batch)
    out = torch.from_numpy(allocate((size,), _BYTES)).view(first.dtype).view(len(batch), *first.shape)
    return torch.stack(batch, out=out)


def share_stacks(allocate: Allocate) -> None:
    """Make a worker stack into shared memory, also where the user's `collate_fn` calls `default_collate`."""
    if theirs.default_collate_fn_map[torch.Tensor] is theirs.collate_tensor_fn:
        theirs.default_collate_fn_map[torch.Tensor] = partial(stack_into, allocate)


class _Collated:
    """Stands in each row for a part whose batch has been made already."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch


class Collate:
    """Lists that it has once found uneven are sequences from then on, and not fields, even if they match by chance."""

    def __init__(self) -> None:
        self._sequences: set[tuple[Any, ...]] = set()
        self._first = True

    def __call__(self, rows: Sequence[Any]) -> Any:
        batch = self._collated(rows)
        self._first = False
        return batch

    def _collated(self, rows: Sequence[Any]) -> Any:
        if not self._sequences:
            try:
                return theirs.default_collate(rows)
            except RuntimeError:
                pass
        handlers = theirs.default_collate_fn_map | {_Collated: lambda parts, **_: parts[0].batch}
        return theirs.collate(self._marked(rows, ()), collate_fn_map=handlers)

    def _marked(self, rows: Sequence[Any], path: tuple[Any, ...]) -> Sequence[Any]:
        """Return the rows, with their uneven sequences collated."""
        first = rows[0]
        if isinstance(first, Mapping):
            parts = {key: self._marked([row[key] for row in rows], (*path, key)) for key in first}
            return [
                _like(row, dict(zip(parts, values, strict=True)))
                for row, *values in zip(rows, *parts.values(), strict=True)
            ]
        if not all(isinstance(row, list | tuple) for row in rows):
            return _padded(rows, path)
        if path not in self._sequences and len(set(map(len, rows))) == 1:
            names = getattr(first, "_fields", range(len(first)))
            fields = [
                self._marked(field, (*path, at)) for at, field in zip(names, zip(*rows, strict=True), strict=True)
            ]
            return [getattr(row, "_make", type(row))(values) for row, *values in zip(rows, *fields, strict=True)]
        column = from_values("a row", rows, np.float64)
        if not path and isinstance(first, tuple):
            return rows
        if path not in self._sequences and not self._first:
            raise RuntimeError(
                f"each element in list of batch should be of equal size: the lists at {_place(path)} were even in "
                "an earlier batch, which got them as fields; return them as arrays, or pass collate_fn=stoker.Pad()"
            )
        self._sequences.add(path)
        if isinstance(column, Ragged | np.ndarray):
            return _padded(list(column), path)
        return [_Collated(list(rows))] * len(rows)


def _place(path: tuple[Any, ...]) -> str:
    return "row" + "".join(f"[{key!r}]" for key in path)


def _like(row: Any, parts: dict[Any, Any]) -> Any:
    if not hasattr(row, "update"):
        return parts
    (clone := copy.copy(row)).update(parts)
    return clone


def _is_sequence(row: Any) -> bool:
    """With more axes, the uneven one may be an image's channels."""
    if isinstance(row, np.ndarray):
        return row.ndim == 1 and row.dtype.kind in "biufc"
    return torch.is_tensor(row) and not row.is_nested and row.ndim == 1


def _padded(rows: Sequence[Any], path: tuple[Any, ...]) -> Sequence[Any]:
    """Return the rows collated if they are uneven sequences, and else as they are."""
    if not all(map(_is_sequence, rows)) or len(set(map(len, rows))) == 1:
        return rows
    tensors = list(map(torch.as_tensor, rows))
    # An empty list has no dtype of its own.
    dtype = reduce(torch.promote_types, {row.dtype for row in tensors if len(row)})
    value = PAD_VALUES.get(path[-1], 0) if path else 0
    if value < 0 and not dtype.is_signed:
        raise ValueError(f"{_place(path)} is padded with {value}, which {dtype} cannot hold; cast it to int64")
    tensors = [row.to(dtype) for row in tensors]
    return [_Collated(torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value))] * len(rows)
