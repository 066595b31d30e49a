"""Splits by class and by group."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker


def table(**columns):
    return stoker.from_arrays(columns).with_index("row")


def rows_of(parts):
    return [part.select("row")[:]["row"] for part in parts]


def assert_partition(rows, count):
    assert sorted(np.concatenate(rows).tolist()) == list(range(count))
    assert all((np.diff(part) > 0).all() for part in rows)


def assert_whole_groups(rows, groups):
    assert sum(len(set(groups[part].tolist())) for part in rows) == len(set(groups.tolist()))


@pytest.mark.parametrize("seed", range(60))
def test_each_part_has_its_share_of_each_class_to_within_a_row(seed):
    random = np.random.default_rng(seed)
    count, kinds = int(random.integers(1, 300)), int(random.integers(1, 60))
    labels = random.choice(kinds, count, p=random.dirichlet(np.full(kinds, 0.5)))
    sizes = random.multinomial(count, random.dirichlet(np.ones(random.integers(1, 7)))).tolist()
    rows = rows_of(table(y=labels).split(sizes, stratify="y", seed=seed, shuffle=bool(seed % 4)))
    assert_partition(rows, count)
    assert list(map(len, rows)) == sizes
    for part in rows:
        share = np.bincount(labels, minlength=kinds) * len(part) / count
        assert (np.abs(np.bincount(labels[part], minlength=kinds) - share) < 1).all()


@pytest.mark.parametrize("seed", range(30))
def test_no_group_is_on_two_sides_and_no_part_is_empty(seed):
    random = np.random.default_rng(seed)
    groups = random.permutation(np.repeat(np.arange(kinds := random.integers(3, 25)), random.zipf(1.6, kinds) % 99 + 1))
    data = table(g=groups, y=random.integers(0, 3, len(groups)))
    rows = rows_of(data.split([0.8, 0.1, 0.1], groups="g", stratify="y" if seed % 2 else None, seed=seed))
    assert_partition(rows, len(groups))
    assert_whole_groups(rows, groups)
    assert all(map(len, rows))


def test_uneven_groups_come_near_the_sizes_and_differ_by_seed():
    groups = np.repeat(np.arange(40), np.random.default_rng(0).integers(1, 200, 40))
    tests = [rows_of(table(g=groups).split([0.8, 0.2], groups="g", seed=seed))[1] for seed in (0, 0, 1, 2)]
    assert all(abs(len(test) / len(groups) - 0.2) < 0.005 for test in tests)
    assert np.array_equal(tests[0], tests[1]) and len({test.tobytes() for test in tests}) == 3


@pytest.mark.parametrize("mixed", [False, True])
def test_groups_and_classes_together(mixed):
    random = np.random.default_rng(1)
    groups = np.repeat(np.arange(200), random.integers(1, 30, 200))
    rates = np.where(random.random(200) < 0.1, 0.7, 0.01)
    labels = (random.random(len(groups)) < rates[groups]) if mixed else (rates > 0.5)[groups]
    rows = rows_of(table(g=groups, y=labels).split([0.6, 0.2, 0.2], groups="g", stratify="y"))
    assert_whole_groups(rows, groups)
    for part, size in zip(rows, [0.6, 0.2, 0.2], strict=True):
        assert abs(len(part) / len(groups) - size) < 0.01 and abs(labels[part].mean() - labels.mean()) < 0.01


def test_many_small_classes_of_whole_groups_fill_a_small_part():
    groups = np.arange(18_000) // 2
    rows = rows_of(table(g=groups, y=groups // 3).split([0.9, 0.1], groups="g", stratify="y"))
    assert abs(len(rows[1]) - 1800) <= 20


def test_without_shuffle_the_first_come_first():
    data = table(y=list("abababab"), g=[7, 7, 3, 3, 9, 9, 1, 1])
    for by in ({"stratify": "y"}, {"groups": "g"}):
        assert [rows.tolist() for rows in rows_of(data.split([6, 2], shuffle=False, **by))] == [[*range(6)], [6, 7]]
    with pytest.raises(ValueError, match="leave a part with no rows"):
        data.split([7, 1], groups="y", shuffle=False)


def test_text_nulls_and_several_columns_are_classes():
    data = table(a=["x", None] * 20, b=[1, 1, None, None] * 10, c=[0.5, np.nan] * 20)
    for by, period in (("a", 2), ("c", 2), (["a", "b"], 4)):
        assert np.bincount(rows_of(data.split([32, 8], stratify=by))[1] % period).tolist() == [8 // period] * period


@pytest.mark.parametrize("by", [{"stratify": "y"}, {"groups": "g"}, {"stratify": "y", "groups": "g"}])
def test_the_parts_do_not_depend_on_the_order_of_a_list_and_share_their_codes(by, tmp_path):
    paths = [tmp_path / f"{number}.parquet" for number in range(3)]
    for number, path in enumerate(paths):
        rows = np.arange(50) + 50 * number
        pq.write_table(pa.table({"row": rows, "y": rows % 3, "g": [f"g{row // 7}" for row in rows]}), path)
    one, other = (stoker.open(files).split([0.7, 0.3], **by) for files in (paths, paths[::-1]))
    assert [sorted(rows) for rows in rows_of(one)] == [sorted(rows) for rows in rows_of(other)]
    assert one[0].encode("g").vocabulary("g") == one[1].encode("g").vocabulary("g") == stoker.open(paths).distinct("g")


def test_labels_agree_between_the_batches_of_the_scan():
    groups = np.arange(150_000) % 11
    assert_whole_groups(rows_of(table(g=groups).split([0.5, 0.5], groups="g")), groups)


def test_a_column_that_a_map_makes():
    data = table(x=np.arange(100)).map(lambda batch: batch | {"big": batch["x"] >= 90})
    assert data.split([0.7, 0.3], stratify="big")[1][:]["big"].sum() == 3


@pytest.mark.parametrize("names", [np.arange(60) // 10, [f"e{row // 10}" for row in range(60)]])
def test_windows_split_by_their_episode_share_no_row(names):
    windows = table(episode=names).sliding(4, by="episode")
    train, test = rows_of(windows.split([0.5, 0.5], groups="episode"))
    assert train.shape == test.shape == (21, 4) and not np.intersect1d(train, test).size


def test_windows_that_would_leak_are_refused(tmp_path):
    data = table(episode=np.arange(60) // 10)
    firsts = data.sliding(4).map(lambda batch: batch | {"episode": batch["episode"][:, 0]})
    for windows in (firsts, firsts.cache(tmp_path, key="v1")):
        for by in ("groups", "stratify"):
            with pytest.raises(ValueError, match="these rows overlap"):
                windows.split([0.5, 0.5], **{by: "episode"})
    with pytest.raises(stoker.DataError, match="split before sliding"):
        data.sliding(4).split([0.5, 0.5], groups="episode")


def test_bad_arguments():
    data = table(y=np.arange(300) / 7, g=[1, None, 2] * 100, one=[0] * 300, ids=[[1], [1, 2], []] * 100)
    for by, error, words in [
        ({"stratify": "z"}, ValueError, "no column 'z'"),
        ({"stratify": np.zeros(300)}, TypeError, "name of a column"),
        ({"stratify": "y"}, ValueError, "300 different values.*bins"),
        ({"stratify": "ids"}, stoker.DataError, "several values"),
        ({"groups": "g"}, stoker.DataError, "null in row 1 .*fill_null"),
        ({"groups": "one"}, ValueError, "only 1 group,"),
        ({"groups": ["g", "one"]}, ValueError, "one column"),
        ({"stratify_by_column": "g"}, TypeError, "stratify=column"),
    ]:
        with pytest.raises(error, match=words):
            data.split([0.5, 0.5], **by)
    assert list(map(len, data.take(slice(0)).split([0.5, 0.5], groups="g", stratify="y"))) == [0, 0]


def test_windows_at_offsets_split_by_episode_only_if_they_stay_inside_one():
    data, offsets = table(episode=np.arange(60) // 10, ahead=np.arange(60)), {"row": [-1, 0], "ahead": [3]}
    parts = data.sliding(offsets=offsets, by="episode").split([0.5, 0.5], groups="episode")
    assert not np.intersect1d(*(np.hstack([part[:]["row"], part[:]["ahead"]]) for part in parts)).size
    with pytest.raises(ValueError, match="these rows overlap"):
        data.sliding(offsets=offsets).split([0.5, 0.5], groups="episode")
