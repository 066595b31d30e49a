"""Sparse columns as plain arrays."""

from stoker.arguments import require_columns
from stoker.columns.schema import Batch, Field
from stoker.columns.sparse import Sparse
from stoker.order.blocks import Blocks
from stoker.support.lazy import cached_property
from stoker.views.columns import ColumnView
from stoker.views.request import Request
from stoker.views.view import View


class Dense(ColumnView):
    """Windows hold the child's rows, which are far smaller. A column that is an array already is left as it is."""

    holdable = False

    def __init__(self, child: View, names: tuple[str, ...]) -> None:
        super().__init__(child)
        if not names:
            raise ValueError('dense needs the name of a sparse column, as in dense("X")')
        self._names = self.recipe = names
        self.outputs = self._touched = frozenset(names)
        if child.schema is not None:
            require_columns(names, child.schema)
            for name in (name for name in names if child.schema[name].dtype.hasobject):
                raise ValueError(f"column {name!r} holds Python objects, not sparse rows; call dense before sliding")
            self.schema = {name: Field(*field) if name in names else field for name, field in child.schema.items()}

    def _apply(self, batch: Batch, request: Request) -> Batch:
        require_columns(self._names, batch)
        for name in self._names:
            if isinstance(rows := batch[name], Sparse):
                batch = batch | {name: rows.to_dense(request.place(name, (len(rows), rows.width), rows.dtype))}
        return batch

    def pruned(self, wanted: frozenset[str]) -> View:
        child, names = self.child.pruned(wanted), tuple(name for name in self._names if name in wanted)
        return Dense(child, names) if names else child

    @cached_property
    def blocks(self) -> Blocks:
        return self.child.blocks
