"""Delta tables, against deltalake's own rows."""

import shutil
from datetime import UTC, date, datetime
from decimal import Decimal
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, WriterProperties, write_deltalake

import stoker
from stoker import DataError
from tests.delta_tables import actions, change_schema, commit, delete_rows, protocol, scanned
from tests.support import corpus, run_python
from tests.table_checks import check_table, is_coded, rows_of, source_of


def rows(start, stop):
    ids = range(start, stop)
    return pa.table(
        {
            "id": ids,
            "tokens": pa.array([[row] * (row % 4) for row in ids], pa.list_(pa.int32())),
            "x": pa.array([[row, row / 2] for row in ids], pa.list_(pa.float32(), 2)),
            "text": [f"row {row % 7}" for row in ids],
            "meta": [{"a": row, "notes": [{"b": str(row)}]} for row in ids],
            "city": [["New York", "a/b%20=ü", "007"][row % 3] for row in ids],
        }
    )


def write(path, table, group=16, **options):
    properties = WriterProperties(max_row_group_size=group)
    write_deltalake(path, table, **{"mode": "append", "writer_properties": properties, **options})
    return path


def by_id(found):
    return sorted(found, key=lambda row: row["id"])


@pytest.mark.parametrize(("name", "key"), [("simple_table", "id"), ("deletion_vector", "value")])
def test_tables_that_spark_wrote(name, key):
    path = corpus(f"delta/{name}")
    check_table(stoker.open(path), scanned(path), key)
    for version in range(DeltaTable(path).version()):
        assert sorted(stoker.open(path, version=version)[:][key]) == sorted(scanned(path, version)[key].to_pylist())


@pytest.mark.parametrize("mapping", ["none", "name", "id"])
def test_only_live_rows_are_read_from_a_partitioned_table(tmp_path, mapping):
    write(tmp_path, rows(0, 150), partition_by=["city"], configuration={"delta.columnMapping.mode": mapping})
    write(tmp_path, rows(150, 200))
    delete_rows(tmp_path, lambda count: [0, 3, *range(15, min(count, 33))])
    data = stoker.open(tmp_path)
    assert 100 < len(data) < 150
    check_table(data, scanned(tmp_path), "id")
    part = stoker.open(tmp_path, columns=["city", "meta.a", "meta.notes"])[:]
    assert part["meta.a"].tolist() == data[:]["id"].tolist() and part["city"] == data[:]["city"]
    assert part["meta.notes"] == [meta["notes"] for meta in data[:]["meta"]]
    assert stoker.open(tmp_path, columns=["city"])[:] == {"city": part["city"]}


@pytest.mark.parametrize("seed", range(6))
def test_any_rows_may_be_deleted(tmp_path, monkeypatch, seed):
    chance = np.random.default_rng(seed)
    monkeypatch.setattr("stoker.sources.arrow.row_groups._MOST_PIECE_BYTES", 512)
    for start in (0, 300):
        write(tmp_path, rows(start, start + 300).select(["id", "tokens", "text"]), int(chance.integers(5, 300)))
    shares = iter([chance.random(), [0.01, 0.9, 1][seed % 3]])
    delete_rows(tmp_path, lambda count: np.flatnonzero(chance.random(count) < next(shares)))
    data = stoker.open(tmp_path)
    check_table(data, scanned(tmp_path), "id")
    assert (np.diff(data[:]["id"]) > 0).all()


def test_strings_and_partition_values_may_be_coded(tmp_path):
    delete_rows(write(tmp_path, rows(0, 60), partition_by=["city"]), lambda count: [1])
    data = stoker.open(tmp_path)
    assert is_coded(data, "text", range(30)) and is_coded(data, "city", range(30))


def test_nested_lists_are_arrays_if_the_live_rows_are_even(tmp_path):
    columns = {"grid": [[[1, 2]], [[3]], [[4, 5]]], "path": [[[1, 2]], [], [[3, 4], [5, 6]]]}
    delete_rows(write(tmp_path, pa.table({"id": [0, 1, 2], **columns})), lambda count: [1])
    for _ in ("found", "remembered"):
        check_table(data := stoker.open(tmp_path), scanned(tmp_path), "id")
        assert [field.shape for field in data.schema.values()] == [(), (1, 2), (None, 2)]
    assert stoker.open(tmp_path, version=0)[:]["grid"] == columns["grid"]


def test_the_lengths_of_live_rows_need_no_read(tmp_path):
    delete_rows(write(tmp_path, pa.table({"ids": [[7] * count for count in range(1, 41)]})), lambda count: [0, 20])
    assert source_of(stoker.open(tmp_path)).lengths("ids").tolist() == [*range(2, 21), *range(22, 41)]


def test_partition_values_have_the_tables_types(tmp_path):
    columns = {
        "day": [date(2024, 2, 29), None],
        "at": [datetime(2024, 1, 2, 3, 4, 5, 6), None],
        "small": pa.array([-3, None], pa.int16()),
        "flag": [True, None],
        "price": [Decimal("1.50"), None],
        "name": ["1", None],
    }
    write(tmp_path, table := pa.table({"id": [0, 1], **columns}), partition_by=list(columns))
    data = stoker.open(tmp_path)
    assert by_id(rows_of(data)) == by_id(scanned(tmp_path).to_pylist()) == table.to_pylist()
    assert source_of(data).schema == source_of(stoker.from_arrays(table)).schema


def test_columns_and_fields_that_were_added_later_are_null_in_older_files(tmp_path):
    write(tmp_path, pa.table({"id": [0], "meta": [{"a": 1}]}))
    later = {"id": [1], "meta": [{"a": 2, "b": "new"}], "score": [5], "text": ["new"]}
    write(tmp_path, pa.table(later), schema_mode="merge")
    change_schema(tmp_path, lambda fields: fields.append(fields[0] | {"name": "nowhere"}))
    assert by_id(rows_of(stoker.open(tmp_path))) == by_id(scanned(tmp_path).to_pylist())
    assert stoker.open(tmp_path, columns=["score", "id"]).fill_null(-1)[:]["score"].tolist() == [-1, 5]
    assert stoker.open(tmp_path, columns=["meta.b"])[:]["meta.b"] == [None, "new"]
    assert stoker.open(tmp_path, version=0).columns == ["id", "meta"]


@pytest.mark.parametrize("mapping", ["name", "id"])
def test_columns_may_be_renamed_and_dropped_and_added_again(tmp_path, mapping):
    table = pa.table({"id": [0, 1], "p": [1, 2], "q": [3, 4], "s": [{"a": 5, "b": 6}, None], "gone": ["x", "y"]})
    table = table.append_column("m", pa.array([[("k", {"v": 7})], []], pa.map_(pa.string(), pa.struct({"v": "i8"}))))
    write(tmp_path, table, configuration={"delta.columnMapping.mode": mapping})

    def alter(fields):
        fields[1]["name"], fields[2]["name"] = "q", "p"
        fields[5]["type"]["valueType"]["fields"][0]["name"] = "w"
        (inner := fields[3]["type"]["fields"]).pop(0)
        inner[0]["name"] = "a"
        fields[4]["metadata"] = {"delta.columnMapping.id": 99, "delta.columnMapping.physicalName": "col-new"}

    change_schema(tmp_path, alter, **{"delta.columnMapping.maxColumnId": "99"})
    found = rows_of(stoker.open(tmp_path))
    assert found == by_id(scanned(tmp_path).to_pylist())
    assert found[0] == {"id": 0, "q": 1, "p": 3, "s": {"a": 6}, "gone": None, "m": [("k", {"w": 7})]}


def test_a_file_is_read_in_the_tables_types_and_may_lie_elsewhere(tmp_path):
    times = [datetime(9999, 12, 31, tzinfo=UTC)]
    path = write(tmp_path / "table", pa.table({"id": [0], "at": times}))
    for number, options in ((1, {"use_deprecated_int96_timestamps": True}), (2, {"coerce_timestamps": "ms"})):
        other = tmp_path / f"other {number}.parquet"
        pq.write_table(pa.table({"at": times, "ID": pa.array([number], "i4")}), other, store_schema=False, **options)
        add = {"path": f"file://{quote(str(other))}", "size": other.stat().st_size, "stats": None}
        commit(path, {"add": actions(path, "add")[0] | add})
    found = stoker.open(path)[:]
    assert sorted(found["id"]) == [0, 1, 2] and found["id"].dtype == np.int64
    assert found["at"].tolist() == [datetime(9999, 12, 31)] * 3


def test_a_dataset_stays_at_its_version_and_a_state_names_it(tmp_path):
    data = stoker.open(path := write(tmp_path / "table", rows(0, 40).select(["id"])))
    with stoker.Loader(data, 8, shuffle=True) as loader:
        batches = iter(loader)
        next(batches)
        state = loader.state_dict()
        DeltaTable(path).delete("id < 30")
        DeltaTable(path).create_checkpoint()
        rest = [batch["id"].tolist() for batch in batches]
    assert data[:]["id"].tolist() == [*range(40)] and stoker.open(path)[:]["id"].tolist() == [*range(30, 40)]
    with pytest.raises(stoker.StateError, match="version 0 of the table, and this is version 1; open it with version="):
        stoker.Loader(stoker.open(path), 8, shuffle=True).load_state_dict(state)
    with stoker.Loader(stoker.open(shutil.copytree(path, tmp_path / "copy"), version=0), 8, shuffle=True) as loader:
        loader.load_state_dict(state)
        assert [batch["id"].tolist() for batch in loader] == rest
    DeltaTable(path).vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(FileNotFoundError, match="Version 0 of the table needs a file that a vacuum may have removed"):
        stoker.open(path, version=0)


def test_a_table_without_rows_keeps_its_columns(tmp_path):
    DeltaTable(write(tmp_path, rows(0, 5))).delete()
    check_table(stoker.open(tmp_path), scanned(tmp_path))


def test_tables_are_found_in_folders_and_lists(tmp_path):
    first, second = (
        write(tmp_path / name, rows(at, at + 3), partition_by=["city"]) for name, at in (("t1", 0), ("t10", 3))
    )
    for paths, halves in ((tmp_path, [0, 1]), (tmp_path / "t*", [0, 1]), ([second, first], [1, 0])):
        assert (stoker.open(paths)[:]["id"] // 3).tolist() == np.repeat(halves, 3).tolist()
    for path, format in ((first / "**/*.parquet", None), (first / "city=007", None), (first, "parquet")):
        with pytest.raises(DataError, match="t1 is a Delta table.*open the table's folder"):
            stoker.open(path, format=format)


@pytest.mark.parametrize("feature", ["typeWidening", "futureThing"])
def test_a_feature_that_is_not_supported_is_refused_by_name(tmp_path, feature):
    commit(write(tmp_path, rows(0, 3)), protocol(feature))
    with pytest.raises(DataError, match=f"(?i){feature}"):
        stoker.open(tmp_path)
    assert len(stoker.open(tmp_path, version=0)) == 3


def test_a_variant_column_is_refused_and_the_others_are_read(tmp_path):
    commit(write(tmp_path, rows(0, 3)), protocol("variantType"))
    change_schema(tmp_path, lambda fields: fields.append(fields[0] | {"name": "v", "type": "variant"}))
    with pytest.raises(DataError, match="column 'v' of .* needs the feature variantType"):
        stoker.open(tmp_path)
    assert stoker.open(tmp_path, columns=["id"])[:]["id"].tolist() == [0, 1, 2]


def test_bad_input(tmp_path):
    (file,) = write(tmp_path, rows(0, 3)).glob("*.parquet")
    with pytest.raises(DataError, match="cannot read version 5 of the Delta table"):
        stoker.open(tmp_path, version=5)
    with pytest.raises(TypeError, match="version must be an integer"):
        stoker.open(tmp_path, version="latest")
    with pytest.raises(ValueError, match="no column 'txet'; did you mean 'text'"):
        stoker.open(tmp_path, columns=["txet"])
    with pytest.raises(DataError, match="is a file, and a Delta table is a folder"):
        stoker.open(file, format="delta")
    pq.write_table(rows(0, 2), file)
    with pytest.raises(DataError, match="bytes, and the table's log says"):
        stoker.open(tmp_path)
    (tmp_path / "_delta_log" / f"{1:020}.json").write_text('{"add": ')
    with pytest.raises(DataError, match="cannot read the latest version"):
        stoker.open(tmp_path)


def test_other_processes_read_it(tmp_path):
    delete_rows(write(tmp_path, rows(0, 40)), lambda count: [1])
    code = """
        import os, sys, stoker
        data = stoker.open(sys.argv[1], columns=["id"])
        with stoker.Loader(data.map(dict), 8, workers=stoker.Processes(1)) as loader:
            print(sum(batch["id"].sum() for batch in loader), flush=True)
        if not os.fork():
            print(data[:]["id"].sum())
            try:
                stoker.open(sys.argv[1])
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    first, second, refusal = run_python(code, tmp_path).splitlines()
    assert first == second == "779" and '"spawn"' in refusal
