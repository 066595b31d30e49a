"""A Parquet file's footer: reading it once, keeping it small, and what it tells of decoded sizes."""

import zlib
from collections.abc import Mapping
from hashlib import blake2b
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from stoker.arguments import need
from stoker.columns.arrays import Indices
from stoker.errors import DataError
from stoker.sources.arrow.convert import pa
from stoker.sources.arrow.streamed import DAMAGE
from stoker.sources.arrow.thrift import read_struct
from stoker.storage.files import FOOTER, RANGES, File
from stoker.support.forks import PerProcess
from stoker.support.lru import LRU

pq = need("pyarrow.parquet", "arrow", "pyarrow")

_MAGIC = b"PAR1"
# Footers of so many bytes in all stay parsed, and take about ten times as much. The others are parsed when needed.
_MOST_PARSED_BYTES, _LEAST_PARSED = 4 << 20, 4
_DICTIONARIES, _HEADER_BYTES = frozenset(("RLE_DICTIONARY", "PLAIN_DICTIONARY")), 48
_DICTIONARY_PAGE = 2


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


def require_plain(file: File, metadata: Any, columns: Mapping[str, range]) -> None:
    """pyarrow ends the process if it is asked about an encrypted column, and only raises if asked to read one."""
    reader = pq.ParquetFile(pa.BufferReader(b""), metadata=metadata, pre_buffer=False).reader
    for name, leaf in ((name, leaf) for name, leaves in columns.items() for leaf in leaves):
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


def all_contents(file: File, groups: list[Any], columns: Mapping[str, range]) -> dict[str, Indices]:
    """Return two rows for each column: the values in its leaves in each row group, and the bytes of their strings."""
    filled = [(at, group) for at, group in enumerate(groups) if group.num_rows]
    chunks = [
        (number, at, group.column(leaf))
        for number, leaves in enumerate(columns.values())
        for at, group in filled
        for leaf in leaves
    ]
    found = np.zeros((len(columns), 2, len(groups)), np.int64)
    headers = _headers(file, [_dictionary_offset(chunk) for _, _, chunk in chunks])
    for (number, at, chunk), header in zip(chunks, headers, strict=True):
        found[number, 0, at] += chunk.num_values
        found[number, 1, at] += _text_bytes(header, chunk)
    return dict(zip(columns, found, strict=True))


def _headers(file: File, offsets: list[int]) -> list[bytes]:
    """Return the first bytes at each offset, all in one read. An offset of -1 has none."""
    sizes = [0 if offset < 0 else min(max(file.size - offset, 0), _HEADER_BYTES) for offset in offsets]
    if not any(sizes):
        return [b""] * len(offsets)
    ranges = np.array([pair for pair in zip(offsets, sizes, strict=True) if pair[1]], np.int64).T.copy()

    def fetch() -> bytes:
        file.read_ranges(ranges[0], ranges[1], out := np.empty(sum(sizes), np.uint8))
        return out.tobytes()

    digest = blake2b(ranges.tobytes(), digest_size=7).digest()
    data = file.recalled((RANGES, int.from_bytes(digest, "little")), fetch)
    return [data[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


def stays_within(metadata: Any, leaf: int, least: int, most: int) -> bool:
    """Return whether statistics show that all of a leaf column's stored integers lie between two."""
    for chunk in (metadata.row_group(number).column(leaf) for number in range(metadata.num_row_groups)):
        found = chunk.statistics
        if not chunk.num_values or (found is not None and found.null_count == chunk.num_values):
            continue
        if found is None or not found.has_min_max or chunk.physical_type not in ("INT32", "INT64"):
            return False
        if not least <= found.min_raw <= found.max_raw <= most:
            return False
    return True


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
    try:
        page = read_struct(header)[0]
        kind, size, count = page[1], page[2], page[7][1]
        return max(size / count - 4, 0) if kind == _DICTIONARY_PAGE and count > 0 else 0
    except (LookupError, TypeError, ValueError):
        return 0
