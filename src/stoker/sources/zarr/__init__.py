"""Zarr stores of version 2 and 3, and zarr-python's open arrays and groups."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from stoker.errors import DataError
from stoker.sources.containers import Member
from stoker.sources.groups import choose_splits, choose_tables
from stoker.sources.npy import pickle_refusal
from stoker.sources.opened import Opened
from stoker.sources.series import Chosen, may_be_chosen
from stoker.sources.zarr.arrays import Foreign, Local
from stoker.sources.zarr.codecs import library
from stoker.sources.zarr.source import ZarrArray, open_chosen
from stoker.sources.zarr.stores import Folder, Node, Zipped, node_at, store_at


def open_zarr(
    paths: Sequence[str],
    columns: Sequence[str] | None,
    *,
    split: str | None = None,
    decode_cf: bool = True,
    allow_pickle: bool = False,
) -> Opened:
    """`decode_cf` says whether the attributes of arrays with named dimensions are applied, as xarray applies them."""
    if not isinstance(decode_cf, bool):
        raise TypeError(f"decode_cf must be True or False, not {decode_cf!r}")
    if split is not None and not isinstance(split, str):
        raise TypeError(f'split must be a name such as "train", or "all", not {split!r}')
    library()
    stores = []
    for path in paths:
        root = node_at(store_at(path), "")
        if root is None:
            raise DataError(f"{path} is no Zarr store: it has no zarr.json, .zarray or .zgroup; check the path")
        if root.is_group():
            stores += _choose_below(root, columns, split)
        elif split in (None, "all"):
            stores.append(_alone(Local(root, "data")))
        else:
            raise ValueError(f"{path} is one array and has no split {split!r}; leave split out")
    return _open(stores, allow_pickle, decode_cf)


def holds_columns(obj: Any) -> bool:
    return isinstance(obj, library().Group)


def adapt_table(group: Any) -> Opened:
    try:
        if node := _node_of(group):
            chosen = _choose_below(node, None, None)
        else:
            members = sorted(group.members(max_depth=None), key=lambda member: member[0].split("/"))
            arrays = {name: Foreign(member, name) for name, member in members if not holds_columns(member)}
            chosen = _choose(f"a Zarr {type(group.store).__name__}", arrays, list(arrays), None, None)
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


def _open(stores: Sequence[Chosen[ZarrArray]], allow_pickle: bool, decode_cf: bool = True) -> Opened:
    for array in (array for store in stores for array in store.arrays.values()):
        if array.runs_code and not allow_pickle:
            raise DataError(f"{pickle_refusal(f'{array.name!r} in {array.where}')} to stoker.open")
    return open_chosen(stores, decode_cf)


def _alone(array: Local) -> Chosen[ZarrArray]:
    if not array.shape:
        raise DataError(f"{array.where} holds a single value and no rows; save it with at least one axis")
    fields: dict[str, str | None] = {field: field for field in array.dtype.names or ()}
    return Chosen(array.where, {array.name: array}, {array.name: fields or {array.name: None}})


def _choose_below(group: Node, columns: Sequence[str] | None, split: str | None) -> list[Chosen[ZarrArray]]:
    nodes = {node.prefix[len(group.prefix) : -1]: node for node in group.arrays()}
    wanted = {name for name in nodes if may_be_chosen(name, columns)}
    if split is not None:
        splits = choose_splits(group.store.path, dict.fromkeys(nodes, Member(0)), split, False)
        wanted = {path for paths in splits for name, path in paths.items() if may_be_chosen(name, columns)}
    return _choose(group.store.path, {name: Local(nodes[name], name) for name in wanted}, list(nodes), columns, split)


def _choose(
    where: str, arrays: Mapping[str, ZarrArray], names: Sequence[str], columns: Sequence[str] | None, split: str | None
) -> list[Chosen[ZarrArray]]:
    members = dict.fromkeys(names, Member(0))
    for name, array in arrays.items():
        members[name] = (
            Member(array.shape[0], array.dtype.names or (), axes=len(array.shape)) if array.shape else Member(None)
        )
    tables = choose_tables(where, members, columns, split)
    return [Chosen(where, {name: arrays[name] for name in fields}, fields) for fields in tables]
