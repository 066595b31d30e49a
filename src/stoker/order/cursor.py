"""Which epochs each `for` runs through."""

from copy import copy
from typing import Any

from stoker.order.state import Position, State


class Cursor:
    """Points just after the last batch that was delivered. `epochs` is what one `for` runs; None is endless."""

    def __init__(self, epochs: int | None) -> None:
        self.epochs = epochs
        self.epoch = self.row = 0
        self.cuts: tuple[tuple[int, int], ...] = ()
        self.strands: Any = None
        self.taken = 0  # the batches that the latest loop has delivered
        self.resumed = 0  # the position at which a loaded state entered this epoch
        self._loop: int | None = None
        self._loaded = False  # and not yet iterated
        self._owes_empty_pass = False
        # Whether the next loop may turn out to be a look, and the cursor as it was before the latest one that may.
        self._may_look = epochs is not None
        self._before_look: Cursor | None = None

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.row, self.cuts, self.strands)

    def state(self, lanes: int | None) -> State:
        return State(self.position, lanes, self._loop)

    def load(self, state: State) -> None:
        self.epoch, self.row, self.cuts = state.position.epoch, state.position.row, state.position.cuts
        self.strands, self.resumed = state.position.strands, state.position.row
        self._loop, self._loaded, self._owes_empty_pass = state.loop, True, False
        self._may_look, self._before_look = self.epochs is not None, None

    def go_back_to(self, earlier: "Cursor") -> None:
        vars(self).update(vars(earlier))

    @property
    def is_look(self) -> bool:
        """Whether the latest loop, if it is left now, was only a look at a batch."""
        return self._before_look is not None and self.taken <= 1

    def settle_look(self) -> bool:
        """Go back to where the latest loop began if it was a look, and say whether it was."""
        before, self._before_look, batches = self._before_look, None, self.taken
        if before is None or batches > 1:
            return False
        self.go_back_to(before)
        self._may_look = not batches
        return True

    def set_epoch(self, epoch: int) -> None:
        self._may_look = False
        # A trainer that saved after an epoch's last batch may enter that epoch again before it moves on.
        self._owes_empty_pass = self._loaded and self.row == 0 and epoch == self.epoch - 1
        if not self._owes_empty_pass and not (self._loaded and epoch == self.epoch):
            # The parts of a mix on the fly keep their places from the end of one epoch to the start of the next.
            if self.row or epoch != self.epoch:
                self.start_epoch(epoch)
            self._loop, self._loaded = None, False

    def start_epoch(self, epoch: int) -> None:
        self.epoch, self.row, self.cuts, self.strands = epoch, 0, (), None
        self.resumed = 0

    def begin_skip(self) -> int | None:
        """Move to where the next `for` would start, and return the epoch before which it would end."""
        self.settle_look()
        owed, self._owes_empty_pass = self._owes_empty_pass, False
        end = self.begin_loop()
        self._loaded, self._owes_empty_pass, self._before_look = True, owed, None
        self._may_look = self.epochs is not None
        return end

    def skip_to(self, position: Position, end: int | None) -> None:
        """Move on in a loop that ends before the epoch `end`. A later `for` starts wherever this goes beyond that."""
        if position.epoch != self.epoch:
            self.start_epoch(position.epoch)
        self.row, self.cuts, self._before_look = position.row, position.cuts, None
        if end is not None and self.epochs is not None and self.epoch >= end:
            self._loaded, self._loop = True, self.epoch - (self.epoch - end) % self.epochs if self.epochs > 1 else None

    def begin_loop(self) -> int | None:
        """Move to where a new `for` starts, and return the epoch before which it ends."""
        self._before_look, self._may_look = copy(self) if self._may_look else None, False
        self.taken = 0
        if self._owes_empty_pass:
            self._owes_empty_pass = False
            return self.epoch
        resumed, self._loaded = self._loaded, False
        if self.epochs is None:
            self._loop = None
            return None
        if self.row and not resumed:
            self.start_epoch(self.epoch + 1)
        first = self._loop if resumed and self._loop is not None and self.epochs > 1 else self.epoch
        self._loop = first if self.epochs > 1 else None
        return first + self.epochs

    def end_loop(self) -> None:
        self._before_look = None
        if not self._loaded:
            self._loop = None
