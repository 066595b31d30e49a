"""Telling a TFRecord file by its first bytes. Files of every format are shown to it, so this imports little."""

import os
import re
import zlib

from stoker import _kernels
from stoker.storage.files import File

# This is enough for a gzip header with a long name, and the code tables of the first block.
_PACKED_HEAD_BYTES = 4096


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
