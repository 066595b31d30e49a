"""A reader that keeps a handle, and closes it."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from stoker.dataset.plugins.reader import FormatReader
from stoker.readers._arrays import checked_keys, chosen, common_length
from stoker.storage.files import File
from stoker.storage.remote.urls import is_url


class _Datasets(dict[str, Any]):
    """h5py's datasets by name. Looking one up in its file costs more than a small sample does."""

    def __init__(self) -> None:
        self.owned = ExitStack()

    def close(self) -> None:
        self.owned.close()


class HDF5Reader(FormatReader):
    """A sample is a dict, with one row of each of the datasets `keys`, or of all."""

    extensions = (".h5", ".hdf5")
    keys: tuple[str, ...] | None = None

    def __init__(
        self,
        dataset_type: Any = "train",
        thread_index: int = -1,
        epoch: int = 0,
        *,
        keys: str | Iterable[str] | None = None,
    ) -> None:
        super().__init__(dataset_type, thread_index, epoch)
        self.keys = checked_keys(self.keys if keys is None else keys)

    def count(self, filename: str) -> int:
        datasets = HDF5Reader.open(self, filename)
        with datasets.owned:
            return common_length(filename, {key: dataset.shape or () for key, dataset in datasets.items()}, 0)

    def open(self, filename: str) -> Any:
        """A dict of h5py's datasets, whose `close` closes the file."""
        from stoker.sources.hdf5.library import extra, h5py

        extra("hdf5plugin")
        datasets, present = _Datasets(), list[str]()
        with ExitStack() as owned:
            # h5py reads a path without the GIL, and an address only through a stream.
            place = owned.enter_context(File.at(filename).stream()) if is_url(filename) else filename
            file = owned.enter_context(h5py.File(place, "r"))
            if self.keys is None or not all(isinstance(file.get(key), h5py.Dataset) for key in self.keys):
                file.visititems(lambda name, item: present.append(name) if isinstance(item, h5py.Dataset) else None)
            else:
                present += self.keys
            datasets.update({key: file[key] for key in chosen(filename, present, self.keys)})
            datasets.owned = owned.pop_all()
        return datasets

    def get_sample(self, filename: str, sample_index: int) -> Any:
        return {key: dataset[sample_index] for key, dataset in self.open_file_map[filename].items()}
