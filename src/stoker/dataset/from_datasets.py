"""Errors that lead from the names in Hugging Face's `datasets` to Stoker's. docs/from-datasets.md has the table."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# What to do instead, for each of its arguments and methods.
_INSTEAD = {
    name: advice
    for names, advice in {
        "function": "pass the function as the first argument",
        "batched": "map, filter and flat_map always get a batch, map_rows gets a row, and only flat_map adds rows",
        "batch_size writer_batch_size drop_last_batch": "a function gets the batches of the Loader, cache or scan",
        "num_proc": "pass workers=stoker.Processes(n) to the Loader, or to cache",
        "remove_columns": "a map's result replaces the batch, drop(names) removes columns, and select keeps some",
        "select_columns input_columns": "use select(names); a function then gets a dict of those columns",
        "with_indices": "call with_index() first, and read batch['index']",
        "fn_kwargs": "use functools.partial(fn, **arguments)",
        "save_to_disk load_from_cache_file cache_file_name keep_in_memory new_fingerprint desc": (
            "functions run as rows are read, and data.cache(folder, key='v1') keeps their results"
        ),
        "data_files data_dir": "pass the files as the path, as in stoker.open('train/*.jsonl')",
        "streaming to_iterable_dataset": "files are always read in place, and data.stream() packs and mixes on the fly",
        "features cast_column": "data.schema has the dtypes, and data.cast({name: dtype}) changes them",
        "probabilities": "pass weights, as in stoker.mix([a, b], [0.7, 0.3])",
        "stopping_strategy": "a part that runs out starts again, and length= sets the rows of an epoch",
        "shuffle seed": "the loader draws the order, as in Loader(data, 32, shuffle=True, seed=0)",
        "train_test_split": "use train, test = data.split([0.9, 0.1], seed=0)",
        "test_size train_size": "pass the sizes of all parts, as in data.split([0.9, 0.1])",
        "stratify_by_column": "pass stratify=column",
        "rename_column rename_columns": "use data.rename({old: new})",
        "add_column": "use stoker.zip(data, stoker.from_arrays({name: values}))",
        "with_format set_format": "pass output='torch', 'jax' or 'numpy' to the Loader",
        "with_transform set_transform": "use data.map(fn), which runs as rows are read",
        "shard": "a Loader gives each rank its share, and data.take(slice(index, None, count)) takes one yourself",
        "skip": "use data.take(slice(n, None))",
        "sort": "use data.take(order), or ByLength to batch rows of like length",
        "unique": "use data.distinct(column)",
        "class_encode_column": "use data.encode(column)",
        "iter batch": "use data.batches(size), or a Loader",
        "column_names num_columns": "use data.columns",
        "num_rows": "use len(data)",
    }.items()
    for name in names.split()
}


def explains_arguments(call: Callable[P, T]) -> Callable[P, T]:
    """Make a function say what to do instead, if it fails on arguments that `datasets` has.

    They are not refused beforehand, since a format of the user's own may have an option of the same name.
    """

    @wraps(call)
    def explaining(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return call(*args, **kwargs)
        except Exception as error:
            if not (names := [name for name in kwargs if name in _INSTEAD]):
                raise
            advice = "\n".join(f"For {name}= of Hugging Face's datasets: {_INSTEAD[name]}." for name in names)
            # With data_files, the path was the name of a builder, such as "json".
            if "data_files" in names or (isinstance(error, TypeError) and any(name in str(error) for name in names)):
                raise TypeError(f"{call.__name__} has other arguments in Stoker.\n{advice}") from error
            error.add_note(advice)
            raise

    return explaining


def missing_attribute(dataset: object, name: str) -> Any:
    """Serve as `Dataset.__getattr__`."""
    if name in _INSTEAD and not hasattr(type(dataset), name):
        raise AttributeError(f"Dataset has no {name}, as Hugging Face's datasets has; {_INSTEAD[name]}")
    # Python comes here too when a property raises AttributeError, and has dropped that error. This raises it again.
    return object.__getattribute__(dataset, name)
