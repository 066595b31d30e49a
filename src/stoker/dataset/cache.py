"""A dataset decoded once into local files, under a name that changes whenever its rows could."""

import logging
import os
from hashlib import blake2b

import numpy as np

from stoker.columns.arrays import Indices
from stoker.columns.schema import Batch
from stoker.dataset.leaf import Leaf
from stoker.dataset.node import Node
from stoker.dataset.opened import node_from
from stoker.dataset.request import Context, Request
from stoker.dataset.scan import scan
from stoker.dataset.user_code import Transform, UserCode
from stoker.dataset.views import View
from stoker.errors import DataError
from stoker.sources.cache.cells import VERSION
from stoker.sources.cache.read import read_cache
from stoker.sources.cache.write import write_cache
from stoker.storage.atomic import open_or_make
from stoker.storage.paths import PathLike

log = logging.getLogger("stoker")


class Cached(View):
    """The files know nothing of the gaps in the subset that they were made from."""

    def __init__(self, child: Node, gaps: Indices) -> None:
        super().__init__(child)
        self.schema, self.gaps = child.schema, gaps

    def _read(self, request: Request) -> Batch:
        return self.child.read(request)

    def pruned(self, wanted: frozenset[str]) -> Node:
        return Cached(self.child.pruned(wanted), self.gaps)


def cached(root: Node, folder: PathLike, key: str | None) -> Node:
    name = _name(root, key)

    def fill(scratch: str) -> None:
        log.info("caching %d rows in %s", root.count, folder)
        batches = scan(root, None) if root.count else [root.read_whole(Request.of(np.zeros(0, np.int64), Context()))]
        write_cache(scratch, batches, typed=root.schema is not None)
        if _name(root, key) != name:
            raise DataError("the data changed while it was being cached; open it again once it is still")

    def open_folder(path: str) -> Node:
        node = node_from(read_cache(path))
        if node.count != root.count:
            raise DataError(f"{path} has {node.count} rows, not {root.count}")
        return node

    path = os.path.join(os.path.abspath(os.path.expanduser(folder)), name)
    return Cached(open_or_make(path, open_folder, fill), root.gaps)


def _name(root: Node, key: str | None) -> str:
    summary = blake2b(ascii((VERSION, key)).encode(), digest_size=16)
    for node in root.walk():
        if isinstance(node, Transform) and node.random:
            raise ValueError("a random map draws afresh in each epoch, so it cannot be cached; apply it after cache")
        version = node.version() if isinstance(node, Leaf) else None if isinstance(node, UserCode) else ""
        if version is None and key is None:
            raise ValueError(
                f"Stoker cannot tell when {node} changes, so the cache could go stale; pass key=, such as "
                f'"v1", and change it whenever that {"code" if isinstance(node, Transform) else "data"} does'
            )
        schema = node.schema and [(name, field.dtype.descr, field.shape) for name, field in node.schema.items()]
        summary.update(ascii((node.kind, node.count, len(node.children), schema, node.recipe, version)).encode())
    return summary.hexdigest()
