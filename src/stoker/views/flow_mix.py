"""A mix of which some part has no known length."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stoker.arguments import require_columns
from stoker.columns import batch
from stoker.columns.schema import Batch, Schema
from stoker.columns.shapes import shapes_in
from stoker.views.combine import agreed_schema
from stoker.views.flows import Chunk, Flow, flow_in
from stoker.views.mix import Mix
from stoker.views.request import Request
from stoker.views.sample_rates import require_one_rate
from stoker.views.view import View


class FlowMix(Flow):
    """Only describes the mix. Each of its `parts_of` is read by itself, and the loader takes from them in turn.

    `names` are the user's, or None. With `by`, the weights count the items of that column instead of rows.
    """

    def __init__(
        self, parts: Sequence[View], names: Sequence[str] | None, weights: Sequence[float], by: str | None
    ) -> None:
        if any(isinstance(view, FlowMix) for part in parts for view in part.walk()):
            raise ValueError("a mix of unknown length cannot be a part of another; give all the parts to one mix")
        View.__init__(self, max(part.count for part in parts), parts)
        self.child, self.names, self.weights, self.by = parts[0], names, weights, by
        labels = names or [f"dataset {number}" for number in range(len(parts))]
        require_one_rate(parts, labels)
        known = [(label, part.schema) for label, part in zip(labels, parts, strict=True) if part.schema is not None]
        common = agreed_schema(known, "make them agree with select, rename or cast") if known else None
        if by is not None and common is not None:
            require_columns([by], common)
        self.schema = common if len(known) == len(parts) else None

    def __str__(self) -> str:
        return "the mix"

    def _read(self, request: Request) -> Batch:
        return self.children[0].read(request)


class _Counted(Flow):
    """Stands where the mix does in one part's own tree, and notes what each row counts for there."""

    def __init__(self, child: View, by: str | None, schema: Schema | None) -> None:
        super().__init__(child)
        self._by, self.schema = by, schema

    def apply(self, chunk: Chunk, request: Request) -> Chunk:
        columns, amounts = chunk.columns, np.ones(len(chunk.origins))
        if self._by is not None:
            require_columns([self._by], columns)
            amounts = shapes_in(self._by, columns[self._by])[:, 0].astype(np.float64)
        if self.schema is not None:
            columns = {name: batch.conform(columns[name], field) for name, field in self.schema.items()}
        return chunk._replace(columns=columns, amounts=amounts)


class Part(NamedTuple):
    """One part of a flow, with all the steps that follow the mix. A flow that is no mix is its own only part."""

    name: str
    weight: float
    view: View


def as_flow(view: View) -> View:
    """Return a dataset that is about to lose its length. A named mix goes on the fly, so that it can change."""
    mix = view.numbering
    if not isinstance(mix, Mix) or mix.names is None:
        return view
    return replaced(view, mix, FlowMix(mix.children, mix.names, mix.given_weights, mix.by))


def mix_in(view: View) -> FlowMix | None:
    """Return the mix that a flow's rows come through, if any."""
    while (flow := flow_in(view)) is not None and not isinstance(flow, FlowMix):
        view = flow.child
    return flow


def parts_of(root: View) -> list[Part]:
    if (mix := mix_in(root)) is None:
        return [Part("", 1.0, root)]
    names, whole = mix.names or list(map(str, range(len(mix.children)))), sum(mix.weights)
    return [
        Part(name, weight / whole, replaced(root, mix, _Counted(child, mix.by, mix.schema)))
        for name, weight, child in zip(names, mix.weights, mix.children, strict=True)
    ]


def replaced(view: View, old: View, new: View) -> View:
    """Return a chain of views with another one at its foot."""
    if view is old:
        return new
    other = view.over([replaced(view.children[0], old, new)])
    del other.__dict__["original"]
    return other
