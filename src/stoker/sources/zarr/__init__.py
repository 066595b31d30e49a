"""Zarr stores of version 2 and 3, and zarr-python's open arrays and groups."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from stoker.columns.arrays import Array
from stoker.errors import DataError
from stoker.sources import containers
from stoker.sources.anndata import open_anndata, with_genes
from stoker.sources.containers import Member
from stoker.sources.dimensions import SameGrid, grid_of, require_along, require_name
from stoker.sources.groups import choose_splits, choose_tables
from stoker.sources.opened import Opened
from stoker.sources.series import Chosen, may_be_chosen
from stoker.sources.zarr.arrays import Foreign, Local
from stoker.sources.zarr.codecs import library
from stoker.sources.zarr.labels import decoding_of, labels_of
from stoker.sources.zarr.source import ZarrArray, open_chosen, refuse_pickles
from stoker.sources.zarr.stores import Folder, Node, Zipped, node_at, store_at
from stoker.sources.zarr.tree import ZarrTree


class _Choice(NamedTuple):
    """What the user has asked of each store."""

    columns: Sequence[str] | None = None
    split: str | None = None
    dim: str | None = None
    same_grid: SameGrid | None = None
    decode_cf: bool = True


def open_zarr(
    paths: Sequence[str],
    columns: Sequence[str] | None,
    *,
    split: str | None = None,
    dim: str | None = None,
    decode_cf: bool = True,
    allow_pickle: bool = False,
) -> Opened:
    """Open arrays as columns, or the cells of AnnData as rows.

    Where arrays have named dimensions, `dim` is the one that is the rows, and `decode_cf` says whether their attributes
    are applied, as xarray applies them.
    """
    require_name(dim)
    if not isinstance(decode_cf, bool):
        raise TypeError(f"decode_cf must be True or False, not {decode_cf!r}")
    if split is not None and not isinstance(split, str):
        raise TypeError(f'split must be a name such as "train", or "all", not {split!r}')
    library()
    roots = list(map(_root_of, paths))
    trees = [ZarrTree(root, allow_pickle) for root in roots]
    if dim is None and roots[0].is_group() and (cells := open_anndata(trees, columns, split)) is not None:
        return cells
    stores, choice = [], _Choice(columns, split, dim, SameGrid() if len(paths) > 1 else None, decode_cf)
    for path, root in zip(paths, roots, strict=True):
        if root.is_group():
            stores += _choose_below(root, choice)
        elif split in (None, "all"):
            stores.append(_alone(Local(root, "data"), dim))
        else:
            raise ValueError(f"{path} is one array and has no split {split!r}; leave split out")
    opened = _open(stores, allow_pickle, decode_cf, dim)
    return opened if columns is None or not roots[0].is_group() else with_genes(opened, trees[0])


def _root_of(path: str) -> Node:
    if (root := node_at(store_at(path), "")) is None:
        raise DataError(f"{path} is no Zarr store: it has no zarr.json, .zarray or .zgroup; check the path")
    return root


def holds_columns(obj: Any) -> bool:
    return isinstance(obj, library().Group)


def adapt_table(group: Any) -> Opened:
    try:
        if node := _node_of(group):
            if (cells := open_anndata([ZarrTree(node, False)], None, None)) is not None:
                return cells
            chosen = _choose_below(node, _Choice())
        else:
            members = sorted(group.members(max_depth=None), key=lambda member: member[0].split("/"))
            arrays = {name: Foreign(member, name) for name, member in members if not holds_columns(member)}
            chosen = _choose(f"a Zarr {type(group.store).__name__}", arrays, list(arrays), _Choice())
    except DataError as error:
        error.add_note('from an open group, choose arrays with from_arrays({"x": group["x"], ...})')
        raise
    return _open(chosen, False)


def adapt_column(name: str, array: Any) -> Opened:
    if not isinstance(array, library().Array):
        raise TypeError(f"column {name!r} must be a zarr.Array, not {type(array).__name__}; choose one array for it")
    if not array.shape:
        raise TypeError(f"column {name!r} has no rows to index; give an array with at least one axis")
    node = _node_of(array)
    one = Local(node, name) if node else Foreign(array, name)
    return _open([Chosen(one.where, {name: one}, {name: {name: None}})], False)


def _node_of(obj: Any) -> Node | None:
    """Return where an open array or group lies, if its chunks can be read from the files."""
    storage, store, prefix = library("zarr.storage"), obj.store, f"{obj.path}/" if obj.path else ""
    if type(store) is storage.LocalStore:
        return node_at(Folder(os.path.abspath(store.root)), prefix)
    if type(store) is storage.ZipStore and store.read_only:
        return node_at(Zipped(os.path.abspath(store.path)), prefix)
    return None


def _open(
    stores: Sequence[Chosen[ZarrArray]], allow_pickle: bool, decode_cf: bool = True, dim: str | None = None
) -> Opened:
    for array in (array for store in stores for array in store.arrays.values()):
        refuse_pickles(array, allow_pickle)
    return open_chosen(stores, decode_cf, dim)


def _alone(array: Local, dim: str | None) -> Chosen[ZarrArray]:
    if not array.shape:
        raise DataError(f"{array.where} holds a single value and no rows; save it with at least one axis")
    if dim is not None:
        require_along(array.where, array.name, labels_of(array), dim)
    fields: dict[str, str | None] = {field: field for field in array.dtype.names or ()}
    return Chosen(array.where, {array.name: array}, {array.name: fields or {array.name: None}})


def _choose_below(group: Node, choice: _Choice) -> list[Chosen[ZarrArray]]:
    nodes = {node.prefix[len(group.prefix) : -1]: node for node in group.arrays()}
    wanted = {name for name in nodes if may_be_chosen(name, choice.columns)}
    if choice.split is not None:
        splits = choose_splits(group.store.path, dict.fromkeys(nodes, Member(0)), choice.split, False)
        wanted = {path for paths in splits for name, path in paths.items() if may_be_chosen(name, choice.columns)}
    return _choose(group.store.path, {name: Local(nodes[name], name) for name in wanted}, list(nodes), choice)


def _choose(
    where: str, arrays: Mapping[str, ZarrArray], names: Sequence[str], choice: _Choice
) -> list[Chosen[ZarrArray]]:
    columns, split, dim, same_grid, decode_cf = choice
    members = dict.fromkeys(names, Member(0))
    for name, array in arrays.items():
        own = labels_of(array) if columns is None or dim is not None else None
        members[name] = Member(None, labels=own)
        if array.shape:
            members[name] = Member(array.shape[0], array.dtype.names or (), "", len(array.shape), own)
    labels, chosen = containers.labels_of(members), []
    lengths = {name: member.rows for name, member in members.items() if member.rows is not None}
    for table in choose_tables(where, members, columns, split, dim=dim):
        if same_grid is not None and columns is None and table.keys() <= labels.keys():
            for name in grid_of(labels, table):
                same_grid.check(where, name, _coordinate(arrays[name], decode_cf))
            if dim is None:
                same_grid.check_dates(
                    where,
                    labels,
                    table,
                    lambda name: cast(Local, arrays[name]).single(),
                    lambda name: _coordinate(arrays[name], decode_cf),
                )
        omitted = []
        if columns is None and split is None and dim is None and len(set(lengths.values())) == 1:
            # Release 0.2.0 read these as columns, as they are as long as the others, and its states count them.
            omitted = [name for name in lengths if name not in table]
            table = {name: table.get(name, {name: None}) for name in lengths}
        chosen.append(Chosen(where, {name: arrays[name] for name in table}, table, omitted))
    return chosen


def _coordinate(array: ZarrArray, decode_cf: bool) -> Array:
    refuse_pickles(array, False)
    array.fill([(0, stored := np.empty(array.shape, array.dtype))])
    return decoding_of(array).of(stored) if decode_cf else stored
