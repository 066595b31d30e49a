"""The tables and columns of pandas, Polars, pyarrow and Hugging Face, read where they lie."""

import copy
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from stoker.arguments import need, repeats
from stoker.columns.arrays import Allocate, Indices, spread_rows
from stoker.columns.convert import as_column
from stoker.columns.schema import Batch, Column, Field, Schema, dense_bytes, dense_shape
from stoker.messages import listing
from stoker.sources.arrays import SAMPLED_ROWS, Arrays
from stoker.sources.arrow.frames import Plain, column_name, from_pandas
from stoker.sources.arrow.located import Located
from stoker.sources.column_source import ColumnSource
from stoker.sources.opened import Opened
from stoker.sources.protocol import Place
from stoker.support.lazy import cached_property


class Held(Protocol):
    """One column."""

    field: Field
    # Whether only its lengths show that it is an array. It is then estimated as 0.2.0 did, as a list of objects.
    nested: bool

    @property
    def nbytes(self) -> int: ...

    def __len__(self) -> int: ...

    def take(self, located: Located, allocate: Allocate) -> Column: ...

    def take_coded(self, located: Located, allocate: Allocate) -> Column:
        """Do what `take` does, but perhaps give strings as `Coded`."""

    def lengths(self) -> Indices | None:
        """Return the length of each row, if the column is ragged."""


class Table(ColumnSource):
    """Its row i is row `order[i]` of the columns, if it has an order."""

    rows_in_memory = True

    def __init__(self, format: str, columns: Sequence[tuple[str, Held]], order: Indices | None = None) -> None:
        self.format, self._columns, self._order = format, dict(columns), order
        if not columns:
            raise ValueError(f"the {format} has no columns; give at least one")
        if twice := repeats(name for name, _ in columns):
            raise ValueError(f"the {format} has two columns named {twice[0]!r}; rename or drop one")
        self.schema = {name: column.field for name, column in columns}
        self._stored = len(columns[0][1])

    def __len__(self) -> int:
        return self._stored if self._order is None else len(self._order)

    def read_columns(self, rows: Indices, columns: Sequence[str], place: Place) -> Batch:
        located, batch = Located(rows if self._order is None else self._order[rows]), {}
        for name in columns:
            column, allocate = self._columns[name], partial(place.allocate, name)
            batch[name] = (
                column.take_coded(located, allocate) if name in place.coded else column.take(located, allocate)
            )
        return batch

    def lengths(self, column: str) -> Indices | None:
        lengths = self._columns[column].lengths()
        return lengths if lengths is None or self._order is None else lengths[self._order]

    def estimate_row_bytes(self, columns: Sequence[str]) -> int:
        held = {name: self._columns[name] for name in columns}
        dense = {name: one.field for name, one in held.items() if dense_shape(one.field) is not None and not one.nested}
        others = sum(one.nbytes for name, one in held.items() if name not in dense)
        return dense_bytes(dense) + others // max(self._stored, 1)

    def content_version(self, columns: Sequence[str]) -> str:
        return self.content_digest(columns)

    @cached_property
    def fingerprint(self) -> str:
        rows = spread_rows(len(self), SAMPLED_ROWS)
        sample = self.read_columns(rows, list(self.schema), Place())
        for name, column in sample.items():
            if self._columns[name].nested:
                sample[name] = [None] * len(rows)
            elif isinstance(column, list):
                sample[name] = [item if isinstance(item, str | bytes) else None for item in column]
        return Arrays(sample).fingerprint


class _HuggingFace(Table):
    """Is pickled as its dataset is, which for a mapped one is by the names of its files."""

    def __init__(self, dataset: Any, names: Mapping[str, str], schema: Schema | None = None) -> None:
        self._dataset, self._names = dataset, names
        if dataset.format["type"] == "custom":
            raise ValueError(
                "this Hugging Face dataset has a transform, which from_arrays would bypass; pass "
                "dataset.with_format(None) and transform with map, or keep it by passing stoker.Dataset(dataset)"
            )
        table, order = dataset.data.table, None
        if dataset._indices is not None:
            order = dataset._indices.column(0).to_numpy().view(np.int64)
        columns = [
            (name, _from_arrow(table[stored], table.field(stored), (schema or {}).get(name)))
            for name, stored in names.items()
        ]
        super().__init__("Hugging Face dataset", columns, order)

    def __reduce__(self) -> tuple[Any, ...]:
        return _HuggingFace, (self._dataset, self._names, self.schema)


def _is(value: Any, library: str, *classes: str) -> bool:
    """A library that nothing has imported has no objects."""
    module = sys.modules.get(library)
    return any(isinstance(value, getattr(module, name, ())) for name in classes)


def holds_columns(value: Any) -> bool:
    return (
        _is(value, "pandas", "DataFrame")
        or _is(value, "polars", "DataFrame", "LazyFrame")
        or _is(value, "pyarrow", "Table", "RecordBatch", "RecordBatchReader")
        or _is(value, "pyarrow.dataset", "Dataset", "Scanner")
        or _is(value, "datasets", "Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
    )


def adapt_table(table: Any) -> Opened:
    if _is(table, "pandas", "DataFrame"):
        return Table("pandas frame", [(column_name(name), _from_pandas(str(name), one)) for name, one in table.items()])
    if _is(table, "polars", "DataFrame"):
        return Table("Polars frame", [(series.name, _from_polars(series)) for series in table.get_columns()])
    if _is(table, "pyarrow", "Table", "RecordBatch"):
        pairs = zip(table.schema, table.columns, strict=True)
        return Table("Arrow table", [(field.name, _from_arrow(array, field)) for field, array in pairs])
    if _is(table, "datasets", "Dataset"):
        chosen = None if table.format["output_all_columns"] else table.format["columns"]
        # `set_format` changes a dataset in place, so this keeps a copy of it, which shares its table.
        return _HuggingFace(copy.copy(table), {name: name for name in table.column_names if name in (chosen or [name])})
    raise TypeError(_refusal(table))


def _refusal(table: Any) -> str:
    kind = type(table).__name__
    if _is(table, "polars", "LazyFrame"):
        return "a LazyFrame holds no rows yet; call collect() first, or sink_parquet() and read that with stoker.open"
    if _is(table, "datasets", "DatasetDict"):
        return f"a DatasetDict holds the splits {listing(map(repr, table))}; pass one of them"
    if _is(table, "pyarrow", "RecordBatchReader"):
        return f"a {kind} can only be read in order; call read_all() first"
    if _is(table, "pyarrow.dataset", "Dataset", "Scanner"):
        return f"a {kind} holds no rows yet; call to_table() first, or read its files with stoker.open"
    return f"an {kind} can only be read in order; load it without streaming=True, or read its files with stoker.open"


def adapt_column(name: str, value: Any) -> Opened:
    if _is(value, "pandas", "DataFrame") or _is(value, "polars", "DataFrame"):
        return Arrays({name: _matrix(name, value)})
    if holds_columns(value):
        raise TypeError(f"column {name!r} is a whole {type(value).__name__}; pass it alone, or one of its columns")
    if _is(value, "pandas", "Series", "Index") or _is(value, "pandas.api.extensions", "ExtensionArray"):
        return Table("pandas column", [(name, _from_pandas(name, value))])
    if _is(value, "polars", "Series"):
        return Table("Polars series", [(name, _from_polars(value))])
    if _is(value, "pyarrow", "Array", "ChunkedArray"):
        return Table("Arrow array", [(name, _from_arrow(value, value.type))])
    if _is(value, "datasets.arrow_dataset", "Column"):
        if _is(value.source, "datasets", "Dataset"):
            return _HuggingFace(copy.copy(value.source), {name: value.column_name})
        value = list(value)
    return Arrays({name: value})


def _matrix(name: str, frame: Any) -> Any:
    """Convert a frame that stands in the place of a column, as in `(features, labels)`."""
    kinds = set(map(str, frame.dtypes))
    if len(kinds) == 1:
        values = frame.to_numpy()
        if values.dtype.kind in ("f" if "float" in kinds.pop().lower() else "biu"):
            return values
    raise TypeError(
        f"column {name!r} is a frame, which is a matrix only if its columns are numbers of one dtype, with no missing "
        "integers; give its columns one dtype, or pass the frame alone"
    )


def _from_arrow(array: Any, type: Any, field: Field | None = None) -> Held:
    """`field` is what the column holds, if that has been found before."""
    from stoker.sources.arrow.chunks import Chunks
    from stoker.sources.arrow.convert import field_for
    from stoker.sources.arrow.nested import is_nested, nested_field

    chunks, declared = getattr(array, "chunks", [array]), field_for(type)
    nested = declared.dtype.hasobject and is_nested(array.type)
    return Chunks(chunks, field or (nested_field(array.type, chunks) if nested else declared), nested=nested)


def _from_pandas(name: str, values: Any) -> Held:
    if _is(values, "pandas", "MultiIndex"):
        raise TypeError(f"column {name!r} is a MultiIndex, which has several columns; pass its to_frame() alone")
    array = getattr(values, "array", values)
    if _is(array, "pandas.arrays", "ArrowExtensionArray"):
        chunked = array.__arrow_array__()
        return _from_arrow(chunked, chunked.type)
    return from_pandas(name, array)


def _from_polars(series: Any) -> Held:
    polars = sys.modules["polars"]
    if series.dtype in (polars.Object, getattr(polars, "Int128", None), getattr(polars, "UInt128", None)):
        return Plain(as_column(series.name, series.to_list()))
    pa = need("pyarrow", "arrow", "pyarrow")
    # Polars joins a series' chunks to export it, and copies its strings unless it may give them as views.
    parts = [part.to_arrow(compat_level=polars.CompatLevel.newest()) for part in series.get_chunks() or [series]]
    return _from_arrow(pa.chunked_array(parts), parts[0].type)
