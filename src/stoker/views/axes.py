"""What the axes of a dataset's columns mean, where its sources say so."""

from collections.abc import Sequence
from itertools import combinations

from stoker.errors import DataError
from stoker.sources.labelled import in_another_order, require_agreement, shown
from stoker.sources.protocol import AxisLabels
from stoker.views.annotations import Stored
from stoker.views.columns import Rename, Select
from stoker.views.drop import Drop
from stoker.views.flow_mix import FlowMix
from stoker.views.flows import Filter
from stoker.views.leaf import Leaf
from stoker.views.user_code import UserCode
from stoker.views.view import View


def axes_of(view: View) -> dict[str, AxisLabels]:
    """Return the axes of the columns for which they are known, less any that windows or patches put before them."""
    if isinstance(view, Leaf):
        return view.axis_labels()
    if isinstance(view, Stored):
        return {name: axes for name, axes in view.axes.items() if name in (view.schema or ())}
    if isinstance(view, UserCode) and not isinstance(view, Filter | FlowMix):
        return {}
    found = {name: axes for child in view.children for name, axes in axes_of(child).items()}
    if isinstance(view, Rename):
        return {view.recipe.get(name, name): axes for name, axes in found.items()}
    if isinstance(view, Drop):
        return {name: axes for name, axes in found.items() if name not in view.recipe}
    kept = set(view.recipe) if isinstance(view, Select) else view.schema
    return {name: axes for name, axes in found.items() if kept is None or name in kept}


def require_joinable_axes(views: Sequence[View], labels: Sequence[str]) -> None:
    """Raise if a column's axes are known to have another order, or other labels, in one of the views."""
    require_agreement((label, axes_of(view)) for view, label in zip(views, labels, strict=True) if view.count)


def require_same_axes(view: View, count: int) -> None:
    """Raise if two columns have the same names in another order on their first `count` axes, the rows' included."""
    columns: dict[tuple[tuple[str, None], ...], tuple[str, AxisLabels]] = {}
    for name, axes in axes_of(view).items():
        added = len(view.schema[name].shape) + 1 - len(axes) if view.schema else 0
        leading = axes[: max(count - max(added, 0), 0)]
        columns.setdefault(tuple((axis, None) for axis, _ in leading), (name, axes))
    for (ours, (first, first_axes)), (theirs, (second, second_axes)) in combinations(columns.items(), 2):
        if _cross(ours, theirs, first_axes, second_axes):
            raise DataError(
                f"column {first!r} has the axes {shown(first_axes)} and column {second!r} has {shown(second_axes)}, "
                "so one box would be two places; select one of them, or save both in one order, as with xarray's "
                f"transpose{shown(first_axes)}"
            )


def _cross(ours: AxisLabels, theirs: AxisLabels, all_ours: AxisLabels, all_theirs: AxisLabels) -> bool:
    """Return whether some of the leading axes of two columns have changed places."""
    leading = {name for name, _ in (*ours, *theirs)}
    return in_another_order(*([axis for axis in axes if axis[0] in leading] for axes in (all_ours, all_theirs)))
