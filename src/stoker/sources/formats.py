"""Which format some files are in, and opening them with it."""

import inspect
import os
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
    # Gives a function of the paths and the format's options. It is imported only when it is used.
    opener: Callable[[], Callable[..., Opened]]
    extensions: tuple[str, ...] = ()
    magics: tuple[bytes, ...] = ()


def _imported(module: str, function: str) -> Callable[[], Callable[..., Opened]]:
    return lambda: getattr(import_module(f"stoker.sources.{module}"), function)


_BUILT_IN = (
    Format("npy", _imported("npy", "open_npy"), (".npy",), (b"\x93NUMPY",)),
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
    return File.at(path).read(0, _HEAD_BYTES)


def _detect(path: str) -> Format:
    head = _head(path)
    found = _first(lambda format: head.startswith(format.magics))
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
            format = next((format for format in formats if head.startswith(format.magics)), None)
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


def open_files(paths: Paths, format: str | None, options: Mapping[str, Any]) -> Opened:
    wanted = None if format is None else _named(format)
    files = expand(paths, partial(_choose_in_folder, wanted))
    chosen = wanted or _detect(files[0])
    opener = chosen.opener()
    _check_options(chosen.name, opener, list(options))
    return opener(files, **options)


def _check_options(name: str, opener: Callable[..., Opened], given: Sequence[str]) -> None:
    parameters = inspect.signature(opener).parameters.values()
    known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
    unknown = [option for option in given if option not in known]
    if unknown and not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        raise TypeError(f"the {name} format has no option {unknown[0]!r}; it has {listing(known) or 'none'}")
