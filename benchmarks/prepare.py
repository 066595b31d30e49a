"""Parquet text through GPT-2's tokenizer, a filter and `cache`, beside the bare tokenizer and `datasets.map`.

The tokenizer is downloaded from the Hugging Face hub, once.
"""

import os
import statistics
import tempfile
from functools import cache
from pydoc_data.topics import topics
from time import perf_counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers

import stoker
from benchmarks.harness import DATA, Figure, made, speeds_as_figures

NAME, SHARDS, DOCUMENTS, FEWEST_TOKENS, ROUNDS = "openai-community/gpt2", 4, 5_000, 100, 3


def corpus(shards=SHARDS, documents=DOCUMENTS):
    """Return a folder of Parquet shards, each with so many stretches of Python's manual as long as web pages."""

    def write(folder):
        folder.mkdir(exist_ok=True)
        words = " ".join(topics.values()).split()
        for shard in range(shards):
            chance = np.random.default_rng(shard)
            lengths = chance.lognormal(5.5, 0.8, documents).astype(int).clip(1, len(words) // 2)
            starts = chance.integers(len(words) - lengths)
            texts = [" ".join(words[at : at + n]) for at, n in zip(starts, lengths, strict=True)]
            pq.write_table(pa.table({"text": texts}), folder / f"{shard:05}.parquet", row_group_size=1000)

    return made(f"documents-{shards}x{documents}", write)


@cache
def tokenizer():
    return tokenizers.Tokenizer.from_pretrained(NAME)


def tokenize(batch):
    return {"input_ids": [encoding.ids for encoding in tokenizer().encode_batch_fast(batch["text"])]}


def bare_seconds(texts):
    """Time the tokenizer alone, on all cores, over text that is in memory. Nothing takes the ids from it."""
    began = perf_counter()
    for start in range(0, len(texts), 1000):
        tokenizer().encode_batch_fast(texts[start : start + 1000])
    return perf_counter() - began


def stoker_seconds(folder, workers, expected):
    with tempfile.TemporaryDirectory(dir=DATA) as scratch:
        began = perf_counter()
        data = stoker.open(folder).map(tokenize).filter(lambda batch: batch["input_ids"].lengths >= FEWEST_TOKENS)
        data = data.cache(scratch, key=NAME, workers=workers)
        seconds, written = perf_counter() - began, data[:]["input_ids"]
    assert np.array_equal(written.values, expected.values) and np.array_equal(written.offsets, expected.offsets)
    return seconds


def _tokenize_and_filter(batch):
    return {"input_ids": [ids for ids in tokenize(batch)["input_ids"] if len(ids) >= FEWEST_TOKENS]}


def datasets_seconds(folder, processes, expected):
    """The filter is a part of the one map, which is quicker than a `filter` after it."""
    import datasets

    datasets.disable_progress_bars()
    environment = os.environ
    with tempfile.TemporaryDirectory(dir=DATA) as scratch:
        began = perf_counter()
        data = datasets.Dataset.from_parquet(sorted(map(str, folder.iterdir())), cache_dir=scratch)
        options = {"batched": True, "remove_columns": ["text"], "num_proc": processes, "new_fingerprint": "tokens"}
        data = data.map(_tokenize_and_filter, **options)
        seconds = perf_counter() - began
        assert len(data) == len(expected) and data[-1]["input_ids"] == expected[-1].tolist()
    # With processes, `map` turns off the tokenizer's threads for good, and leaves a copy in the place of `os.environ`.
    os.environ = environment  # noqa: B003
    environment["TOKENIZERS_PARALLELISM"] = "true"
    return seconds


def run():
    folder = corpus()
    texts = pq.read_table(folder)["text"].to_pylist()
    rows = tokenize({"text": texts})["input_ids"]
    tokens, expected = sum(map(len, rows)), stoker.Ragged.from_rows(row for row in rows if len(row) >= FEWEST_TOKENS)
    del rows
    contenders = {
        "Stoker": lambda: stoker_seconds(folder, None, expected),
        "Stoker, workers=2": lambda: stoker_seconds(folder, 2, expected),
        "bare tokenizer": lambda: bare_seconds(texts),
        "datasets.map": lambda: datasets_seconds(folder, None, expected),
        "datasets.map, a process a core": lambda: datasets_seconds(folder, os.cpu_count(), expected),
    }
    rounds = [[seconds() for seconds in contenders.values()] for _ in range(ROUNDS)]
    medians = map(statistics.median, zip(*rounds, strict=True))
    speeds = {name: tokens / median for name, median in zip(contenders, medians, strict=True)}
    ours, peer = speeds["Stoker"], max(speed for name, speed in speeds.items() if name.startswith("datasets"))
    return [
        *speeds_as_figures(speeds, "tokens/s"),
        Figure(
            f"Stoker / bare tokenizers {tokenizers.__version__}", ours / speeds["bare tokenizer"], "×", 0.8, aim=0.95
        ),
        Figure("Stoker / datasets.map at its best", ours / peer, "×", least=1, aim=2),
    ]
