"""What a plugin finds around it in each process: `ConfigArguments`, `DLIOMPI` and the maps of samples."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from stoker.support.lazy import cached_property
from stoker.tools.bench.order import Share
from stoker.tools.bench.plugins import common, names
from stoker.tools.bench.settings import Settings
from stoker.tools.bench.values import Seconds

_ENUMERATED = {
    "format": "FormatType",
    "framework": "FrameworkType",
    "storage_type": "StorageType",
    "data_loader": "DataLoaderType",
    "data_loader_sampler": "DataLoaderSampler",
    "file_shuffle": "Shuffle",
    "sample_shuffle": "Shuffle",
    "read_type": "ReadType",
    "file_access": "FileAccess",
    "compression": "Compression",
}
_AT_ONCE = 4096


class IndexMap(Mapping[int, tuple[str, int]]):
    """It lists this rank's samples, and looks up any."""

    def __init__(self, share: Share) -> None:
        self._share = share

    def __getitem__(self, sample: int) -> tuple[str, int]:
        file, item = map(int, self._share.locate(int(sample)))
        if not 0 <= file < len(self._share.paths):
            raise KeyError(sample)
        return self._share.paths[file], item

    def __iter__(self) -> Iterator[int]:
        return iter(self._share.samples)

    def __len__(self) -> int:
        return len(self._share.samples)


class _Duty(Sequence[Any]):
    """The samples that one worker goes through in an epoch."""

    def __init__(self, share: Share, epoch: int, steps: range) -> None:
        self._share, self._epoch = share, epoch
        self._positions = range(steps.start * share.split.batch_size, steps.stop * share.split.batch_size)

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [self[one] for one in range(len(self))[at]]
        return next(self._entries([self._positions[at]]))

    def __iter__(self) -> Iterator[Any]:
        for start in range(0, len(self), _AT_ONCE):
            yield from self._entries(self._positions[start : start + _AT_ONCE])

    def _entries(self, positions: Sequence[int]) -> Iterator[tuple[int, str, int]]:
        index = IndexMap(self._share)
        return ((one, *index[one]) for one in self._share.at(self._epoch, np.array(positions)).tolist())


@dataclass(frozen=True)
class Stage:
    """`hosts` has each rank's machine."""

    settings: Settings
    train: Share
    valid: Share
    hosts: list[str]

    def __reduce__(self) -> tuple[Any, ...]:
        return Stage, (self.settings, self.train, self.valid, self.hosts)

    @cached_property
    def args(self) -> Any:
        names.provide()
        settings, rank, mpi = self.settings, self.train.rank, names.dlio("utils.utility", "DLIOMPI").get_instance()
        if not hasattr(mpi, "mpi_rank") or isinstance(mpi, common.DLIOMPI):
            mpi.set_parent_values(rank, self.train.ranks)
        machines, host = list(dict.fromkeys(self.hosts)), self.hosts[rank]
        mpi.mpi_local_rank, mpi.mpi_ppn = self.hosts[:rank].count(host), self.hosts.count(host)
        mpi.mpi_node, mpi.mpi_nodes = machines.index(host), len(machines)
        given = {one.name: getattr(settings, one.name) for one in fields(settings)}
        given |= {name: value.written() for name, value in given.items() if isinstance(value, Seconds)}
        given["data_loader_sampler"] = settings.sampler
        given |= {name: self.member(kind, given[name]) for name, kind in _ENUMERATED.items()}
        shape, dtype = settings.resized
        args = names.dlio("utils.config", "ConfigArguments").get_instance()
        vars(args).update(
            given,
            my_rank=rank,
            comm_size=self.train.ranks,
            data_folder=settings.root,
            dimension=int(math.sqrt(settings.record_length)),
            max_dimension=shape[0],
            resized_image=np.random.default_rng(0).integers(255, size=shape, dtype=np.uint8).astype(dtype, copy=False),
            logger=common.DLIOLogger.get_instance(),
            file_map=[],
            _preprocess=settings.preprocess_time,
            _settings=settings,
        )
        for share, long, short, steps in (
            (self.train, "train", "train", "training"),
            (self.valid, "eval", "val", "eval"),
        ):
            setattr(args, f"file_list_{long}", share.paths)
            setattr(args, f"total_samples_{long}", share.split.samples if share.paths else 0)
            setattr(args, f"{steps}_steps", share.steps)
            setattr(args, f"{short}_global_index_map", IndexMap(share))
            setattr(args, f"{short}_file_map", {})
        args.reader_class = names.reader_class(settings.reader_classname) if settings.reader_classname else None
        return args

    def member(self, enumeration: str, value: str) -> Any:
        """A real install may be too old to have it."""
        return next((one for one in names.dlio("common.enumerations", enumeration) if one.value == value), value)

    def enter(self, share: Share, epoch: int) -> dict[int, Sequence[Any]]:
        """Fill the split's `file_map` for an epoch. It stays one object, as readers hold on to it."""
        workers = max(self.settings.read_threads, 1)
        duties: dict[int, Sequence[Any]] = getattr(self.args, f"{'train' if share is self.train else 'val'}_file_map")
        duties.update({one: _Duty(share, epoch, share.steps_of(one, workers)) for one in range(workers)})
        duties[-1] = _Duty(share, epoch, range(share.steps))
        return duties
