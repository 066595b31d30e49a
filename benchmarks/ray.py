"""A shuffled epoch of Parquet files with a transform, on a local Ray cluster: `stoker.ray.Workers` and Ray Data."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import stoker
from benchmarks.harness import CPUS, Figure, made, race, require_each_once, speeds_as_figures
from tests.ray_cluster import local_ray

FILES, ROWS, WIDTH, BATCH = 16, 65_536, 64, 1024


def write(folder):
    folder.mkdir()
    generator = np.random.default_rng(0)
    for number in range(FILES):
        x = pa.FixedSizeListArray.from_arrays(generator.random(ROWS * WIDTH, np.float32), WIDTH)
        table = pa.table({"x": x, "y": np.arange(ROWS) + number * ROWS})
        pq.write_table(table, folder / f"{number}.parquet", row_group_size=16_384, use_dictionary=False)


def transform(batch):
    x = batch["x"] if batch["x"].ndim == 2 else np.stack(batch["x"])
    return {"x": np.tanh((x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)), "y": batch["y"]}


def run():
    folder, cpus = made("ray-parquet", write), CPUS
    with local_ray(cpus):
        import ray.data

        ray.data.DataContext.get_current().enable_progress_bars = False

        def with_stoker():
            data = stoker.open(folder).map(transform)
            return stoker.Loader(data, BATCH, shuffle=stoker.Shuffle("64MiB"), workers=stoker.ray.Workers(cpus))

        def with_ray_data(**options):
            data = ray.data.read_parquet(str(folder), shuffle="files" if options else None)
            return data.map_batches(transform, batch_size=8 * BATCH).iter_batches(batch_size=BATCH, **options)

        contenders = {
            "Stoker": with_stoker,
            "Ray Data, with a shuffle buffer": lambda: with_ray_data(local_shuffle_buffer_size=250_000),
            "Ray Data, unshuffled": with_ray_data,
        }
        for batches in contenders.values():
            require_each_once([np.array(batch["y"]) for batch in batches()], FILES * ROWS)
        speeds = race(contenders, {}, lambda batch: len(batch["y"]), rounds=3)
    shuffled, unshuffled = (speeds["Stoker"] / speed for name, speed in speeds.items() if name != "Stoker")
    return [
        *speeds_as_figures(speeds),
        Figure("Stoker / Ray Data, shuffled", shuffled, "×", least=1),
        Figure("Stoker / Ray Data, unshuffled", unshuffled, "×"),
    ]
