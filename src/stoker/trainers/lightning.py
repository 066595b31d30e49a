"""Loaders for Lightning's `Trainer`."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, TypeAlias

from stoker.delivery.tensors import to_torch
from stoker.loader.loader import Loader
from stoker.trainers._checks import (
    check_share,
    checked_loader,
    is_flow,
    length_of,
    refuse_indexing,
    set_ranks,
    torch_ranks,
)
from stoker.trainers._flows import evaluation, run_of
from stoker.trainers._rows import present
from stoker.trainers._run import END, Run

# It is published under two names, and neither takes the other's classes.
if "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules:
    from pytorch_lightning import LightningDataModule
else:
    from lightning.pytorch import LightningDataModule

__all__ = ["DataModule"]

_Loaders: TypeAlias = Loader | Sequence[Loader] | None


class DataModule(LightningDataModule):  # type: ignore[misc]
    """Gives loaders to a `Trainer`, and keeps the place of `train` in its checkpoints. The others may be lists."""

    # The state is the module's, because Lightning does not restore a loader's own from a checkpoint at an epoch's end,
    # nor once `estimated_stepping_batches` has been read.

    def __init__(
        self, train: Loader | None = None, val: _Loaders = None, test: _Loaders = None, predict: _Loaders = None
    ) -> None:
        super().__init__()
        self._training = None if train is None else _Training(self, run_of(checked_loader("train", train)))
        self._evaluations = {
            name: [checked_loader(name, one) for one in (given if isinstance(given, list | tuple) else [given])]
            for name, given in {"val": val, "test": test, "predict": predict}.items()
            if given is not None
        }
        # Lightning validates if it finds the method.
        if val is None and type(self).val_dataloader is DataModule.val_dataloader:
            self.__dict__["val_dataloader"] = None

    def train_dataloader(self) -> Any:
        if self._training is None:
            raise ValueError("the DataModule has no loader to train on; pass train=")
        self._check(self._training.run.loader)
        return self._training

    def val_dataloader(self) -> Any:
        return self._evaluation("val")

    def test_dataloader(self) -> Any:
        return self._evaluation("test")

    def predict_dataloader(self) -> Any:
        return self._evaluation("predict")

    def state_dict(self) -> dict[str, Any]:
        return {} if self._training is None else self._training.place()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if self._training is not None and (self.trainer is None or self.trainer.state.fn == "fit"):
            if is_flow(loader := self._training.run.loader):
                self._check(loader)  # which may change its rank, and so the state that is its own
            self._training.resume(state_dict)

    def _evaluation(self, name: str) -> Any:
        if name not in self._evaluations:
            raise ValueError(f"the DataModule has no loader for this; pass {name}=")
        passes = [_Evaluation(self._check(loader)) for loader in self._evaluations[name]]
        return passes[0] if len(passes) == 1 else passes

    def _check(self, loader: Loader) -> Loader:
        if self.trainer is not None:
            share = self.trainer.distributed_sampler_kwargs or {"rank": 0, "num_replicas": 1}
            # Under tensor parallelism, several processes are one data-parallel rank.
            if self.trainer.distributed_sampler_kwargs and share["num_replicas"] < torch_ranks()[1]:
                set_ranks(loader, share["rank"], share["num_replicas"])
            check_share(loader, share["rank"], share["num_replicas"])
        return loader


class _Evaluation:
    def __init__(self, loader: Loader) -> None:
        # Where epochs differ in length, it is the first that is evaluated.
        loader.set_epoch(0)
        self._loader, self._length = loader, length_of(loader)

    def __len__(self) -> int:
        return len(self._loader) if self._length is None else self._length

    def __getitem__(self, index: int) -> Any:
        refuse_indexing()

    def __iter__(self) -> Iterator[Any]:
        return (to_torch(present(batch)) for batch in evaluation(self._loader))


class _Training:
    def __init__(self, module: DataModule, run: Run) -> None:
        self._module, self.run = module, run
        self._placed_for: Any = None  # the trainer whose steps the run has followed
        self._read_ahead = False

    def __len__(self) -> int:
        if self.run.length is None:
            raise TypeError("the number of the loader's batches is not known")
        return self.run.length

    def __getitem__(self, index: int) -> Any:
        refuse_indexing()

    def __iter__(self) -> Iterator[Any]:
        run, trainer = self.run, self._module.trainer
        if trainer is not None:
            self._follow(trainer)
            run.give_back(self._read_ahead)
            self._read_ahead = False
            if trainer.overfit_batches and not _progress(trainer).ready:
                run.restart()
        if run.length is None:
            yield from self._stream(trainer)
        # With max_steps, Lightning enters an epoch again whose end it has saved, and asks for a batch of it.
        elif trainer is None or _progress(trainer).ready < trainer.num_training_batches:
            for batch in islice(iter(run.next, END), run.length):
                yield to_torch(present(batch))

    def _stream(self, trainer: Any) -> Iterator[Any]:
        while (batch := self.run.take()) is not END:
            # With no count to go by, Lightning holds one batch in reserve to see the end coming.
            self._read_ahead = trainer is not None and isinstance(trainer.limit_train_batches, float)
            yield to_torch(present(batch))
        self._read_ahead = False

    def _follow(self, trainer: Any) -> None:
        if self._placed_for is not trainer:
            self.run.start(trainer.current_epoch)
            self._placed_for, self._read_ahead = trainer, False

    def place(self) -> dict[str, Any]:
        """Return the state just after the last batch that was trained on."""
        if (trainer := self._module.trainer) is None:
            return self.run.state()
        progress = _progress(trainer)
        if trainer.state.fn == "fit":
            self._follow(trainer)
        return self.run.state(self._read_ahead + (progress.ready > progress.processed))

    def resume(self, state: Mapping[str, Any]) -> None:
        self.run.load(state)
        self._placed_for, self._read_ahead = self._module.trainer, False

    # Without these two, Lightning warns that the loader cannot be resumed.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        pass


def _progress(trainer: Any) -> Any:
    return trainer.fit_loop.epoch_loop.batch_progress.current
