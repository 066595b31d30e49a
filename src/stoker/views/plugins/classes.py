"""Finding a reader's class, and making instances of it."""

import inspect
import os
import sys
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from stoker.messages import listing, name_of
from stoker.support.functions import Portable
from stoker.views.plugins.reader import FormatReader

# DLIO passes these by position, so a constructor that is written for it may have other names for some.
_DLIO_ARGS = ("dataset_type", "thread_index", "epoch")


def reader_class(reader: Any) -> type[FormatReader]:
    """Return the reader's class, given the class or its dotted name."""
    found = _imported(reader) if isinstance(reader, str) else reader
    if isinstance(found, FormatReader):
        raise TypeError(
            f"reader is an instance of {name_of(found)}; give the class, as each worker makes its own, "
            "and pass its options to stoker.open"
        )
    if not (isinstance(found, type) and issubclass(found, FormatReader)):
        what = f"{reader} (from {_file_of(reader.rpartition('.')[0])})" if isinstance(reader, str) else name_of(reader)
        raise TypeError(f"{what} is no reader; give a subclass of stoker.FormatReader, or the dotted name of one")
    if not (overrides(found, "get_sample") or overrides(found, "get_samples")):
        raise TypeError(f"{name_of(found)} reads nothing; define get_sample(self, filename, sample_index)")
    return found


def overrides(reader: type[FormatReader], method: str) -> bool:
    return getattr(reader, method) is not getattr(FormatReader, method)


def reads_many(reader: type[FormatReader]) -> bool:
    """Return whether to call `get_samples`. A parent's must not be used in place of a subclass's `get_sample`."""
    nearest = next(kind for kind in reader.__mro__ if {"get_sample", "get_samples"} & vars(kind).keys())
    return "get_samples" in vars(nearest)


def _file_of(module: str) -> str:
    return getattr(sys.modules.get(module), "__file__", None) or module


def _imported(dotted: str) -> Any:
    name, _, last = dotted.rpartition(".")
    if not name or not all(part.isidentifier() for part in dotted.split(".")):
        raise ValueError(f'reader must be a class or a dotted name such as "my_module.MyReader", not {dotted!r}')
    try:
        module = import_module(name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            parent = sys.modules.get((error.name or "").rpartition(".")[0])
            folders = [os.path.abspath(folder) for folder in getattr(parent, "__path__", sys.path)]
            raise ModuleNotFoundError(
                f"the reader {dotted} cannot be imported, as there is no module {error.name} in "
                f"{listing(folders, 20)}; check the name, or add its folder to PYTHONPATH",
                name=error.name,
            ) from None
        error.add_note(f"importing {name}, for the reader {dotted}")
        raise
    if not hasattr(module, last):
        readers = [key for key, value in vars(module).items() if _is_plugin(value)]
        raise ImportError(
            f"{_file_of(name)} has no {last}; the readers in it are {listing(readers) or 'none'}", name=name
        )
    return getattr(module, last)


def _is_plugin(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, FormatReader) and value is not FormatReader


class ReaderFactory:
    """Makes readers. The constructor gets the options, and those of DLIO's three arguments that it takes."""

    def __init__(self, reader: type[FormatReader], options: Mapping[str, Any]) -> None:
        self.reader, self.options = reader, dict(options)
        try:
            inspect.signature(reader.__init__).bind(None, *(call := self._arguments(-1, 0))[0], **call[1])
        except TypeError as error:
            names = [
                name for name, one in self._parameters().items() if not _is_variadic(one) and name not in _DLIO_ARGS
            ]
            raise TypeError(
                f"{name_of(reader)} cannot be made with these options ({error}); it has {listing(names) or 'none'}"
            ) from None

    def __call__(self, thread_index: int, epoch: int) -> FormatReader:
        positional, named = self._arguments(thread_index, epoch)
        try:
            reader = self.reader(*positional, **named)
        except Exception as error:
            error.add_note(f"making the reader {name_of(self.reader)}")
            raise
        reader.thread_index = thread_index
        return reader

    def _parameters(self) -> dict[str, inspect.Parameter]:
        return dict(list(inspect.signature(self.reader.__init__).parameters.items())[1:])

    def _arguments(self, thread_index: int, epoch: int) -> tuple[list[Any], dict[str, Any]]:
        named, parameters, positional = dict(self.options), self._parameters(), list[Any]()
        values = dict(zip(_DLIO_ARGS, ("train", thread_index, epoch), strict=True))
        like_dlio = any(name == given for name, given in zip(parameters, _DLIO_ARGS, strict=False))
        for given, one in zip(_DLIO_ARGS, parameters.values(), strict=False):
            if one.kind is one.VAR_POSITIONAL:
                return positional + [named.pop(name, values[name]) for name in _DLIO_ARGS[len(positional) :]], named
            renamed = like_dlio and one.default is one.empty and one.name not in (*named, *_DLIO_ARGS)
            if one.kind is one.VAR_KEYWORD or one.kind is one.KEYWORD_ONLY or not (one.name == given or renamed):
                break
            positional.append(named.pop(one.name, values[given]))
        later = list(parameters)[len(positional) :]
        return positional, {name: values[name] for name in later if name in values} | named

    def __reduce__(self) -> tuple[Any, ...]:
        return ReaderFactory, (Portable(self.reader), Portable(self.options))


def _is_variadic(parameter: inspect.Parameter) -> bool:
    return parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
