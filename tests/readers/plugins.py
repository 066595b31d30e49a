"""Readers for the tests, over files of int64 numbers."""

import os
import threading

import numpy as np

import stoker


def write(folder, counts):
    """Sample n of the whole dataset is the number n."""
    folder.mkdir(exist_ok=True)
    for number, values in enumerate(np.split(np.arange(sum(counts), dtype="<i8"), np.cumsum(counts)[:-1])):
        values.tofile(folder / f"part-{number}.num")
    return folder


class Numbers(stoker.FormatReader):
    """It seeks and then reads, so it would go wrong if threads shared it."""

    extensions = ".num"

    def open(self, filename):
        return open(filename, "rb", buffering=0)

    def count(self, filename):
        return os.path.getsize(filename) // 8

    def get_sample(self, filename, sample_index):
        file = self.open_file_map[filename]
        file.seek(8 * sample_index)
        return {"n": int.from_bytes(file.read(8), "little")}


class Logged(Numbers):
    """Writes each call, with who made it, to a file that all processes share."""

    def __init__(self, log):
        self.log, self.name = log, os.urandom(8).hex()

    def say(self, *words):
        with open(self.log, "a") as log:
            log.write(" ".join(map(str, (self.name, os.getpid(), threading.get_ident(), *words))) + "\n")

    def open(self, filename):
        self.say("open", os.path.basename(filename))
        return super().open(filename)

    def close(self, filename):
        assert not self.open_file_map[filename].closed
        self.say("close", os.path.basename(filename))
        super().close(filename)

    def finalize(self):
        self.say("finalize", self.thread_index)


def calls(log):
    """For each instance that opened a file: its (process, thread, method, argument) calls."""
    found = {}
    for line in log.read_text().splitlines():
        name, *call = line.split()
        found.setdefault(name, []).append(tuple(call))
    return [own for own in found.values() if own[0][2] == "open"]


class Faulty(Numbers):
    def get_sample(self, filename, sample_index):
        row = super().get_sample(filename, sample_index)
        if row["n"] == 13:
            raise KeyError("unlucky")
        return row


NOT_A_CLASS = 3
