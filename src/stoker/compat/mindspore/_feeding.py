"""A model's epochs, from a pipeline or from a `Loader`."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from stoker import messages
from stoker.compat.mindspore._datasets import Dataset
from stoker.compat.mindspore._loaders import reader_for_loader
from stoker.compat.mindspore._reading import reader_for
from stoker.compat.mindspore._values import Row
from stoker.dataset.dataset import view_of
from stoker.loader.loader import Loader
from stoker.views.flow_mix import mix_in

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
            f"{name} must be a dataset of {__package__} or a stoker.Loader, not {messages.name_of(data)}; "
            "give a stoker.Dataset to a Loader or to StokerDataset, and other rows to GeneratorDataset"
        )


def check_in_order(data: Dataset | Loader) -> None:
    """Raise if predictions could not be matched to the rows that they are for."""
    if isinstance(data, Dataset):
        fix = "give its source shuffle=False, and leave out shuffle() and random samplers" * data._op.shuffled
    elif data._options.shuffle is not None or data._options.skip_errors or not isinstance(data.batch_size, int):
        fix = "give the loader a number as batch_size, shuffle=False and skip_errors=0"
    elif mix_in(view_of(data.dataset)) is not None:
        fix = "predict on each part of the mix"
    else:
        fix = ""
    if fix:
        raise ValueError(f"predict joins its outputs as they come, and these rows do not come in order; {fix}")


def known_size(data: Dataset | Loader) -> int | None:
    """Return the number of steps in a pass, if nothing has to be read to tell."""
    if isinstance(data, Dataset):
        size: int | None = vars(data).get("_size", data._op.size)
        return size
    return len(data) if view_of(data.dataset).numbering.has_length else None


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
            self._reader = reader_for_loader(data, None if steps else passes, sink, target.output, target.device)
        else:
            where = {"output": target.output, "device": target.device}
            self._reader = reader_for(data._op, seed, range(first, first + passes), ahead=sink, skip=skip, **where)
        self._rows_in_pass = skip

    def epoch(self) -> Iterator[Row]:
        rows = islice(self._rows(), self._steps)
        return rows if self._convert is None else map(self._convert, rows)

    def _rows(self) -> Iterator[Row]:
        while True:
            if (row := self._reader.next()) is not None:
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
        self._reader.close()
