"""500k int32 sequences of log-normal length, 4 to 1,024, shuffled and padded in batches of 256."""

import numpy as np
import pyarrow as pa
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import stoker
from benchmarks import peers
from benchmarks.harness import Figure, race, require_each_once, shuffled_rows, speeds_as_figures, with_workers

ROWS, BATCH = 500_000, 256


def lengths_of(count, generator):
    return np.clip(generator.lognormal(4.5, 0.8, count), 4, 1024).astype(np.int64)


def sequences():
    """Each starts with its number, counted from 1."""
    generator = np.random.default_rng(0)
    lengths = lengths_of(ROWS, generator)
    offsets = np.append(0, np.cumsum(lengths))
    values = generator.integers(1, 50_000, offsets[-1], np.int32)
    values[offsets[:-1]] = np.arange(1, ROWS + 1)
    return lengths, offsets, values


def with_stoker(offsets, values, **settings):
    data = stoker.from_arrays({"ids": stoker.Ragged(values, offsets)})
    return (batch["ids"] for batch in stoker.Loader(data, BATCH, shuffle=True, output="torch", **settings))


def run():
    lengths, offsets, values = sequences()
    tensors = torch.from_numpy(values).split(lengths.tolist())
    table = pa.table({"ids": pa.LargeListArray.from_arrays(offsets, values)})
    converted = peers.hugging_face().Dataset(table, fingerprint="ragged")

    def fetch(rows):
        sizes, ends = lengths[rows], np.cumsum(lengths[rows])
        out = np.zeros((len(rows), sizes.max()), np.int32)
        steps = np.arange(ends[-1]) - np.repeat(ends - sizes, sizes)
        places = np.repeat(np.arange(len(rows)) * out.shape[1], sizes) + steps
        out.ravel()[places] = values.take(np.repeat(offsets[rows], sizes) + steps)
        return torch.from_numpy(out)

    def with_torch(workers):
        return DataLoader(
            tensors, BATCH, shuffle=True, num_workers=workers, collate_fn=lambda rows: pad_sequence(rows, True)
        )

    def with_hugging_face():
        for batch in peers.shuffled_by_hugging_face(converted, BATCH):
            yield pad_sequence(list(map(torch.from_numpy, batch["ids"])), True)

    fast = {
        "Stoker": lambda: with_stoker(offsets, values),
        "hand loop (NumPy)": lambda: map(fetch, shuffled_rows(ROWS, BATCH)),
    }
    slow = with_workers("PyTorch", with_torch) | peers.loaders(lambda: fetch, ROWS, BATCH)
    slow["Hugging Face"] = with_hugging_face
    for name, batches in (fast | slow).items():
        ids = []
        for batch in batches():
            ids.append(batch[:, 0].numpy() - 1)
            assert np.array_equal(np.count_nonzero(batch.numpy(), axis=1), lengths[ids[-1]]), name
        require_each_once(ids, ROWS)
    speeds = race(fast, slow, len)
    ratio = speeds["Stoker"] / speeds["PyTorch"]
    return [*speeds_as_figures(speeds), Figure("Stoker / PyTorch", ratio, "×", least=13, aim=30)]
