"""The view that reads an object of the user's, chosen by what the object can do."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker import messages
from stoker.columns.arrays import is_tensor
from stoker.sources import adapters
from stoker.sources.arrays import Arrays
from stoker.sources.foreign import is_source
from stoker.views.leaf import BareArray, Leaf
from stoker.views.opened import view_from
from stoker.views.stream import Stream, is_iterable_dataset
from stoker.views.user_code import BatchObject, RowObject
from stoker.views.view import View


def view_of_object(obj: Any, batched: bool) -> View:
    if isinstance(obj, str | bytes | os.PathLike):
        raise TypeError(f"{obj!r:.200} is not a dataset; to read files use stoker.open")
    if not batched and is_iterable_dataset(obj):
        return Stream(obj)
    if not batched and adapters.is_indexed_by_column(obj):
        return view_from(adapters.adapt_table(obj))
    if not batched and adapters.is_indexed_by_label(obj):
        return view_from(adapters.adapt_columns(obj, None))
    if not batched and is_source(obj):
        return Leaf(obj)
    if not hasattr(obj, "__len__") or not hasattr(obj, "__getitem__") or isinstance(obj, type):
        raise TypeError(
            f"{messages.name_of(obj)} is not a dataset; give an object with __len__ and __getitem__, "
            "or a Source with __len__ and read, or use from_iterable"
        )
    if batched:
        return BatchObject(obj)
    if type(obj) in (np.ndarray, np.memmap) or is_tensor(obj):
        return BareArray(obj)
    if isinstance(obj, Mapping) and len(obj) and isinstance(next(iter(obj)), str):
        return Leaf(Arrays(obj))
    return RowObject(obj)
