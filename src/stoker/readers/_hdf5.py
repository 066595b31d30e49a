"""A reader that keeps a handle, and closes it."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np

from stoker.errors import DataError
from stoker.messages import listing
from stoker.readers._arrays import checked_keys, chosen, common_length
from stoker.sources.cf.decoding import Decoding
from stoker.sources.cf.rules import ATTRIBUTES
from stoker.sources.containers import Member
from stoker.sources.groups import refuse_samples, splits_among
from stoker.storage.files import File
from stoker.storage.remote.urls import is_url
from stoker.views.plugins.reader import FormatReader


class _Datasets(dict[str, Any]):
    """h5py's datasets by name. Looking one up in its file costs more than a small sample does."""

    def __init__(self) -> None:
        self.owned = ExitStack()
        # For those of a NetCDF file whose attributes change their values.
        self.decodings: dict[str, Decoding] = {}

    def close(self) -> None:
        self.owned.close()


class HDF5Reader(FormatReader):
    """A sample is a dict, with one row of each of the datasets `keys`, or of all.

    The variables of a NetCDF file have xarray's values, unless `decode_cf` is False.
    """

    extensions = (".h5", ".hdf5")
    keys: tuple[str, ...] | None = None
    decode_cf = True

    def __init__(
        self,
        dataset_type: Any = "train",
        thread_index: int = -1,
        epoch: int = 0,
        *,
        keys: str | Iterable[str] | None = None,
        decode_cf: bool | None = None,
    ) -> None:
        super().__init__(dataset_type, thread_index, epoch)
        self.keys = checked_keys(self.keys if keys is None else keys)
        self.decode_cf = self.decode_cf if decode_cf is None else decode_cf

    def count(self, filename: str) -> int:
        datasets = HDF5Reader.open(self, filename)
        with datasets.owned:
            return common_length(filename, {key: dataset.shape or () for key, dataset in datasets.items()}, 0)

    def open(self, filename: str) -> Any:
        """Return a dict of h5py's datasets, whose `close` closes the file."""
        from stoker.sources.hdf5 import netcdf
        from stoker.sources.hdf5.layout import Layout
        from stoker.sources.hdf5.library import extra, h5py
        from stoker.sources.hdf5.members import MATLAB_OBJECT, is_matlab_object
        from stoker.storage.remote.streams import BlockingStream

        extra("hdf5plugin")
        datasets, present = _Datasets(), list[str]()
        with ExitStack() as owned:
            # h5py reads a path without the GIL, and an address only through a stream.
            place = owned.enter_context(BlockingStream(File.at(filename))) if is_url(filename) else filename
            file = owned.enter_context(h5py.File(place, "r"))
            if self.keys is None or not all(isinstance(file.get(key), h5py.Dataset) for key in self.keys):
                file.visititems(lambda name, item: present.append(name) if isinstance(item, h5py.Dataset) else None)
            else:
                present += self.keys
            found = {key: file[key] for key in chosen(filename, present, self.keys)}
            for key, dataset in found.items():
                label = f"{key!r} in {filename}"
                if is_matlab_object(dataset.id):
                    raise DataError(f"{label} {MATLAB_OBJECT}; choose others with keys=")
                if netcdf.is_bare_dimension(dataset.id):
                    if self.keys is not None:
                        raise DataError(f"{label} is a NetCDF dimension and has no values; choose others with keys=")
                    continue
                datasets[name := netcdf.shown_path(key)] = dataset
                attributes = netcdf.attributes_of(dataset.id, ATTRIBUTES) if self.decode_cf and dataset.shape else {}
                if attributes and netcdf.is_netcdf(dataset.id):
                    decoding = netcdf.decoding_of(dataset.id, Layout.of(dataset.id), attributes, label, True)
                    datasets.decodings |= {name: decoding} if decoding else {}
            if self.keys is None:
                _require_columns(filename, datasets)
            datasets.owned = owned.pop_all()
        return datasets

    def get_sample(self, filename: str, sample_index: int) -> Any:
        datasets = self.open_file_map[filename]
        sample = {key: dataset[sample_index] for key, dataset in datasets.items()}
        # A subclass may open a file as a plain dict.
        for key, decoding in getattr(datasets, "decodings", {}).items():
            sample[key] = decoding.of(np.array([sample[key]]))[0]
        return sample


def _require_columns(filename: str, datasets: _Datasets) -> None:
    members = {key: Member(one.shape[0], axes=one.ndim) if one.shape else Member(None) for key, one in datasets.items()}
    if splits := splits_among(members):
        raise DataError(f"{filename} holds the splits {listing(map(repr, splits))}; choose one's arrays with keys=")
    refuse_samples(filename, members, "name the arrays that are columns with keys=")
