"""The processes that the soak watches. Each prints a line of totals after each round."""

import ctypes
import json
import logging
import os
import pickle
import random
import signal
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import stoker
from tests.soak.data import Passing, check_values, recipes
from tests.soak.usage import family

STEPS = 60


class Job:
    """All ranks of one run, and how often each row has come in this epoch."""

    def __init__(self, name, recipe, totals, saved=None):
        self.name, self.recipe, self.totals = name, recipe, totals
        self.state, self.counts = saved or (None, np.zeros(recipe.rows, int))
        self.loaders = self.loops = ()
        self.wounded = set()  # the loops that have lost a worker, and not yet said so

    def open(self, ranks):
        data, batch_size, options, *_ = self.recipe
        self.loaders = [
            stoker.Loader(data, batch_size, epochs=None, prefetch="4MiB", rank=rank, world_size=ranks, **options)
            for rank in range(ranks)
        ]
        for loader in self.loaders if self.state else ():
            loader.load_state_dict(json.loads(self.state))
        self.loops = list(map(iter, self.loaders))
        self.totals["loaders"] += ranks

    def save(self):
        (self.state,) = {json.dumps(loader.state_dict()) for loader in self.loaders}
        return self.state, self.counts

    def end(self):
        """Half the time the loaders are only dropped."""
        self.save()
        for loader in self.loaders if random.random() < 0.5 else ():
            loader.close()
        self.loaders = self.loops = ()

    def run(self, steps):
        while steps > 0 or self.wounded:
            steps -= 1
            epoch = self.loaders[0].epoch
            for loop in self.loops:
                batch = self._next(loop)
                check_values(batch)
                np.add.at(self.counts, batch["id"], 1)
                self.totals["rows"] += len(batch["id"])
                self._disturb(loop, batch if steps > 0 else {})
            if self.loaders[0].epoch != epoch:
                self._count(epoch)

    def _next(self, loop):
        while True:
            try:
                return next(loop)
            except Passing:
                self.totals["failed reads"] += 1
            except stoker.WorkerError:
                assert loop in self.wounded, "a worker died by itself"
                self.wounded.remove(loop)

    def _disturb(self, loop, batch):
        if random.random() < 0.02:
            loader = random.choice(self.loaders)
            loader.pause()
            loader.resume()
        if "pid" in batch and random.random() < 0.005 and (pid := int(batch["pid"][0])) in family(os.getpid())[1:]:
            os.kill(pid, signal.SIGKILL)
            self.wounded.add(loop)
            self.totals["killed workers"] += 1

    def _count(self, epoch):
        self.counts[list(self.recipe.lost)] += 1
        wrong = np.flatnonzero(self.counts != 1)
        assert not len(wrong), f"{self.name}, epoch {epoch}: the rows {wrong} came {self.counts[wrong]} times"
        self.counts[:] = 0
        self.totals["epochs"] += 1
        self.totals["skipped rows"] += len(self.recipe.lost)


def steady(book):
    """Lasts through the soak, and runs a round for each line of its input.

    Each recipe has a job whose loaders are never closed, and one that has new ones, on 1 to 3 ranks, for each round.
    """
    totals = Counter()
    kept, renewed = ([Job(name, recipe, totals) for name, recipe in book.items()] for _ in range(2))
    for job in kept:
        job.open(2)
    for _ in sys.stdin:
        for job in kept:
            job.run(STEPS)
        for job in renewed:
            job.open(random.randint(1, 3))
            job.run(random.randint(1, STEPS))
            job.end()
        # The freed memory that glibc keeps for each thread creeps up long after what is in use has settled.
        getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
        print(json.dumps(totals | Counter(objects=sys.getallocatedblocks())), flush=True)


def doomed(book, checkpoint):
    """Goes on from its checkpoint, on 1 to 3 ranks, until it is killed."""
    totals, saved = pickle.loads(checkpoint.read_bytes()) if checkpoint.exists() else (Counter(), {})
    jobs = [Job(name, book[name], totals, saved.get(name)) for name in ("parquet by length", "stream", "processes")]
    for job in jobs:
        job.open(random.randint(1, 3))
    while True:
        for job in jobs:
            job.run(random.randint(1, 10))
        checkpoint.with_suffix(".new").write_bytes(pickle.dumps((totals, {job.name: job.save() for job in jobs})))
        checkpoint.with_suffix(".new").replace(checkpoint)
        print(json.dumps(totals), flush=True)


if __name__ == "__main__":
    role, folder, url, seed = sys.argv[1:]
    random.seed(seed)
    warnings.filterwarnings("ignore", "a shuffle window")
    logging.getLogger("stoker").setLevel(logging.ERROR)
    book = recipes(Path(folder), url)
    steady(book) if role == "steady" else doomed(book, Path(folder) / "checkpoint")
