"""From what a sampler gives to a batch, in the caller or in a worker."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset, Subset, TensorDataset, default_collate

from stoker.collate.collator import LoaderCollator
from stoker.collate.padding import Padding, Setting, pad_batch
from stoker.columns.arrays import Allocate, Indices, gather, tensor_to_array
from stoker.columns.batch import to_rows
from stoker.columns.ragged import Ragged
from stoker.columns.schema import Batch
from stoker.compat.torch._collate import Collate
from stoker.dataset.dataset import Dataset, view_of
from stoker.delivery.tensors import tensor_of
from stoker.messages import listing, name_of
from stoker.views.draws import drawing


class FetchOptions(NamedTuple):
    dataset: Any
    batches: bool  # whether the sampler gives lists
    collate_fn: Callable[[Any], Any]
    drop_last: bool


class Fetcher:
    """Fetches one epoch's batches. After each call, `read` and `collated` are its seconds, and `rows` its rows."""

    def __init__(self, options: FetchOptions, allocate: Allocate = np.empty) -> None:
        self._dataset, self._batches, self._collate_fn, self._drop_last = options
        self.read = self.collated = 0.0
        self.rows = 1
        self._stream = iter(self._dataset) if isinstance(self._dataset, IterableDataset) else None
        self._gather: Callable[[Indices], Any] | None = None
        self._ended = False
        if self._batches and self._collate_fn is default_collate:
            self._collate_fn = Collate()
            self._gather = None if self._stream is not None else _gatherer(self._dataset, allocate, self._collate_fn)
        self._may_draw = _may_draw(self._dataset)

    def __call__(self, index: Any, draws: tuple[int, int] | None) -> Any:
        """Return the batch for what the sampler gave. `draws` is the seed and the epoch for Stoker's datasets."""
        if draws is None or not self._may_draw:
            return self._fetch(index)
        with drawing(*draws):
            return self._fetch(index)

    def _fetch(self, index: Any) -> Any:
        began = perf_counter()
        if self._gather is not None and (batch := self._gathered(index)) is not None:
            self.read, self.collated, self.rows = perf_counter() - began, 0.0, len(index)
            return batch
        data = self._indexed(index) if self._stream is None else self._pulled(index)
        read = perf_counter()
        batch = self._collate_fn(data)
        self.read, self.collated = read - began, perf_counter() - read
        return batch

    def _gathered(self, index: Any) -> Any:
        """Return the batch from one gather, or None if the indices are not plain rows, which the dataset must judge."""
        assert self._gather is not None
        with suppress(TypeError, ValueError, IndexError, OverflowError):
            rows = np.array(index)
            if rows.dtype == np.int64 and rows.ndim == 1 and len(rows):
                return self._gather(rows)
        return None

    def _indexed(self, index: Any) -> Any:
        dataset, at = self._dataset, index
        try:
            if not self._batches:
                return dataset[index]
            self.rows = len(index) if hasattr(index, "__len__") else 1
            if getattr(dataset, "__getitems__", None):
                return dataset.__getitems__(index)
            rows = []
            for at in index:
                rows.append(dataset[at])
            return rows
        except Exception as error:
            which = f"rows {listing(at)}" if isinstance(at, list) else f"row {at!r:.80}"
            error.add_note(f"reading {which} of {name_of(dataset)}")
            raise

    def _pulled(self, index: Any) -> Any:
        assert self._stream is not None
        if self._ended:
            raise StopIteration
        if not self._batches:
            return next(self._stream)
        rows = [row for _, row in zip(index, self._stream, strict=False)]
        self._ended, self.rows = len(rows) < len(index), len(rows)
        if not rows or (self._ended and self._drop_last):
            raise StopIteration
        return rows


def _behaves_as(dataset: Any, kind: type) -> bool:
    """Return whether the dataset is of this class and reads as it does. A subclass may read in its own way."""
    same = (getattr(type(dataset), name, None) is getattr(kind, name, None) for name in ("__getitem__", "__getitems__"))
    return isinstance(dataset, kind) and all(same) and "__getitems__" not in vars(dataset)


def _may_draw(dataset: Any) -> bool:
    """Return whether one of Stoker's datasets could be inside this one."""
    if type(dataset) is Subset:
        return _may_draw(dataset.dataset)
    return type(dataset) not in (TensorDataset, torch.Tensor, np.ndarray, list, tuple, range)


def _gatherer(dataset: Any, allocate: Allocate, collate: Collate) -> Callable[[Indices], Any] | None:
    """Return a function that gives what collating the rows one by one would, if there is one."""
    if _behaves_as(dataset, Subset):
        inner = _gatherer(dataset.dataset, allocate, collate)
        if inner is None or (indices := np.asarray(dataset.indices)).dtype.kind != "i" or indices.ndim != 1:
            return None
        return lambda rows: inner(indices[rows].astype(np.int64, copy=False))
    if _behaves_as(dataset, TensorDataset) and all(
        type(t) is torch.Tensor and t.layout == torch.strided for t in dataset.tensors
    ):
        takers = [_taker(tensor, allocate) for tensor in dataset.tensors]
        return lambda rows: [take(rows) for take in takers]
    if _behaves_as(dataset, Dataset) and view_of(dataset).form == "columns":
        padding = LoaderCollator(view_of(dataset), 1, None).padding or Padding()
        return lambda rows: _collated(dataset[rows], len(rows), padding, collate)
    return None


def _taker(tensor: Any, allocate: Allocate) -> Callable[[Indices], Any]:
    if tensor.is_cpu and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg()):
        with suppress(TypeError):  # NumPy has no such dtype
            return partial(_taken, tensor_to_array(tensor), allocate)
    return lambda rows: tensor[torch.from_numpy(rows)].contiguous()


def _taken(array: Any, allocate: Allocate, rows: Indices) -> Any:
    return tensor_of(gather(array, rows, allocate((len(rows), *array.shape[1:]), array.dtype)))


def _is_uneven_array(column: Any) -> bool:
    """Return whether its rows have several axes, of which the uneven one could as well be channels as time."""
    return isinstance(column, Ragged) and column.values.ndim > 1


def _collated(columns: Batch, count: int, padding: Padding, collate: Collate) -> Any:
    numeric: Batch = {
        name: column
        for name, column in columns.items()
        if not isinstance(column, list) and column.dtype.kind in "biufc" and not _is_uneven_array(column)
    }
    others = {name: column for name, column in columns.items() if name not in numeric}
    tensors = {name: tensor_of(column) for name, column in pad_batch(padding, numeric, count, Setting()).items()}
    return {**columns, **tensors, **(collate(to_rows(others)) if others else {})}
