"""The default `workers` and `prefetch`, as a share of the speed with the best of the other settings.

The fastest of many noisy runs looks faster than it is, so the winner of the search then races the defaults afresh.
"""

from functools import partial

from benchmarks import cold, hdf5, images, parquet, ragged, rows, sqlite, tfrecord, tokens, zarr
from benchmarks.harness import CPUS, Figure, evict, race, warm

SETTINGS = [{"workers": count} for count in sorted({0, 1, CPUS + 1, 2 * CPUS})] + [
    {"prefetch": size} for size in ("8MiB", "32MiB", "1GiB")
]


def workloads():
    """Each one's name, its loader as a function of the settings, and its files."""
    yield "rows", rows.with_stoker, rows.files().values()
    yield "small", partial(rows.with_stoker, 32), rows.files().values()
    yield "tokens", tokens.with_stoker, [tokens.file()]
    yield "ragged", partial(ragged.with_stoker, *ragged.sequences()[1:]), []
    yield "hdf5", partial(hdf5.with_stoker, hdf5.file("rounded")), [hdf5.file("rounded")]
    yield "zarr", zarr.with_stoker, []
    yield "parquet", parquet.with_stoker, [parquet.file()]
    yield "sqlite", sqlite.with_stoker, [sqlite.file()]
    yield "tfrecord", tfrecord.with_stoker, tfrecord.files()[1].iterdir()
    yield "images", images.from_folder, []


def share(name, loader, search, rounds, **options):
    ways = {", ".join(f"{key}={value}" for key, value in some.items()): partial(loader, **some) for some in SETTINGS}
    found = race(ways, {}, lambda _: 1, search, **options)
    best = max(found, key=found.get)
    speeds = race({"defaults": loader, best: ways[best]}, {}, lambda _: 1, rounds, **options)
    return Figure(f"{name}, against {best}", 100 * speeds["defaults"] / speeds[best], "%", least=90)


def run():
    for name, loader, files in workloads():
        warm(*files)
        sum(1 for _ in loader())
        yield share(name, loader, search=3, rounds=9)
    yield share("cold", cold.with_stoker, search=1, rounds=3, before=lambda: evict(cold.file()))
