"""A Parquet file's footer: reading it once, keeping it small, and what it tells of decoded sizes."""

import re
import zlib
from hashlib import blake2b
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from stoker.arguments import need
from stoker.columns.arrays import Indices, offsets_of
from stoker.errors import DataError
from stoker.sources.arrow.convert import pa
from stoker.sources.arrow.streamed import DAMAGE
from stoker.storage.files import FOOTER, RANGES, File
from stoker.support.forks import PerProcess
from stoker.support.lru import LRU

pq = need("pyarrow.parquet", "arrow", "pyarrow")

_MAGIC = b"PAR1"
# Footers of so many bytes in all stay parsed, and take about ten times as much. The others are parsed when needed.
_MOST_PARSED_BYTES, _LEAST_PARSED = 4 << 20, 4
_DICTIONARIES, _HEADER_BYTES = frozenset(("RLE_DICTIONARY", "PLAIN_DICTIONARY")), 48
_NUMBER = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
# In Thrift's compact form: the kind of page, its two sizes, perhaps a checksum, and the number of its entries.
_DICTIONARY_HEADER = re.compile(rb"\x15\x04\x15(%b)\x15%b(?:\x15%b\x3c|\x4c)\x15(%b)" % ((_NUMBER,) * 4))


class Footer(NamedTuple):
    packed: bytes
    metadata: Any
    # Whether a signature follows it, as in a file that has encrypted columns beside a plain footer.
    signed: bool = False


def read_footer(file: File) -> Footer:
    packed = file.recalled((FOOTER, 0), lambda: zlib.compress(_raw_footer(file), 1))
    try:
        metadata = _parse(raw := zlib.decompress(packed))
    except DAMAGE as error:
        raise bad_footer(file, error) from error
    return Footer(packed, metadata, len(raw) - 8 > metadata.serialized_size)


def require_plain(file: File, metadata: Any, name: str, leaves: range) -> None:
    """pyarrow ends the process if it is asked about an encrypted column, and only raises if asked to read one."""
    reader = pq.ParquetFile(pa.BufferReader(b""), metadata=metadata, pre_buffer=False).reader
    for leaf in leaves:
        try:
            next(reader.iter_batches(1, range(metadata.num_row_groups), column_indices=[leaf]), None)
        except DAMAGE as error:
            if "decrypt" in str(error).lower():
                raise DataError(
                    f"column {name!r} of {file.path} is encrypted; leave it out of columns=, or save a decrypted copy"
                ) from None


def _raw_footer(file: File) -> bytes:
    tail = file.read(max(file.size - 8, 0), 8)
    length = int.from_bytes(tail[:4], "little")
    if tail.endswith(b"PARE"):
        raise DataError(f"{file.path} is encrypted; save a decrypted copy")
    if not tail.endswith(_MAGIC) or length + 12 > file.size:
        if _MAGIC.startswith(file.read(0, 4)):
            raise DataError(
                f"{file.path} has no Parquet footer, so it is cut short or still being written; copy or write it again"
            )
        raise DataError(f"{file.path} is not a Parquet file; leave it out, or pass the right format=")
    return file.read(file.size - 8 - length, length + 8)


def bad_footer(file: File, cause: object) -> DataError:
    return DataError(f"{file.path} has a damaged Parquet footer ({str(cause).strip():.200}); copy or write it again")


def _parse(raw: bytes) -> Any:
    return pq.read_metadata(pa.BufferReader(_MAGIC + raw))


def _new_cache() -> LRU[bytes, Any]:
    # A huge footer counts for less than its size, so that a few are always kept.
    limit = max(_MOST_PARSED_BYTES, _LEAST_PARSED)
    return LRU(limit, lambda metadata: min(metadata.serialized_size, limit // _LEAST_PARSED))


class ParsedFooters:
    """Keeps the footers that were used last in their parsed form. A copy starts empty."""

    def __init__(self) -> None:
        self._cache = PerProcess(_new_cache)

    def get(self, packed: bytes) -> Any:
        return self._cache.get().get_or_make(packed, lambda: _parse(zlib.decompress(packed)))

    def keep(self, footer: Footer) -> None:
        self._cache.get().put(footer.packed, footer.metadata)


def holds_its_rows(metadata: Any, group: Any) -> bool:
    """Return whether a row group's chunks bear out its number of rows. A row has one value, or in a list more."""
    schema, rows = pq.ParquetSchema(metadata), group.num_rows
    values = ((group.column(leaf).num_values, schema.column(leaf)) for leaf in range(group.num_columns))
    return all(count == rows or (column.max_repetition_level and count > rows > 0) for count, column in values)


def first_page(chunk: Any) -> int:
    dictionary, data = chunk.dictionary_page_offset or 0, chunk.data_page_offset
    return int(dictionary if 0 < dictionary < data else data)


def contents(file: File, groups: list[Any], leaves: range) -> tuple[Indices, Indices]:
    """Return, for each row group, the values in some leaf columns, and the bytes of those that are strings."""
    found = np.zeros((2, len(groups)), np.int64)
    chunks = [(at, group.column(leaf)) for at, group in enumerate(groups) if group.num_rows for leaf in leaves]
    offsets = np.array([_dictionary_offset(chunk) for _, chunk in chunks], np.int64)
    sizes = np.where(offsets < 0, 0, np.clip(file.size - offsets, 0, _HEADER_BYTES))
    headers, edges = _headers(file, offsets[sizes > 0], sizes[sizes > 0]), pairwise(offsets_of(sizes).tolist())
    for (at, chunk), (start, stop) in zip(chunks, edges, strict=True):
        found[0, at] += chunk.num_values
        found[1, at] += _text_bytes(headers[start:stop], chunk)
    return found[0], found[1]


def _headers(file: File, offsets: Indices, sizes: Indices) -> bytes:
    def fetch() -> bytes:
        file.read_ranges(offsets, sizes, out := np.empty(sizes.sum(), np.uint8))
        return out.tobytes()

    digest = blake2b(offsets.tobytes() + sizes.tobytes(), digest_size=7).digest()
    return file.recalled((RANGES, int.from_bytes(digest, "little")), fetch) if len(sizes) else b""


def _dictionary_offset(chunk: Any) -> int:
    """Return -1 unless it holds strings in a dictionary."""
    coded = chunk.physical_type.endswith("BYTE_ARRAY") and not _DICTIONARIES.isdisjoint(chunk.encodings)
    return int(max(chunk.dictionary_page_offset or chunk.data_page_offset, 0)) if coded else -1


def _text_bytes(header: bytes, chunk: Any) -> int:
    """A chunk's own size says little if its values are stored once each, or without the start that they share."""
    if not chunk.physical_type.endswith("BYTE_ARRAY"):
        return 0
    stored, encodings, each = int(chunk.total_uncompressed_size), chunk.encodings, 0.0
    statistics = chunk.statistics
    if not _DICTIONARIES.isdisjoint(encodings):
        each = _mean_entry(header)
    elif "DELTA_BYTE_ARRAY" in encodings and statistics is not None and statistics.has_min_max:
        each = (len(statistics.min_raw) + len(statistics.max_raw)) / 2
    nulls = statistics.null_count if statistics is not None and statistics.has_null_count else 0
    return max(stored, int(each * (chunk.num_values - nulls)))


def _mean_entry(header: bytes) -> float:
    """Return the mean length of a value in a dictionary page, or 0 if this is the header of something else."""
    if not (found := _DICTIONARY_HEADER.match(header)):
        return 0
    size, count = (sum((byte & 127) << 7 * at for at, byte in enumerate(number)) >> 1 for number in found.groups())
    return max(size / count - 4, 0) if count else 0
