"""Opening files with a user's reader: choosing them, and counting their samples."""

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
from stoker.views.plugins.classes import ReaderFactory, overrides, reader_class
from stoker.views.plugins.files import ReaderFiles, SampleIndex
from stoker.views.plugins.managed import ManagedReader
from stoker.views.plugins.pool import ReaderPool
from stoker.views.plugins.reader import FormatReader
from stoker.views.plugins.view import Plugin


def open_with(
    reader: Any, paths: Paths, samples_per_file: int | None, split: str | None, options: Mapping[str, Any]
) -> OpenedFiles:
    kind = reader_class(reader)
    each = None if samples_per_file is None else integer("samples_per_file", samples_per_file, 1)
    has_option = split is not None and takes_keyword(kind, "split")
    found = find(paths, partial(_choose_in_folder, kind))
    selection = select_files(found, split, inner=has_option)
    factory = ReaderFactory(kind, {**options, "split": split} if has_option else options)
    files = list(map(File.at, selection.files))
    names = [file.path for file in files]
    index = SampleIndex(names, _counts(factory, names, each))
    pool = ReaderPool(factory, index)
    source = ReaderFiles(name_of(kind), files, index, pool.close)
    return OpenedFiles(Plugin(pool, source), source, selection)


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


def _counts(factory: ReaderFactory, paths: Sequence[str], each: int | None) -> list[int]:
    """Return each file's number of samples. With `each`, only the first file is counted, as a check."""
    name, counts = name_of(factory.reader), list[int | None]([None])
    if overrides(factory.reader, "count"):
        counts = count_with_reader(factory, paths if each is None else paths[:1])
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
    """Opens a file only when `count` looks it up, since many formats can be counted without the cost of `open`."""

    def __init__(self, managed: ManagedReader) -> None:
        self._managed, self._asked = managed, set[str]()

    def __missing__(self, path: str) -> Any:
        if path in self._asked:  # The reader's `open` is asking.
            raise KeyError(path)
        self._asked.add(path)
        return self._managed.open(path, 1)


def count_with_reader(factory: ReaderFactory, paths: Sequence[str]) -> list[int | None]:
    managed, counts = ManagedReader(factory(-1, 0)), list[int | None]()
    reader = managed.reader
    try:
        for path in paths:
            reader.open_file_map = _OpenedOnUse(managed)
            try:
                count = reader.count(path)
                counts.append(None if count is None else integer("the count of samples", count, 0))
            except Exception as error:
                error.add_note(f"in {name_of(reader)}.count, on {path}")
                raise
            managed.close(path)
    finally:
        managed.end()
    return counts
