"""500k rows of 64 float32 and an int64 label in a Lance table and in a Delta table, shuffled in a window of 32 MiB."""

import warnings
from functools import partial

import lance
import lancedb
import pyarrow as pa
from deltalake import DeltaTable, WriterProperties, write_deltalake
from lancedb.permutation import Permutation, permutation_builder
from lancedb.streaming import StreamingDataset
from torch.utils.data import DataLoader

import stoker
from benchmarks.harness import Figure, check_rows, made, race, speeds_as_figures, warm
from benchmarks.parquet import BATCH, GROUP, as_arrays, table, values

# lancedb can move runs of neighbours together. With 128, a batch comes from only eight places.
CLUMPS = (None, 128)


def lance_table():
    return made("table.lance", lambda path: lance.write_dataset(table(), path))


def delta_table():
    properties = WriterProperties(max_row_group_size=GROUP, compression="SNAPPY")
    return made("table.delta", lambda path: write_deltalake(path, table(), writer_properties=properties))


def with_stoker(path):
    return stoker.Loader(stoker.open(path), BATCH, shuffle=stoker.Shuffle("32MiB"), output="torch")


def in_lancedb():
    return lancedb.connect(lance_table().parent).open_table("table")


def permuted(order, read):
    """Reads of many batches at once are its quickest. To make the order is not timed."""
    for rows in Permutation.from_tables(in_lancedb(), order).with_format("arrow").iter(read):
        yield from (as_arrays(rows.slice(start, BATCH)) for start in range(0, len(rows), BATCH))


def streamed():
    def rows(batch):
        arrays = as_arrays(batch)
        return [{"x": x, "y": y} for x, y in zip(arrays["x"].copy(), arrays["y"].tolist(), strict=True)]

    return DataLoader(StreamingDataset(in_lancedb(), read_batch_size=4 * BATCH, transform=rows), BATCH)


def lancedb_loaders():
    loaders = {"lancedb StreamingDataset": streamed}
    for clump in CLUMPS:
        order = permutation_builder(in_lancedb()).shuffle(seed=0, clump_size=clump).execute()
        for read in (BATCH, 16 * BATCH):
            name = f"lancedb Permutation, {f'clumps of {clump}' if clump else 'by row'}, reads of {read}"
            loaders[name] = partial(permuted, order, read)
    return loaders


def lance_scan():
    return map(as_arrays, lance.dataset(lance_table()).to_batches(batch_size=GROUP))


def delta_scan():
    return map(as_arrays, pa.RecordBatchReader.from_stream(DeltaTable(delta_table()).scan()))


def delta_pyarrow():
    return map(as_arrays, DeltaTable(delta_table()).to_pyarrow_dataset().to_batches(batch_size=GROUP))


def run():
    warm(*(file for path in (lance_table(), delta_table()) for file in path.rglob("*") if file.is_file()))
    delta_scans = {
        "limit: deltalake unshuffled, scan": delta_scan,
        "limit: deltalake unshuffled, pyarrow": delta_pyarrow,
    }
    fast = {
        "Stoker, Lance": partial(with_stoker, lance_table()),
        "limit: Lance unshuffled": lance_scan,
        "Stoker, Delta": partial(with_stoker, delta_table()),
        **delta_scans,
    }
    slow, x = lancedb_loaders(), values()
    with warnings.catch_warnings():
        # These rows are not sorted by anything that matters.
        warnings.simplefilter("ignore", stoker.StokerWarning)
        for name, batches in (fast | slow).items():
            check_rows(batches(), x, whole=name in fast)
        speeds = race(fast, slow, lambda batch: len(batch["y"]), rounds=7)
    ours, theirs = speeds["Stoker, Lance"], max(speeds[name] for name in slow)
    return [
        *speeds_as_figures(speeds),
        Figure("Stoker / lancedb's best shuffled loader", ours / theirs, "×", least=1),
        Figure("Stoker / Lance's unshuffled scan", 100 * ours / speeds["limit: Lance unshuffled"], "%"),
        Figure(
            "Stoker / deltalake's best unshuffled scan",
            100 * speeds["Stoker, Delta"] / max(speeds[name] for name in delta_scans),
            "%",
        ),
    ]
