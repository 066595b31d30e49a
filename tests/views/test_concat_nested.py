"""Nested lists that are even in one dataset and uneven in another."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker

UNEVEN = [[[1], [2, 3]], None, []]


def opened(path, values):
    pq.write_table(pa.table({"x": values, "n": range(len(values))}), path)
    return stoker.open(path)


@pytest.mark.parametrize("even", [[[[4, 5]], [[6, 7]]], [[[4, 5]], [[6, 7], [8, 9]], []]])
@pytest.mark.parametrize("step", [1, -1])
def test_together_they_are_lists_as_when_the_files_are_opened_together(tmp_path, even, step):
    columns = [even, UNEVEN][::step]
    parts = [opened(tmp_path / f"{number}.parquet", values) for number, values in enumerate(columns)]
    data, expected = stoker.concat(parts), [*columns[0], *columns[1]]
    assert parts[0].schema != parts[1].schema and data.schema == stoker.open(tmp_path).schema
    assert data[:]["x"] == data.select("x")[:]["x"] == expected
    assert [data[row]["x"] for row in range(len(data))] == expected
    for shuffle in (True, stoker.Shuffle(mode="blocks")):
        rows = [row for batch in stoker.Loader(data, 2, shuffle=shuffle) for row in batch["x"]]
        assert sorted(map(repr, rows)) == sorted(map(repr, expected))
    assert all(row in expected for batch in stoker.Loader(stoker.mix(parts, [1, 1]), 2) for row in batch["x"])


@pytest.mark.parametrize("others", [["a", "b"], [[["a"]], [["b"]]], [[[[1], []]], [[[2]]]], [{"a": 1}, None]])
def test_other_objects_are_still_refused(tmp_path, others):
    even = stoker.from_arrays({"x": np.zeros((2, 1, 2), np.int64), "n": np.arange(2)})
    with pytest.raises(stoker.DataError, match=r"column 'x' is int64\[1, 2\] in .* and object"):
        stoker.concat([even, opened(tmp_path / "a.parquet", others)])


def test_a_null_row_stays_null(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"x": [[4, 5]], "n": 0}\n{"x": null, "n": 1}\n{"x": [], "n": 2}\n')
    data = stoker.concat([stoker.open(tmp_path / "a.jsonl"), opened(tmp_path / "b.parquet", UNEVEN)])
    assert data[:]["x"] == [[[4, 5]], None, [], *UNEVEN]
