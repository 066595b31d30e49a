"""The view whose rows come from a user's reader."""

import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from enum import Enum
from itertools import pairwise
from typing import Any

import numpy as np

from stoker.columns.arrays import owner_of
from stoker.columns.nested import changed
from stoker.errors import DataError
from stoker.messages import listing, name_of
from stoker.order.blocks import Blocks
from stoker.storage.remote.reading import reading
from stoker.support.functions import Portable, outline
from stoker.support.lazy import cached_property
from stoker.views.leaf import Leaf
from stoker.views.plugins.classes import reads_many
from stoker.views.plugins.files import ReaderFiles
from stoker.views.plugins.managed import ManagedReader
from stoker.views.plugins.pool import ReaderPool
from stoker.views.plugins.reader import FormatReader, closer_of
from stoker.views.request import Context, Request
from stoker.views.user_code import UserObject
from stoker.views.view import View


class Plugin(UserObject):
    """Reads rows with the readers of a pool. Its one child stands for the files, and is never read."""

    form = "rows"

    def __init__(self, pool: ReaderPool, files: ReaderFiles) -> None:
        View.__init__(self, len(files), [Leaf(files)])
        self._pool, self._index, self._blocks = pool, files.index, files.blocks()
        self.thing = pool.factory.reader
        self.recipe = name_of(self.thing), _outlined(pool.factory.options)
        self._reads_many = reads_many(self.thing)
        self._remote = any(file.remote for file in files.files)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"thing": Portable(self.thing)}

    def locate(self, row: int) -> str:
        path, place = self._index[row]
        return f"sample {place} of {path}"

    @cached_property
    def blocks(self) -> Blocks:
        return self._blocks

    @cached_property
    def fingerprint(self) -> int:
        return self.children[0].fingerprint

    def read_rows(self, request: Request) -> list[Any]:
        """Read a file at a time, and each from its start to its end."""
        context, rows = request.context, list[Any]([None] * len(request.rows))
        if not rows:
            return rows
        order = request.rows.argsort(kind="stable")
        files, samples = self._index.find(request.rows[order])
        cuts = [0, *(np.flatnonzero(np.diff(files)) + 1).tolist(), len(rows)]
        places, indices = order.tolist(), samples.tolist()
        context.meter.enter("read", name_of(self.thing))
        # A store's error is then not taken for damage, and a request that nobody wants is given up.
        remote_reads = reading(stopped=context.stopped) if self._remote else nullcontext()
        with self._pool.borrow(context) as managed, remote_reads:
            for low, high in pairwise(cuts):
                read = self._from_file(managed, int(files[low]), indices[low:high], context)
                for place, row in zip(places[low:high], read, strict=True):
                    rows[place] = row
        return rows

    def _from_file(self, managed: ManagedReader, file: int, indices: list[int], context: Context) -> Sequence[Any]:
        path, (first, stop) = self._index.paths[file], self._index.edges[file : file + 2].tolist()
        reader, stopped, rows, method = managed.reader, context.stopped, list[Any](), "open"
        context.check()
        context.meter.subject = f"{name_of(reader)} on {path}"
        try:
            managed.open(path, stop - first)
            method = "get_samples" if self._reads_many else "get_sample"
            if self._reads_many:
                rows = reader.get_samples(path, indices.copy())  # type: ignore[assignment]
            else:
                for index in indices:
                    if stopped():
                        context.check()
                    reader.image_idx = first + index
                    rows.append(reader.get_sample(path, index))
        except Exception as error:
            failed = indices if self._reads_many else indices[len(rows) :][:1]
            error.add_note(f"in {name_of(reader)}.{method}, reading {_described(failed, path)}")
            raise
        if not isinstance(rows, Sequence | np.ndarray) or len(rows) != len(indices):
            given = f"{len(rows)} rows" if isinstance(rows, Sequence | np.ndarray) else f"a {type(rows).__name__}"
            raise DataError(
                f"{name_of(reader)}.get_samples gave {given} for {_described(indices, path)}; "
                "it must return a list with a row for each index"
            )
        if missing := [index for index, row in zip(indices, rows, strict=True) if row is None]:
            raise DataError(
                f"{name_of(reader)}.{method} gave None for {_described(missing[:1], path)}; "
                "what it returns is the row, so return the sample"
            )
        if type(reader).close is not FormatReader.close or closer_of(reader.open_file_map.get(path)):
            rows = [changed(row, _detached) for row in rows]
        managed.count_read(len(indices))
        return rows


def _detached(value: Any) -> Any:
    """Copy an array if it looks into memory that closing its file may take away."""
    borrows = isinstance(value, np.ndarray) and not isinstance(owner_of(value), bytes | bytearray | None)
    return value.copy() if borrows else value


def _outlined(option: Any) -> object:
    """Return the part of a reader's option that is the same in every run, which tells caches apart."""
    if isinstance(option, Mapping):
        return [(_outlined(name), _outlined(value)) for name, value in option.items()]
    if isinstance(option, set | frozenset):
        return sorted(ascii(_outlined(item)) for item in option)
    if isinstance(option, list | tuple):
        return list(map(_outlined, option))
    if isinstance(option, np.ndarray | np.generic):
        return _outlined(option.tolist())
    return str(option) if isinstance(option, os.PathLike | np.dtype | Enum) else outline(option)


def _described(indices: list[int], path: str) -> str:
    return f"sample{'s' * (len(indices) > 1)} {listing(indices)} of {path}"
