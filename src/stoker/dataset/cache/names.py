"""Names that change whenever rows could: of a whole dataset, and of any few of its rows."""

from collections.abc import Iterable
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from stoker.columns.arrays import Indices, offsets_of
from stoker.columns.batch import contents
from stoker.columns.schema import Schema
from stoker.dataset.cache.inputs import Inputs, inputs_of
from stoker.order.keys import digest
from stoker.sources.cache.cells import VERSION
from stoker.sources.protocol import file_starts_of
from stoker.storage import files
from stoker.support.functions import outline
from stoker.support.lazy import cached_property
from stoker.views.columns import WithIndex
from stoker.views.combine import Concat, Zip
from stoker.views.flows import Flow
from stoker.views.leaf import Leaf
from stoker.views.load import Loaded
from stoker.views.request import Context, Request
from stoker.views.stream import Stream
from stoker.views.subsets import Take
from stoker.views.user_code import Transform, UserCode, UserObject
from stoker.views.view import View


def _hashed(texts: Iterable[object], size: int = 16) -> str:
    summary = blake2b(digest_size=size)
    for text in texts:
        summary.update(ascii(text).encode())
    return summary.hexdigest()


def _spelt_out(schema: Schema | None) -> object:
    return schema and [(name, field.dtype.descr, field.shape) for name, field in schema.items()]


def _rows_named(rows: Indices) -> object:
    is_run = rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all()
    return (int(rows[0]), len(rows)) if is_run else digest(rows)


class PartName(NamedTuple):
    key: str
    # The path and the version of the first file that it is made from, if its key follows single files.
    file: list[str] | None


class Names:
    """The names of a dataset as it is now. They have only the outline of the user's code; `inputs` has the rest."""

    def __init__(self, root: View, key: str | None) -> None:
        self._root, self._key = root, key
        self._versions = {view: _version(view, key) for view in root.walk()}
        # The views whose changes the names do not follow.
        self.unknown = [view for view, version in self._versions.items() if version is None]
        # The name of each whole subtree, each file's version, and where the parts of each concat start.
        self._named, self._files, self._starts = dict[View, str](), dict[str, str](), dict[View, Indices]()
        # What each view adds to the key of a part, beside its rows.
        self._steps: dict[View, str] = {}

    @property
    def of_version_1(self) -> str:
        return _hashed([(1, self._key), *self._described(self._root)])

    @cached_property
    def family(self) -> str:
        """The start of the names of all the datasets that may have parts in common with this one."""
        steps = {ascii((view.kind, view.recipe)) for view in self.unknown if isinstance(view, Transform)}
        return _hashed([(VERSION, self._key), *sorted(steps)], 4)

    @cached_property
    def entry(self) -> str:
        return self.family + _hashed([(VERSION, self._key), *self._described(self._root)], 12)

    def _described(self, top: View) -> Iterable[object]:
        for view in top.walk():
            recipe = outline(view.thing) if isinstance(view, Stream) else view.recipe
            yield view.kind, view.count, len(view.children), _spelt_out(view.schema), recipe, self._versions[view]

    @cached_property
    def _code(self) -> dict[int, object]:
        """The user's functions and objects, each once, by their ids."""
        return {id(code): code for code in map(_code_of, self.unknown) if code is not None}

    def inputs(self) -> Inputs:
        """Digest what the user's code reaches now. Objects and servers may have data that no digest covers."""
        found = inputs_of(self._code.values())
        is_data = (isinstance(view, UserObject | Stream | Loaded) or _is_server(view) for view in self.unknown)
        return Inputs(found.digests, found.opaque or any(is_data))

    def of_part(self, rows: Indices, batch_size: int) -> PartName:
        """Name what these rows become, in batches of this size, by all that it depends on and by little else."""
        used: list[str] = []
        key = _hashed([(VERSION, self._key, batch_size), self._of_rows(self._root, rows, used)])
        return PartName(key, [used[0], self._files[used[0]]] if used else None)

    def _of_rows(self, view: View, rows: Indices, used: list[str]) -> object:
        if isinstance(view, Take):
            return self._of_rows(view.child, view.source_rows(rows), used)
        if isinstance(view, Concat):
            return self._of_concat(view, rows, used)
        if isinstance(view, Leaf) and (found := self._of_leaf(view, rows, used)) is not None:
            return found
        if view.keeps_rows or isinstance(view, Flow | Zip):
            numbers = _rows_named(rows) if isinstance(view, WithIndex) else None
            return self._own(view), numbers, [self._of_rows(child, rows, used) for child in view.children]
        if view not in self._named:
            self._named[view] = _hashed([*self._described(view), *map(self._place_of_code, view.walk())])
        return self._named[view], _rows_named(rows)

    def _own(self, view: View) -> str:
        """Name one step, whatever its number of rows."""
        if view not in self._steps:
            self._steps[view] = _hashed([view.kind, _spelt_out(view.schema), view.recipe, self._place_of_code(view)])
        return self._steps[view]

    def _place_of_code(self, view: View) -> int | None:
        """Two closures may have one outline. The digests of their inputs are filed under this number."""
        return self._places.get(id(_code_of(view))) if self._versions[view] is None else None

    @cached_property
    def _places(self) -> dict[int, int]:
        return {code: place for place, code in enumerate(self._code)}

    def _of_concat(self, view: Concat, rows: Indices, used: list[str]) -> object:
        if (starts := self._starts.get(view)) is None:
            starts = self._starts[view] = offsets_of(np.array([child.count for child in view.children]))
        owners = starts.searchsorted(rows, "right") - 1
        order, found = np.argsort(owners, kind="stable"), []
        for places in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            child = view.children[owner := owners[places[0]]]
            inner = self._of_rows(child, rows[places] - starts[owner], used)
            if len(places) == len(rows) and (child.schema, child.form) == (view.schema, view.form):
                return inner
            found.append((_rows_named(places), inner))
        return _spelt_out(view.schema), view.form, found

    def _of_leaf(self, leaf: Leaf, rows: Indices, used: list[str]) -> object:
        """Name rows without the source's other files, or return None if they may depend on those."""
        format = getattr(leaf.source, "format", None) if leaf.is_trusted else None
        if format == "csv" and self.unknown:
            # How a cell is read is guessed from all the files, so only the values can tell.
            summary = blake2b(ascii(_spelt_out(leaf.schema)).encode(), digest_size=16)
            for column in leaf.read(Request.of(rows, Context())).values():
                for content in contents(column):
                    summary.update(content)
            return summary.hexdigest()
        if leaf.file_options is None:
            return None
        starts = file_starts_of(leaf.source)
        if leaf not in self._steps:
            self._steps[leaf] = _hashed([leaf.kind, format, _spelt_out(leaf.schema), leaf.file_options])
        low, high = starts.searchsorted([rows.min(), rows.max()], "right") - 1
        owners = np.array([low]) if low == high else starts.searchsorted(rows, "right") - 1
        numbers, places = np.unique(owners, return_inverse=True)
        paths = [leaf.files[number].path for number in numbers.tolist()]
        self._files |= {path: files.version([path]) for path in paths if path not in self._files}
        used += paths
        versions = [self._files[path] for path in paths]
        return self._steps[leaf], versions, len(paths) > 1 and digest(places), _rows_named(rows - starts[owners])


def _version(view: View, key: str | None) -> str | None:
    """Return what changes with a view's own data, or None if Stoker cannot tell."""
    if isinstance(view, Transform) and view.random:
        raise ValueError("a random map draws afresh in each epoch, so it cannot be cached; apply it after cache")
    is_users = isinstance(view, UserCode) and type(view) is not Flow
    version = view.version() if isinstance(view, Leaf) else None if is_users else ""
    if version is None and key is None:
        subject = "code" if isinstance(view, Transform) and not isinstance(view, Loaded) else "data"
        raise ValueError(
            f"Stoker cannot tell when {view} changes, so the cache could go stale; pass key=, such as "
            f'"v1", and change it whenever that {subject} does'
        )
    return version


def _is_server(view: View) -> bool:
    return _code_of(view) is None and not isinstance(view, Transform)


def _code_of(view: View) -> object:
    if isinstance(view, Transform):
        # One of Stoker's own steps has its arguments in the entry's name.
        return None if view.recipe is view.function else view.function
    if isinstance(view, Leaf):
        return None if view.is_trusted else view.source
    return view.thing if isinstance(view, UserObject | Stream) else None
