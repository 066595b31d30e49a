"""Columns whose values are the names of folders, as Hive and Spark write them: `year=2024/city=New%20York`."""

import os
import re
from collections.abc import Mapping, Sequence
from urllib.parse import unquote

import numpy as np

from stoker.sources.arrow.convert import ArrowArray, ArrowType, pa
from stoker.storage.remote.urls import is_url

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_values(paths: Sequence[str]) -> list[dict[str, str | None]]:
    """Return each file's partition values.

    Above the folder that holds them all, the first ordinary name ends the search.
    """
    paths = ["/" + path.replace("://", "/", 1) if is_url(path) else path for path in paths]
    root = top = os.path.commonpath([os.path.dirname(path) for path in paths])
    while os.path.basename(top).find("=") > 0:
        top = os.path.dirname(top)
    shared = _pairs(root[len(top) :])
    return [shared | _pairs(os.path.dirname(path)[len(root) :]) for path in paths]


def _pairs(folders: str) -> dict[str, str | None]:
    pairs = (name.split("=", 1) for name in folders.split(os.sep) if name.find("=") > 0)
    return {unquote(key): None if value == _NULL else unquote(value) for key, value in pairs}


def partition_type(key: str, values: Sequence[Mapping[str, str | None]]) -> ArrowType:
    texts = {text for found in values if (text := found[key]) is not None}
    whole = all(re.fullmatch(r"-?[0-9]{1,19}", text) and -(1 << 63) <= int(text) < 1 << 63 for text in texts)
    return pa.int64() if texts and whole else pa.string()


def repeated(text: str | None, type: ArrowType, count: int) -> ArrowArray:
    if text is None:
        return pa.nulls(count, type)
    if type == pa.int64():
        return pa.Array.from_buffers(type, count, [None, pa.py_buffer(np.full(count, int(text), np.int64))])
    data = text.encode(errors="replace")
    one = pa.Array.from_buffers(type, 1, [None, pa.py_buffer(np.array([0, len(data)], np.int32)), pa.py_buffer(data)])
    return pa.DictionaryArray.from_arrays(repeated("0", pa.int64(), count), one, safe=False)
