"""Reading a user's `Loader` for a model."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from stoker.compat.mindspore._reading import Items, RowReader
from stoker.delivery.base import Delivery
from stoker.delivery.choice import delivery_for
from stoker.engine.flows.planner import FlowPlanner
from stoker.loader.loader import Loader


def reader_for_loader(loader: Loader, passes: int | None, sink: bool, output: str, device: Any) -> RowReader:
    """Return a reader of a copy of the loader, as the model decides the device and the number of epochs."""
    options = loader._options
    builder, workers, in_loop = options.builder, options.workers, Delivery()
    if options.output != "jax" or device is not None:
        ahead = delivery_for(output, options.device if device is None else device)
        if ahead.travels and not sink:
            ahead, in_loop = in_loop, ahead
        builder = builder.over(builder.root, ahead)
    if sink and workers is None and builder.has_object:
        workers = 1
    is_stream = not builder.root.numbering.has_length
    if isinstance(loader._pipeline.planner, FlowPlanner) and loader.world_size > 1:
        if passes is not None:
            raise ValueError(
                f"these rows are made on the fly, so the {loader.world_size} ranks could end on different steps; "
                "cache the dataset, or to train, count the steps with dataset_sink_mode=True and sink_size="
            )
        is_stream = False
    copy = loader._copy(builder=builder, workers=workers, epochs=1 if is_stream else passes)
    items = _items(loader, copy, is_stream, in_loop)

    def close() -> None:
        with suppress(ValueError):
            items.close()
        copy.close()
        in_loop.close()

    return RowReader(items.__next__, close)


def _items(loader: Loader, copy: Loader, is_stream: bool, delivery: Delivery) -> Items:
    """Yield the copy's batches as rows. The user's loader follows step by step, so a callback can save its state."""
    loop, following = iter(copy), False
    while True:
        for batch in iter(copy) if is_stream else loop:
            if not following:
                # A jump ends any loop of its own, and makes it forget a state that it was given.
                loader.set_epoch(copy.epoch + 1)
                following = True
            epoch_ended = _follow(loader, copy)
            batch = delivery.arrive(delivery.batch(batch))
            yield list(batch.values() if isinstance(batch, Mapping) else batch if _is_row(batch) else [batch])
            if epoch_ended:
                break
        loader.set_epoch(copy.epoch)
        yield None


def _follow(loader: Loader, copy: Loader) -> bool:
    """Move the loader as if it had delivered the copy's batch, and return whether that ended an epoch."""
    place, new = loader._cursor, copy._cursor
    place.epoch, place.row, place.cuts, place.strands = new.epoch, new.row, new.cuts, new.strands
    loader._lanes = copy._lanes
    return not new.row


def _is_row(batch: Any) -> bool:
    return isinstance(batch, tuple) or (isinstance(batch, list) and not isinstance(batch[0], str | bytes))
