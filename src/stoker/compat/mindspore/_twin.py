"""A user's `Loader` as a flow. Nothing else in this package depends on what is inside a loader."""

from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from typing import Any

from stoker.compat.mindspore._flow import Flow, Items
from stoker.delivery.base import Delivery
from stoker.delivery.choice import delivery_for
from stoker.loader.loader import Loader
from stoker.views.stream import stream_in


def loader_flow(loader: Loader, passes: int | None, sink: bool, output: str, device: Any) -> Flow:
    """A twin of the loader does the work, as the device and the run's length are not among the loader's options."""
    if not loader._finalizer.alive:
        raise RuntimeError("the loader is closed; make a new one, and give it this one's state_dict() to go on")
    options, twin = loader._options, object.__new__(Loader)
    late = Delivery()
    if options.output != "jax" or device is not None:
        delivery = delivery_for(output, options.device if device is None else device)
        builder = copy(options.builder)
        vars(builder).update(vars(options.builder))
        builder.delivery, late = (late, delivery) if delivery.travels and not sink else (delivery, late)
        options = replace(options, builder=builder)
    if sink and options.workers is None and options.builder.has_object:
        options = replace(options, workers=1)
    streams = stream_in(options.builder.root) is not None
    loader._cursor.settle_look()
    cursor = copy(loader._cursor)
    cursor._may_look = False
    # A loader goes on from the middle of an epoch only if it is endless or has just been given a state.
    cursor._loaded, cursor._loop, cursor._owes_empty_pass = cursor._loaded or cursor.epochs is None, None, False
    if cursor.row and not cursor._loaded:
        cursor.start_epoch(cursor.epoch + 1)
    cursor.epochs = 1 if streams else passes
    twin.__setstate__(loader.__getstate__() | {"_options": options, "_cursor": cursor})
    loader._jumped()
    items = _loader_items(loader, twin, streams, late)

    def close() -> None:
        with suppress(ValueError):
            items.close()
        twin.close()
        late.close()

    return Flow(items.__next__, close)


def _loader_items(loader: Loader, twin: Loader, streams: bool, late: Delivery) -> Items:
    """The user's loader follows step by step, so a callback can save its state."""
    theirs, ours, loop = loader._cursor, twin._cursor, iter(twin)
    while True:
        for batch in iter(twin) if streams else loop:
            theirs.load(ours.state(None))
            theirs._loaded, theirs._may_look, theirs._loop, loader._lanes = False, False, None, twin._lanes
            batch = late.arrive(late.batch(batch))
            yield list(batch.values() if isinstance(batch, Mapping) else batch if _is_row(batch) else [batch])
            if not ours.row:
                break
        theirs.start_epoch(ours.epoch)
        yield None


def _is_row(batch: Any) -> bool:
    return isinstance(batch, tuple) or (isinstance(batch, list) and not isinstance(batch[0], str | bytes))
