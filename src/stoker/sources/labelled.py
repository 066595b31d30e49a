"""What the axes of a column mean, and whether two sources agree on that."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import blake2b
from typing import Any

from stoker.errors import DataError
from stoker.sources.opened import Beside, Chain, Opened
from stoker.sources.protocol import AxisLabels


def sources_in(opened: Opened) -> Iterator[Any]:
    if isinstance(opened, Chain | Beside):
        for part in opened.parts:
            yield from sources_in(part)
    else:
        yield opened


def label(opened: Opened, axes: Mapping[str, AxisLabels]) -> Opened:
    """Give `axis_labels` to the sources that have some of these columns, and return `opened`."""
    for source in sources_in(opened):
        if own := {name: axes[name] for name in source.schema if axes.get(name)}:
            source.axis_labels = own.get
    return opened


def named_axes(dimensions: Sequence[str], rows: int = 0) -> AxisLabels:
    """Return the axes of an array whose axis `rows` is read as the rows."""
    return [(name, None) for name in (*dimensions[rows : rows + 1], *dimensions[:rows], *dimensions[rows + 1 :])]


def gene_axes(genes: Iterable[Any]) -> AxisLabels:
    """Return the axes of a matrix of cells by these genes."""
    summary = blake2b(ascii([str(gene) for gene in genes]).encode(), digest_size=16)
    return [("cells", None), ("genes", summary.hexdigest())]


def shown(axes: AxisLabels) -> str:
    return f"({', '.join(repr(name) for name, _ in axes if name)})"


def in_another_order(first: AxisLabels, second: AxisLabels) -> bool:
    """Return whether the names that both have come in different orders."""
    ours, theirs = ([name for name, _ in axes if name] for axes in (first, second))
    shared = [name for name in dict.fromkeys(ours) if name in theirs]
    return shared != sorted(shared, key=theirs.index)


def require_agreement(parts: Iterable[tuple[str, Mapping[str, AxisLabels]]]) -> None:
    """Raise if a place in a column's rows is known to mean one thing in one part, and another in another."""
    seen: dict[str, dict[tuple[tuple[str, str | None], ...], str]] = {}
    for where, columns in parts:
        for column, axes in columns.items():
            known = seen.setdefault(column, {})
            for earlier, first in known.items():
                _compare(column, first, earlier, where, axes)
            known.setdefault(tuple((name, digest) for name, digest in axes), where)


def _compare(column: str, first: str, ours: AxisLabels, second: str, theirs: AxisLabels) -> None:
    if in_another_order(ours, theirs):
        raise DataError(
            f"column {column!r} has the axes {shown(ours)} in {first} and {shown(theirs)} in {second}, so some rows "
            f"would be transposed; save them in one order, as with xarray's transpose{shown(ours)}"
        )
    digests = dict(theirs)
    for name, digest in ours:
        if digest is not None and digests.get(name) not in (None, digest):
            example = ", as with adata[:, genes], or join them with anndata.concat" if name == "genes" else ""
            raise DataError(
                f"the {name} of column {column!r} differ between {first} and {second}, so one place in a row would "
                f"mean two things; give both the same {name} in the same order{example}"
            )
