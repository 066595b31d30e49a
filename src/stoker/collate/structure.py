"""Collating the user's own rows into a batch of the same structure."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.collate.padding import VALID, Padding, Setting, pad_batch
from stoker.columns import nulls
from stoker.columns.convert import as_column, from_values, transpose
from stoker.columns.dataclass_rows import fields_of, has_fields, with_fields
from stoker.columns.probing import has_parts, is_list_of_tokens
from stoker.columns.ragged import Ragged, from_even
from stoker.columns.schema import Batch, Column
from stoker.errors import DataError

_DEEPEST = 32


@dataclass(slots=True)
class _Branch:
    """A dict, tuple or dataclass like `example`. Its parts are branches, or the dotted names of columns."""

    example: Any
    prefix: str
    parts: dict[str, "_Branch | str"]


def pad_rows(padding: Padding, rows: Sequence[Any], setting: Setting, keep: int | None = None) -> Any:
    """Pad the user's rows, keeping their structure.

    With `keep=0`, the rows only show what an empty batch looks like.
    """
    columns: Batch = {}
    if isinstance(rows, np.ndarray):
        tree: _Branch | str = "data"
        columns["data"] = rows
    else:
        tree = _flatten(rows, None, columns, padding, 0, stand_in=keep is not None)
        setting.stacked = columns.keys()
    if keep is not None:
        columns = {name: column[:keep] for name, column in columns.items()}
    padded = pad_batch(padding, nulls.refuse(columns, setting.describe), len(rows[:keep]), setting)
    if isinstance(tree, str):
        if len(padded) == 1:
            return padded[tree]
        tree = _Branch((), "", {tree: tree})
    return _rebuild(tree, padded, padding, columns)


def is_nested(column: Column | None) -> bool:
    """Say whether a column is a part of the user's rows that has parts of its own."""
    return isinstance(column, list) and bool(column) and (isinstance(column[0], Mapping) or has_fields(column[0]))


def _flatten(
    rows: Sequence[Any], name: str | None, columns: Batch, padding: Padding, depth: int, stand_in: bool
) -> "_Branch | str":
    """Add the rows' columns. The length of a sequence in a `stand_in` row says nothing about an empty batch."""
    first = rows[0]
    if depth > _DEEPEST:
        raise DataError(f"a row is nested over {_DEEPEST} deep at {name!r:.80}, or holds itself; flatten it")
    if has_parts(rows, nested=name is not None):
        prefix = "" if name is None else f"{name}."
        given = transpose(rows)
        # A dataclass cannot gain a field, so it makes room for a mask with a field that its rows leave None.
        room = _added_names(padding, prefix, [prefix + key for key in given]) if has_fields(first) else []
        parts = {
            key: _flatten(values, prefix + key, columns, padding, depth + 1, stand_in)
            for key, values in given.items()
            if prefix + key not in room or any(value is not None for value in values)
        }
        return _Branch(first, prefix, parts)
    name = "data" if name is None else name
    if name in columns:
        raise DataError(f"two parts of a row are both called {name!r}; rename one")
    columns[name] = column = from_values(name, rows)
    if stand_in and is_list_of_tokens(rows, column):
        columns[name] = from_even(np.asanyarray(column))
    return name


def _added_names(padding: Padding, prefix: str, columns: Iterable[str]) -> list[str]:
    """Return the names of what padding may add beside these columns of one branch."""
    names = [name for column in columns for name in padding.extras(column) if name]
    return [*names, VALID] if padding.fill_batch and not prefix else names


def _rebuild(branch: _Branch, padded: Batch, padding: Padding, given: Batch) -> Any:
    """Put padded columns back into the rows' structure.

    A mask or lengths goes at the end of the dict or tuple that holds its column. A dataclass that has no field for
    it becomes a dict.
    """
    parts = [
        padded[part] if isinstance(part, str) else _rebuild(part, padded, padding, given)
        for part in branch.parts.values()
    ]
    names = _added_names(padding, branch.prefix, (part for part in branch.parts.values() if isinstance(part, str)))
    extras = {name.removeprefix(branch.prefix): padded[name] for name in names if name in padded and name not in given}
    if isinstance(branch.example, Mapping):
        return dict(zip(branch.example, parts, strict=True)) | extras
    if has_fields(branch.example):
        fields = fields_of(branch.example)
        values = fields | dict(zip(branch.parts, parts, strict=True)) | extras
        return with_fields(type(branch.example), values) if len(values) == len(fields) else values
    if hasattr(branch.example, "_fields") and not extras:
        return type(branch.example)(*parts)
    return (list if isinstance(branch.example, list) else tuple)([*parts, *extras.values()])


def pad_finished(padding: Padding, batch: Any, count: int, setting: Setting) -> Any:
    """Return the user's finished batch as it is, unless it holds a `Ragged` or `Pad` was given options."""
    plain = padding == Padding()
    if not isinstance(batch, Mapping):
        if not plain:
            raise TypeError(f"Pad's options need a dict of columns, and the batch is a {type(batch).__name__}")
        return batch
    chosen = {name: value for name, value in batch.items() if not plain or isinstance(value, Ragged)}
    if not chosen:
        return batch
    setting.stacked = [name for name, value in chosen.items() if isinstance(value, list)]
    columns = {name: as_column(name, value) for name, value in chosen.items()}
    return {**batch, **pad_batch(padding, columns, count, setting)}


def emptied(batch: Any) -> Any:
    """Return a finished batch of any structure with no rows left in it."""
    if isinstance(batch, Mapping):
        return {name: emptied(value) for name, value in batch.items()}
    if has_fields(batch):
        return with_fields(type(batch), emptied(fields_of(batch)))
    if isinstance(batch, tuple) or (isinstance(batch, list) and len(batch) != 1):
        return getattr(batch, "_make", type(batch))(map(emptied, batch))
    return batch[:0] if isinstance(batch, list | Ragged) or getattr(batch, "ndim", 0) > 0 else batch
