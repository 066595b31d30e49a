"""The class that a reader plugin derives from. Its methods have the names and signatures of DLIO's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from mmap import mmap
from typing import Any, ClassVar, Self


def closer_of(handle: Any) -> Callable[[], object] | None:
    """Return the handle's `close`, if any. A memory map is left open, since rows may still look into it."""
    return None if isinstance(handle, mmap) else getattr(handle, "close", None)


class FormatReader:
    """Reads the samples of files in a format of your own. Define `get_sample`, and usually `open` and `count`.

    Each worker has an instance of its own, so nothing here need be thread-safe.
    """

    # Only a folder's files with these extensions are read.
    extensions: ClassVar[str | tuple[str, ...]] = ()
    # This limit is for each instance. With None it follows from the process's limit on descriptors.
    max_open_files: int | None = None

    dataset_type: Any = "train"
    thread_index: int = -1
    # This holds what `open` returned for each file, and None once the file has been closed.
    open_file_map: dict[str, Any]
    # `read_index` finds each sample's file, and its place there, in this.
    global_index_map: Mapping[int, tuple[str, int]]
    # For each `thread_index`, this lists the number, the file and the place of each sample that `next` reads.
    file_map: Mapping[int, Sequence[tuple[int, str, int]]]
    batch_size: int = 1
    step: int = 1
    image_idx: int = 0
    # This is the file that `read_index` or `next` last read.
    __current: str | None = None

    def __new__(cls, *_: Any, **__: Any) -> Self:
        # They are set here, so that a subclass need not call this class's `__init__`.
        reader = super().__new__(cls)
        vars(reader).update(open_file_map={}, global_index_map={}, file_map={})
        return reader

    def __init__(self, dataset_type: Any = "train", thread_index: int = -1, epoch: int = 0) -> None:
        self.dataset_type, self.thread_index = dataset_type, thread_index

    def open(self, filename: str) -> Any:
        """Open a file and return any handle. It is kept in `open_file_map[filename]` while the file is open."""

    def get_sample(self, filename: str, sample_index: int) -> Any:
        """Return one row of an open file: an array, or a dict or a tuple of values."""

    def get_samples(self, filename: str, sample_indices: Sequence[int]) -> Sequence[Any]:
        """Return a list of an open file's rows, for sorted indices. Define it if many at once cost less."""
        return [self.get_sample(filename, index) for index in sample_indices]

    def count(self, filename: str) -> int | None:
        """Return a file's number of samples, or None to use `samples_per_file`. It may use `open_file_map`."""
        return None

    def close(self, filename: str) -> None:
        """Close what `open` returned, if that has a `close` method and is no memory map."""
        if (close := closer_of(self.open_file_map.get(filename))) is not None:
            with suppress(BufferError):
                close()

    def finalize(self) -> None:
        """Close whatever is still open. It is called once, when the worker ends."""
        for filename in list(self.open_file_map):
            self.__close_file(filename)

    def read_index(self, global_sample_idx: int, step: int) -> Any:
        """Return the sample with this number in `global_index_map`. Its file stays open until another is needed."""
        self.step, self.image_idx = step, global_sample_idx
        return self.__sample(*self.global_index_map[global_sample_idx])

    def next(self) -> Iterator[Any]:
        """Yield the samples of `file_map[thread_index]`, in lists of `batch_size`. The last may be shorter."""
        batch = []
        for number, filename, sample_index in self.file_map[self.thread_index]:
            self.image_idx = number
            batch.append(self.__sample(filename, sample_index))
            if len(batch) == self.batch_size:
                yield batch
                batch, self.step = [], self.step + 1
        self.__switch_to(None)
        if batch:
            yield batch

    def is_index_based(self) -> bool:
        return True

    def is_iterator_based(self) -> bool:
        return True

    def __sample(self, filename: str, sample_index: int) -> Any:
        if filename != self.__current or self.open_file_map.get(filename) is None:
            self.__switch_to(filename)
        return self.get_sample(filename, sample_index)

    def __switch_to(self, filename: str | None) -> None:
        before, self.__current = self.__current, None
        if before is not None:
            self.__close_file(before)
        if filename is not None and self.open_file_map.get(filename) is None:
            self.open_file_map[filename] = self.open(filename)
        self.__current = filename

    def __close_file(self, filename: str) -> None:
        if self.open_file_map.get(filename) is not None:
            try:
                self.close(filename)
            finally:
                self.open_file_map[filename] = None
