"""What a format has opened, as a tree of views."""

from stoker.sources.opened import Beside, Chain, Opened
from stoker.storage.remote.urls import Url
from stoker.views.columns import select
from stoker.views.combine import Concat, Zip
from stoker.views.leaf import Leaf
from stoker.views.view import View

_ADVICE = 'choose columns that agree with columns=[...], or put files side by side with {"x": ..., "y": ...}'


def view_from(opened: Opened, names: tuple[str, ...] | None = None, stores: tuple[Url, ...] = ()) -> View:
    """Return what a format has opened as a view.

    With `names`, only those columns need agree from one part of a chain to the next. `stores` has an address in each
    object store that it was opened from; an address carries its store to other processes.
    """
    if isinstance(opened, Chain):
        parts = []
        for part, path in zip(opened.parts, opened.paths, strict=True):
            try:
                parts.append(view_from(part, names, stores))
            except ValueError as error:
                raise type(error)(f"{path}: {error}") from None
        return parts[0] if len(parts) == 1 else Concat(parts, opened.paths, _ADVICE)
    if isinstance(opened, Beside):
        parts = [view_from(part, None, stores) for part in opened.parts]
        view = parts[0] if len(parts) == 1 else Zip(parts, opened.labels, "leave out the odd ones")
    else:
        view = Leaf(opened, None, stores)
    return view if names is None else select(view, names)
