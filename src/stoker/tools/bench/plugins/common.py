"""DLIO's enumerations, constants and utilities, as far as plugins use them."""

import logging
import time
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from typing import Any, ClassVar, Self

import numpy as np

from stoker.tools.bench import values
from stoker.tools.bench.settings import FORMATS


class _Named(Enum):
    def __str__(self) -> str:
        return str(self.value)

    @classmethod
    def get_enum(cls, value: str) -> Self:
        return cls(value)


_MEMBERS = {
    "DatasetType": "train valid",
    "Shuffle": "off seed random",
    "ReadType": "on_demand memory",
    "DataLoaderSampler": "iterative index none",
    "DataLoaderType": "tensorflow pytorch dali native_dali custom none synthetic",
    "FormatType": " ".join([*FORMATS, "hdf5_opt"]),
    "FrameworkType": "tensorflow pytorch",
    "StorageType": "local_fs parallel_fs s3 aistore",
    "FileAccess": "multi shared collective mpio posix",
    "MetadataType": "file directory s3_object",
    "Compression": "none gzip lzf bz2 zip xz",
    "CheckpointLocationType": "rank_zero all_ranks",
}
_RENAMED = {"memory": "IN_MEMORY", "bz2": "BZIP2"}
ENUMERATIONS: dict[str, Any] = {
    name: _Named(  # type: ignore[call-arg]
        name,
        {_RENAMED.get(value, value.upper()): value for value in members.split()},
        module="dlio_benchmark.common.enumerations",
    )
    for name, members in _MEMBERS.items()
}
CONSTANTS = {
    "MODULE_DATA_READER": "reader",
    "MODULE_DATA_GENERATOR": "generator",
    **{f"MODULE_{name.upper()}": name for name in ("data_loader", "checkpoint", "storage", "config", "dlio_benchmark")},
}


class Profile:
    """`dlp`, and each branch of `dft_ai`. It records nothing, since the run measures for itself."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __call__(self, function: Any = None, *_: Any, **__: Any) -> Any:
        return function if callable(function) else self

    def __getattr__(self, name: str) -> Self:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def log_static(self, function: Any = None, *_: Any, **__: Any) -> Any:
        if not callable(function):
            return self.log_static
        return function if isinstance(function, staticmethod) else staticmethod(function)

    def iter(self, iterable: Iterable[Any], *_: Any, **__: Any) -> Iterator[Any]:
        return iter(iterable)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class _Single:
    _instance: ClassVar[Any] = None

    @classmethod
    def get_instance(cls) -> Any:
        cls._instance = cls._instance or cls()
        return cls._instance


class ConfigArguments(_Single):
    """The run gives it its attributes."""


class DLIOMPI(_Single):
    def set_parent_values(self, rank: int, size: int) -> None:
        self.mpi_rank, self.mpi_size = rank, size

    mpi_local_rank = mpi_node = 0
    mpi_ppn = mpi_nodes = 1

    def rank(self) -> int:
        return self.mpi_rank

    def size(self) -> int:
        return self.mpi_size

    def local_rank(self) -> int:
        return self.mpi_local_rank

    def npernode(self) -> int:
        return self.mpi_ppn

    def nnodes(self) -> int:
        return self.mpi_nodes

    def node(self) -> int:
        return self.mpi_node

    def comm(self) -> Any:
        raise RuntimeError("stoker bench has no MPI communicator; a plugin can use rank() and size()")


class DLIOLogger(logging.LoggerAdapter):  # type: ignore[type-arg]
    @classmethod
    def get_instance(cls) -> Self:
        return cls(logging.getLogger("DLIO"))

    def output(self, *words: Any) -> None:
        self.warning(*words)


def sleep(config: Any) -> float:
    """Sleep for a time as a workload gives it."""
    spec = values.seconds("the time", dict(config) if isinstance(config, Mapping) else config)
    time.sleep(seconds := spec.draw(np.random.default_rng()))
    return seconds
