"""A column from the user's code is of one kind, whichever rows share a batch."""

import numpy as np
import pytest

import stoker
from stoker import ByLength, DataError, Dataset, Loader, Packed, Pad, Processes, Ragged

LENGTHS = [3] * 20 + [4, 5, 5, 2, 3]


def row(length):
    return {"ids": [1] * length, "audio": np.ones(10 * length, "f4"), "frames": np.ones((length, 4), "f4")}


def columns(batch):
    return {name: [row(length)[name] for length in batch["data"].tolist()] for name in row(1)}


MADE = {
    "object": Dataset(list(map(row, LENGTHS))),
    "map": Dataset(np.array(LENGTHS)).map(columns),
    "map_rows": Dataset(LENGTHS).map_rows(row),
    "concat": stoker.concat([list(map(row, LENGTHS[:20])), list(map(row, LENGTHS[20:]))]),
    "mix": stoker.mix([Dataset(LENGTHS[19:]).map_rows(row)], [1]),
}
STREAM = stoker.from_iterable(lambda: map(row, LENGTHS))


def require_ragged(batch):
    assert all(isinstance(column, Ragged) for column in batch.values())
    return batch


@pytest.mark.parametrize("data", MADE.values(), ids=MADE)
def test_uneven_columns_are_ragged_for_whatever_sees_them(data):
    require_ragged(data[:1]), list(map(require_ragged, data.batches(2)))
    assert len(list(Loader(data.map(require_ragged), 1, epochs=2))) == 2 * len(data)
    assert all(isinstance(batch["audio"], Ragged) for batch in Loader(data, 1, collate_fn=Pad(columns="ids")))
    assert all(field.shape[0] is None for field in data.schema.values())


@pytest.mark.parametrize("data", [*MADE.values(), STREAM], ids=[*MADE, "stream"])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_each_has_its_mask_and_length_in_every_batch(data, batch_size):
    wanted = {f"{name}{suffix}" for name in row(1) for suffix in ("", "_mask", "_length")}
    assert all(set(batch) == wanted for batch in Loader(data, batch_size, collate_fn=Pad(mask=True, lengths=True)))


def test_that_holds_in_processes_and_for_nested_rows():
    data = Dataset(LENGTHS).map_rows(lambda length: {"inner": row(length)})
    with Loader(data, 1, collate_fn=Pad(lengths=True), workers=Processes(1)) as loader:
        assert [batch["inner"]["audio_length"].item() for batch in loader] == [10 * length for length in LENGTHS]


def test_a_vector_of_one_size_is_never_a_sequence():
    data = Dataset(LENGTHS).map_rows(lambda length: {"ids": [1] * length, "vector": np.ones(3, "f4")})
    assert {batch["vector"].shape for batch in Loader(data, 1, collate_fn=Pad(multiple_of=8))} == {(1, 3)}
    assert {batch["vector"].shape[1:] for batch in Loader(data, Packed("ids", 6, 1))} == {(3,)}
    assert isinstance(data[:2]["vector"], np.ndarray)


def test_what_cannot_be_told_is_an_error_that_names_columns():
    lengths = [3] * 10 + [4] + [3] * 10
    for data in (STREAM, Dataset(lengths).map_rows(row)):
        with pytest.raises(DataError, match=r"Pad\(columns="):
            list(Loader(data, 2, collate_fn=Pad(multiple_of=8)))
        named = Loader(data, 2, collate_fn=Pad(columns=list(row(1)), multiple_of=8))
        assert all(batch["frames"].shape[1] == 8 for batch in named)


def test_a_streams_lists_of_integers_are_always_ragged():
    assert len(list(Loader(STREAM.select("ids").map(require_ragged), 1))) == len(LENGTHS)


@pytest.mark.parametrize("lead", [(1,), (80,), (2, 3)])
@pytest.mark.parametrize("stored", [False, True])
def test_by_length_counts_the_uneven_axis(lead, stored):
    clips = [np.ones((*lead, length), "f4") for length in [5] * 9 + list(range(5, 40))]
    data = stoker.from_arrays({"clip": clips}) if stored else Dataset(clips).map_rows(lambda clip: {"clip": clip})
    batches = [batch["clip"] for batch in Loader(data, ByLength("clip", max_tokens=60))]
    assert max(len(batch) * batch.shape[-1] for batch in batches) <= 60 and len(batches) < 30
    assert sum(batch.sum() for batch in batches) == sum(clip.size for clip in clips)
    cut = [batch["clip"].shape for batch in Loader(data, ByLength("clip", max_tokens=20, truncate=True))]
    assert {shape[1:-1] for shape in cut} == {lead} and max(shape[-1] for shape in cut) == 20
