"""Padding never reaches a loss."""

import numpy as np
import pytest

import stoker
from stoker import DataError, Loader, Packed, Pad

PADDED = {"labels": -100, "attention_mask": 0, "assistant_masks": 0, "completion_mask": 0, "loss_mask": 0}
PADDED |= {"special_tokens_mask": 1, "input_ids": 7}
ROWS = [{name: [2] * length for name in PADDED} for length in (2, 1)]


def only(data, batch_size=2, **options):
    (batch,) = Loader(data, batch_size, **options)
    return {name: np.asarray(column).tolist() for name, column in batch.items()}


@pytest.mark.parametrize("data", [ROWS, stoker.from_arrays(ROWS), stoker.from_iterable(ROWS)])
def test_labels_and_masks_have_their_own_padding_unless_a_mapping_names_them(data):
    assert {name: rows[1][1] for name, rows in only(data, collate_fn=Pad(7)).items()} == PADDED
    mapped = only(data, collate_fn=Pad({"input_ids": 7, "loss_mask": 5}))
    assert {name: rows[1][1] for name, rows in mapped.items()} == PADDED | {"loss_mask": 5}


def test_that_holds_when_packed_nested_filled_and_under_pytorch():
    packed = only(ROWS, Packed("input_ids", 4, 1), collate_fn=Pad(7))
    assert {name: packed[name][0][3] for name in PADDED} == PADDED
    assert Pad(7)([{"a": row} for row in ROWS])["a"]["labels"].tolist() == [[2, 2], [2, -100]]
    even = stoker.from_arrays({"labels": np.ones((1, 2), "i8")})
    assert only(even, collate_fn=Pad(fill_batch=True))["labels"] == [[1, 1], [-100, -100]]


def test_unsigned_labels_raise_when_the_loader_is_built():
    data = stoker.from_arrays(ROWS).cast({"labels": "uint16"})
    for batch_size in (2, Packed("input_ids", 4, 1)):
        with pytest.raises(ValueError, match=r"uint16 cannot hold; use cast\("):
            Loader(data, batch_size)
    assert only(data, collate_fn=Pad({"labels": 0}))["labels"] == [[2, 2], [2, 0]]
    assert only(data, Packed("input_ids", 4, 1, hugging_face=True))["labels"] == [[-100, 2, -100, -100]]


def test_an_encoded_list_has_a_mask():
    data = stoker.from_arrays({"seen": [["a"], ["b", "a"]], "city": ["x", "y"]}).encode("seen").encode("city")
    for view in (data, data.map(dict), data.map_rows(dict)):
        assert only(view) == {"seen": [[0, 0], [1, 0]], "city": [0, 1], "seen_mask": [[True, False], [True, True]]}
        assert all("seen_mask" in batch for batch in Loader(view, 1))
    assert list(only(data, collate_fn=Pad(mask={"seen": "real"}))) == ["seen", "city", "real"]


@pytest.mark.parametrize("mask", ["assistant_masks", "completion_mask", "loss_mask"])
@pytest.mark.parametrize("split", [False, True])
def test_a_causal_model_is_not_trained_on_the_prompt(mask, split):
    rows = [{"ids": [1, 2, 3], mask: [0, 0, 1]}, {"ids": [4, 5], mask: [True, True]}]
    assert only(rows, Packed("ids", 6, 1, hugging_face=True, split=split))["labels"] == [[-100, -100, 3, -100, 5, -100]]
    with pytest.raises(DataError, match=f"a mask for each token, and '{mask}' has not"):
        only([{"ids": [1, 2], mask: 1}], Packed("ids", 6, 1, hugging_face=True))


def test_documents_that_were_padded_before_are_packed_as_if_they_were_not():
    padded = {"ids": [[9, 1, 2], [3, 4, 9], [9, 9, 9]], "attention_mask": [[0, 1, 1], [1, 1, 0], [0, 0, 0]]}
    packed = Packed("ids", 9, 1, hugging_face=True, cu_seqlens=True)
    assert only(stoker.from_arrays(padded), packed) == only(stoker.from_arrays({"ids": [[1, 2], [3, 4]]}), packed)


@pytest.mark.parametrize("source", [list, stoker.from_arrays])
def test_a_long_document_is_cut_after_its_padding_is_dropped(source):
    ids = [[9, 9, 9, 9, 1, 2], [9, 3, 4, 5, 6, 7], [1, 2, 3, 4, 5, 6]]
    rows = source([{"ids": row, "attention_mask": [int(token != 9) for token in row]} for row in ids])
    batch = only(rows, Packed("ids", 3, 3, hugging_face=True, truncate=True))
    assert sorted(batch["input_ids"]) == [[1, 2, 0], [1, 2, 3], [3, 4, 5]]


def test_a_mask_of_one_length_goes_with_ragged_tokens():
    ids, packed = stoker.Ragged.from_rows([[1, 2], [3, 4]]), Packed("ids", 4, 1, hugging_face=True)
    data = stoker.from_arrays({"ids": ids, "completion_mask": np.array([[0, 1], [0, 0]])})
    assert only(data, packed)["labels"] == [[-100, 2, -100, -100]]
    with pytest.raises(DataError, match="'completion_mask' has 3 items.*make them agree"):
        only(stoker.from_arrays({"ids": ids, "completion_mask": np.ones((2, 3), int)}), packed)
