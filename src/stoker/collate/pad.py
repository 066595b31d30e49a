"""`Pad`, the default `collate_fn`."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from stoker import arguments
from stoker.collate.padding import Padding, Setting
from stoker.collate.structure import pad_rows
from stoker.delivery.tensors import to_torch


class Pad:
    """Pads each uneven column to the longest row in its batch.

        data = stoker.from_arrays({"ids": [[11, 12], [13, 14, 15]]})
        (batch,) = stoker.Loader(data, 2, collate_fn=stoker.Pad(multiple_of=4, mask=True))
        assert batch["ids"].tolist() == [[11, 12, 0, 0], [13, 14, 15, 0]]
        assert batch["ids_mask"].sum() == 5

    `value` may be a mapping by column. Unless that names them, `labels` is padded with -100, and the masks of
    transformers and TRL with what keeps padding out of the loss. Uneven columns outside `columns` stay `Ragged`.
    `length` is a fixed length, and a longer row is an error unless `truncate` cuts its end, or with "left" its start.
    `mask` adds `<column>_mask` and `lengths` adds `<column>_length`; a mapping gives other names. `fill_batch` fills a
    short batch and adds the column `valid`; outside a `Loader`, give it the batch size.

    Called with a list of rows, it is a `collate_fn` for PyTorch's own DataLoader.
    """

    def __init__(
        self,
        value: Any = 0,
        *,
        columns: str | Iterable[str] | None = None,
        multiple_of: int = 1,
        length: int | None = None,
        truncate: bool | Literal["left", "right"] = False,
        side: Literal["left", "right"] = "right",
        mask: bool | Mapping[str, str] = False,
        lengths: bool | Mapping[str, str] = False,
        fill_batch: bool | int = False,
    ) -> None:
        for item in value.values() if isinstance(value, Mapping) else [value]:
            if np.ndim(item) or np.asarray(item).dtype.kind == "O":
                raise TypeError(f"value must be a number, or a mapping from columns to numbers, not {item!r}")
        arguments.one_of("side", side, ("left", "right"))
        if isinstance(truncate, str):
            arguments.one_of("truncate", truncate, (True, False, "left", "right"))
        self._padding = padding = Padding(
            dict(value) if isinstance(value, Mapping) else value,
            None if columns is None else arguments.column_names("columns", columns),
            arguments.integer("multiple_of", multiple_of, 1),
            None if length is None else arguments.integer("length", length, 1),
            "left" if truncate == "left" else bool(truncate),
            side,
            _extra_names("mask", mask),
            _extra_names("lengths", lengths),
            fill_batch if isinstance(fill_batch, bool) else arguments.integer("fill_batch", fill_batch, 1),
        )
        if (padding.length or 0) % padding.multiple_of:
            raise ValueError(f"length={length} is not a multiple of multiple_of={multiple_of}; give only one")
        if padding.columns is not None and (left_out := padding.named.difference(padding.columns)):
            raise ValueError(f"{min(left_out)!r} has a mask or lengths but is not padded; add it to columns")

    def __call__(self, rows: Sequence[Any]) -> Any:
        """Return one batch, of tensors if torch has been imported."""
        if self._padding.fill_batch is True:
            raise ValueError("outside a Loader, Pad cannot know the batch size; pass it, as in fill_batch=256")
        if not len(rows):
            raise ValueError("there are no rows to pad; give a list of at least one")
        batch = pad_rows(self._padding, rows, Setting())
        return to_torch(batch) if "torch" in sys.modules else batch

    def __repr__(self) -> str:
        changed = (name for name in Padding.__match_args__ if getattr(self._padding, name) != getattr(Padding, name))
        return f"Pad({', '.join(f'{name}={getattr(self._padding, name)!r}' for name in changed)})"


def padding_of(pad: Pad) -> Padding:
    return pad._padding


def _extra_names(option: str, given: Any) -> bool | dict[str, str]:
    if isinstance(given, Mapping):
        arguments.column_names(option, list(given.values()))
        return dict(given)
    if not isinstance(given, bool):
        raise TypeError(f'{option} must be True, False or a mapping such as {{"ids": "name"}}, not {given!r}')
    return given
