"""A dataset decoded once into local files, under a name that changes whenever its rows could.

It is made in parts, each named by all that its own rows depend on, and then the parts are joined into one entry. So a
run that was killed, another rank and an entry of fewer shards all leave parts that need not be made again.
"""

import logging
import os
from contextlib import closing, suppress

import numpy as np

from stoker.dataset.cache.batches import Batching
from stoker.dataset.cache.check import Rerun
from stoker.dataset.cache.entries import Entries
from stoker.dataset.cache.joining import join
from stoker.dataset.cache.names import Names
from stoker.dataset.cache.view import Cached
from stoker.dataset.cache.work import Work
from stoker.engine.options import Workers
from stoker.engine.scan import progress
from stoker.errors import DataError
from stoker.messages import warn
from stoker.sources.cache.parts import Damaged
from stoker.storage.atomic import locked
from stoker.storage.paths import PathLike
from stoker.support.launchers import find_place
from stoker.views.flow_mix import mix_in
from stoker.views.flows import base_of
from stoker.views.listed import reordered
from stoker.views.stream import is_iterable_dataset, stream_in
from stoker.views.unlisted import unlisted
from stoker.views.view import View

log = logging.getLogger("stoker")


def cached(root: View, folder: PathLike, key: str | None, workers: Workers) -> View:
    _require_cacheable(root, key)
    folder = os.path.abspath(os.path.expanduser(folder))
    # A list of files is cached in natural order, unless a `flat_map` would blend rows that the list keeps apart.
    view, order = unlisted(root)
    batching = Batching(view)
    if order is not None and not batching.is_exact and not np.isin(order.starts, batching.shards).all():
        batching, order = Batching(root), None
    entry = _entry(batching, folder, key, workers)
    return entry if order is None else reordered(entry, entry.made_from(order))


def _require_cacheable(root: View, key: str | None) -> None:
    if root.varies or mix_in(root) is not None:
        raise ValueError(
            "mix, resample and random patches draw other rows in each epoch, so cache must come before them; "
            "cache each of the parts, and mix or resample what that returns"
        )
    if (stream := stream_in(base_of(root))) is None:
        return
    if key is None:
        raise TypeError(
            f'{stream} is a stream, and Stoker cannot tell when its rows change; pass key=, such as "v1", and change '
            "it whenever they do"
        )
    if stream.sharded and is_iterable_dataset(stream.thing):
        raise ValueError(f"{stream} gives each rank only its own rows, and a cache has them all; cache it unsplit")
    stream.require_stated(find_place().world_size)


def _entry(batching: Batching, folder: str, key: str | None, workers: Workers) -> Cached:
    names, rerun = Names(batching.root, key), Rerun(batching)
    entries = Entries(folder, names, now := names.inputs(), rerun)
    if (entry := entries.find()) is not None:
        return entry
    if rerun.is_unsteady():
        warn(
            f"the rows differ each time that they are made, so no entry in {folder} can be shown to be current, and "
            "every run makes another; seed the draws by row, or make them after cache"
        )
    log.info("caching in %s", folder)
    os.makedirs(folder, exist_ok=True)
    with closing(Work(folder, names, now, rerun, entries.rejected)) as work:
        while True:
            with progress(None if batching.is_stream else "Caching", batching.base.count) as show:
                work.make_missing(workers, show)
            if Names(batching.root, key).entry != names.entry:
                work.discard()
                raise DataError("the data changed while it was being cached; open it again once it is still")
            with locked(entries.stem, quiet=True):
                if (entry := entries.find(is_new=True)) is not None:
                    return entry
                entries.discard_damaged()
                if (holders := work.holders_of_parts()) is None:
                    continue
                with suppress(Damaged):  # that part is made again
                    return entries.open(join(work, holders, entries.stem))
