"""The package `dlio_benchmark`, for the length of a run, and finding the classes that a workload names."""

import os
import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from stoker.messages import listing, name_of
from stoker.tools.bench.display import now
from stoker.tools.bench.plugins import bases, common
from stoker.tools.bench.settings import Settings
from stoker.views.plugins import classes
from stoker.views.plugins.reader import FormatReader

PACKAGE = "dlio_benchmark"


def _taken(module: ModuleType, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


_MODULES: dict[str, dict[str, Any]] = {
    "common.constants": common.CONSTANTS,
    "common.enumerations": common.ENUMERATIONS,
    "utils.config": _taken(common, "ConfigArguments"),
    "utils.utility": _taken(common, "Profile DLIOMPI DLIOLogger sleep") | {"utcnow": now, "dft_ai": common.Profile()},
    "data_loader.base_data_loader": _taken(bases, "BaseDataLoader"),
    "reader.reader_handler": _taken(bases, "FormatReader"),
    "reader.reader_factory": _taken(bases, "ReaderFactory"),
    "reader.indexed_binary_reader": _taken(bases, "IndexedBinaryReader"),
    "reader.indexed_binary_mmap_reader": _taken(bases, "IndexedBinaryMMapReader"),
    **{
        f"reader.{one.lower()}_reader": _taken(bases, f"{one}Reader")
        for one in ("NPZ", "NPY", "HDF5", "CSV", "Image", "TF")
    },
}


class _Names(MetaPathFinder, Loader):
    """It is asked last, and so only for what neither a real install nor the user has."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        top, _, rest = name.partition(".")
        if top != PACKAGE:
            return None
        # The user's plugins and a real install may be in different folders of the path.
        if spec := PathFinder.find_spec(name, [os.path.join(root, *name.split(".")[:-1]) for root in sys.path]):
            return spec
        if rest in _MODULES or not rest or any(known.startswith(f"{rest}.") for known in _MODULES):
            return ModuleSpec(name, self, is_package=rest not in _MODULES)
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_MODULES.get(module.__name__.partition(".")[2], {}))


_FINDER = _Names()


def provide() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.append(_FINDER)


def withdraw() -> None:
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
    for name, module in list(sys.modules.items()):
        if name.startswith(PACKAGE) and getattr(module.__spec__, "loader", None) is _FINDER:
            del sys.modules[name]


def dlio(module: str, name: str) -> Any:
    """Return DLIO's module, from a real install if there is one."""
    return getattr(import_module(f"{PACKAGE}.{module}"), name)


def extend_path(settings: Settings, workload: str) -> None:
    """Add the working folder, and the folders above the workload's file that hold a plugin's package."""
    tops = [name.partition(".")[0] for name in (settings.reader_classname, settings.data_loader_classname) if name]
    above = [
        str(folder)
        for folder in Path(workload).parents
        if any((folder / top).is_dir() or (folder / f"{top}.py").is_file() for top in tops)
    ]
    sys.path += [folder for folder in dict.fromkeys([os.getcwd(), *above]) if folder not in sys.path]


def reader_class(dotted: str) -> Any:
    found = _imported("reader.reader_classname", dotted)
    if isinstance(found, type) and issubclass(found, FormatReader):
        return classes.reader_class(found)
    return _checked(dotted, found, dlio("reader.reader_handler", "FormatReader"), "reader")


def loader_class(dotted: str) -> Any:
    found = _imported("reader.data_loader_classname", dotted)
    return _checked(dotted, found, dlio("data_loader.base_data_loader", "BaseDataLoader"), "data loader")


def _imported(key: str, dotted: str) -> Any:
    module, _, name = dotted.rpartition(".")
    if not module or not all(part.isidentifier() for part in dotted.split(".")):
        raise ValueError(f"{key} must be a dotted name such as my_module.MyReader, not {dotted!r}")
    try:
        return getattr(import_module(module), name)
    except Exception as error:
        home = getattr(sys.modules.get(module), "__file__", None)
        raise ImportError(
            f"{key} is {dotted}, which cannot be imported ({type(error).__name__}: {error}); it was looked for in "
            f"{home or listing(map(os.path.abspath, sys.path), 30)}. Correct it, or add its folder to PYTHONPATH"
        ) from error


def _checked(dotted: str, found: Any, base: type, what: str) -> Any:
    if not (isinstance(found, type) and issubclass(found, base)):
        home = getattr(sys.modules[module := dotted.rpartition(".")[0]], "__file__", None) or module
        raise TypeError(f"{dotted} (from {home}) is no {what}; give a subclass of {name_of(base)}")
    # A real install makes these abstract, though its own example lacks them.
    if missing := getattr(found, "__abstractmethods__", None):
        found.__abstractmethods__ = missing - {"is_index_based", "is_iterator_based"}  # type: ignore[attr-defined]
    return found
