"""200k rows of 16 decimals and an int64 label in CSV and in JSON Lines, shuffled in a window of 16 MiB."""

import shutil
import statistics
from functools import partial
from time import perf_counter

import numpy as np
from pyarrow import csv, json

import stoker
from benchmarks import peers
from benchmarks.harness import (
    DATA,
    Figure,
    check_rows,
    empty_cache,
    in_new_process,
    made,
    race,
    speeds_as_figures,
    warm,
)

ROWS, BATCH = 200_000, 1024
FEATURES = [f"x{number}" for number in range(16)]
READERS = {"csv": (csv.read_csv, csv.open_csv), "jsonl": (json.read_json, json.open_json)}


def values():
    return np.random.default_rng(0).normal(size=(ROWS, len(FEATURES))).round(5)


def file(kind, rows=ROWS):
    def write(path):
        pattern = ",".join(["%d"] + ["%r"] * len(FEATURES))
        if kind == "jsonl":
            pattern = '{"y": %d, ' + ", ".join(f'"{name}": %r' for name in FEATURES) + "}"
        text = "".join(pattern % (number, *row) + "\n" for number, row in enumerate(values()[:rows].tolist()))
        with open(path, "w") as out:
            out.write(",".join(["y", *FEATURES]) + "\n" if kind == "csv" else "")
            for _ in range(max(rows // ROWS, 1)):
                out.write(text)

    return made(f"tables-{rows}.{kind}", write)


def with_stoker(path):
    return stoker.Loader(stoker.open(path), BATCH, shuffle=stoker.Shuffle("16MiB"), output="torch")


def as_arrays(batches):
    return ({name: batch[name].to_numpy() for name in batch.schema.names} for batch in batches)


def hugging_face(kind, path):
    """The conversion to its own files, which it needs first, is timed apart."""
    datasets = peers.hugging_face()
    maker = "from_csv" if kind == "csv" else "from_json"
    shutil.rmtree(cache := DATA / "hugging-face" / "tables", ignore_errors=True)
    began = perf_counter()
    converted = getattr(datasets.Dataset, maker)(str(path), cache_dir=str(cache))
    seconds = perf_counter() - began

    def shuffled():
        return converted.shuffle(0, keep_in_memory=True).with_format("numpy").iter(BATCH)

    def streamed():
        # A buffer as large as the window would take longer to fill than the peer is timed for.
        stream = getattr(datasets.IterableDataset, maker)(str(path)).shuffle(0, buffer_size=4096)
        return stream.with_format("numpy").iter(BATCH)

    return {"Hugging Face": shuffled, "Hugging Face, streaming": streamed}, seconds


def openings(path):
    """Seconds to open a file with no index, and with one."""
    times = []
    for _ in range(3):
        with empty_cache():
            for _ in range(2):
                began = perf_counter()
                stoker.open(path)
                times.append(perf_counter() - began)
    return statistics.median(times[::2]), statistics.median(times[1::2])


def memory(small, large):
    """How far the peak of resident memory rises in the first pass, and by the end of an epoch after it."""
    code = """if True:
        import sys, warnings, stoker, pyarrow.compute, pyarrow.csv, pyarrow.json
        def peak(): return next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line) / 976.6
        warnings.simplefilter("ignore", stoker.StokerWarning)
        before = peak()
        data = stoker.open(sys.argv[1])
        opened = peak()
        sum(1 for _ in stoker.Loader(data, 1024, shuffle=stoker.Shuffle("4MiB"), prefetch="4MiB"))
        print([opened - before, peak() - before])
    """
    with empty_cache():
        peaks = [in_new_process(code, path) for path in (small, large)]
    for name, low, high in zip(("memory to open", "memory with an epoch"), *peaks, strict=True):
        yield Figure(f"{name}, small data", low, "MB")
        yield Figure(f"{name}, ten times the data", high, "MB", most=round(1.15 * low + 10))


def stacked(batches):
    """As float32, which is what Hugging Face gives."""
    for batch in batches:
        yield {
            "x": np.column_stack([batch[name] for name in FEATURES]).astype(np.float32),
            "y": np.asarray(batch["y"]).astype(np.int64),
        }


def figures(kind):
    warm(path := file(kind))
    whole, streaming = READERS[kind]
    fast = {
        "Stoker": partial(with_stoker, path),
        "limit: pyarrow unshuffled, whole": lambda: as_arrays(whole(path).to_batches()),
        "limit: pyarrow unshuffled, streaming": lambda: as_arrays(streaming(path)),
    }
    (slow, conversion), x = hugging_face(kind, path), values()
    for name, batches in (fast | slow).items():
        check_rows(stacked(batches()), x.astype(np.float32), whole=name in fast)
    speeds = race(fast, slow, lambda batch: len(batch["y"]), rounds=5)
    limit = max(speed for name, speed in speeds.items() if name.startswith("limit"))
    first, later = openings(path)
    return [
        *speeds_as_figures(speeds),
        Figure("Stoker / pyarrow's best unshuffled read", 100 * speeds["Stoker"] / limit, "%"),
        Figure("Stoker / Hugging Face", speeds["Stoker"] / max(speeds[name] for name in slow), "×"),
        Figure("first opening", first, "s"),
        Figure("first opening / pyarrow's read", first * limit / ROWS, "×"),
        Figure("first opening / Hugging Face's conversion", first / conversion, "×"),
        Figure("later opening", 1000 * later, "ms"),
        *memory(path, file(kind, 10 * ROWS)),
    ]


def run():
    results = []
    for kind in READERS:
        for figure in figures(kind):
            figure.name = f"{kind}: {figure.name}"
            results.append(figure)
    return results
