"""FLAC files of 2 to 12 seconds at 44.1 kHz, named by a manifest, to padded batches of 60 seconds at 16 kHz."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import soundfile
import soxr
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import stoker
from benchmarks import memory, peers
from benchmarks.harness import CPUS, Figure, made, race, require_each_once, speeds_as_figures, warm, with_workers
from stoker.audio import Decode

FILES, STORED_RATE, RATE, BATCH_SECONDS = 400, 44_100, 16_000, 60
BARE = "soundfile and soxr alone"


def write(folder):
    """Syllables of a voiced sound over a little noise, which compress to about half, as speech does."""
    generator, lines = np.random.default_rng(0), []
    for number in range(FILES):
        seconds = np.arange(int(generator.uniform(2, 12) * STORED_RATE), dtype=np.float32) / STORED_RATE
        phase = 2 * np.pi * generator.uniform(90, 240) * seconds + 9 * np.sin(5 * seconds)
        voice = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 6)) * np.sin(11 * seconds) ** 2
        path = folder / f"speaker-{number % 20:02}" / f"{number}.flac"
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, 0.2 * voice + generator.normal(0, 0.002, len(seconds)), STORED_RATE)
        row = {"audio": str(path.relative_to(folder)), "duration": len(seconds) / STORED_RATE, "id": number}
        lines.append(json.dumps(row) + "\n")
    (folder / "manifest.jsonl").write_text("".join(lines))


def write_copies(target, copies, folder):
    """Hard links, with one manifest for them all."""
    rows, lines = list(map(json.loads, (target / "manifest.jsonl").read_text().splitlines())), []
    for copy in range(copies):
        for row in rows:
            (folder / (name := f"{copy}/{row['audio']}")).parent.mkdir(parents=True, exist_ok=True)
            os.link(target / row["audio"], folder / name)
            lines.append(json.dumps(row | {"audio": name}) + "\n")
    (folder / "manifest.jsonl").write_text("".join(lines))


def decode(path):
    samples, rate = soundfile.read(path, dtype="float32")
    return soxr.resample(samples, rate, RATE)


class Recordings:
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, row):
        return row, torch.from_numpy(decode(self.paths[row]))


def collate(rows):
    ids, clips = zip(*rows, strict=True)
    lengths = torch.tensor(list(map(len, clips)))
    return {"id": torch.tensor(ids), "audio": pad_sequence(clips, batch_first=True), "audio_length": lengths}


def by_duration(durations):
    """The rows of each batch, as a sampler that sorts by the manifest's durations gives them."""
    batches = [[]]
    for row in np.argsort(durations).tolist():
        if (len(batches[-1]) + 1) * durations[row] > BATCH_SECONDS:
            batches.append([])
        batches[-1].append(row)
    return [batches[number] for number in np.random.default_rng(0).permutation(len(batches))]


def bare(paths):
    """The limit: every core decodes and resamples, and nothing is batched."""
    with ThreadPoolExecutor(CPUS) as pool:
        for samples in pool.map(decode, paths):
            yield {"audio": [samples]}


def with_stoker(folder):
    data = stoker.open(folder / "manifest.jsonl").load("audio", root=folder).map(Decode(rate=RATE))
    batching = stoker.ByLength("duration", max_tokens=BATCH_SECONDS)
    return stoker.Loader(data, batching, shuffle=True, collate_fn=stoker.Pad(lengths=True), output="torch")


def check(name, batches, paths):
    ids = []
    for batch in batches:
        ids.append(batch["id"].numpy())
        assert batch["audio"].numel() <= BATCH_SECONDS * RATE + len(ids[-1]), name
        if len(ids) % 10 == 1:
            assert np.array_equal(batch["audio"][0, : batch["audio_length"][0]], decode(paths[ids[-1][0]])), name
    require_each_once(ids, FILES)


def speeds():
    folder = made("audio", write)
    rows = list(map(json.loads, (folder / "manifest.jsonl").read_text().splitlines()))
    paths, durations = [str(folder / row["audio"]) for row in rows], [row["duration"] for row in rows]
    recordings = Recordings(paths)
    warm(*paths)

    def with_torch(workers):
        return DataLoader(recordings, batch_sampler=by_duration(durations), collate_fn=collate, num_workers=workers)

    def with_spdl():
        return peers.through_spdl(lambda own: collate([recordings[row] for row in own]), by_duration(durations), CPUS)

    ways = {"Stoker": partial(with_stoker, folder), **with_workers("PyTorch", with_torch), "SPDL": with_spdl}
    slow = {name: ways.pop(name) for name in ["PyTorch, 0 workers"]}
    for name, batches in ways.items():
        check(name, batches(), paths)
    return race(ways | {BARE: partial(bare, paths)}, slow, lambda batch: len(batch["audio"]), rounds=5)


def run():
    found = speeds()
    figures = [
        *speeds_as_figures(found, "files/s"),
        Figure(f"Stoker / {BARE}", 100 * found["Stoker"] / found[BARE], "%", least=80, aim=95),
        Figure("Stoker / PyTorch", found["Stoker"] / found["PyTorch"], "×", least=1.1),
        Figure("Stoker / SPDL", found["Stoker"] / found["SPDL"], "×", aim=1),
    ]
    small, large = (made(f"audio-{copies}", partial(write_copies, made("audio", write), copies)) for copies in (1, 10))
    data = f"stoker.open(path + '/manifest.jsonl').load('audio', root=path).map(stoker.audio.Decode(rate={RATE}))"
    arguments = f"{data}, True, stoker.ByLength('duration', max_tokens={BATCH_SECONDS})"
    return figures + memory.compare("memory", arguments, small, large)
