"""Writing tokens as Megatron's .bin and .idx files, in a way that can be taken up again."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from stoker.columns.arrays import Indices
from stoker.errors import DataError
from stoker.sources.documents import megatron
from stoker.sources.documents.manifest import shard_name
from stoker.tools.tokenizing.pieces import Encoded

# The index has lengths as int32, so a longer document is several sequences.
LONGEST_SEQUENCE = 2**31 - 1
_CHUNK_DOCUMENTS = 1 << 20


class Shards:
    """A shard ends with the document that brings it to `limit` tokens, so its bytes depend on the documents alone.

    `counts` has the documents and tokens of each shard so far, and the last is still open. Until the run has finished,
    a shard's documents are in `.ends`: the int64 end of each, in tokens. Whatever lies past the counts is dropped.
    """

    def __init__(self, folder: Path, dtype: np.dtype[Any], limit: int, counts: list[dict[str, int]]) -> None:
        self._folder, self._dtype, self._limit = folder, dtype, limit
        self.counts = [dict(count) for count in counts] or [{"documents": 0, "tokens": 0}]
        self._streams: list[BinaryIO] = []
        for number, count in enumerate(self.counts):
            for path, size in zip(self._paths(number), self._sizes(count), strict=True):
                if size and (not path.exists() or path.stat().st_size < size):
                    raise DataError(f"{path} has lost some of its {size:,} bytes; give --output a new folder")
        self._open()

    def write(self, encoded: Encoded) -> None:
        tokens, ends = encoded.tokens.astype(self._dtype, copy=False), encoded.ends
        while len(tokens) or len(ends):
            count = self.counts[-1]
            full = int(ends.searchsorted(self._limit - count["tokens"])) + 1
            stop = int(ends[full - 1]) if full <= len(ends) else len(tokens)
            self._streams[0].write(tokens[:stop].data)
            self._streams[1].write((ends[:full] + count["tokens"]).data)
            count["documents"] += len(ends[:full])
            count["tokens"] += stop
            if full <= len(ends):
                self.flush()
                self.counts.append({"documents": 0, "tokens": 0})
                self._open()
            tokens, ends = tokens[stop:], ends[full:] - stop

    def flush(self) -> None:
        for stream in self._streams:
            stream.flush()
            os.fsync(stream.fileno())

    def finish(self) -> None:
        """Write the indexes. A last shard that has no document is left out."""
        self.flush()
        self.close()
        if not self.counts[-1]["documents"]:
            self.counts.pop()
        for number in range(len(self.counts)):
            ends = self._paths(number)[1]
            with open(ends.with_suffix(".idx"), "wb") as out:
                _write_index(out, ends, self._dtype)
                out.flush()
                os.fsync(out.fileno())

    def close(self) -> None:
        while self._streams:
            self._streams.pop().close()

    def _open(self) -> None:
        self.close()
        for path, size in zip(self._paths(len(self.counts) - 1), self._sizes(self.counts[-1]), strict=True):
            self._streams.append(path.open("ab"))
            self._streams[-1].truncate(size)

    def _paths(self, number: int) -> tuple[Path, Path]:
        return self._folder / f"{shard_name(number)}.bin", self._folder / f"{shard_name(number)}.ends"

    def _sizes(self, count: dict[str, int]) -> tuple[int, int]:
        return count["tokens"] * self._dtype.itemsize, count["documents"] * 8


def _write_index(out: BinaryIO, ends: Path, dtype: np.dtype[Any]) -> None:
    """Take a pass over the documents for each of the index's arrays, so that none is held whole."""
    out.seek(megatron.HEADER.size)
    for _, lengths, _ in _sequences(ends):
        out.write(lengths.astype("<i4").data)
    for starts, _, _ in _sequences(ends):
        out.write((starts * dtype.itemsize).data)
    out.write(bytes(8))
    sequences, boundaries = 0, 1
    for starts, _, counts in _sequences(ends):
        out.write((sequences + np.cumsum(counts)).data)
        sequences, boundaries = sequences + len(starts), boundaries + len(counts)
    code = next(code for code, name in megatron.DTYPES.items() if name == dtype.name)
    out.seek(0)
    out.write(megatron.HEADER.pack(megatron.MAGIC, megatron.VERSION, code, sequences, boundaries))


def _sequences(path: Path) -> Iterator[tuple[Indices, Indices, Indices]]:
    """Yield, for some documents at a time, their sequences' starts and lengths, and how many sequences each has."""
    before = 0
    with path.open("rb") as stream:
        while len(ends := np.frombuffer(stream.read(8 * _CHUNK_DOCUMENTS), np.int64)):
            firsts = np.append(before, ends[:-1])
            counts = np.maximum(-((firsts - ends) // LONGEST_SEQUENCE), 1)
            within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
            starts, before = np.repeat(firsts, counts) + within * LONGEST_SEQUENCE, int(ends[-1])
            yield starts, np.diff(starts, append=before), counts
