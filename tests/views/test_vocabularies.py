"""One code means one thing, in every part of a dataset."""

import pytest

import stoker
from stoker import DataError
from tests.sources.finding.support import write

CITIES = stoker.from_arrays({"city": ["Lima", "Oslo", "Pune", "Oslo", "Pune", "Pune"], "n": range(6)})


def upper(batch):
    return batch | {"city": [city.upper() for city in batch["city"]]}


@pytest.mark.parametrize(
    "view",
    [
        lambda part: part,
        lambda part: part.select("city"),
        lambda part: part.map(upper),
        lambda part: part.split([2, 1], shuffle=False)[0],
        lambda part: stoker.concat([part, part]),
        lambda part: stoker.zip([part.select("n"), part.select("city")]),
    ],
)
def test_the_parts_of_a_split_share_their_codes(view):
    encoded = view(CITIES.split([3, 3], shuffle=False)[1]).encode("city")
    assert encoded[:2]["city"].tolist() == [1, 2]
    assert [city.title() for city in encoded.vocabulary("city")] == ["Lima", "Oslo", "Pune"]


def test_other_subsets_keep_their_own_codes_and_a_cached_part_needs_values(tmp_path):
    for subset in (CITIES.take([3, 4]), CITIES.where(lambda batch: batch["n"] > 2, "n")):
        assert subset.encode("city").vocabulary("city") == ["Oslo", "Pune"]
    test = CITIES.split([3, 3], shuffle=False)[1]
    with pytest.raises(ValueError, match="encode before cache, or pass values="):
        test.cache(tmp_path).encode("city")
    assert test.encode("city").cache(tmp_path).select("city").vocabulary("city") == ["Lima", "Oslo", "Pune"]


def test_a_vocabulary_follows_its_column_and_can_be_given_to_encode():
    data = CITIES.encode("city", {"Pune": 7, "Oslo": 3}, unknown=0).rename({"city": "town"}).take([1, 2])
    assert data.vocabulary("town") == {"Pune": 7, "Oslo": 3}
    assert CITIES.take([1, 2]).encode("city", data.vocabulary("town"))[:]["city"].tolist() == [3, 7]
    with pytest.raises(ValueError, match="'n' has no vocabulary; those that have are 'town'"):
        data.vocabulary("n")


@pytest.mark.parametrize("join", [stoker.concat, lambda parts: stoker.mix(parts, [1, 1])])
@pytest.mark.parametrize("view", [lambda part: part, lambda part: part.map(dict), lambda p: p.stack("x", p.columns)])
def test_parts_whose_codes_differ_are_not_joined(join, view):
    halves = CITIES.take([0, 1]), CITIES.take([1, 2])
    with pytest.raises(
        DataError, match="'city' stands for 'Lima', 'Oslo' in dataset 0 and for 'Oslo', 'Pune'.*values="
    ):
        join([view(half.encode("city")) for half in halves])
    assert len(join([view(half.encode("city", ["Lima", "Oslo", "Pune"])) for half in halves])) == 4


def test_classes_that_differ_are_not_joined_unless_a_map_has_renumbered_them(tmp_path):
    for name in ("pets/cat", "pets/dog", "birds/hen", "birds/owl"):
        write(tmp_path / name / "0.png")
    pets, birds = stoker.open(tmp_path / "pets"), stoker.open(tmp_path / "birds")
    with pytest.raises(DataError, match="classes="):
        stoker.concat([pets, birds])
    shifted = birds.map(lambda batch: batch | {"label": batch["label"] + 2})
    assert stoker.concat([pets, shifted])[:]["label"].tolist() == [0, 1, 2, 3]
    assert len(stoker.concat([pets.select("image"), birds.select("image")])) == 4


def test_a_part_that_is_zipped_with_other_rows_needs_values():
    both = stoker.zip([CITIES.split([3, 3], shuffle=False)[1], stoker.from_arrays({"score": [1, 2, 3]})])
    with pytest.raises(ValueError, match="zip before split.*values="):
        both.encode("city")
    assert both.encode("city", CITIES.distinct("city"))[:]["city"].tolist() == [1, 2, 2]
