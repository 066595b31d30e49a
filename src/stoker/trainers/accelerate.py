"""Loaders for a loop written with Accelerate."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from accelerate.utils import send_to_device

from stoker.dataset.dataset import Dataset
from stoker.delivery.tensors import to_torch
from stoker.loader.loader import Loader
from stoker.trainers._checks import check_share, checked_loader, is_flow, length_of, refuse_indexing, set_ranks
from stoker.trainers._flows import FlowRun, evened, until_end, with_last
from stoker.trainers._gather import gather_rows
from stoker.trainers._rows import filling_of
from stoker.trainers._run import END, loader_state_in, saved

__all__ = ["prepare"]


def prepare(accelerator: Any, loader: Loader, *, checkpoint: bool = True) -> "_Batches":
    """Use this in place of `accelerator.prepare(loader)`. Every process must call it.

    With `checkpoint`, the loader's place is in `save_state` and `load_state`. Inside a loop over the result,
    `accelerator.gather_for_metrics` takes any number of rows from each rank, and leaves out those that are filling.
    Rows that are made on the fly are for training with `checkpoint`, and for evaluation without.
    """
    tensor_parallel = _tensor_parallel_size(accelerator)
    _check(accelerator, checked_loader("loader", loader), tensor_parallel)
    batches = (_FlowTraining if checkpoint and is_flow(loader) else _Batches)(accelerator, loader, tensor_parallel)
    if checkpoint:
        accelerator.register_for_checkpointing(batches)
    # Its own needs equal batches, and can cut filling only from the end of the last rank's.
    if getattr(accelerator.gather_for_metrics, "func", None) is not _gather_for_metrics:
        accelerator.gather_for_metrics = partial(
            _gather_for_metrics, accelerator.gradient_state, accelerator.gather_for_metrics
        )
    return batches


def _tensor_parallel_size(accelerator: Any) -> int:
    """Return how many processes split the model's tensors. Before a model is prepared, only configurations say."""
    plugin, config = accelerator.state.deepspeed_plugin, getattr(accelerator, "parallelism_config", None)
    deepspeeds = plugin.deepspeed_config.get("tensor_parallel", {}).get("autotp_size", 0) if plugin else 0
    return int(max(deepspeeds, config.tp_size if config else 1))


def _check(accelerator: Any, loader: Loader, tensor_parallel: int) -> None:
    """Raise unless the loader is this rank's share. Processes that split tensors or a sequence have the same."""
    for option in ("split_batches", "dispatch_batches"):
        if getattr(accelerator, option):
            raise ValueError(
                f"{option}=True would shard the loader a second time, as its batches are already this rank's; "
                "turn it off, and give the loader the batch_size of one rank"
            )
    config = getattr(accelerator, "parallelism_config", None)
    sharing = tensor_parallel * (config.cp_size if config else 1)
    share = accelerator.process_index // sharing, accelerator.num_processes // sharing
    if sharing > 1:
        set_ranks(loader, *share)
    check_share(loader, *share)


def _gather_for_metrics(state: Any, original: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    if not isinstance(batches := state.active_dataloader, _Batches):
        return original(input_data, use_gather_object=use_gather_object)
    if isinstance(batches, _FlowTraining) and batches.may_leave_rows:
        raise ValueError(
            "this loop ends as soon as one rank has finished its rows, so a metric would miss some; to evaluate, pass "
            "checkpoint=False to prepare, and to log a training loss, use accelerator.gather or accelerator.reduce"
        )
    return gather_rows(input_data, filling_of(batches._latest, batches._loader), use_gather_object, batches.repeats)


class _Batches:
    """Each `for` is the loader's. `step` is how many batches of the epoch `epoch` have been delivered."""

    # Accelerate reads these three.
    _is_accelerate_prepared = True
    end_of_dataloader = False
    remainder = -1

    def __init__(self, accelerator: Any, loader: Loader, tensor_parallel: int) -> None:
        self._loader, self._gradients = loader, accelerator.gradient_state
        self.repeats = bool(accelerator.process_index % tensor_parallel)  # the rows of the process before it
        self._device = accelerator.device if accelerator.device_placement and accelerator.device.type != "cpu" else None
        self._non_blocking = accelerator.non_blocking
        self._latest: Any = None
        self._place: dict[str, Any] | None = None  # while the loader is a batch ahead
        # The states before and after a loop that was left after one batch, if the loader would call that a look.
        self._look: tuple[dict[str, Any], dict[str, Any]] | None = None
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
        self.end_of_dataloader = False
        self._gradients._add_dataloader(self)
        try:
            for batch in self._of_flow() if is_flow(self._loader) else self._of_loader():
                self.end_of_dataloader = not self.step
                yield self._delivered(batch)
        finally:
            self._latest = None
            self._gradients._remove_dataloader(self)

    def _of_loader(self) -> Iterator[Any]:
        self._undo_look()
        loader, epoch = self._loader, self.epoch
        before = self.state_dict() if loader._cursor._may_look else None
        self._place = None
        for batch in self._source() if length_of(loader) is not None else self._looking_ahead():
            self.step, epoch = self._count(epoch), self.epoch
            self._look, before = (before, loader.state_dict()) if before else None, None
            yield batch
            self._look = None

    def _of_flow(self) -> Iterator[Any]:
        for step, (batch, is_last) in enumerate(with_last(self._source()), 1):
            self.step = 0 if is_last else step
            yield batch

    def _undo_look(self) -> None:
        """Go back before a loop that was left after one batch. It moved `step`, and took two from a stream."""
        look, self._look = self._look, None
        if look and look[1] == self._loader.state_dict():
            self.load_state_dict(look[0])
            self._loader.set_epoch(self._loader.epoch)

    def _delivered(self, batch: Any) -> Any:
        self._latest = batch = to_torch(batch)
        return batch if self._device is None else send_to_device(batch, self._device, self._non_blocking)

    def _count(self, epoch: int) -> int:
        """Return the new `step`. After a `break` the loader is in the next epoch too, but past its start."""
        if self.epoch == epoch:
            return self.step + 1
        return int((self._place or self._loader.state_dict())["position"] > 0)

    def _source(self) -> Iterator[Any]:
        return evened(self._loader) if is_flow(self._loader) else iter(self._loader)

    def _looking_ahead(self) -> Iterator[Any]:
        """Yield a stream's batches one late, as its last is known only by asking for the next."""
        source = self._source()
        batch = next(source, END)
        while batch is not END:
            place = self._loader.state_dict()
            following = next(source, END)
            self._place = None if following is END else place
            yield batch
            batch = following

    def set_epoch(self, epoch: int) -> None:
        self._undo_look()
        self._place = None
        self._loader.set_epoch(epoch)
        self.step *= self._loader.state_dict()["position"] > 0

    def state_dict(self) -> dict[str, Any]:
        return saved(self._place or self._loader.state_dict(), step=self.step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(loader_state_in(state))
        self._place, self._look, self.step = None, None, state["step"]


class _FlowTraining(_Batches):
    """An epoch ends on every rank as soon as one has finished its pass. The others go on from where they were."""

    def __init__(self, accelerator: Any, loader: Loader, tensor_parallel: int) -> None:
        super().__init__(accelerator, loader, tensor_parallel)
        self._run, self._epochs = FlowRun(loader), loader._cursor.epochs
        self.may_leave_rows = self._epochs is not None and loader.world_size > 1
        self._run.start(loader.epoch)
        # Each loop runs the loader's `epochs`, counted from `_first`.
        self._first = self._run.epoch = max(state["epoch"] for state in self._run.states())
        self._ahead, self._loaded, self._owes_empty_pass, self._may_look = 0, False, False, self._epochs is not None
        self._before_look: dict[str, Any] | None = None

    @property
    def epoch(self) -> int:
        return self._run.epoch

    def _of_flow(self) -> Iterator[Any]:
        self._settle()
        before, count = self.state_dict() if self._may_look else None, self._epochs or 1
        left = 0 if self._owes_empty_pass else count - (self.epoch - self._first) % count
        self._loaded = self._owes_empty_pass = self._may_look = False
        for _ in range(left):
            for batch, is_last in with_last(until_end(self._run.take)):
                self._ahead, self.step = int(not is_last), 0 if is_last else self.step + 1
                self._before_look, before = before, None
                yield batch
                self._before_look = None
            self.step = 0

    def _settle(self) -> None:
        """Give back what a loop that was left early has read ahead, and its one batch if it was only a look."""
        if self._before_look is not None:
            self.load_state_dict(self._before_look)
            self._may_look = False
        self._run.give_back(self._ahead)
        self._ahead = 0

    def set_epoch(self, epoch: int) -> None:
        self._settle()
        # A loop that saved after an epoch's last batch may enter that epoch again before it moves on.
        self._owes_empty_pass, self._may_look = self._loaded and not self.step and epoch == self.epoch - 1, False
        if epoch != self.epoch and not self._owes_empty_pass:
            self._run.start(epoch)
            self._run.states()
            self._first, self.step = epoch, 0

    def state_dict(self) -> dict[str, Any]:
        return self._run.state(self._ahead) | {"step": self.step, "first": self._first}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._run.load(state)
        self.step, self._first, self._ahead, self._before_look = state["step"], state["first"], 0, None
        self._loaded, self._owes_empty_pass, self._may_look = True, False, self._epochs is not None
