"""Glue between a `Loader` and a trainer. Each module imports its framework when it is first used."""

from importlib import import_module
from types import ModuleType

_MODULES = ("accelerate", "keras", "lightning", "transformers")


def __getattr__(name: str) -> ModuleType:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}; it has {', '.join(_MODULES)}")
    return import_module(f"{__name__}.{name}")
