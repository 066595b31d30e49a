"""A pipeline, and the operations that make a new one from it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import accumulate, pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np

from stoker import arguments, messages
from stoker.compat.mindspore import config
from stoker.compat.mindspore._batching import Batch, BatchInfo, Buckets
from stoker.compat.mindspore._functions import Filter, Map, Replacement
from stoker.compat.mindspore._iterators import DictIterator, TupleIterator
from stoker.compat.mindspore._ordering import Concat, Part, Project, Rename, Repeat, Shuffle, Slice, Zip
from stoker.compat.mindspore._plan import Op
from stoker.compat.mindspore._reading import RowReader, reader_for
from stoker.compat.mindspore._values import Row, pad_rules
from stoker.support.lazy import cached_property

Names = str | Sequence[str]


def some_names(argument: str, value: Any) -> tuple[str, ...]:
    if not (names := arguments.column_names(argument, value)):
        raise ValueError(f"{argument} is empty; name at least one column")
    return names


class Dataset:
    """A pipeline, which is lazy and immutable. After `batch`, a row is a batch.

    `num_parallel_workers`, `python_multiprocessing` and `max_rowsize` are accepted, and change nothing here.
    """

    def __init__(self, op: Op) -> None:
        self._op = op

    def create_tuple_iterator(
        self, columns: Names | None = None, num_epochs: int = -1, output_numpy: bool = False, do_copy: bool = False
    ) -> TupleIterator:
        """Each row is a list, and each `for` is one epoch. -1 allows any number of them."""
        op = self._op if columns is None else Project(self._op, some_names("columns", columns), "columns")
        return TupleIterator(op, num_epochs, output_numpy, do_copy)

    def create_dict_iterator(
        self, num_epochs: int = -1, output_numpy: bool = False, do_copy: bool = False
    ) -> DictIterator:
        return DictIterator(self._op, num_epochs, output_numpy, do_copy)

    def __iter__(self) -> Iterator[Any]:
        return self.create_tuple_iterator(num_epochs=1)

    def batch(
        self,
        batch_size: int | Callable[[BatchInfo], int],
        drop_remainder: bool = False,
        num_parallel_workers: int | None = None,
        *,
        per_batch_map: Callable[..., Any] | None = None,
        input_columns: Names | None = None,
        output_columns: Names | None = None,
        python_multiprocessing: bool = False,
        max_rowsize: Any = None,
    ) -> "Dataset":
        """`per_batch_map` gets a list of arrays for each input column and a `BatchInfo`, and returns such lists."""
        mapper = None
        if per_batch_map is not None:
            arguments.function("per_batch_map", per_batch_map)
            mapper = per_batch_map, self._replacement("batch", input_columns or self._op.names, output_columns)
        elif input_columns is not None or output_columns is not None:
            raise ValueError("input_columns and output_columns are those of per_batch_map; give it, or use project")
        return Dataset(Batch(self._op, batch_size, drop_remainder, {}, mapper))

    def padded_batch(
        self,
        batch_size: int | Callable[[BatchInfo], int],
        drop_remainder: bool = False,
        num_parallel_workers: int | None = None,
        pad_info: dict[str, Any] | None = None,
    ) -> "Dataset":
        """`pad_info` maps columns to (shape, value). `{}` pads every column with 0, and None pads nothing."""
        return Dataset(Batch(self._op, batch_size, drop_remainder, pad_rules(pad_info, self._op.names)))

    def bucket_batch_by_length(
        self,
        column_names: Names,
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        element_length_function: Callable[..., Any] | None = None,
        pad_info: dict[str, Any] | None = None,
        pad_to_bucket_boundary: bool = False,
        drop_remainder: bool = False,
    ) -> "Dataset":
        """A bucket becomes a batch when it is full. Without `pad_info`, every column is padded with 0."""
        names, rules = some_names("column_names", column_names), pad_rules(pad_info or {}, self._op.names)
        buckets = bucket_boundaries, bucket_batch_sizes, element_length_function
        return Dataset(Buckets(self._op, names, *buckets, rules, pad_to_bucket_boundary, drop_remainder))

    def map(
        self,
        operations: Callable[..., Any] | Sequence[Callable[..., Any]],
        input_columns: Names | None = None,
        output_columns: Names | None = None,
        num_parallel_workers: int | None = None,
        *,
        python_multiprocessing: bool = False,
        max_rowsize: Any = None,
        cache: Any = None,
        callbacks: Any = None,
        offload: Any = None,
    ) -> "Dataset":
        """Each function gets what the one before returned. The first gets `input_columns`, or the first column."""
        functions = list(operations) if isinstance(operations, list | tuple) and operations else [operations]
        for function in functions:
            arguments.function("each of operations", function)
        if callbacks:
            raise ValueError("map has no callbacks here; give a Callback to Model.train")
        columns = self._replacement("map", input_columns or self._op.names[:1], output_columns)
        return Dataset(Map(self._op, functions, columns))  # type: ignore[arg-type]

    def filter(
        self, predicate: Callable[..., Any], input_columns: Names | None = None, num_parallel_workers: int | None = None
    ) -> "Dataset":
        arguments.function("predicate", predicate)
        return Dataset(Filter(self._op, predicate, some_names("input_columns", input_columns or self._op.names)))

    def shuffle(self, buffer_size: int) -> "Dataset":
        return self._reordered(Shuffle, arguments.integer("buffer_size", buffer_size, 2))

    def repeat(self, count: int | None = None) -> "Dataset":
        """All the passes are one epoch. None or -1 is endless."""
        return self._reordered(Repeat, _count_or_all("repeat", -1 if count is None else count))

    def take(self, count: int = -1) -> "Dataset":
        return self._reordered(Slice, 0, _count_or_all("take", count))

    def skip(self, count: int) -> "Dataset":
        return self._reordered(Slice, arguments.integer("count", count, 0), None)

    def split(self, sizes: Sequence[float], randomize: bool = True) -> tuple["Dataset", ...]:
        """Return parts that never overlap, from counts or fractions. Each has the same rows in every epoch."""
        if self._op.sharded or self._op.endless:
            raise RuntimeError("a dataset that is sharded or endless cannot be split; split it first")
        spans = pairwise(accumulate(_split_counts(sizes, len(self)), initial=0))
        seed = config.get_seed()
        return tuple(self._reordered(Part, range(*span), len(self), seed, randomize) for span in spans)

    def zip(self, datasets: "Dataset | Sequence[Dataset]") -> "Dataset":
        """Put the columns side by side, to the end of the shortest."""
        return Dataset(Zip([self._op, *_ops("zip", datasets)]))

    def concat(self, datasets: "Dataset | Sequence[Dataset]") -> "Dataset":
        return Dataset(Concat([self._op, *_ops("concat", datasets)]))

    def __add__(self, datasets: "Dataset | Sequence[Dataset]") -> "Dataset":
        return self.concat(datasets)

    def project(self, columns: Names) -> "Dataset":
        return Dataset(Project(self._op, some_names("columns", columns)))

    def rename(self, input_columns: Names, output_columns: Names) -> "Dataset":
        old, new = some_names("input_columns", input_columns), some_names("output_columns", output_columns)
        if len(old) != len(new):
            raise ValueError(f"there are {len(old)} input_columns and {len(new)} output_columns; give one for each")
        return Dataset(Rename(self._op, dict(zip(old, new, strict=True))))

    def apply(self, apply_func: Callable[["Dataset"], "Dataset"]) -> "Dataset":
        return apply_func(self)

    def get_dataset_size(self) -> int:
        """Return the rows in an epoch, or in one pass of an endless repeat. If need be, they are counted once."""
        return self._size

    def __len__(self) -> int:
        return self._size

    def __bool__(self) -> bool:
        return True

    def get_col_names(self) -> list[str]:
        return list(self._op.names)

    def output_shapes(self) -> list[list[int]]:
        """Return the shapes in the first row."""
        return [list(shape) for shape, _ in self._first]

    def output_types(self) -> list[np.dtype[Any]]:
        return [dtype for _, dtype in self._first]

    def get_batch_size(self) -> int:
        """Return the size of the latest `batch`: 1 if there is none, and -1 if it is a function."""
        rows = next((op.rows for op in self._steps() if isinstance(op, Batch)), 1)
        return -1 if callable(rows) else rows

    def get_repeat_count(self) -> int:
        return next((op.times or -1 for op in self._steps() if isinstance(op, Repeat)), 1)

    def reset(self) -> None:
        """Do nothing. To start again, make a new iterator."""

    def __repr__(self) -> str:
        rows = "uncounted rows" if self._op.size is None else messages.counted(self._op.size, "row")
        return f"{type(self).__name__}({rows}; {messages.listing(self._op.names, 20)})"

    @cached_property
    def _size(self) -> int:
        if self._op.size is not None:
            return self._op.size
        with closing(_inline(self._op.once())) as reader:
            return sum(1 for _ in iter(reader.next, None))

    @cached_property
    def _first(self) -> list[tuple[tuple[int, ...], np.dtype[Any]]]:
        with closing(_inline(self._op)) as reader:
            row: Row = reader.next() or []
        return [(array.shape, array.dtype) for array in map(np.asarray, row)]

    def _steps(self) -> Iterator[Op]:
        ops: Sequence[Op] = [self._op]
        while ops:
            yield ops[0]
            ops = ops[0].children

    def _reordered(self, step: Callable[..., Op], *options: Any) -> "Dataset":
        return Dataset(self._op.reordered(lambda op: step(op, *options)))

    def _replacement(self, call: str, inputs: Names, outputs: Names | None) -> Replacement:
        results = some_names("output_columns", outputs) if outputs else None
        return Replacement(call, self._op.names, some_names("input_columns", inputs), results)


def zip_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Put the columns of the datasets side by side, to the end of the shortest."""
    return Dataset(Zip(_ops("zip", datasets)))


def _inline(op: Op) -> RowReader:
    return reader_for(op, config.get_seed(), range(1), ahead=False)


def _ops(call: str, datasets: Any) -> list[Op]:
    given = datasets if isinstance(datasets, list | tuple) and datasets else [datasets]
    if not all(isinstance(dataset, Dataset) for dataset in given):
        raise TypeError(f"{call} takes datasets of {__package__}; wrap a stoker.Dataset in StokerDataset")
    return [dataset._op for dataset in given]


def _count_or_all(call: str, count: Any) -> int | None:
    if (number := arguments.integer("count", count)) < 1 and number != -1:
        raise ValueError(f"the count of {call} must be at least 1, or -1 for no limit, not {count}")
    return None if number == -1 else number


def _split_counts(sizes: Any, total: int) -> list[int]:
    if not isinstance(sizes, list | tuple) or not all(isinstance(size, Real) for size in sizes):
        raise TypeError(f"sizes must be a list of fractions or of row counts, such as [0.9, 0.1], not {sizes!r}")
    if not sizes or min(sizes) <= 0:
        raise ValueError(f"sizes needs at least one part, and each must be above 0; got {sizes!r}")
    if all(isinstance(size, Integral) for size in sizes):
        if sum(sizes) != total:
            raise RuntimeError(f"sizes {sizes} add up to {sum(sizes):,}, and there are {total:,} rows; give them all")
        return list(map(int, sizes))
    if not math.isclose(sum(sizes), 1, abs_tol=1e-5):
        raise ValueError(f"sizes {sizes} add up to {sum(sizes):g}; give fractions that add up to 1")
    counts = [round(size * total) for size in sizes]
    missing = total - sum(counts)
    taker = next((at for at, count in enumerate(counts) if count + missing > 0), None)
    if 0 in counts or taker is None:
        raise RuntimeError(f"sizes {sizes} leave a part with none of the {total:,} rows; use fewer or larger parts")
    counts[taker] += missing
    return counts
