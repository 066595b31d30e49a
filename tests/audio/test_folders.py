"""Audio files, and folders of them."""

import pytest

import stoker
from stoker import DataError
from tests.audio.support import KINDS, encoded, write

WAV = encoded(10)


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_is_a_row_whatever_its_name(tmp_path, kind):
    data = encoded(kind=kind)
    names = [f"a.{kind}", f"B.{kind.upper()}", *["plain"] * (kind != "mp3")]
    for name in names:
        assert stoker.open(write(tmp_path, {name: data}) / name)[:] == {"audio": [data]}


def test_folders_are_classes_and_a_split_has_those_of_training(tmp_path):
    names = ["train/yes/1.wav", "train/no/2.flac", "train/no/10.wav", "train/_noise_/1.wav", "test/yes/1.wav"]
    write(tmp_path, dict.fromkeys(names, WAV) | {"train/README.txt": "words", "train/no/._2.flac": "x"})
    train = stoker.open(tmp_path, split="train", columns=["audio", "label", "path"])
    assert train.vocabulary("label") == ["_noise_", "no", "yes"] and train[:]["label"].tolist() == [0, 1, 1, 2]
    assert train[2]["path"].endswith("no/10.wav") and train[2]["audio"] == WAV
    assert stoker.open(tmp_path / "test")[0]["label"] == 2
    assert stoker.open(tmp_path / "test", classes=["yes", "no"])[0]["label"] == 0


def test_metadata_adds_its_columns(tmp_path):
    write(tmp_path, {"a.wav": WAV, "b.wav": WAV, "metadata.csv": "file_name,text\nb.wav,bee\na.wav,ay\n"})
    assert stoker.open(tmp_path)[:] == {"audio": [WAV, WAV], "text": ["ay", "bee"]}
    (tmp_path / "b.wav").unlink()
    with pytest.raises(DataError, match="there is no audio file"):
        stoker.open(tmp_path)


def test_audio_gives_way_to_its_manifest_but_not_to_notes(tmp_path):
    write(tmp_path, {f"{number}.wav": WAV for number in range(30)} | {"all.trans.txt": "words"})
    assert stoker.open(tmp_path).columns == ["audio"]
    write(tmp_path, {"cover.jpg": b"\xff\xd8\xff"})
    with pytest.raises(DataError, match="audio and images|images and audio"):
        stoker.open(tmp_path)
    (tmp_path / "cover.jpg").unlink()
    write(tmp_path, {"manifest.jsonl": '{"name": "0.wav"}\n'})
    assert stoker.open(tmp_path).columns == ["name"] and len(stoker.open(tmp_path, format="audio")) == 30


def test_a_table_that_begins_as_audio_does_is_a_table(tmp_path):
    assert stoker.open(write(tmp_path, {"a.csv": "ID3,x\n1,2\n"}) / "a.csv").columns == ["ID3", "x"]


def test_no_recording_of_a_folder_is_left_out_silently(tmp_path):
    write(tmp_path, {"a.wav": WAV} | {f"b.{extension}": b"\0" for extension in ("aiff", "AIF", "au", "caf", "sph")})
    assert len(stoker.open(tmp_path)) == 6
    write(tmp_path, {"c.M4A": b"\0\0\0\x18ftypM4A "})
    for format in (None, "audio"):
        with pytest.raises(DataError, match=r"1 recording that .*c.M4A; .*FLAC.*\*.wav"):
            stoker.open(tmp_path, format=format)
    assert len(stoker.open(f"{tmp_path}/**/*.wav")) == 1
    assert stoker.open(write(tmp_path, {"manifest.jsonl": '{"name": "a.wav"}\n'})).columns == ["name"]
