"""Padding columns, for several batches at once."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from stoker import _kernels
from stoker.arguments import require_columns
from stoker.columns import nulls, ragged
from stoker.columns.arrays import Allocate, Array, Indices
from stoker.columns.batch import join
from stoker.columns.ragged import Ragged, Scattered
from stoker.columns.schema import Batch, Column, Schema, is_ragged
from stoker.errors import DataError
from stoker.lazy import cached_property
from stoker.messages import warn
from stoker.meter import Meter

VALID = "valid"


@dataclass(frozen=True)
class Padding:
    """The checked arguments of a `Pad`."""

    value: Any = 0
    columns: tuple[str, ...] | None = None
    multiple_of: int = 1
    length: int | None = None
    truncate: bool = False
    side: str = "right"
    mask: bool | dict[str, str] = False
    lengths: bool | dict[str, str] = False
    fill_batch: bool | int = False

    @cached_property
    def named(self) -> frozenset[str]:
        """The columns that the user has called sequences."""
        mappings = (option for option in (self.mask, self.lengths) if isinstance(option, dict))
        return frozenset(self.columns or ()).union(*mappings)

    @property
    def changes_even_rows(self) -> bool:
        return self.mask is True or self.lengths is True or self.length is not None or self.multiple_of > 1

    def extras(self, name: str) -> tuple[str | None, str | None]:
        """What a column's mask and lengths are called, if it has them."""
        mask, lengths = (
            option.get(name) if isinstance(option, dict) else f"{name}_{suffix}" if option else None
            for option, suffix in ((self.mask, "mask"), (self.lengths, "length"))
        )
        return mask, lengths

    def covers(self, name: str) -> bool:
        return self.columns is None or name in self.columns

    def filler(self, name: str, dtype: np.dtype[Any], uneven: bool = True) -> Array:
        """A value given for all columns is meant for the uneven ones."""
        value = self.value.get(name, 0) if isinstance(self.value, dict) else self.value if uneven else 0
        return np.zeros((), dtype) if type(value) is int and not value else nulls.filler(name, value, dtype)

    def check_names(self, present: Collection[str]) -> None:
        require_columns([*sorted(self.named), *(self.value if isinstance(self.value, dict) else ())], present)

    def check(self, schema: Schema) -> None:
        """Finds now what would fail on the first batch."""
        self.check_names(schema)
        for name, kind in schema.items():
            if is_ragged(kind) and self.covers(name):
                self.filler(name, kind.dtype)
        runs = (is_ragged(kind) or (len(kind.shape) == 1 and kind.dtype.kind in "biu") for kind in schema.values())
        if self.changes_even_rows and not self.named and not any(runs):
            warn(
                "no column is uneven, so Pad's options change nothing; to apply them to an even one, pass columns=[...]"
            )


@dataclass(slots=True)
class Setting:
    """What the loader knows about the rows that it wants padded."""

    describe: Callable[[int], str] = "row {} of the batch".format
    batch_size: int = 0
    allocate: Allocate = np.empty
    meter: Meter = field(default_factory=Meter)
    # The columns that were stacked from Python sequences, and so may be even only by chance.
    stacked: Collection[str] = ()


def pad_batch(padding: Padding, batch: Batch, count: int, setting: Setting) -> Batch:
    return {name: parts[0] for name, parts in pad_columns(padding, batch, [0, count], setting).items()}


def pad_columns(padding: Padding, batch: Batch, bounds: Sequence[int], setting: Setting) -> dict[str, Sequence[Column]]:
    """Each column, as it is in the batch between each pair of bounds."""
    padding.check_names(batch)
    height = setting.batch_size if padding.fill_batch is True else int(padding.fill_batch)
    uneven, spans = _uneven(padding, batch, setting.stacked), list(pairwise(bounds))
    columns: dict[str, Sequence[Column]] = {}
    extras: list[tuple[str, Sequence[Column]]] = []
    for name, column in batch.items():
        if name in uneven:
            (_, columns[name]), *more = _pad_ragged(padding, name, uneven[name], bounds, height, setting)
            extras += more
            continue
        parts = [column[low:high] for low, high in spans]
        if isinstance(column, list) and padding.covers(name):
            parts = [_pad_every_axis(padding, name, part) if _are_arrays(part) else part for part in parts]
        columns[name] = [_filled(padding, name, part, height) for part in parts] if height else parts
    if height:
        extras.append((VALID, [np.arange(max(height, high - low)) < high - low for low, high in spans]))
    for name, extra in extras:
        if name in columns:
            raise ValueError(f"Pad would add the column {name!r}, and there already is one; rename that one")
        columns[name] = extra
    return columns


def _uneven(padding: Padding, batch: Batch, stacked: Collection[str]) -> dict[str, Ragged]:
    """The columns to pad, with the even ones among them made ragged."""
    uneven = {name: column for name, column in batch.items() if isinstance(column, Ragged) and padding.covers(name)}
    if not padding.named and not padding.changes_even_rows:
        return uneven
    even = {name: column for name, column in batch.items() if isinstance(column, np.ndarray) and column.ndim > 1}
    chosen = set(padding.named - uneven.keys())
    if scalars := [name for name in chosen - even.keys() if not isinstance(batch[name], list)]:
        raise ValueError(f"column {min(scalars)!r} has one value a row, so it cannot be padded; leave it out of Pad")
    if padding.columns is None and padding.changes_even_rows:
        chosen |= _even_by_chance(even, stacked, bool(chosen or uneven))
    return uneven | {name: ragged.from_even(column) for name, column in even.items() if name in chosen}


def _even_by_chance(even: dict[str, Array], stacked: Collection[str], others: bool) -> set[str]:
    """Sequences that happen to be of one length still need their mask, but an image must not be padded like tokens.

    `others` says whether any column is padded already. docs/padding.md gives the rule.
    """
    unsure = {name: column for name, column in even.items() if name in stacked or not others}
    runs = {name for name, column in unsure.items() if column.ndim == 2 and column.dtype.kind in "biu"}
    if not runs and not others:
        return {name for name in unsure if name in stacked}
    shapes = {even[name].shape for name in runs}
    return runs | {name for name, column in unsure.items() if name in stacked and column.shape in shapes}


def _pad_ragged(
    padding: Padding, name: str, column: Ragged, bounds: Sequence[int], height: int, setting: Setting
) -> Iterator[tuple[str, Sequence[Column]]]:
    """The padded column of each batch, then its mask and its lengths if they are wanted."""
    lengths, edges = column.lengths, np.array(bounds, np.int64)
    counts = edges[1:] - edges[:-1]
    if padding.length is None:
        widths = np.maximum.reduceat(np.append(lengths, 0), edges[:-1]) * (counts > 0)
        widths += -widths % padding.multiple_of
    else:
        widths = np.full(len(counts), padding.length, np.int64)
        if not padding.truncate and len(over := np.flatnonzero(lengths > padding.length)):
            raise DataError(
                f"column {name!r} has {lengths[over[0]]} items in {setting.describe(int(over[0]))}, and Pad has "
                f"length={padding.length}; pass a greater length, or truncate=True to cut it"
            )
        lengths = np.minimum(lengths, padding.length)
    shapes = list(zip(np.maximum(counts, height).tolist(), widths.tolist(), strict=True))
    cells = sum(rows * width for rows, width in shapes)
    setting.meter.cells += cells
    setting.meter.padding += cells - int(lengths.sum())

    def lay_out(values: Array, starts: Indices, filler: Array) -> list[Array]:
        item = values.shape[1:]
        out, at, parts = setting.allocate((cells, *item), values.dtype), 0, []
        _kernels.pad(
            values, starts, lengths, edges, widths, height, np.full((1, *item), filler), padding.side == "left", out
        )
        for rows, width in shapes:
            parts.append(out[at : at + rows * width].reshape(rows, width, *item))
            at += rows * width
        return parts

    filler = padding.filler(name, column.dtype)
    if isinstance(column, Scattered):
        yield name, lay_out(column.source, column.starts, filler)
    else:
        yield name, lay_out(np.ascontiguousarray(column.values), column.offsets[:-1], filler)
    mask_name, lengths_name = padding.extras(name)
    if mask_name is not None:
        yield mask_name, lay_out(np.ones(widths.max(), bool), np.zeros_like(lengths), np.zeros((), bool))
    if lengths_name is not None:
        yield lengths_name, [_filled(Padding(), name, lengths[low:high], height) for low, high in pairwise(bounds)]


def _are_arrays(items: Any) -> bool:
    return bool(items) and all(
        isinstance(item, np.ndarray) and item.ndim == items[0].ndim > 1 and item.dtype == items[0].dtype
        for item in items
    )


def _pad_every_axis(padding: Padding, name: str, items: Any) -> Array:
    if name in padding.named - set(padding.columns or ()) or padding.changes_even_rows:
        raise DataError(
            f"the rows of column {name!r} differ on more than their first axis, so they have no one length for "
            "mask, lengths, length or multiple_of; name the other columns in Pad(columns=[...])"
        )
    shape = np.max([item.shape for item in items], axis=0).tolist()
    out = np.full((len(items), *shape), padding.filler(name, items[0].dtype))
    for row, item in zip(out, items, strict=True):
        starts = np.subtract(shape, item.shape) * (padding.side == "left")
        row[tuple(map(slice, starts, starts + item.shape))] = item
    return out


def _filled(padding: Padding, name: str, column: Column, height: int) -> Column:
    missing = height - len(column)
    if missing <= 0:
        return column
    if isinstance(column, list):
        return column + [None] * missing
    if isinstance(column, Ragged):
        return ragged.unchecked(column.values, np.pad(column.offsets, (0, missing), "edge"))
    return join([column, np.full((missing, *column.shape[1:]), padding.filler(name, column.dtype, uneven=False))])
