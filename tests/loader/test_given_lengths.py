"""`ByLength` over a column of numbers."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import stoker
from stoker import ByLength, DataError, Loader, Pad
from stoker.audio import Decode
from tests.audio.support import encoded, write
from tests.support import on_ranks

DURATIONS = np.random.default_rng(0).uniform(0.5, 9, 300).round(2)


def table(durations=DURATIONS):
    return stoker.from_arrays({"duration": np.asanyarray(durations), "id": np.arange(len(durations))})


def ids(data, grouping=None, **options):
    with Loader(data, grouping or ByLength("duration", max_tokens=30), **options) as loader:
        return [batch["id"].tolist() for batch in loader]


def assert_fit(batches, most=30):
    assert sorted(row for batch in batches for row in batch) == list(range(len(DURATIONS)))
    assert all(len(batch) * DURATIONS[batch].max() <= most + 1e-6 for batch in batches)


@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(1, 20), max_size=80),
    most=st.integers(20, 90),
    rows=st.none() | st.integers(1, 9),
    boundaries=st.sampled_from([None, [4], [3, 10]]),
    unit=st.sampled_from([1, 0.25, 0.1, 16_000]),
    flows=st.booleans(),
)
def test_numbers_in_any_unit_give_the_batches_of_sequences_so_long(lengths, most, rows, boundaries, unit, flows):
    def batches(column, unit):
        data = stoker.from_arrays({"x": column, "id": np.arange(len(lengths))})
        edges = boundaries and [edge * unit for edge in boundaries]
        grouping = ByLength("x", max_tokens=most * unit, max_rows=rows, boundaries=edges)
        return ids(data.stream() if flows else data, grouping, workers=0)

    sequences = stoker.Ragged(np.zeros(sum(lengths)), np.cumsum([0, *lengths]))
    assert batches(np.array(lengths, np.int64) * unit, unit) == batches(sequences, 1)


def test_ranks_share_an_epoch_and_resume_on_another_number():
    grouping = ByLength("duration", max_tokens=29.5)
    first, state = on_ranks(table(), grouping, 2, steps=5, shuffle=True)
    rest, _ = on_ranks(table(), grouping, 3, state, shuffle=True)
    assert_fit([batch["id"].tolist() for own in first + rest for batch in own if len(batch["id"])], 29.5)
    with pytest.raises(stoker.StateError):
        Loader(table(DURATIONS / 2), grouping, shuffle=True).load_state_dict(state)


def change_speed(row, generator):
    factor = generator.uniform(0.9, 1.1)
    return row | {
        "audio": np.resize(row["audio"], int(len(row["audio"]) / factor)),
        "duration": row["duration"] / factor,
    }


@pytest.mark.parametrize("shape", ["plain", "split", "concat", "mix", "renamed", "mapped first"])
def test_planning_reads_no_file_and_runs_no_later_map(tmp_path, shape):
    calls = []
    manifest = stoker.from_arrays({"audio": ["a.wav"] * 300, "duration": DURATIONS, "id": np.arange(300)})
    if shape == "mapped first":
        manifest = manifest.map(lambda batch: batch | {"duration": batch["duration"] * 2})
    data = manifest.load("audio", root=tmp_path).map(Decode()).map(lambda batch: calls.append(1) or batch)
    data = data.map_rows(change_speed, random=True)
    data = {
        "split": lambda: data.split([0.5, 0.5])[0],
        "concat": lambda: stoker.concat([data, data]),
        "mix": lambda: stoker.mix([data, data], [1, 2]).map(dict),
        "renamed": lambda: data.rename({"duration": "d"}).cast({"d": "float32"}).rename({"d": "duration"}),
    }.get(shape, lambda: data)()
    most = 60 if shape == "mapped first" else 30
    with Loader(data, ByLength("duration", max_tokens=most), shuffle=True, collate_fn=Pad(multiple_of=160)) as loader:
        steps = len(loader)
        assert not calls
        write(tmp_path, {"a.wav": encoded(400)})
        batches = list(loader)
    assert len(batches) == steps and sum(len(batch["id"]) for batch in batches) == len(data)
    assert all(len(batch["id"]) * DURATIONS[batch["id"]].max() <= 30.001 for batch in batches)
    assert all(batch["audio"].shape[1] == 480 for batch in batches)


def test_the_users_own_decoder_is_tried_on_only_a_few_rows():
    calls = []
    data = table().map_rows(lambda row: calls.append(1) or {"id": row["id"]})
    assert len(Loader(data, ByLength("duration", max_tokens=30))) and len(calls) <= 32
    assert_fit(ids(data))


@pytest.mark.parametrize("options", [{}, {"collate_fn": Pad(multiple_of=160)}, {"skip_errors": 1}])
def test_a_column_that_a_map_or_a_stream_makes(options):
    made = table().select("id").map(lambda batch: batch | {"duration": DURATIONS[batch["id"]]})
    changed = table(DURATIONS * 1000).map(lambda batch: batch | {"duration": batch["duration"] / 1000})
    rows = [{"id": row, "duration": duration} for row, duration in enumerate(DURATIONS)]
    for data in (made, changed, made.stream(), stoker.Dataset(rows), stoker.from_iterable(lambda: iter(rows))):
        assert_fit(ids(data, shuffle=data is made, **options))


def test_worker_processes_take_a_column_that_a_map_makes():
    made = table().select("id").map(lambda batch: batch | {"duration": batch["id"] % 7 + 0.5})
    assert ids(made, workers=stoker.Processes(1)) == ids(made)


def test_a_map_that_turns_numbers_into_sequences_is_measured():
    data = table([1, 1, 1, 1]).map_rows(lambda row: row | {"duration": np.ones(15)})
    assert ids(data) == [[0, 1], [2, 3]]


def test_a_map_that_changes_some_numbers_unseen_is_an_error():
    data = table().map(lambda batch: batch | {"duration": batch["duration"] + (batch["id"] == 150)})
    with pytest.raises(DataError, match=r"row 150 .* when the batches were planned.*another name"):
        ids(data)


@pytest.mark.parametrize("flows", [False, True])
@pytest.mark.parametrize(
    ("bad", "message"),
    [(np.nan, "not finite in row 1"), (-1, "negative"), (np.inf, "not finite"), (30.5, "30.5 in row 1 .* is 30 ")],
)
def test_a_number_that_is_no_length_or_does_not_fit_names_its_row(bad, message, flows):
    data = table([1, bad, 2])
    with pytest.raises(DataError, match=message):
        ids(data.stream() if flows else data)


def test_skip_errors_covers_a_missing_length():
    for durations in ([1, np.nan, 2], np.ma.MaskedArray([1, 0, 2], [False, True, False])):
        assert ids(table(durations), skip_errors=1) == [[0, 2]]


def test_options_that_need_the_other_kind_of_column_are_refused():
    sequences = stoker.from_arrays({"duration": [[1], [2, 3]], "id": [0, 1]})
    with pytest.raises(ValueError, match="no sequence to cut"):
        Loader(table(), ByLength("duration", max_tokens=5, truncate=True))
    for data in (sequences, sequences.map(dict), sequences.map(dict).stream()):
        with pytest.raises(ValueError, match="must be integers"):
            ids(data, ByLength("duration", max_tokens=5.5))
        with pytest.raises(ValueError, match="Pad makes rows of 64"):
            ids(data, collate_fn=Pad(multiple_of=64))
    with pytest.raises(ValueError, match="above 0"):
        ByLength("duration", max_tokens=float("nan"))


def test_a_collate_fn_gets_rows_whose_numbers_are_tensors():
    data = table().map_rows(lambda row: {name: torch.tensor(value) for name, value in row.items()})
    assert_fit(ids(data, collate_fn=torch.utils.data.default_collate))
