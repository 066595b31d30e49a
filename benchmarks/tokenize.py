"""Paragraphs of English through GPT-2's tokenizer to shards, beside the bare tokenizer on text that is in memory.

The tokenizer is downloaded from the Hugging Face hub, once.
"""

import statistics
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from time import perf_counter

import numpy as np
import tokenizers

import stoker
from benchmarks.harness import Figure, made, speeds_as_figures
from stoker.tools.tokenizing.inputs import TextFiles
from stoker.tools.tokenizing.run import tokenize
from stoker.tools.tokenizing.tokenizer import Tokenizer

NAME, PARAGRAPHS, ROUNDS = "openai-community/gpt2", 6_000, 3


def write_text(path):
    """Stretches of Python's own manual, of about the lengths of web pages."""
    chance, words = np.random.default_rng(0), " ".join(topics.values()).split()
    lengths = chance.lognormal(5.5, 0.8, PARAGRAPHS).astype(int) + 1
    starts = chance.integers(len(words) - lengths)
    path.write_text("\n\n".join(" ".join(words[at : at + n]) for at, n in zip(starts, lengths, strict=True)), "utf-8")


def run():
    text = made("paragraphs.txt", write_text)
    paragraphs = text.read_text("utf-8").split("\n\n")
    ours, bare = Tokenizer(NAME), tokenizers.Tokenizer.from_pretrained(NAME)
    encode_batch = bare.compile().encode_batch if hasattr(bare, "compile") else bare.encode_batch_fast
    expected = stoker.Ragged.from_rows([*encoding.ids, ours.eod] for encoding in encode_batch(paragraphs))

    def bare_seconds(take):
        began = perf_counter()
        for start in range(0, PARAGRAPHS, 1000):
            take(encode_batch(paragraphs[start : start + 1000]))
        return perf_counter() - began

    def stoker_seconds():
        with tempfile.TemporaryDirectory(dir=text.parent) as folder:
            began = perf_counter()
            tokenize(TextFiles([str(text)], "paragraph", None), ours, Path(folder))
            seconds, written = perf_counter() - began, stoker.open(folder)[:]["tokens"]
        assert np.array_equal(written.values, expected.values) and np.array_equal(written.offsets, expected.offsets)
        return seconds

    contenders = {
        "stoker tokenize": stoker_seconds,
        "bare tokenizer": lambda: bare_seconds(len),
        "bare tokenizer, taking the ids as lists": lambda: bare_seconds(lambda batch: [one.ids for one in batch]),
    }
    stoker_seconds()  # fills the tokenizer's cache of words, as `expected` did the other's
    rounds = [[seconds() for seconds in contenders.values()] for _ in range(ROUNDS)]
    medians = map(statistics.median, zip(*rounds, strict=True))
    speeds = {name: len(expected.values) / median for name, median in zip(contenders, medians, strict=True)}
    ratio = speeds["stoker tokenize"] / speeds["bare tokenizer"]
    return [
        *speeds_as_figures(speeds, "tokens/s"),
        Figure(f"Stoker / bare tokenizers {tokenizers.__version__}", ratio, "×", least=0.9),
    ]
