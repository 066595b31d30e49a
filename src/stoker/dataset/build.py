"""The functions that make datasets. Two of them hide the built-ins `open` and `zip`."""

import builtins
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any

from stoker import arguments
from stoker.dataset.dataset import Dataset, view_of
from stoker.dataset.from_datasets import explains_arguments
from stoker.sources import adapters
from stoker.sources.dimensions import require_name
from stoker.sources.opened import Opened
from stoker.storage.paths import Paths
from stoker.storage.remote.urls import Url, opening, shown
from stoker.views.axes import require_joinable_axes
from stoker.views.columns import select
from stoker.views.combine import Concat, Zip
from stoker.views.opened import view_from
from stoker.views.splitting import require_same_split
from stoker.views.stream import BUFFER_ROWS, Stream
from stoker.views.view import View
from stoker.views.vocabularies import require_same_vocabularies

if TYPE_CHECKING:
    from stoker.sources.finding.selection import Selection
    from stoker.views.file_order import OpenedFiles
    from stoker.views.plugins.reader import FormatReader


@explains_arguments
def open(
    path: Paths | Mapping[str, Paths],
    *,
    format: str | None = None,
    columns: str | Iterable[str] | None = None,
    split: str | None = None,
    reader: "type[FormatReader] | str | None" = None,
    samples_per_file: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Dataset:
    """Open a file, folder, pattern, URL or list of them as one dataset.

        table = stoker.open("train/*.parquet", columns=["x", "y"])
        arrays = stoker.open({"x": "x.npy", "y": "y.npy"})

    A list keeps its order, and what a folder or a pattern finds is in natural sort order. If that is several splits,
    `split` must name one, or be "all". A dict puts files side by side, under its keys. Content decides the format, then
    the extension.
    `storage_options` are for URLs, and `options` are the format's own. With `reader`, a `FormatReader` class or its
    dotted name, they are the reader's, and `samples_per_file` takes the place of its `count`.
    """
    names = None if columns is None else arguments.column_names("columns", columns)
    if names == ():
        raise ValueError("columns is empty; name at least one, or leave it out to read all")
    if reader is not None and format is not None:
        raise ValueError("a reader takes the place of a format; pass format= or reader=, not both")
    if reader is None and samples_per_file is not None:
        raise ValueError("samples_per_file is for a reader=, as the built-in formats count their rows; leave it out")

    def open_side(paths: Paths, names: tuple[str, ...] | None) -> "OpenedFiles":
        if reader is None:
            from stoker.sources.formats import open_files

            return _opened(partial(open_files, paths, format, names, split, options), names, storage_options)
        from stoker.views.plugins.opening import open_with

        with opening(storage_options):
            files = open_with(reader, paths, samples_per_file, split, options)
        return files if names is None else files._replace(view=select(files.view, names))

    if not isinstance(path, Mapping):
        files = open_side(path, names)
        return Dataset(files.in_order(files.selection.listed))
    if not path:
        raise ValueError('the dict of paths is empty; give one such as {"x": "x.npy", "y": "y.npy"}')
    sides = {name: open_side(path[name], None) for name in arguments.column_names("the dict of paths", list(path))}
    from stoker.views.file_order import side_by_side

    parts = [_named(Dataset(view), name) for name, view in builtins.zip(sides, side_by_side(sides), strict=True)]
    labels = [f"{name} ({shown(files)})" if isinstance(files, str | PathLike) else name for name, files in path.items()]
    both = Zip(parts, labels, "files side by side must have the same rows")
    return Dataset(both if names is None else select(both, names))


def _named(side: Dataset, name: str) -> View:
    columns = side.columns
    return view_of(side.rename({old: name if len(columns) == 1 else f"{name}.{old}" for old in columns}))


def _opened(
    opener: Callable[[], tuple[Opened, "Selection"]],
    names: tuple[str, ...] | None,
    storage_options: Mapping[str, Any] | None,
) -> "OpenedFiles":
    with opening(storage_options) as stores:
        opened, selection = opener()
    from stoker.views.file_order import OpenedFiles

    addresses = tuple(Url(store, "") for store in dict.fromkeys(stores.values()))
    return OpenedFiles(view_from(opened, names, addresses), opened, selection)


def from_arrays(data: Any, column_names: str | Sequence[str] | None = None, *, dim: str | None = None) -> Dataset:
    """Return a dict or a tuple of columns, one array, a list of rows, or a table. Nothing is copied that need not be.

        data = stoker.from_arrays({"x": np.zeros((3, 8), "float32"), "ids": [[1, 2], [3], [4, 5, 6]]})

    `column_names` names the columns, or chooses among those that have names. An xarray object is not loaded, and
    `dim` names the dimension of it that is the rows.
    """
    names = None if column_names is None else arguments.column_names("column_names", column_names)
    require_name(dim)
    if not adapters.is_table(data):
        return Dataset(view_from(adapters.adapt_columns(data, names, dim)))
    table = Dataset(view_from(adapters.adapt_table(data, names, dim)))
    if names is None:
        return table
    if len(names) == len(table.columns) and not set(names) <= set(table.columns):
        return table.rename({old: names[number] for number, old in enumerate(table.columns)})
    return table.select(names)


def sql(
    url: str,
    table: str | None = None,
    *,
    query: str | None = None,
    key: str | Sequence[str] | None = None,
    columns: str | Iterable[str] | None = None,
) -> Dataset:
    """Return a table, a view or a query in `sqlite:///file`, `duckdb:///file` or `postgresql://...`, read-only.

        orders = stoker.sql("sqlite:///shop.db", "orders", columns=["price"])
        large = stoker.sql("sqlite:///shop.db", query="SELECT id, price FROM orders WHERE price > 100", key="id")

    Rows are in the order of `key`: a column, or several, that is unique and never null. A table has its own.
    """
    from stoker.sources.sql import open_sql

    names = None if columns is None else arguments.column_names("columns", columns)
    return Dataset(view_from(open_sql(url, table, query, key, names), names))


def tokens(
    path: Paths,
    seq_len: int,
    *,
    dtype: Any = None,
    stride: int | None = None,
    vocab_size: int | None = None,
    check_width: bool = True,
    split: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Return token files as the int64 columns `inputs` and `targets`, the second shifted by one.

        data = stoker.tokens("tokens/*.bin", seq_len=128, dtype="uint16")
        for batch in stoker.Loader(data, 8, shuffle=True):
            inputs, targets = batch["inputs"], batch["targets"]

    Row i starts at token `i * stride` of its file. A file with no header needs `dtype`, and is refused if its
    first tokens look to be of another width, unless `check_width` is false. `split` is as in `open`.
    """
    from stoker.sources.tokens import open_tokens

    opener = partial(open_tokens, path, seq_len, dtype, stride, vocab_size, check_width, split)
    files = _opened(opener, None, storage_options)
    return Dataset(files.in_order(files.selection.listed))


def concat(datasets: Iterable[Any]) -> Dataset:
    """Return the rows of each dataset in turn.

        data = stoker.concat([stoker.open("web/*.parquet"), stoker.open("code/*.parquet")])

    They must have the same columns.
    """
    views, labels = labelled_views("concat", datasets)
    require_same_vocabularies(views, labels)
    require_joinable_axes(views, labels)
    return Dataset(Concat(views, labels, "make them agree with select, rename or cast"))


def zip(datasets: Iterable[Any]) -> Dataset:
    """Return the columns of every dataset, side by side.

        table = stoker.open("train/*.parquet")
        data = stoker.zip([table, stoker.from_arrays({"weight": np.ones(len(table))})])

    They must have the same number of rows.
    """
    views, labels = labelled_views("zip", datasets)
    require_same_split(views)
    return Dataset(Zip(views, labels, "cut them to one length with take"))


def from_iterable(factory: Any, *, buffer: int = BUFFER_ROWS, sharded: bool | None = None) -> Dataset:
    """Return a stream of rows. `factory()` gives them afresh for each epoch.

        data = stoker.from_iterable(lambda: ({"x": number} for number in range(1000)))
        loader = stoker.Loader(data, 32, shuffle=True)

    On several ranks `sharded` must be given. False says that every rank gets the same rows. With True,
    `factory(index, count)` gives one share of them, for one rank or one of its processes. A loader that shuffles does
    so `buffer` rows at a time.
    """
    return Dataset(Stream(factory, arguments.integer("buffer", buffer, 1), sharded))


def labelled_views(function: str, datasets: Iterable[Any]) -> tuple[list[View], list[str]]:
    """Return the views of a list of datasets, and what errors call them."""
    if isinstance(datasets, Dataset | Mapping) or not isinstance(datasets, Iterable):
        raise TypeError(f"{function} takes a list of datasets, as in {function}([first, second])")
    if not (views := [view_of(dataset) for dataset in datasets]):
        raise ValueError(f"{function} needs at least one dataset")
    return views, [f"dataset {number}" for number in range(len(views))]
