"""Which format some files are in, and opening them with it."""

import inspect
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any

from stoker.arguments import listing, warn
from stoker.errors import DataError
from stoker.sources.protocol import Chain, Opened
from stoker.storage.files import File
from stoker.storage.paths import Paths, expand

_HEAD_BYTES = 64


@dataclass(frozen=True)
class Format:
    name: str
    # Gives a function of the paths, of `columns` if it has that parameter, and of the format's keyword options.
    # It is imported only when it is used.
    opener: Callable[[], Callable[..., Opened]]
    extensions: tuple[str, ...] = ()
    magics: tuple[bytes, ...] = ()
    # A folder that holds one of these names is one store in this format.
    markers: tuple[str, ...] = ()
    # For a format that its first bytes alone do not tell.
    pattern: bytes = b""

    def marks(self, path: str) -> bool:
        return any(os.path.exists(os.path.join(path, marker)) for marker in self.markers)

    def sniffs(self, path: str, head: bytes) -> bool:
        if not head:
            return self.marks(path)
        return head.startswith(self.magics) or bool(self.pattern and re.match(self.pattern, head, re.DOTALL))


def _imported(module: str, function: str) -> Callable[[], Callable[..., Opened]]:
    return lambda: getattr(import_module(f"stoker.sources.{module}"), function)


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


def _first(test: Callable[[Format], bool]) -> Format | None:
    return next(filter(test, _BUILT_IN), None) or next(filter(test, _plugins()), None)


def _named(name: str) -> Format:
    if found := _first(lambda format: format.name == name):
        return found
    raise ValueError(f"there is no format {name!r}; use one of {_known()}")


def _known() -> str:
    return listing((format.name for format in (*_BUILT_IN, *_plugins())), 40)


def _head(path: str) -> bytes:
    return b"" if os.path.isdir(path) else File.at(path).read(0, _HEAD_BYTES)


def _is_store(folder: str) -> bool:
    return any(format.marks(folder) for format in _BUILT_IN)


def _detect(path: str) -> Format:
    head = _head(path)
    found = _first(lambda format: format.sniffs(path, head))
    if found := found or _first(lambda format: path.lower().endswith(format.extensions)):
        return found
    raise DataError(
        f"{path} is {'in no format that Stoker knows' if head else 'empty'}. The formats are {_known()}; "
        'for bare values pass format="raw" with dtype= and shape=, and for tokens use stoker.tokens'
    )


def _choose_in_folder(wanted: Format | None, folder: str, paths: list[str]) -> list[str]:
    """The files of one format. A folder often holds notes and metadata too."""
    if wanted and not wanted.extensions and not wanted.magics:
        if len(kinds := sorted({os.path.splitext(path)[1] for path in paths})) > 1:
            raise DataError(f"{folder} holds {listing(map(repr, kinds))} files; choose some with a pattern")
        return paths
    formats = [wanted] if wanted else [*_BUILT_IN, *_plugins()]
    found: dict[str, list[str]] = {}
    for path in paths:
        format = next((format for format in formats if path.lower().endswith(format.extensions)), None)
        if format is None:
            head = _head(path)
            format = next((format for format in formats if format.sniffs(path, head)), None)
        if format:
            found.setdefault(format.name, []).append(path)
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
    files = expand(paths, partial(_choose_in_folder, wanted), _is_store)
    chosen = wanted or _detect(files[0])
    opener = chosen.opener()
    _check_options(chosen.name, opener, list(options))
    if "columns" in inspect.signature(opener).parameters:
        return opener(files, columns, **options)
    return opener(files, **options)


def _check_options(name: str, opener: Callable[..., Opened], given: Sequence[str]) -> None:
    parameters = inspect.signature(opener).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    unknown = [option for option in given if option not in known]
    if unknown and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        raise TypeError(f"the {name} format has no option {unknown[0]!r}; it has {listing(known) or 'none'}")
