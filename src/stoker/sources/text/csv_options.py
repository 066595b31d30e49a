"""What the user may say about a delimited file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from stoker.arguments import column_names, integer, one_of

# What stands for a missing value among numbers. Among text these are text: NA is also Namibia.
MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "-nan", "NULL", "null", "None", "\\N")
BACKSLASH = "\\"


@dataclass
class Options:
    """Those that the first pass depends on. None leaves the choice to it."""

    delimiter: str | None
    quote: str | None
    header: bool | None
    names: tuple[str, ...] | None
    skip_rows: int | None
    skip_footer: int | None
    fill_rows: bool
    null_values: tuple[str, ...] | None
    # Whether the user vouches for the quotes. It changes no value, so the repr that names `cache` entries lacks it.
    quote_given: bool = field(repr=False)
    # These name a `cache` entry only where they are given: see `rare`.
    escape: str | None = field(default=None, repr=False)
    row_names: bool | None = field(default=None, repr=False)
    keep_empty_rows: bool | None = field(default=None, repr=False)
    # Whether the file is a part that Spark wrote.
    spark: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        for name, mark in (("delimiter", self.delimiter), ("quote", self.quote)):
            if mark is not None and not (isinstance(mark, str) and len(mark) == 1 and "\0" < mark < "\x80"):
                raise ValueError(f"{name} must be one ASCII character, not {mark!r}")
            if mark in ("\r", "\n") or (mark is not None and self.delimiter == self.quote):
                raise ValueError(f"{name} cannot be {mark!r}, which has another meaning in the file")
        if self.header is not None and not isinstance(self.header, bool):
            raise TypeError(f"header must be True or False, not {self.header!r}; for lines above it use skip_rows=")
        if self.escape is not None and (self.quote is None or self.escape not in (BACKSLASH, self.quote)):
            raise ValueError(
                f"escape must be {BACKSLASH!r}, or the quote itself where quotes are doubled, and needs a quote; "
                f"it is {self.escape!r} with quote={self.quote!r}"
            )
        one_of("row_names", self.row_names, (None, False, True))
        if self.row_names and self.header is False:
            raise ValueError("row_names=True says that the header lacks a name, so it cannot go with header=False")
        one_of("keep_empty_rows", self.keep_empty_rows, (None, False, True))
        one_of("fill_rows", self.fill_rows, (False, True))
        self.names = None if self.names is None else column_names("names", self.names)
        self.skip_rows = None if self.skip_rows is None else integer("skip_rows", self.skip_rows, 0)
        self.skip_footer = None if self.skip_footer is None else integer("skip_footer", self.skip_footer, 0)
        if (given := self.null_values) is not None:
            self.null_values = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
            if not all(isinstance(value, str) for value in self.null_values):
                raise TypeError(f'null_values must be strings as the file has them, such as "-999", not {given!r}')

    def for_spark(self) -> "Options":
        """Spark writes no title, no sums and no stray quote."""
        skip_rows, skip_footer = self.skip_rows or 0, self.skip_footer or 0
        return replace(self, skip_rows=skip_rows, skip_footer=skip_footer, quote_given=True, spark=True)

    @property
    def rare(self) -> dict[str, object]:
        """Return those of the options outside the repr that the user gave."""
        given = {"escape": self.escape, "row_names": self.row_names, "keep_empty_rows": self.keep_empty_rows}
        return {name: value for name, value in given.items() if value is not None}

    @property
    def missing(self) -> list[str]:
        return list(MISSING if self.null_values is None else dict.fromkeys(["", *self.null_values]))


def checked_dtypes(dtypes: Mapping[str, Any] | None) -> dict[str, np.dtype[Any]]:
    """Text is the dtype `object`."""
    if dtypes is not None and not isinstance(dtypes, Mapping):
        raise TypeError(f'dtypes must map columns to types, as in {{"id": "str"}}, not {dtypes!r}')
    return {name: _dtype(name, value) for name, value in (dtypes or {}).items()}


def _dtype(name: str, value: Any) -> np.dtype[Any]:
    try:
        dtype = None if value is None else np.dtype(str if isinstance(value, str) and value == "string" else value)
    except TypeError:
        dtype = None
    if dtype is not None and dtype.kind in "OU":
        return np.dtype(object)
    times = [f"datetime64[{unit}]" for unit in ("D", "s", "ms", "us", "ns")]
    if dtype is None or not (dtype.kind in "biu" or dtype.name in ("float32", "float64", *times)):
        raise TypeError(
            f'dtypes gives {name!r} the type {value!r}; use "str", "bool", an integer type, "float32", "float64", or '
            'a time with its unit, such as "datetime64[s]"'
        )
    return dtype.newbyteorder("=")
