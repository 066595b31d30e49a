"""The compiled kernels. Each checks its bounds, and releases the GIL unless the work is tiny."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Indices = NDArray[np.int64]

def permute(positions: _Indices, n: int, key: int) -> None:
    """Replaces each position by its image under the permutation of 0..n-1 that `key` names."""

def split_turns(turns: _Indices, places: _Indices, share: int, whole: int) -> int:
    """Moves to the front the turns of a half that gets `share` of every `whole`, and returns how many they are.

    Each turn is replaced by its number within its half. Both halves keep their order, and `places` moves alike.
    """

def translate(positions: _Indices, starts: _Indices, stops: _Indices, bases: _Indices, out: _Indices) -> int:
    """Maps a position in the sorted span i to `bases[i] + position - starts[i]`, and any other to -1.

    Returns how many were in no span.
    """

def gather(source: NDArray[Any], rows: _Indices, out: NDArray[Any]) -> None:
    """`out[:] = source[rows]`, byte for byte. Each row of `source` must be contiguous."""

def copy(source: NDArray[Any], out: NDArray[Any]) -> None:
    """`out[:] = source`, byte for byte and past the CPU's cache. They are contiguous, and do not overlap."""

def unshuffle(source: NDArray[np.uint8], width: int, start: int, out: NDArray[np.uint8]) -> None:
    """Undoes HDF5's shuffle of items of `width` bytes, and fills `out` from byte `start` on. They do not overlap."""

def fletcher32(data: NDArray[np.uint8]) -> tuple[int, int]:
    """Returns the sum of the big-endian 16-bit words, and the sum of their running sums, modulo 65,535."""

def copy_each(sources: list[NDArray[Any]], outs: list[NDArray[Any]], /) -> None:
    """Copy each contiguous array to the one at its place in `outs`, byte for byte."""

def interleave(columns: list[NDArray[Any]], out: NDArray[Any], /) -> None:
    """Fill each row of `out` with the bytes of that row of every column in turn."""

def gather_columns(records: NDArray[Any], rows: _Indices, outs: list[NDArray[Any]], /) -> None:
    """Undo `interleave` for `records[rows]`, into contiguous columns."""

def gather_ragged(values: NDArray[Any], starts: _Indices, offsets: _Indices, out: NDArray[Any]) -> None:
    """Fills `out[offsets[i]:offsets[i + 1]]` from `values[starts[i]:]`."""

def copy_boxes(source: NDArray[Any], corners: _Indices, out: NDArray[Any], to: _Indices, sizes: _Indices) -> None:
    """Copy each box of `sizes` from its corner in `source` to that in `out`. A corner begins with the box's row."""

def join_sparse(indices: NDArray[Any], values: NDArray[Any], offsets: _Indices, out: NDArray[Any]) -> bool:
    """Write each row's int32 indices and values as records, sorted by index. Return whether a row has one twice."""

def scatter_sparse(entries: NDArray[Any], starts: _Indices, offsets: _Indices, out: NDArray[Any]) -> None:
    """Zero each row of `out` and write into it the row's entries, which are records of an int32 index and a value.

    An index outside the row is an IndexError.
    """

def split_sparse(
    entries: NDArray[Any], starts: _Indices, offsets: _Indices, indices: NDArray[Any], values: NDArray[Any]
) -> None:
    """Copy the rows' entries, laid end to end, into their indices and their values."""

def pad(
    values: NDArray[Any],
    starts: _Indices,
    lengths: _Indices,
    bounds: _Indices,
    widths: _Indices,
    least_rows: int,
    fill: NDArray[Any],
    left: bool,
    out: NDArray[Any],
) -> None:
    """Lays batches end to end in `out`.

    Batch b is rows `bounds[b]:bounds[b + 1]`, each padded or cut to `widths[b]` items, and then rows of
    `fill` until there are `least_rows`.
    """

def resample(
    pixels: NDArray[Any],
    top: float,
    bottom: float,
    left: float,
    right: float,
    out: NDArray[Any],
    changes: Sequence[tuple[int, float]] = ...,
    scale: Sequence[float] = ...,
    shift: Sequence[float] = ...,
) -> None:
    """Resize a box of uint8 RGBX pixels into `out`, which is RGB and has any strides.

    It is bilinear, with antialiasing. Each of `changes` is a `Kind` of csrc/colours.h and its factor. If `out` is
    float32, it gets each channel's level times its `scale`, plus its `shift`.
    """

def pick(numbers: NDArray[Any], rows: _Indices, columns: _Indices, out: _Indices) -> None:
    """Fill `out` with `numbers[rows][:, columns]`. The numbers are uint8, uint16 or int64, with any strides."""

def best_fit(lengths: _Indices, capacity: int, out: _Indices) -> int:
    """Puts each length in turn into the fullest row that has room for it. Writes its row, and returns the rows."""

def mark_segments(
    sizes: _Indices, bounds: _Indices, width: int, left: bool, positions: _Indices, segments: _Indices
) -> None:
    """Fill rows of `width`, laid flat, with each item's place in its piece and that piece's number, from 1.

    Row i has the pieces `bounds[i]:bounds[i + 1]`, and 0 in its padding.
    """

def follow(steps: _Indices, out: _Indices) -> int:
    """Writes the places 0, `steps[0]` and so on, each `steps[at]` after the one before. Returns how many."""

def read_ranges(descriptor: int, offsets: _Indices, sizes: _Indices, out: NDArray[Any]) -> bool:
    """Lays ranges of a file's bytes end to end in `out`, which they fill. False if one could not be read whole."""

def widen(
    files: Files, rows: _Indices, token_bytes: int, signed: bool, swap: bool, inputs: _Indices, targets: _Indices
) -> tuple[int, int]:
    """Writes each record's tokens but the last, and but the first. Returns the least and the greatest."""

class FileFault(Exception):
    """Its args are the file's number and an errno, which is 0 if the file has changed."""

class Files:
    """Records numbered through many files: record i of file f is `width` bytes at `offsets[f] + i * stride`.

    With `read_whole`, the first scattered read that waits for the disk asks for every file in full.
    """

    def __init__(
        self,
        paths: list[bytes],
        sizes: _Indices,
        offsets: _Indices,
        counts: _Indices,
        stride: int,
        width: int,
        read_whole: bool,
    ) -> None: ...
    def gather(self, rows: _Indices, out: NDArray[Any]) -> None: ...
    def expect(self, file: int, inode: int, modified: int, changed: int, /) -> None:
        """From now on, a read of this file ends in a `FileFault` unless it has this inode and these times."""
    def confirm(self, rows: _Indices, /) -> None:
        """Make the check that ends a mapped read of these records, without reading them."""
    def touched(self) -> list[int]:
        """The files that have been opened."""

def list_starts(
    repetition: NDArray[np.uint8], definition: NDArray[np.uint8], present: int, out: _Indices
) -> int | None:
    """Puts in `out` the places at which a row starts, among a Parquet page's `len(out)` levels, and counts them.

    None if the levels are cut short, or a definition level is not `present`.
    """

def look_up(codes: NDArray[np.uint8], dictionary: NDArray[Any], out: NDArray[Any]) -> bool:
    """Fills `out` from a Parquet page's dictionary codes. False if they are too few, or one is out of range."""

def crc32c(data: NDArray[np.uint8], portable: bool = False) -> int:
    """The Castagnoli checksum, by the CPU's own instruction if it has one, unless `portable`."""

def record_length(header: bytes) -> int | None:
    """The length of the TFRecord payload that these bytes announce. None if they are too few or fail their checksum."""

def frame_records(data: NDArray[np.uint8], limit: int) -> _Indices:
    """The sizes, with their frames, of the records at the start of `data`.

    It stops at one that is not all there, has a bad header or has a payload of over `limit` bytes.
    """

def parse_records(
    data: NDArray[np.uint8],
    starts: _Indices,
    sizes: _Indices,
    wanted: list[tuple[bytes, int, int, int, int]],
    outs: list[NDArray[Any] | None],
    allocate: Callable[[int, int], NDArray[Any]],
) -> list[Any]:
    """Verifies framed records, and reads a column from them for each `(key, sections, kind, count, step)`.

    Those are as in `Column` of csrc/examples.h. A column with an out gives its missing rows, or None if there are
    none. Any other gives its values, the offsets of its rows, and the offsets of its steps if `step` is 0. Its
    numbers go into the flat array that `allocate(column, count)` gives.
    """

class RecordFault(Exception):
    """Its args are the record's place, the column's or -1, a `Reason` of csrc/examples.h, and what was found."""

class Survey:
    """What records hold under each key. For one thread."""

    parsed: int
    malformed: int
    first_malformed: int
    overflowed: bool

    def add(self, data: NDArray[np.uint8], sizes: _Indices) -> None:
        """Looks at framed records that lie end to end."""

    def tallies(self) -> list[tuple[bytes, int, int, int, int, int, int, int, tuple[int, int, int]]]:
        """Each key and its section; then least, most, values, bytes, steps, empty and first of its `Tally`."""
