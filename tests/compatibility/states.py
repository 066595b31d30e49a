"""Loaders' states, each with the batches that came before it and those that must come after it."""

import shutil
from functools import partial
from itertools import islice

import numpy as np

import stoker
from tests.compatibility.archives import Case, load, save
from tests.compatibility.samples import SAMPLES
from tests.support import few_blocks

_START = {"epoch": 0, "position": 0, "cuts": [], "loop": None}
LENGTHS = [1 + row * row % 11 for row in range(120)]


class Rows:
    """A source whose rows are numbered from `first`. With `block`, so many of them are a block of 100 bytes a row."""

    def __init__(self, count, block=None, first=0):
        self.count, self.first = count, first
        self.schema = {"id": stoker.Field(np.dtype(np.int64)), "tokens": stoker.Field(np.dtype(np.int64), (None,))}
        if block:
            self.block_starts, self.block_bytes = np.arange(0, count, block), 100 * block

    def __len__(self):
        return self.count

    def read(self, rows, columns):
        ids, lengths = rows + self.first, np.array(LENGTHS)[rows % len(LENGTHS)]
        batch = {"id": ids, "tokens": stoker.Ragged(np.repeat(ids, lengths), np.append(0, np.cumsum(lengths)))}
        return {name: batch[name] for name in columns or batch}


class Counter:
    """A stream with a state of its own."""

    start = 0

    def __iter__(self):
        self.next, self.start = self.start, 0
        while self.next < 90:
            self.next += 1
            yield {"id": self.next - 1}

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.start = state["next"]


def _values(batch):
    return batch["tokens" if "segment_ids" in batch and "tokens" in batch else "id"].tolist()


def _take(loader, steps):
    return [_values(batch) for batch in islice(loader, steps)]


def case(make, legs=((2, 5), (2, None)), prepare=lambda: None, needs=()):
    """Each leg has so many ranks and steps, and starts from the states of the one before. The last runs two loops.

    A leg may have its own `make` as a third item.
    """

    def run(states, world_size, steps, make=make):
        batches, after = [], []
        for rank in range(world_size):
            with make(rank=rank, world_size=world_size) as loader, few_blocks():
                if states:
                    loader.load_state_dict(states[rank % len(states)])
                batches.append(_take(loader, steps) if steps else [_take(loader, 150), _take(loader, 150)])
                after.append(loader.state_dict())
        return batches, after

    def write():
        batches, states = [], None
        for number, leg in enumerate(legs):
            save(f"before-leg-{number}.json", states)
            taken, states = run(states, *leg)
            batches.append(taken)
        return batches

    def read():
        states = [load(f"before-leg-{number}.json") for number in range(len(legs))]
        # The first leg had no state. One at the very start makes the loader follow the orders of that version.
        states[0] = None if "strands" in states[1][0] else [states[1][0] | _START]
        return [run(before, *leg)[0] for before, leg in zip(states, legs, strict=True)]

    return Case(prepare, write, read, needs, in_place=False)


def loader(data, batching=lambda: 4, **options):
    return lambda **ranks: stoker.Loader(data(), batching(), seed=7, **options, **ranks)


def _write_volume():
    import h5py

    with h5py.File("volume.h5", "w") as file:
        file.create_dataset("x", (96, 128, 128), "f4", chunks=(16, 32, 32), compression="gzip")


def _patches(count=None):
    data = stoker.open("volume.h5").patches((20, 24, 24), count=count)
    return data.map(lambda batch: {"id": batch["corner"] @ [1 << 16, 1 << 8, 1]})


def _offsets():
    episodes = stoker.from_arrays({"episode": np.arange(200) // 23})
    return stoker.zip([stoker.Dataset(Rows(200, 9)).select("id"), episodes]).sliding(
        offsets={"id": [-2, 3]}, by="episode"
    )


def _of_files(sample):
    """No index is kept, so a new one has to give the same blocks."""
    blocks = loader(sample.open, lambda: 16, shuffle=stoker.Shuffle("256KiB", mode="blocks"))
    made = case(blocks, ((2, 3), (3, None)), sample.write, sample.needs)

    def write():
        expected = made.write()
        shutil.rmtree("home", ignore_errors=True)
        return expected

    return made._replace(write=write)


def _resumed(whole):
    """A loader that is given no state now takes another order, so the first leg is not compared."""
    return whole._replace(write=lambda: whole.write()[1:], read=lambda: whole.read()[1:])


def _concat_after_mix():
    return stoker.concat([_mix(), Rows(40, 5, 300)])


def _arrays():
    return stoker.from_arrays({"id": np.arange(101), "name": [f"row {row}" for row in range(101)]})


def _views():
    first, second = stoker.Dataset(Rows(150, 7)).select("id").split([100, 50], seed=3)
    return stoker.concat([second, first.where(lambda batch: batch["id"] % 5 > 0, ["id"])])


def _mix():
    return stoker.mix([Rows(9), Rows(80, 6, 100), Rows(70, 7, 200)], [1, 3, 2], length=100)


def _changing_mix(block=None, batching=lambda: 4, shuffle=True):
    """Weights change, a part leaves and comes back, and one leg changes only the ranks."""

    def of(**weights):
        parts = {"a": Rows(9), "b": Rows(80, block, 100), "c": Rows(70, block, 200)}
        return loader(lambda: stoker.mix({name: parts[name] for name in weights}, weights), batching, shuffle=shuffle)

    return case(of(a=1, b=3), ((2, 3), (3, 2, of(b=1, c=2)), (2, 2, of(b=1, c=2)), (2, None, of(a=1, b=1, c=4))))


def _resample(block=None):
    return stoker.Dataset(Rows(90, block)).resample(np.arange(90) % 4, length=110)


def _rare_rows():
    return stoker.Dataset(Rows(90, 7)).resample(np.where(np.arange(90) < 3, 30, 1))


def _unique_lengths():
    return stoker.from_arrays({"id": np.arange(101), "lengths": [[1] * (1 + row * 37 % 101) for row in range(101)]})


def _stream(sharded=False):
    def rows(index=0, count=1):
        return ({"id": row} for row in range(index, 91, count))

    return stoker.from_iterable(rows, buffer=16, sharded=sharded)


RESIZED = ((4, 2), (2, 2), (3, 2), (5, None))
WINDOWS = stoker.Shuffle(3000)
_plain, _blocks = partial(Rows, 120), partial(Rows, 120, 7)
_GROUPINGS = {
    "by-length": lambda: stoker.ByLength("tokens", max_tokens=20),
    "by-length-buckets": lambda: stoker.ByLength("tokens", max_rows=4, boundaries=[3, 6, 11]),
    "packed": lambda: stoker.Packed("tokens", 12, 2),
    "packed-split": lambda: stoker.Packed("tokens", 8, 2, split=True),
}

_REGROUPINGS = {
    "by-length": lambda: stoker.ByLength("lengths", max_tokens=400),
    "packed": lambda: stoker.Packed("lengths", 150, 2),
}

CASES = {
    "unshuffled": case(loader(_arrays), RESIZED),
    "full": case(loader(_arrays, shuffle=True), RESIZED),
    "full-epochs": case(loader(_arrays, shuffle=True, epochs=3, drop_last=True), ((2, 15), (2, None))),
    "full-at-an-end": case(loader(_arrays, shuffle=True), ((2, 13), (2, None))),
    "full-huge": case(loader(lambda: Rows(10**10 + 19), shuffle=True), ((2, 5), (3, 5))),
    "full-object": case(loader(lambda: [{"id": row} for row in range(67)], shuffle=True)),
    "blocks": case(loader(_blocks, shuffle=WINDOWS)),
    "blocks-resized": case(loader(_blocks, shuffle=WINDOWS), RESIZED),
    "blocks-lanes": case(loader(_blocks, shuffle=stoker.Shuffle(2000, lanes=4)), ((2, 3), (4, 2), (1, None))),
    "blocks-one-window": case(loader(_blocks, shuffle=True), RESIZED),
    "blocks-views": case(loader(_views, shuffle=WINDOWS), RESIZED),
    "mix": case(loader(lambda: stoker.mix([Rows(9), Rows(80, first=100)], [1, 3]), shuffle=True), RESIZED),
    "mix-blocks": case(loader(_mix, shuffle=stoker.Shuffle(5000)), RESIZED),
    "concat-after-mix": _resumed(case(loader(_concat_after_mix, shuffle=WINDOWS), RESIZED)),
    "mix-packed": case(loader(_mix, _GROUPINGS["packed"], shuffle=stoker.Shuffle(5000))),
    "named-mix": _changing_mix(),
    "named-mix-unshuffled": _changing_mix(shuffle=False),
    "named-mix-blocks": _changing_mix(6, shuffle=stoker.Shuffle(5000)),
    **{
        f"named-mix-{name}": _changing_mix(6, _GROUPINGS[name], stoker.Shuffle(5000))
        for name in ("by-length", "packed", "packed-split")
    },
    "resample": case(loader(_resample, shuffle=True), RESIZED),
    "resample-blocks": case(loader(partial(_resample, 7), shuffle=WINDOWS), RESIZED),
    **{name: case(loader(_plain, one, shuffle=True), RESIZED) for name, one in _GROUPINGS.items()},
    **{f"{name}-blocks": case(loader(_blocks, one, shuffle=WINDOWS), RESIZED) for name, one in _GROUPINGS.items()},
    "blocks-on-disk": case(loader(partial(Rows, 6000, 2000), lambda: 40, shuffle=stoker.Shuffle("200KiB")), RESIZED),
    "strands": case(
        loader(partial(Rows, 30_000, 1500), lambda: 4, shuffle=stoker.Shuffle("200KiB", disk="1MiB")), RESIZED
    ),
    "resample-rare": case(loader(_rare_rows, shuffle=WINDOWS), RESIZED),
    **{
        f"{name}-regrouped": case(loader(_unique_lengths, one, shuffle=True), RESIZED)
        for name, one in _REGROUPINGS.items()
    },
    "patches": case(loader(_patches, shuffle=stoker.Shuffle("1MiB")), RESIZED, _write_volume, ("h5py",)),
    "patches-random": case(
        loader(partial(_patches, 90), shuffle=stoker.Shuffle("1MiB")), RESIZED, _write_volume, ("h5py",)
    ),
    "offsets": case(loader(_offsets, shuffle=WINDOWS), RESIZED),
    "stream": case(loader(_stream, shuffle=True), RESIZED),
    "stream-sharded": case(loader(partial(_stream, sharded=True), shuffle=True)),
    "stream-stateful": case(loader(lambda: stoker.from_iterable(Counter(), buffer=16, sharded=False), shuffle=True)),
    **{f"of-{name}": _of_files(sample) for name, sample in SAMPLES.items()},
}
