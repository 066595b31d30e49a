"""datatrove's files: bare tokens in `X.ds`, and three optional files beside it.

`X.ds.index` has the end of each document in tokens (uint64), and `X.ds.loss` a boolean for each token. `X.ds.metadata`
is text: a first line that ends in a bar and the bytes of a token, and a second with their count.
"""

import re
from collections.abc import Sequence

import numpy as np

from stoker.errors import DataError
from stoker.sources.documents.source import Shard, read_array, rises
from stoker.sources.flat import Stored
from stoker.storage.files import File, exists
from stoker.storage.paths import natural

_SIDE_FILES = (".ds.index", ".ds.metadata", ".ds.loss")
_METADATA_BYTES = 1 << 14


def token_paths(paths: Sequence[str]) -> list[str]:
    """Return the paths, with each side file replaced by its .ds if that is not there already."""
    found = [path for path in paths if not path.endswith(_SIDE_FILES)]
    given = set(found)
    for path in paths:
        if not path.endswith(_SIDE_FILES) or (tokens := path.rpartition(".")[0]) in given:
            continue
        if exists(tokens):
            given.add(tokens)
            found.append(tokens)
        # The merger writes the total of all its files as metadata that has no .ds.
        elif not (path.endswith(".metadata") and len(paths) > 1):
            raise DataError(f"{tokens} is missing, and {path} describes it; copy it, or choose files by a pattern")
    if not found:
        raise DataError(f"{paths[0]} holds no tokens; give the .ds files")
    return sorted(found, key=natural)


def find_tokens(file: File) -> Stored | None:
    """Find the tokens by the metadata, or else by the end of the index. Return None if neither is there."""
    if exists(path := f"{file.path}.metadata"):
        text = File.at(path).read(0, _METADATA_BYTES)
        if not (match := re.match(rb"[^\n]*?(?:\|([24]))?\s*\n(\d{1,18})\s", text + b"\n")):
            raise DataError(f"{path} does not give a tokenizer and a count of tokens, as datatrove's do; copy it again")
        count, widths = int(match[2]), [int(match[1])] if match[1] else [2, 4]
    elif exists(path := f"{file.path}.index"):
        index = _index(path)
        count, widths = int.from_bytes(index.read(index.size - 8, 8), "little") if index.size else 0, [2, 4]
    else:
        return None
    for width in widths:
        if count * width == file.size:
            return Stored(file, 0, np.dtype(f"u{width}"), (count,))
    raise DataError(
        f"{path} describes {count:,} tokens of {' or '.join(map(str, widths))} bytes, and {file.path} has "
        f"{file.size:,} bytes; copy or write both again"
    )


def read_shard(path: str) -> Shard:
    if not exists(f"{path}.index") or (tokens := find_tokens(File.opened(path))) is None:
        raise DataError(
            f"{path} has no .index beside it, so nothing gives its documents; copy that too, or read bare tokens "
            "with stoker.tokens"
        )
    index, (count,) = _index(f"{path}.index"), tokens.shape
    edges = np.append(np.int64(0), read_array(index, 0, index.size // 8, "<i8"))
    if not rises(edges, count):
        raise DataError(
            f"the documents of {index.path} do not cover the {count:,} tokens of {path} in order; copy or write both "
            "again, or read the tokens with stoker.tokens"
        )
    mask = File.opened(f"{path}.loss") if exists(f"{path}.loss") else None
    if mask and mask.size != count:
        raise DataError(f"{mask.path} has {mask.size:,} bytes for the {count:,} tokens of {path}; copy both again")
    return Shard(tokens, index, edges, mask)


def _index(path: str) -> File:
    file = File.opened(path)
    if file.size % 8:
        raise DataError(f"{path} has {file.size:,} bytes, which is no whole number of 8-byte ends; copy it again")
    return file
