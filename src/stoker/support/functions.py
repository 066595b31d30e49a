"""Sending a user's function to another process, and telling two apart."""

import pickle
from functools import partial
from types import CodeType
from typing import Any

from stoker.messages import name_of


class Portable:
    """Is unpickled as the function itself, even a lambda or one from a notebook."""

    def __init__(self, function: object) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle

        return pickle.loads, (cloudpickle.dumps(self.function),)


def outline(value: Any) -> object:
    """Describe a function in a way that is the same in every run: by its own code, but not what that calls or reads."""
    if isinstance(value, str | bytes | int | float | None):
        return value
    if isinstance(value, tuple):
        return tuple(map(outline, value))
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, outline(value.co_consts)
    if isinstance(value, partial):
        return outline((value.func, value.args, tuple(value.keywords.items())))
    return name_of(value), outline(getattr(value, "__code__", None))
