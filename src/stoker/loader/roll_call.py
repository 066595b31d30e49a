"""Finding out, with no collective, whether any other rank runs the same loader."""

import sys
from contextlib import suppress
from time import monotonic, sleep
from typing import Any

from stoker.errors import StateError
from stoker.order.keys import key

_WAIT_SECONDS, _POLL_SECONDS = 60.0, 0.05
# A loop that has run this long does not wait for its end.
_LONG_LOOP_SECONDS = 180.0


class RollCall:
    """Posts a digest of a loader to torch.distributed's store, where the ranks that post the same are counted.

    A rank's second loader with one digest is answered only by another rank's second. A store that cannot be reached
    has gone with the rank that held it, and nothing is left to check.
    """

    def __init__(self, group: Any, timeout: float | None) -> None:
        self._group, self._timeout = group, timeout or _WAIT_SECONDS
        self._posted, self._waiting = False, False

    def post(self, facts: object) -> None:
        """Post, unless that has been done."""
        if self._posted:
            return
        distributed, group = sys.modules["torch.distributed"], self._group
        self._rank, self._world_size = distributed.get_rank(group), distributed.get_world_size(group)
        members = None if group is None else distributed.get_process_group_ranks(group)
        name = f"stoker/loader/{key(repr((facts, members))):016x}"
        self._store, self._own = distributed.distributed_c10d._get_default_store(), f"{name}/rank/{self._rank}"
        self._posted, self._due = True, monotonic() + _LONG_LOOP_SECONDS
        with suppress(RuntimeError):
            self._shared = f"{name}/{self._store.add(self._own, 1)}"
            self._waiting = self._store.add(self._shared, 1) < 2

    def withdraw(self) -> None:
        """Take back a post that nobody has answered, so that this rank's later loaders are not counted out of step."""
        if not self._is_answered():
            self._posted = self._waiting = False
            with suppress(RuntimeError):
                self._store.add(self._shared, -1)
                self._store.add(self._own, -1)

    def check_if_due(self) -> None:
        if self._waiting and monotonic() > self._due:
            self.check()

    def check(self) -> None:
        """Wait until another rank has posted the same, and raise if none does."""
        deadline = monotonic() + self._timeout
        while not self._is_answered():
            if monotonic() > deadline:
                raise StateError(
                    f"this loader gave rank {self._rank} one share in {self._world_size} of its rows, and after "
                    f"{self._timeout:g} s no other rank has run a loader with the same data, seed and batching. If "
                    "this rank is to read all of the data, as in validation on rank 0 or with files of its own, pass "
                    "world_size=1; otherwise build the same loader over the same data on every rank"
                )
            sleep(_POLL_SECONDS)

    def _is_answered(self) -> bool:
        try:
            self._waiting = self._waiting and self._store.add(self._shared, 0) < 2
        except RuntimeError:
            self._waiting = False
        return not self._waiting
