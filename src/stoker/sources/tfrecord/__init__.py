"""TensorFlow's record files. Files of every other format are shown to `is_tfrecord` too, so this imports little."""

import os
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from stoker import _kernels
from stoker.sources.protocol import Opened
from stoker.storage.files import File
from stoker.storage.paths import PathLike

# Enough for a gzip header with a long name, and the code tables of the first block.
_PACKED_HEAD_BYTES = 4096


def open_tfrecord(
    paths: Sequence[str],
    columns: Sequence[str] | None,
    *,
    schema: Mapping[str, Any] | None = None,
    raw: bool = False,
    index: PathLike | None = None,
    max_record_size: int | str = "256MiB",
) -> Opened:
    from stoker.sources.tfrecord.opening import open_records

    return open_records(paths, columns, schema, raw, index, max_record_size)


def is_tfrecord(path: str, head: bytes) -> bool:
    # A shard that is named as one must not be passed over because its start is damaged.
    if _kernels.record_length(head) is not None or re.search(r"\.tfrecords?-\d+-of-\d+(\.gz)?$", path):
        return True
    if not (head.startswith(b"\x1f\x8b") or is_zlib(head)):
        return False
    try:
        start = zlib.decompressobj(32 + zlib.MAX_WBITS).decompress(File.at(path).read(0, _PACKED_HEAD_BYTES), 12)
    except zlib.error:
        return False
    return _kernels.record_length(start) is not None or (not start and "tfrecord" in os.path.basename(path))


def is_zlib(head: bytes) -> bool:
    return len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
