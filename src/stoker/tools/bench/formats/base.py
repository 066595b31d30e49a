"""What the formats share."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias, TypeVar

from stoker.columns.arrays import Array, Indices
from stoker.errors import DataError
from stoker.messages import counted
from stoker.support.lru import LRU
from stoker.tools.bench.formats.disk import Disk
from stoker.tools.bench.settings import Settings

T = TypeVar("T")

# The bytes of each sample, as the rows of an array if they are of one size. Then the bytes that they take in the file.
Samples: TypeAlias = tuple[Array | Sequence[Array], float]


class Format(ABC):
    """Reads the samples of one of DLIO's formats. It is thread-safe."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.disk = settings, Disk(settings)
        self._lock = threading.Lock()
        self._recent: LRU[Hashable, tuple[threading.Lock, list[Any]]] = LRU(settings.read_threads + 1)

    @abstractmethod
    def read(self, path: str, items: Indices) -> Samples:
        """Return the samples at rising places in a file. They last until this thread reads again."""

    def forget(self) -> None:
        """Drop what `recent` has kept. It is called between epochs, so that no sample is counted twice for one read."""
        self._recent.clear()

    def recent(self, name: Hashable, load: Callable[[], T]) -> T:
        """Load a file or a row group that must be read whole. The last few are kept, for their other samples."""
        with self._lock:
            lock, held = self._recent.get_or_make(name, lambda: (threading.Lock(), []))
        with lock:
            if not held:
                held.append(load())
        value: T = held[0]
        return value

    def require(self, path: str, count: int) -> None:
        if count < self.settings.num_samples_per_file:
            raise DataError(
                f"{path} has {counted(count, 'sample')}, and dataset.num_samples_per_file is "
                f"{self.settings.num_samples_per_file:,}; correct that, or generate the data again"
            )

    def require_plain_reads(self, what: str) -> None:
        if not self.disk.is_plain:
            raise ValueError(f"Stoker cannot honour reader.odirect or reader.transfer_size for {what}; leave them out")
