"""Loaders for a loop written with Accelerate."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from accelerate.utils import send_to_device

from stoker.dataset.dataset import Dataset
from stoker.delivery.tensors import to_torch
from stoker.loader import Loader
from stoker.trainers._checks import check_share, checked_loader, length_of, refuse_indexing
from stoker.trainers._gather import gather_rows
from stoker.trainers._rows import filling_of
from stoker.trainers._run import END, loader_state_in, saved

__all__ = ["prepare"]


def prepare(accelerator: Any, loader: Loader, *, checkpoint: bool = True) -> "_Batches":
    """In place of `accelerator.prepare(loader)`. Every process must call it.

    With `checkpoint`, the loader's place is in `save_state` and `load_state`. Inside a loop over the result,
    `accelerator.gather_for_metrics` takes any number of rows from each rank, and leaves out those that are filling.
    """
    _check(accelerator, checked_loader("loader", loader))
    batches = _Batches(accelerator, loader)
    if checkpoint:
        accelerator.register_for_checkpointing(batches)
    # Its own needs equal batches, and can cut filling only from the end of the last rank's.
    if getattr(accelerator.gather_for_metrics, "func", None) is not _gather_for_metrics:
        accelerator.gather_for_metrics = partial(
            _gather_for_metrics, accelerator.gradient_state, accelerator.gather_for_metrics
        )
    return batches


def _check(accelerator: Any, loader: Loader, sharing: int | None = None) -> None:
    """`sharing` is how many neighbouring processes take the same batch."""
    for option in ("split_batches", "dispatch_batches"):
        if getattr(accelerator, option):
            raise ValueError(
                f"{option}=True would shard the loader a second time, as its batches are already this rank's; "
                "turn it off, and give the loader the batch_size of one rank"
            )
    if sharing is None:
        config = getattr(accelerator, "parallelism_config", None)
        sharing = config.tp_size * config.cp_size if config else 1
    check_share(loader, accelerator.process_index // sharing, accelerator.num_processes // sharing)


def _gather_for_metrics(state: Any, original: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    if not isinstance(batches := state.active_dataloader, _Batches):
        return original(input_data, use_gather_object=use_gather_object)
    return gather_rows(input_data, filling_of(batches._latest, batches._loader), use_gather_object)


class _Batches:
    """Each `for` is the loader's. `step` is how many batches of the epoch `epoch` have been delivered."""

    # Accelerate reads these three.
    _is_accelerate_prepared = True
    end_of_dataloader = False
    remainder = -1

    def __init__(self, accelerator: Any, loader: Loader) -> None:
        self._loader, self._gradients = loader, accelerator.gradient_state
        self._device = accelerator.device if accelerator.device_placement and accelerator.device.type != "cpu" else None
        self._non_blocking = accelerator.non_blocking
        self._latest: Any = None
        self._place: dict[str, Any] | None = None  # while the loader is a batch ahead
        self.step = 0

    @property
    def dataset(self) -> Dataset:
        return self._loader.dataset

    @property
    def epoch(self) -> int:
        return self._place["epoch"] if self._place else self._loader.epoch

    def __len__(self) -> int:
        return len(self._loader)

    def __getitem__(self, index: int) -> Any:
        refuse_indexing()

    def __iter__(self) -> Iterator[Any]:
        loader, epoch = self._loader, self.epoch
        self.end_of_dataloader, self._place = False, None
        self._gradients._add_dataloader(self)
        try:
            for batch in self._source() if length_of(loader) is not None else self._looking_ahead():
                self.step = self._count(epoch)
                self.end_of_dataloader, epoch = not self.step, self.epoch
                self._latest = batch = to_torch(batch)
                yield batch if self._device is None else send_to_device(batch, self._device, self._non_blocking)
        finally:
            self._latest = None
            self._gradients._remove_dataloader(self)

    def _count(self, epoch: int) -> int:
        """After a `break`, the loader moves on to the next epoch too, but is then past its start."""
        if self.epoch == epoch:
            return self.step + 1
        return int((self._place or self._loader.state_dict())["position"] > 0)

    def _source(self) -> Iterator[Any]:
        return iter(self._loader)

    def _looking_ahead(self) -> Iterator[Any]:
        """A stream's last batch is known only by asking for the next."""
        source = self._source()
        batch = next(source, END)
        while batch is not END:
            place = self._loader.state_dict()
            following = next(source, END)
            self._place = None if following is END else place
            yield batch
            batch = following

    def set_epoch(self, epoch: int) -> None:
        self._place = None
        self._loader.set_epoch(epoch)
        self.step *= self._loader.state_dict()["position"] > 0

    def state_dict(self) -> dict[str, Any]:
        return saved(self._place or self._loader.state_dict(), step=self.step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(loader_state_in(state))
        self._place, self.step = None, state["step"]
