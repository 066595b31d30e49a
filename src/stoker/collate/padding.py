"""Padding columns, for several batches at once."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from stoker import _kernels
from stoker.arguments import require_columns
from stoker.collate.conventions import LABELS, PAD_VALUES
from stoker.collate.sequences import find_sequences
from stoker.columns import nulls, ragged
from stoker.columns.arrays import Allocate, Array, Indices
from stoker.columns.kinds import kind_of
from stoker.columns.probing import with_usual_kinds
from stoker.columns.ragged import Ragged, where_rows_lie
from stoker.columns.schema import Batch, Column, Schema, field_of, is_ragged
from stoker.errors import DataError
from stoker.messages import warn
from stoker.support.lazy import cached_property
from stoker.support.meter import Meter
from stoker.views.annotations import Annotations

VALID = "valid"


@dataclass(frozen=True)
class Padding:
    """The checked arguments of a `Pad`."""

    value: Any = 0
    columns: tuple[str, ...] | None = None
    multiple_of: int = 1
    length: int | None = None
    truncate: bool | Literal["left"] = False
    side: str = "right"
    mask: bool | dict[str, str] = False
    lengths: bool | dict[str, str] = False
    fill_batch: bool | int = False
    # The loader adds these three. The first are encoded columns, in which 0 is a category, so that each needs a mask.
    encoded: frozenset[str] = field(default=frozenset(), compare=False)
    # The second says that batches must have one shape in every process.
    fixed: bool = field(default=False, compare=False)
    # The third tells of boxes and of segmentation masks, which are padded as labels are.
    annotations: Annotations = field(default=Annotations(), compare=False)

    @cached_property
    def named(self) -> frozenset[str]:
        """The columns that the user has called sequences."""
        mappings = (option for option in (self.mask, self.lengths) if isinstance(option, dict))
        return frozenset(self.columns or ()).union(*mappings)

    @property
    def changes_even_rows(self) -> bool:
        return self.mask is True or self.lengths is True or self.resizes

    @property
    def resizes(self) -> bool:
        return self.length is not None or self.multiple_of > 1

    def shows_kind(self, name: str) -> bool:
        """Say whether a column would be delivered otherwise if it were even and not uneven."""
        return self.changes_even_rows or self.fixed or name in self.encoded or not self.covers(name)

    def extras(self, name: str) -> tuple[str | None, str | None]:
        """Return what a column's mask and lengths are called, if it has them."""
        mask, lengths = (
            option.get(name) if isinstance(option, dict) else f"{name}_{suffix}" if option else None
            for option, suffix in ((self.mask, "mask"), (self.lengths, "length"))
        )
        return mask or (f"{name}_mask" if name in self.encoded else None), lengths

    def covers(self, name: str) -> bool:
        return self.columns is None or name in self.columns

    def filler(
        self, name: str, dtype: np.dtype[Any], uneven: bool = True, sequence: bool = True, axes: int = 1
    ) -> Array:
        """Return a column's padding. Its rows have so many axes. A value for all columns is for the uneven ones."""
        known_as = LABELS if name in self.annotations.masks else name.rpartition(".")[2]
        if isinstance(self.value, dict) and name in self.value:
            value = self.value[name]
        elif (value := PAD_VALUES.get(known_as)) is None or not sequence or dtype.kind not in "biuf":
            value = self.value if uneven and not isinstance(self.value, dict) else 0
            if not value and self.annotations.may_hide_mask(dtype, axes):
                raise ValueError(
                    f"column {name!r} may be a segmentation mask that a map has renamed, in which 0 is a class; "
                    f'choose its padding, as in collate_fn=Pad({{"{name}": {-100 if dtype.kind == "i" else 255}}})'
                )
        elif value < 0 and dtype.kind in "bu":
            raise ValueError(
                f"column {name!r} is padded with {value}, which losses skip and {dtype} cannot hold; "
                f'use cast({{"{name}": "int64"}}), or give it another value, as in Pad({{"{name}": 0}})'
            )
        return np.zeros((), dtype) if type(value) is int and not value else nulls.filler(name, value, dtype)

    def require_fixed(self, name: str) -> None:
        """Raise for an uneven column, if its width could differ between processes that must agree."""
        if self.fixed and (self.length is None or not self.covers(name)):
            raise ValueError(
                f"column {name!r} is uneven, so its shape could differ between the processes that share a JAX array; "
                "pad it to one size with Pad(length=...), or use Packed"
            )

    def require_unshifted(self, name: str) -> None:
        """Raise for a column of uneven pixels, if padding would move them from under their boxes."""
        if self.side == "left" and self.annotations.boxes:
            raise ValueError(
                f'side="left" would shift the pixels of column {name!r} and not their boxes; pad on the right, give '
                "Decode a size, or name the other columns in Pad(columns=[...])"
            )

    def check_names(self, present: Collection[str]) -> None:
        require_columns([*sorted(self.named), *(self.value if isinstance(self.value, dict) else ())], present)

    def check(self, schema: Schema) -> None:
        """Find now what would fail on the first batch."""
        self.check_names(schema)
        for name, kind in schema.items():
            if is_ragged(kind) and self.covers(name):
                self.filler(name, kind.dtype)
                self.require_fixed(name)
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
    # Gives what those are like over a few fixed rows, unless there is no dataset to ask.
    probed: Callable[[], Schema | None] = lambda: None


def pad_batch(padding: Padding, batch: Batch, count: int, setting: Setting) -> Batch:
    return {name: parts[0] for name, parts in pad_columns(padding, batch, [0, count], setting).items()}


def pad_columns(padding: Padding, batch: Batch, bounds: Sequence[int], setting: Setting) -> dict[str, Sequence[Column]]:
    """Return each column, as it is in the batch between each pair of bounds."""
    padding.check_names(batch)
    height = setting.batch_size if padding.fill_batch is True else int(padding.fill_batch)
    batch = with_usual_kinds(batch, list(filter(padding.shows_kind, setting.stacked)), setting.probed)
    uneven, spans = _uneven(padding, batch, setting), list(pairwise(bounds))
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
        parts = [_filled(padding, name, part, height) for part in parts] if height else parts
        columns[name] = kind_of(column).for_users(parts, setting.allocate)
    if height:
        extras.append((VALID, [np.arange(max(height, high - low)) < high - low for low, high in spans]))
    for name, extra in extras:
        if name in columns and name.removesuffix("_mask") in padding.encoded and not padding.mask:
            continue  # the user has made that mask already
        if name in columns:
            raise ValueError(f"Pad would add the column {name!r}, and there already is one; rename that one")
        columns[name] = extra
    return columns


def _uneven(padding: Padding, batch: Batch, setting: Setting) -> dict[str, Ragged]:
    """Return the columns to pad, with the even ones among them made ragged."""
    uneven = {name: column for name, column in batch.items() if isinstance(column, Ragged) and padding.covers(name)}
    if not padding.named and not padding.changes_even_rows:
        return uneven
    even = {name: column for name, column in batch.items() if isinstance(column, np.ndarray) and column.ndim > 1}
    chosen = set(padding.named - uneven.keys())
    if scalars := [name for name in chosen - even.keys() if not isinstance(batch[name], list)]:
        raise ValueError(
            f"column {min(scalars)!r} has one value a row or is sparse, so it cannot be padded; leave it out of Pad"
        )
    if padding.columns is None and padding.changes_even_rows:
        own = [name for name in setting.stacked if name in even or name in uneven]
        chosen |= find_sequences(batch, own, padding.named, setting.probed() if own else None, padding.resizes)
    return uneven | {name: ragged.from_even(column) for name, column in even.items() if name in chosen}


def _pad_ragged(
    padding: Padding, name: str, column: Ragged, bounds: Sequence[int], height: int, setting: Setting
) -> Iterator[tuple[str, Sequence[Column]]]:
    """Return the padded column of each batch, then its mask and its lengths if they are wanted."""
    padding.require_fixed(name)
    axes = column.values.ndim
    if axes > 2 or name in padding.annotations.masks:
        padding.require_unshifted(name)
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

    filler = padding.filler(name, column.dtype, axes=axes)
    skipped = column.lengths - lengths if padding.truncate == "left" else 0
    yield name, lay_out(*where_rows_lie(column, skipped), filler)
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
            "mask, lengths, length or multiple_of; name the other columns in Pad(columns=[...]); "
            "for images, use Decode(multiple_of=...)"
        )
    padding.require_fixed(name)
    padding.require_unshifted(name)
    shape = np.max([item.shape for item in items], axis=0).tolist()
    out = np.full((len(items), *shape), padding.filler(name, items[0].dtype, axes=len(shape)))
    for row, item in zip(out, items, strict=True):
        starts = np.subtract(shape, item.shape) * (padding.side == "left")
        row[tuple(map(slice, starts, starts + item.shape))] = item
    return out


def _filled(padding: Padding, name: str, column: Column, height: int) -> Column:
    def filler() -> Array:
        dtype, shape = field_of(column)
        return padding.filler(name, dtype, uneven=False, sequence=bool(shape) and dtype.kind in "iu", axes=len(shape))

    return column if height <= len(column) else kind_of(column).lengthened(column, height - len(column), filler)
