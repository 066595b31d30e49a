"""A shuffled Parquet epoch from an S3 server on loopback, with and without 30 ms added to each request.

The server and its proxy are processes of their own on the same machine, and use the same CPUs as the loader.
"""

import multiprocessing
from contextlib import contextmanager
from functools import partial

import numpy as np
import pyarrow.parquet as pq

import stoker
from benchmarks.harness import Figure, check_rows, made, race, speeds_as_figures
from benchmarks.memory import compare
from benchmarks.parquet import BATCH, GROUP, table, values
from tests.proxy import proxy_to
from tests.seaweed import Server

DELAY, SHARDS, WINDOW = 0.030, 4, "128MiB"


def _serve(port, delay, pipe):
    with proxy_to(port) as proxy:
        proxy.delay = delay
        pipe.send(proxy.url)
        while pipe.recv():
            pipe.send((proxy.sent, len(proxy.asked)))
            proxy.reset()


@contextmanager
def proxy(server, delay):
    """Gives the storage options, and a function for the bytes and the requests since it was last called."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(server.port, delay, theirs), daemon=True)
    process.start()
    try:
        key, secret = server.keys[0]
        options = {"endpoint": ours.recv(), "access_key_id": key, "secret_access_key": secret}
        yield options, lambda: ours.send(True) or ours.recv()
    finally:
        process.kill()
        process.join()


def loader(path, options=None, window=WINDOW):
    data = stoker.open(path, storage_options=options)
    return stoker.Loader(data, BATCH, shuffle=stoker.Shuffle(window), output="torch")


def run():
    def write(path):
        pq.write_table(table(), path, row_group_size=GROUP, use_dictionary=False)

    file = made("cloud.parquet", write)
    with Server() as server, proxy(server, 0) as (near, _), proxy(server, DELAY) as (far, count):
        urls = [server.upload(file, f"shards/{number}.parquet") for number in range(SHARDS)]
        check_rows(loader(urls[0], far, "32MiB"), values(), whole=True)
        count()
        rows = np.bincount(np.concatenate([batch["y"] for batch in loader(urls, far)]))
        assert (rows == SHARDS).all(), "rows were lost or repeated"
        fetched, requests = count()
        prefix = urls[0].rpartition("/")[0]
        contenders = {
            "from the page cache": partial(loader, [file] * SHARDS),
            "from the store": partial(loader, prefix, near),
            "from the store, 30 ms away": partial(loader, prefix, far),
        }
        speeds = race(contenders, {}, lambda batch: len(batch["y"]), rounds=5)
        # The path is a count here: the one object stands for as many files.
        arguments = f"stoker.open([{urls[0]!r}] * int(path), storage_options={near!r}), stoker.Shuffle('32MiB')"
        memory = compare("memory", f"__import__('warnings').simplefilter('ignore') or {arguments}", 1, 10)
    ratio = speeds["from the store, 30 ms away"] / speeds["from the store"]
    return [
        *speeds_as_figures(speeds),
        Figure("30 ms away / no delay", 100 * ratio, "%", least=70),
        Figure("bytes fetched / bytes of the files", fetched / (SHARDS * file.stat().st_size), "×", most=1.2),
        Figure("requests in an epoch", requests, ""),
        *memory,
    ]
