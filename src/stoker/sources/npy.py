"""NumPy's own file format."""

import ast
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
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
    version = head[6:7]
    start = 10 if version == b"\x01" else 12
    length = int.from_bytes(head[8:start], "little")
    if version not in (b"\x01", b"\x02", b"\x03", b"") or any(head[7:8]) or length > _MOST_HEADER_BYTES:
        raise DataError(f"{where} has an unknown NPY version, or a header over 1 MiB; save it with numpy.save")
    if start + length > size:
        raise DataError(f"{where} is cut short inside its header, at {size} bytes; copy or write it again")
    raw = head[start : start + length] if start + length <= len(head) else read(start, length)
    try:
        text = raw.decode("utf-8" if version == b"\x03" else "latin-1")
        # Python 2 wrote long integers with an L.
        text = re.sub(r"""('[^']*'|"[^"]*")|(?<=\d)L\b""", r"\1", text)
        header = retried(lambda: ast.literal_eval(text))
        dtype, shape = np.lib.format.descr_to_dtype(header["descr"]), header["shape"]
        if not isinstance(shape, tuple) or not all(type(axis) is int and 0 <= axis <= _MOST_ROWS for axis in shape):
            raise ValueError(f"its shape is {shape!r:.80}")
        if not isinstance(header["fortran_order"], bool) or dtype.shape or len(shape) > 32:
            raise ValueError("its fields are not those of an array")
    except (SyntaxError, ValueError, TypeError, LookupError, RecursionError, MemoryError) as error:
        raise DataError(f"{where} has a damaged NPY header ({error!s:.120}); copy or write it again") from error
    return Stored(file, start + length, dtype, shape, header["fortran_order"])
