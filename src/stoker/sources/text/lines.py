"""Plain text, a row a line."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from stoker.columns.arrays import Indices
from stoker.columns.schema import OBJECT_BYTES, OBJECTS, Batch
from stoker.sources.text.index import Index, Scan, Split, Survey, index_of, split_at
from stoker.sources.text.plain import Plain
from stoker.sources.text.source import TextSource, indexes_of

_HEAD_BYTES = 1 << 20


def open_lines(paths: Sequence[str], encoding: str | None) -> TextSource:
    indexes = indexes_of(paths, encoding, lambda plain: index_of(plain, "lines", _begin))
    parts = [(index, partial(_decode, index.facts["end"])) for index in indexes]
    return TextSource("text", parts, {"text": OBJECTS}, _sizes, {"encoding": encoding})


def _sizes(index: Index, name: str) -> Indices:
    return index.sizes.get(name, index.counts)


def _begin(plain: Plain) -> Scan:
    # A stray CR among LFs is text: to break there would put the lines of parallel files out of step.
    head = plain.read(0, _HEAD_BYTES)
    end = "\r" if b"\r" in head[: _HEAD_BYTES - 1] and b"\n" not in head else "\n"
    return Scan(plain, plain.start, plain.size, partial(_split, ord(end)), _survey, {"end": end})


def _split(end: int, data: bytes, final: bool) -> Split:
    return split_at(np.flatnonzero(np.frombuffer(data, np.uint8) == end), len(data), final)


def _survey(data: bytes, starts: Indices, ends: Indices) -> Survey:
    returns = (ends > starts) & (np.frombuffer(data, np.uint8)[ends - 1] == ord("\r"))
    sizes = ends - starts - returns + OBJECT_BYTES
    return Survey(sizes, {"text": (slice(None), sizes)}, {"text": {}}, {})


def _decode(end: str, data: bytes, count: int, columns: Sequence[str], coded: frozenset[str]) -> Batch:
    text = (data.replace(b"\r\n", b"\n") if end == "\n" and b"\r" in data else data).decode()
    return {"text": text.removesuffix(end).split(end)}
