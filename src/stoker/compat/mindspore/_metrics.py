"""Metrics, which are given each batch's predictions and labels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from stoker import arguments
from stoker.columns.arrays import Array, computable, is_tensor, tensor_to_array


def as_array(value: Any) -> Array:
    if is_tensor(value):
        return computable(tensor_to_array(value))
    return np.asarray(value.asnumpy() if hasattr(value, "asnumpy") else value)


def loss_in(outputs: Any) -> Any:
    return outputs[0] if isinstance(outputs, tuple | list) else getattr(outputs, "loss", outputs)


class Metric(ABC):
    @abstractmethod
    def clear(self) -> None: ...

    @abstractmethod
    def update(self, *inputs: Any) -> None: ...

    @abstractmethod
    def eval(self) -> Any: ...

    _convert_data = staticmethod(as_array)


class _Mean(Metric):
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._total, self._count = 0.0, 0

    def update(self, *inputs: Any) -> None:
        total, count = self._measure(*inputs)
        self._total, self._count = self._total + float(total), self._count + count

    @abstractmethod
    def _measure(self, *inputs: Any) -> tuple[Any, int]: ...

    def eval(self) -> float:
        if not self._count:
            raise RuntimeError(f"{type(self).__name__} has seen no rows; call update before eval")
        return self._total / self._count


class Loss(_Mean):
    """The mean of the batches' losses."""

    def _measure(self, *inputs: Any) -> tuple[Any, int]:
        return as_array(inputs[0]).mean(dtype=float), 1


class TopKCategoricalAccuracy(_Mean):
    """Predictions have a score for each class on their second axis. Labels are classes, or one-hot."""

    def __init__(self, k: int) -> None:
        super().__init__()
        self._k = arguments.integer("k", k, 1)

    def _measure(self, *inputs: Any) -> tuple[Any, int]:
        scores, labels = map(as_array, inputs)
        if scores.ndim > 1 and labels.ndim == scores.ndim:
            labels = labels[:, 0] if labels.shape[1] == 1 else labels.argmax(1)
        if scores.ndim < 2 or scores.shape[1] < 2 or labels.shape != scores.shape[:1] + scores.shape[2:]:
            raise ValueError(
                f"accuracy needs scores of shape (rows, classes) and a label for each row, not {scores.shape} and "
                f"{labels.shape}; for anything else give a function of (predictions, labels) as the metric"
            )
        best = np.argsort(-scores.astype(float), axis=1, kind="stable")[:, : self._k]
        return (best == labels[:, None]).sum(), labels.size


class Accuracy(TopKCategoricalAccuracy):
    def __init__(self, eval_type: str = "classification") -> None:
        arguments.one_of("eval_type", eval_type, ("classification", "multilabel"))
        super().__init__(1)
        self._multilabel = eval_type == "multilabel"

    def _measure(self, *inputs: Any) -> tuple[Any, int]:
        if not self._multilabel:
            return super()._measure(*inputs)
        right = (_errors(*inputs) == 0).all(axis=1)
        return right.sum(), right.size


def _errors(predictions: Any, labels: Any) -> Array:
    predicted = as_array(predictions).astype(float)
    errors: Array = predicted - as_array(labels).reshape(predicted.shape)
    return errors


class MAE(_Mean):
    """As in MindSpore, a row's error is the sum over its outputs."""

    def _measure(self, *inputs: Any) -> tuple[Any, int]:
        errors = _errors(*inputs)
        return np.abs(errors).sum(), len(errors)


class MSE(_Mean):
    """As in MindSpore, a row's error is the sum over its outputs."""

    def _measure(self, *inputs: Any) -> tuple[Any, int]:
        errors = _errors(*inputs)
        return np.square(errors).sum(), len(errors)


class _Function(_Mean):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def _measure(self, *inputs: Any) -> tuple[Any, int]:
        rows = len(inputs[-1]) if getattr(inputs[-1], "ndim", 0) else 1
        return as_array(self._function(*inputs)).mean(dtype=float) * rows, rows


class _Computed(Metric):
    """Wraps a metric that has the methods of torchmetrics."""

    def __init__(self, metric: Any) -> None:
        self._metric = metric

    def clear(self) -> None:
        self._metric.reset()

    def update(self, *inputs: Any) -> None:
        self._metric.update(*inputs)

    def eval(self) -> Any:
        return self._metric.compute()


_NAMED: dict[str, Callable[[], Metric]] = {
    "accuracy": Accuracy,
    "acc": Accuracy,
    "top_1_accuracy": Accuracy,
    "top_5_accuracy": partial(TopKCategoricalAccuracy, 5),
    "loss": Loss,
    "mae": MAE,
    "mse": MSE,
}


def checked_metrics(metrics: Any) -> dict[str, Any]:
    if not isinstance(metrics, Mapping | set | frozenset | list | tuple | None):
        raise TypeError(f'metrics must be a set of names such as {{"accuracy"}}, or a dict, not {metrics!r}')
    if not isinstance(metrics, Mapping):
        metrics = {name: name for name in sorted(metrics or (), key=str)}
    return {name: _metric(name, given) for name, given in metrics.items()}


def _metric(name: Any, given: Any) -> Any:
    if isinstance(given, str) or not isinstance(name, str):
        arguments.one_of("the name of a metric", given, _NAMED)
        return _NAMED[given]()
    if isinstance(given, type):
        raise TypeError(f"the metric {name!r} is a class; give an instance, as in {given.__name__}()")
    if hasattr(given, "update"):
        return _Computed(given) if hasattr(given, "compute") else given
    arguments.function(f"the metric {name!r}", given)
    return _Function(given)


def wants_loss(metric: Any) -> bool:
    """By name, so that MindSpore's own counts too."""
    return any(kind.__name__ == "Loss" for kind in type(metric).__mro__)
