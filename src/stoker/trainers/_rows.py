"""Batches that are short, filled or empty, as an epoch's last may be."""

from collections.abc import Mapping
from typing import Any

from stoker.collate.padding import VALID
from stoker.columns.nested import changed
from stoker.loader.loader import Loader


def present(batch: Any) -> Any:
    if batch is None:
        raise ValueError(
            "this rank has no row in the epoch's last step, so the collate_fn made no batch and the other ranks "
            "would wait for it; pass drop_last=True, or a batch_size above 1"
        )
    return batch


def filling_of(batch: Any, loader: Loader) -> tuple[int, int] | None:
    """Return the numbers of real rows and of all rows, if the batch is from `Pad(fill_batch=True)`."""
    valid = batch.get(VALID) if isinstance(batch, Mapping) and _may_fill(loader) else None
    if valid is None or getattr(valid, "ndim", 0) != 1 or not str(valid.dtype).endswith("bool"):
        return None
    real = int(valid.sum())
    return (real, len(valid)) if valid[:real].all() else None


def _may_fill(loader: Loader) -> bool:
    """Return whether `valid` may mark filling. It may be the user's own column, or their `collate_fn` may pad."""
    padding, schema = loader._options.collator.padding, loader._options.builder.root.schema
    return VALID not in (schema or ()) if padding is None else bool(padding.fill_batch)


def cut(values: Any, real: int, height: int) -> Any:
    """Return the values with each array of `height` rows cut to its first `real`."""

    def part(value: Any) -> Any:
        return value[:real] if getattr(value, "ndim", 0) and len(value) == height else value

    return values if real == height else changed(values, part)


def made_up_row(value: Any) -> Any:
    """Return one row of ones like a tensor's. An empty axis gets two, as a language model needs two tokens."""
    return value.new_ones((1, *(size or 2 for size in value.shape[1:]))) if hasattr(value, "new_ones") else value
