"""500k rows of 64 float32 and an int64 label in Parquet, in row groups of 16,384, shuffled in a window of 32 MiB."""

import warnings
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq

import stoker
from benchmarks import peers
from benchmarks.harness import CPUS, Figure, check_rows, made, race, speeds_as_figures, warm
from benchmarks.memory import compare

ROWS, GROUP, BATCH = 500_000, 16_384, 1024


def values():
    return np.random.default_rng(0).random((ROWS, 64), np.float32)


def table():
    return pa.table({"x": pa.FixedSizeListArray.from_arrays(values().ravel(), 64), "y": np.arange(ROWS)})


def file():
    return made("parquet.parquet", lambda path: pq.write_table(table(), path, row_group_size=GROUP))


def with_stoker(**settings):
    return stoker.Loader(stoker.open(file()), BATCH, shuffle=stoker.Shuffle("32MiB"), output="torch", **settings)


def as_arrays(batch):
    return {"x": batch["x"].flatten().to_numpy().reshape(-1, 64), "y": batch["y"].to_numpy()}


def one_reader():
    return map(as_arrays, pq.ParquetFile(file()).iter_batches(GROUP))


def scanner():
    return map(as_arrays, pyarrow.dataset.dataset(file()).to_batches(batch_size=GROUP))


def group_by_group():
    metadata = pq.read_metadata(file())

    def read(group):
        reader = pq.ParquetFile(file(), metadata=metadata, memory_map=True, pre_buffer=False)
        return [as_arrays(batch) for batch in reader.iter_batches(4096, [group], use_threads=False)]

    with ThreadPoolExecutor(CPUS) as threads:
        ahead = deque()
        for group in range(metadata.num_row_groups):
            ahead.append(threads.submit(read, group))
            if len(ahead) > 2 * CPUS:
                yield from ahead.popleft().result()
        for waiting in ahead:
            yield from waiting.result()


def hugging_face():
    """The conversion to its own files, which it needs first, is not timed."""
    datasets = peers.hugging_face()
    converted = datasets.Dataset.from_parquet(str(file()))

    def shuffled():
        return converted.shuffle(0, keep_in_memory=True).with_format("numpy").iter(BATCH)

    def streamed():
        stream = datasets.IterableDataset.from_parquet(str(file()))
        return stream.shuffle(0, buffer_size=(32 << 20) // 264).with_format("numpy").iter(BATCH)

    return {"Hugging Face": shuffled, "Hugging Face, streaming": streamed}


def memory():
    """One row group, which is larger than the window at either size."""

    def write(copies, path):
        rows = pa.concat_tables([table()] * copies)
        pq.write_table(rows, path, row_group_size=len(rows), use_dictionary=False)

    small, large = (made(f"parquet-group-{copies}.parquet", partial(write, copies)) for copies in (1, 10))
    quiet = "__import__('warnings').simplefilter('ignore', stoker.StokerWarning)"
    return compare("memory, one row group", f"{quiet} or stoker.open(path), stoker.Shuffle('8MiB')", small, large)


def run():
    warm(file())
    scans = {"one reader": one_reader, "dataset scanner": scanner, "a row group a thread": group_by_group}
    fast = {"Stoker": with_stoker} | {f"limit: pyarrow unshuffled, {name}": scan for name, scan in scans.items()}
    slow, x = hugging_face(), values()
    with warnings.catch_warnings():
        # A window holds 7 of the 31 row groups, and these rows are not sorted by anything that matters.
        warnings.simplefilter("ignore", stoker.StokerWarning)
        for name, batches in (fast | slow).items():
            check_rows(batches(), x, whole=name in fast)
        speeds = race(fast, slow, lambda batch: len(batch["y"]))
    limit = max(speed for name, speed in speeds.items() if name.startswith("limit"))
    return [
        *speeds_as_figures(speeds),
        Figure("Stoker / pyarrow's best unshuffled scan", 100 * speeds["Stoker"] / limit, "%", least=70, aim=100),
        Figure("Stoker / Hugging Face", speeds["Stoker"] / max(speeds[name] for name in slow), "×"),
        *memory(),
    ]
