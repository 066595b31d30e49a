"""Checks on arguments, and on the extras that they need."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from importlib import import_module
from typing import Any

from stoker.messages import listing

_UNITS = {
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgt", 1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgt", 1)},
}


def integer(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if not any(value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {listing(map(repr, choices))}; got {value!r}")


def takes_keyword(call: Callable[..., Any], name: str) -> bool:
    """Say whether a user's function or class has a parameter of this name."""
    import inspect

    return name in inspect.signature(call).parameters


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not {value!r}")


def byte_size(name: str, value: Any) -> int:
    """A number of bytes, or a string such as "256MiB"."""
    if not isinstance(value, str):
        return integer(name, value, 1)
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d{1,18})?)\s*([a-z]+)\s*", value.lower())
    size = int(float(match[1]) * _UNITS.get(match[2], 0)) if match else 0
    if size < 1:
        raise ValueError(f'{name} must be a positive size such as "256MiB" or "2GB", not {value!r}')
    return size


def column_names(name: str, value: Any) -> tuple[str, ...]:
    """One name or several, each given once."""
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, str) for item in names):
        raise TypeError(f"{name} must be column names, which are strings, not {value!r}")
    if twice := repeats(names):
        raise ValueError(f"{name} has the column {twice[0]!r} twice; name each column once")
    return names


def repeats(names: Iterable[str]) -> list[str]:
    """Those that come more than once, in the order of their first coming."""
    return [name for name, count in Counter(names).items() if count > 1]


def require_columns(wanted: Iterable[str], present: Collection[str], where: object = None) -> None:
    for name in wanted:
        if name not in present:
            import difflib

            near = difflib.get_close_matches(name, list(present), 1)
            hint = f"did you mean {near[0]!r}? The" if near else "the"
            problem = f"there is no column {name!r}; {hint} columns are {listing(map(repr, present), 20)}"
            raise ValueError(problem if where is None else f"{where}: {problem}")


def need(module: str, extra: str, packages: str) -> Any:
    """Imports a module that one of Stoker's extras brings."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ModuleNotFoundError(
            f"this needs {module}, which comes with the extra stoker[{extra}]; install it with: pip install {packages}",
            name=error.name,
        ) from None
