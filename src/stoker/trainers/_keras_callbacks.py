"""The callbacks that follow Keras's steps, and keep the loader's place in its backup."""

import json
import sys
import tempfile
from typing import Any

import keras
from keras.src.utils import file_utils

from stoker.trainers._checks import torch_ranks
from stoker.trainers._keras_data import Training, height
from stoker.trainers._rows import made_up_row

_KEY = "stoker"


def _processes() -> tuple[int, int]:
    if keras.backend.backend() == "jax":
        return sys.modules["jax"].process_index(), sys.modules["jax"].process_count()
    return torch_ranks()


class Follower(keras.callbacks.Callback):  # type: ignore[misc]
    """Comes first among the callbacks, and keeps the loader in step with Keras."""

    def __init__(self, data: Training) -> None:
        super().__init__()
        self._data = data

    def on_train_begin(self, logs: Any = None) -> None:
        # Keras may have taken a batch to build the model.
        self._data.run.start(self._data.epoch)
        self._data.given = 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        data = self._data
        if epoch != data.epoch:
            data.epoch, data.skipped = epoch, 0
        data.trained = data.given = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._data.trained = batch + 1


class NoRows(keras.callbacks.Callback):  # type: ignore[misc]
    """The loss of no rows is NaN, and other ranks wait for the step. So it is taken on a made-up row, and undone."""

    def on_test_begin(self, logs: Any = None) -> None:
        self._test = self.model.test_function
        self.model.test_function = lambda batches: [self._step(batch) for batch in batches][-1]

    def on_test_end(self, logs: Any = None) -> None:
        self.model.test_function = self._test

    def _step(self, batch: Any) -> Any:
        if height(batch):
            return self._test([batch])
        before = [(variable, variable.value.clone()) for variable in self.model.metrics_variables]
        logs = self._test([keras.tree.map_structure(made_up_row, batch)])
        for variable, value in before:
            variable.assign(value)
        return logs


class Bar(keras.callbacks.ProgbarLogger):  # type: ignore[misc]
    def __init__(self, data: Training) -> None:
        super().__init__()
        self._data = data

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(min(batch + self._data.skipped, self._data.steps - 1), logs)


def adopted(callback: Any, data: Training) -> Any:
    """Return the callback, or for a `BackupAndRestore` a copy that also saves the loader's place."""
    if not isinstance(callback, keras.callbacks.BackupAndRestore):
        return callback
    copy: Any = object.__new__(type(type(callback).__name__, (Backup, type(callback)), {}))
    vars(copy).update(vars(callback), _data=data)
    return copy


class Backup(keras.callbacks.BackupAndRestore):  # type: ignore[misc]
    """Only the first process writes, as all have the same folder."""

    _data: Training

    def exists(self) -> bool:
        return bool(file_utils.exists(self._weights_path))

    def _save_model(self) -> None:
        if _processes()[0]:
            # Saving weights that are spread over processes takes all of them.
            if isinstance(keras.distribution.distribution(), keras.distribution.ModelParallel):
                with tempfile.TemporaryDirectory() as folder:
                    self.model.save_weights(f"{folder}/unused.weights.h5")
            return
        state = self._data.state() | {"updates": self._updates()}
        super()._save_model()
        with file_utils.File(self._training_metadata_path, "w") as file:
            file.write(json.dumps({"epoch": state["epoch"], "batch": state["step"], _KEY: state}))

    def _load_model(self) -> None:
        super()._load_model()
        if not self.exists():
            return
        state = None
        if file_utils.exists(self._training_metadata_path):
            with file_utils.File(self._training_metadata_path, "r") as file:
                state = json.loads(file.read()).get(_KEY)
        # On an OSError, Keras turns to the backup before, if it keeps two.
        if state is None or state["updates"] != self._updates():
            raise OSError(
                f"the backup in {self.backup_dir} has no state of a loader that goes with its weights: it was cut "
                "short, or not made by this fit. Delete it, and pass double_checkpoint=True to keep a spare"
            )
        self._data.load(state)
        self.model._initial_epoch = self._data.epoch

    def _updates(self) -> int:
        return int(keras.ops.convert_to_numpy(self.model.optimizer.iterations))

    def on_train_end(self, logs: Any = None) -> None:
        if not _processes()[0]:
            super().on_train_end(logs)
