"""A column of paths as the bytes of their files."""

import errno
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from stoker.arguments import require_columns
from stoker.columns.schema import OBJECTS, Batch, Field, field_of
from stoker.errors import DataError
from stoker.storage.remote.reading import reading
from stoker.storage.remote.urls import is_url, opening, parsed
from stoker.storage.roots import BadPath, Folder, Prefix
from stoker.views.file_transform import FileTransform
from stoker.views.layout import leaves
from stoker.views.request import Request
from stoker.views.view import View


class MissingFile(FileNotFoundError, DataError):
    """A file that a row names is not there. That is the data's fault, so every rank finds the same."""


@dataclass(frozen=True)
class _Loading:
    """The arguments of `load`, checked."""

    column: str
    root: Folder | Prefix

    def __call__(self, names: Sequence[str], request: Request) -> list[bytes]:
        """Read each file once, though many rows may name it, as the segments of a recording do."""
        distinct = list(dict.fromkeys(names))
        try:
            with reading(stopped=request.context.stopped) if isinstance(self.root, Prefix) else nullcontext():
                contents = dict(zip(distinct, self.root.read(distinct, request.context.check), strict=True))
        except BadPath as bad:
            bad.place = names.index(distinct[bad.place])
            raise
        return [contents[name] for name in names]


def loaded(
    view: View, column: str, root: str | os.PathLike[str] | None, storage_options: Mapping[str, Any] | None = None
) -> View:
    """Without `storage_options`, a store that the dataset was opened from keeps the options that it had then."""
    if not isinstance(root, str | os.PathLike | None):
        raise TypeError(f"root must be the path of a folder or a URL, not {root!r:.200}")
    text = "." if root is None else os.fsdecode(root)
    if is_url(text):
        stores = [url.store for leaf in leaves(view) for url in leaf._stores]
        with reading(stores) if storage_options is None else opening(storage_options):
            return Loaded(view, _Loading(column, Prefix(parsed(text))))
    if storage_options is not None:
        raise ValueError("storage_options are for a root that is a URL; pass such a root, or leave them out")
    if not os.path.isdir(folder := os.path.abspath(os.path.expanduser(text))):
        problem = "root is no folder; check the path, and give a URL as a string"
        raise FileNotFoundError(errno.ENOENT, problem, folder)
    return Loaded(view, _Loading(column, Folder(folder, confined=root is not None)))


class Loaded(FileTransform):
    """Reads the files of a whole run at once."""

    fetched_row_bytes = 256 << 10

    def __init__(self, child: View, loading: _Loading) -> None:
        super().__init__(child, loading, random=False)
        self._loading = self.recipe = loading
        self.column, self.least_threads = loading.column, 8 if isinstance(loading.root, Prefix) else 1
        if child.schema is not None:
            require_columns([self.column], child.schema)
            self._check(child.schema[self.column])
            self.schema = child.schema | {self.column: OBJECTS}

    def __str__(self) -> str:
        return f"a file that load({self.column!r}) reads"

    def after(self, child: View) -> "Loaded":
        return Loaded(child, self._loading)

    def pruned(self, wanted: frozenset[str]) -> View:
        child = self.child.pruned(wanted)
        return self.after(child) if self.column in wanted else child

    def _check(self, field: Field) -> None:
        if field.shape or field.dtype.kind not in "OSUT":
            raise ValueError(f"column {self.column!r} is {field}, and load needs a path in each row; name their column")

    def _apply(self, given: Batch, request: Request) -> Batch:
        request.context.meter.enter("read", f"the files of {self.column!r}")
        require_columns([self.column], given)
        self._check(field_of(given[self.column]))
        values = list(given[self.column])
        # Hugging Face stores {"bytes", "path"}, and leaves out the bytes of a file that lies beside the table.
        contents = [value.get("bytes") if isinstance(value, Mapping) else None for value in values]
        places = [place for place, held in enumerate(contents) if held is None]
        try:
            read = self._loading([_path(at, values[place]) for at, place in enumerate(places)], request)
        except BadPath as bad:
            raise self._error(bad, self.describe(request, places[bad.place])) from None
        for place, data in zip(places, read, strict=True):
            contents[place] = data
        request.stacked.discard(self.column)
        return given | {self.column: contents}

    def _error(self, bad: BadPath, where: str) -> Exception:
        if bad.code is None:
            subject = f"names {bad.path!r:.300}, which " if bad.path else ""
            return DataError(f"column {self.column!r} of {where} {subject}{bad.problem}")
        kind = MissingFile if bad.code == errno.ENOENT else OSError
        return kind(bad.code, f"The file in column {self.column!r} of {where} {bad.problem}", bad.path)


def _path(place: int, value: Any) -> str:
    value = value.get("path", value) if isinstance(value, Mapping) else value
    if value is None or (isinstance(value, str | bytes) and not value):
        raise BadPath(place, "", "is null or empty; leave such rows out with where, or pass skip_errors to the Loader")
    if not isinstance(value, str | bytes | os.PathLike):
        raise BadPath(place, "", f"is a {type(value).__name__}, and load needs a path or a URL")
    if "\0" in (path := str(os.fsdecode(value))):
        raise BadPath(place, "", "holds bytes that are no path; if they are a file's already, leave out load")
    return path
