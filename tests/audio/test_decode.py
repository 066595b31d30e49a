"""`stoker.audio.Decode` against soundfile and soxr."""

import io
import os
import pickle
import tarfile
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import stoker
from stoker import DataError, Loader, Pad
from stoker.audio import Decode
from tests.audio.support import KINDS, encoded, samples_of, write
from tests.support import corpus, on_ranks, run_python


def decoded(files, **options):
    return stoker.from_arrays({"audio": list(files), "id": np.arange(len(files))}).map(Decode(**options))


def one(file, **options):
    return decoded([file], **options)[0]["audio"]


def patched(data, offset, new):
    return data[:offset] + new + data[offset + len(new) :]


def flac_claiming(frames):
    data = encoded(kind="flac")
    fields = int.from_bytes(data[18:26], "big") >> 36 << 36 | frames
    return patched(data, 18, fields.to_bytes(8, "big"))


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_samples_are_soundfiles(kind, channels):
    expected = samples_of(file := encoded(kind=kind, channels=channels))
    assert one(file).dtype == np.float32
    assert_allclose(one(file, mono=False), expected, atol=1e-7)
    assert_allclose(one(file), expected.mean(1), atol=1e-7)
    assert_allclose(one(file, rate=22_050), soxr.resample(expected.mean(1), 16_000, 22_050), atol=1e-6)


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "IMA_ADPCM", "GSM610"])
def test_every_encoding_of_wav_is_read_whole_and_in_part(subtype):
    expected = samples_of(file := encoded(rate=8000, subtype=subtype))[:, 0]
    assert_array_equal(one(file), expected)
    start = (len(expected) - 800) // 2
    assert_array_equal(one(file, seconds=0.1, crop="center"), expected[start : start + 800])


def test_an_opus_file_from_another_program():
    path = corpus("audio/stereo.opus")
    expected, rate = soundfile.read(path, dtype="float32")
    assert_array_equal(stoker.open(path).map(Decode(mono=False))[0]["audio"], expected)
    assert_allclose(one(path.read_bytes(), rate=16_000), soxr.resample(expected.mean(1), rate, 16_000), atol=1e-6)


def test_without_files_in_memory_the_samples_are_the_same(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    assert_array_equal(one(file := encoded(kind="flac")), samples_of(file)[:, 0])


@settings(max_examples=40)
@given(
    frames=st.integers(0, 3000),
    rates=st.tuples(*[st.sampled_from([8000, 16_000, 22_050, 44_100])] * 2),
    channels=st.integers(1, 6),
    seconds=st.floats(0.001, 0.2),
    crop=st.sampled_from(["start", "center", "random"]),
)
def test_a_part_has_the_length_asked_for_unless_the_file_is_shorter(frames, rates, channels, seconds, crop):
    file, (old, new) = encoded(frames, rate=rates[0], channels=channels), rates
    part, whole = one(file, rate=new, seconds=seconds, crop=crop), one(file, rate=new)
    assert abs(len(whole) - frames * new / old) <= 0.5
    assert len(part) == min(round(seconds * new), len(whole))
    if old == new and crop == "start":
        assert_allclose(part, samples_of(file).mean(1)[: len(part)], atol=1e-7)


@pytest.mark.parametrize("kind", KINDS)
def test_a_random_part_is_a_stretch_of_the_file(kind):
    whole = samples_of(file := encoded(24_000, kind))[:, 0]
    (batch,) = Loader(decoded([file] * 6, seconds=0.05, crop="random"), 6)
    starts = set()
    for part in batch["audio"]:
        errors = np.convolve(whole**2, np.ones(800), "valid") - 2 * np.correlate(whole, part)
        starts.add(start := int(errors.argmin()))
        assert_allclose(part, whole[start : start + 800], atol=1e-3 if kind == "opus" else 1e-6)
    assert len(starts) == 6


def test_random_parts_reach_both_ends():
    whole = samples_of(file := encoded(18))[:, 0]
    parts = decoded([file] * 60, seconds=0.001, crop="random")[:]["audio"]
    assert {part[0] for part in parts} == set(whole[:3])


def test_draws_depend_on_the_seed_the_epoch_and_the_row_alone():
    data = decoded([encoded()] * 12, seconds=0.01, crop="random")

    def parts(size=4, ranks=1, epoch=0, **options):
        batches, _ = on_ranks(data, size, ranks, shuffle=True, epochs=epoch + 1, **options)
        pairs = (zip(batch["id"].tolist(), batch["audio"].tolist(), strict=True) for own in batches for batch in own)
        return dict(pair for own in pairs for pair in own)

    first = parts(workers=0)
    assert first == parts(3, 2, workers=3)
    assert parts(seed=1) != first != parts(epoch=1)


def test_a_loader_pads_and_gives_the_lengths():
    files = [encoded(frames, channels=2) for frames in (100, 300, 0)]
    (batch,) = Loader(decoded(files, mono=False), 3, collate_fn=Pad(lengths=True), output="torch")
    assert batch["audio"].shape == (3, 300, 2) and batch["audio_length"].tolist() == [100, 300, 0]
    assert_array_equal(batch["audio"][0, :100], samples_of(files[0]))
    assert isinstance(decoded(files[:1] * 2)[:]["audio"], stoker.Ragged)
    assert str(decoded(files).schema["audio"]) == "float32[*]" and len(decoded(files)[:0]["audio"]) == 0


def test_mixed_rates_are_an_error_however_the_rows_are_batched():
    files = [b"damaged", encoded(), encoded(), encoded(rate=8000)]
    for read in (lambda data: data[3], lambda data: list(Loader(data.take([1, 3]), 1, rank=1, world_size=2))):
        with pytest.raises(DataError, match=r"row 3 .* 8,000 Hz, and row 1 .* 16,000 Hz; .* rate=16000"):
            read(decoded(files))
    flow = stoker.from_arrays({"audio": files[1:]}).stream()
    with pytest.raises(DataError, match="8,000 Hz"):
        list(Loader(flow.map(Decode()), 1))
    assert decoded(files[1:], rate=8000)[:]["audio"].lengths.tolist() == [2000, 2000, 4000]
    assert len(decoded(files).take([3])[0]["audio"]) == 4000


def test_mixed_rates_are_an_error_in_a_mix_of_flows():
    def mixed(**options):
        parts = [decoded([encoded(rate=rate)] * 2, **options).stream() for rate in (8000, 16_000)]
        return stoker.mix(parts, [1, 1])

    with pytest.raises(DataError, match="8,000 Hz .* 16,000 Hz.* rate=16000"):
        mixed()
    assert len(next(iter(Loader(mixed(rate=8000), 2)))["audio"]) == 2


def test_mixed_channels_need_mono():
    files = [encoded(), encoded(channels=2)]
    with pytest.raises(DataError, match="channels.*mono=True"):
        decoded(files, rate=16_000, mono=False)[1]


BAD = {
    "null": (None, "is null"),
    "empty": (b"", "is empty"),
    "path": ("a.wav", r"only a path.*load\('audio'\)"),
    "path of a struct": ({"bytes": None, "path": "a.wav"}, "only a path"),
    "text": (b"<html>Not found</html>" * 9, "not WAV, FLAC"),
    "m4a": (b"\0\0\0\x20ftypM4A " + bytes(99), "M4A"),
    "piped flac": (flac_claiming(0), "does not state its length"),
    "huge flac": (flac_claiming(2**36 - 1), "over the limit of 268,435,456"),
    "slow rate": (patched(encoded(40_000), 24, (1).to_bytes(4, "little")), "over the limit"),
    "fast rate": (patched(encoded(), 24, (2**30).to_bytes(4, "little")), "samples a second"),
    **{f"half a {kind}": ((data := encoded(48_000, kind))[: len(data) * 2 // 3], "cut short") for kind in KINDS},
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_names_its_row_takes_no_memory_and_can_be_skipped(name):
    value, message = BAD[name]
    data = decoded([encoded(), value, encoded()], rate=16_000)
    tracemalloc.start()
    try:
        with pytest.raises(DataError, match=f"column 'audio' of row 1 .*{message}"):
            data[:]
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    assert [batch["id"].tolist() for batch in Loader(data, 3, skip_errors=1)] == [[0, 2]]


@pytest.mark.parametrize("size", [0x7FFF_F000, 0x7FFF_FFFF, 0xFFFF_FFFF])
def test_a_wav_file_that_was_written_to_a_pipe_is_whole(size):
    stated = size.to_bytes(4, "little")
    assert_array_equal(one(patched(patched(encoded(), 4, stated), 40, stated)), samples_of(encoded())[:, 0])


def test_an_mp3_file_with_tags_and_no_stated_length_is_soundfiles():
    data = encoded(16_000, "mp3").replace(b"Xing", bytes(4))
    data = b"ID3\4\0\0\0\0\1\0" + bytes(128) + data + b"TAG" + bytes(125)
    assert_allclose(one(data), samples_of(data)[:, 0], atol=1e-7)


def test_the_limit_counts_only_the_part_that_is_decoded():
    with pytest.raises(DataError, match="8,000 samples, over the limit of 4,000; decode a part"):
        one(encoded(channels=2), max_samples=4000)
    assert len(one(encoded(channels=2), max_samples=4000, seconds=0.1)) == 1600


def test_no_descriptor_is_left_open():
    data = decoded([encoded(), b"junk" * 99, BAD["huge flac"][0]] * 5)
    list(Loader(data, 3, skip_errors=10, workers=0))
    names = [os.path.realpath(f"/dev/fd/{name}") for name in os.listdir("/dev/fd")]
    assert not [name for name in names if "stoker-audio" in name]


def test_webdataset_and_hugging_face_columns(tmp_path):
    files = [encoded(100 * number + 100, "flac") for number in range(3)]
    with tarfile.open(tmp_path / "0.tar", "w") as shard:
        for number, data in enumerate(files):
            (member := tarfile.TarInfo(f"{number}.flac")).size = len(data)
            shard.addfile(member, io.BytesIO(data))
    structs = [{"bytes": data, "path": "gone.flac"} for data in files[:2]] + [{"bytes": None, "path": "2.flac"}]
    pq.write_table(pa.table({"audio": structs}), write(tmp_path, {"2.flac": files[2]}) / "hub.parquet")
    table, expected = stoker.open(tmp_path / "hub.parquet"), [samples_of(data)[:, 0].tolist() for data in files]
    assert stoker.open(tmp_path / "0.tar").map(Decode("flac"))[:]["flac"].tolist() == expected
    assert table.map(Decode())[:2]["audio"].tolist() == expected[:2]
    assert table.load("audio", root=tmp_path).map(Decode())[:]["audio"].tolist() == expected


def test_it_is_pickled_cached_and_left_out_by_select(tmp_path):
    data = decoded([encoded(100), encoded(200)], rate=8000)
    expected = data[:]["audio"].tolist()
    assert pickle.loads(pickle.dumps(data))[:]["audio"].tolist() == expected
    assert data.cache(tmp_path, key="v1")[:]["audio"].tolist() == expected
    assert decoded([b"bad"], mono=False).select("id")[0] == {"id": 0}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 0}, "at least 1"),
        ({"rate": 16e3}, "an integer"),
        ({"rate": 10**9}, "at most"),
        ({"crop": "random"}, "seconds=5"),
        ({"crop": "end", "seconds": 1}, "one of"),
        ({"seconds": float("nan")}, "above 0"),
        ({"seconds": "1"}, "a number"),
        ({"column": "id"}, "bytes of audio files"),
        ({"column": "audo"}, "did you mean"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        decoded([b"x"], **options)


def test_without_the_extra_the_error_says_what_to_install():
    code = """
        import sys, stoker
        sys.modules["soxr"] = None
        try:
            stoker.audio.Decode()
        except ModuleNotFoundError as error:
            print(error)
    """
    assert "stoker[audio]" in run_python(code)


@settings(max_examples=20)
@given(st.lists(st.integers(0, 900), min_size=1, max_size=9), st.booleans())
def test_rows_of_any_lengths_lie_side_by_side(lengths, mono):
    files = [encoded(frames, seed=seed) for seed, frames in enumerate(lengths)]
    for row, file in zip(decoded(files, mono=mono)[:]["audio"], files, strict=True):
        assert_array_equal(row, samples_of(file)[:, 0] if mono else samples_of(file))


def test_a_wav_file_that_was_never_closed_is_refused_but_an_empty_one_is_not():
    unclosed = patched(encoded(), 40, bytes(4))
    for file in (unclosed, patched(unclosed, 4, (36).to_bytes(4, "little"))):
        with pytest.raises(DataError, match="row 0 .*states that it has no samples"):
            one(file)
    assert len(one(encoded(0))) == len(one(encoded(0) + b"LIST\4\0\0\0INFO")) == 0


@pytest.mark.parametrize("format", ["AIFF", "AU", "CAF", "RF64", "W64"])
def test_rarer_formats_are_read_unless_they_are_cut_short(format):
    soundfile.write(file := io.BytesIO(), samples := samples_of(encoded()), 16_000, "FLOAT", format=format)
    assert_array_equal(one(file.getvalue()), samples[:, 0])
    with pytest.raises(DataError, match="cut short"):
        one(file.getvalue()[:-900])
