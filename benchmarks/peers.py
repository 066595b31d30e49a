"""Other loaders. SPDL and Grain read nothing themselves, so they are given the hand loop's function for a batch."""

import os

import numpy as np

from benchmarks.harness import CPUS, DATA, shuffled_rows


def through_spdl(fetch, lists, threads):
    from spdl.pipeline import PipelineBuilder

    pipe = PipelineBuilder().add_source(lists).pipe(fetch, concurrency=threads)
    pipeline = pipe.add_sink(16).build(num_threads=threads)
    with pipeline.auto_stop():
        yield from pipeline


def through_grain(fetch, lists, threads):
    import grain

    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=8 * threads)
    return grain.MapDataset.source(lists).map(fetch).to_iter_dataset(options)


def loaders(fetcher, count, batch_size):
    """Contenders by name. `fetcher()` opens the data, and gives the function from rows to their batch."""
    ways = {"SPDL": (through_spdl, (1, CPUS)), "Grain": (through_grain, (0, CPUS))}
    return {
        f"{name}, {threads} workers": lambda way=way, threads=threads: way(
            fetcher(), shuffled_rows(count, batch_size), threads
        )
        for name, (way, choices) in ways.items()
        for threads in choices
    }


def hugging_face():
    """Its `datasets` module, offline and quiet."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HOME=str(DATA / "hugging-face"))
    import datasets

    datasets.disable_progress_bars()
    return datasets


def shuffled_by_hugging_face(dataset, batch_size):
    order = np.random.default_rng(0).permutation(len(dataset))
    return dataset.select(order, keep_in_memory=True).with_format("numpy").iter(batch_size)
