import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker import DataError, Loader, Pad, Ragged


def only(data, pad, batch_size=8, **options):
    (batch,) = Loader(data, batch_size, collate_fn=pad, **options)
    return batch


@given(
    st.lists(st.lists(st.integers(1, 99), max_size=9), min_size=1, max_size=40),
    st.integers(1, 6),
    st.sampled_from([{}, {"multiple_of": 4}, {"length": 9}, {"length": 3, "truncate": True}]),
    st.sampled_from(["left", "right"]),
    st.booleans(),
    st.booleans(),
)
def test_padding_equals_a_loop(sequences, batch_size, options, side, fill_batch, by_row):
    rows = [{"x": sequence, "y": number + 1} for number, sequence in enumerate(sequences)]
    pad = Pad(-7, columns="x", side=side, mask=True, lengths=True, fill_batch=fill_batch, **options)
    for step, batch in enumerate(Loader(rows if by_row else stoker.from_arrays(rows), batch_size, collate_fn=pad)):
        real = rows[step * batch_size :][:batch_size]
        filled = real + [{"x": [], "y": 0}] * (batch_size - len(real)) * fill_batch
        multiple = options.get("multiple_of", 1)
        width = options.get("length") or -(-max(len(row["x"]) for row in real) // multiple) * multiple
        kept = [row["x"][:width] for row in filled]
        gaps = [[-7] * (width - len(x)) for x in kept]
        want = [gap + x if side == "left" else x + gap for x, gap in zip(kept, gaps, strict=True)]
        assert {name: column.tolist() for name, column in batch.items()} == {
            "x": want,
            "y": [row["y"] for row in filled],
            "x_mask": [[item != -7 for item in x] for x in want],
            "x_length": list(map(len, kept)),
        } | ({"valid": [row["y"] > 0 for row in filled]} if fill_batch else {})


@pytest.fixture
def pairs():
    return stoker.from_arrays({"ids": [[1, 2], [3]], "labels": [[4, 5], [6]], "name": ["a", "b"]})


def test_values_and_names_by_column(pairs):
    batch = only(pairs, Pad({"labels": -100}, mask={"ids": "attention_mask"}, lengths={"labels": "n"}))
    assert list(batch) == ["ids", "labels", "name", "attention_mask", "n"]
    assert batch["ids"].tolist() == [[1, 2], [3, 0]] and batch["labels"].tolist() == [[4, 5], [6, -100]]


@pytest.mark.parametrize("output", ["numpy", "torch"])
def test_columns_outside_columns_stay_ragged(pairs, output):
    batch = only(pairs, Pad(columns=["ids"], fill_batch=True), 3, output=output)
    assert type(batch["labels"]) is Ragged and batch["labels"].tolist() == [[4, 5], [6], []]
    assert torch.is_tensor(batch["labels"].values) == (output == "torch")
    assert batch["labels"].lengths.tolist() == [2, 1, 0] and batch["name"] == ["a", "b", None]


def test_rows_that_are_even_by_chance_still_get_their_mask_and_an_image_is_left_alone():
    rows = [{"ids": [1, 2], "image": np.ones((3, 5, 5), np.uint8)}] * 2
    for data in (rows, stoker.Dataset(rows).map(dict), stoker.Dataset(rows).rename({"ids": "x"}).rename({"x": "ids"})):
        batch = only(data, Pad(mask=True, multiple_of=4))
        assert {name: value.shape for name, value in batch.items()} == {
            "ids": (2, 4),
            "image": (2, 3, 5, 5),
            "ids_mask": (2, 4),
        }


def test_options_reach_stored_sequences_that_are_all_of_one_length():
    data = stoker.from_arrays({"ids": [[1, 2], [3, 4]], "x": np.ones((2, 2))})
    batch = only(data, Pad(mask=True, length=3))
    assert batch["ids_mask"].tolist() == [[True, True, False]] * 2 and batch["x"].shape == (2, 2)
    with pytest.warns(stoker.StokerWarning, match="change nothing"):
        only(data.select("x"), Pad(length=3))


def test_columns_that_go_with_the_tokens_stay_aligned_with_them():
    batch = only([{"ids": [1, 2], "on": [True, True], "weight": [0.5, 0.5], "x": [0.5]}], Pad(multiple_of=4))
    assert [column.shape[1] for column in batch.values()] == [4, 4, 4, 1]


@pytest.mark.parametrize("prefetch", [1, 64])
def test_a_missing_image_changes_only_its_own_batch(prefetch):
    images = [None if row == 200 else np.ones((1 + row % 2, 1 + row % 3)) for row in range(400)]
    batches = Loader(stoker.from_arrays({"image": images}), 4, prefetch=prefetch, output="torch")
    assert [step for step, batch in enumerate(batches) if not torch.is_tensor(batch["image"])] == [50]


def test_nested_rows_are_still_padded_after_a_change_of_columns():
    batch = only(stoker.Dataset([{"a": {"x": [1]}}, {"a": {"x": [1, 2]}}]).with_index(), Pad())
    assert batch["a"]["x"].tolist() == [[1, 0], [1, 2]] and batch["index"].tolist() == [0, 1]


def test_a_list_of_arrays_is_the_parts_of_a_row_whatever_their_lengths():
    source, target = only([[np.ones(2), np.ones(2)], [np.ones(1), np.ones(3)], [np.ones(1), np.ones(1)]], Pad())
    assert source.shape == (3, 2) and target.shape == (3, 3)


def test_frames_are_padded_on_their_first_axis_and_images_on_all():
    rows = [{"frames": np.ones((n, 2)), "image": np.ones((n, 3 - n))} for n in (1, 2)]
    for data in (rows, stoker.from_arrays(rows)):
        batch = only(data, Pad())
        assert batch["frames"].tolist() == [[[1, 1], [0, 0]], [[1, 1], [1, 1]]]
        assert batch["image"].tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    with pytest.raises(DataError, match="more than their first axis"):
        only(rows, Pad(mask=True))


def test_extras_follow_a_tuple_and_stand_beside_a_nested_column():
    x, nested, lengths = only([([1], {"a": [1, 2]}), ([1, 2], {"a": [1]})], Pad(lengths=True))
    assert x.shape == (2, 2) and lengths.tolist() == [1, 2] and nested["a_length"].tolist() == [2, 1]


def test_a_batched_object_has_its_ragged_columns_padded():
    class Batches(list):
        def __getitem__(self, rows):
            return {"x": Ragged([1, 2, 3], [0, 1, 3]), "note": "kept"}

    batch = only(stoker.Dataset(Batches([0, 0]), batched=True), None)
    assert batch["x"].tolist() == [[1, 0], [2, 3]] and batch["note"] == "kept"


def test_it_equals_pad_sequence_in_pytorchs_loader():
    rows = [torch.rand(length, 3).bfloat16() for length in (2, 5, 1)]
    (batch,) = torch.utils.data.DataLoader(rows, 3, collate_fn=Pad(1.5))
    assert torch.equal(batch, torch.nn.utils.rnn.pad_sequence(rows, True, 1.5)) and batch.dtype == torch.bfloat16


def test_a_row_over_the_length_is_named(pairs):
    with pytest.raises(DataError, match="'ids' has 2 items in row 0 of .*length=1.*truncate=True"):
        only(pairs, Pad(length=1))


@pytest.mark.parametrize(("dtype", "value"), [("uint16", -100), ("int32", 0.5), ("int8", 300), ("float16", 1e9)])
def test_a_value_that_the_column_cannot_hold_is_refused(pairs, dtype, value):
    with pytest.raises(ValueError, match=f"'ids' is {dtype}, which cannot hold {value}"):
        Loader(pairs.cast({"ids": dtype}), 2, collate_fn=Pad(value))


def test_a_mask_never_replaces_a_column(pairs):
    with pytest.raises(ValueError, match="already is one"):
        only(pairs, Pad(mask={"ids": "labels"}))


@pytest.mark.parametrize(
    "options",
    [
        {"multiple_of": 0},
        {"length": 0},
        {"side": "up"},
        {"length": 5, "multiple_of": 2},
        {"mask": "m"},
        {"value": None},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        Pad(**options)


def test_repr_shows_what_was_changed():
    assert repr(Pad(mask=True, side="left")) == "Pad(side='left', mask=True)"
