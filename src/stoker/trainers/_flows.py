"""Keeping ranks in step when their rows are made on the fly, so that each has its own state and its own end."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from stoker.columns.arrays import is_tensor
from stoker.loader.loader import Loader
from stoker.loader.loops import Loop
from stoker.messages import name_of
from stoker.support.launchers import torch_distributed
from stoker.trainers._checks import is_flow
from stoker.trainers._run import END, Run, first_epoch, rewind, saved


def from_each_rank(loader: Loader, value: Any) -> list[Any]:
    """Return the value of each of the loader's ranks. Every process must call it, and those of one rank count once."""
    if loader.world_size == 1:
        return [value]
    if not (distributed := torch_distributed()):
        raise RuntimeError("rows that are made on the fly need the ranks to ask each other; start torch.distributed")
    pairs: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(pairs, (loader.rank, value))
    by_rank = dict(pairs)
    return [by_rank[rank] for rank in range(loader.world_size)]


class FlowRun(Run):
    """Its place is the list of all ranks' states, and `epoch` is the pass whose end is its next END.

    The ranks exchange their states with every batch, because a trainer may save on one alone, as after a signal.
    """

    epoch = 0
    _states: list[dict[str, Any]] | None = None

    def states(self) -> list[dict[str, Any]]:
        """Return the state of each rank. Every process must call it first after `start`."""
        self._states = self._states or from_each_rank(self.loader, self.loader.state_dict())
        return self._states

    def _now(self) -> dict[str, Any]:
        return saved(self.states(), length=None, passes=self.epoch)

    def start(self, epoch: int) -> None:
        super().start(epoch)
        self.epoch, self._states = epoch, None

    def restart(self) -> None:
        super().restart()
        self.epoch, self._states = 0, None

    def load(self, state: Any) -> None:
        super().load(state)
        self.epoch, self._states = state["passes"], list(state["loader"])

    def take(self) -> Any:
        """Return the next batch, or END on every rank once one has finished its pass. An endless loader has no END.

        The others keep what they have left of that pass, and it comes next.
        """
        if self.loader._cursor.epochs is None:
            return self.next()
        is_over = any(state["epoch"] > self.epoch for state in self.states())
        batch = END if is_over else self._up_to(self.epoch)
        self.epoch += batch is END
        return batch

    def next(self) -> Any:
        # Over so many passes a rank has had each share of the rows.
        if (batch := self._up_to(self.loader.epoch + self.loader.world_size + 1)) is END:
            raise ValueError(
                f"{self.loader!r} makes no batch on some rank; check that its filter or flat_map keeps some rows, or "
                "use a smaller batch_size or drop_last=False"
            )
        return batch

    def _up_to(self, last_pass: int) -> Any:
        """Return the next batch if every rank has one by the end of a pass, and otherwise END."""
        loader, before, batch = self.loader, self._now(), END
        while batch is END and loader.epoch <= last_pass:
            batch = self._from_loop()
        have, states = zip(*from_each_rank(loader, (batch is not END, loader.state_dict())), strict=True)
        if all(have):
            self._before.append(before)
            self._states = list(states)
            return batch
        if batch is not END:
            self._go_to(before["loader"])
        return END


def run_of(loader: Loader, depth: int = 2) -> Run:
    return (FlowRun if is_flow(loader) else Run)(loader, depth)


def evaluation(loader: Loader) -> Iterator[Any]:
    """Yield the first epoch's batches, as many on every rank."""
    if not is_flow(loader):
        yield from first_epoch(loader)
        return
    with ExitStack() as stack:
        # An endless loader fills the last batches of one pass from the next.
        once = loader if loader._cursor.epochs == 1 else stack.enter_context(loader._copy(epochs=1))
        rewind(once)
        yield from evened(once)


def evened(loader: Loader) -> Iterator[Any]:
    """Yield the batches of one loop, and then empty ones until the other ranks have finished theirs."""
    loop, empty = Loop(loader, agreed=True), None
    while True:
        batch = next(loop, END)
        if not any(have := from_each_rank(loader, batch is not END)):
            return
        if empty is None and not all(have):
            first = have.index(True)
            empty = from_each_rank(loader, _emptied(batch) if loader.rank == first else None)[first]
        yield empty if batch is END else batch


def _emptied(value: Any, name: Any = None) -> Any:
    """Return a batch, or a part of one, with no rows."""
    if isinstance(value, Mapping):
        return {key: _emptied(part, key) for key, part in value.items()}
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(_emptied, value))
    if isinstance(value, list):
        return list(map(_emptied, value)) if name is None and all(hasattr(part, "ndim") for part in value) else []
    if isinstance(value, str | int | float | None) or getattr(value, "ndim", None) == 0:
        return value
    if not hasattr(value, "ndim") and not hasattr(value, "offsets"):
        raise TypeError(
            f"a rank that has run out of rows needs an empty batch, and a {name_of(value)} cannot be emptied; "
            "make the collate_fn return arrays, or cache the dataset"
        )
    # The boundaries of no documents are a single zero.
    head = value[: int(str(name).startswith("cu_seq"))]
    return head.cpu().clone() if is_tensor(head) else head


def until_end(take: Callable[[], Any]) -> Iterator[Any]:
    """Unlike `iter(take, END)`, it does not compare a batch, which may be an array."""
    while (batch := take()) is not END:
        yield batch


def with_last(batches: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
    """Yield each batch, and whether it is the last. To know that, the next one has been taken."""
    batch = next(batches, END)
    while batch is not END:
        following = next(batches, END)
        yield batch, following is END
        batch = following
