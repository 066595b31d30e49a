"""From a chunk's bytes to its values: by numcodecs where the codecs are common, and else by zarr-python."""

import asyncio
import gzip
import itertools
import math
import warnings
import zlib
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stoker.arguments import need
from stoker.columns.arrays import Array
from stoker.runner.ordered import map_in_order
from stoker.sources.zips import Damage

_STANDARD = ("blosc", "crc32c", "gzip", "zstd")
_SLOTS = 1 << 20
# These are zlib's `wbits` for the codecs that it decodes, and the bytes that it takes and gives at a time.
_WRAPPERS = {"zlib": zlib.MAX_WBITS, "gzip": 16 + zlib.MAX_WBITS}
_PACKED_PIECE, _PIECE = 256 << 10, 1 << 20


def library(module: str = "zarr") -> Any:
    # Importing zarr also stops Blosc from starting threads of its own.
    need("zarr", "zarr", "zarr")
    return need(module, "zarr", "zarr")


def named(codec: Any) -> tuple[str, dict[str, Any]]:
    """Return a version 3 codec's name and settings."""
    return (codec, {}) if isinstance(codec, str) else (codec["name"], codec.get("configuration") or {})


def codec_names(value: Any) -> Iterator[str]:
    """Yield every name or id in some codecs' metadata, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping):
        yield from codec_names([value.get("id"), value.get("name")])
        yield from codec_names([item for item in value.values() if not isinstance(item, str)])
    elif isinstance(value, list | tuple):
        for item in value:
            yield from codec_names(item)


def _zstd_size(packed: Any) -> int | None:
    head = bytes(packed[:18])
    if len(head) < 6 or not head.startswith(b"\x28\xb5\x2f\xfd"):
        return None
    single = bool(head[4] & 0x20)
    width, start = (int(single), 2, 4, 8)[head[4] >> 6], 6 - single + (0, 1, 2, 4)[head[4] & 3]
    return int.from_bytes(head[start : start + width], "little") + 256 * (width == 2) if width else None


def _blosc_size(packed: Any) -> int:
    head = bytes(packed[:16])
    # Blosc believes its header, and would read past the end of the buffer.
    if len(head) < 16 or int.from_bytes(head[12:], "little") > len(packed):
        raise Damage("it is cut short")
    return int.from_bytes(head[4:8], "little")


# What a compressor's header says that it decodes to. numcodecs leaves a larger buffer part filled, in silence.
_SIZES: dict[str, Callable[[Any], int | None]] = {
    "zstd": _zstd_size,
    "blosc": _blosc_size,
    "lz4": lambda packed: int.from_bytes(bytes(packed[:4]), "little"),
    "shuffle": len,
}


def _inflate(packed: Any, codec: str, out: Array) -> Array:
    """Fill `out` with zlib or gzip data, a piece at a time. numcodecs would hold all that it decodes to twice."""
    rest, done, decoder = np.frombuffer(packed, np.uint8), 0, zlib.decompressobj(_WRAPPERS[codec])
    while True:
        given = rest[:_PACKED_PIECE]
        piece = decoder.decompress(given.data, _PIECE)
        if done + len(piece) > len(out):
            raise Damage(f"it decodes to more than {len(out):,} bytes")
        out.data[done : done + len(piece)] = piece
        done += len(piece)
        rest = rest[len(given) - len(decoder.unused_data if decoder.eof else decoder.unconsumed_tail) :]
        if decoder.eof and codec == "gzip" and rest.any():  # another member follows
            decoder = zlib.decompressobj(_WRAPPERS[codec])
        elif decoder.eof:
            break
        elif not piece and not len(given):
            raise Damage("it is cut short")
    if done != len(out):
        raise Damage(f"it decodes to {done:,} bytes, not {len(out):,}")
    return out


class Direct:
    """Runs numcodecs on the caller's thread. `axes` is the order that the chunk's axes are stored in."""

    def __init__(
        self, configs: Sequence[Mapping[str, Any]], dtype: np.dtype[Any], shape: Sequence[int], axes: Sequence[int]
    ) -> None:
        self._codecs = [library("numcodecs").get_codec(dict(config)) for config in reversed(configs)]
        # This step, and any shuffles after it, give as many bytes as the chunk has.
        others = [number for number, codec in enumerate(self._codecs) if codec.codec_id != "shuffle"]
        self._sized_step = None if dtype.hasobject or not others else others[-1]
        self._dtype, self._count = dtype, math.prod(shape)
        self._shape, self._axes = [shape[axis] for axis in axes], np.argsort(axes).tolist()
        self._plain = not dtype.hasobject and list(axes) == sorted(axes)

    def __call__(self, packed: Any, out: Array | None = None) -> Array:
        """Return the chunk, which is `out` if it could be decoded there. That must be contiguous and of its shape."""
        size, fits = self._count * self._dtype.itemsize, out is not None and self._plain and out.dtype == self._dtype
        for number, codec in enumerate(self._codecs):
            name, is_last = codec.codec_id, number == len(self._codecs) - 1
            target = out.reshape(-1).view(np.uint8) if out is not None and fits and is_last else None
            declared = _SIZES[name](_as_bytes(packed)) if name in _SIZES else None
            if name in _WRAPPERS and number == self._sized_step:
                packed = _inflate(_as_bytes(packed), name, np.empty(size, np.uint8) if target is None else target)
            elif target is not None and declared == size:
                codec.decode(packed, target)
                packed = target
            else:
                packed = gzip.decompress(packed) if name == "gzip" else codec.decode(packed)
            if out is not None and packed is target:
                return out
        if isinstance(packed, np.ndarray) and packed.dtype.hasobject:
            values = packed.ravel("A").astype(self._dtype, copy=False)
        elif len(raw := _as_bytes(packed)) == size:
            values = np.frombuffer(raw, self._dtype)
        else:
            raise Damage(f"it decodes to {len(raw):,} bytes, not {size:,}")
        return values.reshape(self._shape).transpose(self._axes)


def _as_bytes(data: Any) -> Any:
    return data.ravel("A").view(np.uint8) if isinstance(data, np.ndarray) else data


class General:
    """Hands each chunk to zarr-python in a free slot of an array in memory, one chunk wide. Thread-safe."""

    def __init__(self, document: Mapping[str, Any], shape: Sequence[int]) -> None:
        self._chunks: dict[str, Any] = {}
        self._shape, self._turns = shape, itertools.count()
        grid = {"name": "regular", "configuration": {"chunk_shape": shape}}
        self._array = parse({**document, "shape": (shape[0] * _SLOTS, *shape[1:]), "chunk_grid": grid}, self._chunks)

    def __call__(self, packed: bytes, out: Array | None = None) -> Array:
        slot, rows = next(self._turns) % _SLOTS, self._shape[0]
        key = self._array.metadata.encode_chunk_key((slot, *[0] * len(self._shape[1:])))
        self._chunks[key] = library("zarr.buffer").default_buffer_prototype().buffer.from_bytes(packed)
        try:
            return np.asarray(_result_of(self._array.getitem(slice(slot * rows, (slot + 1) * rows))))
        finally:
            del self._chunks[key]


def _result_of(reading: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine in an event loop of its own, since zarr's loop has threads that never end."""

    def run(coroutine: Coroutine[Any, Any, Any]) -> Any:
        # With a factory, the event loop that the thread may have set is left alone.
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            return runner.run(coroutine)

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        threads = 0
    else:
        threads = 2  # A thread that is running a loop, as a notebook's is, cannot run a second one.
    (result,) = map_in_order(run, [reading], threads)
    return result


def parse(document: dict[str, Any], chunks: dict[str, Any] | None = None) -> Any:
    """Return zarr-python's array for some metadata, without starting its threads."""
    zarr = library()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they are advice to those who write
        return zarr.AsyncArray.from_dict(zarr.storage.StorePath(zarr.storage.MemoryStore(chunks)), document)


def direct_v3(codecs: Sequence[Any], dtype: np.dtype[Any], shape: Sequence[int]) -> Direct | None:
    """Return None unless the codecs are transposes, then plain bytes or strings, then compressors and checksums."""
    steps, axes = [named(codec) for codec in codecs], list(range(len(shape)))
    while steps[0][0] == "transpose":
        axes = [axes[axis] for axis in steps.pop(0)[1]["order"]]
    (layout, settings), configs = steps.pop(0), []
    big = settings.get("endian") == "big"
    if layout in ("vlen-utf8", "vlen-bytes"):
        configs.append({"id": layout})
    elif layout != "bytes" or (big and dtype.names):
        return None
    for name, settings in steps:
        if name in _STANDARD:  # their settings matter only for writing
            configs.append({"id": name})
        elif name.startswith("numcodecs."):
            configs.append(settings | {"id": name.removeprefix("numcodecs.")})
        else:
            return None
    return Direct(configs, dtype if dtype.names else dtype.newbyteorder(">" if big else "<"), shape, axes)
