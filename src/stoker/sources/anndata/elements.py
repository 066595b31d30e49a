"""One element of an AnnData file as a source, by its encoding."""

from typing import Any

import numpy as np

from stoker.errors import DataError
from stoker.sources.anndata.annotations import Categories, Loaded, Nullable, Strings, read_whole
from stoker.sources.anndata.csr import CsrRows
from stoker.sources.anndata.layout import Address, categories_of, required
from stoker.sources.anndata.tree import Tree
from stoker.sources.column_source import ColumnSource

# A chunked column of a table is decoded at opening if, over all the files, it is no larger than this.
_MOST_LOADED_BYTES = 8 << 20


def source_of(tree: Tree, name: str, address: Address, all_cells: int | None = None) -> ColumnSource:
    """Return an element as the column `name`. `all_cells` counts those of every file, so that it may be loaded."""
    path, element = address.path, required(tree, address.path)

    def array(path: str, field: str | None = None) -> ColumnSource:
        if not (shape := required(tree, path).shape):
            raise DataError(f"{path!r} in {tree.where} should be an array with rows; copy or write it again")
        stored = tree.source(name, path, field)
        sizes = getattr(stored, "block_bytes", {}).get(name) if len(shape) == 1 else None
        if all_cells and sizes is not None and int(sizes.sum()) * all_cells <= _MOST_LOADED_BYTES * len(stored):
            stored = Loaded(stored)
        return Strings(stored) if stored.schema[name].dtype.kind in "SU" else stored

    if element.shape is not None:
        stored, names = array(path, address.field), categories_of(tree, address, element)
        if names is None or stored.schema[name].dtype.kind not in "iu":
            return stored
        categories = values_of(tree, Address(names))
        # In anndata 0.6, `uns` may hold the categories of a column of `var` that has the same name.
        is_other = address.field is not None and read_whole(stored).max(initial=-1) >= len(categories)
        return stored if is_other else Categories(stored, categories)
    if element.encoding == "csr_matrix":
        return CsrRows(tree, name, path, element)
    if element.encoding == "categorical":
        return Categories(array(f"{path}/codes"), values_of(tree, Address(f"{path}/categories")))
    if element.encoding.startswith("nullable-"):
        return Nullable(array(f"{path}/values"), array(f"{path}/mask"))
    if element.encoding == "csc_matrix":
        slot, _, key = name.partition("/")
        held = f"adata.{slot}[{key!r}]" if slot in ("layers", "obsm") else "adata.X"
        fix = f"{held} = {held}.tocsr()"
        if slot == "raw":
            fix = "raw = adata.raw.to_adata(); raw.X = raw.X.tocsr(); adata.raw = raw"
        raise DataError(
            f"{name!r} in {tree.where} is a CSC matrix, which is stored by column, so every row needs all of it; "
            f"convert it to CSR with `{fix}` and write the file again, or leave it out with columns=[...]"
        )
    raise DataError(
        f"{name!r} in {tree.where} is stored as {element.encoding or 'a group'}, which is no array, CSR matrix or "
        "column of a table; leave it out with columns=[...]"
    )


def values_of(tree: Tree, address: Address) -> Any:
    """Return all of a small element, such as the categories of a column, as an array or a list."""
    if required(tree, address.path).shape == ():  # anndata 0.6 saves a lone category so
        value = tree.single(address.path)
        return [value] if isinstance(value, str) else np.array([value])
    return read_whole(source_of(tree, str(address), address))
