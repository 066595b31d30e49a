"""Copying what the user's code has handed over but still holds, and so may write to again."""

import copy
import dataclasses
import sys
from array import array
from collections import deque
from collections.abc import MutableMapping
from mmap import mmap
from typing import Any

import numpy as np

from stoker.columns import ragged
from stoker.columns.arrays import Lent, is_tensor
from stoker.columns.ragged import Ragged
from stoker.columns.sparse import is_scipy

_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})
_DEEPEST = 32
# A longer list with integers at both ends is taken for a sequence of numbers, and not for a row's fields.
_MOST_FIELDS = 32


def _holders(box: list[Any]) -> int:
    """Count the references to the one item of a list. The count's base differs between versions of Python."""
    return sys.getrefcount(box[0])


_ALONE = _holders([object()])


def owned(box: list[Any], depth: int = 0) -> Any:
    """Return the one item of `box`, with each container and array in it copied if anything else can reach it.

    The caller must hold no other reference to the item, and the box is emptied.
    """
    kind = type(box[0])
    if kind is np.ndarray:
        return box.pop() if _is_private(box, _holders(box) == _ALONE) else box.pop().copy("K")
    if kind in _IMMUTABLE or depth > _DEEPEST:
        return box.pop()
    if kind is dict:
        # Once the original is dropped, a part has other holders only if the user's code has kept it.
        parts = dict(box.pop())
        for name in list(parts):
            if type(parts[name]) not in _IMMUTABLE:
                inner, parts[name] = [parts[name]], None
                parts[name] = owned(inner, depth + 1)
        return parts
    if kind is list or kind is tuple:
        items = list(box.pop())
        is_tokens = len(items) > _MOST_FIELDS and type(items[0]) is type(items[-1]) is int
        if not is_tokens and not _IMMUTABLE.issuperset(map(type, items)):
            items.reverse()
            items = [owned([items.pop()], depth + 1) for _ in range(len(items))]
        return items if kind is list else tuple(items)
    if is_tensor(box[0]):
        return box.pop() if _holders(box) == _ALONE and _has_own_storage(box[0]) else box.pop().clone()
    if kind is Ragged:
        arrays, absent = [[box[0].values], [box[0].offsets]], ragged.absent_rows(box[0])
        box.clear()
        return ragged.unchecked(owned(arrays[0]), owned(arrays[1]), absent)
    return _copied(box.pop(), depth)


def finished(box: list[Any]) -> Any:
    """Do as `owned` does, for a finished batch.

    A container that the user's code has kept is delivered as that very object.
    """
    is_kept = _holders(box) > _ALONE and not (isinstance(box[0], np.ndarray) or is_tensor(box[0]))
    return box.pop() if is_kept else owned(box)


def _is_private(box: list[Any], alone: bool) -> bool:
    """Say whether nothing else can write to an array's memory. `alone` is whether the array has no other holder."""
    link = [box[0].base]
    writable = box[0].flags.writeable
    while isinstance(link[0], np.ndarray):
        # The view holds its base too.
        shared, writable = _holders(link) > _ALONE + 1, link[0].flags.writeable
        link[0] = link[0].base
        alone = alone and (not shared or _is_lent(link[0]))
    if link[0] is None or isinstance(link[0], Lent):
        return alone
    # A read-only view, such as a sliding window, may still show memory that its owner writes to.
    is_frozen = isinstance(link[0], mmap) or type(link[0]).__module__.startswith("pyarrow")
    return isinstance(link[0], bytes) or (is_frozen and not writable)


def _is_lent(base: Any) -> bool:
    while isinstance(base, np.ndarray):
        base = base.base
    return isinstance(base, Lent)


def _has_own_storage(tensor: Any) -> bool:
    """Say whether nothing else shares a tensor's memory.

    Storage that NumPy lent cannot be resized, and that of a lone tensor is counted for it and for this call.
    """
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_nested:
        return True
    storage = tensor.untyped_storage()
    return bool(storage.resizable() and tensor._base is None and torch._C._storage_Use_Count(storage._cdata) <= 2)


def _copied(value: Any, depth: int) -> Any:
    """Copy a value of a rarer type without asking who holds it."""
    if isinstance(value, np.memmap) and not value.flags.writeable:
        return value
    if isinstance(value, np.ndarray | bytearray | set) or is_scipy(value):
        return value.copy()
    if isinstance(value, array):
        return copy.copy(value)
    if isinstance(value, memoryview):
        return value if isinstance(value.obj, bytes) else np.array(value).data
    if isinstance(value, Ragged):
        return ragged.unchecked(value.values.copy(), value.offsets.copy(), ragged.absent_rows(value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(owned([list(value)], depth))
    if isinstance(value, deque | list):
        items, other = owned([list(value)], depth), copy.copy(value)
        other.clear()
        other.extend(items)
        return other
    if isinstance(value, MutableMapping):
        (mapping := copy.copy(value)).update(owned([dict(value)], depth))
        return mapping
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, owned([getattr(value, field.name)], depth + 1))
        return record
    return value
