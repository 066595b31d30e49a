"""PyTorch's default collation, which pads where that would raise."""

import copy
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate as theirs

from stoker.columns.arrays import Allocate
from stoker.columns.convert import from_values
from stoker.columns.ragged import Ragged
from stoker.processes.arena import LEAST_SHARED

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
    """For a worker, also where the user's `collate_fn` calls `default_collate`."""
    if theirs.default_collate_fn_map[torch.Tensor] is theirs.collate_tensor_fn:
        theirs.default_collate_fn_map[torch.Tensor] = partial(stack_into, allocate)


class _Whole:
    """A part of a row that is to be listed as it is."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Collate:
    """Lists that it has once found uneven are sequences from then on, and not fields, even if they match by chance."""

    def __init__(self) -> None:
        self._sequences: set[tuple[Any, ...]] = set()

    def __call__(self, rows: Sequence[Any]) -> Any:
        if not self._sequences:
            try:
                return theirs.default_collate(rows)
            except RuntimeError:
                pass
        handlers = theirs.default_collate_fn_map
        own = {
            torch.Tensor: partial(_padded, handlers[torch.Tensor]),
            _Whole: lambda batch, **_: [w.value for w in batch],
        }
        return theirs.collate(self._marked(rows, ()), collate_fn_map=handlers | own)

    def _marked(self, rows: Sequence[Any], path: tuple[Any, ...]) -> Sequence[Any]:
        """The rows, with arrays in place of their uneven lists of numbers."""
        first = rows[0]
        if isinstance(first, Mapping):
            parts = {key: self._marked([row[key] for row in rows], (*path, key)) for key in first}
            return [
                _like(row, dict(zip(parts, values, strict=True)))
                for row, *values in zip(rows, *parts.values(), strict=True)
            ]
        if not all(isinstance(row, list | tuple) for row in rows):
            return rows
        if path not in self._sequences and len(set(map(len, rows))) == 1:
            fields = [self._marked(field, (*path, at)) for at, field in enumerate(zip(*rows, strict=True))]
            return [getattr(row, "_make", type(row))(values) for row, *values in zip(rows, *fields, strict=True)]
        column = from_values("a row", rows, np.float64)
        if not path and isinstance(first, tuple):
            return rows
        self._sequences.add(path)
        return list(column) if isinstance(column, Ragged | np.ndarray) else list(map(_Whole, rows))


def _like(row: Any, parts: dict[Any, Any]) -> Any:
    if not hasattr(row, "update"):
        return parts
    (clone := copy.copy(row)).update(parts)
    return clone


def _padded(stack: Any, batch: Sequence[Any], *, collate_fn_map: Any) -> Any:
    """With zeros, if the rows differ in their first axis alone."""
    first = batch[0]
    alike = all(
        torch.is_tensor(row) and not row.is_nested and row.ndim and row.shape[1:] == first.shape[1:] for row in batch
    )
    if not alike or len(set(map(len, batch))) == 1:
        return stack(batch, collate_fn_map=collate_fn_map)
    # An empty list has no dtype of its own.
    dtypes = [row.dtype for row in batch if len(row)]
    dtype = dtypes[0] if len(set(dtypes)) == 1 else torch.cat([row for row in batch if len(row)]).dtype
    return torch.nn.utils.rnn.pad_sequence([row.to(dtype) for row in batch], batch_first=True)
