"""Files of bare values, whose dtype and shape the user gives."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker import arguments
from stoker.errors import DataError
from stoker.sources.flat import Stored, open_stored
from stoker.sources.opened import Opened
from stoker.storage.files import File


def open_raw(paths: Sequence[str], *, dtype: Any = None, shape: int | Sequence[int] = (), offset: int = 0) -> Opened:
    """`shape` is that of one row, and `offset` the bytes to skip at the start of each file."""
    if dtype is None:
        raise ValueError(
            f'{paths[0]} is read as raw values, so it needs dtype=, such as "float32", and shape= for a row'
        )
    item = np.dtype(dtype)
    if item.hasobject or not item.itemsize:
        raise ValueError(f'a raw file cannot hold {item}; give a dtype of fixed size, such as "float32"')
    axes = shape if isinstance(shape, Sequence) else (shape,)
    row = (*(arguments.integer("each axis of shape", axis, 1) for axis in axes), *item.shape)
    offset = arguments.integer("offset", offset, 0)
    width = math.prod(row) * item.base.itemsize
    arrays = []
    for file in map(File.opened, paths):
        count, odd = divmod(file.size - offset, width)
        if odd or count < 0:
            raise DataError(
                f"{file.path} has {file.size:,} bytes, which after an offset of {offset} is no whole number of "
                f"{width}-byte rows of {row} {item.base}; check dtype, shape and offset, or copy the file again"
            )
        arrays.append(Stored(file, offset, item.base, (count, *row)))
    return open_stored(arrays, "raw")
