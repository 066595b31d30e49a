"""The arguments of `mix`: names, and shares that count items."""

import numpy as np
import pytest

import stoker


def documents(source, count, longest):
    lengths = np.random.default_rng(source).integers(1, longest, count)
    return stoker.from_arrays({"input_ids": [np.full(length, source) for length in lengths]})


@pytest.mark.parametrize("named", [False, True])
def test_by_makes_shares_count_items(named):
    short = documents(1, 3000, 10)
    weighted = short.resample(short[:]["input_ids"].lengths ** 2, length=40)
    parts, weights = [weighted, documents(2, 300, 60), documents(3, 40, 900)], [60, 30, 10]
    if named:
        parts, weights = (dict(zip("zyx", values, strict=True)) for values in (parts, weights))
    data = stoker.mix(parts, weights, by="input_ids", length=20_000)
    loader = stoker.Loader(data, stoker.Packed("input_ids", 1024, 8), shuffle=True)
    counts = sum(np.bincount(batch["input_ids"].ravel(), minlength=4) for batch in loader)[1:]
    np.testing.assert_allclose(counts / counts.sum(), [0.6, 0.3, 0.1], atol=0.01)


def test_packing_does_not_measure_the_parts_again():
    rows = []
    parts = [
        documents(source, 50, 9).map(lambda batch: rows.append(len(batch["input_ids"])) or batch) for source in (1, 2)
    ]
    data = stoker.mix(parts, [1, 1], by="input_ids")
    measured = sum(rows)
    assert len(stoker.Loader(data, stoker.Packed("input_ids", 16, 2), shuffle=True))
    assert sum(rows) == measured >= 100


def test_the_order_of_the_dicts_does_not_matter_and_no_weight_leaves_a_part_out():
    a, b, c = (stoker.from_arrays({"id": first + np.arange(20)}) for first in (0, 100, 200))
    one, other = (
        stoker.mix({"a": a, "b": b}, {"b": 1, "a": 3}),
        stoker.mix({"c": c, "b": b, "a": a}, {"a": 3, "b": 1, "c": 0}),
    )
    assert one[:]["id"].tolist() == other[:]["id"].tolist()
    assert (one[:]["id"] < 100).sum() == 30


@pytest.mark.parametrize(
    ("names", "weights", "options", "error", "match"),
    [
        ("ab", [1, 1], {}, TypeError, "two dicts with the same names"),
        ("ab", {"a": 1}, {}, ValueError, "give each part a weight"),
        ("ab", {"a": 1, "b": -1}, {}, ValueError, "weight of part 'b' is -1"),
        ("ab", {"a": 1, "b": "1"}, {}, TypeError, "weight of part 'b' must be a number"),
        ([1], {1: 1}, {}, TypeError, "must be strings"),
        ("a", {"a": 1}, {"by": "tokens"}, ValueError, "tokens"),
    ],
)
def test_bad_arguments_are_named(names, weights, options, error, match):
    with pytest.raises(error, match=match):
        stoker.mix(dict.fromkeys(names, documents(1, 5, 9)), weights, **options)


def test_a_part_without_a_length_takes_the_length_of_the_mix():
    parts = [documents(1, 5, 9).stream(), documents(2, 5, 9)]
    with pytest.raises(TypeError):
        len(stoker.mix(parts, [1, 1]))
    with pytest.raises(ValueError, match="leave length= out"):
        stoker.mix(parts, [1, 1], length=5)
