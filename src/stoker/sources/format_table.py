"""The formats that Stoker and its plugins know, and how each is told."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from importlib import import_module
from typing import Any

from stoker.arguments import takes_keyword
from stoker.messages import listing, warn
from stoker.sources.opened import Chain, Opened
from stoker.storage.files import exists, is_folder, names_in
from stoker.storage.paths import child

_PACKINGS = ("", ".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".lz4")


@dataclass(frozen=True)
class Format:
    """How to tell a format's data, and how to open it.

    `open(paths, columns, **options)` returns a `Source` for all the paths, a `Chain` or a `Beside`. `columns` are those
    that the user asked for, or None. Its keyword-only parameters are the format's options. If it has a parameter
    `split`, it is told the user's, and if it has one called `folders`, the folders that the user named.
    """

    name: str
    open: Callable[..., Opened]
    # The endings of its files' names, in lower case.
    extensions: tuple[str, ...] = ()
    # What its files may begin with.
    magic: tuple[bytes, ...] = ()
    # A folder that holds one of these names is one dataset in this format, and is given to `open` as one path.
    # The last part of a name may be a pattern, as in "_versions/*.manifest".
    markers: tuple[str, ...] = ()
    # Says from a file's path and first bytes whether it is in this format, where `magic` cannot.
    detect: Callable[[str, bytes], bool] | None = None

    def __post_init__(self) -> None:
        for name in ("extensions", "magic", "markers"):
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str | bytes) else tuple(given or ()))

    def marks(self, path: str) -> bool:
        return any(_holds(path, marker) for marker in self.markers)

    def sniffs(self, path: str, head: bytes) -> bool:
        if not head:
            return self.marks(path)
        return head.startswith(self.magic) or (self.detect is not None and self.detect(path, head))

    def suits(self, path: str) -> bool:
        return path.lower().endswith(self.extensions)


def _holds(folder: str, marker: str) -> bool:
    inner, pattern = os.path.split(marker)
    if "*" not in pattern:
        return exists(os.path.join(folder, marker))
    folder = child(folder, inner) if inner else folder
    return exists(folder) and is_folder(folder) and any(fnmatchcase(name, pattern) for name in names_in(folder))


class _Imported:
    """A function of a built-in format, whose module is imported only when it is called or looked at."""

    def __init__(self, module: str, function: str) -> None:
        self._module, self._function = module, function

    @property
    def __wrapped__(self) -> Any:
        return getattr(import_module(f"stoker.sources.{self._module}"), self._function)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.__wrapped__(*arguments, **options)


def _begins(pattern: bytes) -> Callable[[str, bytes], bool]:
    return lambda path, head: bool(re.match(pattern, head, re.DOTALL))


def _is_npz(path: str, head: bytes) -> bool:
    """A zipped Zarr store under any other name is found out when it is opened, but lacks Zarr's own options."""
    return head.startswith(b"PK\x03\x04") and not path.lower().endswith(".zarr.zip")


def _packed(*extensions: str) -> tuple[str, ...]:
    return tuple(extension + packing for extension in extensions for packing in _PACKINGS)


# A plugin may take the name of one of these, as plugins read them before Stoker did.
_TABLES = (
    Format("delta", _Imported("delta", "open_delta"), markers=("_delta_log",)),
    Format("lance", _Imported("lance", "open_lance"), markers=("_versions/*.manifest",)),
)
BUILT_IN = (
    Format("npy", _Imported("npy", "open_npy"), (".npy",), (b"\x93NUMPY",)),
    Format("npz", _Imported("npz", "open_npz"), (".npz",), detect=_is_npz),
    Format(
        "hdf5",
        _Imported("hdf5", "open_hdf5"),
        (".h5", ".hdf5", ".hdf", ".he5", ".nc", ".nc4", ".mat", ".h5ad"),
        (b"\x89HDF\r\n\x1a\n", b"MATLAB 7.3"),
    ),
    Format("zarr", _Imported("zarr", "open_zarr"), (".zarr", ".zarr.zip"), markers=("zarr.json", ".zarray", ".zgroup")),
    Format("parquet", _Imported("arrow.parquet", "open_parquet"), (".parquet", ".parq", ".pq"), (b"PAR1",)),
    Format(
        "arrow",
        _Imported("arrow.ipc", "open_arrow"),
        (".arrow", ".arrows", ".feather", ".ipc", ".arrow_file", ".stream"),
        (b"ARROW1",),
        ("dataset_info.json", "dataset_dict.json"),
        _begins(rb"\xff{4}..\0\0\x10\0\0\0"),
    ),
    Format("sqlite", _Imported("sql", "open_sqlite"), (".sqlite", ".sqlite3", ".db"), (b"SQLite format 3\0",)),
    Format("duckdb", _Imported("sql", "open_duckdb"), (".duckdb", ".ddb"), detect=_begins(rb".{8}DUCK")),
    *_TABLES,
    Format("raw", _Imported("raw", "open_raw")),
)
# These give way to the formats above and to plugins, which may claim the same name or extension.
RECORDS = (
    Format("megatron", _Imported("documents", "open_megatron"), detect=_Imported("documents", "is_megatron")),
    Format("datatrove", _Imported("documents", "open_datatrove"), (".ds",)),
    Format(
        "tfrecord",
        _Imported("tfrecord", "open_tfrecord"),
        _packed(".tfrecord", ".tfrecords", ".tfrec"),
        detect=_Imported("tfrecord", "is_tfrecord"),
    ),
    Format("webdataset", _Imported("webdataset", "open_webdataset"), (*_packed(".tar"), ".tgz")),
)
IMAGES = Format(
    "images",
    _Imported("image_folder", "open_images"),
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
AUDIO = Format(
    "audio",
    _Imported("audio_folder", "open_audio"),
    (
        *(".wav", ".wave", ".bwf", ".w64", ".rf64", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".mp2"),
        *(".aiff", ".aif", ".aifc", ".au", ".snd", ".caf", ".sph", ".nist", ".voc"),
    ),
    (b"fLaC", b"OggS", b"ID3"),
    detect=_begins(rb"(RIFF|RF64)....WAVE|FORM....AIF[FC]"),
)
# Recordings that libsndfile cannot decode.
UNREADABLE_AUDIO = (".m4a", ".m4b", ".aac", ".wma", ".amr", ".ac3", ".ape", ".wv", ".mka", ".weba")
# These also lie beside data, as its notes, labels and previews.
EVERYDAY = (
    IMAGES,
    AUDIO,
    Format("csv", _Imported("text", "open_csv"), _packed(".csv", ".tsv", ".tab", ".psv")),
    Format("jsonl", _Imported("text", "open_jsonl"), _packed(".jsonl", ".ndjson", ".jsonlines")),
    Format("json", _Imported("text", "open_json"), _packed(".json")),
    Format("text", _Imported("text", "open_text"), _packed(".txt", ".text")),
)


@lru_cache(1)
def _entry_points(search_path: tuple[str, ...]) -> list[Any]:
    """Finding them reads a file of every installed package."""
    from importlib.metadata import entry_points

    return sorted(entry_points(group="stoker.formats"), key=lambda entry: entry.name)


def plugin_formats() -> list[Format]:
    """An entry point names a `Format`, or a callable that opens one file and may have `extensions` and `magic`."""
    formats = []
    for entry in _entry_points(tuple(sys.path)):
        try:
            plugin = entry.load()
        except Exception as error:
            warn(f"the format {entry.name!r} ({entry.value}) cannot be loaded: {error!r}; mend or uninstall it")
            continue
        if not isinstance(plugin, Format):
            extensions, magic = getattr(plugin, "extensions", ()), getattr(plugin, "magic", ())
            plugin = Format(entry.name, _each_file(plugin), extensions, magic)
        formats.append(plugin)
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
        return (
            next((plugin for plugin in plugin_formats() if plugin.name == name), found) if found in _TABLES else found
        )
    raise ValueError(f"there is no format {name!r}; use one of {format_names()}")


def format_names() -> str:
    return listing((format.name for tier in format_tiers() for format in tier), 40)
