"""Megatron's indexed datasets: bare tokens in `<prefix>.bin`, and their sequences and documents in `<prefix>.idx`.

After its header, the index has each sequence's length in tokens (int32), each one's start in bytes (int64), and the
numbers of the sequences at which documents start and the last ends (int64). A multimodal index adds a byte a sequence.
"""

import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stoker.errors import DataError
from stoker.sources.documents import manifest
from stoker.sources.documents.source import Shard, read_array, rises
from stoker.sources.flat import Stored
from stoker.storage.files import File, exists
from stoker.storage.paths import natural

MAGIC, VERSION = b"MMIDIDX\0\0", 1
# The magic, the version, the dtype's code, the sequences, and the documents plus one.
HEADER = struct.Struct("<9sQBQQ")
# 6 and 7 are floats. Megatron has no code for uint32.
DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_CHECKED_SEQUENCES = 1 << 20


class Index(NamedTuple):
    file: File
    tokens: Stored
    sequences: int
    boundaries: int


def is_megatron(path: str, head: bytes) -> bool:
    return head.startswith(MAGIC) or manifest.is_manifest(path) or has_index(path)


def is_index(path: str) -> bool:
    return path.endswith(".idx") and exists(path) and File.at(path).read(0, len(MAGIC)) == MAGIC


def has_index(path: str) -> bool:
    return path.endswith(".bin") and is_index(index_path(path))


def index_path(path: str) -> str:
    return f"{path.removesuffix('.bin')}.idx"


def token_paths(paths: Sequence[str]) -> list[str]:
    """Return the paths, with each index and manifest replaced by those of its .bin files that are not there already."""
    manifest.require_finished({os.path.dirname(path) for path in paths if manifest.may_list(path)})
    given, found = set(paths), []
    for path in paths:
        if manifest.is_manifest(path):
            meant = manifest.shard_paths(path)
        elif path.endswith(".idx") and ((tokens := f"{path.removesuffix('.idx')}.bin") in given or is_index(path)):
            meant = [tokens]
        else:
            found.append(path)
            continue
        for tokens in (tokens for tokens in meant if tokens not in given):
            if not exists(tokens):
                raise DataError(f"{tokens} is missing, and {path} describes it; copy it, or choose files by a pattern")
            given.add(tokens)
            found.append(tokens)
    return sorted(found, key=natural)


def read_index(tokens: File) -> Index:
    """Read only the header and the last sequence, which must end where the tokens do."""
    file = File.opened(index_path(tokens.path))
    _, version, code, sequences, boundaries = HEADER.unpack(file.read(0, HEADER.size).ljust(HEADER.size, b"\0"))
    size = HEADER.size + 12 * sequences + 8 * boundaries
    if version != VERSION and file.size >= HEADER.size:
        raise DataError(f"{file.path} is a Megatron index of version {version}; write it again as version {VERSION}")
    if file.size not in (size, size + sequences):
        raise DataError(
            f"{file.path} has a Megatron header for {sequences:,} sequences, which need {size:,} bytes, and it has "
            f"{file.size:,}; copy or write it again"
        )
    if code not in DTYPES:
        raise DataError(f"{file.path} has the dtype code {code}, which is no integer type; write the tokens again")
    dtype, end = np.dtype(DTYPES[code]), 0
    if sequences:
        length = read_array(file, HEADER.size + 4 * sequences - 4, 1, "<i4").item()
        end = read_array(file, HEADER.size + 12 * sequences - 8, 1, "<i8").item() + length * dtype.itemsize
    if end != tokens.size or end % dtype.itemsize:
        raise DataError(
            f"{file.path} describes {end:,} bytes of {dtype} tokens, and {tokens.path} has {tokens.size:,}; "
            "copy or write both again"
        )
    return Index(file, Stored(tokens, 0, dtype, (end // dtype.itemsize,)), sequences, boundaries)


def read_shard(path: str) -> Shard:
    """A document of several sequences, such as sentences, is joined."""
    if not has_index(path):
        raise DataError(
            f"{path} is not a .bin with a Megatron .idx beside it, so nothing gives its documents; copy the index "
            "too, or read bare tokens with stoker.tokens"
        )
    file, tokens, sequences, boundaries = read_index(File.opened(path))
    edges = np.zeros(sequences + 1, np.int64)
    for first in range(0, sequences, _CHECKED_SEQUENCES):
        count = min(_CHECKED_SEQUENCES, sequences - first)
        lengths = read_array(file, HEADER.size + 4 * first, count, "<i4")
        starts = read_array(file, HEADER.size + 4 * sequences + 8 * first, count, "<i8")
        edges[first + 1 : first + count + 1] = edges[first] + np.cumsum(lengths, dtype=np.int64)
        if (wrong := (lengths < 0) | (starts != edges[first : first + count] * tokens.dtype.itemsize)).any():
            raise DataError(
                f"{file.path} is damaged: sequence {first + wrong.argmax():,} does not follow the one before it; "
                "copy or write it again"
            )
    documents = read_array(file, HEADER.size + 12 * sequences, boundaries, "<i8")
    if not rises(documents, sequences):
        raise DataError(
            f"the documents of {file.path} do not cover its {sequences:,} sequences in order; write it again, "
            "calling end_document() after each, or read its tokens with stoker.tokens"
        )
    return Shard(tokens, file, edges[documents])
