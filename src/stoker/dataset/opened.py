"""What a format has opened, as a tree of nodes."""

from stoker.dataset.combine import Concat, Zip
from stoker.dataset.leaf import leaf_of
from stoker.dataset.node import Node
from stoker.dataset.views import select
from stoker.sources.protocol import Beside, Chain, Opened

_ADVICE = 'choose columns that agree with columns=[...], or put files side by side with {"x": ..., "y": ...}'


def node_from(opened: Opened, names: tuple[str, ...] | None = None) -> Node:
    """With `names`, only those columns need agree from one part of a chain to the next."""
    if isinstance(opened, Chain):
        parts = []
        for part, path in zip(opened.parts, opened.paths, strict=True):
            try:
                parts.append(node_from(part, names))
            except ValueError as error:
                raise type(error)(f"{path}: {error}") from None
        return parts[0] if len(parts) == 1 else Concat(parts, opened.paths, _ADVICE)
    if isinstance(opened, Beside):
        parts = [node_from(part) for part in opened.parts]
        node = parts[0] if len(parts) == 1 else Zip(parts, opened.labels, "leave out the odd ones")
    else:
        node = leaf_of(opened)
    return node if names is None else select(node, names)
