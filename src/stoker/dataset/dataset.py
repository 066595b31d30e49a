"""The public face of a tree of views."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker import arguments, messages
from stoker.columns.arrays import Array, Indices, as_row, as_rows, is_index
from stoker.columns.batch import for_users
from stoker.columns.casts import as_dtype
from stoker.columns.schema import Batch, Schema, schema_of
from stoker.dataset import scans
from stoker.dataset.from_datasets import explains_arguments, missing_attribute
from stoker.dataset.last_block import LastBlock
from stoker.dataset.objects import view_of_object
from stoker.engine.options import Workers, checked_workers
from stoker.engine.scan import row_batches, scan, user_batches
from stoker.support.lazy import cached_property
from stoker.views import columns as column_views
from stoker.views import encode, splitting, subsets
from stoker.views.draws import current_drawing
from stoker.views.drop import drop
from stoker.views.flow_mix import as_flow
from stoker.views.flows import Filter, FlatMap, Flow, flow_in
from stoker.views.layout import leaves
from stoker.views.limits import require_within_limits
from stoker.views.maps import Map, MapRows
from stoker.views.precision import as_given
from stoker.views.request import Context, Request, Turns
from stoker.views.resample import Resample, checked_weights
from stoker.views.stream import require_length
from stoker.views.undrawn import among_undrawn, undrawn
from stoker.views.user_code import Step, Transform
from stoker.views.view import View
from stoker.views.vocabularies import values_of, vocabularies

if TYPE_CHECKING:
    from stoker.dataset.tables.describe import Description
    from stoker.dataset.tables.head import Head

_PROBED_ROWS = 8


class Dataset:
    """Named columns of rows. Immutable, lazy and picklable.

        data = stoker.from_arrays({"x": np.linspace(0, 1, 600), "y": np.arange(600) % 3})
        train, test = data.split([0.8, 0.2], stratify="y")
        loader = stoker.Loader(train, 32, shuffle=True)

    `obj` is a `Source`, any object with `__len__` and `__getitem__`, or a PyTorch `IterableDataset`. With
    `batched=True`, `obj[rows]` is called once a batch, with an int64 array.
    """

    def __init__(self, obj: Any, *, batched: bool = False) -> None:
        self._view: View = _view_for(obj, batched)
        require_within_limits(self._view)
        self._probed: Schema | None = None
        self._latest = self._view  # as it is in the epoch that was last indexed

    def __len__(self) -> int:
        require_length(self._view, "this")
        return self._view.count

    @property
    def schema(self) -> Schema:
        """The dtype and shape of each column. If the user's code makes them, it is run on the first rows."""
        if self._view.schema is None and self._probed is None:
            self._probed = schema_of(self._first_rows())
        return dict(self._view.schema or self._probed or {})

    def _first_rows(self) -> Batch:
        if not self._view.numbering.has_length:
            return next(scan(self._view, lambda view, request, bounds: view.batches(request, bounds), _PROBED_ROWS), {})
        request = _request(np.arange(min(len(self), _PROBED_ROWS)))
        return self._view.with_usual_kinds(self._view.read(request), request)

    @property
    def columns(self) -> list[str]:
        return list(self.schema)

    def __repr__(self) -> str:
        schema = self._view.schema or self._probed
        columns = messages.listing((f"{name}: {field}" for name, field in (schema or {}).items()), 20)
        rows = messages.counted(len(self), "row") if self._view.numbering.has_length else "a stream"
        return f"Dataset({rows}; {columns or 'columns known once it is read'})"

    def __getitem__(self, key: Any) -> Any:
        """Return one row for an integer. A slice, a mask or indices give a dict of columns in the order asked."""
        if isinstance(key, str):
            raise TypeError(f"a dataset is indexed by row; for a column use select({key!r})[:][{key!r}]")
        if self._view.varies and (drawn_from := among_undrawn(key)) is not None:
            return Dataset(undrawn(self._view))[drawn_from]
        if is_index(key):
            view, request = self._indexed(np.array([as_row(int(key), len(self))], np.int64))
            request.context.windows = self._last_block.windows_for(int(request.rows[0]))
            return view.read_rows(request)[0]
        view, request = self._indexed(as_rows(key, len(self)))
        return for_users(view.read_whole(request))

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        """Let PyTorch's DataLoader fetch a batch of rows in one read."""
        view, request = self._indexed(as_rows(rows, len(self)))
        return list(view.read_rows(request))

    def _indexed(self, rows: Indices) -> tuple[View, Request]:
        """Return the tree and the request for some rows, in the epoch of whatever loader is asking."""
        if not self._draws:
            return self._view, _request(rows)
        drawing, latest = current_drawing(self._view.varies), self._latest
        if latest.drawing != drawing:
            latest = self._latest = self._view.in_epoch(drawing)
        return latest, Request.of(rows, Context(drawing.seed, drawing.epoch, turns=Turns()))

    @cached_property
    def _last_block(self) -> LastBlock:
        return LastBlock(self._view)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).copy().items() if name != "_last_block"}

    @cached_property
    def _draws(self) -> bool:
        return self._view.varies or any(isinstance(view, Transform) and view.random for view in self._view.walk())

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(scan(self._view, row_batches))

    def batches(self, size: int | None = None) -> Iterator[Batch]:
        """Yield every row in order, in unpadded batches, whatever the rank."""
        return scan(self._view, user_batches, None if size is None else arguments.integer("size", size, 1))

    def head(self, rows: int = 5) -> "Head":
        """Return the first rows, as a dict of lists that prints as a table. A null is None.

            print(data.head())

        Unlike indexing, it shows a null in any column.
        """
        from stoker.dataset.tables.head import head

        return head(self._view, arguments.integer("rows", rows, 0))

    def describe(
        self,
        columns: str | Iterable[str] | None = None,
        *,
        axis: int | Sequence[int] | None = 0,
        workers: Workers = None,
    ) -> "Description":
        """Scan the rows now for each column's `count`, `nulls`, `mean`, `std`, `min` and `max`.

            stats = data.describe(["x", "y"])
            print(stats["x"]["mean"])

        The result is a dict of plain values, which prints as a table. `axis` is as in NumPy, on a batch: by default
        each feature of an array column has its own figures, and None pools them. `workers` is as in `where`.
        """
        from stoker.dataset.tables.describe import describe

        return describe(self._view, columns, axis, checked_workers(workers))

    def select(self, *names: str | Iterable[str]) -> "Dataset":
        """Return these columns, in this order. The others are never read."""
        chosen = arguments.column_names("select", names[0] if len(names) == 1 else names)
        if not chosen:
            raise ValueError("select needs at least one column name")
        return Dataset(column_views.select(self._view, chosen))

    def drop(self, *names: str | Iterable[str]) -> "Dataset":
        """Return all columns but these, which are never read."""
        return Dataset(drop(self._view, arguments.column_names("drop", names[0] if len(names) == 1 else names)))

    def rename(self, mapping: Mapping[str, str]) -> "Dataset":
        """Give columns new names, as `rename({"old": "new"})` does."""
        _check_by_column("rename", mapping)
        arguments.column_names("rename", list(mapping.values()))
        return Dataset(column_views.Rename(self._view, mapping))

    def cast(self, mapping: Mapping[str, Any]) -> "Dataset":
        """Change dtypes. A value that is out of the new one's range is a `DataError`."""
        _check_by_column("cast", mapping)
        view, dtypes = self._view, {name: as_dtype(dtype) for name, dtype in mapping.items()}
        for dtype in set(dtypes.values()):
            view = as_given(view, [name for name in dtypes if dtypes[name] == dtype], dtype)
        return Dataset(column_views.Cast(view, dtypes))

    def fill_null(self, value: Any) -> "Dataset":
        """Replace nulls and NaN: by column if given a mapping, and else in each column that `value` suits.

            filled = data.fill_null({"x": 0.0, "text": "unknown"})

        A null in an integer or boolean column is an error in a loader, unless it is filled.
        """
        if value is None:
            raise ValueError("fill_null needs a value other than None, or a mapping from columns to values")
        return Dataset(column_views.FillNull(self._view, value))

    def with_index(self, name: str = "index") -> "Dataset":
        """Add each row's number in this dataset."""
        if flow_in(self._view) is not None:
            require_length(self._view, "with_index")
        return Dataset(column_views.WithIndex(self._view, arguments.column_names("name", [name])[0]))

    def distinct(self, column: str, *, workers: Workers = None) -> list[Any]:
        """Return the different values of a column, sorted, without nulls. It scans the column now, as `where` does."""
        arguments.column_names("column", [column])
        return scans.distinct(self._fixed("distinct"), column, checked_workers(workers))

    def encode(
        self, column: str, values: Iterable[Any] | None = None, *, unknown: int | str | None = None
    ) -> "Dataset":
        """Turn categories into int64 codes: their positions in `values`, which are by default `distinct(column)`.

            coded = data.encode("text")
            print(coded.vocabulary("text"))

        A part from `split` takes the values of the dataset that was split, so that all parts share their codes. A value
        that is not among them is a `DataError`, and a null stays null, unless `unknown` is a code for both.
        """
        arguments.column_names("column", [column])
        if values is None:
            values = scans.distinct(splitting.before_split(self._fixed("encode without values")), column, None)
        return Dataset(encode.Encode(self._view, column, *encode.checked_values(values, unknown)))

    def vocabulary(self, column: str) -> list[Any] | dict[Any, int]:
        """Return the values that an encoded column's codes stand for, in the form that `encode` takes them."""
        found = vocabularies(self._view)
        if column not in found:
            others = f"those that have are {messages.listing(map(repr, found))}" if found else "call encode on it first"
            raise ValueError(f"column {column!r} has no vocabulary; {others}")
        return values_of(found[column])

    def stack(self, name: str, columns: Iterable[str], dtype: Any = None) -> "Dataset":
        """Replace scalar columns by one matrix, with a feature for each in the order given.

            rows = data.stack("features", ["x", "y"])

        Without `dtype` it is float32, and a value that would be lost in that, such as a Unix time, is a `DataError`.
        """
        arguments.column_names("name", [name])
        if not (parts := arguments.column_names("columns", columns)):
            raise ValueError("stack needs at least one column")
        wanted = as_dtype("float32" if dtype is None else dtype)
        return Dataset(column_views.Stack(as_given(self._view, parts, wanted), name, parts, wanted, dtype is not None))

    def normalize(
        self, columns: str | Iterable[str], stats: Mapping[str, Mapping[str, Any]], *, dtype: Any = "float32"
    ) -> "Dataset":
        """Replace each value by `(value - mean) / std`, with the figures that the training set's `describe` gave.

            train, test = data.split([0.8, 0.2])
            stats = train.describe("x")
            train, test = train.normalize("x", stats), test.normalize("x", stats)

        A constant column gives 0. A null gives NaN, which `fill_null(0)` then turns into the mean.
        """
        from stoker.views.normalize import Normalize, scalings

        names, wanted = arguments.column_names("columns", columns), as_dtype(dtype)
        return Dataset(Normalize(self._view, scalings(names, stats, wanted), wanted))

    def take(self, rows: slice | Sequence[int] | Array) -> "Dataset":
        """Return these rows, in this order."""
        if is_index(rows):
            raise TypeError(f"take needs rows or a slice; for the first {rows} use take(slice({rows}))")
        if isinstance(rows, range) and (not rows or 0 <= min(rows[0], rows[-1]) <= max(rows[0], rows[-1]) < len(self)):
            return Dataset(subsets.take(self._view, rows))
        index = range(len(self))[rows] if isinstance(rows, slice) else as_rows(rows, len(self))
        return Dataset(subsets.take(self._view, index))

    @explains_arguments
    def split(
        self,
        sizes: Sequence[float],
        *,
        seed: int = 0,
        shuffle: bool = True,
        stratify: str | Sequence[str] | None = None,
        groups: str | None = None,
    ) -> list["Dataset"]:
        """Return disjoint parts, given as fractions or as counts. Each keeps its rows in their stored order.

            train, validation, test = data.split([0.8, 0.1, 0.1], stratify="y")

        With `stratify`, each part has its share of every value of that column. With `groups`, the rows that have one
        value of that column stay in one part, and the sizes are as near as whole groups allow. Both scan it now.
        """
        from stoker.dataset.tables.split import split_by

        view = self._fixed("split")
        counts, seed = subsets.split_counts(sizes, len(self)), arguments.integer("seed", seed)
        return list(map(Dataset, split_by(view, counts, seed if shuffle else None, stratify, groups)))

    def where(
        self, predicate: Callable[[Batch], Any], columns: str | Iterable[str], *, workers: Workers = None
    ) -> "Dataset":
        """Return the rows for which `predicate`, given a batch of just `columns`, is true. It scans them now, once.

            positives = data.where(lambda batch: batch["y"] > 0, "y")

        `workers` is as in a `Loader`. By default threads read, and the caller's thread calls the predicate in order.
        """
        arguments.function("predicate", predicate)
        view = self._fixed("where")
        rows = scans.rows_where(self.select(columns)._view, predicate, checked_workers(workers))
        return Dataset(subsets.take(view, rows))

    def sliding(
        self,
        size: int | None = None,
        *,
        stride: int = 1,
        by: str | None = None,
        offsets: Mapping[str, int | Sequence[int]] | None = None,
        across_files: bool | None = None,
    ) -> "Dataset":
        """Return sliding windows over a series: `size` consecutive rows, or each column at its own `offsets`.

            frames = data.sliding(16, by="episode")
            pairs = data.sliding(offsets={"x": [-2, -1, 0], "y": [6]})

        No window crosses a change in the column `by`, or a gap in a subset. Over several files, or the parts of a
        `concat`, `across_files` must say whether they are one series.
        """
        from stoker.dataset.windows import sliding

        return Dataset(sliding(self._fixed("sliding"), size, stride, by, offsets, across_files))

    def patches(
        self,
        shape: Sequence[int],
        *,
        stride: int | Sequence[int] | None = None,
        count: int | None = None,
        across_files: bool = False,
    ) -> "Dataset":
        """Cut every column alike along its leading axes, of which the first is that of the rows.

            crops = stoker.open("scan.zarr", columns=["image", "label"]).patches((64, 64, 64), count=10_000)

        They lie on a grid, `stride` apart or else side by side. With `count`, each epoch has so many random ones.
        The column `corner` holds each one's origin.
        """
        from stoker.dataset.windows import patches

        return Dataset(patches(self._fixed("patches"), shape, stride, count, across_files))

    def dense(self, *columns: str) -> "Dataset":
        """Turn sparse columns into plain arrays. Only the batch is ever dense."""
        from stoker.views.dense import Dense

        return Dataset(Dense(self._view, arguments.column_names("dense", columns)))

    def load(
        self,
        column: str,
        *,
        root: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """Replace a column of paths or URLs by the files' bytes, with many reads in flight.

            photos = stoker.open("labels.csv").load("name", root="photos")

        With `root`, paths are taken from there and may not lead outside it. A URL is fetched only under a `root`
        in its store, for which `storage_options` are as in `open`.
        """
        from stoker.views.load import loaded

        return Dataset(loaded(self._view, arguments.column_names("column", [column])[0], root, storage_options))

    def resample(self, weights: Sequence[float] | Array, *, length: int | None = None) -> "Dataset":
        """Draw rows by their weights.

        Each epoch draws `length` rows, by default as many as there are, in proportion to their weights.
        """
        checked = checked_weights(weights, len(self), "row")
        length = len(self) if length is None else arguments.integer("length", length, 1)
        return Dataset(Resample(self._fixed("resample"), checked, length))

    @explains_arguments
    def map(self, fn: Callable[..., Mapping[str, Any]] | Step, *, random: bool = False) -> "Dataset":
        """Call `fn` on each batch, which is a dict of columns, for the new one. It runs as rows are read.

            doubled = data.map(lambda batch: batch | {"x": 2 * batch["x"]})

        With `random=True` it also gets a `numpy.random.Generator`.
        """
        if isinstance(fn, Step):
            return Dataset(fn.after(self._view))
        arguments.function("fn", fn)
        return Dataset(Map(self._view, fn, random))

    @explains_arguments
    def map_rows(self, fn: Callable[..., Any], *, random: bool = False) -> "Dataset":
        """Call `fn` on each row for the new one. With `random=True` it also gets a `numpy.random.Generator`."""
        arguments.function("fn", fn)
        return Dataset(MapRows(self._view, fn, random))

    @explains_arguments
    def filter(self, fn: Callable[[Batch], Any]) -> "Dataset":
        """Keep the rows for which `fn`, given a batch, returns true. It runs as rows are read, so the length is lost.

            positives = data.filter(lambda batch: batch["y"] > 0)

        `where` keeps the length, by scanning now, and `cache` gives it back.
        """
        arguments.function("fn", fn)
        return Dataset(Filter(as_flow(self._view), fn))

    @explains_arguments
    def flat_map(self, fn: Callable[[Batch], Mapping[str, Any]]) -> "Dataset":
        """Call `fn` on each batch for a new one, with any number of rows. The length is lost until `cache`."""
        arguments.function("fn", fn)
        return Dataset(FlatMap(as_flow(self._view), fn))

    def stream(self) -> "Dataset":
        """Return the same rows without their length, so that a loader packs and mixes them on the fly."""
        view = as_flow(self._view)
        return Dataset(view if flow_in(view) else Flow(view))

    def locate(self, row: int) -> str:
        """Say which file a row comes from, and which of its rows that is."""
        if self._view.varies and (drawn_from := among_undrawn(row)) is not None:
            return Dataset(undrawn(self._view)).locate(drawn_from)
        return self._view.locate(as_row(arguments.integer("row", row), len(self)))

    def cache(self, folder: str | os.PathLike[str], *, key: str | None = None, workers: Workers = None) -> "Dataset":
        """Decode every row into `folder` now, unless that has been done, and then serve them from there.

            squares = data.map(lambda batch: {"x": batch["x"] ** 2}).cache("cache", key="v1")

        The result has a length, even after `filter` or `flat_map`. Work that a killed run, another rank or an entry of
        other shards has done is not done again. `key` names the version of whatever Stoker cannot see change: a map's
        code, an object, a database server. `workers` is as in `where`.
        """
        from stoker.dataset.cache import cached

        if not isinstance(key, str | int | None):
            raise TypeError(f'key must be a string such as "v1", not {key!r:.80}')
        return Dataset(cached(self._view, folder, key, checked_workers(workers)))

    def close(self) -> None:
        """Close the sources, which every view of them shares. Repeatable."""
        vars(self).pop("_last_block", None)
        for source in {id(leaf.source): leaf.source for leaf in leaves(self._view)}.values():
            if hasattr(source, "close"):
                source.close()

    def _fixed(self, method: str) -> View:
        """Return the view, for a use that needs each row to be the same in every epoch."""
        require_length(self._view, method)
        if self._view.varies:
            raise ValueError(
                f"mix, resample and random patches draw other rows in each epoch, so {method} must come before them"
            )
        return self._view

    # A type checker that saw this would accept any attribute.
    if not TYPE_CHECKING:
        __getattr__ = missing_attribute

    def __enter__(self) -> "Dataset":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def view_of(dataset: Any) -> View:
    return _view_for(dataset, False)


def _view_for(obj: Any, batched: bool) -> View:
    if isinstance(obj, View):
        return obj
    if isinstance(obj, Dataset):
        return obj._view
    return view_of_object(obj, batched)


def _request(rows: Indices) -> Request:
    return Request.of(rows, Context(turns=Turns()))


def _check_by_column(method: str, mapping: Any) -> None:
    if not isinstance(mapping, Mapping):
        raise TypeError(f"{method} needs a dict with a key for each column to change, not {mapping!r}")
    arguments.column_names(method, list(mapping))
