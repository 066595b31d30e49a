"""The datasets that a pipeline starts with."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from stoker import arguments, messages
from stoker.columns.arrays import is_tensor
from stoker.columns.convert import as_column
from stoker.compat.mindspore._datasets import Dataset, some_names
from stoker.compat.mindspore._leaves import (
    BatchSampled,
    Getter,
    Indexed,
    Iterated,
    RowSpec,
    Stored,
    in_sampler_order,
    row_numbers,
)
from stoker.compat.mindspore._ordering import Slice
from stoker.compat.mindspore._plan import Op, ViewRows
from stoker.compat.mindspore._samplers import Sampler, chosen_sampler, is_random
from stoker.compat.mindspore._values import Row, as_value, require_columns, rows_of
from stoker.dataset import build, dataset
from stoker.engine.options import Processes
from stoker.order.shuffle import Shuffle
from stoker.views.flows import flow_in
from stoker.views.layout import choose_order
from stoker.views.stream import is_iterable_dataset, stream_in


class NumpySlicesDataset(Dataset):
    """Rows are slices along the first axis. A list or an array is one column, and a tuple or a dict is several.

    It is shuffled unless `shuffle=False`.
    """

    def __init__(
        self,
        data: Any,
        column_names: str | Sequence[str] | None = None,
        num_samples: int | None = None,
        num_parallel_workers: int = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
    ) -> None:
        order = chosen_sampler(sampler, shuffle, num_samples, num_shards, shard_id)
        super().__init__(_sampled(build.from_arrays(_columns(data, column_names)), order))


class StokerDataset(Dataset):
    """Any `stoker.Dataset`. Unless it is a stream, it is shuffled by default; `shuffle` may be a `stoker.Shuffle`."""

    def __init__(
        self,
        data: Any,
        column_names: str | Sequence[str] | None = None,
        *,
        num_samples: int | None = None,
        shuffle: bool | Shuffle | None = None,
        sampler: Any = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
    ) -> None:
        order = chosen_sampler(sampler, isinstance(shuffle, Shuffle) or shuffle, num_samples, num_shards, shard_id)
        data = dataset.Dataset(data)
        if (flow := flow_in(dataset.view_of(data))) is not None:
            raise TypeError(
                f"StokerDataset needs to know the rows, and their number after {flow} is not known; call cache first, "
                "or give a stoker.Loader over the dataset to the Model"
            )
        present = data.columns
        names = present if column_names is None else some_names("column_names", column_names)
        require_columns("column_names", names, present)
        data = data.select(names)
        view = dataset.view_of(data)
        if stream_in(view):
            _refuse_order("a stream", sampler, num_shards)
            op: Op = Stored(names, ViewRows(view, False, shuffle or False))
            op.shuffled = bool(shuffle)
        elif sampler is not None or (_has_random_access(data) and not isinstance(shuffle, Shuffle)):
            op = _sampled(data, order)
        else:
            if num_shards is not None and shard_id is not None:
                data = _shard(data, num_shards, shard_id)
            mixes = True if shuffle is None else shuffle
            op = Stored(names, ViewRows(dataset.view_of(data), False, mixes, bool(mixes)), num_shards is not None)
            op.shuffled = bool(mixes)
        super().__init__(Slice(op, 0, num_samples) if num_samples else op)


class GeneratorDataset(Dataset):
    """Rows from the user's Python: an object with `__getitem__` and `__len__`, an iterable, or a function.

    The first kind is shuffled unless `shuffle=False`, and only it can use several workers.
    """

    def __init__(
        self,
        source: Any,
        column_names: str | Sequence[str] | None = None,
        column_types: Sequence[Any] | None = None,
        schema: Any = None,
        num_samples: int | None = None,
        num_parallel_workers: int = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        num_shards: int | None = None,
        shard_id: int | None = None,
        python_multiprocessing: bool = True,
        max_rowsize: int | None = None,
        batch_sampler: Iterable[Sequence[int]] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        spec = _row_spec(messages.name_of(source), column_names, column_types, schema)
        order = chosen_sampler(sampler, shuffle, num_samples, num_shards, shard_id)
        count = (
            1 if num_parallel_workers is None else arguments.integer("num_parallel_workers", num_parallel_workers, 1)
        )
        if batch_sampler is None and collate_fn is not None:
            raise ValueError("collate_fn makes the batches of a batch_sampler; give one, or use batch(per_batch_map=)")
        if batch_sampler is not None and any(given is not None for given in (sampler, shuffle, num_samples, shard_id)):
            raise ValueError("a batch_sampler decides the order; leave out sampler, shuffle, num_samples and shards")
        op: Op
        if isinstance(source, Sized) and hasattr(source, "__getitem__") and not is_iterable_dataset(source):
            getter = Getter(source, spec)
            if batch_sampler is not None:
                op = BatchSampled(getter, batch_sampler, collate_fn)
            else:
                workers = None if count == 1 else _processes(source, count) if python_multiprocessing else count
                op = Indexed(spec.names, row_numbers(len(source), order), getter, workers)
                op.shuffled = is_random(order)
        elif isinstance(source, Iterable) or callable(source):
            _refuse_order(spec.source, sampler if batch_sampler is None else batch_sampler, num_shards)
            if shuffle:
                raise ValueError(
                    f"{spec.source} can only be iterated, so shuffle=True cannot shuffle it; "
                    "leave that out, and add .shuffle(1000)"
                )
            op = Iterated(source, spec)
            op = Slice(op, 0, num_samples) if num_samples else op
        else:
            raise TypeError(
                f"source must have __getitem__ and __len__, be iterable or return an iterable; {spec.source} does not"
            )
        super().__init__(op)


def _shard(data: dataset.Dataset, shards: int, shard: int) -> dataset.Dataset:
    """Return one shard. The row that fills a short one is a part by itself, so the others stay in their blocks."""
    mine = data.take(slice(shard, None, shards))
    if len(mine) * shards >= len(data):
        return mine
    return build.concat([mine, data.take([(len(mine) * shards + shard) % len(data)])])


def _processes(source: Any, count: int) -> Processes | None:
    import cloudpickle

    try:
        with open(os.devnull, "wb") as nowhere:
            cloudpickle.dump(source, nowhere)
    except Exception as error:
        messages.warn(
            f"{messages.name_of(source)} cannot be sent to worker processes ({error}), so one thread reads it; "
            "if it is thread-safe, pass python_multiprocessing=False"
        )
        return None
    return Processes(count)


def _refuse_order(source: str, sampler: Any, num_shards: Any) -> None:
    if sampler is not None or num_shards is not None:
        raise ValueError(f"samplers and shards need a source with __getitem__ and __len__, and {source} is not one")


def _has_random_access(data: dataset.Dataset, mode: Literal["full"] | None = None) -> bool:
    """Return whether any row is as cheap to read as the next. With "full", files beyond the page cache count too."""
    view = dataset.view_of(data)
    order = choose_order(view, Shuffle(1, mode=mode))
    return order.mode == "full" and order.blocks is None and not view.varies


def _sampled(data: dataset.Dataset, order: Sampler | Iterable[Any]) -> Op:
    if isinstance(order, Sampler) and _has_random_access(data, "full"):
        op = in_sampler_order(data.columns, dataset.view_of(data), order)
    else:
        op = Indexed(data.columns, row_numbers(len(data), order), partial(_row, data))
    op.shuffled = is_random(order)
    return op


def _row(data: dataset.Dataset, number: int) -> Row:
    return [rows_of(column)[0] for column in data[[number]].values()]


def _columns(data: Any, column_names: Any) -> dict[str, Any]:
    if isinstance(data, Mapping) or hasattr(data, "columns"):
        names = list(map(str, data.keys()))
        parts = [data[name] for name in data.keys()]  # noqa: SIM118
    else:
        parts = list(data) if isinstance(data, tuple) else [data]
        names = [f"column_{number}" for number in range(len(parts))]
    if column_names is not None:
        names = list(some_names("column_names", column_names))
    if len(names) != len(parts):
        raise ValueError(
            f"column_names has {messages.counted(len(names), 'name')} for {messages.counted(len(parts), 'column')}; "
            "a list or an array is one column, so give several as a tuple or a dict"
        )
    columns = {name: _column(name, part) for name, part in zip(names, parts, strict=True)}
    if len(lengths := set(map(len, columns.values()))) > 1:
        found = messages.listing(f"{name} has {len(column)} rows" for name, column in columns.items())
        raise ValueError(f"columns differ in length: {found}; give each the same rows")
    if not any(lengths):
        raise ValueError("data is empty; give at least one row")
    return columns


def _column(name: str, part: Any) -> Any:
    """Return data as a column. Python's numbers keep their 64 bits, and arrays are not copied."""
    if isinstance(part, str | bytes) or not isinstance(part, Sized) or getattr(part, "ndim", 1) == 0:
        raise TypeError(f"column {name!r} must be a list or an array of rows, not {part!r:.80}")
    if is_tensor(part) or (isinstance(part, np.ndarray) and not part.dtype.hasobject):
        return part
    given: Any = part.tolist() if str(getattr(part, "dtype", "")) in ("object", "str", "string") else part  # type: ignore[attr-defined]
    try:
        array = as_value(given, name)
    except TypeError:
        return [as_value(row, name) for row in given]
    # NumPy makes floats of integers if some need uint64.
    rounded = isinstance(given, list) and array.dtype == np.float64 and (np.abs(array) >= 2.0**63).any()
    return as_column(name, given, np.float64) if rounded else array


def _row_spec(source: str, names: Any, types: Any, schema: Any) -> RowSpec:
    if schema is not None:
        columns = json.loads(Path(schema).read_text())["columns"] if isinstance(schema, str) else schema.columns
        if isinstance(columns, Mapping):
            columns = [{"name": name, **column} for name, column in columns.items()]
        names, types = [column["name"] for column in columns], [column["type"] for column in columns]
    if names is None:
        raise ValueError('GeneratorDataset needs column_names, as in column_names=["data", "label"], or a schema')
    names = some_names("column_names", names)
    if types is not None and len(types) != len(names):
        raise ValueError(f"there are {len(types)} column_types for {len(names)} column_names; give one for each")
    return RowSpec(names, source, tuple(map(_dtype, types or ())))


def _dtype(given: Any) -> np.dtype[Any]:
    """Return the NumPy dtype for one of NumPy's, MindSpore's or torch's."""
    name = str(given).lower().removeprefix("torch.")
    dtype: np.dtype[Any] = np.dtype(given if isinstance(given, type | np.dtype) else {"string": "str"}.get(name, name))
    return dtype
