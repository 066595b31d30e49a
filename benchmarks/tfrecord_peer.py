"""TensorFlow's side of the tfrecord workload. It runs where TensorFlow is installed, and Stoker is not."""

import sys
from pathlib import Path
from time import perf_counter

import numpy as np
import tensorflow as tf

FEATURES = {"x": tf.io.FixedLenFeature([64], tf.float32), "y": tf.io.FixedLenFeature([], tf.int64)}
AUTO = tf.data.AUTOTUNE


def write(x, folder, files):
    for number, rows in enumerate(np.array_split(np.arange(len(x)), files)):
        with tf.io.TFRecordWriter(f"{folder}/train.tfrecord-{number:05}-of-{files:05}") as writer:
            for row in rows.tolist():
                example = tf.train.Example()
                example.features.feature["x"].float_list.value.extend(x[row].tolist())
                example.features.feature["y"].int64_list.value.append(row)
                writer.write(example.SerializeToString())


def read(x, folder, batch_size):
    """Answers a first line with the names of its ways, and then each name with the speed of an epoch."""
    paths = sorted(map(str, Path(folder).iterdir()))

    def records(names, **options):
        return tf.data.TFRecordDataset(names, buffer_size=4 << 20, **options)

    def parsed(batches):
        return batches.map(lambda batch: tf.io.parse_example(batch, FEATURES), num_parallel_calls=AUTO).prefetch(AUTO)

    def batched_in_each_file():
        names = tf.data.Dataset.from_tensor_slices(paths)
        return names.interleave(
            lambda name: records(name).batch(batch_size), num_parallel_calls=AUTO, deterministic=False
        )

    def untuned(dataset):
        options = tf.data.Options()
        options.autotune.enabled = False
        return dataset.with_options(options)

    ways = {
        "tf.data, shuffle buffer of 10,000": lambda: parsed(records(paths).shuffle(10_000).batch(batch_size)),
        "tf.data unshuffled, parallel reads": lambda: parsed(records(paths, num_parallel_reads=AUTO).batch(batch_size)),
        "tf.data unshuffled, batched in each file": lambda: parsed(batched_in_each_file()),
        "tf.data unshuffled, the same without autotuning": lambda: untuned(parsed(batched_in_each_file())),
    }
    for batches in ways.values():
        seen = []
        for batch in batches().as_numpy_iterator():
            assert np.array_equal(batch["x"], x[batch["y"]])
            seen.append(batch["y"])
        assert np.array_equal(np.sort(np.concatenate(seen)), np.arange(len(x)))
    input()
    print(";".join(ways), flush=True)
    for name in sys.stdin:
        batches = ways[name.strip()]()  # tracing is not timed
        began = perf_counter()
        rows = sum(batch["y"].shape[0] for batch in batches)
        print(rows / (perf_counter() - began), flush=True)


if __name__ == "__main__":
    job, source, folder, number = sys.argv[1:]
    {"write": write, "read": read}[job](np.load(source), folder, int(number))
