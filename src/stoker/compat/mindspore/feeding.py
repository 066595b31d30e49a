"""A model's epochs, from a pipeline or from a `Loader`."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from stoker import arguments
from stoker.compat.mindspore.datasets import Dataset
from stoker.compat.mindspore.flow import Flow, Items, flow_of
from stoker.compat.mindspore.values import Row
from stoker.dataset.stream import stream_in
from stoker.delivery.base import Delivery
from stoker.delivery.choice import delivery_for
from stoker.loader import Loader

_EMPTY = "the dataset is empty; give it rows, or use a smaller batch_size or keep the remainder"


@dataclass(frozen=True)
class Target:
    """What the network wants its arguments as. `convert` is for a framework that Stoker does not deliver to."""

    output: str
    device: Any = None
    convert: Callable[[Any], Any] | None = None


def checked_data(name: str, data: Any) -> None:
    if not isinstance(data, Dataset | Loader):
        raise TypeError(
            f"{name} must be a dataset of {__package__} or a stoker.Loader, not {arguments.name_of(data)}; "
            "give a stoker.Dataset to a Loader or to StokerDataset, and other rows to GeneratorDataset"
        )


def known_size(data: Dataset | Loader) -> int | None:
    """The steps in a pass, if nothing has to be read to tell."""
    if isinstance(data, Dataset):
        size: int | None = vars(data).get("_size", data._op.size)
        return size
    return None if stream_in(data._options.maker.root) else len(data)


class Feeder:
    """Each `epoch()` is one pass, or else `steps` steps from where the one before stopped."""

    def __init__(
        self, data: Dataset | Loader, epochs: range, steps: int | None, sink: bool, target: Target, seed: int
    ) -> None:
        if isinstance(data, Dataset) and data._op.endless:
            steps = steps or len(data)
        size = known_size(data)
        if size == 0:
            raise ValueError(_EMPTY)
        self.size, self._steps, self._convert = steps or size, steps, target.convert
        first, skip = epochs.start, 0
        if steps and first and isinstance(data, Dataset):
            first, skip = (0, first * steps) if data._op.endless else divmod(first * steps, len(data) or 1)
        passes = len(epochs) if not steps else sys.maxsize // 2
        if isinstance(data, Loader):
            self._flow = _loader_flow(data, None if steps else passes, sink, target)
        else:
            where = {"output": target.output, "device": target.device}
            self._flow = flow_of(data._op, seed, range(first, first + passes), ahead=sink, skip=skip, **where)
        self._rows_in_pass = skip

    def epoch(self) -> Iterator[Row]:
        rows = islice(self._rows(), self._steps)
        return rows if self._convert is None else map(self._convert, rows)

    def _rows(self) -> Iterator[Row]:
        while True:
            if (row := self._flow.next()) is not None:
                self._rows_in_pass += 1
                yield row
                continue
            count, self._rows_in_pass = self._rows_in_pass, 0
            if not count:
                raise ValueError(_EMPTY)
            if not self._steps:
                self.size = count
                return

    def close(self) -> None:
        self._flow.close()


def _loader_flow(loader: Loader, passes: int | None, sink: bool, target: Target) -> Flow:
    """A twin of the loader does the work, as the device and the run's length are not among the loader's options."""
    if not loader._finalizer.alive:
        raise RuntimeError("the loader is closed; make a new one, and give it this one's state_dict() to go on")
    options, twin = loader._options, object.__new__(Loader)
    late = Delivery()
    if options.output != "jax" or target.device is not None:
        delivery = delivery_for(target.output, options.device if target.device is None else target.device)
        maker = copy(options.maker)
        vars(maker).update(vars(options.maker))
        maker.delivery, late = (late, delivery) if delivery.travels and not sink else (delivery, late)
        options = replace(options, maker=maker)
    if sink and options.workers is None and options.maker.has_object:
        options = replace(options, workers=1)
    streams = stream_in(options.maker.root) is not None
    cursor = copy(loader._cursor)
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
            theirs._loaded, theirs._loop, loader._lanes = False, None, twin._lanes
            batch = late.arrive(late.batch(batch))
            yield list(batch.values() if isinstance(batch, Mapping) else batch if _is_row(batch) else [batch])
            if not ours.row:
                break
        theirs.start_epoch(ours.epoch)
        yield None


def _is_row(batch: Any) -> bool:
    return isinstance(batch, tuple) or (isinstance(batch, list) and not isinstance(batch[0], str | bytes))
