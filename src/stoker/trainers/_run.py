"""A loader as a trainer takes it: one line of batches, which the trainer cuts into epochs."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stoker import messages
from stoker.errors import StateError
from stoker.loader.loader import Loader
from stoker.loader.loops import Loop
from stoker.trainers._checks import length_of

VERSION = 1
END = object()


def saved(loader_state: Mapping[str, Any] | Sequence[Mapping[str, Any]], **counts: int | None) -> dict[str, Any]:
    """Return what goes into a trainer's checkpoint, from whatever `Loader.load_state_dict` takes."""
    return {"version": VERSION, "loader": loader_state, **counts}


def loader_state_in(state: Any) -> Any:
    if not isinstance(state, Mapping) or "loader" not in state:
        raise StateError("the checkpoint has no state of a loader; it was not saved through stoker.trainers")
    if state.get("version") != VERSION:
        raise StateError(f"the state has version {state.get('version')!r}, and this Stoker reads {VERSION}; upgrade it")
    return state["loader"]


class Run:
    """Goes on through the loader's epochs, so no way of counting that a trainer has can lose or repeat a batch.

    It keeps the state before each of the last `depth` batches, as a trainer may hold some that it has not trained on.
    """

    def __init__(self, loader: Loader, depth: int = 2) -> None:
        self.loader = loader
        self._loop: Iterator[Any] | None = None
        self._before: deque[dict[str, Any]] = deque(maxlen=depth)
        self._lengths: dict[int, int | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.loader, self._before.maxlen)

    @property
    def length(self) -> int | None:
        """The steps of a trainer's epoch, or None if they are not known. Where epochs differ, it is the first one's."""
        # It may be asked for before the trainer has started its ranks.
        if (world_size := self.loader.world_size) not in self._lengths:
            self._lengths[world_size] = length_of(self.loader)
        return self._lengths[world_size]

    def start(self, epoch: int) -> None:
        self._leave()
        self.loader.set_epoch(epoch)

    def restart(self) -> None:
        """Go back to the first batch of the first epoch."""
        self._leave()
        rewind(self.loader)

    def _now(self) -> dict[str, Any]:
        return saved(self.loader.state_dict(), length=self.length)

    def state(self, ahead: int = 0) -> dict[str, Any]:
        """Return the state as it was before the last `ahead` batches."""
        ahead = min(ahead, len(self._before))
        return self._before[-ahead] if ahead else self._now()

    def load(self, state: Any) -> None:
        self._leave()
        self._go_to(loader_state_in(state))
        if state.get("length") != self.length:
            messages.warn(
                f"an epoch had {state.get('length')} steps and now has {self.length}. The rows go on where they were, "
                "but the trainer counts steps, so its epochs no longer end with the loader's; to avoid that, keep "
                "batch_size times the number of ranks the same"
            )

    def _go_to(self, place: Any) -> None:
        self._loop = None
        self.loader.load_state_dict(place)
        # The position stays, and a loop of one batch is then not taken for a look.
        self.loader.set_epoch(self.loader.epoch)

    def give_back(self, ahead: int) -> None:
        """Make the last `ahead` batches come again."""
        if ahead and self._before:
            self.load(self.state(ahead))

    def _leave(self) -> None:
        _ = self.length  # measured before the loader moves, so that a resumed run has the same
        self._loop = None
        self._before.clear()

    def take(self) -> Any:
        """Return the next batch, or END once at the end of each of the loader's loops."""
        before = self._now()
        if (batch := self._from_loop()) is not END:
            self._before.append(before)
        return batch

    def _from_loop(self) -> Any:
        self._loop = self._loop or Loop(self.loader, agreed=True)
        if (batch := next(self._loop, END)) is END:
            self._loop = None
        return batch

    def next(self) -> Any:
        # One loop may be at its end, and the next may be the empty pass that follows `set_epoch`.
        for _ in range(3):
            if (batch := self.take()) is not END:
                return batch
        raise ValueError(f"{self.loader!r} makes no batch; use a smaller batch_size or drop_last=False")


def rewind(loader: Loader) -> None:
    # By way of a later epoch, as a loaded state would keep its position.
    loader.set_epoch(loader.epoch + 1)
    loader.set_epoch(0)


def first_epoch(loader: Loader) -> Iterator[Any]:
    """Yield the first epoch's batches for an evaluation, however the last pass ended."""
    rewind(loader)
    for batch in loader:
        # A stream may learn of its end only by starting again.
        if loader.epoch and loader.state_dict()["position"]:
            return
        yield batch
        if loader.epoch:
            return
