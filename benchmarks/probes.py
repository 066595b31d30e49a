"""What a benchmark runs in a new process, where no earlier work can hide a cost."""

import json
from time import perf_counter, sleep

import numpy as np

import stoker


def private_megabytes():
    """Anonymous memory. The page cache is shared, and the kernel takes it back when it needs it."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("RssAnon")) * 1024 / 1e6


class Virtual:
    def __len__(self):
        return 10**10

    def read(self, rows, columns):
        return {"row": rows}


def first_batch(resumed):
    state = stoker.Loader(Virtual(), 1024, shuffle=True).state_dict() | {"position": 1024 * 10**6}
    before, began = private_megabytes(), perf_counter()
    loader = stoker.Loader(Virtual(), 1024, shuffle=True)
    if resumed:
        loader.load_state_dict(state)
    batches = iter(loader)
    batch = next(batches)
    seconds = perf_counter() - began
    assert len(np.unique(batch["row"])) == 1024
    peak = private_megabytes()
    for _ in range(2000):
        next(batches)
        peak = max(peak, private_megabytes())
    print(json.dumps([seconds, peak - before]))


def peak_memory(dataset, shuffle, batch_size=1024):
    """The most private memory during an epoch whose consumer stops twenty times, so that the prefetch fills."""
    before = peak = private_megabytes()
    with stoker.Loader(dataset, batch_size, shuffle=shuffle, prefetch="32MiB") as loader:
        stride = len(loader) // 20
        for step, _ in enumerate(loader):
            if step % stride == 0:
                sleep(0.2)
            peak = max(peak, private_megabytes())
    print(json.dumps(peak - before))
