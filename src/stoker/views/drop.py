"""All columns but some."""

from collections.abc import Collection

from stoker.arguments import require_columns
from stoker.columns.schema import Batch
from stoker.views.columns import ColumnView, select
from stoker.views.request import Request
from stoker.views.view import View, Vocabularies


def drop(view: View, names: tuple[str, ...]) -> View:
    if not names:
        return view
    return Drop(view, names) if view.schema is None else select(view, _others(view.schema, names))


class Drop(ColumnView):
    """Leaves out columns of a child whose others are known only by running the user's code."""

    def __init__(self, child: View, names: tuple[str, ...]) -> None:
        super().__init__(child)
        self._names = self.recipe = names

    def _apply(self, batch: Batch, request: Request) -> Batch:
        return {name: batch[name] for name in _others(batch, self._names)}

    def vocabularies(self, inherited: Vocabularies) -> Vocabularies:
        return {name: codes for name, codes in inherited.items() if name not in self._names}


def _others(present: Collection[str], names: tuple[str, ...]) -> tuple[str, ...]:
    require_columns(names, present)
    if len(names) == len(present):
        raise ValueError("drop would leave no column; keep at least one")
    dropped = set(names)
    return tuple(name for name in present if name not in dropped)
