"""What every step of a pipeline can do, and how whole batches are left to a `Loader`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, TypeAlias

from stoker.collate.pad import Pad
from stoker.columns.schema import dense_bytes, dense_shape
from stoker.compat.mindspore._values import Row, rows_of
from stoker.dataset.dataset import Dataset, view_of
from stoker.engine.builder import runs_user_code
from stoker.loader.loader import Loader
from stoker.order.shuffle import Shuffle
from stoker.support.lazy import cached_property
from stoker.views.request import Stopped
from stoker.views.stream import stream_in
from stoker.views.view import View

# The rows of an epoch, given its number. Only the latest that it has returned may be used.
Epochs: TypeAlias = Callable[[int], Iterator[Row]]
_PIECE_BYTES, _PIECE_ROWS = 1 << 20, 1024


@dataclass
class Run:
    """What the steps share while one iterator lasts. Its copies share `loaders` and `stopped`."""

    seed: int
    # Whether anything is read before it is asked for, and whether there may be more than one epoch.
    ahead: bool = False
    many: bool = False
    output: str = "numpy"
    device: Any = None
    loaders: list[Loader] = field(default_factory=list)
    stopped: list[bool] = field(default_factory=list)

    def check(self) -> None:
        if self.stopped:
            raise Stopped

    def batches(self, view: View, size: int, **options: Any) -> Callable[[int], Iterator[Any]]:
        """Return a function from an epoch's number to its batches, from a loader that lasts as long as the run."""
        # It reads on into the next epoch, which is usually what comes, unless that would run the user's code.
        runs_on = self.many and not runs_user_code(view)
        options = ({} if self.ahead else {"workers": 0, "prefetch": 1}) | options
        # MindSpore's datasets are sharded only by their own arguments.
        loader = Loader(view, size, seed=self.seed, epochs=None if runs_on else 1, rank=0, world_size=1, **options)
        self.loaders.append(loader)
        endless, steps = iter(loader), len(loader) if runs_on else 0

        def epoch(number: int) -> Iterator[Any]:
            loader.set_epoch(number)
            return islice(endless, steps) if runs_on else iter(loader)

        return epoch


@dataclass(frozen=True)
class ViewRows:
    """A step's rows as one of Stoker's views, which a loader reads with no Python for each row."""

    view: View
    # Whether any row is as cheap to read as the next. If not, only the loader can `shuffle` them.
    random_access: bool = True
    shuffle: bool | Shuffle = False
    # Whether shuffling them again would add nothing.
    mixed: bool = False

    @property
    def dense(self) -> bool:
        schema = self.view.schema
        return schema is not None and all(dense_shape(field) is not None for field in schema.values())

    @property
    def in_order(self) -> bool:
        """Whether an epoch has the view's rows in their order."""
        return not self.shuffle and stream_in(self.view) is None

    def changed(self, change: Callable[[Dataset], Dataset]) -> "ViewRows":
        return replace(self, view=view_of(change(Dataset(self.view))))

    def batches(self, run: Run, size: int, drop_last: bool, pad: Pad | None = None) -> Callable[[int], Iterator[Any]]:
        pad = pad or (None if self.dense else Pad(columns=()))
        options = {"output": run.output, "device": run.device, "collate_fn": pad}
        return run.batches(self.view, size, shuffle=self.shuffle, drop_last=drop_last, **options)

    def open(self, run: Run) -> Epochs:
        size = min(_PIECE_BYTES // (dense_bytes(self.view.schema or {}) + 1) + 1, _PIECE_ROWS if self.dense else 32)
        pieces = self.batches(run, size if run.ahead or not runs_user_code(self.view) else 1, False)

        def rows(epoch: int) -> Iterator[Row]:
            for piece in pieces(epoch):
                run.check()
                yield from map(list, zip(*map(rows_of, piece.values()), strict=True))

        return rows


class Op(ABC):
    """One immutable step of a pipeline.

    `size` is the number of rows in an epoch, or in one pass if it is `endless`. It is None if they must be counted.
    """

    # Whether it passes its children's values on without looking at them or holding them.
    transparent = False

    def __init__(self, names: Sequence[str], size: int | None, children: Sequence["Op"] = ()) -> None:
        self.names, self.size, self.children = tuple(names), size, tuple(children)
        self.endless: bool = any(child.endless for child in children)
        self.sharded: bool = any(child.sharded for child in children)
        # Whether its rows come in another order in each epoch.
        self.shuffled: bool = any(child.shuffled for child in children)
        self.depth: int = max((child.depth + 1 for child in children), default=0)

    @cached_property
    def as_view(self) -> ViewRows | None:
        """The step as a view, or None if it or one before it can only run row by row."""
        parts = [part for child in self.children if (part := child.as_view) is not None]
        return self._as_view(*parts) if len(parts) == len(self.children) else None

    def _as_view(self, *parts: Any) -> ViewRows | None:
        return None

    @property
    def from_loaders(self) -> bool:
        """Whether its values come straight from loaders, which can then run ahead and deliver them."""
        if self.as_view is not None:
            return self.as_view.dense
        return self.transparent and all(child.from_loaders for child in self.children)

    def open(self, run: Run) -> Epochs:
        return self._open(run) if self.as_view is None else self.as_view.open(run)

    @abstractmethod
    def _open(self, run: Run) -> Epochs:
        """Run the step row by row, for want of a view."""

    def reordered(self, step: Callable[["Op"], "Op"]) -> "Op":
        """Add a step that only chooses and orders rows, as early as it can go."""
        return step(self)

    def once(self) -> "Op":
        """Return the same pipeline with one pass for each endless repeat."""
        if not self.endless:
            return self
        op = object.__new__(type(self))
        vars(op).update(vars(self), children=tuple(child.once() for child in self.children), endless=False)
        vars(op).pop("as_view", None)
        return op
