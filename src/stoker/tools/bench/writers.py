"""One file of random samples in each format, laid out as DLIO's are."""

import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from importlib import import_module
from typing import IO, Any, NamedTuple

import numpy as np

from stoker import _kernels
from stoker.arguments import need
from stoker.columns.arrays import Array
from stoker.tools.bench.settings import Settings
from stoker.tools.bench.values import ParquetColumn

_PIECE_BYTES = 4 << 20


class Content(NamedTuple):
    """What one file is to hold. No two files have the same bytes, so storage cannot deduplicate them."""

    settings: Settings
    number: int
    shape: tuple[int, ...]
    random: "np.random.BitGenerator"

    @property
    def samples(self) -> int:
        return self.settings.num_samples_per_file

    @property
    def sample_bytes(self) -> int:
        return math.prod(self.shape) * self.settings.dtype.itemsize

    def values(self, *shape: int, dtype: Any = None) -> Array:
        dtype = np.dtype(dtype or self.settings.dtype)
        # Random bits would make some floats NaN.
        drawn = dtype if dtype.kind in "iu" else np.dtype(np.int32)
        count = math.prod(shape)
        values: Array = self.random.random_raw(-(-count * drawn.itemsize // 8)).view(drawn)[:count].reshape(shape)
        return values if drawn == dtype else values > 0 if dtype.kind == "b" else (values / 2**31).astype(dtype)

    def pieces(self, count: int, width: int) -> Iterator[tuple[int, int]]:
        """Cut `count` things of `width` bytes into runs that fit the buffer."""
        step = max(min(_PIECE_BYTES, self.settings.generation_buffer_size) // width, 1)
        return ((start, min(start + step, count)) for start in range(0, count, step))

    def fill(self, file: IO[bytes]) -> None:
        for start, stop in self.pieces(self.samples * math.prod(self.shape), self.settings.dtype.itemsize):
            file.write(self.values(stop - start).view(np.uint8).data)


def _array(content: Content, file: IO[bytes]) -> None:
    """The sample axis is last."""
    shape = (*content.shape, content.samples)
    np.lib.format.write_array_header_1_0(
        file, {"descr": content.settings.dtype.str, "fortran_order": False, "shape": shape}
    )
    content.fill(file)


def _npy(content: Content, path: str) -> None:
    with open(path, "wb") as file:
        _array(content, file)


def _zip(settings: Settings, path: str) -> Any:
    import zipfile

    method = zipfile.ZIP_DEFLATED if settings.compression == "zip" else zipfile.ZIP_STORED
    return zipfile.ZipFile(path, "w", method, compresslevel=settings.compression_level)


def _npz(content: Content, path: str) -> None:
    with _zip(content.settings, path) as archive:
        with archive.open("x.npy", "w", force_zip64=True) as entry:
            _array(content, entry)
        with archive.open("y.npy", "w", force_zip64=True) as entry:
            np.save(entry, np.zeros(content.samples, np.int64))


def _hdf5(content: Content, path: str) -> None:
    from stoker.sources.hdf5.library import h5py

    settings, parts = content.settings, content.settings.num_dset_per_record
    shape = (content.shape[0] // parts, *content.shape[1:])
    shape = shape[1:] if settings.record_dims[1:] and shape[0] == 1 else shape
    chunks = (1,) * (len(settings.chunk_dims) == len(shape)) + settings.chunk_dims if settings.chunk_dims else None
    if settings.enable_chunking and not chunks:
        chunks = (1, *(min(math.ceil(math.sqrt(settings.chunk_size)), side) for side in shape))
    options = {
        "chunks": chunks,
        "maxshape": (content.samples, *settings.max_shape) if settings.max_shape else None,
        "compression": None if settings.compression == "none" else settings.compression,
        "compression_opts": settings.compression_level if settings.compression == "gzip" else None,
    }
    with h5py.File(path, "w") as file:
        for part in range(parts):
            try:
                records = file.create_dataset(f"records_{part}", (content.samples, *shape), settings.dtype, **options)
            except ValueError as error:
                raise ValueError(f"dataset.hdf5 does not fit {content.samples} samples of {shape}: {error}") from None
            for start, stop in content.pieces(content.samples, content.sample_bytes // parts):
                records[start:stop] = content.values(stop - start, *shape)
        # DLIO 2.0.0 looks for this name. It is a link to the same bytes.
        file["records"] = file["records_0"]
        file["labels"] = np.zeros(content.samples, np.int64)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, head: bytes, rest: int = 0) -> bytes:
    """Return the start of a protobuf field, whose content is `head` and then `rest` more bytes."""
    return bytes([number << 3 | 2]) + _varint(len(head) + rest) + head


def _masked(data: Array) -> bytes:
    crc = _kernels.crc32c(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _tfrecord(content: Content, path: str, index: str) -> None:
    size = content.sample_bytes
    counted = _field(1, _field(1, b"size") + _field(2, _field(3, _field(1, _varint(size)))))
    image = _field(1, _field(1, b"image") + _field(2, _field(1, _field(1, b"", size), size), size), size)
    head = _field(1, counted + image, size)
    length = struct.pack("<Q", len(head) + size)
    start = np.frombuffer(length + _masked(np.frombuffer(length, np.uint8)) + head, np.uint8)
    width = len(start) + size + 4
    with open(path, "wb") as file, open(index, "w") as lines:
        for first, stop in content.pieces(content.samples, width):
            records = np.empty((stop - first, width), np.uint8)
            records[:, : len(start)] = start
            records[:, len(start) : -4] = content.values(stop - first, math.prod(content.shape)).view(np.uint8)
            for record in records:
                record.data[-4:] = _masked(record[12:-4])
            file.write(records.data)
            lines.writelines(f"{number * width} {width}\n" for number in range(first, stop))


def _csv(content: Content, path: str) -> None:
    """Write a CSV file with the header and the row numbers that DLIO 2.0.0 needs. Its rows are all the same, too."""
    settings, width = content.settings, math.prod(content.shape)
    values = content.values(width)
    row = ",".join(map(str, (values.view(np.uint8) if values.dtype.kind == "b" else values).tolist())).encode()
    with ExitStack() as stack:
        if settings.compression == "zip":
            archive = stack.enter_context(_zip(settings, path))
            file = stack.enter_context(archive.open("samples.csv", "w", force_zip64=True))
        elif settings.compression == "xz":
            file = stack.enter_context(import_module("lzma").open(path, "wb", preset=settings.compression_level))
        elif settings.compression != "none":
            level = max(settings.compression_level, settings.compression == "bz2")
            file = stack.enter_context(import_module(settings.compression).open(path, "wb", int(level)))
        else:
            file = stack.enter_context(open(path, "wb"))
        file.write(f",{','.join(map(str, range(width)))}\n".encode())
        for number in range(content.samples):
            file.write(b"%d,%s\n" % (number, row))


def _image(content: Content, path: str) -> None:
    pixels = content.values(*content.shape).reshape(content.shape[0], -1)
    need("PIL.Image", "images", "pillow").fromarray(pixels).save(path, content.settings.format)


def _indexed(content: Content, path: str, offsets: str, sizes: str) -> None:
    with open(path, "wb") as file:
        content.fill(file)
    with open(offsets, "wb") as starts, open(sizes, "wb") as lengths:
        for start, stop in content.pieces(content.samples, 8):
            starts.write((np.arange(start, stop, dtype=np.uint64) * np.uint64(content.sample_bytes)).data)
            lengths.write(np.full(stop - start, content.sample_bytes, np.uint64).data)


def _parquet(content: Content, path: str) -> None:
    arrow, parquet = (need(module, "arrow", "pyarrow") for module in ("pyarrow", "pyarrow.parquet"))
    settings = content.settings
    columns = settings.parquet_columns or [ParquetColumn("data", settings.dtype.name, math.prod(content.shape))]

    def column(one: ParquetColumn, rows: int) -> Any:
        if one.dtype in ("string", "binary"):
            cells = content.values(rows * one.size, dtype="uint8")
            data = arrow.py_buffer(cells % 26 + 97 if one.dtype == "string" else cells)
            fixed = arrow.Array.from_buffers(arrow.binary(one.size), rows, [None, data])
            return fixed.cast(arrow.binary()).cast(one.dtype)
        flat = arrow.array(content.values(rows * one.size, dtype="float32" if one.dtype == "list" else one.dtype))
        return flat if one.size == 1 and one.dtype != "list" else arrow.FixedSizeListArray.from_arrays(flat, one.size)

    def group(rows: int) -> Any:
        return arrow.table({one.name: column(one, rows) for one in columns})

    with parquet.ParquetWriter(path, group(1).schema, compression=settings.compression) as writer:
        for start in range(0, content.samples, settings.row_group_size):
            writer.write_table(group(min(settings.row_group_size, content.samples - start)), settings.row_group_size)


def _synthetic(content: Content, path: str) -> None:
    with open(path, "w") as file:
        file.write(str(content.number))


_WRITERS: dict[str, Callable[..., None]] = {
    "npz": _npz,
    "npy": _npy,
    "hdf5": _hdf5,
    "tfrecord": _tfrecord,
    "csv": _csv,
    "jpeg": _image,
    "png": _image,
    "indexed_binary": _indexed,
    "mmap_indexed_binary": _indexed,
    "parquet": _parquet,
    "synthetic": _synthetic,
}


def write(settings: Settings, number: int, shape: tuple[int, ...], paths: Sequence[str]) -> None:
    """`paths` are the file and its indexes."""
    _WRITERS[settings.format](Content(settings, number, shape, np.random.SFC64([settings.seed, number])), *paths)


def most_bytes(settings: Settings, shape: tuple[int, ...]) -> int:
    """Return what such a file and its indexes take on the disk, with a margin."""
    samples, cells = settings.num_samples_per_file, math.prod(shape)
    if settings.format == "csv":
        widest = 24 if settings.dtype.kind == "f" else 3 * settings.dtype.itemsize + 2
        size = samples * (cells * widest + 16) + cells * (len(str(cells)) + 1)
    elif settings.format in ("jpeg", "png", "synthetic"):
        size = (cells + shape[0]) * (settings.format != "synthetic")
    else:
        size = samples * ((settings.sample_bytes if settings.parquet_columns else cells * settings.dtype.itemsize) + 96)
    return size + size // 100 + 8192
