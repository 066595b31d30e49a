"""NumPy's own file format."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from tokenize import TokenError
from typing import Any

import numpy as np

from stoker.errors import DataError
from stoker.sources.arrays import Arrays, named_columns
from stoker.sources.flat import Stored, open_stored
from stoker.sources.opened import Chain, Opened
from stoker.storage.files import File

MAGIC = b"\x93NUMPY"
_MOST_HEADER_BYTES = 1 << 20
_MOST_ROWS = 1 << 62
_PARSE_RETRIES = 8


def open_npy(paths: Sequence[str], *, allow_pickle: bool = False) -> Opened:
    arrays = [read_header(File.opened(path)) for path in paths]
    pickled = [array.file.path for array in arrays if array.dtype.hasobject]
    if not pickled:
        return open_stored(arrays, "npy")
    if not allow_pickle:
        raise pickle_refusal(pickled[0])
    return Chain([_unpickled(array.file) for array in arrays], paths)


def _unpickled(file: File) -> Arrays:
    def load() -> Any:
        with file.stream() as stream:
            return np.load(stream, allow_pickle=True)

    array = retried(load)
    file.check()
    return Arrays(named_columns(array, None))


def pickle_refusal(where: str) -> DataError:
    return DataError(
        f"{where} holds pickled Python objects, and reading them can run any code; "
        "if you trust the file, pass allow_pickle=True"
    )


def read_header(file: File) -> Stored:
    """Return where the array lies, once it is known that the file holds all of it."""
    array = parse_header(file, file.path, file.read, file.size)
    if not array.shape:
        raise DataError(f"{file.path} holds a single value and no rows; save it with at least one axis")
    return require_whole(array, file.path, file.size)


def require_whole(array: Stored, where: str, size: int) -> Stored:
    """Return the array, if `size` bytes are its header and all of it, and no more."""
    end = array.offset + array.nbytes
    if array.dtype.hasobject or end == size:
        return array
    if end > size:
        raise DataError(
            f"{where} is cut short: {array.shape} {array.dtype} needs {end:,} bytes, and it has "
            f"{size:,}; copy or write it again"
        )
    raise DataError(
        f"{where} has {size - end:,} bytes after its array of shape {array.shape}, which may be more rows; "
        "if several arrays were saved into it, give each a file, and else save it again with numpy.save"
    )


def retried(parse: Callable[[], Any]) -> Any:
    """Retry whatever parses a header. Python 3.11's `ast` may raise SystemError if two threads are in it at once."""
    for _ in range(_PARSE_RETRIES):
        with suppress(SystemError):
            return parse()
    return parse()


def parse_header(file: File, where: str, read: Callable[[int, int], bytes], size: int) -> Stored:
    """Parse the header of `size` bytes of NPY, in a file or in part of one, that `read(offset, count)` gives."""
    head = read(0, 4096)
    if not head.startswith(MAGIC):
        if MAGIC.startswith(head):
            raise DataError(f"{where} is cut short at {len(head)} bytes; copy or write it again")
        raise DataError(
            f'{where} has no NPY header; if it holds bare values, pass format="raw" with dtype= and shape=, '
            "or for tokens use stoker.tokens with dtype="
        )
    header = _Header(where, head, read, size)
    try:
        shape, fortran, dtype = retried(header.parsed)
        if not all(type(axis) is int and 0 <= axis <= _MOST_ROWS for axis in shape) or dtype.shape or len(shape) > 32:
            raise ValueError(f"no array has the dtype {dtype} and the shape {shape}")
    except DataError:
        raise
    except (SyntaxError, TokenError, ValueError, TypeError, LookupError, RecursionError, MemoryError) as error:
        raise DataError(f"{where} has a damaged NPY header ({error!s:.120}); copy or write it again") from error
    return Stored(file, header.position, dtype, shape, fortran)


class _Header:
    """The start of an NPY file, as a stream for NumPy that refuses to read far. `head` is its first bytes."""

    def __init__(self, where: str, head: bytes, read: Callable[[int, int], bytes], size: int) -> None:
        self._where, self._head, self._read, self._size = where, head, read, size
        self.position = 0

    def read(self, count: int = 0, /) -> bytes:
        start, self.position = self.position, self.position + count
        if count > _MOST_HEADER_BYTES:
            raise DataError(f"{self._where} has an NPY header over 1 MiB; save it with numpy.save")
        if self.position > self._size:
            raise DataError(
                f"{self._where} is cut short inside its header, at {self._size} bytes; copy or write it again"
            )
        return self._head[start : self.position] if self.position <= len(self._head) else self._read(start, count)

    def parsed(self) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
        """Return the shape, whether the order is Fortran's, and the dtype."""
        self.position = 0
        version = np.lib.format.read_magic(self)
        if version == (1, 0):
            return np.lib.format.read_array_header_1_0(self, _MOST_HEADER_BYTES)
        if version == (2, 0):
            return np.lib.format.read_array_header_2_0(self, _MOST_HEADER_BYTES)
        if version != (3, 0):
            raise DataError(f"{self._where} has an unknown NPY version; save it with numpy.save")
        # NumPy has no public reader for version 3, which is version 2 in UTF-8. Escapes turn it into version 2.
        text = self.read(int.from_bytes(self.read(4), "little")).decode().encode("latin-1", "backslashreplace")
        return np.lib.format.read_array_header_2_0(io.BytesIO(len(text).to_bytes(4, "little") + text), len(text))
