"""The kinds of value in a workload. Each check takes the key and the value, and returns the value as it is used."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from stoker import arguments
from stoker.tools.bench import stores

Check: TypeAlias = Callable[[str, Any], Any]

_SHAPES = {
    "normal": ("mean", "stdev"),
    "uniform": ("min", "max"),
    "gamma": ("shape", "scale"),
    "exponential": ("scale",),
    "poisson": ("lam",),
}
_MOST = 1 << 62


@dataclass(frozen=True)
class Seconds:
    """A time to sleep, drawn by the method `kind` of NumPy's generator."""

    kind: str = "normal"
    parameters: tuple[float, ...] = (0.0, 0.0)

    def __bool__(self) -> bool:
        return any(self.parameters)

    @property
    def is_fixed(self) -> bool:
        return self.kind == "normal" and not self.parameters[1]

    def draw(self, random: "np.random.Generator", count: int = 1) -> float:
        """Return the sum of so many draws."""
        if self.is_fixed:
            return self.parameters[0] * count
        return float(np.abs(getattr(random, self.kind)(*self.parameters, count)).sum())

    def spread(self, key: str, stdev: float) -> "Seconds":
        if stdev and self.kind != "normal":
            raise ValueError(f"{key} is for a normal distribution, and this time is {self.kind}; leave it out")
        return replace(self, parameters=(self.parameters[0], stdev)) if stdev else self

    def scaled(self, factor: float) -> "Seconds":
        kept = self.parameters[: self.kind == "gamma"]
        return replace(self, parameters=(*kept, *(value * factor for value in self.parameters[len(kept) :])))

    def written(self) -> float | dict[str, Any]:
        """Return the value as a workload has it."""
        if self.kind == "normal":
            return self.parameters[0]
        return {"type": self.kind, **dict(zip(_SHAPES[self.kind], self.parameters, strict=True))}


def seconds(key: str, value: Any) -> Seconds:
    if not isinstance(value, Mapping):
        return Seconds("normal", (number(0)(key, value), 0.0))
    kind = choice(*_SHAPES)(f"{key}.type", value.get("type", "normal"))
    given = ({"stdev": 0} if kind == "normal" else {}) | {name: value[name] for name in value if name != "type"}
    if set(given) != set(_SHAPES[kind]):
        raise ValueError(f"{key} is {kind}, so it takes {' and '.join(_SHAPES[kind])}; got {dict(value)!r:.200}")
    parameters = tuple(number(0)(f"{key}.{name}", given[name]) for name in _SHAPES[kind])
    if kind == "uniform" and parameters[0] > parameters[1]:
        raise ValueError(f"{key}.min is above {key}.max; swap them")
    return Seconds(kind, parameters)


def number(least: float, most: float = _MOST) -> Check:
    def check(key: str, value: Any) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise TypeError(f"{key} must be a number, not {value!r:.80}")
        if not least <= value <= most:
            bound = f"at most {most:g}" if value > most else f"at least {least:g}"
            raise ValueError(f"{key} must be {bound}, not {value}")
        return value

    return check


def whole(least: int, most: int = _MOST) -> Check:
    def check(key: str, value: Any) -> int:
        exact = isinstance(value, float) and math.isfinite(value) and value.is_integer()
        return int(number(least, most)(key, arguments.integer(key, int(value) if exact else value)))

    return check


def wholes(least: int) -> Check:
    def check(key: str, value: Any) -> tuple[int, ...]:
        if not isinstance(value, list):
            raise TypeError(f"{key} must be a list of integers, such as [4, 4], not {value!r:.80}")
        return tuple(whole(least)(f"each of {key}", item) for item in value)

    return check


def flag(key: str, value: Any) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise TypeError(f"{key} must be True or False, not {value!r:.80}")
    return bool(value)


def text(key: str, value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or "\0" in str(value):
        raise TypeError(f"{key} must be text, not {value!r:.80}; put it in quotes")
    return str(value)


def file_name(key: str, value: Any) -> str:
    if "/" in (name := text(key, value)) or name in ("", ".", ".."):
        raise ValueError(f"{key} must be a name without a folder, not {name!r}")
    return name


def folder(key: str, value: Any) -> str:
    if "://" in (path := text(key, value)):
        raise ValueError(f"{key} is a URL, and results are written to a file system; give a folder")
    return path


def folder_or_url(key: str, value: Any) -> str:
    if "://" in (path := text(key, value)):
        stores.check_address(key, path)
    return path


def choice(*choices: str) -> Check:
    def check(key: str, value: Any) -> str:
        # YAML reads a bare `off` as False.
        value = "off" if value is False and "off" in choices else value
        arguments.one_of(key, value, choices)
        return str(value)

    return check


def numeric_type(key: str, value: Any) -> str:
    try:
        if (dtype := np.dtype(text(key, value))).kind in "iufb":
            return dtype.name
    except (TypeError, SyntaxError, ValueError):
        pass
    raise ValueError(f"{key} must be a NumPy number type such as uint8 or float32, not {value!r:.80}")


@dataclass(frozen=True)
class ParquetColumn:
    name: str
    dtype: str = "float32"
    size: int = 1
    read: bool = True

    @property
    def row_bytes(self) -> int:
        return self.size * ({"list": 4, "string": 1, "binary": 1}.get(self.dtype) or np.dtype(self.dtype).itemsize)


def parquet_columns(key: str, value: Any) -> tuple[ParquetColumn, ...]:
    def kind(key: str, value: Any) -> str:
        return str(value) if value in ("list", "string", "binary") else numeric_type(key, value)

    checks: dict[str, Check] = {"name": text, "dtype": kind, "size": whole(1), "read": flag}
    if not isinstance(value, list) or not all(
        isinstance(one, dict) and "name" in one and one.keys() <= checks.keys() for one in value
    ):
        raise TypeError(f"{key} must be a list of {{name, dtype, size, read}}, each with a name; got {value!r:.200}")
    return tuple(ParquetColumn(**{name: checks[name](f"{key}.{name}", one[name]) for name in one}) for one in value)
