"""Letting a cast see Python floats as they were given, before they become float32."""

from collections.abc import Collection

import numpy as np

from stoker.columns.schema import Field
from stoker.dataset.encode import Encode
from stoker.dataset.leaf import BuiltinLeaf, leaf_of
from stoker.dataset.node import Node
from stoker.dataset.user_code import UserCode
from stoker.dataset.views import Cast, Rename, Stack
from stoker.sources.arrays import Arrays

_SINGLE = (np.dtype(np.float32), np.dtype(np.complex64))


def as_given(node: Node, names: Collection[str], dtype: np.dtype[np.generic]) -> Node:
    """Return the node with these columns in float64 where they come from Python floats, for a cast to `dtype`."""
    if node.schema is not None:
        single = (name for name in names if name in node.schema and node.schema[name].dtype in _SINGLE)
        names = [name for name in single if node.schema[name].dtype != dtype]
    if not names:
        return node
    if isinstance(node, BuiltinLeaf):
        exact = isinstance(node.source, Arrays) and node.source.as_given(names)
        return leaf_of(exact, tuple(node.schema or ())) if exact else node
    if isinstance(node, UserCode) or not node.children:
        other = node.over(node.children)
        other.exact = node.exact.union(names)
        return other
    inner = names
    if isinstance(node, Rename):
        inner = list(map(node.old_name, names))
    elif isinstance(node, Cast | Encode | Stack):
        inner = [name for name in names if name not in node.outputs]
    children = [as_given(child, inner, dtype) for child in node.children]
    if children == list(node.children):
        return node
    other = node.over(children)
    if node.schema is not None:
        other.schema = dict(node.schema)
        for name in names:
            old = node.old_name(name) if isinstance(node, Rename) else name
            below = (schema[old].dtype for child in children if old in inner and old in (schema := child.schema or {}))
            other.schema[name] = Field(np.result_type(node.schema[name].dtype, *below), node.schema[name].shape)
    return other
