"""Comparing a dataset with the Arrow table that its format's own library reads."""

import numpy as np
import pyarrow as pa

import stoker
from stoker.columns.coded import Coded
from stoker.dataset.dataset import view_of
from stoker.formats import Place
from stoker.testing import check_source


def source_of(data):
    return view_of(data).source


def rows_of(data):
    """As Python's values, with None for each null."""
    source = source_of(data)
    columns = source.read_columns(np.arange(len(data)), data.columns, Place())
    values = [column if isinstance(column, list) else column.tolist() for column in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*values, strict=True)]


def check_table(data, table, key=None):
    """With `key`, a unique column, the table may be in any order."""
    if key is not None:
        places = {value: place for place, value in enumerate(table[key].to_pylist())}
        table = table.take(pa.array([places.pop(value) for value in data.select(key)[:][key].tolist()], pa.int64()))
        assert not places
    assert data.columns == table.column_names
    check_source(data, stoker.from_arrays(table)[:])


def is_coded(data, name, rows):
    column = source_of(data).read_columns(np.asarray(rows), [name], Place(coded=frozenset([name])))[name]
    return isinstance(column, Coded)
