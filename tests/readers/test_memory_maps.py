"""Rows that are views of a memory map outlive the closing of their file."""

import mmap

import numpy as np
import pytest

import stoker

WIDTH = 1024


def mapped(filename):
    with open(filename, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class Bare(stoker.FormatReader):
    def open(self, filename):
        return mapped(filename)

    def view(self, handle, index):
        """Unlike `frombuffer`, this does not keep the map from being closed."""
        return np.ndarray(WIDTH, np.int32, handle, index * WIDTH * 4)

    def get_sample(self, filename, index):
        return {"x": self.view(self.open_file_map[filename], index)}


class Closing(Bare):
    def close(self, filename):
        self.open_file_map[filename].close()


class Exported(Closing):
    def view(self, handle, index):
        return np.frombuffer(handle, np.int32, WIDTH, index * WIDTH * 4)


class Wrapped(Bare):
    class File:
        def __init__(self, filename):
            self.map = mapped(filename)
            self.close = self.map.close

    def open(self, filename):
        return self.File(filename)

    def view(self, handle, index):
        return super().view(handle.map, index)


@pytest.fixture
def paths(tmp_path):
    rows = np.repeat(np.arange(12, dtype=np.int32), WIDTH)
    for number, part in enumerate(np.split(rows, 3)):
        part.tofile(tmp_path / f"{number}.bin")
    return sorted(map(str, tmp_path.iterdir()))


@pytest.mark.parametrize("reader", [Bare, Closing, Exported, Wrapped])
def test_a_batch_of_several_files_and_a_row_that_is_kept(paths, reader, caplog):
    with stoker.open(paths, reader=reader, samples_per_file=4) as data:
        kept, batches = data[5]["x"], list(stoker.Loader(data, 6))
    assert np.array_equal(np.concatenate([batch["x"] for batch in batches]), np.indices((12, WIDTH))[0])
    assert (kept == 5).all() and not caplog.records


def test_a_batch_from_the_readers_own_next(paths):
    reader = Bare(thread_index=0)
    reader.batch_size, reader.file_map = 3, {0: [(number, path, 1) for number, path in enumerate(paths)]}
    [batch] = reader.next()
    assert [row["x"][0] for row in batch] == [1, 5, 9]
