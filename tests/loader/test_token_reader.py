import gc
import logging
import time

import numpy as np
import pytest
import torch

import stoker
from stoker import TokenReader
from stoker.sources.tokens import Tokens
from tests.doubles import eventually


def written(tmp_path, count):
    np.arange(count, dtype=np.int32).tofile(path := tmp_path / "tokens.bin")
    return path


@pytest.fixture
def reads(monkeypatch):
    """The size of each read of tokens."""
    sizes, fetch = [], Tokens.read_columns
    monkeypatch.setattr(
        Tokens, "read_columns", lambda self, rows, *rest: sizes.append(len(rows)) or fetch(self, rows, *rest)
    )
    return sizes


@pytest.mark.parametrize("options", [{}, {"window": 6}, {"window": 12}, {"workers": 0}])
def test_it_wraps_round(tmp_path, options):
    with TokenReader(written(tmp_path, 14), 2, 3, dtype="int32", **options) as reader:
        batches = [[part.tolist() for part in reader.next_batch()] for _ in range(5)]
    assert batches[0] == [[[0, 1, 2], [3, 4, 5]], [[1, 2, 3], [4, 5, 6]]]
    assert batches[1] == [[[6, 7, 8], [9, 10, 11]], [[7, 8, 9], [10, 11, 12]]]
    assert batches[2:] == batches[:3]
    with pytest.raises(RuntimeError, match="closed"):
        reader.next_batch()


def test_it_starts_at_once_and_reads_a_window_ahead(tmp_path, reads, caplog, our_threads):
    with caplog.at_level(logging.INFO, "stoker"):
        reader = TokenReader(written(tmp_path, 100_001), 2, 10, dtype="int32", window=200)
    assert "10,000 rows" in caplog.text
    eventually(lambda: sum(reads) >= 12)
    time.sleep(0.2)
    assert sum(reads) <= 20
    gc.disable()
    try:
        del reader
        assert not our_threads()
    finally:
        gc.enable()


def test_a_paused_reader_does_nothing_and_loses_nothing(tmp_path, reads):
    with TokenReader(written(tmp_path, 100_001), 1, 10, dtype="int32", prefetch=8, timeout=0.3) as reader:
        starts = [reader.next_batch()[0][0, 0]]
        reader.pause()
        before, cpu = len(reads), time.process_time()
        with pytest.raises(TimeoutError, match="paused"):
            for _ in range(10):
                starts.append(reader.next_batch()[0][0, 0])
        assert len(reads) == before and time.process_time() - cpu < 0.1
        reader.resume()
        starts += [reader.next_batch()[0][0, 0] for _ in range(30)]
    assert starts == list(range(0, 10 * len(starts), 10))


@pytest.mark.filterwarnings("ignore:a shuffle window")
@pytest.mark.parametrize("window", [None, 20_000])
def test_it_takes_the_loaders_shuffle_ranks_and_state(tmp_path, window):
    path = written(tmp_path, 120_001)

    def readers(ranks):
        options = {"dtype": "int32", "shuffle": True, "window": window, "world_size": ranks}
        return [TokenReader(path, 12 // ranks, 100, rank=rank, **options) for rank in range(ranks)]

    first, second = readers(2), readers(3)
    starts = [reader.next_batch()[0][:, 0] for reader in first for _ in range(40)]
    for reader in second:
        reader.load_state_dict(first[0].state_dict())
        starts += [reader.next_batch()[0][:, 0] for _ in range(60)]
    assert sorted(np.concatenate(starts)) == list(range(0, 120_000, 100)) and second[0].epoch == 1
    assert first[0].state_dict()["shuffle"] == ("blocks" if window else "full")


def test_the_device_is_chosen_for_the_reader_or_for_one_call(tmp_path):
    path = written(tmp_path, 100)
    reader = TokenReader(path, 2, 3, dtype="int32", out_dtype="int32")
    assert reader.next_batch()[0].dtype == np.int32 and isinstance(reader.next_batch("cpu")[0], np.ndarray)
    assert reader.next_batch("pinned")[0].tolist() == [[12, 13, 14], [15, 16, 17]]
    assert all(part.is_meta and part.dtype == torch.int32 for part in reader.next_batch("meta"))
    with pytest.raises(ValueError, match="cuda:99"):
        reader.next_batch("cuda:99")
    assert reader.next_batch()[0][0, 0] == 24
    assert TokenReader(path, 2, 3, dtype="int32", device="meta").next_batch()[1].is_meta


def test_bad_arguments_are_refused(tmp_path):
    path = written(tmp_path, 1000)
    for arguments, options, message in [
        ((0, 3), {}, "batch_size must be at least 1"),
        ((2, 0), {}, "seq_len must be at least 1"),
        ((2, 3), {"window": 5}, "less than one batch"),
        ((500, 3), {}, "333 rows make no batch of 500"),
        ((2, 3), {"out_dtype": "float32"}, "out_dtype cannot be"),
    ]:
        with pytest.raises(ValueError, match=message):
            TokenReader(path, *arguments, dtype="int32", **options)
    for options in ({"out_dtype": "int8"}, {"vocab_size": 100}):
        with pytest.raises(stoker.DataError):
            TokenReader(path, 20, 10, dtype="int32", **options).next_batch()
