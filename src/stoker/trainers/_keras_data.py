"""A loader as the `PyDataset` that Keras takes."""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from stoker import arguments
from stoker.loader.loader import Loader
from stoker.trainers._checks import is_flow, length_of
from stoker.trainers._flows import evaluation
from stoker.trainers._rows import cut, filling_of, present
from stoker.trainers._run import END, Run

NO_ROWS = "a rank has no row in the epoch's last step, and Keras cannot train on none; pass drop_last=True"


class Columns:
    """Turns a batch into what Keras takes. Filling is cut off, as its plain metrics and mean loss would count it."""

    def __init__(self, *names: Any) -> None:
        self._names = names[: 3 if names[2] is not None else 2 if names[1] is not None else 1]
        self._flat = [name for name in keras.tree.flatten(self._names) if name is not None]
        if not all(isinstance(name, str) for name in self._flat) or (self._flat and names[0] is None):
            raise TypeError('x, y and sample_weight must be the names of columns, as in x="image", y="label"')

    def __call__(self, batch: Any, loader: Loader) -> Any:
        if filling := filling_of(present(batch), loader):
            batch = cut(batch, *filling)
        if not self._flat:
            return batch
        if not isinstance(batch, Mapping):
            raise TypeError(f"a batch is a {type(batch).__name__}, whose parts have no names; leave out x and y")
        arguments.require_columns(self._flat, batch)
        return _picked(self._names, batch.__getitem__)


def _picked(names: Any, pick: Callable[[str], Any]) -> Any:
    if isinstance(names, Mapping):
        return {key: _picked(part, pick) for key, part in names.items()}
    if isinstance(names, list | tuple):
        return tuple(_picked(part, pick) for part in names)
    return None if names is None else pick(names)


def _steps(name: str, given: Any, length: int | None) -> int:
    if given is None and length is None:
        raise ValueError(f"Keras needs to know how many batches to take, and this loader has no length; pass {name}=")
    return arguments.integer(name if given is not None else "the number of batches", given or length, 1)


class Evaluation(keras.utils.PyDataset):  # type: ignore[misc]
    """Keras asks for batches in order, so the index says nothing new."""

    def __init__(self, loader: Loader, columns: Columns, steps: int | None) -> None:
        super().__init__()
        loader.set_epoch(0)
        length = sum(1 for _ in evaluation(loader)) if steps is None and is_flow(loader) else length_of(loader)
        self._loader, self._columns = loader, columns
        self._length = min(_steps("steps= or validation_steps", steps, length), length or sys.maxsize)
        self._batches: Iterator[Any] = iter(())

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        if not index:
            self._batches = evaluation(self._loader)
        if (batch := next(self._batches, END)) is END:
            raise ValueError(f"the stream ended after {index} of {self._length} batches; ask for no more than it has")
        return self._columns(batch, self._loader)


class Training(keras.utils.PyDataset):  # type: ignore[misc]
    """`skipped` is the steps of the epoch before it was resumed. `trained` and `given` count those since."""

    def __init__(self, run: Run, columns: Columns, steps: int | None, first_epoch: int) -> None:
        super().__init__()
        self.run, self._columns = run, columns
        self.steps = _steps("steps_per_epoch", steps, run.length)
        self.epoch, self.skipped, self.trained, self.given = first_epoch, 0, 0, 0

    def __len__(self) -> int:
        return self.steps - self.skipped

    def __getitem__(self, index: int) -> Any:
        self.given = index + 1
        batch = self._columns(self.run.next(), self.run.loader)
        if not height(batch):
            raise ValueError(NO_ROWS)
        return batch

    def state(self) -> dict[str, Any]:
        ahead = max(self.given - self.trained, 0)
        step = self.skipped + self.given - ahead
        return self.run.state(ahead) | {"epoch": self.epoch + (step >= self.steps), "step": step % self.steps}

    def load(self, state: Mapping[str, Any]) -> None:
        self.run.load(state)
        over = state["step"] >= self.steps
        self.epoch, self.skipped = state["epoch"] + over, 0 if over else state["step"]


def height(batch: Any) -> int:
    return next(len(part) for part in keras.tree.flatten(batch) if getattr(part, "ndim", 0))
