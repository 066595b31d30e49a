"""The members of a tar file. `tarfile` takes a damaged header for the archive's end, so each end is checked here."""

import tarfile
from collections.abc import Iterator
from tarfile import BLOCKSIZE, TarInfo
from typing import BinaryIO

from stoker.errors import DataError

_MOST_HEADER_BYTES = 1 << 20
# The types of member whose contents are a header for the next one.
_HEADERS = (
    tarfile.XHDTYPE,
    tarfile.XGLTYPE,
    tarfile.SOLARIS_XHDTYPE,
    tarfile.GNUTYPE_LONGNAME,
    tarfile.GNUTYPE_LONGLINK,
)


class _Member(TarInfo):
    """Refuses a huge header, which `tarfile` would read whole. `_proc_member` is its hook for subclasses."""

    def _proc_member(self, archive: tarfile.TarFile) -> TarInfo:
        if self.type in _HEADERS and not 0 <= self.size <= _MOST_HEADER_BYTES:
            raise tarfile.ReadError(f"a header's size cannot be right: {self.size:,} bytes, where the limit is 1 MiB")
        member: TarInfo = super()._proc_member(archive)  # type: ignore[misc]
        return member


def members(stream: BinaryIO, size: int, label: str) -> Iterator[TarInfo]:
    """Yield every member in order, also through archives that were joined end to end. `label` is for messages."""
    at = 0
    while True:
        try:
            stream.seek(at)
            with tarfile.TarFile(fileobj=stream, encoding="utf-8", tarinfo=_Member) as archive:
                for member in iter(archive.next, None):
                    archive.members.clear()  # type: ignore[attr-defined]  # It would keep them all.
                    if member.size < 0:
                        raise tarfile.ReadError("its size is negative")
                    yield member
                    at = archive.offset
        except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
            raise _damage(label, at, size, str(error)) from None
        if (following := _after_zeros(stream, at)) < at + BLOCKSIZE:
            raise _damage(label, at, size, "it is neither a member nor an end mark")
        if (at := following) == size:
            return


def _after_zeros(stream: BinaryIO, at: int) -> int:
    """Return the start of the first block from `at` that is not all zeros, or the file's end."""
    stream.seek(at)
    while piece := stream.read(128 * BLOCKSIZE):
        if rest := piece.lstrip(b"\0"):
            return at + (len(piece) - len(rest)) // BLOCKSIZE * BLOCKSIZE
        at += len(piece)
    return at


def _damage(label: str, at: int, size: int, reason: str) -> DataError:
    if at + BLOCKSIZE > size:
        return DataError(
            f"{label} is cut short: it ends at byte {size:,} with no end mark; copy it again, or close its writer"
        )
    if not at:
        return DataError(f"{label} is not a tar file, or is cut short ({reason}); check the path and the format")
    return DataError(f"{label} is cut short or has a damaged header at byte {at:,} ({reason}); copy it again")
