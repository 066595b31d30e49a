"""Which format some files are in, and opening them with it."""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import chain
from typing import Any

from stoker.arguments import listing, warn
from stoker.errors import DataError
from stoker.sources.protocol import Chain, Opened
from stoker.storage.files import File, exists, is_folder, names_in
from stoker.storage.paths import Paths, expand

_HEAD_BYTES = 64
_TFDS_SHARD = re.compile(r"\.tfrecord(-\d+-of-\d+)?$")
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


_BUILT_IN = (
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
_RECORDS = (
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
# These also lie beside data, as its notes, labels and previews.
_EVERYDAY = (
    Format(
        "images",
        _imported("image_folder", "open_images"),
        (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"),
        (b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"),
    ),
    Format("csv", _imported("text", "open_csv"), _packed(".csv", ".tsv", ".tab", ".psv")),
    Format("jsonl", _imported("text", "open_jsonl"), _packed(".jsonl", ".ndjson", ".jsonlines")),
    Format("json", _imported("text", "open_json"), _packed(".json")),
    Format("text", _imported("text", "open_text"), _packed(".txt", ".text")),
)
_NOTES, _FEW_NOTES = ("json", "text"), 3


def _plugins() -> list[Format]:
    """An entry point names a callable that opens one file. It may have `extensions` and `magic`."""
    from importlib.metadata import entry_points

    formats = []
    for entry in sorted(entry_points(group="stoker.formats"), key=lambda entry: entry.name):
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
    return lambda paths, **options: Chain([plugin(path, **options) for path in paths], paths)


def _tiers() -> Iterator[Sequence[Format]]:
    """Each gives way to those before it."""
    yield _BUILT_IN
    yield _plugins()
    yield _RECORDS
    yield _EVERYDAY


def _named(name: str) -> Format:
    if found := next((format for tier in _tiers() for format in tier if format.name == name), None):
        return found
    raise ValueError(f"there is no format {name!r}; use one of {_known()}")


def _known() -> str:
    return listing((format.name for tier in _tiers() for format in tier), 40)


def _head(path: str) -> bytes:
    return b"" if is_folder(path) else File.at(path).read(0, _HEAD_BYTES)


def _is_store(folder: str) -> bool:
    return any(format.marks(folder) for format in _BUILT_IN) and not _is_tfds(folder)


def _is_tfds(folder: str) -> bool:
    """TensorFlow Datasets keeps a dataset_info.json too, beside files such as `mnist-train.tfrecord-00000-of-00001`."""
    return exists(os.path.join(folder, "dataset_info.json")) and any(map(_TFDS_SHARD.search, names_in(folder)))


def _detect(path: str) -> Format:
    head = _head(path)
    if found := next((format for format in _BUILT_IN if format.sniffs(path, head)), None):
        return found
    for formats in ([*_BUILT_IN, *_plugins()], [*_RECORDS, *_EVERYDAY]):
        by_content = (format for format in formats if format.sniffs(path, head))
        if found := next(chain(by_content, (format for format in formats if format.suits(path))), None):
            return found
    raise DataError(
        f"{path} is {'in no format that Stoker knows' if head else 'empty'}. The formats are {_known()}; "
        'for bare values pass format="raw" with dtype= and shape=, and for tokens use stoker.tokens'
    )


def _choose_in_folder(wanted: Format | None, folder: str, paths: list[str]) -> list[str]:
    """The files of one format. A folder often holds notes and metadata too."""
    if wanted and not (wanted.extensions or wanted.magics or wanted.test):
        if len(kinds := sorted({os.path.splitext(path)[1] for path in paths})) > 1:
            raise DataError(f"{folder} holds {listing(map(repr, kinds))} files; choose some with a pattern")
        return paths
    first, plugins, *later = [[wanted], []] if wanted else _tiers()
    tiers = [[*first, *plugins], *later]
    formats = [format for tier in tiers for format in tier]
    sorted_out: dict[Format, list[str]] = {}
    for path in paths:
        format = next((format for format in formats if format.suits(path)), None)
        if format is None:
            head = _head(path)
            format = next((format for format in formats if format.sniffs(path, head)), None)
        if format:
            sorted_out.setdefault(format, []).append(path)
    shares = ({format.name: sorted_out[format] for format in tier if format in sorted_out} for tier in tiers)
    found = next(filter(None, shares), {})
    for name in _NOTES[::-1]:
        others = sum(len(files) for other, files in found.items() if other != name)
        if others and len(found.get(name, ())) <= max(others, _FEW_NOTES):
            found.pop(name, None)
    if len(found) > 1:
        raise DataError(f"{folder} holds {' and '.join(found)} files; choose with format= or a pattern")
    if not found:
        raise DataError(
            f"{folder} holds no {wanted.name if wanted else 'known'} files, only "
            f"{listing(map(os.path.basename, paths), 3)}; check the path, or pass format=, one of {_known()}"
        )
    return found.popitem()[1]


def open_files(paths: Paths, format: str | None, columns: Sequence[str] | None, options: Mapping[str, Any]) -> Opened:
    wanted = None if format is None else _named(format)
    folders: list[str] = []

    def choose(folder: str, below: list[str]) -> list[str]:
        folders.append(folder)
        return _choose_in_folder(wanted, folder, below)

    files = expand(paths, choose, _is_store)
    chosen = wanted or _detect(files[0])
    opener = chosen.opener()
    _check_options(chosen.name, opener, list(options))
    parameters = inspect.signature(opener).parameters
    given = {name: value for name, value in (("columns", columns), ("folders", folders)) if name in parameters}
    return opener(files, **given, **options)


def _check_options(name: str, opener: Callable[..., Opened], given: Sequence[str]) -> None:
    parameters = inspect.signature(opener).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    unknown = [option for option in given if option not in known]
    if unknown and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        raise TypeError(f"the {name} format has no option {unknown[0]!r}; it has {listing(known) or 'none'}")
