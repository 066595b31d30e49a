"""What an array's metadata says about its chunks."""

import base64
import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from stoker.columns.arrays import Array
from stoker.sources.zarr.codecs import Direct, General, codec_names, direct_v3, library, named, parse

_STRING_CODECS = frozenset(("vlen-utf8", "vlen-bytes"))
# The object codecs that only parse their input.
_PARSING_CODECS = _STRING_CODECS | {"vlen-array", "json2", "msgpack2", "categorize"}
_OBJECTS = ("|O", "O")
_UNREAD = ("attributes", "dimension_names")


def may_run_code(document: Mapping[str, Any]) -> bool:
    names = set(codec_names([document.get(key) for key in ("filters", "compressor", "codecs")]))
    objects = document.get("dtype") in _OBJECTS
    return any("pickle" in name for name in names) or (objects and not names & _PARSING_CODECS)


def shape_of(document: Mapping[str, Any]) -> tuple[int, ...]:
    shape = tuple(document["shape"])
    if not all(type(axis) is int and 0 <= axis <= 1 << 62 for axis in shape):
        raise ValueError(f"its shape is {shape!r:.80}")
    return shape


def essence(document: Mapping[str, Any]) -> str:
    """Return all that decides how chunks are read. It leaves out the number of rows, so that like arrays share it."""
    kept = {key: value for key, value in document.items() if key not in _UNREAD}
    return json.dumps(kept | {"shape": [1, *shape_of(document)[1:]]}, sort_keys=True)


class Index:
    """The table in a shard that gives each chunk's offset and length."""

    def __init__(self, settings: Mapping[str, Any], grid: Sequence[int]) -> None:
        codecs = [named(codec) for codec in settings.get("index_codecs", ("bytes", "crc32c"))]
        self.grid, self.at_start = tuple(grid), settings.get("index_location") == "start"
        self.format = ">QQ" if codecs[0][1].get("endian") == "big" else "<QQ"
        self.checksum = library("numcodecs").get_codec({"id": "crc32c"}) if codecs[1:] else None
        self.size = 16 * math.prod(grid) + 4 * bool(codecs[1:])

    @staticmethod
    def is_plain(settings: Mapping[str, Any]) -> bool:
        names = [named(codec)[0] for codec in settings.get("index_codecs", ("bytes", "crc32c"))]
        return names in (["bytes"], ["bytes", "crc32c"])


class Layout:
    """`chunks` is the shape of what is decoded at once: in a sharded array, an inner chunk."""

    dtype: np.dtype[Any]
    chunks: tuple[int, ...]
    fill: Array
    key: Callable[[tuple[int, ...]], str]
    decode: Direct | General
    index: Index | None = None
    # The dtype of the values, if each item is an array of its own length.
    ragged: np.dtype[Any] | None = None

    def __init__(self, text: str) -> None:
        self.text, document = text, json.loads(text)
        if document.get("zarr_format") == 2:
            self._read_v2(document)
        else:
            self._read_v3(document)
        if len(self.chunks) != len(document["shape"]) or min(self.chunks) < 1:
            raise ValueError(f"its chunks have the shape {self.chunks}")

    def __reduce__(self) -> tuple[Any, ...]:
        return layout_of, (self.text,)

    def _read_v2(self, document: dict[str, Any]) -> None:
        configs = [config for config in (*(document.get("filters") or ()), document.get("compressor")) if config]
        given, fill = document["dtype"], document.get("fill_value")
        # zarr-python 2 wrote objects, and records with array fields, which version 3 does not read. So it is
        # shown only the codecs that tell it the data type.
        strings = [config for config in configs if config["id"] in _STRING_CODECS and given in _OBJECTS]
        objects, records = given in _OBJECTS and not strings, isinstance(given, list)
        shown = document | {"filters": strings or None, "compressor": None}
        metadata = parse(shown | {"dtype": "|u1", "fill_value": 0} if objects or records else shown).metadata
        self.chunks, self.key = metadata.chunks, metadata.encode_chunk_key
        if objects:
            self.ragged = next((np.dtype(one["dtype"]) for one in configs if one["id"] == "vlen-array"), None)
            self._set_values(np.dtype(object), fill if self.ragged is None else np.empty(0, self.ragged))
        elif records:
            dtype = np.lib.format.descr_to_dtype(given)
            self._set_values(dtype, np.frombuffer(base64.b64decode(fill or "") or bytes(dtype.itemsize), dtype)[0])
        else:
            self._take_values(metadata)
        axes = range(len(self.chunks))
        self.decode = Direct(configs, self.dtype, self.chunks, axes[::-1] if metadata.order == "F" else axes)

    def _read_v3(self, document: dict[str, Any]) -> None:
        metadata, codecs = parse(document).metadata, document["codecs"]
        self._take_values(metadata)
        self.chunks, self.key = tuple(metadata.chunk_grid.chunk_shape), metadata.encode_chunk_key
        name, settings = named(codecs[0])
        if len(codecs) == 1 and name == "sharding_indexed" and Index.is_plain(settings):
            inner, codecs = tuple(settings["chunk_shape"]), settings["codecs"]
            self.index = Index(settings, [outer // one for outer, one in zip(self.chunks, inner, strict=True)])
            self.chunks = inner
        direct = direct_v3(codecs, self.dtype, self.chunks)
        self.decode = direct or General(document | {"codecs": codecs}, self.chunks)

    def _take_values(self, metadata: Any) -> None:
        fill = metadata.dtype.default_scalar() if metadata.fill_value is None else metadata.fill_value
        self._set_values(held_as(metadata.dtype.to_native_dtype()), fill)

    def _set_values(self, dtype: np.dtype[Any], fill: Any) -> None:
        self.dtype, self.fill = dtype, np.empty(1, dtype)
        self.fill[0] = fill


def held_as(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(object) if dtype.kind in "OT" else dtype


@lru_cache(64)
def layout_of(text: str) -> Layout:
    return Layout(text)
