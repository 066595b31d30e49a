"""A dataset decoded once into local files, under a name that changes whenever its rows could."""

import logging
import os
from collections.abc import Iterable
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from stoker.columns.arrays import Indices
from stoker.columns.schema import Batch
from stoker.dataset.cache_check import Rerun
from stoker.dataset.cache_entries import current_entry
from stoker.dataset.cache_inputs import Inputs, inputs_of
from stoker.engine.options import Workers
from stoker.engine.scan import batch_rows, scan
from stoker.errors import DataError
from stoker.sources.cache.cells import VERSION
from stoker.sources.cache.read import read_cache
from stoker.sources.cache.write import write_cache
from stoker.storage.atomic import open_or_make
from stoker.storage.paths import PathLike
from stoker.views.columns import ColumnView
from stoker.views.leaf import Leaf
from stoker.views.opened import view_from
from stoker.views.request import Context, Request
from stoker.views.splitting import is_part
from stoker.views.user_code import Transform, UserCode, UserObject
from stoker.views.view import View, Vocabularies
from stoker.views.vocabularies import vocabularies

log = logging.getLogger("stoker")


class Origin(NamedTuple):
    """What the files do not know about the dataset that they were made from."""

    gaps: Indices
    seams: Indices
    overlaps: bool
    hides_split: bool
    vocabularies: Vocabularies

    @staticmethod
    def of(view: View) -> "Origin":
        return Origin(view.gaps, view.seams, view.overlaps, is_part(view), vocabularies(view))


class Cached(ColumnView):
    def __init__(self, child: View, origin: Origin) -> None:
        super().__init__(child)
        self.schema, self._origin = child.schema, origin
        self.gaps, self.seams, self.overlaps, self.hides_split, _ = origin

    def _inner(self, request: Request) -> Request:
        return request

    def pruned(self, wanted: frozenset[str]) -> View:
        kept = {name: codes for name, codes in self._origin.vocabularies.items() if name in wanted}
        return Cached(self.child.pruned(wanted), self._origin._replace(vocabularies=kept))

    def vocabularies(self, inherited: Vocabularies) -> Vocabularies:
        return self._origin.vocabularies


def cached(root: View, folder: PathLike, key: str | None, workers: Workers) -> View:
    name, unknown = _name(root, key)
    size = batch_rows(root)

    def fill(scratch: str) -> None:
        log.info("caching %d rows in %s", root.count, folder)
        batches: Iterable[Batch] = scan(root, size=size, workers=workers, label="Caching")
        if not root.count:
            batches = [root.read_whole(Request.of(np.zeros(0, np.int64), Context()))]
        write_cache(scratch, batches, typed=root.schema is not None)
        if _name(root, key)[0] != name:
            raise DataError("the data changed while it was being cached; open it again once it is still")

    def open_folder(path: str) -> View:
        view = view_from(read_cache(path))
        if view.count != root.count:
            raise DataError(f"{path} has {view.count} rows, not {root.count}")
        return view

    path = os.path.join(os.path.abspath(os.path.expanduser(folder)), name)
    if not unknown:
        return Cached(open_or_make(path, open_folder, fill), Origin.of(root))
    entry = current_entry(path, lambda: _inputs(unknown), Rerun(root, size), open_folder, fill)
    return Cached(entry, Origin.of(root))


def _inputs(views: list[View]) -> Inputs:
    """Digest what the user's code in these views reaches. Objects and servers may have data that no digest covers."""
    code, opaque = list[object](), False
    for view in views:
        if isinstance(view, Transform):
            # One of Stoker's own steps has its arguments in the entry's name.
            code += [] if view.recipe is view.function else [view.function]
        elif isinstance(view, Leaf) and not view.is_trusted:
            code.append(view.source)
        else:
            code += [view.thing] if isinstance(view, UserObject) else []
            opaque = True
    found = inputs_of(code)
    return Inputs(found.digests, found.opaque or opaque)


def _name(root: View, key: str | None) -> tuple[str, list[View]]:
    """Return the name that the dataset's entries start with, and the views whose changes it does not follow."""
    unknown = []
    summary = blake2b(ascii((VERSION, key)).encode(), digest_size=16)
    for view in root.walk():
        if isinstance(view, Transform) and view.random:
            raise ValueError("a random map draws afresh in each epoch, so it cannot be cached; apply it after cache")
        version = view.version() if isinstance(view, Leaf) else None if isinstance(view, UserCode) else ""
        if version is None and key is None:
            raise ValueError(
                f"Stoker cannot tell when {view} changes, so the cache could go stale; pass key=, such as "
                f'"v1", and change it whenever that {"code" if isinstance(view, Transform) else "data"} does'
            )
        if version is None:
            unknown.append(view)
        schema = view.schema and [(name, field.dtype.descr, field.shape) for name, field in view.schema.items()]
        summary.update(ascii((view.kind, view.count, len(view.children), schema, view.recipe, version)).encode())
    return summary.hexdigest(), unknown
