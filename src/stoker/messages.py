"""The words that errors and warnings are made of."""

import math
import sys
import warnings
from collections.abc import Iterable

from stoker.errors import StokerWarning


def listing(items: Iterable[object], most: int = 8) -> str:
    words = list(items)
    shown = ", ".join(map(str, words[:most]))
    return shown if len(words) <= most else f"{shown} and {len(words) - most:,} more"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def size_text(size: float) -> str:
    power = min(int(math.log2(max(size, 1))) // 10, 4)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def name_of(code: object) -> str:
    """What to call a user's function or object. Its repr may be slow, huge or secret."""
    name = getattr(code, "__qualname__", None)
    return name if isinstance(name, str) else type(code).__qualname__


def warn(message: str) -> None:
    """Warns at the nearest line of the user's code."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "stoker":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, StokerWarning, stacklevel=level)
