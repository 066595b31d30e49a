"""Token files that record where documents end, as a row for each document."""

from collections.abc import Sequence
from itertools import groupby

from stoker.messages import counted, warn
from stoker.sources.documents import datatrove, megatron
from stoker.sources.documents.megatron import is_megatron as is_megatron
from stoker.sources.documents.source import Documents, Shard
from stoker.sources.protocol import Chain, Opened
from stoker.storage.paths import expand


def open_megatron(paths: Sequence[str], folders: Sequence[str]) -> Opened:
    paths = megatron.token_paths(paths)
    if folders:
        below = expand(folders, lambda folder, found: found)
        if lone := sorted({path for path in below if path.endswith(".bin")} - set(paths)):
            warn(f"leaving out {counted(len(lone), '.bin file')} with no .idx to give its documents, such as {lone[0]}")
    return _chained(list(map(megatron.read_shard, paths)), "megatron")


def open_datatrove(paths: Sequence[str]) -> Opened:
    return _chained(list(map(datatrove.read_shard, datatrove.token_paths(paths))), "datatrove")


def _chained(shards: list[Shard], format: str) -> Opened:
    runs = groupby(shards, lambda shard: (shard.tokens.dtype, shard.mask is None))
    parts = [Documents(list(run), format) for _, run in runs]
    return Chain(parts, [part.files[0].path for part in parts])
