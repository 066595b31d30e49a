"""The formats that Stoker and its plugins know, and how each is told."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib import import_module
from typing import Any

from stoker.arguments import takes_keyword
from stoker.messages import listing, warn
from stoker.sources.protocol import Chain, Opened
from stoker.storage.files import exists

_PACKINGS = ("", ".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4")


@dataclass(frozen=True)
class Format:
    name: str
    # Gives a function of the paths, of `columns` and `folders` (those that the user named) if it has those
    # parameters, and of the format's keyword options. It is imported only when it is used.
    opener: Callable[[], Callable[..., Opened]]
    extensions: tuple[str, ...] = ()
    magics: tuple[bytes, ...] = ()
    # A folder that holds one of these names is one store in this format.
    markers: tuple[str, ...] = ()
    # For a format that its first bytes alone do not tell.
    pattern: bytes = b""
    # Gives a function of a file's path and first bytes, for a format that no pattern tells.
    test: Callable[[], Callable[[str, bytes], bool]] | None = None

    def marks(self, path: str) -> bool:
        return any(exists(os.path.join(path, marker)) for marker in self.markers)

    def sniffs(self, path: str, head: bytes) -> bool:
        if not head:
            return self.marks(path)
        if self.test is not None:
            return self.test()(path, head)
        return head.startswith(self.magics) or bool(self.pattern and re.match(self.pattern, head, re.DOTALL))

    def suits(self, path: str) -> bool:
        return path.lower().endswith(self.extensions)


def _imported(module: str, function: str) -> Callable[[], Callable[..., Any]]:
    return lambda: getattr(import_module(f"stoker.sources.{module}"), function)


def _packed(*extensions: str) -> tuple[str, ...]:
    return tuple(extension + packing for extension in extensions for packing in _PACKINGS)


BUILT_IN = (
    Format("npy", _imported("npy", "open_npy"), (".npy",), (b"\x93NUMPY",)),
    Format("npz", _imported("npz", "open_npz"), (".npz",), (b"PK\x03\x04",)),
    Format(
        "hdf5",
        _imported("hdf5", "open_hdf5"),
        (".h5", ".hdf5", ".hdf", ".he5", ".nc", ".mat"),
        (b"\x89HDF\r\n\x1a\n", b"MATLAB 7.3"),
    ),
    Format("zarr", _imported("zarr", "open_zarr"), (".zarr",), markers=("zarr.json", ".zarray", ".zgroup")),
    Format("parquet", _imported("arrow.parquet", "open_parquet"), (".parquet", ".parq", ".pq"), (b"PAR1",)),
    Format(
        "arrow",
        _imported("arrow.ipc", "open_arrow"),
        (".arrow", ".arrows", ".feather", ".ipc", ".arrow_file", ".stream"),
        (b"ARROW1",),
        ("dataset_info.json", "dataset_dict.json"),
        pattern=rb"\xff{4}..\0\0\x10\0\0\0",
    ),
    Format("sqlite", _imported("sql", "open_sqlite"), (".sqlite", ".sqlite3", ".db"), (b"SQLite format 3\0",)),
    Format("duckdb", _imported("sql", "open_duckdb"), (".duckdb", ".ddb"), pattern=rb".{8}DUCK"),
    Format("raw", _imported("raw", "open_raw")),
)
# These give way to the formats above and to plugins, which may claim the same name or extension.
RECORDS = (
    Format("megatron", _imported("documents", "open_megatron"), test=_imported("documents", "is_megatron")),
    Format("datatrove", _imported("documents", "open_datatrove"), (".ds",)),
    Format(
        "tfrecord",
        _imported("tfrecord", "open_tfrecord"),
        _packed(".tfrecord", ".tfrecords", ".tfrec"),
        test=_imported("tfrecord", "is_tfrecord"),
    ),
    Format("webdataset", _imported("webdataset", "open_webdataset"), (*_packed(".tar"), ".tgz")),
)
IMAGES = Format(
    "images",
    _imported("image_folder", "open_images"),
    (
        ".jpg",
        ".jpeg",
        ".png",
        ".bmp",
        ".gif",
        ".webp",
        ".tif",
        ".tiff",
        ".ppm",
        ".pgm",
        ".pbm",
        ".pnm",
        ".avif",
        ".jp2",
        ".j2k",
    ),
    (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"),
)
# These also lie beside data, as its notes, labels and previews.
EVERYDAY = (
    IMAGES,
    Format("csv", _imported("text", "open_csv"), _packed(".csv", ".tsv", ".tab", ".psv")),
    Format("jsonl", _imported("text", "open_jsonl"), _packed(".jsonl", ".ndjson", ".jsonlines")),
    Format("json", _imported("text", "open_json"), _packed(".json")),
    Format("text", _imported("text", "open_text"), _packed(".txt", ".text")),
)


@lru_cache(1)
def _entry_points(search_path: tuple[str, ...]) -> list[Any]:
    """Finding them reads a file of every installed package."""
    from importlib.metadata import entry_points

    return sorted(entry_points(group="stoker.formats"), key=lambda entry: entry.name)


def plugin_formats() -> list[Format]:
    """An entry point names a callable that opens one file. It may have `extensions` and `magic`."""
    formats = []
    for entry in _entry_points(tuple(sys.path)):
        try:
            plugin = entry.load()
        except Exception as error:
            warn(f"the format {entry.name!r} ({entry.value}) cannot be loaded: {error!r}; mend or uninstall it")
            continue
        extensions, magic = getattr(plugin, "extensions", ()), getattr(plugin, "magic", None)
        extensions = (extensions,) if isinstance(extensions, str) else tuple(extensions)
        formats.append(Format(entry.name, partial(_each_file, plugin), extensions, (magic,) if magic else ()))
    return formats


def _each_file(plugin: Callable[..., Any]) -> Callable[..., Opened]:
    def open_all(paths: Sequence[str], **options: Any) -> Opened:
        return Chain([plugin(path, **options) for path in paths], paths)

    def open_split(paths: Sequence[str], split: str | None = None, **options: Any) -> Opened:
        return open_all(paths, **options, **({} if split is None else {"split": split}))

    return open_split if takes_keyword(plugin, "split") else open_all


def format_tiers() -> Iterator[Sequence[Format]]:
    """Each gives way to those before it."""
    yield BUILT_IN
    yield plugin_formats()
    yield RECORDS
    yield EVERYDAY


def format_named(name: str) -> Format:
    if found := next((format for tier in format_tiers() for format in tier if format.name == name), None):
        return found
    raise ValueError(f"there is no format {name!r}; use one of {format_names()}")


def format_names() -> str:
    return listing((format.name for tier in format_tiers() for format in tier), 40)
