"""Next-token rows from files of token ids."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from stoker import arguments, messages
from stoker.columns.arrays import Indices, offsets_of
from stoker.columns.schema import Batch, Field
from stoker.errors import DataError
from stoker.sources.column_source import ColumnSource
from stoker.sources.documents import datatrove, megatron
from stoker.sources.finding.selection import Selection
from stoker.sources.flat import Stored
from stoker.sources.opened import Chain, Opened
from stoker.sources.protocol import Place
from stoker.sources.token_files import find_tokens, select_token_files
from stoker.storage.files import Extent, File
from stoker.storage.heads import remembered
from stoker.storage.paths import Paths
from stoker.storage.records import Records, Segment

_INT64 = np.dtype(np.int64)
# Losses skip these labels, so they are no token and no mistake.
_IGNORED = (-100, -1)


class Tokens(ColumnSource):
    """Row i of a file is its `seq_len + 1` tokens from `i * stride`."""

    format = "tokens"

    def __init__(self, arrays: Sequence[Stored], seq_len: int, stride: int, vocab_size: int | None) -> None:
        self.files = [array.file for array in arrays]
        self.schema = dict.fromkeys(("inputs", "targets"), Field(_INT64, (seq_len,)))
        self._dtype, self._seq_len, self._stride, self._vocab_size = arrays[0].dtype, seq_len, stride, vocab_size
        self.rows_overlap = stride < seq_len
        size = self._dtype.itemsize
        stretches = [Segment(a.file, a.offset, (a.shape[0] - seq_len - 1) // stride + 1) for a in arrays]
        self._file_starts = offsets_of(np.array([stretch.length for stretch in stretches]))
        self._records = Records(stretches, stride * size, (seq_len + 1) * size)

    def __len__(self) -> int:
        return len(self._records)

    @property
    def file_starts(self) -> Indices:
        return self._file_starts

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        inputs, targets = (place(name, (len(rows), self._seq_len), _INT64) for name in self.schema)
        least, most = self._records.widen(rows, self._dtype, inputs, targets)
        if least < 0 or (self._vocab_size is not None and most >= self._vocab_size):
            self._check_ids(rows, np.concatenate([inputs[:, :1], targets], axis=1))
        both = {"inputs": inputs, "targets": targets}
        return {name: both[name] for name in columns}

    def byte_ranges(self, rows: Indices, columns: Sequence[str]) -> Iterable[Extent]:
        return self._records.extents(rows)

    def read_into(self, rows: Indices, out: Any) -> None:
        spare = {name: np.empty((len(rows), self._seq_len), _INT64) for name in self.schema if name not in out}
        super().read_into(rows, {**out, **spare})

    def _check_ids(self, rows: Indices, ids: Indices) -> None:
        wrong = (ids < 0) & (~np.isin(ids, _IGNORED) | (self._dtype.kind == "u"))
        if self._vocab_size is not None:
            wrong |= ids >= self._vocab_size
        if not wrong.any():
            return
        row, column = np.argwhere(wrong)[0].tolist()
        file, there = self._records.locate(int(rows[row]))
        token = f"token {there * self._stride + column:,} of {file.path} is {ids[row, column]} as {self._dtype}"
        if ids[row, column] < 0:
            raise DataError(f'{token}, and ids are not negative; pass the dtype it was written with, such as "uint16"')
        raise DataError(f"{token}, and vocab_size is {self._vocab_size}; check dtype, and pass the real vocab_size")

    @property
    def fingerprint(self) -> str:
        return f"{super().fingerprint} {self._seq_len} {self._stride}"

    def content_version(self, columns: Sequence[str]) -> str:
        return self.files_version(self._dtype.str, self._vocab_size)

    def locate_row(self, row: int) -> str:
        file, there = self._records.locate(row)
        return f"row {there} of {file.path}"

    def check_unchanged(self) -> None:
        self._records.check()


def open_tokens(
    paths: Paths,
    seq_len: int,
    dtype: Any,
    stride: int | None,
    vocab_size: int | None,
    check_width: bool,
    split: str | None,
) -> tuple[Opened, Selection]:
    seq_len = arguments.integer("seq_len", seq_len, 1)
    stride = seq_len if stride is None else arguments.integer("stride", stride, 1)
    given = None if dtype is None else np.dtype(dtype)
    if given is not None and given.kind not in "iu":
        raise ValueError(f'tokens are integers, so dtype cannot be {given}; use one such as "uint16"')
    selection = select_token_files(paths, split)
    found = megatron.token_paths(datatrove.token_paths(selection.files))
    with remembered(found, ("tokens", str(given), check_width)):
        arrays = [find_tokens(File.opened(path), given, check_width) for path in found]
    if vocab_size is not None:
        vocab_size = arguments.integer("vocab_size", vocab_size, 1)
        for array in arrays:
            # Padding a vocabulary to a round size may take it a little past its last id.
            if vocab_size > np.iinfo(array.dtype).max + 1 + 1024:
                raise DataError(
                    f"{array.file.path} is {array.dtype}, which cannot hold the ids of vocab_size={vocab_size}; "
                    'pass dtype="uint32" if it was written so, and else write it again, as large ids have wrapped'
                )
    runs = groupby(_long_enough(arrays, seq_len), lambda array: array.dtype)
    parts = [Tokens(list(run), seq_len, min(stride, 1 << 56), vocab_size) for _, run in runs]
    return Chain(parts, [part.files[0].path for part in parts]), selection


def _long_enough(arrays: list[Stored], seq_len: int) -> list[Stored]:
    short = [array for array in arrays if array.shape[0] <= seq_len]
    if short:
        longest = max(short, key=lambda array: array.shape[0])
        problem = (
            f"{longest.file.path} has {longest.shape[0]:,} tokens, and one row of seq_len={seq_len} needs "
            f"{seq_len + 1:,}; pass a smaller seq_len"
        )
        if len(short) == len(arrays):
            raise DataError(problem)
        messages.warn(f"{messages.counted(len(short), 'token file')} will give no rows: {problem}")
    return [array for array in arrays if array.shape[0] > seq_len]
