"""Token files that record where documents end, as a row for each document."""

from collections.abc import Sequence
from itertools import groupby

from stoker.errors import DataError
from stoker.sources.documents import datatrove, megatron
from stoker.sources.documents.megatron import is_megatron as is_megatron
from stoker.sources.documents.source import Documents, Shard
from stoker.sources.opened import Chain, Opened
from stoker.storage.paths import expand


def open_megatron(paths: Sequence[str], folders: Sequence[str]) -> Opened:
    paths = megatron.token_paths(paths)
    if folders:
        below = expand(folders, lambda folder, found: found)
        indexed = {f"{path.removesuffix('.idx')}.bin" for path in below if path.endswith(".idx")}
        if lone := [path for path in below if path.endswith(".bin") and path not in indexed]:
            raise DataError(
                f"{lone[0]} has no .idx to give its documents; copy that too, or choose the other files with a pattern"
            )
    return _chained(list(map(megatron.read_shard, paths)), "megatron")


def open_datatrove(paths: Sequence[str]) -> Opened:
    return _chained(list(map(datatrove.read_shard, datatrove.token_paths(paths))), "datatrove")


def _chained(shards: list[Shard], format: str) -> Opened:
    runs = groupby(shards, lambda shard: (shard.tokens.dtype, shard.mask is None))
    parts = [Documents(list(run), format) for _, run in runs]
    return Chain(parts, [part.files[0].path for part in parts])
