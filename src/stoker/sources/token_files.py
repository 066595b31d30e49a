"""Finding the tokens in a file, and making sure of their width."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from stoker.errors import DataError
from stoker.sources import npy
from stoker.sources.documents import datatrove, manifest, megatron
from stoker.sources.finding.selection import Selection, select_files
from stoker.sources.flat import Stored
from stoker.storage.files import File
from stoker.storage.paths import PathLike, Paths, find

_EXTENSIONS = (".bin", ".npy", ".ds", ".tok", ".tokens", ".dat", ".raw")
# llm.c: 256 int32, of which the first is a magic number and the third counts the tokens.
_LLMC_HEADER_BYTES = 1024
_LLMC_DTYPES = {(20240520).to_bytes(4, "little"): "<u2", (20240801).to_bytes(4, "little"): "<u4"}
_SAMPLED_TOKENS = 4096


def select_token_files(paths: Paths, split: str | None) -> Selection:
    given = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else [paths]
    try:
        found = find(given, _choose_in_folder)
    except FileNotFoundError:
        found = find(map(_completed, given), _choose_in_folder)
    return select_files(found, split)


def _completed(path: PathLike) -> PathLike:
    """Megatron names a dataset by the prefix of its two files."""
    index = f"{os.path.expanduser(os.fsdecode(path))}.idx"
    return index if megatron.is_index(index) else path


def _choose_in_folder(folder: str, paths: list[str]) -> list[str]:
    chosen = [path for path in paths if os.path.splitext(path)[1].lower() in _EXTENSIONS or manifest.is_manifest(path)]
    present = set(paths)
    lone = (path for path in paths if f"{path.removesuffix('.idx')}.bin" not in present and megatron.is_index(path))
    if chosen and not any(map(manifest.is_manifest, chosen)) and (index := next(lone, None)):
        raise DataError(f"{index} has no .bin beside it; copy that too, or choose the other files with a pattern")
    return chosen or paths


def find_tokens(file: File, dtype: np.dtype[Any] | None, check_width: bool) -> Stored:
    head, witness = file.read(0, 12), f"the header of {file.path}"
    if head.startswith(npy.MAGIC):
        tokens = npy.read_header(file)
        if tokens.dtype.kind not in "iu" or len(tokens.shape) != 1:
            raise DataError(
                f"{file.path} holds {tokens.shape} {tokens.dtype}, and a token file is one axis of integers; "
                "read it with stoker.open"
            )
    elif head[:4] in _LLMC_DTYPES:
        count = int.from_bytes(head[8:12], "little")
        tokens = Stored(file, _LLMC_HEADER_BYTES, np.dtype(_LLMC_DTYPES[head[:4]]), (count,))
        if tokens.offset + tokens.nbytes != file.size:
            raise DataError(
                f"{file.path} has an llm.c header for {count:,} tokens, which need "
                f"{tokens.offset + tokens.nbytes:,} bytes, and it has {file.size:,}; copy or write it again"
            )
    elif megatron.has_index(file.path):
        index = megatron.read_index(file)
        tokens, witness = index.tokens, index.file.path
    elif file.path.endswith(".ds") and (described := datatrove.find_tokens(file)):
        tokens, witness = described, f"what datatrove wrote beside {file.path}"
    else:
        return _bare_tokens(file, dtype, check_width)
    if dtype is not None and dtype.itemsize != tokens.dtype.itemsize:
        raise DataError(f"{witness} says {tokens.dtype}, and dtype says {dtype}; leave dtype out")
    return tokens


def _bare_tokens(file: File, dtype: np.dtype[Any] | None, check_width: bool) -> Stored:
    if dtype is None:
        raise DataError(
            f"{file.path} has no header to say how wide its tokens are; pass dtype=, usually "
            '"uint16" for a vocabulary of up to 65,536 and "uint32" or "int32" above that'
        )
    count, odd = divmod(file.size, dtype.itemsize)
    if odd:
        raise DataError(
            f"{file.path} has {file.size:,} bytes, which is no whole number of {dtype.itemsize}-byte {dtype} "
            "tokens; pass the dtype that it was written with, or copy the file again"
        )
    if check_width and dtype.isnative:
        sample = file.read(0, _SAMPLED_TOKENS * dtype.itemsize)
        if (width := _likelier_width(sample, dtype.itemsize)) != dtype.itemsize:
            raise DataError(
                f"{file.path} read as {dtype} starts with {np.frombuffer(sample, dtype)[:6].tolist()}, which "
                f'looks like {width}-byte tokens; pass dtype="uint{8 * width}", or check_width=False if {dtype} '
                "is right"
            )
    return Stored(file, 0, dtype, (count,))


def _likelier_width(sample: bytes, width: int) -> int:
    """Tokens read too narrow alternate with their nearly empty high halves. Read too wide, both halves are alike."""
    tokens = np.frombuffer(sample, f"u{width}")
    if width < 8 and len(tokens) >= 8:
        low, high = tokens[::2], tokens[1::2]
        variety = len(set(low.tolist()))
        # A vocabulary of 262,144 leaves up to 3 in the high half of a 4-byte token.
        if (variety >= 4 and not high.any()) or (width == 2 and variety >= 64 and high.max() <= 3):
            return 2 * width
    if width > 2 and len(tokens) >= 4:
        low, high = np.frombuffer(sample, f"u{width // 2}").reshape(-1, 2).T
        alike = 2 / 3 < (int(high.max()) + 1) / (int(low.max()) + 1) < 3 / 2
        # Labels of -100 fill the high half too, but always with the same value.
        if alike and len(set(high.tolist())) >= 4 and np.median(high) > 3:
            return width // 2
    return width
