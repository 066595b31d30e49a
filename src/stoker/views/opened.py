"""What a format has opened, as a tree of views."""

from stoker.sources.protocol import Beside, Chain, Opened
from stoker.views.columns import select
from stoker.views.combine import Concat, Zip
from stoker.views.leaf import leaf_of
from stoker.views.view import View

_ADVICE = 'choose columns that agree with columns=[...], or put files side by side with {"x": ..., "y": ...}'


def view_from(opened: Opened, names: tuple[str, ...] | None = None) -> View:
    """Return what a format has opened as a view.

    With `names`, only those columns need agree from one part of a chain to the next.
    """
    if isinstance(opened, Chain):
        parts = []
        for part, path in zip(opened.parts, opened.paths, strict=True):
            try:
                parts.append(view_from(part, names))
            except ValueError as error:
                raise type(error)(f"{path}: {error}") from None
        return parts[0] if len(parts) == 1 else Concat(parts, opened.paths, _ADVICE)
    if isinstance(opened, Beside):
        parts = [view_from(part) for part in opened.parts]
        view = parts[0] if len(parts) == 1 else Zip(parts, opened.labels, "leave out the odd ones")
    else:
        view = leaf_of(opened)
    return view if names is None else select(view, names)
