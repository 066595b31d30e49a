"""Digests of the plain values that the user's code reaches, which are the same in every process.

The walk follows closures, defaults and globals through the user's functions, and those attributes of objects that any
of this code names. It does not enter the code of installed libraries.
"""

import array
import dis
import marshal
import mmap
import os
import random
import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial  # noqa: TID251
from hashlib import sha256
from itertools import chain
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from stoker.storage.files import version

_SCALARS = frozenset({type(None), type(...), bool, int, float, complex, str, bytes})
_CONTAINERS = (dict, MappingProxyType, list, tuple, deque, set, frozenset)
# The values of these modules have a complete repr.
_PRINTED = ("datetime", "decimal", "fractions", "uuid")
# Stoker, PyTorch and decorators use these attributes, so the user's code need not name them.
_ALWAYS_NAMED = ("read", "read_into", "schema", "block_starts", "block_bytes", "forward", "__wrapped__", "pyfunc")
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
# These special methods name every attribute, and have no part in making rows.
_BOOKKEEPING = re.compile(r"__(del|repr|eq|hash|[gs]etstate|reduce(_ex)?|(set|del)attr|replace|annotate.*)__")
# Code that uses these may reach what the walk cannot see.
_BY_NAME = frozenset({"getattr", "attrgetter", "vars", "__dict__", "globals", "eval"})
_STATELESS_BASES = ("builtins", "abc", "typing", "collections.abc")
_MOST_PLACES, _MOST_SPLIT_ITEMS, _DEEPEST = 2000, 64, 50
_PIECE_ITEMS, _PIECE_ROWS = 1 << 16, 256
_PLAIN_LEVELS, _MOST_PLAIN_ITEMS = 4, 1 << 20
_MOST_MAPPED_BYTES = 64 << 20


class Inputs(NamedTuple):
    """Each place has its own digest, so that a counter beside a setting does not hide a change of the setting."""

    # By the path to the place, such as "0/config/scale".
    digests: dict[str, str]
    # Whether the code also reaches something that has no digest.
    opaque: bool


def inputs_of(roots: Iterable[object]) -> Inputs:
    """Digest what some functions and objects reach, as it is now."""
    roots = list(roots)
    walk = _Walk({_module_of(root) for root in roots})
    for number, root in enumerate(roots):
        walk.add(root, _Place(str(number)))
        if isinstance(root, type):  # a reader, any of whose methods Stoker may call
            walk.names.update(name for name in vars(root) if not name.startswith("_"))
    walk.finish()
    return Inputs({path: digest.hexdigest()[:32] for path, digest in walk.digests.items()}, walk.opaque)


class _Place(NamedTuple):
    path: str
    # Whether what lies below it shares its digest.
    whole: bool = False
    depth: int = 0


class _Holder(NamedTuple):
    """The attributes of a module, class or object that no code has named so far."""

    place: _Place
    attributes: dict[str, Any]
    # Whether those that are left over might be used in a way that the walk cannot see.
    suspect: bool


class _Walk:
    def __init__(self, own_modules: set[str]) -> None:
        self.digests: dict[str, Any] = defaultdict(sha256)
        self.names, self.opaque = set(_ALWAYS_NAMED), False
        self._own = dict.fromkeys(own_modules, True)
        # Each value is kept beside its mark, so that no other gets its id.
        self._marks: dict[tuple[int, str], tuple[object, str]] = {}
        self._counts: dict[str, int] = defaultdict(int)
        self._functions: deque[tuple[FunctionType, _Place]] = deque()
        self._holders: list[_Holder] = []
        self._libraries: list[ModuleType] = []

    def finish(self) -> None:
        """Follow functions and attributes until the code that is found names nothing new."""
        progress = True
        while progress:
            while self._functions:
                self._follow(*self._functions.popleft())
            progress = False
            for place, attributes, _ in self._holders:  # it grows meanwhile
                for name in sorted(self.names.intersection(attributes)):
                    self.add(attributes.pop(name), self._below(place, name))
                    progress = True
            self._holders = [holder for holder in self._holders if holder.attributes]
        self.opaque |= any(holder.suspect for holder in self._holders) or any(map(self._has_state, self._libraries))

    def _has_state(self, library: ModuleType) -> bool:
        """Return whether code names a value such as `os.environ`, and not only functions and constants."""
        values = [vars(library)[name] for name in self.names.intersection(vars(library))]
        return any(not (callable(value) or type(value) in _SCALARS or type(value) is ModuleType) for value in values)

    def _write(self, place: _Place, *scalars: Any) -> None:
        self.digests[place.path].update(marshal.dumps(scalars, 2))  # later versions tell which objects are shared

    def _below(self, place: _Place, name: str) -> _Place:
        if place.whole or len(self.digests) >= _MOST_PLACES:
            self._write(place, name)
            return _Place(place.path, True, place.depth + 1)
        return _Place(f"{place.path}/{name}", False, place.depth + 1)

    def _is_new(self, value: object, place: _Place, role: str = "") -> bool:
        """Return whether this is the first sight of a value. At a later one, note where the first was."""
        if known := self._marks.get((id(value), role)):
            self._write(place, known[1])
            return False
        self._counts[place.path] += 1
        self._marks[id(value), role] = value, f"{place.path} {self._counts[place.path]}"
        return True

    def _hold(self, place: _Place, attributes: Mapping[str, Any], suspect: bool = False) -> None:
        if attributes:
            self._holders.append(_Holder(place._replace(depth=0), dict(attributes), suspect))

    def _is_own(self, module: str) -> bool:
        if module not in self._own:
            self._own[module] = not _is_library(module)
        return self._own[module]

    def add(self, value: Any, place: _Place) -> None:
        kind = type(value)
        if kind in _SCALARS:
            self._write(place, value)
            return
        self._write(place, kind.__qualname__)
        if place.depth > _DEEPEST:
            self.opaque = True
        elif kind in (tuple, frozenset):  # whether equal ones are one object is up to the compiler
            self._add_items(value, place)
        elif (parts := _parts_of(value)) is not None:
            self.opaque |= issubclass(kind, PurePath)  # the file may be read
            for name, part in parts.items():
                self.add(part, self._below(place, name))
        elif not self._is_new(value, place):
            pass
        elif kind is FunctionType:
            self._functions.append((value, place._replace(depth=0)))
        elif issubclass(kind, ModuleType):
            self._add_module(value, place)
        elif issubclass(kind, type):
            self._add_class(value, place)
        elif issubclass(kind, np.ndarray):
            self._add_array(value, place)
        elif (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
            self._add_tensor(torch, value, place)
        else:
            self._add_object(value, place)

    def _add_items(self, value: Any, place: _Place) -> None:
        self._write(place, len(value))
        whole = _Place(place.path, True, place.depth + 1)
        if isinstance(value, set | frozenset):
            self._write(place, sorted(self._member_digest(member, place) for member in value))
        elif isinstance(value, dict | MappingProxyType):
            items = dict(value)
            self._add_all(list(items), whole)
            if len(items) > _MOST_SPLIT_ITEMS or not _SCALARS.issuperset(map(type, items)):
                self._add_all(list(items.values()), whole)
                return
            for key, item in items.items():
                self.add(item, self._below(place, f"{key!a:.40}"))
        elif len(value) > _MOST_SPLIT_ITEMS or _SCALARS.issuperset(map(type, value)):
            self._add_all(list(value), whole)
        else:
            for number, item in enumerate(list(value)):
                self.add(item, self._below(place, str(number)))

    def _add_all(self, items: list[Any], place: _Place) -> None:
        for start in range(0, len(items), _PIECE_ROWS):
            if _is_plain(piece := items[start : start + _PIECE_ROWS]):
                self._write(place, piece)
            else:
                for item in piece:
                    self.add(item, place)

    def _member_digest(self, member: object, place: _Place) -> bytes:
        """Digest a member of a set.

        A set's order differs between processes, so each member is digested alone, and objects are not followed.
        """
        if type(member) in _SCALARS:
            return marshal.dumps(member, 2)  # type: ignore[arg-type]
        walk = _Walk(set())
        walk.add(member, _Place("", True, place.depth + 1))
        self.opaque |= walk.opaque or bool(walk._functions or walk._holders)
        digest: bytes = walk.digests[""].digest()
        return digest

    def _add_array(self, values: Any, place: _Place) -> None:
        self._write(place, str(values.dtype), values.shape)
        if hasattr(values, "mask"):
            self._add_array(np.ma.getmaskarray(values), place)
        if values.nbytes > _MOST_MAPPED_BYTES and _is_mapped(values):
            # It may be far larger than memory, so its file's times stand for its values.
            self.opaque = True
            with suppress(OSError, TypeError, AttributeError):
                self._write(place, version([os.fspath(values.filename)]), values.offset, values.strides)
            return
        plain = np.asarray(values)
        flat = plain.reshape(-1) if plain.flags.c_contiguous else plain.flat
        for start in range(0, plain.size, _PIECE_ITEMS):
            piece = flat[start : start + _PIECE_ITEMS]
            if plain.dtype.hasobject:
                self._add_all(piece.tolist(), _Place(place.path, True, place.depth + 1))
            else:
                self.digests[place.path].update(piece.tobytes())

    def _add_tensor(self, torch: Any, tensor: Any, place: _Place) -> None:
        try:
            content = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        except (RuntimeError, TypeError, ValueError):  # it is sparse, or has no values
            self.opaque = True
        else:
            self._write(place, str(tensor.dtype), tuple(tensor.shape))
            self._add_array(content, place)

    def _add_module(self, module: ModuleType, place: _Place) -> None:
        self._write(place, module.__name__)
        if self._is_own(module.__name__):
            self._hold(place, vars(module), suspect=True)
        elif module is sys:
            self._hold(place, {"argv": sys.argv})
        else:
            self._libraries.append(module)

    def _add_class(self, kind: type, place: _Place) -> None:
        self._write(place, kind.__qualname__)
        if not self._is_own(kind.__module__):
            self._write(place, kind.__module__)
            return
        self.opaque = True
        for base in self._add_members(kind, place):
            for name in _CONSTRUCTORS:
                if name in vars(base):
                    self.add(vars(base)[name], self._below(place, f"{base.__name__}.{name}"))

    def _add_members(self, kind: type, place: _Place) -> list[type]:
        """Offer the methods and values of a class to code that names them, and return its bases that are the user's."""
        bases = [base for base in kind.__mro__ if self._is_own(base.__module__)]
        for base in bases:
            if not self._is_new(base, place, "members"):
                continue
            members = {name: one for name, one in vars(base).items() if type(one) is not MemberDescriptorType}
            for name, member in members.items():
                is_special = name.startswith("__") and name.endswith("__") and type(member) is FunctionType
                if is_special and name not in _CONSTRUCTORS and not _BOOKKEEPING.fullmatch(name):
                    self.names.add(name)
            self._hold(self._below(place, f"<{base.__name__}>"), members)
        return bases

    def _add_object(self, value: Any, place: _Place) -> None:
        kind = type(value)
        own = self._add_members(kind, place)
        if issubclass(kind, _CONTAINERS):
            self._add_items(value, place)
            if issubclass(kind, defaultdict):
                self.add(value.default_factory, self._below(place, "default_factory"))
        else:
            others = [base for base in kind.__mro__ if base not in own]
            self.opaque |= not own or any(base.__module__ not in _STATELESS_BASES for base in others)
        if kind not in _CONTAINERS:
            self._hold(place, _attributes_of(value), suspect=True)

    def _follow(self, function: FunctionType, place: _Place) -> None:
        code, reached = function.__code__, dict[str, Any]()
        self._write(place, code.co_qualname)
        self._hold(place, vars(function))
        # A library's decorator keeps the user's function in its closure.
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                reached[name] = cell.cell_contents
        reached.pop("__class__", None)  # `super` needs it, and the object brings its classes
        if self._is_own(module := _module_of(function)):
            reached |= {"<defaults>": function.__defaults__, "<keywords>": function.__kwdefaults__}
            for name in self._read_code(code, place._replace(whole=True)):
                if name in function.__globals__:
                    reached.setdefault(name, function.__globals__[name])
        else:
            self._write(place, module)
        for name, value in reached.items():
            self.add(value, self._below(place, name))

    def _read_code(self, code: CodeType, place: _Place) -> list[str]:
        """Digest some code and note the attributes that it reads. Return the globals that it reads."""
        self._write(place, code.co_code, code.co_names, code.co_varnames, code.co_exceptiontable)
        found = []
        for step in dis.get_instructions(code):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                found.append(step.argval)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
                self.names.add(step.argval)
            elif step.opname == "IMPORT_NAME":  # the module may not have been loaded yet
                self.opaque = True
        by_name = not _BY_NAME.isdisjoint(code.co_names)
        self.opaque |= by_name or "open" in code.co_names
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                found += self._read_code(constant, place)
                continue
            self.add(constant, place)
            if by_name:
                texts = constant if isinstance(constant, tuple) else [constant]
                self.names.update(text for text in texts if isinstance(text, str))
        return found


def _is_plain(items: list[Any]) -> bool:
    """Return whether these are scalars, or rows of them, which can be digested all at once."""
    for _ in range(_PLAIN_LEVELS):
        if not (kinds := set(map(type, items)) - _SCALARS):
            return True
        if not kinds <= {dict, list, tuple}:
            return False
        rows = [item for item in items if type(item) in kinds]
        if sum(map(len, rows)) > _MOST_PLAIN_ITEMS:
            return False
        items = list(chain(*rows, *(row.values() for row in rows if type(row) is dict)))
    return False


def _parts_of(value: Any) -> dict[str, Any] | None:
    """Return what a value of a well-known type consists of, or None for any other."""
    kind = type(value)
    if kind is partial:
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if kind is MethodType:
        return {"function": value.__func__, "self": value.__self__}
    if kind in (BuiltinFunctionType, MethodWrapperType):
        owner = value.__self__
        return {"name": value.__qualname__, "self": owner.__name__ if isinstance(owner, ModuleType) else owner}
    if kind in (staticmethod, classmethod):
        return {"function": value.__func__}
    if kind in (property, cached_property):
        return {"function": value.fget if kind is property else value.func}
    if kind is re.Pattern:
        return {"pattern": value.pattern, "flags": value.flags}
    if kind in (bytearray, memoryview, array.array):
        return {"values": np.asarray(memoryview(value))}
    if issubclass(kind, Enum):
        return {"name": value.name, "value": value.value}
    if issubclass(kind, np.generic):
        return {"value": np.asarray(value)}
    if kind is random.Random:
        return {"state": value.getstate()}
    if kind is np.random.Generator:
        return {"state": value.bit_generator.state}
    if kind is np.random.RandomState:
        return {"state": value.get_state(legacy=False)}
    if issubclass(kind, range | slice | PurePath | np.dtype | np.ufunc) or kind.__module__ in _PRINTED:
        return {"text": repr(value)}
    for base in (str, bytes, int, float):
        if issubclass(kind, base):
            return {"text": base.__repr__(value)}
    return None


def _attributes_of(value: object) -> dict[str, Any]:
    """Return what an object stores, without running its properties or its `__getattr__`."""
    attributes: dict[str, Any] = {}
    with suppress(AttributeError, TypeError):
        attributes |= object.__getattribute__(value, "__dict__")
    for base in type(value).__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):
                    attributes[name] = member.__get__(value)
    return attributes


def _is_mapped(values: Any) -> bool:
    while isinstance(values, np.ndarray | memoryview):
        values = values.base if isinstance(values, np.ndarray) else values.obj
    return isinstance(values, mmap.mmap)


def _module_of(value: Any) -> str:
    """Return the name of the module that has the code of a function or an object."""
    if type(value) in (partial, MethodType):
        return _module_of(value.func if type(value) is partial else value.__func__)
    if type(value) is FunctionType:
        return str(value.__globals__.get("__name__", "__main__"))
    module: str = (value if isinstance(value, type) else type(value)).__module__
    # The user's own package may be installed, but Python's own modules are never the user's.
    return "__main__" if module.partition(".")[0] in sys.stdlib_module_names else module


def _is_library(module: str) -> bool:
    """Return whether a module is compiled, is Stoker's or Python's, or is of an installed package."""
    if (package := str(module).partition(".")[0]) in ("__main__", "stoker"):
        return package == "stoker"
    about = getattr(sys.modules.get(module) or sys.modules.get(package), "__dict__", {})
    path = about.get("__file__") or next(iter(about.get("__path__", ())), None)
    if not isinstance(path, str):
        return package in sys.stdlib_module_names or (package != module and _is_library(package))
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.split(os.sep))
    return installed or path.endswith(".so") or path.startswith(os.path.dirname(os.__file__) + os.sep)
