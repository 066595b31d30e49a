"""The shapes of a Delta or Lance table's nested lists, which the first `open` of a version finds and remembers."""

import json
import os
from collections.abc import Callable, Generator, Mapping
from contextlib import closing

from stoker.columns.schema import Schema
from stoker.errors import DataError
from stoker.sources.arrow.convert import ArrowArray, ArrowType
from stoker.sources.arrow.nested import Axes, is_nested
from stoker.storage.derived import derived
from stoker.storage.files import File

_VERSION, _RECORD = 1, "axes.json"


def nested_fields(
    types: Mapping[str, ArrowType],
    scan: Callable[[str], Generator[ArrowArray, None, None]],
    file: Callable[[], File],
    fingerprint: str,
) -> Schema:
    """Return the fields of the columns that are lists of lists of numbers. `scan` yields a column's live rows.

    The record is kept under the table's `fingerprint` and one `file` of it.
    """
    if not (axes := {name: Axes(type) for name, type in types.items() if is_nested(type)}):
        return {}

    def fill(folder: str) -> None:
        for name, one in axes.items():
            with closing(scan(name)) as arrays:
                for array in arrays:
                    one.measure(array)
                    if one.uneven:
                        break
        with open(os.path.join(folder, _RECORD), "w") as stream:
            json.dump({name: one.lengths for name, one in axes.items()}, stream)

    def load(folder: str) -> Schema:
        with open(os.path.join(folder, _RECORD)) as stream:
            try:
                for name, lengths in json.load(stream).items():
                    axes[name].lengths = lengths
            except ValueError as error:
                raise DataError(f"{stream.name} is damaged") from error
        return {name: one.field for name, one in axes.items()}

    return derived(file(), "columns", (_VERSION, fingerprint, sorted(axes)), load, fill)
