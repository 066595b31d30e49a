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
    """Posts a digest of a loader to torch.distributed's store, where each rank that posts the same is counted once.

    A store that cannot be reached has gone with the rank that held it, and nothing is left to check.
    """

    def __init__(self, facts: object, group: Any, timeout: float | None) -> None:
        distributed = sys.modules["torch.distributed"]
        self._rank, self._world_size = distributed.get_rank(group), distributed.get_world_size(group)
        members = None if group is None else distributed.get_process_group_ranks(group)
        self._name = f"stoker/loader/{key(repr((facts, members))):016x}"
        self._store = distributed.distributed_c10d._get_default_store()
        self._timeout, self._due = timeout or _WAIT_SECONDS, monotonic() + _LONG_LOOP_SECONDS
        self._answered = True
        with suppress(RuntimeError):
            first_time = self._store.add(f"{self._name}/{self._rank}", 1) == 1
            self._answered = self._store.add(self._name, int(first_time)) > 1

    def check_if_due(self) -> None:
        if not self._answered and monotonic() > self._due:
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
            self._answered = self._answered or self._store.add(self._name, 0) > 1
        except RuntimeError:
            self._answered = True
        return self._answered
