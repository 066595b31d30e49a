"""200k rows of 16 decimals and an int64 label in CSV and in JSON Lines, shuffled in a window of 16 MiB.

Then Stoker's own code for CSV dialects and row boundaries, each against the library that could replace it.
"""

import csv as python_csv
import io
import shutil
import statistics
import tempfile
from functools import partial
from pathlib import Path
from time import perf_counter, process_time

import duckdb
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
from stoker.sources.text.csv_rows import Dialect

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


def saved_tables():
    """Yield one table in each of the ways that people and programs save it, with the rows that it holds."""
    names = ["id", "name", "price"]
    rows = [[number, f"item {number}" + ', "new"' * (number == 3), number + 0.25] for number in range(1, 21)]

    def text(lines=(names, *rows), **dialect):
        python_csv.writer(out := io.StringIO(), **{"lineterminator": "\n", **dialect}).writerows(lines)
        return out.getvalue()

    for mark in ",;\t|":
        clean = partial(text, delimiter=mark)
        ways = {
            "clean": clean(),
            "Windows": "\ufeff" + clean(lineterminator="\r\n"),
            "mixed line ends": clean().replace("\n", "\r\n", 5),
            "all quoted": clean(quoting=python_csv.QUOTE_ALL),
            "backslashes": clean().replace('""new""', '\\"new\\"'),
            "title": "Sales report\n\n" + clean(),
            "padded title": clean([["Sales report", "", ""], [""] * 3, names, *rows]),
            "comments": "# made by hand\n" + clean(),
            "sep line": f"sep={mark}\n" + clean(),
            "empty lines": clean([names, *rows[:5], [], *rows[5:], []]),
            "line of spaces": clean([names, *rows[:5], ["  "], *rows[5:]]),
            "empty rows": clean([names, *rows[:5], [""] * 3, *rows[5:]]),
            "delimiters after rows": clean([names, *([*row, ""] for row in rows)]),
        }
        for way, content in ways.items():
            yield f"{way} with {mark!r}", content, dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


def dialects():
    """The share of those files that each reads right with no option. A refusal is not right, and not misread."""
    readers = {
        "Stoker": lambda path: stoker.open(path)[:],
        "DuckDB's sniffer": lambda path: duckdb.read_csv(path).to_arrow_table().to_pydict(),
    }
    verdicts = {name: [] for name in readers}
    with tempfile.TemporaryDirectory() as folder:
        for number, (_, content, table) in enumerate(saved_tables()):
            (path := Path(folder, f"{number}.csv")).write_bytes(content.encode())
            for name, read in readers.items():
                try:
                    got = {column: list(cells) for column, cells in read(str(path)).items()}
                    verdicts[name].append("right" if got == table else "misread")
                except (stoker.DataError, duckdb.Error):
                    verdicts[name].append("refused")
    for name, found in verdicts.items():
        for verdict in ("right", "misread"):
            least = 100 if (name, verdict) == ("Stoker", "right") else None
            yield Figure(f"csv: dialects {verdict}, {name}", 100 * found.count(verdict) / len(found), "%", least=least)


def row_boundaries():
    """Blocks need the byte at which each row begins. pyarrow and DuckDB do not tell it, and Python's reader can."""
    data = b"".join(b'%d,"a cell,\nof two lines",%s\n' % (number, b"0.12345," * 15 + b"1") for number in range(15_000))

    def by_python():
        stream = io.BytesIO(data)
        return [stream.tell() for _ in python_csv.reader(map(bytes.decode, stream))]

    def by_stoker():
        return Dialect(",", '"', width=18).split(data, True)[1] + 1

    def seconds(find):
        began = process_time()
        find()
        return process_time() - began

    assert by_stoker().tolist() == by_python()
    ours, theirs = (min(seconds(find) for _ in range(5)) for find in (by_stoker, by_python))
    return Figure("csv: finding rows, Stoker / Python's csv", theirs / ours, "×", least=2)


def run():
    results = []
    for kind in READERS:
        for figure in figures(kind):
            figure.name = f"{kind}: {figure.name}"
            results.append(figure)
    return [*results, *dialects(), row_boundaries()]
