"""Letting a cast see Python floats as they were given, before they become float32."""

from collections.abc import Collection

import numpy as np

from stoker.columns.schema import Field
from stoker.sources.arrays import Arrays
from stoker.views.columns import Cast, Rename, Stack
from stoker.views.encode import Encode
from stoker.views.flows import FlatMap, Flow
from stoker.views.leaf import Leaf
from stoker.views.user_code import UserCode
from stoker.views.view import View

_SINGLE = (np.dtype(np.float32), np.dtype(np.complex64))


def as_given(view: View, names: Collection[str], dtype: np.dtype[np.generic]) -> View:
    """Return the view with these columns in float64 where they come from Python floats, for a cast to `dtype`."""
    if view.schema is not None:
        single = (name for name in names if name in view.schema and view.schema[name].dtype in _SINGLE)
        names = [name for name in single if view.schema[name].dtype != dtype]
    if not names:
        return view
    if isinstance(view, Leaf) and view.is_trusted:
        exact = isinstance(view.source, Arrays) and view.source.as_given(names)
        return Leaf(exact, tuple(view.schema or ())) if exact else view
    passes_on = isinstance(view, Flow) and not isinstance(view, FlatMap)
    if (isinstance(view, UserCode) and not passes_on) or not view.children:
        other = view.over(view.children)
        other.exact = view.exact.union(names)
        return other
    inner = names
    if isinstance(view, Rename):
        inner = list(map(view.old_name, names))
    elif isinstance(view, Cast | Encode | Stack):
        inner = [name for name in names if name not in view.outputs]
    children = [as_given(child, inner, dtype) for child in view.children]
    if children == list(view.children):
        return view
    other = view.over(children)
    if view.schema is not None:
        other.schema = dict(view.schema)
        for name in names:
            old = view.old_name(name) if isinstance(view, Rename) else name
            below = (schema[old].dtype for child in children if old in inner and old in (schema := child.schema or {}))
            other.schema[name] = Field(np.result_type(view.schema[name].dtype, *below), view.schema[name].shape)
    return other
