"""Formats whose samples must be decoded: images, CSV and Parquet."""

import io
import zipfile
from functools import partial
from typing import Any

import numpy as np

from stoker.arguments import need
from stoker.columns.arrays import Array, Indices, offsets_of
from stoker.errors import DataError
from stoker.storage import unpack
from stoker.storage.files import Extent, File, expecting
from stoker.storage.remote.urls import Url
from stoker.tools.bench.formats.base import Format, Samples
from stoker.tools.bench.formats.disk import damaged
from stoker.tools.bench.settings import Settings


class Image(Format):
    """A file holds one image, whatever `num_samples_per_file` is, and is read again for each."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._pillow = need("PIL.Image", "images", "pillow")
        self._pillow.preinit()

    def read(self, path: str, items: Indices) -> Samples:
        samples, stored = [], 0
        for _ in items:
            stored += len(data := self.disk.read(path))
            try:
                pixels = self._pillow.open(io.BytesIO(data.data), formats=("JPEG", "PNG")).tobytes()
            except (OSError, SyntaxError, ValueError, self._pillow.DecompressionBombError) as error:
                raise damaged(path, error) from error
            samples.append(np.frombuffer(pixels, np.uint8))
        return samples, stored


def csv_lines(path: str, data: bytes) -> list[bytes]:
    """Return the values of each row.

    DLIO 2.0.0 adds a header and numbers the rows, and a compressed file keeps its name.
    """
    if data.startswith(b"PK\x03\x04"):
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                data = archive.read(archive.namelist()[0])
        except Exception as error:
            raise damaged(path, error) from error
    elif packing := unpack.packing_of(data):
        data = b"".join(unpack.pieces(_Held(path, data), packing))
    lines = data.splitlines()
    return [line.partition(b",")[2] for line in lines[1:]] if data.startswith(b",") else lines


def csv_values(path: str, line: bytes) -> Array:
    try:
        return np.loadtxt([line.decode()], np.float64, delimiter=",", ndmin=1)
    except ValueError as error:
        raise damaged(path, error) from error


class _Held(File):
    """A file that has been read."""

    def __init__(self, path: str, data: bytes) -> None:
        super().__init__(path, len(data))
        vars(self)["stream"] = lambda: io.BytesIO(data)


class Csv(Format):
    def read(self, path: str, items: Indices) -> Samples:
        lines, share = self.recent(path, lambda: self._load(path))
        chosen = [lines[item] for item in items.tolist()]
        rows = [csv_values(path, line).astype(self.settings.dtype).view(np.uint8) for line in chosen]
        return rows, sum(map(len, chosen)) * share

    def _load(self, path: str) -> tuple[list[bytes], float]:
        """Return the lines, and the stored bytes for each byte of them."""
        lines = csv_lines(path, (data := self.disk.read(path)).tobytes())
        self.require(path, len(lines))
        return lines, min(len(data) / max(sum(map(len, lines)), 1), 1)


def _source(path: str) -> Any:
    """Return what pyarrow opens a file by."""
    if not isinstance(path, Url):
        return path
    from stoker.storage.remote.streams import RangeStream

    return RangeStream(File.at(path))


class Parquet(Format):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.require_plain_reads("Parquet")
        self._parquet, self._arrow = (need(module, "arrow", "pyarrow") for module in ("pyarrow.parquet", "pyarrow"))
        self._names = [one.name for one in settings.parquet_columns if one.read] if settings.parquet_columns else None
        if self._names == []:
            raise ValueError("no column of dataset.parquet.columns is read; set read: True on one")

    def read(self, path: str, items: Indices) -> Samples:
        parts, stored = list[Array](), 0.0
        try:
            footer, starts = self.recent(path, lambda: self._footer(path))
            groups = starts.searchsorted(items, "right") - 1
            for group in np.unique(groups).tolist():
                table, each = self.recent((path, group), partial(self._group, path, footer, group))
                rows = table.take(items[groups == group] - starts[group])
                parts += list(np.hstack([self._bytes(column.combine_chunks()) for column in rows.columns]))
                stored += each * len(rows)
        except self._arrow.ArrowException as error:
            raise damaged(path, error) from error
        return parts, stored

    def _footer(self, path: str) -> tuple[Any, Indices]:
        footer = self._parquet.read_metadata(_source(path))
        self.require(path, footer.num_rows)
        if missing := set(self._names or ()) - set(footer.schema.to_arrow_schema().names):
            raise DataError(f"{path} has no column {min(missing)!r}; correct dataset.parquet.columns")
        return footer, offsets_of(np.array([footer.row_group(n).num_rows for n in range(footer.num_row_groups)]))

    def _group(self, path: str, footer: Any, number: int) -> tuple[Any, float]:
        """Return the chosen columns, and their stored bytes for each row."""
        group, wanted = footer.row_group(number), self._names or ()
        chunks = [
            one
            for one in map(group.column, range(footer.num_columns))
            if one.path_in_schema.partition(".list.")[0] in wanted or not self._names
        ]
        starts = np.array([one.dictionary_page_offset or one.data_page_offset for one in chunks], np.int64)
        sizes = np.array([one.total_compressed_size for one in chunks], np.int64)
        # What is not expected could be answered from the pages that a store keeps of headers and footers.
        with (
            expecting([Extent(File.at(path), starts, sizes)]),
            self._parquet.ParquetFile(_source(path), metadata=footer, pre_buffer=False) as file,
        ):
            table = file.read_row_group(number, self._names, use_threads=False)
        return table, int(sizes.sum()) / len(table)

    def _bytes(self, column: Any) -> Array:
        """Return a row for each value. Those of uneven sizes are padded."""
        if self._arrow.types.is_fixed_size_list(column.type):
            return self._bytes(column.flatten()).reshape(len(column), -1)
        values: Array = column.to_numpy(zero_copy_only=False)
        if values.dtype.hasobject:
            values = np.array([one.encode() if isinstance(one, str) else bytes(one) for one in values])
        return values.reshape(len(column), 1).view(np.uint8)
