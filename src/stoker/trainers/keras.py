"""`fit`, `evaluate` and `predict` of Keras 3, for loaders."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from stoker.loader.loader import Loader
from stoker.trainers._checks import check_share, checked_loader, length_of, torch_ranks
from stoker.trainers._flows import run_of
from stoker.trainers._keras_callbacks import Backup, Bar, Follower, NoRows, adopted
from stoker.trainers._keras_data import NO_ROWS, Columns, Evaluation, Training
from stoker.trainers._order import check_predictable, in_order, rows_by_step

__all__ = ["evaluate", "fit", "predict"]


def fit(model: Any, loader: Loader, *, x: Any = None, y: Any = None, sample_weight: Any = None, **options: Any) -> Any:
    """Call `model.fit`, with its options. `validation_data` may be a loader too.

    `x`, `y` and `sample_weight` each name a column, or are a list or dict of names. Without them, batches must be
    what Keras takes. A `BackupAndRestore` among the callbacks keeps the loader's place.
    """
    columns = Columns(x, y, sample_weight)
    _check(loader, options, training=True)
    # On an accelerator, the JAX backend holds the batches of one more execution.
    run = run_of(loader, depth=2 * model.steps_per_execution)
    data = Training(run, columns, options.pop("steps_per_epoch", None), options.get("initial_epoch", 0))
    if isinstance(validation := options.get("validation_data"), Loader):
        _check(validation, {})
        options["validation_data"] = Evaluation(validation, columns, options.pop("validation_steps", None))
    given = _callbacks(options.pop("callbacks", None))
    callbacks = [Follower(data), *(adopted(callback, data) for callback in given)]
    if options.get("verbose") != 0 and not any(isinstance(one, keras.callbacks.ProgbarLogger) for one in given):
        callbacks.append(Bar(data))
    # Keras leaves this behind after a restore, and would skip the first epochs of any later fit.
    model._initial_epoch = None
    together = model.steps_per_execution
    # With torch it only spaces out the callbacks, and fails on a resumed epoch, which ends sooner than Keras expects.
    if keras.backend.backend() == "torch" and any(isinstance(one, Backup) and one.exists() for one in callbacks):
        model.steps_per_execution = 1
    try:
        return model.fit(data, callbacks=callbacks, shuffle=False, **options)
    finally:
        model.steps_per_execution = together


def evaluate(
    model: Any, loader: Loader, *, x: Any = None, y: Any = None, sample_weight: Any = None, **options: Any
) -> Any:
    """Call `model.evaluate` over the rows of all ranks."""
    _check(loader, options)
    data = Evaluation(loader, Columns(x, y, sample_weight), options.pop("steps", None))
    return model.evaluate(data, callbacks=_callbacks(options.pop("callbacks", None)), **options)


def predict(model: Any, loader: Loader, *, x: Any = None, **options: Any) -> Any:
    """Return `model.predict` of this rank's rows, in the dataset's order."""
    _check(loader, options)
    check_predictable(loader)
    data, steps = Evaluation(loader, Columns(x, None, None), options.pop("steps", None)), rows_by_step(loader)
    if steps is not None and len(data) < len(steps):
        raise ValueError("the loader's first batches are not the dataset's first rows; leave out steps=, and use take")
    results = model.predict(data, **options)
    return results if steps is None else in_order(results, np.concatenate(steps))


def _callbacks(given: Any) -> list[Any]:
    if isinstance(given, keras.callbacks.CallbackList):
        raise TypeError("callbacks must be a list, not a CallbackList")
    return [*keras.tree.flatten(given or []), *[NoRows()] * (keras.backend.backend() == "torch")]


def _check(loader: Loader, options: Mapping[str, Any], training: bool = False) -> None:
    checked_loader("loader", loader)
    backend, distribution = keras.backend.backend(), keras.distribution.distribution()
    if backend not in ("torch", "jax"):
        raise ValueError(f"Keras has the backend {backend!r}; set KERAS_BACKEND to torch or jax")
    if taken := options.keys() & {"batch_size", "shuffle", "validation_batch_size"}:
        raise TypeError(f"{min(taken)} is for the loader to decide; leave it out here")
    share = torch_ranks() if distribution is None else (distribution.data_shard_id, distribution.num_data_shards)
    if distribution is not None and distribution.auto_shard_dataset and share[1] > 1:
        raise ValueError(
            "Keras would shard the loader a second time, as its batches are already this rank's; "
            "give the distribution auto_shard_dataset=False"
        )
    check_share(loader, *share)
    steps, size = length_of(loader), loader.batch_size
    if share[1] == 1:
        return
    counted = steps is not None and isinstance(size, int)
    if backend == "jax" and not (counted and len(loader) * share[1] * size <= len(loader.dataset)):  # type: ignore[operator]
        raise ValueError(
            "JAX joins the processes' batches into one array, so all must have the same shape; give the loader a "
            "dataset with a length, a number as batch_size and drop_last=True, or use the torch backend, which "
            "takes any"
        )
    if training and counted and len(loader) * share[1] > len(loader.dataset):
        raise ValueError(NO_ROWS)
