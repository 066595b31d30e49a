"""The values of a list column as bytes, each with a tag that says how to read it back. Nothing is pickled."""

import io
import json
from enum import IntEnum
from typing import Any

import numpy as np

from stoker.errors import DataError
from stoker.sources.npy import retried

VERSION = 2
MANIFEST = "manifest.json"


class Tag(IntEnum):
    NONE = 0
    TEXT = 1
    BYTES = 2
    JSON = 3
    ARRAY = 4


def to_cell(name: str, value: Any) -> tuple[Tag, bytes]:
    if isinstance(value, str):
        return Tag.TEXT, value.encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return Tag.BYTES, value
    if value is None:
        return Tag.NONE, b""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        np.save(stream := io.BytesIO(), value)
        return Tag.ARRAY, stream.getvalue()
    try:
        text = json.dumps(value)
        # By repr, in which NaN equals itself, and a tuple or a NumPy float differs from what comes back.
        if repr(json.loads(text)) == repr(value):
            return Tag.JSON, text.encode()
    except (TypeError, ValueError, RecursionError):
        pass
    raise DataError(
        f"column {name!r} holds {value!r:.80}, which a cache cannot keep unchanged; turn it into numbers, text, "
        "bytes, an array or plain JSON with cast or map, or leave it out with select"
    )


def from_cell(tag: int, cell: bytes) -> Any:
    if tag == Tag.TEXT:
        return cell.decode(errors="surrogatepass")
    if tag == Tag.ARRAY:
        return retried(lambda: np.load(io.BytesIO(cell)))
    return cell if tag == Tag.BYTES else json.loads(cell) if tag == Tag.JSON else None
