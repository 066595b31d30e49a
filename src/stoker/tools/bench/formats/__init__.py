"""Stoker's own readers of DLIO's files.

A `Dataset` keeps decoded windows and reads every file's header as it opens, which would take work out of the
measurement. So these use the parsers of Stoker's sources, and go to the storage for each sample in each epoch.
"""

from importlib import import_module

from stoker.tools.bench.formats.base import Format
from stoker.tools.bench.settings import Settings

_CLASSES = {
    "npz": "arrays.Npz",
    "npy": "arrays.Npy",
    "hdf5": "hdf5.Hdf5",
    "tfrecord": "records.TFRecord",
    "indexed_binary": "records.Indexed",
    "mmap_indexed_binary": "records.Indexed",
    "csv": "decoded.Csv",
    "jpeg": "decoded.Image",
    "png": "decoded.Image",
    "parquet": "decoded.Parquet",
}


def format_of(settings: Settings) -> Format:
    module, name = _CLASSES[settings.format].split(".")
    reader: Format = getattr(import_module(f"{__name__}.{module}"), name)(settings)
    return reader
