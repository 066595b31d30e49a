"""Every Arrow type gives pyarrow's values, wherever it is stored."""

import datetime
import decimal
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker.columns import batch, ragged
from stoker.columns.schema import OBJECTS, Field, field_of
from stoker.dataset.dataset import view_of
from stoker.sources.arrow.chunks import Chunks
from stoker.sources.arrow.convert import field_for, to_column
from stoker.sources.arrow.located import Located
from tests.support import corpus

PAIR = pa.list_(pa.int16(), 2)
FIELDS = {
    **{pa.from_numpy_dtype(np.dtype(name)): name for name in ("bool", "int8", "uint64", "float16", "float64")},
    pa.date32(): "datetime64[D]",
    pa.timestamp("us", "Europe/Paris"): "datetime64[us]",
    pa.duration("ms"): "timedelta64[ms]",
    PAIR: "int16[2]",
    pa.list_(pa.list_(pa.float32(), 3), 2): "float32[2, 3]",
    pa.list_(pa.int32()): "int32[*]",
    pa.large_list(pa.float32()): "float32[*]",
    pa.list_(pa.bool_()): "bool[*]",
    pa.list_(PAIR): "int16[*, 2]",
    pa.list_view(pa.int64()): "int64[*]",
    pa.dictionary(pa.int8(), pa.int64()): "int64",
    pa.dictionary(pa.int32(), pa.string()): "object",
    pa.run_end_encoded(pa.int32(), pa.int64()): "int64",
    **dict.fromkeys((pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.binary_view()), "object"),
    **dict.fromkeys((pa.null(), pa.time32("ms"), pa.decimal128(9, 2), pa.map_(pa.string(), pa.int8())), "object"),
    **dict.fromkeys((pa.list_(pa.string()), pa.list_(pa.list_(pa.int8())), pa.list_(pa.list_(pa.int8()), 2)), "object"),
    pa.struct([("a", pa.int8()), ("b", pa.string_view())]): "object",
}
NOT_IN_PARQUET = ("view", "run_end", "dictionary<values=int64")


def random_value(type, chance, nulls, inner=None):
    types, inner = pa.types, nulls if inner is None else inner
    if types.is_null(type) or chance.random() < nulls:
        return None
    if types.is_dictionary(type) or types.is_run_end_encoded(type):
        return random_value(type.value_type, chance, 0)
    if types.is_map(type):
        return [("key", chance.randrange(9))] * chance.randrange(2)
    if types.is_struct(type):
        return {field.name: random_value(field.type, chance, inner) for field in type}
    if type.num_fields:
        length = getattr(type, "list_size", None) or chance.randrange(4)
        return [random_value(type.value_type, chance, inner) for _ in range(length)]
    number = chance.randrange(100)
    if "string" in str(type) or "binary" in str(type):
        text = f"{number}é" * (number % 9)
        return text if "string" in str(type) else text.encode()
    if types.is_decimal(type):
        return decimal.Decimal(number) / 4
    if types.is_floating(type):
        return np.dtype(f"f{type.byte_width}").type(number / 4)
    return number % 2 == 0 if types.is_boolean(type) else number


def random_array(type, chance, nulls, inner=None):
    """In slices, of which some have no null."""
    lengths = [chance.randrange(30) for _ in range(chance.choice([0, 4]))] + [20]
    parts = ([random_value(type, chance, chance.choice([0, nulls]), inner) for _ in range(n + 5)] for n in lengths)
    return pa.chunked_array([pa.array(values, type)[3:-2] for values in parts], type)


def as_python(column):
    """With None for every null."""
    if isinstance(column, list):
        return column
    if isinstance(column, stoker.Ragged):
        absent = ragged.absent_rows(column)
        return [None if absent is not None and absent[at] else as_python(row) for at, row in enumerate(column)]
    return (np.ma.masked_where(np.isnan(column), column) if column.dtype.kind == "f" else column).tolist()


def pyarrow_values(array):
    def spread(value, shape):
        if not shape or (value is None and shape[0] is None):
            zoned = isinstance(value, datetime.datetime) and value.tzinfo
            return value.astimezone(datetime.UTC).replace(tzinfo=None) if zoned else value
        return [spread(item, shape[1:]) for item in ([None] * shape[0] if value is None else value)]

    field = field_for(array.type)
    return array.to_pylist() if field == OBJECTS else [spread(value, field.shape) for value in array.to_pylist()]


def assert_holds(dataset, table, chance):
    source, count = view_of(dataset).source, len(table)
    assert len(dataset) == count and dataset.columns == table.column_names
    for rows in (range(count), chance.choices(range(count), k=min(count, 40)), range(count)[1::3]):
        got = source.read_columns(np.array(rows, np.int64), dataset.columns, stoker.formats.Place())
        for name in dataset.columns:
            values = pyarrow_values(table[name])
            assert field_of(got[name]) == dataset.schema[name]
            assert as_python(got[name]) == [values[row] for row in rows], name


@pytest.mark.parametrize("type", FIELDS, ids=str)
def test_a_type_gives_its_field_and_its_values(type):
    field, chance = field_for(type), random.Random(0)
    assert str(field) == FIELDS[type]
    for nulls, inner in [(0, 0), (0.3, 0), (0.3, 0.3), (1, 0)] * 3:
        array = random_array(type, chance, nulls, inner)
        values, column = pyarrow_values(array), to_column(array, field)
        assert field_of(column) == field_of(to_column(array[:0], field)) == field
        assert as_python(column) == values
        rows = chance.choices(range(len(array)), k=50)
        taken = Chunks(array.chunks, field, trusted=False).take(Located(np.array(rows)), np.empty)
        assert as_python(taken) == [values[row] for row in rows]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("store", ["parquet", "file", "stream", "file zstd", "stream lz4"])
def test_random_tables_come_back_from_files(tmp_path, store, seed):
    chance = random.Random(seed)
    types = [type for type in FIELDS if store != "parquet" or not any(word in str(type) for word in NOT_IN_PARQUET)]
    chance.shuffle(types)
    # Parquet cannot hold a null list of a fixed size in every version of pyarrow.
    nulls = {type: 0 if store == "parquet" and "fixed" in str(type) else chance.choice([0, 0.3]) for type in types}
    table = pa.table({str(t): pa.array([random_value(t, chance, nulls[t]) for _ in range(60)], t) for t in types})
    if store == "parquet":
        pq.write_table(table, tmp_path / "t.parquet", row_group_size=chance.randint(5, 70))
    else:
        kind, _, codec = store.partition(" ")
        options = pa.ipc.IpcWriteOptions(compression=codec or None)
        with getattr(pa.ipc, f"new_{kind}")(tmp_path / "t.arrow", table.schema, options=options) as writer:
            writer.write_table(table, chance.randint(5, 70))
    assert_holds(stoker.open(tmp_path), table, chance)
    chosen = chance.sample(table.column_names, 5)
    assert_holds(stoker.open(tmp_path, columns=chosen), table.select(chosen), chance)


@pytest.mark.parametrize(
    "name",
    [
        "parquet/alltypes_tiny_pages.parquet",
        "parquet/byte_stream_split.zstd.parquet",
        "parquet/chicago_taxi.parquet",
        "parquet/datapage_v2.snappy.parquet",
        "parquet/delta_binary_packed.parquet",
        "parquet/delta_byte_array.parquet",
        "parquet/hadoop_lz4_compressed.parquet",
        "parquet/list_columns.parquet",
        "arrow/generated_dictionary.stream",
        "arrow/generated_lz4.arrow_file",
        "arrow/generated_primitive.arrow_file",
        "arrow/hf_xturing.arrow",
        "arrow/v0.14_generated_nested.stream",
    ],
)
def test_other_programs_files_give_pyarrows_values(name):
    path = corpus(name)
    if name.startswith("parquet"):
        table = pq.read_table(path, coerce_int96_timestamp_unit="us")
    else:
        table = (pa.ipc.open_file if name.endswith("_file") else pa.ipc.open_stream)(path.read_bytes()).read_all()
    dataset = stoker.open(path)
    # NumPy gives Python no datetime of nanoseconds.
    for column in [field.name for field in table.schema if field.type == pa.timestamp("ns")]:
        np.testing.assert_array_equal(dataset.select(column)[:][column], table[column].to_numpy(), strict=True)
        table = table.drop_columns([column])
        dataset = dataset.select(table.column_names)
    assert_holds(dataset, table, random.Random(0))


def test_values_under_a_null_list_are_left_out():
    array = pa.ListArray.from_arrays([0, 2, 5, 6], pa.array(range(6)), mask=pa.array([False, True, False]))
    for column in (
        to_column(array, field := field_for(array.type)),
        Chunks([array], field).take(Located(np.arange(3)), np.empty),
    ):
        assert as_python(column) == [[0, 1], None, [5]] and column.values.tolist() == [0, 1, 5]


@pytest.mark.parametrize("axes", [None, [2, 0, 1]])
def test_tensors_keep_their_shape(axes):
    storage = pa.FixedSizeListArray.from_arrays(np.arange(5 * 24, dtype=np.float32), 24)
    array = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float32(), (2, 3, 4), permutation=axes), storage)
    # As the format defines it. `to_numpy_ndarray` has the wrong strides for a permutation like this one.
    values = np.arange(5 * 24, dtype=np.float32).reshape(5, 2, 3, 4).transpose(0, *np.add(axes or range(3), 1))
    assert field_for(array.type) == Field(values.dtype, values.shape[1:])
    np.testing.assert_array_equal(to_column(array[1:], field_for(array.type)), values[1:])
    np.testing.assert_array_equal(stoker.from_arrays(array[1:])[[3, 0]]["data"], values[[4, 1]])


def test_numbers_are_not_copied():
    values = np.arange(12.0)
    for array in (
        pa.array(values),
        pa.FixedSizeListArray.from_arrays(values, 3),
        pa.ListArray.from_arrays([0, 5, 12], values),
    ):
        column = to_column(array[1:], field_for(array.type))
        assert np.shares_memory(getattr(column, "values", column), values)


def test_chunks_may_hold_over_two_gibibytes_of_one_column():
    size = 3 << 28
    values = np.zeros(size, np.uint8)
    values[-1] = 7
    part = pa.ListArray.from_arrays([0, size - 2, size], values)
    column = to_column(pa.chunked_array([part] * 3), field_for(part.type))
    assert column.offsets[-1] == 3 * size > 1 << 31
    assert batch.take(column, np.array([5])).tolist() == [[0, 7]]
