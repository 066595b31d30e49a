"""MindSpore's side of the rows workload, run in its own environment. For each line that names a way, prints a speed."""

import sys
from time import perf_counter

import mindspore.dataset as ds
import numpy as np


def speed(dataset, output_numpy, seconds):
    """From its first batch on, as its start would count for too much in a part of an epoch."""
    iterator = dataset.create_tuple_iterator(num_epochs=1, output_numpy=output_numpy)
    first = [value if output_numpy else value.asnumpy() for value in next(iterator)]
    assert np.array_equal(first[0], x[first[1]])
    rows, began = 0, perf_counter()
    for _, labels in iterator:
        rows += len(labels)
        if perf_counter() - began > seconds:
            break
    spent = perf_counter() - began
    iterator.stop()
    return rows / spent


if __name__ == "__main__":
    x, y, batch, seconds = np.load(sys.argv[1]), np.load(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])
    for line in sys.stdin:
        workers, output = line.split()
        dataset = ds.NumpySlicesDataset((x, y), ["x", "y"], num_parallel_workers=int(workers)).batch(batch)
        print(speed(dataset, output == "numpy", seconds), flush=True)
