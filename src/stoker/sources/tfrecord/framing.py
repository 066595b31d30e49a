"""One file as a run of framed records."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from stoker import _kernels
from stoker.columns.arrays import Array, Indices
from stoker.errors import DataError
from stoker.messages import size_text
from stoker.sources.tfrecord.detection import is_zlib
from stoker.storage import unpack
from stoker.storage.files import File

HEADER_BYTES, FRAME_BYTES = 12, 16
# No protobuf message is larger.
MOST_RECORD_BYTES = 2 << 30
_PIECE_BYTES = 4 << 20


@dataclass
class Shard:
    """The user's `file`, and the `plain` one that is read, which is a copy if the first is compressed."""

    file: File
    limit: int
    packing: str | None
    plain: File
    # Another program's index, if that is where the records' places came from.
    index: str | None = None

    @staticmethod
    def opened(path: str, limit: int) -> "Shard":
        file = File.opened(path)
        shard, head = Shard(file, limit, None, file), file.read(0, FRAME_BYTES)
        # The header comes first, since a record's length may look like the mark of a compressed file.
        if _kernels.record_length(head) is None:
            shard.packing = unpack.packing_of(head) or ("zlib" if is_zlib(head) else None)
            shard._unpack()
        return shard

    def _unpack(self) -> None:
        if self.packing:
            # The frames are checked on the way, so that a bad file is refused before it has filled the disk.
            runs = self._framed(unpack.pieces(self.file, self.packing), None)
            self.plain = unpack.rewritten(self.file, self.packing, (data.tobytes() for data, _ in runs))

    def read(self, offsets: Indices, sizes: Indices, out: Array) -> None:
        try:
            self.plain.read_ranges(offsets, sizes, out)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            if not self.packing:
                raise
            # The cache has been cleared, or this is another machine or user.
            self.file.check()
            self._unpack()
            self.plain.read_ranges(offsets, sizes, out)

    def runs(self) -> Iterator[tuple[Array, Indices]]:
        """Yield all the records, a few megabytes at a time, with their sizes."""
        pieces = (self.plain.read(offset, _PIECE_BYTES) for offset in range(0, self.plain.size, _PIECE_BYTES))
        return self._framed(pieces, self.plain.size)

    def _framed(self, pieces: Iterable[bytes], total: int | None) -> Iterator[tuple[Array, Indices]]:
        held: list[bytes] = []
        record = offset = have = 0
        needed, stream = HEADER_BYTES, iter(pieces)
        while total is None or offset + needed <= total:
            try:
                piece = next(stream, None)
            except DataError as error:
                raise DataError(f"{error}. The fault is in or after {self.place(record, offset)}") from error
            if piece is None:
                total = offset + have
                break
            held.append(piece)
            if (have := have + len(piece)) < needed:
                continue
            data = np.frombuffer(b"".join(held), np.uint8)
            sizes = _kernels.frame_records(data, self.limit)
            used = int(sizes.sum())
            held, have = [data[used:].tobytes()], have - used
            if used:
                yield data[:used], sizes
            record, offset = record + len(sizes), offset + used
            needed = HEADER_BYTES if have < HEADER_BYTES else self._size(held[0], record, offset)
        if total > offset:
            raise DataError(
                f"{self.place(record, offset)} is cut short: it needs {max(needed, FRAME_BYTES):,} bytes, and "
                f"{total - offset:,} are left; copy or write the file again"
            )

    def _size(self, header: bytes, record: int, offset: int) -> int:
        length = _kernels.record_length(header)
        if length is None:
            doubt = "" if record else ", if it is a TFRecord file at all"
            raise DataError(
                f"{self.place(record, offset)} has a length that fails its checksum, so the records after it cannot "
                f"be found; copy or write the file again{doubt}"
            )
        self.require_small(length, record, offset)
        return length + FRAME_BYTES

    def require_small(self, length: int, record: int, offset: int) -> None:
        if length > self.limit:
            fix = "raise max_record_size" if length <= MOST_RECORD_BYTES else "write smaller records"
            raise DataError(
                f"{self.place(record, offset)} has {length:,} bytes, and the limit for a record is "
                f"{size_text(self.limit)}; {fix}"
            )

    def place(self, record: int, offset: int) -> str:
        return f"record {record} of {self.file.path} (at offset {offset}{' when unpacked' if self.packing else ''})"
