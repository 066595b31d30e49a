"""Reading from a source that somebody else wrote."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from stoker.arguments import require_columns
from stoker.columns import batch
from stoker.columns.arrays import Indices, native
from stoker.columns.casts import cast
from stoker.columns.convert import as_column
from stoker.columns.schema import Batch, Column, Field, Schema, common_field, dense_shape, field_of
from stoker.errors import DataError
from stoker.messages import name_of
from stoker.sources.protocol import Place


def is_source(candidate: Any) -> bool:
    """An object with `__getitem__` may have a `read` for its own ends, so there the arguments must fit too."""
    read = getattr(type(candidate), "read", None)
    if not callable(read) or not hasattr(candidate, "__len__"):
        return False
    code = getattr(read, "__code__", None)
    return not hasattr(candidate, "__getitem__") or (code is not None and "columns" in code.co_varnames[2:3])


def declared_schema(source: Any) -> Schema | None:
    declared = getattr(source, "schema", None)
    if not isinstance(declared, Mapping):
        return None
    schema = {}
    for name, given in declared.items():
        try:
            dtype, shape = given if isinstance(given, tuple) else (given, ())
            make = type(given) if isinstance(given, Field) else Field
            schema[name] = make(native(np.dtype(object if dtype is str or dtype is bytes else dtype)), tuple(shape))
        except (TypeError, ValueError):
            raise TypeError(
                f"the schema of {name_of(source)} has {given!r} for {name!r}; it must be Field(dtype, shape)"
            ) from None
    return schema


def fetch(
    source: Any,
    rows: Indices,
    names: Sequence[str] | None,
    schema: Schema | None,
    place: Place,
    stacked: set[str],
    floats: Callable[[str], type],
) -> Batch:
    """Check what the source returns, and copy it, since it may be a view of the source's own memory."""
    if schema and hasattr(source, "read_into"):
        shapes = {name: shape for name, field in schema.items() if (shape := dense_shape(field)) is not None}
        if len(shapes) == len(schema):
            out = {name: place(name, (len(rows), *shape), schema[name].dtype) for name, shape in shapes.items()}
            source.read_into(rows.copy(), out)
            return dict(out)
    result = source.read(rows.copy(), None if names is None else list(names))
    if not isinstance(result, Mapping):
        raise TypeError(f"{name_of(source)}.read returned {type(result).__name__}; it must return a dict of columns")
    names = names or list(schema or result)
    require_columns(names, result)
    columns: Batch = {}
    for name in names:
        if schema is not None:
            column = _as_declared(name, result[name], schema[name], source)
        else:
            column = as_column(name, result[name], floats(name))
            stacked.update([name] if isinstance(result[name], list | tuple) else [])
        if len(column) != len(rows):
            raise DataError(
                f"{name_of(source)}.read returned {len(column)} rows of {name!r} when asked for {len(rows)}; "
                "it must return each row that is asked for, repeats too"
            )
        columns[name] = batch.take(column, np.arange(len(rows)), partial(place, name))
    return columns


def _as_declared(name: str, given: Any, field: Field, source: Any) -> Column:
    """Python's numbers take the declared dtype. Arrays must have it already."""
    if field.dtype.hasobject:
        return list(given.tolist() if isinstance(given, np.ndarray) else given)
    column = as_column(name, given, np.float64)
    if isinstance(given, list | tuple) and field.dtype.kind in "biufc":
        column = cast(name, column, field.dtype, f"place {{}} of what {name_of(source)}.read returned".format)
    if common_field(field, field_of(column)) != field:
        raise DataError(
            f"{name_of(source)}.read returned {field_of(column)} for {name!r}, and its schema says {field}; "
            "make them agree"
        )
    return batch.conform(column, field)
