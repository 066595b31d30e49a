"""NPY and NPZ. The sample axis is last, so a sample is spread through its whole file."""

import io
import math
import struct
import zipfile
import zlib

import numpy as np

from stoker.columns.arrays import Array, Indices
from stoker.errors import DataError
from stoker.sources import npy
from stoker.sources.flat import Stored
from stoker.storage.files import File
from stoker.tools.bench.formats.base import Format, Samples
from stoker.tools.bench.formats.disk import cut_short, damaged
from stoker.tools.bench.settings import Settings

_ZIP_HEADER = struct.Struct("<4s4xH16xHH5s")
_MOST_HEADERS = 1 << 14


class Npy(Format):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._headers: dict[bytes, Stored] = {}

    def read(self, path: str, items: Indices) -> Samples:
        if self.settings.num_samples_per_file == 1:
            samples, stored = self._load(path, keep=False)
            if len(samples) == 1:
                return samples.view(np.uint8), stored
        else:
            samples, stored = self.recent(path, lambda: self._load(path, keep=True))
        return np.ascontiguousarray(samples[items]).view(np.uint8), stored * len(items) / len(samples)

    def _load(self, path: str, keep: bool) -> tuple[Array, int]:
        """Return a row for each sample, and the bytes that all of them take."""
        samples = self._samples(path, self.disk.read(path, keep=keep))
        return samples, samples.nbytes

    def _samples(self, path: str, data: Array) -> Array:
        head = data[: 10 + int.from_bytes(data[8:10].tobytes(), "little")].tobytes()
        # Parsing a header costs more than reading a small file.
        if (array := self._headers.get(head)) is None:
            array = npy.parse_header(File(path, len(data)), path, lambda at, n: data[at : at + n].tobytes(), len(data))
            if array.dtype.hasobject:
                raise DataError(f"{path} holds pickled objects, which are never loaded; generate the data again")
            self.require(path, array.shape[-1] if array.shape else 0)
            if len(self._headers) < _MOST_HEADERS and len(head) == array.offset:
                self._headers[head] = array
        if len(data) < (end := array.offset + array.nbytes):
            raise cut_short(path)
        values, count, cells = data[array.offset : end].view(array.dtype), array.shape[-1], math.prod(array.shape[:-1])
        return values.reshape(count, cells) if array.fortran or count == 1 else values.reshape(cells, count).T


class Npz(Npy):
    def _load(self, path: str, keep: bool) -> tuple[Array, int]:
        data = self.disk.read(path, keep=keep)
        if len(data) > _ZIP_HEADER.size and data[-22:-18].tobytes() == b"PK\x05\x06":
            magic, method, name_bytes, extra_bytes, name = _ZIP_HEADER.unpack_from(data.data)
            if (magic, method, name_bytes, name) == (b"PK\x03\x04", zipfile.ZIP_STORED, 5, b"x.npy"):
                samples = self._samples(path, data[_ZIP_HEADER.size + extra_bytes :])
                return samples, samples.nbytes
        try:
            with zipfile.ZipFile(io.BytesIO(data.data)) as archive:
                content, stored = archive.read("x.npy"), archive.getinfo("x.npy").compress_size
        except KeyError:
            raise DataError(f"{path} has no array x; name a reader for it in reader.reader_classname") from None
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError) as error:
            raise damaged(path, error) from error
        return self._samples(path, np.frombuffer(content, np.uint8)), stored
