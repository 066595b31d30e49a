"""The class that users see."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from stoker.compat.torch._accelerate import NotPrepared, Prepared
from stoker.compat.torch._iterators import InProcess, InWorkers
from stoker.compat.torch._lightning import iterator_for
from stoker.compat.torch._progress import Progress
from stoker.engine.stats import Stats
from stoker.support.lazy import cached_property

T = TypeVar("T", covariant=True)


class DataLoader(torch.utils.data.DataLoader[T]):  # type: ignore[misc]
    """Takes what PyTorch's takes, and gives the same batches in the same order.

    It also pads uneven sequences, saves and restores its place, and keeps statistics.
    """

    _is_accelerate_prepared = NotPrepared()
    # What `accelerator.prepare` has made of this loader, while that is the one in use.
    _prepared: Prepared | None = None

    @cached_property
    def _progress(self) -> Progress:
        return Progress()

    def _get_iterator(self) -> Any:
        if not self.num_workers:
            return InProcess(self, self._progress)
        self.check_worker_number_rationality()
        return InWorkers(self, self._progress)

    def __iter__(self) -> Any:
        return iterator_for(self, self._start)

    def _start(self) -> Any:
        self._prepared = None
        if self._iterator is not None and self._iterator.closed:  # type: ignore[has-type]
            self._iterator = None
        return super().__iter__()

    def state_dict(self) -> dict[str, Any]:
        """Return the place just after the last batch that was delivered, as JSON."""
        return self._prepared.state_dict() if self._prepared else self._progress.encode(self)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `for` go on from a state. Raise `StateError` if it is from another kind of loader."""
        if self._prepared:
            self._prepared.load_state_dict(state)
        else:
            self._load(state)

    def _load(self, state: Mapping[str, Any], synchronized: bool = False) -> None:
        self._progress.load(state, self, synchronized)
        if self._iterator is not None:
            self._iterator.close()

    def stats(self) -> Stats:
        return self._progress.stats()
