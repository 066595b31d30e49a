"""The public API, as a name for each line of api.json, with its kind or its parameters.

python -m tests.compatibility.surface    records additions, and refuses what would break a program
"""

import dis
import inspect
import json
import os
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

import typer

SNAPSHOT = Path(__file__).parent / "api.json"
MODULES = {
    "stoker": ("open", "zip", "__version__"),
    "stoker.compat.mindspore": ("zip",),
    "stoker.images": (),
    "stoker.ray": (),
    "stoker.readers": (),
    "stoker.testing": (),
    "stoker.compat.torch": (),
    **dict.fromkeys((f"stoker.trainers.{name}" for name in ("accelerate", "keras", "lightning", "transformers")), ()),
}
_SPECIAL = {f"__{name}__" for name in ("init", "call", "len", "iter", "next", "getitem", "enter", "exit", "add")}


def _ours(thing):
    return (getattr(thing, "__module__", None) or "").partition(".")[0] == "stoker"


def _default(value):
    return value.__name__ if callable(value) else "..." if " at 0x" in repr(value) else repr(value)


def parameters(function):
    """As in its definition, without annotations."""
    words = []
    for one in inspect.signature(function).parameters.values():
        if one.kind is one.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {one.VAR_POSITIONAL: "*", one.VAR_KEYWORD: "**"}.get(one.kind, "")
        words.append(stars + one.name + ("" if one.default is one.empty else f"={_default(one.default)}"))
        if one.kind is one.POSITIONAL_ONLY:
            words = [word for word in words if word != "/"] + ["/"]
    return words


def _members(name, cls):
    """Those of another library's base class are that library's to keep."""
    yield name, "class"
    for base in cls.__mro__[1:]:
        if issubclass(base, BaseException):
            yield f"{name} is a {base.__name__}", "base"
    for base in filter(_ours, reversed(cls.__mro__)):
        attributes = list(inspect.get_annotations(base))
        if name.count(".") == 1 and inspect.isfunction(init := vars(base).get("__init__")):
            attributes += [step.argval for step in dis.get_instructions(init) if step.opname == "STORE_ATTR"]
        yield from ((f"{name}.{member}", "attribute") for member in attributes if not member.startswith("_"))
        for member, value in vars(base).items():
            if member in _SPECIAL or not member.startswith("_"):
                if not (inspect.isfunction(value) or isinstance(value, classmethod | staticmethod)):
                    yield f"{name}.{member}", "attribute"
                elif getattr(cls, member).__module__ != "typing":
                    yield f"{name}.{member}", parameters(getattr(cls, member))


def _names(name, thing):
    if isinstance(thing, ModuleType):
        own = [key for key, value in vars(thing).items() if _ours(value) and value.__module__ == thing.__name__]
        for key in (*getattr(thing, "__all__", own), *MODULES.get(name, ())):
            if key == "__version__" or not key.startswith("_"):
                yield from _names(f"{name}.{key}", getattr(thing, key))
    elif not _ours(thing):
        yield name, "attribute"
    elif inspect.isclass(thing):
        yield from _members(name, thing)
    else:
        yield name, parameters(thing)


def _commands():
    """A command's arguments and flags are listed as a function's parameters are."""
    for name, command in typer.main.get_command(import_module("stoker.cli").app).commands.items():
        arguments, flags = [], []
        for one in command.params:
            default = "" if one.required else f"={one.default!r}"
            if one.param_type_name == "argument":
                arguments.append(one.name + "..." * (one.nargs < 0) + default)
            else:
                flags += [flag + default for flag in (*one.opts, *one.secondary_opts)]
        yield f"stoker {name}", [*arguments, "*", *flags]


def surface():
    os.environ["KERAS_BACKEND"] = "torch"
    found = dict(_commands())
    for name in MODULES:
        found |= dict(_names(name, import_module(name)))
    return dict(sorted(found.items()))


def _parts(words):
    """Those that can be passed by position, those that can be passed by name, and the stars that take the rest."""
    star = next((at for at, word in enumerate(words) if word.startswith("*")), len(words))
    slash = words.index("/") if "/" in words else 0
    named = {word for word in words[slash:] if word[0] not in "*/"}
    rest = {word.count("*") for word in words if word[0] == "*" and word != "*"}
    return [word for word in words[:star] if word != "/"], named, rest


def _accepts(old, new):
    """Whether every call that fits the old parameters means the same to the new ones."""
    (old_placed, old_named, old_rest), (placed, named, rest) = _parts(old), _parts(new)

    def kept(word, among):
        return any(other == word or other.startswith(f"{word}=") for other in among)

    return (
        len(placed) >= len(old_placed)
        and all(kept(word, [other]) for word, other in zip(old_placed, placed, strict=False))
        and not (1 in old_rest and len(placed) > len(old_placed))
        and all(kept(word, named) for word in old_named)
        and old_rest <= rest
        and all("=" in word or word in old for word in (*placed, *named))
    )


def breaks(old, new):
    def holds(was, now):
        return _accepts(was, now) if isinstance(was, list) and isinstance(now, list) else was == now

    changed = [name for name in old if not holds(old[name], new.get(name))]
    return [f"{name}: was {old[name]}, and is {new.get(name, 'gone')}" for name in changed]


def as_text(api):
    return "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in api.items()) + "\n}\n"


if __name__ == "__main__":
    if broken := breaks(json.loads(SNAPSHOT.read_text()), now := surface()):
        sys.exit("\n".join(["These changes would break programs:", *broken]))
    SNAPSHOT.write_text(as_text(now))
