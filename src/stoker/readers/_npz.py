"""A reader that loads a whole file when it opens it."""

from collections.abc import Iterable
from typing import Any
from zipfile import ZipFile

import numpy as np

from stoker.arguments import integer
from stoker.readers._arrays import checked_keys, chosen, common_length
from stoker.sources.npy import parse_header
from stoker.storage.files import File
from stoker.views.plugins.reader import FormatReader


class NPZReader(FormatReader):
    """A sample is a dict, with one index on `axis` of each of the arrays `keys`, or of all."""

    extensions = ".npz"
    keys: tuple[str, ...] | None = None
    axis = 0

    def __init__(
        self,
        dataset_type: Any = "train",
        thread_index: int = -1,
        epoch: int = 0,
        *,
        keys: str | Iterable[str] | None = None,
        axis: int | None = None,
    ) -> None:
        super().__init__(dataset_type, thread_index, epoch)
        self.keys = checked_keys(self.keys if keys is None else keys)
        self.axis = integer("axis", self.axis if axis is None else axis)

    def count(self, filename: str) -> int:
        """Count the samples from the arrays' headers."""
        file, shapes = File.at(filename), {}
        with file.stream() as stream, ZipFile(stream) as archive:
            members = {name.removesuffix(".npy"): name for name in archive.namelist()}
            for key in chosen(filename, members, self.keys):
                with archive.open(members[key]) as member:

                    def read(offset: int, count: int) -> bytes:
                        member.seek(offset)
                        return member.read(count)

                    size = archive.getinfo(members[key]).file_size
                    shapes[key] = parse_header(file, f"{key!r} in {filename}", read, size).shape
        return common_length(filename, shapes, self.axis)

    def open(self, filename: str) -> Any:
        """Return a dict of arrays."""
        with File.at(filename).stream() as stream, np.lib.npyio.NpzFile(stream) as archive:
            return {key: archive[key] for key in chosen(filename, archive.files, self.keys)}

    def get_sample(self, filename: str, sample_index: int) -> Any:
        # Copied, since a view would keep the whole array in memory. `take` would copy all of a strided array.
        arrays = self.open_file_map[filename].items()
        return {key: array[(slice(None),) * (self.axis % array.ndim) + (sample_index,)].copy() for key, array in arrays}
