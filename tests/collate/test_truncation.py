"""Which end of a long row is cut."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker import ByLength, Loader, Packed, Pad

ROWS = [[1, 2, 3, 4, 5, 6], [7], [], [8, 9, 10, 11], [12, 13, 14, 15, 16]]
DICTS = [{"ids": np.array(row, np.int64)} for row in ROWS]


class Batched:
    def __len__(self):
        return len(ROWS)

    def __getitem__(self, rows):
        return {"ids": [ROWS[row] for row in rows]}


def in_parquet(folder):
    pq.write_table(pa.table({"ids": ROWS}), folder / "rows.parquet")
    return stoker.open(folder / "rows.parquet")


INPUTS = {
    "arrays": lambda _: stoker.from_arrays({"ids": ROWS}),
    "gathered": lambda _: stoker.from_arrays({"ids": ROWS[::-1]}).take([4, 3, 2, 1, 0]),
    "parquet": in_parquet,
    "map": lambda _: stoker.from_arrays({"ids": ROWS}).map(dict),
    "rows": lambda _: DICTS,
    "batched": lambda _: stoker.Dataset(Batched(), batched=True),
    "stream": lambda _: stoker.from_iterable(lambda: iter(DICTS)),
}


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("kind", [*INPUTS, "called"])
def test_left_keeps_the_newest_items(kind, side, tmp_path):
    pad = Pad(length=4, truncate="left", side=side, mask=True, lengths=True)
    (batch,) = [pad(DICTS)] if kind == "called" else Loader(INPUTS[kind](tmp_path), 5, collate_fn=pad)
    wanted = [row[-4:] for row in ROWS]
    padded = [[0] * (4 - len(row)) + row if side == "left" else row + [0] * (4 - len(row)) for row in wanted]
    assert batch["ids"].tolist() == padded and batch["ids_mask"].tolist() == (np.array(padded) > 0).tolist()
    assert batch["ids_length"].tolist() == list(map(len, wanted))


def test_left_cuts_even_columns_and_frames():
    even = np.arange(24.0).reshape(2, 4, 3)
    data = stoker.from_arrays({"even": even, "frames": [even[0], even[1, :3]]})
    (batch,) = Loader(data, 2, collate_fn=Pad(columns=["even", "frames"], length=2, truncate="left"))
    assert batch["even"].tolist() == even[:, 2:].tolist()
    assert batch["frames"].tolist() == [even[0, 2:].tolist(), even[1, 1:3].tolist()]


@pytest.mark.parametrize("kind", ["arrays", "gathered", "map", "rows", "batched"])
@pytest.mark.parametrize("length", [None, 4])
def test_by_length_cuts_the_end_that_pad_names(kind, length):
    pad = Pad(length=length, truncate="left")
    batches = Loader(INPUTS[kind](None), ByLength("ids", max_tokens=4, truncate=True), collate_fn=pad)
    found = [row[row > 0].tolist() for batch in batches for row in batch["ids"]]
    assert sorted(found) == sorted(row[-4:] for row in ROWS)


def test_right_is_true_and_other_words_are_refused():
    assert Pad(length=2, truncate="right")(DICTS)["ids"].tolist()[0] == [1, 2]
    assert repr(Pad(length=2, truncate="left")) == "Pad(length=2, truncate='left')"
    for word in ("Left", "start", ""):
        with pytest.raises(ValueError, match="truncate must be one of"):
            Pad(length=2, truncate=word)
    with pytest.raises(TypeError, match=r'Pad\(truncate="left"\)'):
        ByLength("ids", max_tokens=4, truncate="left")
    with pytest.raises(TypeError, match="True or False"):
        Packed("ids", 4, 1, truncate="left")
    with pytest.raises(ValueError, match="Packed cuts only the end"):
        Loader(DICTS, Packed("ids", 4, 1, truncate=True), collate_fn=Pad(truncate="left"))
