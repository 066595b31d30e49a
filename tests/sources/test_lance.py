"""Lance tables, against pylance's own rows."""

import pickle
import shutil
from datetime import timedelta

import lance
import numpy as np
import pyarrow as pa
import pytest
from lance.arrow import bfloat16_array

import stoker
from stoker import DataError
from tests.support import corpus, decode_ratio, epoch_on_ranks, run_python
from tests.table_checks import check_table, is_coded, rows_of, source_of


def rows(start, stop):
    ids = range(start, stop)
    return pa.table(
        {
            "id": ids,
            "tokens": pa.array([[row] * (row % 4) for row in ids], pa.list_(pa.int32())),
            "x": pa.array([[row, row / 2] for row in ids], pa.list_(pa.float32(), 2)),
            "a text": [f"row {row % 7}" for row in ids],
            "meta": [{"a": row, "b": str(row)} for row in ids],
        }
    )


def ids(data):
    return data[:]["id"].tolist()


def test_a_table_that_an_early_lance_wrote():
    path = corpus("lance/with_deletions")
    check_table(stoker.open(path), lance.dataset(path).to_table())
    check_table(stoker.open(path, version=1), lance.dataset(path, 1).to_table())


@pytest.mark.parametrize("seed", range(4))
def test_only_live_rows_are_read(tmp_path, monkeypatch, seed):
    chance = np.random.default_rng(seed)
    monkeypatch.setattr("stoker.sources.lance.source._MOST_BLOCK_BYTES", int(chance.integers(10_000, 40_000)))
    options = {"data_storage_version": ["2.0", "stable"][seed % 2], "enable_stable_row_ids": seed > 1}
    table = lance.write_dataset(rows(0, 300), tmp_path, max_rows_per_file=int(chance.integers(40, 200)), **options)
    table.delete(f"id IN {tuple(chance.choice(300, 50).tolist())} OR id BETWEEN 100 AND {chance.integers(100, 200)}")
    table.update({"id": "id + 1000"}, "id % 11 = 0")
    check_table(stoker.open(tmp_path), table.to_table())


def test_columns_may_be_added_renamed_cast_and_dropped(tmp_path):
    table = lance.write_dataset(rows(0, 20), tmp_path)
    table.add_columns({"twice": "id * 2"})
    table.alter_columns({"path": "x", "name": "y"}, {"path": "id", "data_type": pa.int32()})
    table.drop_columns(["tokens"])
    check_table(stoker.open(tmp_path), table.to_table())
    table.add_columns(pa.field("empty", pa.int32()))
    assert rows_of(stoker.open(tmp_path)) == table.to_table().to_pylist()


@pytest.mark.parametrize("wanted", [np.arange(3000), np.array([2999, 0, 2999])], ids=["scanned", "taken"])
def test_inner_fields_codes_and_lances_own_types(tmp_path, wanted):
    halves = (np.arange(6000) % 200 / 4).astype(np.float32)
    table = rows(0, 3000).append_column("half", pa.FixedSizeListArray.from_arrays(bfloat16_array(halves), 2))
    table = table.append_column("grid", pa.FixedShapeTensorArray.from_numpy_ndarray(halves.reshape(-1, 2, 1)))
    lance.write_dataset(table, tmp_path, max_rows_per_file=1000)
    found = stoker.open(tmp_path, columns=["meta.a", "half", "grid", "meta.b"])[wanted]
    assert found["meta.a"].tolist() == wanted.tolist() and found["meta.b"] == list(map(str, wanted))
    np.testing.assert_array_equal(found["half"], halves.reshape(-1, 2)[wanted], strict=True)
    np.testing.assert_array_equal(found["grid"], halves.reshape(-1, 2, 1)[wanted], strict=True)
    assert is_coded(stoker.open(tmp_path), "a text", wanted)


@pytest.mark.parametrize("storage", ["2.1", "2.2"])
def test_a_blob_is_its_bytes(tmp_path, storage):
    blobs = [bytes([row]) * (1 + 3000 * row) for row in range(12)]
    marked = pa.schema([pa.field("blob", pa.large_binary(), metadata={"lance-encoding:blob": "true"})])
    table = pa.table([blobs], schema=marked) if storage == "2.1" else pa.table({"blob": lance.blob_array(blobs)})
    lance.write_dataset(table, tmp_path, data_storage_version=storage).delete("_rowid = 3")
    check_table(stoker.open(tmp_path), pa.table({"blob": blobs[:3] + blobs[4:]}))


def test_nested_lists_are_arrays_if_the_live_rows_are_even(tmp_path):
    columns = {"grid": [[[1, 2]], [[3]], [[4, 5]]], "path": [[[1, 2]], [], [[3, 4], [5, 6]]]}
    (table := lance.write_dataset(pa.table({"id": [0, 1, 2], **columns}), tmp_path)).delete("id = 1")
    for _ in ("found", "remembered"):
        check_table(data := stoker.open(tmp_path), table.to_table())
        assert [field.shape for field in data.schema.values()] == [(), (1, 2), (None, 2)]
    assert stoker.open(tmp_path, version=1)[:]["grid"] == columns["grid"]


def test_a_shuffled_epoch_decodes_each_row_once_in_blocks_of_the_size_that_they_claim(tmp_path):
    texts = ["x" * (row % 2 * 1000) for row in range(20_000)]
    lance.write_dataset(pa.table({"id": range(20_000), "text": texts}), tmp_path)
    data = stoker.open(tmp_path)
    assert 0.9 < source_of(data).block_bytes["text"].sum() / sum(map(len, texts)) < 1.3
    seen, stats = epoch_on_ranks(data, 500, 1, "id", shuffle=stoker.Shuffle(mode="blocks"))
    assert sorted(seen) == [*range(20_000)] and decode_ratio(stats) < 1.2


def test_a_dataset_stays_at_its_version_and_a_state_names_it(tmp_path):
    table = lance.write_dataset(rows(0, 40).select(["id"]), path := tmp_path / "table")
    table.tags.create("first", 1)
    with stoker.Loader(data := stoker.open(path), 8, shuffle=True) as loader:
        batches = iter(loader)
        next(batches)
        state = loader.state_dict()
        table.delete("id < 30")
        table.optimize.compact_files()
        rest = [batch["id"].tolist() for batch in batches]
    assert ids(pickle.loads(pickle.dumps(data))) == [*range(40)] and ids(stoker.open(path)) == [*range(30, 40)]
    with pytest.raises(stoker.StateError, match=f"version 1 of the table, and this is version {table.version}"):
        stoker.Loader(stoker.open(path), 8, shuffle=True).load_state_dict(state)
    copy = stoker.open(shutil.copytree(path, tmp_path / "copy"), version="first")
    with stoker.Loader(copy, 8, shuffle=True) as loader:
        loader.load_state_dict(state)
        assert [batch["id"].tolist() for batch in loader] == rest
    table.tags.delete("first")
    table.cleanup_old_versions(timedelta(0))
    with pytest.raises(DataError, match="version 1 of .* cannot be read .* if it was cleaned up"):
        pickle.loads(pickle.dumps(data))[:]


def test_a_copy_refuses_another_table_at_the_same_path(tmp_path):
    lance.write_dataset(rows(0, 3), path := tmp_path / "table")
    pickled = pickle.dumps(stoker.open(path))
    shutil.rmtree(path)
    lance.write_dataset(rows(3, 6), path)
    with pytest.raises(DataError, match="was replaced by another table"):
        pickle.loads(pickled)[:]


def test_a_table_without_rows_keeps_its_columns(tmp_path):
    (table := lance.write_dataset(rows(0, 5), tmp_path)).delete("true")
    check_table(stoker.open(tmp_path), table.to_table())


def test_tables_are_found_in_folders_and_lists(tmp_path):
    for name, start in (("train.lance", 0), ("test.lance", 2)):
        lance.write_dataset(rows(start, start + 2), tmp_path / name)
    assert ids(stoker.open([tmp_path / "train.lance", tmp_path / "test.lance"])) == [0, 1, 2, 3]
    assert ids(stoker.open(tmp_path, split="test")) == [2, 3]


def test_a_folder_with_other_versions_is_no_lance_table(tmp_path):
    (tmp_path / "_versions").mkdir()
    for name in ("a.npy", "_versions/a.npy"):
        np.save(tmp_path / name, [1])
    assert len(stoker.open(tmp_path)) == 1


def test_bad_input(tmp_path):
    lance.write_dataset(rows(0, 3), tmp_path)
    (file,) = tmp_path.glob("data/*")
    for version in (5, "nope"):
        with pytest.raises(DataError, match=f"cannot read version {version!r} of the table"):
            stoker.open(tmp_path, version=version)
    with pytest.raises(ValueError, match="no column 'tokns'; did you mean 'tokens'"):
        stoker.open(tmp_path, columns=["tokns"])
    with pytest.raises(DataError, match="is a file, and a Lance table is a folder"):
        stoker.open(file, format="lance")
    file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(DataError, match="version 1 of .* cannot be read"):
        stoker.open(tmp_path, columns=["id"])[:]


def test_processes_read_it_and_a_forked_child_says_to_spawn(tmp_path):
    lance.write_dataset(rows(0, 40), tmp_path).delete("id = 1")
    code = """
        import os, sys, stoker
        data = stoker.open(sys.argv[1], columns=["id"])
        with stoker.Loader(data.map(dict), 8, workers=stoker.Processes(1)) as loader:
            print(sum(batch["id"].sum() for batch in loader), flush=True)
        if not os.fork():
            try:
                data[:]
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        next(iter(stoker.Loader(data, 1, shuffle=True, epochs=None)))
    """
    total, refusal = run_python(code, tmp_path).splitlines()
    assert total == "779" and '"spawn"' in refusal
