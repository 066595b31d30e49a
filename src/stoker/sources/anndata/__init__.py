"""AnnData, in `.h5ad` files and Zarr stores, with a row for each cell. The anndata library is the reference."""

from stoker.sources.anndata.opening import open_anndata, with_genes

__all__ = ["open_anndata", "with_genes"]
