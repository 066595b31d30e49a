"""The class that a reader plugin derives from. Its methods have the names and signatures of DLIO's."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from mmap import mmap
from typing import Any, ClassVar, Self


def closer_of(handle: Any) -> Callable[[], object] | None:
    """Rows may still look into a memory map, so that is left to be unmapped with the last of them."""
    return None if isinstance(handle, mmap) else getattr(handle, "close", None)


class FormatReader:
    """Reads the samples of files in a format of your own. Define `get_sample`, and usually `open` and `count`.

    Each worker has an instance of its own, so nothing here need be thread-safe.
    """

    # Chooses among the files of a folder.
    extensions: ClassVar[str | tuple[str, ...]] = ()
    # For each instance. With None it follows from the process's limit on descriptors.
    max_open_files: int | None = None

    dataset_type: Any = "train"
    thread_index: int = -1
    # What `open` returned for each file, and None once the file has been closed.
    open_file_map: dict[str, Any]
    # For `read_index`: the file and the place in it of each sample.
    global_index_map: Mapping[int, tuple[str, int]]
    # For `next`: the number, the file and the place in it of each sample that a `thread_index` is to read.
    file_map: Mapping[int, Sequence[tuple[int, str, int]]]
    batch_size: int = 1
    step: int = 1
    image_idx: int = 0
    # The file that `read_index` or `next` last read.
    __current: str | None = None

    def __new__(cls, *_: Any, **__: Any) -> Self:
        # Here, so that a subclass need not call this class's `__init__`.
        reader = super().__new__(cls)
        vars(reader).update(open_file_map={}, global_index_map={}, file_map={})
        return reader

    def __init__(self, dataset_type: Any = "train", thread_index: int = -1, epoch: int = 0) -> None:
        self.dataset_type, self.thread_index = dataset_type, thread_index

    def open(self, filename: str) -> Any:
        """Returns anything. The caller keeps it in `open_file_map[filename]` while the file is open."""

    def get_sample(self, filename: str, sample_index: int) -> Any:
        """One row of an open file: an array, or a dict or a tuple of values."""

    def get_samples(self, filename: str, sample_indices: Sequence[int]) -> Sequence[Any]:
        """A list of rows of an open file, for indices that never fall. Define it if many at once cost less."""
        return [self.get_sample(filename, index) for index in sample_indices]

    def count(self, filename: str) -> int | None:
        """The samples in a file, or None to leave that to `samples_per_file`. It may use `open_file_map[filename]`."""
        return None

    def close(self, filename: str) -> None:
        """Closes what `open` returned, if that has a `close` method and is no memory map."""
        if (close := closer_of(self.open_file_map.get(filename))) is not None:
            with suppress(BufferError):
                close()

    def finalize(self) -> None:
        """Called once, when the worker ends. Closes whatever is still open."""
        for filename in list(self.open_file_map):
            self.__shut(filename)

    def read_index(self, global_sample_idx: int, step: int) -> Any:
        """The sample that has this number in `global_index_map`. Its file stays open until another is needed."""
        self.step, self.image_idx = step, global_sample_idx
        return self.__sample(*self.global_index_map[global_sample_idx])

    def next(self) -> Iterator[Any]:
        """The samples of `file_map[thread_index]`, in lists of `batch_size`. The last may be shorter."""
        batch = []
        for number, filename, sample_index in self.file_map[self.thread_index]:
            self.image_idx = number
            batch.append(self.__sample(filename, sample_index))
            if len(batch) == self.batch_size:
                yield batch
                batch, self.step = [], self.step + 1
        self.__turn_to(None)
        if batch:
            yield batch

    def is_index_based(self) -> bool:
        return True

    def is_iterator_based(self) -> bool:
        return True

    def __sample(self, filename: str, sample_index: int) -> Any:
        if filename != self.__current or self.open_file_map.get(filename) is None:
            self.__turn_to(filename)
        return self.get_sample(filename, sample_index)

    def __turn_to(self, filename: str | None) -> None:
        before, self.__current = self.__current, None
        if before is not None:
            self.__shut(before)
        if filename is not None and self.open_file_map.get(filename) is None:
            self.open_file_map[filename] = self.open(filename)
        self.__current = filename

    def __shut(self, filename: str) -> None:
        if self.open_file_map.get(filename) is not None:
            try:
                self.close(filename)
            finally:
                self.open_file_map[filename] = None
