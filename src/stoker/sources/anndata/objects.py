"""An `AnnData` in memory, as the columns that its file would have."""

from collections.abc import Sequence
from typing import Any

from stoker.arguments import require_columns
from stoker.sources.anndata.layout import NAMES
from stoker.sources.labelled import gene_axes
from stoker.sources.protocol import AxisLabels


def holds_columns(value: Any) -> bool:
    return hasattr(type(value), "isbacked")


def adapt_column(name: str, value: Any) -> Any:
    raise TypeError(
        f"column {name!r} is anndata's {type(value).__name__}; give from_arrays a whole AnnData, or give its file to "
        "stoker.open"
    )


def axes_of(adata: Any) -> dict[str, AxisLabels]:
    names = ["X", *(f"layers/{key}" for key in adata.layers)]
    raw = {} if adata.raw is None else {"raw/X": gene_axes(adata.raw.var_names)}
    return dict.fromkeys(names, gene_axes(adata.var_names)) | raw


def columns_of(adata: Any, names: Sequence[str] | None) -> dict[str, Any]:
    if adata.isbacked:
        raise TypeError(
            f"the AnnData is backed by a file; read that in place with stoker.open({str(adata.filename)!r})"
        )
    usual = {"X": adata.X, **{f"layers/{key}": adata.layers[key] for key in sorted(filter(None, adata.layers))}}
    usual |= {NAMES: adata.obs_names.tolist(), **{f"obs/{key}": column for key, column in adata.obs.items()}}
    others = {"raw/X": None if adata.raw is None else adata.raw.X}
    others |= {f"obsm/{key}": value for key, value in adata.obsm.items()}
    offered = {name: value for name, value in (usual | others if names else usual).items() if value is not None}
    require_columns(names or (), offered, "the AnnData")
    return {name: offered[name] for name in names or offered}
