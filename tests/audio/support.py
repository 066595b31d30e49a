"""Recordings for the tests."""

import io

import numpy as np
import soundfile

KINDS = {
    "wav": ("WAV", "PCM_16"),
    "flac": ("FLAC", "PCM_24"),
    "ogg": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS"),
    "mp3": ("MP3", "MPEG_LAYER_III"),
}


def encoded(frames=4000, kind="wav", rate=16_000, channels=1, seed=0, subtype=None):
    """A rising tone in noise, so that no two of its parts are alike."""
    steps, generator = np.arange(frames)[:, None], np.random.default_rng(seed)
    samples = 0.3 * np.sin(steps**1.3 / (40 + np.arange(channels))) + generator.normal(0, 0.03, (frames, channels))
    soundfile.write(file := io.BytesIO(), samples, rate, subtype or KINDS[kind][1], format=KINDS[kind][0])
    return file.getvalue()


def samples_of(data):
    return soundfile.read(io.BytesIO(data), dtype="float32", always_2d=True)[0]


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder
