"""The classes that DLIO's plugins derive from. Nothing in them is abstract, as its own examples leave methods out."""

import io
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from stoker.arguments import need
from stoker.sources.npy import retried
from stoker.tools.bench.formats import format_of
from stoker.tools.bench.plugins.common import ConfigArguments


def _for_split(holder: Any, dataset_type: Any) -> bool:
    holder._args, holder.dataset_type = (args := ConfigArguments.get_instance()), dataset_type
    trains = str(dataset_type) == "train"
    holder.logger, holder.batch_size = args.logger, args.batch_size if trains else args.batch_size_eval
    return trains


class FormatReader:
    """As in DLIO, what `get_sample` returns is dropped, and a batch is made of one constant array."""

    read_images = 0
    _args: Any
    batch_size: int

    def __init__(self, dataset_type: Any, thread_index: int, epoch: int = 0) -> None:
        trains, args = _for_split(self, dataset_type), ConfigArguments.get_instance()
        self.thread_index, self.step, self.image_idx = thread_index, 1, 0
        self.open_file_map: dict[str, Any] = {}
        self._file_list = args.file_list_train if trains else args.file_list_eval
        self.global_index_map = args.train_global_index_map if trains else args.val_global_index_map
        self.file_map = args.train_file_map if trains else args.val_file_map
        self.__random = np.random.default_rng()

    def open(self, filename: str) -> Any:
        pass

    def close(self, filename: str) -> None:
        pass

    def get_sample(self, filename: str, sample_index: int) -> Any:
        pass

    def preprocess(self, a: Any = None) -> Any:
        if self._args._preprocess:
            time.sleep(self._args._preprocess.draw(self.__random))
        return a

    def resize(self, image: Any) -> Any:
        return self._args.resized_image

    def read_index(self, global_sample_idx: int, step: int) -> Any:
        self.step, self.image_idx = step, global_sample_idx
        filename, sample_index = self.global_index_map[global_sample_idx]
        self.__read(filename, sample_index)
        if str(self._args.read_type) == "on_demand":
            self.__shut(filename)
        return self._args.resized_image

    def next(self) -> Iterator[Any]:
        self.step, current, count = 1, None, 0
        for count, (self.image_idx, filename, sample_index) in enumerate(self.file_map[self.thread_index], 1):  # noqa: B020
            if current not in (None, filename):
                self.__shut(str(current))
            self.__read(current := filename, sample_index)
            if not count % self.batch_size:
                self.step += 1
                yield np.array([self._args.resized_image] * self.batch_size)
        if current is not None:
            self.__shut(current)

    def finalize(self) -> None:
        for filename in list(self.open_file_map):
            self.__shut(filename)

    def is_index_based(self) -> bool:
        return True

    def is_iterator_based(self) -> bool:
        return True

    def __read(self, filename: str, sample_index: int) -> None:
        opened = vars(self).setdefault("_opened", set())  # `open` may have returned None
        if filename not in opened:
            self.open_file_map[filename] = self.open(filename)
            opened.add(filename)
        FormatReader.read_images += 1
        self.get_sample(filename, sample_index)
        self.preprocess()

    def __shut(self, filename: str) -> None:
        if filename in vars(self).get("_opened", ()):
            vars(self)["_opened"].remove(filename)
            self.close(filename)
            self.open_file_map[filename] = None


class NPYReader(FormatReader):
    def open(self, filename: str) -> Any:
        return retried(lambda: np.load(filename))

    def get_sample(self, filename: str, sample_index: int) -> Any:
        return self.open_file_map[filename][..., sample_index]


class NPZReader(NPYReader):
    def open(self, filename: str) -> Any:
        with np.load(filename) as archive:
            return retried(lambda: archive["x"])


class HDF5Reader(FormatReader):
    def open(self, filename: str) -> Any:
        return need("h5py", "hdf5", "h5py").File(filename, "r")

    def close(self, filename: str) -> None:
        self.open_file_map[filename].close()

    def get_sample(self, filename: str, sample_index: int) -> Any:
        file = self.open_file_map[filename]
        return [file[name][sample_index] for name in [one for one in file if "records_" in one] or ["records"]][0]  # noqa: RUF015


class _RowReader(FormatReader):
    def get_sample(self, filename: str, sample_index: int) -> Any:
        return self.open_file_map[filename][sample_index]


class CSVReader(_RowReader):
    def open(self, filename: str) -> Any:
        from stoker.tools.bench.formats.decoded import csv_lines, csv_values

        with open(filename, "rb") as file:
            return np.array([csv_values(filename, line) for line in csv_lines(filename, file.read())])


class ImageReader(FormatReader):
    def open(self, filename: str) -> Any:
        with open(filename, "rb") as file:
            pillow = need("PIL.Image", "images", "pillow")
            return np.asarray(pillow.open(io.BytesIO(file.read()), formats=("JPEG", "PNG")))

    def get_sample(self, filename: str, sample_index: int) -> Any:
        return self.open_file_map[filename]


class _OwnReader(FormatReader):
    """Through Stoker's reader of the workload's format."""

    _format: Any = None

    def get_sample(self, filename: str, sample_index: int) -> Any:
        self._format = self._format or format_of(self._args._settings)
        return self._format.read(filename, np.array([sample_index]))[0][0].copy()


READERS = {
    "npz": NPZReader,
    "npy": NPYReader,
    "hdf5": HDF5Reader,
    "csv": CSVReader,
    "jpeg": ImageReader,
    "png": ImageReader,
    "synthetic": FormatReader,
}
TFReader = IndexedBinaryReader = IndexedBinaryMMapReader = _OwnReader


class ReaderFactory:
    @staticmethod
    def get_reader(type: Any, dataset_type: Any, thread_index: int, epoch_number: int) -> Any:
        reader = ConfigArguments.get_instance().reader_class or READERS.get(str(type), _OwnReader)
        return reader(dataset_type, thread_index, epoch_number)


class BaseDataLoader:
    _args: Any

    def __init__(self, format_type: Any, dataset_type: Any, epoch_number: int, data_loader_type: Any = None) -> None:
        trains = _for_split(self, dataset_type)
        self.format_type, self.epoch_number, self.data_loader_type = format_type, epoch_number, data_loader_type
        self.num_samples = self._args.total_samples_train if trains else self._args.total_samples_eval

    def read(self) -> None:
        pass

    def next(self) -> Any:
        pass

    def finalize(self) -> None:
        pass
