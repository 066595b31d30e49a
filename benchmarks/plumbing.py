"""Stoker's own loop over compressed streams, and its own retries, beside the library that would replace each."""

import bz2
import gzip
import io
import lzma
import random
import statistics
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial

import numpy as np

import stoker
from benchmarks.harness import Figure, made
from stoker.storage import unpack
from stoker.storage.files import File
from tests.proxy import Loopback, refusal

TEXT_BYTES, DAMAGED = 16 << 20, 200
LIBRARIES = {"gzip": gzip, "bz2": bz2, "lzma": lzma}


def seconds_of(contenders, rounds=5):
    """Return each one's median CPU seconds. They take turns, and must all give the same result."""
    seconds, results = {name: [] for name in contenders}, []
    for _ in range(rounds):
        for name, work in contenders.items():
            began = time.process_time()
            result = work()
            seconds[name].append(time.process_time() - began)
            results = results or [result]
            assert result == results[0], name
    return {name: statistics.median(own) for name, own in seconds.items()}


def text(size):
    return ",".join(map(str, np.random.default_rng(0).integers(0, 10**7, size // 8).tolist())).encode()


def our_size(path, packing):
    return sum(map(len, unpack.pieces(File.at(str(path)), packing)))


def library_size(path, packing):
    with LIBRARIES[packing].open(path) as stream:
        return sum(map(len, iter(partial(stream.read, 1 << 20), b"")))


def gzip_speed():
    path = made("plumbing.gz", lambda path: path.write_bytes(gzip.compress(text(TEXT_BYTES), 6)))
    seconds = seconds_of({"Stoker": partial(our_size, path, "gzip"), "gzip.open": partial(library_size, path, "gzip")})
    yield Figure("gzip, Stoker / gzip.open", seconds["gzip.open"] / seconds["Stoker"], "×")


def silent_losses():
    """Count the files of two streams, with one bit of the second flipped, that read as shorter with no error."""
    path, part, chance = made("plumbing-damaged", lambda path: path.touch()), text(2000), random.Random(0)
    for packing, library in LIBRARIES.items():
        stream, short = library.compress(part), {our_size: 0, library_size: 0}
        for _ in range(DAMAGED):
            second = bytearray(stream)
            second[chance.randrange(len(second))] ^= 1 << chance.randrange(8)
            path.write_bytes(stream + second)
            for size in short:
                with suppress(Exception):
                    short[size] += size(path, packing) < 2 * len(part)
        yield Figure(f"damaged {packing} read as shorter, Stoker", 100 * short[our_size] / DAMAGED, "%", most=0)
        yield Figure(f"damaged {packing} read as shorter, {packing}.open", 100 * short[library_size] / DAMAGED, "%")


def retries():
    """Count the passing faults of S3 that a read survives. obstore gives the last two the type of a lasting one."""
    import obstore.store

    np.save(saved := io.BytesIO(), np.arange(100_000))
    body = saved.getvalue()
    faults = [refusal(503, "SlowDown"), refusal(429, "Busy"), "cut", "stall", "silence"]
    faults += [refusal(400, "RequestTimeout"), refusal(400, "ExpiredToken")]

    def answer(asked):
        headers = {"ETag": '"1"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        if "?" in asked.target:
            return 200, {}, b"<ListBucketResult></ListBucketResult>"
        if "Range" not in asked.headers:
            return (200, headers, body) if asked.target.endswith(".npy") else refusal(404, "NoSuchKey")
        first, last = map(int, asked.headers["Range"].removeprefix("bytes=").split("-"))
        return 206, headers | {"Content-Range": f"bytes {first}-{last}/{len(body)}"}, body[first : last + 1]

    with Loopback(answer) as server:
        keys = {"endpoint": server.url, "access_key_id": "dummy", "secret_access_key": "dummy"}
        data = stoker.open("s3://data/x.npy", storage_options=keys | {"timeout": 0.2})
        settings = {"allow_http": True, "read_timeout": timedelta(seconds=0.2)}
        store = obstore.store.S3Store("data", **keys, client_options=settings)
        for name, read in {"Stoker": lambda: data[:], "obstore": lambda: store.get("x.npy").bytes()}.items():
            survived = 0
            for fault in faults:
                server.reset()
                server.fault = lambda asked, fault=fault: fault if len(server.asked) == 1 else None
                with suppress(OSError, obstore.exceptions.BaseError):
                    read()
                    survived += len(server.asked) > 1
            least = len(faults) if name == "Stoker" else None
            yield Figure(f"of {len(faults)} passing faults, survived by {name}", survived, "faults", least=least)


def run():
    return [*gzip_speed(), *silent_losses(), *retries()]
