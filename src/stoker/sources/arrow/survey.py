"""What only the rows can tell of some columns: the axes of nested lists, and whether a wider type changes a value.

The first `open` reads those columns, and remembers the answer in the cache folder.
"""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple, TypeAlias

from stoker.columns.schema import Schema
from stoker.errors import DataError
from stoker.messages import counted, listing
from stoker.runner.ordered import map_in_order
from stoker.sources.arrow.choice import Choice
from stoker.sources.arrow.convert import ArrowType
from stoker.sources.arrow.nested import Axes, is_nested
from stoker.sources.arrow.table_file import TableFile
from stoker.storage.derived import derived
from stoker.storage.files import version

log = logging.getLogger("stoker")

_VERSION, _RECORD, _THREADS = 1, "axes.json", 4
# A larger file is remembered by itself, so that it is not read again when others join it. The rest share one record.
_SMALL_BYTES = 16 << 20

# By column, the `lengths` of its `Axes`.
_Lengths: TypeAlias = dict[str, list[list[int]]]


class _Task(NamedTuple):
    file: TableFile
    # The columns whose values may not fit their wider type.
    doubted: list[str]


class _Incomplete(Exception):
    """Carries what was found in rows of which some could not be read, and which must not be remembered."""


def surveyed_schema(files: Sequence[TableFile], choice: Choice) -> Schema:
    """Return the schema, with nested lists as arrays where they are even. Raise if a wider type changes a value."""
    nested = {
        name: type
        for name, type in choice.types.items()
        if choice.schema[name].dtype.hasobject and is_nested(type) and all(name in file.layout for file in files)
    }
    tasks = [_Task(file, file.doubted()) for file in files]
    tasks = [task for task in tasks if nested or task.doubted]
    small = [task for task in tasks if task.file.file.size <= _SMALL_BYTES]
    groups = ([small] if small else []) + [[task] for task in tasks if task.file.file.size > _SMALL_BYTES]
    axes, doubts = {name: Axes(type) for name, type in nested.items()}, any(task.doubted for task in tasks)
    threads = 1 if files[0].file.remote else min(_THREADS, len(groups))
    with closing(map_in_order(partial(_remembered, nested, choice), groups, threads)) as records:
        for record in records:
            for name, one in axes.items():
                for axis, lengths in enumerate(record[name]):
                    one.note(axis, lengths)
            if not doubts and all(one.uneven for one in axes.values()):
                break
    return choice.schema | {name: one.field for name, one in axes.items()}


def _remembered(nested: Mapping[str, ArrowType], choice: Choice, tasks: Sequence[_Task]) -> _Lengths:
    files = [task.file.file for task in tasks]
    names = sorted({*nested, *(name for task in tasks for name in task.doubted)})
    types = [(name, str(choice.types[name])) for name in names]
    recipe = _VERSION, version(file.path for file in files), [file.ends for file in files], types, list(nested)

    def fill(folder: str) -> None:
        log.info("reading %s of %s once, to settle their types", listing(names), counted(len(files), "file"))
        found = _read(nested, tasks)
        with open(os.path.join(folder, _RECORD), "w") as stream:
            json.dump(found, stream)

    try:
        return derived(files[0], "columns", recipe, _load, fill)
    except _Incomplete as incomplete:
        found: _Lengths = incomplete.args[0]
        return found


def _load(folder: str) -> _Lengths:
    with open(os.path.join(folder, _RECORD)) as stream:
        try:
            return dict(json.load(stream))
        except (ValueError, TypeError) as error:
            raise DataError(f"{stream.name} is damaged") from error


def _read(nested: Mapping[str, ArrowType], tasks: Sequence[_Task]) -> _Lengths:
    """Damaged rows have no say. They raise when they are read, where `skip_errors` can pass over them."""
    axes, complete = {name: Axes(type) for name, type in nested.items()}, True
    for file, doubted in tasks:
        if not (names := list(dict.fromkeys([*doubted, *(name for name in axes if not axes[name].uneven)]))):
            continue
        with closing(file.scan(names)) as pieces:
            for arrays in pieces:
                complete &= arrays is not None
                for name, array in (arrays or {}).items():
                    fitted = file.fit(name, array)
                    if name in axes:
                        axes[name].measure(fitted)
                if not doubted and all(one.uneven for one in axes.values()):
                    break
    found = {name: one.lengths for name, one in axes.items()}
    if not complete:
        raise _Incomplete(found)
    return found
