"""From files to sources: which columns are read, and whether the files agree on their genes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from stoker.arguments import require_columns
from stoker.errors import DataError
from stoker.messages import listing
from stoker.sources.anndata import layout
from stoker.sources.anndata.annotations import Loaded, Widened
from stoker.sources.anndata.elements import source_of, values_of
from stoker.sources.anndata.layout import Address
from stoker.sources.anndata.tree import Tree
from stoker.sources.cf.source import Wrapper
from stoker.sources.column_source import ColumnSource
from stoker.sources.labelled import gene_axes, label, sources_in
from stoker.sources.opened import Beside, Chain, Opened


def open_anndata(trees: Sequence[Tree], columns: Sequence[str] | None, split: str | None) -> Opened | None:
    """Return the cells of some files, or None if they are to be read as plain HDF5 or Zarr.

    That is so if they are not AnnData, or if the chosen columns are arrays that need nothing done to them.
    """
    if not layout.is_anndata(trees[0]):
        return None
    if split not in (None, "all"):
        raise ValueError(f"{trees[0].where} is AnnData and has no split {split!r}; leave split out")
    chosen = []
    for tree in trees:
        if (addresses := _choose(tree, columns)) is None:
            return None
        chosen.append(addresses)
    _require_same_genes(trees, chosen)
    counts = list(map(_cells_in, trees))
    files = [
        _sources(tree, addresses, count, sum(counts))
        for tree, addresses, count in zip(trees, chosen, counts, strict=True)
    ]
    _widen(files)
    if columns is not None and all(map(_are_plain, files, chosen)):
        return None
    cells = Chain([Beside(list(file.values()), list(file)) for file in files], [tree.where for tree in trees])
    return with_genes(cells, trees[0])


def with_genes(opened: Opened, tree: Tree) -> Opened:
    """Have the columns with a value for each gene say which genes those are, if the file is AnnData."""
    names = {name for source in sources_in(opened) for name, field in source.schema.items() if len(field.shape) == 1}
    tables = {name: table for name in names if (table := layout.genes_of(name.lstrip("/"), Address("raw/X")))}
    if not tables or not layout.is_anndata(tree):
        return opened
    axes = {}
    for table in set(tables.values()):
        stored = table if tree.element(table) else "raw.var"  # as it was up to anndata 0.6
        axes[table] = gene_axes(values_of(tree, layout.index_of(tree, stored)))
    return label(opened, {name: axes[table] for name, table in tables.items()})


def _choose(tree: Tree, columns: Sequence[str] | None) -> dict[str, Address] | None:
    """Return None if the columns are stored arrays of which some are not by cell, such as `X/data` or `var/_index`."""
    if not layout.is_anndata(tree):
        raise DataError(f"{tree.where} is not AnnData, and the first of the files is; open them apart")
    usual, others = layout.columns_in(tree)
    if columns is None:
        return usual
    offered = usual | others
    if not offered.keys() >= set(columns) and all(_is_array(tree, name.lstrip("/")) for name in columns):
        return None
    require_columns(columns, offered, tree.where)
    return {name: offered[name] for name in columns}


def _cells_in(tree: Tree) -> int:
    index = layout.index_of(tree, "obs")
    shape = layout.required(tree, index.path).shape
    return shape[0] if shape else len(source_of(tree, layout.NAMES, index))


def _is_array(tree: Tree, name: str) -> bool:
    if (element := tree.element(name)) is not None:
        return element.shape is not None
    path, _, field = name.rpartition("/")
    return (records := tree.element(path)) is not None and field in records.fields


def _are_plain(sources: Mapping[str, ColumnSource], addresses: Mapping[str, Address]) -> bool:
    return all(
        name == str(addresses[name]) and (isinstance(source, Loaded) or not isinstance(source, Wrapper))
        for name, source in sources.items()
    )


def _sources(tree: Tree, addresses: Mapping[str, Address], cells: int, all_cells: int) -> dict[str, ColumnSource]:
    sources = {name: source_of(tree, name, address, all_cells) for name, address in addresses.items()}
    for name, source in sources.items():
        if len(source) != cells:
            raise DataError(
                f"{name!r} in {tree.where} has {len(source):,} rows, and obs has {cells:,}; write the file again"
            )
    return sources


def _widen(files: Sequence[dict[str, ColumnSource]]) -> None:
    """Give each column of numbers the dtype that holds those of every file, as `anndata.concat` does."""
    for name in files[0]:
        having = [file for file in files if name in file and len(file[name])]
        dtypes = {file[name].schema[name].dtype for file in having}
        if len(dtypes) > 1 and all(dtype.kind in "iuf" for dtype in dtypes):
            common = np.result_type(*dtypes)
            for file in having:
                file[name] = file[name] if file[name].schema[name].dtype == common else Widened(file[name], common)


def _require_same_genes(trees: Sequence[Tree], chosen: Sequence[Mapping[str, Address]]) -> None:
    """Only the first file's genes are kept meanwhile, however many files there are."""
    first: dict[bool, tuple[str, list[Any]]] = {}
    for tree, addresses in zip(trees, chosen, strict=True) if len(trees) > 1 else ():
        for table in filter(None, dict.fromkeys(map(layout.genes_of, addresses, addresses.values()))):
            genes = values_of(tree, layout.index_of(tree, table))
            genes = genes if isinstance(genes, list) else genes.tolist()
            where, known = first.setdefault(table == "var", (tree.where, genes))
            if genes != known:
                raise DataError(
                    f"the genes of {where} and {tree.where} differ{'' if table == 'var' else ' in raw'}: "
                    f"{_difference(known, genes)}; give the files the same var_names in the same order, as with "
                    "adata[:, genes], or join them with anndata.concat"
                )


def _difference(first: Sequence[Any], second: Sequence[Any]) -> str:
    counts = f"they have {len(first):,} and {len(second):,}"
    for which, own, other in (("first", first, set(second)), ("second", second, set(first))):
        if only := [gene for gene in own if gene not in other]:
            return f"{counts}, and only the {which} has {listing(map(repr, only), 3)}"
    if len(first) != len(second):
        return counts
    at = next(at for at, (one, other) in enumerate(zip(first, second, strict=True)) if one != other)
    return f"they are in another order, as gene {at} is {first[at]!r} in the first and {second[at]!r} in the second"
