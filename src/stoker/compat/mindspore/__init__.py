"""MindSpore's datasets, iterators and `Model`, on Stoker's engine. MindSpore itself is not needed."""

from stoker.compat.mindspore import config
from stoker.compat.mindspore._batching import BatchInfo
from stoker.compat.mindspore._callbacks import Callback, LossMonitor, RunContext, TimeMonitor
from stoker.compat.mindspore._datasets import Dataset, zip_datasets
from stoker.compat.mindspore._metrics import MAE, MSE, Accuracy, Loss, Metric, TopKCategoricalAccuracy
from stoker.compat.mindspore._model import Model
from stoker.compat.mindspore._samplers import (
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    SubsetSampler,
    WeightedRandomSampler,
)
from stoker.compat.mindspore._sources import GeneratorDataset, NumpySlicesDataset, StokerDataset

zip = zip_datasets

# `zip` is left out, so that `import *` cannot hide the built-in.
__all__ = [
    "MAE",
    "MSE",
    "Accuracy",
    "BatchInfo",
    "Callback",
    "Dataset",
    "DistributedSampler",
    "GeneratorDataset",
    "Loss",
    "LossMonitor",
    "Metric",
    "Model",
    "NumpySlicesDataset",
    "RandomSampler",
    "RunContext",
    "SequentialSampler",
    "StokerDataset",
    "SubsetRandomSampler",
    "SubsetSampler",
    "TimeMonitor",
    "TopKCategoricalAccuracy",
    "WeightedRandomSampler",
    "config",
]
