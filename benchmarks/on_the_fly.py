"""Two corpora of Parquet text through GPT-2's tokenizer, mixed 70 to 30 and packed into batches of 8 × 2,048.

Each contender starts afresh and is timed over 8M tokens. The peers mix by rows and pack by cutting the tokens laid end
to end, which costs less than Stoker's shares by tokens and whole documents.
"""

import json
import statistics
from functools import partial
from itertools import chain, islice
from time import perf_counter

import numpy as np
import pyarrow.parquet as pq

import stoker
from benchmarks.harness import CPUS, Figure, in_new_process, speeds_as_figures
from benchmarks.prepare import bare_seconds, corpus, tokenize, tokenizer
from benchmarks.probes import private_megabytes

SEQ_LEN, ROWS, TOKENS, ROUNDS = 2048, 8, 8_000_000, 3
WEIGHTS = {"web": 0.7, "code": 0.3}


def files(shards):
    found = sorted(map(str, corpus(shards).iterdir()))
    return {"web": found[: shards * 3 // 4], "code": found[shards * 3 // 4 :]}


def with_stoker(paths, shuffle=True):
    parts = {name: stoker.open(own).map(tokenize).stream() for name, own in paths.items()}
    packed = stoker.Packed("input_ids", SEQ_LEN, ROWS, truncate=True)
    data = stoker.mix(parts, WEIGHTS, by="input_ids")
    return stoker.Loader(data, packed, shuffle=shuffle, epochs=None, output="torch")


def tokenize_and_cut(texts):
    flat = np.fromiter(chain.from_iterable(tokenize({"text": texts})["input_ids"]), np.int64)
    return flat[: len(flat) - len(flat) % SEQ_LEN].reshape(-1, SEQ_LEN)


def with_datasets(paths):
    import datasets

    datasets.disable_progress_bars()
    parts = [datasets.IterableDataset.from_parquet(own) for own in paths.values()]
    mixed = datasets.interleave_datasets(parts, list(WEIGHTS.values()), seed=0).shuffle(0, buffer_size=1000)
    packed = mixed.map(
        lambda batch: {"input_ids": list(tokenize_and_cut(batch["text"]))}, batched=True, remove_columns="text"
    )
    return ({"input_ids": np.stack(batch["input_ids"])} for batch in packed.iter(ROWS))


def with_grain(paths, threads):
    """It reads no Parquet in a random order, so the text is put in memory first."""
    import grain

    parts = [
        grain.MapDataset.source(pq.read_table(own)["text"].to_pylist()).shuffle(0).repeat() for own in paths.values()
    ]
    packed = grain.MapDataset.mix(parts, list(WEIGHTS.values())).batch(256, batch_fn=list).map(tokenize_and_cut)
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=threads)
    batches = iter(packed.to_iter_dataset(options))
    return ({"input_ids": rows[at : at + ROWS]} for rows in batches for at in range(0, len(rows), ROWS))


def speed(make):
    count, began = 0, perf_counter()
    for batch in (batches := make()):
        count += int(batch["segment_ids"].count_nonzero()) if "segment_ids" in batch else batch["input_ids"].size
        if count >= TOKENS:
            break
    seconds = perf_counter() - began
    batches.close()
    assert count >= TOKENS
    return count / seconds


def probe(shards):
    """Print the seconds to the first batch, and the most private memory over 300 batches in windows of 16 MiB."""
    import torch  # noqa: F401

    tokenize({"text": ["It loads the tokenizer."]})
    before = peak = private_megabytes()
    with with_stoker(files(shards), stoker.Shuffle("16MiB")) as loader:
        for _ in islice(loader, 300):
            peak = max(peak, private_megabytes())
    began = perf_counter()
    with with_stoker(files(shards)) as loader:
        next(iter(loader))
        print(json.dumps([perf_counter() - began, peak - before]))


def run():
    # No part may run out while it is timed, because `datasets` then sleeps for five seconds.
    paths, texts = files(8), pq.read_table(corpus())["text"].to_pylist()[:8000]
    tokens = sum(len(encoding) for encoding in tokenizer().encode_batch_fast(texts))
    contenders = {
        "Stoker": partial(speed, partial(with_stoker, paths)),
        "datasets, streaming": partial(speed, partial(with_datasets, paths)),
        **{f"Grain, {threads} threads": partial(speed, partial(with_grain, paths, threads)) for threads in (0, CPUS)},
        "limit: the bare tokenizer": lambda: tokens / bare_seconds(texts),
    }
    rounds = [[measure() for measure in contenders.values()] for _ in range(ROUNDS)]
    speeds = dict(zip(contenders, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    with with_stoker(paths) as loader:
        fill = np.mean([float((batch["segment_ids"] > 0).float().mean()) for batch in islice(loader, 200)])
    files(40)
    code = "from benchmarks.on_the_fly import probe; import sys; probe(int(sys.argv[1]))"
    (first, small), (large_first, large) = (in_new_process(code, shards) for shards in (4, 40))
    ours, grain = speeds["Stoker"], max(value for name, value in speeds.items() if name.startswith("Grain"))
    return [
        *speeds_as_figures(speeds, "tokens/s"),
        Figure("Stoker / the bare tokenizer", 100 * ours / speeds["limit: the bare tokenizer"], "%", least=70, aim=90),
        Figure("Stoker / datasets, streaming", ours / speeds["datasets, streaming"], "×", least=1.5, aim=3),
        Figure("Stoker / Grain at its best", ours / grain, "×"),
        Figure("fill", 100 * fill, "%", least=98),
        Figure("first batch", first, "s", most=2),
        Figure("first batch, ten times the corpus", large_first, "s", most=2),
        Figure("memory", small, "MB"),
        Figure("memory, ten times the corpus", large, "MB", most=round(1.15 * small + 10)),
    ]
