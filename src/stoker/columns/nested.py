"""Changing the values inside a row or a batch of any structure."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

from stoker.columns import ragged
from stoker.columns.ragged import Ragged

_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})


def changed(value: Any, change: Callable[[Any], Any], whole: Callable[[Any], bool] = lambda value: False) -> Any:
    """Return the same structure, with each of its leaves changed. It is not copied if none of them is.

    A container is a leaf too if `whole` says so.
    """
    kind = type(value)
    if kind in _SCALARS:
        return value
    if kind not in (dict, list, tuple) and whole(value):
        return change(value)
    if isinstance(value, Ragged):
        values = change(value.values)
        return value if values is value.values else ragged.unchecked(values, change(value.offsets))
    if kind in (list, tuple) or (isinstance(value, tuple) and hasattr(value, "_fields")):
        if len(value) > 16 and isinstance(value[0], str | bytes):
            return value
        items = [changed(item, change, whole) for item in value]
        return value if _same(items, value) else getattr(value, "_make", kind)(items)
    if isinstance(value, MutableMapping):
        parts = {name: changed(part, change, whole) for name, part in value.items()}
        if _same(parts.values(), value.values()):
            return value
        (clone := {} if kind is dict else copy.copy(value)).update(parts)
        return clone
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if (new := changed(parts, change, whole)) is parts:
            return value
        other = copy.copy(value)
        for name, part in new.items():
            object.__setattr__(other, name, part)
        return other
    return change(value)


def _same(new: Iterable[Any], old: Iterable[Any]) -> bool:
    return all(after is before for after, before in zip(new, old, strict=True))
