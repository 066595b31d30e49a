"""Parts of recordings, and datasets that are decoded apart and then joined."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import stoker
from stoker import DataError, Loader
from stoker.audio import Decode
from tests.audio.support import KINDS, encoded, samples_of, write

SEGMENTS = Decode(offset="offset", duration="duration")


def segments(file, offsets, durations):
    return stoker.from_arrays({"audio": [file] * len(offsets), "offset": offsets, "duration": durations})


@pytest.mark.parametrize("rate", [16_000, 48_000])
@pytest.mark.parametrize("kind", KINDS)
def test_a_segment_has_the_samples_of_the_whole_file(kind, rate):
    whole = samples_of(file := encoded(3 * rate + 77, kind, rate))[:, 0]
    starts = np.linspace(0, len(whole) - 800, 12).astype(int)
    parts = segments(file, starts / rate, np.full(12, 800 / rate)).map(SEGMENTS).select("audio")[:]["audio"]
    for start, part in zip(starts, parts, strict=True):
        assert_allclose(part, whole[start : start + 800], atol=1e-3 if kind == "opus" else 1e-6)


def test_a_manifest_with_offsets_needs_a_choice(tmp_path):
    whole = samples_of(file := encoded(16_000))[:, 0]
    rows = [{"offset": 0.25, "duration": 0.5}, {"duration": 0.25}, {"offset": 0.5}, {"offset": 0.5, "duration": 0.51}]
    lines = "".join(json.dumps({"audio": "a.wav"} | row) + "\n" for row in rows)
    data = stoker.open(write(tmp_path, {"a.wav": file, "m.jsonl": lines}) / "m.jsonl").load("audio", root=tmp_path)
    for read in (lambda: data.map(Decode()), lambda: data.fill_null(0).map(dict).map(Decode())[0]):
        with pytest.raises(ValueError, match='offset="offset", duration="duration".*offset=False'):
            read()
    parts = data.map(SEGMENTS).select("audio")[:]["audio"]
    assert parts.tolist() == [part.tolist() for part in (whole[4000:12_000], whole[:4000], whole[8000:], whole[8000:])]
    assert_array_equal(data.map(Decode(offset=False))[0]["audio"], whole)
    middle = Decode(offset="offset", duration="duration", seconds=0.25, crop="center")
    assert_array_equal(data.map(middle)[0]["audio"], whole[6000:10_000])
    with pytest.raises(TypeError, match="go together"):
        Decode(offset="offset")


@pytest.mark.parametrize(("offset", "duration"), [(-1, 0.1), (2, 0.1), (0, 250), (0, 0), (0, np.inf)])
def test_a_segment_that_its_file_lacks_names_its_row_and_can_be_skipped(offset, duration):
    data = segments(encoded(), np.array([0.0, offset]), np.array([0.1, duration])).map(SEGMENTS)
    with pytest.raises(DataError, match="row 1 .*seconds"):
        data[:]
    assert [batch["audio"].shape for batch in Loader(data, 2, skip_errors=1)] == [(1, 1600)]


@pytest.mark.parametrize("join", [stoker.concat, lambda parts: stoker.mix(parts, [1, 1])])
def test_parts_that_are_decoded_apart_must_have_one_rate(join):
    def part(stored, column="audio", **options):
        return stoker.from_arrays({column: [encoded(rate=stored)]}).map(Decode(column, **options))

    for other in (part(16_000), part(8000, rate=16_000), part(16_000, "flac").rename({"flac": "audio"})):
        with pytest.raises(DataError, match="8,000 Hz in .*0.* 16,000 Hz in .*1.*rate=16000"):
            join([part(8000), other])
    for parts in ([part(8000), part(8000)], [part(8000), part(16_000, rate=8000)]):
        assert len(join(parts)[:]["audio"]) == 2
    pair = [stoker.zip([part(8000), part(16_000, "clean")]) for _ in range(2)]
    assert len(join(pair)) == 2
