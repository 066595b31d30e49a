"""From paths and a reader to a view."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from stoker.arguments import integer, takes_keyword
from stoker.errors import DataError
from stoker.messages import counted, listing, name_of, warn
from stoker.sources.finding.selection import select_files
from stoker.storage.files import File
from stoker.storage.paths import Paths, find
from stoker.views.file_order import OpenedFiles
from stoker.views.plugins.classes import Factory, overrides, reader_class
from stoker.views.plugins.pool import ReaderPool
from stoker.views.plugins.reader import FormatReader
from stoker.views.plugins.samples import Numbering, Samples
from stoker.views.plugins.shift import Shift
from stoker.views.plugins.view import Plugin


def open_with(
    reader: Any, paths: Paths, samples_per_file: int | None, split: str | None, options: Mapping[str, Any]
) -> OpenedFiles:
    kind = reader_class(reader)
    each = None if samples_per_file is None else integer("samples_per_file", samples_per_file, 1)
    has_option = split is not None and takes_keyword(kind, "split")
    found = find(paths, partial(_choose_in_folder, kind))
    selection = select_files(found, split, inner=has_option)
    factory = Factory(kind, {**options, "split": split} if has_option else options)
    files = list(map(File.at, selection.files))
    names = [file.path for file in files]
    numbering = Numbering(names, _counts(factory, names, each))
    pool = ReaderPool(factory, numbering)
    samples = Samples(name_of(kind), files, numbering, pool.close)
    return OpenedFiles(Plugin(pool, samples), samples, selection)


def _choose_in_folder(kind: type[FormatReader], folder: str, paths: list[str]) -> list[str]:
    extensions = (kind.extensions,) if isinstance(kind.extensions, str) else kind.extensions
    present = listing(map(repr, kinds := sorted({os.path.splitext(path)[1] for path in paths})))
    if not extensions:
        if len(kinds) > 1:
            raise DataError(
                f"{folder} holds {present} files; choose some with a pattern, or set {name_of(kind)}.extensions"
            )
        return paths
    if chosen := [path for path in paths if path.lower().endswith(tuple(map(str.lower, extensions)))]:
        return chosen
    raise DataError(
        f"{folder} holds no {listing(extensions)} files for {name_of(kind)}, only {present}; "
        "check the path, or choose files with a pattern"
    )


def _counts(factory: Factory, paths: Sequence[str], each: int | None) -> list[int]:
    """`each` spares opening every file, and is checked against the first where the reader can count."""
    name, counts = name_of(factory.reader), list[int | None]([None])
    if overrides(factory.reader, "count"):
        counts = _ask(factory, paths if each is None else paths[:1])
    if each is None:
        if None in counts:
            raise ValueError(
                f"{name} does not say how many samples {paths[counts.index(None)]} has; "
                "give it a method count(self, filename), or pass samples_per_file="
            )
        return [count or 0 for count in counts]
    if (found := counts[0]) is not None and found != each:
        problem = f"samples_per_file is {each:,}, and {name}.count finds {counted(found, 'sample')} in {paths[0]}"
        if found < each:
            raise ValueError(f"{problem}; leave it out, so that each file is counted")
        warn(f"{problem}, so the rest are never read; leave it out to read them all")
    return [each] * len(paths)


class _OpenedOnUse(dict[str, Any]):
    """The `open_file_map` that `count` sees. Many formats can be counted without the cost of `open`."""

    def __init__(self, shift: Shift) -> None:
        self._shift, self._asked = shift, set[str]()

    def __missing__(self, path: str) -> Any:
        if path in self._asked:  # by `open` itself
            raise KeyError(path)
        self._asked.add(path)
        return self._shift.open(path, 1)


def _ask(factory: Factory, paths: Sequence[str]) -> list[int | None]:
    shift, counts = Shift(factory(-1, 0)), list[int | None]()
    reader = shift.reader
    try:
        for path in paths:
            reader.open_file_map = _OpenedOnUse(shift)
            try:
                count = reader.count(path)
                counts.append(None if count is None else integer("the count of samples", count, 0))
            except Exception as error:
                error.add_note(f"in {name_of(reader)}.count, on {path}")
                raise
            shift.close(path)
    finally:
        shift.end()
    return counts
