"""Tables saved in each of the ways that have a reader of their own."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from stoker import Ragged
from stoker.columns.coded import Coded
from stoker.columns.ragged import absent_rows
from stoker.dataset.dataset import view_of
from stoker.formats import Place

STORES = ["parquet", "mapped", "compressed"]


def save(folder, store, tables, rows=3, **options):
    """Write a file for each table, with blocks of so many rows."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, table in enumerate(map(pa.table, tables)):
        if store == "parquet":
            pq.write_table(table, folder / f"{number}.parquet", row_group_size=rows, **options)
            continue
        packing = pa.ipc.IpcWriteOptions(compression="zstd" if store == "compressed" else None)
        with pa.ipc.new_file(folder / f"{number}.arrow", table.schema, options=packing) as writer:
            writer.write_table(table, rows)
    return folder


def source_of(dataset):
    return view_of(dataset).source


def as_python(column):
    """Return a column's values, with None for every null."""
    if isinstance(column, list):
        return column
    if isinstance(column, Ragged):
        absent = absent_rows(column)
        return [None if absent is not None and absent[at] else as_python(row) for at, row in enumerate(column)]
    if not isinstance(column, Coded) and column.dtype.kind == "f":
        column = np.ma.masked_where(np.isnan(column), column)
    return column.tolist()


def values(dataset, rows=None):
    rows = np.arange(len(dataset)) if rows is None else np.array(rows, np.int64)
    found = source_of(dataset).read_columns(rows, dataset.columns, Place())
    return {name: as_python(column) for name, column in found.items()}
