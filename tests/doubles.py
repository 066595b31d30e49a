"""Sources and objects whose every value follows from its row, and which record how they were read."""

import threading
import time

import numpy as np

from stoker import Field, Ragged


class Numbers:
    """The least that a source can be. `bad` rows raise."""

    def __init__(self, count, bad=()):
        self.count, self.bad, self.reads = count, set(bad), []

    def __len__(self):
        return self.count

    def read(self, rows, columns):
        self.reads.append(rows.copy())
        if self.bad and self.bad & set(rows.tolist()):
            raise OSError("damaged")
        batch = {"id": rows, "twice": np.stack([rows, rows], axis=1).astype(np.float32)}
        return {name: batch[name] for name in columns or batch}

    @property
    def rows_read(self):
        return sum(map(len, self.reads))


class Blocks(Numbers):
    """Blocks of the given lengths, at 100 bytes a row, with a column of each kind."""

    def __init__(self, lengths, bad=()):
        super().__init__(sum(lengths), bad)
        self.block_starts = np.cumsum([0, *lengths])[:-1]
        self.block_bytes = 100 * np.array(lengths)
        self.schema = {
            "id": Field(np.dtype(np.int64)),
            "run": Field(np.dtype(np.int64), (None,)),
            "text": Field(np.dtype(object)),
        }

    def read(self, rows, columns):
        super().read(rows, None)
        batch = expected(rows)
        return {name: batch[name] for name in columns or batch}


def expected(rows):
    lengths = rows % 4
    run = Ragged(np.repeat(rows + 1, lengths), np.append(0, np.cumsum(lengths)))
    return {"id": rows, "run": run, "text": [f"row {row}" for row in rows]}


class Documents:
    """Document i has the tokens from `1000 * (first + i) + 1` on. With `block`, so many of them are a block."""

    def __init__(self, lengths, block=None, first=0):
        self.sizes, self.first, self.reads = np.array(lengths, np.int64), first, []
        self.schema = {"id": Field(np.dtype(np.int64)), "tokens": Field(np.dtype(np.int64), (None,))}
        if block:
            self.block_starts = np.arange(0, max(len(lengths), 1), block)
            self.block_bytes = 100 * block

    def __len__(self):
        return len(self.sizes)

    def tokens(self, document):
        return [1000 * document + 1 + at for at in range(self.sizes[document - self.first])]

    def read(self, rows, columns):
        self.reads.append(rows.copy())
        numbers = rows + self.first
        batch = {"id": numbers, "tokens": Ragged.from_rows(map(self.tokens, numbers), np.int64)}
        return {name: batch[name] for name in columns or batch}


class Items:
    """A map-style object that notes which threads called it."""

    def __init__(self, count, bad=()):
        self.count, self.bad, self.calls, self.threads = count, set(bad), [], set()

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        self.calls.append(row)
        self.threads.add(threading.current_thread())
        if row in self.bad:
            raise KeyError("damaged")
        return {"id": row}


def rows(total, index=0, shards=1):
    return ({"id": row, "run": [row] * (row % 3 + 1)} for row in range(index, total, shards))


def noisy(row, generator):
    return row | {"noise": generator.random()}


def ids(batches, column="id"):
    return [row for batch in batches for row in batch[column].tolist()]


def plain(batches):
    """Batches in a form that == compares exactly."""
    return [
        {
            name: (str(value.dtype), value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value
            for name, value in batch.items()
        }
        for batch in batches
    ]


def eventually(holds, seconds=20):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.005)
